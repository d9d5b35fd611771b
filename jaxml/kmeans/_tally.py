"""One pass over the rows: what each cluster holds, and how it moves its centroid."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import sequential_vmap
from jaxtyping import Float

from jaxml._core import hardware
from jaxml._core.data.rows import Rows
from jaxml._core.math.linalg import eps, optimization_barrier, safe_divide, take, unit
from jaxml._core.tracing import pytree, static
from jaxml.kmeans._nearest import FEW_COLUMNS, Search, least_squared_distance, nearest, residuals


class Tally(NamedTuple):
    """Weighted sums over each cluster's rows: of 1, of the differences from its centroid, and their squares."""

    counts: Float[Array, "k"]
    pulls: Float[Array, "k n"]
    errors: Float[Array, "k"]


@pytree
class Points:
    """Rows as the metric sees them. `copies` is how many sets of centroids share a block under `vmap`."""

    rows: Rows
    cosine: bool = static()
    copies: int = static(default=1)

    def stop_gradient(self) -> "Points":
        return dataclasses.replace(self, rows=self.rows.stop_gradient())

    def shared_by(self, copies: int) -> "Points":
        return dataclasses.replace(self, copies=copies)

    @property
    def least_cost(self) -> float:
        """The cost of a perfect fit. Scaling to length 1 rounds, so under the cosine metric it is not quite 0."""
        return (4 * eps(self.rows.dtype)) ** 2 * self.cosine

    def project(self, x: Array) -> Array:
        return unit(x) if self.cosine else x

    def sum(self, function: Callable[..., Any], k: int) -> Any:
        return self.rows.sum(lambda x, w: function(self.project(x), w), **self._blocks(k))

    def map(self, function: Callable[..., Any], k: int) -> Any:
        return self.rows.map(lambda x, w: function(self.project(x), w), **self._blocks(k))

    def _blocks(self, k: int) -> dict[str, int]:
        # The matrix product gains more from a large block than the rest loses by leaving the nearest cache.
        return {
            "width": self.copies * k,
            "at_least": min(6 * hardware.block_rows(self.copies * k + 2 * self.rows.n), 8192),
        }

    def cost(self, search: Search) -> Array:
        def error(x: Array, w: Array) -> Array:
            return jnp.sum(w * least_squared_distance(search, x))

        return self.mean(self.sum(error, len(search.centroids)), search.centroids)

    def mean(self, total: Array, centroids: Array) -> Array:
        """`total` per unit of weight. A NaN centroid misleads the search, so it must show in the result."""
        return total / self.rows.weight * jnp.where(jnp.all(jnp.isfinite(centroids)), 1, jnp.nan)

    def tally(self, search: Search, *, differentiable: bool = True) -> Tally:
        k = len(search.centroids)

        def add_up(centroids: Array, index: Array, x: Array, w: Array) -> Tally:
            d = residuals(centroids, index, x)
            terms = Tally(w, w[:, None] * d, w * jnp.sum(d * d, axis=1))
            return jax.tree.map(lambda a: jax.ops.segment_sum(a, index, k, mode="promise_in_bounds"), terms)

        def add_up_by_column(centroids: Array, index: Array, x: Array, w: Array) -> Tally:
            # A few columns are too short a vector, so each is taken on its own, and one scatter serves all.
            d = [column - take(own, index) for column, own in zip(optimization_barrier(x.T), centroids.T, strict=True)]
            terms = optimization_barrier(jnp.stack([w, *(w * a for a in d), w * sum(a * a for a in d)], axis=1))
            sums = jax.ops.segment_sum(terms, index, k, mode="promise_in_bounds")
            return Tally(sums[:, 0], sums[:, 1:-1], sums[:, -1])

        def tally(x: Array, w: Array) -> Tally:
            if x.shape[1] <= FEW_COLUMNS:
                return add_up_by_column(search.centroids, nearest(search, x), x, w)
            # One restart at a time keeps its differences in the cache.
            in_turn = hardware.platform().has_caches and not differentiable and x.size >= 2**16
            return (sequential_vmap(add_up) if in_turn else add_up)(search.centroids, nearest(search, x), x, w)

        return self.sum(tally, k)

    def moved(self, centroids: Array, tally: Tally) -> Array:
        """The mean of each cluster. One with no rows, or whose directions cancel, stays where it is."""
        means = centroids + safe_divide(tally.pulls, tally.counts[..., None])
        if not self.cosine:
            return means
        return jnp.where(jnp.any(means != 0, axis=-1, keepdims=True), unit(means), centroids)
