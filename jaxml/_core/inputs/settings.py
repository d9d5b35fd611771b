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

from jaxml._core.backend import compat, platform
from jaxml._core.backend.linalg import nan_unless
from jaxml._core.backend.namespace import in_numpy, is_traced
from jaxml._core.backend.programs import compiled, kernel
from jaxml._core.inputs import arrays
from jaxml._core.rows import sampling


def number(name: str, value: Any, dtype: Any, *, low: float = 0.0, high: float = math.inf) -> Any:
    """A scalar in `[low, high]` whose value never recompiles anything. A traced one outside becomes NaN."""
    array = value if isinstance(value, compat.Tracer) else np.asarray(value)
    if not arrays.is_real(array.dtype):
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


def per_column(name: str, value: Any, n: int, dtype: Any, *, any_size: bool = False) -> Any:
    """A `number`, or `n` of them. With `any_size` they may be negative or infinite."""
    array = arrays.as_array(value)
    if array.ndim == 0 and not any_size:
        return number(name, value, dtype)
    if not arrays.is_real(array.dtype):
        raise TypeError(f"{name} must be a number, or one for each column, not {value!r}.")
    if array.shape not in ((), (n,)):
        raise ValueError(
            f"{name} must be one number, or one for each of the {n:,} columns, not shape {list(array.shape)}. "
            "To try many, use jax.vmap."
        )
    low, high = (-math.inf, math.inf) if any_size else (0.0, float(jnp.finfo(dtype).max))
    if is_traced(array):
        return _nan_outside(array.astype(dtype), low, high)
    if not (inside := (array >= low) & (array <= high)).all():
        raise ValueError(
            f"{name} must be {'a number' if any_size else 'finite and at least 0'}, not {array[~inside][0]}."
        )
    with np.errstate(over="ignore"):
        return array.astype(dtype)


def bounds(lower: Any, upper: Any, names: Any) -> tuple[Any, Any]:
    """Two results of `per_column`, which must leave each column some value. Traced ones that do not become NaN."""
    is_empty = ~(lower <= upper) | (lower == np.inf) | (upper == -np.inf)
    if is_traced(is_empty):
        return nan_unless(~is_empty.any(), (lower, upper))
    if is_empty.any():
        column = int(np.argmax(is_empty))
        raise ValueError(f"bounds leave no value for X column {names[column] if names else column!r}.")
    return lower, upper


def own_number(name: str, value: Any, **limits: float) -> Any:
    """A `number` that is given before the dtype of the fit is known."""
    return number(name, value, jnp.result_type(value, float) if is_traced(value) else float, **limits)


def readable(value: Any) -> float | None:
    """For a message: `value`, if it is one concrete number."""
    return None if value is None or is_traced(value) or np.ndim(value) else float(value)


def refuse(is_wrong: Callable[..., Any], message: str, *values: Any) -> None:
    """Raise `ValueError(message)` if the `values` can be read, and `is_wrong` of them anywhere."""
    if not is_traced(values) and np.any(in_numpy(is_wrong, *values)):
        raise ValueError(message)


def unless_zero(value: Any) -> Any:
    """`None` for a concrete 0, so that what it would rule out is never compiled."""
    return value if is_traced(value) or value != 0 else None


def require_concrete(message: str, *values: Any) -> None:
    if is_traced(values):
        raise TypeError(message)


def positive(name: str, value: Any, dtype: Any) -> Any:
    """A `number` above 0."""
    if not is_traced(value) and number(name, value, dtype) == 0:
        raise ValueError(f"{name} must be above 0, not {value}.")
    return number(name, value, dtype, low=float(jnp.finfo(dtype).tiny))


@kernel
def _nan_outside(value: Array, low: float, high: float) -> Array:
    return jnp.where((value >= low) & (value <= high), value, jnp.nan)


def count(name: str, value: Any, *, least: int = 1, most: float = math.inf, traced: bool = False) -> Any:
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
    if whole > most:
        raise ValueError(f"{name} is {whole:,}, and the limit is {most:,}.")
    return whole


def restarts(value: Any, numbers: int, dtype: np.dtype) -> int:
    """A count of starts that run side by side, each of which holds `numbers`."""
    restarts = count("restarts", value, most=10**6)
    platform.require_memory(restarts * numbers * dtype.itemsize, f"A fit with restarts={restarts:,}", "Use fewer.")
    return restarts


def draws(m: Any, n: int, cost: Array) -> int:
    """How many rows of `n` columns to sample, from each model of the batch that has `cost`."""
    m = count("m", m, least=0, most=platform.MOST_COUNTED // n)
    size = 8 * m * n * cost.size * cost.dtype.itemsize
    platform.require_memory(size, f"A sample of m={m:,} rows", "Draw fewer at a time.")
    return m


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


def as_seed(key: Any) -> Any:
    """Two 32-bit words for `sampling`, from an integer seed or from a JAX key of any style and generator."""
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", ())
    if dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key) and shape == ():
        key = jax.random.key_data(key)
        dtype, shape = key.dtype, key.shape
    if dtype == np.uint32 and shape in ((1,), (2,), (4,)):
        return key if shape == (2,) else _two_words(key)
    if not (isinstance(key, int) or (dtype is not None and jnp.issubdtype(dtype, jnp.integer) and shape == ())):
        raise TypeError(f"key must be one JAX key or an integer seed, not {key!r}. To try many, use jax.vmap.")
    if is_traced(key):
        return _halves(key)
    if not -(2**63) <= int(key) < 2**64:
        raise ValueError(f"key must fit in 64 bits, and {key} does not.")
    return np.array(divmod(int(key) % 2**64, 2**32), np.uint32)


@compiled
def _two_words(words: Array) -> Array:
    return sampling.fold_in(words, 0)


@kernel
def _halves(seed: Array) -> Array:
    seed = seed.astype(np.dtype(f"{seed.dtype.kind}{max(seed.dtype.itemsize, 4)}"))
    return jnp.stack([(seed >> 16 >> 16).astype(np.uint32), seed.astype(np.uint32)])


def parameter(name: str, value: Any, dtype: Any, *shapes: tuple[int | str, ...]) -> Any:
    """A finite array with one of `shapes`, in which a string stands for any size but 0."""
    array = jnp.asarray(value) if is_traced(value) else value
    array = array if isinstance(array, jax.Array) else np.asarray(array)
    if not arrays.is_real(array.dtype):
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


def shaped_like(name: str, value: Any, own: Any) -> Any:
    """`value` as a `parameter`, or as tuples of them, in the structure, shapes and dtype of `own`."""
    if own is None or value is None:
        if own is not value:
            raise ValueError(f"{name} must {'' if own is None else 'not '}be None, as in model.params.")
        return None
    if not isinstance(own, tuple):
        return parameter(name, value, own.dtype, own.shape)
    if hasattr(own, "_fields"):
        parts = zip(own._fields, fields(name, value, type(own)), own, strict=True)
        return type(own)(*(shaped_like(f"{name}: {field}", part, like) for field, part, like in parts))
    if not isinstance(value, tuple | list) or len(value) != len(own):
        raise TypeError(f"{name} must be a tuple of {len(own)} arrays, as in model.params.")
    return tuple(shaped_like(name, part, like) for part, like in zip(value, own, strict=True))


def like(given: Any, result: Any) -> Any:
    """`result` in the kind of tuple that the caller used for `given`, as `jax.grad` would return it."""
    structure = jax.tree.structure(given, lambda a: a is not given and isinstance(a, list))
    return jax.tree.unflatten(structure, jax.tree.leaves(result))
