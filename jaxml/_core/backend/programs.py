"""The two decorators, `compiled` and `kernel`, and the cache of the programs that they compile."""

import enum
import functools
import threading
import types
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from jaxml._core.backend import platform
from jaxml._core.backend.namespace import is_concrete, on_host, standard_modes, to_host, xp

T = TypeVar("T")

# A compiled program holds tens of memory maps, and Linux allows a process 65,530.
_MOST_PROGRAMS = 500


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


def compiled(function: Callable[..., T]) -> Callable[..., T]:
    """Compile `function` as `dispatch` does, unless the call is on the host. It is there inside `on_host`, and if its
    arguments are concrete and either on a CPU or small, so that a new shape compiles nothing."""

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if xp.on_host:
            return function(*arguments)
        if not suits_the_host(arguments):
            return dispatch(function, *arguments)
        with on_host():
            return jax.device_put(function(*to_host(arguments)))

    return call


def kernel(function: Callable[..., T], work: int | None = None) -> Callable[..., T]:
    """Compile `function` as `dispatch` does, on the host too, where it gives NumPy arrays. There NumPy runs it if a
    `work` is given that does not repay compiling. `Rows` estimates the work of a kernel that it is given for a pass."""

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if not xp.on_host:
            return dispatch(function, *arguments)
        is_large = work is None or platform.repays_compiling(work)
        return to_host(dispatch(function, *arguments)) if is_large else function(*arguments)

    call.uncompiled = function  # type: ignore[attr-defined]
    return call


def suits_the_host(arguments: Any) -> bool:
    """Whether NumPy can take them: they are concrete, and none is sharded, large on an accelerator, or `Rows` that were
    placed on the device."""
    device = platform.current()

    def suits(node: Any) -> bool:
        if isinstance(node, jax.Array | np.ndarray):
            return getattr(node, "is_fully_replicated", True) and (device.shares_memory or node.size <= device.small)
        return getattr(node, "is_on_host", True)

    nodes = jax.tree.leaves(arguments, lambda node: hasattr(type(node), "is_on_host"))
    return is_concrete(arguments) and all(map(suits, nodes))
