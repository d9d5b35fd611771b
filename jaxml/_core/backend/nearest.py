"""Which of some points is nearest to each row of a block.

A matrix product finds it many times faster than differences do, but its rounding grows with the rows' distance from
the origin. So the product goes first, and differences settle the rows for which it cannot tell two points apart. A
large product is taken in bfloat16 before that, in the same way. So the result is always that of the differences.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from jaxml._core.backend import platform
from jaxml._core.backend.control import any_lane, cond, for_each, stop_gradient
from jaxml._core.backend.linalg import (
    Operator,
    appended,
    differences,
    eps,
    optimization_barrier,
    row_products,
    squared_norms,
    take,
    transposed,
)
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.subsets import Subset

_GROUP = 16  # points, whose least distance is found first
_MANY_POINTS, _MANY_COLUMNS = 512, 128  # from which bfloat16 saves more time than checking its result takes


class Search(NamedTuple):
    """`points` to search among. `mask` is 0, or infinity for one that is not in use. `centre` is amid the rows."""

    points: Float[Array, "k n"]
    mask: Float[Array, "k"]
    centre: Float[Array, "n"]


Method = Callable[[Search, Array, Any], tuple[Array, Array]]  # `two_nearest`, of the rows that are wanted


def two_nearest(search: Search, x: Float[Array, "m n"]) -> tuple[Int[Array, "m"], Float[Array, "m"]]:
    """Each row's nearest point, the first if tied, and a tight lower bound on its squared distance from the next."""
    search, x = stop_gradient((search, x))
    if isinstance(x, Operator) or _suits_differences(search, x):
        return _two_least(_by_difference(search, x))[::2]
    first, *later = _methods(search, x)
    return _settled(later, search, x, first(search, x, np.True_), np.True_)


def two_nearest_again(
    search: Search, x: Float[Array, "m n"], guess: tuple[Array, Array], is_wanted: Array
) -> tuple[Int[Array, "m"], Float[Array, "m"]]:
    """`two_nearest` of the rows that are wanted, from a `guess` of each one's point and a lower bound for the others.
    Only the rows whose point is not within that bound are searched."""
    return _settled(_methods(search, x), search, x, guess, is_wanted)


def _methods(search: Search, x: Array) -> list[Method]:
    """From the quickest to the surest."""
    is_large = not xp.on_host and len(search.mask) >= _MANY_POINTS and x.shape[1] >= _MANY_COLUMNS and len(x) >= 512
    return [_in_bfloat16] * (is_large and x.dtype == np.float32 and platform.has_bfloat16()) + [_in_full]


