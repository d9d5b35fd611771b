"""Where EM starts: from k-means on a sample, each column in a unit of its own so that the given ones do not matter."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxml import kmeans
from jaxml._core.data.rows import Rows
from jaxml._core.math.linalg import diagonal_matrix, matmul, safe_divide, safe_sqrt
from jaxml.mixture._objective import Components

_BINS, _WIDTH = 48, 0.25


def _entropy_power(z: Float[Array, "m n"], w: Float[Array, "m"]) -> Float[Array, "n"]:
    """The variance of a Gaussian with the entropy of each standardised column.

    It is small for a column in clumps. Measured by its standard deviation, such a column would look like noise.
    """
    bins = jnp.clip(jnp.round(z / _WIDTH).astype(jnp.int32) + _BINS // 2, 0, _BINS)
    shares = jax.vmap(lambda column: jax.ops.segment_sum(w, column, _BINS + 1), 1)(bins)
    return (_WIDTH * jnp.exp(jnp.sum(jax.scipy.special.entr(shares), axis=1))) ** 2 / (2 * math.pi * math.e)


@functools.partial(jax.jit, static_argnums=(5, 6, 7))
def starts(
    rows: Rows, mean: Array, variances: Array, least: Array, key: Array, k: int, restarts: int, form: str
) -> Components:
    rows, (mean, variances, least) = rows.stop_gradient(), lax.stop_gradient((mean, variances, least))
    if form == "spherical":
        variances, least = (jnp.full_like(a, jnp.mean(a)) for a in (variances, least))
    pool_key, key = jax.random.split(key)
    # Half of the sample favours far rows, so that a small distant cluster is in it.
    far = rows.map(lambda x, w: w * (1 + jnp.mean(safe_divide((x - mean) ** 2, variances), axis=1)))
    pool = rows.sample(max(8192, 128 * k), far, pool_key)
    x, w = pool.whole()
    w = w / jnp.sum(w)
    if form != "spherical":
        variances = variances * _entropy_power(safe_divide(x - mean, safe_sqrt(variances)), w)
    z = safe_divide(x - mean, safe_sqrt(variances))

    def start(key: Array, refine: bool) -> Components:
        model = kmeans.fit(
            z, k, restarts=1, refine=refine, sample_weight=w, key=key, max_steps=300 if refine else 10, tol=1e-2
        )
        labels = model.predict(z)
        within = matmul(w, (z - model.centroids[labels]) ** 2)
        within = jnp.full_like(within, jnp.mean(within)) if form == "spherical" else within
        factor = lax.rsqrt(jnp.maximum(within, 1e-6) * variances + least)
        factor = factor if form in ("diag", "spherical") else diagonal_matrix(factor)
        factors = jnp.broadcast_to(factor, (1 if form == "shared" else k, *factor.shape))
        return Components(jax.ops.segment_sum(w, labels, k), mean + model.centroids * safe_sqrt(variances), factors)

    # Refined clusterings are all much alike, so only the first start is one.
    keys = jax.random.split(key, restarts)
    first = jax.tree.map(lambda a: a[None], start(keys[0], True))
    if restarts == 1:
        return first
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), first, jax.vmap(lambda key: start(key, False))(keys[1:]))
