"""Rows that stay on disk. A Python loop reads them a page at a time, and so does a callback in compiled code."""

import concurrent.futures
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxml._core.backend import compat, platform
from jaxml._core.backend.control import pytree, static
from jaxml._core.backend.namespace import on_host

_FEW_ROWS = 4  # of a page, up to which each is read on its own
_ROWS_AT_ONCE = 4096  # JAX would copy more indices than this on a thread that may be waiting for the callback

_READERS: "weakref.WeakValueDictionary[int, Reader]" = weakref.WeakValueDictionary()
_KEPT: "dict[Any, Reader]" = {}
_LOCKS: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()  # sources need not be thread-safe
_NUMBERS = itertools.count()


class StandIn:
    """What `jaxml.stream` and `jaxml.shard` give."""

    def __array__(self, *arguments: Any, **keywords: Any) -> np.ndarray:
        raise TypeError(f"This needs a plain array in memory, not {self!r}.")


@jax.tree_util.register_static
class Stream(StandIn):
    """Stands in for `X`. See `jaxml.stream`."""

    ndim = 2

    def __init__(self, source: Any, shape: tuple[int, int], dtype: np.dtype) -> None:
        self.source, self.shape, self.dtype = source, shape, dtype
        self._lock = _LOCKS.setdefault(id(source), threading.Lock())

    def __reduce__(self) -> tuple[Any, ...]:
        return Stream, (self.source, self.shape, self.dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"Stream({type(self.source).__name__}, shape={self.shape}, dtype={self.dtype})"

    @property
    def page(self) -> int:
        """The rows in a page. A read in the middle of a compressed chunk pays for all of it, so it holds whole ones."""
        rows = max(platform.current().page // self.shape[1], 16)
        chunk = (getattr(self.source, "chunks", None) or (1,))[0]
        if isinstance(chunk, int) and chunk <= 16 * rows:
            rows += -rows % chunk
        return min(rows, max(len(self), 1))

    def read(self, start: int, stop: int) -> np.ndarray:
        with self._lock, on_host(False):  # the source may itself call JAX
            rows = np.asanyarray(self.source[start:stop])
        if rows.shape != (stop - start, self.shape[1]):
            raise ValueError(
                f"The source of X has shape {list(self.shape)}, but its rows {start:,} to {stop:,} came back with "
                f"shape {list(rows.shape)}. It may have been cut short."
            )
        return rows

    def pages(self) -> Iterator[np.ndarray]:
        """All the rows, a page at a time. The next page is read while one is in use."""
        size = self.page
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            reads = (thread.submit(self.read, i, min(i + size, len(self))) for i in range(0, len(self), size))
            for read, _ in itertools.pairwise(itertools.chain(reads, [None])):
                yield read.result()  # type: ignore[union-attr]

    def gather(self, index: np.ndarray) -> np.ndarray:
        """The rows at `index`, for at most the cost of one pass."""
        wanted, order = np.unique(index, return_inverse=True)
        found = []
        for near in np.split(wanted, np.flatnonzero(np.diff(wanted // self.page)) + 1):
            for span in near[:, None] if len(near) <= _FEW_ROWS else [near]:
                found.append(self.read(int(span[0]), int(span[-1]) + 1)[span - span[0]])
        return (np.ma.concatenate(found) if np.ma.isMaskedArray(found[0]) else np.concatenate(found))[order]


def stream(source: Any) -> Stream:
    """Stand in for an `X` that is too large for memory, in a fit, a cost or a model's methods.

    `source` is anything with a `shape` of `[m, n]` and row slices, such as `np.memmap`, HDF5 or Zarr. Each pass
    reads it from the top, so it must not change during a call. `y` and the weights are plain arrays.

    >>> import jaxml, numpy as np
    >>> jaxml.gaussian.fit(jaxml.stream(np.array([[0.0], [2.0]]))).mean.tolist()
    [1.0]
    """
    if isinstance(source, Stream):
        return source
    if isinstance(source, compat.Tracer):
        raise TypeError("A stream is read on the host, so its source cannot be traced, and it has no gradient.")
    if hasattr(source, "columns") or hasattr(source, "nnz") or hasattr(source, "nse"):
        raise TypeError(f"A {type(source).__name__} is in memory already, so pass it as X itself.")
    if not (hasattr(source, "shape") and hasattr(source, "__getitem__")):
        raise TypeError(
            f"source must have a shape and row slices, and {type(source).__name__} does not. "
            "For a .npy file, pass np.load(path, mmap_mode='r')."
        )
    if len(source.shape) != 2:
        raise ValueError(
            f"source must have shape [m, n], not {list(source.shape)}. Pass y and weights as plain arrays."
        )
    m, n = map(int, source.shape)
    dtype = getattr(source, "dtype", None)
    return Stream(source, (m, n), dtype if isinstance(dtype, np.dtype) else np.asarray(source[0:1]).dtype)


class Reader(Stream):
    """A stream as one call reads it. `failure` is the error that a read raised."""

    def __init__(self, of: Stream) -> None:
        super().__init__(of.source, of.shape, of.dtype)
        self.failure: BaseException | None = None
        self._page = of.page  # inside a callback the default device is the CPU, whose pages may be smaller
        self._number, self._ahead = next(_NUMBERS), dict[int, concurrent.futures.Future[np.ndarray]]()

    @property
    def page(self) -> int:
        return self._page

    def paged(self, clean: Callable[[np.ndarray, int | None], np.ndarray], dtype: np.dtype, checks: Any) -> "Paged":
        """The rows for compiled code. `clean(rows, first)` converts them to `dtype` and, if they are a page that starts
        at `first`, checks them. Readers with equal `checks` do the same."""
        self._clean, self._identity = clean, (id(self.source), self.shape, dtype, checks)
        _READERS[self._number] = self
        return Paged(np.int32(self._number), self.shape, self.page, dtype)  # type: ignore[arg-type]

    def keep(self) -> None:
        """Go on serving a traced program, which may run at any later time."""
        _READERS[self._number] = _KEPT.setdefault(self._identity, self)

    def settle(self) -> None:
        """Wait until the source is no longer being read."""
        concurrent.futures.wait(list(self._ahead.values()))

    def _read_page(self, start: int) -> np.ndarray:
        return self._clean(self.read(start, start + self.page), start)

    def _page_at(self, start: int) -> np.ndarray:
        early, following = self._ahead.pop(start, None), min(start + self.page, len(self) - self.page)
        page = self._read_page(start) if early is None else early.result()
        if following > start:
            thread = concurrent.futures.ThreadPoolExecutor(1)
            self._ahead = {following: thread.submit(self._read_page, following)}
            thread.shutdown(wait=False)
        return page

    def _rows_at(self, index: np.ndarray) -> np.ndarray:
        return self._clean(self.gather(index), None)


@jax.tree_util.register_static
class CheckedStream:
    """A stream for a loop on the host. `check(rows, first)` converts the rows that are read and, if they are a page
    that starts at `first`, raises for a value that cannot be used."""

    def __init__(self, stream: Stream, check: Callable[[Any, int | None], np.ndarray]) -> None:
        self.stream, self.check, self.shape = stream, check, stream.shape

    def pages(self) -> Iterator[tuple[slice, np.ndarray]]:
        for start, rows in zip(range(0, self.shape[0], self.stream.page), self.stream.pages(), strict=True):
            yield slice(start, start + len(rows)), self.check(rows, start)

    def __getitem__(self, index: np.ndarray) -> np.ndarray:
        return self.check(self.stream.gather(index), None)


def _serve(number: Array, place: Any) -> np.ndarray:
    """The page that starts at `place`, or the rows at several."""
    reader, place = _READERS[int(number)], np.asarray(place)
    try:
        rows = reader._rows_at(place) if place.ndim else reader._page_at(int(place))
        return rows[..., None].view(np.uint32) if rows.dtype == np.float64 else rows
    except BaseException as error:
        reader.failure = reader.failure or error
        raise


@pytree
class Paged:
    """The reader's number is an array, so that streams of one shape share their compiled programs."""

    number: Array
    shape: tuple[int, int] = static()
    page: int = static()
    dtype: np.dtype = static()

    def _fetch(self, place: Array, count: int) -> Array:
        # float64 comes as pairs of words. The callback's thread may not have x64 on, and JAX would then round it.
        is_wide, shape = self.dtype == np.float64, (count, self.shape[1])
        result = jax.ShapeDtypeStruct((*shape, 2), np.uint32) if is_wide else jax.ShapeDtypeStruct(shape, self.dtype)
        rows = jax.pure_callback(_serve, result, self.number, place, vmap_method="sequential")
        return lax.bitcast_convert_type(rows, self.dtype) if is_wide else rows

    def rows(self, start: Array | int, size: int) -> Array:
        """A page, which has `size` rows."""
        return self._fetch(jnp.asarray(start, jnp.int32), size)

    def __getitem__(self, index: Array) -> Array:
        count, index = len(index), index.astype(jnp.int32)
        if count <= _ROWS_AT_ONCE:
            return self._fetch(index, count)
        order = jnp.argsort(index)  # so that the pieces make one pass between them
        pieces = jnp.pad(index[order], (0, -count % _ROWS_AT_ONCE), "edge").reshape(-1, _ROWS_AT_ONCE)
        rows = lax.map(lambda piece: self._fetch(piece, _ROWS_AT_ONCE), pieces).reshape(-1, self.shape[1])
        return rows[jnp.zeros_like(order).at[order].set(jnp.arange(count, dtype=order.dtype))]
