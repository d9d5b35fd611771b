"""The best items for each of many queries, a block of queries at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxml._core.backend import lists
from jaxml._core.backend.linalg import appended, optimization_barrier, row_products, top_k
from jaxml._core.backend.namespace import xp
from jaxml._core.rows import ladder
from jaxml._core.rows.rows import Rows
from jaxml._core.saved import saved_as

_GROUP, _FEW = 16, 8


@saved_as("cofi.Rated")
class Rated(NamedTuple):
    """What each user has rated: `items[start : start + count]`. One that does not count is out of range."""

    items: Int[Array, "ratings"]
    starts: Int[Array, "users"]
    counts: Int[Array, "users"]

    @classmethod
    def of(cls, items: Any, counts: Any) -> "Rated":
        """From lists that follow one another."""
        return cls(items, xp.cumsum(counts, dtype=np.int32) - counts, counts)

    def masked(self, scores: Float[Array, "b items"], users: Int[Array, "b"]) -> Float[Array, "b items"]:
        """`scores` with -inf for what `users` have rated, in place on the host. A user of -1 has rated nothing."""
        return lists.masked(scores, self.items, self.starts[users], xp.where(users < 0, 0, self.counts[users]))


class Filter(NamedTuple):
    """Which items may be given. Each field has one entry that all queries share, or one for each.

    Attributes:
        counts: of each item's ratings, if there is a `least`.
    """

    among: Rated | None
    exclude: Rated | None
    least: Int[Array, "entries"] | None
    counts: Int[Array, "items"] | None

    def masked(self, scores: Float[Array, "b items"], queries: Int[Array, "b"]) -> Float[Array, "b items"]:
        """`scores` with -inf for what the filter rules out. They may have more columns than there are items."""

        def entries(count: int) -> Array:
            return xp.zeros(1, np.int32) if count == 1 else queries

        def is_listed(lists: Rated) -> Array:
            own = entries(len(lists.counts))
            return lists.masked(xp.zeros((len(own), scores.shape[1]), scores.dtype), own) < 0

        if self.among is not None:
            scores = xp.where(is_listed(self.among), scores, -np.inf)
        if self.exclude is not None:
            scores = xp.where(is_listed(self.exclude), -np.inf, scores)
        if self.least is not None and self.counts is not None:
            counts = xp.pad(self.counts, (0, scores.shape[1] - len(self.counts)))
            scores = xp.where(counts < self.least[entries(len(self.least))][:, None], -np.inf, scores)
        return scores


def best(
    queries: Float[Array, "q r"],
    table: Float[Array, "items r"],
    offsets: Float[Array, "items"] | None,
    n: int,
    mask: Callable[..., Array],
) -> tuple[Float[Array, "q n"], Int[Array, "q n"]]:
    """The `n` highest of `mask(queries @ tableᵀ + offsets, the queries' places)` in each row, and their places; -1
    where none is left."""
    count, keys = len(table), xp.arange(len(queries), dtype=np.int32)
    if not len(queries):
        return xp.zeros((0, n), table.dtype), xp.zeros((0, n), np.int32)
    if len(queries) <= _FEW and n <= count:  # too few to repay a copy of the table
        scores = row_products(queries, table)
        return _filled(*top_k(mask(scores if offsets is None else scores + offsets, keys), n))
    # The offsets are one more factor, by which the items that fill up the last group score -inf.
    padded = max(-(-count // _GROUP) * _GROUP, n)
    offsets = xp.pad(
        xp.zeros(count, table.dtype) if offsets is None else offsets, (0, padded - count), constant_values=-np.inf
    )
    table = appended(ladder.padded(table, padded), offsets)

    def of_block(queries: Array, keys: Array, w: Array) -> tuple[Array, Array]:
        return _filled(*_top(mask(optimization_barrier(row_products(queries, table)), keys), n))

    return Rows.of(appended(queries, 1), keys, xp.ones_like(queries[:, 0])).map(
        of_block, width=padded // 2, at_least=64
    )


def _filled(scores: Array, places: Array) -> tuple[Array, Array]:
    return scores, xp.where(scores > -np.inf, places, -1).astype(np.int32)


def _top(scores: Float[Array, "b items"], n: int) -> tuple[Array, Array]:
    """`lax.top_k`, several times faster: the n best lie within the n groups that have the highest maxima."""
    rows, groups = len(scores), scores.shape[1] // _GROUP
    if groups < 4 * n:
        return top_k(scores, n)
    _, best_groups = top_k(optimization_barrier(xp.max(scores.reshape(rows, _GROUP, groups), axis=1)), n)
    places = (best_groups[:, :, None] + groups * xp.arange(_GROUP, dtype=np.int32)).reshape(rows, -1)
    top, among = top_k(optimization_barrier(xp.take_along_axis(scores, places, 1)), n)
    return top, xp.take_along_axis(places, among, 1)
