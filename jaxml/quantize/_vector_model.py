"""The model of a product or a residual quantizer."""

import dataclasses
import math
from typing import Any, Self

import jax
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxml._core.backend import platform
from jaxml._core.backend.control import pytree, static
from jaxml._core.backend.namespace import xp
from jaxml._core.inputs import arrays, settings, validation
from jaxml._core.inputs.calls import method_of_rows, on_any_rows, on_each_row, reshaped
from jaxml._core.inputs.validation import IN_MEMORY
from jaxml._core.model import Parametric, TableModel
from jaxml._core.saved import saved_as
from jaxml.quantize import _codes, _search
from jaxml.quantize._inputs import as_codes


@saved_as("quantize.VectorQuantizer")
@pytree
class VectorQuantizer(TableModel, Parametric):
    """A row is replaced by one level of each of the `codebooks [parts, levels, width]`.

    In a `"product"` quantizer they lie side by side, and a part that is narrower than the first ends in a column of
    zeros. In a `"residual"` one they are added up.
    """

    kind: str = static()
    _features: int = static()
    codebooks: Float[Array, "parts levels width"]

    @property
    def params(self) -> Array:
        return self.codebooks

    @property
    def _coder(self) -> _codes.Coder:
        return _codes.Coder(self.codebooks, self._features, self.kind == "product")

    @method_of_rows
    def encode(self, X: Any) -> Int[Array, "m parts"]:
        """The codes of each row, in the smallest unsigned integer type. Those of a traced NaN are arbitrary."""
        return self._by_row(_codes.encode, X, self._coder)

    @on_each_row
    def decode(self, codes: Any) -> Float[Array, "... n"]:
        """The rows that `codes [..., parts]` stand for; NaN for a traced code that is out of range."""
        codes = self._as_codes(codes)
        if not jax.export.is_symbolic_dim(rows := math.prod((*self.batch_shape, *codes.shape[:-1]))):
            size = 3 * rows * self._features * self.codebooks.dtype.itemsize
            platform.require_memory(size, f"Decoding {rows:,} rows", "Pass a slice of the codes at a time.")
        return self._apply(_decode, codes, self._coder)

    @on_any_rows
    def search(self, queries: Any, codes: Any, k: int, *, metric: str = "euclidean") -> tuple[Array, Array]:
        """For each query, the `k` best of the rows that `codes` stand for: `(indices, values)`, best first.

        It agrees with an exact search of the decoded rows, and holds neither those nor every query's distances.
        Of rows that tie, any may be given.

        Args:
            queries: `[..., n]`, which are not quantized. The results are `[..., k]`.
            codes: `[m, parts]`, as from `encode`. A NumPy array may be a memory map.
            metric: the values are the squared `"euclidean"` distances, or the `"dot"` products, whose best is highest.
        """
        is_dot = settings.choice("metric", metric, ["euclidean", "dot"]) == "dot"
        k, codes, dtype = settings.count("k", k), self._as_codes(codes), self.codebooks.dtype
        if codes.ndim != 2:
            cure = " For each model's own codes, use jax.vmap." * bool(self.batch_shape)
            raise ValueError(f"codes must have shape [m, {codes.shape[-1]}], not {list(codes.shape)}.{cure}")
        if k > len(codes):
            raise ValueError(f"k is {k:,}, but there are only {len(codes):,} codes. Ask for fewer.")
        platform.require_countable(len(codes), "codes", "Search a part of them at a time.")
        if hasattr(queries, "keys") and np.ndim(queries) == 1:
            raise TypeError(
                "queries is a series, whose names would be lost. For one row of a frame, pass frame.iloc[[i]]."
            )
        queries, _ = arrays.as_numbers("queries", queries, self.feature_names)
        if queries.shape[-1:] != (self._features,):
            raise ValueError(
                f"queries must have {self._features:,} columns, as in the fit, not shape {list(queries.shape)}."
            )
        table = reshaped(queries, (math.prod(queries.shape[:-1]), self._features))
        validation.require_usable(table, dtype, IN_MEMORY._replace(name="queries"))
        job = f"The {k:,} best for each of {len(table):,} queries"
        platform.require_memory(32 * k * (len(table) + 8 * self._features), job, "Lower k, or pass fewer at a time.")
        found = self._apply(_search.search, (table.astype(dtype), codes), self._coder, k, is_dot)
        indices, values = (reshaped(a, (*self.batch_shape, *queries.shape[:-1], k)) for a in found)
        return indices, values

    def _as_codes(self, codes: Any) -> Any:
        parts, levels, _ = self.codebooks.shape[-3:]
        codes = as_codes(codes, levels)
        if codes.shape[-1:] != (parts,):
            raise ValueError(f"codes must have shape [..., {parts}], as from encode, not {list(codes.shape)}.")
        return codes

    def _with_params(self, params: Array) -> Self:
        if self.kind == "product":
            params = xp.where(_codes.runs_of_columns(self._features, len(params))[1][:, None], params, 0)
        return dataclasses.replace(self, codebooks=params)

    def _sizes(self) -> dict[str, Any]:
        parts, levels, _ = self.codebooks.shape[-3:]
        return {"parts" if self.kind == "product" else "stages": parts, "levels": levels, "features": self._features}


def _decode(codes: Array, coder: _codes.Coder) -> Array:
    return coder.decoded(codes.reshape(-1, codes.shape[-1])).reshape(*codes.shape[:-1], coder.n)
