"""Conjugate gradients over pytrees."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxml._core.host import xp
from jaxml._core.math.linalg import add_scaled, eps, inner, safe_divide
from jaxml._core.tracing import any_lane, select, while_loop

Multiply = Callable[[Any], Any]


class Solved(NamedTuple):
    """Where conjugate gradients stopped.

    Attributes:
        last: the last iterate, whose residual is `residual`.
        best: the iterate with the least residual, which leaves the share `left` of its square.
        decrement: `bᵀ last`, summed over all the systems.
    """

    last: Any
    residual: Any
    best: Any
    left: Array
    decrement: Array


def conjugate_gradient(multiply: Multiply, b: Any, precondition: Multiply) -> Any:
    """Solve a symmetric positive semidefinite system. NaN if no solution is found."""
    solved = conjugate_steps(multiply, b, precondition, eps(jax.tree.leaves(b)[0].dtype) ** 1.5, 2000)
    return jax.tree.map(lambda leaf: xp.where(solved.left <= 1e-4, leaf, np.nan), solved.best)


def conjugate_steps(
    multiply: Multiply, b: Any, precondition: Multiply, share: float, most: int, dot: Callable[..., Array] = inner
) -> Solved:
    """Approach the solution until `share` of the squared residual is left, in at most `most` steps.

    If `dot` gives a number for each row of `b`, each row is a system of its own.
    """
    # Solving at unit size keeps the squared norms in range.
    size = functools.reduce(xp.maximum, [xp.max(abs(leaf)) for leaf in jax.tree.leaves(b)])
    b = jax.tree.map(lambda leaf: leaf / xp.where(size == 0, 1, size), b)
    first = precondition(b)
    initial = dot(b, first)

    def iterate(state: tuple[Any, ...]) -> tuple[Any, ...]:
        count, going, direction, norm, (x, residual, best, least, decrement) = state
        image = multiply(direction)
        length = xp.where(going, safe_divide(norm, dot(direction, image)), 0)
        x, residual = add_scaled(x, length, direction), add_scaled(residual, -length, image)
        smoothed = precondition(residual)
        new = dot(residual, smoothed)
        # On a singular system the iterates drift off once the residual is rounding, so the best is kept.
        best, least = select(new < least, (x, new), (best, least))
        going = (length != 0) & (new > share * initial) & (new < 1e6 * least)
        direction = add_scaled(smoothed, xp.where(going, new / norm, 0), direction)
        return count + 1, going, direction, new, Solved(x, residual, best, least, decrement + xp.sum(length * norm))

    zero = jax.tree.map(xp.zeros_like, b)
    state = np.int32(0), initial > 0, first, initial, Solved(zero, b, zero, initial, xp.zeros((), initial.dtype))
    solved = while_loop(lambda state: (state[0] < most) & any_lane(state[1]), iterate, state)[-1]
    last, residual, best = jax.tree.map(lambda leaf: size * leaf, solved[:3])
    return Solved(last, residual, best, safe_divide(solved.left, initial), size * (size * solved.decrement))
