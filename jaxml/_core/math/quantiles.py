"""Weighted order statistics."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxml._core.host import xp


def first_largest(values: Float[Array, "m"]) -> Array:
    """`argmax` by two plain reductions, which over sharded values exchange one number each."""
    return xp.min(xp.where(values == xp.max(values), xp.arange(len(values)), len(values) - 1))


def weighted_quantile(values: Float[Array, "m"], w: Float[Array, "m"], allowance: Array) -> Array:
    """The least of `values` that has weight, such that the weight above it is at most `allowance`. No gradient.

    Compiled code finds it bit by bit, since floats are ordered as their bits are. That is ten times faster than XLA's
    sort.
    """
    if xp.on_host:
        return _quantile_on_host(values, w, allowance)
    values, w, allowance = lax.stop_gradient((values, w, allowance))
    bits = 8 * values.dtype.itemsize
    kind = jnp.dtype(f"int{bits}")

    def ordered(a: Array) -> Array:  # its own inverse
        return jnp.where(a < 0, a ^ jnp.iinfo(kind).max, a)

    keys = ordered(lax.bitcast_convert_type(values, kind))

    def halve(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low & high) + ((low ^ high) >> 1)
        enough = jnp.sum(jnp.where(keys > middle, w, 0)) <= allowance
        return jnp.where(enough, low, jnp.minimum(middle + 1, high)), jnp.where(enough, middle, high)

    bounds = jnp.min(jnp.where(w > 0, keys, jnp.iinfo(kind).max)), jnp.max(keys)
    return lax.bitcast_convert_type(ordered(lax.fori_loop(0, bits, halve, bounds)[1]), values.dtype)


def _quantile_on_host(values: Any, w: Any, allowance: Any) -> Any:
    values, w = (values, w) if w.all() or not w.any() else (values[w > 0], w[w > 0])
    if w.min() == w.max() > 0:
        place = max(len(w) - 1 - int(np.nan_to_num(np.float64(allowance) / w[0])), 0)
        return np.partition(values, place)[place]
    order = np.argsort(-values)
    above = np.cumsum(w[order], dtype=np.float64).astype(w.dtype)
    return values[order[min(np.searchsorted(above, allowance, side="right"), len(w) - 1)]]


def lowest_share(values: Float[Array, "m"], w: Float[Array, "m"], share: Array) -> Float[Array, "m"]:
    """The weights that keep the lowest `values`, up to `share` of the total. Those tied at the edge keep a part."""
    total = xp.sum(w)
    edge = weighted_quantile(values, w, (1 - share) * total)
    below, tied = w * (values < edge), w * (values == edge)
    return below + tied * xp.clip((share * total - xp.sum(below)) / xp.sum(tied), 0, 1)
