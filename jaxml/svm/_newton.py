"""Linear machines, by Newton's method on an augmented Lagrangian.

The method is that of `_core/solve/multipliers.py`. A row's multiplier is the share `u`, from 0 to 1, of its bound
`C·w`, and its residual is the shortfall of its margin. The squared hinge has no upper bound, and its width ends at ½.

The curvature is `C·w / width`. Under a large C the width starts large, so that this does not swamp the penalty's; if
the classes can be separated, the multipliers settle long before it is small.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import for_each, pytree, select, when
from jaxml._core.backend.linalg import eps, optimization_barrier, safe_divide
from jaxml._core.backend.namespace import xp
from jaxml._core.linear.objective import Linear, pack, unpack
from jaxml._core.solve.conjugate import conjugate_steps
from jaxml._core.solve.driver import Iterate, Progress, StepContext
from jaxml._core.solve.line_search import root_of_slope
from jaxml._core.solve.multipliers import Smoothed
from jaxml._core.solve.status import Status, first_status, joint_status
from jaxml.svm._features import Features
from jaxml.svm._objective import Loss, signs

_NARROWING = 2  # a larger one sends more rows out of the smoothed range than Newton's method quickly brings back
_WIDE_NARROWING = 8
_STIFFNESS = 100  # at most, at first: a row's curvature against the penalty's
_NEAR = 0.2
_PATIENCE = 30


class _State(NamedTuple):
    """Each has a row for each machine. `multipliers` is u₀."""

    shortfall: Float[Array, "machines m"]
    multipliers: Float[Array, "machines m"]
    width: Float[Array, "machines 1"]
    status: Array
    progress: Progress
    renewed: Array


@pytree
class Newton:
    """Its `params` are those of the features, and the shares `u`. Converged means that neither Newton's step nor the
    renewal of `u₀` moves a margin by more than `tol` or, if the margins' rounding is larger, that the duality gap
    is under `tol` of the cost."""

    features: Features
    loss: Loss
    init: Linear

    def start(self) -> tuple[Any, _State]:
        rows, machines = self.features.rows, len(self.init.coef)
        zero, each = xp.zeros((machines, len(rows.w)), rows.dtype), xp.ones(machines, rows.dtype)
        stiffness = self.loss.C * self.features.squared_size() / _STIFFNESS
        width = each[:, None] * xp.clip(stiffness, 0.5 if self.loss.squared else 1, eps(rows.dtype) ** -4)
        status, progress = xp.full(machines, first_status()), Progress.none((machines,), rows.dtype)
        return (self.init, zero), _State(zero, zero, width, status, progress, width < 0)

    def _smoothed(self, state: _State) -> Smoothed:
        return Smoothed(state.multipliers, state.width, 0, None if self.loss.squared else 1, 0.5 * self.loss.squared)

    def _curvature(self, is_curved: Array, state: _State) -> Array:
        return is_curved * self.features.rows.w * (self.loss.C / state.width)

    def step(self, at: Iterate, context: StepContext) -> Iterate:
        features, state, (params, old) = self.features, at.state, at.params
        labels, w = features.rows.vectors
        y, bounds = signs(labels, len(state.width), w.dtype), self.loss.C * w
        wanted = context.live & (context.now > 0) & ((state.status == Status.MAX_STEPS.value) | (context.tol == 0))

        smoothed = self._smoothed(state)
        u = smoothed.at(state.shortfall)
        aim, is_curved = smoothed.aim(state.shortfall, u, state.renewed)
        rhs = features.rmatvec(bounds * y * aim)
        grad = Linear(params.coef - rhs.coef, -rhs.intercept)
        direction = self._directions(features, grad, self._curvature(is_curved, state), wanted)
        decrement = -xp.sum(grad.coef * direction.coef, axis=1) - grad.intercept * direction.intercept
        z, dz = features.scores(params, direction)
        shortfall, gain = optimization_barrier((1 - y * z, y * dz))
        decrement += xp.sum(bounds * (u - aim) * gain, axis=1)
        length = self._length(shortfall, gain, u, direction, decrement, state)
        params = Linear(params.coef + length * direction.coef, params.intercept + length[:, 0] * direction.intercept)
        shortfall = shortfall - length * gain

        u = (w > 0) * smoothed.at(shortfall)
        cost = xp.sum(w * self.loss.of(shortfall), axis=1) + xp.sum(params.coef**2, axis=1) / 2
        # The margins do not show a step that is orthogonal to all the rows.
        size = xp.sum(params.coef**2, axis=1) + xp.sum(bounds * u, axis=1)
        stride = safe_divide(xp.sum(direction.coef**2, axis=1), size) ** (2 / 3)
        moves = xp.maximum(xp.abs(gain) / (1 + xp.abs(shortfall)), stride[:, None])
        state = self._reviewed(state._replace(shortfall=shortfall), u, moves, decrement, cost, wanted, context.tol)
        reached = params, xp.where(wanted[:, None], u, old)
        return Iterate(reached, xp.sum(cost), joint_status(state.status), state)

    def _reviewed(
        self, state: _State, u: Array, moves: Array, decrement: Array, cost: Array, wanted: Array, tol: Array
    ) -> _State:
        """Judge a step, and renew `u₀` if the rounded cost is near its minimum."""
        w, shortfall = self.features.rows.w, state.shortfall
        bounds, epsilon = self.loss.C * w, eps(w.dtype)
        smoothed = self._smoothed(state)
        own, drift = smoothed.own, smoothed.drift(u)
        error = xp.max((w > 0) * xp.maximum(xp.abs(drift), moves), axis=1)
        progress = select(wanted[:, None], state.progress.after(cost, error), state.progress)
        slack = xp.sum(bounds * smoothed.slack(shortfall, smoothed.slope(shortfall), u), axis=1)
        proven = (error <= tol) | ((progress.idle >= _PATIENCE // 3) & (slack + xp.abs(decrement) <= tol * cost))
        stalled = xp.where(progress.idle >= _PATIENCE, Status.STALLED.value, Status.MAX_STEPS.value)
        status = xp.where(wanted, xp.where(proven, Status.CONVERGED.value, stalled), state.status).astype(np.int32)

        near = (decrement >= 0) & (decrement <= _NEAR * xp.sum(bounds * drift**2 / state.width, axis=1))
        renew, narrowest = (wanted & near)[:, None], own or xp.clip(10 * tol, epsilon**0.5, state.width)
        narrower = xp.maximum(state.width / _WIDE_NARROWING, xp.minimum(state.width / _NARROWING, 1))
        multipliers, width = smoothed.renewed(renew, u, xp.maximum(narrower, narrowest))[:2]
        progress = progress.restarted((width != state.width)[:, 0])
        return _State(shortfall, multipliers, width, status, progress, renew)

    def _directions(self, features: Features, grad: Linear, curvature: Array, wanted: Array) -> Linear:
        def of_machine(item: tuple[Linear, Array, Array]) -> Linear:
            grad, curvature, wanted = item
            descent = jax.tree.map(lambda g: -g[None], grad)

            def solve() -> Linear:
                multiply, precondition = features.hessian(curvature * wanted)
                return unpack(conjugate_steps(multiply, pack(*descent), precondition, 0.01, 200))

            return jax.tree.map(lambda a: a[0], when(wanted, solve, jax.tree.map(xp.zeros_like, descent)))

        return for_each(of_machine, (grad, curvature, wanted))

    def _length(
        self, shortfall: Array, gain: Array, u: Array, direction: Linear, decrement: Array, state: _State
    ) -> Array:
        """Where the slope along `direction` is about 0. It rises piecewise linearly, from `-decrement`."""
        squares, decrement = xp.sum(direction.coef**2, axis=1, keepdims=True), decrement[:, None]
        weights, smoothed = optimization_barrier(self.loss.C * self.features.rows.w * gain), self._smoothed(state)

        def derivatives(t: Array) -> tuple[Array, Array]:
            now = smoothed.at(shortfall - t * gain)
            slope = t * squares - decrement - xp.sum(weights * (now - u), axis=1, keepdims=True)
            return slope, squares + xp.sum(
                self._curvature(smoothed.is_curved(now), state) * gain**2, axis=1, keepdims=True
            )

        return root_of_slope(derivatives, decrement)
