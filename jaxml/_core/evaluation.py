"""Running a formula on rows: in NumPy if they are on the host, and in JAX if not."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import Array

from jaxml._core.backend import compat, platform
from jaxml._core.backend.control import stop_gradient
from jaxml._core.backend.lanes import in_groups_of_lanes
from jaxml._core.backend.linalg import eps, nan_unless
from jaxml._core.backend.namespace import is_concrete, is_traced, on_host, to_device, to_host
from jaxml._core.backend.programs import dispatch
from jaxml._core.host import compiled_if_traced
from jaxml._core.inputs import checks
from jaxml._core.rows.blocks import AnyRows
from jaxml._core.rows.rows import Rows
from jaxml._core.solve.driver import Budget

T = TypeVar("T")
_BRIEF_SIZE, _BRIEF_STEPS = 2**18, 1000


def evaluate(function: Callable[..., T], rows: AnyRows, *arguments: Any) -> T:
    """`function(rows, *arguments)`, as JAX arrays. Mark it `compiled_if_traced`, unless it runs the driver."""
    if not rows.is_on_host or is_traced(arguments):
        return function(rows, *arguments)
    with on_host():
        result = function(rows, *to_host(arguments))
    return to_device(result, rows.dtype)


def evaluate_solver(solve: Callable[[Any], tuple[T, Any]], job: Any, *, is_brief: bool) -> tuple[T, Any]:
    """`solve(job)`, which gives a result and details, neither with a gradient. `job` is a pytree with `rows`,
    and the `width` of a pass.

    It runs on the host if its rows can be read there, as they also can under a bare `grad`. Under
    `jit` it is one program, and so is a mapped fit that `is_brief`. Otherwise its parts are compiled.
    """
    job = stop_gradient(job)
    rows, X = job.rows, job.rows.columns[0]
    is_readable = isinstance(X, jax.Array) and rows.shards is None and platform.current().shares_memory
    if rows.is_on_host or (is_readable and is_concrete(job)):
        with on_host():
            result, details = solve(to_host(job))
        return to_device(result, rows.dtype), details
    if not (compat.is_staging() or (is_brief and is_traced(job))):
        return solve(job)
    if rows.shards is not None or rows.is_sparse or rows.is_in_parts:
        return dispatch(solve, job)
    return dispatch(_in_groups, solve, job)


def _in_groups(solve: Callable[[Any], T], job: Any) -> T:
    rows = job.rows

    def size(mapped: Any) -> int:
        """Lanes with their own weights have their own origin, and so their own centred rows."""
        return rows.m * (job.width + rows.n * (mapped.rows.columns[0] or mapped.rows.w))

    return in_groups_of_lanes(functools.partial(dispatch, solve), size)(job)


def is_brief(rows: Rows, width: int, budget: Budget, progress: bool | None) -> bool:
    """Whether a fit with `width` results for each row is sure to be over in moments. It then needs no chunks, and
    compiles and runs sooner as one program."""
    if progress:
        return False
    small = not (rows.is_sparse or rows.is_in_parts) and rows.m * rows.n * width <= _BRIEF_SIZE
    stops_early = is_traced(budget.tol) or budget.tol > 10 * eps(rows.dtype)
    return small and not is_traced(budget.max_steps) and bool(budget.max_steps <= _BRIEF_STEPS and stops_early)


def evaluate_cost(function: Callable[..., T], data: checks.Checked, params: Any, *settings: Any, width: int = 0) -> T:
    """`function(rows, params, *settings)`, or NaN if a traced input is invalid. It holds `width` numbers a row."""
    return evaluate(_checked, checks.placed(data, params, settings).sized_for(width), function, params, *settings)


def evaluate_gradient(function: Callable[..., Array], data: checks.Checked, params: T, *settings: Any) -> T:
    """The gradient of `evaluate_cost` in `params`, by autodiff."""
    return _gradient(checks.placed(data, params, settings, in_one_array=True), function, params, *settings)


@compiled_if_traced
def _checked(rows: AnyRows, function: Callable[..., T], *arguments: Any) -> T:
    return nan_unless(rows.valid, function(rows, *arguments))


@compiled_if_traced
def _gradient(rows: Rows, function: Callable[..., Array], params: T, *settings: Any) -> T:
    return jax.grad(lambda params: _checked(rows, function, params, *settings))(params)
