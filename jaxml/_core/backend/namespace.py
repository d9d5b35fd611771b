"""One formula, run by NumPy in a concrete call on a CPU and by JAX in any other.

XLA takes 10 to 20 ms to compile each fused kernel, however few numbers it has. So a concrete fit runs its loop and its
updates in NumPy, from the same source: code that is written with `xp` gets `numpy` inside `on_host`, and `jax.numpy`
everywhere else.
"""

import contextlib
import contextvars
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._core.backend import compat

T = TypeVar("T")


class _Namespace(threading.local):
    on_host = False

    def __getattr__(self, name: str) -> Any:
        return getattr(np if self.on_host else jnp, name)


xp = _Namespace()


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, compat.Tracer) for leaf in jax.tree.leaves(trees))


def is_concrete(*trees: Any) -> bool:
    """Whether a call with these arguments runs now, on values that it can read."""
    return not is_traced(*trees) and not compat.is_staging()


@contextlib.contextmanager
def on_host(enabled: bool = True) -> Iterator[None]:
    """Make `xp` NumPy, which here follows JAX in giving NaN and infinity without a warning.

    Inside, reach JAX through the decorators of `programs`. A plain `jax.jit` would trace its function with NumPy.
    """
    before, xp.on_host = xp.on_host, enabled
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        xp.on_host = before


@contextlib.contextmanager
def with_value(variable: contextvars.ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextlib.contextmanager
def standard_modes() -> Iterator[None]:
    """JAX's default modes, whatever the caller has set. The formulas here are NumPy's too, so they broadcast and mix
    types as NumPy does, and a fit sends its settings to the device."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"), jax.transfer_guard("allow"):
        yield


def to_host(tree: T) -> T:
    """`tree` with NumPy arrays, which on a CPU copies nothing. Sharded ones stay."""

    def convert(leaf: Any) -> Any:
        is_sharded = isinstance(leaf, jax.Array) and not leaf.is_fully_replicated
        return leaf if is_sharded or not hasattr(leaf, "dtype") else np.asarray(leaf)

    return jax.tree.map(convert, tree)


def in_numpy(function: Callable[..., T], *arguments: Any) -> T:
    """A formula that is written with `xp`, of NumPy arrays in their own precision. JAX takes it if one is traced."""
    if is_traced(arguments):
        with on_host(False):
            return function(*arguments)
    with on_host():
        return function(*to_host(arguments))


def aligned(shape: tuple[int, ...], dtype: np.dtype, *, zeros: bool = False) -> np.ndarray:
    """A new array that the CPU device takes without a copy."""
    buffer = (np.zeros if zeros else np.empty)(math.prod(shape) + 64 // dtype.itemsize, dtype)
    skip = -buffer.ctypes.data % 64 // dtype.itemsize
    return buffer[skip : skip + math.prod(shape)].reshape(shape)


def is_aligned(array: Any) -> bool:
    return array.flags.c_contiguous and array.ctypes.data % 64 == 0


def for_kernels(array: Any) -> Any:
    """`array`, where compiled calls from the host read it with no copy."""
    if not xp.on_host or is_aligned(array):
        return array
    copy = aligned(array.shape, array.dtype)
    copy[...] = array
    return copy


def to_device(tree: T, dtype: np.dtype) -> T:
    """A result of NumPy's as JAX arrays, undoing its promotions to float64 and int64."""
    kinds = {"f": dtype, "i": np.dtype(np.int32)}

    def convert(leaf: Any) -> Any:
        leaf = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
        return leaf.astype(kinds.get(leaf.dtype.kind, leaf.dtype), copy=False)

    with np.errstate(over="ignore"):
        return tree if is_traced(tree) else jax.device_put(jax.tree.map(convert, tree))
