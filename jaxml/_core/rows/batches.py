"""Minibatches: the rows in a new random order for each epoch, a few at a time."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxml._core.backend.control import cond, pytree, static, zeros_from
from jaxml._core.rows import sampling
from jaxml._core.rows.rows import Rows
from jaxml._core.rows.stream import Paged

_PAGES_AHEAD = 4  # of a stream. A read of scattered rows may cost a whole pass, so it fetches many batches


class Cursor(NamedTuple):
    """The next row's place in its epoch and, of a stream, the batches that have been fetched."""

    epoch: Array
    offset: Array
    fetched: Any


@pytree
class Batches:
    """Batches of `size` from the first `count` of `rows`, the others being padding. One may span two epochs.

    Attributes:
        entries: the most that a batch of sparse rows can have, if that is known.
    """

    rows: Rows
    count: Array  # type: ignore[assignment]
    key: Array
    size: int = static()
    entries: int | None = static()

    @property
    def per_epoch(self) -> Array:
        return -(-self.count // self.size)

    @property
    def _at_once(self) -> int:
        X = self.rows.columns[0]
        return max(min(_PAGES_AHEAD * X.page, X.shape[0]) // self.size, 1) if isinstance(X, Paged) else 1

    def start(self) -> Cursor:
        cursor = Cursor(jnp.zeros((), np.uint32), jnp.zeros((), np.uint32), None)
        return cursor if self._at_once == 1 else cursor._replace(fetched=zeros_from(self._fetch, cursor).fetched)

    def next(self, cursor: Cursor, step: Array) -> tuple[Rows, Cursor]:
        """Batch number `step`. Its `weight` is the share of the total that it has on average, so that a mean over it
        is an unbiased estimate of the mean over all rows."""
        if self._at_once == 1:
            cursor = self._fetch(cursor)
            columns, cursor = cursor.fetched, cursor._replace(fetched=None)
        else:
            place = step % self._at_once
            cursor = cond(place == 0, lambda: self._fetch(cursor), lambda: cursor)
            columns = tuple(lax.dynamic_slice_in_dim(a, place * self.size, self.size) for a in cursor.fetched)
        weight = self.rows.weight * (self.size / self.count).astype(self.rows.dtype)
        return dataclasses.replace(self.rows, columns=columns, weight=weight, origin=None, shards=None), cursor

    def _fetch(self, cursor: Cursor) -> Cursor:
        size, count = self.size * self._at_once, self.count.astype(np.uint32)
        places = cursor.offset + jnp.arange(size + 1, dtype=np.uint32)
        epochs, places = cursor.epoch + places // count, places % count
        return Cursor(epochs[-1], places[-1], self._take(sampling.shuffled(self.key, epochs[:-1], places[:-1], count)))

    def _take(self, index: Array) -> tuple[Any, ...]:
        rows = self.rows
        if rows.is_sparse:
            return rows.columns[0].selected(index, self.entries), *(vector[index] for vector in rows.vectors)
        if rows.shards is not None:
            ends = jnp.asarray(np.cumsum(rows.shards.counts), np.int32)
            device = jnp.sum(index[:, None] >= ends, axis=1, dtype=np.int32)
            index = device * rows.shards.size + index - (ends - np.array(rows.shards.counts, np.int32))[device]
        return jax.tree.map(jnp.asarray, rows.with_origin(None).take(index))
