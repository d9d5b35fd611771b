"""Calls whose arrays the user has placed on a mesh of their own, with `Explicit` or `Auto` axes.

Such a call runs with every axis `Auto`, so that no operation needs to be told the sharding of its result. Its rows
become `MeshShards`, and its results go back onto the user's mesh.
"""

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxml._core.backend import compat
from jaxml._core.backend.namespace import is_traced, with_value
from jaxml._core.info import warn
from jaxml._core.rows.shards import WHOLE, Shards, local


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class MeshShards(Shards):
    """Rows that are divided along some `axes` of the user's mesh, `given`. Every process sees all of them."""

    given: Any = None

    @property
    def peers(self) -> None:
        return None

    @property
    def own_counts(self) -> dict[Any, int]:
        return {None: self.m}

    def spread(self, own: Any, convert: Callable[[np.ndarray], np.ndarray] = np.asarray) -> Array:
        # An array that `jit` closes over names its devices, which jax 0.10 would not otherwise know.
        mesh = mesh_of(own) if mesh_of(own) and not isinstance(own, compat.Tracer) else self.mesh
        own = own if isinstance(own, jax.Array) else convert(own)
        if padding := len(self.counts) * self.size - len(own):
            own = (jnp if isinstance(own, jax.Array) else np).pad(own, [(0, padding)] + [(0, 0)] * (own.ndim - 1))
        sharding = NamedSharding(mesh, self.by_row)
        if is_traced(own) or compat.is_staging():
            return lax.with_sharding_constraint(own, sharding)
        if isinstance(own, jax.Array):
            return jax.device_put(own, sharding)
        # `device_put` would compare the processes' copies, which needs as many devices in each.
        return jax.make_array_from_callback(own.shape, sharding, own.__getitem__)

    def real(self) -> Array:
        return self.spread(jnp.ones(self.m, bool))

    def own(self, array: Array, axis: int = 0) -> np.ndarray:
        return np.asarray(local(array))[*[slice(None)] * axis, : self.m]

    def unpadded(self, array: Array, axis: int) -> Array:
        return array if array.shape[axis] == self.m else lax.slice_in_dim(array, 0, self.m, axis=axis)


