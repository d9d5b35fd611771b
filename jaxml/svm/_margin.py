"""What the conditions of optimality say about one machine's rows.

Throughout, `a` is a row's multiplier with the sign of its label, and `v` the intercept that would put the row on the
margin. At the optimum no row whose `a` could rise has a higher `v` than one whose `a` could fall.
"""

from typing import NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.linalg import safe_divide
from jaxml._core.backend.namespace import xp

_AT_BOUND = 1e-3


class Box(NamedTuple):
    """The bounds on `a`."""

    low: Array
    high: Array

    @classmethod
    def of(cls, y: Array, most: Array) -> "Box":
        return cls(xp.where(y > 0, 0, -most), xp.where(y > 0, most, 0))

    def sides(self, a: Array, v: Array) -> tuple[Array, Array]:
        """`v` where `a` can rise, and `-v` where it can fall; -inf elsewhere."""
        return xp.where(a < self.high, v, -np.inf), xp.where(a > self.low, -v, -np.inf)

    def free(self, a: Array) -> Array:
        return (a > self.low) & (a < self.high)

    def snapped(self, a: Array) -> Array:
        """`a`, on its bounds if all of it is nearly there."""
        share = safe_divide(xp.abs(a), self.high - self.low)
        cornered = xp.all(xp.abs(share - 0.5) > 0.5 - _AT_BOUND) & xp.any(share > 0.5)
        return xp.where(cornered, xp.where(share > 0.5, self.low + self.high, 0), a)

    def deciders(self, a: Array, v: Array) -> Float[Array, "m"]:
        """The weights with which `v` averages to the intercept.

        With no free row, a whole interval is optimal, and the two rows at its ends give its middle, as in LIBSVM.
        """
        a = self.snapped(a)
        ends = [(side == xp.max(side)) & (side > -np.inf) for side in self.sides(a, v)]
        weights = sum(safe_divide(end.astype(v.dtype), xp.sum(end, dtype=v.dtype)) for end in ends)
        weights = xp.where(xp.any(self.free(a)), self.free(a), weights)
        return safe_divide(weights, xp.sum(weights))
