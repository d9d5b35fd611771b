"""The ways in which a small decrement is not a minimum: a cost with none, concavity, and rows that hide the others.

At a true minimum, Newton's step moves no row's score. If it hardly lowers the cost and still moves some, then either
those rows are on their way to infinity, or a few huge terms make the descent that is left look small.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxml._core.backend.linalg import eps, matmul, safe_divide
from jaxml._core.backend.namespace import in_numpy, xp
from jaxml._core.backend.programs import kernel
from jaxml._core.backend.reductions import minima
from jaxml._core.backend.sparse import entrywise, row_sums, squared
from jaxml._core.inputs.text import listed
from jaxml._core.linear.columns import Columns
from jaxml._core.linear.family import Family
from jaxml._core.linear.objective import Penalty, pack, scores_at, sizes_for, weighted
from jaxml._core.rows.rows import Rows
from jaxml._core.solve.status import Status, first_status

_MOVED = 0.03  # a change of score after which Newton's next step would not be negligible
_SLACK = 1e-3  # the share of a step by which a row's loss may rise along a direction that has no minimum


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


def count_classes(y: Array, w: Array, weight: Array, fit_intercept: bool) -> Classes:
    y = y.astype(w.dtype)
    first, last, lightest = minima([y, -y, w], w > 0)
    return Classes((first == -last) & fit_intercept, math.log(2) * xp.maximum(lightest / weight, 1e-12))


def review(
    rows: Rows, family: Family, penalty: Penalty, columns: Columns, theta: Array, step: Array, slack: float = _SLACK
) -> Array:
    """See `newton.Problem.review`. There is no minimum if some rows move, no row's loss rises far along the step, and
    nothing holds the coefficients back. An outlier moves too, but by a step that is tiny in the column's usual size.
    """
    reach, is_free = abs(step) * xp.sqrt(pack(columns.ordinary_square, 1)), penalty.is_free(step)
    free, held = xp.sum(xp.where(xp.stack([is_free, ~is_free]), reach, 0), axis=(1, 2))
    allowed = slack * (free if family.is_user_defined else xp.minimum(free, 1))
    given = family, xp.concatenate([theta, step]), allowed
    moved, rising = rows.sum(_count_moves, *given, **sizes_for(len(theta)))
    has_no_minimum = (moved > 0) & (rising == 0) & (held <= allowed) & (family.if_unbounded is not None)
    # A class that never occurs has an intercept of minus infinity, and the others are still right.
    is_absent_class = family.is_classifier & ~penalty.is_unpenalised.any()
    return first_status(
        ((moved == 0) | (has_no_minimum & is_absent_class), Status.CONVERGED),
        (has_no_minimum, family.if_unbounded or Status.MAX_STEPS),
    )


@kernel
def _count_moves(family: Family, both: Array, allowed: Array, x: Array, y: Array, w: Array) -> Array:
    """The rows that the step moves, and those whose loss rises far along it. `both` are the parameters and the step."""
    z, change = xp.split(scores_at(both, x), 2)
    top, gap, size = z[0], abs(z), abs(change)
    if len(z) > 1:  # each class is measured from the most likely one
        top = xp.max(z, axis=0)
        gap, size = top - z, abs(change - xp.max(xp.where(z == top, change, -np.inf), axis=0))
    is_seen = size > _MOVED
    if family.recession is None:
        # In a loss's tail, each Newton step takes a fair share off the residual, which keeps its sign far ahead.
        (_, residual, curvature), far = family.terms(z, y), family.terms(z + 1000 * change, y)[1]
        (rise,) = xp.where(far * change <= 0, 0, size)
        is_seen = (rise == 0) & (curvature * size > 0.3 * abs(residual)) if family.is_user_defined else is_seen
    else:
        rise = family.recession(change[0] if len(z) == 1 else change, family.arguments(z, y)[1])
    has_moved = xp.any(is_seen & (size > 1e-3 * gap), axis=0)
    is_counted = xp.stack([has_moved, rise > allowed * (1 + abs(top))]) & (w > 0)
    return xp.sum(is_counted, axis=1, dtype=w.dtype)


def outliers_hide_descent(
    rows: Rows, family: Family, penalty: Penalty, columns: Columns, theta: Array, enough: Array
) -> Array:
    """Whether the curvature of rows with outliers, such as 9999999 for "missing", hides the gradient of the others."""
    limits = xp.where(columns.has_outliers, columns.outlier_limit, np.inf)
    slope, outlying, in_several, ordinary = rows.sum(_outlier_sums, family, theta, limits, **sizes_for(len(theta)))
    ordinary = ordinary + penalty.l2
    # A row with outliers in several columns leaves the rest of their Hessian below rounding.
    is_hidden = xp.any(xp.sum(columns.has_outliers & (eps(rows.dtype) * in_several > 10 * ordinary), axis=1) > 1)
    if len(theta) <= 2 or penalty.l1 is not None:
        return is_hidden
    # Such a row may fix only the differences of classes, and a block-diagonal preconditioner takes it to fix each.
    tied = columns.has_outliers & (outlying > 100 * ordinary)
    slope, curvature = (xp.sum(xp.where(tied, a, 0), axis=0) for a in (slope + penalty.l2 * theta[:, :-1], ordinary))
    return is_hidden | (xp.sum(safe_divide(slope**2, curvature)) > 100 * enough * rows.weight)


@kernel
def _outlier_sums(family: Family, theta: Array, limits: Array, x: Array, y: Array, w: Array) -> tuple[Any, ...]:
    _, residual, curvature = family.terms(scores_at(theta, x), y)
    h, squares = weighted(w, curvature), squared(x)
    outliers = row_sums(entrywise(lambda a, limit: (a > limit).astype(a.dtype), squares, limits))
    diagonals = (matmul(h * rows, squares) for rows in (outliers > 0, outliers > 1, outliers == 0))
    return matmul(weighted(w, residual), x), *diagonals


def means_hide_descent(rows: Rows, family: Family, theta: Array) -> Array:
    """Under a log link: whether rows whose mean is rounding beside the others' are plainly not fitted."""
    y, w = rows.vectors
    least = xp.log(16 * eps(w.dtype) * xp.sum(w / rows.weight * (y[:, 0] if y.ndim == 2 else y)))
    slope, curvature = rows.sum(_sums_of_small_means, family, theta, least, **sizes_for(1))
    return slope**2 > 4 * curvature


