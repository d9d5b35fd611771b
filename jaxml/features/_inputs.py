"""Which columns hold numbers and which categories, whatever type a file's reader has guessed for them."""

import re
from typing import Any, NamedTuple

import numpy as np

from jaxml._core.backend.namespace import is_traced
from jaxml._core.info import warn
from jaxml._core.inputs import arrays, checks, frames, text
from jaxml._core.inputs.categories import Categorical, Table, opened
from jaxml._core.inputs.frames import Names
from jaxml._core.inputs.labels import Labels
from jaxml._core.inputs.precision import warn_if_wiped_out
from jaxml._core.inputs.text import FEW, listed

_ENOUGH_ROWS = 30  # to expect a value in one of them
_NO_VALUE = re.compile(r"\W+|n\.?[ad]\.?|n/a|nan|nil|none|null|missing|unknown|#.*[!?]", re.IGNORECASE)
_DECLARE = "If these are its levels, give the column a categorical type."


class _Text(NamedTuple):
    """A column with text in it. `marks` are the words that stand for a missing value, which `column` has as nulls."""

    name: Any
    column: Categorical
    marks: list[str]
    had_nulls: bool

    @classmethod
    def of(cls, name: Any, given: Categorical) -> "_Text":
        marks = sorted(word for word in given.words if word.strip() in text.MISSING)
        return cls(name, given.without(lambda value: isinstance(value, str) and value in marks), marks, given.has_nulls)

    @property
    def strays(self) -> list[str]:
        """The words that are not numbers."""
        return sorted(word for word in self.column.words if not text.NUMBER.fullmatch(word.strip()))

    @property
    def is_misread(self) -> bool:
        """Whether it holds numbers or booleans as text that cannot be meant as codes."""
        words = self.column.words
        has_cause = any(map(str.strip, self.marks)) or any(word != word.strip() for word in words)
        if words and all(word.strip().lower() in text.BOOLEANS for word in words):
            return has_cause
        return bool(words) and not self.strays and (has_cause or any("." in word for word in words))

    @property
    def cause(self) -> str | None:
        return text.likely_cause(self.name, self.column.words, len(self.column.index))

    def is_numeric(self, all_are_text: bool) -> bool:
        words, strays = self.column.words, self.strays
        fractions = sum("." in word for word in words) - sum("." in word for word in strays)
        mostly_numbers = fractions > len(strays) or (len(strays) <= 3 and len(words) > FEW)
        if strays and mostly_numbers and not any(word.isdigit() for word in strays):
            cause = text.amounts(strays, len(strays)) or (
                "If that means missing, name it when reading the file (na_values= or null_values=). "
                "If the numbers are categories, make the column so."
            )
            raise ValueError(f"{self.column.title} holds numbers as text, and also {listed(strays)}. {cause}")
        return not words or self.is_misread or (all_are_text and not strays and len(words) > FEW)

    def doubt(self, all_are_text: bool) -> str | None:
        """A reason to think that its words are not meant as levels."""
        words, strays, rows = self.column.words, self.strays, np.count_nonzero(self.column.index >= 0)
        if cause := self.cause:
            return cause
        if len(words) > max(FEW, 0.8 * rows):
            return (
                f"Nearly every row has its own, such as {words[0]!r}. Drop names and ids, and turn dates into numbers."
            )
        if strays and len(words) > len(strays) + 1 and all(_NO_VALUE.fullmatch(word.strip()) for word in strays):
            return (
                f"It holds numbers and {listed(strays)}. If that means missing, name it (na_values= or null_values=)."
            )
        if not strays and (all_are_text or self.marks):
            cause = "beside blank cells" if self.marks else "like the rest of the table"
            return f"It holds whole numbers that were read as text, {cause}. If they are amounts, convert them."
        if self.marks and all(word.lower() in text.BOOLEANS for word in words):
            return "It holds booleans that were read as text, beside blank cells. Convert them."
        return None

    def warn_of_marks(self, of_numbers: set[str]) -> None:
        """`of_numbers` are the words that stand for a missing value in the numeric columns of the table."""
        marks = [mark for mark in self.marks if mark.strip()]
        beside_nulls = self.had_nulls or len(marks) < len(self.marks)
        if marks and (beside_nulls or "NA" in set(marks) - of_numbers):
            warn(
                f"{self.column.title} holds the text {listed(marks)}, which is taken as missing"
                f"{', like its nulls' * beside_nulls}. If it is a level, as NA may be for a region, give the column a "
                "categorical type.",
                UserWarning,
            )


def _categories_in(table: Table) -> tuple[dict[int, Categorical], dict[int, str | None]]:
    """The columns of a fit that hold categories, and any doubt of that, by their place."""
    found, texts = {}, {}
    for j in range(table.n) if table.numbers is None else ():
        if table.declared(j) is not None:
            found[j] = table.categorical(j)
        elif (values := table.column(j)).dtype.kind in "OUT":
            texts[j] = _Text.of(table.name(j), Categorical.of(table.title(j), values))
    has_words = [each.column.words for each in texts.values()] + [each.words for each in found.values()]
    all_are_text = sum(map(bool, has_words)) == table.n and any(each.is_misread for each in texts.values())
    numeric = {j for j, each in texts.items() if each.is_numeric(all_are_text)}
    for j in sorted(texts.keys() - numeric):
        texts[j].warn_of_marks({mark for i in numeric for mark in texts[i].marks})
        found[j] = texts[j].column
    return dict(sorted(found.items())), {j: texts[j].doubt(all_are_text) for j in texts.keys() - numeric}


