"""Tables whose columns differ in type, and the way from categories to numeric codes."""

import collections
import datetime
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxml._core.backend import compat
from jaxml._core.backend.namespace import is_traced
from jaxml._core.info import warn
from jaxml._core.inputs import checks, frames, text
from jaxml._core.inputs.frames import Names
from jaxml._core.inputs.labels import Labels, check_same_kind, complete, distinct, split_missing
from jaxml._core.inputs.text import listed
from jaxml._core.inputs.validation import IN_MEMORY

_ENOUGH_ROWS = 10  # to expect that one of them has a level of the fit


class Table(NamedTuple):
    """`column(j)` gives a column in its own type, and `declared(j)` its `frames.declared_order`. `numbers` is the
    whole, if that is an array of numbers."""

    column: Callable[[int], Any]
    names: Names
    n: int
    numbers: Any = None
    declared: Callable[[int], list[Any] | None] = lambda j: None

    def name(self, j: int) -> Any:
        return self.names[j] if self.names else int(j)

    def title(self, j: int) -> str:
        return f"X column {self.name(j)!r}"

    def categorical(self, j: int) -> "Categorical":
        return Categorical.of(self.title(j), self.column(j), self.declared(j))


def opened(X: Any, wanted: Names, even_unordered: bool = False) -> Table:
    """A frame, or an array or list of any type, in memory. `wanted` picks and orders a frame's columns, and
    `even_unordered` is as in `frames.declared_order`."""
    if frames.is_frame(X):
        table, names = frames.lined_up("X", X, wanted)
        return Table(
            lambda j: frames.series_values(table[:, int(j)]),
            names,
            table.shape[1],
            declared=lambda j: frames.declared_order(table[:, int(j)], even_unordered),
        )
    X = np.array(X, dtype=object) if isinstance(X, list | tuple) and not is_traced(X) else frames.plain(X)
    if isinstance(X, np.ndarray) and X.dtype.kind in "OUST" and X.ndim == 2:
        return Table(lambda j: X[:, j], None, X.shape[1])
    X, names = checks.as_matrix(X, None, IN_MEMORY)
    X = X if isinstance(X, compat.Tracer) else np.asarray(X)
    return Table(lambda j: X[:, j], names, X.shape[1], X)


