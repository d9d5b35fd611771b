"""The cells of a codebook, and Lloyd's algorithm on sorted values, whose steps skip nearly all of them."""

import math
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxml._core.backend.control import at_index, pytree, stop_gradient, vmap_where
from jaxml._core.backend.linalg import safe_divide, segment_sum, take, take_or
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import kernel
from jaxml._core.backend.reductions import count_below, running_sum
from jaxml._core.rows.rows import Rows
from jaxml._core.solve.driver import Iterate, StepContext
from jaxml._core.solve.status import Status, first_status

_FEW_VALUES = 2**14  # which a step takes one by one


def boundaries(levels: Float[Array, "k"]) -> Float[Array, "k-1"]:
    return stop_gradient(levels[:-1] / 2 + levels[1:] / 2)


def nearest(levels: Float[Array, "k"], x: Array) -> Int[Array, "..."]:
    """The index of the nearest of the sorted `levels`; the lower if tied."""
    return count_below(boundaries(levels), x)


class SufficientStats(NamedTuple):
    """Weighted sums over each cell: of 1, and of the differences from its level; and the whole squared error."""

    counts: Float[Array, "k"]
    residual_sums: Float[Array, "k"]
    error: Array

    def means(self, levels: Array) -> Array:
        return levels + safe_divide(self.residual_sums, self.counts)


def _of_points(levels: Array, x: Array, w: Array, shifts: Any = 0) -> SufficientStats:
    """Of values that are `x + shifts`, and in the cell of `x`."""
    index = nearest(levels, x)
    d = x - take(levels, index) + shifts
    counts, residual_sums = segment_sum(xp.stack([w, w * d], axis=1), index, len(levels)).T
    return SufficientStats(counts, residual_sums, xp.sum(w * d * d))


@kernel
def _of_block(levels: Array, x: Array, w: Array) -> SufficientStats:
    return _of_points(levels, x[:, 0], w)


def stats(levels: Float[Array, "k"], rows: Rows) -> SufficientStats:
    return rows.sum(_of_block, levels, width=1, at_least=4 * len(levels))


@pytree
class Sorted:
    """Sorted values in runs of equal length, each with its weight, its mean (as `first + shift`) and its scatter.

    A run that lies within one cell counts as one point, so a step costs about `√(m·k)`, not m.
    """

    x: Float[Array, "runs length"]
    w: Float[Array, "runs length"]
    weights: Float[Array, "runs"]
    shifts: Float[Array, "runs"]
    scatters: Float[Array, "runs"]
    weight: Array

    @classmethod
    def of(cls, x: Float[Array, "m"], w: Float[Array, "m"], weight: Array, k: int) -> "Sorted":
        length = 1 if len(x) <= _FEW_VALUES else max(1, math.isqrt(len(x) // k))
        padding = 0, -len(x) % length
        x, w = xp.pad(x, padding, mode="edge").reshape(-1, length), xp.pad(w, padding).reshape(-1, length)
        weights = xp.sum(w, axis=1)
        shifts = safe_divide(xp.sum(w * (x - x[:, :1]), axis=1), weights)
        return cls(x, w, weights, shifts, xp.sum(w * (x - x[:, :1] - shifts[:, None]) ** 2, axis=1), weight)

    def stats(self, levels: Float[Array, "k"]) -> SufficientStats:
        first, last = self.x[:, 0], self.x[:, -1]
        if self.x.shape[1] == 1:
            return _of_points(levels, first, self.weights)
        is_whole = nearest(levels, first) == nearest(levels, last)
        # A run that a boundary cuts is taken value by value, once however many cut it.
        cut = count_below(running_sum(~is_whole), 1 + xp.arange(min(len(levels), len(first)), dtype=np.int32))
        x, w = take_or(self.x, cut, 0).ravel(), take_or(self.w, cut, 0).ravel()
        parts = (first, xp.where(w > 0, x, levels[0])), (is_whole * self.weights, w), (self.shifts, 0 * w)
        found = _of_points(levels, *map(xp.concatenate, parts))
        return found._replace(error=found.error + xp.sum(is_whole * self.scatters))

    def cost(self, codebook: Array) -> Array:
        return self.stats(xp.sort(codebook)).error / self.weight

    @staticmethod
    def batch_cost(codebook: Array, batch: Rows) -> Array:
        return stats(xp.sort(codebook), batch).error / batch.weight

    def inspect(self, codebook: Array) -> tuple[Array, None]:
        return codebook, None

    def error(self, curvature: None, codebook: Array, cost: Array, grad: Array) -> Array:
        levels = xp.sort(codebook)
        return _relative_shift(levels, self.stats(levels))


def _relative_shift(levels: Array, found: SufficientStats) -> Array:
    """The mean squared distance from a value's level to its cell's mean, over the cost."""
    return safe_divide(xp.sum(found.counts * (found.means(levels) - levels) ** 2), found.error)


@pytree
class Lloyd:
    """Move each level to the mean of its cell, from the best of `starts`. They share each step, so that the cost is
    compiled once."""

    values: Sorted
    starts: Float[Array, "s k"]

    def start(self) -> tuple[Array, Array]:
        return self.starts[0], xp.sort(self.starts, axis=1)

    def step(self, at: Iterate, context: StepContext) -> Iterate:
        each = vmap_where((xp.arange(len(at.state)) == 0) | (context.now == 0), self.values.stats, at.state)
        levels, found = at_index((at.state, each), xp.argmin(each.error))
        status = first_status((_relative_shift(levels, found) <= context.tol**2, Status.CONVERGED))
        following = xp.broadcast_to(xp.sort(found.means(levels)), at.state.shape)
        return Iterate(levels, found.error / self.values.weight, status, following)
