"""The minimum of a quadratic plus a weighted L1 norm, by matrix products.

Coordinate descent is the usual way, but its scalar steps suit no accelerator and crawl on correlated columns.
Here accelerated proximal gradient steps (FISTA) find which entries are 0, and a Newton step solves for the rest.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import any_lane, repeat, select, while_loop
from jaxml._core.backend.factors import solve_among
from jaxml._core.backend.linalg import eps, matmul
from jaxml._core.backend.namespace import xp
from jaxml._core.solve.conjugate import conjugate_steps

_ROUNDS = 9
_CHEAP = 256
_GRADIENT_STEPS, _FIRST_GRADIENT_STEPS = 60, 8
_PRODUCT_GRADIENT_STEPS, _CONJUGATE_STEPS, _DAMPING = 20, 80, 1e-5  # where each step is two passes over the rows


class Product(NamedTuple):
    """A Hessian that is too large to hold: `times(vectors [t, s])`."""

    times: Callable[[Array], Array]


def solve_lasso(
    hessian: Float[Array, "s s"] | Product,
    slope: Float[Array, "s"],
    l1: Float[Array, "s"],
    start: Float[Array, "s"],
    enough: Array,
    limits: tuple[Array, Array] | None,
    share: float,
) -> tuple[Float[Array, "s"], Array]:
    """The step d that minimises `slope·d + ½ dᵀ hessian d + Σ l1·|start + d|`, and the descent that is left.

    `hessian` has a unit diagonal. An entry that ends at 0 has exactly `d = -start`. It stops once what is left
    is small beside `enough`, or is a `share` of what it has gained. `limits` are the least and the greatest d.
    """
    held = not isinstance(hessian, Product)
    cheap = held and len(start) <= _CHEAP  # to factorise, so that a Newton step is worth trying early

    def times(v: Array) -> Array:
        if isinstance(hessian, Product):
            return hessian.times(v.reshape(-1, len(start))).reshape(v.shape)
        return matmul(hessian, v) if v.ndim == 1 else matmul(v, hessian)

    def on_face(free: Array, b: Array) -> tuple[Array, Array]:
        """`H⁻¹b` among the free entries, and `bᵀH⁻¹b`."""
        if isinstance(hessian, Product):
            x = conjugate_steps(lambda v: free * times(v) + _DAMPING * v, b, lambda r: r, 1e-3, _CONJUGATE_STEPS)
            return x, xp.sum(x * b)
        return solve_among(hessian, free, b)

    rate = 1 / _largest_eigenvalue(times, start, 16 if held else 10)

    def limited(d: Array) -> Array:
        return d if limits is None else xp.clip(d, *limits)

    def proximal(d: Array, g: Array, rate: Array | float) -> Array:
        # In terms of the step, so that one far smaller than `start` keeps its digits.
        return limited(xp.minimum(xp.maximum(-start, d - rate * (g + l1)), d - rate * (g - l1)))

    def change(d: Array, g: Array, moves: Float[Array, "t s"]) -> Float[Array, "t"]:
        """How the objective changes from `d`, where its smooth part has gradient `g`."""
        return xp.sum(moves * (g + times(moves) / 2) + l1 * l1_change(start + d, moves), axis=1)

    def accelerate(state: tuple[Any, ...]) -> tuple[Any, ...]:
        d, ahead, age = state
        new = proximal(ahead, slope + times(ahead), rate)
        age = (age + 1) * (((ahead - new) * (new - d)).sum() <= 0)  # restart when momentum points uphill
        return new, new + age / (age + 3) * (new - d), age

    def newton(d: Array) -> tuple[Array, Array]:
        """The best point along the Newton step for the present signs, entries stopping at 0 or at a limit."""
        g, here = slope + times(d), start + d
        free = (here != 0) | (l1 == 0)
        free = free if limits is None else free & (d > limits[0]) & (d < limits[1])
        step, descent = on_face(free, -xp.where(free, g + l1 * xp.sign(here), 0))
        reach = xp.where((here * step < 0) & (l1 > 0), -here / step, xp.inf)
        first = xp.minimum(xp.min(reach), 1)
        if limits is not None:
            room = xp.where(step == 0, xp.inf, (xp.where(step > 0, limits[1], limits[0]) - d) / step)
            first = xp.minimum(first, xp.min(room) * (1 + 4 * eps(d.dtype)))
        lengths = xp.append(
            first ** xp.linspace(0, 1, 15 if held else 5, dtype=d.dtype)[:-1], xp.stack([first, 0 * first])
        )[:, None]
        ends = limited(xp.where(lengths >= reach, -start, d + lengths * step))
        best = xp.argmin(xp.nan_to_num(change(d, g, ends - d), nan=xp.inf))
        return ends[best], xp.where((first == 1) & held, 0, descent)

    def improve(state: tuple[Any, ...]) -> tuple[Any, ...]:
        count, d, _, going = state
        d, _, _ = repeat(
            select(cheap & (count <= 1), _FIRST_GRADIENT_STEPS, _GRADIENT_STEPS if held else _PRODUCT_GRADIENT_STEPS),
            accelerate,
            (d, d, xp.zeros((), d.dtype)),
        )
        d, cut_short = newton(d)
        left = cut_short + xp.sum((proximal(d, slope + times(d), 1) - d) ** 2)
        gained = -change(xp.zeros_like(d), slope, d[None])[0]
        return count + 1, *select(going, (d, left, left > xp.maximum(enough / 16, share * gained)), state[1:])

    state = np.int32(0), xp.zeros_like(start), xp.full_like(enough, xp.inf), np.True_
    _, d, left, _ = while_loop(lambda state: (state[0] < (_ROUNDS if held else 1)) & any_lane(state[3]), improve, state)
    return d, left


def l1_change(before: Array, move: Array) -> Array:
    """`|before + move| - |before|`, with the digits of a move that is far smaller than `before`."""
    after = before + move
    return xp.where(before * after > 0, xp.sign(before) * move, abs(after) - abs(before))


def _largest_eigenvalue(times: Callable[[Array], Array], like: Array, steps: int) -> Array:
    """An estimate from above, by the power method, for a matrix with a unit diagonal."""

    def power(v: Array) -> Array:
        return times(v / xp.maximum(xp.sqrt((v * v).sum()), 1e-30))

    v = repeat(steps, power, xp.cos(xp.arange(len(like), dtype=like.dtype) ** 2))
    return 1.2 * xp.maximum(xp.linalg.norm(v), 1)
