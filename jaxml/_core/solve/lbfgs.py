"""The subproblem of a large smooth cost: optax's L-BFGS, in the coordinates of a preconditioner."""

from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import optax
from jax import Array

from jaxml._core.backend.control import FALSE, placeholder, pytree, select, when
from jaxml._core.backend.linalg import inner
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import kernel
from jaxml._core.rows import ladder
from jaxml._core.solve.driver import StepContext
from jaxml._core.solve.newton import Point, Position, Proposal, Search, evaluate_move, unevaluated

_QUICK = 16  # the factor by which a plain step cuts the decrement, if the preconditioner is as good as the Hessian
_PROVEN = 32  # times the decrement of convergence, which is still below the rounding of a float32 cost
_NEAR = 0.03  # the share of the cost that is left when the curvature has about stopped changing


class Preconditioner(Protocol):
    """A matrix T for which `T Tᵀ` is close to the inverse Hessian, as a pytree."""

    def rmatvec(self, grad: Array) -> Array:
        """`Tᵀ grad`."""

    def matvec(self, direction: Array) -> Array:
        """`T direction`."""


class Renewal(NamedTuple):
    """What a new preconditioner is made for.

    Attributes:
        remaining: about what the cost is above its minimum, which sets the damping.
        is_first: whether the fit has just begun.
        from_sample: whether the Hessian of the problem's sample will do.
    """

    remaining: Any
    is_first: Any
    from_sample: Any


class Problem(Protocol):
    @property
    def is_sampled(self) -> Any:
        """Whether its cost is, for now, that of a sample."""

    @property
    def has_sample(self) -> bool: ...

    @property
    def needs_review(self) -> Any: ...

    @property
    def needs_exact_step(self) -> Any:
        """Whether a review needs Newton's step, since a preconditioner may hide the direction that matters."""

    def decrement_bound(self, point: Point) -> Array:
        """What the decrement would be if only the penalty had curvature."""

    def precondition(self, point: Point, renewal: Renewal) -> Preconditioner: ...

    def exact_step(self, point: Point, preconditioner: Preconditioner) -> Array: ...


class _Pairs(NamedTuple):
    """optax's state, and in its coordinates the present point and the step that is being searched along."""

    state: optax.ScaleByLBFGSState
    position: Array
    direction: Array


class _Memory(NamedTuple):
    """`is_late` says that the preconditioner was made near the optimum, and `was_exact` that the step was Newton's."""

    preconditioner: Preconditioner
    is_late: Any
    pairs: _Pairs
    from_sample: Any
    was_exact: Any


