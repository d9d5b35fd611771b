"""The decorators of the models whose concrete fits run on `Blocks`. Linear models use those of `backend.programs`."""

import functools
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import jax

from jaxml._core.backend import platform
from jaxml._core.backend.namespace import to_host, xp
from jaxml._core.backend.programs import dispatch

T = TypeVar("T")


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


compiled_if_large = compiled_unless(_are_small)
compiled_if_on_device = compiled_unless(_are_on_host)
compiled_if_traced = compiled_unless(lambda arguments: True)
