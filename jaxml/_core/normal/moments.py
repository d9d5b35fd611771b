"""Means and covariances by class, in two passes so that an offset costs no digits."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxml._core.data.rows import Rows
from jaxml._core.math.grams import gram, gram_blocks
from jaxml._core.math.linalg import eps, matmul, safe_divide, take
from jaxml._core.normal.density import Normals, is_diagonal, outer, per_class, variances, with_variances


def class_sums(values: Float[Array, "m n"], block: tuple[Array, ...], classes: int) -> Float[Array, "K n"]:
    """The weighted sum of `values` in each class, for the `(*labels, w)` of a block."""
    *labels, w = block
    if not labels:
        return matmul(w, values)[None]
    if classes <= 32:
        return matmul(jnp.where(labels[0] == jnp.arange(classes)[:, None], w, 0), values)
    return jax.ops.segment_sum(values * w[:, None], labels[0], classes)


def own(values: Array, labels: list[Array]) -> Array:
    """Each row's entry of `values`, which has one per class."""
    return take(values, labels[0]) if labels else values[0]


def estimate(rows: Rows, classes: int, covariance: str) -> Normals:
    """The maximum-likelihood estimate, singular or not. A variance that is only rounding is exactly 0."""

    def first(x: Array, *rest: Array) -> tuple[Array, Array]:
        return class_sums(jnp.ones_like(x[:, :1]), rest, classes)[:, 0], class_sums(x, rest, classes)

    counts, sums = rows.sum(first)
    overall = jnp.sum(sums, axis=0) / rows.weight
    anchors = lax.stop_gradient(jnp.where(counts[:, None] > 0, safe_divide(sums, counts[:, None]), overall))

    def second(x: Array, *rest: Array) -> tuple[Array, Array]:
        *labels, w = rest
        d = x - own(anchors, labels)
        scatter = class_sums(d * d, rest, classes) if covariance == "diag" else gram(d, w)[None]
        return class_sums(d, rest, classes), scatter

    def second_of_class(k: Array, x: Array, w: Array) -> tuple[Array, Array]:
        d = x - anchors[k]
        return matmul(w, d), gram(d, w)

    if covariance == "full":
        misses, scatter = rows.sum_by_label(second_of_class, classes)
    else:
        misses, scatter = rows.sum(second, **({} if covariance == "diag" else gram_blocks(rows.n)))
    shifts = safe_divide(misses, counts[:, None])
    priors = counts / rows.weight
    if covariance == "shared":
        excess = gram(shifts, priors)[None]
        cov = scatter / rows.weight - excess
    else:
        excess = outer(shifts, scatter)
        cov = safe_divide(scatter, per_class(counts, scatter)) - excess
    real = varies(variances(cov), variances(excess))
    cov = cov if is_diagonal(cov) else (cov + cov.mT) / 2
    return Normals(priors, anchors + shifts, jnp.where(outer(real, cov), cov, 0))


def varies(variance: Array, subtracted: Array) -> Array:
    """Whether `variance`, a mean square less `subtracted`, is more than rounding."""
    return variance > jnp.maximum(256 * eps(variance.dtype) * subtracted, 1e3 * jnp.finfo(variance.dtype).tiny)


def shrunk(cov: Array, shrinkage: Array) -> Array:
    """`cov` moved toward its diagonal, which unlike a multiple of the identity has no unit of its own."""
    return cov if is_diagonal(cov) else jnp.where(jnp.eye(cov.shape[-1], dtype=bool), cov, (1 - shrinkage) * cov)


def overall(fit: Normals) -> tuple[Float[Array, "n"], Float[Array, "n"]]:
    """The mean and variance of each column over all classes."""
    base = fit.means[jnp.argmax(fit.priors)]  # exact for a constant column
    mean = base + matmul(fit.priors, fit.means - base)
    return mean, matmul(fit.priors, variances(fit.cov) + (fit.means - mean) ** 2)


def floored(fit: Normals) -> tuple[Array, Array]:
    """The covariances with each variance of 0 made positive, and which columns are constant in all rows.

    The floor is the column's own: a millionth of its overall variance or, if that is 0 too, the square of the
    spacing of floats at its value.
    """
    mean, variance = overall(fit)
    constant = variance == 0
    spacing = eps(mean.dtype) * jnp.maximum(jnp.abs(lax.stop_gradient(mean)), 1)
    floor = jnp.where(constant, spacing**2, jnp.maximum(1e-6 * variance, 1e3 * jnp.finfo(mean.dtype).tiny))
    return with_variances(fit.cov, jnp.where(variances(fit.cov) == 0, floor, 0)), constant
