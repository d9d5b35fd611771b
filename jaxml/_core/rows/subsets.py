"""Work on some of the rows, in time that follows their number, though that is not known when compiling."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int

from jaxml._core.backend import loops, platform
from jaxml._core.backend.control import any_lane, zeros_from
from jaxml._core.backend.linalg import optimization_barrier
from jaxml._core.rows.blocks import AnyRows, Blocks
from jaxml._core.rows.rows import Rows

T = TypeVar("T")


class Subset(NamedTuple):
    """The first `count` of `places`. Its loops have no reverse gradient."""

    places: Int[Array, "m"]
    count: Array  # type: ignore[assignment]

    @classmethod
    def of(cls, chosen: Bool[Array, "m"]) -> "Subset":
        m, ranks = len(chosen), jnp.cumsum(chosen, dtype=jnp.int32)
        places = (
            jnp.zeros(m, jnp.int32).at[jnp.where(chosen, ranks - 1, m)].set(jnp.arange(m, dtype=jnp.int32), mode="drop")
        )
        return cls(places, ranks[-1])

    def subsample(self, most: int) -> tuple["Subset", Array]:
        """At most `most` of the places, evenly spread, and how many each stands for."""
        if most >= len(self.places):
            return self, jnp.int32(1)
        stride = jnp.maximum(-(-self.count // most), 1)
        places = self.places.at[jnp.arange(most, dtype=jnp.int32) * stride].get(mode="clip")
        return Subset(places, -(-self.count // stride)), stride

    def fold(self, size: int, function: Callable[[T, Array, Array], T], first: T) -> T:
        """`function(carry, places, real)` on blocks of `size`. Places that are not `real` repeat one that is."""
        size = min(size, len(self.places))

        def block(state: tuple[Array, T]) -> tuple[Array, T]:
            ranks = state[0] + jnp.arange(size, dtype=jnp.int32)
            places = self.places[jnp.clip(ranks, 0, jnp.maximum(self.count - 1, 0))]
            return state[0] + size, function(state[1], places, ranks < self.count)

        return loops.while_loop(lambda state: any_lane(state[0] < self.count), block, (jnp.int32(0), first))[1]

    def sum(self, size: int, function: Callable[[Array, Array], Any]) -> Any:
        apply = jax.jit(function)
        zero = zeros_from(apply, self.places[:size], self.places[:size] > 0)
        return self.fold(size, lambda total, *block: jax.tree.map(jnp.add, total, apply(*block)), zero)


class _SomeRows(NamedTuple):
    """The rows `(x, w)` in `subset`, in blocks of `size`."""

    rows: Rows
    subset: Subset
    size: int

    def sum(self, function: Callable[..., T], *arguments: Any, **sizes: int) -> T:
        def of_block(places: Array, real: Array) -> T:
            x, w = self.rows.take(places)
            return function(*arguments, optimization_barrier(x), w * real)

        return self.subset.sum(self.size, of_block)


def with_weight(rows: AnyRows, width: int, most: int) -> tuple[Any, Any, Any]:
    """For rows `(x, w)` of which few have weight: those rows, at most `most` of them, and how many each of these stands
    for. They have only `sum`. Rows that cannot be picked cheaply are all kept."""
    if rows.is_sparse and rows.is_on_host:
        X, index = rows.columns[0], np.flatnonzero(rows.w) if rows.w.any() else np.zeros(1, int)  # type: ignore[union-attr]
        some: Any = Rows.of(X.with_rows(index), rows.w[index])
        return some, some, 1
    if rows.is_sparse or rows.is_in_parts:
        return rows, rows, 1
    if isinstance(rows, Blocks):
        index = np.flatnonzero(rows.w) if rows.w.any() else np.zeros(1, int)
        stride = -(-len(index) // most)
        some = rows if 2 * len(index) > rows.m else rows.subset(index, 1, many_passes=True)
        return some, some if stride == 1 else rows.subset(index[::stride], 1), stride
    if rows.is_on_host:
        index = np.flatnonzero(rows.w) if rows.w.any() else np.zeros(1, int)
        stride = -(-len(index) // most)
        some = rows if 2 * len(index) > rows.m else Rows.of(*rows.take(index))
        return some, some if stride == 1 else Rows.of(*rows.take(index[::stride])), stride
    subset, size = Subset.of(rows.w > 0), max(platform.block_rows(4 * (rows.n + width)), 128)
    few, each = subset.subsample(most)
    return _SomeRows(rows, subset, size), _SomeRows(rows, few, size), each
