"""A table of numbers, text and missing values as a table of numbers."""

import dataclasses
import functools
import itertools
from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import for_each, pytree, static, stop_gradient, vmap
from jaxml._core.backend.linalg import nan_unless, segment_sum, set_at, take
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled
from jaxml._core.backend.quantiles import moving_quantile
from jaxml._core.evaluation import evaluate
from jaxml._core.info import Info, closed_form, warn
from jaxml._core.inputs import checks, placement, settings
from jaxml._core.inputs.calls import method_of_rows, on_whole_rows
from jaxml._core.inputs.categories import Table, opened
from jaxml._core.inputs.frames import Names, names_or_numbers
from jaxml._core.inputs.labels import Labels
from jaxml._core.inputs.results import explain
from jaxml._core.inputs.text import listed
from jaxml._core.inputs.validation import InputTags
from jaxml._core.inputs.vectors import as_weights
from jaxml._core.model import TableModel
from jaxml._core.rows.rows import Rows
from jaxml._core.saved import saved_as
from jaxml._core.solve import driver
from jaxml.features import _inputs

_TAGS = InputTags(parts=False, missing=True)
_NUMBER, _MISSING, _UNSEEN = -1, -2, -3  # beside the codes of levels


@saved_as("features.Layout")
@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Layout:
    """For each column, its levels, or `None` for numbers, and whether an output marks its missing values. `pools` are
    the columns with an output for their rare levels, and `blanks` those that had no value, which may be text."""

    levels: tuple[Labels | None, ...]
    gaps: tuple[bool, ...]
    drop_first: bool
    pools: tuple[int, ...] = ()
    blanks: tuple[int, ...] = ()

    @functools.cached_property
    def whole(self) -> "Layout":
        """With every level."""
        return dataclasses.replace(self, drop_first=False)

    @functools.cached_property
    def outputs(self) -> np.ndarray:
        """For each output, a row of its column and of the code that it marks."""

        def codes(j: int, levels: Labels | None, gap: bool) -> list[int]:
            if levels is None:
                return [_NUMBER, *[_MISSING] * gap]
            return [*range(len(levels)), *[_UNSEEN] * (j in self.pools), *[_MISSING] * gap][self.drop_first :]

        marked = map(codes, itertools.count(), self.levels, self.gaps)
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
            return names[j] if code == _NUMBER else f"{names[j]} is {'missing' if code == _MISSING else 'rare'}"

        return tuple(name(*output) for output in outputs)

    @method_of_rows
    def transform(self, X: Any) -> Float[Array, "m outputs"]:
        """The columns in their order, each as itself or one-hot. An unseen level gives zeros, or counts as rare."""
        return self._by_row(_transform, X, (self.medians, self._seen), self._layout, results=len(self._layout.outputs))

    def _read(self, X: Any, sample_weight: Any = None) -> checks.Named:
        if getattr(X, "ndim", 2) == 1:
            raise ValueError("X must be a table, even for one row, such as frame.iloc[[0]] or X[:1].")
        table, layout = opened(X, self.feature_names), self._layout
        checks.check_columns(table.n, len(layout.levels))
        codes = _numbered(table, layout.levels, layout.blanks)
        if layout.drop_first:
            w = as_weights(sample_weight, len(codes), np.float64, needs_weight=False)
            explain(functools.partial(_warn_of_baseline, table, layout), codes, w, self._seen)
        return checks.Named(codes, table.names)

    def _weighted(self, X: Any, sample_weight: Any) -> checks.Checked:
        return checks.check_rows(self._read(X, sample_weight), sample_weight, tags=_TAGS, dtype=self.info.cost.dtype)

    def _sizes(self) -> dict[str, Any]:
        return {"features": len(self._layout.levels), "outputs": len(self._layout.outputs)}


def _warn_of_baseline(table: Table, layout: Layout, codes: np.ndarray, w: np.ndarray, seen: Array) -> None:
    """After `drop_first`, a value with no output of its own is all zeros, as the baseline is."""
    outputs = layout.whole.outputs[np.asarray(seen).reshape(-1, seen.shape[-1]).any(axis=0)]
    for j in (j for j, levels in enumerate(layout.levels) if levels):
        known, own = outputs[outputs[:, 0] == j, 1], np.nan_to_num(codes[:, j], nan=_MISSING)
        is_new = (w > 0) & ~np.isin(own, known) & ((own == _MISSING) | (_UNSEEN not in known))
        if is_new.any():
            column = table.categorical(j)
            new = [column.values[i] if i >= 0 else None for i in np.unique(column.index[is_new])]
            warn(
                f"{column.title} holds {listed(new)}, which the fit never saw. With drop_first=True such a row is "
                "encoded as the baseline level. Drop those rows, pool rare levels with min_count, or keep every level.",
                UserWarning,
            )


def _marks(x: Array, layout: Layout) -> Array:
    column, code = layout.outputs.T
    return xp.where(code == _MISSING, xp.isnan(x)[:, column], x[:, column] == code)


def _transform(rows: Rows, model: tuple[Array, Array], layout: Layout) -> Array:
    medians, seen = model
    columns, codes = layout.whole.outputs.T
    kept = seen = seen | (codes == _NUMBER)
    if layout.drop_first:  # where the first level had no weight, the first that had some takes its place
        first = np.searchsorted(columns, columns)
        before = xp.cumsum(seen) - seen
        kept = (seen & (before > before[first]))[(first < np.arange(len(columns))) | (codes == _NUMBER)]

    return rows.map(_encoded, layout, medians, seen, kept, width=len(layout.outputs))


