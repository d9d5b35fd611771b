"""The one solver loop: the budget, restarts, stalls, the status, history, the progress bar and Ctrl-C.

Inside `on_host` it is a Python loop, and a method compiles only the functions that it calls. Anywhere else the
same loop is compiled, and runs for half a second at a time or, under `jit`, to its end.
"""

import contextlib
import dataclasses
import functools
import math
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax import Array

from jaxml._core.backend import compat, platform
from jaxml._core.backend.control import (
    Scalar,
    any_lane,
    pytree,
    select,
    stacked,
    static,
    stop_gradient,
    unstacked,
    vmap,
    while_loop,
    write_at,
)
from jaxml._core.backend.linalg import eps, nan_unless
from jaxml._core.backend.namespace import is_traced, xp
from jaxml._core.backend.programs import kernel
from jaxml._core.data import settings
from jaxml._core.data.rows import Rows
from jaxml._core.data.shards import is_shared
from jaxml._core.host import compiled_if_traced
from jaxml._core.solve.status import ConvergenceWarning, Info, Status, first_status, warn

_PATIENCE = 40  # steps without progress, and half as many again as were taken
_CHUNK_SECONDS = 0.5
_QUIET_SECONDS = 2.0
_BRIEF_SIZE, _BRIEF_STEPS = 2**18, 1000
_FOREVER = 2**31 - 2


class Iterate(NamedTuple):
    """Where a method stands. `status` is `MAX_STEPS` while there is more to do.

    Under `vmap`, `state` goes on changing in lanes that have stopped; `params`, `cost` and `status` hold still.

    Attributes:
        error: how far the method is from its test of optimality, if it wants to be stopped once neither this nor the
            cost falls. A step with an error of 0 never counts toward a stall.
    """

    params: Any
    cost: Array
    status: Array
    state: Any
    error: Array | None = None


class StepContext(NamedTuple):
    """What the loop tells a step. `now` is its number, the same in all lanes, and `live` says if this one runs."""

    now: Array
    live: Array
    tol: Array
    max_steps: Array


class Method(Protocol):
    """An iterative method: a pytree that holds its data, with no gradients."""

    def start(self) -> tuple[Any, Any]:
        """The first `params` and `state`."""

    def step(self, at: Iterate, context: StepContext) -> Iterate:
        """Take a step. Step 0 only evaluates the start, so that the cost is compiled once."""


class Restartable(Protocol):
    """A method whose step is cut at the row sum, so that many starts can share each pass over the rows."""

    @property
    def is_compiled(self) -> bool:
        """Whether `stats` is compiled for the number of states, also on the host."""

    def start(self, first: Any) -> tuple[Any, Any]:
        """The first `params` and `state`."""

    def stats(self, states: Any) -> Any:
        """Sums over the rows, for a batch of states."""

    def update(self, at: Iterate, stats: Any, context: StepContext) -> Iterate:
        """The step of one start."""


@pytree
class BestOf:
    """`method` from each of a batch of `starts`, all at once. It runs until all have stopped, and ends as the best of
    them did. Its `params` are the batch of iterates or, on the host, a list of them."""

    method: Restartable
    starts: Any

    def start(self) -> tuple[Any, Any]:
        params, state = vmap(self.method.start)(self.starts)
        first = jax.tree.leaves(self.starts)[0]
        each = Iterate(params, xp.full(len(first), np.inf, first.dtype), xp.full(len(first), first_status()), state)
        return (unstacked(each), None) if xp.on_host else (each._replace(state=None), state)

    def step(self, at: Iterate, context: StepContext) -> Iterate:
        def update(old: Iterate, stats: Any) -> Iterate:
            live = context.live & _wanted(old.status, context.tol)
            return _held(live, self.method.update(old, stats, context._replace(live=live)), old)

        params: Any
        costs: Any
        codes: Any
        if xp.on_host:
            params, state = self._on_host(at.params, update, context.tol), None
            costs, codes = np.array([lane.cost for lane in params]), np.array([lane.status for lane in params])
        else:
            each = jax.vmap(update)(at.params._replace(state=at.state), self.method.stats(at.state))
            params, state, costs, codes = each._replace(state=None), each.state, each.cost, each.status
        more = xp.any(codes == Status.MAX_STEPS.value) & (context.now < context.max_steps)
        status = first_status((more, Status.MAX_STEPS), otherwise=codes[xp.argmin(costs)])
        return Iterate(params, xp.min(costs), status, state)

    def _on_host(self, lanes: list[Iterate], update: Callable[[Iterate, Any], Iterate], tol: Array) -> list[Iterate]:
        """NumPy skips the starts that have stopped. A compiled pass takes them all, so that it keeps its shape."""
        running = [i for i, lane in enumerate(lanes) if _wanted(lane.status, tol)]
        asked = range(len(lanes)) if self.method.is_compiled else running
        stats = dict(zip(asked, unstacked(self.method.stats(stacked([lanes[i].state for i in asked]))), strict=True))
        return [update(lane, stats[i]) if i in running else lane for i, lane in enumerate(lanes)]


