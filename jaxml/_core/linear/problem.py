"""A linear model's cost as a problem for the solver."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array

from jaxml._core.backend import platform
from jaxml._core.backend.control import FALSE, pytree, static, when
from jaxml._core.backend.linalg import eps, safe_rsqrt
from jaxml._core.backend.namespace import xp
from jaxml._core.data.blocks import AnyRows, compiled_unless_blocks
from jaxml._core.host import compiled_if_on_device
from jaxml._core.linear import curvature, separation
from jaxml._core.linear.columns import Columns, measure_columns
from jaxml._core.linear.family import Family, block_function
from jaxml._core.linear.objective import (
    Linear,
    Penalty,
    by_class,
    mean_gradient,
    pack,
    residual_sum,
    scores,
    sizes_for,
    unpack,
    weighted,
)
from jaxml._core.linear.preconditioners import zero_mean
from jaxml._core.solve.lbfgs import Preconditioner
from jaxml._core.solve.newton import Point
from jaxml._core.solve.status import first_status


@pytree
class Problem:
    """The cost in the solver's parameters, whose intercept is the score at `rows.origin`, less `family.label_origin`.

    Attributes:
        columns: `None` for a direct solver, which does not need them.
        classes: `None` unless the family is a classifier.
        least_norm: whether steps must stay in the span of the rows.
    """

    rows: AnyRows
    family: Family
    penalty: Penalty
    columns: Columns
    classes: separation.Classes | None
    fit_intercept: bool = static()
    least_norm: bool = static(default=False)

    @classmethod
    def of(
        cls,
        rows: AnyRows,
        family: Family,
        penalty: Penalty,
        fit_intercept: bool,
        scores: int,
        *,
        measure: bool = True,
        link: str | None = None,
    ) -> "Problem":
        """For rows and a penalty that have no gradient. A `link`, `"log"` or `"logit"`, gives a start near the mean."""
        if fit_intercept:
            origin, label_origin = _origins(rows, family.is_of_residuals)
            if not family.is_of_residuals and (link or family.has_offset):
                label_origin = _level(*rows.vectors, link)
            rows, family = rows.with_origin(origin), dataclasses.replace(family, label_origin=label_origin)
        rows = sized(rows, scores)
        classes = family.margins and separation.count_classes(rows.vectors[0], rows.w, fit_intercept)
        columns: Any = measure_columns(rows) if measure else None
        return cls(rows, family, penalty, columns, classes, fit_intercept)

    @property
    def bounds(self) -> tuple[Array, Array] | None:
        """Of each parameter."""
        if self.penalty.bounds is None:
            return None
        zeros, (lower, upper) = xp.zeros(self.rows.n, self.rows.dtype), self.penalty.bounds
        return pack(zeros + lower, -np.inf), pack(zeros + upper, np.inf)

    def within_bounds(self, theta: Array, move: Array) -> Array:
        return move if (bounds := self.bounds) is None else xp.clip(move, bounds[0] - theta, bounds[1] - theta)

    def moved(self, theta: Array, move: Array) -> Array:
        """`theta + move`, exactly on any bound that it reaches."""
        if (bounds := self.bounds) is None:
            return theta + move
        inside = xp.clip(theta + move, *bounds)
        return xp.where(move <= bounds[0] - theta, bounds[0], xp.where(move >= bounds[1] - theta, bounds[1], inside))

    @property
    def l1(self) -> Any:
        """The weight of each parameter's absolute value in the cost, or `None`."""
        return None if self.penalty.l1 is None else self._for_each_parameter(self.penalty.l1)

    @property
    def l2(self) -> Array:
        return self._for_each_parameter(self.penalty.l2)

    def _for_each_parameter(self, weight: Array) -> Array:
        return pack(xp.zeros(self.rows.n, self.rows.dtype) + weight / self.rows.weight, 0)

    def centre_classes(self, theta: Array) -> Array:
        """`theta` summing to 0 over the classes, if the loss allows that shift. Under `l1` the coefficients stay, since
        their best shift is another."""
        if not self.family.is_shift_invariant:
            return theta
        centred = zero_mean(theta)
        return centred if self.penalty.l1 is None else pack(theta[:, :-1], centred[:, -1])

    def from_public(self, params: Linear) -> Array:
        coef, intercept = by_class(params)
        return self.centre_classes(pack(coef, intercept - self._shift(coef) if self.fit_intercept else 0))

    def uncentred(self, theta: Array) -> Array:
        """The inverse of `from_public`, still as one array."""
        coef, intercept = unpack(theta)
        return self.centre_classes(pack(coef, intercept + self._shift(coef)) if self.fit_intercept else theta)

    def _shift(self, coef: Array) -> Array:
        label_origin = 0 if self.family.label_origin is None else self.family.label_origin
        return label_origin - xp.multiply(coef, self.rows.origin).sum(axis=1)

    def evaluate(self, theta: Array) -> Point:
        return self.point(theta, *self.rows.sum(_evaluate, self.family, theta, **sizes_for(len(theta))))

    def point(self, theta: Array, loss: Array, size: Array, grad: Array, hessian: Any = None) -> Point:
        """From the sums over the rows."""
        (coef, _), weight = unpack(theta), self.rows.weight
        penalty = self.penalty.value(coef)
        grad = pack(grad[:, :-1] + self.penalty.l2 * coef, grad[:, -1] if self.fit_intercept else 0)
        return Point(theta, (loss + penalty) / weight, (size + penalty) / weight, grad / weight, hessian)

    def ridge(self, point: Point, decrement: Array) -> Array:
        """What to add to the diagonal of the loss's Hessian: the penalty, and damping that fades with `decrement`."""
        if self.family.is_quadratic:
            return self.l2
        # Far from the optimum, an undamped step gives rare columns huge coefficients, which the penalty then needs
        # hundreds of steps to take back.
        sizes = pack(xp.minimum(self.columns.nonzero_square, self.columns.outlier_limit), 1)
        # Where the curvature has underflowed, a gradient must still count toward the decrement.
        floor = (abs(point.grad).max(axis=0) * safe_rsqrt(64 * point.scale)) ** 2
        return self.l2 + 0.02 * decrement * sizes * (not self.family.is_foreign) + floor

    def precondition(self, point: Point, decrement: Array, is_rough: Any = False) -> Preconditioner:
        if self.least_norm:
            return curvature.in_one_unit(self.rows, self.columns, self.fit_intercept)
        ridge = self.ridge(point, decrement)
        return self.precondition_with(point.params, ridge, self.family.is_shift_invariant, is_rough)

    def precondition_with(
        self, theta: Array, ridge: Array, centre_classes: bool, is_rough: Any = False
    ) -> Preconditioner:
        at = curvature.Curvature(self.family, theta, self.columns, ridge, is_rough)
        return dataclasses.replace(
            curvature.precondition(self.rows, at, self.fit_intercept), centre_classes=centre_classes
        )

    def is_long(self, move: Array) -> Array:
        return (move * move * pack(self.columns.nonzero_square, 1)).max() > 4

    def is_false_convergence(self, theta: Array, step: Array, enough: Array) -> Array:
        given = self.rows, self.family, self.penalty, self.columns, theta, step, enough
        return when(xp.any(self.columns.has_outliers), lambda: separation.outliers_hide_descent(*given), FALSE)

    def status_if_unbounded(self, cost: Array) -> Array:
        return first_status() if self.classes is None else self.classes.complete_separation(cost, self.penalty)

    def gradient(self, theta: Array) -> Array:
        """As `evaluate`, but with derivatives in every weight, and with the slope of `l1`."""
        return mean_gradient(self.family, theta, self.rows, self.penalty)

    def preconditioner(self, theta: Array) -> Callable[[Array], Array]:
        form = self.precondition_with(theta, self.l2, self.family.is_shift_invariant)
        return lambda grad: form.matvec(form.rmatvec(grad))


