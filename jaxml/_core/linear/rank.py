"""The numerical rank of least squares, and the solution of least norm.

Columns count as collinear if they are dependent to within their own rounding, whatever their units.
"""

from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import FALSE, any_lane, repeat, while_loop
from jaxml._core.backend.factors import eigh
from jaxml._core.backend.linalg import diagonal, eps, matmul, matvec, row_products, safe_divide, set_at, vecmat
from jaxml._core.backend.namespace import xp
from jaxml._core.data.blocks import AnyRows, compiled_unless_blocks
from jaxml._core.host import compiled_if_large, compiled_if_traced
from jaxml._core.linear.columns import outlier_limits

_DOUBTFUL = 1e-3  # rounding's share of the curvature in a direction, from which the rank is looked into
_MOST_DRIFT = 1e-4  # the share of the coefficients that rounding may add along a direction that only `l2` curves


class Rounding(NamedTuple):
    """The sum of squares, in each column, that rounding could account for.

    Attributes:
        total: with the rounding of the stored values, which grows with a column's offset.
        arithmetic: the part that products of the centred values add.
    """

    total: Float[Array, "n"]
    arithmetic: Float[Array, "n"]

    def matters(self, factor: Array) -> Array:
        """Whether it is a fair part of the curvature in some direction. `factor` whitens that curvature."""
        return _share_of_rounding(factor, self.total) > _DOUBTFUL

    def in_basis(
        self, basis: Float[Array, "p n"], squares: Float[Array, "n"], projected: Float[Array, "p"]
    ) -> "Rounding":
        """After the rows are projected on `basis`, which rounds both the terms and their sums. `squares` and
        `projected` are the columns' sums of squares before and after."""
        return _in_basis(self, basis, squares, projected)


@compiled_if_large
def _share_of_rounding(factor: Array, noise: Array) -> Array:
    return xp.sum((factor * xp.sqrt(noise)) ** 2)


@compiled_if_large
def _in_basis(noise: Rounding, basis: Array, squares: Array, projected: Array) -> Rounding:
    share = (4 * eps(basis.dtype)) ** 2
    return Rounding(*(matmul(basis**2, part + share * squares) + share * projected for part in noise))


def rounding(rows: AnyRows, squares: Any) -> Rounding:
    """For centred columns with these sums of `squares`. Storing a value `x` errs by `0.3·eps·x` at most, in rms."""
    # The errors of a product's terms add up.
    arithmetic = (2 * eps(rows.dtype)) ** 2 * max(1, min(rows.m, rows.n) / 8) * squares
    storage = 0 if rows.origin is None else rows.weight * (eps(rows.dtype) / 2 * rows.origin) ** 2
    return Rounding(xp.minimum(arithmetic + storage, 1e-3 * squares), arithmetic)


class Labels(NamedTuple):
    """The centred sums `Σ w·y·x`, whitened, and `Σ w·y²`, and the number of rows."""

    rhs: Float[Array, "n"]
    squares: Array
    m: Any


class Reduced(NamedTuple):
    """The `factor` of a `Pseudoinverse` without its null space, and the projector on that.

    Attributes:
        lost: whether rounding has lost a direction that the fit needs.
        is_least_norm: whether there is a null space, and `factor` is orthogonal to it.
    """

    factor: Float[Array, "n n"]
    null: Float[Array, "n n"]
    lost: Any = FALSE
    is_least_norm: Any = FALSE


def reduce(rows: AnyRows, inverse: Any, noise: Rounding, labels: Labels) -> Reduced:
    kept, least, null, probes, growth, missed = _split(inverse.factor, noise, labels, inverse.basis is None)
    moved, lost = _probe(rows, inverse.from_basis(probes), inverse.mean, inverse.per_weight > 0)
    # Where the columns are only nearly dependent, the least norm can move the scores, or need coefficients whose
    # rounding does.
    is_safe = moved + growth < 0.01
    return Reduced(xp.where(is_safe, least, kept), null, lost | missed, is_safe & xp.any(null != 0))


@compiled_if_large
def is_too_weak(l2: Array, factor: Array, basis: Array | None, squares: Float[Array, "n"], m: Any) -> Array:
    """Whether `l2` may be all the curvature in some direction, and so small that the gradient's rounding, divided by
    it, shows in the coefficients. `squares` are the columns' sums of squares over `m` rows."""
    variances, squares = xp.sum(factor**2, axis=0), squares if basis is None else matmul(basis**2, squares)
    return (xp.sum(variances * l2) > 0.25) & (eps(factor.dtype) * xp.sum(variances * squares) > _MOST_DRIFT * m**0.5)


@compiled_if_large
def with_least_penalty(factor: Float[Array, "n n"], null: Float[Array, "n n"], l2: Array) -> Float[Array, "n n"]:
    """`factor`, restricted to the coefficients whose penalty no move in the rows' `null` space can lower. The minimum
    is among those."""
    # In these units the penalty is the squared norm.
    units = xp.sqrt(xp.maximum(l2, 1e-12 * xp.max(l2)))
    if l2.ndim:
        null = _orthogonal_projector(null, 1 / units, xp.round(xp.sum(diagonal(null))))
    along = matmul(factor * units, null)
    shares, vectors = eigh(row_products(along, along))
    kept = xp.where(shares[:, None] > 0.25, 0, matmul(vectors, factor))
    return kept - matmul(kept * units, null) / units