def best_of(method: Restartable, starts: Any, budget: "Budget", progress: bool | None) -> tuple[Iterate, Info]:
    """Run `method` from each of `starts`. Returns where each ended, and the outcome of the best."""
    each, info = solve(BestOf(method, starts), budget, progress)
    return stacked(each) if xp.on_host else each, info


def _wanted(status: Array, tol: Array) -> Array:
    """Whether to go on. `tol=0` overrules every reason to stop but failure."""
    failed = (status == Status.DIVERGED.value) | (status == Status.INVALID_INPUT.value)
    return (status == Status.MAX_STEPS.value) | ((tol == 0) & ~failed)


def _held(live: Array, new: Iterate, old: Iterate) -> Iterate:
    return Iterate(*select(live, new[:3], old[:3]), new.state)


@pytree
class Budget:
    """The settings that every iterative fit shares. `history` is its length, or `None` to keep none. A fit whose
    inputs are not `valid` ends at its first step."""

    max_steps: Array
    tol: Any
    history: int | None = static()
    valid: Any = np.True_

    def given(self, valid: Any) -> "Budget":
        return dataclasses.replace(self, valid=valid)


def as_budget(max_steps: Scalar, tol: Scalar | None, history: bool, dtype: Any, tols: tuple[float, float]) -> Budget:
    """Check the settings. `tols` are the defaults in float32 and in float64."""
    steps = settings.count("max_steps", max_steps, least=0, traced=True)
    if settings.flag("history", history) and is_traced(steps):
        raise TypeError("history=True needs a concrete max_steps, which is the length of the history.")
    if history:
        settings.count("With history=True, max_steps", steps, least=0, most=10**8)
        platform.require_memory(64 * steps, f"A history of max_steps={steps:,} costs", "Lower it.")
    default = tols[np.dtype(dtype) == np.float64]
    limit: Any = steps if is_traced(steps) else np.int32(min(steps, _FOREVER))
    return Budget(limit, settings.number("tol", default if tol is None else tol, dtype), steps if history else None)


class Progress(NamedTuple):
    """The least cost and error so far, and the steps since either fell by more than rounding."""

    cost: Array
    error: Array
    idle: Array

    @classmethod
    def none(cls, shape: tuple[int, ...], dtype: Any) -> "Progress":
        return cls(xp.full(shape, np.inf, dtype), xp.full(shape, np.finfo(dtype).max, dtype), xp.zeros(shape, np.int32))

    def after(self, cost: Array, error: Array) -> "Progress":
        cheaper = cost + 8 * eps(cost.dtype) * abs(cost) < self.cost
        closer = (error > 0) & (error < self.error / 2)
        idle = select(cheaper | closer, 0 * self.idle, self.idle + (error > 0))
        return Progress(select(cheaper, cost, self.cost), select(closer, error, self.error), idle)


class _Run(NamedTuple):
    at: Iterate
    now: Array
    steps: Array
    live: Array
    progress: Progress
    history: Array | None


def start(method: Method, budget: Budget) -> _Run:
    params, state = method.start()
    inf, zero = xp.full((), np.inf, budget.tol.dtype), xp.zeros((), np.int32)
    history = None if budget.history is None else xp.zeros(budget.history, inf.dtype)
    progress = Progress.none((), inf.dtype)
    return _Run(Iterate(params, inf, first_status(), state), zero, zero, xp.ones((), bool), progress, history)


