"""The tuned solver for smooth costs: optax's L-BFGS in whitened coordinates.

`optax.lbfgs` has no stopping rule, takes a step even when its line search failed, and under `vmap` evaluates
the cost about three times a step. So only its direction is used, and the line search is folded into the loop:
each step is one evaluation, which is either accepted or followed by a shorter one.
"""

from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxml._core.math.linalg import add_scaled, eps, inner, safe_divide
from jaxml._core.solve.driver import Iterate, StepContext
from jaxml._core.status import Status, first_status
from jaxml._core.tracing import Scalar, any_lane, pytree, select, when, zeros_from

_PATIENCE = 40


class Whitening(Protocol):
    """A change of coordinates T for which `T Tᵀ` is close to the inverse Hessian."""

    def whiten(self, grad: Any) -> Any:
        """`Tᵀ grad`."""

    def restore(self, white: Any) -> Any:
        """`T white`."""


class Smooth(Protocol):
    """A smooth cost, as a pytree that holds its data."""

    def first_point(self, init: Any) -> Any:
        """The solver's parameters from the user's `init`."""

    def value_and_grad(self, params: Any) -> tuple[Array, Any]: ...

    def whitening(self, params: Any, distance: Scalar, rough: Array | bool = False) -> Whitening:
        """Whiten at `params`, where the cost is about `distance` above its minimum. A `rough`
        whitening only has to serve for the first steps."""

    def scale(self, cost: Array) -> Array:
        """What `tol` is relative to."""

    def misleads(self, params: Any, step: Any, enough: Array) -> Array:
        """Whether the curvature at `params` may hide a descent of more than `enough` beyond the last `step`."""

    def hopeless(self, cost: Array) -> Array:
        """A status if `cost` proves that there is no minimum, else `MAX_STEPS`."""

    def stop_gradient(self) -> Self:
        """The same cost with no gradient in its data."""


class Reached(NamedTuple):
    """The best point so far, and the last full step that was proposed."""

    params: Any
    step: Any


class _Work(NamedTuple):
    grad: Any
    whitening: Any
    memory: Any
    white: Any  # the whitened gradient
    last_white: Any  # the one that `direction` came from
    direction: Any
    length: Array  # the fraction of `direction` to try next; 0 after an accepted step
    taken: Array  # the fraction that the last step moved; 0 after a rejected one
    decrement: Array
    rapid: Array  # whether the decrement is falling so fast that a new whitening would not pay
    settled: Array  # whether the test was met, perhaps with an old whitening
    marks: tuple[Array, Array]  # the cost and decrement when progress was last seen
    idle: Array


