"""Checks of the arguments of metrics, and the way from them to a formula."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import stop_gradient
from jaxml._core.backend.linalg import nan_unless
from jaxml._core.backend.namespace import in_numpy, is_concrete, is_traced, on_host, to_device, xp
from jaxml._core.backend.programs import compiled, kernel
from jaxml._core.info import warn
from jaxml._core.inputs import arrays, frames, meshes, placement, text, validation
from jaxml._core.inputs.labels import (
    Labels,
    as_classes,
    as_vector,
    check_same_kind,
    comparable,
    distinct,
    split_missing,
)
from jaxml._core.inputs.precision import warn_if_wiped_out
from jaxml._core.inputs.text import listed
from jaxml._core.inputs.vectors import as_weights, check_length
from jaxml._core.rows.rows import Rows
from jaxml.metrics._undefined import note


def measure(
    formula: Callable[..., Any], columns: tuple[Any, ...], w: Any, flagged: list[Any], *arguments: Any, unless: str = ""
) -> Array:
    """`formula(rows, *arguments)` for rows `(*columns, w)`, of which those that are `flagged` must have no weight.

    NumPy computes it in float64, unless something is traced. If there is a warning `unless`, the formula also gives
    whether it is undefined.
    """
    if not is_concrete(columns, w):
        result = _traced(_rows(columns, w, flagged), formula, *arguments)
    else:
        with on_host():
            result = formula(Rows.of(*map(np.asarray, columns), w.astype(np.float64)), *arguments)  # type: ignore[arg-type]
    if unless:
        result, is_undefined = result
        note(is_undefined, unless)
    return to_device(result, w.dtype)


def _rows(columns: tuple[Any, ...], w: Any, flagged: list[Any]) -> Rows:
    if shards := meshes.shards_for(*columns):
        columns, w, flagged = jax.tree.map(shards.spread, (columns, w, flagged))
    return placement.assemble(columns[0], columns[1:], w, *flagged, shards=shards)


@kernel
def _traced(rows: Rows, formula: Callable[..., Any], *arguments: Any) -> Any:
    def checked(result: Array) -> Array:
        if result.dtype.kind == "b":
            return result
        return jnp.where(rows.valid, result, -1) if result.dtype.kind == "i" else nan_unless(rows.valid, result)

    return jax.tree.map(checked, formula(rows, *arguments))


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


def ranks(values: Any) -> Any:
    """Concrete values of any type as small integers, in the same order."""
    return values if is_traced(values) else np.unique(values, return_inverse=True)[1].astype(np.int32)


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
    if y_true.dtype.kind == y_pred.dtype.kind == "U":
        words = (set(y[y_true != y_pred].tolist()) for y in (y_true, y_pred))
        if pair := text.two_spellings(sorted(word for word in set.union(*words) if len(word) > 1)):
            warn(f"The labels {pair} count as different classes. Spell them alike.", UserWarning)
    if not is_traced(y_true, y_pred):
        y_true, y_pred = comparable(y_true, y_pred)
    return y_true, y_pred, w, [a, b]


def find_classes(classes: Any, traced_default: int | None, *vectors: Any, in_order: bool) -> Labels:
    """The classes that were given, or else those that occur. `in_order` says that their order affects the result."""
    if classes is None and not is_traced(vectors):
        return distinct(np.concatenate(comparable(*vectors)))[0]
    if classes is None and traced_default is None:
        raise ValueError(
            "The labels are traced, so their classes cannot be found. Pass classes=, a count or the labels."
        )
    return as_classes(traced_default if classes is None else classes, in_order=in_order)


def warn_of_another_order(y_true: Any, y_pred: Any, classes: Any) -> None:
    """Where the order of the classes matters: an ordered category or a frame's names may suggest another."""
    if classes is not None:
        return
    if (series := frames.as_series(y_true)) is not None and (order := frames.declared_order(series)):
        as_classes(order, "The order of y_true's categories", in_order=True)
    elif frames.is_frame(y_pred) and not is_traced(y_true):
        names = frames.lined_up("y_pred", y_pred)[1] or ()
        if set(names) >= set(as_vector("y_true", y_true).tolist()):
            as_classes(names, "The order of y_pred's columns", in_order=True)


