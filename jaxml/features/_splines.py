"""A B-spline basis for each column, so that a linear model can follow a curve."""

import dataclasses
from typing import Any

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import for_each, pytree, static, stop_gradient
from jaxml._core.backend.linalg import nan_unless, safe_divide
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled, kernel
from jaxml._core.backend.quantiles import moving_quantile
from jaxml._core.evaluation import evaluate
from jaxml._core.info import closed_form
from jaxml._core.inputs import checks, placement, settings
from jaxml._core.inputs.calls import method_of_rows, on_whole_rows
from jaxml._core.inputs.frames import Names, names_or_numbers
from jaxml._core.inputs.validation import IN_MEMORY
from jaxml._core.model import TableModel
from jaxml._core.rows.rows import Rows
from jaxml._core.saved import saved_as
from jaxml._core.solve import driver


@saved_as("features.Splines")
@pytree
class Splines(TableModel):
    """Each column's `knots [n, knots]`, from its least value to its greatest."""

    degree: int = static()
    knots: Array

    @property
    def _count(self) -> int:
        return self.knots.shape[-1] + self.degree - 1

    @property
    def output_names(self) -> Names:
        """The names of the columns of `transform`, such as `age spline 0`."""
        names = names_or_numbers(self.feature_names, self._columns)
        return tuple(f"{name} spline {i}" for name in names for i in range(self._count))

    @method_of_rows
    def transform(self, X: Any) -> Float[Array, "m outputs"]:
        """`knots + degree - 1` outputs for each column, which sum to 1. Past the outer knots they stay as they are."""
        outputs = self._columns * self._count
        return self._by_row(_transform, X, self.knots, self.degree, results=outputs)

    def _sizes(self) -> dict[str, Any]:
        return {"features": self.knots.shape[-2], "knots": self.knots.shape[-1], "degree": self.degree}


def _transform(rows: Rows, knots: Array, degree: int) -> Array:
    return rows.map(_basis, knots, degree, width=4 * knots.size)


@kernel
def _basis(knots: Array, degree: int, x: Array, w: Array) -> Array:
    """By the recursion of Cox and de Boor. The knots go on outward at the spacing of the outer two."""
    first, last, steps = knots[:, :1], knots[:, -1:], np.arange(1, degree + 1, dtype=x.dtype)
    before, after = first - (knots[:, 1:2] - first) * steps[::-1], last + (last - knots[:, -2:-1]) * steps
    t, x = xp.concatenate([before, knots, after], axis=1), x[:, :, None]
    x = xp.where(x < first, first, xp.where(x > last, last, x))
    # The greatest value belongs to the last interval that is not empty.
    basis = ((t[:, :-1] <= x) & (t[:, :-1] < last) & ((x < t[:, 1:]) | (t[:, 1:] == last))).astype(x.dtype)
    for d in range(1, degree + 1):
        share = safe_divide(x - t[:, :-d], t[:, d:] - t[:, :-d])
        basis = (share * basis)[..., :-1] + ((1 - share) * basis)[..., 1:]
    return (basis + 0 * x).reshape(len(x), basis.shape[1] * basis.shape[2])  # a traced NaN stays one


@on_whole_rows
def splines(X: Any, *, knots: int = 5, degree: int = 3, sample_weight: Any = None) -> Splines:
    """Put `knots` at evenly spaced quantiles of each column. Between them, a fit is then a polynomial of `degree`.

    Each column's outputs sum to 1, as an intercept does, so give the model that follows some `l2`. Fill any gaps first.

    >>> splines([[0.0], [1.0], [4.0]], knots=3, degree=1).transform([[2.5]]).tolist()
    [[0.0, 0.5, 0.5]]
    """
    knots, degree = (
        settings.count("knots", knots, least=2, most=1000),
        settings.count("degree", degree, least=0, most=10),
    )
    data = checks.check_rows(X, sample_weight, tags=IN_MEMORY)
    return dataclasses.replace(evaluate(_fit, placement.for_one_pass(data), knots, degree), feature_names=data.names)


@compiled
def _fit(rows: Rows, count: int, degree: int) -> Splines:
    """The quantiles interpolate as NumPy's do, with each row repeated by its weight."""
    X, w = rows.whole()
    w = stop_gradient(w)
    w = w / xp.minimum(xp.min(xp.where(w > 0, w, np.inf)), 1)
    places = np.linspace(0, 1, count, dtype=rows.dtype) * (xp.sum(w) - 1)
    ranks = xp.stack([xp.floor(places), xp.floor(places) + 1])
    above = xp.maximum(xp.sum(w) - ranks - 0.5, 0).ravel()

    def of_column(x: Array) -> Array:
        low, high = for_each(lambda allowance: moving_quantile(x, w, allowance), above).reshape(2, count)
        inner = xp.minimum(low + (places - ranks[0]) * (high - low), high)[1:-1]
        return xp.concatenate(
            [xp.min(xp.where(w > 0, x, np.inf))[None], inner, xp.max(xp.where(w > 0, x, -np.inf))[None]]
        )

    info = closed_form(nan_unless(rows.valid, xp.zeros((), rows.dtype)), None)
    return Splines(info, None, degree, driver.nan_if_invalid(info, for_each(of_column, X.T)))
