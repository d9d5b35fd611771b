"""Checks of the data, and its way into `Rows`.

Every concrete argument is checked on the host, whatever else is traced. What cannot be decided there is
decided in compiled code, which makes `Rows.weight` NaN.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxml._core import arrays, settings
from jaxml._core.borrowed import borrow
from jaxml._core.frames import Names, listed
from jaxml._core.labels import Labels, as_classes, as_vector, distinct, split_missing
from jaxml._core.linalg import ratio
from jaxml._core.rows import Rows
from jaxml._core.tracing import is_traced


class Data(NamedTuple):
    rows: Rows
    names: Names


class Named(NamedTuple):
    """Stands in for `X` when a model has read the frame itself."""

    values: Any
    names: Names


class LabelledData(NamedTuple):
    rows: Rows
    names: Names
    classes: Labels


def as_matrix(X: Any, wanted: Names = None) -> tuple[Any, Names]:
    X, names = X if isinstance(X, Named) else arrays.as_numbers("X", X, wanted)
    if X.ndim != 2:
        cure = " Use X.reshape(-1, 1) for one column, or X.reshape(1, -1) for one row." if X.ndim == 1 else ""
        raise ValueError(f"X must be 2-D, with shape [m, n] and a row per example, not {list(X.shape)}.{cure}")
    if X.shape[1] == 0:
        raise ValueError("X has no columns.")
    return X, names


def as_points(name: str, points: Any) -> Any:
    """One point `[n]`, or several `[m, n]`, as floats."""
    points, _ = arrays.as_numbers(name, points)
    return settings.parameter(name, points, arrays.float_dtype(points.dtype), ("n",), ("m", "n"))


def as_weights(sample_weight: Any, m: int, dtype: Any, against: str = "X") -> Any:
    """`sample_weight` as `[m]` in `dtype`; ones for `None`."""
    if sample_weight is None:
        return np.ones(m, dtype)
    w = as_vector("sample_weight", arrays.as_numbers("sample_weight", sample_weight)[0])
    check_length("sample_weight", w, m, against)
    if is_traced(w):
        return w.astype(dtype)
    with np.errstate(over="ignore"):
        w = w.astype(dtype)
    if (bad := ~(np.isfinite(w) & (w >= 0))).any():
        row = np.argmax(bad)
        kind = "a negative weight" if w[row] < 0 else "NaN or infinity"
        raise ValueError(f"sample_weight holds {kind} ({w[row]}) in row {row}. Weights must be finite, from 0 up.")
    if not w.any():
        raise ValueError("sample_weight is zero in every row, which leaves no rows.")
    if not 1e-12 <= w.max() <= 1e12 and w.dtype == np.float32:
        raise ValueError(f"The largest sample_weight is {w.max():g}, beyond what float32 can sum. Rescale the weights.")
    return w


def check_length(name: str, values: Any, m: int, against: str) -> None:
    if len(values) != m:
        raise ValueError(f"{against} has {m:,} rows but {name} has {len(values):,}. The lengths must match.")


def unlabelled(X: Any, sample_weight: Any, *, fitting: bool = False, nonzero: bool = False) -> Data:
    """Rows `(x, w)`. `fitting` warns about columns that float32 wipes out; `nonzero` refuses rows of zeros."""
    if isinstance(X, Data):  # from a model that is built on another
        return X
    X, names, w = _checked(X, sample_weight)
    X, unusable = features(X, names, w, fitting)
    zeros: Any = None
    if nonzero:
        zeros = ~(X if is_traced(X) else np.asarray(X)).any(axis=1)
        if not is_traced(X) and (row := first_with_weight(zeros, w)) is not None:
            raise ValueError(
                f"X is all zeros in row {row}, which has no direction. Drop it, or give it sample_weight 0."
            )
    return Data(assemble(X, (), w, unusable, zeros), names)


def labelled(
    X: Any,
    y: Any,
    sample_weight: Any,
    class_weight: Any,
    classes: Any,
    *,
    fitting: bool = False,
    missing: bool = False,
    name: str = "y",
) -> LabelledData:
    """Rows `(x, y, w)`, where `y` indexes the classes and `w` includes the class weights. `missing` keeps NaN."""
    X, names, w = _checked(X, sample_weight)
    y = as_vector(name, y)
    check_length(name, y, len(X), "X")
    labels, index, unknown = label_indices(y, None if classes is None else as_classes(classes), w, name)
    if len(labels) < 2:
        raise ValueError(f"{name} has only one class, {labels}. At least two classes are needed.")
    if class_weight is not None:
        w = _weigh_classes(class_weight, labels, index, w)
    X, unusable = features(X, names, w, fitting, missing=missing)
    return LabelledData(assemble(X, (index,), w, unusable, unknown), names, labels)


def with_values(X: Any, y: Any, sample_weight: Any, *, fitting: bool = False) -> Data:
    """Rows `(x, y, w)` for a real-valued `y`."""
    X, names, w = _checked(X, sample_weight)
    y = as_vector("y", arrays.as_numbers("y", y)[0])
    check_length("y", y, len(X), "X")
    y, unusable_y = features(y[:, None], None, w, fitting, "y")
    X, unusable = features(X, names, w, fitting)
    return Data(assemble(X, (y[:, 0],), w, unusable, unusable_y), names)


def to_predict(X: Any, n: int, names: Names, dtype: Any, *, missing: bool = False) -> Rows:
    """Rows for a fitted model of `n` columns. A traced NaN is left in place, to spoil only its own row."""
    if isinstance(X, Data):
        return X.rows
    X, names = _like_the_fit(X, n, names)
    dtype, w = np.dtype(dtype), np.ones(len(X), dtype)
    if is_traced(X):
        return Rows((X.astype(dtype), w), w.sum(), None, (0,))  # type: ignore[arg-type]
    return Rows((features(X, names, w, missing=missing)[0] if len(X) else X.astype(dtype), w), w.sum())  # type: ignore[arg-type]


def to_score(X: Any, sample_weight: Any, n: int, names: Names, dtype: Any) -> Rows:
    """Weighted rows for a fitted model of `n` columns."""
    X, names = _like_the_fit(X, n, names)
    w = as_weights(sample_weight, len(_checked(X, None)[0]), dtype)
    X, unusable = features(X, names, w)
    return assemble(X, (), w, unusable)


def _like_the_fit(X: Any, n: int, names: Names) -> tuple[Any, Names]:
    X, names = as_matrix(X, names)
    check_columns(X.shape[1], n)
    return X, names


def check_columns(given: int, fitted: int) -> None:
    if given != fitted:
        raise ValueError(f"X has {given:,} columns, but the model was fitted on {fitted:,}.")


def _checked(X: Any, sample_weight: Any) -> tuple[Any, Names, Any]:
    X, names = as_matrix(X)
    if len(X) == 0:
        raise ValueError("X is empty: it has no rows.")
    return X, names, as_weights(sample_weight, len(X), arrays.float_dtype(X.dtype))


def features(
    X: Any, names: Names, w: Any, fitting: bool = False, name: str = "X", missing: bool = False
) -> tuple[Any, Any]:
    """`X` in the dtype of `w` with unusable values set to 0, and the rows that held one, if undecided."""
    if is_traced(X):
        return _cleaned(X, w.dtype, missing)
    converted, usable = arrays.as_float(X, w.dtype, in_place=fitting)
    unusable = None
    if not usable:
        converted = np.array(converted)
        cells = (np.abs(converted) > arrays.largest_value(w.dtype)) | (np.isnan(converted) & (not missing))
        unusable = cells.any(axis=1)
        if (row := first_with_weight(unusable, w)) is not None:
            column = int(np.argmax(cells[row]))
            fault, cure = arrays.describe_unusable(float(np.asarray(X)[row, column]), w.dtype)
            place = f", column {names[column] if names else column!r}" if name == "X" else ""
            raise ValueError(f"{name} holds {fault} in row {row}{place}. {cure}")
        converted[cells] = 0
    if fitting and w.dtype == np.float32:
        arrays.warn_if_wiped_out(name, X, names, None if is_traced(w) or w.all() else w)
    return converted, unusable


@functools.partial(jax.jit, static_argnums=(1, 2))
def _cleaned(X: Array, dtype: Any, missing: bool) -> tuple[Array, Array]:
    X = X.astype(dtype)
    usable = (jnp.abs(X) <= arrays.largest_value(dtype)) | (jnp.isnan(X) & missing)
    return jnp.where(usable, X, 0), ~jnp.all(usable, axis=1)


def first_with_weight(flagged: np.ndarray, w: Any) -> int | None:
    """The first flagged row that is known to have weight."""
    if is_traced(w):
        return None
    guilty = flagged & (w > 0)
    return int(np.argmax(guilty)) if guilty.any() else None


def label_indices(y: Any, labels: Labels | None, w: Any, name: str = "y") -> tuple[Labels, Any, Any]:
    """The classes, the index of each label, and the rows whose label is missing or unknown."""
    if is_traced(y):
        if labels is None:
            raise ValueError(f"{name} is traced, so its classes cannot be found. Pass classes=, a count or the labels.")
        return labels, *match(name, y, labels, w)
    y, missing = split_missing(name, y)
    if missing is not None and (row := first_with_weight(missing, w)) is not None:
        raise ValueError(
            f"{name} holds NaN, infinity or a missing value in row {row}. Drop the row, or give it sample_weight 0."
        )
    if labels is None:
        labels, index = distinct(y)
        if y.dtype.kind == "f" and (fractions := labels.values[labels.values % 1 != 0]).size and len(labels) > 2:
            raise ValueError(
                f"{name} looks continuous ({listed(fractions, 3)}), and labels are needed. "
                "If these are its labels, name them in classes=."
            )
        return labels, index, missing
    index, unknown = match(name, y, labels, w)
    return labels, index, unknown if missing is None else unknown | missing


def match(name: str, values: Any, labels: Labels, w: Any) -> tuple[Any, Any]:
    """The index of each of `values` among `labels`, and the rows where it has none."""
    index, found = labels.find(name, values)
    if not is_traced(values) and (row := first_with_weight(~found, w)) is not None:
        raise ValueError(f"{name} holds {listed([values[row]])} in row {row}, which is not among the classes {labels}.")
    return index, ~found


def _weigh_classes(class_weight: Any, labels: Labels, index: Any, w: Any) -> Any:
    if isinstance(class_weight, str):
        settings.choice("class_weight", class_weight, ["balanced"])
        if is_traced(index, w):
            return _balanced(index, w, len(labels))
        totals = np.bincount(index, w, len(labels))
        return (w * (totals.sum() / np.count_nonzero(totals) / np.where(totals > 0, totals, 1))[index]).astype(w.dtype)
    if not isinstance(class_weight, Mapping):
        raise TypeError(f"class_weight must be 'balanced' or a mapping from label to weight, not {class_weight!r}.")
    known = labels.values.tolist()
    if strangers := [label for label in class_weight if label not in known]:
        raise ValueError(f"class_weight names {listed(strangers)}, not among the classes {labels}.")
    factors = [settings.number(f"class_weight[{k!r}]", class_weight.get(k, 1), w.dtype) for k in known]
    if is_traced(factors, index, w):
        # A negative weight must not hide behind a factor of 0.
        return jnp.where(w < 0, w, w * jnp.stack(factors)[index])
    w = w * np.stack(factors)[index]
    if not w.any():
        raise ValueError("class_weight is zero for every row, which leaves no rows.")
    return w


@functools.partial(jax.jit, static_argnums=2)
def _balanced(index: Array, w: Array, classes: int) -> Array:
    totals = Rows.of(index[:, None], w).sum(lambda y, w: jax.ops.segment_sum(w, y[:, 0], classes))
    return jnp.where(w < 0, w, w * ratio(jnp.sum(totals) / jnp.count_nonzero(totals), totals)[index])


def assemble(X: Any, labels: tuple[Any, ...], w: Any, *flagged: Any) -> Rows:
    """Put checked columns on the device. Rows that are `flagged` must have no weight."""
    if is_traced(X, labels, w, flagged):
        w, weight = _total_weight(w, [rows for rows in flagged if rows is not None])
    else:
        weight = np.asarray(np.asarray(w).sum(dtype=np.float64), w.dtype)
    columns = (borrow(X) if isinstance(X, np.ndarray) else X, *labels, w)
    traced = tuple(i for i, column in enumerate(columns) if is_traced(column))
    return Rows(tuple(map(_placed, columns)), weight, None, traced)


def _placed(column: Any) -> Array:
    if is_traced(column):
        return column
    column = jax.device_put(column)
    # Inside `jit`, data that is closed over is a constant, and XLA would spend minutes folding sums over it.
    return lax.optimization_barrier(column) if is_traced(column) else column


@jax.jit
def _total_weight(w: Array, flagged: list[Array]) -> tuple[Array, Array]:
    fine = jnp.isfinite(w) & (w >= 0)
    w = jnp.where(fine, w, 0)
    for rows in flagged:
        fine &= ~rows | (w == 0)
    total = jnp.sum(w)
    return w, total * jnp.where(jnp.all(fine) & (total > 0), 1, jnp.nan)
