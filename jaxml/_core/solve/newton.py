"""The one method for a convex cost: minimise a quadratic model of it, search along that step, and repeat.

The `Subproblem` is all that differs between damped Newton, L-BFGS and proximal Newton. Each step is one evaluation of
the cost. Converged means that the decrement, `gᵀH⁻¹g` for a smooth cost, is at most `tol²` times the cost.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np
from jax import Array

from jaxml._core.backend.control import FALSE, placeholder, pytree, select, when
from jaxml._core.backend.linalg import inner
from jaxml._core.backend.namespace import xp
from jaxml._core.solve.driver import Iterate, StepContext
from jaxml._core.solve.line_search import backtrack
from jaxml._core.solve.status import Status, first_status


class Point(NamedTuple):
    """What a pass over the rows finds at `params`.

    Attributes:
        scale: the size of the cost, which is above 0 even where the cost is not. `tol` is relative to it.
        grad: of the smooth part of the cost.
        hessian: whatever else the subproblem asks of each pass, or `None`.
    """

    params: Array
    cost: Array
    scale: Array
    grad: Array
    hessian: Any = None


class Search(NamedTuple):
    """The line search that has just led to a point.

    Attributes:
        taken: the fraction of the last step that was taken; 0 if it was rejected, or at the start.
        decrement: that of the last proposal; infinite at the start.
        enough: the decrement at which the fit has converged.
    """

    taken: Array
    decrement: Array
    enough: Array


class Proposal(NamedTuple):
    """A step from a point.

    Attributes:
        decrement: about twice what the cost is above its minimum.
        is_conclusive: whether `decrement` can be trusted for the test of convergence.
        is_accurate: whether the step is so close to Newton's that the last one can be taken without evaluating it.
        is_new: whether the step comes from a new model of the cost, and so replaces one that was rejected.
    """

    step: Array
    decrement: Array
    is_conclusive: Any
    is_accurate: Any = False
    is_new: Any = False


class Problem(Protocol):
    """A convex cost, as a pytree that holds its data."""

    @property
    def l1(self) -> Array | None:
        """The weight of each parameter's absolute value in the cost."""

    def moved(self, params: Array, move: Array) -> Array:
        """`params + move`, within any bounds."""

    def is_long(self, move: Array) -> Array:
        """Whether `move` is far longer than Newton's steps are where the cost levels out."""

    def is_false_convergence(self, params: Array, step: Array, enough: Array) -> Array:
        """Whether the curvature at `params` may hide a descent of more than `enough` beyond `step`."""

    def status_if_unbounded(self, cost: Array) -> Array:
        """A status if `cost` proves that there is no minimum, else `MAX_STEPS`."""


class Subproblem(Protocol):
    """A quadratic model of the cost, and the way to its minimum."""

    def evaluate(self, problem: Any, params: Array) -> Point: ...

    def start(self, problem: Any, params: Array) -> Any:
        """The first `memory`."""

    def propose(
        self, problem: Any, point: Point, search: Search, memory: Any, context: StepContext
    ) -> tuple[Proposal, Any]:
        """The next step, and the next `memory`."""


class Solution(NamedTuple):
    """The best parameters so far, the last proposed step, and how far the reported cost may be above theirs.

    `earlier` is where the method stood just before it first came close to the least cost, if it keeps that.
    `before_jump` is where it stood before its last long step that gained little, or where it is now if there was none.
    """

    params: Array
    step: Array
    slack: Array
    earlier: Any = None
    before_jump: Any = None


class _State(NamedTuple):
    point: Point
    step: Array
    length: Array  # the fraction of `step` to try next
    decrement: Array
    memory: Any


@pytree
class Newton:
    """Minimise `problem` from `init`. Its `params` are a `Solution`."""

    problem: Problem
    subproblem: Subproblem
    init: Array

    def start(self) -> tuple[Solution, _State]:
        problem, init = self.problem, self.init
        zero, still = xp.zeros((), init.dtype), xp.zeros_like(init)
        point = placeholder(lambda: self.subproblem.evaluate(problem, init)) or Point(init, zero, zero, still)
        state = _State(point._replace(params=init), still, zero, zero + np.inf, self.subproblem.start(problem, init))
        return Solution(init, still, zero, init, init), state

    def step(self, at: Iterate, context: StepContext) -> Iterate:
        problem, state, first = self.problem, at.state, context.now == 0
        old, move = state.point, state.length * state.step
        new = self.subproblem.evaluate(problem, problem.moved(old.params, move))
        slopes = _slope(old, move, problem.l1, 1), _slope(new, move, problem.l1, -1)
        accepted, shorter = backtrack(old.cost, new.cost, *slopes, old.scale)
        point = select(accepted | first, new, old)

        enough = context.tol**2 * point.scale
        search = Search(xp.where(accepted, state.length, 0), state.decrement, enough)
        proposal, memory = self.subproblem.propose(problem, point, search, state.memory, context)
        step, length = select(
            accepted | first | proposal.is_new,
            (proposal.step, xp.ones_like(shorter)),
            (state.step, state.length * shorter),
        )

        small = proposal.decrement <= enough
        met = small & proposal.is_conclusive
        # A long fit that runs out of steps is looked at too, so that its status names the cause.
        exhausted = (context.now == context.max_steps) & (context.now >= 100)
        is_false = when(
            context.live & (met | exhausted),
            lambda: problem.is_false_convergence(point.params, proposal.step, enough),
            FALSE,
        )
        converged = met & ~is_false
        status = first_status(
            (converged, Status.CONVERGED),
            (is_false & exhausted, Status.STALLED),
            otherwise=problem.status_if_unbounded(point.cost),
        )
        last = converged & proposal.is_accurate & (context.tol > 0)
        is_far = (proposal.decrement > 1e-5 * point.scale) & (at.params.earlier == old.params).all()
        has_jumped = accepted & (old.cost - new.cost < 0.01 * old.scale) & problem.is_long(move)
        before_jump = select((at.params.before_jump == old.params).all(), point.params, at.params.before_jump)
        solution = Solution(
            select(last, problem.moved(point.params, proposal.step), point.params),
            proposal.step,
            xp.where(last, proposal.decrement, 0),
            select(is_far, point.params, at.params.earlier),
            select(has_jumped, old.params, before_jump),
        )
        # Under `vmap`, a lane whose decrement is small may have to wait for the others before it is confirmed.
        error = xp.where(small & ~met, 0, xp.maximum(proposal.decrement, np.finfo(enough.dtype).tiny))
        return Iterate(solution, point.cost, status, _State(point, step, length, proposal.decrement, memory), error)


def _slope(point: Point, move: Array, l1: Array | None, side: int) -> Array:
    """The derivative of the cost along `move`, on leaving `point` (`side` 1) or on arriving there (-1)."""
    slope = inner(point.grad, move)
    if l1 is None:
        return slope
    return slope + xp.sum(l1 * xp.where(point.params == 0, side * abs(move), xp.sign(point.params) * move))
