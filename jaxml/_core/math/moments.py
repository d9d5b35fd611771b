"""Means and covariances by class, in two passes so that an offset costs no digits.

A form is `"diag"` for each class's variances, `"full"` for its covariance, or `"shared"` for the pooled covariance.
Rows without labels are one class.
"""

from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxml._core.backend.control import stop_gradient, when
from jaxml._core.backend.grams import gram, gram_blocks
from jaxml._core.backend.linalg import (
    differences,
    eps,
    matmul,
    optimization_barrier,
    row_products,
    safe_divide,
    segment_sum,
    squared_in_place,
    take,
    zero_for_nan,
)
from jaxml._core.backend.namespace import xp
from jaxml._core.math.density import Normals, is_diagonal, outer, per_class, variances
from jaxml._core.rows.rows import Rows, weight_by_label

T = TypeVar("T")

_FEW_CLASSES = 32  # up to which a matrix product is quicker than a scatter


class Gaps(NamedTuple):
    """Asks for the moments of the values that are not NaN, in the `columns` at these places or in all."""

    columns: Int[Array, "p"] | None = None

    def pick(self, x: Array) -> Array:
        return x if self.columns is None else x[:, self.columns]


class Turn(NamedTuple):
    """What to do to a row's deviation: subtract its class's `remainders`, and multiply by its class's `factors`. That
    is skipped unless it `is_wanted`."""

    factors: Float[Array, "G n n"]
    remainders: Any = None
    is_wanted: Any = True

    def of(self, d: Float[Array, "m n"], k: Any) -> Float[Array, "m n"]:
        return when(self.is_wanted, lambda: row_products(d, self.factors[k]), d)


def class_sums(values: T, vectors: tuple[Array, ...], classes: int) -> T:
    """The weighted sums `[K, n]` in each class of one or several `values [m, n]`, for the `(*labels, w)` of a block."""
    *labels, w = vectors
    if labels and classes > _FEW_CLASSES:
        return jax.tree.map(lambda a: segment_sum(a * w[:, None], labels[0], classes), values)
    members = (labels[0] == xp.arange(classes, dtype=labels[0].dtype)[:, None]) * w if labels else w[None]
    return jax.tree.map(lambda a: matmul(members, a), values)


def class_weights(rows: Rows, classes: int) -> Float[Array, "K"]:
    if len(rows.vectors) == 1:
        return xp.reshape(rows.weight, 1)
    return weight_by_label(rows.vectors[0], rows.w, classes, rows.shards)


def own(values: Array, labels: list[Array]) -> Array:
    """Each row's entry of `values`, which has one per class."""
    return take(values, labels[0]) if labels else values[0]


def less_own(x: Array, points: Array, labels: list[Array]) -> Array:
    """`x - own(points, labels)`."""
    return differences(x, points, labels[0] if labels else None)


class Moments(NamedTuple):
    """`remainders` are what rounding took from the means."""

    normals: Normals
    remainders: Float[Array, "K n"]


def estimate(rows: Rows, classes: int, form: str, *, near: Array | None = None, gaps: Gaps | None = None) -> Normals:
    """The maximum-likelihood estimate, singular or not. A variance that is only rounding is exactly 0.

    Args:
        near: a point near each class's mean, which saves the first pass.
        gaps: for the diagonal form. The priors are then `[K, p]`: the share of the weight that has a value.
    """
    return measure(rows, classes, form, near, gaps).normals


def measure(rows: Rows, classes: int, form: str, near: Array | None = None, gaps: Gaps | None = None) -> Moments:
    """`estimate`, with more digits of the means."""
    counts = class_weights(rows, classes)[:, None]
    if near is None:
        sums, seen = rows.sum(_sums, classes, gaps, width=rows.n * (gaps is not None), blas=True)
        counts = counts if seen is None else seen
        near = stop_gradient(safe_divide(sums, counts))
    residuals, scatter = deviation_sums(rows, form, near, gaps=gaps)
    shifts, priors = safe_divide(residuals, counts), (counts if gaps else counts[:, 0]) / rows.weight
    if form == "shared":
        excess = _weighted_outer(shifts, priors)
        cov = scatter / rows.weight - excess
    else:
        excess = outer(shifts, scatter)
        cov = safe_divide(scatter, counts if gaps else per_class(counts, scatter)) - excess
    real = variances(cov) > xp.maximum(256 * eps(cov.dtype) * variances(excess), 1e3 * np.finfo(cov.dtype).tiny)
    cov, means = cov if is_diagonal(cov) else (cov + cov.mT) / 2, near + shifts
    remainders = stop_gradient(shifts - (optimization_barrier(means) - near))
    if classes > 1:  # one with no weight gets the mean of the rows
        shares = priors[:, None] if gaps is None else safe_divide(priors, xp.sum(priors, axis=0))
        means = xp.where(counts > 0, means, stop_gradient(xp.sum(shares * means, axis=0)))
    return Moments(Normals(priors, means, xp.where(outer(real, cov), cov, 0)), remainders)


def _weighted_outer(d: Float[Array, "K n"], w: Float[Array, "K"]) -> Float[Array, "1 n n"]:
    return (xp.sum(w[:, None, None] * d[:, :, None] * d[:, None], axis=0) if len(d) <= 4 else gram(d, w))[None]


def deviation_sums(
    rows: Rows, form: str, origins: Float[Array, "K n"], turn: Turn | None = None, gaps: Gaps | None = None
) -> tuple[Float[Array, "K n"], Array]:
    """The weighted sums of d and of ddᵀ, where d is a row less its class's origin, after its class's `turn`."""
    if form == "full":
        return rows.sum_by_label(len(origins), _deviations_of_class, origins, turn)
    of_variances = {"width": rows.n * (gaps is not None), "at_least": len(origins), "blas": True}
    sizes = of_variances if form == "diag" else gram_blocks(rows.n)
    return rows.sum(_deviations, form, origins, turn, gaps, **sizes)


def _sums(classes: int, gaps: Gaps | None, x: Array, *vectors: Array) -> tuple[Array, Array | None]:
    """With `gaps`, also the weight of the values."""
    if gaps is None:
        return class_sums(x, vectors, classes), None
    return class_sums(without_gaps(gaps.pick(x)), vectors, classes)


def _deviations(
    form: str, origins: Array, turn: Turn | None, gaps: Gaps | None, x: Array, *vectors: Array
) -> tuple[Array, Array]:
    *labels, w = vectors
    d = less_own(x, origins, labels) if gaps is None else zero_for_nan(less_own(gaps.pick(x), origins, labels))
    if turn is not None:
        d = turn.of(d if turn.remainders is None else less_own(d, turn.remainders, labels), 0)
    if form == "diag":
        return class_sums(d, vectors, len(origins)), class_sums(squared_in_place(d, x), vectors, len(origins))
    return class_sums(d, vectors, len(origins)), gram(d, w)[None]


def _deviations_of_class(origins: Array, turn: Turn | None, k: Array, x: Array, w: Array) -> tuple[Array, Array]:
    d = x - origins[k] if turn is None else turn.of(x - origins[k] - turn.remainders[k], k)
    return matmul(w, d), gram(d, w)


def without_gaps(x: Array) -> tuple[Array, Array]:
    """`x` with 0 for NaN, and 1 where it has a value."""
    return zero_for_nan(x), (x == x).astype(x.dtype)
