"""How rows are divided among devices, and what their processes tell each other."""

import contextlib
import dataclasses
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxml._core.backend import compat, platform

AXIS = "rows"
WHOLE = PartitionSpec()


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Shards:
    """Each device of `mesh` holds its `counts` of rows, in order, and is padded to the largest count."""

    mesh: Mesh
    counts: tuple[int, ...]
    axes: tuple[str, ...] = (AXIS,)

    @classmethod
    def of(cls, mesh: Mesh, own: int) -> "Shards":
        """Divide this process's `own` rows, and the other processes' theirs."""
        counts = []
        processes = [device.process_index for device in mesh.devices]
        for process, rows in zip(sorted(set(processes)), exchange(mesh, own), strict=True):
            devices = processes.count(process)
            counts += np.diff(np.minimum(np.arange(devices + 1) * -(-rows // devices), rows)).tolist()
        platform.require_countable(len(counts) * max(counts), "rows, with their padding", "Use fewer rows.")
        return cls(mesh, tuple(counts))

    @property
    def m(self) -> int:
        return sum(self.counts)

    @property
    def size(self) -> int:
        return max(*self.counts, 1)

    @property
    def by_row(self) -> PartitionSpec:
        return PartitionSpec(self.axes)

    @property
    def peers(self) -> Mesh | None:
        """The mesh whose processes each have rows of their own."""
        return self.mesh

    @property
    def own_counts(self) -> dict[Any, int]:
        here = jax.process_index()
        return {d: count for d, count in zip(self.mesh.devices, self.counts, strict=True) if d.process_index == here}

    @property
    def own_rows(self) -> int:
        return sum(self.own_counts.values())

    def agree(self, message: Any = None) -> list[Any]:
        """See `exchange`."""
        return [message] if self.peers is None else exchange(self.peers, message)

    def positions(self) -> Array:
        """Inside `map`: the place of each of this device's rows among the true ones; -1 for padding."""
        counts, device, places = jnp.asarray(self.counts), lax.axis_index(self.axes), jnp.arange(self.size)
        return jnp.where(places < counts[device], (jnp.cumsum(counts) - counts)[device] + places, -1).astype(jnp.int32)

    def real(self) -> Array:
        """Which places are not padding."""
        return self.map(lambda: self.positions() >= 0, (), self.by_row)()

    def places(self) -> np.ndarray:
        """Where the true rows are."""
        return np.flatnonzero(np.arange(self.size) < np.array(self.counts)[:, None]).astype(np.int32)

    def map(self, function: Callable[..., Any], given: Any, results: Any) -> Callable[..., Any]:
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=given, out_specs=results, axis_names=set(self.axes), check_vma=False
        )

    def spread(self, own: Any, convert: Callable[[np.ndarray], np.ndarray] = np.asarray) -> Array:
        """This process's rows as its part of one padded array. `convert` is applied to each device's."""
        shape = (len(self.counts) * self.size, *own.shape[1:])
        if isinstance(own, compat.Tracer):
            if self.mesh.is_multi_process:
                raise TypeError("With several processes, call jaxml.shard outside jit, vmap and grad.")
            padded = jnp.pad(own, [(0, shape[0] - len(own))] + [(0, 0)] * (own.ndim - 1))
            return lax.with_sharding_constraint(padded, NamedSharding(self.mesh, self.by_row))
        pieces, start = [], 0
        with jax.ensure_compile_time_eval():
            for device, count in self.own_counts.items():
                piece, start = convert(own[start : start + count]), start + count
                padding = [(0, self.size - count)] + [(0, 0)] * (own.ndim - 1)
                pieces.append(jax.device_put(np.pad(piece, padding) if count < self.size else piece, device))
            return jax.make_array_from_single_device_arrays(shape, NamedSharding(self.mesh, self.by_row), pieces)

    def own(self, array: Array, axis: int = 0) -> np.ndarray:
        """The inverse of `spread`, for a concrete array whose rows lie along `axis`."""
        wanted = NamedSharding(self.mesh, PartitionSpec(*[None] * axis, AXIS))
        with jax.ensure_compile_time_eval():
            array = array if array.sharding.is_equivalent_to(wanted, array.ndim) else jax.device_put(array, wanted)
        pieces = {piece.device: np.asarray(piece.data) for piece in array.addressable_shards}
        before = (slice(None),) * axis
        return np.concatenate([pieces[device][*before, :count] for device, count in self.own_counts.items()], axis)

    def unpadded(self, array: Array, axis: int) -> Array:
        """Results for this process's rows, from those for all places."""
        if not isinstance(array, compat.Tracer):
            return jnp.asarray(self.own(array, axis))
        if self.mesh.is_multi_process:
            raise TypeError("Each process gets the results for its own rows, so make this call outside jit and vmap.")
        return lax.slice_in_dim(array, 0, self.m, axis=axis)


class Shardable:
    """Data of a model's own kind that `jaxml.shard` takes. It has a length, and `_shards` once it is sharded."""

    _shards: Shards | None

    def _sharded(self, shards: Shards) -> Any:
        raise NotImplementedError


def as_mesh(mesh: Any) -> Mesh:
    """All the devices of `mesh`, whatever its axes, in a row and by process."""
    if mesh is not None and not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, such as jax.make_mesh((4,), ('rows',)), not {mesh!r}.")
    devices = sorted(jax.devices() if mesh is None else mesh.devices.flat, key=lambda device: device.process_index)
    processes = {device.process_index for device in devices}
    if processes != {jax.process_index()} and len(processes) < jax.process_count():
        raise ValueError("mesh must have devices of every process, or of this process alone.")
    return Mesh(np.array(devices), (AXIS,))


def within(mesh: Mesh) -> contextlib.AbstractContextManager[Any]:
    """Set aside a mesh that the user has set, whose axes are not those of the shards."""
    if jax.sharding.get_abstract_mesh().empty:
        return contextlib.nullcontext()
    if compat.is_staging():
        return jax.sharding.use_abstract_mesh(mesh.abstract_mesh)
    return compat.set_mesh(None)


def exchange(mesh: Mesh, message: Any) -> list[Any]:
    """The `message` of each process, in their order. If one is an exception, every process raises it."""
    if not mesh.is_multi_process:
        return [message]
    sent = np.frombuffer(pickle.dumps(message), np.uint8)
    with compat.eval_context():
        sizes = _from_each_process(mesh, np.array([len(sent)], np.int32))
        received = _from_each_process(mesh, np.pad(sent, (0, max(256, 2 ** int(sizes.max()).bit_length()) - len(sent))))
    messages = [pickle.loads(row.tobytes()) for row in received]
    for process, error in enumerate(messages):
        if isinstance(error, Exception) and not isinstance(message, Exception):
            error = type(error)(f"In process {process}: {error}")
            error.is_known = True  # type: ignore[attr-defined]
            raise error
    return messages


def _from_each_process(mesh: Mesh, own: np.ndarray) -> np.ndarray:
    """JAX's `process_allgather` needs as many devices in every process."""
    copies = jax.make_array_from_callback(
        (mesh.size, len(own)), NamedSharding(mesh, PartitionSpec(AXIS)), lambda _: own[None]
    )
    _, first = np.unique([device.process_index for device in mesh.devices], return_index=True)
    return np.asarray(jax.device_put(copies, NamedSharding(mesh, WHOLE)))[first]


@contextlib.contextmanager
def all_or_none(mesh: Mesh | None) -> Iterator[None]:
    """Checks of each process's own rows. If they fail in one, the others raise too, instead of waiting for it."""
    if mesh is None:
        yield
        return
    try:
        yield
    except (TypeError, ValueError) as error:
        if not getattr(error, "is_known", False):
            exchange(mesh, (TypeError if isinstance(error, TypeError) else ValueError)(str(error)))
        raise
    exchange(mesh, None)


def is_shared(tree: Any) -> bool:
    """Whether several processes hold the concrete arrays of `tree`, and so must all run the same programs."""
    return any(isinstance(leaf, jax.Array) and not leaf.is_fully_addressable for leaf in jax.tree.leaves(tree))


def local(tree: Any) -> Any:
    """`tree`, with each array that lies on several devices as a plain one of this process."""

    def plain(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array) or isinstance(leaf, compat.Tracer) or not leaf.committed:
            return leaf
        with jax.ensure_compile_time_eval():
            if not (leaf.is_fully_addressable or leaf.is_fully_replicated):
                leaf = jax.device_put(leaf, NamedSharding(leaf.sharding.mesh, WHOLE))  # type: ignore[attr-defined]
            return jnp.asarray(np.asarray(leaf))

    return jax.tree.map(plain, tree)
