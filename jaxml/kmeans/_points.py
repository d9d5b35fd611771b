"""The passes over the rows: the cost, and what each cluster holds."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxml._core.backend import platform
from jaxml._core.backend.control import pytree, static, stop_gradient
from jaxml._core.backend.linalg import (
    Operator,
    differences,
    eps,
    long_segment_sum,
    nan_unless,
    optimization_barrier,
    safe_divide,
    squared_norms,
    unit,
)
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.nearest import Search, nearest_sparse, two_nearest
from jaxml._core.backend.programs import kernel
from jaxml._core.math.moments import class_sums
from jaxml._core.rows.rows import Rows


class SufficientStats(NamedTuple):
    """Weighted sums over each cluster's rows: of their differences from its centroid, and of three numbers.

    Attributes:
        total: the sum of all the squared distances, with more digits than those in `scalars`.
    """

    residual_sums: Float[Array, "k n"]
    scalars: Float[Array, "k 3"]
    total: Array

    @property
    def counts(self) -> Float[Array, "k"]:
        return self.scalars[..., 0]

    @property
    def removal_costs(self) -> Float[Array, "k"]:
        """How much the error would rise if each centroid were removed."""
        return self.scalars[..., 2]


class Assignment(NamedTuple):
    """Each row's cluster, its squared distance from that centroid, and a lower bound on that from any other."""

    labels: Int[Array, "m"]
    first: Float[Array, "m"]
    second: Float[Array, "m"]


@pytree
class Points:
    """Rows as the metric sees them.

    Attributes:
        centre: a point amid the rows, for the search; by default the mean of the centroids.
        copies: how many sets of centroids share a block under `vmap`.
        is_rough: whether the fit stops while most centroids still move, so that bounds would skip no rows.
    """

    rows: Rows
    cosine: bool = static()
    centre: Array | None = None
    copies: int = static(default=1)
    is_rough: bool = static(default=False)

    @property
    def least_cost(self) -> float:
        """The cost of a perfect fit. Scaling to length 1 rounds, so under the cosine metric it is not quite 0."""
        return (4 * eps(self.rows.dtype)) ** 2 * self.cosine

    def project(self, x: Array) -> Array:
        return unit(x) if self.cosine else x

    def search(self, centroids: Array, active: Bool[Array, "k"] | None = None) -> Search:
        """Among the `active` ones of `centroids`."""
        mask = xp.zeros(len(centroids), centroids.dtype) if active is None else xp.where(active, 0, np.inf)
        centre = xp.mean(centroids, axis=0) if self.centre is None else self.centre
        return Search(centroids, mask.astype(centroids.dtype), stop_gradient(centre))

    def sizes(self, k: int) -> dict[str, Any]:
        """Of the blocks of a pass that holds `k` distances for each row."""
        width = self.copies * (k + self.rows.n)
        # The matrix product gains more from a large block than the rest loses by leaving the nearest cache.
        return {"width": width, "at_least": min(8 * platform.block_rows(width + self.rows.n), 4096)}

    def sum(self, function: Callable[..., Any], search: Search) -> Any:
        """`rows.sum(function, search)`, with each row projected."""
        return self.rows.sum(projected, function, self.cosine, (search,), **self.sizes(len(search.mask)))

    def map(self, function: Callable[..., Any], search: Search) -> Any:
        return self.rows.map(projected, function, self.cosine, (search,), **self.sizes(len(search.mask)))

    def distances_to(self, point: Float[Array, "n"]) -> Float[Array, "m"]:
        """Squared."""
        return self.rows.map(projected, _distances_to, self.cosine, (point,), blas=True)

    def cost(self, centroids: Array, active: Array | None = None) -> Array:
        return self.mean(self.sum(_error, self.search(centroids, active)), centroids)

    def mean(self, total: Array, centroids: Array) -> Array:
        """`total` per unit of weight. The search may pass over a NaN centroid, so that must show in the result."""
        return nan_unless(xp.isfinite(centroids).all(), total / self.rows.weight)

    def stats(self, centroids: Array, active: Array | None = None) -> SufficientStats:
        return self.sum(_stats, self.search(centroids, active))

    def means(self, centroids: Array, residual_sums: Array, counts: Array) -> Array:
        """The mean of each cluster. One with no rows, or whose directions cancel, stays where it is."""
        means = centroids + safe_divide(residual_sums, counts[:, None])
        return xp.where((means != 0).any(axis=1, keepdims=True), unit(means), centroids) if self.cosine else means


@kernel
def projected(function: Callable[..., Any], cosine: bool, arguments: tuple[Any, ...], x: Array, *vectors: Array) -> Any:
    """`function(*arguments, x, *vectors)` of a block, whose rows the cosine metric first scales to length 1."""
    return function(*arguments, unit(x) if cosine else x, *vectors)


def _distances_to(point: Array, x: Array, w: Array) -> Array:
    return x.squared_distances(point[None])[0] if isinstance(x, Operator) else squared_norms(x - point)


def _error(search: Search, x: Array, w: Array) -> Array:
    if isinstance(x, Operator):
        return xp.sum(w * nearest_sparse(search, x, False)[1])
    return xp.sum(w * squared_norms(differences(x, search.points, two_nearest(search, x)[0])))


def _stats(search: Search, x: Array, w: Array) -> SufficientStats:
    return assigned(search, x, w)[0]


def assigned(search: Search, x: Array, w: Array, needs_second: Any = False) -> tuple[SufficientStats, Assignment]:
    """Of a block. Unless it `needs_second`, the `removal_costs` may be 0."""
    if not isinstance(x, Operator):
        labels, second = two_nearest(search, x)
        return summed(search.points, labels, xp.full_like(second, np.inf) if needs_second is False else second, x, w)
    labels, first, _ = found = Assignment(*nearest_sparse(search, x, needs_second))
    scalars = [long_segment_sum(term, labels, len(search.mask)) for term in _scalars(found, w)]
    return SufficientStats(
        x.residual_sums(search.points, labels, w), xp.stack(scalars, axis=1), xp.sum(w * first)
    ), found


def summed(centroids: Array, labels: Array, second: Array, x: Array, w: Array) -> tuple[SufficientStats, Assignment]:
    """`assigned`, of dense rows whose clusters are known."""
    d = differences(x, centroids, labels := optimization_barrier(labels))
    found = Assignment(labels, squared_norms(d), second)
    terms = d, xp.stack(_scalars(found, 1), axis=1)
    return SufficientStats(*class_sums(terms, (labels, w), len(centroids)), xp.sum(w * found.first)), found


def _scalars(found: Assignment, w: Any) -> list[Array]:
    margins = xp.where(found.second < np.inf, found.second - stop_gradient(found.first), 0)
    return [w * xp.ones_like(found.first), w * found.first, w * margins]
