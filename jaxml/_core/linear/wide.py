"""Under an `l2` that treats all columns alike, the best coefficients are a sum of rows. So a table with more columns
than rows can be solved in an orthonormal basis of its rows."""

from typing import NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.factors import orthonormal_rows
from jaxml._core.backend.linalg import matmul, row_products, squared_norms
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled
from jaxml._core.linear.objective import pack, unpack
from jaxml._core.rows.rows import Rows
from jaxml._core.rows.sampling import random_bits

_COLUMNS_PER_ROW = 4
_FEW_ROWS, _MOST_ROWS = 256, 2048


def suits_iterative_fit(m: int, n: int) -> bool:
    """Whether finding the basis takes less time than the passes that it saves."""
    return n > m if m <= _FEW_ROWS else m <= _MOST_ROWS and n >= _COLUMNS_PER_ROW * m


class RowSpace(NamedTuple):
    """`basis` has orthonormal rows that span the rows less their `mean`, and then rows of zeros. In it, the intercept
    is the score at `mean`, which is 0 for a fit with none."""

    basis: Float[Array, "m n"]
    mean: Float[Array, "n"]

    def params(self, reduced: Float[Array, "C m+1"]) -> Float[Array, "C n+1"]:
        return self._with_mean_score(matmul(reduced[:, :-1], self.basis), reduced[:, -1])

    def gradient(self, grad: Float[Array, "C n+1"]) -> Float[Array, "C m+1"]:
        """The transpose of `params`."""
        return pack(row_products(self._centred(grad), self.basis), grad[:, -1])

    def outside(self, grad: Float[Array, "C n+1"]) -> Float[Array, "C n+1"]:
        """The part of `grad` that is orthogonal to the rows, as a direction that changes no score."""
        coef = self._centred(grad)
        return self._with_mean_score(coef - matmul(row_products(coef, self.basis), self.basis), 0)

    def _centred(self, grad: Array) -> Array:
        coef, intercept = unpack(grad)
        return coef - intercept[:, None] * self.mean

    def _with_mean_score(self, coef: Array, score: Array | float) -> Array:
        return pack(coef, score - xp.sum(coef * self.mean, axis=1))


@compiled
def row_space(rows: Rows, fit_intercept: bool) -> tuple[RowSpace, Rows]:
    """The basis, and the rows in it."""
    x, y, w = rows.whole()
    # QR keeps the digits of small columns only if the large ones come first (Cox and Higham, 1998).
    order = xp.argsort(-matmul(w, x * x))
    spanning, is_needed = _spanning_rows(x, w, fit_intercept)
    basis = xp.take(orthonormal_rows(xp.take(spanning, order, axis=1)), xp.argsort(order), axis=1) * is_needed
    mean = matmul(w, x) * (fit_intercept / rows.weight)
    return RowSpace(basis, mean), Rows((row_products(x - mean, basis), y, w), rows.weight, valid=rows.valid)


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
