"""One online step of k-means, as a vector quantiser takes during training."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxml._core.backend.control import pytree, static, stop_gradient
from jaxml._core.backend.linalg import nan_unless, safe_divide, top_k
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled
from jaxml._core.rows import sampling
from jaxml._core.rows.rows import Rows
from jaxml.kmeans._points import Points


@pytree
class Online:
    """The checked arguments of `update`. `min_count` is `None` if no centroid can restart."""

    counts: Any
    decay: Any
    min_count: Array | None = None
    key: Any = None
    axis_name: Any = static(default=None)

    def summed(self, tree: Any) -> Any:
        return tree if self.axis_name is None else lax.psum(tree, self.axis_name)


@compiled
def updated(rows: Rows, centroids: Array, cosine: bool, online: Online) -> tuple[Array, Array]:
    points = Points(rows, cosine)
    centroids = points.project(centroids)
    # A traced batch with no weight at all is no fault: it moves nothing.
    stats, faults = online.summed((points.stats(centroids), xp.asarray(~rows.valid & (rows.weight > 0), np.int32)))
    counts = online.decay * online.counts + stats.counts
    centroids = points.means(centroids, stats.residual_sums, counts)
    if online.min_count is not None:
        candidates, are_real = _candidates(stop_gradient(rows), len(centroids), online)
        dead = counts < online.min_count
        turn = xp.cumsum(dead) - 1  # so that no two take the same row
        restarts = dead & (turn < len(are_real)) & are_real[turn % len(are_real)]
        centroids = xp.where(restarts[:, None], points.project(candidates)[turn % len(are_real)], centroids)
        counts = xp.where(restarts, online.min_count, counts)
        faults = faults + xp.isnan(online.min_count)
    return nan_unless(faults == 0, centroids), counts


@compiled
def rounded_like(old: Array, new: Array, key: Array) -> Array:
    """`new` in the 16-bit type of `old`. A slow average moves by less than half of its last digit, which rounding to
    the nearest would undo every time. So such a move takes a whole digit, with a chance in proportion to its size."""
    nearest, exact = new.astype(old.dtype), stop_gradient(new).astype(np.float32)
    old, before = stop_gradient((old, old.astype(np.float32)))
    neighbour = xp.nextafter(old, xp.where(exact > before, np.inf, -np.inf).astype(old.dtype))
    places = exact.view(np.uint32) + xp.arange(exact.size, dtype=np.uint32).reshape(exact.shape)
    jumps = sampling.uniform_at(key, places) * abs(neighbour.astype(np.float32) - before) < abs(exact - before)
    return nearest + xp.where(jumps & (nearest == old), neighbour - old, xp.zeros_like(old))


def _candidates(rows: Rows, k: int, online: Online) -> tuple[Float[Array, "p n"], Bool[Array, "p"]]:
    """Up to `k` distinct rows that are drawn by weight, in random order, and which of them have any."""
    axis, key = online.axis_name, online.key
    key = key if axis is None else sampling.fold_in(key, lax.axis_index(axis))
    x, w = rows.sample(k, key=key).whole()
    priority = xp.where(w > 0, safe_divide(w, 1 - sampling.uniform(sampling.fold_in(key, 0), w.shape, w.dtype)), 0)
    if axis is not None:  # a sum, unlike `all_gather`, is known to be the same on every device
        own = jnp.arange(lax.axis_size(axis)) == lax.axis_index(axis)
        x, priority = online.summed(jax.tree.map(lambda a: jnp.where(own, a[..., None], 0), (x.T, priority)))
        x, priority = x.reshape(len(x), -1).T, priority.ravel()
    priority, order = top_k(priority, min(k, len(priority)))
    return x[order], priority > 0
