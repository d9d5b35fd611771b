"""The cost in the public parameters, as `optimizer=` needs it, with the default solver's test of optimality."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxml._core.backend.control import FALSE, pytree, select, when
from jaxml._core.backend.linalg import inner, safe_divide, soft_threshold
from jaxml._core.backend.programs import kernel
from jaxml._core.info import Info
from jaxml._core.linear import separation
from jaxml._core.linear.objective import Linear, by_class, mean_loss, pack, unpack
from jaxml._core.linear.problem import Problem
from jaxml._core.linear.proximal import with_exact_zeros
from jaxml._core.rows.rows import Rows
from jaxml._core.solve.lbfgs import Preconditioner, Renewal
from jaxml._core.solve.newton import Solution
from jaxml._core.solve.status import Status, first_status

_Curvature = tuple[Preconditioner, Array]


@pytree
class PublicCost:
    """A `descent.Objective`. At a corner the gradient does not go to 0, so the `least` cost is the test."""

    problem: Problem
    least: Array | None = None

    def _packed(self, params: Linear) -> Array:
        coef, intercept = by_class(params)
        return pack(coef, intercept if self.problem.fit_intercept else 0)

    def cost(self, params: Linear) -> Array:
        return self.batch_cost(params, self.problem.rows.with_origin(None))

    def batch_cost(self, params: Linear, batch: Rows) -> Array:
        problem, (coef, intercept) = self.problem, unpack(self._packed(params))
        theta = pack(coef, problem.family.labels(intercept))  # the intercept is shifted as the labels are
        return mean_loss(problem.family, theta, batch) + problem.penalty.value(coef) / problem.rows.weight

    def project(self, params: Linear) -> Linear:
        bounds = self.problem.penalty.bounds
        return params if bounds is None else params._replace(coef=jnp.clip(params.coef, *bounds))

    def inspect(self, params: Linear) -> tuple[Linear, _Curvature | None]:
        """With the preconditioner comes the cost's rounding, for one that can fall to 0."""
        if self.least is not None:
            return params, None
        point = self.problem.evaluate(self.problem.from_public(params))
        return params, (
            self.problem.precondition(point, Renewal(jnp.zeros_like(point.cost), FALSE, FALSE)),
            point.scale - abs(point.cost),
        )

    def error(self, curvature: _Curvature, params: Linear, cost: Array, grad: Linear) -> Array:
        if self.least is not None:
            return jnp.maximum(safe_divide(cost - self.least, cost), 0) ** 2
        problem, theta, (coef, intercept) = self.problem, self._packed(params), by_class(grad)
        origin, l1 = problem.rows.origin, problem.l1
        slope = pack(coef if origin is None else coef - intercept[:, None] * origin, intercept)
        if l1 is not None:  # a coefficient that hovers about 0 is judged by the proximal step, not by its slope
            scaled = pack(problem.columns.mean_square, 0) * theta
            slope = scaled - soft_threshold(scaled - slope + l1 * jnp.sign(theta), l1)
        if (bounds := problem.bounds) is not None:
            slope = jnp.where(((theta <= bounds[0]) & (slope > 0)) | ((theta >= bounds[1]) & (slope < 0)), 0, slope)
        white = curvature[0].rmatvec(slope)
        # Along a shift of all classes alike, the only curvature is the penalty's, which the preconditioner lacks.
        shift = theta - problem.centre_classes(theta)
        return safe_divide(inner(white, white) + jnp.sum(problem.l2 * shift**2), abs(cost) + curvature[1])


@kernel
def as_solution(problem: Problem, params: Linear, info: Info) -> tuple[Solution, Array, Info]:
    """Where an optimizer has ended, in the solver's parameters and as the public ones in one array, and its outcome
    once that point has been tested for a cost with no minimum."""
    public, theta = PublicCost(problem)._packed(params), problem.from_public(params)
    public = pack(public[:, :-1], problem.centre_classes(public)[:, -1])
    has_converged, step, status = info._code == Status.CONVERGED.value, jnp.zeros_like(theta), info._code
    if problem.family.if_unbounded is not None:

        def reviewed() -> tuple[Array, Array]:
            point = problem.evaluate(theta)
            form = problem.precondition(point, Renewal(jnp.zeros_like(point.cost), FALSE, FALSE))
            step = -form.matvec(form.rmatvec(point.grad))
            given = problem.rows, problem.family, problem.penalty, problem.columns, theta, step
            return step, separation.review(*given, slack=0.05)

        step, verdict = when(has_converged & problem.penalty.is_unpenalised.any(), reviewed, (step, first_status()))
        verdict = jnp.maximum(verdict, problem.status_if_unbounded(info.cost))
        status = jnp.where((verdict > Status.MAX_STEPS.value) & (status <= Status.STALLED.value), verdict, status)
    if problem.penalty.l1 is not None:
        # An optimizer hovers about 0 and never lands there, but the support has to be known for the gradient.
        theta = problem.moved(theta, with_exact_zeros(theta, problem) - theta)
        public = select(has_converged, problem.uncentred(theta), public)
    return Solution(theta, step, jnp.full_like(info.cost, jnp.inf)), public, dataclasses.replace(info, _code=status)
