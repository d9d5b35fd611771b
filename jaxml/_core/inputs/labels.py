"""Labels and ids. They stay on the host, and compiled code sees their indices."""

import datetime
import functools
import numbers
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxml._core.backend import compat
from jaxml._core.backend.control import refuse_gradient
from jaxml._core.backend.namespace import is_traced, xp
from jaxml._core.backend.programs import compiled, kernel
from jaxml._core.info import warn
from jaxml._core.inputs import frames
from jaxml._core.inputs.text import listed

MOST_CLASSES = 10**7


class Labels:
    """Distinct values of any type, hashable so that a pytree can carry them as metadata. They are sorted, as `find`
    needs, but for the levels of an ordered category in an encoder."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values = np.array(values, values.dtype if values.dtype.isnative else values.dtype.newbyteorder())
        self.values.setflags(write=False)
        self._identity = values.dtype.str, tuple(values) if values.dtype == object else values.tobytes()

    def __len__(self) -> int:
        return len(self.values)

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Labels) and self._identity == other._identity

    def __reduce__(self) -> tuple[Any, ...]:
        return Labels, (self.values,)

    def __repr__(self) -> str:
        return f"[{listed(self.values)}]"

    @functools.cached_property
    def places(self) -> dict[Any, int]:
        return {value: place for place, value in enumerate(self.values.tolist())}

    def for_jax(self) -> np.ndarray | None:
        """The values in a dtype of JAX's, if that holds them exactly."""
        if self.values.dtype.kind not in "biuf":
            return None
        with np.errstate(over="ignore"):
            narrowed = self.values.astype(jax.dtypes.canonicalize_dtype(self.values.dtype))
        return narrowed if np.array_equal(narrowed, self.values) else None

    def decode(self, index: Array, *, blank_float: float = np.nan) -> Any:
        """The values at `index`: a JAX array if JAX can hold them, else a NumPy one.

        An index of -1 gives a blank: `blank_float`, empty text, NaT, `None`, or for integers -1. Where -1 is a value or
        cannot be held, it is the extreme of the type. Booleans have no spare value, and give `False`.
        """

        def table(values: np.ndarray) -> np.ndarray:
            kind = values.dtype.kind
            blank = {"U": "", "S": b"", "O": None, "M": "NaT", "m": "NaT", "b": False, "f": blank_float}.get(kind, -1)
            if kind == "u" or (kind == "i" and -1 in values):
                ends = np.iinfo(values.dtype)
                first, second = (ends.max, ends.min) if kind == "u" else (ends.min, ends.max)
                blank = second if first in values else first
            return np.append(values, np.array([blank], values.dtype))

        values = self.for_jax()
        if values is not None:
            return _take(table(values), index)
        if is_traced(index):
            raise TypeError(
                f"JAX cannot hold the labels {self}, so they cannot be returned under jit or vmap. "
                "Make this call outside them. For a classifier, predict_proba works anywhere."
            )
        return table(self.values)[np.asarray(index)]

    def find(self, name: str, values: Any) -> tuple[Any, Any]:
        """The index of each of `values`, and whether it was found; where not, the index is still in range."""
        if is_traced(values):
            known = self.for_jax()
            if known is None:
                raise TypeError(f"{name} is traced, so it cannot be matched with the labels {self}.")
            values = refuse_gradient(values, f"{name} holds labels, which have no gradient.")
            is_range = values.dtype.kind in "iub" and np.array_equal(known, np.arange(len(known)))
            return _find_in_range(values, len(known)) if is_range else _find_traced(known, values)
        check_same_kind(name, values, self.values)
        known, values = comparable(self.values, values)
        index = np.minimum(np.searchsorted(known, values), len(self) - 1)
        return index.astype(np.int32), known[index] == values


@compiled
def _take(values: Any, index: Array) -> Array:
    return xp.take(values, index)


