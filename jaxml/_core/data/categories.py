"""Tables whose columns differ in type, and the way from categories to numeric codes."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxml._core import compat
from jaxml._core.data import frames, inputs
from jaxml._core.data.frames import Names
from jaxml._core.data.labels import Labels, distinct, split_missing
from jaxml._core.data.validation import IN_MEMORY
from jaxml._core.tracing import is_traced


class Table(NamedTuple):
    """`column(j)` gives a column in its own type. `numbers` is the whole, if that is an array of numbers."""

    column: Callable[[int], Any]
    names: Names
    n: int
    numbers: Any = None

    def title(self, j: int) -> str:
        return f"X column {self.names[j] if self.names else int(j)!r}"


def opened(X: Any, wanted: Names) -> Table:
    """A frame, or an array or list of any type, in memory. `wanted` picks and orders a frame's columns."""
    if frames.is_frame(X):
        table, names = frames.lined_up("X", X, wanted)
        return Table(functools.partial(frames.column_values, table), names, table.shape[1])
    if isinstance(X, list | tuple) and not is_traced(X):
        X = np.array(X, dtype=object)
    if isinstance(X, np.ndarray) and X.dtype.kind in "OUST" and X.ndim == 2:
        return Table(lambda j: X[:, j], None, X.shape[1])
    X, _ = inputs.as_matrix(X, None, IN_MEMORY)
    X = X if isinstance(X, compat.Tracer) else np.asarray(X)
    return Table(lambda j: X[:, j], None, X.shape[1], X)


def levels_in(title: str, values: np.ndarray) -> Labels:
    """The distinct values that are not missing."""
    values, missing = split_missing(title, values, allow_all=True)
    return distinct(values if missing is None else values[~missing])[0]


def codes(title: str, values: np.ndarray, levels: Labels, unseen: float = np.nan) -> np.ndarray:
    """The index of each value among `levels`, NaN for a missing one, and `unseen` for any other."""
    values, missing = split_missing(title, values, allow_all=True)
    if missing is not None and missing.all():
        return np.full(len(values), np.nan)
    index, found = levels.find(title, values) if len(levels) else (0, np.zeros(len(values), bool))
    return np.where(False if missing is None else missing, np.nan, np.where(found, index, unseen))
