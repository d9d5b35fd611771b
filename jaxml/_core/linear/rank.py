"""The factor of least squares: a whitening basis of the rows and the penalty, with its null vectors marked.

A penalty hides the rows' null space. So unless the first round is accurate, the rows are whitened on their own until
their null vectors show, and only then with the penalty.
"""

import enum
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from jaxml._core.backend.control import any_lane, first_true, select, while_loop
from jaxml._core.backend.factors import whitener
from jaxml._core.backend.grams import gram, gram_blocks
from jaxml._core.backend.linalg import (
    diagonal,
    diagonal_matrix,
    eps,
    matmul,
    matvec,
    row_products,
    take,
    thin_matmul,
    thin_products,
    vecmat,
)
from jaxml._core.backend.namespace import xp
from jaxml._core.linear.columns import few_rows, sum_of_squares
from jaxml._core.linear.objective import scores_at
from jaxml._core.linear.whitening import Rounding, first_basis, least_shift, products_of, refined, without_errors
from jaxml._core.rows.rows import Rows

MOST_ROUNDS = 10
WEAK = 1e4  # the ratio of the columns' squares to the penalty, from which rounding shows among dependent columns
_DOUBTFUL = 1e-3  # rounding's share of the rows' variation in a direction, from which it may be a null vector


class Phase(enum.IntEnum):
    FIRST, UNPENALISED, PENALISED, SETTLED = range(4)


class Factor(NamedTuple):
    """Once it is settled, `basisᵀ basis` is the inverse of `Σ w·(x, 1)(x, 1)ᵀ` plus the penalty.

    Attributes:
        noise_ratios: for each direction, what rounding could account for over how much the rows vary. It is above 1
            for a null vector, and 0 for a direction that is kept whatever its size.
        shift: for the next round.
    """

    basis: Float[Array, "s s"]
    noise_ratios: Float[Array, "s"]
    phase: Array
    shift: Array

    @property
    def is_null(self) -> Bool[Array, "s"]:
        return self.noise_ratios > 1

    @property
    def is_settled(self) -> Array:
        return self.phase == Phase.SETTLED.value

    def solve(self, grad: Float[Array, "C s"], among: Array) -> Float[Array, "C s"]:
        """The inverse times `grad`, `among` some of the directions."""
        return thin_matmul(xp.where(among, thin_products(grad, self.basis), 0), self.basis)


class Design(NamedTuple):
    """Dense rows, with their rounding, the penalty of each parameter, and its `Rounding.metric`."""

    rows: Rows
    noise: Rounding
    l2: Float[Array, "s"]
    metric: Float[Array, "s"]

    def next_round(self, factor: Factor) -> Factor:
        basis, before, phase, shift = factor
        noise, size = self.noise, len(basis)
        products = self.rows.sum(_whitened_products, basis, **gram_blocks(size))
        parts = basis * basis
        sizes = xp.stack([noise.total, noise.squares - WEAK * self.l2, xp.ones_like(noise.total)])
        rounding, excess, length = matvec(parts[None], sizes)
        # An empty column varies by exactly 0, and so does a direction of zeros, which is no null vector.
        ratios = xp.where(diagonal(products) > 0, rounding / diagonal(products), xp.where(length > 0, np.inf, 1))
        ratios = xp.where((phase == Phase.PENALISED.value) | (before == 0), before, xp.maximum(ratios, 1e-30))
        is_unpenalised = phase == Phase.UNPENALISED.value
        ratios = xp.where(is_unpenalised | (excess >= 0), ratios, xp.minimum(ratios, _DOUBTFUL / 2))

        # The rows are whitened by now, so what is left of the other directions in a null vector is easily taken out.
        is_known = (ratios > 1) & (phase == Phase.PENALISED.value)
        basis = basis - matmul(xp.where(is_known[:, None] & (ratios <= 1), products, 0), basis)
        # With its rounding for a metric, a direction sheds the null vectors that would make it look like one.
        metric = xp.where(is_unpenalised, 1e-3 * noise.total, self.metric)
        basis = without_errors(basis, is_known, rounding, noise)
        # Null vectors go first, so that they take in no other direction, and still change no score.
        order = xp.argsort(~is_known, stable=True)
        basis, products, ratios = take(basis, order), take(take(products, order).T, order), take(ratios, order)
        new, errors = refined(basis, products, ratios > 1, row_products(basis * metric, basis), shift)

        is_first = phase == Phase.FIRST.value
        may_be_null = (excess >= 0) & (ratios < np.inf) & (ratios * errors > 0.01 * shift)
        worst = xp.max(errors + (is_first & may_be_null).astype(errors.dtype))
        has_failed = ~xp.isfinite(worst)
        # A null vector shows only once little of the other directions is left in it.
        is_done = worst < xp.where(is_unpenalised, 4 * shift, 0.01)
        later = first_true([(is_first & is_done, Phase.SETTLED.value), (is_first | is_done, phase + 1)], phase)
        return Factor(select(has_failed, basis, new), ratios, later, xp.where(has_failed, 16 * shift, shift))


