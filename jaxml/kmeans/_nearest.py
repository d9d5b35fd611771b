"""Which centroid is nearest, for one block of rows."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxml._core.data.rows import Rows
from jaxml._core.math.linalg import eps, matmul, optimization_barrier, row_products, take
from jaxml._core.tracing import any_lane

# Up to here, summing squared differences is faster than a matrix product.
FEW_COLUMNS = 4
_GROUPS = 16


class Search(NamedTuple):
    """Centroids made ready for many blocks.

    Attributes:
        barred: 0, or infinity for a centroid that is not in use.
        crowded: whether two centroids are so close, for their distance from `centre`, that the rounding of
            `‖c‖² - 2x·c` would blur the boundary between them.
    """

    centroids: Float[Array, "k n"]
    barred: Float[Array, "k"]
    centre: Float[Array, "n"]
    crowded: Bool[Array, ""]


def prepare(centroids: Array, centre: Array | None = None, active: Array | None = None) -> Search:
    k, n = centroids.shape
    centre = lax.stop_gradient(jnp.mean(centroids, axis=0) if centre is None else centre)
    barred = jnp.where(jnp.ones(k, bool) if active is None else active, 0, jnp.inf).astype(centroids.dtype)
    if n <= FEW_COLUMNS:
        return Search(centroids, barred, centre, jnp.bool_(True))
    c = lax.stop_gradient(centroids) - centre
    norms, signature = jnp.sum(c * c, axis=1), jnp.sum(c * jnp.cos(jnp.arange(n, dtype=c.dtype)), axis=1)

    def close_pairs(block: Array, own_norms: Array, own_signature: Array, own_barred: Array, w: Array) -> Array:
        scale = own_norms[:, None] + norms
        apart = scale - 2 * row_products(block, c) + own_barred[:, None] + barred
        same = (own_norms[:, None] == norms) & (own_signature[:, None] == signature)  # a tie does no harm
        return jnp.sum((apart < 1024 * eps(c.dtype) * scale) & ~same, dtype=c.dtype)

    ones = jnp.ones(k, c.dtype)
    crowded = Rows.of(c, norms, signature, barred, ones).sum(close_pairs, width=k) > 0
    return Search(centroids, barred, centre, any_lane(crowded))


def _by_difference(centroids: Float[Array, "k n"], x: Float[Array, "m n"]) -> Float[Array, "k m"]:
    if x.shape[1] > FEW_COLUMNS:
        return lax.map(lambda centroid: jnp.sum((x - centroid) ** 2, axis=1), centroids)
    columns = optimization_barrier(x.T)
    return functools.reduce(jnp.add, [(columns[j] - centroids[:, j, None]) ** 2 for j in range(x.shape[1])])


def _by_product(search: Search, x: Array) -> tuple[Float[Array, "k m"], Float[Array, "k"]]:
    """Two terms whose sum is the squared distance, less `‖x - centre‖²`, which all centroids share."""
    c = search.centroids - search.centre
    return optimization_barrier(matmul(-2 * c, optimization_barrier((x - search.centre).T))), jnp.sum(
        c * c, axis=1
    ) + search.barred


def first_minimum(d: Float[Array, "k m"], bias: Float[Array, "k"]) -> Int[Array, "m"]:
    """`argmin(d + bias[:, None], axis=0)`, several times faster on a CPU.

    XLA's `argmin` is scalar code there. A chain of comparisons over groups of centroids is vector code that
    reads `d` once, and leaves two plain `min`s a sixteenth of the work.
    """
    k = len(d)
    size = -(-k // _GROUPS)
    bias = optimization_barrier(bias)[:, None]
    least, group = d[:size] + bias[:size], jnp.zeros((size, d.shape[1]), jnp.float32)
    for start in np.minimum(np.arange(size, k, size), k - size):  # the last group may overlap the one before
        candidate = d[start : start + size] + bias[start : start + size]
        least, group = jnp.minimum(least, candidate), jnp.where(candidate < least, float(start), group)
    index = group + jnp.arange(size, dtype=jnp.float32)[:, None]
    return jnp.min(jnp.where(least == jnp.min(least, axis=0), index, k - 1), axis=0).astype(jnp.int32)


def nearest(search: Search, x: Float[Array, "m n"]) -> Int[Array, "m"]:
    search, x = lax.stop_gradient((search, x))
    if x.shape[1] <= FEW_COLUMNS:
        return first_minimum(_by_difference(search.centroids, x), search.barred)
    return lax.cond(
        search.crowded,
        lambda: first_minimum(_by_difference(search.centroids, x), search.barred),
        lambda: first_minimum(*_by_product(search, x)),
    )


def residuals(centroids: Array, index: Int[Array, "m"], x: Float[Array, "m n"]) -> Float[Array, "m n"]:
    """Each row's difference from its centroid, which is exact however the centroid was found."""
    return x - take(centroids, index)


def least_squared_distance(search: Search, x: Float[Array, "m n"]) -> Float[Array, "m"]:
    return jnp.sum(residuals(search.centroids, nearest(search, x), x) ** 2, axis=1)


def squared_distances(search: Search, x: Float[Array, "m n"]) -> Float[Array, "k m"]:
    def by_difference() -> Array:
        return _by_difference(search.centroids, x) + search.barred[:, None]

    def by_product() -> Array:
        products, bias = _by_product(search, x)
        index = first_minimum(*lax.stop_gradient((products, bias)))  # only the nearest is small enough to drown
        exact = jnp.sum(residuals(search.centroids, index, x) ** 2, axis=1)
        rough = products + bias[:, None] + jnp.sum((x - search.centre) ** 2, axis=1)
        return jnp.where(index == jnp.arange(len(bias))[:, None], exact, rough)

    return by_difference() if x.shape[1] <= FEW_COLUMNS else lax.cond(search.crowded, by_difference, by_product)
