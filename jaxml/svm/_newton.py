"""Linear machines, by Newton's method on an augmented Lagrangian.

A row's multiplier is the share `u = clip(u₀ + shortfall / band, 0, 1)` of its bound `C·w`, which rounds the hinge's
corner off over a band of margins. That cost is piecewise quadratic, and only the rows in the band have curvature.
Near its minimum `u₀` takes the value of `u` and the band narrows, until `u` stays put, which is the hinge's own
optimum. The squared hinge is the same with no upper bound, and a band that ends at ½, where `u₀ = 0`.

The curvature in the band is `C·w / band`. Under a large C the band starts wide, so that this does not drown the
penalty's; if the classes can be separated, the multipliers settle long before it is narrow.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxml._core.linear.objective import Linear
from jaxml._core.math.linalg import eps, optimization_barrier, safe_divide
from jaxml._core.solve.conjugate import conjugate_steps
from jaxml._core.solve.driver import Iterate, StepContext
from jaxml._core.status import Status, first_status, joint_status
from jaxml._core.tracing import any_lane, pytree, when
from jaxml.svm._features import Features
from jaxml.svm._objective import Loss, signs

_NARROWING = 2  # a bolder one sends more rows out of the band than Newton's method quickly brings back
_WIDE_NARROWING = 8
_STIFFNESS = 100  # at most, at first: a row's curvature against the penalty's
_NEAR = 0.2
_PATIENCE = 30


class Work(NamedTuple):
    """Each has a row for each machine. `idle` counts the steps since one beat the `least` error or `lowest` cost."""

    shortfall: Float[Array, "machines m"]
    anchor: Float[Array, "machines m"]
    band: Float[Array, "machines 1"]
    status: Array
    least: Array
    lowest: Array
    idle: Array
    renewed: Array


@pytree
class Newton:
    """Its `params` are those of the features, and the shares `u`. Converged means that neither Newton's step nor the
    renewal of `u₀` moves a margin by more than `tol` or, if rounding blurs the margins by more, that the duality gap
    is under `tol` of the cost."""

    features: Features
    loss: Loss
    init: Linear

    def start(self) -> tuple[Any, Work]:
        rows, machines = self.features.rows, len(self.init.coef)
        zero, each = jnp.zeros((machines, len(rows.w)), rows.dtype), jnp.ones(machines, rows.dtype)
        stiffness = self.loss.C * self.features.stop_gradient().squared_size() / _STIFFNESS
        band = each[:, None] * jnp.clip(stiffness, 0.5 if self.loss.squared else 1, eps(rows.dtype) ** -4)
        status, unset = jnp.full(machines, first_status()), jnp.inf * each
        return (self.init, zero), Work(zero, zero, band, status, unset, unset, 0 * each, band < 0)

    def _shares(self, shortfall: Array, work: Work) -> Array:
        return jnp.clip(work.anchor + shortfall / work.band, 0, None if self.loss.squared else 1)

    def _curvature(self, u: Array, work: Work) -> Array:
        return jnp.where((u > 0) & (self.loss.squared | (u < 1)), self.loss.C * self.features.rows.w / work.band, 0)

    def step(self, at: Iterate, clock: StepContext) -> Iterate:
        features, work, (params, old) = self.features.stop_gradient(), at.state, at.params
        _, labels, w = features.rows.columns
        y, bounds = signs(labels, len(work.band), w.dtype), self.loss.C * w
        wanted = clock.live & (clock.now > 0) & ((work.status == Status.MAX_STEPS.value) | (clock.tol == 0))

        u = self._shares(work.shortfall, work)
        # Just after a renewal, the rows that were in the band are expected back in it.
        expected = work.renewed & (self._curvature(work.anchor, work) > 0)
        aim = jnp.where(expected, work.anchor + work.shortfall / work.band, u)
        pull = features.pull(bounds * y * aim)
        grad = Linear(params.coef - pull.coef, -pull.intercept)
        direction = self._directions(features, grad, self._curvature(jnp.where(expected, work.anchor, u), work), wanted)
        decrement = -jnp.sum(grad.coef * direction.coef, axis=1) - grad.intercept * direction.intercept
        z, dz = features.scores(params, direction)
        shortfall, gain = optimization_barrier((1 - y * z, y * dz))
        decrement += jnp.sum(bounds * (u - aim) * gain, axis=1)
        length = self._length(shortfall, gain, u, direction, decrement, work)
        params = Linear(params.coef + length * direction.coef, params.intercept + length[:, 0] * direction.intercept)
        shortfall -= length * gain

        u = jnp.where(w > 0, self._shares(shortfall, work), 0)
        cost = jnp.sum(w * self.loss.of(shortfall), axis=1) + jnp.sum(params.coef**2, axis=1) / 2
        # The margins do not show a step that is square to all the rows.
        size = jnp.sum(params.coef**2, axis=1) + jnp.sum(bounds * u, axis=1)
        stride = safe_divide(jnp.sum(direction.coef**2, axis=1), size) ** (2 / 3)
        moves = jnp.maximum(jnp.abs(gain) / (1 + jnp.abs(shortfall)), stride[:, None])
        work = self._reviewed(work._replace(shortfall=shortfall), u, moves, decrement, cost, wanted, clock.tol)
        reached = params, jnp.where(wanted[:, None], u, old)
        return Iterate(reached, jnp.sum(cost) + 0 * features.rows.weight, joint_status(work.status), work)

    def _reviewed(
        self, work: Work, u: Array, moves: Array, decrement: Array, cost: Array, wanted: Array, tol: Array
    ) -> Work:
        """Judge a step, and renew `u₀` if the rounded cost is near its minimum."""
        w, shortfall = self.features.rows.w, work.shortfall
        bounds, epsilon = self.loss.C * w, eps(w.dtype)
        own = 0.5 * self.loss.squared  # the part of the band that is the loss's own
        drift = work.band * (u - work.anchor) - own * u
        error = jnp.max(jnp.where(w > 0, jnp.maximum(jnp.abs(drift), moves), 0), axis=1)
        closer, lower = error < work.least / 2, cost < work.lowest * (1 - 4 * epsilon)
        idle = jnp.where(closer | lower, 0, work.idle + 1)
        slack = jnp.sum(w * self.loss.of(shortfall) - bounds * u * (shortfall - own * u / 2), axis=1)
        proven = (error <= tol) | ((idle >= _PATIENCE // 3) & (slack + jnp.abs(decrement) <= tol * cost))
        status = first_status((proven, Status.CONVERGED), (idle >= _PATIENCE, Status.STALLED))
        least, lowest = jnp.where(wanted & closer, error, work.least), jnp.where(wanted & lower, cost, work.lowest)
        work = work._replace(status=jnp.where(wanted, status, work.status), least=least, lowest=lowest, idle=idle)

        near = (decrement >= 0) & (decrement <= _NEAR * jnp.sum(bounds * drift**2 / work.band, axis=1))
        renew, narrowest = (wanted & near)[:, None], own or jnp.clip(10 * tol, epsilon**0.5, work.band)
        narrower = jnp.maximum(work.band / _WIDE_NARROWING, jnp.minimum(work.band / _NARROWING, 1))
        band = jnp.where(renew, jnp.maximum(narrower, narrowest), work.band)
        anchor, idle = jnp.where(renew, u * (1 - own / band), work.anchor), idle * (band == work.band)[:, 0]
        return work._replace(anchor=anchor, band=band, renewed=renew, idle=idle)

    def _directions(self, features: Features, grad: Linear, curvature: Array, wanted: Array) -> Linear:
        def of_machine(item: tuple[Linear, Array, Array]) -> Linear:
            grad, curvature, wanted = item
            descent = jax.tree.map(lambda g: -g[None], grad)

            def solve() -> Linear:
                multiply, precondition = features.hessian(curvature * wanted)
                return conjugate_steps(multiply, descent, precondition, 0.01, 200)

            return jax.tree.map(lambda a: a[0], when(wanted, solve, jax.tree.map(jnp.zeros_like, descent)))

        return lax.map(of_machine, (grad, curvature, wanted))

    def _length(
        self, shortfall: Array, gain: Array, u: Array, direction: Linear, decrement: Array, work: Work
    ) -> Array:
        """Where the slope along `direction` is about 0. It rises piecewise linearly, from `-decrement`."""
        squares, decrement = jnp.sum(direction.coef**2, axis=1, keepdims=True), decrement[:, None]
        pulls = optimization_barrier(self.loss.C * self.features.rows.w * gain)

        def refine(state: tuple[Any, ...]) -> tuple[Any, ...]:
            count, going, t, low, high = state
            now = self._shares(shortfall - t * gain, work)
            slope = t * squares - decrement - jnp.sum(pulls * (now - u), axis=1, keepdims=True)
            bend = squares + jnp.sum(self._curvature(now, work) * gain**2, axis=1, keepdims=True)
            going &= jnp.abs(slope) > 0.05 * decrement
            low, high = jnp.where(slope < 0, t, low), jnp.where(slope < 0, high, t)
            newton = t - safe_divide(slope, bend)
            middle = jnp.where(high == jnp.inf, 4 * t, jnp.where(low > 0, jnp.sqrt(low * high), high / 8))
            trial = jnp.where((newton > low) & (newton < high) & (count % 4 < 3), newton, middle)
            return count + 1, going, jnp.where(going, trial, t), low, high

        one = jnp.ones_like(decrement)
        state = jnp.int32(0), decrement > 0, one, 0 * one, jnp.inf * one
        _, going, t, low, _ = lax.while_loop(lambda s: (s[0] < 40) & any_lane(s[1]), refine, state)
        return jnp.where(decrement > 0, jnp.where(going, low, t), 0)
