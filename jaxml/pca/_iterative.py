"""A few principal axes of data that is large both ways, by LOBPCG (Knyazev, 2001).

The next axes are the best in the span of the present ones, their residuals, and their last move. All three are kept
orthonormal, which float32 needs. A long table starts from the axes of a sample.
"""

import math
from typing import NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import FALSE, pytree, repeat, static, when
from jaxml._core.backend.factors import orthonormal_beyond, orthonormal_rows
from jaxml._core.backend.linalg import eps, matmul, row_products, safe_divide, squared_norms
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled
from jaxml._core.rows import ladder, sampling
from jaxml._core.rows.rows import Rows
from jaxml._core.solve.driver import Iterate, StepContext
from jaxml._core.solve.status import Status, first_status
from jaxml.pca._direct import Spectrum, graded_eigh, least_variance
from jaxml.pca._objective import outside, times_covariance

_SAMPLE_STEPS = 3


def sample_size(m: int, n: int, k: int) -> int:
    """How many rows the start is taken from, or 0 if they would be too many to save time."""
    count = max(m // 32, n, 32 * block_size(k))
    return count if 8 * count <= m else 0


def block_size(k: int) -> int:
    """Spare axes widen the gap that sets the rate."""
    return ladder.round_count(k + max(6, k // 5), 8)


class _State(NamedTuple):
    basis: Float[Array, "2b n"]  # the axes, then the last move
    images: Float[Array, "2b n"]  # their products with the covariance
    settled: Array
    is_graded: Array  # whether the variances differ so much that the images need renewing


@pytree
class LOBPCG:
    """Converged means that each axis v, of variance λ, has `‖Σv - λv‖ ≤ tol·λ`, or as near as rounding allows.
    It stops as `STALLED` once it expects to need more steps than its `patience`."""

    rows: Rows
    mean: Float[Array, "n"]
    variances: Float[Array, "n"]
    key: Array
    k: int = static()
    patience: float | None = static()

    def start(self) -> tuple[Spectrum, _State]:
        rows, mean, variances, size = self.rows, self.mean, self.variances, block_size(self.k)
        basis = sampling.normal(self.key, (2 * size, rows.n), rows.dtype)
        if (count := sample_size(rows.m, rows.n, self.k)) and not rows.is_sparse:
            # The noise keeps some of each direction that the sample lacks.
            basis = _axes_of_sample(rows, count, mean, basis) + basis * (0.03 / math.sqrt(rows.n))
        basis = orthonormal_rows(basis)
        first = Spectrum(xp.zeros(self.k, rows.dtype), basis[: self.k], xp.sum(variances), mean, variances)
        return first, _State(basis, basis, FALSE, FALSE)

    def step(self, at: Iterate, context: StepContext) -> Iterate:
        rows, k, (*_, mean, variances), (basis, images, settled, is_graded) = self.rows, self.k, at.params, at.state
        # Images that are carried along keep the rounding of the large variances that they were once mixed with.
        renew = (context.now == 0) | (is_graded & (settled | (context.now % 8 == 3))) | (context.now % 32 == 31)
        images = when(renew, lambda: times_covariance(basis, rows, mean), images)
        fresh = orthonormal_beyond(basis, _residuals(basis, images, len(basis) // 2))
        values, basis, images = _best_in_span(
            (basis, fresh), (images, times_covariance(fresh, rows, mean)), np.int32(k)
        )

        # An axis is rounded in proportion to the variance of the columns that it is made of.
        gap = 1 - safe_divide(values[len(basis) // 2], values[k - 1])
        values, spread, epsilon = values[:k], xp.sum(basis[:k] ** 2 * variances, axis=1), eps(rows.dtype)
        rounding = xp.minimum(16 * epsilon * xp.sqrt(spread) * xp.sqrt(values), 1e-2 * values)
        scale = context.tol * values + rounding + np.finfo(rows.dtype).tiny
        errors = xp.sum((_residuals(basis, images, k) / scale[:, None]) ** 2, axis=1)
        # With fewer than k directions of any variance, the last values are noise, which the fit reports as 0.
        noise = least_variance(basis[:k], variances, rows.origin)
        error = xp.max(xp.where((values <= noise) & (context.now > 1), 0, errors))

        rest = xp.maximum(xp.sum(variances) - xp.sum(values), 0)
        spectrum = at.params._replace(values=values, axes=basis[:k], rest=rest)
        is_graded = 8 * epsilon * values[0] > context.tol * values[-1]
        cases = [((error <= 1) & (renew | ~is_graded), Status.CONVERGED)]
        if self.patience is not None:  # a step cuts the squared residual by about exp(-4·√gap)
            is_slow = (xp.log(error) > 4 * xp.sqrt(gap) * self.patience) | (context.now > 2 * self.patience)
            cases += [(is_slow & (context.tol > 0) & (context.now > 0), Status.STALLED)]
        status = first_status(*cases)
        return Iterate(spectrum, rest, status, _State(basis, images, error <= 1, is_graded), error)


def _axes_of_sample(rows: Rows, count: int, mean: Array, basis: Array) -> Array:
    """By subspace iteration. Rows are drawn by their share of the variance, so a few far ones are not missed."""
    sample = rows.sample(count, rows.map(_share_of_variance, mean, blas=True))
    return repeat(_SAMPLE_STEPS, lambda basis: orthonormal_rows(times_covariance(basis, sample, mean)), basis)


def _share_of_variance(mean: Array, x: Array, w: Array) -> Array:
    return w * (abs(squared_norms(x) - 2 * matmul(x, mean) + xp.sum(mean**2)) + np.finfo(w.dtype).tiny ** 0.5)


def _residuals(basis: Array, images: Array, count: int) -> Array:
    """Of the first `count` axes: the part of their images that is outside the span of all the axes."""
    axes = basis[: len(basis) // 2]
    return outside(axes, outside(axes, images[:count]))


@compiled
def _best_in_span(bases: tuple[Array, Array], products: tuple[Array, Array], k: Array) -> tuple[Array, ...]:
    """The Rayleigh-Ritz step: the variances, and the next `basis` and `images`."""
    basis, images, size = xp.concatenate(bases), xp.concatenate(products), len(bases[1])
    values, turn = graded_eigh(row_products(basis, images), lambda values: values[k - 1])
    turn = xp.concatenate([turn[:size], orthonormal_beyond(turn[:size], xp.eye(size, 3 * size, dtype=basis.dtype))])
    basis, images = matmul(turn, basis), matmul(turn, images)
    return xp.maximum(values, 0), basis, images