@compiled_if_large
def _split(factor: Float[Array, "n n"], noise: Rounding, labels: Labels, own_columns: bool) -> tuple[Array, ...]:
    """Split off the directions whose curvature is mostly `noise`, and take that out of the others.

    Returns the factor of the others, the same made orthogonal to the null space, the projector on that space, two
    directions to try on the rows, how much more the second factor amplifies `noise`, and whether `y` depends on a
    direction that is lost in the rounding of the arithmetic.
    """
    shares, vectors = eigh(row_products(factor * noise.total, factor))
    directions, signal = matmul(vectors, factor), xp.maximum(1 - shares, 0.05)
    # A difference of large values can be as small as their rounding, and still be what `y` depends on.
    gains = matvec(vectors, labels.rhs) ** 2 / signal
    unexplained = xp.maximum(labels.squares - xp.sum(xp.where(shares <= 0.5, gains, 0)), 0)
    explains = (shares < 0.95) & (gains > xp.maximum(0.1, 25 / (labels.m + 25)) * unexplained + 1e-4 * labels.squares)
    arithmetic = matvec(directions**2, noise.arithmetic)
    is_null = ((shares > 0.5) & ~(explains & (signal > 0.6 * arithmetic)))[:, None]
    missed = xp.any(explains & (shares < 0.9) & (arithmetic > 0.1))
    kept = xp.where(is_null, 0, directions / xp.sqrt(signal)[:, None])

    size = xp.sqrt(noise.total)
    scaled = xp.where(is_null, directions * size / xp.sqrt(xp.maximum(shares, 0.5))[:, None], 0)
    # In units of each column's rounding, the projector is exactly 0 between columns that have no part in each
    # other's dependence. Its rounding errors there, in the columns' own units, could outweigh the true entries.
    projector = matmul(scaled.T, scaled)
    error = xp.clip(4 * xp.max(xp.linalg.norm(kept * size, axis=0)), 8 * eps(size.dtype), 1e-3)
    null = _orthogonal_projector(xp.where(abs(projector) < error * own_columns, 0, projector), size, xp.sum(is_null))
    least = kept - matmul(kept, null)

    mix = xp.cos(xp.arange(len(size), dtype=size.dtype))
    probes = xp.stack([vecmat(mix, least - kept), vecmat(xp.where(shares > _DOUBTFUL, mix, 0), directions)])
    return kept, least, null, probes, xp.sum((least**2 - kept**2) * noise.total), missed


def _orthogonal_projector(scaled: Float[Array, "n n"], size: Float[Array, "n"], count: Array) -> Float[Array, "n n"]:
    """In the columns' own units, from the projector of rank `count` in units of `size`: Gram-Schmidt with pivoting."""

    def add(state: tuple[Any, ...]) -> tuple[Any, ...]:
        i, rest, null = state
        z = rest[xp.argmax(diagonal(rest))] * (i < count)

        def orthogonalise(row: Array) -> Array:
            row = safe_divide(row, xp.max(abs(row)))
            return row - vecmat(matvec(null, row), null)

        row = repeat(2, orthogonalise, safe_divide(z, size))
        rest = rest - safe_divide(z[:, None] * z, xp.max(diagonal(rest)))
        return i + 1, rest, set_at(null, i, safe_divide(row, xp.linalg.norm(row)))

    null = while_loop(lambda state: any_lane(state[0] < count), add, (np.int32(0), scaled, xp.zeros_like(scaled)))[2]
    return matmul(null.T, null)


@compiled_unless_blocks
def _probe(rows: AnyRows, probes: Float[Array, "2 n"], mean: Array, has_intercept: Array) -> tuple[Array, Array]:
    """The sum of the squared scores along the first probe. Then whether the second, along which the rows seem hardly to
    vary, only seems so beside outliers: it does vary once those are weighted down."""
    moved, full, (weight, first, second, sizes) = rows.sum(_probe_sums, probes, mean, outlier_limits(rows))
    variance = second - has_intercept * safe_divide(first * first, weight)
    storage = 0 if rows.origin is None else weight * xp.sum((eps(rows.dtype) * rows.origin * probes[1]) ** 2)
    return moved, (full > 1e4 * sizes) & (variance > 1e-5 * sizes + 25 * storage)


@compiled_if_traced
def _probe_sums(probes: Array, mean: Array, limits: Array, x: Array, y: Array, w: Array) -> tuple[Any, ...]:
    bounded = w / (1 + xp.max(x * x / limits, axis=1))
    z, sizes = matvec(x, probes[1]), xp.sum((x * probes[1]) ** 2, axis=1)
    moved = xp.sum(w * matvec(x - mean, probes[0]) ** 2)
    return moved, xp.sum(w * sizes), tuple(xp.sum(bounded * a) for a in (1, z, z * z, sizes))
