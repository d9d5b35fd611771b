"""The wrappers of public calls. They set aside the caller's modes and mesh, and take the rows in any form."""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterator, ValuesView
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._core.backend import compat, platform
from jaxml._core.backend.namespace import is_concrete, is_traced, standard_modes
from jaxml._core.backend.programs import compiled
from jaxml._core.inputs import frames, meshes
from jaxml._core.inputs.keywords import names_our_keywords
from jaxml._core.inputs.sharded import Sharded
from jaxml._core.rows.shards import Shardable, local, within
from jaxml._core.rows.stream import Reader, Stream

F = TypeVar("F", bound=Callable[..., Any])

_ROWS = "X", "x", "Z", "codes", "ratings", "y_true", "y_pred"  # the arguments whose sharding is that of the call


class _Takes(NamedTuple):
    """What a function does with rows on a mesh.

    Attributes:
        whole: it needs them in one memory.
        keeps: its result starts with this slice of the axes of its rows, after those of a batch of models.
    """

    whole: bool = False
    keeps: slice | None = None


def on_any_rows(function: F) -> F:
    """Mark a public function that takes rows in memory, on a mesh, or from `jaxml.stream` or `jaxml.shard`.

    A read that fails is raised as itself, not as the JAX error that carried it out of compiled code. A result from
    sharded rows is brought to this process, so that it is used like any other.
    """
    return _public(function, _Takes())


def on_whole_rows(function: F) -> F:
    """Mark a public function that says so if its rows are sharded."""
    return _public(function, _Takes(whole=True))


def on_each_row(function: F) -> F:
    """Mark a public function whose result has the leading axes of `X [..., n]`, and their sharding."""
    return _public(function, _Takes(keeps=slice(-1)))


def on_each_value(function: F) -> F:
    """Mark a public function whose result has the shape of `x`, and its sharding."""
    return _public(function, _Takes(keeps=slice(None)))


def method_of_rows(method: F) -> F:
    """`on_each_row`, for a model's method that is written for `[m, n]`."""

    @functools.wraps(method)
    def call(self: Any, X: Any, *arguments: Any, **keywords: Any) -> Any:
        def of_table(table: Any) -> Any:
            return method(self, table, *arguments, **keywords)

        shape, depth = _shape_of(X), len(getattr(self, "batch_shape", ()))
        is_symbolic = any(map(jax.export.is_symbolic_dim, shape))
        if not shape or (len(shape) == 2 and not is_symbolic) or (len(shape) == 1 and shape != (self._columns,)):
            return of_table(X)  # a vector that is no row gets the error that says to reshape it
        if not isinstance(X, jax.Array):
            X = np.array(X, object) if isinstance(X, list | tuple) else X
        table = reshaped(X, (math.prod(shape[:-1]), shape[-1]))
        if is_symbolic:  # blocks need a number of rows, and `vmap` does not
            result = jax.vmap(lambda row: of_table(row[None]), out_axes=depth)(table).squeeze(depth + 1)
        else:
            result = of_table(table)
        return reshaped(result, (*result.shape[:depth], *shape[:-1], *result.shape[depth + 1 :]))

    return on_each_row(cast(F, call))


def on_batches(function: F) -> F:
    """`on_any_rows`, for a loss `function(params, X, ...)` that is written for `[m, n]`. `X` may then be `[..., n]`,
    with the same leading axes on `y`, `sample_weight` and `offset`."""
    names = list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        given = dict(zip(names, arguments, strict=False)) | keywords
        *leading, n = _shape_of(given.get("X")) or (0, 0)
        if len(leading) == 1 or not (leading or _is_one_row(given.get(names[0]), n, given)):
            return function(*arguments, **keywords)

        def by_row(name: str, values: Any) -> Any:
            if name not in ("X", "y", "sample_weight", "offset") or values is None:
                return values
            values = values if isinstance(values, jax.Array) else (jnp if is_traced(values) else np).asarray(values)
            if values.shape == (math.prod(leading),) and name != "X":
                return values
            if values.shape[: len(leading)] != tuple(leading):
                raise ValueError(
                    f"X has shape {[*leading, n]}, so {name} must start with {leading}, not {list(values.shape)}."
                )
            return reshaped(values, (math.prod(leading), *values.shape[len(leading) :]))

        flat = [by_row(name, value) for name, value in zip(names, arguments, strict=False)]
        return function(*flat, **{name: by_row(name, value) for name, value in keywords.items()})

    return on_any_rows(cast(F, call))


def _is_one_row(params: Any, n: int, given: dict[str, Any]) -> bool:
    """Whether a vector of length `n` is a row for these `params`. Any other gets the error that says to reshape it."""
    parts = params if isinstance(params, tuple | list) and params else (params,)
    if "y" in given:  # which has no axis, or one for several targets, as the intercept then has
        return _shape_of(given["y"]) in ((), _shape_of(parts[-1]))
    return any(_shape_of(part)[-1:] == (n,) for part in parts)


def _shape_of(X: Any) -> tuple[Any, ...]:
    """Of an array or of nested lists, and `()` for anything else. A series is no row, since its names would be lost."""
    if isinstance(X, list | tuple) and not frames.is_frame(X) and not hasattr(X, "_fields"):
        return (len(X), *_shape_of(X[0])) if X else ()
    return X.shape if isinstance(X, np.ndarray | jax.Array) else ()


