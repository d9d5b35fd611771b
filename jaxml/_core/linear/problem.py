"""A linear model's cost as a problem for the solver."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jax import Array

from jaxml._core.backend.control import FALSE, cond, either, pytree, static, when
from jaxml._core.backend.linalg import eps, safe_divide, safe_rsqrt
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled, kernel
from jaxml._core.linear import curvature, separation
from jaxml._core.linear.columns import Columns, few_rows, measure_columns, medians, origin_and_sizes
from jaxml._core.linear.family import Family
from jaxml._core.linear.objective import (
    Linear,
    Penalty,
    by_class,
    mean_gradient,
    pack,
    residual_sum,
    scores_at,
    sizes_for,
    unpack,
    weighted,
)
from jaxml._core.linear.preconditioners import Centred, zero_mean
from jaxml._core.rows.rows import Rows
from jaxml._core.solve.conjugate import conjugate_steps
from jaxml._core.solve.lbfgs import Preconditioner, Renewal
from jaxml._core.solve.newton import Point
from jaxml._core.solve.status import Status, first_status

T = TypeVar("T")
_GRAM_STRIDE = 4  # while the cost is the sample's, its Hessian is that of one in so many of the sample's rows


class Survey(NamedTuple):
    """What is found of the rows before a fit. `origin` is `None` if the columns are not centred."""

    origin: Array | None
    label_origin: Array | None
    columns: Columns
    classes: separation.Classes | None
    sample: Rows | None


@compiled
def survey(
    rows: Rows,
    family: Family,
    penalty: Penalty,
    fit_intercept: bool,
    is_centred: bool,
    link: str | None,
    stride: int,
    measures_all: bool,
) -> Survey:
    """A `link`, `"log"` or `"logit"`, gives a start near the mean. A `stride` above 1 gives a sample of the rows, and
    with one of 0 the columns are not measured."""
    (origin, typical), label_origin = origin_and_sizes(rows, is_centred), None
    if fit_intercept and family.is_of_residuals:
        _, y, has_weight = few_rows(rows) if not rows.is_sparse else few_rows(Rows.of(rows.w[:, None], *rows.vectors))
        label_origin = medians(y.reshape(len(y), -1), has_weight).reshape(y.shape[1:])
    elif fit_intercept and (link or family.has_offset):
        label_origin = _level(rows.vectors[0], rows.w, link)
    rows = rows.with_origin(origin)
    sample = rows.one_in(stride) if stride > 1 else None
    columns: Any = measure_columns(rows if measures_all or sample is None else sample, typical) if stride else None
    if sample is not None and not measures_all:  # the test for a cost with no minimum must know of every column
        columns = when(penalty.is_unpenalised.any(), lambda: measure_columns(rows, typical), columns)
    classes = (
        separation.count_classes(rows.vectors[0], rows.w, rows.weight, fit_intercept) if family.is_classifier else None
    )
    return Survey(origin, label_origin, columns, classes, sample)


@pytree
class Problem:
    """The cost in the solver's parameters, whose intercept is the score at `rows.origin`, less `family.label_origin`.

    Attributes:
        classes: `None` unless the family is a classifier.
        sample: of a long table, some of its rows, whose sums estimate those of all.
        on_sample: whether the cost is, for now, that of the sample.
        starts_at_zero: whether the solver's first parameters are all 0.
        is_least_norm: whether steps must stay in the span of the rows.
    """

    rows: Rows
    family: Family
    penalty: Penalty
    columns: Columns
    classes: separation.Classes | None
    fit_intercept: bool = static()
    sample: Rows | None = None
    on_sample: Any = FALSE
    starts_at_zero: bool = static(default=False)
    is_least_norm: bool = static(default=False)

    @classmethod
    def of(cls, rows: Rows, family: Family, penalty: Penalty, fit_intercept: bool, found: Survey) -> "Problem":
        family = dataclasses.replace(family, label_origin=found.label_origin)
        return cls(
            rows.with_origin(found.origin), family, penalty, found.columns, found.classes, fit_intercept, found.sample
        )

    @property
    def has_sample(self) -> bool:
        return self.sample is not None

    @property
    def is_sampled(self) -> Any:
        return self.on_sample if self.has_sample else FALSE

    def sum(self, function: Callable[..., T], *arguments: Any, **sizes: int) -> T:
        """Over the rows whose cost this is."""
        rows: Any = self.sample
        return cond(
            self.is_sampled,
            lambda: rows.sum(function, *arguments, **sizes),
            lambda: self.rows.sum(function, *arguments, **sizes),
        )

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
        return None if self.penalty.l1 is None else self.for_each_parameter(self.penalty.l1 / self.rows.weight)

    @property
    def l2(self) -> Array:
        return self.for_each_parameter(self.penalty.l2 / self.rows.weight)

    def for_each_parameter(self, weight: Array) -> Array:
        return pack(xp.zeros(self.rows.n, self.rows.dtype) + weight, 0)

    def centre_classes(self, theta: Array) -> Array:
        """`theta` summing to 0 over the classes, if the loss allows that shift. Under `l1` the coefficients stay, since
        their best shift is another."""
        if not self.family.is_shift_invariant:
            return theta
        centred = zero_mean(theta)
        return centred if self.penalty.l1 is None else pack(theta[:, :-1], centred[:, -1])

    def from_public(self, params: Linear) -> Array:
        coef, intercept = by_class(params)
        return self.centre_classes(pack(coef, intercept * self.fit_intercept - self._shift(coef)))

    def uncentred(self, theta: Array) -> Array:
        """The inverse of `from_public`, still as one array."""
        coef, intercept = unpack(theta)
        theta = pack(coef, intercept + self._shift(coef) if self.fit_intercept else 0)
        return theta if self.penalty.l1 is None else self.centre_classes(theta)  # smooth solvers keep it centred

    def _shift(self, coef: Array) -> Any:
        label_origin = 0 if self.family.label_origin is None else self.family.label_origin
        return label_origin if self.rows.origin is None else label_origin - (coef * self.rows.origin).sum(axis=1)

    def evaluate(self, theta: Array) -> Point:
        loss, size, grad = self.sum(_evaluate, self.family, theta, **sizes_for(len(theta)))
        grad = pack(grad[:, :-1] + self.penalty.l2 * theta[:, :-1], grad[:, -1] if self.fit_intercept else 0)
        return self.point(theta, loss, size, grad / self.rows.weight)

    def point(self, theta: Array, loss: Array, size: Array, grad: Any, curvature: Any = None) -> Point:
        """From the two sums of `loss_and_size`."""
        penalty, weight = self.penalty.value(theta[:, :-1]), self.rows.weight
        # Where there is no minimum, the least size ends the descent before the curvature underflows.
        least = 0 if self.family.is_quadratic else eps(theta.dtype) ** 3
        return Point(theta, (loss + penalty) / weight, (size + penalty) / weight + least, grad, curvature)

    def decrement_bound(self, point: Point) -> Array:
        squares = xp.sum(point.grad[:, :-1] ** 2, axis=0)
        return xp.sum(xp.where(squares > 0, squares / self.l2[:-1], 0))

    def precondition(self, point: Point, renewal: Renewal) -> Preconditioner:
        if self.is_least_norm:
            return curvature.in_one_unit(self.rows, self.columns, self.fit_intercept)
        is_uniform = renewal.is_first & (self.starts_at_zero and self.family.is_classifier)
        at = curvature.Curvature(self.family, point.params, self.columns, self._ridge(point, renewal), is_uniform)

        def of_all() -> Any:
            return curvature.precondition(self.rows, at, self.fit_intercept)

        def of_sample() -> Any:
            sample: Any = self.sample
            grams = cond(
                self.is_sampled,
                lambda: curvature.grams_of(sample.one_in(_GRAM_STRIDE), at),
                lambda: curvature.grams_of(sample, at),
            )
            return curvature.factorised(grams, at, xp.broadcast_to(at.ridge, at.theta.shape), self.fit_intercept)

        form = either(renewal.from_sample, of_sample, of_all) if self.has_sample else of_all()
        return Centred(form) if self.family.is_shift_invariant else form

    def _ridge(self, point: Point, renewal: Renewal) -> Array:
        """What to add to the diagonal of the loss's Hessian: the penalty, and damping that fades near the optimum."""
        if self.family.is_quadratic:
            return self.l2
        # At the start, only the gradient tells how far off that is.
        by_gradient = xp.sum(safe_divide(point.grad**2, pack(self.columns.mean_square, 1))) / point.scale
        remaining = xp.where(renewal.is_first, xp.fmin(renewal.remaining, by_gradient), renewal.remaining)
        # Far from the optimum, an undamped step gives rare columns huge coefficients, which the penalty then needs
        # hundreds of steps to take back.
        damping = 0.02 * remaining * pack(self.columns.ordinary_square, 1) * (not self.family.is_user_defined)
        # Where the curvature has underflowed, a gradient must still count toward the decrement.
        return self.l2 + damping + (abs(point.grad).max(axis=0) * safe_rsqrt(64 * point.scale)) ** 2

    def exact_step(self, point: Point, preconditioner: Preconditioner) -> Array:
        """Newton's, by conjugate gradients. A little damping keeps rounding from going far along dependent columns."""
        sizes = xp.minimum(self.columns.mean_square, self.columns.outlier_limit)
        damping = pack(eps(sizes.dtype) / 8 * sizes, 0)

        def multiply(vector: Array) -> Array:
            given = self.family, xp.concatenate([point.params, vector])
            image, total = self.rows.sum(_hessian_times, *given, **sizes_for(len(vector)))
            image = (image + total * damping * vector) / self.rows.weight + self.l2 * vector
            return pack(image[:, :-1], image[:, -1] * self.fit_intercept)

        def smooth(grad: Array) -> Array:
            return preconditioner.matvec(preconditioner.rmatvec(grad))

        return conjugate_steps(multiply, -point.grad, smooth, 1e-7, 100)

    @property
    def needs_exact_step(self) -> Any:
        """Whether the cost may have no minimum, or outliers may hide a descent."""
        if self.family.is_quadratic:
            return FALSE
        may_be_unbounded = self.penalty.is_unpenalised.any() & (self.family.if_unbounded is not None)
        return (may_be_unbounded | xp.any(self.columns.has_outliers)) & ~self.is_sampled

    @property
    def needs_review(self) -> Any:
        """Outside a classifier, rows with a huge loss can also make the others' look like rounding."""
        if self.family.is_quadratic:
            return xp.any(self.columns.nonzero_square > 100 * self.columns.outlier_limit)
        return (self.needs_exact_step | (not self.family.is_classifier)) & ~self.is_sampled

    def review(self, theta: Array, step: Array, enough: Array, is_whitened: bool) -> Array:
        given = self.rows, self.family, self.penalty, self.columns, theta
        verdict = (
            first_status(otherwise=Status.CONVERGED) if self.family.is_quadratic else separation.review(*given, step)
        )
        if is_whitened:
            return verdict
        is_hidden = when(
            xp.any(self.columns.has_outliers), lambda: separation.outliers_hide_descent(*given, enough), FALSE
        )
        if self.family.is_exponential and self.family.if_unbounded is not None:
            is_hidden |= separation.means_hide_descent(self.rows, self.family, theta)
        return first_status((is_hidden & (verdict == Status.CONVERGED.value), Status.STALLED), otherwise=verdict)

    def status_if_unbounded(self, cost: Array) -> Array:
        return first_status() if self.classes is None else self.classes.complete_separation(cost, self.penalty)

    def gradient(self, theta: Array) -> Array:
        """As `evaluate`, but with derivatives in every weight, and with the slope of `l1`."""
        return mean_gradient(self.family, theta, self.rows, self.penalty)

    def preconditioner(self, theta: Array, ridge: Array | None = None) -> Callable[[Array], Array]:
        """About the inverse of the Hessian, in which a `ridge` can stand for the penalty."""
        at = curvature.Curvature(self.family, theta, self.columns, self.l2 if ridge is None else ridge, FALSE)
        form: Any = curvature.precondition(self.rows, at, self.fit_intercept)
        if self.family.is_shift_invariant and ridge is None:  # unlike the cost's gradient, a user's may not sum to 0
            return lambda grad: zero_mean(form.matvec(form.rmatvec(zero_mean(grad))))
        return lambda grad: form.matvec(form.rmatvec(grad))