def _encoded(layout: Layout, medians: Array, seen: Array, kept: Array, x: Array, w: Array) -> Array:
    column, code = layout.outputs.T
    return xp.where(
        code == _NUMBER, xp.where(xp.isnan(x), medians, x)[:, column], _marks(_pooled(x, layout, seen), layout) & kept
    )


def _pooled(x: Array, layout: Layout, seen: Array) -> Array:
    """With traced weights the layout has every level, and those that were not `seen` join the pool here."""
    if not layout.pools:
        return x
    first = np.searchsorted(layout.whole.outputs[:, 0], np.arange(x.shape[1]))
    is_level = np.isin(np.arange(x.shape[1]), layout.pools) & (x >= 0)
    return xp.where(is_level & ~take(seen, first + xp.where(is_level, x, 0).astype(np.int32)), _UNSEEN, x)


@on_whole_rows
def encode(
    X: Any,
    *,
    drop_first: bool = False,
    max_levels: int = 1000,
    min_count: int = 1,
    flag_missing: bool = False,
    sample_weight: Any = None,
) -> Encoder:
    """Learn to fill the gaps in numeric columns with their medians, and to make the other columns one-hot.

    Text and categorical columns get an output for each level, and one for missing values if the fit has any. Missing
    means null, NaN, or text such as `"NA"` and `""`. Numbers that were read as text because of those are numbers.
    A column of a categorical type is taken as declared: all its values are levels, in their order if they have one.
    It warns of text that may be misread, such as amounts with a unit, or two spellings of a level.

    Args:
        X: a pandas or Polars frame, or a 2-D array or list of any type.
        drop_first: leave out each column's first level, as a `summary` without a penalty needs. Of a pandas
            categorical that is the first of its categories. A later level that the fit never saw then gets a warning.
        max_levels: a column with more levels, such as one of names or ids, is an error.
        min_count: levels with fewer rows share one output, such as `town is rare`, which unseen ones then join.
        flag_missing: give each numeric column that has gaps an output such as `age is missing`.
        sample_weight: `[m]`; rows of weight 0 are left out of the medians, and their levels count as unseen.
    """
    drop_first, max_levels = settings.flag("drop_first", drop_first), settings.count("max_levels", max_levels)
    min_count, flag_missing = settings.count("min_count", min_count), settings.flag("flag_missing", flag_missing)
    table = opened(X, None, even_unordered=drop_first)
    if table.n == 0:
        raise ValueError("X has no columns.")
    w = as_weights(sample_weight, len(table.column(0)), np.float64 if jax.enable_x64.value else np.float32)
    levels, gaps, pools = zip(*_inputs.levels_in(table, w, min_count, max_levels), strict=True)
    values = checks.Named(_numbered(table, levels), table.names)
    gaps = _inputs.columns_with_gaps(values.values, w) if flag_missing else gaps
    layout = Layout(
        levels, gaps, drop_first, tuple(np.flatnonzero(pools).tolist()), _inputs.blank_columns(values.values, levels)
    )
    rows = placement.for_one_pass(checks.check_rows(values, sample_weight, tags=_TAGS))
    info, medians, seen = evaluate(_fit, rows, layout, np.float32(min_count * (min_count > 1)))
    return Encoder(info, table.names, layout, medians, seen)


def _numbered(table: Table, levels: tuple[Labels | None, ...], blanks: tuple[int, ...] = ()) -> Any:
    """The numbers, and the codes of the levels, with NaN for what is missing. A word in one of `blanks` is an unseen
    level, so 0."""
    if table.numbers is not None and all(known is None for known in levels):
        return table.numbers
    settings.require_concrete(
        "X is traced, so its categories cannot be looked up. Pass the table itself.", table.numbers
    )
    values = np.empty((len(table.column(0)), table.n), order="F")
    for j, known in enumerate(levels):
        values[:, j] = (
            _inputs.as_numbers(table, j, j in blanks) if known is None else table.categorical(j).codes(known, _UNSEEN)
        )
    return values


@compiled
def _fit(rows: Rows, layout: Layout, min_count: Array) -> tuple[Info, Array, Array]:
    (X, w), medians = rows.whole(), xp.zeros(rows.n, rows.dtype)
    if (numeric := np.flatnonzero([levels is None for levels in layout.levels])).size:
        medians = set_at(medians, numeric, for_each(lambda x: _median(x, w), X.T[numeric]))
    counts, (columns, codes) = (
        rows.sum(_weight_of_marks, layout.whole, width=len(layout.outputs)),
        layout.whole.outputs.T,
    )
    if layout.pools:
        rare = counts * ((codes >= 0) & (counts < min_count))
        counts = counts - rare + (codes == _UNSEEN) * segment_sum(rare, columns, rows.n)[columns]
    seen = counts > 0
    info = closed_form(nan_unless(rows.valid, xp.zeros((), rows.dtype)), None)
    return info, driver.nan_if_invalid(info, medians), seen


def _weight_of_marks(layout: Layout, x: Array, w: Array) -> Array:
    """A row with any weight counts at least once."""
    return xp.sum(_marks(x, layout) * (xp.maximum(w, 1) * (w > 0))[:, None], axis=0)


def _median(x: Float[Array, "m"], w: Float[Array, "m"]) -> Array:
    """Of the values that are present, as if each were repeated by its weight; 0 if there are none."""
    w = stop_gradient(xp.where(xp.isnan(x), 0, w))
    x, half = xp.where(w > 0, x, 0), xp.sum(w) / 2
    below, above = vmap(lambda x: moving_quantile(x, w, half))(xp.stack([x, -x]))
    return xp.where(half > 0, (below - above) / 2, 0)
