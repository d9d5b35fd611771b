"""The line search. It is folded into the solver's loop: each step evaluates one point, and keeps it or backtracks.

optax's line searches loop inside a step. Under `vmap` every lane then pays for the slowest, and they take their last
point even when the search has failed.
"""

from jax import Array

from jaxml._core.host import xp
from jaxml._core.math.linalg import eps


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
    minimum_of_parabola = -slope_before / (2 * (after - before - slope_before))
    return (decreased | level) & xp.isfinite(slope_after), xp.fmin(xp.fmax(minimum_of_parabola, 0.01), 0.5)
