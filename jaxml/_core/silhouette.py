"""The mean silhouette of labelled rows, from blocks of their distances."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jaxml._core.data.rows import Rows
from jaxml._core.math.linalg import eps, matmul, optimization_barrier, row_products, safe_divide, safe_sqrt

_BLOCK = 512


@functools.partial(jax.jit, static_argnums=1)
def silhouette(rows: Rows, clusters: int) -> Array:
    """For rows `(x, label, w)`. NaN unless two clusters have weight."""
    sizes = jax.ops.segment_sum(rows.w, rows.columns[1], clusters)
    grouped = Rows(rows.take(jnp.argsort(rows.columns[1])), rows.weight, None, rows.differentiable and (0, 2))

    def of_block(x: Array, labels: Array, w: Array) -> Array:
        def distances(k: Array, others: Array, weights: Array) -> Array:
            # Seen from the cluster that they go to, distances are short only when the vectors are too.
            centre = jax.lax.stop_gradient(safe_divide(matmul(weights, others), jnp.sum(weights)))
            a, b = x - centre, others - centre
            scale = jnp.sum(b * b, axis=1)[:, None] + jnp.sum(a * a, axis=1)
            squares = scale - 2 * optimization_barrier(row_products(b, a))
            return matmul(weights, safe_sqrt(jnp.where(squares > 4 * eps(x.dtype) * scale, squares, 0)))

        totals = grouped.sum_by_label(distances, clusters, width=_BLOCK, is_sorted=True)
        is_own = labels == jnp.arange(clusters)[:, None]
        fellows = sizes[labels] - jnp.minimum(w, 1)
        within = safe_divide(jnp.sum(jnp.where(is_own, totals, 0), axis=0), fellows)
        nearest = jnp.min(
            jnp.where(is_own | (sizes[:, None] == 0), jnp.inf, safe_divide(totals, sizes[:, None])), axis=0
        )
        return jnp.sum(w * jnp.where(fellows > 0, safe_divide(nearest - within, jnp.maximum(nearest, within)), 0))

    total = rows.sum(of_block, width=_BLOCK + clusters)
    return total / rows.weight * jnp.where(jnp.count_nonzero(sizes) > 1, 1, jnp.nan)
