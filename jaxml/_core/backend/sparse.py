"""A sparse matrix on the device, in the layout that XLA multiplies fastest.

Each row's entries are cut into chunks of one length, so that a product gathers a chunk as a vector. A large matrix
holds its transpose in the same way, since a scatter takes three times as long. Columns that are mostly filled are kept
apart as a dense array. They are the only ones that can have an offset, and there it can be subtracted.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from jaxml._core.backend import loops, platform
from jaxml._core.backend.control import any_lane, cond, pytree, static
from jaxml._core.backend.csr import CSR
from jaxml._core.backend.linalg import (
    Operator,
    eps,
    matmul,
    optimization_barrier,
    row_products,
    safe_divide,
    safe_sqrt,
    segment_sum,
    take,
)
from jaxml._core.backend.namespace import xp

FILLED = 0.25  # of the rows, from which a column is faster dense
_FEW_FILLED = 16
_WINDOW = 2**14  # entries that are added up on their own, which keeps a long sum's digits
_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


@pytree
class Sparse(Operator):
    """Row i owns the chunks from `starts[i]` to `starts[i + 1]`. Padding has the value 0, and is n among the
    `dense_columns`. The `transposed` matrix lacks those columns."""

    dense: Float[Array, "m d"]
    dense_columns: Int[Array, "d"]
    owners: Int[Array, "chunks"]
    indices: Int[Array, "chunks length"]
    values: Float[Array, "chunks length"]
    starts: Int[Array, "m+1"]
    shape: tuple[int, int] = static()
    transposed: "Sparse | None" = None

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def entries(self) -> int:
        """How many are stored, with the padding."""
        return self.values.size + self.dense.size

    def by_row(self, terms: Float[Array, "chunks length"]) -> Float[Array, "m"]:
        return self._row_sums(_entries, terms)

    def _row_sums(self, terms_of: Callable[..., list[Array]], *chunks: Array, width: tuple[int, ...] = ()) -> Array:
        """Each row's sum of the `terms_of` its `chunks`. There is one of shape `width` for each entry of a chunk."""
        # A long row is added up in several lanes, which keeps its digits.
        size, lanes = len(self.owners), platform.power_of_two(len(self.owners) // (64 * max(len(self), 1)))
        places = self.owners if lanes == 1 else self.owners * lanes + jnp.arange(size, dtype=np.int32) % lanes

        def add(total: Array, window: tuple[Array, ...]) -> tuple[Array, None]:
            # Added by hand, since XLA's CPU backend would store the terms before a reduction.
            sums = optimization_barrier(functools.reduce(jnp.add, terms_of(*window[1:])))
            return total.at[window[0]].add(sums, **_IN_BOUNDS), None

        total = jnp.zeros((len(self) * lanes, *width), self.dtype)
        count = _windows(size, size * width[0] // platform.current().block) if width else 1
        windows = tuple(a.reshape(count, -1, *a.shape[1:]) for a in (places, *chunks))
        total = add(total, (places, *chunks))[0] if count == 1 else loops.scan(add, total, windows)[0]
        return total if lanes == 1 else total.reshape(len(self), lanes, *width).sum(axis=1)

    def _products_of_chunks(self, b: Float[Array, "c n"]) -> Float[Array, "c m"]:
        if len(b) <= 2:
            return _for_each(lambda v: self.by_row(self.values * take(v, self.indices)), b)
        columns = optimization_barrier(jnp.asarray(b).T)  # each entry then gathers one run of memory

        def terms_of(indices: Array, values: Array) -> list[Array]:
            return [
                value[:, None] * take(columns, index)
                for index, value in zip(*map(_entries, (indices, values)), strict=True)
            ]

        return self._row_sums(terms_of, self.indices, self.values, width=(len(b),)).T

    def _with_dense(self, function: Callable[[Array, Array], Array]) -> Array:
        """`function(dense, dense_columns)`. A traced matrix has room for many such columns, and mostly only a few."""

        def of_first(count: int | None) -> Array:
            return function(self.dense[:, :count], self.dense_columns[:count])

        if len(self.dense_columns) <= 2 * _FEW_FILLED:
            return of_first(None)
        has_more = any_lane(self.dense_columns[_FEW_FILLED] < self.shape[1])
        return cond(has_more, lambda: of_first(None), lambda: of_first(_FEW_FILLED))

    def products(self, b: Float[Array, "c n"]) -> Float[Array, "c m"]:
        return self._products_of_chunks(b) + self._with_dense(lambda dense, at: row_products(_at(b, at), dense))

    def combined(self, a: Float[Array, "c m"]) -> Float[Array, "c n"]:
        if self.transposed is None:
            sums = _for_each(lambda v: self._scattered(v, self.shape[1], lambda owners, indices: indices), a)
        else:
            sums = self.transposed._products_of_chunks(a)
        spare = len(self.dense_columns)
        own = self._with_dense(lambda dense, at: jnp.pad(_combined(a, dense), [(0, 0), (0, spare - len(at))]))
        return sums.at[:, self.dense_columns].add(own, mode="drop")

    @property
    def unit(self) -> "Sparse":
        scale = safe_divide(1, safe_sqrt(row_sums(squared(self))))
        values, other = self.values * take(scale, self.owners)[:, None], self.transposed
        other = None if other is None else dataclasses.replace(other, values=other.values * take(scale, other.indices))
        return dataclasses.replace(self, dense=self.dense * scale[:, None], values=values, transposed=other)

    def _in_chunks(self, points: Array) -> Array:
        """`points` with 0 in the dense columns. Those may have an offset, so they are subtracted directly."""
        return jnp.asarray(points).at[..., self.dense_columns].set(0, mode="drop")

    def centred_products(self, b: Float[Array, "c n"], point: Float[Array, "n"]) -> Float[Array, "c m"]:
        return (self - jnp.asarray(point)).products(b) - matmul(b, self._in_chunks(point))[:, None]

    def squared_distances(self, points: Float[Array, "k n"]) -> Float[Array, "k m"]:
        rest = self._in_chunks(points)
        sizes = self.by_row(self.values**2) + jnp.sum(rest**2, axis=1)[:, None]
        distances = sizes - 2 * self._products_of_chunks(rest)
        distances = jnp.where(distances > 4 * eps(self.dtype) * sizes, distances, 0)

        def of_dense(dense: Array, at: Array) -> Array:
            return _for_each(lambda point: jnp.sum((dense - point) ** 2, axis=1), _at(points, at))

        return distances + self._with_dense(of_dense)

    def residual_sums(self, points: Float[Array, "k n"], index: Array, w: Array) -> Float[Array, "k n"]:
        residuals = dataclasses.replace(self, dense=self.dense - take(_at(points, self.dense_columns), index))
        counts = segment_sum(w, index, len(points))
        return residuals.by_label(index, w, len(points)) - counts[:, None] * self._in_chunks(points)

    def by_label(self, labels: Int[Array, "m"], w: Float[Array, "m"], classes: int) -> Float[Array, "K n"]:
        """The weighted sum of each class's rows."""
        n = self.shape[1]
        platform.require_countable(classes * n, "pairs of a class and a column", "Hash the columns to fewer.")

        def place(owners: Array, indices: Array) -> Array:
            return optimization_barrier(n * take(labels, owners).astype(jnp.int32))[:, None] + indices

        sums = self._scattered(w, classes * n, place).reshape(classes, n)
        own = jnp.where(labels == jnp.arange(classes)[:, None], w, 0) if self.dense.size else None
        return sums if own is None else sums.at[:, self.dense_columns].add(_combined(own, self.dense), mode="drop")

    def _scattered(self, w: Array, size: int, place: Callable[[Array, Array], Array]) -> Array:
        def of_window(owners: Array, indices: Array, values: Array) -> Array:
            amounts = optimization_barrier(take(w, owners))[:, None]
            return jnp.zeros(size, self.dtype).at[place(owners, indices)].add(values * amounts, **_IN_BOUNDS)

        chunks = self.owners, self.indices, self.values
        count = _windows(len(self.owners), self.values.size // max(_WINDOW, 4 * size))
        if count <= 2:  # two windows would save one bit, for a copy of every entry
            return of_window(*chunks)
        windows = tuple(a.reshape(count, -1, *a.shape[1:]) for a in chunks)
        return loops.scan(
            lambda total, at: (total + optimization_barrier(of_window(*at)), None), jnp.zeros(size, self.dtype), windows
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
        return loops.while_loop(lambda state: state[0] < ends[-1], add, (jnp.zeros((), ends.dtype), first))[1]

    def selected(self, index: Int[Array, "count"], entries: int | None) -> "Sparse":
        """Some rows, none of them more than twice, which have at most `entries` if that is known."""
        (chunks, length), count = self.values.shape, len(index)
        size = min(2 * chunks, (count * self.shape[1] if entries is None else entries) // length + count)
        ends, ranks = jnp.cumsum(self.starts[index + 1] - self.starts[index]), jnp.arange(size, dtype=jnp.int32)
        owners = jnp.minimum(jnp.cumsum(jnp.zeros(size, jnp.int32).at[ends].add(1, mode="drop")), count - 1)
        chunk = jnp.where(ranks < ends[-1], (self.starts[index + 1] - ends)[owners] + ranks, 0)
        values = jnp.where((ranks < ends[-1])[:, None], self.values[chunk], 0)
        starts, shape = jnp.pad(ends, (1, 0)).astype(jnp.int32), (count, self.shape[1])
        return Sparse(self.dense[index], self.dense_columns, owners, self.indices[chunk], values, starts, shape)

    def __getitem__(self, index: Int[Array, "count"]) -> Float[Array, "count n"]:
        return self.rows_at(index)

    def __sub__(self, origin: Float[Array, "n"]) -> "Sparse":
        """The rows seen from `origin`, which is 0 outside the dense columns."""
        return dataclasses.replace(self, dense=self.dense - _at(origin, self.dense_columns))


@pytree
class Densified:
    """A sparse matrix that gives dense blocks."""

    matrix: Any

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape

    def rows(self, start: Array | int, size: int) -> Array:
        return self[start + xp.arange(size, dtype=np.int32)]

    def __getitem__(self, index: Array) -> Array:
        return self.matrix[index]


def entrywise(function: Callable[..., Array], x: Any, *of_columns: Float[Array, "n"]) -> Any:
    """`function(x, *of_columns)` for a dense or sparse block. It must take 0 to 0."""
    if isinstance(x, CSR):
        return x.entrywise(function, *of_columns)
    if not isinstance(x, Sparse):
        return function(x, *of_columns)
    dense = function(x.dense, *(jnp.asarray(a)[x.dense_columns] for a in of_columns))
    values = function(x.values, *(take(a, x.indices) for a in of_columns))
    if (other := x.transposed) is not None:
        of_owners = (take(a, other.owners)[:, None] for a in of_columns)
        other = dataclasses.replace(other, values=function(other.values, *of_owners))
    return dataclasses.replace(x, dense=dense, values=values, transposed=other)


def least_entry(x: Any) -> Array:
    """Of a sparse block, or 0. NaN is left out."""
    parts = [x.matrix.data] if isinstance(x, CSR) else [x.values, x.dense]
    return functools.reduce(xp.minimum, [xp.nanmin(part, initial=0) for part in parts])


def squared(x: Any) -> Any:
    return x.squared if isinstance(x, CSR) else entrywise(lambda a: a * a, x)


def row_sums(x: Any) -> Float[Array, "m"]:
    if isinstance(x, CSR):
        return x.row_sums()
    if not isinstance(x, Sparse):
        return x.sum(axis=1)
    return x.by_row(x.values) + jnp.sum(x.dense, axis=1)


def _entries(chunks: Array) -> list[Array]:
    return [chunks[:, j] for j in range(chunks.shape[1])]


def _at(a: Float[Array, "... n"], columns: Int[Array, "d"]) -> Float[Array, "... d"]:
    return jnp.asarray(a).at[..., columns].get(mode="fill", fill_value=0)


def _for_each(function: Callable[[Array], Array], vectors: Array) -> Array:
    if len(vectors) == 1:
        return function(vectors[0])[None]
    return lax.map(function, vectors, batch_size=None if platform.current().has_caches else 8)


def _combined(a: Float[Array, "c m"], dense: Float[Array, "m d"]) -> Float[Array, "c d"]:
    """`a @ dense`, in pieces, which keeps a long sum's digits."""
    size = platform.CPU.most_rows
    count = len(dense) // size
    total = matmul(a[:, count * size :], dense[count * size :])
    if not count or not dense.size:
        return total
    pieces = a[:, : count * size].reshape(len(a), count, size).swapaxes(0, 1)
    return total + jnp.sum(matmul(pieces, dense[: count * size].reshape(count, size, -1)), axis=0)


def _windows(chunks: int, most: int) -> int:
    """The largest power of 2 up to `most` that divides `chunks`."""
    return min(chunks & -chunks, platform.power_of_two(most))
