"""Least squares on a long table, without the Gram matrix of all its rows.

That matrix costs a pass over the rows for every 20 columns or so. That of `s` of the rows is cheaper, and with it
as the preconditioner, each pass of conjugate gradients leaves about `n / s` of the cost's excess.

The `s` rows keep their weights, so their Hessian is at most the whole one. However they were picked, the descent
that they foretell bounds the true one, up to the factor `m / s`. Rows that they do not represent only slow the steps,
and the caller then turns to the whole matrix.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxml._core import hardware
from jaxml._core.data.rows import Rows
from jaxml._core.linear.objective import Family, Linear, Penalty, mean_cost_and_grad
from jaxml._core.linear.pseudoinverse import regular_inverse
from jaxml._core.math.linalg import add_scaled, eps, inner, safe_divide

STRIDES = 4, 6, 8, 12, 16, 24, 32, 64


def stride_for(rows: Rows, columns: int, share: float, grams: int = 1) -> int | None:
    """One row in how many to use for `grams` Gram matrices of `columns`, to leave `share` of the cost soonest. `None`
    if it is sooner to use all."""
    gram = grams * columns**2 / (rows.n * hardware.platform().gram_columns)

    def passes(stride: int) -> float:
        return 1.5 * gram / stride + 1 + math.log(share) / math.log(columns * stride / rows.m)

    strides = [stride for stride in STRIDES if 16 * columns * stride <= rows.m]
    # Short rows are slow to gather, and their Gram matrix is too cheap to repay it.
    if rows.is_sparse or rows.is_in_parts or not strides or gram < 3:
        return None
    best = min(strides, key=passes)
    return best if passes(best) < gram + 3 else None


@functools.partial(jax.jit, static_argnums=(0, 3, 4))
def solve(
    family: Family, rows: Rows, penalty: Penalty, fit_intercept: bool, stride: int
) -> tuple[Linear, Array, Array]:
    """The minimum, its cost, and whether it was reached to within rounding."""
    inverse, pull, squares, regular = regular_inverse(rows.thinned(stride), penalty.l2 / stride, fit_intercept)

    def newton(grad: Linear) -> Linear:
        return jax.tree.map(lambda a: a * (rows.weight / stride), inverse.times(grad))

    def size(params: Linear) -> Array:
        return jnp.sum(params.coef**2 * squares) * (stride / rows.weight)

    def iterate(state: tuple[Any, ...]) -> tuple[Any, ...]:
        params, grad, direction, before, *_ = state
        trial = add_scaled(params, -1, direction)
        cost, there = mean_cost_and_grad(family, trial, rows, penalty)
        # Coefficients can be far off at almost no cost, if columns are nearly collinear or explain little of `y`. So
        # the step must be small too, beside both the residuals and the coefficients.
        rest = newton(there)
        left = jnp.maximum(inner(there, rest), size(rest) / 16)
        reached = left <= share(rows) * cost + eps(rows.dtype) ** 2 * size(trial)
        reached &= size(rest) <= share(rows) * size(trial)
        # The gradient is linear along a line, so one taken near the line's minimum gives that at the minimum. Unlike a
        # product with the Hessian, it also corrects the rounding of earlier steps.
        change = add_scaled(grad, -1, there)
        further = safe_divide(inner(there, direction), inner(change, direction))
        params, grad = add_scaled(trial, -further, direction), add_scaled(there, -further, change)
        step = newton(grad)
        decrement = inner(grad, step)
        direction, going = add_scaled(step, decrement / before, direction), ~reached & (decrement < before / 4)
        return params, grad, direction, decrement, (trial, cost, reached), going

    zero, inf = jax.tree.map(jnp.zeros_like, pull), jnp.full((), jnp.inf, rows.dtype)
    state = inverse.times(pull), zero, zero, inf, (zero, inf, jnp.bool_(False)), regular
    return lax.while_loop(lambda state: state[-1], iterate, state)[-2]


def share(rows: Rows) -> float:
    """The share of the cost that a direct solver may leave."""
    return eps(rows.dtype) ** 1.5
