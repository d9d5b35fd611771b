"""A sparse matrix on the device, in the layout that XLA multiplies fastest.

Each row's entries are cut into chunks of one length, so that a product gathers a chunk as a vector. Columns that are
mostly filled are kept apart as a dense array. They are the only ones that can have an offset, and there it can be
subtracted.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array, lax
from jaxtyping import Float, Int

from jaxml._core import hardware
from jaxml._core.linalg import Operator, matmul, row_products, stored, take
from jaxml._core.tracing import pytree, static

_FILLED = 0.25  # of the rows, from which a column is faster dense
_WINDOW = 2**14  # entries that are added up on their own, which keeps a long sum's digits
_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


@pytree
class Sparse(Operator):
    """Row i owns the chunks from `starts[i]` to `starts[i + 1]`. Padding has the value 0."""

    dense: Float[Array, "m d"]
    dense_columns: Int[Array, "d"]
    owners: Int[Array, "chunks"]
    indices: Int[Array, "chunks length"]
    values: Float[Array, "chunks length"]
    starts: Int[Array, "m+1"]
    shape: tuple[int, int] = static()

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def products(self, b: Float[Array, "c n"]) -> Float[Array, "c m"]:
        def of_vector(v: Array) -> Array:
            terms = self.values * take(v, self.indices)
            # Added by hand, since XLA's CPU backend would store the terms before a reduction.
            sums = stored(functools.reduce(jnp.add, [terms[:, j] for j in range(terms.shape[1])]))
            return jnp.zeros(len(self), self.dtype).at[self.owners].add(sums, **_IN_BOUNDS)

        return _for_each(of_vector, b) + row_products(jnp.asarray(b)[:, self.dense_columns], self.dense)

    def combined(self, a: Float[Array, "c m"]) -> Float[Array, "c n"]:
        def of_vector(v: Array) -> Array:
            return self._scattered(v, self.shape[1:], lambda owners, indices: indices)

        return _for_each(of_vector, a).at[:, self.dense_columns].add(_combined(a, self.dense))

    def by_label(self, labels: Int[Array, "m"], w: Float[Array, "m"], classes: int) -> Float[Array, "K n"]:
        """The weighted sum of each class's rows."""
        sums = self._scattered(w, (classes, self.shape[1]), lambda owners, indices: (labels[owners][:, None], indices))
        own = jnp.where(labels == jnp.arange(classes)[:, None], w, 0) if self.dense.size else None
        return sums if own is None else sums.at[:, self.dense_columns].add(_combined(own, self.dense))

    def _scattered(self, w: Array, shape: tuple[int, ...], place: Callable[[Array, Array], Any]) -> Array:
        def of_window(owners: Array, indices: Array, values: Array) -> Array:
            amounts = stored(take(w, owners))[:, None]
            return jnp.zeros(shape, self.dtype).at[place(owners, indices)].add(values * amounts, **_IN_BOUNDS)

        chunks = self.owners, self.indices, self.values
        count = _windows(len(self.owners), self.values.size // max(_WINDOW, 4 * int(np.prod(shape))))
        if count == 1:
            return of_window(*chunks)
        windows = tuple(a.reshape(count, -1, *a.shape[1:]) for a in chunks)
        return lax.scan(
            lambda total, at: (total + stored(of_window(*at)), None), jnp.zeros(shape, self.dtype), windows
        )[0]

    def rows_at(self, index: Int[Array, "count"], columns: Int[Array, "p"] | None = None) -> Float[Array, "count p"]:
        """Some rows as a dense array, in time that follows their entries. It has no reverse gradient."""
        n = self.shape[1]
        p = n if columns is None else len(columns)
        slots = jnp.arange(n) if columns is None else jnp.full(n, p).at[columns].set(jnp.arange(p))
        counts = self.starts[index + 1] - self.starts[index]
        ends, size = jnp.cumsum(counts), min(1024, len(self.owners))

        def add(state: tuple[Array, Array]) -> tuple[Array, Array]:
            ranks = state[0] + jnp.arange(size, dtype=ends.dtype)
            row = jnp.searchsorted(ends, ranks, side="right")  # past the last chunk, this is out of range
            chunk = (self.starts[index + 1] - ends).at[row].get(mode="clip") + ranks
            indices, values = (a.at[chunk].get(mode="clip") for a in (self.indices, self.values))
            return state[0] + size, state[1].at[row[:, None], slots[indices]].add(values, mode="drop")

        first = (
            jnp.zeros((len(index), p), self.dtype).at[:, slots[self.dense_columns]].add(self.dense[index], mode="drop")
        )
        return lax.while_loop(lambda state: state[0] < ends[-1], add, (jnp.zeros((), ends.dtype), first))[1]

    def __getitem__(self, index: Int[Array, "count"]) -> Float[Array, "count n"]:
        return self.rows_at(index)

    def __sub__(self, origin: Float[Array, "n"]) -> "Sparse":
        """The rows seen from `origin`, which is 0 outside the dense columns."""
        return dataclasses.replace(self, dense=self.dense - origin[self.dense_columns])


@pytree
class Densified:
    """A sparse matrix that gives dense blocks."""

    matrix: Sparse

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape

    def rows(self, start: Array | int, size: int) -> Array:
        return self[start + jnp.arange(size, dtype=jnp.int32)]

    def __getitem__(self, index: Array) -> Array:
        return self.matrix[index]


def entrywise(function: Callable[..., Array], x: Any, *of_columns: Float[Array, "n"]) -> Any:
    """`function(x, *of_columns)` for a dense or sparse block. It must take 0 to 0."""
    if not isinstance(x, Sparse):
        return function(x, *of_columns)
    dense = function(x.dense, *(a[x.dense_columns] for a in of_columns))
    values = function(x.values, *(take(a, x.indices) for a in of_columns))
    return dataclasses.replace(x, dense=dense, values=values)


def squared(x: Any) -> Any:
    return entrywise(lambda a: a * a, x)


def row_sums(x: Any) -> Float[Array, "m"]:
    return x.products(jnp.ones((1, x.shape[1]), x.dtype))[0] if isinstance(x, Sparse) else jnp.sum(x, axis=1)


def _for_each(function: Callable[[Array], Array], vectors: Array) -> Array:
    if len(vectors) == 1:
        return function(vectors[0])[None]
    return lax.map(function, vectors, batch_size=None if hardware.platform().has_caches else 8)


def _combined(a: Float[Array, "c m"], dense: Float[Array, "m d"]) -> Float[Array, "c d"]:
    """`a @ dense`, in pieces, which keeps a long sum's digits."""
    size = hardware.CPU.most_rows
    count = len(dense) // size
    total = matmul(a[:, count * size :], dense[count * size :])
    if not count or not dense.size:
        return total
    pieces = a[:, : count * size].reshape(len(a), count, size).swapaxes(0, 1)
    return total + jnp.sum(matmul(pieces, dense[: count * size].reshape(count, size, -1)), axis=0)


def _windows(chunks: int, most: int) -> int:
    """The largest power of 2 up to `most` that divides `chunks`."""
    return min(chunks & -chunks, 1 << max(most.bit_length() - 1, 0))


def _in_round_size(chunks: int) -> int:
    """At most a sixteenth more, so that it divides into windows, and like matrices share a compiled program."""
    return chunks + 1 + -(chunks + 1) % max(2 ** chunks.bit_length() // 32, 64)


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


def from_csr(values: np.ndarray, indices: np.ndarray, starts: np.ndarray, n: int, *, part_dense: bool) -> Sparse:
    """Host arrays. Without `part_dense`, fewer of their shapes depend on the data."""
    m, counts = len(starts) - 1, np.diff(starts)
    filled = np.bincount(indices, minlength=n) >= _FILLED * m if part_dense else np.zeros(n, bool)
    dense = np.zeros((m, np.count_nonzero(filled)), values.dtype)
    if dense.size:
        moves = filled[indices]
        moved = np.flatnonzero(moves)
        rows = np.searchsorted(starts, moved, side="right") - 1
        dense[rows, (np.cumsum(filled) - 1)[indices[moved]]] = values[moved]
        values, indices, counts = values[~moves], indices[~moves], counts - np.bincount(rows, minlength=m)

    length = 2 ** int(np.clip(np.log2(len(values) / max(m, 1) + 1) - 1, 0, 3))
    chunks = -(-counts // length)
    starts = np.concatenate([[0], np.cumsum(chunks)]).astype(np.int32)
    size = _in_round_size(int(starts[-1]))
    hardware.require_countable(size * length, "entries in X", "Use fewer rows.")
    # Each row is a run of entries and then one of padding.
    runs = np.append(np.column_stack([counts, chunks * length - counts]), (size - starts[-1]) * length)
    real = np.repeat(np.arange(len(runs)) % 2 == 0, runs)
    real[starts[-1] * length :] = False

    def chunked(entries: np.ndarray, dtype: Any) -> np.ndarray:
        padded = np.zeros(size * length, dtype)
        padded[real] = entries
        return padded.reshape(size, length)

    owners = np.repeat(np.append(np.arange(m, dtype=np.int32), np.int32(0)), np.append(chunks, size - starts[-1]))
    columns = np.flatnonzero(filled).astype(np.int32)
    return Sparse(dense, columns, owners, chunked(indices, np.int32), chunked(values, values.dtype), starts, (m, n))  # type: ignore


@functools.partial(jax.jit, static_argnums=(1, 2))
def from_bcoo(X: Any, dtype: np.dtype, part_dense: bool) -> Sparse:
    """From a traced BCOO, in chunks of one entry."""
    m, n = X.shape
    X = X.astype(dtype)
    X = X.sort_indices() if X.unique_indices else X.sum_duplicates(nse=X.nse)
    spare = _in_round_size(X.nse) - X.nse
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
