"""Checks of the vectors that go with the rows: weights and labels."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxml._core.backend.linalg import safe_divide
from jaxml._core.backend.namespace import is_traced
from jaxml._core.backend.programs import kernel
from jaxml._core.info import warn
from jaxml._core.inputs import arrays, settings, text
from jaxml._core.inputs.labels import Labels, as_vector, distinct, split_missing
from jaxml._core.inputs.sharded import Sharded, all_labels
from jaxml._core.inputs.text import listed
from jaxml._core.inputs.validation import first_with_weight
from jaxml._core.rows.rows import weight_by_label
from jaxml._core.rows.shards import Shards


def as_weights(
    sample_weight: Any,
    m: int,
    dtype: Any,
    against: str = "X",
    shards: Shards | None = None,
    *,
    needs_weight: bool = True,
) -> Any:
    """`sample_weight` as `[m]` in `dtype`; ones for `None`. With `shards`, as `check_vector` gives it."""
    if sample_weight is None:
        return np.ones(m if shards is None else shards.own_rows, dtype)
    w = check_vector("sample_weight", sample_weight, m, against, shards, numbers=True)
    if is_traced(w):
        return w.astype(dtype)
    with np.errstate(over="ignore"):
        w = w.astype(dtype)
    if (bad := ~(np.isfinite(w) & (w >= 0))).any():
        row = np.argmax(bad)
        kind = "a negative weight" if w[row] < 0 else "NaN or infinity"
        raise ValueError(f"sample_weight holds {kind} ({w[row]}) in row {row}. Weights must be finite, from 0 up.")
    largest = w.max(initial=0) if shards is None else max(shards.agree(w.max(initial=0)))
    if largest == 0 and needs_weight:
        raise ValueError("sample_weight is zero in every row, which leaves no rows.")
    if largest and not 1e-12 <= largest <= 1e12 and w.dtype == np.float32:
        raise ValueError(f"The largest sample_weight is {largest:g}, beyond what float32 can sum. Rescale the weights.")
    return w


def as_groups(groups: Any, w: np.ndarray) -> np.ndarray:
    """The index of each row's group."""
    groups, missing = split_missing("groups", check_vector("groups", groups, len(w), "X", None))
    if missing is not None and (row := first_with_weight(missing, w)) is not None:
        raise ValueError(f"groups holds a missing value in row {row}. Drop the row, or give it sample_weight 0.")
    return distinct(groups)[1]


def check_vector(
    name: str, values: Any, m: int, against: str, shards: Shards | None, *, numbers: bool = False, several: bool = False
) -> Any:
    """A vector that goes with `m` rows. With `shards`, it is this process's share or, if traced, padded for all.

    With `several`, it may be a matrix of numbers.
    """
    padded = False
    if isinstance(values, Sharded):
        if values._shards != shards:
            raise ValueError(f"{name} is sharded, but not as {against} is. Pass both to one call of jaxml.shard.")
        if numbers and values._labels is not None:
            raise TypeError(f"{name} must hold real numbers, not {values._labels}.")
        values, padded = values._own(), is_traced(values)
    values = arrays.as_numbers(name, values)[0] if numbers else values
    if several and values.ndim == 2 and values.shape[1] > 1:
        values = arrays.as_array(values)
    else:
        values = as_vector(name, values)
    if not padded:
        check_length(name, values, m if shards is None else shards.own_rows, against)
    return shards.spread(values) if shards and is_traced(values) and not padded else values


def check_length(name: str, values: Any, m: int, against: str) -> None:
    if len(values) != m:
        raise ValueError(f"{against} has {m:,} rows but {name} has {len(values):,}. The lengths must match.")