def _whitened_products(basis: Array, x: Array, *vectors: Array) -> Array:
    return gram(scores_at(basis, x).T, vectors[-1])


def is_cheap(rows: Rows) -> bool:
    """Whether a Gram matrix takes less time than a way to avoid it takes to compile."""
    return rows.m * (rows.n + 1) ** 2 <= 2**24


def start(
    rows: Rows, l2: Float[Array, "s"], fit_intercept: bool, noise: Rounding | None = None
) -> tuple[Design, Factor]:
    """The first factor. Of a large table, it comes from the plain Gram matrix, and is mostly settled already. `noise`
    is by default that of the rows' own columns."""
    size, dtype = rows.n + 1, rows.dtype
    products = None if is_cheap(rows) else rows.sum(products_of, **gram_blocks(rows.n))
    if noise is None:
        squares = rows.sum(sum_of_squares, blas=True) if products is None else diagonal(products)[:-1]
        noise = Rounding.of(squares, rows.origin, rows.weight, rows.m)
    design, basis = Design(rows, noise, l2, noise.metric(l2)), first_basis(rows.origin, noise.squares, fit_intercept)
    factor = Factor(
        basis,
        xp.full(size, _DOUBTFUL / 2, dtype),
        first_true([], Phase.FIRST.value),
        xp.asarray(least_shift(size, dtype), dtype),
    )
    if products is None:
        return design, factor
    is_free = (np.arange(size) < rows.n) | fit_intercept
    matrix = xp.where(is_free[:, None] & is_free, products, 0) + diagonal_matrix(
        xp.where(is_free, design.metric + noise.total, 1)
    )
    (found,), (shift,) = whitener(matrix[None], eps(dtype))
    errors, shares = matvec((found * found)[None], xp.stack([shift * diagonal(matrix), noise.total]))
    # Rounding in long sums of repeated values adds up to many eps, and can make a dependent column look independent.
    is_regular = (xp.sum(errors) < 0.1) & (xp.max(errors) < 0.002) & (xp.sum(shares) < _DOUBTFUL)
    is_usable = xp.isfinite(xp.sum(errors))
    if rows.origin is not None and not fit_intercept:  # the Gram matrix is then of other rows, unless that is 0
        is_usable &= xp.all(rows.origin == 0)
    ratios = xp.where(is_free & (noise.squares + l2 == 0), np.inf, factor.noise_ratios)
    phase = first_true([(is_regular & is_usable, Phase.SETTLED.value)], Phase.UNPENALISED.value)
    return design, Factor(select(is_usable, found * is_free, basis), ratios, phase, factor.shift)


def settled(rows: Rows, l2: Float[Array, "s"], fit_intercept: bool) -> tuple[Design, Factor]:
    """`start`, and then the rounds that it needs."""
    design, factor = start(rows, l2, fit_intercept)

    def next_round(state: tuple[Any, Factor]) -> tuple[Any, Factor]:
        return state[0] + 1, select(state[1].is_settled, state[1], design.next_round(state[1]))

    first = np.int32(0), factor
    return design, while_loop(lambda at: any_lane(~at[1].is_settled & (at[0] < MOST_ROUNDS)), next_round, first)[1]


def null_probe(factor: Factor, noise: Rounding) -> Float[Array, "s"]:
    """A sum with no pattern of the null vectors or, if there are none, of the directions that nearly are."""
    sizes = matvec(factor.basis**2, noise.total)
    weights = np.cos(np.arange(len(sizes))).astype(sizes.dtype)
    ratios = xp.where(sizes > 0, factor.noise_ratios, 0)
    return vecmat(
        xp.where(ratios > xp.where(xp.max(ratios) > 1, 1, _DOUBTFUL), weights / xp.sqrt(sizes), 0), factor.basis
    )


def outliers_hide_columns(rows: Rows, noise: Rounding, direction: Float[Array, "s"]) -> Array:
    """For a `direction` along which the rows seem hardly to vary: whether it only seems so beside outliers, since many
    ordinary rows do vary along it."""
    x, *_, has_weight = few_rows(rows.with_origin(None))
    coef, is_counted = direction[:-1], has_weight[1:] & has_weight[:-1]
    terms = (x[1:] - x[:-1]) * coef
    storage, usual = (5 * eps(x.dtype) * x[1:] * coef) ** 2, coef**2 * noise.squares[:-1] / rows.weight
    change, tolerance, excess = xp.sum(xp.stack([terms, 1e-4 * terms**2 + storage, usual - 1e4 * terms**2]), axis=2)
    return xp.sum(xp.where(is_counted, xp.where((change**2 > tolerance) & (excess > 0), 3, -1), 0)) > 0
