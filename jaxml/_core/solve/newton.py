"""The one method for a convex cost: minimise a quadratic model of it, search along that step, and repeat.

The `Subproblem` is all that differs between exact Newton, L-BFGS and proximal Newton. Each step is one evaluation of
the cost. Converged means that the decrement, `gᵀH⁻¹g` for a smooth cost, is at most `tol²` times the cost, and that the
problem has found no fault in its `review` of the step.
"""

from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from jax import Array

from jaxml._core.backend.control import FALSE, pytree, select, when
from jaxml._core.backend.linalg import eps, inner
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled
from jaxml._core.info import Info
from jaxml._core.solve.driver import Budget, Iterate, StepContext, solve
from jaxml._core.solve.line_search import backtrack
from jaxml._core.solve.status import Status, first_status

_LONG = 31  # every 32nd step is reviewed, since a long fit may be making slow progress toward no minimum


class Point(NamedTuple):
    """What a pass over the rows finds at `params`.

    Attributes:
        scale: the size of the cost, which is above 0 even where the cost is not. `tol` is relative to it.
        grad: of the smooth part of the cost, or `None` if the subproblem keeps it with the `curvature`.
        curvature: what the subproblem learns of the Hessian in the same pass, or `None`.
    """

    params: Array
    cost: Array
    scale: Array
    grad: Any
    curvature: Any = None


class Position(NamedTuple):
    """The best point so far, and the step from it of which `length` is tried next.

    Attributes:
        decrement: about twice what the cost is above its minimum; infinite at the start.
        is_reviewed: whether a step has passed the problem's `review`.
    """

    point: Point
    step: Array
    length: Array
    decrement: Array
    is_reviewed: Any

    @property
    def move(self) -> Array:
        return self.length * self.step


class Search(NamedTuple):
    """The line search that has just led to a point.

    Attributes:
        taken: the fraction of the last step that was taken; 0 if it was rejected, or at the start.
        decrement: that of the last proposal; infinite at the start.
        enough: the decrement at which the fit has converged.
        flat: the decrement from which steps are reviewed; 0 once one has passed.
    """

    taken: Array
    decrement: Array
    enough: Array
    flat: Array


class Proposal(NamedTuple):
    """A step from a point.

    Attributes:
        is_conclusive: whether `decrement` can be trusted for the test of convergence.
        needs_review: whether a small decrement may yet be no minimum.
        is_new: whether the step comes from a new model of the cost, and so replaces one that was rejected.
    """

    step: Array
    decrement: Array
    is_conclusive: Any
    needs_review: Any
    is_new: Any = False


class Problem(Protocol):
    """A convex cost, as a pytree that holds its data."""

    def moved(self, params: Array, move: Array) -> Array:
        """`params + move`, within any bounds."""

    def review(self, params: Array, step: Array, enough: Array, is_whitened: bool) -> Array:
        """For a Newton step that hardly lowers the cost: `CONVERGED` if the minimum is near, `MAX_STEPS` if it is
        not, and another status if there is none."""

    def status_if_unbounded(self, cost: Array) -> Array:
        """A status if `cost` proves that there is no minimum, else `MAX_STEPS`."""


class Subproblem(Protocol):
    """A quadratic model of the cost, and the way to its minimum.

    Attributes:
        is_newton: whether its steps are so close to Newton's that the last can be taken without evaluating it.
        is_whitened: whether its Hessian keeps its digits beside outliers.
    """

    is_newton: ClassVar[bool]
    is_whitened: ClassVar[bool]

    def start(self, problem: Any, params: Array) -> tuple[Point, Any]:
        """A point at `params` that has not been evaluated, and the first `memory`."""

    def evaluate(self, problem: Any, last: Position) -> tuple[Point, Array, Array]:
        """The point after `last.move`, and the derivatives of the cost along that move at its two ends."""

    def propose(
        self, problem: Any, point: Point, search: Search, memory: Any, context: StepContext
    ) -> tuple[Proposal, Any]:
        """The next step, and the next `memory`."""


