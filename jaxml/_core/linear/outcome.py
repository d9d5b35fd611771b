"""What a linear model's solver leaves, and the status, the cost and the gradients that follow from it."""

import dataclasses
import math
from typing import Any, NamedTuple

from jax import Array

from jaxml._core.backend import loops
from jaxml._core.backend.control import FALSE, when
from jaxml._core.backend.linalg import eps
from jaxml._core.backend.namespace import xp
from jaxml._core.linear import least_squares, piecewise, separation
from jaxml._core.linear.family import largest_exponent
from jaxml._core.linear.objective import mean_loss, pack
from jaxml._core.linear.problem import Problem
from jaxml._core.linear.proximal import OnSupport
from jaxml._core.linear.pseudoinverse import Pseudoinverse
from jaxml._core.linear.wide import InRowSpace
from jaxml._core.solve.implicit import at_minimum
from jaxml._core.solve.newton import Solution
from jaxml._core.solve.status import Info, Status, first_status


class Outcome(NamedTuple):
    """What a solver leaves. `public` is where an optimizer ended, `inverse` and `lost` are from the direct solver,
    `basis` is from `Piecewise`, and `last` is the final state of Newton's method on the host."""

    problem: Problem
    solution: Solution
    info: Info
    public: Array | None = None
    inverse: Pseudoinverse | None = None
    lost: Any = FALSE
    basis: piecewise.Basis | None = None
    last: Any = None

    def in_columns_of(self, problem: Problem, wide: InRowSpace | None) -> "Outcome":
        """The outcome for `problem`, if the solver worked on `wide` in its place."""
        return self._replace(problem=problem, solution=wide.in_all_columns(self.solution)) if wide else self


def differentiable(problem: Problem, theta: Array, inverse: Pseudoinverse | None) -> Array:
    if inverse is not None:
        return least_squares.differentiable(*loops.alike((theta, problem, inverse)))
    if problem.penalty.l1 is None:
        return at_minimum(theta, problem)
    support = OnSupport.at(theta, problem)
    return support.held(at_minimum(theta, support))


def loss_and_cost(problem: Problem, public: Array, cost: Array, slack: Array) -> tuple[Array, Array]:
    """Of the `public` parameters. The solver's own `cost` saves a pass over the rows, if it is as good."""
    rows, family, coef = problem.rows, problem.family, public[:, :-1]
    penalty = problem.penalty.value(coef) / rows.weight
    doubtful = (slack > 1e-7 * abs(cost)) | (family.is_quadratic & (cost - penalty < cost / 16))
    if rows.origin is not None:
        # The solver works on centred columns. A prediction does not, so large offsets round it.
        rounding = eps(rows.dtype) * xp.max(xp.sum(abs(public * pack(rows.origin, 1)), axis=1))
        doubtful |= rounding**2 > 1e-8 * abs(cost - penalty)

    def measured() -> tuple[Array, Array]:
        as_given = rows.with_origin(None).sized_for(4 * len(public))
        loss = mean_loss(dataclasses.replace(family, label_origin=None), public, as_given)
        return loss, loss + penalty

    return when(doubtful, measured, (cost - penalty, cost))


def final_status(outcome: Outcome) -> Array:
    problem, solution, status = outcome.problem, outcome.solution, outcome.info._code
    rows, family, penalty = problem.rows, problem.family, problem.penalty
    cases = [(status == Status.INVALID_INPUT.value, Status.INVALID_INPUT)]

    def is_separable() -> Array:
        return separation.is_separable(rows, family, penalty, solution.params, solution.step, status)

    def has_drifted() -> Any:
        has_ended = (status == Status.CONVERGED.value) | (status == Status.STALLED.value)
        has_ended |= outcome.info.steps >= 100  # rounding alone can keep such a fit moving
        given = rows, family, penalty, problem.columns, solution
        return FALSE if solution.earlier is None else has_ended & separation.drift(*given).any()

    if problem.classes is not None:
        cases += [(problem.classes.only_one, Status.ONE_CLASS)]
        cases += [(when(penalty.spares.any(), lambda: is_separable() | has_drifted(), FALSE), Status.SEPARABLE)]
    if family.is_foreign:
        cases += [(separation.is_concave(rows, family, solution.params), Status.NOT_CONVEX)]
    if family.if_unbounded is not None:
        moves = separation.may_move_scores(solution.step, problem.columns, family)
        cases += [(when(moves, is_separable, FALSE) | has_drifted(), family.if_unbounded)]
    lost = outcome.lost
    if family.is_exponential:  # a row with a billionth of the weight may then be past the largest exponent
        lost = outcome.info.cost > math.exp(largest_exponent(rows.dtype)) / 1e9
    return first_status(*cases, (lost & (status == Status.CONVERGED.value), Status.STALLED), otherwise=status)
