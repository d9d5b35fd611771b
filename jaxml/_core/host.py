"""One formula, run by NumPy in a concrete call and by JAX in a traced one.

XLA takes about 10 ms to compile each fused kernel, however few numbers it has. So a concrete fit compiles only its
passes over the rows and its large products. The rest runs in NumPy, from the same source: code that is written with
`xp` gets `numpy` inside `on_host`, and `jax.numpy` everywhere else.
"""

import contextlib
import contextvars
import enum
import functools
import math
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._core import compat, platform

T = TypeVar("T")

# A compiled program holds tens of memory maps, and Linux allows a process 65,530.
_MOST_PROGRAMS = 500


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
    """`tree` with NumPy arrays, which on a CPU copies nothing. Sharded ones, and large ones on a GPU, stay."""
    most = platform.current().largest_transfer

    def convert(leaf: Any) -> Any:
        stays = isinstance(leaf, jax.Array) and (leaf.size > most or not leaf.is_fully_replicated)
        return leaf if stays or not hasattr(leaf, "dtype") else np.asarray(leaf)

    return jax.tree.map(convert, tree)


def aligned(shape: tuple[int, ...], dtype: np.dtype, *, zeros: bool = False) -> np.ndarray:
    """A new array that the CPU device takes without a copy."""
    buffer = (np.zeros if zeros else np.empty)(math.prod(shape) + 64 // dtype.itemsize, dtype)
    skip = -buffer.ctypes.data % 64 // dtype.itemsize
    return buffer[skip : skip + math.prod(shape)].reshape(shape)


def to_device(tree: T, dtype: np.dtype) -> T:
    """A result of NumPy's as JAX arrays, undoing its promotions to float64 and int64."""
    kinds = {"f": dtype, "i": np.dtype(np.int32)}

    def convert(leaf: Any) -> Any:
        leaf = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
        return leaf.astype(kinds.get(leaf.dtype.kind, leaf.dtype), copy=False)

    with np.errstate(over="ignore"):
        return jax.device_put(jax.tree.map(convert, tree))


class Programs:
    """A jitted function for each shape. Past `_MOST_PROGRAMS`, the least recently used one is freed."""

    def __init__(self) -> None:
        self._jitted, self._lock = functools.lru_cache(_MOST_PROGRAMS)(_jitted), threading.Lock()

    def run(self, function: Callable[..., T], fixed: tuple[Any, ...], arguments: tuple[Any, ...]) -> T:
        """`function` of the `fixed` arguments where they are not `...`, and elsewhere of the traced `arguments`."""
        leaves, structure = jax.tree.flatten(arguments)
        shapes = structure, *(getattr(leaf, "shape", ()) for leaf in leaves)
        with self._lock:  # so that two threads share one program
            program = self._jitted(function, fixed, shapes)
        with standard_modes():
            return program(*arguments)

    def jit(self, function: Callable[..., T]) -> Callable[..., T]:
        return lambda *arguments: self.run(function, (...,) * len(arguments), arguments)


def _jitted(function: Callable[..., Any], fixed: tuple[Any, ...], shapes: Any) -> Callable[..., Any]:
    def program(*arguments: Any) -> Any:
        return function(*(given if own is ... else own for own, given in zip(fixed, arguments, strict=True)))

    program.__name__ = function.__name__
    return jax.jit(program)


_PROGRAMS = Programs()  # all of the package's, but for the loops of optimizers


def _is_static(value: Any) -> bool:
    if type(value) is tuple:
        return all(type(size) is int for size in value)
    return isinstance(value, int | str | types.FunctionType | np.dtype | enum.Enum)


def dispatch(function: Callable[..., T], *arguments: Any) -> T:
    """Run `function` compiled, without waiting for its result.

    Python's integers, booleans, strings and functions are static, as are shapes and dtypes. Pass a count that should
    not recompile as an `np.int32`.
    """
    fixed = tuple(value if _is_static(value) else ... for value in arguments)
    traced = tuple(value if own is ... else None for own, value in zip(fixed, arguments, strict=True))
    before, xp.on_host = xp.on_host, False
    try:
        return _PROGRAMS.run(function, fixed, traced)
    finally:
        xp.on_host = before


class _Decorator(Protocol):
    """The function that it gives takes NumPy's arrays as well as JAX's."""

    def __call__(self, function: Callable[..., T]) -> Callable[..., T]: ...


def compiled_unless(runs_on_host: Callable[[Any], bool]) -> _Decorator:
    """A decorator that compiles a function, as `dispatch` does. Inside `on_host` the function gives NumPy arrays, and
    is not compiled if `runs_on_host(arguments)`."""

    def decorate(function: Any) -> Any:
        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            if not xp.on_host:
                return dispatch(function, *arguments)
            return function(*arguments) if runs_on_host(arguments) else to_host(dispatch(function, *arguments))

        call.runs_on_host = runs_on_host  # type: ignore[attr-defined]
        return call

    return decorate


def _are_small(arguments: Any) -> bool:
    most = platform.current().update_on_host
    leaves = jax.tree.leaves(arguments)
    return all(not isinstance(leaf, jax.Array) and getattr(leaf, "size", 1) <= most for leaf in leaves)


def _are_on_host(arguments: Any) -> bool:
    return not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(arguments))


def _are_sharded(arguments: Any) -> bool:
    return any(isinstance(leaf, jax.Array) and not leaf.is_fully_replicated for leaf in jax.tree.leaves(arguments))


compiled = compiled_unless(lambda arguments: False)
compiled_if_large = compiled_unless(_are_small)
compiled_if_on_device = compiled_unless(_are_on_host)
compiled_if_traced = compiled_unless(lambda arguments: True)


def numpy_if_concrete(function: Callable[..., T]) -> Callable[..., T]:
    """Compile `function`, but run concrete arrays on a CPU through NumPy, so that a new shape compiles nothing."""

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if not (platform.current().shares_memory and is_concrete(arguments)) or _are_sharded(arguments):
            return dispatch(function, *arguments)
        with on_host():
            return jax.device_put(function(*to_host(arguments)))

    return call
