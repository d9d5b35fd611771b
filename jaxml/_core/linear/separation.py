"""The ways in which a small decrement is not a minimum: a cost with none, concavity, and outliers in the Hessian."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxml._core.backend.control import FALSE, for_each, when
from jaxml._core.backend.linalg import eps, matmul, safe_divide
from jaxml._core.backend.namespace import xp
from jaxml._core.data.blocks import AnyRows
from jaxml._core.data.sparse import entrywise, row_sums, squared
from jaxml._core.data.text import listed
from jaxml._core.host import compiled_if_on_device
from jaxml._core.linear.columns import Columns
from jaxml._core.linear.family import Family, block_function
from jaxml._core.linear.objective import Penalty, pack, scores, sizes_for, unpack, weighted
from jaxml._core.solve.newton import Solution
from jaxml._core.solve.status import Status, first_status


class Classes(NamedTuple):
    """What a classifier's labels and weights say of its cost.

    Attributes:
        only_one: whether the intercept alone can drive the cost to 0.
        separated: a cost so low that every row must be on its own side.
    """

    only_one: Array
    separated: Array

    def complete_separation(self, cost: Array, penalty: Penalty) -> Array:
        """The status if `cost` proves that there is no minimum, else `MAX_STEPS`."""
        low = cost < self.separated
        return first_status((low & self.only_one, Status.ONE_CLASS), (low & penalty.is_zero, Status.SEPARABLE))


@compiled_if_on_device
def count_classes(y: Array, w: Array, fit_intercept: bool) -> Classes:
    only_one = xp.max(xp.where(w > 0, y, -1)) == xp.min(xp.where(w > 0, y, 2**30))
    lightest = xp.min(xp.where(w > 0, w, np.inf)) / xp.sum(w)
    return Classes(only_one & fit_intercept, math.log(2) * xp.maximum(lightest, 1e-12))


def is_separable(rows: AnyRows, family: Family, penalty: Penalty, theta: Array, step: Array, status: Array) -> Array:
    """Whether every row is on its own side, or the cost has no minimum in some part (quasi-separation).

    The cost then levels out while some coefficients are still on their way to infinity. At a true optimum the Newton
    `step` moves no score. On the way to infinity it widens some rows' margins by about 1, and narrows none.
    """
    widening, narrowing, total, wrong = _changes(rows, family, penalty, theta, step)
    drifting = xp.any((widening > 1e-3 * total) & (narrowing < 0.05 * widening))
    return (wrong == 0) | (drifting & ((status == Status.CONVERGED.value) | (status == Status.STALLED.value)))


def drift(rows: AnyRows, family: Family, penalty: Penalty, columns: Columns, solution: Solution) -> Array:
    """The move of the last several steps together, if it meets the second test of `is_separable`, and else zeros.

    If the way to infinity is not along one column, rounding takes its curvature, and the last step no longer shows it.
    A subsampled Hessian may also miss that curvature, and go the whole way in one jump. From that far back a true
    optimum is far off too, so then no margin at all may narrow. An outlier's margin also grows, but toward an optimum.
    """

    def since(given: tuple[Array, Array]) -> Array:
        start, most_narrowing = given
        travel = (solution.params - start) / 4

        def drifts() -> Array:
            widening, narrowing, total, _ = _changes(rows, family, penalty, start, travel)
            return xp.any((widening > total / 2) & (narrowing <= most_narrowing * widening))

        may_drift = may_move_scores(travel, columns, family) & ~xp.any(columns.has_outliers)
        if xp.on_host and may_drift and not family.is_foreign:  # a far lighter pass than that of `drifts`
            may_drift = rows.sum(_moved_rows, travel, blas=True) > 0
        return xp.where(when(may_drift, drifts, FALSE), travel, 0)

    starts = xp.stack([solution.earlier, solution.before_jump])
    return for_each(since, (starts, xp.asarray([0.05, 0], rows.dtype))).sum(axis=0)


def _moved_rows(step: Array, x: Array, y: Array, w: Array) -> Array:
    """A margin, or the log of a curvature, moves at most about twice as far as the scores do."""
    return xp.sum((abs(scores(unpack(step), x)) > 0.05) & (w > 0), dtype=w.dtype)


def may_move_scores(step: Array, columns: Columns, family: Family) -> Array:
    """A test that needs no pass. On the way to infinity, a step changes some scores by about 1."""
    return (xp.sum(abs(step) * xp.sqrt(pack(columns.nonzero_square, 1))) > 0.01) | family.is_foreign


def _changes(rows: AnyRows, family: Family, penalty: Penalty, theta: Array, step: Array) -> tuple[Array, ...]:
    unheld = penalty.without_limit(theta), penalty.without_limit(step)
    return rows.sum(
        _margin_changes if family.margins else _curvature_changes, family, theta, *unheld, **sizes_for(len(theta))
    )


def divergence(rows: AnyRows, family: Family, penalty: Penalty, columns: Columns, solution: Solution) -> Array:
    """How much each column, and last the intercept, adds to the direction in which the scores leave."""
    theta, step = solution[:2]
    if solution.earlier is not None and (travel := drift(rows, family, penalty, columns, solution)).any():
        step = travel
    direction = penalty.without_limit(theta if _changes(rows, family, penalty, theta, step)[3] == 0 else step)
    return xp.max(abs(direction), axis=0) * xp.sqrt(pack(columns.mean_square, 1e-4))


def is_concave(rows: AnyRows, family: Family, theta: Array) -> Array:
    """Whether some rows have a negative curvature that is more than rounding."""
    negative, total = rows.sum(_signs_of_curvature, family, theta, **sizes_for(len(theta)))
    return negative > 100 * eps(rows.dtype) * total


@block_function
def _signs_of_curvature(family: Family, theta: Array, x: Array, y: Array, w: Array) -> tuple[Array, Array]:
    loss, residual, h = family.terms(scores(unpack(theta), x), y, signed=True)
    # Where a loss is nearly straight, autodiff gives its curvature as a difference of terms of about this size.
    rounding = 100 * eps(h.dtype) * safe_divide(residual, abs(loss)) * residual
    return xp.sum(weighted(w, xp.maximum(-h - rounding, 0))), xp.sum(weighted(w, abs(h)))


def blame(diverging: Any, names: Any, status: Status) -> str:
    """A sentence that names the columns with the largest `divergence`."""
    order = np.argsort(-diverging)
    blamed = [names[j] for j in order[diverging[order] >= 0.3 * diverging.max()] if j < len(names)]
    if not blamed:
        return " But l2 does not hold an intercept, which is what grows here: every y is 0, or a class never occurs."
    what = "The classes are separated" if status is Status.SEPARABLE else "That happens"
    return f" {what} mainly {'by' if status is Status.SEPARABLE else 'in'} X column {listed(blamed)}."


def _margins(family: Family, z: Array, y: Array) -> Array:
    margins: Callable[[Array, Array], Array] = family.margins  # type: ignore[assignment]
    return margins(z, y)


@block_function
def _margin_changes(
    family: Family, theta: Array, free: Array, step: Array, x: Array, y: Array, w: Array
) -> tuple[Array, ...]:
    """`free` is the part of `theta` that no penalty holds."""
    residual, loss = family.terms(scores(unpack(theta), x), y)[1], family.terms(scores(unpack(free), x), y)[0]
    gain = _margins(family, scores(unpack(step), x), y)
    return *_by_gain(gain, weighted(w, xp.abs(residual) * gain**2)), xp.sum(xp.where(loss >= math.log(2) * 0.999, w, 0))


@block_function
def _curvature_changes(
    family: Family, theta: Array, free: Array, step: Array, x: Array, y: Array, w: Array
) -> tuple[Array, ...]:
    """For a loss with no margins. In its tail the slope and the curvature fall by a factor of e at each Newton step, as
    they do when a margin widens by 1, and far ahead the slope still has its sign."""
    z, change = scores(unpack(theta), x), scores(unpack(step), x)
    (_, residual, h), later, far = (family.terms(z + t * change, y) for t in (0, 1, 100))
    fall = -xp.log(xp.where(h > 0, xp.maximum(safe_divide(later[2], h), 1e-4), 1))
    levels_off = (xp.sign(far[1]) * xp.sign(residual) >= 0) & (abs(later[1]) <= abs(residual) * xp.exp(-fall / 2))
    gain = xp.where(levels_off & (fall > 0), fall, -abs(fall))
    # A level's only nonzero count keeps the minimum finite. Its curvature is tiny, so it is weighted by its residual.
    size = xp.where(gain < 0, xp.maximum(h, abs(residual)), h)
    return *_by_gain(gain, weighted(w, size * change**2)), xp.sum(w)


def _by_gain(gain: Array, energy: Array) -> list[Array]:
    return [xp.sum(xp.where(part, energy, 0), axis=1) for part in (gain > 0.4, gain < -0.05, True)]


def outliers_hide_descent(
    rows: AnyRows, family: Family, penalty: Penalty, columns: Columns, theta: Array, step: Array, enough: Array
) -> Array:
    """Whether the curvature of rows with outliers, such as 9999999 for "missing", hides the gradient of the others."""
    limits = xp.where(columns.has_outliers, columns.outlier_limit, np.inf)
    leaving, slope, outlying, in_several, ordinary = rows.sum(
        _outlier_sums, family, theta, step, limits, rows.weight, **sizes_for(len(theta))
    )
    ordinary = ordinary + penalty.l2
    # A row with outliers in several columns leaves the rest of their Hessian below rounding.
    rounded_away = xp.sum(columns.has_outliers & (eps(rows.dtype) * in_several > 10 * ordinary), axis=1) > 1
    hidden = (leaving > 0) | xp.any(rounded_away)
    if len(theta) <= 2 or penalty.l1 is not None:
        return hidden
    # Such a row may fix only the differences of classes, and a block-diagonal preconditioner takes it to fix each.
    tied = columns.has_outliers & (outlying > 100 * ordinary)
    slope, curvature = (xp.sum(xp.where(tied, a, 0), axis=0) for a in (slope + penalty.l2 * theta[:, :-1], ordinary))
    return hidden | (xp.sum(safe_divide(slope**2, curvature)) > 100 * enough * rows.weight)


@block_function
def _outlier_sums(
    family: Family, theta: Array, step: Array, limits: Array, total: Array, x: Array, y: Array, w: Array
) -> tuple[Any, ...]:
    _, residual, curvature = family.terms(scores(unpack(theta), x), y)
    h, squares = weighted(w, curvature), squared(x)
    outliers = row_sums(entrywise(lambda a, limit: (a > limit).astype(a.dtype), squares, limits))
    # p(1 - p) → 0 as a margin grows, so the Hessian overstates the curvature of a row whose margin is still growing.
    widens = family.margins is not None and _margins(family, scores(unpack(step), x), y) > 0.4
    leaving = xp.sum((outliers > 0) & widens & (h > 1e-30 * total), dtype=w.dtype)
    diagonals = (matmul(h * rows, squares) for rows in (outliers > 0, outliers > 1, outliers == 0))
    return leaving, matmul(weighted(w, residual), x), *diagonals