class Placement(NamedTuple):
    """Where a call's arrays are.

    Attributes:
        mesh: the user's. It is abstract under `jit`.
        spec: that of the rows' array, or `None` if it is not known, as on `Auto` axes under `jit`.
        axes: those along which the rows are summed.
    """

    mesh: Any
    spec: tuple[Any, ...] | None
    axes: tuple[str, ...]

    @property
    def auto(self) -> Any:
        abstract = self.mesh.abstract_mesh.update_axis_types(dict.fromkeys(self.mesh.explicit_axes, AxisType.Auto))
        return Mesh(self.mesh.devices, abstract.axis_names, abstract.axis_types) if self.has_devices else abstract

    @property
    def has_devices(self) -> bool:
        return isinstance(self.mesh, Mesh)

    def shards(self, m: int) -> MeshShards:
        devices = math.prod(self.mesh.shape[axis] for axis in self.axes)
        counts = np.diff(np.minimum(np.arange(devices + 1) * -(-m // devices), m))
        return MeshShards(self.auto, tuple(counts.tolist()), self.axes, self.mesh)

    def refuse(self, fault: str, cure: str, error: type[Exception] = TypeError) -> None:
        """On `Auto` axes, moving data is up to the library, so there it only warns."""
        if self.spec is not None and set(_axes_in(self.spec)) & set(self.mesh.explicit_axes):
            raise error(f"{fault}. {cure}")
        if self.spec is not None:
            warn(f"{fault}, so it is moved between devices. {cure}", UserWarning)


_CURRENT: contextvars.ContextVar[Placement | None] = contextvars.ContextVar("placement", default=None)


def current() -> Placement | None:
    return _CURRENT.get()


def mesh_of(leaf: Any) -> Any:
    """The mesh in the type of an array, or `None`."""
    if isinstance(leaf, compat.Tracer):
        mesh = jax.typeof(leaf).sharding.mesh
    elif isinstance(leaf, jax.Array) and isinstance(leaf.sharding, NamedSharding):
        mesh = leaf.sharding.mesh
    else:
        return None
    return mesh if mesh.explicit_axes or mesh.auto_axes else None


def shards_for(*columns: Any) -> MeshShards | None:
    """How the call's rows are divided, if they are, and one of `columns` is on its mesh."""
    placement = _CURRENT.get()
    if placement is None or not placement.axes or not any(map(mesh_of, columns)) or not columns[0].shape[0]:
        return None
    return placement.shards(columns[0].shape[0])


def require_whole(name: str, job: str) -> None:
    if (placement := _CURRENT.get()) is not None and placement.axes:
        placement.refuse(
            f"{name} is sharded by rows, and {job} needs all of them on one device",
            f"Replicate it first, as with jax.reshard({name}, P()), or pass a NumPy array.",
        )


def placement_of(leaves: list[Any], rows: list[Any], has_columns: bool) -> Placement | None:
    """For a call with these `leaves`, of which `rows` have a row for each row. `None` if it is on no mesh."""
    arrays = [leaf for leaf in (*rows, *leaves) if mesh_of(leaf)]
    context = jax.sharding.get_abstract_mesh()
    if not (arrays or context.explicit_axes or context.auto_axes):
        return None
    if compat.is_staging():
        mesh = (mesh_of(arrays[0]) if context.empty else context).abstract_mesh
    else:
        mesh = compat.underlying(arrays[0])[0].sharding.mesh if arrays else jax.sharding.get_mesh()  # type: ignore
    specs = [_spec_of(array) for array in rows if mesh_of(array)]
    if None in specs:
        # The rows are taken to be sharded, unless `vmap` has one array of them for each task.
        are_tasks = any(compat.underlying(array)[1] for array in rows if mesh_of(array))
        return Placement(mesh, None, () if are_tasks or mesh.manual_axes else mesh.axis_names)
    spec = max(specs, key=lambda spec: len(_axes_in(spec)), default=())
    placement = Placement(mesh, spec, () if mesh.manual_axes else _axes_in(spec))
    if has_columns and spec and any(mesh.shape[axis] > 1 for axis in _axes_in(spec[-1:])):
        cure = "Shard it by rows alone, as with jax.reshard(X, P('data', None))."
        placement.refuse("X is sharded by columns", cure, ValueError)
    return placement


def _spec_of(array: Array) -> Any:
    value, mapped = compat.underlying(array)
    if isinstance(value, compat.Tracer):
        sharding = jax.typeof(array).sharding
        return _padded(sharding.spec, array.ndim) if sharding.mesh.explicit_axes else None
    spec = list(_padded(value.sharding.spec, value.ndim))
    for axis in reversed(mapped):
        del spec[axis]
    return tuple(spec)


def _padded(spec: PartitionSpec, ndim: int) -> tuple[Any, ...]:
    return *spec, *[None] * (ndim - len(spec))


def _axes_in(spec: Any) -> tuple[str, ...]:
    return tuple(jax.tree.leaves(tuple(spec)))


@contextlib.contextmanager
def entered(placement: Placement, is_concrete: bool) -> Iterator[None]:
    """Around the call. A concrete one runs on no mesh, as any other does, but for its passes over the rows."""
    if placement.has_devices:
        context: Any = compat.set_mesh(None if is_concrete else placement.auto)
    else:
        context = jax.sharding.use_abstract_mesh(placement.auto)
    with context, with_value(_CURRENT, placement):
        yield


def taken(placement: Placement, leaf: Any, is_rows: bool) -> Any:
    """An argument, inside `entered`."""
    if not mesh_of(leaf):
        return leaf
    if isinstance(leaf, compat.Tracer):
        return jax.reshard(leaf, WHOLE) if mesh_of(leaf).explicit_axes else leaf  # which only changes its type
    if not (is_rows and placement.axes):
        return local(leaf)
    own = Placement(leaf.sharding.mesh, None, ())
    with jax.ensure_compile_time_eval():
        return jax.device_put(leaf, NamedSharding(own.auto, leaf.sharding.spec))


def given_back(placement: Placement, leaf: Any, spec: tuple[Any, ...] | None) -> Any:
    """A result, after `entered`. `spec` is for its first axes, if it has a row for each row."""
    if not isinstance(leaf, jax.Array):
        return leaf
    if not isinstance(leaf, compat.Tracer):
        if not _axes_in(spec or ()) or not placement.has_devices:
            return local(leaf)
        return jax.device_put(leaf, NamedSharding(placement.mesh, PartitionSpec(*spec)))  # type: ignore[misc]
    if not placement.mesh.explicit_axes:
        return leaf
    explicit = set(placement.mesh.explicit_axes)
    spec = tuple(tuple(axis for axis in _axes_in([entry]) if axis in explicit) or None for entry in spec or ())
    with compat.set_mesh(placement.mesh) if placement.has_devices else jax.sharding.use_abstract_mesh(placement.mesh):
        return jax.reshard(leaf, PartitionSpec(*spec))
