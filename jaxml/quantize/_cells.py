"""The cells of a codebook, and Lloyd's algorithm on sorted values, whose steps skip nearly all of them."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxml._core.data.rows import Rows
from jaxml._core.math.linalg import safe_divide
from jaxml._core.solve.driver import Iterate, StepContext
from jaxml._core.status import Status, first_status
from jaxml._core.tracing import pytree


def boundaries(levels: Float[Array, "k"]) -> Float[Array, "k-1"]:
    return lax.stop_gradient(levels[:-1] / 2 + levels[1:] / 2)


def nearest(levels: Float[Array, "k"], x: Array) -> Int[Array, "..."]:
    """The index of the nearest of the sorted `levels`; the lower if tied."""
    edges = boundaries(levels)
    if len(edges) < 16:
        return sum(((x > edge).astype(jnp.int32) for edge in edges), jnp.zeros(x.shape, jnp.int32))
    depth = len(edges).bit_length()
    edges = jnp.pad(edges, (0, 2**depth - len(edges)), constant_values=jnp.inf)

    def halve(index: Array, size: Array) -> tuple[Array, None]:
        edge = edges.at[index + size - 1].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return index + size * (x > edge), None

    return lax.scan(halve, jnp.zeros(x.shape, jnp.int32), 2 ** jnp.arange(depth, dtype=jnp.int32)[::-1])[0]


class Tally(NamedTuple):
    """Weighted sums over each cell: of 1, and of the differences from its level; and the whole squared error."""

    counts: Float[Array, "k"]
    pulls: Float[Array, "k"]
    error: Array

    def means(self, levels: Array) -> Array:
        return levels + safe_divide(self.pulls, self.counts)


def _by_cell(index: Array, w: Array, d: Array, error: Array, k: int) -> Tally:
    return Tally(jax.ops.segment_sum(w, index, k), jax.ops.segment_sum(w * d, index, k), error)


def tally(levels: Float[Array, "k"], rows: Rows) -> Tally:
    def of_block(x: Array, w: Array) -> Tally:
        index = nearest(levels, x[:, 0])
        d = x[:, 0] - levels[index]
        return _by_cell(index, w, d, jnp.sum(w * d * d), len(levels))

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
        x, w = jnp.pad(x, padding, mode="edge").reshape(-1, length), jnp.pad(w, padding).reshape(-1, length)
        weights = jnp.sum(w, axis=1)
        shifts = safe_divide(jnp.sum(w * (x - x[:, :1]), axis=1), weights)
        return cls(x, w, weights, shifts, jnp.sum(w * (x - x[:, :1] - shifts[:, None]) ** 2, axis=1), weight)

    def tally(self, levels: Float[Array, "k"]) -> Tally:
        first, last = self.x[:, 0], self.x[:, -1]
        index = nearest(levels, first)
        whole = index == nearest(levels, last)
        w, d = jnp.where(whole, self.weights, 0), first - levels[index] + self.shifts
        error = jnp.sum(w * d * d + jnp.where(whole, self.scatters, 0))
        inside = _by_cell(index, w, d, error, len(levels))
        # A run that a boundary cuts is taken value by value, once however many cut it.
        (cut,) = jnp.nonzero(~whole, size=min(len(levels), len(first)), fill_value=len(first))
        x, w = self.x.at[cut].get(mode="clip"), self.w.at[cut].get(mode="fill", fill_value=0)
        return jax.tree.map(jnp.add, inside, tally(levels, Rows.of(x.reshape(-1, 1), w.ravel())))

    def stop_gradient(self) -> "Sorted":
        return lax.stop_gradient(self)

    def cost(self, codebook: Array) -> Array:
        return self.tally(jnp.sort(codebook)).error / self.weight

    def inspect(self, codebook: Array) -> tuple[Array, None]:
        return codebook, None

    def error(self, curvature: None, codebook: Array, cost: Array, grad: Array) -> Array:
        levels = jnp.sort(codebook)
        return _relative_shift(levels, self.tally(levels))


def _relative_shift(levels: Array, found: Tally) -> Array:
    """The mean squared distance from a value's level to its cell's mean, over the cost."""
    return safe_divide(jnp.sum(found.counts * (found.means(levels) - levels) ** 2), found.error)


@pytree
class Lloyd:
    """Move each level to the mean of its cell, from the best of `starts`."""

    values: Sorted
    starts: Float[Array, "s k"]

    def start(self) -> tuple[Array, Array]:
        first = jnp.sort(self.starts[jnp.argmin(lax.map(self.values.cost, self.starts))])
        return first, first

    def step(self, at: Iterate, clock: StepContext) -> Iterate:
        levels = at.state
        found = self.values.tally(levels)
        status = first_status((_relative_shift(levels, found) <= clock.tol**2, Status.CONVERGED))
        return Iterate(levels, found.error / self.values.weight, status, jnp.sort(found.means(levels)))
