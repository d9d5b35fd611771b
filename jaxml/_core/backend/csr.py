"""A sparse matrix on the host. SciPy multiplies it, so a concrete call compiles no pass over its rows."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import scipy

from jaxml._core.backend import platform
from jaxml._core.backend.linalg import Operator, eps


@jax.tree_util.register_static
class CSR(Operator):
    """It has the methods of `Sparse`. It adds in float64, and gives results in `dtype`."""

    def __init__(self, matrix: Any, dtype: np.dtype) -> None:
        """`matrix` is a CSR array of float64."""
        self.matrix, self.dtype, self.shape = matrix, dtype, matrix.shape

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def entries(self) -> int:
        return self.matrix.nnz

    def _with_values(self, values: np.ndarray) -> "CSR":
        parts = values.astype(np.float64, copy=False), self.matrix.indices, self.matrix.indptr
        return CSR(scipy.sparse.csr_array(parts, self.shape), self.dtype)

    @functools.cached_property
    def _transposed(self) -> Any:
        return self.matrix.T

    @functools.cached_property
    def counts(self) -> np.ndarray:
        """The number of entries in each column."""
        return np.bincount(self.matrix.indices, minlength=self.shape[1])

    @functools.cached_property
    def _owners(self) -> np.ndarray:
        return np.repeat(np.arange(len(self), dtype=np.int32), np.diff(self.matrix.indptr))

    @functools.cached_property
    def squared(self) -> "CSR":
        return self._with_values(self.matrix.data**2)

    @functools.cached_property
    def _squared_norms(self) -> np.ndarray:
        return self.squared.matrix @ np.ones(self.shape[1])

    @functools.cached_property
    def unit(self) -> "CSR":
        return self._with_values(
            self.matrix.data / np.sqrt(self._squared_norms + (self._squared_norms == 0))[self._owners]
        )

    def entrywise(self, function: Callable[..., Any], *of_columns: Any) -> "CSR":
        return self._with_values(function(self.matrix.data, *(a[self.matrix.indices] for a in of_columns)))

    def row_sums(self) -> Any:
        return (self.matrix @ np.ones(self.shape[1])).astype(self.dtype)

    def products(self, b: Any) -> Any:
        return (self.matrix @ b.T).T.astype(self.dtype)

    def combined(self, a: Any) -> Any:
        return (self._transposed @ a.T).T.astype(self.dtype, order="C")

    def centred_products(self, b: Any, point: Any) -> Any:
        return (self.matrix @ b.T - b @ np.asarray(point, np.float64)).T.astype(self.dtype)

    def squared_distances(self, points: Any) -> Any:
        columns = np.array(points.T, np.float64, order="C")
        sizes = self._squared_norms[:, None] + np.einsum("nk,nk->k", columns, columns)
        distances = self.matrix @ columns
        distances *= -2
        distances += sizes * (1 - 8 * eps(np.float64))  # so that a row is at 0 from its own copy
        return np.maximum(distances.astype(self.dtype), 0).T

    def residual_sums(self, points: Any, index: Any, w: Any) -> Any:
        sums = self._by_label(index, w, len(points))
        sums -= np.bincount(index, w, len(points))[:, None] * points
        return sums.astype(self.dtype)

    def by_label(self, labels: Any, w: Any, classes: int) -> Any:
        return self._by_label(labels, w, classes).astype(self.dtype)

    def _by_label(self, labels: Any, w: Any, classes: int) -> np.ndarray:
        """One product, with a matrix in which each class has columns of its own."""
        matrix, shape = self.matrix, (classes * self.shape[1], len(self))
        platform.require_countable(shape[0], "pairs of a class and a column", "Hash the columns to fewer.")
        cells = np.repeat(self.shape[1] * labels.astype(matrix.indices.dtype), np.diff(matrix.indptr))
        cells += matrix.indices
        return (scipy.sparse.csc_array((matrix.data, cells, matrix.indptr), shape) @ w).reshape(classes, -1)

    def rows_at(self, index: Any, columns: Any = None) -> Any:
        rows = self.matrix[index]
        return (rows if columns is None else rows[:, columns]).astype(self.dtype).toarray()

    def __getitem__(self, index: Any) -> Any:
        return self.rows_at(index)

    def __sub__(self, origin: Any) -> "CSR":
        """These rows are never centred, so `origin` is 0."""
        return self

    def shares(self, w: Any) -> np.ndarray:
        """For each column, the share of the weight `w` whose rows have an entry in it."""
        if w.min() == w.max():
            return self.counts / len(w)
        return np.bincount(self.matrix.indices, w[self._owners], self.shape[1]) / w.sum(dtype=np.float64)

    def has_offsets(self, w: Any, ratio: float = 1000) -> bool:
        """Whether a column, such as a date, is so far from 0 for its spread that squares lose their digits unless the
        rows are centred. A constant column is compared with the smaller entries. A sample of the rows tells."""
        live = np.flatnonzero(w)
        sample = self.matrix[live[:: len(live) // 256 + 1]]
        columns, counts = np.unique(sample.indices[sample.data != 0], return_counts=True)
        if not (is_full := 2 * counts > sample.shape[0]).any():
            return False
        low, high = np.quantile(sample[:, columns[is_full]].toarray(), [0.25, 0.75], axis=0)
        spread = np.where(high > low, high - low, np.quantile(abs(sample.data[sample.data != 0]), 0.05, method="lower"))
        return bool((abs(low) > ratio * spread).any())

    def with_rows(self, index: Any) -> "CSR":
        return CSR(self.matrix[index], self.dtype)

    def with_columns(self, columns: Any) -> "CSR":
        return CSR(self.matrix[:, columns], self.dtype)

    def compacted(self) -> tuple["CSR", np.ndarray]:
        """The columns that have entries, and their places."""
        used = np.flatnonzero(self.counts) if self.matrix.nnz else np.arange(1)
        if len(used) == self.shape[1]:
            return self, used
        places = np.cumsum(self.counts > 0, dtype=self.matrix.indices.dtype) - 1
        parts = self.matrix.data, places[self.matrix.indices], self.matrix.indptr
        compact = CSR(scipy.sparse.csr_array(parts, (len(self), len(used))), self.dtype)
        compact.counts = self.counts[used]
        return compact, used
