"""From moments to a covariance that has an inverse: shrinkage, floors, and the directions in which no row varies."""

import math

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import for_each, stop_gradient, when
from jaxml._core.backend.factors import eigh, orthonormal_rows, whitener
from jaxml._core.backend.grams import gram
from jaxml._core.backend.linalg import eps, matmul, matvec, row_products, safe_divide
from jaxml._core.backend.namespace import xp
from jaxml._core.math import moments
from jaxml._core.math.density import Normals, is_diagonal, outer, per_class, variances, with_variances
from jaxml._core.rows import sampling
from jaxml._core.rows.blocks import AnyRows

_HEADROOM = 32  # a Gaussian may be this many times wider than the pooled one and still be stored exactly
_SPARE = 8  # directions beyond its rank, which make a random basis hold all of a range


def shrunk(cov: Array, shrinkage: Array) -> Array:
    """`cov` moved toward its diagonal, which unlike a multiple of the identity has no unit of its own."""
    return cov if is_diagonal(cov) else xp.where(xp.eye(cov.shape[-1], dtype=bool), cov, (1 - shrinkage) * cov)


def overall(fit: Normals) -> tuple[Float[Array, "n"], Float[Array, "n"]]:
    """The mean and variance of each column over all classes. The priors may differ from column to column."""
    priors = fit.priors.reshape(len(fit.means), -1)
    priors = xp.broadcast_to(safe_divide(priors, xp.sum(priors, axis=0)), fit.means.shape)
    base = xp.take_along_axis(fit.means, xp.argmax(priors, axis=0)[None], axis=0)[0]  # exact for a constant column
    mean = base + xp.sum(priors * (fit.means - base), axis=0)
    return mean, xp.sum(priors * (variances(fit.cov) + (fit.means - mean) ** 2), axis=0)


def floored(fit: Normals) -> tuple[Array, Array]:
    """The covariances with each variance of 0 made positive, and which columns are constant in all rows.

    The floor is the column's own: a millionth of its overall variance or, if that is 0 too, the square of the
    spacing of floats at its value.
    """
    mean, variance = overall(fit)
    constant = variance == 0
    spacing = eps(mean.dtype) * xp.maximum(abs(stop_gradient(mean)), 1)
    floor = xp.where(constant, spacing**2, xp.maximum(1e-6 * variance, 1e3 * np.finfo(mean.dtype).tiny))
    return with_variances(fit.cov, xp.where(variances(fit.cov) == 0, floor, 0)), constant


def whitened(rows: AnyRows, form: str, fit: Normals, factors: Float[Array, "G n n"]) -> Float[Array, "G n n"]:
    """`W cov Wᵀ` for the `fit` of `rows`, from the rows themselves.

    When large columns nearly cancel, as two timestamps do, the small variance of their difference is lost in the
    rounding of `cov`. It is not lost in rows that have been multiplied by `W` first.
    """
    sums, scatter = moments.deviation_sums(rows, form, fit.means, factors * (variances(fit.cov) > 0)[:, None, :])
    # The means are rounded. Unless their error is subtracted, it looks like a direction in which the rows vary.
    shifts = safe_divide(sums / rows.weight, fit.priors[:, None])
    if form == "full":
        return safe_divide(scatter / rows.weight, per_class(fit.priors, scatter)) - outer(shifts, scatter)
    return scatter / rows.weight - gram(shifts, fit.priors)[None]


def with_diagonal(white: Array, factors: Float[Array, "G n n"], diagonals: Float[Array, "G n"]) -> Array:
    """`white + W diag(d) Wᵀ`."""
    is_zero = xp.on_host and not diagonals.any()
    return white if is_zero else white + row_products(factors * diagonals[:, None, :], factors)


def null_projector(
    white: Float[Array, "G n n"], fit: Normals, factors: Array, rank: float = math.inf
) -> Float[Array, "G n n"]:
    """Projects onto the directions in which the result of `whitened` is no more than the rounding of the rows. They
    come from columns that depend on each other, such as a full set of dummies. It has no gradient.

    `rank` is a bound on that of `white`. If it is low, only so many directions need to be looked at.
    """
    white, fit, factors = stop_gradient((white, fit, factors))
    epsilon, n = eps(white.dtype), white.shape[-1]
    squares = fit.means**2 if len(white) == len(fit.means) else matmul(fit.priors, fit.means**2)
    noise = epsilon**2 * (squares / 8 + 16 * math.sqrt(n) * variances(fit.cov))
    is_low = 2 * (rank + _SPARE) < n
    axes = for_each(lambda a: _axes_of_range(a, int(rank)) if is_low else eigh(a)[1], white)
    along = xp.sum(matmul(axes, white) * axes, axis=2)
    rounding = 8 * epsilon * xp.sum(matmul(abs(axes), abs(white)) * abs(axes), axis=2) + n * (8 * epsilon) ** 2
    is_null = along <= rounding + matvec(matmul(axes, factors) ** 2, noise)
    if is_low:
        return xp.eye(n, dtype=white.dtype) - matmul(axes.mT * ~is_null[:, None, :], axes)
    return matmul(axes.mT * is_null[:, None, :], axes)


def _axes_of_range(a: Float[Array, "n n"], rank: int) -> Float[Array, "r n"]:
    """The leading eigenvectors of a matrix of at most this `rank`, by subspace iteration."""
    basis = sampling.normal(np.zeros(2, np.uint32), (rank + _SPARE, len(a)), a.dtype)  # type: ignore[arg-type]
    for _ in range(2):
        basis = orthonormal_rows(matmul(basis, a))
    return matmul(eigh(row_products(matmul(basis, a), basis))[1], basis)


def most_rank(rows: AnyRows, spread: Float[Array, "G n"]) -> float:
    """For concrete rows, a bound on the rank of their covariance once each `spread` of 0 has been raised."""
    return rows.m + int(np.sum(spread == 0, axis=1).max()) if xp.on_host else math.inf


def thickness(rows: AnyRows, pooled: Normals) -> Float[Array, "n n"]:
    """`T` such that adding `TᵀT` to a covariance fills the directions in which no row varies; 0 if there are none.

    If each of several Gaussians had a thickness of its own there, the thinnest would be favoured for every row.
    `pooled` is the fit of `rows` with one shared covariance.
    """
    spread = variances(pooled.cov)
    constant = (spread == 0).astype(rows.dtype)
    factors, (ridge,) = whitener(with_variances(pooled.cov, constant))

    def in_null_directions() -> Array:
        # Tight clusters far apart also make `cov` singular. Only the whitened rows tell the two cases apart.
        white = with_variances(whitened(rows, "shared", pooled, factors), constant)
        varying = pooled._replace(means=pooled.means * (1 - constant))
        null = null_projector(white, varying, factors, most_rank(rows, spread))
        return _HEADROOM**0.5 * ridge * matmul(null[0], factors[0] * spread)

    return when(ridge > 0, in_null_directions, xp.zeros_like(pooled.cov[0]))
