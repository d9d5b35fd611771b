"""The fit of an exact kernel machine: where its dual is solved, and the way from the multipliers to its parameters."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxml._core.backend import platform
from jaxml._core.backend.control import stop_gradient
from jaxml._core.backend.derivatives import with_gradient_of
from jaxml._core.backend.factors import one_at_a_time
from jaxml._core.backend.linalg import set_at
from jaxml._core.backend.namespace import is_traced, on_host, xp
from jaxml._core.host import compiled_if_traced
from jaxml._core.info import Info
from jaxml._core.rows import ladder
from jaxml._core.rows.blocks import AnyRows
from jaxml._core.rows.rows import Rows
from jaxml._core.solve import driver
from jaxml.svm._dual import Decomposition, OneVsOne
from jaxml.svm._gradients import one_vs_one
from jaxml.svm._kernels import Kernel
from jaxml.svm._objective import Loss, primal
from jaxml.svm._scores import KernelParams


def solve(
    rows: AnyRows, loss: Loss, kernel: Kernel, classes: int, budget: driver.Budget, progress: bool | None
) -> tuple[KernelParams, Array, Info]:
    """The parameters, with the support vectors first; their number; and the outcome."""
    y, budget = rows.vectors[0], budget.given(rows.valid)
    size = rows.m if is_traced(y) or classes == 2 else int(np.sort(np.bincount(y, minlength=2))[-2:].sum())
    if isinstance(rows, Rows):
        problem = OneVsOne(rows, loss, kernel, classes, size)
        return _finish(problem, *_solve(problem, budget, progress))
    # NumPy solves each pair whole. On a CPU it takes pairs of 2,048 rows, and 16,384 rows over all the pairs.
    most = 16 * platform.current().on_host
    if kernel.runs_on_host and size**2 <= most and 256 * rows.m * (classes - 1) <= most:
        problem = OneVsOne(Rows(rows.whole(), rows.weight), loss, kernel, classes, size)
        return _finish(problem, *_solve(problem, budget, progress))

    # The kernel is computed for the true rows alone, so a coarse ladder costs little.
    (x, y, w), m = rows.whole(), _round_up(rows.m)
    columns = ladder.padded(x, m), np.pad(y, (0, m - len(y)), constant_values=classes), ladder.padded(w, m)
    problem = OneVsOne(Rows(columns, rows.weight), loss, kernel, classes, _round_up(size))
    with on_host(False):
        reached = _solve(jax.device_put(problem), budget, progress)
    return _finish(problem, *jax.tree.map(np.asarray, reached))


def _round_up(count: int) -> int:
    """To a power of 2. A pair of classes that is solved whole has the square of this, so it gets half a step too."""
    size = max(platform.power_of_two(2 * count - 1), 64)
    return 3 * size // 4 if count <= 3 * size // 4 <= 1024 else size


def _solve(problem: OneVsOne, budget: driver.Budget, progress: bool | None) -> tuple[tuple[Array, Array], Info]:
    def run(problem: OneVsOne, budget: driver.Budget) -> Any:
        return driver.solve(Decomposition(problem), budget, progress)

    # The lanes of a `vmap` pick different rows, so they share no work. Side by side on a CPU they take 4 times as long.
    return one_at_a_time(run)(*stop_gradient((problem, budget))) if is_traced(problem, budget) else run(problem, budget)


@compiled_if_traced
def _finish(problem: OneVsOne, reached: tuple[Array, Array], info: Info) -> tuple[KernelParams, Array, Info]:
    rows, classes, y = problem.rows, problem.classes, problem.rows.columns[1]
    table, intercepts = with_gradient_of(reached, lambda a: one_vs_one(*a), (*stop_gradient(reached), problem))
    table = table.reshape(classes, rows.m).T
    if classes == 2:
        coef, intercept = xp.sum(table, axis=1), intercepts[0]
    else:
        others = xp.where(xp.arange(classes) > y[:, None], table, -table)
        own = np.finfo(table.dtype).tiny - xp.sum(others, axis=1, keepdims=True)  # it also marks the class
        coef = xp.where(xp.arange(classes) == y[:, None], own, others)
        intercept = set_at(xp.zeros((classes, classes), table.dtype), tuple(problem.pairs.T), intercepts)
        intercept = intercept.T - intercept
    unused = xp.all(table == 0, axis=1)
    order = xp.argsort(unused, stable=True)
    params = KernelParams(rows.take(order)[0], coef[order], intercept)
    cost = with_gradient_of(info.cost, lambda a: primal(*a), (rows, params, problem.loss, problem.kernel))
    params, cost = driver.nan_if_invalid(info, (params, cost))
    return params, xp.sum(~unused, dtype=np.int32), info._ended(cost)
