"""The one solver loop: status, history, the progress bar and Ctrl-C."""

import dataclasses
import functools
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxml._core.data import settings
from jaxml._core.data.rows import Rows
from jaxml._core.data.shards import is_shared
from jaxml._core.status import ConvergenceWarning, Info, Status, first_status, warn
from jaxml._core.tracing import Scalar, any_lane, is_traced, pytree, select, static

_CHUNK_SECONDS = 0.5
_QUIET_SECONDS = 2.0
_BRIEF_SIZE, _BRIEF_STEPS = 2**18, 20_000
_FOREVER = 2**31 - 2


class Iterate(NamedTuple):
    """Where a method stands. `status` is `MAX_STEPS` while there is more to do.

    Under `vmap`, `work` goes on changing in lanes that have stopped; the other fields hold still.
    """

    params: Any
    cost: Array
    status: Array
    state: Any


class StepContext(NamedTuple):
    """What the loop tells a step. `now` is its number, the same in all lanes, and `live` says if this one runs."""

    now: Array
    live: Array
    tol: Array
    max_steps: Array


class Method(Protocol):
    """An iterative method: a pytree that holds its data, with no gradients."""

    def start(self) -> tuple[Any, Any]:
        """The first `params` and `work`."""

    def step(self, at: Iterate, clock: StepContext) -> Iterate:
        """Take a step. Step 0 only evaluates the start, so that the cost is compiled once."""


class BestOf:
    """The method that `make` builds from each of a batch of `starts`, all run at once.

    Its `params` are the batch of iterates. It runs until all have stopped, and ends as the best of them did.
    """

    def __init__(self, make: Callable[[Any], Method], starts: Any) -> None:
        self.make, self.starts = make, starts

    def start(self) -> tuple[Iterate, Any]:
        params, work = jax.vmap(lambda start: self.make(start).start())(self.starts)
        first = jax.tree.leaves(self.starts)[0]
        cost = jnp.full(len(first), jnp.inf, first.dtype)
        return Iterate(params, cost, jnp.full(len(first), first_status()), None), work

    def step(self, at: Iterate, clock: StepContext) -> Iterate:
        def step(start: Any, old: Iterate) -> Iterate:
            live = clock.live & _wanted(old.status, clock.tol)
            return _held(live, self.make(start).step(old, clock._replace(live=live)), old)

        each = jax.vmap(step)(self.starts, at.params._replace(state=at.state))
        more = jnp.any(each.status == Status.MAX_STEPS.value) & (clock.now < clock.max_steps)
        status = first_status((more, Status.MAX_STEPS), otherwise=each.status[jnp.argmin(each.cost)])
        return Iterate(each._replace(state=None), jnp.min(each.cost), status, each.state)


def _wanted(status: Array, tol: Array) -> Array:
    """Whether to go on. `tol=0` overrules every reason to stop but failure."""
    failed = (status == Status.DIVERGED.value) | (status == Status.INVALID_INPUT.value)
    return (status == Status.MAX_STEPS.value) | ((tol == 0) & ~failed)


def _held(live: Array, new: Iterate, old: Iterate) -> Iterate:
    return Iterate(*select(live, new[:3], old[:3]), new.state)


@pytree
class Budget:
    """The settings that every iterative fit shares. `history` is its length, or `None` to keep none."""

    max_steps: Array
    tol: Array
    history: int | None = static()


def as_budget(max_steps: Scalar, tol: Scalar | None, history: bool, dtype: Any, tols: tuple[float, float]) -> Budget:
    """Check the settings. `tols` are the defaults in float32 and in float64."""
    steps = settings.count("max_steps", max_steps, least=0, traced=True)
    if settings.flag("history", history) and is_traced(steps):
        raise TypeError("history=True needs a concrete max_steps, which is the length of the history.")
    default = tols[np.dtype(dtype) == np.float64]
    limit: Any = steps if is_traced(steps) else np.int32(min(steps, _FOREVER))
    return Budget(limit, settings.number("tol", default if tol is None else tol, dtype), steps if history else None)


class State(NamedTuple):
    at: Iterate
    now: Array
    steps: Array
    live: Array
    history: Array | None


def start(method: Method, budget: Budget) -> State:
    params, work = method.start()
    cost = jnp.full((), jnp.inf, budget.tol.dtype)
    history = None if budget.history is None else jnp.zeros(budget.history, cost.dtype)
    at = Iterate(params, cost, first_status(), work)
    return State(at, jnp.int32(0), jnp.int32(0), jnp.bool_(True), history)


