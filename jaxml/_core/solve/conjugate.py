"""Conjugate gradients over pytrees."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import any_lane, select, while_loop
from jaxml._core.backend.linalg import add_scaled, eps, inner, row_inner, safe_divide
from jaxml._core.backend.namespace import xp

Multiply = Callable[[Any], Any]


class Solved(NamedTuple):
    """An iterate, its residual, the share of the squared residual that it leaves, and `bᵀx` over all the systems."""

    x: Any
    residual: Any
    left: Array
    decrement: Array


def conjugate_gradient(multiply: Multiply, b: Any, precondition: Multiply) -> Any:
    """Solve a symmetric positive semidefinite system. NaN if no solution is found."""
    b, size = _at_unit_size(b)
    best = _iterate(multiply, b, precondition, eps(size.dtype) ** 1.5, 2000, inner, keep_best=True)
    return jax.tree.map(lambda leaf: xp.where(best.left <= 1e-4, size * leaf, np.nan), best.x)


def conjugate_steps(multiply: Multiply, b: Any, precondition: Multiply, share: float, most: int) -> Any:
    """Approach the solution of a definite system until `share` of the squared residual is left, in `most` steps."""
    b, size = _at_unit_size(b)
    return jax.tree.map(lambda leaf: size * leaf, _iterate(multiply, b, precondition, share, most, inner).x)


def conjugate_rows(multiply: Multiply, b: Float[Array, "m n"], precondition: Multiply, most: int) -> Solved:
    """At most `most` steps, with each row of `b` a system of its own."""

    def dots(a: Array, b: Array) -> Array:
        return row_inner(a, b)[:, None]

    return _iterate(multiply, b, precondition, (16 * eps(b.dtype)) ** 2, most, dots)


def _at_unit_size(b: Any) -> tuple[Any, Array]:
    """Which keeps the squared norms in range."""
    size = functools.reduce(xp.maximum, [xp.max(abs(leaf)) for leaf in jax.tree.leaves(b)])
    return jax.tree.map(lambda leaf: safe_divide(leaf, size), b), size


def _iterate(
    multiply: Multiply,
    b: Any,
    precondition: Multiply,
    share: float,
    most: int,
    dot: Callable[..., Array],
    keep_best: bool = False,
) -> Solved:
    """On a singular system the iterates drift off once the residual is rounding. `keep_best` guards against that."""
    first = precondition(b)
    initial = dot(b, first)

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        count, going, direction, (x, residual, norm, decrement), best = state
        image = multiply(direction)
        length = xp.where(going, safe_divide(norm, dot(direction, image)), 0)
        residual = add_scaled(residual, -length, image)
        smoothed = precondition(residual)
        new = Solved(
            add_scaled(x, length, direction), residual, dot(residual, smoothed), decrement + xp.sum(length * norm)
        )
        going = (length != 0) & (new.left > share * initial)
        if keep_best:
            best = select(new.left < best.left, new, best)
            going = going & (new.left < 1e6 * best.left)
        return count + 1, going, add_scaled(smoothed, xp.where(going, new.left / norm, 0), direction), new, best

    start = Solved(jax.tree.map(xp.zeros_like, b), b, initial, xp.zeros((), initial.dtype))
    state = np.int32(0), initial > 0, first, start, start if keep_best else None
    *_, last, best = while_loop(lambda state: (state[0] < most) & any_lane(state[1]), step, state)
    found: Any = best if keep_best else last
    return found._replace(left=safe_divide(found.left, initial))
