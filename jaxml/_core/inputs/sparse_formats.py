"""From the sparse matrices of SciPy and JAX to `Sparse`."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array, lax

from jaxml._core.backend import platform
from jaxml._core.backend.csr import CSR
from jaxml._core.backend.linalg import take
from jaxml._core.backend.namespace import aligned
from jaxml._core.backend.programs import kernel
from jaxml._core.backend.sparse import FILLED, Sparse
from jaxml._core.rows.ladder import round_up


def checked(X: Any) -> Any:
    """A SciPy matrix as it is, or one of JAX's as a plain BCOO."""
    if X.dtype.kind == "c":
        raise TypeError(f"X must hold real numbers, not {X.dtype}.")
    if scipy.sparse.issparse(X):
        return X
    X = X.to_bcoo() if hasattr(X, "to_bcoo") else X
    if not hasattr(X, "update_layout"):
        raise TypeError(f"X is a {type(X).__name__}. Of JAX's sparse matrices, pass a BCOO or a BCSR.")
    return X.update_layout(n_batch=0, n_dense=0) if X.n_batch or X.n_dense else X


def as_scipy(X: Any) -> Any:
    """A concrete matrix that `checked` gave, as one of SciPy's."""
    if scipy.sparse.issparse(X):
        return X
    data, indices = np.asarray(X.data), np.asarray(X.indices)
    real = (indices < X.shape).all(axis=1)  # BCOO pads with indices out of bounds
    return scipy.sparse.coo_array(
        (data[real].astype(np.result_type(data, np.float32)), tuple(indices[real].T)), X.shape
    )


def as_csr(X: Any) -> Any:
    """`as_scipy`, by rows and with no place stored twice. It may share its arrays with `X`."""
    X = as_scipy(X).tocsr()
    if not X.has_canonical_format or len(X.data) > X.nnz:
        X = X.copy()
        X.sum_duplicates()
        X.prune()
    return X


def from_csr(
    values: np.ndarray, indices: np.ndarray, starts: np.ndarray, shape: tuple[int, int], *, part_dense: bool
) -> Sparse:
    """Host arrays, padded with empty rows to `shape`. Without `part_dense`, fewer shapes depend on the data."""
    (m, n), given = shape, len(starts) - 1
    counts = np.pad(np.diff(starts), (0, m - given))
    filled = np.bincount(indices, minlength=n) >= FILLED * given if part_dense else np.zeros(n, bool)
    dense = np.zeros((m, np.count_nonzero(filled)), values.dtype)
    if dense.size:
        moves = filled[indices]
        moved = np.flatnonzero(moves)
        rows = np.searchsorted(starts, moved, side="right") - 1
        dense[rows, (np.cumsum(filled) - 1)[indices[moved]]] = values[moved]
        values, indices, counts = values[~moves], indices[~moves], counts - np.bincount(rows, minlength=m)

    length = 2 ** int(np.clip(np.log2(len(values) / max(given, 1) + 1) - 1, 0, 3))
    chunks = -(-counts // length)
    starts = np.concatenate([[0], np.cumsum(chunks)]).astype(np.int32)
    size = round_up(int(starts[-1]) + 1)
    platform.require_countable(size * length, "entries in X", "Use fewer rows.")
    # Each row is a run of entries and then one of padding.
    runs = np.append(np.column_stack([counts, chunks * length - counts]), (size - starts[-1]) * length)
    real = np.repeat(np.arange(len(runs)) % 2 == 0, runs)
    real[starts[-1] * length :] = False

    def chunked(entries: np.ndarray, dtype: Any) -> np.ndarray:
        padded = aligned((size, length), np.dtype(dtype))
        padded.fill(0)
        padded.reshape(-1)[real] = entries
        return padded

    owners = np.repeat(np.append(np.arange(m, dtype=np.int32), np.int32(0)), np.append(chunks, size - starts[-1]))
    columns = np.flatnonzero(filled).astype(np.int32)
    return Sparse(dense, columns, owners, chunked(indices, np.int32), chunked(values, values.dtype), starts, (m, n))  # type: ignore


def compacted(X: Any) -> tuple[Any, np.ndarray]:
    """The columns of a concrete `X` that have entries, and their places. The fullest come first, to share a cache."""
    if isinstance(X, CSR):
        return X.compacted()
    counts = np.bincount(np.asarray(X.indices).ravel(), minlength=X.shape[1])
    counts[np.asarray(X.dense_columns)] += 1
    used = np.argsort(-np.frexp(counts)[1].astype(np.int8), kind="stable").astype(np.int32)
    used = used[: round_up(int(np.count_nonzero(counts)), coarse_below=64)]
    dense_columns, indices = _renumbered((X.dense_columns, X.indices), used, X.shape[1])
    return dataclasses.replace(X, dense_columns=dense_columns, indices=indices, shape=(len(X), len(used))), used


@kernel
def _renumbered(indices: tuple[Array, ...], used: Array, n: int) -> tuple[Array, ...]:
    places = jnp.zeros(n, jnp.int32).at[used].set(jnp.arange(len(used), dtype=jnp.int32))
    return tuple(take(places, index) for index in indices)


@kernel
def from_bcoo(X: Any, dtype: np.dtype, part_dense: bool) -> Sparse:
    """From a traced BCOO, in chunks of one entry."""
    m, n = X.shape
    X = X.astype(dtype)
    X = X.sort_indices() if X.unique_indices else X.sum_duplicates(nse=X.nse)
    spare = round_up(X.nse + 1, coarse_below=64) - X.nse
    rows, indices = jnp.pad(X.indices.astype(jnp.int32), ((0, spare), (0, 0)), constant_values=max(m, n)).T
    real = (rows < m) & (indices < n)
    values, starts = jnp.where(real, jnp.pad(X.data, (0, spare)), 0), jnp.searchsorted(rows, jnp.arange(m + 1))
    rows, indices = jnp.where(real, rows, 0), jnp.where(real, indices, 0)

    # No more columns than this can be half filled.
    d = min(n, 2 * X.nse // max(m, 1)) * part_dense
    _, columns = lax.top_k(jnp.zeros(n, jnp.float32).at[indices].add(real), d)
    slots = jnp.full(n, d).at[columns].set(jnp.arange(d))[indices]
    dense = jnp.zeros((m, d), dtype).at[rows, slots].add(values, mode="drop")
    values = jnp.where(slots < d, 0, values)
    return Sparse(dense, columns, rows, indices[:, None], values[:, None], starts.astype(jnp.int32), (m, n))
