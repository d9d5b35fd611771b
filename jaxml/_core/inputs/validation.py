"""Checks of the values in `X`, of whatever kind it is, and its conversion to what `Rows` hold."""

import functools
import pickle
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from jaxml._core.backend import platform, sparse
from jaxml._core.backend.csr import CSR
from jaxml._core.backend.linalg import largest_value
from jaxml._core.backend.namespace import is_traced
from jaxml._core.backend.programs import kernel
from jaxml._core.inputs import arrays, sparse_formats
from jaxml._core.inputs.frames import Names
from jaxml._core.inputs.precision import warn_if_wiped_out
from jaxml._core.inputs.sharded import Sharded
from jaxml._core.rows import ladder, sparse_layout
from jaxml._core.rows.stream import CheckedStream, Reader


class InputTags(NamedTuple):
    """What a model takes as `X`, besides a dense table of finite numbers in memory.

    Attributes:
        sparse: SciPy and JAX sparse matrices.
        csr: whether a concrete call may leave such a matrix on the host, as a `CSR`.
        centred: whether its filled columns must be dense, for any call, so that a point can be subtracted.
        intercept: whether a fit needs that of a full column too, which would be hard to tell from its intercept.
        parts: `jaxml.stream` and `jaxml.shard`.
        missing: NaN.
        zero_rows: rows that are all zeros.
        needs_weight: whether some row must have weight. A loss takes a batch in which none has.
        counts: the columns that must not be negative.
        warns: whether to warn of columns whose variation the cast to a float wipes out. A model's methods need not:
            what is lost there is small beside the variation in the fit, or else the fit has warned.
        name: of the argument, for messages.
    """

    sparse: bool = False
    parts: bool = True
    missing: bool = False
    zero_rows: bool = True
    counts: np.ndarray | None = None
    warns: bool = True
    csr: bool = False
    intercept: bool = False
    centred: bool = False
    needs_weight: bool = True
    name: str = "X"

    @property
    def takes_any_finite_value(self) -> bool:
        """And no other."""
        return self.zero_rows and self.counts is None and not self.missing

    @property
    def of_batch(self) -> "InputTags":
        """The same, for a loss."""
        return self._replace(needs_weight=False)


DENSE, IN_MEMORY = InputTags(), InputTags(parts=False)
SPARSE = InputTags(sparse=True, csr=True, intercept=True)
CENTRED = InputTags(sparse=True, csr=True, centred=True)


def features(X: Any, names: Names, w: Any, fitting: bool = False, tags: InputTags = DENSE) -> tuple[Any, Any]:
    """A copy of `X` in the dtype of `w` with unusable values set to 0, and the rows that held one, if undecided.

    A concrete matrix is padded to the length of `w`. `fitting` lays a sparse one out for many passes.
    """
    if tags.warns and not is_traced(X) and not isinstance(X, Sharded):
        warn_of_lost_digits(X, names, w, tags.name)
    if isinstance(X, Reader):
        return _of_stream(X, w, tags)
    if isinstance(X, Sharded):
        return _of_shards(X, names, w, tags)
    if arrays.is_sparse(X):
        return _of_sparse(X, w, fitting, tags)
    if is_traced(X):
        return _cleaned(X, w.dtype, len(X), tags.missing, tags.zero_rows, None)
    if not arrays.is_on_host(X):
        return _of_device_array(X, names, w, tags)
    _require_memory(X, w, tags)
    return _of_dense(np.asarray(X), names, w, tags, length=len(w))


def require_usable(X: Any, dtype: np.dtype, tags: InputTags) -> None:
    """Refuse a concrete table that holds a value that cannot be used."""
    if not is_traced(X) and X.size:
        ones, tags = np.broadcast_to(dtype.type(1), len(X)), tags._replace(warns=False)
        on_the_host(np.asarray(X), None, ones, tags) if arrays.is_on_host(X) else features(X, None, ones, tags=tags)


