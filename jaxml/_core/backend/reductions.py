"""Reductions of several arrays at once. On a CPU, XLA compiles three kernels for each one, and eight for a `cumsum`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxml._core.backend import loops, platform
from jaxml._core.backend.linalg import matmul, take
from jaxml._core.backend.namespace import xp

_TILE = 128
_MOST_STACKED = 2**16  # numbers in an array, past which stacking it takes longer than a kernel saves


def sums(*arrays: Any) -> list[Array]:
    """Of arrays of one shape, along their last axis."""
    return _reduced("sum", arrays)


def maxima(*arrays: Any) -> list[Array]:
    return _reduced("max", arrays)


def _reduced(name: str, arrays: tuple[Any, ...]) -> list[Array]:
    if xp.on_host or arrays[0].size > _MOST_STACKED:
        return [getattr(array.astype(arrays[0].dtype, copy=False), name)(axis=-1) for array in arrays]
    return list(getattr(jnp, name)(jnp.stack(arrays, dtype=arrays[0].dtype), axis=-1))


def minima(vectors: list[Array], among: Array) -> Array:
    """The least entry of each vector, `among` some places. XLA does it in one reduction, and NumPy with no copy."""
    if xp.on_host:
        return np.array([np.min(v if among.all() else v[among], initial=np.inf) for v in vectors], vectors[0].dtype)  # type: ignore[return-value]
    return jnp.min(jnp.where(among, jnp.stack(vectors), np.inf), axis=1)


def running_sum(vector: Array, reverse: bool = False) -> Array:
    """`cumsum`, of floats or of counts. NumPy adds floats in float64, and a CPU takes products with a triangle."""
    dtype, m = np.dtype(np.int32) if vector.dtype == bool else vector.dtype, len(vector)
    if reverse and (xp.on_host or m > 1024):
        return running_sum(vector[::-1])[::-1]
    if xp.on_host:
        return np.cumsum(vector, dtype=np.float64 if dtype.kind == "f" else dtype).astype(dtype)  # type: ignore[return-value]
    if m <= 1024 and (reverse or m <= _TILE or m % _TILE):  # whole tiles are the chunks of a long loop
        places = jnp.arange(m, dtype=np.int32)
        return jnp.sum(
            jnp.where(places >= places[:, None] if reverse else places <= places[:, None], vector, 0), 1, dtype
        )
    if not platform.current().has_caches or vector.dtype.kind in "iu" or m > 2**24:
        return jnp.cumsum(vector, dtype=dtype)
    tiles = jnp.pad(vector.astype(jnp.promote_types(dtype, np.float32)), (0, -m % _TILE)).reshape(-1, _TILE)
    within = matmul(tiles, np.tri(_TILE, dtype=tiles.dtype).T)
    return (within + running_sum(jnp.pad(within[:-1, -1], (1, 0)))[:, None]).ravel()[:m].astype(dtype)


def count_below(edges: Array, values: Array, or_equal: bool = False) -> Array:
    """`searchsorted`: how many of the sorted `edges` are below each of `values`."""
    side = "right" if or_equal else "left"
    if xp.on_host:
        return np.searchsorted(edges, values, side)  # type: ignore[call-overload]
    if len(edges) < 16:
        terms = (((values >= edge) if or_equal else (values > edge)).astype(np.int32) for edge in edges)
        return sum(terms, jnp.zeros(values.shape, np.int32))
    if not jax.export.is_symbolic_dim(values.size) and len(edges) * values.size <= 2**20:  # which needs no loop
        return jnp.sum(
            (values[..., None] >= edges) if or_equal else (values[..., None] > edges), axis=-1, dtype=np.int32
        )

    def halve(index: Array, size: Array) -> tuple[Array, None]:
        edge = take(edges, jnp.minimum(index + size, len(edges)) - 1)
        return index + size * ((values >= edge) if or_equal else (values > edge)), None

    sizes = 2 ** np.arange(len(edges).bit_length(), dtype=np.int32)[::-1]
    return jnp.minimum(loops.scan(halve, jnp.zeros(values.shape, np.int32), sizes)[0], len(edges))


def sorted_with_weights(x: Array, w: Array) -> tuple[Array, Array]:
    if not xp.on_host:
        return lax.sort_key_val(x, w, is_stable=False)
    if w.min() == w.max():
        return xp.sort(x), w
    order = xp.argsort(x)
    return x[order], w[order]
