"""Columns of mean 0 and variance 1."""

import dataclasses
from typing import Any

from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import pytree, static
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled
from jaxml._core.evaluation import evaluate
from jaxml._core.info import closed_form
from jaxml._core.inputs import arrays, checks, placement, settings
from jaxml._core.inputs.calls import method_of_rows, on_any_rows, on_each_row
from jaxml._core.inputs.frames import Names
from jaxml._core.inputs.validation import InputTags
from jaxml._core.math.moments import Gaps, estimate
from jaxml._core.model import TableModel
from jaxml._core.rows.rows import Rows
from jaxml._core.saved import saved_as
from jaxml._core.solve import driver


@saved_as("features.Standardizer")
@pytree
class Standardizer(TableModel):
    """Each column's `mean [n]` and `scale [n]`, which is its standard deviation, or 1 if it is constant."""

    mean: Array
    scale: Array
    _allows_missing: bool = static(default=False)

    @property
    def _TAGS(self) -> InputTags:  # type: ignore[override]
        return InputTags(missing=self._allows_missing)

    @property
    def output_names(self) -> Names:
        """The names of the columns of `transform`."""
        return self.feature_names

    @method_of_rows
    def transform(self, X: Any) -> Float[Array, "m n"]:
        """`(X - mean) / scale`."""
        return self._by_row(_transform, X, (self.mean, self.scale), results=self.mean.shape[-1])

    @on_each_row
    def inverse_transform(self, Z: Any) -> Float[Array, "m n"]:
        """`Z·scale + mean`. A batch of models also takes its own `transform`."""
        Z, n = arrays.as_numbers("Z", Z, self.feature_names)[0], self.mean.shape[-1]
        Z = settings.parameter("Z", Z, self.mean.dtype, ("m", n), (*self.batch_shape, "m", n))
        return _inverse_transform(Z, self.mean, self.scale)

    def _sizes(self) -> dict[str, Any]:
        return {"features": self.mean.shape[-1]}


def _transform(rows: Rows, model: tuple[Array, Array]) -> Array:
    return rows.map(_standardized, *model)


def _standardized(mean: Array, scale: Array, x: Array, w: Array) -> Array:
    return (x - mean) / scale


@compiled
def _inverse_transform(Z: Array, mean: Array, scale: Array) -> Array:
    return Z * scale[..., None, :] + mean[..., None, :]


@on_any_rows
def standardize(X: Any, *, allow_missing: bool = False, sample_weight: Any = None) -> Standardizer:
    """Find each column's mean and standard deviation, whose square is divided by m.

    No fit needs this to converge. It is for penalties, kernels and distances, which treat all columns alike.
    With `allow_missing`, NaN cells are left out, and `transform` passes them on.

    >>> standardize([[1.0, 5.0], [3.0, 5.0]]).transform([[4.0, 6.0]]).tolist()
    [[2.0, 1.0]]
    """
    allow_missing = settings.flag("allow_missing", allow_missing)
    data = checks.check_rows(X, sample_weight, tags=InputTags(missing=allow_missing))
    model = evaluate(_fit, placement.for_one_pass(data), allow_missing)
    return dataclasses.replace(model, feature_names=data.names, _allows_missing=allow_missing)


@compiled
def _fit(rows: Rows, has_gaps: bool) -> Standardizer:
    _, (mean,), (variance,) = estimate(rows, 1, "diag", gaps=Gaps() if has_gaps else None)
    info = closed_form(xp.zeros_like(rows.weight), None, xp.isfinite(xp.sum(mean)) & rows.valid)
    return Standardizer(info, None, *driver.nan_if_invalid(info, (mean, xp.sqrt(xp.where(variance > 0, variance, 1)))))