def _level(y: Array, w: Array, link: str | None) -> Array:
    """A constant score at which the mean is about that of `y`, or else one that cancels the offset."""
    y, offset = (y[:, 0], y[:, 1]) if y.ndim == 2 else (y, xp.zeros_like(y))
    w, tiny = w / xp.sum(w), 1e-15
    if link != "log":
        share = xp.clip(xp.sum(w * y), 1e-6, 1 - 1e-6)
        return (0 if link is None else xp.log(share / (1 - share))) - xp.sum(w * offset)
    top = xp.max(xp.where(w > 0, offset, -np.inf))
    return xp.log(xp.maximum(xp.sum(w * y), tiny) / xp.sum(w * xp.exp(xp.minimum(offset - top, 0)))) - top


def times_weight(family: Family, w: Array, terms: Array) -> Array:
    return w * terms if family.is_classifier else weighted(w, terms)


def loss_and_size(family: Family, z: Array, loss: Array, curvature: Array, w: Array) -> tuple[Array, Array]:
    """The sum of the losses, and its size. A loss that is negative or near 0 has the size of its rounding errors."""
    total = times_weight(family, w, loss).sum()
    if family.is_classifier:
        return total, total
    squares = z * z if family.is_quadratic or family.label_origin is None else z * z + 1
    return total, xp.sum(weighted(w, abs(loss) + math.sqrt(eps(z.dtype)) * xp.sum(curvature * squares, axis=0)))


@kernel
def _evaluate(family: Family, theta: Array, x: Array, y: Array, w: Array) -> tuple[Array, Array, Array]:
    z = scores_at(theta, x)
    loss, residual, curvature = family.terms(z, y)
    return *loss_and_size(family, z, loss, curvature, w), residual_sum(times_weight(family, w, residual), x)


@kernel
def _hessian_times(family: Family, both: Array, x: Array, y: Array, w: Array) -> tuple[Array, Array]:
    """`both` are the parameters and the vector. The second result is the sum of the curvatures of each score."""
    z, change = xp.split(scores_at(both, x), 2)
    _, residual, curvature = family.terms(z, y)
    image = weighted(w, family.hessian_times(residual, curvature, y, change))
    return residual_sum(image, x), xp.sum(weighted(w, curvature), axis=1, keepdims=True)
