"""A few principal axes of data that is large both ways, by LOBPCG (Knyazev, 2001).

The next axes are the best in the span of the present ones, their residuals, and their last move. All three are kept
orthonormal, which float32 needs.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxml._core.data.rows import Rows
from jaxml._core.math.factors import orthonormal_rows
from jaxml._core.math.linalg import eps, matmul, row_products, safe_sqrt
from jaxml._core.solve.driver import Iterate, StepContext
from jaxml._core.status import Status, first_status
from jaxml._core.tracing import pytree, static, when
from jaxml.pca._direct import Spectrum, graded_eigh
from jaxml.pca._objective import column_moments, outside, times_covariance


def block_size(k: int) -> int:
    """Spare axes widen the gap that sets the rate."""
    return k + max(8, k // 4)


class _Work(NamedTuple):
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

    def start(self) -> tuple[Spectrum, _Work]:
        rows, size = self.rows.stop_gradient(), block_size(self.k)
        mean, variances = column_moments(rows)
        noise = jax.random.normal(self.key, (3 * size, rows.n), rows.dtype)
        basis = orthonormal_rows(noise[size:])
        first = Spectrum(jnp.zeros(self.k, rows.dtype), basis[: self.k], jnp.sum(variances), mean, variances)
        return first, _Work(basis, basis, noise[:size], jnp.bool_(False))

    def step(self, at: Iterate, clock: StepContext) -> Iterate:
        rows, k, size, mean = self.rows.stop_gradient(), self.k, block_size(self.k), at.params.mean
        basis, images, residuals, settled = at.state
        # Images that are carried along keep the rounding of the large variances that they were once mixed with.
        renew = settled | (clock.now == 0) | (clock.now % 8 == 3)
        images = when(renew, lambda: times_covariance(basis, rows, mean), images)
        fresh = orthonormal_rows(jnp.concatenate([basis, residuals]))[2 * size :]
        basis, images = jnp.concatenate([basis, fresh]), jnp.concatenate([images, times_covariance(fresh, rows, mean)])

        values, turn = graded_eigh(row_products(basis, images), lambda values: values[k - 1])
        old = jnp.eye(size, 3 * size, dtype=rows.dtype)
        turn = jnp.concatenate([turn[:size], orthonormal_rows(jnp.concatenate([turn[:size], old]))[size:]])
        basis, images, values = matmul(turn, basis), matmul(turn, images), jnp.maximum(values[:k], 0)
        residuals = outside(basis[:size], outside(basis[:size], images[:size]))

        rounding = 16 * eps(rows.dtype) * (safe_sqrt(values[0]) * safe_sqrt(values) + 16 * eps(rows.dtype) * values[0])
        scale = clock.tol * values + rounding + jnp.finfo(rows.dtype).tiny
        met = jnp.all(jnp.sum((residuals[:k] / scale[:, None]) ** 2, axis=1) <= 1)
        rest = jnp.maximum(jnp.sum(at.params.variances) - jnp.sum(values), 0)
        spectrum = at.params._replace(values=values, axes=basis[:k], rest=rest)
        status = first_status((met & renew, Status.CONVERGED))
        return Iterate(spectrum, rest, status, _Work(basis, images, residuals, met))
