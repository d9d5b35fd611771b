"""What the conditions of optimality say about one machine's rows.

Throughout, `a` is a row's multiplier with the sign of its label, and `v` the intercept that would put the row on the
margin. At the optimum no row whose `a` could rise has a higher `v` than one whose `a` could fall.
"""

from typing import NamedTuple

import numpy as np
from jax import Array

from jaxml._core.backend.linalg import safe_divide
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.reductions import maxima, sums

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
        most, most_inside = maxima(share, xp.minimum(share, 1 - share))
        return xp.where((most > 0.5) & (most_inside < _AT_BOUND), xp.where(share > 0.5, self.low + self.high, 0), a)

    def middle(self, a: Array, v: Array) -> tuple[Array, Array]:
        """With no free row, a whole interval of intercepts is optimal. This is its middle, as in LIBSVM, and whether
        there is a free row. `a` has been `snapped`."""
        highest, lowest, has_free = maxima(*self.sides(a, v), self.free(a))
        ends = [
            xp.where(end > -np.inf, end, xp.where(other > -np.inf, -other, 0))
            for end, other in ((highest, lowest), (lowest, highest))
        ]
        return (ends[0] - ends[1]) / 2, has_free > 0

    def intercept(self, a: Array, v: Array) -> Array:
        """The mean of `v` over the free rows, or else the `middle`."""
        middle, has_free = self.middle(a := self.snapped(a), v)
        return xp.where(has_free, safe_divide(*sums(xp.where(self.free(a), v, 0), self.free(a))), middle)
