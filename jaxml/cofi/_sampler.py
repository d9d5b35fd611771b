"""A run of the Gibbs sampler, summarised in memory that does not grow with its length."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxml._core.backend.control import cond, pytree, select, static, write_at
from jaxml._core.backend.factors import eigh
from jaxml._core.backend.linalg import matmul, row_products, safe_divide, take
from jaxml._core.backend.namespace import xp
from jaxml._core.linear.inverse_root import whitening
from jaxml._core.rows import sampling
from jaxml._core.solve.driver import Iterate, StepContext
from jaxml._core.solve.status import Status, first_status
from jaxml.cofi._gibbs import Draw, Side, as_regressors, first_draw, sweep
from jaxml.cofi._objective import Offsets, Params

MOST_KEPT = 32
_MOST_R_HAT = 1.1
PROBES = 1024


def burn_in(samples: int) -> int:
    """The sweeps before the first sample."""
    return max(samples // 8, 25)


class Summary(NamedTuple):
    """Of the samples so far.

    Attributes:
        mean: of the predictions, with the product of the factors cut to their rank.
        kept: evenly spaced draws.
        moments: for each half of the samples, the sums of the probes' predictions and of their squares, about `origin`.
        cost: the mean of half the squared errors.
    """

    mean: Params
    kept: Draw
    origin: Float[Array, "probes"]
    moments: Float[Array, "2 2 probes"]
    cost: Float[Array, ""]


@pytree
class Sampler:
    """A step is a sweep. `probes` are pairs of a user and an item, whose predictions show whether the chain mixes."""

    users: Side
    items: Side
    values: Float[Array, "places"]
    probes: Int[Array, "2 probes"]
    key: Array
    rank: int = static()
    samples: int = static()

    def start(self) -> tuple[None, tuple[Draw, Array, Summary]]:
        draw = first_draw(self.users, self.items, self.rank, sampling.fold_in(self.key, 0))
        kept = jax.tree.map(lambda a: xp.zeros((min(self.samples, MOST_KEPT), *a.shape), a.dtype), draw)
        origin = xp.zeros(self.probes.shape[1], draw.mean.dtype)
        moments = xp.zeros((2, 2, len(origin)), origin.dtype)
        return None, (draw, self.values, Summary(self._centred(draw), kept, origin, moments, draw.mean))

    def step(self, at: Iterate, context: StepContext) -> Iterate:
        def advanced() -> tuple[Any, Array]:
            (draw, errors, summary), number = at.state, context.now - burn_in(self.samples) - 1
            draw, errors, squares = sweep(draw, errors, self.users, self.items, self.key, context.now)
            summary = cond(number >= 0, lambda: self._with(summary, draw, squares / 2, number), lambda: summary)
            return (draw, errors, summary), squares / 2

        state, cost = cond(context.now == 0, lambda: (at.state, xp.zeros_like(at.cost)), advanced)
        return Iterate(None, cost, first_status((~xp.isfinite(cost), Status.INVALID_INPUT)), state)

    def _centred(self, draw: Draw) -> Params:
        """The same predictions from factors and offsets whose means are 0. Those are the parts that draws share."""
        counted = [(side.masses > 0).astype(draw.mean.dtype) for side in (self.users, self.items)]
        user, item = (matmul(c, rows) / xp.sum(c) for c, rows in zip(counted, draw[:2], strict=True))
        users, items = draw.users - counted[0][:, None] * user, draw.items - counted[1][:, None] * item
        mean = draw.mean + matmul(user, as_regressors(item)) + item[-1]
        offsets = Offsets(mean, matmul(users, as_regressors(item)), matmul(items, as_regressors(user)))
        return Params(items[:, :-1], users[:, :-1], offsets)

    def _with(self, summary: Summary, draw: Draw, cost: Array, number: Array) -> Summary:
        """`summary` with sample `number` in it, counting from 0."""
        share, new = (1 / (number + 1)).astype(cost.dtype), self._centred(draw)
        old = cond(number == 0, lambda: _on_axes(new), lambda: summary.mean)
        offsets = jax.tree.map(lambda a, b: a + share * (b - a), old.offsets, new.offsets)
        slots = len(summary.kept.mean)
        slot = xp.minimum((number * np.float32(slots / self.samples) + 1e-3).astype(np.int32), slots - 1)
        kept = jax.tree.map(lambda all_kept, own: write_at(all_kept, slot, own), summary.kept, draw)

        user, item = take(draw.users, self.probes[0]), take(draw.items, self.probes[1])
        predictions = xp.sum(user * as_regressors(item), axis=1) + item[:, -1] + draw.mean
        origin = select(number == 0, predictions, summary.origin)
        half = (xp.arange(2) == (number >= self.samples // 2)).astype(cost.dtype)
        moments = summary.moments + half[:, None, None] * xp.stack([predictions - origin, (predictions - origin) ** 2])
        mean = Params(*_merged(old, new, share), offsets)
        return Summary(mean, kept, origin, moments, summary.cost + share * (cost - summary.cost))


def _merged(old: Params, new: Params, share: Array) -> tuple[Array, Array]:
    """Factors of `M = (1 - share)·old + share·new`, as tables of predictions, cut to the same rank.

    Factors cannot be averaged, since each draw may be rotated. This is one step of subspace iteration on M, from the
    old factors, so over many samples it tends to the truncated SVD of their mean.
    """

    def times(basis: Array, near: int, far: int) -> Array:
        parts = (matmul(own[far], w * matmul(own[near].T, basis)) for own, w in ((old, 1 - share), (new, share)))  # type: ignore
        return xp.add(*parts)

    theta = _orthonormal(times(old.item_factors, 0, 1))
    return times(theta, 1, 0), theta


def _orthonormal(table: Array) -> Array:
    """By Cholesky's factor, which ignores the columns' sizes, so that a weak factor survives beside a strong one."""
    return row_products(table, whitening(matmul(table.T, table)))


def _on_axes(params: Params) -> Params:
    """The same predictions from orthonormal user factors, and item factors on their principal axes."""
    theta = _orthonormal(params.user_factors)
    x = matmul(params.item_factors, matmul(params.user_factors.T, theta))
    axes = eigh(matmul(x.T, x))[1]
    return Params(row_products(x, axes), row_products(theta, axes), params.offsets)


def balanced(mean: Params) -> Params:
    """The same predictions from factors on their principal axes, as large for the items as for the users."""
    x, theta, offsets = _on_axes(mean)
    roots = xp.sum(x * x, axis=0) ** 0.25
    return Params(safe_divide(x, roots), theta * roots, offsets)


def outcome(summary: Summary, samples: int) -> tuple[Array, Array]:
    """The split R-hat of Gelman and Rubin, pooled over the probes, and the status that follows from it."""
    counts = xp.asarray([samples // 2, samples - samples // 2], summary.cost.dtype)[:, None]
    means = summary.moments[:, 0] / counts
    within, between = xp.mean(summary.moments[:, 1] / counts - means**2), xp.mean((means[0] - means[1]) ** 2) / 2
    r_hat = xp.sqrt(1 + between / within)
    return r_hat, first_status((r_hat <= _MOST_R_HAT, Status.SAMPLED), otherwise=Status.NOT_MIXED)