def positive_index(known: Labels, positive: Any) -> int:
    """Where the positive class is among `known`: by default last, and `len(known)` if it does not occur."""
    values = known.values.tolist()
    if positive is None:
        if len(values) == 1 and values[0] not in (-1, 0, 1):
            note(
                True,
                f"The only class is {known}, so which is positive is undefined, and it is taken to be that one. "
                "Pass positive= or classes=.",
            )
        # A batch of nothing but 0 has no positives. It is not one in which 0 has become the positive class.
        return len(values) if values in ([0], [-1]) else len(values) - 1
    positive = np.asarray(positive).item()
    if positive not in values and len(values) > 1:
        raise ValueError(f"positive is {positive!r}, which is not among the classes {known}.")
    return [*values, positive].index(positive)


def numbers(name: str, values: Any, w: Any, *, infinite: bool = False) -> tuple[Any, Any]:
    """Real values with 0 for the unusable ones, and the rows that held one."""
    with on_host(not is_traced(values)):
        cleaned, unusable = _cleaned(xp.asarray(values), infinite)
    if not is_traced(values) and (row := validation.first_with_weight(unusable, w)) is not None:
        raise ValueError(f"{name} holds NaN{'' if infinite else ' or infinity'} in row {row}. Drop that row.")
    return cleaned, unusable


@compiled
def _cleaned(values: Array, infinite: bool) -> tuple[Array, Any]:
    faults = xp.isnan(values) if infinite else ~xp.isfinite(values)
    return xp.where(faults, 0, values), faults.reshape(len(values), -1).any(axis=1)


def errors(y_true: Any, y_pred: Any, sample_weight: Any, needs_spread: bool) -> tuple[Any, Any, list[Any]]:
    """The columns `(y_true less one of its values, error)`, the weights, and the rows that must have none. Concrete
    ones are subtracted before they are rounded."""
    y_true, y_pred = as_vector("y_true", y_true), as_vector("y_pred", y_pred)
    w = weights(y_true, y_pred, sample_weight)
    (y_true, a), (y_pred, b) = numbers("y_true", y_true, w), numbers("y_pred", y_pred, w)
    wide = w.dtype if is_traced(y_true, y_pred) else np.float64
    for name, values in ("y_true", y_true), ("y_pred", y_pred):
        warn_if_wiped_out(name, values, wide, w)
    y_true, y_pred = y_true.astype(wide), y_pred.astype(wide)
    base = in_numpy(lambda y, w: stop_gradient(xp.max(xp.where(w > 0, y, -np.inf))), y_true, w)
    if needs_spread and is_concrete(y_true, w) and 0 < np.ptp(y_true[w > 0]) <= 4 * np.spacing(abs(base)):
        note(True, "r2 is undefined, since y_true is constant but for rounding. Use rmse.")
    columns = (y_true - base)[:, None], y_pred - y_true
    columns = columns if is_concrete(columns, w) else jax.tree.map(lambda a: a.astype(w.dtype), columns)
    return columns, w, [a, b]


def probabilities(p: Any, w: Any, *others: Any) -> tuple[Any, Any]:
    """`p [m, K]` in the dtype that it is measured in, and the rows that hold no probabilities."""
    wrong = in_numpy(_are_no_probabilities, p)
    if not is_traced(p) and (row := validation.first_with_weight(wrong, w)) is not None:
        raise ValueError(f"y_pred must hold probabilities, from 0 to 1 and summing to 1, and row {row} does not.")
    return p if p.dtype == np.float64 and is_concrete(p, w, others) else p.astype(w.dtype), wrong


@compiled
def _are_no_probabilities(p: Float[Array, "m K"]) -> Any:
    return ((p < 0) | (p > 1 + 1e-5)).any(axis=1) | ((abs(p.sum(axis=1) - 1) > 0.02) & (p.shape[1] > 1))


def rankable(scores: Any, w: Any, *others: Any) -> Any:
    """Concrete scores as ranks, if a traced call would round them, which would make ties."""
    if is_traced(scores) or is_concrete(w, others) or np.can_cast(scores.dtype, w.dtype):
        return scores
    return np.stack(list(map(ranks, scores.T)), axis=1)
