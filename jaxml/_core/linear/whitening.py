"""A basis of the parameters in which a Hessian is the identity, found in rounds that lose no digits.

A Cholesky factor of `XᵀX` squares the condition number. So the rows are whitened by the basis so far, and their Gram
matrix is taken again until it is well conditioned. That is as accurate as a QR factorisation (shifted CholeskyQR;
Fukaya and others, 2020).

Direction k of the basis is then what is left of column k once the earlier ones are regressed out. If the rows vary
along it by no more than their own rounding, whatever their units, it is a null vector: the columns are dependent. The
rows then count for nothing in that direction, and the penalty alone decides.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from jaxml._core.backend.factors import solve_cholesky
from jaxml._core.backend.grams import gram
from jaxml._core.backend.linalg import diagonal, eps, matmul, safe_divide, with_unit_diagonal
from jaxml._core.backend.namespace import xp
from jaxml._core.linear.objective import pack


class Rounding(NamedTuple):
    """For each parameter's column: its sum of `squares`, and how much of that rounding could account for.

    Attributes:
        total: with the rounding of the stored values, which grows with a column's offset.
        arithmetic: the part that products of the centred values add.
    """

    squares: Float[Array, "s"]
    total: Float[Array, "s"]
    arithmetic: Float[Array, "s"]

    @classmethod
    def of(cls, squares: Float[Array, "n"], origin: Array | None, weight: Array, m: int, ulps: float = 2) -> "Rounding":
        """Storing a value `x` errs by `0.3·eps·x` at most, in rms, and the errors of a product's terms add up."""
        epsilon = eps(squares.dtype)
        squares = pack(xp.where(squares > np.finfo(squares.dtype).tiny / epsilon**3, squares, 0), weight)
        arithmetic = (ulps * epsilon) ** 2 * max(1, min(m, len(squares)) / 8) * squares
        storage = 0 if origin is None else weight * pack(epsilon / 2 * origin, 0) ** 2
        return cls(squares, xp.minimum(arithmetic + storage, 1e-3 * squares), arithmetic)

    def metric(self, l2: Float[Array, "s"]) -> Float[Array, "s"]:
        """The penalty or, if there is none, one that is too weak to matter outside the null space. Inside it, that
        gives the coefficients of least norm."""
        strongest, negligible = xp.max(xp.stack([l2, xp.where(self.total > 0, -1e-3 * self.total, -np.inf)]), axis=1)
        least = xp.minimum(-negligible, xp.where(strongest > 0, 1e-12 * strongest, np.inf))
        raised = xp.maximum(l2, xp.where(l2 > 0, -negligible * (l2 / strongest), 0))
        return xp.where(np.arange(len(l2)) < len(l2) - 1, raised + least, 0)


def first_basis(origin: Array | None, squares: Float[Array, "s"], fit_intercept: bool) -> Float[Array, "s s"]:
    """The directions in which the parameters may move.

    Without an intercept, the score at `origin` is still a parameter, and must stay `origin @ coef`. The column that is
    furthest from 0 for its spread carries that score, and the others move against it. Two timestamps then keep the
    digits of their difference.
    """
    identity: Any = np.eye(len(squares), dtype=squares.dtype)
    if fit_intercept or origin is None:
        identity[-1] *= fit_intercept
        return identity
    is_pivot = xp.arange(len(origin)) == xp.argmax(xp.where(origin == 0, 0, origin**2 / squares[:-1]))
    offset = xp.sum(xp.where(is_pivot, origin, 0))
    carrier = pack((is_pivot & (offset != 0)).astype(origin.dtype), offset)
    against = identity - pack(safe_divide(origin, offset), 0)[:, None] * pack(carrier[:-1], 0)
    return xp.where(identity[-1][:, None] > 0, carrier, against)


def refined(
    basis: Float[Array, "d p"],
    products: Float[Array, "d d"],
    is_null: Bool[Array, "d"],
    penalty: Float[Array, "d d"],
    shift: Any,
) -> tuple[Float[Array, "d p"], Float[Array, "d"]]:
    """One round. `products` and `penalty` are the two parts of the Hessian in `basis`.

    Returns the new basis, and the share by which each of its directions is distorted by `shift`, which keeps rounding
    from making the matrix indefinite. A direction of zeros stays as it is.
    """
    hessian = xp.where(is_null[:, None] | is_null, 0, products) + penalty
    sizes = diagonal(hessian)
    scale = 1 / xp.sqrt(xp.where(sizes > np.finfo(basis.dtype).tiny, sizes, 1))
    unit = with_unit_diagonal((1 - shift) * hessian * scale[:, None] * scale)
    found = solve_cholesky(unit, xp.hstack([scale[:, None] * basis, xp.where(xp.eye(len(basis), dtype=bool), unit, 0)]))
    return found[:, : basis.shape[1]], shift * xp.sum(found[:, basis.shape[1] :] ** 2, axis=1)


def without_errors(basis: Float[Array, "d p"], is_null: Array, rounding: Float[Array, "d"], noise: Rounding) -> Array:
    """With 0 in each null vector for the columns that have no part in it. Its rounding errors there could, in those
    columns' own units, outweigh its true entries."""
    squares = xp.tile(pack(noise.squares[:-1], np.inf), basis.shape[1] // len(noise.squares))
    return xp.where(is_null[:, None] & (basis * basis * squares < 4 * rounding[:, None]), 0, basis)


def least_shift(size: int, dtype: np.dtype) -> float:
    """About what rounding takes off an eigenvalue of a Gram matrix whose diagonal is 1."""
    return 16 * eps(dtype) * math.sqrt(size)


def products_of(x: Array, *vectors: Array) -> Float[Array, "s s"]:
    """`Σ w·(x, 1)(x, 1)ᵀ` of a block, with no copy of it."""
    w = vectors[-1]
    sums = matmul(w, x)
    return xp.concatenate([pack(gram(x, w), sums), pack(sums, xp.sum(w))[None]])