def label_indices(
    y: Any, labels: Labels | None, w: Any, name: str = "y", shards: Shards | None = None
) -> tuple[Labels, Any, Any]:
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
        if shards is not None:
            own, labels = labels, all_labels(name, labels, shards)
            index = labels.find(name, own.values)[0][index] if len(own) else index
        if y.dtype.kind == "f" and (fractions := labels.values[labels.values % 1 != 0]).size and len(labels) > 2:
            raise ValueError(
                f"{name} looks continuous ({listed(fractions, 3)}), and labels are needed. "
                "If these are its labels, name them in classes=."
            )
        if labels.values.dtype.kind == "U":
            _warn_of_misread_classes(name, labels.values.tolist())
        return labels, index, missing
    index, unknown = match(name, y, labels, w)
    return labels, index, unknown if missing is None else unknown | missing


def _warn_of_misread_classes(name: str, words: list[str]) -> None:
    keep = "If these are the classes, name them in classes=."
    if pair := text.two_spellings(words):
        warn(f"{name} holds {pair}, which count as different classes. Spell them alike. {keep}", UserWarning)
    if marks := sorted(text.MISSING.intersection(words)):
        cure = "If it means missing, drop those rows."
        warn(f"{name} holds the text {marks[0]!r}, which counts as a class. {cure} {keep}", UserWarning)


def match(name: str, values: Any, labels: Labels, w: Any) -> tuple[Any, Any]:
    """The index of each of `values` among `labels`, and the rows where it has none."""
    index, found = labels.find(name, values)
    if not is_traced(values) and (row := first_with_weight(~found, w)) is not None:
        raise ValueError(f"{name} holds {listed([values[row]])} in row {row}, which is not among the classes {labels}.")
    return index, ~found


def weigh_classes(class_weight: Any, labels: Labels, index: Any, w: Any, shards: Shards | None) -> Any:
    factors: Any = None
    if isinstance(class_weight, str):
        settings.choice("class_weight", class_weight, ["balanced"])
    elif isinstance(class_weight, Mapping):
        known = labels.values.tolist()
        if unknown := [label for label in class_weight if label not in known]:
            raise ValueError(f"class_weight names {listed(unknown)}, not among the classes {labels}.")
        factors = [settings.number(f"class_weight[{k!r}]", class_weight.get(k, 1), w.dtype) for k in known]
    else:
        raise TypeError(f"class_weight must be 'balanced' or a mapping from label to weight, not {class_weight!r}.")
    if is_traced(factors, index, w):
        return _traced_class_weights(factors, on_devices(index, shards), on_devices(w, shards), len(labels), shards)
    totals = np.bincount(index, w, len(labels))
    totals = totals if shards is None else np.sum(shards.agree(totals), axis=0)
    if factors is None:
        factors = totals.sum() / max(np.count_nonzero(totals), 1) / np.where(totals > 0, totals, 1)
    if totals.any() and not np.any(totals * factors):
        raise ValueError("class_weight is zero for every row, which leaves no rows.")
    return (w * np.asarray(factors)[index]).astype(w.dtype)


@kernel
def _traced_class_weights(factors: Any, index: Array, w: Array, classes: int, shards: Shards | None) -> Array:
    if factors is None:
        totals = weight_by_label(index, w, classes, shards)
        factors = safe_divide(jnp.sum(totals) / jnp.maximum(jnp.count_nonzero(totals), 1), totals)
    # A negative weight must not hide behind a factor of 0.
    return jnp.where(w < 0, w, w * jnp.asarray(factors)[index])


def on_devices(column: Any, shards: Shards | None) -> Any:
    return shards.spread(column) if shards is not None and isinstance(column, np.ndarray) else column


def as_offset(offset: Any, shape: tuple[int, ...]) -> Any:
    """For predictions of this `shape`."""
    if isinstance(offset, Sharded):
        offset = offset._shards.unpadded(offset._array, 0)
    offset = arrays.as_numbers("offset", offset)[0]
    offset = offset[..., 0] if offset.shape == (*shape, 1) else offset
    if offset.shape not in ((), shape):
        raise ValueError(f"offset must have a number for each row of X, shape {list(shape)}, not {list(offset.shape)}.")
    if not is_traced(offset) and np.isnan(values := np.asarray(offset)).any():
        raise ValueError(f"offset holds NaN (a missing value) in row {np.argmax(np.isnan(values))}.")
    return offset
