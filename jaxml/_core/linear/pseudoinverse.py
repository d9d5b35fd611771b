"""The pseudo-inverse of the Hessian of least squares, from sums over rows.

A Cholesky factor of `XᵀX` squares the condition number. So while that is large, the rows are whitened by the factor
so far and their Gram matrix is taken again, which is as accurate as a QR factorisation (shifted CholeskyQR; Fukaya
and others, 2020). `rank` deals with columns that are dependent to within their rounding.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend import platform
from jaxml._core.backend.control import any_lane, pytree, select, when, while_loop
from jaxml._core.backend.factors import orthonormal_rows, whitener
from jaxml._core.backend.grams import gram, gram_blocks
from jaxml._core.backend.linalg import (
    diagonal,
    diagonal_matrix,
    eps,
    matmul,
    matvec,
    row_products,
    squared_norms,
    vecmat,
)
from jaxml._core.backend.namespace import xp
from jaxml._core.data.blocks import AnyRows
from jaxml._core.data.ladder import round_up
from jaxml._core.data.sampling import random_bits
from jaxml._core.host import compiled_if_large, compiled_if_traced
from jaxml._core.linear import rank
from jaxml._core.linear.family import Family
from jaxml._core.linear.objective import pack, residual_sum, unpack

_PASSES = 4


@pytree
class Pseudoinverse:
    """For the sums, not the means, of the cost.

    Attributes:
        factor: `F` such that `FᵀF` is the pseudo-inverse for the centred columns.
        null: the orthogonal projector on the null space, or `None` if there is known to be none.
        mean: the weighted mean of the rows; 0 without an intercept.
        per_weight: one over the total weight; 0 without an intercept.
        basis: for wide data, orthonormal rows that span the centred ones of X, then rows of zeros; `factor`
            and `null` act within them.
    """

    factor: Float[Array, "p p"]
    null: Float[Array, "p p"] | None
    mean: Float[Array, "n"]
    per_weight: Array
    basis: Float[Array, "p n"] | None = None

    def to_basis(self, coef: Float[Array, "1 n"]) -> Float[Array, "1 p"]:
        return coef if self.basis is None else row_products(coef, self.basis)

    def from_basis(self, coef: Float[Array, "1 p"]) -> Float[Array, "1 n"]:
        return coef if self.basis is None else matmul(coef, self.basis)

    def centred(self, grad: Float[Array, "1 n+1"]) -> Float[Array, "1 n"]:
        coef, intercept = unpack(grad)
        return coef - intercept[:, None] * self.mean

    def with_mean_score(self, coef: Float[Array, "1 n"], mean_score: Array | float = 0.0) -> Float[Array, "1 n+1"]:
        return pack(coef, mean_score - (coef * self.mean).sum(axis=1))

    @compiled_if_large
    def times(self, grad: Float[Array, "1 n+1"]) -> Float[Array, "1 n+1"]:
        coef = vecmat(matvec(self.factor, self.to_basis(self.centred(grad))), self.factor)
        return self.with_mean_score(self.from_basis(coef), grad[:, -1] * self.per_weight)

    def outside_basis(self, coef: Float[Array, "1 n"]) -> Float[Array, "1 n"]:
        return coef - self.from_basis(self.to_basis(coef))


class Moments(NamedTuple):
    """Weighted sums over the rows: of `x xᵀ`, of `x`, of `y·(x, 1)` and of `y²`."""

    products: Float[Array, "n n"]
    sums: Float[Array, "n"]
    rhs: Float[Array, "1 n+1"]
    label_squares: Array


def moments(rows: Any, family: Family) -> Moments:
    return rows.sum(_moments, family, **gram_blocks(rows.n))


@compiled_if_traced
def _moments(family: Family, x: Array, y: Array, w: Array) -> Moments:
    y = family.labels(y)
    return Moments(gram(x, w), matmul(w, x), residual_sum((w * y)[None], x), xp.sum(w * y * y))


def regular_inverse(rows: AnyRows, found: Moments, l2: Array, fit_intercept: bool) -> tuple[Pseudoinverse, Array]:
    """The inverse from one factorisation, and whether the Hessian is so far from singular that it is accurate."""
    per_weight, noise = fit_intercept / rows.weight, rank.rounding(rows, diagonal(found.products))
    factor, accurate = _first_factor(found, per_weight, l2 + noise.total)
    regular = accurate & (diagonal(factor) > 0).all() & ~noise.matters(factor)
    return Pseudoinverse(factor, None, found.sums * per_weight, per_weight), regular


class Factorised(NamedTuple):
    """Least squares, ready to be solved.

    Attributes:
        for_steps: `inverse`, without the directions that only a weak `l2` curves. The minimum has no part in them.
        rhs: the right-hand side `Σ w·y·(x, 1)`.
        lost: whether rounding has lost a direction that the fit needs.
        has_null_space: whether columns were found to be dependent, which the labels have a say in.
    """

    inverse: Pseudoinverse
    for_steps: Pseudoinverse
    rhs: Float[Array, "1 n+1"]
    lost: Array
    has_null_space: Array


def factorise(rows: AnyRows, family: Family, l2: Array, fit_intercept: bool) -> Factorised:
    rows, per_weight = rows.densified(), fit_intercept / rows.weight
    tall: Any = rows
    if rows.n <= rows.m:
        found = moments(rows, family)
        basis, sums, squares, rhs = None, found.sums, diagonal(found.products), found.rhs
        noise = rank.rounding(rows, squares)
    else:
        x, y, w = _padded(rows.whole())
        basis, projected, sums, squares, rhs = _row_space(family, x, y, w, fit_intercept)
        found = moments(tall := _OneBlock((projected, y, w), len(basis)), family)
        noise = rank.rounding(rows, squares).in_basis(basis, squares, diagonal(found.products))
    mean, m, zeros = sums * per_weight, np.float32(rows.m), xp.zeros_like(found.products)

    def inverse(factor: Array, null: Array | None = None) -> Pseudoinverse:
        return Pseudoinverse(factor, null, mean, per_weight, basis)

    def reduced(l2: Array) -> rank.Reduced:
        factor, white_rhs = _accurate_factor(tall, family, found, per_weight, l2 + noise.total)
        labels = rank.Labels(white_rhs, found.label_squares - found.rhs[0, -1] ** 2 * per_weight, m)
        regular = rank.Reduced(factor, zeros)
        return when(noise.matters(factor), lambda: rank.reduce(rows, inverse(factor), noise, labels), regular)

    def is_too_weak(factor: Array) -> Array:
        return rank.is_too_weak(l2, factor, basis, squares, m)

    (factor, null, lost, _), plain, restricts = _with_and_without_penalty(reduced, l2, is_too_weak, zeros)
    for_steps = when(restricts, lambda: rank.with_least_penalty(factor, plain.null, l2), factor)
    return Factorised(inverse(factor, null), inverse(for_steps), rhs, lost, restricts | xp.any(null != 0))


def _with_and_without_penalty(
    reduced: Callable[[Array], rank.Reduced], l2: Array, is_too_weak: Callable[[Array], Array], zeros: Array
) -> tuple[rank.Reduced, rank.Reduced, Array]:
    """`reduced(l2)`. Then, since a penalty hides the rows' null space, `reduced(0)` if `l2` is too weak, and whether
    that found a null space. As a loop, the two are compiled once."""

    def next_round(state: tuple[Any, ...]) -> tuple[Any, ...]:
        count, penalised, _, _ = state
        last = reduced(l2 * (count == 0))
        penalised = select(count == 0, last, penalised)
        is_weak = is_too_weak(penalised.factor)
        if l2.ndim:  # the least norm is then not the least penalty
            is_weak |= penalised.is_least_norm & xp.any(l2 > 0)
        return count + 1, penalised, last, is_weak

    first = np.int32(0), rank.Reduced(zeros, zeros), rank.Reduced(zeros, zeros), np.True_
    _, penalised, plain, is_weak = while_loop(lambda state: (state[0] < 2) & any_lane(state[3]), next_round, first)
    return penalised, plain, is_weak & plain.is_least_norm & ~plain.lost


class _OneBlock(NamedTuple):
    block: tuple[Array, ...]
    n: int

    def sum(self, function: Callable[..., Any], *arguments: Any, **sizes: int) -> Any:
        return _of_block(function, *arguments, *self.block)


@compiled_if_large
def _of_block(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def _padded(block: tuple[Array, ...]) -> tuple[Array, ...]:
    """Concrete rows, padded with rows of zeros up to a size from the ladder, so that a new size seldom compiles. They
    stay as they are if NumPy will factorise them, or if the padded rows would be as many as the columns."""
    m, n = block[0].shape
    if not xp.on_host or m * n <= platform.current().update_on_host or round_up(m, 64) >= n:
        return block
    return tuple(xp.pad(a, [(0, round_up(m, 64) - m)] + [(0, 0)] * (a.ndim - 1)) for a in block)


@compiled_if_large
def _row_space(family: Family, x: Array, y: Array, w: Array, fit_intercept: bool) -> tuple[Array, ...]:
    """A basis of the rows and the centred rows in it. Then the sums of `x` and of `x²`, and the right-hand side."""
    squares = matmul(w, x * x)
    # QR keeps the digits of small columns only if the large ones come first (Cox and Higham, 1998).
    order = xp.argsort(-squares)
    spanning, is_needed = _spanning_rows(x, w, fit_intercept)
    basis = orthonormal_rows(spanning[:, order])[:, xp.argsort(order)] * is_needed
    sums = matmul(w, x)
    projected = row_products(x - sums * (fit_intercept / xp.sum(w)), basis)
    return basis, projected, sums, squares, residual_sum((w * family.labels(y))[None], x)


def _spanning_rows(x: Array, w: Array, fit_intercept: bool) -> tuple[Array, Array]:
    """Rows whose first few span the centred rows with weight, and a mask of those few. Along any other direction only
    `l2` curves the cost, and a weak one would turn rounding into large coefficients."""
    is_needed = (w > 0) & ~_repeats(x, w > 0)
    if fit_intercept:  # differences from one row span the same space as those from the mean, and are one fewer
        pivot = xp.argmin(xp.where(is_needed, squared_norms(x), np.inf))
        is_needed &= xp.arange(len(x)) != pivot
        x = x - is_needed[:, None] * x[pivot]
    order = xp.argsort(~is_needed, stable=True)
    return x[order], is_needed[order, None]


def _repeats(x: Array, counts: Array) -> Array:
    """Which rows equal an earlier one that `counts`. A hash of its bits finds that row."""
    bits = xp.where(x == 0, 0, x).view(np.uint32)  # -0.0 is 0
    hashes = xp.sum((bits ^ (bits >> 16)) * (random_bits(xp.zeros(1, np.uint32), bits.shape[1:]) | 1), 1, np.uint32)
    first = xp.argmax((hashes[:, None] == hashes) & counts, axis=1)
    return (first < xp.arange(len(x))) & xp.all(x == x[first], axis=1)


def _accurate_factor(rows: Any, family: Family, found: Moments, per_weight: Array, ridge: Array) -> tuple[Array, Array]:
    """The factor `F`, and the centred right-hand side `F·Σ w·y·x`, which the whitened rows give more accurately."""
    mean, mean_label = found.sums * per_weight, found.rhs[0, -1] * per_weight

    def again(state: tuple[Any, ...]) -> tuple[Any, ...]:
        count, factor, _, done = state
        sums = rows.sum(_whitened_moments, family, mean, mean_label, factor, **gram_blocks(rows.n))
        return count + 1, *select(done, state[1:], _next_factor(sums, per_weight, factor, ridge))

    factor, accurate = _first_factor(found, per_weight, ridge)
    first = np.int32(1), factor, xp.sum(factor * (found.rhs[0, :-1] - found.sums * mean_label), axis=1), accurate
    return while_loop(lambda state: (state[0] < _PASSES) & any_lane(~state[3]), again, first)[1:3]


@compiled_if_large
def _first_factor(found: Moments, per_weight: Array, ridge: Array) -> tuple[Array, Array]:
    """A column with no variation and no penalty gets a factor of 0, and so a coefficient of 0."""
    centred = found.products - found.sums[:, None] * (found.sums * per_weight)
    curved = diagonal(found.products) + ridge > np.finfo(ridge.dtype).tiny / eps(ridge.dtype) ** 2
    factor, accurate = _inverse_cholesky(centred + diagonal_matrix(xp.where(curved, ridge, 1)))
    return xp.where(curved, factor, 0), accurate


@compiled_if_traced
def _whitened_moments(
    family: Family, mean: Array, mean_label: Array, factor: Array, x: Array, y: Array, w: Array
) -> tuple[Array, Array, Array]:
    white = row_products(x - mean, factor)
    return gram(white, w), matmul(w, white), matmul(w * (family.labels(y) - mean_label), white)


@compiled_if_large
def _next_factor(
    found: tuple[Array, ...], per_weight: Array, factor: Array, ridge: Array
) -> tuple[Array, Array, Array]:
    products, sums, rhs = found
    # The mean's own rounding would pass for one more direction, so the whitened rows are centred again.
    whitened = products - sums[:, None] * (sums * per_weight) + row_products(factor * ridge, factor)
    update, accurate = _inverse_cholesky(whitened + diagonal_matrix((diagonal(whitened) == 0).astype(ridge.dtype)))
    return matmul(update, factor), matvec(update, rhs), accurate


def _inverse_cholesky(a: Array) -> tuple[Array, Array]:
    """The factor that whitens `a`, and whether it is accurate enough to be the last."""
    (factor,), (ridge,) = whitener(a[None], eps(a.dtype))
    errors = ridge * xp.sum(factor**2 * diagonal(a), axis=1)
    # Rounding in long sums of repeated values adds up to many eps, and can make a dependent column look independent.
    return factor, (xp.sum(errors) < 0.02) & (xp.max(errors) < 0.002)
