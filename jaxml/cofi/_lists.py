"""Each user's ratings, or each item's, in chunks of one length.

A long list takes many chunks and a short one is padded. So one program serves every mix of lengths, and its time and
memory follow the number of ratings.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array, lax
from jaxtyping import Float, Int

from jaxml._core import platform
from jaxml._core.data import ladder
from jaxml._core.data.rows import Rows
from jaxml._core.data.shards import AXIS, BY_ROW, WHOLE, Shards
from jaxml._core.host import aligned, compiled, compiled_if_on_device, xp
from jaxml._core.math.linalg import add_at, optimization_barrier, product, segment_sum, take
from jaxml._core.tracing import is_traced, pytree, scan, static, stop_gradient


class Grouping(NamedTuple):
    """The places of the ratings, sorted by owner, and how many each owner has."""

    order: Int[Array, "ratings"]
    counts: Int[Array, "owners"]


def grouped(owners: Any, count: int) -> Grouping:
    if is_traced(owners):
        return Grouping(jnp.argsort(owners).astype(jnp.int32), jnp.bincount(owners, length=count).astype(jnp.int32))
    # SciPy's counting sort is some fifty times faster than XLA's sort on a CPU.
    m = len(owners)
    columns = np.ones(m, bool), np.asarray(owners), np.arange(m + 1, dtype=np.int32)
    table = scipy.sparse.csc_array(columns, (count, m)).tocsr()
    return Grouping(table.indices.astype(np.int32, copy=False), np.diff(table.indptr).astype(np.int32))  # type: ignore


Terms = Callable[..., tuple[Any, Array]]


class Chunks(NamedTuple):
    """Ratings that belong to `owners`, of or by `others`. Padding has weight 0."""

    owners: Int[Array, "*blocks chunks"]
    others: Int[Array, "*blocks chunks length"]
    values: Float[Array, "*blocks chunks length"]
    w: Float[Array, "*blocks chunks length"]

    def residual_sums(
        self, own: Float[Array, "owners r"], table: Float[Array, "others r"], terms: Terms, *arguments: Any
    ) -> tuple[Array, Float[Array, "owners r"]]:
        """With `loss, amount = terms(*arguments, own·row of table, block)`: the whole loss, or `None`, and each owner's
        `Σ amount·row`. Vectors among `arguments` have a value for each row of `table`."""
        (count, rank), width = own.shape, own.shape[1]
        if not isinstance(self.w, np.ndarray):
            # Rows of whole vector registers are faster than shorter ones: 80 columns take two thirds the time of 65.
            width += -rank % (16 if rank > 48 else 8)
            own, table = (_padded(a, width) for a in (own, table))
            arguments = jax.tree.map(lambda a: ladder.padded(a, len(table)) if a.ndim else a, arguments)
        loss, sums = _residual_sums(self, own, table, terms, *arguments)
        return loss, sums[:count, :rank]

    def by_owner(self, amounts: Callable[["Chunks"], Array], count: int) -> Float[Array, "owners"]:
        chunks = jax.tree.map(np.asarray, self) if xp.on_host else self
        return segment_sum(xp.sum(amounts(chunks), axis=-1).ravel(), chunks.owners.ravel(), count)


def _padded(table: Any, width: int) -> Array:
    """On the host the rows are padded too, so that a few more users or items compile nothing."""
    if not xp.on_host:
        return ladder.padded(table, width, axis=1)
    padded: Any = aligned((ladder.round_up(len(table), 256), width), table.dtype)
    padded[: len(table), : table.shape[1]], padded[len(table) :], padded[:, table.shape[1] :] = table, 0, 0
    return padded


@compiled_if_on_device
def _residual_sums(chunks: Chunks, own: Array, table: Array, terms: Terms, *arguments: Any) -> tuple[Array, Array]:
    def add(sums: Array, block: Chunks) -> tuple[Array, Array]:
        rows = optimization_barrier(take(table, block.others))
        scores = product("clr,cr->cl", rows, optimization_barrier(take(own, block.owners)))
        loss, amounts = terms(*arguments, scores, block)
        added = optimization_barrier(product("cl,clr->cr", optimization_barrier(amounts), rows))
        return add_at(sums, block.owners, added), loss if loss is None else xp.sum(loss, axis=1)

    # Without a loss, XLA's CPU backend makes one kernel of this loop, which is thrice as fast.
    sums, losses = scan(add, xp.zeros_like(own), chunks)
    return losses if losses is None else xp.sum(losses), sums


@pytree
class ShardedChunks:
    """Each device has the `Chunks` of its own ratings. The sums of each owner go to one device, so the users and the
    items are dealt out too, and each device solves for its share of them."""

    chunks: Chunks
    shards: Shards = static()

    def residual_sums(self, own: Array, table: Array, terms: Terms, *arguments: Any) -> tuple[Array, Array]:
        def of_device(chunks: Chunks, own: Array, table: Array) -> tuple[Array, Array]:
            loss, sums = chunks.residual_sums(own, table, terms, *arguments)
            sums = jnp.pad(sums, ((0, -len(own) % len(self.shards.counts)), (0, 0)))
            return lax.psum(loss, AXIS), lax.psum_scatter(sums, AXIS, tiled=True)

        loss, sums = self.shards.map(of_device, (BY_ROW, WHOLE, WHOLE), (WHOLE, BY_ROW))(self.chunks, own, table)
        return loss, sums[: len(own)]

    def by_owner(self, amounts: Callable[[Chunks], Array], count: int) -> Float[Array, "owners"]:
        return self.shards.map(lambda own: lax.psum(own.by_owner(amounts, count), AXIS), (BY_ROW,), WHOLE)(self.chunks)


Lists = Chunks | ShardedChunks


@compiled
def on_each_device(rows: Rows, users: int, items: int, rank: int) -> tuple[ShardedChunks, ShardedChunks]:
    """The lists of the users and of the items, from sharded rows `(value, item, user, w)`. No rating moves."""

    def of_device(values: Array, item: Array, user: Array, w: Array) -> tuple[Chunks, Chunks]:
        return (
            in_chunks(grouped(user, users), item, values, w, rank),
            in_chunks(grouped(item, items), user, values, w, rank),
        )

    shards: Any = rows.shards
    by_user, by_item = shards.map(of_device, BY_ROW, BY_ROW)(*stop_gradient(rows).columns)
    return ShardedChunks(by_user, shards), ShardedChunks(by_item, shards)


def in_chunks(grouping: Grouping, others: Array, values: Array, w: Array, rank: int) -> Chunks:
    m, owners = len(grouping.order), len(grouping.counts)
    # A chunk costs about as much as three ratings, and a list is padded by half a chunk.
    length = 2 ** int(np.clip(np.round(np.log2(6 * m / owners) / 2), 1, 5))
    if is_traced(grouping):
        count = m // length + min(owners, m)
    else:
        count = int(np.sum(-(-np.asarray(grouping.counts) // length)))
    if xp.on_host and m * rank <= 2 * platform.current().on_host:
        return _in_chunks_on_host(grouping, others, values, w, (1, count, length))
    # Blocks an eighth of the usual size stay in one core's cache, which on a CPU beats sharing them among cores.
    size = platform.block_rows(8 * length * (rank + 2))
    blocks = -(-count // size)
    if xp.on_host:
        shape = ladder.round_count(blocks, 1), min(size, ladder.round_up(count)), length
        return jax.device_put(_in_chunks_on_host(grouping, others, values, w, shape))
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


@compiled
def _in_chunks(grouping: Grouping, others: Array, values: Array, w: Array, shape: tuple[int, int, int]) -> Chunks:
    (order, counts), (blocks, size, length) = grouping, shape
    chunks = -(-counts // length)
    owners = jnp.repeat(jnp.arange(len(counts), dtype=jnp.int32), chunks, total_repeat_length=blocks * size)
    ends = jnp.cumsum(counts, dtype=jnp.int32)
    origins = ends - counts - length * (jnp.cumsum(chunks, dtype=jnp.int32) - chunks)

    # Side by side, a rating's three numbers cost one cache miss.
    bits = jnp.dtype(f"int{8 * w.dtype.itemsize}")
    numbers = (lax.bitcast_convert_type(lax.stop_gradient(a), bits) for a in (values[:, 0], w))
    packed = optimization_barrier(jnp.stack([others.astype(bits), *numbers], axis=1))

    def block(owners: Array, chunk: Array) -> Chunks:
        places = (origins[owners] + length * chunk)[:, None] + jnp.arange(length, dtype=jnp.int32)
        found = optimization_barrier(take(packed, take(order, jnp.minimum(places, len(order) - 1))))
        value, weight = (lax.bitcast_convert_type(found[..., j], w.dtype) for j in (1, 2))
        return Chunks(
            owners, found[..., 0].astype(jnp.int32), value, jnp.where(places < ends[owners][:, None], weight, 0)
        )

    ranks = jnp.arange(blocks * size, dtype=jnp.int32)
    return lax.map(lambda a: block(*a), (owners.reshape(blocks, size), ranks.reshape(blocks, size)))
