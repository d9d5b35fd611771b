"""Gaussian densities. Arrays have a leading axis of classes, of length 1 for what all classes share."""

import math
from typing import NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.factors import invert_lower, whitener
from jaxml._core.backend.linalg import diagonal, diagonal_matrix, row_products, squared_norms
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import kernel
from jaxml._core.rows.rows import Rows


class Normals(NamedTuple):
    priors: Float[Array, "K"]
    means: Float[Array, "K n"]
    cov: Float[Array, "G n n"] | Float[Array, "G n"]


def is_diagonal(cov: Array) -> bool:
    return cov.ndim == 2


def variances(cov: Array) -> Float[Array, "G n"]:
    return cov if is_diagonal(cov) else diagonal(cov)


def with_variances(cov: Array, added: Float[Array, "G n"]) -> Array:
    """`cov` with `added` on its diagonal."""
    return cov + (added if is_diagonal(cov) else diagonal_matrix(added))


def outer(d: Float[Array, "K n"], like: Array) -> Array:
    return d * d if is_diagonal(like) else d[:, :, None] * d[:, None, :]


def per_class(values: Float[Array, "K"], like: Array) -> Array:
    return values.reshape(-1, *(1,) * (like.ndim - 1))


def factorise(cov: Array, is_symmetric: bool = False) -> tuple[Array, Float[Array, "G"]]:
    """The factor `W` that whitens each covariance, and the ridge that a singular one needed."""
    if is_diagonal(cov):
        return 1 / xp.sqrt(cov), xp.zeros(len(cov), cov.dtype)
    return whitener(cov if is_symmetric else (cov + cov.mT) / 2)


def whiten(factor: Float[Array, "n n"] | Float[Array, "n"], deviations: Float[Array, "m n"]) -> Array:
    return deviations * factor if factor.ndim == 1 else row_products(deviations, factor)


def mahalanobis(factor: Array, deviations: Float[Array, "m n"]) -> Float[Array, "m"]:
    return squared_norms(whiten(factor, deviations))


def distances(rows: Rows, mean: Array, factor: Array) -> Float[Array, "m"]:
    """`mahalanobis` of each row."""
    return rows.map(_distances, mean, factor, width=rows.n, at_least=factor.size // rows.n)


@kernel
def _distances(mean: Array, factor: Array, x: Array, *vectors: Array) -> Array:
    return mahalanobis(factor, x - mean)


def covariance_of(factors: Array) -> Array:
    """The inverse of `factorise`."""
    if is_diagonal(factors):
        return factors**-2
    inverse = invert_lower(factors)
    return row_products(inverse, inverse)


def coloured(factor: Array, noise: Float[Array, "m n"]) -> Float[Array, "m n"]:
    """The inverse of `whiten`."""
    return noise / factor if factor.ndim == 1 else row_products(noise, invert_lower(factor[None])[0])


def log_peak(factors: Array) -> Float[Array, "G"]:
    """The log density at the mean."""
    return xp.sum(xp.log(variances(factors)) - math.log(2 * math.pi) / 2, axis=1)


def whitened_trace(factors: Array, spread: Array) -> Float[Array, "G"]:
    """`trace(Σ⁻¹ spread)`."""
    if is_diagonal(factors):
        return xp.sum(factors**2 * spread, axis=1)
    return xp.sum(row_products(factors, spread) * factors, axis=(1, 2))


def log_priors(priors: Array) -> Array:
    """`log(priors)`, with a finite gradient where one is 0."""
    return xp.where(priors == 0, -np.inf, xp.log(xp.where(priors == 0, 1, priors)))