def on_the_host(X: Any, names: Names, w: np.ndarray, tags: InputTags) -> np.ndarray | CheckedStream:
    """A concrete, dense `X` as `Rows` hold it on the host. An array is read in place, unless it has to be converted or
    cleaned."""
    _require_memory(X, w, tags)
    if tags.warns:
        warn_of_lost_digits(X, names, w, tags.name)

    def check(rows: Any, first: int | None) -> np.ndarray:
        rows = arrays.as_numbers("X", rows)[0]
        own = np.zeros(len(rows), w.dtype) if first is None else w[first : first + len(rows)]
        return _of_dense(rows, names, own, tags, in_place=rows.flags.forc, first=first or 0)[0]

    return CheckedStream(X, check) if isinstance(X, Reader) else check(X, 0)


@kernel
def unusable_rows(X: Array) -> Array:
    """Which rows of a traced `X` hold a value that cannot be used."""
    return ~(jnp.max(abs(X), axis=1) <= largest_value(X.dtype))


def _require_memory(X: Any, w: Any, tags: InputTags) -> None:
    if isinstance(X, np.ndarray):
        size = X.size * w.dtype.itemsize
        platform.require_memory(size, f"{tags.name}, of {len(X):,} rows,", "Use jaxml.stream or jaxml.shard.")


