"""Which centroid is nearest, for one block of rows."""

import functools
from typing import NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxml._core.backend import platform
from jaxml._core.backend.control import any_lane, cond, for_each, stop_gradient, vmap
from jaxml._core.backend.csr import Compressed
from jaxml._core.backend.linalg import (
    Operator,
    differences,
    eps,
    matmul,
    matvec,
    optimization_barrier,
    row_products,
    squared_norms,
    transposed,
)
from jaxml._core.backend.namespace import xp
from jaxml._core.rows.rows import Rows

# Up to here, summing squared differences is faster than a matrix product.
FEW_COLUMNS = 4
# Up to this m·n·k, NumPy takes the differences in less time than it would take to test the product's accuracy.
FEW_DIFFERENCES = 2**15
_GROUPS = 16


class Search(NamedTuple):
    """Centroids made ready for many blocks.

    Attributes:
        mask: 0, or infinity for a centroid that is not in use.
        crowded: whether two centroids are so close, for their distance from `centre`, that the rounding of
            `‖c‖² - 2x·c` would move the boundary between them.
    """

    centroids: Float[Array, "k n"]
    mask: Float[Array, "k"]
    centre: Float[Array, "n"]
    crowded: Bool[Array, ""]


def prepare(centroids: Array, centre: Array, active: Array, by_difference: bool = False) -> Search:
    """`centroids` may be a batch."""
    (k, n), mask = centroids.shape[-2:], xp.where(active, 0, np.inf).astype(centroids.dtype)
    if n <= FEW_COLUMNS or by_difference:
        return Search(centroids, mask, centre, np.True_)  # type: ignore[arg-type]
    if centroids.ndim > 2:
        crowded = vmap(lambda centroids: prepare(centroids, centre, active).crowded)(centroids)
        return Search(centroids, mask, centre, xp.any(crowded))
    c = stop_gradient(centroids) - centre
    norms, signature = xp.sum(c * c, axis=1), matvec(c, xp.cos(xp.arange(n, dtype=c.dtype)))

    def close_pairs(block: Array, own_norms: Array, own_signature: Array, own_mask: Array, w: Array) -> Array:
        scale = own_norms[:, None] + norms
        apart = scale - 2 * row_products(block, c) + own_mask[:, None] + mask
        same = (own_norms[:, None] == norms) & (own_signature[:, None] == signature)  # a tie does no harm
        return xp.sum((apart < 1024 * eps(c.dtype) * scale) & ~same, dtype=c.dtype)

    table = c, norms, signature, mask, xp.ones(k, c.dtype)
    count = close_pairs(*table) if k <= platform.block_rows(k) else Rows.of(*table).sum(close_pairs, width=k)
    return Search(centroids, mask, centre, count > 0)


def _by_difference(centroids: Float[Array, "k n"], x: Float[Array, "m n"]) -> Float[Array, "k m"]:
    if x.shape[1] > FEW_COLUMNS:
        if xp.on_host and x.size * len(centroids) <= FEW_DIFFERENCES:
            d = x - centroids[:, None]
            return np.einsum("kmn,kmn->km", d, d)
        return for_each(lambda centroid: squared_norms(x - centroid), centroids)
    columns = transposed(x)
    return functools.reduce(xp.add, [(columns[j] - centroids[:, j, None]) ** 2 for j in range(x.shape[1])])


def _by_product(search: Search, x: Array) -> tuple[Float[Array, "k m"], Float[Array, "k"]]:
    """Two terms whose sum is the squared distance, less `‖x - centre‖²`, which all centroids share."""
    c = search.centroids - search.centre
    products = optimization_barrier(matmul(-2 * c, optimization_barrier((x - search.centre).T)))
    return products, xp.sum(c * c, axis=1) + search.mask


def first_minimum(d: Float[Array, "k m"], bias: Float[Array, "k"]) -> Int[Array, "m"]:
    """`argmin(d + bias[:, None], axis=0)`, several times faster on a CPU.

    XLA's `argmin` is scalar code there. A chain of comparisons over groups of centroids is vector code that
    reads `d` once, and leaves two plain `min`s a sixteenth of the work.
    """
    if xp.on_host:
        return np.argmin(d + bias[:, None], axis=0).astype(np.int32)  # type: ignore[return-value]
    k = len(d)
    size = -(-k // _GROUPS)
    bias = optimization_barrier(bias)[:, None]
    least, group = d[:size] + bias[:size], xp.zeros((size, d.shape[1]), np.float32)
    for start in np.minimum(np.arange(size, k, size), k - size):  # the last group may overlap the one before
        candidate = d[start : start + size] + bias[start : start + size]
        least, group = xp.minimum(least, candidate), xp.where(candidate < least, float(start), group)
    index = group + xp.arange(size, dtype=np.float32)[:, None]
    return xp.min(xp.where(least == xp.min(least, axis=0), index, k - 1), axis=0).astype(np.int32)


def nearest(search: Search, x: Float[Array, "m n"]) -> Int[Array, "m"]:
    search, x = stop_gradient((search, x))
    if isinstance(x, Operator):
        return with_least(search, x)[0]
    if x.shape[1] <= FEW_COLUMNS:
        return first_minimum(_by_difference(search.centroids, x), search.mask)
    return cond(
        any_lane(search.crowded),
        lambda: first_minimum(_by_difference(search.centroids, x), search.mask),
        lambda: first_minimum(*_by_product(search, x)),
    )


def least_squared_distance(search: Search, x: Float[Array, "m n"]) -> Float[Array, "m"]:
    if isinstance(x, Operator):
        return with_least(search, x)[1]
    return squared_norms(differences(x, search.centroids, nearest(search, x)))


def with_least(search: Search, x: Operator) -> tuple[Int[Array, "m"], Float[Array, "m"]]:
    """Of sparse rows: `nearest`, and the squared distance from that centroid."""
    if isinstance(x, Compressed):
        return x.nearest(search.centroids, search.mask)
    distances = x.squared_distances(search.centroids)
    index = first_minimum(*stop_gradient((distances, search.mask)))
    return index, xp.take_along_axis(distances, index[None], axis=0)[0]


def squared_distances(search: Search, x: Float[Array, "m n"]) -> Float[Array, "k m"]:
    def by_difference() -> Array:
        return _by_difference(search.centroids, x) + search.mask[:, None]

    def by_product() -> Array:
        products, bias = _by_product(search, x)
        index = first_minimum(*stop_gradient((products, bias)))  # rounding matters only for the nearest
        exact = squared_norms(differences(x, search.centroids, index))
        rough = products + bias[:, None] + squared_norms(x - search.centre)
        return xp.where(index == xp.arange(len(bias))[:, None], exact, rough)

    if isinstance(x, Operator):
        return x.squared_distances(search.centroids) + search.mask[:, None]
    return by_difference() if x.shape[1] <= FEW_COLUMNS else cond(any_lane(search.crowded), by_difference, by_product)