@kernel
def _sums_of_small_means(family: Family, theta: Array, least: Array, x: Array, y: Array, w: Array) -> tuple[Any, ...]:
    z = scores_at(theta, x)
    w = w * (family.arguments(z, y)[0] < least)
    return tuple(xp.sum(weighted(w, terms)) for terms in family.terms(z, y)[1:])


def is_concave(rows: Rows, family: Family, theta: Array) -> Array:
    """Whether some rows have a negative curvature that is more than rounding."""
    negative, total = rows.sum(_signs_of_curvature, family, theta, **sizes_for(len(theta)))
    return negative > 100 * eps(rows.dtype) * total


def _signs_of_curvature(family: Family, theta: Array, x: Array, y: Array, w: Array) -> tuple[Array, Array]:
    loss, residual, h = family.terms(scores_at(theta, x), y, signed=True)
    # Where a loss is nearly straight, autodiff gives its curvature as a difference of terms of about this size.
    rounding = 100 * eps(h.dtype) * safe_divide(residual, abs(loss)) * residual
    return xp.sum(weighted(w, xp.maximum(-h - rounding, 0))), xp.sum(weighted(w, abs(h)))


def blame(step: Any, penalty: Penalty, columns: Columns, names: Any, status: Status) -> str:
    """A sentence that names the columns which add most to the last `step` of a concrete fit with no minimum."""
    step = np.where(in_numpy(penalty.is_free, step), step, 0)
    diverging = np.abs(step).max(axis=0) * np.sqrt(np.append(columns.mean_square, np.float32(1e-4)))
    order = np.argsort(-diverging)
    blamed = [names[j] for j in order[diverging[order] >= 0.3 * diverging.max()] if j < len(names)]
    if not blamed:
        return " But l2 does not hold an intercept, which is what grows here: every y is 0, or a class never occurs."
    what = "The classes are separated" if status is Status.SEPARABLE else "That happens"
    return f" {what} mainly {'by' if status is Status.SEPARABLE else 'in'} X column {listed(blamed)}."
