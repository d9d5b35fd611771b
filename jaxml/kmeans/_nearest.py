"""Which centroid is nearest, for one block of rows."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxml._core.linalg import eps, matmul, ratio, root, row_products, stored
from jaxml._core.rows import Rows
from jaxml._core.tracing import any_lane

# Up to here, summing squared differences is faster than a matrix product.
_FEW_COLUMNS = 4


def unit(x: Array) -> Array:
    """Rows scaled to length 1; a row of zeros stays as it is."""
    x = ratio(x, lax.stop_gradient(jnp.max(jnp.abs(x), axis=-1, keepdims=True)))
    return ratio(x, root(jnp.sum(x * x, axis=-1, keepdims=True)))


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
    if n <= _FEW_COLUMNS:
        return Search(centroids, barred, centre, jnp.bool_(True))
    c = lax.stop_gradient(centroids) - centre
    norms, signature = jnp.sum(c * c, axis=1), jnp.sum(c * jnp.cos(jnp.arange(n, dtype=c.dtype)), axis=1)

    def close_pairs(
        block: Array, own_norms: Array, own_signature: Array, own_barred: Array, w: Array
    ) -> Array:
        scale = own_norms[:, None] + norms
        apart = scale - 2 * row_products(block, c) + own_barred[:, None] + barred
        same = (own_norms[:, None] == norms) & (own_signature[:, None] == signature)  # a tie does no harm
        return jnp.sum((apart < 1024 * eps(c.dtype) * scale) & ~same, dtype=c.dtype)

    ones = jnp.ones(k, c.dtype)
    crowded = Rows((c, norms, signature, barred, ones), jnp.sum(ones)).sum(close_pairs, width=k) > 0
    return Search(centroids, barred, centre, any_lane(crowded))


def _by_difference(search: Search, x: Array) -> Float[Array, "k m"]:
    c = search.centroids
    if x.shape[1] <= _FEW_COLUMNS:
        columns = stored(x.T)
        return sum(((columns[j] - c[:, j, None]) ** 2 for j in range(x.shape[1])), search.barred[:, None])
    return lax.map(lambda centroid: jnp.sum((x - centroid) ** 2, axis=1), c) + search.barred[:, None]


def _by_product(search: Search, x: Array) -> Float[Array, "m k"]:
    """Squared distances less `‖x - centre‖²`, which is the same for all centroids."""
    c = search.centroids - search.centre
    return matmul(x - search.centre, stored(-2 * c.T)) + (jnp.sum(c * c, axis=1) + search.barred)


def first_minimum(d: Array, axis: int) -> Array:
    """`argmin`, as two `min`s, which XLA's CPU backend runs five times faster."""
    k = d.shape[axis]
    index = lax.broadcasted_iota(jnp.float32 if k < 2**24 else jnp.int32, d.shape, axis)
    least = jnp.min(d, axis=axis, keepdims=True)
    return jnp.min(jnp.where(d == least, index, k - 1), axis=axis).astype(jnp.int32)


def nearest(search: Search, x: Float[Array, "m n"]) -> Int[Array, "m"]:
    search, x = lax.stop_gradient((search, x))

    def by_difference() -> Array:
        return first_minimum(_by_difference(search, x), 0)

    if x.shape[1] <= _FEW_COLUMNS:
        return by_difference()
    return lax.cond(search.crowded, by_difference, lambda: first_minimum(_by_product(search, x), 1))


def residuals(search: Search, x: Float[Array, "m n"]) -> tuple[Int[Array, "m"], Float[Array, "m n"]]:
    """Each row's nearest centroid and its difference from it, which is exact however the search was made."""
    index = nearest(search, x)
    return index, x - search.centroids.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def squared_distances(search: Search, x: Float[Array, "m n"]) -> Float[Array, "m k"]:
    def by_product() -> Array:
        d = _by_product(search, x) + jnp.sum((x - search.centre) ** 2, axis=1, keepdims=True)
        index = first_minimum(lax.stop_gradient(d), 1)  # only the nearest can be small enough to drown
        exact = jnp.sum((x - search.centroids[index]) ** 2, axis=1, keepdims=True)
        return jnp.where(index[:, None] == jnp.arange(d.shape[1]), exact, d)

    if x.shape[1] <= _FEW_COLUMNS:
        return _by_difference(search, x).T
    return lax.cond(search.crowded, lambda: _by_difference(search, x).T, by_product)