def columns_with_gaps(values: Any, w: Any) -> tuple[bool, ...]:
    """Of traced values, any may have them."""
    if is_traced(values):
        return (True,) * values.shape[1]
    return tuple(np.isnan(values if is_traced(w) or w.all() else values[w > 0]).any(axis=0).tolist())


def ignores_traced_weights(weights: Any, step: Any) -> bool:
    return is_traced(weights) and not is_traced(step)


def levels_in(table: Table, w: Any, least: int, most: int) -> list[tuple[Labels | None, bool, bool]]:
    """For each column: its levels with at least `least` rows, or `None` for numbers; and whether it has missing
    levels, and rarer ones. Under traced weights, any level may turn out to be rare."""
    (categories, doubts), rows = _categories_in(table), slice(None) if is_traced(w) else w > 0
    found: list[tuple[Labels | None, bool, bool]] = [(None, False, False)] * table.n
    for j, column in categories.items():
        common, has_rare = rows, least > 1
        if least > 1 and not is_traced(w):
            common = rows & (np.bincount(column.index + 1, np.maximum(w, 1) * rows)[column.index + 1] >= least)
            has_rare = bool((rows & ~common & (column.index >= 0)).any())
        levels, doubt = column.levels(common), doubts.get(j)
        if len(levels) > most:
            cure = doubt or "Drop it if it holds names or ids."
            raise ValueError(
                f"{column.title} has {len(levels):,} levels, and max_levels is {most:,}. {cure} "
                "Or raise max_levels or min_count."
            )
        if doubt:
            warn(f"{column.title} is taken as a category of {len(levels):,} levels. {doubt} {_DECLARE}", UserWarning)
        found[j] = levels, bool((column.index[rows] < 0).any()), has_rare
    return found


def blank_columns(values: Any, levels: tuple[Labels | None, ...]) -> tuple[int, ...]:
    """The numeric columns that hold no value at all."""
    if is_traced(values):
        return ()
    return tuple(
        j for j in np.flatnonzero(np.isnan(values[0])).tolist() if levels[j] is None and np.isnan(values[:, j]).all()
    )


def as_numbers(table: Table, j: int, was_blank: bool = False) -> np.ndarray:
    """A numeric column, with NaN for what is missing. If it `was_blank` in the fit, a word is 0."""
    values = _numbers(table, j, was_blank)
    if not was_blank and len(values) >= _ENOUGH_ROWS and np.isnan(values).all():
        cause = "Check the file's separators, since one too many at the end of each line shifts the columns."
        warn(f"{table.title(j)} is missing in all {len(values):,} rows. {cause}", UserWarning)
    return values


def read_as_numbers(X: Any, wanted: Names = None) -> Any:
    """A frame of numeric columns, even if a word such as NA has made one text. Any other `X` is given back."""
    if not frames.is_frame(X):
        return X
    table = opened(X, wanted)
    if all(table.column(j).dtype != object or table.declared(j) is not None for j in range(table.n)):
        return X
    try:
        return checks.Named(np.column_stack([_numbers(table, j) for j in range(table.n)]), table.names)
    except TypeError:  # it is text, which the caller refuses in its own words
        return X


def _numbers(table: Table, j: int, was_blank: bool = False) -> np.ndarray:
    title, values = table.title(j), table.column(j)
    if values.dtype.kind in "iu":
        warn_if_wiped_out("X", values, np.float64, names=(table.name(j),))
    if values.dtype.kind in "biuf":
        return values
    column = Categorical.of(title, values)
    numbers = [_number(value) if isinstance(value, str) else value for value in column.values]
    numbers = [0 if was_blank and isinstance(value, str) else value for value in numbers]
    if strays := [value for value in numbers if isinstance(value, str)]:
        cause = text.likely_cause(table.name(j), strays, len(strays)) or (
            "If that means missing, make it a null. If the column is a category, give it that type in the fit."
        )
        raise TypeError(f"{title} held numbers in the fit, and now holds text: {listed(strays)}. {cause}")
    try:
        return column.by_row(arrays.as_numbers(title, np.fromiter(numbers, object))[0], np.nan)
    except TypeError:
        raise TypeError(
            f"{title} holds neither numbers nor text, but {listed(numbers, 1)}. Turn dates and durations into numbers, "
            "such as days since the first, or drop the column."
        ) from None


def _number(word: str) -> Any:
    """`word` itself, if it is no number."""
    try:
        return np.nan if word.strip() in text.PERHAPS_MISSING else float(word)
    except ValueError:
        return text.BOOLEANS.get(word.strip().lower(), word)