def advance(method: Method, budget: Budget, state: State, until: Array) -> tuple[State, Info]:
    """Run until the method stops or step `until` is done."""

    def step(state: State) -> State:
        old, index, live = state.at, state.now, state.live
        new = method.step(old, StepContext(index, live, budget.tol, budget.max_steps))
        invalid = (index == 0) & ~jnp.isfinite(new.cost + budget.tol)
        status = first_status((invalid, Status.INVALID_INPUT), otherwise=new.status)
        at = _held(live, new._replace(status=status), old)
        history = state.history
        if history is not None and budget.history:
            history = lax.dynamic_update_index_in_dim(history, at.cost, jnp.maximum(index - 1, 0), 0)
        steps = jnp.where(live, index, state.steps)
        live = live & _wanted(at.status, budget.tol) & (index < budget.max_steps)
        return State(at, index + 1, steps, live, history)

    state = lax.while_loop(lambda state: any_lane(state.live) & (state.now <= until), step, state)
    return state, Info(state.at.status, state.steps, state.at.cost, state.history)


Programs = tuple[Callable[..., State], Callable[..., tuple[State, Info]]]


def compiled(make: Callable[[Any], Method]) -> Programs:
    """`start` and `advance` for the method that `make` builds from a pytree. No gradient enters them."""

    def program(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def run(*arguments: Any) -> Any:
            job, *rest = lax.stop_gradient(arguments)
            return function(make(job), *rest)

        return jax.jit(run)

    return program(start), program(advance)


_COMPILED = compiled(lambda method: method)


def solve(method: Any, budget: Budget, progress: bool | None, programs: Programs = _COMPILED) -> tuple[Any, Info]:
    """Run `method` to its end and return its `params` and outcome, neither with a gradient.

    A traced fit advances once. A concrete one advances in chunks, between which Python can draw the bar and
    raise KeyboardInterrupt.
    """
    if progress is not None:
        settings.flag("progress", progress)
    start, advance = programs
    state = start(method, budget)
    until, chunk, bar, began = 0, 1, None, time.perf_counter()
    shared = not is_traced(state) and is_shared(state)
    try:
        while not is_traced(method, budget, state):
            before = time.perf_counter()
            until += chunk
            state, info = advance(method, budget, state, np.int32(min(until, _FOREVER)))
            if is_traced(state):  # an optimizer closed over a traced setting
                break
            live, now = bool(state.live), time.perf_counter()
            began = now if until == 1 else began  # compiling is no sign of a long fit
            if bar is None and (progress or (progress is None and live and _watched(now - began))):
                from tqdm.auto import tqdm

                bar = tqdm(total=int(budget.max_steps), unit="step")
            if bar is not None:
                bar.set_postfix(cost=f"{float(info.cost):.6g}", refresh=False)
                bar.update(int(info.steps) - bar.n)
            if not live:
                return state.at.params, info
            # Processes that work together must stop at the same steps, whatever their clocks say.
            chunk = (
                min(2 * chunk, 16) if shared else int(np.clip(chunk * _CHUNK_SECONDS / (now - before), 1, 64 * chunk))
            )
    finally:
        if bar is not None:
            bar.close()
    state, info = advance(method, budget, state, np.int32(_FOREVER))
    return state.at.params, info


def is_brief(rows: Rows, width: int, budget: Budget, progress: bool | None) -> bool:
    """Whether a fit with `width` results for each row is sure to be over in moments. It then needs no chunks, and
    compiles and runs sooner as one program."""
    if progress is not None and settings.flag("progress", progress):
        return False
    small = not (rows.is_sparse or rows.is_in_parts) and rows.m * rows.n * width <= _BRIEF_SIZE
    return small and not is_traced(budget.max_steps) and bool(budget.max_steps <= _BRIEF_STEPS)


def _watched(seconds: float) -> bool:
    return seconds >= _QUIET_SECONDS and ("ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty()))


def remainder(budget: Budget, first: Info) -> Budget:
    """What is left of `budget` for a second method."""
    return dataclasses.replace(budget, max_steps=budget.max_steps - first.steps)


def joined(first: Info, second: Info) -> Info:
    """The outcome of one method followed by another."""
    history = first.history
    if history is not None and second.history is not None:
        later = jnp.arange(history.shape[0]) >= first.steps
        history = jnp.where(later, jnp.roll(second.history, first.steps), history)
    return Info(second._code, first.steps + second.steps, second.cost, history)


def nan_if_invalid(info: Info, params: Any) -> Any:
    return jax.tree.map(lambda a: a * jnp.where(info._code == Status.INVALID_INPUT.value, jnp.nan, 1), params)


def report(name: str, info: Info, budget: Budget) -> None:
    """Warn if a concrete fit did not converge, unless `tol=0` asked for a fixed number of steps."""
    if is_traced(info._code, budget.tol) or info.converged:
        return
    if float(budget.tol) > 0 or info.status in (Status.DIVERGED, Status.INVALID_INPUT):
        warn(f"{name} did not converge in {int(info.steps)} steps. {info.message}", ConvergenceWarning)
