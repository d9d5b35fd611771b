"""Line searches. `backtrack` is part of the solver's loop: a step evaluates one point, and keeps it or backtracks.

optax's line searches loop inside a step. Under `vmap` every lane then pays for the slowest, and they take their last
point even when the search has failed.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array

from jaxml._core.backend.control import any_lane, while_loop
from jaxml._core.backend.linalg import eps, safe_divide
from jaxml._core.backend.namespace import xp


def backtrack(
    before: Array, after: Array, slope_before: Array, slope_after: Array, scale: Array
) -> tuple[Array, Array]:
    """Whether to accept a step that takes the cost from `before` to `after`, and by what factor to shorten it if not.

    The slopes are the cost's derivatives along the whole step, at its two ends, and `scale` is the size of the cost's
    terms. Near the optimum the change in cost is below rounding, so the slopes decide there (the approximate Wolfe
    conditions of Hager and Zhang, 2005).
    """
    rounding = eps(before.dtype) * scale
    decreased = after < before + 1e-4 * slope_before - 4 * rounding
    level = (after <= before + 256 * rounding) & (slope_after <= -0.8 * slope_before)
    # Far into a flat tail of the loss, the gradient no longer shows whether there is a minimum.
    is_in_tail = (after > before + slope_before / 5 + 4 * rounding) & (abs(slope_after) < -slope_before / 20)
    minimum_of_parabola = -slope_before / (2 * (after - before - slope_before))
    return (decreased | level) & ~is_in_tail & xp.isfinite(slope_after), xp.fmin(
        xp.fmax(minimum_of_parabola, 0.01), 0.5
    )


def root_of_slope(derivatives: Callable[[Array], tuple[Array, Array]], decrement: Array) -> Array:
    """About the minimum of a convex cost along a line, if it can be evaluated there with no pass over the rows.

    `derivatives(t)` gives the slope, which rises from `-decrement` at 0, and the curvature. This is Newton's method,
    safeguarded by bisection, for each entry of `decrement` on its own.
    """

    def refine(state: tuple[Any, ...]) -> tuple[Any, ...]:
        count, going, t, low, high = state
        slope, curvature = derivatives(t)
        going = going & (abs(slope) > 0.05 * decrement)
        low, high = xp.where(slope < 0, t, low), xp.where(slope < 0, high, t)
        newton = t - safe_divide(slope, curvature)
        middle = xp.where(high == np.inf, 4 * t, xp.where(low > 0, xp.sqrt(low * high), high / 8))
        trial = xp.where((newton > low) & (newton < high) & (count % 4 < 3), newton, middle)
        return count + 1, going, xp.where(going, trial, t), low, high

    one = xp.ones_like(decrement)
    state = np.int32(0), decrement > 0, one, 0 * one, np.inf * one
    _, going, t, low, _ = while_loop(lambda state: (state[0] < 40) & any_lane(state[1]), refine, state)
    return xp.where(decrement > 0, xp.where(going, low, t), 0)
