"""The cells of a codebook, and Lloyd's algorithm on sorted values, whose steps skip nearly all of them."""

import math
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxml._core.backend import loops
from jaxml._core.backend.control import for_each, pytree, stop_gradient
from jaxml._core.backend.linalg import safe_divide, segment_sum, take_or
from jaxml._core.backend.namespace import xp
from jaxml._core.rows.rows import Rows
from jaxml._core.solve.driver import Iterate, StepContext
from jaxml._core.solve.status import Status, first_status


def boundaries(levels: Float[Array, "k"]) -> Float[Array, "k-1"]:
    return stop_gradient(levels[:-1] / 2 + levels[1:] / 2)


def nearest(levels: Float[Array, "k"], x: Array) -> Int[Array, "..."]:
    """The index of the nearest of the sorted `levels`; the lower if tied."""
    edges = boundaries(levels)
    if xp.on_host:
        return np.searchsorted(edges, x)  # type: ignore[return-value]
    if len(edges) < 16:
        return sum(((x > edge).astype(np.int32) for edge in edges), xp.zeros(x.shape, np.int32))
    depth = len(edges).bit_length()
    edges = xp.pad(edges, (0, 2**depth - len(edges)), constant_values=np.inf)

    def halve(index: Array, size: Array) -> tuple[Array, None]:
        edge = edges.at[index + size - 1].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return index + size * (x > edge), None

    return loops.scan(halve, xp.zeros(x.shape, np.int32), 2 ** xp.arange(depth, dtype=np.int32)[::-1])[0]


class SufficientStats(NamedTuple):
    """Weighted sums over each cell: of 1, and of the differences from its level; and the whole squared error."""

    counts: Float[Array, "k"]
    residual_sums: Float[Array, "k"]
    error: Array

    def means(self, levels: Array) -> Array:
        return levels + safe_divide(self.residual_sums, self.counts)


def _by_cell(index: Array, w: Array, d: Array, error: Array, k: int) -> SufficientStats:
    return SufficientStats(segment_sum(w, index, k), segment_sum(w * d, index, k), error)


def stats(levels: Float[Array, "k"], rows: Rows) -> SufficientStats:
    def of_block(x: Array, w: Array) -> SufficientStats:
        index = nearest(levels, x[:, 0])
        d = x[:, 0] - levels[index]
        return _by_cell(index, w, d, xp.sum(w * d * d), len(levels))

    return rows.sum(of_block, at_least=4 * len(levels))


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
        length = max(1, math.isqrt(len(x) // k))
        padding = 0, -len(x) % length
        x, w = xp.pad(x, padding, mode="edge").reshape(-1, length), xp.pad(w, padding).reshape(-1, length)
        weights = xp.sum(w, axis=1)
        shifts = safe_divide(xp.sum(w * (x - x[:, :1]), axis=1), weights)
        return cls(x, w, weights, shifts, xp.sum(w * (x - x[:, :1] - shifts[:, None]) ** 2, axis=1), weight)

    def stats(self, levels: Float[Array, "k"]) -> SufficientStats:
        first, last = self.x[:, 0], self.x[:, -1]
        index = nearest(levels, first)
        whole = index == nearest(levels, last)
        w, d = xp.where(whole, self.weights, 0), first - levels[index] + self.shifts
        error = xp.sum(w * d * d + xp.where(whole, self.scatters, 0))
        inside = _by_cell(index, w, d, error, len(levels))
        # A run that a boundary cuts is taken value by value, once however many cut it.
        cut = xp.searchsorted(xp.cumsum(~whole), 1 + xp.arange(min(len(levels), len(first))))
        x, w = take_or(self.x, cut, 0), take_or(self.w, cut, 0)
        x = xp.where(w > 0, x, levels[0])
        return jax.tree.map(xp.add, inside, stats(levels, Rows.of(x.reshape(-1, 1), w.ravel())))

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
    """Move each level to the mean of its cell, from the best of `starts`."""

    values: Sorted
    starts: Float[Array, "s k"]

    def start(self) -> tuple[Array, Array]:
        first = xp.sort(self.starts[xp.argmin(for_each(self.values.cost, self.starts))])
        return first, first

    def step(self, at: Iterate, context: StepContext) -> Iterate:
        levels = at.state
        found = self.values.stats(levels)
        status = first_status((_relative_shift(levels, found) <= context.tol**2, Status.CONVERGED))
        return Iterate(levels, found.error / self.values.weight, status, xp.sort(found.means(levels)))
