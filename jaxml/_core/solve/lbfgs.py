"""The subproblem of a large smooth cost: optax's L-BFGS, in the coordinates of a preconditioner."""

from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
import optax
from jax import Array

from jaxml._core.backend.control import FALSE, any_lane, cond, placeholder, pytree, select
from jaxml._core.backend.linalg import add_scaled, inner
from jaxml._core.backend.namespace import to_host, xp
from jaxml._core.backend.programs import dispatch
from jaxml._core.solve.driver import StepContext
from jaxml._core.solve.newton import Point, Proposal, Search


class Preconditioner(Protocol):
    """A matrix T for which `T Tᵀ` is close to the inverse Hessian, as a pytree."""

    def rmatvec(self, grad: Array) -> Any:
        """`Tᵀ grad`."""

    def matvec(self, direction: Any) -> Array:
        """`T direction`."""


class _Pairs(NamedTuple):
    """optax's state, and in its coordinates the present point and the step that is being searched along."""

    state: Any
    position: Any
    direction: Any


class _Memory(NamedTuple):
    preconditioner: Preconditioner
    pairs: _Pairs


@pytree
class LBFGS:
    """For a problem with `evaluate(params)` and `precondition(point, decrement, is_rough)`.

    The preconditioner is renewed at steps 0, 6, 14, 34, 54, ..., which clears the memory. A small decrement must be
    confirmed by a new one, made at that very point.
    """

    def evaluate(self, problem: Any, params: Array) -> Point:
        return problem.evaluate(params)

    def start(self, problem: Any, params: Array) -> _Memory:
        def memory() -> _Memory:
            point = problem.evaluate(params)
            preconditioner = problem.precondition(point, point.cost, FALSE)
            return _Memory(preconditioner, _restart(preconditioner, point.grad)[2])

        return placeholder(memory)

    def propose(
        self, problem: Any, point: Point, search: Search, memory: _Memory, context: StepContext
    ) -> tuple[Proposal, _Memory]:
        now = context.now
        if memory is None:
            step, decrement, pairs = point.grad, search.decrement, None
        else:
            step, decrement, pairs = _call(_update, *memory, point.grad, search.taken)
        settled = (now > 0) & (decrement <= search.enough)
        unsettled = context.live & ~settled
        # A new preconditioner would not repay its pass over the rows while the decrement falls fast, or near the end.
        slow = ~((decrement < search.decrement / 4) | (decrement < 100 * search.enough))
        scheduled = ((now == 6) | (now % 20 == 14)) & any_lane(unsettled & slow)
        renew = (now == 0) | scheduled | ~any_lane(unsettled)

        def renewed() -> tuple[Preconditioner, tuple[Array, Array, _Pairs]]:
            remaining = select(now == 0, point.scale, xp.where(settled, 0, xp.fmin(decrement, point.scale)))
            preconditioner = problem.precondition(point, remaining, now == 0)
            return preconditioner, _call(_restart, preconditioner, point.grad)

        preconditioner, (step, decrement, pairs) = cond(
            renew, renewed, lambda: (memory.preconditioner, (step, decrement, pairs))
        )
        return Proposal(step, decrement, renew & settled, is_new=renew), _Memory(preconditioner, pairs)


def _call(program: Any, *arguments: Any) -> tuple[Array, Array, _Pairs]:
    """The pairs stay where the preconditioner is."""
    if xp.on_host and not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(arguments[0])):
        return program(*arguments)
    step, decrement, pairs = dispatch(program, *arguments)
    return *(to_host((step, decrement)) if xp.on_host else (step, decrement)), pairs


def _optimizer(like: Any) -> Any:
    """A memory that does not stay in the cache costs more to read at each step than it saves in steps."""
    size = 8 if sum(leaf.size for leaf in jax.tree.leaves(like)) < 2**17 else 4
    return _OnHost(size) if xp.on_host else optax.scale_by_lbfgs(memory_size=size)


class _OnHost(NamedTuple):
    """optax's two-loop recursion in NumPy. Compiling that takes twenty times as long as a small sparse fit does."""

    size: int

    def init(self, like: Any) -> tuple[Any, ...]:
        return None, None, []

    def update(self, grad: Any, state: tuple[Any, ...], position: Any) -> tuple[Any, tuple[Any, ...]]:
        leaves, structure = jax.tree.flatten(grad)
        here, slope = (np.concatenate([a.ravel() for a in jax.tree.leaves(tree)]) for tree in (position, grad))
        before, old_slope, pairs = state
        if before is not None and (curvature := (move := here - before) @ (change := slope - old_slope)) > 0:
            pairs = [*pairs, (move, change, curvature)][-self.size :]
        direction, amounts = slope.copy(), []
        for move, change, curvature in reversed(pairs):
            amounts.append(move @ direction / curvature)
            direction -= amounts[-1] * change
        direction *= pairs[-1][2] / (pairs[-1][1] @ pairs[-1][1]) if pairs else 1
        for move, change, curvature in pairs:
            direction += (amounts.pop() - change @ direction / curvature) * move
        parts = np.split(direction, np.cumsum([leaf.size for leaf in leaves])[:-1])
        shaped = [part.reshape(leaf.shape) for part, leaf in zip(parts, leaves, strict=True)]
        return jax.tree.unflatten(structure, shaped), (here, slope, pairs)


def _restart(preconditioner: Preconditioner, grad: Array) -> tuple[Array, Array, _Pairs]:
    """The preconditioned gradient's step and decrement, and a memory that holds this point alone."""
    white = preconditioner.rmatvec(grad)
    position, optimizer = jax.tree.map(xp.zeros_like, white), _optimizer(white)
    _, state = optimizer.update(white, optimizer.init(white), position)
    return -preconditioner.matvec(white), inner(white, white), _Pairs(state, position, white)


def _update(preconditioner: Preconditioner, pairs: _Pairs, grad: Array, taken: Array) -> tuple[Array, Array, _Pairs]:
    """As `_restart`, after `taken` of the last step. A rejected step repeats the point, which optax ignores."""
    white, position = preconditioner.rmatvec(grad), add_scaled(pairs.position, -taken, pairs.direction)
    direction, state = _optimizer(white).update(white, pairs.state, position)
    promised, plain = inner(white, direction), inner(white, white)
    descends = (promised > 0) & xp.isfinite(promised)  # rounding can give a pair negative curvature
    direction = select(taken > 0, select(descends, direction, white), pairs.direction)
    decrement = xp.where(descends, xp.maximum(promised, plain), plain)
    return -preconditioner.matvec(direction), decrement, _Pairs(state, position, direction)
