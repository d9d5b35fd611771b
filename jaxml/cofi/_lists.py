"""Each user's ratings, or each item's, in chunks of one length.

A long list takes many chunks and a short one is padded. So one program serves every mix of lengths, and its time and
memory follow the number of ratings.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from jaxml._core.backend import platform
from jaxml._core.backend.control import pytree, scan, static, stop_gradient
from jaxml._core.backend.linalg import add_at, optimization_barrier, product, segment_sum, take
from jaxml._core.backend.lists import Grouping, owners_of
from jaxml._core.backend.namespace import for_kernels, xp
from jaxml._core.backend.programs import compiled, kernel
from jaxml._core.backend.reductions import running_sum
from jaxml._core.rows import ladder
from jaxml._core.rows.rows import Rows
from jaxml._core.rows.shards import WHOLE, Shards
from jaxml.cofi._objective import Loss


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
        return kernel(_sum, work(self.w.size, own.shape[1]))(self, is_loss, own, table, terms)

    def by_owner(self, amounts: Callable[["Chunks"], Array], count: int) -> Float[Array, "owners"]:
        return segment_sum(xp.sum(amounts(self), axis=-1).ravel(), self.owners.ravel(), count)


def work(ratings: int, rank: int) -> int:
    """About the numbers that a fit computes."""
    return 128 * ratings * rank


def _sum(chunks: Chunks, is_loss: bool, own: Array, table: Array, terms: Terms) -> Array:
    rank, (loss, mean, offsets, target) = own.shape[1], terms
    if len(chunks.w) > 1:  # rows of whole vector registers are faster: 80 columns take two thirds the time of 65
        own, table = (ladder.padded(a, rank + -rank % (16 if rank > 48 else 8), axis=1) for a in (own, table))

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

    sums, losses = scan(add, xp.zeros_like(own), chunks)
    return xp.sum(losses) if is_loss else sums[:, :rank]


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


Lists = Chunks | ShardedChunks


@kernel
def on_each_device(rows: Rows, users: int, items: int, rank: int) -> tuple[ShardedChunks, ShardedChunks]:
    """The lists of the users and of the items, from sharded rows `(value, item, user, w)`. No rating moves."""

    def of_device(values: Array, item: Array, user: Array, w: Array) -> tuple[Chunks, Chunks]:
        return of_both_sides(Grouping.of(user, users), Grouping.of(item, items), (values, item, user, w), rank)

    shards: Any = rows.shards
    by_user, by_item = shards.map(of_device, shards.by_row, shards.by_row)(*stop_gradient(rows).columns)
    return ShardedChunks(by_user, shards), ShardedChunks(by_item, shards)


def of_both_sides(by_user: Grouping, by_item: Grouping, columns: tuple[Array, ...], rank: int) -> tuple[Chunks, Chunks]:
    """The lists of the users and of the items, from the `columns` of rows `(value, item, user, w)`."""
    (values, items, users, w), groupings = stop_gradient(columns), (by_user, by_item)
    shapes = [_shape(grouping, rank) for grouping in groupings]
    if len(by_user.counts) == len(by_item.counts) and shapes[0][0] == shapes[1][0] == 1:  # so both can share a program
        length = max(shape[2] for shape in shapes)
        shapes = [(1, max(grouping.most_chunks(length) for grouping in groupings), length)] * 2
    first, second = (
        in_chunks(*side, values[:, 0], w, shape) for *side, shape in zip(groupings, (items, users), shapes, strict=True)
    )
    return first, second


def chunk_length(grouping: Grouping) -> int:
    """A chunk costs about as much as three ratings, and a list is padded by half a chunk."""
    return 2 ** int(np.clip(np.round(np.log2(6 * max(len(grouping.order), 1) / len(grouping.counts)) / 2), 1, 5))


def _shape(grouping: Grouping, rank: int) -> tuple[int, int, int]:
    """The blocks, the chunks in each, and their length."""
    length, total = chunk_length(grouping), work(len(grouping.order), rank)
    count = grouping.most_chunks(length)
    if not platform.repays_compiling(total):
        return 1, count, length
    # On a CPU, blocks that stay in one core's first cache beat those that are shared among cores.
    size = platform.block_rows(8 * length * (rank + 2)) // (4 if platform.current().has_caches else 1)
    size = min(size, ladder.round_up(count, 64))
    return ladder.for_reuse(-(-count // size), total, 0), size, length


@compiled
def in_chunks(grouping: Grouping, others: Array, values: Array, w: Array, shape: tuple[int, int, int]) -> Chunks:
    (order, counts), (blocks, size, length) = grouping, shape
    chunks, ends = -(-counts // length), running_sum(counts)
    owners = owners_of(chunks, blocks * size)
    origins = ends - counts - length * (running_sum(chunks) - chunks)
    places = (take(origins, owners) + length * xp.arange(len(owners), dtype=np.int32))[:, None] + xp.arange(
        length, dtype=np.int32
    )
    if blocks > 1 and len(order) >= platform.current().many_ratings:
        # Sort the chunks, so that consecutive ones read nearby rows of the other side's factors.
        near = xp.argsort(take(others, take(order, xp.minimum(places[:, 0], len(order) - 1))))
        owners, places = take(owners, near), take(places, near)
    index = optimization_barrier(take(order, xp.minimum(places, len(order) - 1)))
    columns = take(others, index), take(values, index), take(w, index) * (places < take(ends, owners)[:, None])
    return Chunks(owners.reshape(blocks, size), *(for_kernels(column.reshape(shape)) for column in columns))
