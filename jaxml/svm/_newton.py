"""Linear machines, by Newton's method on an augmented Lagrangian.

The method is that of `_core/solve/multipliers.py`. A row's multiplier is the share `u`, from 0 to 1, of its bound
`C·w`, and its residual is the shortfall of its margin. The squared hinge has no upper bound, and its width ends at ½.

The curvature is `C·w / width`. Under a large C the width starts large, so that this does not swamp the penalty's; if
the classes can be separated, the multipliers settle long before it is small.

With many sparse columns, the conjugate gradients take more steps as the width narrows. So there it starts wider, and
stays as it is while the multipliers converge quickly.
"""

from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import FALSE, for_each, pytree, select, when
from jaxml._core.backend.linalg import eps, safe_divide
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.reductions import sums
from jaxml._core.solve.conjugate import conjugate_steps
from jaxml._core.solve.driver import Iterate, Progress, StepContext
from jaxml._core.solve.line_search import root_of_slope
from jaxml._core.solve.multipliers import Smoothed
from jaxml._core.solve.status import Status, first_status, joint_status
from jaxml.svm._features import Features
from jaxml.svm._objective import Loss, signs

_NARROWING = 2  # a larger one sends more rows out of the smoothed range than Newton's method quickly brings back
_WIDE_NARROWING = 8
_STIFFNESS, _SPARSE_STIFFNESS = 100, 20  # at most, at first: a row's curvature against the penalty's
_NEAR, _NEAR_IF_QUICK = 0.2, 1
_QUICK = 0.1  # the share of the squared drift that is left from one renewal to the next
_PATIENCE = 30


class _State(NamedTuple):
    """Each has a row for each machine. `multipliers` is u₀. `drifts` is the squared drift at the last renewal, or
    `None` if the width narrows at every one."""

    shortfall: Float[Array, "machines m"]
    multipliers: Float[Array, "machines m"]
    width: Float[Array, "machines 1"]
    status: Array
    progress: Progress
    renewed: Array
    drifts: Float[Array, "machines 1"] | None


