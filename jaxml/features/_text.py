"""Which columns hold numbers and which categories, when a file's reader has left some numbers as text."""

import numbers
import re
from typing import Any, NamedTuple

import numpy as np

from jaxml._core.data.frames import listed
from jaxml._core.data.labels import Labels, split_missing

# Polars reads these as text, and with them the rest of their column.
MISSING = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "null", "NULL"]
_NUMBER = re.compile(r"[+-]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")  # 007 is a code
_FEW = 20


class Column(NamedTuple):
    """`words` are the distinct texts among `values`, and `marked` says whether a word stood for a missing value."""

    title: str
    values: np.ndarray
    words: list[str]
    marked: bool

    @classmethod
    def of(cls, title: str, values: np.ndarray) -> "Column":
        if values.dtype.kind not in "OUT":
            return cls(title, values, [], False)
        values = values.astype(object)
        bins = [hasattr(value, "closed_left") for value in values]  # from pandas.cut
        values[bins] = list(map(str, values[bins]))
        is_text = np.array([isinstance(value, str) for value in values], bool)
        words = set(values[is_text])
        marks = {word for word in words if word.strip() in MISSING}
        if marks:
            values[np.flatnonzero(is_text)[[word in marks for word in values[is_text]]]] = None
        return cls(title, values, sorted(words - marks), any(map(str.strip, marks)))

    @property
    def strays(self) -> list[str]:
        """The texts that are not numbers."""
        return [word for word in self.words if not _NUMBER.fullmatch(word.strip())]

    @property
    def is_misread(self) -> bool:
        """Whether it holds numbers as text that cannot be meant as codes."""
        fractions = any("." in word for word in self.words)
        return bool(self.words) and not self.strays and (self.marked or fractions)

    def is_numeric(self, others_misread: bool) -> bool:
        if not self.words:
            return True
        strays = self.strays
        fractions = sum("." in word for word in self.words) - sum("." in word for word in strays)
        mostly_numbers = fractions > len(strays) or (len(strays) <= 3 and len(self.words) > _FEW)
        if strays and mostly_numbers and not any(word.isdigit() for word in strays):
            raise ValueError(
                f"{self.title} holds numbers as text, and also {listed(strays)}. If that means missing, name it when "
                "reading the file (na_values= or null_values=). If the numbers are categories, make the column so."
            )
        return self.is_misread or (others_misread and not strays and len(self.words) > _FEW)

    def like(self, levels: Labels) -> np.ndarray:
        """The values, as text if `levels` are: a few rows of a column of `1`, `2` and `3+` are read as integers."""
        as_text = self.values.dtype.kind in "iu" and len(levels) and isinstance(levels.values[0], str)
        return self.values.astype(str) if as_text else self.values

    def as_numbers(self) -> np.ndarray:
        """With NaN for what is missing."""
        if self.values.dtype.kind in "biuf":
            return self.values
        if strays := self.strays:
            raise TypeError(f"{self.title} held numbers in the fit, and now holds text: {listed(strays)}.")
        values: Any = self.values.astype(object)
        if self.words:
            values = np.array([float(v) if isinstance(v, str) else v for v in values], object)
        values, missing = split_missing(self.title, values, allow_all=True)
        if values.dtype.kind not in "biuf" and not all(isinstance(value, numbers.Number) for value in values):
            raise TypeError(
                f"{self.title} holds neither numbers nor text, but {listed(values, 1)}. Turn dates into numbers, such "
                "as days since the first, or drop the column."
            )
        return np.where(False if missing is None else missing, np.nan, values.astype(np.float64))