def reshaped(array: Any, shape: tuple[Any, ...]) -> Any:
    return array.reshape(shape) if is_traced(array) or isinstance(array, np.ndarray) else _reshape(array, shape)


@compiled
def _reshape(array: Any, shape: tuple[int, ...]) -> Any:
    return array.reshape(shape)


def _public(function: F, takes: _Takes) -> F:
    names = list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        given = dict(zip(names, arguments, strict=False)) | keywords
        rows = {name: given[name] for name in _ROWS if name in given}
        with standard_modes(), platform.on_device_of(*rows.values()):
            if any(map(platform.is_committed, rows.values())):
                arguments, keywords = (
                    platform.to_call_device(arguments),
                    dict(platform.to_call_device((*keywords.items(),))),
                )
            for value in *arguments, *keywords.values():
                if type(value) is Stream:
                    return _reading(Reader(value), value, call, arguments, keywords)
                if isinstance(value, Sharded | Shardable) and value._shards is not None and value._shards.peers:
                    with within(value._shards.mesh):
                        return local(function(*map(_off_any_mesh, arguments), **keywords))
            if meshes.current() is None and (placement := _placement(rows, (arguments, keywords))):
                if placement.has_devices and not compat.can_set_mesh():
                    return _staged(call, rows, (arguments, keywords))
                depth = len(getattr(given.get("self"), "batch_shape", ()))
                return _on_mesh(function, takes, placement, rows, depth, (arguments, keywords))
            return function(*arguments, **keywords)

    return names_our_keywords(cast(F, call))


def _is_data(node: Any) -> bool:
    """A list may be a long table, a mapping's keys may not be sortable, and JAX deprecates iterators as leaves."""
    if isinstance(node, dict):
        return not all(isinstance(key, str) for key in node)
    return isinstance(node, list | Iterator | ValuesView)


def _arrays_of(rows: Any) -> list[Any]:
    return [rows.values] if isinstance(rows, Shardable) else [rows]  # type: ignore[attr-defined]


def _placement(rows: dict[str, Any], everything: Any) -> meshes.Placement | None:
    if shards := next((value._shards for value in rows.values() if isinstance(value, Sharded | Shardable)), None):
        return meshes.Placement(shards.given, None, shards.axes)  # type: ignore[attr-defined]
    arrays = [array for value in rows.values() for array in _arrays_of(value)]
    has_columns = getattr(rows.get("X"), "ndim", 0) > 1
    return meshes.placement_of(jax.tree.leaves(everything, _is_data), arrays, has_columns)


def _on_mesh(
    function: Callable[..., Any],
    takes: _Takes,
    placement: meshes.Placement,
    rows: dict[str, Any],
    depth: int,
    everything: Any,
) -> Any:
    own = [] if takes.whole else [id(array) for value in rows.values() for array in _arrays_of(value)]
    leaves, structure = jax.tree.flatten(everything, _is_data)
    with meshes.entered(placement, not any(meshes.mesh_of(leaf) and is_traced(leaf) for leaf in leaves)):
        if takes.whole:
            meshes.require_whole(next(iter(rows), "X"), f"{function.__name__}()")
        arguments, keywords = jax.tree.unflatten(
            structure, [meshes.taken(placement, leaf, id(leaf) in own) for leaf in leaves]
        )
        with (
            meshes.entered(placement._replace(axes=()), is_concrete(leaves))
            if takes.whole
            else contextlib.nullcontext()
        ):
            result = function(*map(_in_shards, arguments), **{k: _in_shards(value) for k, value in keywords.items()})
    spec = None if takes.keeps is None or placement.spec is None else (*[None] * depth, *placement.spec[takes.keeps])
    return jax.tree.map(lambda leaf: meshes.given_back(placement, leaf, spec), result)


def _staged(function: Callable[..., Any], rows: dict[str, Any], everything: Any) -> Any:
    """The call as one program of its rows and its tracers, which is compiled anew each time."""
    own = [id(array) for value in rows.values() for array in _arrays_of(value) if meshes.mesh_of(array)]
    leaves, structure = jax.tree.flatten(everything, _is_data)
    passed = {i: leaf for i, leaf in enumerate(leaves) if id(leaf) in own or isinstance(leaf, compat.Tracer)}
    fixed = [None if i in passed else local(leaf) if meshes.mesh_of(leaf) else leaf for i, leaf in enumerate(leaves)]

    def program(passed: dict[int, Any]) -> Any:
        arguments, keywords = jax.tree.unflatten(structure, [passed.get(i, leaf) for i, leaf in enumerate(fixed)])
        return function(*arguments, **keywords)

    return jax.jit(program)(passed)


def _in_shards(argument: Any) -> Any:
    """A plain array becomes shards where it is checked, in `checks.as_matrix`."""
    is_whole = isinstance(argument, Shardable) and argument._shards is None
    shards = is_whole and meshes.shards_for(*_arrays_of(argument))
    return argument._sharded(shards) if shards else argument


def _off_any_mesh(argument: Any) -> Any:
    """Parameters may have been made under a mesh of the user's."""
    return argument if isinstance(argument, Sharded | Shardable | list) else local(argument)


def _reading(reader: Reader, stream: Stream, function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
    try:
        result = function(
            *(reader if given is stream else given for given in arguments),
            **{name: reader if given is stream else given for name, given in keywords.items()},
        )
        if not is_traced(result):
            return jax.block_until_ready(result)
        reader.keep()
        return result
    except Exception:
        if reader.failure is None:
            raise
    finally:
        reader.settle()
    raise reader.failure
