"""The fit of an exact kernel machine: its dual, and the way from the multipliers to its parameters."""

from typing import Any

import numpy as np
from jax import Array

from jaxml._core.backend.control import stop_gradient
from jaxml._core.backend.derivatives import with_gradient_of
from jaxml._core.backend.factors import one_at_a_time
from jaxml._core.backend.linalg import set_at
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled
from jaxml._core.info import Info
from jaxml._core.rows.rows import Rows
from jaxml._core.solve import driver
from jaxml.svm._dual import Decomposition, OneVsOne
from jaxml.svm._gradients import one_vs_one
from jaxml.svm._kernels import Kernel
from jaxml.svm._objective import Loss, primal
from jaxml.svm._scores import KernelParams


def solve(
    rows: Rows, loss: Loss, kernel: Kernel, classes: int, size: int, budget: driver.Budget, progress: bool | None
) -> tuple[KernelParams, Array, Info]:
    """The parameters, with the support vectors first; their number; and the outcome. No pair of classes has more than
    `size` rows."""
    problem = OneVsOne(rows, loss, kernel, classes, size)

    def run(problem: OneVsOne, budget: driver.Budget) -> Any:
        return driver.solve(Decomposition(problem), budget, progress)

    # The lanes of a `vmap` pick different rows, so they share no work. Side by side on a CPU they take 4 times as long.
    return _finish(problem, *one_at_a_time(run)(*stop_gradient((problem, budget.given(rows.valid)))))


@compiled
def _finish(problem: OneVsOne, reached: tuple[Array, Array], info: Info) -> tuple[KernelParams, Array, Info]:
    rows, classes, y = problem.rows, problem.classes, problem.rows.columns[1]
    table, intercepts = with_gradient_of(reached, lambda a: one_vs_one(*a), (*stop_gradient(reached), problem))
    table = table.reshape(-1, rows.m).T
    if classes == 2:
        coef, intercept = table[:, 0], intercepts[0]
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
