"""The pages of `Blocks`: where a page's rows lie, and how the results of the pages are put together."""

import operator
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jaxml._core.backend import namespace, platform

T = TypeVar("T")


class Page(NamedTuple):
    """The rows at `span`, which start at `offset` in `flat`, and their vectors. All are padded."""

    span: range
    flat: Any
    offset: Any
    vectors: tuple[Any, ...]


def largest_tile(page: int) -> int:
    return max(min(page // 4, platform.current().most_rows // 2), 16)


def placed(tree: T) -> T:
    """A CPU reads NumPy's arrays in place."""
    if platform.current().shares_memory:
        return tree
    return jax.tree.map(lambda leaf: jax.device_put(leaf) if isinstance(leaf, np.ndarray) else leaf, tree)


def can_read_in_place(X: Any, dtype: np.dtype) -> bool:
    plain = type(X) in (np.ndarray, np.memmap) and X.dtype == dtype and X.flags.c_contiguous and X.flags.aligned
    return plain and platform.current().shares_memory


def window(X: np.ndarray, span: range, length: int) -> tuple[np.ndarray, int] | None:
    """`length` values of `X` that hold the rows at `span`, and where those start, if there are such. A CPU reads in
    place only what starts on a 64-byte boundary."""
    flat, start, stop = np.asarray(X).reshape(-1), span.start * X.shape[1], span.stop * X.shape[1]
    first = min(start, flat.size - length)
    first -= (flat.ctypes.data + first * X.itemsize) % 64 // X.itemsize
    return (flat[first : first + length], start - first) if first >= 0 and stop <= first + length else None


class Results:
    """What the pages of a pass have given: sums, which are added in float64, and results for each of `m` rows."""

    def __init__(self, m: int) -> None:
        self.m = m
        self.dtypes: Any = None
        self.sums: Any = None
        self.rows: Any = None

    def add(self, span: range, result: tuple[Any, Any]) -> None:
        term, rows = jax.tree.map(np.asarray, result)
        if span.start == 0:
            self.dtypes, self.sums = (
                jax.tree.map(lambda a: a.dtype, term),
                jax.tree.map(lambda a: a.astype(np.float64), term),
            )
            self.rows = jax.tree.map(lambda a: namespace.aligned((self.m, *a.shape[1:]), a.dtype), rows)
        else:
            self.sums = jax.tree.map(operator.iadd, self.sums, term)
        for whole, part in zip(jax.tree.leaves(self.rows), jax.tree.leaves(rows), strict=True):
            whole[span.start : span.stop] = part[: len(span)]

    def total(self) -> Any:
        return jax.tree.map(lambda a, dtype: a.astype(dtype, copy=False), self.sums, self.dtypes)
