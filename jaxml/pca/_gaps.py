"""PCA of the observed cells, as probabilistic PCA (Tipping and Bishop, 1999).

A row is `mean + z @ loadings` plus noise of one variance, where z is standard normal. With no gaps, the likelihood is
greatest at the usual principal axes. With gaps, plain least squares would give wild values to a row that has few
cells, and here such a row stays near the mean. The method is EM, with the mean and covariance of z as extra parameters
(Liu, Rubin and Wu, 1998), without which it is slow when the noise is small.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import pytree, repeat, static, stop_gradient
from jaxml._core.backend.factors import eigh, orthonormal_rows, whitener
from jaxml._core.backend.linalg import (
    appended,
    diagonal,
    eps,
    matmul,
    matvec,
    row_products,
    safe_divide,
    safe_sqrt,
    squared_norms,
)
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled, kernel
from jaxml._core.math import moments
from jaxml._core.math.moments import Gaps, without_gaps
from jaxml._core.rows import sampling
from jaxml._core.rows.rows import Rows
from jaxml._core.solve.driver import Iterate, StepContext
from jaxml._core.solve.implicit import at_fixed_point
from jaxml._core.solve.status import Status, first_status
from jaxml.pca._direct import graded_eigh


class Factors(NamedTuple):
    """`mean` is seen from the rows' origin."""

    loadings: Float[Array, "k n"]
    mean: Float[Array, "n"]
    noise: Array


def width(n: int, k: int) -> int:
    return 3 * n + 4 * (k + 1) ** 2


def centred(rows: Rows, center: bool) -> Any:
    if not center:
        return rows
    return rows.with_origin(_means(rows))


@compiled
def _means(rows: Rows) -> Array:
    return moments.estimate(stop_gradient(rows), 1, "diag", gaps=Gaps()).means[0]


def _outer(a: Float[Array, "m k"]) -> Float[Array, "m k k"]:
    return a[:, :, None] * a[:, None, :]


def _inverse(a: Float[Array, "g k k"]) -> Float[Array, "g k k"]:
    factor = whitener(a)[0]
    return matmul(factor.mT, factor)


def _posterior(factors: Factors, x: Array) -> tuple[Array, Array, Array, Array]:
    """For each row, the mean and the covariance of z, the deviations from `mean`, and which cells are observed."""
    (d, seen), loadings, k = without_gaps(x - factors.mean), factors.loadings, len(factors.loadings)
    grams = matmul(seen, _outer(loadings.T).reshape(-1, k * k)).reshape(-1, k, k)
    # The second term is the rounding of the first, which matters if the noise is smaller still.
    inverse = _inverse(grams + (factors.noise + 4 * eps(x.dtype) * squared_norms(loadings)) * xp.eye(k, dtype=x.dtype))
    z = matvec(inverse, row_products(d, loadings))
    z = z + matvec(inverse, row_products(d - seen * matmul(z, loadings), loadings) - factors.noise * z)
    return z, factors.noise * inverse, d, seen


@kernel
def _sums(factors: Factors, x: Array, w: Array) -> tuple[Array, ...]:
    """With a 1 after each z, for the mean. The first three are over the rows that observe each column."""
    z, cov, d, seen = _posterior(factors, x)
    residuals, counts = d - seen * matmul(z, factors.loadings), (w[:, None] * seen).T
    z = appended(z, 1)
    each = _outer(z).reshape(len(z), -1), cov.reshape(len(z), -1)
    of_columns = *(matmul(counts, a) for a in each), matmul(residuals.T * w, z)
    return *of_columns, *(matmul(w, a) for a in each), xp.sum(w * squared_norms(residuals))


def _em_step(factors: Factors, rows: Rows) -> tuple[Factors, Array]:
    """The next factors, and the mean squared residual of these."""
    (k, n), old, dtype = factors.loadings.shape, factors.loadings.T, rows.dtype
    outer, cov, products, all_outer, all_cov, squares = rows.sum(_sums, factors, width=width(n, k), at_least=64)
    outer, cov, all_outer = outer.reshape(n, k + 1, k + 1), cov.reshape(n, k, k), all_outer.reshape(k + 1, k + 1)
    free = np.append(np.ones(k), rows.origin is not None).astype(dtype)

    # Each column's regression on z, solved for its change, which keeps the digits of a small residual.
    pull, count = matvec(cov, old), outer[:, k, k]
    normal = (outer + xp.pad(cov, [(0, 0), (0, 1), (0, 1)])) * free * free[:, None]
    normal = normal + (diagonal(normal) == 0)[:, :, None] * xp.eye(k + 1, dtype=dtype)
    rhs = (products - xp.pad(pull, [(0, 0), (0, 1)])) * free
    change = matvec(_inverse(normal), rhs)
    noise = safe_divide(squares + xp.sum(old * pull) - xp.sum(change * rhs), xp.sum(count))
    loadings, mean = (old + change[:, :k]).T * (count > 0), factors.mean + change[:, k]

    shift = all_outer[k, :k] / rows.weight * free[k]
    spread = (all_outer[:k, :k] + all_cov.reshape(k, k)) / rows.weight - shift[:, None] * shift
    root = matmul(whitener(spread[None])[0][0], spread)  # the transpose of its Cholesky factor
    floor = (4 * eps(dtype)) ** 2 * xp.sum(old**2) / n + math.sqrt(np.finfo(dtype).tiny)
    # With every axis kept, any noise below the least variance gives the same model.
    noise = xp.maximum(noise if k < n else xp.min(squared_norms(factors.loadings)) / 100, floor)
    return Factors(matmul(root, loadings), mean + matmul(shift, loadings), noise), squares / rows.weight


