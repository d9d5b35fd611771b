"""How principal axes and their variances move with the rows. Only the kept variances need to be distinct."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.derivatives import partial_jvp
from jaxml._core.backend.linalg import diagonal, eps, matmul, row_products, safe_divide
from jaxml._core.backend.namespace import standard_modes
from jaxml._core.rows.rows import Rows
from jaxml._core.solve.conjugate import conjugate_gradient
from jaxml._core.solve.implicit import solve_symmetric
from jaxml.pca._objective import centred_moments, outside, times_covariance

Pairs = tuple[Float[Array, "k"], Float[Array, "k n"]]


@jax.custom_jvp
def eigenpairs(found: Pairs, rows: Rows) -> Pairs:
    """`found`, the leading eigenpairs of the covariance of `rows`, differentiable in them. Padding is zeros."""
    return found


@standard_modes()
def _eigenpairs_jvp(primals: tuple[Pairs, Rows], tangents: tuple[Any, Any]) -> tuple[Pairs, Pairs]:
    (values, axes), rows = eigenpairs(*primals), primals[1]
    change = partial_jvp(lambda rows: times_covariance(axes, rows, centred_moments(rows)[0]), rows, tangents[1])
    among, gaps = row_products(change, axes), values[:, None] - values
    # Axes of equal variance can turn freely into each other, so they are taken not to.
    gaps = jnp.where(jnp.abs(gaps) > 8 * eps(values.dtype) * (values[:, None] + values), gaps, 0)

    # Toward the axes that were not kept, each moves by the solution of (λ - Σ)·x = dΣ·v.
    mean, per_value = centred_moments(rows)[0], safe_divide(1, values)[:, None]

    def shifted(x: Array) -> Array:
        return x - per_value * outside(axes, times_covariance(outside(axes, x), rows, mean))

    def solve(multiply: Any, b: Array) -> Array:
        return conjugate_gradient(multiply, b, lambda r: r)

    away = solve_symmetric(shifted, per_value * outside(axes, outside(axes, change)), solve)
    return (values, axes), (diagonal(among), matmul(safe_divide(among, gaps), axes) + away)


eigenpairs.defjvp(_eigenpairs_jvp, symbolic_zeros=True)
