"""`jaxml.shard`, and the stand-ins that it gives."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxml._core.backend import platform
from jaxml._core.backend.control import pytree, static
from jaxml._core.backend.namespace import is_traced, standard_modes
from jaxml._core.inputs import arrays, meshes
from jaxml._core.inputs.frames import Names, is_frame, plain
from jaxml._core.inputs.labels import Labels, as_vector, comparable, distinct, split_missing
from jaxml._core.inputs.precision import warn_if_wiped_out
from jaxml._core.inputs.text import listed
from jaxml._core.rows.shards import AXIS, Shardable, Shards, all_or_none, as_mesh, within
from jaxml._core.rows.stream import StandIn


@pytree
class Sharded(StandIn):
    """Stands in for `X`, `y` or weights.

    Text and dates are indices into `_labels`, -1 if missing. One column of numbers may be labels or ids, so if `_array`
    rounds them, `_bytes` has them exactly, in the `_given` dtype.
    """

    _array: Array
    _shards: Shards = static()
    _names: Names = static()
    _labels: Labels | None = static(default=None)
    _usable: bool = static(default=False)  # whether the values are known to be finite and in range
    _bytes: Array | None = None
    _given: np.dtype | None = static(default=None)

    @property
    def mesh(self) -> jax.sharding.Mesh:
        return self._shards.mesh

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the rows of all processes together."""
        return self._shards.m, *self._array.shape[1:]

    @property
    def ndim(self) -> int:
        return self._array.ndim

    @property
    def dtype(self) -> np.dtype:
        return self._array.dtype

    def __len__(self) -> int:
        return self._shards.m

    def __repr__(self) -> str:
        return f"Sharded(rows={len(self):,}, devices={len(self._shards.counts)})"

    def _with_columns(self, order: list[int], names: Names) -> "Sharded":
        return dataclasses.replace(self, _array=self._array[:, np.array(order)], _names=names, _bytes=None)

    def _own(self) -> Any:
        """This process's rows on the host or, if traced, the whole padded array."""
        if is_traced(self._array):
            return self._array
        if self._bytes is not None and self._given is not None:
            return self._shards.own(self._bytes).view(self._given).reshape(-1, *self.shape[1:])
        own = self._shards.own(self._array)
        if self._labels is None:
            return own
        return np.ma.masked_array(self._labels.values[own], own < 0) if (own < 0).any() else self._labels.values[own]


def shard(*arrays: Any, mesh: Any = None) -> Any:
    """Divide the rows of `X`, `y`, weights or `cofi.Ratings` among devices, for a fit, a cost or a model's methods.

    It gives a stand-in for each array: a tuple of them, or for one array the stand-in itself. `mesh` defaults to all
    devices. With several processes, each passes its own rows, and all make the same calls in the same order.

    >>> import jaxml
    >>> X, y = jaxml.shard([[0.0], [1.0], [2.0]], [1.0, 3.0, 5.0])
    >>> round(float(jaxml.linear.fit(X, y).coef[0]), 3)
    2.0
    """
    on_device = [a for a in arrays if isinstance(a, jax.Array)]
    placement = meshes.placement_of(on_device, [], False) if is_traced(on_device) else None
    if placement is not None and placement.mesh.axis_names != (AXIS,):
        # A traced array cannot leave its mesh.
        placement = placement._replace(axes=placement.mesh.axis_names)
        with standard_modes(), meshes.entered(placement, False):
            return _stand_ins([meshes.taken(placement, array, False) for array in arrays], placement.shards)
    mesh = as_mesh(mesh)
    with standard_modes(), within(mesh), all_or_none(None if is_traced(on_device) else mesh):
        return _stand_ins(arrays, functools.partial(Shards.of, mesh))


def on_mesh(X: Any) -> Any:
    """The stand-in for an `X` whose rows the user has sharded. Any other is given back."""
    if getattr(X, "ndim", 0) != 2 or not isinstance(X, jax.Array) or not (shards := meshes.shards_for(X)):
        return X
    X = arrays.as_numbers("X", X)[0]
    X, usable = (X, False) if is_traced(X) else arrays.as_float(X, arrays.float_dtype(X.dtype), in_place=True)
    return Sharded(shards.spread(X), shards, None, _usable=usable)


def _stand_ins(arrays: Any, divide: Callable[[int], Shards]) -> Any:
    given = [_opened(f"Array {i + 1} of jaxml.shard", array) for i, array in enumerate(arrays)]
    lengths = [len(array) for array, _ in given if array is not None]
    if not lengths:
        raise TypeError("jaxml.shard needs at least one array.")
    if len(set(lengths)) > 1:
        raise ValueError(f"The arrays of jaxml.shard have {listed(lengths)} rows. The lengths must match.")
    shards = divide(lengths[0])
    results = tuple(_stand_in(f"Array {i + 1} of jaxml.shard", *pair, shards) for i, pair in enumerate(given))
    return results[0] if len(results) == 1 else results


