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

from jaxml._core import hardware
from jaxml._core.data.rows import Rows
from jaxml._core.data.shards import AXIS, BY_ROW, WHOLE, Shards
from jaxml._core.math.linalg import optimization_barrier, product, take
from jaxml._core.tracing import is_traced, pytree, static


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


class Chunks(NamedTuple):
    """Ratings that belong to `owners`, of or by `others`. Padding has weight 0."""

    owners: Int[Array, "*blocks chunks"]
    others: Int[Array, "*blocks chunks length"]
    values: Float[Array, "*blocks chunks length"]
    w: Float[Array, "*blocks chunks length"]

    def pull(
        self, own: Float[Array, "owners r"], table: Float[Array, "others r"], terms: Callable[..., tuple[Array, Array]]
    ) -> tuple[Array, Float[Array, "owners r"]]:
        """With `loss, amount = terms(own·row of table, block)`: the whole loss, and each owner's `Σ amount·row`."""
        rank = own.shape[1]
        # Rows of whole vector registers are faster than shorter ones: 80 columns take two thirds the time of 65.
        own, table = (jnp.pad(a, ((0, 0), (0, -rank % (16 if rank > 48 else 8)))) for a in (own, table))

        def add(sums: Array, block: Chunks) -> tuple[Array, Array]:
            rows = optimization_barrier(take(table, block.others))
            loss, amounts = terms(product("clr,cr->cl", rows, optimization_barrier(take(own, block.owners))), block)
            pulls = product("cl,clr->cr", optimization_barrier(amounts), rows)
            return _added(sums, block.owners, optimization_barrier(pulls)), jnp.sum(loss, axis=1)

        # Where the loss is not used, XLA's CPU backend makes one kernel of this loop, which is thrice as fast.
        sums, losses = lax.scan(add, jnp.zeros_like(own), self)
        return jnp.sum(losses), sums[:, :rank]

    def by_owner(self, amounts: Callable[["Chunks"], Array], count: int) -> Float[Array, "owners"]:
        return _added(jnp.zeros(count, self.w.dtype), self.owners, jnp.sum(amounts(self), axis=-1))


@pytree
class ShardedChunks:
    """Each device has the `Chunks` of its own ratings. The sums of each owner go to one device, so the users and the
    items are dealt out too, and each device solves for its share of them."""

    chunks: Chunks
    shards: Shards = static()

    def pull(self, own: Array, table: Array, terms: Callable[..., tuple[Array, Array]]) -> tuple[Array, Array]:
        def of_device(chunks: Chunks, own: Array, table: Array) -> tuple[Array, Array]:
            loss, sums = chunks.pull(own, table, terms)
            sums = jnp.pad(sums, ((0, -len(own) % len(self.shards.counts)), (0, 0)))
            return lax.psum(loss, AXIS), lax.psum_scatter(sums, AXIS, tiled=True)

        loss, sums = self.shards.map(of_device, (BY_ROW, WHOLE, WHOLE), (WHOLE, BY_ROW))(self.chunks, own, table)
        return loss, sums[: len(own)]

    def by_owner(self, amounts: Callable[[Chunks], Array], count: int) -> Float[Array, "owners"]:
        return self.shards.map(lambda own: lax.psum(own.by_owner(amounts, count), AXIS), (BY_ROW,), WHOLE)(self.chunks)


Lists = Chunks | ShardedChunks


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def on_each_device(rows: Rows, users: int, items: int, rank: int) -> tuple[ShardedChunks, ShardedChunks]:
    """The lists of the users and of the items, from sharded rows `(value, item, user, w)`. No rating moves."""

    def of_device(values: Array, item: Array, user: Array, w: Array) -> tuple[Chunks, Chunks]:
        return (
            in_chunks(grouped(user, users), item, values, w, rank),
            in_chunks(grouped(item, items), user, values, w, rank),
        )

    shards: Any = rows.shards
    by_user, by_item = shards.map(of_device, BY_ROW, BY_ROW)(*rows.stop_gradient().columns)
    return ShardedChunks(by_user, shards), ShardedChunks(by_item, shards)


def _added(sums: Array, index: Array, terms: Array) -> Array:
    return sums.at[index].add(terms, mode="promise_in_bounds", wrap_negative_indices=False)


def in_chunks(grouping: Grouping, others: Array, values: Array, w: Array, rank: int) -> Chunks:
    m, owners = len(grouping.order), len(grouping.counts)
    # A chunk costs about as much as three ratings, and a list is padded by half a chunk.
    length = 2 ** int(np.clip(np.round(np.log2(6 * m / owners) / 2), 1, 5))
    if is_traced(grouping):
        count = m // length + min(owners, m)
    else:
        count = int(np.sum(-(-np.asarray(grouping.counts) // length)))
    # Blocks an eighth of the usual size stay in one core's cache, which on a CPU beats sharing them among cores.
    blocks = -(-count // hardware.block_rows(8 * length * (rank + 2)))
    return _in_chunks(grouping, others, values, w, (blocks, -(-count // blocks), length))


@functools.partial(jax.jit, static_argnums=4)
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
