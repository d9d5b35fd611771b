"""Laying a matrix out as a `Sparse`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array, lax

from jaxml._core.backend import platform
from jaxml._core.backend.control import any_lane, cond
from jaxml._core.backend.csr import CSR
from jaxml._core.backend.linalg import segment_sum, take
from jaxml._core.backend.lists import owners_of, runs
from jaxml._core.backend.namespace import in_numpy, to_device, xp
from jaxml._core.backend.programs import kernel
from jaxml._core.backend.sparse import FILLED, Sparse
from jaxml._core.rows.ladder import round_up

_MANY_ENTRIES = 2**17  # from which a fit's products repay holding the transpose


def from_csr(X: Any, m: int, *, part_dense: bool, is_reused: bool) -> Sparse:
    """A SciPy matrix, padded with empty rows to `m`. Without `part_dense`, fewer shapes depend on the data."""
    given, n = X.shape
    columns = np.flatnonzero(np.bincount(X.indices, minlength=n) >= FILLED * given if part_dense else [])
    dense = np.zeros((m, len(columns)), X.dtype)
    if len(columns):
        dense[:given] = X[:, columns].toarray()
        values = np.where(np.isin(np.arange(n), columns)[X.indices], 0, X.data)
        X = scipy.sparse.csr_array((values, X.indices.copy(), X.indptr.copy()), X.shape)
        X.eliminate_zeros()

    def chunked(X: Any, shape: tuple[int, int]) -> Sparse:
        counts, length = np.pad(np.diff(X.indptr), (0, shape[0] + 1 - len(X.indptr))), _length(X.nnz, len(X.indptr))
        size = round_up(int(np.sum(-(-counts // length))) + 1)
        platform.require_countable(size * length, "entries in X", "Use fewer rows.")
        return in_numpy(lambda: _in_chunks(X.indices, X.data, np.int32(counts), (size, length), shape))

    other = chunked(X.tocsc(), (n, m)) if is_reused and X.nnz >= _MANY_ENTRIES else None
    return dataclasses.replace(chunked(X, (m, n)), dense=dense, dense_columns=np.int32(columns), transposed=other)  # type: ignore[arg-type]


@kernel
def from_bcoo(X: Any, dtype: np.dtype, part_dense: bool, is_reused: bool) -> Sparse:
    """From a traced BCOO."""
    (m, n), (rows, columns, values) = X.shape, _in_order(X.astype(dtype))

    # No more columns than this can be half filled.
    d, counts = min(n, 2 * X.nse // max(m, 1)) * part_dense, _counts(columns, n)
    fullest, filled = lax.top_k(counts.astype(np.float32), d)
    filled = jnp.where(fullest >= FILLED * m, filled, n)
    slots = jnp.full(n + 1, d, np.int32).at[filled].set(jnp.arange(d, dtype=np.int32)).at[n].set(d)[columns]
    dense = jnp.zeros((m, d), dtype).at[rows, slots].add(values, mode="drop")
    values = jnp.where(slots < d, 0, values)

    def chunked(indices: Array, values: Array, counts: Array, shape: tuple[int, int]) -> Sparse:
        length = _length(X.nse, shape[0]) if is_reused and X.nse >= _MANY_ENTRIES else 1
        size = round_up((X.nse + (length - 1) * min(shape[0], X.nse)) // length + 1, coarse_below=64)
        return _in_chunks(indices, values, counts, (size, length), shape)

    other = None
    if is_reused and X.nse >= _MANY_ENTRIES:
        order = lax.sort_key_val(columns, jnp.arange(len(columns), dtype=np.int32))[1]
        other = chunked(take(rows, order), take(values, order), counts, (n, m))
    own = chunked(columns, values, _counts(rows, m), (m, n))
    return dataclasses.replace(own, dense=dense, dense_columns=filled, transposed=other)


def _in_order(X: Any) -> tuple[Array, Array, Array]:
    """The rows, columns and values of a BCOO, by row and with no place twice. Padding is last, at (m, n)."""

    def parts(X: Any) -> tuple[Array, Array, Array]:
        real = jnp.append(jnp.all(X.indices < np.array(X.shape), axis=1), False)
        rows, columns = jnp.where(real, jnp.pad(X.indices, [(0, 1), (0, 0)]).T, np.array(X.shape)[:, None]).astype(
            np.int32
        )
        return rows, columns, jnp.where(real, jnp.pad(X.data, (0, 1)), 0)

    # Most matrices are in order but do not say so, and testing takes a hundredth of the time of sorting.
    rows, columns, _ = given = parts(X)
    rises = (rows[1:] > rows[:-1]) | ((rows[1:] == rows[:-1]) & (columns[1:] > columns[:-1]))
    is_out_of_order = any_lane(~rises & (rows[1:] < X.shape[0]))
    return cond(is_out_of_order, lambda: parts(X.sum_duplicates(nse=X.nse)), lambda: given)


def _counts(index: Array, count: int) -> Array:
    return segment_sum(jnp.ones_like(index), index, count + 1)[:count]


def _length(entries: int, rows: int) -> int:
    """Of a chunk. Half of the last one of each row is padding."""
    return 2 ** int(np.clip(np.log2(entries / max(rows, 1) + 1) - 1, 0, 3))


def _in_chunks(indices: Any, values: Any, counts: Any, chunks: tuple[int, int], shape: tuple[int, int]) -> Sparse:
    """From entries that are in the order of their rows, which have these `counts`."""
    size, length = chunks
    each = -(-counts // length)
    ends, starts = xp.cumsum(counts, dtype=np.int32), xp.pad(xp.cumsum(each, dtype=np.int32), (1, 0))
    owners = owners_of(each, size)
    first = take(ends - counts - length * starts[:-1], owners) + length * xp.arange(size, dtype=np.int32)
    indices, values = runs((indices.astype(np.int32, copy=False), values), first, take(ends, owners) - first, length)
    none: Any = np.zeros((shape[0], 0), values.dtype), np.zeros(0, np.int32)
    return Sparse(none[0], none[1], owners, indices, values, starts, shape)


def _compiled(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *arguments: kernel(method)(self._on_device, *arguments)


class Chunked(CSR):
    """A large `CSR` whose many products are compiled. The loop around them stays in Python, and compiles nothing."""

    @staticmethod
    def suits(X: CSR, w: Any) -> bool:
        """Its products are not in float64, so they leave no room for an offset."""
        return not X.has_offsets(w, 10)

    @functools.cached_property
    def _on_device(self) -> Sparse:
        X = scipy.sparse.csr_array(
            (self.matrix.data.astype(self.dtype), self.matrix.indices, self.matrix.indptr), self.shape
        )
        return to_device(from_csr(X, len(self), part_dense=False, is_reused=True), self.dtype)

    @functools.cached_property
    def unit(self) -> CSR:
        return Chunked(super().unit.matrix, self.dtype)

    products, combined = _compiled(Sparse.products), _compiled(Sparse.combined)
    centred_products, squared_distances = _compiled(Sparse.centred_products), _compiled(Sparse.squared_distances)


jax.tree_util.register_static(Chunked)
