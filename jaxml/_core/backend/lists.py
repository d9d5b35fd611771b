"""Lists of unequal lengths that lie one after another in an array."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array
from jaxtyping import Float, Int

from jaxml._core.backend import loops
from jaxml._core.backend.control import any_lane
from jaxml._core.backend.linalg import segment_sum, take
from jaxml._core.backend.namespace import aligned, is_traced, xp
from jaxml._core.backend.reductions import count_below, running_sum

_ENTRIES_AT_ONCE = 32  # for each row of a table


class Grouping(NamedTuple):
    """The places of some entries, sorted by owner, and how many each owner has."""

    order: Int[Array, "entries"]
    counts: Int[Array, "owners"]

    @classmethod
    def of(cls, owners: Any, count: int) -> "Grouping":
        m = len(owners)
        if is_traced(owners):
            return cls(jnp.argsort(owners).astype(jnp.int32), segment_sum(jnp.ones(m, jnp.int32), owners, count))
        if count == 1:
            return cls(np.arange(m, dtype=np.int32), np.int32([m]))  # type: ignore[arg-type]
        # SciPy's counting sort is some fifty times faster than XLA's sort on a CPU.
        columns = np.ones(m, bool), np.asarray(owners), np.arange(m + 1, dtype=np.int32)
        table = scipy.sparse.csc_array(columns, (count, m)).tocsr()
        return cls(table.indices.astype(np.int32, copy=False), np.diff(table.indptr).astype(np.int32))  # type: ignore

    def regrouped(self, owners: Any, count: int) -> "Grouping":
        """The grouping by other `owners`, each of whose entries are in this order."""
        as_array: Any = jnp.asarray if is_traced(owners, self) else np.asarray
        own = Grouping.of(as_array(owners)[order := as_array(self.order)], count)
        return own._replace(order=order[own.order])

    def most_chunks(self, length: int) -> int:
        """How many chunks of `length` the lists fill or, if they are traced, at most."""
        if is_traced(self):
            return len(self.order) // length + min(len(self.counts), len(self.order))
        return int(np.sum(-(-np.asarray(self.counts) // length)))


def owners_of(counts: Int[Array, "lists"], size: int) -> Int[Array, "size"]:
    """The list that each place belongs to. Those past the end belong to the last."""
    if xp.on_host:
        owners = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
        return np.pad(owners, (0, size - len(owners)), constant_values=len(counts) - 1)  # type: ignore[return-value]
    return count_below(running_sum(counts)[:-1], jnp.arange(size, dtype=jnp.int32), or_equal=True)


def entries(starts: Any, counts: Any) -> tuple[np.ndarray, np.ndarray]:
    """In NumPy, the list of each entry, and its place."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, (starts - (np.cumsum(counts) - counts))[owners] + np.arange(len(owners))


def runs(vectors: tuple[Any, ...], starts: Int[Array, "r"], counts: Int[Array, "r"], length: int) -> list[Array]:
    """Each vector as `[r, length]`: up to `counts` entries from each of `starts`, then zeros. The runs are in order,
    and have each entry once."""
    real = np.arange(length, dtype=np.int32) < counts[:, None]
    if not xp.on_host:
        places = (starts[:, None] + np.arange(length, dtype=np.int32)) * real
        return [jnp.where(real, take(vector, places), 0) for vector in vectors]
    tables: list[Any] = [aligned(real.shape, vector.dtype, zeros=True) for vector in vectors]
    for table, vector in zip(tables, vectors, strict=True):
        table.ravel()[real.ravel()] = vector
    return tables


def masked(table: Float[Array, "b n"], columns: Array, starts: Int[Array, "b"], counts: Int[Array, "b"]) -> Array:
    """`table` with -inf at each row's `columns[start : start + count]` that are in range. On the host, in place."""
    if xp.on_host:
        rows, places = entries(starts, counts)
        columns = columns[places]
        np.put(table, (rows * table.shape[1] + columns)[columns < table.shape[1]], -np.inf)  # type: ignore[arg-type]
        return table
    ends, size = jnp.cumsum(counts, dtype=np.int32), _ENTRIES_AT_ONCE * len(counts)
    origins = starts - (ends - counts)

    def mask(state: tuple[Array, Array]) -> tuple[Array, Array]:
        done, table = state
        marks = jnp.zeros(size, np.int32).at[jnp.maximum(ends - done, 0)].add(1, mode="drop")
        rows = jnp.cumsum(marks, dtype=np.int32)  # past the last entry, this is out of range
        places = origins.at[rows].get(mode="clip") + done + jnp.arange(size, dtype=np.int32)
        return done + size, table.at[rows, columns.at[places].get(mode="clip")].set(-np.inf, mode="drop")

    return loops.while_loop(lambda state: any_lane(state[0] < ends[-1]), mask, (np.int32(0), table))[1]  # type: ignore[arg-type]