@pytree
class Newton:
    """Minimise `problem` from `init`. Its `params` are a `Position`.

    Attributes:
        ceiling: for an `init` that is only a guess, the cost above which the method gives up at once, as `DIVERGED`.
    """

    problem: Problem
    subproblem: Subproblem
    init: Array
    ceiling: Array | None = None

    def start(self) -> tuple[Position, Any]:
        point, memory = self.subproblem.start(self.problem, self.init)
        return Position(point, xp.zeros_like(self.init), point.cost, point.cost + np.inf, xp.asarray(FALSE)), memory

    def step(self, at: Iterate, context: StepContext) -> Iterate:
        problem, last, is_first = self.problem, at.params, context.now == 0
        new, leaving, arriving = self.subproblem.evaluate(problem, last)
        accepted, shorter = backtrack(last.point.cost, new.cost, leaving, arriving, last.point.scale)
        point = select(accepted | is_first, new, last.point)

        enough = context.tol**2 * point.scale
        # Where there is no minimum, the gradient along the way to infinity must be reviewed before it is rounding.
        flat = xp.where(last.is_reviewed, 0, xp.maximum(context.tol**2, 8 * eps(enough.dtype)) * point.scale)
        search = Search(xp.where(accepted, last.length, 0), last.decrement, enough, flat)
        proposal, memory = self.subproblem.propose(problem, point, search, at.state, context)
        is_renewed = accepted | is_first | proposal.is_new
        step, length = select(is_renewed, (proposal.step, xp.ones_like(shorter)), (last.step, last.length * shorter))

        is_pending = proposal.needs_review & ~last.is_reviewed
        is_flat = proposal.is_conclusive & (proposal.decrement <= flat)
        is_due = context.live & is_pending & (is_flat | (context.now & _LONG == _LONG))
        verdict = when(
            is_due,
            lambda: problem.review(point.params, proposal.step, enough, self.subproblem.is_whitened),
            first_status(),
        )
        has_passed = is_flat & (verdict == Status.CONVERGED.value)
        status = first_status(
            ((proposal.decrement <= enough) & proposal.is_conclusive & (has_passed | ~is_pending), Status.CONVERGED),
            *([] if self.ceiling is None else [(is_first & ~(point.cost <= self.ceiling), Status.DIVERGED)]),
            otherwise=xp.maximum(verdict, problem.status_if_unbounded(point.cost)),
        )
        position = Position(point, step, length, proposal.decrement, last.is_reviewed | has_passed)
        return Iterate(
            position, point.cost, status, memory, xp.maximum(proposal.decrement, np.finfo(enough.dtype).tiny)
        )


class Solution(NamedTuple):
    """The best parameters, the last step that was proposed, and how far the reported cost may be above theirs."""

    params: Array
    step: Array
    slack: Array


def minimise(method: Newton, budget: Budget, progress: bool | None) -> tuple[Solution, Info]:
    last, info = solve(method, budget, progress)
    return _after_last_step(method, last, info, budget.tol), info


@compiled
def _after_last_step(method: Newton, last: Position, info: Info, tol: Array) -> Solution:
    if not method.subproblem.is_newton:
        return Solution(last.point.params, last.step, xp.zeros_like(last.decrement))
    is_taken = (info._code == Status.CONVERGED.value) & (tol > 0)
    params = select(is_taken, method.problem.moved(last.point.params, last.move), last.point.params)
    return Solution(params, last.step, xp.where(is_taken, last.decrement, 0))


def unevaluated(params: Array) -> Point:
    zero = xp.zeros((), params.dtype)
    return Point(params, zero, zero, xp.zeros_like(params))


def evaluate_move(problem: Any, last: Position) -> tuple[Point, Array, Array]:
    """`Subproblem.evaluate`, by the problem's own `evaluate(params)`. Its `l1` is the weight of each parameter's
    absolute value, or `None`."""
    move, l1 = last.move, problem.l1
    new = problem.evaluate(problem.moved(last.point.params, move))

    def slope(point: Point, side: int) -> Array:
        """On leaving `point` (`side` 1), or on arriving there (-1)."""
        smooth = inner(point.grad, move)
        if l1 is None:
            return smooth
        return smooth + xp.sum(l1 * xp.where(point.params == 0, side * abs(move), xp.sign(point.params) * move))

    return new, slope(last.point, 1), slope(new, -1)
