"""The one solver loop: the budget, stalls, the status and the history."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from jax import Array

from jaxml._core.backend.chunks import Loop, run_in_chunks
from jaxml._core.backend.control import (
    any_lane,
    pytree,
    select,
    static,
    stop_gradient,
    while_loop,
    write_at,
)
from jaxml._core.backend.linalg import appended, eps, nan_unless
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled, kernel
from jaxml._core.info import Info
from jaxml._core.inputs import settings
from jaxml._core.solve.status import Status, first_status

_PATIENCE = 40  # steps without progress, and half as many again as were taken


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


def is_wanted(status: Array, tol: Array) -> Array:
    """Whether to go on. `tol=0` overrules every reason to stop but failure."""
    failed = (status == Status.DIVERGED.value) | (status == Status.INVALID_INPUT.value)
    return (status == Status.MAX_STEPS.value) | ((tol == 0) & ~failed)


def held(live: Array, new: Iterate, old: Iterate) -> Iterate:
    return Iterate(*select(live, new[:3], old[:3]), new.state)


@pytree
class Budget:
    """The settings that every iterative fit shares. `history` is its length, or `None` to keep none. A fit whose
    inputs are not `valid` ends at its first step, and one that `is_quiet` draws no bar."""

    max_steps: Array
    tol: Any
    history: int | None = static()
    valid: Any = np.True_
    is_quiet: Any = np.False_

    def given(self, valid: Array) -> "Budget":
        return dataclasses.replace(self, valid=valid)


class Progress(NamedTuple):
    """The least cost and error so far, and the steps since either fell by more than rounding. They are one array, since
    each variable of a loop is a kernel to compile."""

    values: Array

    @classmethod
    def none(cls, shape: tuple[int, ...], dtype: np.dtype) -> "Progress":
        return cls(xp.stack([xp.full(shape, value, dtype) for value in (np.inf, np.finfo(dtype).max, 0)], axis=-1))

    @property
    def idle(self) -> Array:
        return self.values[..., 2]

    def after(self, cost: Array, error: Array) -> "Progress":
        least_cost, least_error = self.values[..., 0], self.values[..., 1]
        cheaper = cost + 8 * eps(cost.dtype) * abs(cost) < least_cost
        closer = (error > 0) & (error < least_error / 2)
        idle = select(cheaper | closer, 0 * self.idle, self.idle + (error > 0))
        return Progress(xp.stack([select(cheaper, cost, least_cost), select(closer, error, least_error), idle], -1))

    def restarted(self, where: Array) -> "Progress":
        return Progress(appended(self.values[..., :2], xp.where(where, 0, self.idle)))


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
    """Run until the method stops, or step `until` is done if that is not `None`. The last result says whether any lane
    has more to do."""

    def step(run: _Run) -> _Run:
        old, index, live = run.at, run.now, run.live
        new = method.step(old, StepContext(index, live, budget.tol, budget.max_steps))
        progress = run.progress if new.error is None else run.progress.after(new.cost, new.error)
        status = first_status(
            ((index == 0) & ~(xp.isfinite(new.cost + budget.tol) & budget.valid), Status.INVALID_INPUT),
            ((new.status == Status.MAX_STEPS.value) & (progress.idle >= _PATIENCE + index // 2), Status.STALLED),
            otherwise=new.status,
        )
        at = held(live, new._replace(status=status), old)
        history = write_at(run.history, xp.maximum(index - 1, 0), at.cost) if budget.history else run.history
        more = live & is_wanted(at.status, budget.tol) & (index < budget.max_steps)
        return _Run(at, index + 1, select(live, index, run.steps), more, progress, history)

    run = while_loop(lambda run: any_lane(run.live if until is None else run.live & (run.now <= until)), step, run)
    return run, Info(run.at.status, run.steps, run.at.cost, run.history), any_lane(run.live)


def compile_loop(make: Callable[[Any], Method], jit: Callable[[Any], Any]) -> Loop:
    """`start` and `advance` for the method that `make` builds from a pytree. No gradient enters them."""

    def program(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def run(*arguments: Any) -> Any:
            job, *rest = stop_gradient(arguments)
            return function(make(job), *rest)

        return jit(run)

    return Loop(program(start), program(advance))


_LOOP = compile_loop(lambda method: method, kernel)._replace(uncompiled=Loop(start, advance))


def solve(method: Any, budget: Budget, progress: bool | None, loop: Loop = _LOOP) -> tuple[Any, Info]:
    """Run `method` to its end and return its `params` and outcome, neither with a gradient."""
    last, info = last_iterate(method, budget, progress, loop)
    return last.params, info


def last_iterate(method: Any, budget: Budget, progress: bool | None, loop: Loop = _LOOP) -> tuple[Iterate, Info]:
    """`solve`, with the state too."""
    run, info = run_in_chunks(loop, method, budget, None if progress is None else settings.flag("progress", progress))
    return run.at, info


def remainder(budget: Budget, first: Info) -> Budget:
    """What is left of `budget` for a second method."""
    return dataclasses.replace(budget, max_steps=budget.max_steps - first.steps)


@compiled
def joined(first: Info, second: Info) -> Info:
    """The outcome of one method followed by another."""
    history = first.history
    if history is not None and second.history is not None:
        later = xp.arange(history.shape[0]) >= first.steps
        history = xp.where(later, xp.roll(second.history, first.steps), history)
    return Info(second._code, first.steps + second.steps, second.cost, history)


def nan_if_invalid(info: Info, params: Any) -> Any:
    return nan_unless(info._code != Status.INVALID_INPUT.value, params)