def _opened(name: str, data: Any) -> tuple[Any, Names]:
    """An array of numbers with the names of its columns, or a column of any type."""
    if data is None or isinstance(data, Shardable):
        return data, None
    if isinstance(data, jax.Array) and not is_traced(data) and not data.is_fully_addressable:
        raise TypeError(f"{name} lies on several processes. Each must pass its own rows.")
    data = plain(data)
    try:
        if arrays.is_sparse(data) or isinstance(data, StandIn) or np.ndim(data) != 1:
            values, names = arrays.as_numbers(name, data)
            if values.ndim != 2:
                raise ValueError(f"{name} must have shape [m, n] or [m], not {list(values.shape)}.")
            return arrays.as_array(values), names
    except TypeError:
        if not (is_frame(data) or isinstance(data, np.ndarray | list)) or np.shape(data)[1:] != (1,):
            raise
    return as_vector(name, data), None


def _stand_in(name: str, values: Any, names: Names, shards: Shards) -> Any:
    if values is None or isinstance(values, Shardable):
        return None if values is None else values._sharded(shards)
    if is_traced(values):
        return Sharded(shards.spread(values), shards, names)
    missing = None
    if values.dtype.kind not in "biuf" and values.ndim == 1:
        values, missing = split_missing(name, values, allow_all=True)
        if missing is not None and values.dtype.kind in "biuf" and np.abs(values).max() < 2**53:
            values, missing = np.where(missing, np.nan, values), None

    is_column = values.shape[1:] in ((), (1,))
    if is_column and (missing is not None or values.dtype.kind not in "biufV"):
        kind = "labels"
    else:
        whole = is_column and values.dtype.kind in "biu"
        kind = "whole" if whole and values.min(initial=0) >= -(2**31) and values.max(initial=0) < 2**31 else "real"
    # The type is that of the processes that have rows.
    reports = shards.agree((values.shape[1:], names, (kind, values.dtype) if len(values) else None))
    if any(report[:2] != reports[0][:2] for report in reports):
        raise ValueError(f"{name} must have the same columns, in the same order, in every process.")
    kinds, dtypes = zip(*[report[2] for report in reports if report[2]] or [(kind, values.dtype)], strict=True)

    if "labels" in kinds:
        labels = all_labels(name, distinct(values if missing is None else values[~missing])[0], shards)
        index = labels.find(name, values)[0] if len(values) else np.zeros(0, np.int32)
        return Sharded(shards.spread(index if missing is None else np.where(missing, -1, index)), shards, None, labels)
    given = np.result_type(*dtypes)
    if "real" not in kinds:
        return Sharded(shards.spread(values.astype(jax.dtypes.canonicalize_dtype(given))), shards, names)
    result = _real(name, values, names, arrays.float_dtype(given), shards)
    if not is_column or given == result.dtype:
        return result
    bits = values.astype(given).reshape(-1, 1).view(np.uint8)
    return dataclasses.replace(result, _bytes=shards.spread(bits), _given=given)


def _real(name: str, values: np.ndarray, names: Names, dtype: np.dtype, shards: Shards) -> Sharded:
    columns = values.shape[1] if values.ndim == 2 else 1
    if not columns:
        raise ValueError(f"{name} has no columns.")
    pieces = len(shards.own_counts) if platform.current().shares_memory else 1
    size = pieces * shards.size * columns * dtype.itemsize
    platform.require_memory(size, f"{name}, of {len(values):,} rows,", "Use more devices, or jaxml.stream.")
    usable = []

    def convert(piece: np.ndarray) -> np.ndarray:
        converted, fine = arrays.as_float(piece.reshape(len(piece), columns), dtype, in_place=False)
        usable.append(fine)
        return converted.reshape(piece.shape)

    array = shards.spread(values, convert)
    if values.ndim == 2:
        warn_if_wiped_out("X", values, dtype, names=names)
    return Sharded(array, shards, names, _usable=all(shards.agree(all(usable))))


def all_labels(name: str, own: Labels, shards: Shards) -> Labels:
    """The labels that any process has."""
    each = [values for values in shards.agree(own.values) if len(values)] or [own.values]
    if len({values.dtype.kind in "US" for values in each}) > 1:
        raise TypeError(f"{name} holds text in one process and numbers in another. Convert them to one type.")
    return Labels(functools.reduce(lambda a, b: np.union1d(*comparable(a, b)), each))
