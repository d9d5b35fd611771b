"""Turning what users hold into float arrays, on the host, in one pass."""

import contextlib
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._core.backend import platform
from jaxml._core.backend.linalg import largest_value
from jaxml._core.backend.namespace import aligned, is_traced, to_host
from jaxml._core.backend.programs import dispatch, kernel, suits_the_host
from jaxml._core.info import warn
from jaxml._core.inputs import frames, text
from jaxml._core.inputs.frames import Names
from jaxml._core.inputs.precision import warn_if_wiped_out
from jaxml._core.inputs.text import listed
from jaxml._core.rows.stream import StandIn

_CHUNK = 2**17


def is_sparse(data: Any) -> bool:
    scipy_sparse = sys.modules.get("scipy.sparse")
    return bool(scipy_sparse and scipy_sparse.issparse(data)) or "experimental.sparse" in type(data).__module__


def is_on_host(X: Any) -> bool:
    """Whether NumPy can read the concrete `X` with no transfer from an accelerator."""
    return not isinstance(X, jax.Array) or all(map(platform.is_cpu, X.devices()))


def is_real(dtype: Any) -> bool:
    return any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_))


def as_array(values: Any) -> Any:
    """A NumPy array, unless `values` are traced."""
    return jnp.asarray(values) if is_traced(values) else np.asarray(values)


def rows_at(X: Any, places: Any) -> Any:
    """`X[places]`, on the device if `X` is there."""
    return np.asarray(X)[places] if not is_traced(X, places) and is_on_host(X) else _gather(X, places)


@kernel
def _gather(X: jax.Array, places: jax.Array) -> jax.Array:
    return X[places]


def for_many_calls(X: Any) -> Any:
    """`X` on the accelerator, if each call would send it there as it is."""
    is_sent = isinstance(X, np.ndarray) and X.dtype.kind == "f" and not suits_the_host(X)
    return jax.device_put(X) if is_sent and X.dtype == float_dtype(X.dtype) else X


def as_table(X: Any) -> Any:
    """An array of any type. A list may mix text and numbers, and a JAX array stays where it is."""
    if isinstance(X, jax.Array):
        return X if is_traced(X) or not is_on_host(X) else np.asarray(X)
    return np.array(X, object) if isinstance(X, list | tuple) and not is_traced(X) else as_array(frames.plain(X))


def as_numbers(name: str, data: Any, wanted: Names = None) -> tuple[Any, Names]:
    """`data` as a NumPy or JAX array of real numbers, not copied if it is one, with its column names."""
    if is_sparse(data):
        raise TypeError(f"{name} is sparse, and this needs dense rows. Convert it with .todense().")
    if isinstance(data, StandIn):
        raise TypeError(f"{name} is {data!r}, and this needs a plain array in memory.")
    data, names = _of_frame(name, data, wanted) if frames.is_frame(data) else (frames.plain(data), None)
    if isinstance(data, list | tuple) and data and is_traced(data[0], data[-1]):
        data = jnp.asarray(data)
    elif not isinstance(data, jax.Array):
        try:
            data = np.asarray(data)
        except ValueError:
            raise ValueError(f"{name} has rows of different lengths.") from None
    if data.dtype.kind in "OUST":
        data = _from_objects(name, data)
    if data.dtype.kind == "m":
        data = _from_durations(name, data)
    if not is_real(data.dtype):
        raise TypeError(f"{name} must hold real numbers, not {data.dtype}.")
    return data, names


def _of_frame(name: str, frame: Any, wanted: Names) -> tuple[np.ndarray, Names]:
    """The columns of `frames.lined_up` as one array, with NaN for a null, and their names."""
    import narwhals.stable.v2 as nw

    table, names = frames.lined_up(name, frame, wanted)
    schema = list(table.schema.values())
    if schema and all(dtype == schema[0] and dtype.is_float() for dtype in schema):
        values = table.to_numpy()
        if values.dtype.kind == "f":
            return values, names
    values = np.empty(table.shape, order="F")
    for i, (title, dtype) in enumerate(zip(table.columns, schema, strict=True)):
        column = frames.series_values(table[:, i])
        if column.dtype.kind == "c" and not column.imag.any():
            column = column.real
        try:
            if not (dtype in (nw.Object, nw.Unknown) or frames.holds_numbers(table[:, i])):
                raise TypeError
            values[:, i] = as_numbers(f"{name} column {title!r}", column)[0]
        except (TypeError, ValueError):
            words = list(dict.fromkeys(value for value in column[:10_000].flat if isinstance(value, str)))
            kind = "text" if words else {"c": "complex", "m": "time", "M": "time"}.get(column.dtype.kind, "other")
            is_level = words or dtype in (nw.Categorical, nw.Enum)
            cure = f"Turn it into real numbers{', as features.encode does' * bool(is_level)}, or drop it."
            raise TypeError(
                f"{name} column {title!r} is not numeric: it holds {kind} values ({dtype}). "
                f"{text.likely_cause(title, words, len(column)) or cure}"
            ) from None
        if column.dtype.kind in "iu" and np.abs(values[:, i]).max(initial=0) >= 2**53:
            warn_if_wiped_out(name, column, np.float64, names=(title,))
    return values, names


