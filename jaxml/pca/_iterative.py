"""A few principal axes of data that is large both ways, by LOBPCG (Knyazev, 2001).

The next axes are the best in the span of the present ones, their residuals, and their last move. All three are kept
orthonormal, which float32 needs.
"""

from typing import NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import FALSE, pytree, static, when
from jaxml._core.backend.factors import orthonormal_beyond, orthonormal_rows
from jaxml._core.backend.linalg import eps, matmul, row_products
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled
from jaxml._core.rows import ladder, sampling
from jaxml._core.rows.rows import Rows
from jaxml._core.solve.driver import Iterate, StepContext
from jaxml._core.solve.status import Status, first_status
from jaxml.pca._direct import Spectrum, graded_eigh, least_variance
from jaxml.pca._objective import centred_moments, outside, times_covariance


def block_size(k: int) -> int:
    """Spare axes widen the gap that sets the rate."""
    return ladder.round_count(k + max(6, k // 5), 8)


class _State(NamedTuple):
    basis: Float[Array, "2b n"]  # the axes, then the last move
    images: Float[Array, "2b n"]  # their products with the covariance
    residuals: Float[Array, "b n"]
    settled: Array


@pytree
class LOBPCG:
    """Converged means that each axis v, of variance λ, has `‖Σv - λv‖ ≤ tol·λ`, or as near as rounding allows."""

    rows: Rows
    key: Array
    k: int = static()

    def start(self) -> tuple[Spectrum, _State]:
        rows, size = self.rows, block_size(self.k)
        mean, variances = centred_moments(rows)
        noise = sampling.normal(self.key, (3 * size, rows.n), rows.dtype)
        basis = orthonormal_rows(noise[size:])
        first = Spectrum(xp.zeros(self.k, rows.dtype), basis[: self.k], xp.sum(variances), mean, variances)
        return first, _State(basis, basis, noise[:size], FALSE)

    def step(self, at: Iterate, context: StepContext) -> Iterate:
        rows, k, (*_, mean, variances), (basis, images, residuals, settled) = self.rows, self.k, at.params, at.state
        # Images that are carried along keep the rounding of the large variances that they were once mixed with.
        renew = settled | (context.now == 0) | (context.now % 8 == 3)
        images = when(renew, lambda: times_covariance(basis, rows, mean), images)
        fresh = orthonormal_beyond(basis, residuals)
        values, basis, images, residuals = _best_in_span(
            (basis, fresh), (images, times_covariance(fresh, rows, mean)), np.int32(k)
        )

        # An axis is rounded in proportion to the variance of the columns that it is made of.
        values, spread, epsilon = values[:k], xp.sum(basis[:k] ** 2 * variances, axis=1), eps(rows.dtype)
        rounding = xp.minimum(16 * epsilon * xp.sqrt(spread) * xp.sqrt(values), 1e-2 * values)
        scale = context.tol * values + rounding + np.finfo(rows.dtype).tiny
        errors = xp.sum((residuals[:k] / scale[:, None]) ** 2, axis=1)
        # With fewer than k directions of any variance, the last values are noise, which the fit reports as 0.
        noise = least_variance(basis[:k], variances, rows.origin)
        error = xp.max(xp.where((values <= noise) & (context.now > 1), 0, errors))

        rest = xp.maximum(xp.sum(variances) - xp.sum(values), 0)
        spectrum = at.params._replace(values=values, axes=basis[:k], rest=rest)
        status = first_status(((error <= 1) & renew, Status.CONVERGED))
        return Iterate(spectrum, rest, status, _State(basis, images, residuals, error <= 1), error)


@compiled
def _best_in_span(bases: tuple[Array, Array], products: tuple[Array, Array], k: Array) -> tuple[Array, ...]:
    """The Rayleigh-Ritz step: the variances, and the next `basis`, `images` and `residuals`."""
    basis, images, size = xp.concatenate(bases), xp.concatenate(products), len(bases[1])
    values, turn = graded_eigh(row_products(basis, images), lambda values: values[k - 1])
    turn = xp.concatenate([turn[:size], orthonormal_beyond(turn[:size], xp.eye(size, 3 * size, dtype=basis.dtype))])
    basis, images = matmul(turn, basis), matmul(turn, images)
    return xp.maximum(values, 0), basis, images, outside(basis[:size], outside(basis[:size], images[:size]))
