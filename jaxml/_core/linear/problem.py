"""A linear model's cost as a problem for the solvers, and the test for separable classes."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxml._core.data.rows import Rows
from jaxml._core.linear.columns import Columns, measure_columns
from jaxml._core.linear.extremes import hide_descent
from jaxml._core.linear.objective import (
    Family,
    Linear,
    Penalty,
    by_class,
    mean_cost,
    mean_cost_and_grad,
    scores,
    soft_threshold,
    sum_over,
)
from jaxml._core.linear.whitening import whiten_evenly, whiten_scores
from jaxml._core.math.linalg import eps, inner, matmul, safe_divide
from jaxml._core.solve.lbfgs import Whitening
from jaxml._core.status import Status, first_status
from jaxml._core.tracing import Scalar, pytree, static, when


class Targets(NamedTuple):
    """What is known of `y`.

    Attributes:
        offset: what has been subtracted from a real-valued `y`.
        negligible: a cost that is as good as 0.
        one_class: whether the intercept alone can drive a classifier's cost to 0.
        separated: a cost so low that every row must be on its own side.
    """

    offset: Array
    negligible: Array
    one_class: Array
    separated: Array


@pytree
class Centred:
    """The cost in the solver's own parameters: by class, with the intercept taken at `rows.origin`."""

    rows: Rows
    penalty: Penalty
    columns: Columns
    targets: Targets
    family: Family = static()
    fit_intercept: bool = static()
    least_norm: bool = static(default=False)  # whether steps must stay in the span of the rows

    @classmethod
    def of(cls, family: Family, rows: Rows, penalty: Penalty, fit_intercept: bool) -> "Centred":
        if family.is_quadratic:
            rows, offset = centred_regression(rows, fit_intercept)
            columns, targets = _survey_values(rows, offset)
        else:
            origin, columns, targets = _survey_classes(rows, fit_intercept)
            rows = dataclasses.replace(rows, origin=origin)
        return cls(rows, penalty, columns, targets, family, fit_intercept)

    def level(self, params: Linear) -> Linear:
        """`Family.level`, but for coefficients under `l1`, whose best shift is not the one that sums to 0."""
        levelled = self.family.level(params)
        return levelled if self.penalty.l1 is None else Linear(params.coef, levelled.intercept)

    def first_point(self, init: Linear) -> Linear:
        return self.level(self.inward(init))

    def stop_gradient(self) -> "Centred":
        return dataclasses.replace(lax.stop_gradient(self), rows=self.rows.stop_gradient())

    def inward(self, params: Linear) -> Linear:
        """The solver's parameters from public ones."""
        coef, intercept = by_class(params)
        if self.rows.origin is None:
            return Linear(coef, jnp.zeros_like(intercept))
        return Linear(coef, intercept - self.targets.offset + matmul(coef, self.rows.origin))

    def outward(self, params: Linear) -> Linear:
        """The inverse of `inward`, still by class."""
        coef, intercept = params
        if self.rows.origin is None:
            return params
        return Linear(coef, intercept + (self.targets.offset - matmul(coef, self.rows.origin)))

    def value_and_grad(self, params: Linear) -> tuple[Array, Linear]:
        return mean_cost_and_grad(self.family, params, self.rows, self.penalty)

    def whitening(self, params: Linear, distance: Scalar, rough: Array | bool = False) -> Whitening:
        if self.least_norm:
            return whiten_evenly(self.rows, self.columns, self.fit_intercept)
        # Far from the optimum, a pure Newton step gives rare columns huge coefficients, which the penalty then
        # needs hundreds of steps to take back. This damping fades with the distance.
        reach = jnp.minimum(self.columns.reach, self.columns.ordinary)
        ridge = self.penalty.l2 / self.rows.weight + 0.02 * distance * reach
        return whiten_scores(self.family, params, self.rows, self.columns, ridge, self.fit_intercept, rough)

    def scale(self, cost: Array) -> Array:
        return cost + self.targets.negligible

    def misleads(self, params: Linear, step: Linear, enough: Array) -> Array:
        if self.family.is_quadratic:
            return jnp.bool_(False)
        arguments = self.family, self.rows, self.penalty, self.columns, params, step, enough
        return when(jnp.any(self.columns.extreme), lambda: hide_descent(*arguments), jnp.bool_(False))

    def hopeless(self, cost: Array) -> Array:
        separated = cost < self.targets.separated
        return first_status(
            (separated & self.targets.one_class, Status.ONE_CLASS), (separated & self.penalty.is_zero, Status.SEPARABLE)
        )

    def verdict(self, params: Linear, newton_step: Callable[[], Linear], status: Array) -> Array:
        """The final status, given the step that remains. It finds the classes that can be separated
        only in part, where the cost levels out while some coefficients are still on their way to infinity."""
        margins = self.family.margins
        if margins is None:
            return status

        def evidence(step: Linear, z: Array, x: Array, y: Array, w: Array) -> tuple[Array, ...]:
            loss, residual = self.family.loss_and_residual(z, y)
            gain = margins(scores(step, x), y)
            energy = w * jnp.abs(residual) * gain**2
            parts = (jnp.sum(jnp.where(part, energy, 0), axis=1) for part in (gain > 0.4, gain < -0.05, True))
            return *parts, jnp.sum(jnp.where(loss >= math.log(2) * 0.999, w, 0))

        def separable() -> Array:
            # At a true optimum the step moves no score. On the way to infinity it keeps widening the margins
            # of some rows over some class by about 1, and narrows none.
            widening, narrowing, total, wrong = sum_over(self.rows, params, functools.partial(evidence, newton_step()))
            drifting = jnp.any((widening > 1e-3 * total) & (narrowing < 0.05 * widening))
            return (wrong == 0) | (drifting & ((status == Status.CONVERGED.value) | (status == Status.STALLED.value)))

        invalid = status == Status.INVALID_INPUT.value
        return first_status(
            (invalid, Status.INVALID_INPUT),
            (self.targets.one_class, Status.ONE_CLASS),
            (when(self.penalty.is_zero, separable, jnp.bool_(False)), Status.SEPARABLE),
            otherwise=status,
        )


