"""Components that have settled on a few outliers. Their likelihood is limited only by the floor under the covariances,
so they make those rows look the most probable of all."""

import numpy as np
from jax import Array
from jaxtyping import Bool, Int

from jaxml._core.backend.linalg import take
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled
from jaxml._core.math import moments
from jaxml._core.math.density import is_diagonal
from jaxml._core.rows.rows import Rows, weight_by_label
from jaxml.mixture._model import likeliest_components
from jaxml.mixture._objective import Components

SMALL_SHARE = 0.2  # of the 1/k that each of equal components would have
_SPARE_ROWS = 4  # beyond those that a covariance needs to have an inverse


@compiled
def stray_rows(rows: Rows, mixture: Components, least: Array) -> tuple[Bool[Array, "m"], Int[Array, "k"]]:
    """The rows of such components, and how many each component has of them. One is stray if it has a single row, or if
    it is small and has either too few rows for its covariance or no spread above the `least` variances."""
    (weights, _, factors), k = mixture, len(mixture.weights)
    labels, has_weight = xp.maximum(likeliest_components(rows, mixture), 0), rows.w > 0
    members = weight_by_label(labels, has_weight.astype(rows.dtype), k, rows.shards)
    variances = moments.estimate(rows.with_vectors(labels, rows.w), k, "diag").cov
    needed = 0 if len(factors) < k else 1 if is_diagonal(factors) else rows.n
    has_collapsed = (members <= needed + _SPARE_ROWS) | xp.all(variances <= least, axis=1)
    is_stray = ((members == 1) | (has_collapsed & (k * weights < SMALL_SHARE))) & xp.any(members > 1)
    return has_weight & take(is_stray, labels), (members * is_stray).astype(np.int32)
