"""The loops under `Rows`: rows cut into blocks of one size, and the results added up."""

import enum
import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxml._core.backend import loops
from jaxml._core.backend.control import stacked, zeros_from
from jaxml._core.backend.namespace import aligned, xp

T = TypeVar("T")
Block = tuple[Any, ...]


class Output(enum.Enum):
    """What a function of a block gives: terms of a sum, a result for each row, or a pair of both."""

    SUM, ROWS, BOTH = range(3)

    def split(self, result: Any) -> tuple[Any, Any]:
        return result if self is Output.BOTH else (result, None) if self is Output.SUM else (None, result)


def up_to(function: Callable[[Block], tuple[Any, Any]], columns: Block, size: int, count: Array) -> tuple[Any, Any]:
    """As `sum_and_map`, for the first `count` rows of a page that has room for more. The rest are never read."""
    of_block = jax.jit(lambda start: function(tuple(_cut(column, start, size) for column in columns)))

    def add(state: tuple[Array, Any, Any]) -> tuple[Array, Any, Any]:
        start, total, results = state
        term, own = of_block(start)
        results = jax.tree.map(lambda a, b: lax.dynamic_update_slice_in_dim(a, b, start, 0), results, own)
        return start + size, jax.tree.map(jnp.add, total, term), results

    total, own = zeros_from(of_block, count)
    results = jax.tree.map(lambda a: jnp.zeros((len(columns[-1]), *a.shape[1:]), a.dtype), own)
    return loops.while_loop(lambda state: state[0] < count, add, (jnp.zeros_like(count), total, results))[1:]


def sum_and_map(
    function: Callable[[Block], tuple[Any, Any]], columns: Block, size: int, differentiable: tuple[int, ...]
) -> tuple[Any, Any]:
    """The sum of the first result of `function` over blocks of `size` rows, and its second results joined."""
    m = len(columns[-1])
    if size == m:
        return function(tuple(_cut(column, 0, size) for column in columns))
    if xp.on_host:
        return joined(function(tuple(column[i : i + size] for column in columns)) for i in range(0, m, size))
    count = -(-m // size)
    # The last block overlaps the one before, with the repeated rows at weight 0. So nothing is padded or
    # copied, and `function` is compiled for one shape.
    starts = np.minimum(np.arange(count) * size, m - size)
    places = np.stack([starts, np.arange(count) * size - starts], axis=1).astype(np.int32)

    def block(place: Array) -> Block:
        start, repeated = place
        *data, w = (_cut(column, start, size) for column in columns)
        return *data, jnp.where(jnp.arange(size, dtype=place.dtype) >= repeated, w, 0)

    apply = jax.jit(function)

    def add(total: Any, block: Block) -> tuple[Any, Any]:
        term, results = apply(block)
        return _add_compensated(total, term), results

    def join(results: Array) -> Array:
        head = results[:-1].reshape((count - 1) * size, *results.shape[2:])
        return jnp.concatenate([head, results[-1, count * size - m :]])

    zero, _ = zeros_from(lambda place: apply(block(place)), places[0])
    (total, _), results = _scan(add, (zero, zero), block, places, differentiable)
    return total, jax.tree.map(join, results)


def joined(results: Iterable[tuple[Any, Any]]) -> tuple[Any, Any]:
    """From NumPy's results for each block: the sum of the first, added in float64, and the second joined."""
    total, parts = None, []
    for term, rows in results:
        total = term if total is None else jax.tree.map(functools.partial(np.add, dtype=np.float64), total, term)
        parts.append(rows)
    total = jax.tree.map(lambda a, like: a.astype(like.dtype, copy=False), total, term)
    return total, jax.tree.map(_concatenated, *parts)


def _concatenated(*pieces: np.ndarray) -> np.ndarray:
    if len(pieces) == 1:
        return pieces[0]
    return np.concatenate(pieces, out=aligned((sum(map(len, pieces)), *pieces[0].shape[1:]), pieces[0].dtype))


def for_each_class(function: Callable[..., T], columns: Block, classes: int) -> T:
    """In NumPy, `function(k, x, w)` of all the rows of each class `k`. A class with none gets one of weight 0."""
    x, labels, w = columns
    order = np.argsort(labels, kind="stable")
    members = np.split(order, np.searchsorted(labels[order], np.arange(1, classes)))
    blocks = ((x[index], w[index]) if len(index) else (x[:1], 0 * w[:1]) for index in members)
    return stacked([function(np.int32(k), *block) for k, block in enumerate(blocks)])


def sum_by_label(
    function: Callable[..., T], columns: Block, classes: int, size: int, differentiable: tuple[int, ...]
) -> T:
    """For each class `k`, the sum of `function(k, x, w)` over blocks of `size` of its rows."""
    if xp.on_host:
        return for_each_class(
            lambda k, *own: sum_and_map(lambda block: (function(k, *block), None), own, min(size, len(own[1])), ())[0],
            columns,
            classes,
        )
    X, labels, w = columns
    m, members, order = len(w), jnp.bincount(labels, length=classes), jnp.argsort(labels)
    blocks = -(-members // size)
    row_ends, block_ends = jnp.cumsum(members), jnp.cumsum(blocks)

    def block(i: Array) -> Block:
        k = jnp.minimum(jnp.sum(block_ends <= i), classes - 1)
        place = (i - block_ends[k] + blocks[k]) * size + jnp.arange(size)
        index = order[jnp.minimum(row_ends[k] - members[k] + place, m - 1)]
        return X[index], k, jnp.where(place < members[k], w[index], 0)

    apply = jax.jit(lambda block: function(block[1], *block[::2]))

    def add(totals: Any, block: Block) -> tuple[Any, None]:
        k = block[1]
        total = _add_compensated(jax.tree.map(lambda a: a[k], totals), apply(block))
        return jax.tree.map(lambda a, b: a.at[k].set(b), totals, total), None

    zero = zeros_from(lambda: apply(block(jnp.int32(0))))
    zero = jax.tree.map(lambda a: jnp.broadcast_to(a, (classes, *a.shape)), zero)
    return _scan(add, (zero, zero), block, np.arange(m // size + classes, dtype=np.int32), differentiable)[0][0]


def _scan(
    add: Callable[..., Any], zero: Any, block: Callable[[Array], Block], places: Any, differentiable: tuple[int, ...]
) -> Any:
    # Checkpointing keeps a gradient from storing every block's intermediates. The gradient of a slice
    # taken inside the loop is as large as the data, at every block, so differentiable rows are cut first.
    cut = jax.vmap(block)(places) if differentiable else ()

    def body(total: Any, item: tuple[Array, dict[int, Array]]) -> Any:
        place, ready = item
        return add(total, tuple(ready.get(i, column) for i, column in enumerate(block(place))))

    items = places, {i: cut[i] for i in differentiable}
    return loops.scan(jax.checkpoint(body, prevent_cse=False), zero, items)


def _cut(column: Any, start: Array | int, size: int) -> Any:
    if hasattr(type(column), "rows"):
        return column.rows(start, size)
    if size == len(column):
        return column
    return lax.dynamic_slice_in_dim(column, start, size, allow_negative_indices=False)


def _add_compensated(total: tuple[T, T], term: T) -> tuple[T, T]:
    """Kahan's sum: the pair holds the total and the compensation for its rounding."""
    old, compensation = total
    term = jax.tree.map(jnp.subtract, term, compensation)
    new = jax.tree.map(jnp.add, old, term)
    return new, jax.tree.map(lambda new, old, term: lax.stop_gradient((new - old) - term), new, old, term)
