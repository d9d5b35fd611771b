"""Conjugate gradients over pytrees."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxml._core.math.linalg import add_scaled, eps, inner, safe_divide


def conjugate_gradient(multiply: Callable[[Any], Any], b: Any, precondition: Callable[[Any], Any]) -> Any:
    """Solve a symmetric positive semidefinite system over pytrees. NaN if no solution is found."""
    _, best, left = _conjugate(multiply, b, precondition, eps(jax.tree.leaves(b)[0].dtype) ** 1.5, 2000)
    return jax.tree.map(lambda leaf: jnp.where(left <= 1e-4, leaf, jnp.nan), best)


def conjugate_steps(
    multiply: Callable[[Any], Any], b: Any, precondition: Callable[[Any], Any], share: float, most: int
) -> Any:
    """Approach the solution of a definite system until `share` of the squared residual is left, in `most` steps."""
    return _conjugate(multiply, b, precondition, share, most)[0]


def _conjugate(
    multiply: Callable[[Any], Any], b: Any, precondition: Callable[[Any], Any], share: float, most: int
) -> tuple[Any, Any, Array]:
    """The last iterate, the one with the least residual, and the share of the squared residual that this leaves."""
    # Solving at unit size keeps the squared norms below in range.
    size = functools.reduce(jnp.maximum, [jnp.max(jnp.abs(leaf)) for leaf in jax.tree.leaves(b)])
    b = jax.tree.map(lambda leaf: safe_divide(leaf, size), b)
    first = precondition(b)
    initial = inner(b, first)

    def unfinished(state: tuple[Any, ...]) -> Array:
        count, *_, norm, _, least = state
        return (count < most) & (norm > share * initial) & (norm < 1e6 * least)

    def iterate(state: tuple[Any, ...]) -> tuple[Any, ...]:
        count, x, residual, direction, norm, best, least = state
        image = multiply(direction)
        length = norm / inner(direction, image)
        x, residual = add_scaled(x, length, direction), add_scaled(residual, -length, image)
        smoothed = precondition(residual)
        new = inner(residual, smoothed)
        # On a singular system the iterates drift off once the residual is rounding, so the best is kept.
        best = jax.tree.map(lambda a, b: jnp.where(new < least, a, b), x, best)
        direction = add_scaled(smoothed, new / norm, direction)
        return count + 1, x, residual, direction, new, best, jnp.fmin(new, least)

    zero = jax.tree.map(jnp.zeros_like, b)
    _, last, *_, best, least = lax.while_loop(unfinished, iterate, (0, zero, b, first, initial, zero, initial))
    last, best = jax.tree.map(lambda leaf: size * leaf, (last, best))
    return last, best, safe_divide(least, initial)