def advance(method: Method, budget: Budget, run: _Run, until: Any) -> tuple[_Run, Info, Array]:
    """Run until the method stops or step `until` is done. The last result says whether any lane has more to do."""

    def step(run: _Run) -> _Run:
        old, index, live = run.at, run.now, run.live
        new = method.step(old, StepContext(index, live, budget.tol, budget.max_steps))
        progress = run.progress if new.error is None else run.progress.after(new.cost, new.error)
        status = first_status(
            ((index == 0) & ~(xp.isfinite(new.cost + budget.tol) & budget.valid), Status.INVALID_INPUT),
            ((new.status == Status.MAX_STEPS.value) & (progress.idle >= _PATIENCE + index // 2), Status.STALLED),
            otherwise=new.status,
        )
        at = _held(live, new._replace(status=status), old)
        history = write_at(run.history, xp.maximum(index - 1, 0), at.cost) if budget.history else run.history
        more = live & _wanted(at.status, budget.tol) & (index < budget.max_steps)
        return _Run(at, index + 1, select(live, index, run.steps), more, progress, history)

    run = while_loop(lambda run: any_lane(run.live) & (run.now <= until), step, run)
    return run, Info(run.at.status, run.steps, run.at.cost, run.history), any_lane(run.live)


Loop = tuple[Callable[..., _Run], Callable[..., tuple[_Run, Info, Array]]]


def compile_loop(make: Callable[[Any], Method], jit: Callable[[Any], Any]) -> Loop:
    """`start` and `advance` for the method that `make` builds from a pytree. No gradient enters them."""

    def program(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def run(*arguments: Any) -> Any:
            job, *rest = stop_gradient(arguments)
            return function(make(job), *rest)

        return jit(run)

    return program(start), program(advance)


_COMPILED = compile_loop(lambda method: method, kernel)


def solve(method: Any, budget: Budget, progress: bool | None, programs: Loop = _COMPILED) -> tuple[Any, Info]:
    """Run `method` to its end and return its `params` and outcome, neither with a gradient."""
    last, info = last_iterate(method, budget, progress, programs)
    return last.params, info


def last_iterate(
    method: Any, budget: Budget, progress: bool | None, programs: Loop = _COMPILED
) -> tuple[Iterate, Info]:
    """`solve`, with the state too. Between runs of steps, Python can draw the bar and raise KeyboardInterrupt."""
    begin, go_on = (start, advance) if xp.on_host else programs
    run = begin(method, budget)
    if not xp.on_host and compat.is_staging():
        run, info, _ = go_on(method, budget, run, np.int32(_FOREVER))
        return run.at, info
    # Processes that work together must stop at the same steps, whatever their clocks say.
    shared = any(not is_traced(leaf) and is_shared(leaf) for leaf in jax.tree.leaves(method))
    until, chunk, more = 0, 1, True
    with contextlib.closing(_Bar(progress, budget)) as bar:
        while more:
            before, until = time.perf_counter(), until + chunk
            run, info, live = go_on(method, budget, run, np.int32(min(until, _FOREVER)))
            more, seconds = bool(live), time.perf_counter() - before
            bar.update(info, more)
            chunk = min(2 * chunk, 16) if shared else int(min(max(chunk * _CHUNK_SECONDS / seconds, 1), 64 * chunk))
    return run.at, info


class _Bar:
    """A progress bar, which appears if it is asked for, or once a fit that someone is watching has run for a while."""

    def __init__(self, wanted: bool | None, budget: Budget) -> None:
        self.wanted = None if wanted is None else settings.flag("progress", wanted)
        self.budget, self.began = budget, math.nan
        self.bar: Any = None

    def update(self, info: Info, more: bool) -> None:
        if math.isnan(self.began):  # the first steps compile, which is no sign of a long fit
            self.began = time.perf_counter()
        watched = self.wanted is None and more and _watched(time.perf_counter() - self.began)
        if not (self.bar is not None or self.wanted or watched) or is_traced(info, self.budget):
            return
        if self.bar is None:
            from tqdm.auto import tqdm

            self.bar = tqdm(total=int(self.budget.max_steps), unit="step")
        self.bar.set_postfix(cost=f"{float(info.cost):.6g}", refresh=False)
        self.bar.update(int(info.steps) - self.bar.n)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


def is_brief(rows: Rows, width: int, budget: Budget, progress: bool | None) -> bool:
    """Whether a fit with `width` results for each row is sure to be over in moments. It then needs no chunks, and
    compiles and runs sooner as one program."""
    if progress is not None and settings.flag("progress", progress):
        return False
    small = not (rows.is_sparse or rows.is_in_parts) and rows.m * rows.n * width <= _BRIEF_SIZE
    stops_early = is_traced(budget.tol) or budget.tol > 10 * eps(rows.dtype)
    return small and not is_traced(budget.max_steps) and bool(budget.max_steps <= _BRIEF_STEPS and stops_early)


def _watched(seconds: float) -> bool:
    return seconds >= _QUIET_SECONDS and ("ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty()))


def remainder(budget: Budget, first: Info) -> Budget:
    """What is left of `budget` for a second method."""
    return dataclasses.replace(budget, max_steps=budget.max_steps - first.steps)


@compiled_if_traced
def joined(first: Info, second: Info) -> Info:
    """The outcome of one method followed by another."""
    history = first.history
    if history is not None and second.history is not None:
        later = xp.arange(history.shape[0]) >= first.steps
        history = xp.where(later, xp.roll(second.history, first.steps), history)
    return Info(second._code, first.steps + second.steps, second.cost, history)


def nan_if_invalid(info: Info, params: Any) -> Any:
    return nan_unless(info._code != Status.INVALID_INPUT.value, params)


def report(name: str, info: Info, budget: Budget, detail: str = "") -> None:
    """Warn if a concrete fit did not converge, unless `tol=0` asked for a fixed number of steps."""
    if is_traced(info._code, budget.tol) or info.converged:
        return
    if float(budget.tol) > 0 or info.status in (Status.DIVERGED, Status.INVALID_INPUT):
        warn(f"{name} did not converge in {int(info.steps)} steps. {info.message}{detail}", ConvergenceWarning)
