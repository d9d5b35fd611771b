"""Dense rows of a concrete call, in memory or on disk. Nothing is compiled for their number.

A sum is a Python loop over pages of one size. Each page is one call, in which a compiled loop takes as many cache-sized
tiles as the page has filled. A small table is one block, which NumPy sums sooner than XLA could be called. On a CPU,
NumPy also takes the passes that would not repay compiling, in `tiles`.
"""

import collections
import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar

import jax
import numpy as np

from jaxml._core import host
from jaxml._core.backend import namespace, platform, programs
from jaxml._core.rows import ladder, paging, sampling, scan, tiles
from jaxml._core.rows.rows import Rows
from jaxml._core.rows.stream import Stream
from jaxml._core.threads import in_threads

T = TypeVar("T")
_IN_FLIGHT = 2  # pages that have been sent to the device, and whose results are still to come


@dataclasses.dataclass
class _Usable:
    """The rows of a source that have been checked, and have needed no cleaning."""

    spans: set[range] = dataclasses.field(default_factory=set)
    everywhere: bool = False


@jax.tree_util.register_static
class Blocks:
    """Weighted rows, with the methods of `Rows`. Use them inside `namespace.on_host`.

    A large array is read where it lies, within its bounds, and only until the sum that reads it returns.

    Attributes:
        vectors: `(*labels, w)`, NumPy arrays with a value for each row.
        origin: a point that is subtracted from each row, or `None`.
    """

    is_sparse, is_on_host, shards, valid = False, True, None, np.True_

    def __init__(
        self, source: np.ndarray | Stream, check: Callable[[Any, int | None], Any], vectors: tuple[Any, ...]
    ) -> None:
        """`check(rows, first)` gives rows of `source` with finite values: the same object, if they had. If `first` is
        their place in `source`, it raises for any that have weight and cannot be used."""
        self._source, self._check, self.vectors = source, check, vectors
        self.n, self.dtype = source.shape[1], vectors[-1].dtype
        self.origin: Any = None
        self._index: np.ndarray | None = None  # the rows of `source` that these are, if not all
        self._width, self._keeps, self._threaded, self._matvecs = 0, False, False, False
        self._usable = _Usable()
        self._copies: dict[str, Any] = {}  # of `source`, shared by rows that differ only in their vectors

    def _replace(self, **changes: Any) -> Self:
        new = copy.copy(self)
        for cached in "weight", "_layout", "_kept_pages":
            vars(new).pop(cached, None)
        vars(new).update(changes if changes.keys() == {"vectors"} else changes | {"_copies": {}})
        return new

    @property
    def w(self) -> Any:
        return self.vectors[-1]

    @property
    def m(self) -> int:
        return len(self.w)

    @functools.cached_property
    def weight(self) -> Any:
        return self.w.sum(dtype=np.float64).astype(self.dtype)

    @property
    def is_in_parts(self) -> bool:
        return isinstance(self._source, Stream)

    @property
    def is_small(self) -> bool:
        """Whether NumPy sums these rows, as one block."""
        most = platform.current().on_host * (64 if self._matvecs else 1)
        longest = (
            self._layout[0] if self.is_in_parts else ladder.page_rows(1 if self._matvecs else self.n + self._width)
        )
        return self.m * (self.n + self._width) <= most and self.m <= longest

    def sized_for(self, width: int, *, many_passes: bool = False, matvecs: bool = False) -> Self:
        """The same rows, for functions that hold `width` numbers for each.

        For `many_passes` over an array in memory, what has to be copied is kept after the first, and each core takes
        pages of its own. If the passes are `matvecs`, NumPy is nearly as quick as XLA, and takes larger tables.
        """
        keeps, on_cpu = many_passes and not self.is_in_parts, platform.current().shares_memory
        return self._replace(_width=width, _keeps=keeps, _threaded=keeps and on_cpu, _matvecs=matvecs and on_cpu)

    def with_vectors(self, *vectors: Any) -> Self:
        return self._replace(vectors=vectors)

    def weighted(self, w: Any) -> Self:
        return self._replace(vectors=(w,))

    def with_labels(self, values: Any) -> Self:
        return self._replace(vectors=(values, np.ones_like(self.w)))

    def capacity(self, count: int, step: int) -> int:
        """The size to pad `count` clusters or components to in a pass, so that a new count seldom compiles."""
        return count if self.is_small else ladder.round_count(count, step)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """`function(*arguments)`, which sees no rows, but is compiled if the passes are."""
        return function(*arguments) if self.is_small else namespace.to_host(programs.dispatch(function, *arguments))

    def with_origin(self, origin: Any) -> Self:
        return self._replace(origin=origin)

    def densified(self) -> Self:
        return self

    def typical_row(self) -> Any:
        x, *_, w = self.sample(sampling.MEDIAN_ROWS).whole()
        return sampling.weighted_medians(x, w)

    def sum(self, function: Callable[..., T], *arguments: Any, **sizes: int) -> T:
        """Add up `function(*arguments, x, *labels, w)` over the blocks, as `Rows.sum` does. It is compiled once for
        each `function`, which must therefore be defined at the top of a module."""
        return self._pass(function, scan.Gives.SUM, arguments, **sizes)[0]

    def map(self, function: Callable[..., T], *arguments: Any, **sizes: int) -> T:
        """Join the results of `function`, which have a row for each row of a block."""
        return self._pass(function, scan.Gives.ROWS, arguments, **sizes)[1]

    def sum_and_map(self, function: Any, *arguments: Any, **sizes: int) -> tuple[Any, Any]:
        """`sum` of the first result of `function` and `map` of its second, in one pass."""
        return self._pass(function, scan.Gives.BOTH, arguments, **sizes)

    def sum_of_parts(self, function: Callable[[Self], T]) -> T:
        return function(self)

    def sum_by_label(self, classes: int, function: Callable[..., T], *arguments: Any, width: int = 0) -> T:
        def of_class(k: Any, x: Any, w: Any) -> T:
            rows = rows_of(x, w).with_origin(self.origin).sized_for(width)
            return rows.sum(function, *arguments, k, width=width, at_least=self.n, blas=True)

        pages = ((x, *(vector[span.start : span.stop] for vector in self.vectors)) for span, x, _ in self._read())
        return scan.joined((scan.for_each_class(of_class, page, classes), None) for page in pages)[0]

    def take(self, index: Any) -> tuple[Any, ...]:
        """The block `(x, *labels, w)` of the rows at `index`."""
        x = self._gather(index)
        x = tiles.centred(x, self.origin, namespace.aligned(x.shape, self.dtype))
        return x, *(vector[index] for vector in self.vectors)

    def whole(self) -> tuple[Any, ...]:
        """All the rows as one block."""
        if self._index is not None:
            return self.take(slice(None))
        return self._copied_to(namespace.aligned((self.m, self.n), self.dtype)), *self.vectors

    def sample(self, count: int, importance: Any = None, key: Any = None) -> Self:
        """Rows that are drawn by weight, and reweighted so that their sums estimate those of all rows. There are at
        most `count`. With a `key` they are those of `Rows.sample`. Else, by another `importance`, there are just that
        many, and those with weight are distinct."""
        if key is not None:
            return self.subset(*sampling.priority_sample(self.w if importance is None else importance, count, key))
        if importance is not None:
            index, factor = (np.pad(a, (0, count - len(a))) for a in sampling.priority_sample(importance, count))
        elif count < self.m:
            index, factor = map(np.asarray, sampling.stratified_sample(self.w, count))
        else:
            index, factor = np.arange(self.m), np.ones_like(self.w)
        return self.subset(index, factor)

    def subset(self, index: Any, factor: Any, *, many_passes: bool = False) -> Self:
        """The rows at `index`, with their weights multiplied by `factor`."""
        *labels, w = (vector[index] for vector in self.vectors)
        index = index if self._index is None else self._index[index]
        return self._replace(_index=index, vectors=(*labels, w * factor), _keeps=many_passes, _threaded=False)

    def _gather(self, index: Any) -> Any:
        X, index = self._source, index if self._index is None else self._index[index]
        x = (
            X.gather(index)
            if isinstance(X, Stream)
            else np.take(X, index, axis=0)
            if X.flags.c_contiguous
            else X[index]
        )
        return x if self._usable.everywhere else self._check(x, None)

    def _copied_to(self, out: np.ndarray) -> np.ndarray:
        for span, rows, _ in self._read():
            tiles.centred(rows, self.origin, out[span.start : span.stop])
        return out

    @functools.cached_property
    def _layout(self) -> tuple[int, int, np.ndarray | None]:
        """The rows that are read at a time, the rows that they are padded to, and the array if it is read in place."""
        X, width = self._source, self.n + self._width
        array, size = X.source if isinstance(X, Stream) else X, ladder.page_rows(width)
        step = size
        if self._threaded:  # as many pages for each core
            count, tile = platform.cores() * -(-self.m // (platform.cores() * size)), paging.largest_tile(size)
            step = -(-self.m // (count * tile)) * tile
        if self._index is None and self.m > size + 2 * scan.MARGIN and paging.can_read_in_place(array, self.dtype):
            return step, size, array
        if isinstance(X, Stream) and self._index is None and X.page < self.m:
            return X.page, platform.power_of_two(2 * X.page - 1), None
        return step, size, None

    def _spans(self) -> Iterator[range]:
        """The rows of each page. Of an array that is read in place, the first and the last are short, since they
        are copied, and the others are whole tiles."""
        step, _, in_place = self._layout
        first = last = 0
        if in_place is not None:
            first, margin = paging.largest_tile(self._layout[1]), -(-scan.MARGIN // self.n)
            last = self.m - margin - (self.m - margin) % first
        edges = [0, *range(first, last, step), *range(last, self.m, step), self.m]
        return (range(start, stop) for start, stop in itertools.pairwise(edges) if stop > start)

    def _read(self) -> Iterator[tuple[range, Any, bool]]:
        """The checked rows of each page, and whether they are as they were. A pass after the first checks only the
        pages that had to be cleaned."""
        X, (step, _, in_place) = self._source, self._layout
        if self._index is not None:
            yield from ((span, self._gather(slice(span.start, span.stop)), False) for span in self._spans())
            return
        if in_place is not None and not self.is_in_parts and not self._usable.spans and not self._usable.everywhere:
            self._check_in_threads()
        X = X if in_place is None else in_place
        pages = X.pages(step) if isinstance(X, Stream) else (X[span.start : span.stop] for span in self._spans())
        for span, x in zip(self._spans(), pages, strict=True):
            checked = x if self._usable.everywhere or span in self._usable.spans else self._check(x, span.start)
            if checked is x:
                self._usable.spans.add(span)
            yield span, checked, checked is x
        self._usable.everywhere |= self._usable.spans.issuperset(self._spans())

    def _check_in_threads(self) -> None:
        """Mark the pages that need no cleaning. The others are checked again in order, to name the first bad row."""
        X: Any = self._source
        spans = list(self._spans())
        clean = in_threads(lambda span: self._check(x := X[span.start : span.stop], None) is x, spans)
        self._usable.spans.update(itertools.compress(spans, clean))

    def _padded_vectors(self, span: range, size: int) -> tuple[Any, ...]:
        """Padding has weight 0, and repeats a label, since a loss need not be finite at a label of 0."""
        padded = [namespace.aligned((size, *vector.shape[1:]), vector.dtype) for vector in self.vectors]
        for out, vector in zip(padded, self.vectors, strict=True):
            out[: len(span)] = vector[span.start : span.stop]
            out[len(span) :] = 0 if out is padded[-1] else vector[span.stop - 1]
        return tuple(padded)

    @property
    def _only_block(self) -> tuple[Any, ...]:
        if "block" not in self._copies:
            self._copies["block"] = self._copied_to(tiles.empty(self.m, self.n, self.dtype))
        return self._copies["block"], *self.vectors

    def _windows(self) -> Iterator[tuple[range, Any, Any]]:
        """The first three fields of each `paging.Page`."""
        _, size, in_place = self._layout
        length = size * self.n + scan.MARGIN
        # The system gives no memory to the part of a buffer that is never written. A buffer is used again only once
        # the result of the page that it held has been read.
        fresh = (namespace.aligned((length,), self.dtype, zeros=True) for _ in itertools.count())
        buffers = fresh if self._keeps else itertools.cycle(itertools.islice(fresh, _IN_FLIGHT))
        for span, x, unchanged in self._read():
            as_it_lies = unchanged and len(span) % paging.largest_tile(self._layout[1]) == 0
            window = paging.window(in_place, span, length) if in_place is not None and as_it_lies else None
            if window is None:
                window = next(buffers), 0
                out = window[0][: x.size].reshape(x.shape)
                if in_place is None:  # here it costs next to nothing
                    tiles.centred(x, self.origin, out)
                else:
                    out[...] = x
            yield span, window[0], np.int32(window[1])

    def _pages(self, windows: Any) -> Iterator[paging.Page]:
        for span, *window in windows:
            yield paging.Page(span, *paging.placed((*window, self._padded_vectors(span, self._layout[1]))))

    @functools.cached_property
    def _kept_pages(self) -> list[paging.Page]:
        """On the device, which spares each later call the conversion of its arguments."""
        if "windows" not in self._copies:
            self._copies["windows"] = [(span, *jax.device_put(window)) for span, *window in self._windows()]
        return [paging.Page(span, *jax.device_put(page)) for span, *page in self._pages(self._copies["windows"])]

    def _pass_in_numpy(
        self, function: Callable[..., Any], is_brief: bool, width: int, at_least: int
    ) -> tuple[Any, Any]:
        """Each tile is checked and centred while it is in the cache. For many brief passes, one such copy is kept."""
        X: Any = self._source
        is_ready = self.origin is None and X.dtype == self.dtype and X.flags.c_contiguous and self.n >= tiles.SHORT_ROW
        kept = self._only_block if "block" in self._copies or (is_brief and self._keeps and not is_ready) else None
        were_clean = []

        def of_tile(span: slice) -> tuple[Any, Any]:
            if kept is not None:
                return function(*(column[span] for column in kept))
            x = X[span] if self._index is None else self._gather(span)
            if self._index is None and not self._usable.everywhere:
                given, x = x, self._check(x, span.start)
                were_clean.append(x is given)
            if not is_ready or x.dtype != self.dtype:
                x = tiles.centred(x, self.origin, tiles.empty(len(x), self.n, self.dtype))
            return function(np.asarray(x), *(vector[span] for vector in self.vectors))

        try:
            results = tiles.sum_and_map(of_tile, self.m, self.n, width, at_least)
        except ValueError:
            collections.deque(self._read(), 0)  # so that the first bad row is the one named
            raise
        self._usable.everywhere |= bool(were_clean) and all(were_clean)
        return results

    def _pass(
        self, function: Any, gives: scan.Gives, arguments: Any, width: int = 0, at_least: int = 1, blas: int = False
    ) -> tuple[Any, Any]:
        runs_on_host, device = getattr(function, "runs_on_host", lambda arguments: True), platform.current()
        if self.is_small and runs_on_host((*arguments, *self._only_block)):
            return gives.split(function(*arguments, *self._only_block))
        is_brief = self.m * (self.n + width) <= 8 * device.on_host  # so that it would not repay compiling
        suits_numpy = blas or is_brief or (self._matvecs and self.m * self.n <= 256 * device.on_host)
        if suits_numpy and device.shares_memory and not self.is_in_parts and self.m >= 16 and runs_on_host(arguments):
            return self._pass_in_numpy(lambda *x: gives.split(function(*arguments, *x)), is_brief, width, at_least)
        tile = min(ladder.tile_rows(self.m, self.n + width, at_least), paging.largest_tile(self._layout[1]))
        origin, arguments = paging.placed((None if self._layout[2] is None else self.origin, arguments))

        def start(page: paging.Page) -> Any:
            given = function, gives, tile, origin, *page[1:], np.int32(len(page.span)), *arguments
            return programs.dispatch(scan.over_page, *given)

        results = paging.Results(self.m)
        if self._threaded and len(self._kept_pages) > 1:
            for page, result in zip(self._kept_pages, in_threads(start, self._kept_pages), strict=True):
                results.add(page.span, result)
            return results.total(), results.rows
        pending: collections.deque[tuple[range, Any]] = collections.deque()
        try:
            for page in self._kept_pages if self._keeps else self._pages(self._windows()):
                pending.append((page.span, start(page)))
                if len(pending) == _IN_FLIGHT:
                    results.add(*pending.popleft())
            while pending:
                results.add(*pending.popleft())
        finally:  # after an error too, the caller's array is not read once the call is over
            jax.block_until_ready([result for _, result in pending])
        return results.total(), results.rows


AnyRows = Rows | Blocks


def rows_of(x: Any, *vectors: Any) -> AnyRows:
    """Rows of finite arrays that the library made itself, the last being the weights."""
    return Blocks(x, lambda rows, first: rows, vectors) if namespace.xp.on_host else Rows.of(x, *vectors)


# For a function of rows that needs more than one call of theirs: Python runs it on `Blocks` and on sparse rows on the
# host. It is compiled whole for other `Rows`, which may be sharded.
compiled_unless_blocks = host.compiled_unless(
    lambda arguments: isinstance(arguments[0], Blocks) or arguments[0].is_small
)