@pytree
class LBFGS:
    """Minimise `problem` from `init`. Converged means `gᵀH⁻¹g ≤ tol²·scale`, by the L-BFGS estimate of H and
    again by a whitening made at that very point."""

    problem: Smooth
    init: Any

    def start(self) -> tuple[Reached, _Work]:
        first = self.problem.first_point(self.init)
        grad = jax.tree.map(jnp.zeros_like, first)
        whitening = zeros_from(lambda: self.problem.stop_gradient().whitening(first, 0.0))
        white = zeros_from(whitening.whiten, grad)
        zero = jnp.zeros((), jax.tree.leaves(grad)[0].dtype)
        memory = _directions(white).init(white)
        memory = memory._replace(weights_memory=memory.weights_memory.astype(zero.dtype))
        no, inf = jnp.bool_(False), zero + jnp.inf
        work = _Work(grad, whitening, memory, white, white, white, zero, zero, inf, no, no, (inf, inf), jnp.int32(0))
        return Reached(first, grad), work

    def step(self, at: Iterate, clock: StepContext) -> Iterate:
        problem, here, work, index = self.problem.stop_gradient(), at.params.params, at.state, clock.now
        renew = _renewal_due(work, clock)
        distance = jnp.where(work.settled, 0, jnp.minimum(work.decrement, at.cost))

        def renewed() -> tuple[Whitening, Any]:
            whitening = problem.whitening(here, distance, index == 1)
            return whitening, whitening.whiten(work.grad)

        whitening, white = lax.cond(renew, renewed, lambda: (work.whitening, work.white))
        direction, memory = _next_direction(work, white, renew)
        retry = (work.length > 0) & ~renew
        direction, length = select(retry, (work.direction, work.length), (direction, jnp.ones_like(at.cost)))

        move = whitening.restore(direction)
        trial = select(index == 0, here, add_scaled(here, -length, move))
        cost, grad = problem.value_and_grad(trial)
        promised = inner(white, direction)
        accept, shorter = _judge(at.cost, length * promised, cost, length * inner(grad, move))
        accept |= index == 0
        params, cost, grad = select(accept, (trial, cost, grad), (here, at.cost, work.grad))

        # The new gradient's decrement is foretold by the last ratio of L-BFGS's estimate to the whitened norm.
        new_white, before = whitening.whiten(grad), jnp.maximum(inner(white, white), promised)
        decrement = jnp.where(
            index == 0, jnp.inf, before * safe_divide(inner(new_white, new_white), inner(white, white))
        )
        enough = clock.tol**2 * problem.scale(cost)
        settled = decrement <= enough
        gains = cost < work.marks[0] * (1 - 8 * eps(cost.dtype)), decrement < work.marks[1] / 2
        marks = jnp.where(gains[0], cost, work.marks[0]), jnp.where(gains[1], decrement, work.marks[1])
        step, confirmed = jax.tree.map(jnp.negative, move), renew & work.settled & (before <= enough)
        misled = when(clock.live & confirmed, lambda: problem.misleads(here, step, enough), jnp.bool_(False))
        idle = jnp.where(gains[0] | gains[1] | (settled & ~misled), 0, work.idle + 1)
        status = first_status(
            (confirmed & ~misled, Status.CONVERGED),
            (idle >= _PATIENCE + index // 2, Status.STALLED),
            otherwise=problem.hopeless(cost),
        )
        next_length, taken = jnp.where(accept, 0, length * shorter), jnp.where(accept, length, 0)
        rapid = decrement < work.decrement / 8
        work = _Work(
            grad,
            whitening,
            memory,
            new_white,
            white,
            direction,
            next_length,
            taken,
            decrement,
            rapid,
            settled,
            marks,
            idle,
        )
        return Iterate(Reached(params, step), cost, status, work)


def _renewal_due(work: _Work, clock: StepContext) -> Array:
    """Whiten anew at steps 1, 6, 11, 21, 41, ..., and to confirm convergence once all lanes are ready."""
    age = clock.now - 1
    scheduled = (age == 5) | (age == 10) | (age % 20 == 0)
    unsettled = clock.live & ~work.settled
    return (age == 0) | (scheduled & any_lane(unsettled & ~work.rapid)) | ((age > 0) & ~any_lane(unsettled))


def _directions(white: Any) -> optax.GradientTransformation:
    """A memory that does not stay in the cache costs more to read at each step than it saves in steps."""
    return optax.scale_by_lbfgs(memory_size=8 if sum(leaf.size for leaf in jax.tree.leaves(white)) < 2**17 else 4)


def _next_direction(work: _Work, white: Any, renew: Array) -> tuple[Any, Any]:
    # optax forms its pair from the state's last point and gradient. Equal ones give a pair that it ignores,
    # which is what a new whitening, a rejected step or negative curvature needs.
    step = jax.tree.map(lambda d: -work.taken * d, work.direction)
    usable = ~renew & (inner(step, add_scaled(white, -1, work.last_white)) > jnp.finfo(work.taken.dtype).tiny * 1e4)
    zero = jax.tree.map(jnp.zeros_like, step)
    memory = work.memory._replace(
        params=zero,
        updates=select(usable, work.last_white, white),
        weights_memory=jnp.where(renew, 0, work.memory.weights_memory),
    )
    return _directions(white).update(white, memory, select(usable, step, zero))


def _judge(before: Array, promised: Array, after: Array, remaining: Array) -> tuple[Array, Array]:
    """Whether to accept a step, and by what factor to shorten it if not.

    `promised` and `remaining` are the rates of descent at its two ends. Near the optimum the change in cost is
    below rounding, so the slopes decide (the approximate Wolfe conditions of Hager and Zhang).
    """
    decreased = after < before - 1e-4 * promised - 4 * eps(before.dtype) * before
    level = (after <= before * (1 + 256 * eps(before.dtype))) & (remaining >= -0.8 * promised)
    parabola = promised / (2 * (after - before + promised))
    return (decreased | level) & jnp.isfinite(remaining), jnp.clip(jnp.nan_to_num(parabola), 0.01, 0.5)
