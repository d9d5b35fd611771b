"""Running a formula on rows: in NumPy if they are on the host, and in JAX if not."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import Array

from jaxml._core.backend import compat, platform
from jaxml._core.backend.control import stop_gradient
from jaxml._core.backend.lanes import in_groups_of_lanes
from jaxml._core.backend.linalg import eps
from jaxml._core.backend.namespace import is_concrete, is_traced, on_host, to_device, to_host
from jaxml._core.backend.programs import compiled, dispatch, kernel
from jaxml._core.inputs import placement
from jaxml._core.inputs.checks import Checked
from jaxml._core.rows.rows import Rows
from jaxml._core.solve.driver import Budget

T = TypeVar("T")
_FEW_NUMBERS, _FEW_STEPS = 2**18, 1000


def evaluate(function: Callable[..., T], rows: Rows, *arguments: Any) -> T:
    """`function(rows, *arguments)`, as JAX arrays. Mark it `compiled`, unless it runs the driver."""
    if not rows.is_on_host or is_traced(arguments):
        return function(rows, *arguments)
    with on_host():
        result = function(rows, *to_host(arguments))
    return to_device(result, rows.dtype)


def evaluate_solver(solve: Callable[[Any], tuple[T, Any]], job: Any, *, is_one_program: bool) -> tuple[T, Any]:
    """`solve(job)`, which gives a result and details, neither with a gradient. `job` is a pytree with `rows`,
    and the `width` of a pass.

    It runs on the host if its rows can be read there, as they also can under a bare `grad`. Under
    `jit` it is one program, and so is a mapped fit that `is_one_program`. Otherwise its parts are compiled.
    """
    job = stop_gradient(job)
    rows, X = job.rows, job.rows.columns[0]
    is_readable = isinstance(X, jax.Array) and rows.shards is None and platform.current().shares_memory
    if rows.is_on_host or (is_readable and is_concrete(job)):
        with on_host():
            result, details = solve(to_host(job))
        return to_device(result, rows.dtype), details
    if not (compat.is_staging() or (is_one_program and is_traced(job))):
        return solve(job)
    if rows.shards is not None or rows.is_sparse or rows.is_in_parts:
        return dispatch(solve, job)
    return platform.per_platform(lambda: dispatch(_in_groups, solve, job))


def _in_groups(solve: Callable[[Any], T], job: Any) -> T:
    rows = job.rows

    def size(mapped: Any) -> int:
        """Lanes with their own weights have their own origin, and so their own centred rows."""
        return rows.m * (job.width + rows.n * (mapped.rows.columns[0] or mapped.rows.w))

    return in_groups_of_lanes(functools.partial(dispatch, solve), size)(job)


def is_one_program(rows: Rows, width: int, budget: Budget, progress: bool | None) -> bool:
    """Whether a fit with `width` results for each row is sure to be over in moments. It then needs no chunks, and
    compiles and runs sooner as one program."""
    if progress:
        return False
    small = not (rows.is_sparse or rows.is_in_parts) and rows.m * rows.n * width <= _FEW_NUMBERS
    stops_early = is_traced(budget.tol) or budget.tol > 10 * eps(rows.dtype)
    return small and not is_traced(budget.max_steps) and bool(budget.max_steps <= _FEW_STEPS and stops_early)


def evaluate_cost(function: Callable[..., T], data: Checked, params: Any, *settings: Any) -> T:
    """`function(rows, params, *settings)` of a batch: NaN if a traced input is invalid, and 0 if no row has weight."""
    return evaluate(_of_batch, placement.for_loss(data, params, settings), function, params, *settings)


def evaluate_gradient(function: Callable[..., Array], data: Checked, params: T, *settings: Any) -> T:
    """The gradient of `evaluate_cost` in `params`, by autodiff."""
    return _gradient(placement.for_loss(data, params, settings, on_device=True), function, params, *settings)


@compiled
def _of_batch(rows: Rows, function: Callable[..., T], *arguments: Any) -> T:
    is_empty = rows.weight == 0
    result = function(dataclasses.replace(rows, weight=rows.weight + is_empty), *arguments)
    return jax.tree.map(lambda a: a * ~is_empty, result)


@kernel
def _gradient(rows: Rows, function: Callable[..., Array], params: T, *settings: Any) -> T:
    return jax.grad(lambda params: _of_batch(rows, function, params, *settings))(params)