def comparable(*vectors: np.ndarray) -> tuple[np.ndarray, ...]:
    """`vectors` in types that NumPy compares exactly. It would take a mix of uint64 and int64 to float64."""
    if all(v.dtype.kind in "iu" for v in vectors) and np.result_type(*vectors).kind == "f":
        common = np.uint64 if all(v.min(initial=0) >= 0 for v in vectors) else object
        return tuple(v.astype(common) for v in vectors)
    if (times := {v.dtype.kind for v in vectors} & {"M", "m"}) and any(v.dtype == object for v in vectors):
        return tuple(np.array(list(map(_in_utc, v)), f"{min(times)}8[us]") if v.dtype == object else v for v in vectors)
    return vectors


def _in_utc(time: Any) -> Any:
    """As Polars and Arrow give a time with a zone to NumPy."""
    return time.astimezone(datetime.UTC).replace(tzinfo=None) if getattr(time, "tzinfo", None) else time


@kernel
def _find_in_range(values: Array, count: int) -> tuple[Array, Array]:
    values = values.astype(jnp.promote_types(values.dtype, jnp.int32) if values.dtype.itemsize < 4 else values.dtype)
    index = jnp.clip(values, 0, count - 1)
    return index.astype(jnp.int32), index == values


@kernel
def _find_traced(known: Array, values: Array) -> tuple[Array, Array]:
    method = "compare_all" if len(known) <= 32 else "scan"
    common = jnp.result_type(known, values, jnp.int8)
    known, values = known.astype(common), values.astype(common)
    index = jnp.minimum(jnp.searchsorted(known, values, method=method), len(known) - 1)
    return index.astype(jnp.int32), known[index] == values


def check_same_kind(name: str, values: Any, expected: Any) -> None:
    """Refuse text in place of numbers and the like, since `"196"` and `196` would silently never match."""
    if values.size and expected.size and (given := _kind(values)) != (wanted := _kind(expected)):
        raise TypeError(f"{name} is of the wrong type: it holds {given}, but is matched with {wanted}. Convert it.")


def _kind(values: Any) -> str:
    if values.dtype != object:
        return {"U": "text", "S": "bytes", "M": "dates", "m": "durations"}.get(values.dtype.kind, "numbers")
    first = values.flat[0]
    kinds = {datetime.date: "dates", datetime.timedelta: "durations", numbers.Number: "numbers"}
    return next((name for kind, name in kinds.items() if isinstance(first, kind)), f"{type(first).__name__} objects")


def exact(values: Any) -> np.ndarray:
    """`np.asarray`, except that the large integers of a list are not rounded to floats."""
    array = np.asarray(values)
    if isinstance(values, list | tuple) and array.dtype.kind == "f" and (np.abs(array) >= 2**53).any():
        items = np.asarray(values, object)
        whole = [isinstance(item, int | np.integer) for item in items.flat]
        if any(whole):
            return items.astype(np.uint64) if all(whole) and items.min() >= 0 else items
    return array


def as_vector(name: str, values: Any) -> Any:
    """`[m]` or `[m, 1]` values of any type as a `[m]` NumPy array, or a tracer."""
    if frames.is_frame(values):
        table = frames.lined_up(name, values)[0]
        values = frames.series_values(table[:, 0]) if table.shape[1] == 1 else np.broadcast_to(0, table.shape)
    if not isinstance(values, compat.Tracer):
        given, values = values, exact(frames.plain(values))
        if isinstance(given, list | tuple) and values.dtype.kind == "U":
            values = np.asarray(given, dtype=object)  # NumPy would turn a NaN among strings into "nan"
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim != 1:
        cure = " For one-hot labels, take argmax(axis=1)." if values.ndim == 2 else ""
        raise ValueError(f"{name} must have shape [m] or [m, 1], not {list(values.shape)}.{cure}")
    return values


