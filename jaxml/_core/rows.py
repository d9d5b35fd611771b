"""The row sum. Models reach their data only through `Rows`, so they do not know where it lives."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxml._core import hardware
from jaxml._core.borrowed import Borrowed
from jaxml._core.linalg import ratio, stored
from jaxml._core.tracing import pytree, static, zeros_from

T = TypeVar("T")


@pytree
class Rows:
    """Weighted rows of data. A function given to `sum` or `map` is called as `f(x, *labels, w)` on blocks.

    Attributes:
        columns: the arrays `(X, *labels, w)`, each with a row per example. All are finite, but for the
            missing values of a model that takes them.
        weight: the sum of `w`. It is NaN if a traced input was invalid, and so is every mean taken with it.
        origin: a point that is subtracted from each block of `X`, or `None`.
        differentiable: the places in `columns` of those in which gradients may be asked for.
    """

    columns: tuple[Any, ...]
    weight: Array
    origin: Array | None = None
    differentiable: tuple[int, ...] = static(default=())

    @property
    def m(self) -> int:
        return self.columns[0].shape[0]

    @property
    def n(self) -> int:
        return self.columns[0].shape[1]

    @property
    def w(self) -> Array:
        return self.columns[-1]

    @property
    def dtype(self) -> np.dtype:
        return self.weight.dtype

    @classmethod
    def of(cls, *columns: Array) -> "Rows":
        """Rows of arrays that the library made itself, the last being the weights."""
        return cls(columns, jnp.sum(columns[-1]), None, tuple(range(len(columns))))

    def frozen(self) -> "Rows":
        """The same rows, with no gradient."""
        return dataclasses.replace(lax.stop_gradient(self), differentiable=())

    def weighted(self, w: Any) -> "Rows":
        """Rows `(x, w)` with other weights."""
        differentiable = (0,) * (0 in self.differentiable) + (1,) * isinstance(w, jax.core.Tracer)
        return Rows((self.columns[0], w), w.sum(), self.origin, differentiable)

    def beside(self, values: Array) -> "Rows":
        """Rows `(x, values, 1)`, where `values` has a row for each."""
        differentiable = (0,) * (0 in self.differentiable) + (1,)
        return Rows((self.columns[0], values, jnp.ones(self.m, self.dtype)), self.weight, self.origin, differentiable)

    def centred(self) -> "Rows":
        """The same rows, seen from a typical one, so that a column's offset costs no digits."""
        return dataclasses.replace(self, origin=_origin(self))

    def sum(self, function: Callable[..., T], *, width: int = 0, at_least: int = 1) -> T:
        """Add up `function` over all blocks. It must give rows of weight 0 no say.

        Args:
            width: the numbers per row that `function` holds, besides the row itself.
            at_least: the fewest rows in a block. Set it when the result is as large as a block.
        """
        return self.sum_and_map(lambda *block: (function(*block), None), width=width, at_least=at_least)[0]

    def map(self, function: Callable[..., T], *, width: int = 0, at_least: int = 1) -> T:
        """Join the results of `function`, which have a row for each row of a block."""
        return self.sum_and_map(lambda *block: (None, function(*block)), width=width, at_least=at_least)[1]

    def sum_and_map(
        self, function: Callable[..., tuple[Any, Any]], *, width: int = 0, at_least: int = 1
    ) -> tuple[Any, Any]:
        """`sum` of the first result of `function` and `map` of its second, in one pass."""
        count = -(-self.m // max(hardware.block_rows(self.n + width), at_least))
        size = min(self.m, 16 * -(-self.m // (16 * max(count, 1))))
        if size == self.m:
            return function(*self._seen_from_origin(tuple(_cut(c, 0, size) for c in self.columns)))
        count = -(-self.m // size)

        # The last block overlaps the one before, with the repeated rows at weight 0. So nothing is padded or
        # copied, and `function` is compiled for one shape.
        starts = np.minimum(np.arange(count) * size, self.m - size)
        places = np.stack([starts, np.arange(count) * size - starts], axis=1).astype(np.int32)

        def block(place: Array) -> tuple[Array, ...]:
            start, repeated = place
            *data, w = (_cut(column, start, size) for column in self.columns)
            return *data, jnp.where(jnp.arange(size, dtype=place.dtype) >= repeated, w, 0)

        apply = jax.jit(lambda block: function(*self._seen_from_origin(block)))

        def add(total: Any, block: tuple[Array, ...]) -> tuple[Any, Any]:
            term, results = apply(block)
            return _add_compensated(total, term), results

        def join(results: Array) -> Array:
            head = results[:-1].reshape((count - 1) * size, *results.shape[2:])
            return jnp.concatenate([head, results[-1, count * size - self.m :]])

        zero, _ = zeros_from(lambda place: apply(block(place)), places[0])
        (total, _), results = self._scan(add, (zero, zero), block, places)
        return total, jax.tree.map(join, results)

    def sum_by_label(self, function: Callable[..., T], classes: int, *, width: int = 0, is_sorted: bool = False) -> T:
        """For each class `k`, the sum of `function(k, x, w)` over its rows, in time that does not grow with
        the number of classes. Rows without labels are one class."""
        if len(self.columns) == 2:
            total = self.sum(lambda x, w: function(0, x, w), at_least=self.n)
            return jax.tree.map(lambda a: a[None], total)
        X, labels, w = self.columns
        size = min(max(hardware.block_rows(self.n + width), self.n), -(-self.m // (2 * classes)))
        order = jnp.arange(self.m) if is_sorted else jnp.argsort(labels)
        members = jnp.bincount(labels, length=classes)
        blocks = -(-members // size)
        row_ends, block_ends = jnp.cumsum(members), jnp.cumsum(blocks)

        def block(i: Array) -> tuple[Array, ...]:
            k = jnp.minimum(jnp.sum(block_ends <= i), classes - 1)
            place = (i - block_ends[k] + blocks[k]) * size + jnp.arange(size)
            index = order[jnp.minimum(row_ends[k] - members[k] + place, self.m - 1)]
            return X[index], k, jnp.where(place < members[k], w[index], 0)

        apply = jax.jit(lambda block: function(block[1], *self._seen_from_origin(block[::2])))

        def add(totals: Any, block: tuple[Array, ...]) -> tuple[Any, None]:
            k = block[1]
            total = _add_compensated(jax.tree.map(lambda a: a[k], totals), apply(block))
            return jax.tree.map(lambda a, b: a.at[k].set(b), totals, total), None

        zero = zeros_from(lambda: apply(block(jnp.int32(0))))
        zero = jax.tree.map(lambda a: jnp.broadcast_to(a, (classes, *a.shape)), zero)
        return self._scan(add, (zero, zero), block, np.arange(self.m // size + classes, dtype=np.int32))[0][0]

    def take(self, index: Array) -> tuple[Array, ...]:
        """The block `(x, *labels, w)` of the rows at `index`."""
        return self._seen_from_origin(tuple(column[index] for column in self.columns))

    def sample(self, count: int, importance: Array | None = None, key: Array | None = None) -> "Rows":
        """At most `count` distinct rows, reweighted so that their sums estimate those of all rows."""
        if count >= self.m:
            return self
        *data, w = self.columns
        index, factor = priority_sample(w if importance is None else importance, count, key)
        return dataclasses.replace(self, columns=(*(column[index] for column in data), w[index] * factor))

    def _seen_from_origin(self, block: tuple[Array, ...]) -> tuple[Array, ...]:
        return block if self.origin is None else (block[0] - self.origin, *block[1:])

    def _scan(self, add: Callable[..., Any], zero: Any, block: Callable[[Array], Any], places: Any) -> Any:
        # Checkpointing keeps a gradient from storing every block's intermediates. The gradient of a slice
        # taken inside the loop is as large as the data, at every block, so differentiable rows are cut first.
        cut = jax.vmap(block)(places) if self.differentiable else ()

        def body(total: Any, item: tuple[Array, dict[int, Array]]) -> Any:
            place, ready = item
            return add(total, tuple(ready.get(i, column) for i, column in enumerate(block(place))))

        items = places, {i: cut[i] for i in self.differentiable}
        return lax.scan(jax.checkpoint(body, prevent_cse=False), zero, items)


def _cut(column: Array | Borrowed, start: Array | int, size: int) -> Array:
    if isinstance(column, Borrowed):
        return column.rows(start, size)
    if size == len(column):
        return column
    return lax.dynamic_slice_in_dim(column, start, size, allow_negative_indices=False)


def _add_compensated(total: tuple[T, T], term: T) -> tuple[T, T]:
    """Kahan's sum: the pair holds the total and the rounding error that it owes."""
    old, owed = total
    term = jax.tree.map(jnp.subtract, term, owed)
    new = jax.tree.map(jnp.add, old, term)
    return new, jax.tree.map(lambda new, old, term: lax.stop_gradient((new - old) - term), new, old, term)


def priority_sample(importance: Array, count: int, key: Array | None = None) -> tuple[Array, Array]:
    """Draw `count` distinct indices, each with a chance in proportion to its importance, or for certain.

    This is priority sampling (Duffield, Lund and Thorup, 2007). Returns the indices and one over each one's
    chance.
    """
    m = importance.shape[0]
    if count >= m:
        return jnp.arange(m), jnp.ones_like(importance)
    uniform = _golden(m) if key is None else 1 - jax.random.uniform(key, (m,), jnp.float32)
    relative = importance / stored(jnp.max(importance))
    priority, index = stored(lax.top_k(relative.astype(jnp.float32) / uniform, count + 1))
    chosen = relative[index[:-1]]
    return index[:-1], jnp.where(chosen > 0, jnp.maximum(1, priority[-1] / chosen), 0)


def draw(importance: Array, positions: Array) -> tuple[Array, Array]:
    """The indices at `positions` in [0, 1) along the running sum of `importance`, and the total."""
    running = jnp.cumsum(importance)
    index = jnp.searchsorted(running, positions * running[-1], side="right")
    return jnp.minimum(index, len(importance) - 1), running[-1]


def stratified_sample(importance: Array, count: int) -> tuple[Array, Array]:
    """Like `priority_sample`, and many times faster, but an important row may be drawn more than once."""
    index, total = draw(importance, (jnp.arange(count) + _golden(count)).astype(importance.dtype) / count)
    return index, ratio(total / count, importance[index])


def _golden(count: int) -> Array:
    """Evenly spread numbers in (0, 1], which no period in the data lines up with."""
    return (jnp.arange(1, count + 1, dtype=jnp.uint32) * np.uint32(2654435769)).astype(jnp.float32) * 2.0**-32


@jax.jit
def _origin(rows: Rows) -> Array:
    return _typical_row(rows.frozen())


@custom_vmap
def _typical_row(rows: Rows) -> Array:
    """The medians of a few rows: exact for a constant column and, unlike a mean, unmoved by an outlier."""
    index, factor = priority_sample(rows.columns[-1], 15)
    x, *_, w = rows.take(index)
    w = w * factor
    at_or_below = jnp.sum(w[:, None, None] * (x[:, None] <= x), axis=0)
    return jnp.min(jnp.where(2 * at_or_below >= jnp.sum(w), x, jnp.max(x, axis=0)), axis=0)


@_typical_row.def_vmap
def _typical_row_mapped(size: int, mapped: list[Rows], rows: Rows) -> tuple[Array, bool]:
    # Lanes that share X share the origin too. Their blocks then stay one array, and a thousand bootstrap fits
    # are matrix products instead of a thousand copies.
    x_mapped, w_mapped = mapped[0].columns[0], mapped[0].columns[-1]
    X, w = rows.columns[0], rows.columns[-1]

    if x_mapped is True:
        return jax.vmap(lambda X, w: _typical_row.fun(Rows.of(X, w)), (0, 0 if w_mapped else None))(X, w), True
    return _typical_row(Rows.of(X, jnp.sum(w, axis=0) if w_mapped else w)), False
