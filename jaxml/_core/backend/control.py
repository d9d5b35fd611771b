"""Helpers that make code behave the same eagerly and under `jit`, `vmap` and `grad`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.typing import ArrayLike
from typing_extensions import TypeAliasType

from jaxml._core.backend import compat, loops
from jaxml._core.backend.namespace import aligned, is_concrete, is_traced, xp
from jaxml._core.backend.platform import power_of_four
from jaxml._core.backend.programs import kernel

T = TypeVar("T")
Scalar = TypeAliasType("Scalar", ArrayLike)  # so that `help` prints this name, and not its eight types
FALSE: Any = np.False_  # unlike Python's, it takes `~` as an array does


def static(**options: Any) -> Any:
    """Declare a field of a `pytree` class that is hashable metadata, not an array."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static,))
def pytree(cls: type[T]) -> type[T]:
    """Make `cls` an immutable dataclass that JAX can map over."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls))


def select(condition: ArrayLike, if_true: T, if_false: T) -> T:
    if xp.on_host and not getattr(condition, "ndim", 0):
        return if_true if condition else if_false
    return jax.tree.map(lambda a, b: xp.where(condition, a, b), if_true, if_false)


def zeros_from(function: Callable[..., T], *args: Any) -> T:
    """Zeros in the shape of `function(*args)`, which is not run."""
    return jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), jax.eval_shape(function, *args))


def placeholder(function: Callable[[], T]) -> T:
    """The first value of a loop's variable that `function()` will fill. A Python loop needs none."""
    return cast(T, None) if xp.on_host else zeros_from(function)


def stop_gradient(tree: T) -> T:
    """`lax.stop_gradient`, which also tells any `Rows` in `tree` that no gradient will be asked of them."""

    def is_differentiable(node: Any) -> bool:
        return bool(getattr(node, "differentiable", ()))

    def stop(node: Any) -> Any:
        if isinstance(node, compat.Tracer):
            return lax.stop_gradient(node)
        return stop_gradient(dataclasses.replace(node, differentiable=())) if is_differentiable(node) else node

    return tree if xp.on_host else jax.tree.map(stop, tree, is_leaf=is_differentiable)


def any_lane(condition: Any) -> Any:
    """Whether `condition` holds anywhere, in any lane of any enclosing `vmap`.

    A mapped predicate turns `cond` into a select that pays for both branches, and makes a loop copy its whole
    state at every step. This one is never mapped, so branches stay branches.
    """
    if xp.on_host:
        return condition if isinstance(condition, np.bool_) else np.asarray(condition).any()
    return _any_lane_compiled(condition)


@custom_vmap
def _any_lane(condition: Array) -> Array:
    return jnp.any(condition)


@_any_lane.def_vmap
def _any_lane_mapped(size: int, mapped: list[bool], condition: Array) -> tuple[Array, bool]:
    return _any_lane(condition), False


_any_lane_compiled, _select_compiled = kernel(lambda condition: _any_lane(condition)), kernel(select)


