"""Ridge regression as a closed form in `l2`, for a small concrete table and a penalty that is traced.

With the centred rows `U diag(s) Vᵀ`, the coefficients are `V diag(s / (s² + l2)) Uᵀy`. The host finds that SVD while
JAX traces, so a path of penalties, or a gradient in one, compiles a few operations and never sees the rows.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.linalg import eps, matvec
from jaxml._core.backend.namespace import on_host, xp
from jaxml._core.data.blocks import Blocks
from jaxml._core.linear import rank
from jaxml._core.linear.objective import Linear


class RidgePath(NamedTuple):
    """At `l2=0` the parameters are `mean_label` in the intercept, plus the sum of the columns of `terms`. `gains` are
    what those take off the sum of the squared residuals, which leaves `unexplained`."""

    terms: Float[Array, "n+1 n"]
    eigenvalues: Float[Array, "n"]
    gains: Float[Array, "n"]
    unexplained: Array
    mean_label: Array
    weight: Array

    def at(self, l2: Array) -> tuple[Linear, Array]:
        """The parameters and their mean loss."""
        theta = matvec(self.terms, self.eigenvalues / (self.eigenvalues + l2))
        squares = self.unexplained + jnp.sum(self.gains * (l2 / (self.eigenvalues + l2)) ** 2)
        return Linear(theta[:-1], theta[-1] + self.mean_label), squares / (2 * self.weight)


def ridge_path(rows: Blocks, fit_intercept: bool) -> RidgePath | None:
    """`None` unless the table is small and plainly of full rank, and its offsets cost a prediction no digits. In
    float64 there are no spare digits for the SVD to lose."""
    if rows.dtype != np.float32 or rows.n >= rows.m or rows.m * rows.n**2 > 2**24 or not rows.is_small:
        return None
    with on_host():
        x, y, w = (a.astype(np.float64) for a in rows.whole())
        mean, mean_label = (fit_intercept * (w @ a) / w.sum() for a in (x, y))
        x, y = np.sqrt(w)[:, None] * (x - mean), np.sqrt(w) * (y - mean_label)
        u, s, vt = np.linalg.svd(x, full_matrices=False)
        noise = rank.rounding(rows.with_origin(mean), np.sum(x * x, axis=0))
        if not s[-1] > max(1e-9 * s[0], 1e-12) or s[0] > 1e18 or noise.matters(xp.divide(vt, s[:, None])):
            return None
    explained = y @ u
    terms, unexplained = vt.T * (explained / s), np.sum((y - u @ explained) ** 2)
    offsets = w.sum() * (np.sum(np.abs(mean) @ np.abs(terms)) + abs(mean_label)) ** 2
    if offsets > max(1e-8 * unexplained / eps(rows.dtype) ** 2, 100 * (y @ y)) or y @ y > 1e36:
        return None
    found = np.vstack([terms, -mean @ terms]), s * s, explained**2, unexplained, mean_label, w.sum()
    return RidgePath(*(np.asarray(a, rows.dtype) for a in found))  # type: ignore[arg-type]
