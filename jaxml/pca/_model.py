"""The fitted PCA."""

import dataclasses
from typing import Any

from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import pytree, static
from jaxml._core.backend.linalg import Operator, matmul, row_products, safe_divide, safe_sqrt
from jaxml._core.backend.programs import compiled, kernel
from jaxml._core.inputs import arrays, settings
from jaxml._core.inputs.calls import method_of_rows, on_each_row
from jaxml._core.inputs.results import as_python
from jaxml._core.inputs.validation import CENTRED, InputTags
from jaxml._core.model import Parametric, TableModel
from jaxml._core.rows.rows import Rows
from jaxml._core.saved import saved_as
from jaxml.pca import _gaps
from jaxml.pca._objective import Params

WITH_GAPS = InputTags(missing=True)


@saved_as("pca.PCA")
@pytree
class PCA(TableModel, Parametric):
    """Fitted principal axes.

    Attributes:
        components: `[k, n]`, orthonormal rows by falling variance, the largest entry of each being positive.
            After a traced fit with `retain`, the rows from `n_components` on are zeros.
        explained_variance: `[k]`, the variance along each, divided by m.
        explained_ratio: `[k]`, its share of the total.
        noise_variance: with `allow_missing`, the variance along each direction that was not kept; else `None`.
    """

    whiten: bool = static()
    components: Array
    mean: Array
    explained_variance: Array
    explained_ratio: Array
    _count: Array
    noise_variance: Array | None = None

    @property
    def _TAGS(self) -> InputTags:  # type: ignore[override]
        return CENTRED if self.noise_variance is None else WITH_GAPS

    @property
    def params(self) -> Params:
        return Params(self.components, self.mean)

    @property
    def n_components(self) -> Any:
        """How many components are in use; an array for a traced or batched model."""
        return as_python(self._count)

    @method_of_rows
    def transform(self, X: Any) -> Float[Array, "m k"]:
        """The coordinates of each row. With `whiten` they have variance 1, or are 0 along an axis of no variance."""
        model = self.params, self.explained_variance, self.noise_variance
        return self._by_row(_transform, X, model, self.whiten, results=self.components.shape[-2])

    @on_each_row
    def inverse_transform(self, Z: Any) -> Float[Array, "m n"]:
        """The rows that have the coordinates `Z [m, k]`. A batch of models also takes its own `transform`."""
        Z, k = arrays.as_numbers("Z", Z)[0], self.components.shape[-2]
        if Z.ndim < 2 or Z.shape[:-2] not in ((), self.batch_shape) or Z.shape[-1] != k:
            raise ValueError(f"Z must have shape [m, {k}], a column per component, not {list(Z.shape)}.")
        Z = settings.parameter("Z", Z, self.mean.dtype, Z.shape)
        return _inverse_transform(self.params, self.explained_variance, Z, self.whiten)

    @property
    def _interchangeable(self) -> int:
        return self.components.shape[-2]

    def _signature(self, X: Any, sample_weight: Any) -> Array:
        return self.transform(self._counted(X, sample_weight))

    def _reordered(self, order: Array, signs: Array) -> "PCA":
        sizes = {name: getattr(self, name)[order] for name in ("explained_variance", "explained_ratio")}
        components = self.components[order] * signs[:, None].astype(self.mean.dtype)
        return dataclasses.replace(self, components=components, **sizes)

    def _sizes(self) -> dict[str, Any]:
        return {"k": self.components.shape[-2], "features": self.components.shape[-1], "whiten": self.whiten}


def _transform(rows: Rows, model: tuple[Params, Array, Array | None], whiten: bool) -> Array:
    (components, mean), values, noise = model
    if noise is not None:
        z = rows.map(kernel(_gaps.coordinates), components, mean, values, noise, width=_gaps.width(rows.n, len(values)))
        return safe_divide(z, safe_sqrt(values)) if whiten else z
    axes = safe_divide(components, safe_sqrt(values)[:, None]) if whiten else components
    return rows.map(_coordinates, axes, mean, width=len(axes), at_least=len(axes))


def _coordinates(axes: Array, mean: Array, x: Array, w: Array) -> Array:
    return x.centred_products(axes, mean).T if isinstance(x, Operator) else row_products(x - mean, axes)


@compiled
def _inverse_transform(params: Params, values: Array, Z: Array, whiten: bool) -> Array:
    axes = params.components * safe_sqrt(values)[..., None] if whiten else params.components
    return matmul(Z, axes) + params.mean[..., None, :]
