"""All the principal axes, from the covariance."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxml._core.data.rows import Rows
from jaxml._core.math.factors import eigh, orthonormal_rows
from jaxml._core.math.grams import gram, gram_blocks
from jaxml._core.math.linalg import diagonal, eps, matmul, row_products
from jaxml._core.tracing import any_lane, select, when
from jaxml.pca._objective import column_moments

_LEVELS = 4


class Spectrum(NamedTuple):
    """The first k principal axes. `rest` is the variance outside them; `mean` is seen from the rows' origin."""

    values: Float[Array, "k"]
    axes: Float[Array, "k n"]
    rest: Array
    mean: Float[Array, "n"]
    variances: Float[Array, "n"]


def decompose(rows: Rows, k: int, retain: Array | None) -> Spectrum:
    if rows.n <= rows.m:
        return _of_tall(rows, k, retain)
    # Wide rows span at most m directions, so the work is done in a basis of those.
    mean, variances = column_moments(rows)
    x, w = rows.whole()
    basis = orthonormal_rows(x - mean)
    within = _of_tall(Rows((row_products(x - mean, basis), w), rows.weight), k, retain)
    return Spectrum(within.values, matmul(within.axes, basis), within.rest, mean, variances)


def count_to_keep(values: Float[Array, "k"], rest: Array, retain: Array | None) -> Array:
    """The fewest of `values` that leave at most `1 - retain` of the variance."""
    if retain is None:
        return jnp.int32(len(values))
    lost = rest + jnp.cumsum(values[::-1])[::-1]  # summed from the small end, where the digits are
    return 1 + jnp.sum(lost[1:] > (1 - retain) * lost[0] * (1 + 8 * eps(rest.dtype)), dtype=jnp.int32)


def _of_tall(rows: Rows, k: int, retain: Array | None) -> Spectrum:
    sizes = gram_blocks(rows.n)
    products, sums = rows.sum(lambda x, w: (gram(x, w), matmul(w, x)), **sizes)
    mean, products = sums / rows.weight, products / rows.weight
    cov = products - mean[:, None] * mean

    def weakest(values: Array) -> Array:
        """The smallest number that the result needs: the last eigenvalue kept, or the sum of the others."""
        count = count_to_keep(values[:k], jnp.sum(values[k:]), retain)
        dropped = jnp.sum(jnp.where(jnp.arange(rows.n) >= count, values, 0))
        return jnp.minimum(values[count - 1], jnp.where(count < rows.n, dropped, jnp.inf))

    def from_rotated_rows() -> tuple[Array, Array]:
        rotated = rows.sum(lambda x, w: gram(row_products(x - mean, axes), w), **sizes) / rows.weight
        better, turn = graded_eigh(rotated, weakest)
        return better, matmul(turn, axes)

    # A variance that is small because large columns cancel was lost in the rounding of their products.
    values, axes = graded_eigh(cov, weakest)
    blur = eps(rows.dtype) * matmul(axes**2, diagonal(products))
    blurred = jnp.any(blur > 2e-4 * jnp.maximum(values, weakest(values)))
    values, axes = when(blurred, from_rotated_rows, (values, axes))
    values = jnp.maximum(values, 0)
    return Spectrum(values[:k], axes[:k], jnp.sum(values[k:]), mean, diagonal(cov))


def graded_eigh(a: Float[Array, "n n"], weakest: Callable[[Array], Array]) -> tuple[Array, Array]:
    """`eigh`, accurate down to `weakest(values)` when the columns of `a` differ widely in size.

    LAPACK's errors are relative to the largest eigenvalue. So the small ones are found again, without the large.
    """
    n, gap = len(a), 2e4 * eps(a.dtype) if a.dtype == jnp.float32 else 1e-6
    places = jnp.linspace(4, 2, n, dtype=a.dtype)

    def unresolved(state: tuple[Any, ...]) -> Array:
        level, values, *_, top = state
        return (level == 0) | ((weakest(values) < gap * top) & (jnp.max(jnp.where(values < gap * top, values, 0)) > 0))

    def resolve(state: tuple[Any, ...]) -> tuple[Any, ...]:
        level, values, axes, turned, top = state
        small = values < gap * top
        top = jnp.max(jnp.where(small, values, 0))
        # The large ones stand aside, in order, at sizes that drown nothing.
        values, turn = eigh(jnp.where(small[:, None] & small, turned, jnp.diag(jnp.where(small, 0, top * places))))
        axes = matmul(turn, axes)
        turned = row_products(matmul(axes, a), axes)
        new = diagonal(turned), axes, turned, jnp.where(level == 0, values[0], top)
        return level + 1, *select(unresolved(state), new, state[1:])

    order = jnp.argsort(-diagonal(a))
    first = jnp.int32(0), diagonal(a)[order], jnp.eye(n, dtype=a.dtype)[order], a[order][:, order], jnp.inf + a[0, 0]
    _, values, axes, *_ = lax.while_loop(lambda s: (s[0] < _LEVELS) & any_lane(unresolved(s)), resolve, first)
    order = jnp.argsort(-values)
    return values[order], axes[order]
