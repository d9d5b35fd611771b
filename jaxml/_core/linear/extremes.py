"""Whether rows with extreme values, such as 9999999 for "missing", make a classifier only seem to have converged."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxml._core.data.rows import Rows
from jaxml._core.data.sparse import entrywise, row_sums, squared
from jaxml._core.linear.columns import Columns
from jaxml._core.linear.objective import Family, Linear, Penalty, scores, sum_over
from jaxml._core.math.linalg import eps, matmul, safe_divide


def hide_descent(
    family: Family, rows: Rows, penalty: Penalty, columns: Columns, params: Linear, step: Linear, enough: Array
) -> Array:
    """Whether their curvature at `params` hides the pull of the other rows. `step` is the one that remains."""

    def evidence(z: Array, x: Array, y: Array, w: Array) -> tuple[Any, ...]:
        residual = family.loss_and_residual(z, y)[1]
        h, squares = w * family.curvature(residual), squared(x)
        limits = jnp.where(columns.extreme, columns.ordinary, jnp.inf)
        is_extreme = row_sums(entrywise(lambda a, limit: (a > limit).astype(a.dtype), squares, limits)) > 0
        widens = family.margins(scores(step, x), y) > 0.4  # type: ignore[misc]
        leaving = jnp.sum(is_extreme & widens & (h > 1e-30 * rows.weight), dtype=w.dtype)
        return leaving, matmul(w * residual, x), matmul(h * is_extreme, squares), matmul(h * ~is_extreme, squares)

    # A row whose margin is still growing takes its curvature with it.
    leaving, slope, extreme, ordinary = sum_over(rows, params, evidence)
    ordinary += penalty.l2
    # A row that is extreme in several columns leaves the rest of the Hessian below rounding.
    drowned = jnp.sum(columns.extreme & (eps(rows.dtype) * extreme > 10 * ordinary), axis=1) > 1
    hidden = (leaving > 0) | jnp.any(drowned)
    if len(slope) <= 2 or penalty.l1 is not None:
        return hidden
    # A row can tie classes together, which a whitening of each class on its own takes for holding them still.
    tied = columns.extreme & (extreme > 100 * ordinary)
    slope, curvature = (jnp.sum(jnp.where(tied, a, 0), axis=0) for a in (slope + penalty.l2 * params.coef, ordinary))
    return hidden | (jnp.sum(safe_divide(slope**2, curvature)) > 100 * enough * rows.weight)
