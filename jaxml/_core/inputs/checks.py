"""Checks of the data, and its way into `Blocks` or `Rows`.

Every concrete argument is checked on the host, whatever else is traced. What cannot be decided there is
decided in compiled code, which sets `Rows.valid`. Of sharded rows, each process checks its own.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxml._core.backend import platform
from jaxml._core.backend.namespace import is_concrete, is_traced, on_host, to_host, xp
from jaxml._core.backend.programs import kernel
from jaxml._core.inputs import arrays, settings, sparse_formats
from jaxml._core.inputs.frames import Names, order_of
from jaxml._core.inputs.labels import Labels, as_classes
from jaxml._core.inputs.sharded import Sharded, on_mesh
from jaxml._core.inputs.validation import DENSE, InputTags, as_compressed, block_check, features, first_with_weight
from jaxml._core.inputs.vectors import as_weights, check_vector, label_indices, on_devices, weigh_classes
from jaxml._core.rows import ladder
from jaxml._core.rows.blocks import AnyRows, Blocks, rows_of
from jaxml._core.rows.rows import Rows
from jaxml._core.rows.shards import Shards, is_shared, together
from jaxml._core.rows.stream import Reader

T = TypeVar("T")


class Named(NamedTuple):
    """Stands in for `X` when a model has read the frame itself."""

    values: Any
    names: Names


# The table that a step of a chain is given, with the names that the step before has for its columns.
STEP_INPUT: contextvars.ContextVar[Named | None] = contextvars.ContextVar("step_input", default=None)


class Checked(NamedTuple):
    """Arguments that have been checked, but for the values in `X`. Rows that are `flagged` must have no weight."""

    X: Any
    names: Names
    labels: tuple[Any, ...]
    w: Any
    flagged: tuple[Any, ...]
    tags: InputTags

    @property
    def m(self) -> int:
        return self.X.shape[0]

    @property
    def n(self) -> int:
        return self.X.shape[1]

    @property
    def dtype(self) -> np.dtype:
        return self.w.dtype


def as_matrix(X: Any, wanted: Names = None, tags: InputTags = DENSE) -> tuple[Any, Names]:
    if isinstance(X, Named):
        return X
    X = on_mesh(X) if tags.parts else X
    if tags.parts and isinstance(X, Sharded) and X._labels is None:
        X = X if (order := order_of("X", X._names, wanted)) is None else X._with_columns(order, wanted)
        names = X._names
    elif tags.parts and isinstance(X, Reader):
        names = None
    elif tags.sparse and arrays.is_sparse(X):
        X, names = sparse_formats.checked(X), None
    else:
        step = STEP_INPUT.get()
        of_step = step.names if step is not None and step.values is X else None
        X, names = arrays.as_numbers("X", X, wanted)
        names = names or of_step
    if X.ndim != 2:
        cure = " Use X.reshape(-1, 1) for one column, or X.reshape(1, -1) for one row." if X.ndim == 1 else ""
        raise ValueError(f"X must be 2-D, with shape [m, n] and a row per example, not {list(X.shape)}.{cure}")
    if X.shape[1] == 0:
        raise ValueError("X has no columns.")
    platform.require_countable(X.shape[0], "rows in X", "Use fewer.")
    platform.require_countable(X.shape[1], "columns in X", "Hash them to fewer.")
    return X, names


def as_points(name: str, points: Any) -> Any:
    """One point `[n]`, or several `[m, n]`, as floats."""
    points, _ = arrays.as_numbers(name, points)
    return settings.parameter(name, points, arrays.float_dtype(points.dtype), ("n",), ("m", "n"))


def shards_of(X: Any) -> Shards | None:
    return X._shards if isinstance(X, Sharded) else None


def checking(X: Any) -> contextlib.AbstractContextManager[None]:
    """Around checks of rows that may differ among processes."""
    return together(X._shards.peers if isinstance(X, Sharded) and not is_traced(X) else None)


def check_rows(X: Any, sample_weight: Any, *, tags: InputTags = DENSE, dtype: Any = None) -> Checked:
    """Rows `(x, w)`. `dtype` is that of the fitted model, if they are for one."""
    if isinstance(X, Checked):  # from a model that is built on another
        return X
    X, names = as_matrix(X, None, tags)
    with checking(X):
        w = _weights_of(X, sample_weight, arrays.float_dtype(X.dtype) if dtype is None else dtype, tags)
    return Checked(X, names, (), w, (), tags if dtype is None else tags._replace(warns=False))


def check_labelled(
    X: Any,
    y: Any,
    sample_weight: Any,
    class_weight: Any,
    classes: Any,
    *,
    tags: InputTags = DENSE,
    name: str = "y",
    assumed: int | None = None,
) -> tuple[Checked, Labels]:
    """Rows `(x, y, w)` and their classes, where `y` indexes the classes and `w` includes the class weights.

    `assumed` is the number of classes of a traced `y`, if `classes` does not say.
    """
    X, names = as_matrix(X, None, tags)
    shards, labels = shards_of(X), None if classes is None else as_classes(classes, in_order=name == "y")
    coded = y._labels if isinstance(y, Sharded) and is_traced(y) else None
    with checking(X):
        w = _weights_of(X, sample_weight, arrays.float_dtype(X.dtype), tags)
        y = check_vector(name, y, X.shape[0], "X", shards)
        if coded is not None:
            labels = labels or coded
            index, known = (jnp.asarray(a)[y] for a in labels.find(name, coded.values))
            unknown = ~known | (y < 0)
        else:
            labels = as_classes(assumed) if labels is None and assumed and is_traced(y) else labels
            labels, index, unknown = label_indices(y, labels, w, name, shards)
        if len(labels) < 2:
            raise ValueError(f"{name} has only one class, {labels}. At least two classes are needed.")
        if class_weight is not None:
            w = weigh_classes(class_weight, labels, index, w, shards)
    return Checked(X, names, (index,), w, (unknown,), tags), labels


def check_values(X: Any, y: Any, sample_weight: Any, *, tags: InputTags = DENSE, several: bool = False) -> Checked:
    """Rows `(x, y, w)` for a real-valued `y`, which may be `[m, K]` if there can be `several`."""
    data = check_rows(X, sample_weight, tags=tags)
    y, unusable = check_numbers("y", y, data, several)
    return data._replace(labels=(y,), flagged=(unusable,))


def check_numbers(name: str, values: Any, data: Checked, several: bool = False) -> tuple[Any, Any]:
    """Finite numbers that go with the rows, and the rows where they were not, which must have no weight."""
    with checking(data.X):
        values = check_vector(name, values, data.m, "X", shards_of(data.X), numbers=True, several=several)
        tags = InputTags(warns=data.tags.warns and name == "y")
        cleaned, unusable = features(
            values if values.ndim == 2 else values[:, None], None, data.w, name=name, tags=tags
        )
    return cleaned.reshape(values.shape), unusable


def require(data: Checked, is_wrong: Any, message: Callable[[int], str]) -> Checked:
    """Refuse a row that has weight and `is_wrong`, with `message(row)`. If either is traced, such a row makes the rows
    invalid instead."""
    with checking(data.X):
        if not is_traced(is_wrong) and (row := first_with_weight(np.asarray(is_wrong), data.w)) is not None:
            raise ValueError(message(row))
    return data._replace(flagged=(*data.flagged, is_wrong))


def beside(data: Checked, column: Any, *others: Any) -> Any:
    """A checked `column`, ready for a computation in which the `others` may be traced."""
    return column if not is_traced(column, others) else on_devices(column, shards_of(data.X))


def of_vectors(function: Callable[..., T], data: Checked, *arguments: Any) -> T:
    """`function(*arguments)`, which is written with `xp`. Its arrays have a row for each of `data`."""
    if not is_traced(arguments):
        with on_host():
            return function(*to_host(arguments))
    return function(*(on_devices(argument, shards_of(data.X)) for argument in arguments))


def placed(data: Checked, *others: Any, fitting: bool = False, in_one_array: bool = False) -> Rows | Blocks:
    """The rows in the form that suits the call. `others` are its other arguments, which may be traced.

    `fitting` lays sparse rows out for many passes. Dense rows of a concrete call become `Blocks`, unless a
    compiled loop needs them `in_one_array`. Any others are copied to the device and, if they are concrete, padded to a
    size from the ladder.
    """
    X, names, labels, w, flagged, tags = data
    shards = shards_of(X)
    if is_concrete(others) and is_on_host(data):
        if not in_one_array and (blocks := as_blocks(data)):
            return blocks
        if not in_one_array and tags.compressed and arrays.is_sparse(X) and _suits_the_host(X):
            compressed = as_compressed(X, w, tags)
            if not (tags.centred and compressed.has_offsets(w)):
                return Rows((compressed, *labels, w), w.sum(dtype=np.float64).astype(w.dtype))
            tags = tags._replace(warns=False)  # `as_compressed` has already given any warning
        padding = 0, 0 if isinstance(X, Reader) else ladder.round_up(len(w)) - len(w)
        X = np.asarray(X) if isinstance(X, jax.Array) else X
        labels = tuple(np.pad(y, [padding, (0, 0)][: y.ndim], "edge") for y in labels)
        w, flagged = np.pad(w, padding), ()
    with checking(X):
        X, unusable = features(X, names, w, fitting, tags=tags)
    return assemble(X, labels, w, unusable, *flagged, shards=shards)


def as_blocks(data: Checked) -> Blocks | None:
    """The rows as `Blocks`, if they are concrete and dense."""
    if not is_on_host(data) or arrays.is_sparse(data.X):
        return None
    X = data.X if isinstance(data.X, Reader) else np.asarray(data.X)
    return Blocks(X, block_check(X, data.names, data.w, data.tags), (*data.labels, data.w))


def _suits_the_host(X: Any) -> bool:
    """An accelerator repays its compiling on far fewer entries than a CPU does."""
    device = platform.current()
    return getattr(X, "nnz", np.inf) <= device.on_host * (256 if device.shares_memory else 4)


def is_on_host(data: Checked) -> bool:
    return not (is_traced(data.X, data.labels, data.w) or isinstance(data.X, Sharded)) and arrays.is_on_host(data.X)


def to_predict(X: Any, names: Names, dtype: np.dtype, tags: InputTags, *others: Any, in_one_array: bool) -> AnyRows:
    """`placed`, for the result of `like_the_fit`. It may have no rows, and a traced NaN spoils only its own row."""
    if X.shape[0] == 0:
        empty = np.zeros(X.shape, dtype), np.ones(0, dtype)
        with on_host(is_concrete(others) and not in_one_array):
            return rows_of(*map(xp.asarray, empty))
    if not is_traced(X):
        return placed(check_rows(Named(X, names), None, tags=tags, dtype=dtype), *others, in_one_array=in_one_array)
    if shards := shards_of(X):
        return Rows.of(X._array.astype(dtype), shards.real().astype(dtype), shards=shards)
    w: Any = np.ones(X.shape[0], dtype)
    X = sparse_formats.from_bcoo(X, dtype, tags.centred) if arrays.is_sparse(X) else X.astype(dtype)
    return Rows((X, w), w.sum(), None, (0,))


def like_the_fit(X: Any, n: int, names: Names, tags: InputTags) -> tuple[Any, Names]:
    X, names = as_matrix(X, names, tags)
    check_columns(X.shape[1], n)
    return X, names


def check_columns(given: int, fitted: int) -> None:
    if given != fitted:
        raise ValueError(f"X has {given:,} columns, but the model was fitted on {fitted:,}.")


def _weights_of(X: Any, sample_weight: Any, dtype: Any, tags: InputTags) -> Any:
    m, shards = X.shape[0], shards_of(X)
    if m == 0 and tags.needs_weight:
        raise ValueError("X is empty: it has no rows.")
    size = 24 * (m if shards is None else shards.size)
    platform.require_memory(size, f"Keeping a few numbers for each of {m:,} rows", "Use jaxml.shard on more devices.")
    if shards and is_traced(X) and sample_weight is None:
        return shards.real().astype(dtype)
    return as_weights(sample_weight, m, dtype, "X", shards, needs_weight=tags.needs_weight)


def in_memory(X: Any, labels: tuple[Any, ...], w: Any, *flagged: Any, others: Any = None) -> Rows:
    """`assemble`, but concrete columns stay in NumPy, which then does all the work. `others` are as in `placed`."""
    if not is_concrete(X, labels, w, others):
        return assemble(X, labels, w, *flagged)
    return Rows(tuple(map(np.asarray, (X, *labels, w))), w.sum(dtype=np.float64).astype(w.dtype))


def assemble(X: Any, labels: tuple[Any, ...], w: Any, *flagged: Any, shards: Shards | None = None) -> Rows:
    """Put checked columns on the device. If a row that is `flagged` has weight, they are not `valid`."""
    if shards is not None:  # every process must run the same program, whatever its own rows hold
        flagged = tuple(np.zeros(shards.own_rows, bool) if rows is None else rows for rows in flagged)
    X, labels, w, flagged = jax.tree.map(lambda a: on_devices(a, shards), (X, labels, w, flagged))
    weight: Any
    valid: Any
    marks = [rows for rows in flagged if rows is not None]
    if shards is not None or is_traced(w):
        w, weight, valid = _total_weight(w, marks, shards)
    else:
        weight, marks = np.asarray(np.asarray(w).sum(dtype=np.float64), w.dtype), list(filter(is_traced, marks))
        valid = _are_weightless(marks, None if np.all(w) else w) if marks else np.True_
    columns = X, *labels, w
    traced = tuple(i for i, column in enumerate(columns) if is_traced(column))
    return Rows(tuple(map(on_device, columns)), weight, None, traced, shards, valid)


def on_device(column: Any) -> Array:
    if is_traced(column):
        return column
    column = column if is_shared(column) else jax.device_put(column)
    # Inside `jit`, data that is closed over is a constant, and XLA would spend minutes folding sums over it.
    return lax.optimization_barrier(column) if is_traced(column) else column


@kernel
def _total_weight(w: Array, flagged: list[Array], shards: Shards | None) -> tuple[Array, Array, Array]:
    w = w if shards is None else jnp.where(shards.real(), w, 0)
    fine = jnp.isfinite(w) & (w >= 0)
    w = jnp.where(fine, w, 0)
    for rows in flagged:
        fine &= ~rows | (w == 0)
    total = jnp.sum(w)
    return w, total, jnp.all(fine) & (total > 0)


@kernel
def _are_weightless(flagged: list[Array], w: Array | None) -> Array:
    """`None` stands for weights that are all above 0."""
    rows = functools.reduce(jnp.logical_or, flagged)
    return ~jnp.any(rows if w is None else rows & (w > 0))
