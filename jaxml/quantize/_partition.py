"""A codebook close to the best of all, for sorted values.

With many levels, the best are spread as the cube root of the density (Panter and Dite, 1951). Bins are spread that
way, several to a level, and dynamic programming finds the best way to merge them.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxml._core.math.linalg import optimization_barrier, safe_divide
from jaxml._core.tracing import any_lane

_MOST_TO_MERGE = 1024  # levels; with more, the spread alone is as good


def partition(x: Float[Array, "m"], w: Float[Array, "m"], k: int) -> Float[Array, "k"]:
    per_level = 1 if k > _MOST_TO_MERGE else max(8, 1024 // k)
    bins = (k - 1) * per_level + 1
    shares = _level_shares(x, w, k)
    place = jnp.clip(jnp.round(jnp.cumsum(shares) * per_level).astype(jnp.int32), 0, bins - 1)

    def summed(a: Array) -> Array:
        return jax.ops.segment_sum(a, place, bins, mode="promise_in_bounds")

    first = jnp.minimum(jax.ops.segment_min(x, place, bins, mode="promise_in_bounds"), x[-1])
    d = x - first[place]
    weights, pulls = summed(w), summed(w * d)
    shifts = safe_divide(pulls, weights)
    if per_level == 1:
        return jnp.sort(first + shifts)
    return _merged(weights, first + shifts, k, min(bins, 8 * per_level))


def _level_shares(x: Float[Array, "m"], w: Float[Array, "m"], k: int) -> Float[Array, "m"]:
    """How much of a level the gap before each value deserves: at most 1, and `k - 1` in all."""
    gaps = jnp.diff(x, prepend=x[0])
    run = jnp.cumsum(gaps > 0, dtype=jnp.int32)  # equal values count as one
    mass = jax.ops.segment_sum(w / jnp.sum(w), run, len(x), indices_are_sorted=True, mode="promise_in_bounds")
    lighter = jnp.minimum(mass, jnp.roll(mass, 1))[run]
    need = optimization_barrier(
        jnp.where(gaps > 0, jnp.exp((jnp.log(lighter) + 2 * jnp.log(gaps / (x[-1] - x[0]))) / 3), 0)
    )

    def share_out(state: tuple[Array, Array]) -> tuple[Array, Array]:
        full = state[0] * need >= 1
        left, wanted = k - 1 - jnp.sum(full, dtype=need.dtype), jnp.sum(jnp.where(full, 0, need))
        return jnp.maximum(safe_divide(left, wanted), state[0]), state[0]

    zero = jnp.zeros((), x.dtype)
    scale, _ = lax.while_loop(lambda state: any_lane(state[0] > state[1]), share_out, (zero, zero - 1))
    return jnp.minimum(scale * need, 1)


def _merged(weights: Float[Array, "b"], means: Float[Array, "b"], k: int, longest: int) -> Float[Array, "k"]:
    """The means of the best k groups of consecutive bins, none longer than `longest`."""
    ends = jnp.arange(len(weights) + 1)
    weights = weights / jnp.sum(weights)

    def extend(group: tuple[Any, ...], length: Array) -> tuple[tuple[Any, ...], tuple[Array, Array]]:
        weight, mean, error = group
        added, at = weights[jnp.maximum(ends - length, 0)], means[jnp.maximum(ends - length, 0)]
        part = safe_divide(added, weight + added)
        error = jnp.where(length <= ends, error + weight * part * (at - mean) ** 2, jnp.inf)
        mean = jnp.where(part == 1, at, mean + part * (at - mean))
        return (weight + added, mean, error), (mean, error)

    lengths, zeros = jnp.arange(1, longest + 1), jnp.zeros(len(ends), means.dtype)
    empty: tuple[Any, ...] = zeros, zeros + means[-1], zeros
    centres, errors = lax.scan(extend, empty, lengths)[1]
    before = jnp.maximum(ends - lengths[:, None], 0)

    def add_level(least: Array, _: None) -> tuple[Array, Array]:
        return jnp.min(least[before] + errors, axis=0), least

    def remove_level(end: Array, least: Array) -> tuple[Array, Array]:
        best = jnp.argmin(least[before[:, end]] + errors[:, end])
        return before[best, end], centres[best, end]

    _, tables = lax.scan(add_level, jnp.where(ends == 0, zeros, jnp.inf), length=k)
    return jnp.sort(lax.scan(remove_level, ends[-1], tables, reverse=True)[1])