def _from_durations(name: str, data: np.ndarray) -> np.ndarray:
    unit = np.datetime_data(data.dtype)[0]
    warn(
        f"{name} holds durations, which are read as counts of their unit, {unit!r}. A model does not keep the unit, so "
        "durations in another would give wrong results. Divide them by np.timedelta64(1, 's') first.",
        UserWarning,
    )
    return np.where(np.isnat(data), np.nan, data.astype(np.int64))


def _from_objects(name: str, data: np.ndarray) -> np.ndarray:
    if data.ndim == 0:
        raise TypeError(f"{name} must be an array, a list or a data frame, not {type(data.item()).__name__}.")
    kinds = set(map(type, data.flat)) if data.dtype == object else set()
    if kinds - {type(None)} == {np.timedelta64}:
        return data.astype("timedelta64")
    if unreal := [kind for kind in kinds if issubclass(kind, np.complexfloating | np.timedelta64 | np.datetime64)]:
        raise TypeError(f"{name} must hold real numbers, not {unreal[0].__name__}.")
    try:
        return data.astype(np.float64)
    except OverflowError:
        raise ValueError(f"{name} holds an integer that is too large for a float. Rescale it.") from None
    except (TypeError, ValueError):
        pass
    if data.dtype == object and (missing := np.vectorize(frames.is_missing, otypes=[bool])(data)).any():
        data = np.where(missing, np.nan, data)
        with contextlib.suppress(TypeError, ValueError):
            return data.astype(np.float64)
    for place, value in np.ndenumerate(data):
        try:
            float(value)
        except (TypeError, ValueError):
            column = f", column {place[-1]}" if data.ndim > 1 else ""
            kind = "text" if isinstance(value, str | bytes) else "a value that is not numeric"
            raise TypeError(
                f"{name} holds {kind} ({listed([value])}) in row {place[0]}{column}. Encode it as numbers, or drop it."
            ) from None
    raise TypeError(f"{name} must hold real numbers.")


def float_dtype(dtype: Any) -> np.dtype:
    """float32, unless x64 is on and `dtype` is not a narrower float."""
    narrow = jnp.issubdtype(dtype, jnp.floating) and np.dtype(dtype).itemsize <= 4
    return np.dtype(np.float32 if narrow else jax.dtypes.canonicalize_dtype(np.float64))


def as_float(X: Any, dtype: np.dtype, *, in_place: bool, length: int = 0) -> tuple[Any, bool]:
    """The concrete matrix `X` in `dtype`, and whether all of it is finite and within `largest_value`.

    `in_place` lets the result be `X` itself. A copy is padded with zeros to `length` rows.
    """
    limit = largest_value(dtype)
    if isinstance(X, jax.Array):
        with jax.ensure_compile_time_eval():
            X = X.astype(dtype)
            return X, bool(to_host(dispatch(_all_within, X, limit)))

    if in_place and X.dtype == dtype:
        return X, is_within(X, limit)
    # The CPU device adopts a buffer that starts on a 64-byte boundary, and copies any other slowly. So the one
    # copy is made here, where each chunk can be checked while it is in the cache.
    out = aligned((max(len(X), length), X.shape[1]), dtype)
    out[len(X) :] = 0
    size = max(1, _CHUNK // X.shape[1])
    within = True
    with np.errstate(over="ignore", invalid="ignore"):
        for start in range(0, len(X), size):
            chunk = out[start : min(start + size, len(X))]
            chunk[...] = X[start : start + size]
            within &= is_within(chunk, limit)
    return out, within


def is_within(X: np.ndarray, limit: float) -> bool:
    """Whether no value is NaN, or larger in size than `limit`."""
    X = X.T if X.flags.f_contiguous and X.size else X
    if X.dtype.kind == "f" and X.itemsize >= 4 and X.flags.c_contiguous and float(np.vdot(X, X)) ** 0.5 <= limit:
        return True  # the norm bounds every value, and takes a third of the time of the test below
    size = max(1, _CHUNK // X.shape[1])
    chunks = (X[start : start + size] for start in range(0, len(X), size))  # each stays in the cache for both tests
    return all(float(chunk.max()) <= limit and float(chunk.min()) >= -limit for chunk in chunks)


def _all_within(X: jax.Array, limit: float) -> jax.Array:
    # One sum carries NaN, infinity and overflow, at a fraction of the cost of comparing every value.
    return jnp.sum(jnp.abs(X)) <= limit


def describe_unusable(value: Any, dtype: np.dtype) -> tuple[str, str]:
    """What is wrong with a value that `as_float` objects to, and the cure."""
    if np.isnan(value):
        return "NaN (a missing value)", "Fill it in, drop the row, or give the row sample_weight 0."
    if np.isinf(value):
        return "infinity", "Replace it, drop the row, or give the row sample_weight 0."
    return f"{value:g}, too large to square in {dtype}", "Rescale the column."
