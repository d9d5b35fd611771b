"""A codebook close to the best of all, for sorted values.

With many levels, the best are spread as the cube root of the density (Panter and Dite, 1951). Bins are spread that
way, several to a level, and dynamic programming finds the best way to merge them.
"""

from typing import Any

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import any_lane, scan, while_loop
from jaxml._core.backend.linalg import optimization_barrier, safe_divide, segment_sum
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.reductions import count_below, running_sum

_MOST_TO_MERGE = 1024  # levels; with more, the spread alone is as good


def partition(x: Float[Array, "m"], w: Float[Array, "m"], k: int) -> Float[Array, "k"]:
    per_level = 1 if k > _MOST_TO_MERGE else max(8, 1024 // k)
    bins = (k - 1) * per_level + 1
    shares = _level_shares(x, w, k)
    place = xp.clip(xp.round(running_sum(shares) * per_level).astype(np.int32), 0, bins - 1)

    first = x[xp.minimum(count_below(place, xp.arange(bins, dtype=np.int32)), len(x) - 1)]
    d = x - first[place]
    weights, sums = (segment_sum(a, place, bins) for a in (w, w * d))
    shifts = safe_divide(sums, weights)
    if per_level == 1:
        return xp.sort(first + shifts)
    return _merged(weights, first + shifts, k, min(bins, 8 * per_level))


def _level_shares(x: Float[Array, "m"], w: Float[Array, "m"], k: int) -> Float[Array, "m"]:
    """How much of a level the gap before each value deserves: at most 1, and `k - 1` in all."""
    gaps = xp.diff(x, prepend=x[0])
    run = running_sum(gaps > 0)  # equal values count as one
    mass = segment_sum(w / xp.sum(w), run, len(x))
    lighter = xp.minimum(mass, xp.roll(mass, 1))[run]
    need = optimization_barrier(
        xp.where(gaps > 0, xp.exp((xp.log(lighter) + 2 * xp.log(gaps / (x[-1] - x[0]))) / 3), 0)
    )

    def share_out(state: tuple[Array, Array]) -> tuple[Array, Array]:
        full = state[0] * need >= 1
        left, wanted = k - 1 - xp.sum(full, dtype=need.dtype), xp.sum(xp.where(full, 0, need))
        return xp.maximum(safe_divide(left, wanted), state[0]), state[0]

    zero = xp.zeros((), x.dtype)
    scale, _ = while_loop(lambda state: any_lane(state[0] > state[1]), share_out, (zero, zero - 1))
    return xp.minimum(scale * need, 1)


def _merged(weights: Float[Array, "b"], means: Float[Array, "b"], k: int, longest: int) -> Float[Array, "k"]:
    """The means of the best k groups of consecutive bins, none longer than `longest`."""
    ends = xp.arange(len(weights) + 1)
    weights = weights / xp.sum(weights)

    def extend(group: tuple[Any, ...], length: Array) -> tuple[tuple[Any, ...], tuple[Array, Array]]:
        weight, mean, error = group
        added, at = weights[xp.maximum(ends - length, 0)], means[xp.maximum(ends - length, 0)]
        part = safe_divide(added, weight + added)
        error = xp.where(length <= ends, error + weight * part * (at - mean) ** 2, np.inf)
        mean = xp.where(part == 1, at, mean + part * (at - mean))
        return (weight + added, mean, error), (mean, error)

    lengths, zeros = xp.arange(1, longest + 1), xp.zeros(len(ends), means.dtype)
    empty: tuple[Any, ...] = zeros, zeros + means[-1], zeros
    centres, errors = scan(extend, empty, lengths)[1]
    before = xp.maximum(ends - lengths[:, None], 0)

    def add_level(least: Array, _: Array) -> tuple[Array, Array]:
        return xp.min(least[before] + errors, axis=0), least

    def remove_level(end: Array, least: Array) -> tuple[Array, Array]:
        best = xp.argmin(least[before[:, end]] + errors[:, end])
        return before[best, end], centres[best, end]

    _, tables = scan(add_level, xp.where(ends == 0, zeros, np.inf), xp.arange(k))
    return xp.sort(scan(remove_level, ends[-1], tables[::-1])[1])
