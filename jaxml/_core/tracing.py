"""Helpers that make code behave the same eagerly and under `jit`, `vmap` and `grad`."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.typing import ArrayLike

from jaxml._core import compat

T = TypeVar("T")
Scalar: TypeAlias = ArrayLike


def static(**options: Any) -> Any:
    """Declare a field of a `pytree` class that is hashable metadata, not an array."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static,))
def pytree(cls: type[T]) -> type[T]:
    """Make `cls` an immutable dataclass that JAX can map over."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls))


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, compat.Tracer) for leaf in jax.tree.leaves(trees))


def select(condition: ArrayLike, if_true: T, if_false: T) -> T:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def zeros_from(function: Callable[..., T], *args: Any) -> T:
    """Zeros in the shape of `function(*args)`, which is not run."""
    return jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), jax.eval_shape(function, *args))


@custom_vmap
def any_lane(condition: Array) -> Array:
    """Whether `condition` holds anywhere, in any lane of any enclosing `vmap`.

    A mapped predicate turns `cond` into a select that pays for both branches, and makes a loop copy its whole
    state at every step. This one is never mapped, so branches stay branches.
    """
    return jnp.any(condition)


@any_lane.def_vmap
def _any_lane_mapped(size: int, mapped: list[bool], condition: Array) -> tuple[Array, bool]:
    return any_lane(condition), False


def when(condition: Array, compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` where `condition` holds, else `otherwise`; free unless some lane needs it."""
    return lax.cond(any_lane(condition), lambda: select(condition, compute(), otherwise), lambda: otherwise)


def refuse_gradient(value: T, message: str) -> T:
    """Return `value`, but raise `TypeError(message)` if it is being differentiated."""
    if not is_traced(value):
        return value

    def refuse(primals: Any, tangents: Any) -> Any:
        raise TypeError(message)

    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(refuse)
    return identity(value)
