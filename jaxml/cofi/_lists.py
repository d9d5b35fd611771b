"""Each user's ratings, or each item's, in chunks of one length.

A long list takes many chunks and a short one is padded. So one program serves every mix of lengths, and its time and
memory follow the number of ratings.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array, lax
from jaxtyping import Float, Int

from jaxml._core.backend import platform
from jaxml._core.backend.control import at_index, pytree, scan, static, stop_gradient
from jaxml._core.backend.linalg import add_at, optimization_barrier, product, segment_sum, take
from jaxml._core.backend.namespace import aligned, is_traced, xp
from jaxml._core.backend.programs import dispatch, kernel
from jaxml._core.rows import ladder
from jaxml._core.rows.rows import Rows
from jaxml._core.rows.shards import WHOLE, Shards
from jaxml._core.threads import in_threads
from jaxml.cofi._objective import Loss


class Grouping(NamedTuple):
    """The places of the ratings, sorted by owner, and how many each owner has."""

    order: Int[Array, "ratings"]
    counts: Int[Array, "owners"]


def grouped(owners: Any, count: int) -> Grouping:
    if is_traced(owners):
        return Grouping(jnp.argsort(owners).astype(jnp.int32), jnp.bincount(owners, length=count).astype(jnp.int32))
    if count == 1:
        return Grouping(np.arange(len(owners), dtype=np.int32), np.int32([len(owners)]))  # type: ignore[arg-type]
    # SciPy's counting sort is some fifty times faster than XLA's sort on a CPU.
    m = len(owners)
    columns = np.ones(m, bool), np.asarray(owners), np.arange(m + 1, dtype=np.int32)
    table = scipy.sparse.csc_array(columns, (count, m)).tocsr()
    return Grouping(table.indices.astype(np.int32, copy=False), np.diff(table.indptr).astype(np.int32))  # type: ignore


class Terms(NamedTuple):
    """The ratings' loss as a function of `own·row of table`. `offsets` belong to the rows of the table, and `target`
    is that of `Loss.with_slope`."""

    loss: Loss
    mean: Array
    offsets: Array | None
    target: Any = np.float32(1)


class Chunks(NamedTuple):
    """Ratings that belong to `owners`, of or by `others`. Padding has weight 0."""

    owners: Int[Array, "*blocks chunks"]
    others: Int[Array, "*blocks chunks length"]
    values: Float[Array, "*blocks chunks length"]
    w: Float[Array, "*blocks chunks length"]

    def sum(self, is_loss: bool, own: Float[Array, "owners r"], table: Float[Array, "others r"], terms: Terms) -> Array:
        """The whole loss, or else its gradient in `own`."""
        rank, (loss, mean, offsets, target) = own.shape[1], terms
        if not xp.on_host:
            own, table = (ladder.padded(a, _width(rank), axis=1) for a in (own, table))

        def add(sums: Array, block: Chunks) -> tuple[Array, Array | None]:
            rows = optimization_barrier(take(table, block.others))
            scores = product("clr,cr->cl", rows, optimization_barrier(take(own, block.owners)))
            values = block.values if offsets is None else block.values - mean - take(offsets, block.others)
            losses, slopes = loss.with_slope(scores, values, block.w, target)
            if is_loss:
                return sums, xp.sum(losses, axis=1)
            # With no loss in this loop, XLA's CPU backend makes one kernel of it, which is thrice as fast.
            added = optimization_barrier(product("cl,clr->cr", optimization_barrier(slopes), rows))
            return add_at(sums, block.owners, added), None

        sums, losses = scan(add, xp.zeros_like(own), self)
        return xp.sum(losses) if is_loss else sums[:, :rank]

    def by_owner(self, amounts: Callable[["Chunks"], Array], count: int) -> Float[Array, "owners"]:
        return segment_sum(xp.sum(amounts(self), axis=-1).ravel(), self.owners.ravel(), count)


def _width(rank: int) -> int:
    """Rows of whole vector registers are faster than shorter ones: 80 columns take two thirds the time of 65."""
    return rank + -rank % (16 if rank > 48 else 8)


class DeviceChunks(NamedTuple):
    """The lists of a large concrete fit, whose other arrays are on the host. Each core takes a part."""

    parts: list[Chunks]

    def sum(self, is_loss: bool, own: Array, table: Array, terms: Terms) -> Array:
        def widened(array: Array) -> Any:
            wide = aligned((len(array), _width(array.shape[1])), array.dtype)
            wide[:, : array.shape[1]], wide[:, array.shape[1] :] = array, 0
            return wide

        given = is_loss, widened(own), widened(table), terms
        total = functools.reduce(np.add, in_threads(lambda part: dispatch(Chunks.sum, part, *given), self.parts))  # type: ignore[arg-type]
        return total if is_loss else total[:, : own.shape[1]]

    def by_owner(self, amounts: Callable[[Chunks], Array], count: int) -> Float[Array, "owners"]:
        return functools.reduce(np.add, (part.by_owner(amounts, count) for part in jax.device_get(self.parts)))


@pytree
class ShardedChunks:
    """Each device has the `Chunks` of its own ratings. The sums of each owner go to one device, so the users and the
    items are divided too, and each device solves for its share of them."""

    chunks: Chunks
    shards: Shards = static()

    def sum(self, is_loss: bool, own: Array, table: Array, terms: Terms) -> Array:
        def of_device(chunks: Chunks, own: Array, table: Array) -> Array:
            total = chunks.sum(is_loss, own, table, terms)
            if is_loss:
                return lax.psum(total, self.shards.axes)
            return lax.psum_scatter(
                jnp.pad(total, ((0, -len(own) % len(self.shards.counts)), (0, 0))), self.shards.axes, tiled=True
            )

        total = self.shards.map(
            of_device, (self.shards.by_row, WHOLE, WHOLE), WHOLE if is_loss else self.shards.by_row
        )(self.chunks, own, table)
        return total if is_loss else total[: len(own)]

    def by_owner(self, amounts: Callable[[Chunks], Array], count: int) -> Float[Array, "owners"]:
        return self.shards.map(
            lambda own: lax.psum(own.by_owner(amounts, count), self.shards.axes), (self.shards.by_row,), WHOLE
        )(self.chunks)


Lists = Chunks | DeviceChunks | ShardedChunks


@kernel
def on_each_device(rows: Rows, users: int, items: int, rank: int) -> tuple[ShardedChunks, ShardedChunks]:
    """The lists of the users and of the items, from sharded rows `(value, item, user, w)`. No rating moves."""

    def of_device(values: Array, item: Array, user: Array, w: Array) -> tuple[Chunks, Chunks]:
        return (
            in_chunks(grouped(user, users), item, values, w, rank),
            in_chunks(grouped(item, items), user, values, w, rank),
        )

    shards: Any = rows.shards
    by_user, by_item = shards.map(of_device, shards.by_row, shards.by_row)(*stop_gradient(rows).columns)
    return ShardedChunks(by_user, shards), ShardedChunks(by_item, shards)


def is_small(ratings: int, rank: int) -> bool:
    """Whether NumPy does all of a concrete fit. If not, the lists go to the device, and their sums are compiled."""
    return ratings * rank <= 2 * platform.current().on_host


def _chunk_length(grouping: Grouping) -> int:
    """A chunk costs about as much as three ratings, and a list is padded by half a chunk."""
    return 2 ** int(np.clip(np.round(np.log2(6 * max(len(grouping.order), 1) / len(grouping.counts)) / 2), 1, 5))


def _chunk_count(grouping: Grouping, length: int) -> int:
    if is_traced(grouping):
        return len(grouping.order) // length + min(len(grouping.counts), len(grouping.order))
    return int(np.sum(-(-np.asarray(grouping.counts) // length)))


def in_one_block(parts: list[tuple[Grouping, Array, Array, Array]], on_ladder: bool) -> list[Chunks]:
    """For each of `parts`, which are the arguments of `in_chunks`, one block. All have the same shape."""
    length = max(_chunk_length(grouping) for grouping, *_ in parts)
    count = max(_chunk_count(grouping, length) for grouping, *_ in parts)
    shape = 1, ladder.round_up(count, 256) if on_ladder else count, length
    return [(_in_chunks_on_host if xp.on_host else _in_chunks)(*part, shape) for part in parts]


def in_chunks(grouping: Grouping, others: Array, values: Array, w: Array, rank: int) -> Any:
    m, length = len(grouping.order), _chunk_length(grouping)
    count = _chunk_count(grouping, length)
    if xp.on_host and is_small(m, rank):
        return _in_chunks_on_host(grouping, others, values, w, (1, count, length))
    # Blocks an eighth of the usual size stay in one core's cache, which on a CPU beats sharing them among cores.
    size = platform.block_rows(8 * length * (rank + 2))
    blocks = -(-count // size)
    if xp.on_host:
        parts = platform.cores() if platform.current().shares_memory else 1
        size = min(size, ladder.round_up(-(-count // parts), 64))
        each = ladder.round_count(-(-count // (parts * size)), 1)
        chunks = _in_chunks_on_host(grouping, others, values, w, (parts * each, size, length))
        return DeviceChunks(jax.device_put([at_index(chunks, slice(i * each, (i + 1) * each)) for i in range(parts)]))
    return _in_chunks(grouping, others, values, w, (blocks, -(-count // blocks), length))


def _in_chunks_on_host(grouping: Any, others: Any, values: Any, w: Any, shape: tuple[int, int, int]) -> Chunks:
    (order, counts), length = grouping, shape[2]
    chunks = -(-counts // length)
    places = np.arange(len(order)) + np.repeat(
        length * (np.cumsum(chunks) - chunks) - (np.cumsum(counts) - counts), counts
    )

    def chunked(column: Any) -> Any:
        padded = aligned(shape, column.dtype, zeros=True)
        padded.reshape(-1)[places] = column.take(order)
        return padded

    owners = ladder.padded(np.repeat(np.arange(len(counts), dtype=np.int32), chunks), shape[0] * shape[1])
    return Chunks(owners.reshape(shape[:2]), chunked(others), chunked(values[:, 0]), chunked(w))


@kernel
def _in_chunks(grouping: Grouping, others: Array, values: Array, w: Array, shape: tuple[int, int, int]) -> Chunks:
    (order, counts), (blocks, size, length) = grouping, shape
    chunks = -(-counts // length)
    owners = jnp.repeat(jnp.arange(len(counts), dtype=jnp.int32), chunks, total_repeat_length=blocks * size)
    ends = jnp.cumsum(counts, dtype=jnp.int32)
    origins = ends - counts - length * (jnp.cumsum(chunks, dtype=jnp.int32) - chunks)

    # Side by side, a rating's three numbers cost one cache miss. float64 holds an index exactly, and on a TPU it
    # cannot be cast bit for bit.
    numbers, is_wide = lax.stop_gradient([values[:, 0], w]), w.dtype == np.float64
    if not is_wide:
        numbers = [lax.bitcast_convert_type(a, jnp.int32) for a in numbers]
    packed = optimization_barrier(jnp.stack([others.astype(numbers[0].dtype), *numbers], axis=1))

    def block(owners: Array, chunk: Array) -> Chunks:
        places = (origins[owners] + length * chunk)[:, None] + jnp.arange(length, dtype=jnp.int32)
        found = optimization_barrier(take(packed, take(order, jnp.minimum(places, len(order) - 1))))
        value, weight = (found[..., j] if is_wide else lax.bitcast_convert_type(found[..., j], w.dtype) for j in (1, 2))
        return Chunks(
            owners, found[..., 0].astype(jnp.int32), value, jnp.where(places < ends[owners][:, None], weight, 0)
        )

    ranks = jnp.arange(blocks * size, dtype=jnp.int32)
    return lax.map(lambda a: block(*a), (owners.reshape(blocks, size), ranks.reshape(blocks, size)))
