"""Checks of the arguments of metrics, and the way from them to a formula."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxml._core.data import arrays, inputs, validation
from jaxml._core.data.frames import listed
from jaxml._core.data.labels import Labels, as_classes, as_vector, check_same_kind, comparable, distinct, split_missing
from jaxml._core.data.rows import Rows
from jaxml._core.data.vectors import as_weights, check_length
from jaxml._core.host import compiled, is_concrete, on_host, to_device, xp
from jaxml._core.math.linalg import nan_unless
from jaxml._core.tracing import is_traced


def measure(
    formula: Callable[..., Array], columns: tuple[Any, ...], w: Any, flagged: list[Any], *arguments: Any
) -> Array:
    """`formula(rows, *arguments)` for rows `(*columns, w)`, of which those that are `flagged` must have no weight.

    NumPy computes it in float64, unless something is traced.
    """
    if not is_concrete(columns, w):
        return _traced(inputs.assemble(columns[0], columns[1:], w, *flagged), formula, *arguments)
    with on_host():
        return to_device(formula(Rows.of(*map(np.asarray, columns), w.astype(np.float64)), *arguments), w.dtype)  # type: ignore[arg-type]


@compiled
def _traced(rows: Rows, formula: Callable[..., Array], *arguments: Any) -> Array:
    result = formula(rows, *arguments)
    return jnp.where(rows.valid, result, -1) if result.dtype.kind == "i" else nan_unless(rows.valid, result)


def weights(y_true: Any, y_pred: Any, sample_weight: Any) -> Any:
    check_length("y_pred", y_pred, len(y_true), "y_true")
    if len(y_true) == 0:
        raise ValueError("y_true is empty: it has no rows.")
    real = [a.dtype for a in (y_pred, y_true) if a.dtype.kind == "f"]
    return as_weights(sample_weight, len(y_true), arrays.float_dtype([*real, np.int32][0]), "y_true")


def labels(name: str, values: Any, w: Any) -> tuple[Any, Any]:
    """Labels with stand-ins for the missing ones, and where those are."""
    if is_traced(values):
        return values, ~jnp.isfinite(values)
    values, missing = split_missing(name, values)
    if missing is not None and (row := validation.first_with_weight(missing, w)) is not None:
        raise ValueError(f"{name} holds NaN or a missing value in row {row}. Drop that row.")
    if values.dtype.kind == "f" and (fractions := values[values % 1 != 0]).size and len(np.unique(values)) > 2:
        raise ValueError(f"{name} looks continuous ({listed(fractions, 3)}), and this metric needs labels.")
    return values, missing


def label_pair(y_true: Any, y_pred: Any, sample_weight: Any) -> tuple[Any, Any, Any, list[Any]]:
    y_true, y_pred = as_vector("y_true", y_true), as_vector("y_pred", y_pred)
    w = weights(y_true, y_pred, sample_weight)
    (y_true, a), (y_pred, b) = labels("y_true", y_true, w), labels("y_pred", y_pred, w)
    check_same_kind("y_pred", y_pred, y_true)
    for name, own, other in ("y_true", y_true, y_pred), ("y_pred", y_pred, y_true):
        if is_traced(other) and not is_traced(own) and Labels(own).for_jax() is None:
            raise TypeError(f"JAX cannot hold the labels in {name} exactly, to match them with traced ones.")
    if not is_traced(y_pred) and y_pred.dtype.kind == "f" and y_true.dtype.kind != "f" and (y_pred % 1).any():
        raise ValueError("y_pred looks continuous, and this metric needs labels.")
    return y_true, y_pred, w, [a, b]


def find_classes(classes: Any, traced_default: int | None, *vectors: Any) -> Labels:
    """The classes that were given, or else those that occur."""
    if classes is None and not is_traced(vectors):
        return distinct(np.concatenate(comparable(*vectors)))[0]
    if classes is None and traced_default is None:
        raise ValueError(
            "The labels are traced, so their classes cannot be found. Pass classes=, a count or the labels."
        )
    return as_classes(traced_default if classes is None else classes)


def positive_index(known: Labels, positive: Any) -> int:
    """Where the positive class is among `known`: by default last, and `len(known)` if it does not occur."""
    values = known.values.tolist()
    if positive is None:
        # A batch of nothing but 0 has no positives. It is not one in which 0 has become the positive class.
        return len(values) if values in ([0], [-1]) else len(values) - 1
    positive = np.asarray(positive).item()
    if positive not in values and len(values) > 1:
        raise ValueError(f"positive is {positive!r}, which is not among the classes {known}.")
    return [*values, positive].index(positive)


def numbers(name: str, values: Any, w: Any, *, infinite: bool = False) -> tuple[Any, Any]:
    """Real values with 0 for the unusable ones, and the rows that held one."""
    with on_host(not is_traced(values)):
        values = xp.asarray(values)
        faults = xp.isnan(values) if infinite else ~xp.isfinite(values)
        cleaned = xp.where(faults, 0, values)
    unusable = faults.reshape(len(values), -1).any(axis=1)
    if not is_traced(values) and (row := validation.first_with_weight(unusable, w)) is not None:
        raise ValueError(f"{name} holds NaN{'' if infinite else ' or infinity'} in row {row}. Drop that row.")
    return cleaned, unusable