def warn_of_lost_digits(X: Any, names: Names, w: Any, name: str = "X") -> None:
    """Of a concrete `X`. Of a stream, a few rows are read."""
    if isinstance(X, Reader):
        if w.dtype == np.float32:
            live: Any = range(len(X)) if is_traced(w) or w.all() else np.flatnonzero(w)
            warn_if_wiped_out(
                name, arrays.as_numbers(name, X.gather(np.array(live[:: -(-len(live) // 32)])))[0], w.dtype
            )
    elif not arrays.is_sparse(X):
        warn_if_wiped_out(name, X, w.dtype, w, names)
    elif X.dtype != w.dtype:
        # Only a column with an entry in every row that counts can be far from 0 and still vary little.
        X, live = sparse_formats.as_csr(X), X.shape[0] if is_traced(w) else np.count_nonzero(w)
        columns = np.flatnonzero(np.bincount(X.indices) >= max(live, X.shape[0] // 16))
        if len(columns):
            warn_if_wiped_out(name, X[:, columns].toarray(), w.dtype, w, tuple(columns))


def first_with_weight(flagged: np.ndarray | np.bool_, w: Any) -> int | None:
    """The first flagged row that is known to have weight."""
    if is_traced(w):
        return None
    counted = flagged & (w > 0)
    return int(np.argmax(counted)) if counted.any() else None


def values_in(X: Any, columns: np.ndarray) -> list[np.ndarray]:
    """The distinct values in some columns of a concrete `X` that is sparse, streamed or sharded."""

    def distinct(rows: np.ndarray) -> list[np.ndarray]:
        return [np.unique(column) for column in arrays.as_numbers("X", rows)[0][:, columns].T]

    if arrays.is_sparse(X):
        X = sparse_formats.as_csr(X)[:, columns].tocsc()
        return [np.unique(np.append(a, [0] * (len(a) < X.shape[0]))) for a in np.split(X.data, X.indptr[1:-1])]
    parts = X._shards.agree(distinct(X._own())) if isinstance(X, Sharded) else (distinct(rows) for rows in X.pages())
    return functools.reduce(lambda a, b: list(map(np.union1d, a, b)), parts)


def _of_dense(
    X: Any,
    names: Names,
    w: Any,
    tags: InputTags,
    *,
    in_place: bool = False,
    first: int = 0,
    length: int = 0,
) -> tuple[Any, Any]:
    """`first` is the number of the first row, for messages."""
    converted, usable = arrays.as_float(X, w.dtype, in_place=in_place, length=length)
    unusable, name = None, tags.name

    def column_of(cells: np.ndarray) -> str:
        column = int(np.argmax(cells))
        return f", column {names[column] if names else column!r}" if name == "X" else ""

    if not usable:
        cells = _unusable(converted, tags.missing)
        unusable = cells.any(axis=1)
        if (row := first_with_weight(unusable, w)) is not None:
            _refuse(name, np.asarray(X)[row][cells[row]][0], w.dtype, f"row {first + row}{column_of(cells[row])}")
        if unusable.any():
            converted = np.array(converted) if converted is X else converted
            converted[cells] = 0
    if tags.counts is not None and not np.asarray(converted).min(initial=0) >= 0:
        cells = (np.asarray(converted) < 0) & np.isin(np.arange(X.shape[1]), tags.counts)
        if (row := first_with_weight(cells.any(axis=1), w)) is not None:
            _refuse_negative(f"row {first + row}{column_of(cells[row])}")
    if not tags.zero_rows:
        zeros = ~np.asarray(converted).any(axis=1)
        if (row := first_with_weight(zeros, w)) is not None:
            raise ValueError(
                f"X is all zeros in row {first + row}, which has no direction. Drop it, or give it sample_weight 0."
            )
        unusable = zeros if unusable is None else unusable | zeros
    return converted, unusable


def _unusable(values: Any, missing: bool) -> Any:
    return (abs(values) > largest_value(values.dtype)) | ((values != values) & (not missing))


def _refuse(name: str, value: Any, dtype: np.dtype, place: str) -> None:
    fault, cure = arrays.describe_unusable(float(value), dtype)
    raise ValueError(f"{name} holds {fault} in {place}. {cure}")


def _refuse_negative(place: str) -> None:
    raise ValueError(
        f"X holds a negative value in {place}, and a multinomial column holds counts. Use kind='gaussian' for it."
    )


@kernel
def _cleaned(X: Array, dtype: Any, length: int, missing: bool, zero_rows: bool, counts: Any) -> tuple[Array, Array]:
    """`X` with 0 for the values that cannot be used, and the rows that held one. Both are padded to `length`."""
    X = X.astype(dtype)
    cells = _unusable(X, missing)
    faults = cells if counts is None else cells | ((X < 0) & counts)
    rows = jnp.any(faults, axis=1) | (False if zero_rows else ~jnp.any(X != 0, axis=1))
    return ladder.padded(jnp.where(cells, 0, X), length), ladder.padded(rows, length)


def _of_device_array(X: Array, names: Names, w: Any, tags: InputTags) -> tuple[Array, Any]:
    """It is checked on its accelerator. Only a row that is at fault comes to the host, to be named."""
    counts = None if tags.counts is None else np.isin(np.arange(X.shape[1]), tags.counts)
    with jax.ensure_compile_time_eval():
        cleaned, rows, has_fault = _cleaned_and_tested(X, w.dtype, len(w), tags.missing, tags.zero_rows, counts)
        if not has_fault:
            return cleaned, None
        if (row := first_with_weight(unusable := np.asarray(rows), w)) is not None:
            _of_dense(np.asarray(X[row : row + 1]), names, w[row : row + 1], tags, first=row)
    return cleaned, unusable


@kernel
def _cleaned_and_tested(*arguments: Any) -> tuple[Array, Array, Array]:
    cleaned, unusable = _cleaned(*arguments)
    return cleaned, unusable, jnp.any(unusable)


def _of_stream(X: Reader, w: Any, tags: InputTags) -> tuple[Any, Any]:
    """Each page is checked whenever it is read, so checking takes no pass of its own unless `w` is traced."""
    dtype, counted = w.dtype, None if is_traced(w) else w > 0

    def checked(rows: np.ndarray, first: int | None) -> tuple[np.ndarray, Any]:
        w = np.zeros(len(rows)) if counted is None or first is None else counted[first : first + len(rows)]
        return _of_dense(arrays.as_numbers("X", rows)[0], None, w.astype(dtype), tags, first=first or 0)

    def flagged(rows: np.ndarray) -> np.ndarray:
        rows, unusable = checked(rows, None)
        return np.zeros(len(rows), bool) if unusable is None else unusable

    unusable = np.concatenate([flagged(rows) for rows in X.pages()]) if counted is None else None
    checks = pickle.dumps((tags, None if counted is None else np.packbits(counted)))
    return X.paged(lambda rows, first: checked(rows, first)[0], dtype, checks), unusable


def _of_shards(X: Sharded, names: Names, w: Any, tags: InputTags) -> tuple[Any, Any]:
    if is_traced(X):
        return _cleaned(X._array, w.dtype, len(X._array), tags.missing, tags.zero_rows, None)
    unusable = None
    if not (X._usable and X.dtype == w.dtype and tags.zero_rows and tags.counts is None):
        own = X._own()
        unusable = _of_dense(own, names, w, tags)[1]
        unusable = np.zeros(len(own), bool) if unusable is None else unusable
    if X._usable and X.dtype == w.dtype:
        return X._array, unusable
    X._shards.agree()  # the next program needs every process
    with jax.ensure_compile_time_eval():
        return _cleaned(X._array, w.dtype, len(X._array), tags.missing, True, None)[0], unusable


def _of_sparse(X: Any, w: Any, fitting: bool, tags: InputTags) -> tuple[Any, Any]:
    part_dense, is_reused = fitting or tags.centred, fitting and tags.counts is None
    if is_traced(X):
        return _cleaned_sparse(sparse_layout.from_bcoo(X, w.dtype, part_dense, is_reused), tags.missing)
    given, values, unusable = _checked_csr(X, w, tags)
    given = scipy.sparse.csr_array((values, given.indices, given.indptr), X.shape)
    return sparse_layout.from_csr(given, len(w), part_dense=part_dense, is_reused=is_reused), unusable


def as_csr(X: Any, w: np.ndarray, tags: InputTags) -> CSR:
    given, values, _ = _checked_csr(X, w, tags)
    return CSR(scipy.sparse.csr_array((values.astype(np.float64), given.indices, given.indptr), X.shape), w.dtype)


def _checked_csr(X: Any, w: Any, tags: InputTags) -> tuple[Any, Any, Any]:
    """A concrete sparse `X` by rows, its cleaned values in the dtype of `w`, and the rows that held an unusable one."""
    platform.require_memory(48 * X.shape[1], f"A model of {X.shape[1]:,} columns", "Hash them to fewer columns.")
    given = sparse_formats.as_csr(X)
    with np.errstate(over="ignore"):
        values = given.data.astype(w.dtype, copy=False)

    def fault(entries: np.ndarray) -> tuple[np.ndarray, int | None, str]:
        """The rows that hold `entries`, the first of those with weight, and where it is."""
        rows = np.searchsorted(given.indptr, entries, side="right") - 1
        found = None if is_traced(w) else first_with_weight(np.ones(len(rows), bool), w[rows])
        if found is None:
            return rows, None, ""
        return rows, entries[found], f"row {rows[found]}, column {given.indices[entries[found]]}"

    unusable, least = None, values.min(initial=0)
    if not max(-least, values.max(initial=0)) <= largest_value(w.dtype):
        entries = np.flatnonzero(_unusable(values, tags.missing))
        rows, entry, place = fault(entries)
        if entry is not None:
            _refuse("X", given.data[entry], w.dtype, place)
        values, unusable = values.copy(), np.bincount(rows, minlength=len(w)) > 0
        values[entries] = 0
    if tags.counts is not None and not least >= 0:
        _, entry, place = fault(np.flatnonzero((values < 0) & np.isin(given.indices, tags.counts)))
        if entry is not None:
            _refuse_negative(place)
    return given, values, unusable


@kernel
def _cleaned_sparse(X: sparse.Sparse, missing: bool) -> tuple[sparse.Sparse, Array]:
    faults = sparse.entrywise(lambda a: _unusable(a, missing).astype(a.dtype), X)
    cleaned = sparse.entrywise(lambda a: jnp.where(_unusable(a, missing), 0, a), X)
    return cleaned, sparse.row_sums(faults) > 0