def sized(rows: AnyRows, scores: int) -> AnyRows:
    """The rows, laid out for the passes of a fit."""
    # With several scores, the products must outweigh the arithmetic on them, and BLAS is slow at those of a long table.
    is_wide = rows.m * rows.n <= 8 * platform.current().on_host and rows.n >= 32 * scores
    return rows.sized_for(4 * scores, many_passes=True, matvecs=scores == 1 or is_wide)


@compiled_unless_blocks
def _origins(rows: AnyRows, of_labels: bool) -> tuple[Array, Array | None]:
    return rows.typical_row(), rows.typical_label() if of_labels else None


@compiled_if_on_device
def _level(y: Array, w: Array, link: str | None) -> Array:
    """A constant score at which the mean is about that of `y`, or else one that cancels the offset."""
    y, offset = (y[:, 0], y[:, 1]) if y.ndim == 2 else (y, xp.zeros_like(y))
    w, tiny = w / xp.sum(w), 1e-15
    if link != "log":
        share = xp.clip(xp.sum(w * y), 1e-6, 1 - 1e-6)
        return (0 if link is None else xp.log(share / (1 - share))) - xp.sum(w * offset)
    top = xp.max(xp.where(w > 0, offset, -np.inf))
    return xp.log(xp.maximum(xp.sum(w * y), tiny) / xp.sum(w * xp.exp(xp.minimum(offset - top, 0)))) - top


def loss_and_size(family: Family, z: Array, loss: Array, curvature: Array, w: Array) -> tuple[Array, Array]:
    """The sum of the losses, and its size. A loss that is negative or near 0 has the size of its rounding errors."""
    total = weighted(w, loss).sum()
    if family.margins is not None:  # a classifier's loss keeps its digits all the way to 0
        return total, total
    squares, least = z * z, 0.0
    if not family.is_quadratic:
        # Where there is no minimum, the least size ends the descent before the curvature underflows.
        squares, least = squares + (0 if family.label_origin is None else 1), eps(z.dtype) ** 3
    return total, xp.sum(weighted(w, abs(loss) + least + math.sqrt(eps(z.dtype)) * xp.sum(curvature * squares, axis=0)))


@block_function
def _evaluate(family: Family, theta: Array, x: Array, y: Array, w: Array) -> tuple[Array, Array, Array]:
    z = scores(unpack(theta), x)
    loss, residual, curvature = family.terms(z, y)
    return *loss_and_size(family, z, loss, curvature, w), residual_sum(weighted(w, residual), x)
