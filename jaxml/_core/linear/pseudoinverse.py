"""The pseudo-inverse of the Hessian of least squares, from sums over rows.

A Cholesky factor of `XᵀX` squares the condition number. So while that is large, the rows are whitened by the factor
so far and their Gram matrix is taken again, which is as accurate as a QR factorisation (shifted CholeskyQR; Fukaya
and others, 2020). Columns that are dependent to within their own rounding count as collinear, whatever their units.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxml._core.data.rows import Rows
from jaxml._core.linear.objective import Linear
from jaxml._core.math.factors import eigh, orthonormal_rows, whitener
from jaxml._core.math.grams import gram, gram_blocks
from jaxml._core.math.linalg import diagonal, diagonal_matrix, eps, matmul, row_products, safe_divide
from jaxml._core.tracing import any_lane, pytree, select, when

_PASSES = 4


@pytree
class Pseudoinverse:
    """For the sums, not the means, of the cost. Parameters are by class.

    Attributes:
        factor: `F` such that `FᵀF` is the pseudo-inverse for the centred columns.
        null: orthonormal rows that span the null space, then rows of zeros.
        mean: the weighted mean of the rows; 0 without an intercept.
        per_weight: one over the total weight; 0 without an intercept.
        basis: for wide data, orthonormal rows that span those of X; `factor` and `null` act within them.
    """

    factor: Float[Array, "p p"]
    null: Float[Array, "p p"]
    mean: Float[Array, "n"]
    per_weight: Array
    basis: Float[Array, "p n"] | None = None

    def inward(self, coef: Float[Array, "1 n"]) -> Float[Array, "1 p"]:
        return coef if self.basis is None else row_products(coef, self.basis)

    def outward(self, coef: Float[Array, "1 p"]) -> Float[Array, "1 n"]:
        return coef if self.basis is None else matmul(coef, self.basis)

    def centred(self, grad: Linear) -> Float[Array, "1 n"]:
        return grad.coef - grad.intercept[:, None] * self.mean

    def at_same_mean_score(self, coef: Float[Array, "1 n"], mean_score: Array | float = 0.0) -> Linear:
        return Linear(coef, mean_score - matmul(coef, self.mean))

    def times(self, grad: Linear) -> Linear:
        coef = self.outward(matmul(row_products(self.inward(self.centred(grad)), self.factor), self.factor))
        return self.at_same_mean_score(coef, grad.intercept * self.per_weight)

    def beyond_the_rows(self, coef: Float[Array, "1 n"]) -> Float[Array, "1 n"]:
        """The part of `coef` outside `basis`."""
        return coef - self.outward(self.inward(coef))

    def unseen(self, coef: Float[Array, "1 n"]) -> Float[Array, "1 n"]:
        """The part of `coef` in the null space."""
        return self.outward(matmul(row_products(self.inward(coef), self.null), self.null))


def pseudoinverse(rows: Rows, l2: Array, fit_intercept: bool) -> tuple[Pseudoinverse, Linear]:
    """The pseudo-inverse for rows `(x, y, w)`, and the sums `Σ w·y·x` and `Σ w·y`."""
    rows = rows.densified()
    if rows.n <= rows.m:
        return _of_tall(rows, l2, fit_intercept, None)
    x, y, w = rows.whole()
    basis = orthonormal_rows(x)
    squares = matmul(w, x * x)
    noise = matmul(basis**2, _rounding(rows, squares) + (4 * eps(x.dtype)) ** 2 * squares)
    inner, _ = _of_tall(Rows((row_products(x, basis), y, w), rows.weight), l2, fit_intercept, noise)
    inverse = Pseudoinverse(inner.factor, inner.null, matmul(w, x) * inner.per_weight, inner.per_weight, basis)
    return inverse, Linear(matmul(w * y, x)[None], jnp.sum(w * y)[None])


def _rounding(rows: Rows, squares: Float[Array, "n"]) -> Float[Array, "n"]:
    """The sum of squares, in each column, that rounding could account for."""
    raw = squares if rows.origin is None else squares + rows.weight * rows.origin**2
    return jnp.minimum((2 * eps(rows.dtype)) ** 2 * raw, 1e-3 * squares)


def regular_inverse(rows: Rows, l2: Array, fit_intercept: bool) -> tuple[Pseudoinverse, Linear, Array, Array]:
    """As `pseudoinverse`, in one pass. Then the columns' sums of squares, and whether the Hessian is so far from
    singular that this is its inverse."""
    products, sums, pull = _moments(rows)
    per_weight, squares = fit_intercept / rows.weight, diagonal(products)
    mean, noise = sums * per_weight, _rounding(rows, squares)
    factor, accurate = _whitening(products - sums[:, None] * mean + diagonal_matrix(l2 + noise))
    regular = accurate & ~_is_noisy(factor, noise)
    return Pseudoinverse(factor, jnp.zeros_like(factor), mean, per_weight), pull, squares, regular


def _moments(rows: Rows) -> tuple[Array, Array, Linear]:
    def moments(x: Array, y: Array, w: Array) -> tuple[Array, Array, Linear]:
        return gram(x, w), matmul(w, x), Linear(matmul(w * y, x)[None], jnp.sum(w * y)[None])

    return rows.sum(moments, **gram_blocks(rows.n))


def _whitening(a: Array) -> tuple[Array, Array]:
    """The factor that whitens `a`, and whether it is accurate enough to be the last."""
    (update,), _ = whitener(a[None], eps(a.dtype))
    return update, eps(a.dtype) * jnp.sum(update**2 * diagonal(a)) < 0.02


def _is_noisy(factor: Array, noise: Array) -> Array:
    """Whether rounding could account for much of the curvature in some direction."""
    return jnp.sum((factor * jnp.sqrt(noise)) ** 2) > 0.01


def _of_tall(rows: Rows, l2: Array, fit_intercept: bool, noise: Array | None) -> tuple[Pseudoinverse, Linear]:
    n, epsilon = rows.n, eps(rows.dtype)
    identity, sizes = jnp.eye(n, dtype=rows.dtype), gram_blocks(n)
    products, sums, pull = _moments(rows)
    per_weight = fit_intercept / rows.weight
    mean = sums * per_weight
    squares = diagonal(products)
    own_columns, noise = noise is None, _rounding(rows, squares) if noise is None else noise
    varies = squares + noise > jnp.finfo(rows.dtype).tiny / epsilon**2
    noise = jnp.where(varies, noise, 1)

    def again(state: tuple[Any, ...]) -> tuple[Any, ...]:
        count, factor, done = state
        products = rows.sum(lambda x, y, w: gram(row_products(x - mean, factor), w), **sizes)
        update, last = _whitening(products + row_products(factor * (l2 + noise), factor))
        return count + 1, *select(done, (factor, done), (matmul(update, factor), last))

    first = _whitening(products - sums[:, None] * mean + identity * (l2 + noise))
    _, factor, _ = lax.while_loop(lambda s: (s[0] < _PASSES) & any_lane(~s[2]), again, (jnp.int32(1), *first))
    factor = jnp.where(varies, factor, 0)

    def of_least_norm() -> tuple[Array, Array]:
        kept, null = _split(factor, noise, own_columns)
        least = kept - matmul(row_products(kept, null), null)
        # Where the columns are only nearly dependent, the least norm can move the scores, or need coefficients whose
        # rounding does.
        probe = matmul(jnp.cos(jnp.arange(n, dtype=rows.dtype)), least - kept)
        harm = rows.sum(lambda x, y, w: jnp.sum(w * matmul(x - mean, probe) ** 2)) + jnp.sum(
            (least**2 - kept**2) * noise
        )
        return jnp.where(harm < 0.01, least, kept), null

    factor, null = when(_is_noisy(factor, noise), of_least_norm, (factor, 0 * identity))
    return Pseudoinverse(factor, null, mean, per_weight), pull


def _split(factor: Float[Array, "n n"], noise: Float[Array, "n"], own_columns: bool) -> tuple[Array, Array]:
    """Split off the directions whose curvature is mostly `noise`, and take that out of the others."""
    n, size = len(noise), jnp.sqrt(noise)
    shares, vectors = eigh(row_products(factor * noise, factor))
    directions, is_null = matmul(vectors, factor), (shares > 0.5)[:, None]
    kept = jnp.where(is_null, 0, directions * lax.rsqrt(1 - jnp.minimum(shares, 0.5))[:, None])

    # In units of each column's rounding, the projector is exactly 0 between columns that have no part in each
    # other's dependence. Its rounding errors there, in the columns' own units, could outweigh the true entries.
    scaled = jnp.where(is_null, directions * size * lax.rsqrt(jnp.maximum(shares, 0.5))[:, None], 0)
    projector = matmul(scaled.T, scaled)
    error = jnp.clip(4 * jnp.max(jnp.linalg.norm(kept * size, axis=0)), 8 * eps(noise.dtype), 1e-3)
    projector = jnp.where(jnp.abs(projector) < error * own_columns, 0, projector)
    count = jnp.sum(is_null)

    def add(state: tuple[Any, ...]) -> tuple[Any, ...]:
        i, rest, null = state
        z = rest[jnp.argmax(diagonal(rest))] * (i < count)
        row = z / size
        for _ in range(2):
            row = safe_divide(row, jnp.max(jnp.abs(row)))
            row -= matmul(matmul(null, row), null)
        rest -= safe_divide(z[:, None] * z, jnp.max(diagonal(rest)))
        return i + 1, rest, null.at[i].set(safe_divide(row, jnp.linalg.norm(row)))

    _, _, null = lax.while_loop(
        lambda s: any_lane(s[0] < count), add, (jnp.int32(0), projector, jnp.zeros((n, n), noise.dtype))
    )
    return kept, null
