"""Work on some places of an array, in time that follows their number, though that is not known when compiling."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int

from jaxml._core.backend import loops
from jaxml._core.backend.control import any_lane, zeros_from
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.reductions import running_sum

T = TypeVar("T")


class Subset(NamedTuple):
    """The first `count` of `places`. A compiled loop takes them in chunks of one size, and has no reverse gradient."""

    places: Int[Array, "m"]
    count: Any

    @classmethod
    def of(cls, chosen: Bool[Array, "m"]) -> "Subset":
        if xp.on_host:
            return cls(places := xp.flatnonzero(chosen), len(places))
        m, ranks = len(chosen), running_sum(chosen)
        slots = jnp.where(chosen, ranks - 1, m)
        return cls(jnp.zeros(m, jnp.int32).at[slots].set(jnp.arange(m, dtype=jnp.int32), mode="drop"), ranks[-1])

    def subsample(self, most: int) -> tuple["Subset", Any]:
        """At most `most` of the places, evenly spread, and how many each stands for."""
        if most >= len(self.places):
            return self, np.int32(1)
        stride = xp.maximum(-(-self.count // most), 1)
        ranks = xp.minimum(xp.arange(most, dtype=np.int32) * stride, len(self.places) - 1)
        return Subset(self.places[ranks], -(-self.count // stride)), stride

    def fold(self, size: int, function: Callable[[T, Array, Array], T], first: T) -> T:
        """`function(carry, places, real)` on chunks of `size`. Places that are not `real` repeat one that is."""
        if xp.on_host:
            for start in range(0, self.count, size):
                places = self.places[start : min(start + size, self.count)]
                first = function(first, places, xp.ones(len(places), bool))
            return first
        size = min(size, len(self.places))

        def chunk(state: tuple[Array, T]) -> tuple[Array, T]:
            ranks = state[0] + jnp.arange(size, dtype=jnp.int32)
            places = self.places[jnp.clip(ranks, 0, jnp.maximum(self.count - 1, 0))]
            return state[0] + size, function(state[1], places, ranks < self.count)

        return loops.while_loop(lambda state: any_lane(state[0] < self.count), chunk, (jnp.int32(0), first))[1]

    def sum(self, size: int, function: Callable[[Array, Array], Any]) -> Any:
        """Add up `function(places, real)`."""
        if xp.on_host:
            zero = function(xp.zeros(1, np.int32), xp.zeros(1, bool))
        else:
            function = jax.jit(function)
            zero = zeros_from(function, self.places[:size], self.places[:size] > 0)
        return self.fold(size, lambda total, *chunk: jax.tree.map(xp.add, total, function(*chunk)), zero)

    def replace(self, size: int, function: Callable[[Array, Array], T], vectors: T) -> T:
        """`vectors`, with `function(places, real)` at those places."""

        def put(vector: Any, places: Array, real: Array, values: Array) -> Array:
            if not xp.on_host:
                return vector.at[jnp.where(real, places, len(vector))].set(values, mode="drop")
            vector[places] = values
            return vector

        def chunk(vectors: T, places: Array, real: Array) -> T:
            return jax.tree.map(
                lambda vector, values: put(vector, places, real, values), vectors, function(places, real)
            )

        return self.fold(size, chunk, jax.tree.map(xp.array, vectors))
