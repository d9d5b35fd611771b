"""One formula, run by NumPy in a concrete call and by JAX in a traced one.

XLA takes about 10 ms to compile each fused kernel, however few numbers it has. So a concrete fit compiles only its
passes over the rows and its large products. The rest runs in NumPy, from the same source: code that is written with
`xp` gets `numpy` inside `on_host`, and `jax.numpy` everywhere else.
"""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._core import compat, hardware

F = TypeVar("F", bound=Callable[..., Any])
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

    Inside, reach JAX through the decorators below. A plain `jax.jit` would trace its function with NumPy.
    """
    before, xp.on_host = xp.on_host, enabled
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        xp.on_host = before


def to_host(tree: T) -> T:
    """`tree` with NumPy arrays, which on a CPU copies nothing. Sharded ones, and large ones on a GPU, stay."""
    most = hardware.platform().largest_transfer

    def convert(leaf: Any) -> Any:
        stays = isinstance(leaf, jax.Array) and (leaf.size > most or not leaf.is_fully_replicated)
        return leaf if stays or not hasattr(leaf, "dtype") else np.asarray(leaf)

    return jax.tree.map(convert, tree)


def aligned(shape: tuple[int, ...], dtype: np.dtype, *, zeros: bool = False) -> np.ndarray:
    """A new array that the CPU device takes without a copy."""
    buffer = (np.zeros if zeros else np.empty)(math.prod(shape) + 64 // dtype.itemsize, dtype)
    skip = -buffer.ctypes.data % 64 // dtype.itemsize
    return buffer[skip : skip + math.prod(shape)].reshape(shape)


def dispatch(program: Callable[..., T], *arguments: Any) -> T:
    """Start a `compiled` function, without waiting for its result."""
    before, xp.on_host = xp.on_host, False
    try:
        return program(*arguments)
    finally:
        xp.on_host = before


def compiled_unless(runs_on_host: Callable[[Any], bool]) -> Callable[..., Any]:
    """A decorator that is `jax.jit`, with `static=` for `static_argnums`. Inside `on_host` the function gives NumPy
    arrays, and is not compiled if `runs_on_host(arguments)`."""

    def decorate(function: Any = None, *, static: tuple[int, ...] = ()) -> Any:
        if function is None:
            return functools.partial(decorate, static=static)
        program = jax.jit(function, static_argnums=static)

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            if not xp.on_host:
                return program(*arguments)
            return function(*arguments) if runs_on_host(arguments) else to_host(dispatch(program, *arguments))

        call.runs_on_host = runs_on_host  # type: ignore[attr-defined]
        return call

    return decorate


def _are_small(arguments: Any) -> bool:
    # Past this size NumPy's BLAS starts threads, which then spin and take the cores from XLA's.
    return all(
        not isinstance(leaf, jax.Array) and getattr(leaf, "size", 1) <= 160**2 for leaf in jax.tree.leaves(arguments)
    )


def _are_on_host(arguments: Any) -> bool:
    return not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(arguments))


compiled = compiled_unless(lambda arguments: False)
compiled_if_large = compiled_unless(_are_small)
compiled_if_on_device = compiled_unless(_are_on_host)
compiled_if_traced = compiled_unless(lambda arguments: True)


def numpy_if_concrete(function: F) -> F:
    """`jax.jit`, but concrete arrays on a CPU go through NumPy, so that a new shape compiles nothing."""
    program = jax.jit(function)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if not (hardware.platform().shares_memory and is_concrete(arguments)):
            return program(*arguments)
        with on_host():
            return jax.device_put(function(*jax.tree.map(np.asarray, arguments)))

    return cast(F, call)