@pytree
class Newton:
    """Its `params` are `theta`, and the shares `u`. Converged means that neither Newton's step nor the
    renewal of `u₀` moves a margin by more than `tol` or, if the margins' rounding is larger, that the duality gap
    is under `tol` of the cost."""

    features: Features
    loss: Loss
    init: Float[Array, "machines n+1"]

    def start(self) -> tuple[Any, _State]:
        rows, machines = self.features.rows, len(self.init)
        zero, each = xp.zeros((machines, len(rows.w)), rows.dtype), xp.ones(machines, rows.dtype)
        is_sparse = self.features.head is not None and len(self.features.head) < rows.n  # and has many columns
        stiffness = self.loss.C * self.features.squared_size() / (_SPARSE_STIFFNESS if is_sparse else _STIFFNESS)
        width = each[:, None] * xp.clip(stiffness, 0.5 if self.loss.squared else 1, eps(rows.dtype) ** -4)
        status, progress = xp.full(machines, first_status()), Progress.none((machines,), rows.dtype)
        drifts = width + np.inf if is_sparse else None
        return (self.init, zero), _State(zero, zero, width, status, progress, xp.zeros(width.shape, bool), drifts)

    def _smoothed(self, state: _State) -> Smoothed:
        return Smoothed(state.multipliers, state.width, 0, None if self.loss.squared else 1, 0.5 * self.loss.squared)

    def _curvature(self, is_curved: Array, state: _State) -> Array:
        return is_curved * self.features.rows.w * (self.loss.C / state.width)

    def step(self, at: Iterate, context: StepContext) -> Iterate:
        features, state, (theta, old) = self.features, at.state, at.params
        labels, w = features.rows.vectors
        y, bounds = signs(labels, len(state.width), w.dtype), self.loss.C * w
        wanted = context.live & (context.now > 0) & ((state.status == Status.MAX_STEPS.value) | (context.tol == 0))

        smoothed, is_coef = self._smoothed(state), np.arange(theta.shape[1]) < features.n
        u = smoothed.at(state.shortfall)
        aim, is_curved = smoothed.aim(state.shortfall, u, state.renewed)
        descent = features.rmatvec(bounds * y * aim) - is_coef * theta
        direction = self._directions(descent, self._curvature(is_curved, state), wanted)

        z, dz = features.scores(theta, direction)
        shortfall, gain = 1 - y * z, y * dz
        decrement, squares = sums(descent * direction, is_coef * direction**2)
        decrement += xp.sum(bounds * (u - aim) * gain, axis=1)
        length = self._length(shortfall, gain, u, squares, decrement, state)
        theta, shortfall = theta + length * direction, shortfall - length * gain
        u = (w > 0) * smoothed.at(shortfall)
        state, cost = self._reviewed(
            state._replace(shortfall=shortfall), theta, u, gain, squares, decrement, wanted, context.tol
        )
        return Iterate((theta, xp.where(wanted[:, None], u, old)), xp.sum(cost), joint_status(state.status), state)

    def _reviewed(
        self,
        state: _State,
        theta: Array,
        u: Array,
        gain: Array,
        squares: Array,
        decrement: Array,
        wanted: Array,
        tol: Array,
    ) -> tuple[_State, Array]:
        """Judge a step, and renew `u₀` if the rounded cost is near its minimum. It also gives each machine's cost."""
        w, shortfall, smoothed = self.features.rows.w, state.shortfall, self._smoothed(state)
        bounds, drift, norm = self.loss.C * w, smoothed.drift(u), xp.sum(theta[:, :-1] ** 2, axis=1)
        slacks = bounds * smoothed.slack(shortfall, smoothed.slope(shortfall), u)
        loss, multipliers, slack, drifts = sums(w * self.loss.of(shortfall), bounds * u, slacks, bounds * drift**2)
        cost = loss + norm / 2
        # The margins do not show a step that is orthogonal to all the rows.
        stride = safe_divide(squares, norm + multipliers) ** (2 / 3)
        error = xp.maximum(xp.max((w > 0) * xp.maximum(abs(drift), abs(gain) / (1 + abs(shortfall))), axis=1), stride)

        progress = select(wanted[:, None], state.progress.after(cost, error), state.progress)
        proven = (error <= tol) | ((progress.idle >= _PATIENCE // 3) & (slack + xp.abs(decrement) <= tol * cost))
        stalled = xp.where(progress.idle >= _PATIENCE, Status.STALLED.value, Status.MAX_STEPS.value)
        status = xp.where(wanted, xp.where(proven, Status.CONVERGED.value, stalled), state.status).astype(np.int32)

        is_quick = FALSE if state.drifts is None else drifts[:, None] < _QUICK * state.drifts
        near = (decrement >= 0) & (decrement <= drifts * (select(is_quick, _NEAR_IF_QUICK, _NEAR) / state.width)[:, 0])
        renew, narrowest = (wanted & near)[:, None], smoothed.own or xp.clip(10 * tol, eps(w.dtype) ** 0.5, state.width)
        narrower = xp.maximum(state.width / _WIDE_NARROWING, xp.minimum(state.width / _NARROWING, 1))
        first, width = smoothed.renewed(renew, u, select(is_quick, state.width, xp.maximum(narrower, narrowest)))[:2]
        progress = progress.restarted((width != state.width)[:, 0])
        last = None if state.drifts is None else select(renew, drifts[:, None], state.drifts)
        return _State(shortfall, first, width, status, progress, renew, last), cost

    def _directions(self, descent: Array, curvatures: Array, wanted: Array) -> Array:
        def of_machine(item: tuple[Array, Array, Array]) -> Array:
            descent, curvature, wanted = item

            def solve() -> Array:
                multiply, precondition = self.features.hessian(curvature * wanted)
                return conjugate_steps(multiply, wanted * descent[None], precondition, 0.01, 200)[0]

            return solve() if len(curvatures) == 1 else when(wanted, solve, xp.zeros_like(descent))

        return for_each(of_machine, (descent, curvatures, wanted))

    def _length(
        self, shortfall: Array, gain: Array, u: Array, squares: Array, decrement: Array, state: _State
    ) -> Array:
        """Where the slope along the step is about 0. It rises piecewise linearly, from `-decrement`."""
        weights, smoothed = self.loss.C * self.features.rows.w * gain, self._smoothed(state)

        def derivatives(t: Array) -> tuple[Array, Array]:
            now = smoothed.at(shortfall - t[:, None] * gain)
            change, curvature = sums(weights * (now - u), smoothed.is_curved(now) * weights * gain)
            return t * squares - decrement - change, squares + curvature / state.width[:, 0]

        return root_of_slope(derivatives, decrement)[:, None]
