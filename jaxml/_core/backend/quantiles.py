"""Weighted order statistics."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxml._core.backend.control import any_lane, select, while_loop
from jaxml._core.backend.linalg import safe_divide
from jaxml._core.backend.namespace import xp


def first_largest(values: Float[Array, "m"]) -> Array:
    """`argmax` by two plain reductions, which over sharded values exchange one number each."""
    return xp.min(xp.where(values == xp.max(values), xp.arange(len(values)), len(values) - 1))


def weighted_quantile(values: Float[Array, "m"], w: Float[Array, "m"], allowance: Array) -> Array:
    """The least of `values` that has weight, such that the weight above it is at most `allowance`. No gradient.

    Compiled code finds it by bisection, which is ten times faster than XLA's sort, and exchanges only sums.
    """
    if xp.on_host:
        return _quantile_on_host(values, w, allowance)
    values, w, allowance = lax.stop_gradient((values, w, allowance))
    largest = np.finfo(values.dtype).max

    def least(chosen: Array) -> Array:
        return jnp.min(jnp.where(chosen & (w > 0), values, np.inf))

    def greatest(chosen: Array) -> Array:
        return jnp.max(jnp.where(chosen & (w > 0), values, -np.inf))

    def halve(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        """Both bounds are among the values, so each step rules out at least one."""
        low, high = bounds
        middle = jnp.clip(low, -largest, largest) / 2 + jnp.clip(high, -largest, largest) / 2
        above = values > jnp.where((low <= middle) & (middle < high), middle, low)
        enough = jnp.sum(jnp.where(above, w, 0)) <= allowance
        return select(low < high, select(enough, (low, greatest(~above)), (least(above), high)), bounds)

    low, _ = while_loop(lambda bounds: any_lane(bounds[0] < bounds[1]), halve, (least(w > 0), greatest(w > 0)))
    return jnp.where(jnp.any(w > 0), low, jnp.max(values))


def moving_quantile(values: Float[Array, "m"], w: Float[Array, "m"], allowance: Array) -> Array:
    """`weighted_quantile`, with the gradient of the values that equal it."""
    value = weighted_quantile(values, w, allowance)
    if xp.on_host:
        return value
    tied = jnp.where(values == value, lax.stop_gradient(w), 0)
    return value + safe_divide(jnp.sum(tied * (values - lax.stop_gradient(values))), jnp.sum(tied))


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
