"""A table of numbers, text and missing values as a table of numbers."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.data import inputs, settings
from jaxml._core.data.blocks import AnyRows
from jaxml._core.data.calls import method_of_rows, on_whole_rows
from jaxml._core.data.categories import Table, opened
from jaxml._core.data.frames import Names, names_or_numbers
from jaxml._core.data.labels import Labels
from jaxml._core.data.validation import InputTags
from jaxml._core.data.vectors import as_weights
from jaxml._core.evaluation import evaluate
from jaxml._core.host import compiled_if_traced, xp
from jaxml._core.math.linalg import nan_unless, safe_divide, set_at
from jaxml._core.math.quantiles import weighted_quantile
from jaxml._core.model import TableModel
from jaxml._core.saved import saved_as
from jaxml._core.solve import driver
from jaxml._core.solve.implicit import straight_through
from jaxml._core.solve.status import Info, closed_form
from jaxml._core.tracing import for_each, is_traced, pytree, static, stop_gradient, vmap
from jaxml.features import _columns

_TAGS = InputTags(parts=False, missing=True)
_NUMBER, _MISSING, _UNSEEN = -1, -2, -3  # beside the codes of levels


@saved_as("features.Layout")
@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Layout:
    """For each column, its levels, or `None` for numbers, and whether an output marks its missing values."""

    levels: tuple[Labels | None, ...]
    gaps: tuple[bool, ...]
    drop_first: bool

    @functools.cached_property
    def whole(self) -> "Layout":
        """With every level."""
        return dataclasses.replace(self, drop_first=False)

    @functools.cached_property
    def outputs(self) -> np.ndarray:
        """For each output, a row of its column and of the code that it marks."""
        marked = (
            [_NUMBER] if levels is None else [*range(len(levels)), *[_MISSING] * gap][self.drop_first :]
            for levels, gap in zip(self.levels, self.gaps, strict=True)
        )
        return np.array([(j, code) for j, each in enumerate(marked) for code in each], np.int32).reshape(-1, 2)


@saved_as("features.Encoder")
@pytree
class Encoder(TableModel):
    """A fitted encoding. `medians [n]` fill the gaps in the numeric columns, and are 0 for the others."""

    _layout: Layout = static()
    medians: Array
    _seen: Array  # which outputs, those that drop_first leaves out among them, had rows of any weight

    _TAGS = _TAGS

    @property
    def categories(self) -> list[np.ndarray | None]:
        """The levels of each column, in the order of the outputs, or `None` for a numeric one."""
        return [None if levels is None else levels.values for levels in self._layout.levels]

    @property
    def output_names(self) -> Names:
        """The names of the columns of `transform`, such as `age`, `sex=male` and `deck is missing`."""
        return self._names(self._layout.outputs)

    def _absent_in_some(self) -> tuple[Any, ...]:
        """The levels that some models of a batch saw and others did not."""
        seen, outputs = np.asarray(self._seen), self._layout.whole.outputs
        return self._names(outputs[seen.any(axis=0) & ~seen.all(axis=0) & (outputs[:, 1] != _NUMBER)])

    def _names(self, outputs: np.ndarray) -> tuple[Any, ...]:
        names, levels = names_or_numbers(self.feature_names, len(self._layout.levels)), self.categories

        def name(j: int, code: int) -> Any:
            if code >= 0:
                return f"{names[j]}={levels[j][code]}"  # type: ignore[index]
            return names[j] if code == _NUMBER else f"{names[j]} is missing"

        return tuple(name(*output) for output in outputs)

    @method_of_rows
    def transform(self, X: Any) -> Float[Array, "m outputs"]:
        """The columns in their order, each as itself or one-hot. A level that the fit did not see gives zeros."""
        return self._by_row(_transform, X, (self.medians, self._seen), self._layout, results=len(self._layout.outputs))

    def _read(self, X: Any) -> inputs.Named:
        if getattr(X, "ndim", 2) == 1:
            raise ValueError("X must be a table, even for one row, such as frame.iloc[[0]] or X[:1].")
        table = opened(X, self.feature_names)
        inputs.check_columns(table.n, len(self._layout.levels))
        return inputs.Named(_numbered(table, self._layout.levels), table.names)

    def _sizes(self) -> dict[str, Any]:
        return {"features": len(self._layout.levels), "outputs": len(self._layout.outputs)}


def _marks(x: Array, layout: Layout) -> Array:
    column, code = layout.outputs.T
    return xp.where(xp.isnan(x), _MISSING, x)[:, column] == code


def _transform(rows: AnyRows, model: tuple[Array, Array], layout: Layout) -> Array:
    medians, seen = model
    if layout.drop_first:  # where the first level had no weight, the first that had some takes its place
        columns, codes = layout.whole.outputs.T
        first = np.searchsorted(columns, columns)
        before = xp.cumsum(seen) - seen
        seen = (seen & (before > before[first]))[(first < np.arange(len(columns))) | (codes == _NUMBER)]

    return rows.map(_encoded, layout, medians, seen, width=len(layout.outputs))


def _encoded(layout: Layout, medians: Array, seen: Array, x: Array, w: Array) -> Array:
    column, code = layout.outputs.T
    return xp.where(code == _NUMBER, xp.where(xp.isnan(x), medians, x)[:, column], _marks(x, layout) & seen)


@on_whole_rows
def encode(X: Any, *, drop_first: bool = False, max_levels: int = 1000, sample_weight: Any = None) -> Encoder:
    """Learn to fill the gaps in numeric columns with their medians, and to make the other columns one-hot.

    Text and categorical columns get an output for each level, and one for missing values if the fit has any. Missing
    means null, NaN, or text such as `"NA"` and `""`. Numbers that were read as text because of those are numbers.
    A column of a categorical type is taken as declared: all its values are levels, in their order if they have one.
    It warns of text that may be misread, such as amounts with a unit, or two spellings of a level.

    Args:
        X: a pandas or Polars frame, or a 2-D array or list of any type.
        drop_first: leave out each column's first level, as a `summary` without a penalty needs.
        max_levels: a column with more levels, such as one of names or ids, is an error.
        sample_weight: `[m]`; rows of weight 0 are left out of the medians, and their levels count as unseen.
    """
    drop_first, max_levels = settings.flag("drop_first", drop_first), settings.count("max_levels", max_levels)
    table = opened(X, None)
    if table.n == 0:
        raise ValueError("X has no columns.")
    w = as_weights(sample_weight, len(table.column(0)), np.float64 if jax.enable_x64.value else np.float32)
    levels, gaps = zip(*_columns.levels_in(table, slice(None) if is_traced(w) else w > 0, max_levels), strict=True)
    layout = Layout(levels, gaps, drop_first)
    values = inputs.Named(_numbered(table, levels), table.names)
    rows = inputs.placed(inputs.check_rows(values, sample_weight, tags=_TAGS))
    info, medians, seen = evaluate(_fit, rows.sized_for(len(layout.outputs)), layout)
    return Encoder(info, table.names, layout, medians, seen)


def _numbered(table: Table, levels: tuple[Labels | None, ...]) -> Any:
    """The numbers, and the codes of the levels, with NaN for what is missing."""
    if table.numbers is not None and all(known is None for known in levels):
        return table.numbers
    if is_traced(table.numbers):
        raise TypeError("X is traced, so its categories cannot be looked up. Pass the table itself.")
    values = np.empty((len(table.column(0)), table.n), order="F")
    for j, known in enumerate(levels):
        values[:, j] = _columns.as_numbers(table, j) if known is None else table.categorical(j).codes(known, _UNSEEN)
    return values


@compiled_if_traced
def _fit(rows: AnyRows, layout: Layout) -> tuple[Info, Array, Array]:
    (X, w), medians = rows.whole(), xp.zeros(rows.n, rows.dtype)
    if (numeric := np.flatnonzero([levels is None for levels in layout.levels])).size:
        medians = set_at(medians, numeric, for_each(lambda x: _median(x, w), X.T[numeric]))
    seen = rows.sum(_weight_of_marks, layout.whole, width=len(layout.outputs)) > 0
    info = closed_form(nan_unless(rows.valid, xp.zeros((), rows.dtype)), None)
    return info, driver.nan_if_invalid(info, medians), seen


def _weight_of_marks(layout: Layout, x: Array, w: Array) -> Array:
    return xp.sum(_marks(x, layout) * w[:, None], axis=0)


def _median(x: Float[Array, "m"], w: Float[Array, "m"]) -> Array:
    """Of the values that are present, as if each were repeated by its weight; 0 if there are none."""
    w = stop_gradient(xp.where(xp.isnan(x), 0, w))
    x, half = xp.where(w > 0, x, 0), xp.sum(w) / 2

    def middle(x: Array) -> Array:
        value = weighted_quantile(x, w, half)
        tied = xp.where(x == value, w, 0)
        return straight_through(value, safe_divide(xp.sum(tied * x), xp.sum(tied)))

    below, above = vmap(middle)(xp.stack([x, -x]))
    return xp.where(half > 0, (below - above) / 2, 0)
