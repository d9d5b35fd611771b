"""All the principal axes, from the covariance."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import FALSE, any_lane, select, while_loop
from jaxml._core.backend.factors import eigh, orthonormal_rows, resolved_ratio
from jaxml._core.backend.linalg import diagonal, diagonal_matrix, eps, identity, matmul, matvec, row_products
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.reductions import running_sum
from jaxml._core.math import moments
from jaxml._core.math.moments import Turn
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


def decompose(rows: Rows, k: int, retain: Array | None) -> Spectrum:
    rows = rows.densified()
    if rows.n <= rows.m:
        return _of_tall(rows, k, retain)
    # Wide rows span at most m directions, so the work is done in a basis of those.
    mean, variances = centred_moments(rows)
    origin = None if rows.origin is None else xp.zeros(rows.m, rows.dtype)
    x, w = rows.whole()
    basis = orthonormal_rows(x)
    within = _of_tall(Rows((row_products(x - mean, basis), w), rows.weight, origin), k, retain)
    return Spectrum(within.values, matmul(within.axes, basis), within.rest, mean, variances)


def count_to_keep(values: Float[Array, "k"], rest: Array, retain: Array | None) -> Array:
    """The fewest of `values` that leave at most `1 - retain` of the variance."""
    if retain is None:
        return np.int32(len(values))  # type: ignore[return-value]
    lost = rest + running_sum(values, reverse=True)  # summed from the small end, where the digits are
    return 1 + xp.sum(lost[1:] > (1 - retain) * lost[0] * (1 + 8 * eps(rest.dtype)), dtype=np.int32)


def least_variance(axes: Float[Array, "k n"], variances: Array, origin: Any) -> Float[Array, "k"]:
    """What the rounding of the rows alone would give along each axis."""
    epsilon, origin = eps(axes.dtype), 0 if origin is None else origin
    return matvec(axes**2, (8 * epsilon) ** 2 * variances + xp.minimum((epsilon * origin) ** 2, 1e-3 * variances))


def _of_tall(rows: Rows, k: int, retain: Array | None) -> Spectrum:
    """A variance that is small because large columns cancel is lost in the rounding of their products. Then a second
    round measures the rows again, along the axes of the first."""
    n, zeros = rows.n, xp.zeros(rows.n, rows.dtype)

    def weakest(values: Array) -> Array:
        """The smallest number that the result needs: the last eigenvalue kept, or the sum of the others."""
        count = count_to_keep(values[:k], xp.sum(values[k:]), retain)
        dropped = xp.sum(xp.where(xp.arange(n) >= count, values, 0))
        return xp.minimum(values[count - 1], xp.where(count < n, dropped, np.inf))

    def measure(state: tuple[Any, ...]) -> tuple[Any, ...]:
        is_first, is_wanted, values, axes, columns = state
        (sums,), (scatter,) = moments.deviation_sums(rows, "shared", columns[:1], Turn(axes[None], None, ~is_first))
        shift = sums / rows.weight * (rows.origin is not None)
        cov = scatter / rows.weight - shift[:, None] * shift
        # A variance that is only the rounding of the mean is 0.
        is_real = diagonal(cov) > 256 * eps(rows.dtype) * shift**2
        better, turn, least = _resolved(xp.where(is_real[:, None] & is_real, cov, 0), weakest)
        axes = select(is_wanted, matmul(turn, axes), axes)
        columns = select(is_first, xp.stack([shift, is_real * diagonal(cov)]), columns)
        rounding = eps(rows.dtype) * matvec(axes**2, columns[1] + columns[0] ** 2)
        is_inaccurate = is_first & xp.any(rounding > 2e-4 * xp.maximum(better, least))
        return FALSE, is_inaccurate, select(is_wanted, better, values), axes, columns

    first = np.True_, np.True_, zeros, identity(n, rows.dtype), xp.stack([zeros, zeros])
    _, _, values, axes, (mean, variances) = while_loop(lambda state: any_lane(state[1]), measure, first)
    values = xp.maximum(values, 0)
    return Spectrum(values[:k], axes[:k], xp.sum(values[k:]), mean, variances)


def graded_eigh(a: Float[Array, "n n"], weakest: Callable[[Array], Array]) -> tuple[Array, Array]:
    """`eigh`, accurate down to `weakest(values)` when the columns of `a` differ widely in size.

    LAPACK's errors are relative to the largest eigenvalue. So the small ones are found again, without the large.
    """
    return _resolved(a, weakest)[:2]


def _resolved(a: Array, weakest: Callable[[Array], Array]) -> tuple[Array, Array, Array]:
    """`graded_eigh`, and `weakest` of its values."""
    n, gap = len(a), resolved_ratio(a.dtype)
    places = np.linspace(4, 2, n, dtype=a.dtype)

    def resolve(state: tuple[Any, ...]) -> tuple[Any, ...]:
        level, is_wanted, axes, turned, bound, _ = state
        small = diagonal(turned) < bound
        top = xp.max(xp.where(small, diagonal(turned), 0))
        # Deflate the converged eigenvalues: replace them, in order, by values just above the small ones.
        values, turn = eigh(xp.where(small[:, None] & small, turned, diagonal_matrix(~small * top * places)))
        axes = select(is_wanted, matmul(turn, axes), axes)
        turned = row_products(matmul(axes, a), axes)
        bound, values = gap * xp.where(level == 0, values[0], top), diagonal(turned)
        is_wanted &= (
            ((least := weakest(values)) < bound) & xp.any((values < bound) & (values > 0)) & (level + 1 < _LEVELS)
        )
        return level + 1, is_wanted, axes, turned, bound, least

    order = xp.argsort(-diagonal(a))
    axes = (order[:, None] == xp.arange(n)).astype(a.dtype)
    first: tuple[Any, ...] = np.int32(0), np.True_, axes, a[order[:, None], order], *[xp.full((), np.inf, a.dtype)] * 2
    _, _, axes, turned, _, least = while_loop(lambda state: any_lane(state[1]), resolve, first)
    return -xp.sort(-diagonal(turned)), axes, least
