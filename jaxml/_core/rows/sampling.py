"""Random numbers, and weighted draws of indices.

All come from one hash of a seed and a position, which NumPy and JAX compute alike. `jax.random` takes a fifth of a
second to compile for each shape.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxml._core.backend.control import any_lane, while_loop
from jaxml._core.backend.linalg import optimization_barrier, safe_divide, top_k, widened
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.reductions import count_below, running_sum


def priority_sample(importance: Array, count: int, key: Array | None = None) -> tuple[Array, Array]:
    """Draw `count` distinct indices, each with a chance in proportion to its importance, or for certain.

    This is priority sampling (Duffield, Lund and Thorup, 2007). Returns the indices and one over each one's
    chance.
    """
    m = importance.shape[0]
    if count >= m:
        return xp.arange(m), xp.ones_like(importance)
    relative = importance / optimization_barrier(xp.max(importance))
    return from_priorities(*top_priorities(relative, xp.arange(m, dtype=np.int32), count, key), count)


def top_priorities(relative: Array, positions: Array, count: int, key: Array | None) -> tuple[Array, Array, Array]:
    """The highest priorities, their indices and their importances. A row's draw depends only on its position, so the
    sample does not depend on how the rows are split up."""
    draws = _golden(positions) if key is None else 1 - _fraction(_hashed(key, positions))
    priority = xp.where(positions < 0, -1, relative.astype(np.float32) / draws)
    priority, index = top_k(priority, min(count + 1, len(priority)))
    return priority, index, relative[index]


def from_priorities(priority: Array, index: Array, relative: Array, count: int) -> tuple[Array, Array]:
    """The result of `priority_sample` from `top_priorities`, highest first."""
    return index[:count], xp.where(relative[:count] > 0, xp.maximum(1, priority[count] / relative[:count]), 0)


def draw(importance: Array, positions: Array) -> tuple[Array, Array]:
    """The indices at `positions` in [0, 1) along the running sum of `importance`, and the total."""
    if xp.on_host and importance.min() == importance.max():
        m = len(importance)
        return np.minimum((positions * np.float64(m)).astype(np.intp), m - 1), m * importance[0]  # type: ignore[return-value]
    running = running_sum(widened(importance))
    index = count_below(running, positions * running[-1], or_equal=True)
    return xp.minimum(index, len(importance) - 1), running[-1].astype(importance.dtype)


def stratified_sample(importance: Array, count: int) -> tuple[Array, Array]:
    """Like `priority_sample`, and many times faster, but an important row may be drawn more than once."""
    places = xp.arange(count)
    index, total = draw(importance, (places + _golden(places)).astype(importance.dtype) / count)
    return index, safe_divide(total / count, importance[index])


def one_in(stride: int, m: int) -> Array:
    """An index from each whole run of `stride` among `m`."""
    runs = xp.arange(m // stride, dtype=np.int32)
    return runs * stride + (_hashed(xp.zeros(1, np.uint32), runs) % stride).astype(np.int32)


def fold_in(key: Array, number: Any) -> Array:
    """Another seed for each `number`. A seed is the result of `settings.as_seed`."""
    return _hashed(key, 2 * xp.asarray(number)[..., None] + xp.arange(2))


def random_bits(key: Array, shape: tuple[int, ...]) -> Array:
    """32 bits each, no two alike."""
    return _hashed(key, xp.arange(math.prod(shape), dtype=np.uint32).reshape(shape))


def shuffled(key: Array, epochs: Array, places: Array, count: Array) -> Array:
    """The index at each of `places` in a random order of `count`, another for each epoch. All are uint32.

    The order is never stored. It is a Feistel network on the cells of a grid, applied again to any cell past `count`
    (Black and Rogaway, 2002).
    """
    width = jnp.sqrt(count.astype(np.float32)).astype(np.uint32) + 1
    height = count // width + 1
    rounds = [_hashed(fold_in(key, 2**20 + turn), epochs) for turn in range(6)]

    def permuted(index: Array) -> Array:
        row, column = index // width, index % width
        for of_row, of_column in zip(rounds[::2], rounds[1::2], strict=True):
            row = (row + _hashed(of_row[None], column) % height) % height
            column = (column + _hashed(of_column[None], row) % width) % width
        return row * width + column

    def again(state: tuple[Array, Array]) -> tuple[Array, Array]:
        index = jnp.where(state[1], permuted(state[0]), state[0])
        return index, index >= count

    first = places, jnp.ones(places.shape, bool)
    return while_loop(lambda state: any_lane(state[1]), again, first)[0].astype(np.int32)


def uniform(key: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """Numbers in [0, 1)."""
    return _fraction(random_bits(key, shape)).astype(dtype)


def uniform_at(key: Array, places: Array) -> Array:
    """A number in [0, 1) for each of `places`."""
    return _fraction(_hashed(key, places))


def normal(key: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """Standard normal numbers."""
    return normal_at(key, xp.arange(math.prod(shape), dtype=np.uint32).reshape(shape), dtype)


def normal_at(key: Array, places: Array, dtype: Any) -> Array:
    """A standard normal number for each of `places`, by the Box-Muller transform."""
    tail = (_hashed(fold_in(key, 0), places).astype(dtype) + 0.5) * 2.0**-32
    return xp.sqrt(-2 * xp.log(tail)) * xp.cos(2 * math.pi * _fraction(_hashed(fold_in(key, 1), places)).astype(dtype))


def gamma(key: Array, shapes: Array) -> Array:
    """A Gamma(shape, 1) number for each of `shapes`, which are at least 1 (Marsaglia and Tsang, 2000).

    Each takes the first of eight proposals that is accepted. All fail less than once in 10¹⁰ times.
    """
    d, size = shapes[..., None] - 1 / 3, (*shapes.shape, 8)
    z, u = normal(key, size, shapes.dtype), uniform(fold_in(key, 2), size, shapes.dtype)
    t = z / xp.sqrt(9 * d)
    # The log of the chance to accept is 3d·(log(1 + t) - t + t²/2 - t³/3), which cancels at small t.
    tail = xp.where(abs(t) < 0.03, t**4 * (t / 5 - 1 / 4), xp.log1p(t) - t + t**2 / 2 - t**3 / 3)
    first = xp.argmax((t > -1) & (xp.log(u) < 3 * d * tail), axis=-1, keepdims=True)
    return xp.take_along_axis(d * abs(1 + t) ** 3, first, axis=-1)[..., 0]


def _hashed(words: Array, places: Array) -> Array:
    """MurmurHash3's finaliser, once for each word of the seed."""
    bits = places.astype(np.uint32)
    for place in range(len(words)):
        bits = (bits + np.uint32(0x9E3779B9)) ^ words[place]
        bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
        bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
        bits ^= bits >> 16
    return bits


def _fraction(bits: Array) -> Array:
    return (bits >> 9).astype(np.float32) * 2.0**-23


def _golden(positions: Array) -> Array:
    """Evenly spread numbers in (0, 1], which no period in the data lines up with."""
    return ((positions.astype(np.uint32) + 1) * np.uint32(2654435769)).astype(np.float32) * 2.0**-32