def split_missing(name: str, values: np.ndarray, *, allow_all: bool = False) -> tuple[np.ndarray, np.ndarray | None]:
    """`values` in a plain dtype, a present value standing in for each missing one, and where those are."""
    if values.dtype.kind == "c":
        raise TypeError(f"{name} must hold labels, not complex numbers.")
    if values.dtype.kind in "biuUS":
        return values, None
    if values.dtype.kind in "OT":
        values = values.astype(object)
        missing = np.fromiter(map(frames.is_missing, values), bool, len(values))
    else:
        missing = ~np.isfinite(values)
    if missing.any():
        if missing.all():
            if allow_all:
                return np.zeros(len(values)), missing
            raise ValueError(f"{name} holds only NaN or missing values.")
        values = np.where(missing, values[np.argmin(missing)], values)
    if values.dtype == object and len(values):
        kinds = set(map(type, values))
        if len({issubclass(kind, str) for kind in kinds}) > 1:
            names = " and ".join(sorted(kind.__name__ for kind in kinds))
            raise TypeError(f"{name} mixes values of type {names}. Convert them to one type.")
        if kinds & {tuple, list}:
            raise TypeError(f"{name} holds tuples or lists. Join each into one string or number.")
        values = exact(values.tolist())
    if values.dtype.kind == "f" and np.abs(values).max(initial=0) >= 2 ** (np.finfo(values.dtype).nmant + 1):
        warn(
            f"{name} holds labels or ids as {values.dtype}, and some are so large that neighbours may have merged. "
            "Read them as integers or text; pandas makes floats of an integer column with gaps.",
            UserWarning,
        )
    return values, missing if missing.any() else None


def complete(name: str, values: np.ndarray) -> np.ndarray:
    """`values` in a plain dtype, none of them missing."""
    values, missing = split_missing(name, values)
    if missing is not None:
        raise ValueError(f"{name} holds NaN or a missing value in row {np.argmax(missing)}. Drop that row.")
    return values


def distinct(values: np.ndarray) -> tuple[Labels, np.ndarray]:
    """The distinct values, and the index of each value among them."""
    if values.dtype.kind in "biu" and len(values) and values.min() >= 0 and values.max() < len(values):
        small = values.astype(np.intp, copy=False)  # counting is ten times faster than sorting
        present = np.bincount(small) > 0
        return Labels(np.flatnonzero(present).astype(values.dtype)), (np.cumsum(present, dtype=np.int32) - 1)[small]
    found, index = np.unique(values, return_inverse=True)
    return Labels(found), index.astype(np.int32)


def as_classes(classes: Any, name: str = "classes", *, in_order: bool = False) -> Labels:
    """The `classes` argument, a count or the labels. `in_order` says that the result depends on their order."""
    if is_traced(classes):
        raise TypeError(f"{name} fixes a shape, so it cannot be traced. Close over it or make it static.")
    if isinstance(classes, str | bytes) or not np.iterable(classes):
        if isinstance(classes, bool) or not hasattr(classes, "__index__") or np.asarray(classes).dtype.kind in "fb":
            raise TypeError(f"{name} must be a count or the labels, not {classes!r}.")
        classes = range(operator.index(classes))  # type: ignore[arg-type]
    if isinstance(classes, range) and classes[MOST_CLASSES:]:
        raise ValueError(f"{name} goes up to {max(classes.start, classes.stop):,}, and the limit is {MOST_CLASSES:,}.")
    if isinstance(classes, range):
        classes = np.arange(classes.start, classes.stop, classes.step)
    values = complete(name, as_vector(name, sorted(classes) if isinstance(classes, set | frozenset) else classes))
    labels, index = distinct(values)
    if len(labels) < len(values):
        raise ValueError(f"{name} holds a label twice.")
    if in_order and (np.diff(index) < 0).any():
        warn(
            f"{name} is [{listed(values)}], but classes are always taken in sorted order, {labels}: that is the order "
            f"of all columns and rows, and the last is the positive class. Pass classes= sorted, and arrays to match.",
            UserWarning,
        )
    return labels
