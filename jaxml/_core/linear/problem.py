"""A linear classifier's cost as a problem for the solvers, and the test for separable classes."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxml._core.lbfgs import Whitening
from jaxml._core.linalg import inner, matmul
from jaxml._core.linear.objective import Family, Linear, by_class, mean_cost, mean_cost_and_grad, scores, sum_over
from jaxml._core.linear.whitening import Columns, Dense, LowRank, measure_columns, whiten_scores
from jaxml._core.rows import Rows
from jaxml._core.status import Status, first_status
from jaxml._core.tracing import Scalar, pytree, static, when


@pytree
class Centred:
    """The cost in the solver's own parameters: by class, with the intercept taken at `rows.origin`.

    Attributes:
        one_class: whether the intercept alone can drive the cost to 0.
        separated: a cost so low that every row must be on its own side.
    """

    rows: Rows
    l2: Array
    columns: Columns
    one_class: Array
    separated: Array
    family: Family = static()
    fit_intercept: bool = static()

    @classmethod
    def of(cls, family: Family, rows: Rows, l2: Array, fit_intercept: bool) -> "Centred":
        origin, *facts = _survey(rows, fit_intercept)
        return cls(dataclasses.replace(rows, origin=origin), l2, *facts, family, fit_intercept)  # type: ignore

    def first_point(self, init: Linear) -> Linear:
        return self.family.level(self.inward(init))

    def frozen(self) -> "Centred":
        return dataclasses.replace(lax.stop_gradient(self), rows=self.rows.frozen())

    def inward(self, params: Linear) -> Linear:
        """The solver's parameters from public ones."""
        coef, intercept = by_class(params)
        if self.rows.origin is None:
            return Linear(coef, jnp.zeros_like(intercept))
        return Linear(coef, intercept + matmul(coef, self.rows.origin))

    def outward(self, params: Linear) -> Linear:
        """The inverse of `inward`, still by class."""
        coef, intercept = params
        return params if self.rows.origin is None else Linear(coef, intercept - matmul(coef, self.rows.origin))

    def value_and_grad(self, params: Linear) -> tuple[Array, Linear]:
        return mean_cost_and_grad(self.family, params, self.rows, self.l2)

    def whitening(self, params: Linear, distance: Scalar, rough: Array | bool = False) -> Dense | LowRank:
        # Far from the optimum, a pure Newton step gives rare columns huge coefficients, which the penalty then
        # needs hundreds of steps to take back. This damping fades with the distance.
        ridge = self.l2 / self.rows.weight + 0.02 * distance * self.columns.reach
        return whiten_scores(self.family, params, self.rows, self.columns, ridge, self.fit_intercept, rough)

    def scale(self, cost: Array) -> Array:
        return cost

    def hopeless(self, cost: Array) -> Array:
        separated = cost < self.separated
        return first_status(
            (separated & self.one_class, Status.ONE_CLASS), (separated & (self.l2 == 0), Status.SEPARABLE)
        )

    def verdict(self, params: Linear, newton_step: Callable[[], Linear], status: Array) -> Array:
        """The final status, given the step that remains. It finds the classes that can be separated
        only in part, where the cost levels out while some coefficients are still on their way to infinity."""

        def evidence(step: Linear, z: Array, x: Array, y: Array, w: Array) -> tuple[Array, ...]:
            loss, residual = self.family.loss_and_residual(z, y)
            gain = self.family.margins(scores(step, x), y)
            energy = w * jnp.abs(residual) * gain**2
            parts = (jnp.sum(jnp.where(part, energy, 0), axis=1) for part in (gain > 0.4, gain < -0.05, True))
            return *parts, jnp.sum(jnp.where(loss >= math.log(2) * 0.999, w, 0))

        def separable() -> Array:
            # At a true optimum the step moves no score. On the way to infinity it keeps widening the margins
            # of some rows over some class by about 1, and narrows none.
            widening, narrowing, total, wrong = sum_over(self.rows, params, functools.partial(evidence, newton_step()))
            drifting = jnp.any((widening > 1e-3 * total) & (narrowing < 0.05 * widening))
            return (wrong == 0) | (drifting & (status == Status.CONVERGED.value))

        invalid = status == Status.INVALID_INPUT.value
        return first_status(
            (invalid, Status.INVALID_INPUT),
            (self.one_class, Status.ONE_CLASS),
            (when(self.l2 == 0, separable, jnp.bool_(False)), Status.SEPARABLE),
            otherwise=status,
        )


@functools.partial(jax.jit, static_argnums=1)
def _survey(rows: Rows, fit_intercept: bool) -> tuple[Array | None, Columns, Array, Array]:
    # The rows themselves are not returned, since a compiled function copies what it returns.
    rows = rows.frozen().centred() if fit_intercept else rows.frozen()
    _, y, w = rows.columns
    one_class = jnp.max(jnp.where(w > 0, y, -1)) == jnp.min(jnp.where(w > 0, y, 2**30))
    lightest = jnp.min(jnp.where(w > 0, w, jnp.inf)) / rows.weight
    return (rows.origin, measure_columns(rows), one_class & fit_intercept, math.log(2) * jnp.maximum(lightest, 1e-12))


@pytree
class Plain:
    """The cost in the public parameters, for any optimizer, with the same test of optimality."""

    centred: Centred

    def frozen(self) -> "Plain":
        return Plain(self.centred.frozen())

    def cost(self, params: Linear) -> Array:
        problem = self.centred
        params = by_class(params if problem.fit_intercept else params._replace(intercept=0 * params.intercept))
        return mean_cost(problem.family, params, dataclasses.replace(problem.rows, origin=None), problem.l2)

    def inspect(self, params: Linear) -> tuple[Linear, Whitening]:
        return params, self.centred.whitening(self.centred.inward(params), 0.0)

    def error(self, gauge: Whitening, params: Linear, cost: Array, grad: Linear) -> Array:
        coef, intercept = by_class(grad)
        origin = self.centred.rows.origin
        white = gauge.whiten(Linear(coef if origin is None else coef - intercept[:, None] * origin, intercept))
        # Along a shift of all classes alike, the only curvature is the penalty's, which the gauge cannot see.
        given = by_class(params)
        shift = given.coef - self.centred.family.level(given).coef
        return (inner(white, white) + self.centred.l2 / self.centred.rows.weight * jnp.sum(shift**2)) / cost

    def newton_step(self, params: Linear) -> Linear:
        """The preconditioned step that remains, in the solver's parameters."""
        _, gauge = self.inspect(params)
        _, grad = self.centred.value_and_grad(self.centred.inward(params))
        return jax.tree.map(jnp.negative, gauge.restore(gauge.whiten(grad)))
