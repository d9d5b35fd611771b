"""Where EM starts: from k-means on a sample, each column in a unit of its own so that the given ones do not matter."""

import math

import jax
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import at_index, stop_gradient, vmap
from jaxml._core.backend.linalg import diagonal_matrix, matmul, safe_divide, safe_sqrt, segment_sum, vecmat
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled
from jaxml._core.inputs.solver_settings import as_budget
from jaxml._core.rows.rows import Rows
from jaxml._core.rows.sampling import fold_in
from jaxml.kmeans import _fit as kmeans
from jaxml.mixture._floor import Floor
from jaxml.mixture._objective import Components

_BINS, _WIDTH = 48, 0.25
_FEW_CLUSTERS, _TRIES = 10, 4


def _entropy_power(z: Float[Array, "m n"], w: Float[Array, "m"]) -> Float[Array, "n"]:
    """The variance of a Gaussian with the entropy of each standardised column.

    It is small for a column in clumps. Measured by its standard deviation, such a column would look like noise.
    """
    bins = xp.clip(xp.round(z / _WIDTH).astype(np.int32) + _BINS // 2, 0, _BINS)
    cells = (bins + (_BINS + 1) * xp.arange(len(z.T))).ravel()
    shares = segment_sum(xp.repeat(w, len(z.T)), cells, (_BINS + 1) * len(z.T)).reshape(len(z.T), -1)
    entropy = -xp.sum(shares * xp.log(xp.where(shares > 0, shares, 1)), axis=1)
    return (_WIDTH * xp.exp(entropy)) ** 2 / (2 * math.pi * math.e)


def _importance(mean: Array, variances: Array, x: Array, w: Array) -> Array:
    """Half of it favours far rows, so that a small distant cluster is in the sample."""
    return xp.where(w > 0, w * (1 + xp.mean(safe_divide((x - mean) ** 2, variances), axis=1)), 0)


@compiled
def starts(rows: Rows, columns: tuple[Array, Array, Floor], key: Array, k: int, restarts: int, form: str) -> Components:
    rows, (mean, variances, (least, _)) = stop_gradient((rows, columns))
    if form == "spherical":
        variances, least = (xp.full_like(a, xp.mean(a)) for a in (variances, least))
    size = max(8192, 128 * k)
    x, w = (
        rows.sample(size, rows.map(_importance, mean, variances), fold_in(key, 0)) if rows.m > size else rows
    ).whole()
    x, w = xp.where(w[:, None] > 0, x, mean), w / xp.sum(w)
    if form != "spherical":
        variances = variances * _entropy_power(safe_divide(x - mean, safe_sqrt(variances)), w)
    z = safe_divide(x - mean, safe_sqrt(variances))
    pool = stop_gradient(Rows.of(z, w))

    def start(key: Array, is_first: bool) -> Components:
        # Among a few clusters, the best of several starts is as good as a refined one, and compiles in half the time.
        refine, tries = is_first and k > _FEW_CLUSTERS, _TRIES if is_first and k <= _FEW_CLUSTERS else 1
        budget = as_budget(300 if is_first else 10, 1e-2, False, z.dtype, kmeans.TOLS)
        centroids, _, counts, info = kmeans.solve(
            pool, kmeans.Job(key, budget, k, tries, "kmeans++", refine, progress=False)
        )
        # What the centroids leave of each column's variance, unless it is lost in their rounding.
        within = xp.clip(matmul(w, z * z) - vecmat(counts, centroids**2), info.cost / (10 * rows.n), info.cost)
        within = xp.full_like(within, xp.mean(within)) if form == "spherical" else within
        factor = 1 / xp.sqrt(xp.maximum(within, 1e-6) * variances + least)
        factor = factor if form in ("diag", "spherical") else diagonal_matrix(factor)
        factors = xp.broadcast_to(factor, (1 if form == "shared" else k, *factor.shape))
        return Components(counts, mean + centroids * safe_sqrt(variances), factors)

    # The best clusterings are all much alike, so only the first start is one.
    keys = fold_in(key, 1 + xp.arange(restarts))
    first = at_index(start(keys[0], True), None)
    if restarts == 1:
        return first
    return jax.tree.map(lambda *parts: xp.concatenate(parts), first, vmap(lambda key: start(key, False))(keys[1:]))
