"""The part of the floor under the covariances that all components share, and that no step changes."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxml._core.data.rows import Rows
from jaxml._core.math.factors import whitener
from jaxml._core.math.grams import gram, gram_blocks
from jaxml._core.math.linalg import diagonal, matmul, row_products
from jaxml._core.normal import moments
from jaxml._core.normal.density import Normals
from jaxml._core.tracing import when

_EMPTY = 1e-5  # of the ridge that a singular covariance needs
_HEADROOM = 32  # a component may be this many times wider than the data and still be stored exactly


class Floor(NamedTuple):
    """The covariance `diag(least) + thicknessᵀ thickness`.

    Dependent columns leave directions in which no row varies. If each component had a thickness of its own there,
    the thinnest would take all the rows. `thickness` is 0 for independent columns, and `None` for diagonal forms.
    """

    least: Float[Array, "n"]
    thickness: Float[Array, "n n"] | None


@functools.partial(jax.jit, static_argnums=1)
def survey(rows: Rows, form: str) -> tuple[Float[Array, "n"], Float[Array, "n"], Floor]:
    """Each column's mean and variance, and the floor."""
    rows, is_full = rows.stop_gradient(), form in ("full", "shared")
    priors, means, cov = moments.estimate(rows, 1, "shared" if is_full else "diag")
    variances = diagonal(cov) if is_full else cov
    (floored,), constant = moments.floored(Normals(priors, means, variances))
    least = jnp.where(constant, floored, jnp.maximum(1e-10 * floored, 1e3 * jnp.finfo(rows.dtype).tiny))
    return means[0], variances[0], Floor(least, _thickness(rows, means[0], cov[0]) if is_full else None)


def _thickness(rows: Rows, mean: Array, cov: Array) -> Array:
    constant = jnp.diag(diagonal(cov) == 0).astype(cov.dtype)
    (factor,), (ridge,) = whitener((cov + constant)[None])

    def in_empty_directions() -> Array:
        # Tight clusters far apart also make `cov` singular. Only the whitened rows tell the two cases apart.
        sums, products = rows.sum(lambda x, w: _moments(row_products(x - mean, factor), w), **gram_blocks(rows.n))
        white = (products - sums[:, None] * sums / rows.weight) / rows.weight + constant
        (inverse,), _ = whitener((white / _EMPTY + jnp.eye(rows.n, dtype=cov.dtype))[None])
        empty = matmul(inverse.T, inverse)  # 1 along the empty directions, and nearly 0 along the others
        return _HEADROOM**0.5 * ridge * matmul(matmul(empty, empty), factor * diagonal(cov))

    return when(ridge > 0, in_empty_directions, jnp.zeros_like(cov))


def _moments(z: Array, w: Array) -> tuple[Array, Array]:
    return matmul(w, z), gram(z, w)