class Categorical(NamedTuple):
    """A column as its distinct `values`, and each row's `index` among them, which is -1 for a null.

    `declared` is its `frames.declared_order`: `None` unless the user made it a category.
    """

    title: str
    values: list[Any]
    index: np.ndarray  # type: ignore[assignment]
    declared: list[Any] | None

    @classmethod
    def of(cls, title: str, column: np.ndarray, declared: list[Any] | None = None) -> "Categorical":
        if column.dtype.kind in "OT":
            places: dict[Any, int] = {}
            try:
                index = np.fromiter((places.setdefault(value, len(places)) for value in column), np.int32, len(column))
            except TypeError:
                raise TypeError(f"{title} holds lists or the like. Join each into one string or number.") from None
            found = cls(title, list(map(_as_level, places)), index, declared and list(map(_as_level, declared)))
            return found.without(frames.is_missing)
        column, missing = split_missing(title, column, allow_all=True)
        labels, index = distinct(column)
        in_ns = labels.values.dtype.str.endswith("[ns]")  # which Python's times cannot hold
        values = labels.values.astype(f"{labels.values.dtype.kind}8[us]") if in_ns else labels.values
        present = [] if missing is not None and missing.all() else values.tolist()
        return cls(title, present, index if missing is None else np.where(missing, -1, index), declared)

    @property
    def words(self) -> list[str]:
        return [value for value in self.values if isinstance(value, str)]

    @property
    def has_nulls(self) -> bool:
        return bool((self.index < 0).any())

    def without(self, is_null: Callable[[Any], bool]) -> "Categorical":
        """With nulls in place of some values."""
        kept = np.array([not is_null(value) for value in self.values], bool)
        index = self.by_row(np.where(kept, np.cumsum(kept) - 1, -1), -1)
        return self._replace(values=[value for value, keep in zip(self.values, kept, strict=True) if keep], index=index)

    def by_row(self, of_values: Any, of_null: Any) -> np.ndarray:
        return np.append(of_values, of_null)[self.index]

    def levels(self, rows: Any = slice(None)) -> Labels:
        """The values that occur in `rows`, in the declared order or else sorted."""
        values = [self.values[i] for i in np.unique(self.index[rows]) if i >= 0]
        if self.words:  # pandas guesses a type for each part of a long file, and so does a spreadsheet for each cell
            values = [_as_text(value) if isinstance(value, numbers.Number) else value for value in values]
        found = distinct(complete(self.title, np.fromiter(values, object)))[0]
        if self.declared is None and (pair := text.two_spellings(found.values.tolist())):
            warn(
                f"{self.title} holds {pair}, which count as different levels. Spell them alike or, if they do differ, "
                "give the column a categorical type.",
                UserWarning,
            )
        if not self.declared:
            return found
        place = {_as_text(level): i for i, level in enumerate(self.declared)}
        return Labels(found.values[np.argsort([place.get(_as_text(v), 0) for v in found.values.tolist()], stable=True)])

    def codes(self, levels: Labels, unseen: float = np.nan, *, strict: bool = False) -> np.ndarray:
        """The index of each row among `levels`, NaN for a missing value, and `unseen` for any other. If no level is a
        number, a column of whole numbers gets a warning or, if `strict`, an error."""
        known = levels.places
        marks = {word for word in self.words if word not in known and word.strip() in text.PERHAPS_MISSING}
        column = self.without(marks.__contains__)
        found = {value: known[value] for value in column.values if value in known}
        if known and len(found) < len(column.values):
            found |= column._read_as_another_type(known, [value for value in column.values if value not in found])
            column._warn_of_unseen(levels, [value for value in column.values if value not in found], strict)
        lost = sorted(text.PERHAPS_MISSING.intersection(known).difference(self.words))
        if lost and self.declared is None and self.has_nulls:
            warn(
                f"{self.title} had the level {lost[0]!r} in the fit, and now has nulls and no {lost[0]!r}. pandas "
                "reads that text as a null, unless it is given keep_default_na=False.",
                UserWarning,
            )
        return column.by_row([found.get(value, unseen) for value in column.values], np.nan)

    def _read_as_another_type(self, known: dict[Any, int], values: list[Any]) -> dict[Any, int]:
        """The codes of values such as 1.0 for the level "1", since a file's reader guesses each column's type anew."""
        is_text = isinstance(next(iter(known)), str)
        values = [value for value in values if isinstance(value, str) != is_text]
        meanings = collections.defaultdict(list)
        for level in known if values else ():
            meanings[_meaning(level)].append(level)
        found = {}
        for value in values:
            if alike := meanings.get(_meaning(value)):
                level = _as_text(value) if _as_text(value) in alike else alike[0]
                found[value] = known[level]
            if alike and len(alike) > 1:
                warn(
                    f"{self.title} holds {value!r}, which may be any of the levels {listed(alike)}, and is taken as "
                    f"{level!r}. Read that column as text.",
                    UserWarning,
                )
        return found

    def _warn_of_unseen(self, levels: Labels, unseen: list[Any], strict: bool) -> None:
        """A new level is no fault, but another spelling of an old one is, and so is a column of nothing else."""
        known, words = levels.values.tolist(), [value for value in unseen if isinstance(value, str)]
        forms = {text.normal_form(level): level for level in known if words and isinstance(level, str)}
        for word in words:
            level = forms.get(text.normal_form(word))
            if level is not None:
                message = f"{self.title} is spelt two ways, {text.spellings(level, word)}: one in the fit and one now"
                return warn(f"{message}, which counts as a level that was not seen. Spell them alike.", UserWarning)
        if len(unseen) < len(self.values):
            return None
        are_text = {isinstance(_meaning(value), str) for value in known}
        is_other_type = not are_text & {isinstance(_meaning(value), str) for value in unseen}
        if is_other_type and (strict or not all(isinstance(v, numbers.Real) and v % 1 == 0 for v in unseen)):
            check_same_kind(self.title, np.array(unseen[:1]), levels.values)
        if (is_other_type and not words) or np.count_nonzero(self.index >= 0) >= _ENOUGH_ROWS:
            warn(
                f"{self.title} holds none of the levels of the fit, {levels}, but {listed(unseen)}. "
                "Check that it is the same column, and read in the same way.",
                UserWarning,
            )
        return None


def _as_level(value: Any) -> Any:
    if hasattr(value, "closed_left"):  # an interval from pandas.cut
        return str(value)
    return value.item() if isinstance(value, np.generic) and value.dtype.kind not in "mM" else value


def _as_text(value: Any) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _meaning(value: Any) -> Any:
    """What a file's reader may make of `value`: a number, a boolean or a time."""
    if isinstance(value, datetime.date):
        value = value.isoformat()
    if not isinstance(value, str):
        return value
    for read in int, float, datetime.datetime.fromisoformat:
        try:
            return read(value.strip())
        except ValueError:
            pass
    return text.BOOLEANS.get(value.strip().lower(), value)
