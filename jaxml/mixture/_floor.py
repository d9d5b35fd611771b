"""The part of the floor under the covariances that all components share, and that no step changes."""

from typing import NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import stop_gradient
from jaxml._core.backend.linalg import eps
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled
from jaxml._core.math import covariance, density, moments
from jaxml._core.rows.rows import Rows


class Floor(NamedTuple):
    """The covariance `diag(least) + thicknessᵀ thickness`.

    `thickness` is from `covariance.thickness`: 0 for independent columns, and `None` for diagonal forms.
    """

    least: Float[Array, "n"]
    thickness: Float[Array, "n n"] | None


@compiled
def moments_and_floor(rows: Rows, form: str) -> tuple[Float[Array, "n"], Float[Array, "n"], Floor]:
    """Each column's mean and variance, and the floor."""
    rows, is_full = stop_gradient(rows), form in ("full", "shared")
    fit, _ = found = moments.measure(rows, 1, "shared" if is_full else "diag")
    variances = density.variances(fit.cov)
    (floored,), constant = covariance.floored(fit._replace(cov=variances))
    # A few spacings of float32 at the column's size, but no more than 1e-5 of its spread.
    narrowest = xp.minimum((8 * eps(np.float32)) ** 2 * (floored + fit.means[0] ** 2), 1e-10 * floored)
    least = xp.where(constant, floored, xp.maximum(narrowest, 1e3 * np.finfo(rows.dtype).tiny))
    return fit.means[0], variances[0], Floor(least, covariance.thickness(rows, found) if is_full else None)
