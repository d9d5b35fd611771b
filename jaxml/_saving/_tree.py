"""A model as JSON that refers to named arrays, and back. Only the types of `_core.saved` are ever built."""

import dataclasses
import datetime
import decimal
import json
import uuid
from typing import Any

import jax
import numpy as np

from jaxml._core.inputs.labels import Labels
from jaxml._core.saved import BY_NAME

Tensors = dict[str, np.ndarray]

# Names and labels that are written as text: the type, its text, and the way back. A datetime is a date, so it is first.
_AS_TEXT: dict[str, tuple[type, Any, Any]] = {
    "float": (float, float.hex, float.fromhex),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "decimal": (decimal.Decimal, str, decimal.Decimal),
    "uuid": (uuid.UUID, str, uuid.UUID),
}


def _fields(kind: type) -> dict[str, str]:
    """The name in a file of each field of a dataclass or a NamedTuple."""
    names = getattr(kind, "_fields", None) or [field.name for field in dataclasses.fields(kind)]
    return {name: name.lstrip("_") for name in names}


def described(value: Any, path: str, tensors: Tensors) -> Any:
    """`value` as JSON. Its arrays go into `tensors`, under names that start with `path`."""

    def inner(part: Any, name: Any) -> Any:
        return described(part, f"{path}.{name}".lstrip("."), tensors)

    if type(value) is str:  # of which there may be a million
        return value
    if isinstance(value, jax.Array | np.ndarray):
        tensors[path] = np.asarray(value, order="C")
        return {"array": path}
    if isinstance(value, Labels):
        if value.values.dtype == object:
            items = [_scalar(item.item() if isinstance(item, np.generic) else item, path) for item in value.values]
            tensors[path] = np.frombuffer(json.dumps(items, separators=(",", ":")).encode(), np.uint8)
            return {"objects": path}  # not in the header, which safetensors limits to 100 MB
        tensors[path] = np.frombuffer(value.values.tobytes(), np.uint8)
        return {"labels": path, "dtype": value.values.dtype.str}
    for name, known in BY_NAME.items():
        if value is known:
            return {"function": name}
        if type(value) is known:
            return {
                "type": name,
                "fields": {new: inner(getattr(value, old), new) for old, new in _fields(known).items()},
            }
    if type(value) is tuple:
        return [inner(item, place) for place, item in enumerate(value)]
    return _scalar(value.item() if isinstance(value, np.generic) else value, path)


def _scalar(value: Any, path: str) -> Any:
    if value is None or type(value) in (bool, int, str):
        return value
    for name, (kind, to_text, from_text) in _AS_TEXT.items():
        if isinstance(value, kind) and (from_text(to_text(value)) == value or value != value):
            return {name: to_text(value)}
    if "kernel" in path:
        raise TypeError("A model with a callable kernel cannot be saved, since a file holds no code. Use kernel='rbf'.")
    if path.endswith("family"):
        raise TypeError("A model with your own loss cannot be saved, since a file holds no code. Save its params.")
    if callable(value) or callable(getattr(value, "transform", None)):
        raise TypeError(f"The model cannot be saved, since {path} is the function {value!r}, and a file holds no code.")
    raise TypeError(f"The model cannot be saved: {path} is {value!r}, a {type(value).__name__}. Use text or numbers.")


def rebuilt(node: Any, tensors: Tensors) -> Any:
    """The inverse of `described`, with NumPy arrays."""
    match node:
        case None | bool() | int() | str():
            return node
        case list():
            return tuple(rebuilt(item, tensors) for item in node)
        case {"array": name}:
            return tensors[name]
        case {"labels": name, "dtype": dtype}:
            return Labels(np.frombuffer(tensors[name].tobytes(), np.dtype(dtype)))
        case {"objects": items}:
            items = items if isinstance(items, list) else json.loads(tensors[items].tobytes())  # a list in version 1
            return Labels(np.fromiter(rebuilt(items, tensors), object))
        case {"function": name}:
            return BY_NAME[name]
        case {"type": name, "fields": fields}:
            kind = BY_NAME[name]
            # A field that an earlier version lacked takes its default.
            return kind(**{old: rebuilt(fields[new], tensors) for old, new in _fields(kind).items() if new in fields})
    ((kind, text),) = node.items()
    return _AS_TEXT[kind][2](text)
