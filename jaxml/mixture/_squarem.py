"""EM with squared extrapolation (SQUAREM; Varadhan and Roland, 2008), for overlapping components, where EM crawls.

Two EM steps from θ give a first difference r and a second difference v. The jump to `θ + 2αr + α²v`, with
`α = ‖r‖/‖v‖`, is where the steps would end if they shrank at one rate. One more EM step brings the jump back above the
floors. Its result is kept only if it costs no more, so the cost never rises.
"""

import math
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxml._core.backend.control import pytree, select, static, when
from jaxml._core.backend.linalg import eps, matvec, safe_divide
from jaxml._core.backend.namespace import xp
from jaxml._core.math import density
from jaxml._core.solve.driver import Iterate, StepContext
from jaxml._core.solve.status import Status, first_status
from jaxml.mixture._em import EM, Expectations, Point, at_first
from jaxml.mixture._objective import Components

_FIRST, _SECOND, _JUMP, _TRIAL = range(4)
_PLAIN_STEPS = 24  # in which the large moves are made that decide the optimum
_LEAST_ALPHA = 4


class _State(NamedTuple):
    """`point` is to be measured next, and `phase` says what it is. `plain` is where plain EM would go on from. Both are
    packed, since each array of a loop's state is a kernel to compile."""

    point: Array
    phase: Array
    plain: Array
    most_alpha: Array


@pytree
class SQUAREM:
    """The method, for `restarts.best_of`. Its `params` are the last point that was kept, packed. With `tol=0` it is
    plain EM."""

    em: EM
    k: int = static()

    def unpacked(self, vector: Array) -> Point:
        """Of one, or of a batch."""
        k, n, form = self.k, self.em.rows.n, self.em.form
        groups = 1 if form == "shared" else k
        shapes = (k,), (k, n), (groups, n, n) if form in ("full", "shared") else (k, n), (groups, n)
        parts = xp.split(vector, np.cumsum(list(map(math.prod, shapes)))[:-1].tolist(), axis=-1)
        *mixture, margin = (part.reshape(*vector.shape[:-1], *shape) for part, shape in zip(parts, shapes, strict=True))
        return Point(Components(*mixture), margin)

    def start(self, first: Components) -> tuple[Array, _State]:
        point = _packed(at_first(first))
        return point, _State(point, xp.zeros((), np.int32), point, xp.full((), 2 * _LEAST_ALPHA, first.means.dtype))

    def first_stats(self, states: _State) -> None:
        return None

    def stats(self, states: _State, last: None, live: Array) -> Expectations:
        return self.em.stats(self.unpacked(states.point), live)

    def update(self, at: Iterate, stats: Expectations, context: StepContext) -> Iterate:
        (_, phase, plain, most), point = at.state, self.unpacked(at.state.point)
        following, error = self.em.maximise(point, stats)
        rounding = 4 * eps(error.dtype) * (abs(at.cost) + self.em.rows.n)
        keeps_components = xp.all((following.mixture.weights > 0) | (plain[: self.k] == 0))
        is_rejected = (phase == _TRIAL) & ~((stats.cost <= at.cost + rounding) & keeps_components)
        is_kept, stepped = (phase != _JUMP) & ~is_rejected, _packed(following)

        def jump() -> tuple[Array, Array]:
            mixture, alpha = _extrapolated(self.unpacked(at.params).mixture, point.mixture, following.mixture, most)
            return select(alpha < _LEAST_ALPHA, stepped, _packed(following._replace(mixture=mixture))), alpha

        may_jump = (phase == _SECOND) & (context.now >= _PLAIN_STEPS) & (context.tol > 0)
        ahead, alpha = when(may_jump, jump, (stepped, xp.zeros_like(most)))
        most = xp.where(is_rejected, xp.maximum(most / 8, _LEAST_ALPHA), xp.where(alpha == most, 2 * most, most))
        after = xp.where(phase == _JUMP, _TRIAL, xp.where(alpha >= _LEAST_ALPHA, _JUMP, _SECOND))
        after = xp.where(is_rejected, _FIRST, after).astype(np.int32)
        state = _State(select(is_rejected, plain, ahead), after, select(is_kept, stepped, plain), most)

        cost = xp.where(phase == _TRIAL, xp.minimum(stats.cost, at.cost), stats.cost)
        params, cost = select(is_kept, (_packed(Point(point.mixture, following.margin)), cost), (at.params, at.cost))
        return Iterate(params, cost, first_status((is_kept & (error <= context.tol**2), Status.CONVERGED)), state)


def _packed(point: Point) -> Array:
    return xp.concatenate([array.ravel() for array in (*point.mixture, point.margin)])


def _extrapolated(first: Components, second: Components, third: Components, most: Array) -> tuple[Components, Array]:
    """The jump, and its α. That is a power of 2, so that rounding seldom changes the path of a fit."""
    origin, middle, end = map(_unconstrained, (first, second, third))
    r = jax.tree.map(xp.subtract, middle, origin)
    v = jax.tree.map(lambda c, b, r: (c - b) - r, end, middle, r)

    def squared_size(move: tuple[Array, ...]) -> Array:
        """About that in the Fisher metric, which is blind to the columns' units."""
        logits, means, log_scales, _ = move
        white = means * first.factors if density.is_diagonal(first.factors) else matvec(first.factors, means)
        return xp.sum(first.weights * (logits**2 + xp.sum(white**2 + 2 * log_scales**2, axis=1)))

    alpha = xp.minimum(2 ** xp.floor(xp.log2(safe_divide(squared_size(r), squared_size(v))) / 2), most)
    logits, means, log_scales, factors = jax.tree.map(lambda a, r, v: a + alpha * (2 * r + alpha * v), origin, r, v)
    weights = xp.where(third.weights > 0, xp.exp(logits - xp.max(logits)), 0)
    factors = xp.exp(log_scales) * factors if factors.ndim == 2 else xp.exp(log_scales)[:, :, None] * factors
    return Components(weights / xp.sum(weights), means, factors), alpha


def _unconstrained(mixture: Components) -> tuple[Array, ...]:
    """The logs of the weights, the means, the logs of the factors' diagonals, and the factors over those."""
    weights, means, factors = mixture
    scales = density.variances(factors)
    shapes = factors / (scales if density.is_diagonal(factors) else scales[:, :, None])
    return xp.log(xp.where(weights > 0, weights, 1e-15)), means, xp.log(scales), shapes
