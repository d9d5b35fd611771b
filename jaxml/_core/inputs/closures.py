"""A user's function as a static argument of a compiled program, with the traced values that it closes over."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxml._core.backend import compat
from jaxml._core.backend.namespace import is_traced


def fingerprint(traced: Any) -> tuple[Any, ...] | None:
    """What a function computes, so that it compiles anew once a variable that it reads has changed. `None` if it
    closes over a tracer."""
    if is_traced(traced.consts):
        return None
    return str(traced), *(np.asarray(a).tobytes() for a in traced.consts)


@dataclasses.dataclass(frozen=True)
class _Elementwise:
    """A function of numbers, applied to arrays of them. It is the function itself, or else a jaxpr that takes its
    constants last."""

    function: Any
    count: int
    fingerprint: tuple[Any, ...] | None

    def __call__(self, *arguments: Array) -> Array:
        arrays, numbers = arguments[: self.count], arguments[self.count :]

        def one(*values: Array) -> Array:
            result = (
                self.function(*values) if self.fingerprint else compat.eval_jaxpr(self.function, numbers, *values)[0]
            )
            return jnp.asarray(result, arrays[0].dtype)

        return jax.vmap(one)(*(jnp.ravel(a) for a in arrays)).reshape(arrays[0].shape)


def closed_over(name: str, function: Callable[..., Any], count: int, dtype: Any) -> tuple[Any, tuple[Array, ...]]:
    """For a `function` of `count` numbers: the same for arrays, and the further arguments that it then takes."""
    if not callable(function):
        raise TypeError(f"{name} must be a function, not {function!r}.")
    try:
        traced = jax.make_jaxpr(lambda *values: function(*values))(*[jax.ShapeDtypeStruct((), dtype)] * count)
    except jax.errors.JAXTypeError as error:
        raise TypeError(f"{name} is compiled, so it must be written with jax.numpy, and jnp.where for if.") from error
    if [a.shape for a in traced.out_avals] != [()]:
        raise ValueError(f"{name} is of one row, so it must give one number.")
    if (identity := fingerprint(traced)) is None:
        return _Elementwise(traced.jaxpr, count, None), tuple(traced.consts)
    return _Elementwise(function, count, identity), ()