@pytree
class LBFGS:
    """The preconditioner is renewed at steps 0, 6, 14, 34, 54, ..., which clears the memory. A small decrement must be
    confirmed by a new one, made at that very point.

    While plain steps converge quickly they need neither the memory nor that confirmation. A problem with a sample
    takes its Hessian from there, until steps become slow.
    """

    is_newton: ClassVar[bool] = False
    is_whitened: ClassVar[bool] = False

    def start(self, problem: Problem, params: Array) -> tuple[Point, _Memory]:
        point = unevaluated(params)

        def memory() -> _Memory:
            preconditioner = problem.precondition(point, Renewal(point.cost, FALSE, FALSE))
            return _Memory(preconditioner, FALSE, _restarted(preconditioner.rmatvec(point.grad)), FALSE, FALSE)

        return point, placeholder(memory) or _Memory(None, FALSE, None, FALSE, FALSE)  # type: ignore[arg-type]

    def evaluate(self, problem: Problem, last: Position) -> tuple[Point, Array, Array]:
        return evaluate_move(problem, last)

    def propose(
        self, problem: Problem, point: Point, search: Search, memory: _Memory, context: StepContext
    ) -> tuple[Proposal, _Memory]:
        now, is_first, has_moved = context.now, context.now == 0, search.taken > 0
        is_under_way = ~is_first & ~problem.is_sampled
        unchanged = memory.pairs, search.decrement, FALSE
        pairs, decrement, is_quick = when(is_under_way, lambda: _after_step(memory, point.grad, search), unchanged)

        is_slow = is_under_way & ~((decrement < search.decrement / 4) | (decrement < 100 * search.enough))
        leaves_sample = memory.from_sample & is_slow & (now > 2)
        from_sample = (is_first & problem.has_sample) | (memory.from_sample & ~leaves_sample)
        # What slows the steps may be an outlier that the sample lacks, and that the problem does not know of.
        is_doubtful = problem.has_sample & ~from_sample
        is_exact = (problem.needs_exact_step | is_doubtful) & (decrement <= search.flat)
        # Where the penalty proves, or will in a few steps, that little is left, no new preconditioner has to.
        bound = problem.decrement_bound(point)
        is_proven = bound <= _PROVEN * search.enough
        awaits_proof = ~is_proven & (bound <= _PROVEN**2 * search.enough) & (decrement > search.enough / _PROVEN)
        is_settled = is_exact | ((decrement <= search.enough) & ~awaits_proof)
        is_confirmed = (is_quick & memory.is_late) | (is_proven & ~is_exact)
        is_scheduled = is_first | (problem.is_sampled & has_moved) | (((now == 6) | (now % 20 == 14)) & is_slow)
        renew = context.live & (is_scheduled | leaves_sample | (is_settled & ~is_confirmed))

        def renewed() -> tuple[Preconditioner, Any, _Pairs, Array]:
            remaining = xp.where(is_settled, 0, xp.fmin(decrement, point.scale))
            preconditioner = problem.precondition(point, Renewal(remaining, is_first, from_sample))
            white = preconditioner.rmatvec(point.grad)
            plain = inner(white, white)
            return preconditioner, plain < _NEAR * point.scale, _restarted(white), plain

        preconditioner, is_late, pairs, decrement = when(renew, renewed, (*memory[:2], pairs, decrement))

        def exact() -> tuple[Array, Array, _Pairs]:
            step = problem.exact_step(point, preconditioner)
            return step, -inner(step, point.grad), _emptied(pairs)

        plain = -preconditioner.matvec(pairs.direction), decrement, pairs
        step, decrement, pairs = when(context.live & is_exact, exact, plain)
        is_new = (renew | is_exact) & ~(is_exact & memory.was_exact)
        proposal = Proposal(
            step, decrement, is_settled | problem.is_sampled, problem.needs_review | is_doubtful, is_new
        )
        return proposal, _Memory(preconditioner, is_late, pairs, from_sample, is_exact)


def _memory_size(length: int) -> int:
    """A memory that does not stay in the cache costs more to read at each step than it saves in steps."""
    return 8 if length < 2**17 else 4


def _flat(white: Array) -> Array:
    """optax's update is compiled for each length, so there are few."""
    return ladder.padded(white.ravel(), ladder.round_up(white.size))


def _restarted(white: Array) -> _Pairs:
    """A memory that holds only the present point, whose gradient is `white`."""
    flat = _flat(white)
    origin, empty = xp.zeros_like(flat), xp.zeros((_memory_size(len(flat)), len(flat)), flat.dtype)
    state = optax.ScaleByLBFGSState(xp.ones((), np.int32), origin, flat, empty, empty, empty[:, 0])
    return _Pairs(state, origin, white)


def _emptied(pairs: _Pairs) -> _Pairs:
    """After a step that was not along `pairs.direction`, so that no pair can be made of it."""
    return pairs._replace(state=pairs.state._replace(count=0 * pairs.state.count))


def _after_step(memory: _Memory, grad: Array, search: Search) -> tuple[_Pairs, Array, Any]:
    """The pairs and the decrement after `search.taken` of the last step, and whether that was a plain and quick one."""
    white, count = memory.preconditioner.rmatvec(grad), memory.pairs.state.count
    plain = inner(white, white)
    is_quick = (count == 1) & (search.taken == 1) & (_QUICK * plain < search.decrement)

    def updated() -> tuple[_Pairs, Array]:
        """A rejected step repeats the point, which optax ignores."""
        state, position, before = memory.pairs
        position = position - search.taken * _flat(before)
        direction, state = _update(_flat(white), state, position)
        direction = direction[: white.size].reshape(white.shape)
        promised = inner(white, direction)
        descends = (promised > 0) & xp.isfinite(promised)  # rounding can give a pair negative curvature
        direction = select(search.taken > 0, select(descends, direction, white), before)
        return _Pairs(state, position, direction), xp.where(descends, xp.maximum(promised, plain), plain)

    return *when(~is_quick & (count > 0), updated, (_restarted(white), plain)), is_quick


@kernel
def _update(white: Array, state: optax.ScaleByLBFGSState, position: Array) -> tuple[Array, Any]:
    return optax.scale_by_lbfgs(_memory_size(len(white))).update(white, state, position)
