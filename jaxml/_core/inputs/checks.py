"""Checks of the data, but for the values in `X`, which `placement` has checked on their way into `Rows`.

Every concrete argument is checked on the host, whatever else is traced. What cannot be decided there is
decided in compiled code, which sets `Rows.valid`. Of sharded rows, each process checks its own.
"""

import contextlib
import contextvars
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np

from jaxml._core.backend import platform
from jaxml._core.backend.namespace import in_numpy, is_traced
from jaxml._core.inputs import arrays, settings, sparse_formats
from jaxml._core.inputs.frames import Names, order_of
from jaxml._core.inputs.labels import Labels, as_classes
from jaxml._core.inputs.sharded import Sharded, on_mesh
from jaxml._core.inputs.validation import DENSE, InputTags, features, first_with_weight
from jaxml._core.inputs.vectors import as_weights, check_vector, label_indices, on_devices, weigh_classes
from jaxml._core.rows.shards import Shards, all_or_none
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
    return all_or_none(X._shards.peers if isinstance(X, Sharded) and not is_traced(X) else None)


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
        tags = InputTags(warns=data.tags.warns and name == "y", name=name)
        cleaned, unusable = features(values if values.ndim == 2 else values[:, None], None, data.w, tags=tags)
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
    if is_traced(arguments):
        arguments = tuple(on_devices(argument, shards_of(data.X)) for argument in arguments)
    return in_numpy(function, *arguments)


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