@functools.partial(jax.jit, static_argnums=1)
def _survey_classes(rows: Rows, fit_intercept: bool) -> tuple[Array | None, Columns, Targets]:
    # The rows themselves are not returned, since a compiled function copies what it returns.
    rows = rows.stop_gradient().centred() if fit_intercept else rows.stop_gradient()
    _, y, w = rows.columns
    one_class = jnp.max(jnp.where(w > 0, y, -1)) == jnp.min(jnp.where(w > 0, y, 2**30))
    lightest = jnp.min(jnp.where(w > 0, w, jnp.inf)) / rows.weight
    zero, separated = jnp.zeros_like(lightest), math.log(2) * jnp.maximum(lightest, 1e-12)
    return rows.origin, measure_columns(rows), Targets(zero, zero, one_class & fit_intercept, separated)


@jax.jit
def _survey_values(rows: Rows, offset: Array) -> tuple[Columns, Targets]:
    rows = rows.stop_gradient()
    spread = jnp.sum(rows.w * rows.columns[1] ** 2) / rows.weight
    targets = Targets(offset, math.sqrt(eps(rows.dtype)) * spread, jnp.bool_(False), -jnp.ones_like(spread))
    return measure_columns(rows), targets


def centred_regression(rows: Rows, fit_intercept: bool) -> tuple[Rows, Array]:
    """Rows `(x, y, w)` seen from a typical one, and what has been subtracted from `y`."""
    if not fit_intercept:
        return rows, jnp.zeros((), rows.dtype)
    origin, offset, y = _origins(rows)
    return dataclasses.replace(rows, columns=(rows.columns[0], y, rows.w), origin=origin), offset


@jax.jit
def _origins(rows: Rows) -> tuple[Array | None, Array, Array]:
    _, y, w = rows.columns
    (offset,) = Rows.of(y[:, None], w, shards=rows.shards).centred().origin  # type: ignore[misc]
    return rows.centred().origin, offset, y - offset


@pytree
class Plain:
    """The cost in the public parameters, for any optimizer, with the same test of optimality."""

    centred: Centred

    def stop_gradient(self) -> "Plain":
        return Plain(self.centred.stop_gradient())

    def cost(self, params: Linear) -> Array:
        problem = self.centred
        intercept = params.intercept - problem.targets.offset if problem.fit_intercept else 0 * params.intercept
        rows = dataclasses.replace(problem.rows, origin=None)
        return mean_cost(problem.family, by_class(Linear(params.coef, intercept)), rows, problem.penalty)

    def inspect(self, params: Linear) -> tuple[Linear, Whitening]:
        return params, self.centred.whitening(self.centred.inward(params), 0.0)

    def error(self, gauge: Whitening, params: Linear, cost: Array, grad: Linear) -> Array:
        problem, given, (coef, intercept) = self.centred, by_class(params), by_class(grad)
        (l2, l1), origin, weight = problem.penalty, problem.rows.origin, problem.rows.weight
        coef = coef if origin is None else coef - intercept[:, None] * origin
        if l1 is not None:  # a coefficient that hovers about 0 is judged by the proximal step, not by its slope
            scaled = problem.columns.spread * given.coef
            coef = scaled - soft_threshold(scaled - coef + l1 / weight * jnp.sign(given.coef), l1 / weight)
        white = gauge.whiten(Linear(coef, intercept))
        # Along a shift of all classes alike, the only curvature is the penalty's, which the gauge cannot see.
        shift = given.coef - problem.level(given).coef
        return safe_divide(inner(white, white) + l2 / weight * jnp.sum(shift**2), problem.scale(cost))

    def newton_step(self, params: Linear) -> Linear:
        """The preconditioned step that remains, in the solver's parameters."""
        _, gauge = self.inspect(params)
        _, grad = self.centred.value_and_grad(self.centred.inward(params))
        return jax.tree.map(jnp.negative, gauge.restore(gauge.whiten(grad)))
