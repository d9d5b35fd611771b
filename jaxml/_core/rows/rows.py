"""Dense, sparse, streamed and sharded rows behind one set of methods, chiefly `sum`, `map` and `sample`. So a model
does not know where its data lives."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxml._core.backend import platform
from jaxml._core.backend.control import at_index, pytree, static
from jaxml._core.backend.csr import CSR
from jaxml._core.backend.linalg import largest_value, long_segment_sum, segment_sum, set_at, top_k
from jaxml._core.backend.namespace import aligned, is_aligned, is_traced, to_host, xp
from jaxml._core.backend.programs import dispatch, kernel
from jaxml._core.backend.sparse import FILLED, Densified, Sparse
from jaxml._core.rows import ladder, sampling, scan
from jaxml._core.rows.shards import WHOLE, Shards
from jaxml._core.rows.sparse_layout import Chunked
from jaxml._core.rows.stream import CheckedStream, Paged

T = TypeVar("T")

_MOST_IN_ONE_SUM = 2**17  # rows in a sum with no compensation, past which it would lose digits
_MOST_IN_A_BATCH = 2**24  # intermediate numbers of a batch that is taken as one block


@pytree
class Rows:
    """Weighted rows of data. `sum` and `map` call a function as `f(*arguments, x, *labels, w)` on blocks.

    Sparse rows are one block, whose `x` is a `Sparse` or a `CSR`. Rows on disk or on several devices come in
    parts, each of which is in one memory. On the host, a Python loop takes the blocks. It compiles a function
    that is marked `kernel`, if the pass is large enough to repay that.

    Attributes:
        columns: the arrays `(X, *labels, w)`, each with a row per example. Each block is finite, but for
            the missing values of a model that takes them.
        weight: the sum of `w`.
        origin: a point that is subtracted from each block of `X`, or `None`.
        differentiable: the places in `columns` of those in which gradients may be asked for.
        shards: how the columns are divided among devices, or `None`. The columns, and the results of `map`, then
            have places beyond `m`, which are padding of weight 0.
        valid: whether every traced input was valid.
        is_clean: whether `X` is free of NaN and huge values. If not, each block gets 0 in their place, so that a
            traced `X` need not be copied.
        is_centred: whether `origin` has been subtracted from `X` already.
        passes: about how many times the call takes each pass, which may then repay compiling.
        is_batch: whether to take the rows as one block if memory allows, so that a loss compiles to its formula.
    """

    columns: tuple[Any, ...]
    weight: Array
    origin: Array | None = None
    differentiable: tuple[int, ...] = static(default=())
    shards: Shards | None = static(default=None)
    valid: Any = np.True_
    is_clean: bool = static(default=True)
    is_centred: bool = static(default=False)
    passes: int = static(default=16)
    is_batch: bool = static(default=False)

    @property
    def m(self) -> int:
        return self.columns[0].shape[0] if self.shards is None else self.shards.m

    @property
    def n(self) -> int:
        return self.columns[0].shape[1]

    @property
    def w(self) -> Array:
        return self.columns[-1]

    @property
    def vectors(self) -> tuple[Array, ...]:
        return self.columns[1:]

    @property
    def dtype(self) -> np.dtype:
        return self.weight.dtype

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.columns[0], Sparse | CSR)

    @property
    def is_in_parts(self) -> bool:
        return self.shards is not None or isinstance(self.columns[0], Paged | CheckedStream)

    @property
    def is_on_host(self) -> bool:
        X = self.columns[0]
        return isinstance(X.matrix if isinstance(X, Densified) else X, np.ndarray | CSR | CheckedStream)

    @classmethod
    def of(cls, *columns: Array, shards: Shards | None = None) -> "Rows":
        """Rows of arrays that the library made itself, the last being the weights."""
        return cls(columns, xp.sum(columns[-1]), None, tuple(range(len(columns))), shards)

    def with_vectors(self, *vectors: Array) -> "Rows":
        return dataclasses.replace(self, columns=(self.columns[0], *vectors))

    def with_origin(self, origin: Array | None) -> "Rows":
        return dataclasses.replace(self, origin=origin)

    def for_many_passes(self, width: int, passes: int = 16) -> "Rows":
        """A copy, if that makes passes of this `width` quicker: with `origin` subtracted, which must then not change,
        and placed where compiled passes read it as it is."""
        self = dataclasses.replace(self, passes=passes)
        X = self.columns[0]
        if isinstance(X, CSR) and platform.repays_compiling(passes * X.entries) and Chunked.suits(X, self.w):
            return dataclasses.replace(self, columns=(Chunked(X.matrix, X.dtype), *self.vectors))
        if self.is_in_parts or not isinstance(X, np.ndarray | jax.Array | Sparse):
            return self
        if xp.on_host and self.is_on_host and self.repays_compiling(width):
            if self._subtracts_origin or not is_aligned(X):
                origin: Any = self.origin if self._subtracts_origin else 0
                X = np.subtract(X, origin, out=aligned((self.m, self.n), self.dtype))
            return dataclasses.replace(self, columns=(X, *self.vectors), is_centred=self.origin is not None)
        if not self._subtracts_origin:
            return self
        return dataclasses.replace(self, columns=self._seen_from_origin(self.columns), is_clean=True, is_centred=True)

    def repays_compiling(self, width: int) -> bool:
        return platform.repays_compiling(self.passes * self.m * width)

    @property
    def can_be_centred(self) -> bool:
        """`CSR` rows cannot, and have no column that needs it."""
        return not isinstance(self.columns[0], CSR)

    def weighted(self, w: Array) -> "Rows":
        """Rows `(x, w)` with other weights."""
        differentiable = (0,) * (0 in self.differentiable) + (1,) * (bool(self.differentiable) and is_traced(w))
        return dataclasses.replace(self, columns=(self.columns[0], w), weight=w.sum(), differentiable=differentiable)

    def with_labels(self, values: Array) -> "Rows":
        """Rows `(x, values, 1)`, where `values` has a row for each."""
        columns = self.columns[0], values, xp.ones(len(values), self.dtype)
        return dataclasses.replace(self, columns=columns, differentiable=(0,) * (0 in self.differentiable) + (1,))

    def densified(self) -> "Rows":
        """The same rows, in dense blocks."""
        X, *rest = self.columns
        return dataclasses.replace(self, columns=(Densified(X), *rest)) if self.is_sparse else self

    def of_filled_columns(self, function: Callable[["Rows"], Array], elsewhere: Any) -> Array:
        """`function(rows)`, whose last axis is the columns. A sparse column that is mostly 0 gets `elsewhere`."""
        X, *rest = self.columns
        if not self.is_sparse:
            return function(self)
        if isinstance(X, CSR):
            places = np.flatnonzero(X.shares(self.w) >= FILLED)
            filled = Densified(X.with_columns(places)) if len(places) else None
        else:
            places, filled = X.dense_columns, X.dense
        values = xp.zeros(self.n, self.dtype) + elsewhere
        if not len(places):
            return values
        origin = None if self.origin is None else self.origin[places]
        return set_at(
            values, (..., places), function(dataclasses.replace(self, columns=(filled, *rest), origin=origin))
        )

    def sum(
        self, function: Callable[..., T], *arguments: Any, width: int = 0, at_least: int = 1, blas: int = False
    ) -> T:
        """Add up `function(*arguments, x, *labels, w)` over all blocks. Rows of weight 0 must add 0.

        Args:
            width: the numbers per row that `function` holds, besides the row itself. It sets the size of a block, and
                is the work by which a `kernel` may repay compiling on the host.
            at_least: the fewest rows in a block. Set it when the result is as large as a block.
            blas: whether the work is mostly products, which NumPy does as fast as XLA with nothing to compile.
        """
        return self._pass(function, scan.Output.SUM, width, at_least, bool(blas), *arguments)[0]

    def map(
        self, function: Callable[..., T], *arguments: Any, width: int = 0, at_least: int = 1, blas: int = False
    ) -> T:
        """Join the results of `function`, which have a row for each row of a block."""
        return self._pass(function, scan.Output.ROWS, width, at_least, bool(blas), *arguments)[1]

    def sum_and_map(
        self,
        function: Callable[..., tuple[Any, Any]],
        *arguments: Any,
        width: int = 0,
        at_least: int = 1,
        blas: int = False,
    ) -> tuple[Any, Any]:
        """`sum` of the first result of `function` and `map` of its second, in one pass."""

        return self._pass(function, scan.Output.BOTH, width, at_least, bool(blas), *arguments)

    def _pass(
        self, function: Any, output: scan.Output, width: int, at_least: int, blas: bool, *arguments: Any
    ) -> tuple[Any, Any]:
        if xp.on_host and not self.is_on_host:
            return to_host(dispatch(Rows._pass, self, function, output, width, at_least, blas, *arguments))
        is_kernel, function = hasattr(function, "uncompiled"), getattr(function, "uncompiled", function)
        if isinstance(self.columns[0], CSR):
            return output.split(function(*arguments, *self.columns))
        size = platform.block_rows(self.n + width)
        if xp.on_host and is_kernel and not blas and self.repays_compiling(width):
            return scan.joined(self._compiled_pages(max(size, at_least), function, output, *arguments))
        if xp.on_host and (is_kernel or blas):  # each NumPy call should be long beside Python's overhead
            size = size // 2 if self._subtracts_origin and self.n > 32 else 4 * size
        if self.is_batch and not xp.on_host:
            at_least = max(at_least, min(_MOST_IN_ONE_SUM, _MOST_IN_A_BATCH // max(width, 1)))

        def of_part(part: Rows) -> tuple[Any, Any]:
            count = 1 if part.is_sparse else -(-part.m // max(size, at_least))
            return scan.sum_and_map(
                lambda block: output.split(function(*arguments, *part._seen_from_origin(block))),
                part.columns,
                min(part.m, 16 * -(-part.m // (16 * max(count, 1)))),
                part.differentiable,
            )

        return self._over_parts(of_part)

    def _compiled_pages(self, block: int, *given: Any) -> Iterator[tuple[Any, Any]]:
        """The results of each page of rows on the host. Pages have one size, so a new `m` compiles nothing."""
        size = max(ladder.page_rows(self.m, self.n), platform.power_of_two(min(block, self.m)))
        block = min(platform.power_of_two(block), size)
        for part in self._parts_on_host():
            running = []
            for start in range(0, part.m, size):
                (*data, w), count = part.columns, min(size, part.m - start)
                span = start, count, count + -count % block, size
                columns = *(ladder.page_of(a, *span) for a in data), ladder.page_of(w, *span, 0)
                page = dataclasses.replace(part, columns=columns, passes=0)
                running.append((dispatch(_of_page, page, np.int32(count), block, *given), count))
                while len(running) > (2 if start + size < part.m else 0):  # the next page is sent while this one runs
                    (total, results), count = to_host(running.pop(0))
                    yield total, at_index(results, slice(count))

    def _parts_on_host(self) -> Iterator["Rows"]:
        X, *vectors = self.columns
        if not isinstance(X, CheckedStream):
            yield self
            return
        for span, x in X.pages():
            yield dataclasses.replace(self, columns=(x, *(vector[span] for vector in vectors)))

    def sum_of_parts(self, function: Callable[["Rows"], T]) -> T:
        """Add up `function` of each part, which has the `weight` of all the rows."""
        return self._over_parts(lambda part: (function(part), None))[0]

    def sum_by_label(self, classes: int, function: Callable[..., T], *arguments: Any, width: int = 0) -> T:
        """For each class `k`, the sum of `function(*arguments, k, x, w)` over its rows, in time that does not grow with
        the number of classes."""

        def of_part(part: Rows) -> T:
            size = min(max(platform.block_rows(self.n + width), self.n), -(-part.m // (2 * classes)))
            return scan.sum_by_label(
                lambda k, *block: function(*arguments, k, *part._seen_from_origin(block)),
                part.columns,
                classes,
                size,
                part.differentiable,
            )

        return self.sum_of_parts(of_part)

    def take(self, index: Any) -> tuple[Array, ...]:
        """The block `(x, *labels, w)` of the rows at `index`. It is dense, and on every device."""
        if (shards := self.shards) is None:
            return self._seen_from_origin(tuple(column[index] for column in self.columns))

        def of_part(part: Rows) -> tuple[Array, ...]:
            own = index // shards.size == lax.axis_index(shards.axes)
            return tuple(jnp.where(own, column.T, 0).T for column in part.take(index % shards.size))

        return self.sum_of_parts(of_part)

    def whole(self) -> tuple[Array, ...]:
        """All the rows as one block."""
        if xp.on_host and not self.is_on_host:
            return _whole(self)
        if self.shards is None and isinstance(self.columns[0], np.ndarray | jax.Array):
            return self._seen_from_origin(self.columns)
        return self.take(xp.arange(self.m) if self.shards is None else jnp.asarray(self.shards.places()))

    def sample(self, count: int, importance: Array | None = None, key: Array | None = None) -> "Rows":
        """At most `count` distinct rows in one memory, reweighted so that their sums estimate those of all rows."""
        if count >= self.m and not self.is_in_parts:
            return self
        raw = dataclasses.replace(self, origin=None)
        if count >= self.m:
            return dataclasses.replace(self, columns=raw.whole(), shards=None)
        index, factor = self._choose(count, self.w if importance is None else importance, key)
        *data, w = raw.take(index)
        return dataclasses.replace(self, columns=(*data, w * factor), shards=None)

    def one_in(self, stride: int) -> "Rows":
        """One row from each run of `stride`, with `stride` times its weight. They are the same rows for any weights."""
        *data, w = self.with_origin(None).take(sampling.one_in(stride, self.m))
        return dataclasses.replace(self, columns=(*data, w * stride), is_clean=True)

    def _choose(self, count: int, importance: Array, key: Array | None) -> tuple[Array, Array]:
        if (shards := self.shards) is None:
            return sampling.priority_sample(importance, count, key)

        def of_device(relative: Array) -> tuple[Array, ...]:
            priority, index, relative = sampling.top_priorities(relative, shards.positions(), count, key)
            device = lax.axis_index(shards.axes)
            own = (jnp.arange(len(shards.counts)) == device)[:, None]
            return lax.psum(
                [jnp.where(own, a, 0).ravel() for a in (priority, index + device * shards.size, relative)], shards.axes
            )

        found = shards.map(of_device, shards.by_row, WHOLE)(importance / jnp.max(importance))
        _, order = top_k(found[0], count + 1)
        return sampling.from_priorities(found[0][order], found[1][order], found[2][order], count)

    @property
    def _subtracts_origin(self) -> bool:
        return self.origin is not None and not self.is_centred and (not xp.on_host or bool(self.origin.any()))

    def _seen_from_origin(self, block: tuple[Array, ...]) -> tuple[Array, ...]:
        x = block[0] if self.is_clean else xp.where(abs(block[0]) <= largest_value(self.dtype), block[0], 0)
        origin: Any = self.origin
        return x - origin if self._subtracts_origin else x, *block[1:]

    def _over_parts(self, function: Callable[["Rows"], tuple[Any, Any]]) -> tuple[Any, Any]:
        """The sum of the first result of `function(part)`, and the second joined."""

        def of_columns(columns: tuple[Any, ...]) -> tuple[Any, Any]:
            return function(dataclasses.replace(self, columns=columns, shards=None))

        def of_device(columns: tuple[Any, ...]) -> tuple[Any, Any]:
            total, results = of_columns(columns)
            return lax.psum(total, shards.axes), results

        shards: Any = self.shards
        if shards is not None:
            return shards.map(of_device, (shards.by_row,), (WHOLE, shards.by_row))(self.columns)
        if isinstance(X := self.columns[0], Paged):
            return scan.sum_and_map(of_columns, self.columns, X.page, self.differentiable)
        return scan.joined(map(function, self._parts_on_host())) if isinstance(X, CheckedStream) else function(self)


def weight_by_label(labels: Array, w: Array, count: int, shards: Shards | None = None) -> Array:
    """The sum of `w` for each of `count` labels, with no digits lost."""
    if xp.on_host:
        return segment_sum(w, labels, count)
    if count * len(w) <= 2**20 and shards is None:
        return jnp.sum(jnp.where(labels == jnp.arange(count)[:, None], w, 0), axis=1)
    rows = Rows((labels[:, None], w), jnp.sum(w), None, (1,), shards)
    return rows.sum(lambda y, w: long_segment_sum(w, y[:, 0], count), at_least=min(count, 2**18))


_whole = kernel(Rows.whole)


def _of_page(page: Rows, count: Array, size: int, function: Any, output: scan.Output, *arguments: Any) -> Any:
    def of_block(block: scan.Block) -> tuple[Any, Any]:
        return output.split(function(*arguments, *page._seen_from_origin(block)))

    return scan.up_to(of_block, page.columns, size, count)
