"""The best items for each of many queries, a block of queries at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxml._core.backend import loops, platform
from jaxml._core.backend.control import any_lane
from jaxml._core.backend.linalg import optimization_barrier, row_products, top_k
from jaxml._core.backend.namespace import on_host, xp
from jaxml._core.rows.rows import Rows
from jaxml._core.saved import saved_as
from jaxml._core.threads import in_threads, without_blas_threads

_GROUP, _FEW = 16, 8
_RATINGS_AT_ONCE = 32  # per user of a block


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

    def entries(self, users: Any) -> tuple[np.ndarray, np.ndarray]:
        """For each rating of `users`, the place of its user among them, and its own in `items`. On the host."""
        counts = np.where(users < 0, 0, self.counts[users])
        rows = np.repeat(np.arange(len(users)), counts)
        return rows, (self.starts[users] - (np.cumsum(counts) - counts))[rows] + np.arange(len(rows))  # type: ignore

    def masked(self, scores: Float[Array, "b items"], users: Int[Array, "b"]) -> Float[Array, "b items"]:
        """`scores` with -inf for what `users` have rated, in place on the host. A user of -1 has rated nothing."""
        if xp.on_host:
            rows, places = self.entries(users)
            items = self.items[places]
            np.put(scores, (rows * scores.shape[1] + items)[items < scores.shape[1]], -np.inf)  # type: ignore[arg-type]
            return scores
        counts = xp.where(users < 0, 0, self.counts[users])
        ends, size = xp.cumsum(counts, dtype=np.int32), _RATINGS_AT_ONCE * len(users)
        origins = self.starts[users] - (ends - counts)

        def mask(state: tuple[Array, Array]) -> tuple[Array, Array]:
            done, scores = state
            marks = xp.zeros(size, np.int32).at[xp.maximum(ends - done, 0)].add(1, mode="drop")
            rows = xp.cumsum(marks, dtype=np.int32)  # past the last rating, this is out of range
            places = origins.at[rows].get(mode="clip") + done + xp.arange(size, dtype=np.int32)
            return done + size, scores.at[rows, self.items.at[places].get(mode="clip")].set(-np.inf, mode="drop")

        return loops.while_loop(lambda state: any_lane(state[0] < ends[-1]), mask, (np.int32(0), scores))[1]  # type: ignore[arg-type]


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
    if xp.on_host and 0 < len(queries) <= _FEW and n <= count:  # too few to repay a copy of the table
        scores = row_products(queries, table)
        return _filled(*top_k(mask(scores if offsets is None else scores + offsets, keys), n))
    if offsets is not None:
        queries, table = xp.column_stack([queries, xp.ones_like(queries[:, 0])]), xp.column_stack([table, offsets])
    padded = max(-(-count // _GROUP) * _GROUP, n)
    table = xp.pad(table, ((0, padded - count), (0, 0)))

    def of_block(queries: Array, keys: Array, w: Array) -> tuple[Array, Array]:
        scores: Any = optimization_barrier(row_products(queries, table))
        if xp.on_host:  # in place
            scores[:, count:] = -np.inf
        else:
            scores = scores.at[:, count:].set(-np.inf)
        return _filled(*_top(mask(scores, keys), n))

    if not len(queries):
        return xp.zeros((0, n), table.dtype), xp.zeros((0, n), np.int32)
    rows = Rows.of(queries, keys, xp.ones_like(queries[:, 0]))
    if not xp.on_host or len(queries) * padded < 2**24:
        return rows.map(of_block, width=padded // 2, at_least=64)

    def of_part(part: Any) -> tuple[Array, Array]:
        with on_host():
            return Rows.of(*rows.take(part)).map(of_block, width=padded // 2, at_least=64)

    with without_blas_threads():
        parts = in_threads(of_part, np.array_split(np.arange(len(queries)), min(platform.cores(), len(queries))))
    return jax.tree.map(lambda *pieces: np.concatenate(pieces), *parts)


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
