"""All the principal axes, from the covariance."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import any_lane, select, when, while_loop
from jaxml._core.backend.factors import eigh, orthonormal_rows
from jaxml._core.backend.linalg import diagonal, eps, matmul, matvec, row_products
from jaxml._core.backend.namespace import xp
from jaxml._core.math import moments
from jaxml._core.math.row_space import RowSpace
from jaxml._core.rows.blocks import AnyRows, rows_of
from jaxml._core.rows.rows import Rows
from jaxml.pca._objective import centred_moments

_LEVELS = 4


class Spectrum(NamedTuple):
    """The first k principal axes. `rest` is the variance outside them; `mean` is seen from the rows' origin."""

    values: Float[Array, "k"]
    axes: Float[Array, "k n"]
    rest: Array
    mean: Float[Array, "n"]
    variances: Float[Array, "n"]


def decompose(rows: AnyRows, k: int, retain: Array | None) -> Spectrum:
    rows = rows.densified()
    if rows.n <= rows.m:
        return _of_tall(rows, k, retain)
    # Wide rows span at most m directions, so the work is done in a basis of those.
    mean, variances = centred_moments(rows)
    origin = None if rows.origin is None else xp.zeros(rows.m, rows.dtype)
    if space := RowSpace.of(rows):
        within = _of_tall(rows_of(space.coordinates, rows.w).with_origin(origin), k, retain)
        return Spectrum(within.values, space.from_basis(within.axes), within.rest, mean, variances)
    x, w = rows.whole()
    basis = orthonormal_rows(x)
    within = _of_tall(Rows((row_products(x - mean, basis), w), rows.weight, origin), k, retain)
    return Spectrum(within.values, matmul(within.axes, basis), within.rest, mean, variances)


def count_to_keep(values: Float[Array, "k"], rest: Array, retain: Array | None) -> Array:
    """The fewest of `values` that leave at most `1 - retain` of the variance."""
    if retain is None:
        return np.int32(len(values))  # type: ignore[return-value]
    lost = rest + xp.cumsum(values[::-1])[::-1]  # summed from the small end, where the digits are
    return 1 + xp.sum(lost[1:] > (1 - retain) * lost[0] * (1 + 8 * eps(rest.dtype)), dtype=np.int32)


def least_variance(axes: Float[Array, "k n"], variances: Array, origin: Any) -> Float[Array, "k"]:
    """What the rounding of the rows alone would give along each axis."""
    epsilon, origin = eps(axes.dtype), 0 if origin is None else origin
    return matvec(axes**2, (8 * epsilon) ** 2 * variances + xp.minimum((epsilon * origin) ** 2, 1e-3 * variances))


def _of_tall(rows: AnyRows, k: int, retain: Array | None) -> Spectrum:
    mean, cov = centred_moments(rows, "shared")

    def weakest(values: Array) -> Array:
        """The smallest number that the result needs: the last eigenvalue kept, or the sum of the others."""
        count = count_to_keep(values[:k], xp.sum(values[k:]), retain)
        dropped = xp.sum(xp.where(xp.arange(rows.n) >= count, values, 0))
        return xp.minimum(values[count - 1], xp.where(count < rows.n, dropped, np.inf))

    def from_rotated_rows() -> tuple[Array, Array]:
        rotated = moments.deviation_sums(rows, "shared", mean[None], axes[None])[1][0] / rows.weight
        better, turn = graded_eigh(rotated, weakest)
        return better, matmul(turn, axes)

    # A variance that is small because large columns cancel was lost in the rounding of their products.
    values, axes = graded_eigh(cov, weakest)
    rounding = eps(rows.dtype) * matmul(axes**2, diagonal(cov) + mean**2)
    inaccurate = xp.any(rounding > 2e-4 * xp.maximum(values, weakest(values)))
    values, axes = when(inaccurate, from_rotated_rows, (values, axes))
    values = xp.maximum(values, 0)
    return Spectrum(values[:k], axes[:k], xp.sum(values[k:]), mean, diagonal(cov))


def graded_eigh(a: Float[Array, "n n"], weakest: Callable[[Array], Array]) -> tuple[Array, Array]:
    """`eigh`, accurate down to `weakest(values)` when the columns of `a` differ widely in size.

    LAPACK's errors are relative to the largest eigenvalue. So the small ones are found again, without the large.
    """
    n, gap = len(a), 2e4 * eps(a.dtype) if a.dtype == np.float32 and not xp.on_host else 1e-6  # NumPy works in float64
    places = xp.linspace(4, 2, n, dtype=a.dtype)

    def unresolved(state: tuple[Any, ...]) -> Array:
        level, values, *_, top = state
        return (level == 0) | ((weakest(values) < gap * top) & (xp.max(xp.where(values < gap * top, values, 0)) > 0))

    def resolve(state: tuple[Any, ...]) -> tuple[Any, ...]:
        level, values, axes, turned, top = state
        small = values < gap * top
        top = xp.max(xp.where(small, values, 0))
        # Deflate the converged eigenvalues: replace them, in order, by values just above the small ones.
        values, turn = eigh(xp.where(small[:, None] & small, turned, xp.diag(xp.where(small, 0, top * places))))
        axes = matmul(turn, axes)
        turned = row_products(matmul(axes, a), axes)
        new = diagonal(turned), axes, turned, xp.where(level == 0, values[0], top)
        return level + 1, *select(unresolved(state), new, state[1:])

    order = xp.argsort(-diagonal(a))
    first = np.int32(0), diagonal(a)[order], xp.eye(n, dtype=a.dtype)[order], a[order][:, order], np.inf + a[0, 0]
    _, values, axes, *_ = while_loop(lambda s: (s[0] < _LEVELS) & any_lane(unresolved(s)), resolve, first)
    order = xp.argsort(-values)
    return values[order], axes[order]