@pytree
class EM:
    """Converged means that a step changes the fitted cells by at most `tol` times the noise, or by their rounding."""

    rows: Rows
    key: Array
    k: int = static()

    def start(self) -> tuple[Factors, None]:
        """From the leading axes of the table with 0 in its gaps, found roughly by subspace iteration."""
        rows, k, size = self.rows, self.k, min(self.k + 10, self.rows.n)

        def times(vectors: Array) -> Array:
            return rows.sum(_filled_product, vectors, width=size) / rows.weight

        first = orthonormal_rows(sampling.normal(self.key, (size, rows.n), rows.dtype))
        basis = repeat(8 * (size < rows.n), lambda basis: orthonormal_rows(times(basis)), first)
        values, turn = eigh(row_products(basis, times(basis)))
        total, tiny = rows.sum(_filled_squares) / rows.weight, math.sqrt(np.finfo(rows.dtype).tiny)
        least = eps(rows.dtype) * total + tiny
        noise = xp.maximum((total - xp.sum(values[:k])) / max(rows.n - k, 1), least)
        sizes = xp.sqrt(xp.maximum(values[:k] - noise, noise / 1000))
        return Factors(sizes[:, None] * matmul(turn[:k], basis), 0 * basis[0], noise), None

    def step(self, at: Iterate, context: StepContext) -> Iterate:
        old: Factors = at.params
        new, cost = _em_step(old, self.rows)
        new = new._replace(loadings=_aligned(new.loadings, old.loadings))
        moved = xp.sum((new.loadings - old.loadings) ** 2) + xp.sum((new.mean - old.mean) ** 2)
        moved = moved + self.rows.n * (xp.sqrt(new.noise) - xp.sqrt(old.noise)) ** 2
        rounding = (16 * eps(cost.dtype)) ** 2 * xp.sum(new.loadings**2)
        noise = new.noise * (100 if self.k == self.rows.n else 1)
        error = moved / (context.tol**2 * self.rows.n * noise + rounding + np.finfo(cost.dtype).tiny)
        new = new._replace(loadings=matmul(_turn(new.loadings)[1], new.loadings))
        return Iterate(new, cost, first_status((error <= 1, Status.CONVERGED)), None, error)


def _filled_product(vectors: Array, x: Array, w: Array) -> Array:
    d = without_gaps(x)[0]
    return matmul(row_products(vectors, d) * w, d)


def _filled_squares(x: Array, w: Array) -> Array:
    return xp.sum(w * squared_norms(without_gaps(x)[0]))


def _turn(loadings: Array) -> tuple[Array, Array]:
    """The rotation that makes the loadings orthogonal, after their squared lengths."""
    return graded_eigh(row_products(loadings, loadings), lambda values: values[-1])


def _aligned(loadings: Array, reference: Array) -> Array:
    """Any rotation of the loadings gives the same model. This is the one whose products with `reference` are
    triangular, which near that reference is near the identity."""
    products = row_products(loadings, reference)
    grams = matmul(products.T, products)
    is_null = (diagonal(grams) == 0) * xp.eye(len(grams), dtype=grams.dtype)
    return matmul(row_products(whitener((grams + is_null)[None])[0][0], products + is_null), loadings)


def with_gradients(factors: Factors, rows: Rows) -> Factors:
    def step(factors: Factors, given: tuple[Rows, Array]) -> Factors:
        new = _em_step(factors, given[0])[0]
        return new._replace(loadings=_aligned(new.loadings, given[1]))

    return at_fixed_point(factors, step, (rows, stop_gradient(factors.loadings)))


def principal_axes(factors: Factors) -> tuple[Float[Array, "k"], Float[Array, "k n"]]:
    """The variances and the axes of orthogonal loadings, with the derivatives of an eigendecomposition."""
    loadings = factors.loadings
    grams = row_products(loadings, loadings)
    squares = diagonal(grams)
    change, fixed = grams - stop_gradient(grams), stop_gradient(squares)
    loadings = loadings + matmul(safe_divide(change, fixed[:, None] - fixed), loadings)
    axes = safe_divide(loadings, safe_sqrt(squares)[:, None])
    return squares + factors.noise, axes


def coordinates(axes: Array, mean: Array, values: Array, noise: Array, x: Array, w: Array) -> Array:
    """Those of each row, once its gaps are filled with their expected values."""
    loadings = axes * safe_sqrt(values - noise)[:, None]
    z, _, d, seen = _posterior(Factors(loadings, mean, noise), x)
    return row_products(d + (1 - seen) * matmul(z, loadings), axes)


@kernel
def error(axes: Array, mean: Array, values: Array, noise: Array, x: Array, w: Array) -> Array:
    fitted = matmul(coordinates(axes, mean, values, noise, x, w), axes)
    return xp.sum(w * squared_norms(without_gaps(x - mean - fitted)[0]))
