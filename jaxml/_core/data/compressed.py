"""A sparse matrix on the host. SciPy multiplies it, so a concrete call compiles no pass over its rows."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import scipy

from jaxml._core.math.linalg import Operator, eps


@jax.tree_util.register_static
class Compressed(Operator):
    """It has the methods of `Sparse`. It adds in float64, and gives results in `dtype`."""

    def __init__(self, matrix: Any, dtype: np.dtype) -> None:
        """`matrix` is a CSR array of float64."""
        self.matrix, self.dtype, self.shape = matrix, dtype, matrix.shape

    def __len__(self) -> int:
        return self.shape[0]

    def _with_values(self, values: np.ndarray) -> "Compressed":
        parts = values.astype(np.float64, copy=False), self.matrix.indices, self.matrix.indptr
        return Compressed(scipy.sparse.csr_array(parts, self.shape), self.dtype)

    @functools.cached_property
    def _transposed(self) -> Any:
        return self.matrix.T

    @functools.cached_property
    def _owners(self) -> np.ndarray:
        return np.repeat(np.arange(len(self), dtype=np.int32), np.diff(self.matrix.indptr))

    @functools.cached_property
    def squared(self) -> "Compressed":
        return self._with_values(self.matrix.data**2)

    @functools.cached_property
    def _squared_norms(self) -> np.ndarray:
        return self.squared.matrix @ np.ones(self.shape[1])

    @functools.cached_property
    def unit(self) -> "Compressed":
        return self._with_values(
            self.matrix.data / np.sqrt(self._squared_norms + (self._squared_norms == 0))[self._owners]
        )

    def entrywise(self, function: Callable[..., Any], *of_columns: Any) -> "Compressed":
        return self._with_values(function(self.matrix.data, *(a[self.matrix.indices] for a in of_columns)))

    def row_sums(self) -> Any:
        return (self.matrix @ np.ones(self.shape[1])).astype(self.dtype)

    def products(self, b: Any) -> Any:
        return (self.matrix @ b.T).T.astype(self.dtype)

    def combined(self, a: Any) -> Any:
        return (self._transposed @ a.T).T.astype(self.dtype, order="C")

    def centred_products(self, b: Any, point: Any) -> Any:
        return (self.matrix @ b.T - b @ np.float64(point)).T.astype(self.dtype)

    def squared_distances(self, points: Any) -> Any:
        columns = np.array(points.T, np.float64, order="C")
        sizes = self._squared_norms[:, None] + np.einsum("nk,nk->k", columns, columns)
        distances = self.matrix @ columns
        distances *= -2
        distances += sizes * (1 - 8 * eps(np.float64))  # so that a row is at 0 from its own copy
        return np.maximum(distances.astype(self.dtype), 0).T

    def residual_sums(self, points: Any, index: Any, w: Any) -> Any:
        (k, n), lengths = points.shape, np.diff(self.matrix.indptr)
        cells = np.repeat(n * index.astype(np.intp), lengths) + self.matrix.indices
        values = self.matrix.data if (w == 1).all() else self.matrix.data * np.repeat(w, lengths)
        sums = np.bincount(cells, values, k * n).reshape(k, n)
        sums -= np.bincount(index, w, k)[:, None] * points
        return sums.astype(self.dtype)

    def rows_at(self, index: Any, columns: Any = None) -> Any:
        rows = self.matrix[index]
        return (rows if columns is None else rows[:, columns]).astype(self.dtype).toarray()

    def __getitem__(self, index: Any) -> Any:
        return self.rows_at(index)

    def __sub__(self, origin: Any) -> "Compressed":
        """These rows are never centred, so `origin` is 0."""
        return self

    def shares(self, w: Any) -> np.ndarray:
        """For each column, the share of the weight `w` whose rows have an entry in it."""
        return np.bincount(self.matrix.indices, w[self._owners], self.shape[1]) / w.sum(dtype=np.float64)

    def with_rows(self, index: Any) -> "Compressed":
        return Compressed(self.matrix[index], self.dtype)

    def with_columns(self, columns: Any) -> "Compressed":
        return Compressed(self.matrix[:, columns], self.dtype)
