"""The mean silhouette of labelled rows, from blocks of their distances."""

import numpy as np
from jax import Array

from jaxml._core.backend.control import stop_gradient
from jaxml._core.backend.linalg import eps, matmul, optimization_barrier, row_products, safe_divide, safe_sqrt
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled, kernel
from jaxml._core.rows.rows import Rows, weight_by_label

_BLOCK = 512


@compiled
def silhouette(rows: Rows, clusters: int) -> Array:
    """For rows `(x, label, w)`. NaN unless two clusters have weight."""
    sizes = weight_by_label(rows.vectors[0], rows.w, clusters)
    total = kernel(_total, work=rows.m**2)(rows, sizes)
    return total / rows.weight * xp.where(xp.count_nonzero(sizes) > 1, 1, np.nan)


def _total(rows: Rows, sizes: Array) -> Array:
    def of_block(x: Array, labels: Array, w: Array) -> Array:
        def distances(k: Array, members: Array, weights: Array) -> Array:
            # Centred on the cluster, a short distance comes from short vectors, so the products do not cancel.
            centre = stop_gradient(safe_divide(matmul(weights, members), xp.sum(weights)))
            a, b = x - centre, members - centre
            scale = xp.sum(b * b, axis=1)[:, None] + xp.sum(a * a, axis=1)
            squares = scale - 2 * optimization_barrier(row_products(b, a))
            return matmul(weights, safe_sqrt(squares * (squares > 4 * eps(x.dtype) * scale)))

        totals = rows.sum_by_label(len(sizes), distances, width=_BLOCK)
        return xp.sum(w * of_each_row(totals, sizes, labels, w))

    return rows.sum(of_block, width=_BLOCK + len(sizes))


def of_each_row(totals: Array, sizes: Array, labels: Array, w: Array) -> Array:
    """From the `totals [k, m]` of each row's distances to the rows of each cluster, whose weights are `sizes`."""
    is_own, others = labels == xp.arange(len(sizes))[:, None], sizes[labels] - xp.minimum(w, 1)
    within = safe_divide(xp.sum(xp.where(is_own, totals, 0), axis=0), others)
    nearest = xp.min(xp.where(is_own | (sizes[:, None] == 0), np.inf, safe_divide(totals, sizes[:, None])), axis=0)
    return xp.where((others > 0) & (nearest < np.inf), safe_divide(nearest - within, xp.maximum(nearest, within)), 0)
