"""Means and covariances by class, in two passes so that an offset costs no digits.

A form is `"diag"` for each class's variances, `"full"` for its covariance, or `"shared"` for the pooled covariance.
Rows without labels are one class.
"""

from typing import NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxml._core.backend.control import stop_gradient
from jaxml._core.backend.grams import gram, gram_blocks
from jaxml._core.backend.linalg import differences, eps, matmul, row_products, safe_divide, segment_sum, take
from jaxml._core.backend.namespace import xp
from jaxml._core.math.density import Normals, is_diagonal, outer, per_class, variances
from jaxml._core.rows.blocks import AnyRows
from jaxml._core.rows.rows import weight_by_label

_FEW_CLASSES = 32  # up to which a matrix product is quicker than a scatter


class Gaps(NamedTuple):
    """Asks for the moments of the values that are not NaN, in the `columns` at these places or in all."""

    columns: Int[Array, "p"] | None = None

    def pick(self, x: Array) -> Array:
        return x if self.columns is None else x[:, self.columns]


def class_sums(values: Float[Array, "m n"], vectors: tuple[Array, ...], classes: int) -> Float[Array, "K n"]:
    """The weighted sum of `values` in each class, for the `(*labels, w)` of a block."""
    *labels, w = vectors
    if not labels:
        return matmul(w, values)[None]
    if classes <= _FEW_CLASSES:
        return matmul(xp.where(labels[0] == xp.arange(classes)[:, None], w, 0), values)
    return segment_sum(values * w[:, None], labels[0], classes)


def class_weights(rows: AnyRows, classes: int) -> Float[Array, "K"]:
    if len(rows.vectors) == 1:
        return xp.reshape(rows.weight, 1)
    return weight_by_label(rows.vectors[0], rows.w, classes, rows.shards)


def own(values: Array, labels: list[Array]) -> Array:
    """Each row's entry of `values`, which has one per class."""
    return take(values, labels[0]) if labels else values[0]


def less_own(x: Array, points: Array, labels: list[Array]) -> Array:
    """`x - own(points, labels)`."""
    return differences(x, points, labels[0]) if labels else x - points[0]


def estimate(rows: AnyRows, classes: int, form: str, *, near: Array | None = None, gaps: Gaps | None = None) -> Normals:
    """The maximum-likelihood estimate, singular or not. A variance that is only rounding is exactly 0.

    Args:
        near: a point near each class's mean, which saves the first pass.
        gaps: for the diagonal form. The priors are then `[K, p]`: the share of the weight that has a value.
    """
    counts = class_weights(rows, classes)[:, None]
    if near is None:
        sums, seen = rows.sum(_sums, classes, gaps, width=rows.n * (gaps is not None), blas=True)
        counts = counts if seen is None else seen
        overall = safe_divide(xp.sum(sums, axis=0), xp.sum(counts, axis=0))
        near = stop_gradient(xp.where(counts > 0, safe_divide(sums, counts), overall))
    residuals, scatter = deviation_sums(rows, form, near, gaps=gaps)
    shifts, priors = safe_divide(residuals, counts), (counts if gaps else counts[:, 0]) / rows.weight
    if form == "shared":
        excess = gram(shifts, priors)[None]
        cov = scatter / rows.weight - excess
    else:
        excess = outer(shifts, scatter)
        cov = safe_divide(scatter, counts if gaps else per_class(counts, scatter)) - excess
    real = variances(cov) > xp.maximum(256 * eps(cov.dtype) * variances(excess), 1e3 * np.finfo(cov.dtype).tiny)
    cov = cov if is_diagonal(cov) else (cov + cov.mT) / 2
    return Normals(priors, near + shifts, xp.where(outer(real, cov), cov, 0))


def deviation_sums(
    rows: AnyRows, form: str, origins: Float[Array, "K n"], factors: Array | None = None, gaps: Gaps | None = None
) -> tuple[Float[Array, "K n"], Array]:
    """The weighted sums of d and of ddᵀ, where d is a row less its class's origin, times its class's factor."""
    if form == "full":
        return rows.sum_by_label(len(origins), _deviations_of_class, origins, factors)
    of_variances = {"width": rows.n * (gaps is not None), "at_least": len(origins), "blas": True}
    sizes = of_variances if form == "diag" else gram_blocks(rows.n)
    return rows.sum(_deviations, form, origins, factors, gaps, **sizes)


def _sums(classes: int, gaps: Gaps | None, x: Array, *vectors: Array) -> tuple[Array, Array | None]:
    if gaps is None:
        return class_sums(x, vectors, classes), None
    x = gaps.pick(x)
    if _is_complete(x):
        weights = class_sums(xp.ones_like(x[:, :1]), vectors, classes)
        return class_sums(x, vectors, classes), xp.repeat(weights, x.shape[1], axis=1)
    x, present = without_gaps(x)
    return class_sums(x, vectors, classes), class_sums(present, vectors, classes)


def _deviations(
    form: str, origins: Array, factors: Array | None, gaps: Gaps | None, x: Array, *vectors: Array
) -> tuple[Array, Array]:
    *labels, w = vectors
    d = less_own(x, origins, labels) if gaps is None else zero_for_gaps(less_own(gaps.pick(x), origins, labels))
    d = d if factors is None else row_products(d, factors[0])
    scatter = class_sums(d * d, vectors, len(origins)) if form == "diag" else gram(d, w)[None]
    return class_sums(d, vectors, len(origins)), scatter


def _deviations_of_class(origins: Array, factors: Array | None, k: Array, x: Array, w: Array) -> tuple[Array, Array]:
    d = x - origins[k] if factors is None else row_products(x - origins[k], factors[k])
    return matmul(w, d), gram(d, w)


def without_gaps(x: Array) -> tuple[Array, Array]:
    """`x` with 0 for NaN, and 1 where it has a value."""
    return zero_for_gaps(x), (~xp.isnan(x)).astype(x.dtype)


def zero_for_gaps(x: Array) -> Array:
    return x if _is_complete(x) else xp.where(xp.isnan(x), 0, x)


def _is_complete(x: Array) -> bool:
    """Whether `x` is known to have no NaN."""
    return xp.on_host and not xp.isnan(x).any()
