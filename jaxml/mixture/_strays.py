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

SMALL_SHARE = 0.3  # of the 1/k that each of equal components would have
_FAR = 10  # standard deviations
_SPARE_ROWS = 8  # beyond those that a covariance needs to have an inverse


@compiled
def stray_rows(rows: Rows, mixture: Components, least: Array) -> tuple[Bool[Array, "m"], Int[Array, "k"]]:
    """The rows of such components, and how many each component has of them. One is stray if it has a single row, or if
    it is small and has too few rows for its covariance, or no spread above the `least` variances: in any column, if
    its value there is far from the large components, and otherwise in all."""
    (weights, _, factors), k = mixture, len(mixture.weights)
    labels, has_weight = xp.maximum(likeliest_components(rows, mixture), 0), rows.w > 0
    members = weight_by_label(labels, has_weight.astype(rows.dtype), k, rows.shards)
    _, means, variances = moments.estimate(rows.with_vectors(labels, rows.w), k, "diag")
    is_small, is_flat = k * weights < SMALL_SHARE, variances <= least
    is_far = ((means[:, None] - means) ** 2 > _FAR**2 * variances) & ~is_flat
    has_stand_in = xp.any(is_flat & xp.all(is_far | is_small[:, None], axis=1), axis=1)  # such as 999 for a gap
    needed = 0 if len(factors) < k else 1 if is_diagonal(factors) else rows.n
    has_collapsed = (members <= needed + _SPARE_ROWS) | xp.all(is_flat, axis=1) | has_stand_in
    is_stray = ((members == 1) | (has_collapsed & is_small)) & xp.any(members > 1)
    return has_weight & take(is_stray, labels), (members * is_stray).astype(np.int32)
