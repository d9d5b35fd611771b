"""The negative binomial's `alpha`, by maximum likelihood.

It and the coefficients are fitted in turn. The Fisher information has no term between them, so a few turns suffice.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxml._core.backend.control import any_lane, select, stop_gradient, while_loop
from jaxml._core.backend.derivatives import with_gradient_of
from jaxml._core.backend.linalg import eps
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled
from jaxml._core.info import Info
from jaxml._core.inputs.results import can_be_read
from jaxml._core.linear.objective import Linear
from jaxml._core.solve.status import Status, first_status, succeeded

_LEAST, _MOST = math.log(1e-12), math.log(1e8)
_MOST_TURNS, _MOST_STEPS = 30, 60
_SHIFT = 6  # from which the series of the digamma function is accurate


def fit_both(
    fit: Callable[[Array, Linear | None], tuple[Linear, Info]],
    means: Callable[[Linear], Array],
    y: Array,
    w: Array,
    first: Linear,
    inputs: Any,
) -> tuple[Linear, Info, Array]:
    """`fit(alpha, init)` at the best `alpha`, which is returned too. `inputs` are all that may be traced."""
    tol, is_readable = 30 * eps(w.dtype) ** 0.75, can_be_read(inputs)

    def turn(state: tuple[Any, ...]) -> tuple[Any, ...]:
        count, _, _, log_alpha, start, _ = state
        params, info = stop_gradient(fit(_exp(log_alpha), start))
        better, is_going = _next(log_alpha, *stop_gradient((means(params), y, w)), info, tol)
        return count + 1, is_going, log_alpha, better, _restart(info, params, first), (params, info)

    zero: Any = np.zeros((), w.dtype)
    state: Any = np.int32(0), np.True_, zero, zero, first, None
    if is_readable:
        while state[1] and state[0] < _MOST_TURNS:
            state = turn(state)
        return state[5][0], _ended(state[5][1], state[1]), _exp(state[2])

    _, is_going, log_alpha, _, start, _ = lax.while_loop(
        lambda state: state[1] & (state[0] < _MOST_TURNS), lambda state: (*turn(state)[:-1], None), state
    )

    # The slope in alpha is 0 at the optimum, and stays so as the inputs move.
    def at(log_alpha: Array) -> tuple[tuple[Any, Array], Info]:
        params, info = fit(xp.exp(log_alpha), start)
        return ((params, info.cost, xp.exp(log_alpha)), _slope(log_alpha, means(params), y, w)), info

    (found, slope), (changes, curvature), info = jax.jvp(at, (log_alpha,), (zero + 1,), has_aux=True)
    move = xp.where(log_alpha > _LEAST + 1, (stop_gradient(slope) - slope) / stop_gradient(curvature), 0)
    moved = jax.tree.map(lambda value, change: value + move * stop_gradient(change), found, changes)
    params, cost, alpha = with_gradient_of(found, lambda moved: moved, moved)
    return params, _ended(dataclasses.replace(info, cost=cost), is_going), alpha


@compiled
def _restart(info: Info, params: Linear, first: Linear) -> Linear:
    """From far along a direction with no minimum, a fit could not tell that there is none."""
    return stop_gradient(select(succeeded(info._code), params, first))


@compiled
def _exp(log_alpha: Array) -> Array:
    return xp.exp(log_alpha)


@compiled
def _ended(info: Info, is_going: Array) -> Info:
    return dataclasses.replace(info, _code=first_status((is_going, Status.MAX_STEPS), otherwise=info._code))


@compiled
def _next(log_alpha: Array, mean: Array, y: Array, w: Array, info: Info, tol: float) -> tuple[Array, Array]:
    """The best `log(alpha)` for these means, by Newton's method within a bracket, and whether that is a change."""

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        count, is_going, t, low, high = state
        slope, ahead = (_slope(t + shift, mean, y, w) for shift in (0, 0.01))
        low, high = xp.where(slope > 0, t, low), xp.where(slope > 0, high, t)
        newton = t + xp.clip(0.01 * slope / (slope - ahead), -4, 4)
        new = xp.where((newton >= low) & (newton <= high), newton, (low + high) / 2)
        return count + 1, is_going & (abs(new - t) > tol / 4), select(is_going, new, t), low, high

    first = np.int32(0), np.True_, log_alpha, xp.full_like(log_alpha, _LEAST), xp.full_like(log_alpha, _MOST)
    best = while_loop(lambda state: any_lane(state[1]) & (state[0] < _MOST_STEPS), step, first)[2]
    # What matters is the change in a variance, `μ·(1 + alpha·μ)`, which is none near Poisson's.
    excess = xp.exp(xp.maximum(best, log_alpha)) * xp.max(xp.where(w > 0, mean, 0))
    is_going = (abs(best - log_alpha) > tol) & (abs(best - log_alpha) * excess > tol / 1000)
    return best, is_going & xp.isfinite(info.cost)


def _slope(log_alpha: Array, mean: Array, y: Array, w: Array) -> Array:
    """Of the log likelihood in `log(alpha)`. With `r = 1/alpha` and `t = (y - μ) / (μ + r)`, a row's is

        -r·[ψ(r + y) - ψ(r) - log(1 + y/r) + log(1 + t) - t].

    For a small alpha the terms cancel to first order, so they are written as terms of second order."""
    r, mean = xp.exp(-log_alpha), xp.where(w > 0, mean, 1)
    a, b, t = 1 / (r + _SHIFT), 1 / (r + _SHIFT + y), (y - mean) / (mean + r)
    total = sum(y / (r + j) / (r + j + y) for j in range(_SHIFT)) + _log_ratio(
        -_SHIFT * a * y / (r + y), r * a / b / (r + y)
    )
    total += y * a * b * (1 / 2 + (a + b) / 12) - (a**4 - b**4) / 120 + (a**6 - b**6) / 252 - (a**8 - b**8) / 240
    is_small = abs(t) < 0.05
    near = t * is_small
    series: Any = 0
    for k in range(7 if t.dtype == np.float32 else 13, 1, -1):
        series = 1 / k - near * series
    total += xp.where(is_small, -near * near * series, _log_ratio(t, (y + r) / (mean + r)) - t)
    return -r * xp.sum(w * total)


def _log_ratio(excess: Array, ratio: Array) -> Array:
    """`log(ratio)`, where `ratio = 1 + excess`, from whichever has more digits."""
    return xp.where(excess > -0.5, xp.log1p(xp.maximum(excess, -0.5)), xp.log(ratio))
