"""From moments to a covariance that has an inverse: shrinkage, floors, and the directions in which no row varies."""

import math

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import stop_gradient, when
from jaxml._core.backend.factors import whitener
from jaxml._core.backend.linalg import eps, identity, matmul, safe_divide, vecmat
from jaxml._core.backend.namespace import xp
from jaxml._core.math import moments
from jaxml._core.math.density import Normals, is_diagonal, per_class, variances, with_variances
from jaxml._core.math.moments import Moments
from jaxml._core.rows.rows import Rows

_HEADROOM = 32  # a Gaussian may be this many times wider than the pooled one and still be stored exactly


def shrunk(cov: Array, shrinkage: Array) -> Array:
    """`cov` moved toward its diagonal, which unlike a multiple of the identity has no unit of its own."""
    return cov if is_diagonal(cov) else xp.where(identity(cov.shape[-1], bool), cov, (1 - shrinkage) * cov)


def overall(fit: Normals) -> tuple[Float[Array, "n"], Float[Array, "n"]]:
    """The mean and variance of each column over all classes. The priors may differ from column to column."""
    priors = fit.priors[:, None] if fit.priors.ndim == 1 else safe_divide(fit.priors, xp.sum(fit.priors, axis=0))
    # From one class's mean, a constant column comes out exact.
    base = stop_gradient(xp.max(xp.where(priors == 0, -np.inf, fit.means), axis=0))
    base = xp.where(base == -np.inf, 0, base)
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


def whitened(rows: Rows, form: str, found: Moments, factors: Float[Array, "G n n"]) -> Float[Array, "G n n"]:
    """`W cov Wᵀ` for what was `found` of `rows`, from the rows themselves.

    When large columns nearly cancel, as two timestamps do, the small variance of their difference is lost in the
    rounding of `cov`. It is not lost in rows that have been multiplied by `W` first.
    """
    # Unless the means' rounding is subtracted, it looks like a direction in which the rows vary.
    (priors, means, _), remainders = found
    scatter = moments.deviation_sums(rows, form, means, moments.Turn(factors, remainders))[1] / rows.weight
    return safe_divide(scatter, per_class(priors, scatter)) if form == "full" else scatter


def null_columns(white: Float[Array, "G n n"], fit: Normals, factors: Array) -> Float[Array, "G n"]:
    """1 for each column that depends on those before it, such as the last of a full set of dummies, and else 0. Given
    those, its variance in the result of `whitened` is no more than rounding. It has no gradient."""
    white, fit, factors = stop_gradient((white, fit, factors))
    epsilon, n = eps(white.dtype), white.shape[-1]
    squares = fit.means**2 if len(white) == len(fit.means) else vecmat(fit.priors, fit.means**2)
    of_rows = epsilon**2 * (squares / 8 + 16 * math.sqrt(n) * variances(fit.cov))
    of_white = 16 * epsilon * math.sqrt(n) * abs(variances(white)) + n * (8 * epsilon) ** 2
    # Along each of these axes the variance is 1, to compare the rounding with.
    axes, _ = whitener(with_variances(white, of_white), is_definite=True)
    shares = matmul(axes, factors) ** 2 * of_rows[..., None, :] + axes**2 * (2 * of_white)[:, None, :]
    return (~(xp.sum(shares, axis=2) < 1)).astype(white.dtype)


def thickness(rows: Rows, found: Moments) -> Float[Array, "n n"]:
    """`T` such that adding `TᵀT` to a covariance fills the directions in which no row varies; 0 if there are none.

    If each of several Gaussians had a thickness of its own there, the thinnest would be favoured for every row.
    `found` is the fit of `rows` with one shared covariance.
    """
    pooled = found.normals
    spread = variances(pooled.cov)
    constant = (spread == 0).astype(rows.dtype)
    factors, (ridge,) = whitener(with_variances(pooled.cov, constant))

    def in_null_directions() -> Array:
        # Tight clusters far apart also make `cov` singular. Only the whitened rows tell the two cases apart.
        white = with_variances(whitened(rows, "shared", found, factors * (1 - constant)), constant)
        (null,) = null_columns(white, pooled._replace(means=pooled.means * (1 - constant)), factors)
        return _HEADROOM**0.5 * ridge * null[:, None] * factors[0] * spread

    return when(ridge > 0, in_null_directions, xp.zeros_like(pooled.cov[0]))
