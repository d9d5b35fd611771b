"""The augmented Lagrangian of a loss with a corner, such as the hinge or the pinball.

The loss of a residual r is the largest `u·r - own·u²/2` over multipliers u from `low` to `high`. A penalty on the
distance from the last estimate of u smooths the corner: `u = clip(u₀ + r / width, low, high)`. The cost is then
piecewise quadratic, and only the rows whose u is strictly inside have curvature. Near its minimum u₀ takes the value of
u and the width shrinks, until u no longer changes, which is the optimum of the loss itself.
"""

from typing import Any, NamedTuple

from jax import Array

from jaxml._core.backend.control import select, when
from jaxml._core.backend.namespace import xp


class Smoothed(NamedTuple):
    """`multipliers` is u₀. `high` is `None` for no upper bound, and `own` is the loss's own part of the width."""

    multipliers: Array
    width: Array
    low: Any
    high: Any
    own: float

    def unclipped(self, residuals: Array) -> Array:
        return self.multipliers + residuals / self.width

    def at(self, residuals: Array) -> Array:
        """u, the slope of the smoothed loss."""
        return xp.clip(self.unclipped(residuals), self.low, self.high)

    def is_curved(self, u: Array) -> Array:
        # Such masks multiply, since NumPy's `where` takes five times as long.
        return u > self.low if self.high is None else (u > self.low) & (u < self.high)

    def aim(self, residuals: Array, u: Array, renewed: Array) -> tuple[Array, Array]:
        """The slopes and the curved rows of Newton's model. Just after a renewal, the rows that had curvature are
        expected to have it again."""

        def as_expected() -> tuple[Array, Array]:
            expected = renewed & self.is_curved(self.multipliers)
            return xp.where(expected, self.unclipped(residuals), u), expected | self.is_curved(u)

        return as_expected() if u.size <= 2**12 else when(renewed, as_expected, (u, self.is_curved(u)))

    def drift(self, u: Array) -> Array:
        """How far each residual is from one at which u is a true slope of the loss."""
        drift = self.width * (u - self.multipliers)
        return drift - self.own * u if self.own else drift

    def slope(self, residuals: Array) -> Array:
        """Of the loss itself."""
        if self.own:
            return xp.clip(residuals / self.own, self.low, self.high)
        is_above = (residuals > 0).astype(residuals.dtype)
        return self.high * is_above + self.low * (1 - is_above)

    def slack(self, residuals: Array, slope: Array, u: Array) -> Array:
        """Each row's part of the duality gap, as a product, so that it is exactly 0 where u is the loss's `slope`."""
        return (slope - u) * (residuals - self.own / 2 * (slope + u) if self.own else residuals)

    def renewed(self, renew: Array, u: Array, width: Array) -> "Smoothed":
        width = select(renew, width, self.width)
        multipliers = select(renew, u * (1 - self.own / width) if self.own else u, self.multipliers)
        return self._replace(multipliers=multipliers, width=width)
