"""The passes over the rows: the cost, and what each cluster holds."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.custom_batching import sequential_vmap
from jaxtyping import Float

from jaxml._core.backend import platform
from jaxml._core.backend.control import for_each, pytree, static, stop_gradient, vmap
from jaxml._core.backend.linalg import (
    Operator,
    differences,
    eps,
    long_segment_sum,
    nan_unless,
    optimization_barrier,
    safe_divide,
    segment_sum,
    squared_norms,
    take,
    transposed,
    unit,
)
from jaxml._core.backend.namespace import xp
from jaxml._core.rows import ladder
from jaxml._core.rows.blocks import AnyRows
from jaxml.kmeans._nearest import (
    FEW_COLUMNS,
    FEW_DIFFERENCES,
    Search,
    least_squared_distance,
    nearest,
    prepare,
    with_least,
)


class SufficientStats(NamedTuple):
    """Weighted sums over each cluster's rows: of 1, of the differences from its centroid, and of their squares."""

    counts: Float[Array, "k"]
    residual_sums: Float[Array, "k n"]
    errors: Float[Array, "k"]


@pytree
class Points:
    """Rows as the metric sees them.

    Attributes:
        centre: a point amid the rows, for the search; by default the mean of the centroids.
        copies: how many sets of centroids share a block under `vmap`.
    """

    rows: AnyRows
    cosine: bool = static()
    centre: Array | None = None
    copies: int = static(default=1)

    @property
    def least_cost(self) -> float:
        """The cost of a perfect fit. Scaling to length 1 rounds, so under the cosine metric it is not quite 0."""
        return (4 * eps(self.rows.dtype)) ** 2 * self.cosine

    def project(self, x: Array) -> Array:
        return unit(x) if self.cosine else x

    def search(self, centroids: Array, active: Array | None = None) -> Search:
        """For the `active` ones of `centroids [..., k, n]`. It may hold more than k, which are not in use."""
        k = centroids.shape[-2]
        size, centre = self.rows.capacity(k, 8), xp.mean(centroids, axis=0) if self.centre is None else self.centre
        active = ladder.padded(xp.ones(k, bool) if active is None else active, size)
        given = ladder.padded(centroids, size, "edge", -2), stop_gradient(centre), active
        if self.rows.is_sparse or (xp.on_host and self.rows.m * self.rows.n * k <= FEW_DIFFERENCES):
            return prepare(*given, by_difference=True)
        is_quick = self.rows.n <= FEW_COLUMNS or size**2 * self.rows.n <= platform.current().on_host
        return prepare(*given) if is_quick else self.rows.call(prepare, *given)

    def sum(self, function: Callable[..., Any], *arguments: Any, blas: bool = False) -> Any:
        """`rows.sum`, with each row projected. A `Search`, if there is one, is the first argument."""
        return self.rows.sum(_projected, function, self.cosine, *arguments, blas=blas, **self._sizes(*arguments[:1]))

    def map(self, function: Callable[..., Any], *arguments: Any, blas: bool = False) -> Any:
        return self.rows.map(_projected, function, self.cosine, *arguments, blas=blas, **self._sizes(*arguments[:1]))

    def _sizes(self, search: Any = None) -> dict[str, int]:
        width = self.copies * (search.centroids.size // self.rows.n if isinstance(search, Search) else 1)
        # The matrix product gains more from a large block than the rest loses by leaving the nearest cache.
        return {"width": width, "at_least": min(6 * platform.block_rows(width + 2 * self.rows.n), 8192)}

    def cost(self, centroids: Array, active: Array | None = None) -> Array:
        return self.mean(self.sum(_error, self.search(centroids, active)), centroids)

    def mean(self, total: Array, centroids: Array) -> Array:
        """`total` per unit of weight. The search may pass over a NaN centroid, so that must show in the result."""
        return nan_unless(xp.all(xp.isfinite(centroids)), total / self.rows.weight)

    def stats(self, centroids: Array, active: Array | None = None) -> SufficientStats:
        """Of `centroids [k, n]` or, in one pass and with no gradient, of a batch of them."""
        found = self.sum(_stats, self.search(centroids, active))
        own = (*[slice(None)] * (centroids.ndim - 2), slice(centroids.shape[-2]))
        return SufficientStats(*(sums[own] for sums in found))

    def means(self, centroids: Array, stats: SufficientStats) -> Array:
        """The mean of each cluster. One with no rows, or whose directions cancel, stays where it is."""
        means = centroids + safe_divide(stats.residual_sums, stats.counts[..., None])
        if not self.cosine:
            return means
        has_direction = xp.any(means != 0, axis=-1, keepdims=True)
        return unit(means) if xp.on_host and has_direction.all() else xp.where(has_direction, unit(means), centroids)


def _projected(function: Callable[..., Any], cosine: bool, *arguments: Any) -> Any:
    *given, x, w = arguments
    return function(*given, unit(x) if cosine else x, w)


def _error(search: Search, x: Array, w: Array) -> Array:
    return xp.sum(w * least_squared_distance(search, x))


def _stats(search: Search, x: Array, w: Array) -> SufficientStats:
    if isinstance(x, Operator):
        if search.centroids.ndim > 2:  # one restart at a time, since each holds a distance for every row and centroid
            return for_each(lambda own: _stats(search._replace(centroids=own), x, w), search.centroids)
        (index, least), k = with_least(search, x), len(search.centroids)
        sums = x.residual_sums(search.centroids, index, w)
        return SufficientStats(long_segment_sum(w, index, k), sums, long_segment_sum(w * least, index, k))
    add_up = _add_up_by_column if x.shape[1] <= FEW_COLUMNS and not xp.on_host else _add_up
    if search.centroids.ndim == 2:
        return add_up(search.centroids, nearest(search, x), x, w)
    if add_up is _add_up and platform.current().has_caches and x.size >= 2**16 and not xp.on_host:
        add_up = sequential_vmap(_add_up)  # one restart at a time keeps its differences in the cache
    return vmap(lambda own: add_up(own, nearest(search._replace(centroids=own), x), x, w))(search.centroids)


def _add_up(centroids: Array, index: Array, x: Array, w: Array) -> SufficientStats:
    d = differences(x, centroids, index)
    terms = w, w[:, None] * d, w * squared_norms(d)
    return SufficientStats(*(segment_sum(term, index, len(centroids)) for term in terms))


def _add_up_by_column(centroids: Array, index: Array, x: Array, w: Array) -> SufficientStats:
    """A few columns are too short a vector for XLA, so each is taken on its own, and one scatter serves all."""
    d = [column - take(own, index) for column, own in zip(transposed(x), centroids.T, strict=True)]
    terms = optimization_barrier(jnp.stack([w, *(w * a for a in d), w * sum(a * a for a in d)], axis=1))
    sums = segment_sum(terms, index, len(centroids))
    return SufficientStats(sums[:, 0], sums[:, 1:-1], sums[:, -1])
