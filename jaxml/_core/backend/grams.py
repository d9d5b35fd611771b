"""Weighted products of a block of rows with itself."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import custom_vmap
from jaxtyping import Float

from jaxml._core.backend import platform
from jaxml._core.backend.linalg import matmul, optimization_barrier, row_products, transposed
from jaxml._core.backend.namespace import standard_modes, xp

_TILE = 64


def gram(x: Float[Array, "m n"], w: Float[Array, "m"], rough: bool = False) -> Float[Array, "n n"]:
    """`xᵀ diag(w) x`, for weights from 0 up. A `rough` one is for a preconditioner."""
    if xp.on_host and (rough or x.size > platform.current().cache):  # BLAS's symmetric product takes half the time
        is_uniform = w.min() == w.max()
        scaled: Any = x if is_uniform else x * np.sqrt(w)[:, None]
        products = scaled.T @ scaled
        return np.multiply(products, w[0], out=products) if is_uniform and w[0] != 1 else products
    if xp.on_host:  # one large value would swamp NumPy's running sums in float32
        wide: Any = x.astype(np.float64)
        return ((w * wide.T) @ wide).astype(x.dtype)
    m, n = x.shape
    in_tiles = platform.current().has_caches and n >= 3 * _TILE and m >= 256
    return _gram_in_tiles(x, w) if in_tiles else matmul(w * x.T, x)


def column_squares(x: Float[Array, "m n"], w: Float[Array, "m"]) -> Float[Array, "n"]:
    """The diagonal of `gram`."""
    if xp.on_host and x.size > platform.current().cache and w.min() == w.max():  # which needs no copy of `x`
        return w[0] * np.einsum("ij,ij->j", x, x)
    return matmul(w, x * x)


def gram_blocks(n: int) -> dict[str, int]:
    """The sizes for a `Rows.sum` of `gram`: it copies its block, which must be long enough to outweigh the result."""
    return {"width": n, "at_least": max(min(8 * n, 2048), n), "blas": True}


@jax.custom_jvp
def _gram_in_tiles(x: Array, w: Array) -> Array:
    """Only the tiles on and above the diagonal are multiplied, since XLA has no symmetric product."""
    n, root_w = x.shape[1], jnp.sqrt(jnp.maximum(w, 0))[:, None]
    size = 16 * -(-n // (16 * min(n // _TILE, 4)))
    panels = [optimization_barrier(x[:, start : start + size] * root_w) for start in range(0, n, size)]
    upper = {
        (i, j): optimization_barrier(matmul(a.T, b))
        for i, a in enumerate(panels)
        for j, b in enumerate(panels)
        if i <= j
    }
    places = range(len(panels))
    return jnp.block([[upper[i, j] if i <= j else upper[j, i].T for j in places] for i in places])


@standard_modes()
def _gram_jvp_in_x(dx: Array, result: Array, x: Array, w: Array) -> Array:
    half = matmul(w * dx.T, x)
    return half + half.T


_gram_in_tiles.defjvps(_gram_jvp_in_x, lambda dw, result, x, w: matmul(dw[None] * x.T, x))


@functools.lru_cache(16)
def pairs(n: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The pairs `i ≤ j` below `n`, and the place of each among them, `[n, n]`."""
    (i, j), place = np.triu_indices(n), np.zeros((n, n), np.int32)
    place[i, j] = place[j, i] = np.arange(len(i))
    # JAX remembers how it converted an array, so a cached one needs a dtype that is the same with x64 on or off.
    return i.astype(np.int32), j.astype(np.int32), place


def weighted_grams(x: Float[Array, "m n"], weights: Float[Array, "g m"]) -> Float[Array, "g n n"]:
    """`xᵀ diag(w) x` for each row `w` of `weights`. Not differentiable."""
    return (_weighted_grams.fun if xp.on_host else _weighted_grams)(x, weights)


@custom_vmap
def _weighted_grams(x: Array, weights: Array) -> Array:
    n = x.shape[1]
    if 2 * len(weights) < n:
        return matmul(weights[:, None, :] * x.T, x)
    # The products of all pairs of columns are the smaller intermediate, and take half the arithmetic.
    i, j, place = pairs(n)
    columns = transposed(x)
    return optimization_barrier(row_products(weights, optimization_barrier(columns[i] * columns[j])))[:, place]


@_weighted_grams.def_vmap
@standard_modes()
def _weighted_grams_mapped(size: int, mapped: list[bool], x: Array, weights: Array) -> tuple[Array, bool]:
    if mapped[0]:
        return jax.vmap(_weighted_grams.fun, (0, 0 if mapped[1] else None))(x, weights), True
    grams = weighted_grams(x, weights.reshape(-1, weights.shape[-1]))
    return grams.reshape(*weights.shape[:2], *grams.shape[1:]), True
