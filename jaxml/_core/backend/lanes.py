"""Running the lanes of a `vmap` a few at a time."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap

from jaxml._core.backend import platform
from jaxml._core.backend.namespace import standard_modes

T = TypeVar("T")


def in_groups_of_lanes(function: Callable[[Any], T], size: Callable[[Any], int]) -> Callable[[Any], T]:
    """`function`, which has no gradient. On a CPU, `vmap` runs it on as many lanes at once as stay in the cache, and
    each group stops when its own lanes do.

    `size` is given the argument with a flag for each leaf, which says if it is mapped. It gives the numbers that each
    lane works on.
    """
    if not platform.current().has_caches:
        return function
    plain = custom_vmap(function)

    @plain.def_vmap
    @standard_modes()
    def mapped(count: int, flags: list[Any], argument: Any) -> tuple[T, Any]:
        leaves, structure = jax.tree.flatten(argument)
        is_mapped = jax.tree.leaves(flags[0])
        groups = -(-count // max(platform.current().block // size(flags[0]), 1))
        width = -(-count // max(groups, 1))

        def of_lane(own: list[Any]) -> T:
            return function(
                jax.tree.unflatten(structure, [a if b is None else b for a, b in zip(leaves, own, strict=True)])
            )

        batch = [leaf if flag else None for leaf, flag in zip(leaves, is_mapped, strict=True)]
        if groups <= 1:
            results = jax.vmap(of_lane)(batch)
        elif width == 1:
            results = lax.map(of_lane, batch)
        else:  # the last group is filled up with the last lane
            places = np.minimum(np.arange(groups * width, dtype=np.int32), count - 1).reshape(groups, width)
            results = lax.map(lambda own: jax.vmap(of_lane)(jax.tree.map(lambda a: a[own], batch)), places)
            results = jax.tree.map(lambda a: a.reshape(groups * width, *a.shape[2:])[:count], results)
        return results, jax.tree.map(lambda _: True, results)

    return plain
