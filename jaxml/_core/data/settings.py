"""Checks of the arguments that are not data: numbers, choices, keys and parameters."""

import inspect
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxml._core import compat
from jaxml._core.host import compiled
from jaxml._core.tracing import is_traced


def _is_real(dtype: Any) -> bool:
    return any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_))


def number(name: str, value: Any, dtype: Any, *, low: float = 0.0, high: float = math.inf) -> Any:
    """A scalar in `[low, high]` whose value never recompiles anything. A traced one outside becomes NaN."""
    array = value if isinstance(value, compat.Tracer) else np.asarray(value)
    if not _is_real(array.dtype):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if array.ndim:
        raise ValueError(f"{name} must be one number, not shape {array.shape}. To try many, use jax.vmap.")
    largest = min(high, float(jnp.finfo(dtype).max))
    if is_traced(array):
        return _nan_outside(array.astype(dtype), low, largest)
    if not low <= float(array) <= largest:
        limits = f"from {low:g} to {high:g}" if high < math.inf else f"finite and at least {low:g}"
        raise ValueError(f"{name} must be {limits}, not {value}.")
    return array.astype(dtype)


def positive(name: str, value: Any, dtype: Any) -> Any:
    """A `number` above 0."""
    if not is_traced(value) and number(name, value, dtype) == 0:
        raise ValueError(f"{name} must be above 0, not {value}.")
    return number(name, value, dtype, low=float(jnp.finfo(dtype).tiny))


@compiled
def _nan_outside(value: Array, low: float, high: float) -> Array:
    return jnp.where((value >= low) & (value <= high), value, jnp.nan)


def count(name: str, value: Any, *, least: int = 1, traced: bool = False) -> Any:
    """A whole number. It must be concrete unless `traced` is set, since it fixes a shape."""
    if isinstance(value, compat.Tracer):
        if not traced:
            raise TypeError(f"{name} fixes a shape, so it cannot be traced. Close over it or make it static.")
        if value.ndim or not jnp.issubdtype(value.dtype, jnp.integer):
            raise TypeError(f"{name} must be a whole number, not {value.dtype}{list(value.shape)}.")
        return value.astype(jnp.int32)
    try:
        whole = operator.index(None if isinstance(value, bool) else value)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {value!r}.") from None
    if whole < least:
        raise ValueError(f"{name} must be at least {least}, not {whole}.")
    return whole


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be a concrete True or False, not {value!r}.")
    return bool(value)


def choice(name: str, value: Any, options: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}.")
    return value


def takes(function: Callable[..., Any], keyword: str) -> bool:
    """Whether a user's `function` can be given `keyword`."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # one of NumPy's, written in C
        return False
    return keyword in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def _as_key(key: Any) -> Array:
    """A typed key from a key of either style or an integer seed."""
    dtype = getattr(key, "dtype", None)
    if dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key) and key.shape == ():
        return key
    if dtype == jnp.uint32 and key.shape == (2,):
        return jax.random.wrap_key_data(jnp.asarray(key))
    if isinstance(key, int) or (dtype is not None and jnp.issubdtype(dtype, jnp.integer) and key.shape == ()):
        return jax.random.key(key)
    raise TypeError(f"key must be one JAX key or an integer seed, not {key!r}. To try many, use jax.vmap.")


def as_seed(key: Any) -> Any:
    """The data of a JAX key or of an integer seed, for `sampling`."""
    small = isinstance(key, int | np.integer) and 0 <= key < 2**31
    return np.array([0, key], np.uint32) if small else jax.random.key_data(_as_key(key))


def parameter(name: str, value: Any, dtype: Any, *shapes: tuple[int | str, ...]) -> Any:
    """A finite array with one of `shapes`, in which a string stands for any size but 0."""
    array = jnp.asarray(value) if is_traced(value) else value
    array = array if isinstance(array, jax.Array) else np.asarray(array)
    if not _is_real(array.dtype):
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}.")

    def matches(shape: tuple[int | str, ...]) -> bool:
        pairs = zip(shape, array.shape, strict=False)
        return len(shape) == array.ndim and all(b > 0 if isinstance(a, str) else a == b for a, b in pairs)

    if not any(matches(shape) for shape in shapes):
        wanted = " or ".join(f"[{', '.join(map(str, shape))}]" for shape in shapes)
        raise ValueError(f"{name} must have shape {wanted} for this data, not {list(array.shape)}.")
    if not is_traced(array) and not np.isfinite(np.asarray(array)).all():
        raise ValueError(f"{name} holds NaN or infinity.")
    # A NumPy array is copied, since the caller may change it while a model holds it.
    return array.astype(dtype) if is_traced(array) or array.dtype == dtype else np.array(array, dtype)


def fields(name: str, value: Any, kind: type) -> Any:
    """`value`, a tuple in the order of the NamedTuple `kind`, as a `kind`."""
    names, optional = kind._fields, len(kind._field_defaults)  # type: ignore[attr-defined]
    if not isinstance(value, tuple | list) or not len(names) - optional <= len(value) <= len(names):
        raise TypeError(f"{name} must be a tuple ({', '.join(names)}), such as model.params.")
    return kind(*value)


def like(given: Any, result: Any) -> Any:
    """`result` in the kind of tuple that the caller used for `given`, as `jax.grad` would return it."""
    structure = jax.tree.structure(given, lambda a: a is not given and isinstance(a, list))
    return jax.tree.unflatten(structure, jax.tree.leaves(result))
