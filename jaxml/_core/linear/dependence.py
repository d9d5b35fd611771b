"""Dividing a coefficient among dependent columns as `l2` asks, after an iterative fit.

Under a weak penalty that hardly changes the cost, so the test of convergence does not see it. It changes no score.
"""

from typing import Any

import numpy as np
from jax import Array

from jaxml._core.backend.control import when
from jaxml._core.backend.namespace import xp
from jaxml._core.linear import rank
from jaxml._core.linear.least_squares import has_gram
from jaxml._core.linear.objective import scores_at
from jaxml._core.linear.problem import Problem
from jaxml._core.rows.rows import Rows

_ROWS_PER_COLUMN = 16  # of a sample


def with_least_penalty(problem: Problem, theta: Array, is_wanted: Any) -> Array:
    rows, l2 = problem.rows, problem.penalty.l2
    if problem.penalty.l1 is not None or not has_gram(rows.m, rows.n, rows.is_sparse):
        return theta
    # Outside a classifier the curvature may be huge, so any penalty is taken to be weak.
    l2 = l2 if problem.family.is_classifier else 1e-12 * l2
    is_weak = xp.any(l2 > 0) & xp.any(problem.columns.mean_square * rows.weight > rank.WEAK * l2)

    def divided() -> Array:
        if problem.sample is None:
            return when(
                _may_be_dependent(problem, l2), lambda: theta - _null_part(problem, rows.densified(), l2, theta), theta
            )
        part = _null_part(problem, problem.sample.one_in(8), l2, theta)

        def checked() -> Array:
            """Columns may be dependent in the sample alone, as they are if it lacks a level."""
            moved, size = (
                rows.sum(_squared_scores, part, blas=True),
                xp.sum(part[:, :-1] ** 2 * problem.columns.mean_square),
            )
            return when(moved > 1e-9 * size * rows.weight, lambda: _null_part(problem, rows, l2, theta), part)

        return theta - when(xp.any(part != 0), checked, part)

    return when(is_wanted & is_weak, divided, theta)


def _may_be_dependent(problem: Problem, l2: Array) -> Any:
    """False if a sample of the rows has full rank, and each column is about as large there as in the whole table."""
    rows = problem.rows
    stride = rows.m // (_ROWS_PER_COLUMN * rows.n)
    if stride < 4 or rows.is_sparse or rows.is_in_parts or rank.is_cheap(sample := rows.one_in(stride)):
        return np.True_
    design, factor = rank.start(sample, problem.for_each_parameter(l2), problem.fit_intercept)
    is_alike = xp.all(8 * design.noise.squares[:-1] >= problem.columns.mean_square * rows.weight)
    return ~(factor.is_settled & is_alike)


def _null_part(problem: Problem, rows: Rows, l2: Array, theta: Array) -> Array:
    design, factor = rank.settled(rows, problem.for_each_parameter(l2), problem.fit_intercept)
    is_sound = factor.is_settled & ~rank.outliers_hide_columns(
        rows, design.noise, rank.null_probe(factor, design.noise)
    )
    # An empty column needs no help, and in a sample it may only be a rare one.
    return factor.solve(theta * design.metric * (design.noise.squares > 0), factor.is_null & is_sound)


def _squared_scores(theta: Array, x: Array, y: Array, w: Array) -> Array:
    return xp.sum(w * scores_at(theta, x) ** 2)