def cond(condition: Any, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """`lax.cond` or, if `condition` can be read, an `if`: the branch that is not taken is then never compiled."""
    if isinstance(condition, compat.Tracer):
        return loops.cond(condition, if_true, if_false)
    return if_true() if condition else if_false()


def when(condition: Any, compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` where `condition` holds, else `otherwise`; free unless some lane needs it."""
    if not isinstance(condition, compat.Tracer):
        if getattr(condition, "ndim", 0):
            return select(condition, compute(), otherwise) if condition.any() else otherwise
        return compute() if condition else otherwise
    return cond(any_lane(condition), lambda: _select_compiled(condition, compute(), otherwise), lambda: otherwise)


def either(condition: Any, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """`cond`, for a condition that may differ among lanes. A branch is free unless some lane needs it."""
    if not isinstance(condition, compat.Tracer):
        return if_true() if condition else if_false()
    return when(condition, if_true, when(~condition, if_false, zeros_from(if_true)))


def while_loop(condition: Callable[[T], Any], body: Callable[[T], T], state: T) -> T:
    """`lax.while_loop` or, on the host, Python's."""
    if not xp.on_host:
        return loops.while_loop(condition, body, state)
    while condition(state):
        state = body(state)
    return state


def stacked(items: list[T]) -> T:
    """Pytrees of NumPy arrays as one batch."""

    def stack(*parts: Any) -> np.ndarray:
        first = np.asarray(parts[0])
        if first.size <= 4096:  # aligning so few numbers takes longer than a device takes to copy them
            return np.array(parts, first.dtype)
        batch = aligned((len(parts), *first.shape), first.dtype)
        for place, part in enumerate(parts):
            batch[place] = part
        return batch

    return jax.tree.map(stack, *items)


def unstacked(batch: T) -> list[T]:
    leaves, structure = jax.tree.flatten(batch)
    return [jax.tree.unflatten(structure, parts) for parts in zip(*leaves, strict=True)]


def at_index(batch: T, index: Any) -> T:
    return jax.tree.map(lambda leaf: leaf[index], batch)


def write_at(buffer: Any, index: Any, value: Any) -> Array:
    """`buffer` with `value` at `index` of its first axis. On the host, `buffer` itself is changed."""
    if not xp.on_host:
        return lax.dynamic_update_index_in_dim(buffer, value, index, 0)
    buffer[index] = value
    return buffer


def vmap(function: Callable[..., T]) -> Callable[..., T]:
    """`jax.vmap` or, on the host, a Python loop."""
    if not xp.on_host:
        return jax.vmap(function)
    return lambda *batches: stacked([function(*item) for item in unstacked(batches)])


def vmap_where(
    live: Array, function: Callable[..., T], *batches: Any, otherwise: T | None = None, one_by_one: bool = False
) -> T:
    """`vmap(function)(*batches)`, of which only the `live` lanes are needed. The host skips the others, and gives them
    their part of `otherwise`, or else the result of a live one. Lanes that run `one_by_one` need the memory of one."""
    if not xp.on_host:
        return lax.map(lambda item: function(*item), batches) if one_by_one else jax.vmap(function)(*batches)
    found = {i: function(*item) for i, item in enumerate(unstacked(batches)) if live[i]}
    rest = [next(iter(found.values()))] * len(live) if otherwise is None or live.all() else unstacked(otherwise)
    return stacked([found.get(i, other) for i, other in enumerate(rest)])


def for_each(function: Callable[[Any], T], items: Any, at_once: int | None = None) -> T:
    """`lax.map` or, on the host, a Python loop."""
    return vmap(function)(items) if xp.on_host else lax.map(function, items, batch_size=at_once)


def scan(function: Callable[[T, Any], tuple[T, Any]], carry: T, items: Any) -> tuple[T, Any]:
    """`lax.scan` or, on the host, a Python loop."""
    if not xp.on_host:
        return loops.scan(function, carry, items)
    results = []
    for item in unstacked(items):
        carry, result = function(carry, item)
        results.append(result)
    return carry, stacked(results)


def in_turn(function: Callable[[T, Any], T], carry: T, items: list[Any], keeps_shapes: bool) -> T:
    """`reduce`. It is compiled once if the items are small and of one shape, and the carry `keeps_shapes`."""
    shapes = {(jax.tree.structure(item), *map(np.shape, jax.tree.leaves(item))) for item in items}
    if not xp.on_host and keeps_shapes and len(shapes) == 1 and sum(map(np.size, jax.tree.leaves(items))) <= 2**20:
        batch = jax.tree.map(lambda *parts: jnp.stack(parts), *items)
        return loops.scan(lambda carry, item: (function(carry, item), None), carry, batch)[0]
    return functools.reduce(function, items, carry)


def repeat(count: Any, body: Callable[[T], T], state: T) -> T:
    """`body`, applied `count` times."""
    return while_loop(lambda loop: loop[0] < count, lambda loop: (loop[0] + 1, body(loop[1])), (0, state))[1]


def first_true(cases: list[tuple[Any, Any]], otherwise: Any) -> Array:
    """The integer of the first case whose condition holds."""
    if xp.on_host:
        return np.int32(next((value for condition, value in cases if condition), otherwise))  # type: ignore[return-value]
    found = jnp.asarray(otherwise, jnp.int32)
    for condition, value in reversed(cases):
        found = jnp.where(condition, value, found)
    return found


def in_stages(count: int, stage: Callable[[Any, T], T], first: T) -> T:
    """`stage(i, state)` for each `i` in turn, compiled once. Outside `jit` the loop is Python's, so a stage may run the
    driver in chunks."""
    if not xp.on_host and compat.is_staging():
        return loops.fori_loop(count, lambda i, state: stage(i.astype(np.int32), state), first)
    for i in range(count):
        first = stage(np.int32(i), first)
    return first


def each_of_last_axis(function: Callable[..., T], batches: tuple[Any, ...], closed_over: Any) -> T:
    """`jax.vmap(function, -1, -1)(*batches)`, which also gets the index. In a concrete call it is a Python loop, so
    that each call of `function` is concrete too. Elsewhere the index is `None`."""
    if not is_concrete(batches, closed_over):
        return jax.vmap(lambda *items: function(*items, None), -1, -1)(*batches)
    batches = jax.device_get(batches)
    count = jax.tree.leaves(batches)[0].shape[-1]
    results = [function(*at_index(batches, (..., k)), k) for k in range(count)]
    return jax.device_put(jax.tree.map(lambda *parts: np.stack(parts, axis=-1), *results))


def elementwise_kernel(function: Callable[..., T], vectors: tuple[Any, ...], *arguments: Any) -> T:
    """`function(*vectors, *arguments)`, which needs JAX, as autodiff does. On the host the vectors are padded to a
    power of 4, so that a new length seldom compiles."""
    if not xp.on_host:
        return function(*vectors, *arguments)
    length = len(vectors[0])
    padding = power_of_four(max(length, 1024)) - length
    result = kernel(function)(*(np.pad(vector, (0, padding), "edge") for vector in vectors), *arguments)
    return jax.tree.map(lambda vector: vector[:length], result)


def refuse_gradient(value: T, message: str) -> T:
    """Return `value`, but raise `TypeError(message)` if it is being differentiated."""
    if not is_traced(value):
        return value

    def refuse(primals: Any, tangents: Any) -> Any:
        raise TypeError(message)

    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(refuse)
    return identity(value)