def _settled(methods: list[Method], search: Search, x: Array, found: tuple[Array, Array], is_wanted: Any) -> Any:
    """`found`, improved by each method in turn for the rows whose point is not within their bound."""

    def improved(method: Method, index: Array, second: Array) -> tuple[Array, Array]:
        first = squared_norms(differences(x, search.points, index)) + take(search.mask, index)
        rows = Subset.of(is_wanted & ~(first * (1 + _rounding(x.dtype, x.shape[1])) < second))
        size = max(len(x) // 8, 256)
        if method is _in_bfloat16:  # its chunks are long, so a last one that is mostly empty is left to the next method
            rows = rows._replace(count=xp.minimum(rows.count, (rows.count + size * 2 // 3) // size * size))
        elif platform.current().has_caches:
            size = min(size, 512)
        return rows.replace(size, lambda places, real: method(search, take(x, places), real), (index, second))

    for method in methods:
        found = improved(method, *found)
    return found


def _in_bfloat16(search: Search, x: Array, is_wanted: Any) -> tuple[Array, Array]:
    """The distances are those of the rounded rows and points. By the triangle inequality, a true one differs by no
    more than the rounding has moved its two ends."""
    exact = search.points - search.centre, x - search.centre
    points, x = map(_to_bfloat16, exact)
    moved = jnp.max(jnp.where(search.mask == 0, squared_norms(points - exact[0]), 0)), squared_norms(x - exact[1])
    index, _, second = _two_least(_partial_distances(points, search.mask, x, jnp.bfloat16))
    reach = jnp.sqrt(_at_least(second, squared_norms(x), x.shape[1])) - jnp.sqrt(moved[0]) - jnp.sqrt(moved[1])
    return index, jnp.maximum(reach, 0) ** 2


def _in_full(search: Search, x: Array, is_wanted: Any) -> tuple[Array, Array]:
    partial, norms = _by_product(search, x)
    index, first, second = _two_least(partial)
    second = _at_least(second, norms, x.shape[1])
    is_open = is_wanted & (second <= first + norms * (1 + _rounding(x.dtype, x.shape[1])))
    size = 8 if platform.current().has_caches and not xp.on_host else max(len(x) // 16, 64)
    return Subset.of(is_open).replace(
        size, lambda places, real: _two_least(_by_difference(search, take(x, places)))[::2], (index, second)
    )


def nearest_sparse(
    search: Search, x: Any, needs_second: Any = True
) -> tuple[Int[Array, "m"], Float[Array, "m"], Float[Array, "m"]]:
    """`two_nearest`, with the squared distance from the nearest between its results. That has gradients. Unless
    it `needs_second`, the bound may be that distance."""
    d = _by_difference(search, x)
    if xp.on_host and not needs_second:
        first = d[index := d.argmin(axis=0), np.arange(len(x))]
        return index.astype(np.int32), first, first
    index, first, second = _two_least(stop_gradient(d))
    return index, first if xp.on_host else jnp.take_along_axis(d, index[None], axis=0)[0], second


def least_distance_excluding(search: Search, x: Float[Array, "m n"], skipped: Int[Array, "m"]) -> Float[Array, "m"]:
    """A lower bound on each row's squared distance from the points, but for the one that it has `skipped`, if any."""
    partial, norms = _by_product(search, x)
    if xp.on_host:
        partial[skipped[has_one := skipped >= 0], np.flatnonzero(has_one)] = np.inf  # type: ignore[index]
    else:
        partial = partial.at[skipped, jnp.arange(len(x))].set(np.inf, mode="drop", wrap_negative_indices=False)
    return _at_least(xp.min(partial, axis=0), norms, x.shape[1])


def squared_distances(search: Search, x: Float[Array, "m n"]) -> Float[Array, "k m"]:
    """From all the points, with gradients."""
    if isinstance(x, Operator) or _suits_differences(search, x):
        return _by_difference(search, x)
    k, (partial, norms) = len(search.mask), _by_product(search, x)
    index, _, second = _two_least(stop_gradient(partial))

    def with_nearest_exact() -> Array:
        exact = squared_norms(differences(x, search.points, index))
        return xp.where(index == xp.arange(k)[:, None], exact, partial[:k] + norms)

    is_lost = second + norms < 1024 * eps(x.dtype) * norms
    return cond(any_lane(stop_gradient(is_lost)), lambda: _by_difference(search, x), with_nearest_exact)


def _suits_differences(search: Search, x: Array) -> bool:
    """NumPy builds all the differences, so it takes only a few. XLA fuses them, in fewer kernels than a product."""
    return search.points.size * len(x) <= (2**14 if xp.on_host else 2**20) or (
        search.points.size <= 256 and x.shape[1] <= 32 and not xp.on_host
    )


def _by_difference(search: Search, x: Any) -> Float[Array, "k m"]:
    d = x.squared_distances(search.points) if isinstance(x, Operator) else squared_differences(search.points, x)
    return optimization_barrier(d + search.mask[:, None])


def squared_differences(points: Float[Array, "k n"], x: Float[Array, "m n"]) -> Float[Array, "k m"]:
    """The squared distances, with no digits lost."""
    is_large = xp.on_host and x.size * len(points) > platform.current().cache
    is_narrow = x.shape[1] <= (4 if xp.on_host else 32)  # too short a vector to reduce
    if is_narrow or (is_large and x.shape[1] <= min(len(points), len(x))):
        columns = transposed(x)
        return functools.reduce(xp.add, ((columns[j] - points[:, j, None]) ** 2 for j in range(x.shape[1])))
    if is_large:
        return for_each(lambda point: squared_norms(x - point), points)
    d = x - points[:, None]
    return np.einsum("kmn,kmn->km", d, d) if xp.on_host else jnp.sum(d * d, axis=2)


def _by_product(search: Search, x: Array) -> tuple[Float[Array, "k m"], Float[Array, "m"]]:
    """Two terms whose sum is the squared distance. The first may have further points, which are not in use."""
    x = x - search.centre
    return _partial_distances(search.points - search.centre, search.mask, x, x.dtype), squared_norms(x)


def _partial_distances(points: Array, mask: Array, x: Array, dtype: Any) -> Float[Array, "k m"]:
    """`‖point‖² - 2·point·x`, with the factors of the product in `dtype`."""
    if _has_groups(len(points)) and (extra := -len(points) % _GROUP):
        points, mask = jnp.pad(points, [(0, extra), (0, 0)]), jnp.pad(mask, (0, extra), constant_values=np.inf)
    # As further columns, the norms need no pass over the result.
    if dtype == x.dtype:
        return optimization_barrier(row_products(appended(-2 * points, squared_norms(points) + mask), appended(x, 1)))
    terms, rest = [mask], squared_norms(points)
    for _ in range(3):  # which have the digits of one float32
        terms.append(_to_bfloat16(rest))
        rest -= terms[-1]
    table, x = jnp.column_stack([-2 * points, *terms]), jnp.pad(x, [(0, 0), (0, len(terms))], constant_values=1)
    return optimization_barrier(
        jnp.einsum("kn,mn->km", table.astype(dtype), x.astype(dtype), preferred_element_type=np.float32)
    )


def _to_bfloat16(a: Array) -> Array:
    """Rounded, but still in float32. XLA would drop a cast there and back."""
    return lax.reduce_precision(a, exponent_bits=8, mantissa_bits=7)


def _rounding(dtype: np.dtype, n: int) -> float:
    """Of a squared distance from `_by_product`, as a share of itself and of the row's squared norm."""
    return eps(dtype) * (4 + math.sqrt(n))


def _at_least(partial: Array, norms: Array, n: int) -> Array:
    rounding = _rounding(norms.dtype, n)
    return xp.maximum((partial + norms * (1 - rounding)) * (1 - rounding), 0)


def _has_groups(k: int) -> bool:
    return not xp.on_host and k >= 4 * _GROUP


def _two_least(d: Any) -> tuple[Int[Array, "m"], Float[Array, "m"], Float[Array, "m"]]:
    """The place of each column's least entry in `d [k, m]`, that entry, and the next. The host overwrites `d`.

    Down a column `argmin` is scalar code, in NumPy and on XLA's CPU, and `min` is vector code.
    """
    k, m = d.shape
    if xp.on_host:
        first, from_end = d.min(axis=0), np.arange(k, 0, -1, dtype=np.min_scalar_type(k))[:, None]
        index = (
            d.argmin(axis=0)
            if d.size < 2**12 or d.flags.f_contiguous
            else (k - ((d == first) * from_end).max(axis=0, initial=1))
        )
        d[index, np.arange(m)] = np.inf
        return index.astype(np.int32), first, d.min(axis=0)
    if _has_groups(k) and k % _GROUP == 0:  # then only the minima of the groups need more than one reading
        d = d.reshape(-1, _GROUP, m)
        group, first, of_others = _two_least_compiled(optimization_barrier(d.min(axis=1)))
        own = jnp.take_along_axis(d, group[None, None], axis=0, mode="promise_in_bounds")[0]
        index, _, second = _two_least_compiled(optimization_barrier(own))
        return group * _GROUP + index, first, jnp.minimum(second, of_others)
    return _two_least_compiled(d)


def _two_least_compiled(d: Array) -> tuple[Array, Array, Array]:
    first, places = d.min(axis=0), jnp.arange(len(d), dtype=np.float32)[:, None]
    index = jnp.min(jnp.where(d == first, places, len(d) - 1), axis=0)
    return index.astype(np.int32), first, jnp.min(jnp.where(places == index, np.inf, d), axis=0)
