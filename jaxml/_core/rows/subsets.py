"""Sums over the few rows that have weight, in time that follows their number."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jax import Array

from jaxml._core.backend import platform
from jaxml._core.backend.linalg import optimization_barrier
from jaxml._core.backend.subsets import Subset
from jaxml._core.rows.rows import Rows

T = TypeVar("T")

_FEW_NUMBERS = 2**15  # in rows that are all summed sooner than some are picked


class _SomeRows(NamedTuple):
    """The rows `(x, w)` in `subset`, in blocks of `size`."""

    rows: Rows
    subset: Subset
    size: int

    def sum(self, function: Callable[..., T], *arguments: Any, **sizes: int) -> T:
        def of_block(places: Array, real: Array) -> T:
            x, w = self.rows.take(places)
            return function(*arguments, optimization_barrier(x), w * real)

        return self.subset.sum(self.size, of_block)


def with_weight(rows: Rows, width: int, most: int) -> tuple[Any, Any, Any]:
    """For rows `(x, w)` of which few have weight, three results: the rows that have, a subsample of at most `most` of
    those, and its stride. The first two have only `sum`. Rows that cannot be picked cheaply are all kept."""
    if rows.is_sparse and rows.is_on_host:
        X, index = rows.columns[0], np.flatnonzero(rows.w) if rows.w.any() else np.zeros(1, int)  # type: ignore[union-attr]
        some: Any = Rows.of(X.with_rows(index), rows.w[index])
        return some, some, 1
    if rows.is_sparse or rows.is_in_parts or rows.m * (rows.n + width) <= _FEW_NUMBERS:
        return rows, rows, 1
    if rows.is_on_host:
        index = np.flatnonzero(rows.w) if rows.w.any() else np.zeros(1, int)
        stride = -(-len(index) // most)
        some = rows if 2 * len(index) > rows.m else dataclasses.replace(Rows.of(*rows.take(index)), passes=0)
        return (
            some,
            some if stride == 1 else dataclasses.replace(Rows.of(*rows.take(index[::stride])), passes=0),
            stride,
        )
    subset, size = Subset.of(rows.w > 0), max(platform.block_rows(4 * (rows.n + width)), 128)
    few, each = subset.subsample(most)
    return _SomeRows(rows, subset, size), _SomeRows(rows, few, size), each
