"""Work on some of the rows, in time that follows their number, though that is not known when compiling."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int

from jaxml._core.tracing import any_lane, zeros_from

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

    def thinned(self, most: int) -> tuple["Subset", Array]:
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

        return lax.while_loop(lambda state: any_lane(state[0] < self.count), block, (jnp.int32(0), first))[1]

    def sum(self, size: int, function: Callable[[Array, Array], Any]) -> Any:
        apply = jax.jit(function)
        zero = zeros_from(apply, self.places[:size], self.places[:size] > 0)
        return self.fold(size, lambda total, *block: jax.tree.map(jnp.add, total, apply(*block)), zero)
