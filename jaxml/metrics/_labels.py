"""Metrics of predicted labels."""

from typing import Any

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend import platform
from jaxml._core.backend.linalg import safe_divide, segment_sum
from jaxml._core.backend.namespace import xp
from jaxml._core.inputs import settings
from jaxml._core.inputs.calls import on_any_rows
from jaxml._core.inputs.labels import Labels
from jaxml._core.inputs.vectors import match
from jaxml._core.rows.rows import Rows, weight_by_label
from jaxml.metrics import _inputs
from jaxml.metrics._undefined import note

# For each metric, the share of the true count in its denominator, and what leaves that at 0.
_RATES = {
    "precision": (0.0, "is never predicted"),
    "recall": (1.0, "is not in y_true"),
    "f1": (0.5, "is in neither y_true nor y_pred"),
}


@on_any_rows
def accuracy(y_true: Any, y_pred: Any, *, sample_weight: Any = None) -> Float[Array, ""]:
    """The share of rows whose label is predicted."""
    y_true, y_pred, w, flagged = _inputs.label_pair(y_true, y_pred, sample_weight)
    return _inputs.measure(_share, ((y_true == y_pred)[:, None],), w, flagged)


def _share(rows: Rows) -> Array:
    return rows.sum(lambda hit, w: xp.sum(w * hit[:, 0])) / rows.weight


@on_any_rows
def confusion_matrix(y_true: Any, y_pred: Any, *, classes: Any = None, sample_weight: Any = None) -> Array:
    """`[K, K]` counts, a row for each true class and a column for each predicted one, in sorted order.

    They are integers, or sums of `sample_weight`. Without `classes`, labels that are traced, or all 0, or all 1, are
    taken to be 0 and 1.
    """
    given, known = indexed(y_true, y_pred, classes, 2, sample_weight, in_order=True)
    if classes is None and len(known) == 1:
        if known.values[0] in (0, 1):
            return confusion_matrix(y_true, y_pred, classes=2, sample_weight=sample_weight)
        note(True, f"The only class is {known}, so the confusion matrix is 1 × 1. Pass all of them in classes=.")
    platform.require_memory(16 * len(known) ** 2, f"A confusion matrix of {len(known):,} classes", "Use f1 instead.")
    return _inputs.measure(_confusion, *given, len(known), sample_weight is None)


def _confusion(rows: Rows, classes: int, whole: bool) -> Array:
    true, predicted, w = rows.columns
    cells = true[:, 0] * classes + predicted
    counts = (
        segment_sum(w.astype(np.int32), cells, classes**2)
        if whole
        else weight_by_label(cells, w, classes**2, rows.shards)
    )
    return counts.reshape(classes, classes)


@on_any_rows
def precision(
    y_true: Any,
    y_pred: Any,
    *,
    positive: Any = None,
    average: str | None = "binary",
    classes: Any = None,
    sample_weight: Any = None,
) -> Array:
    """The share of predicted positives that are right; 0, with a warning, if there are none. See `f1`."""
    return _rate("precision", y_true, y_pred, positive, average, classes, sample_weight)


@on_any_rows
def recall(
    y_true: Any,
    y_pred: Any,
    *,
    positive: Any = None,
    average: str | None = "binary",
    classes: Any = None,
    sample_weight: Any = None,
) -> Array:
    """The share of true positives that are found; 0, with a warning, if there are none. See `f1`."""
    return _rate("recall", y_true, y_pred, positive, average, classes, sample_weight)


@on_any_rows
def f1(
    y_true: Any,
    y_pred: Any,
    *,
    positive: Any = None,
    average: str | None = "binary",
    classes: Any = None,
    sample_weight: Any = None,
) -> Array:
    """`2PR / (P + R)`, from precision and recall. If the class occurs nowhere, it is 0, with a warning.

    Args:
        positive: the class to score against the rest; by default the last in sorted order, with a warning if
            there are more than two.
        average: `"binary"` scores `positive`. Over all classes: `"macro"` (the plain mean), `"weighted"` (by
            each class's true count), `"micro"` (of the pooled counts), or `None` for one score per class.
        classes: a count or the labels. Traced labels are taken to be 0 and 1 if `average` is `"binary"`.
    """
    return _rate("f1", y_true, y_pred, positive, average, classes, sample_weight)


def _rate(
    name: str, y_true: Any, y_pred: Any, positive: Any, average: str | None, classes: Any, sample_weight: Any
) -> Array:
    """Hits over a blend of the true and predicted counts, which is each of the three metrics."""
    if average is not None:
        settings.choice("average", average, ["binary", "macro", "weighted", "micro"])
    if positive is not None and average != "binary":
        raise ValueError(f"positive picks one class, and average={average!r} uses all. Pass only one of them.")
    is_binary, (of_true, cause) = average == "binary", _RATES[name]
    in_order = average is None or (is_binary and positive is None)
    given, known = indexed(y_true, y_pred, classes, 2 if is_binary else None, sample_weight, in_order)
    chosen = _inputs.positive_index(known, positive) if is_binary else 0
    note(
        is_binary and positive is None and len(known) > 2,
        f"{name} scores only the last of these {len(known)} classes. Pass average='macro' to score them all, or name "
        "one in positive=.",
    )
    unless = f"{name} is undefined for {'the positive' if is_binary else 'a'} class, which {cause}. It counts as 0."
    return _inputs.measure(_averaged, *given, of_true, chosen, len(known), average, unless=unless)


def _averaged(rows: Rows, of_true: float, positive: int, classes: int, average: str | None) -> tuple[Array, Array]:
    true, predicted, w = rows.columns[0][:, 0], *rows.vectors
    pairs = (predicted, w * (true == predicted)), (true, w), (predicted, w)
    hits, true, predicted = (weight_by_label(labels, amounts, classes, rows.shards) for labels, amounts in pairs)
    tries = of_true * true + (1 - of_true) * predicted
    if average is None:
        return safe_divide(hits, tries), xp.any(tries == 0)
    if average == "micro":
        return xp.sum(hits) / xp.sum(tries), xp.sum(tries) == 0
    shares = {"binary": xp.arange(classes) == positive, "macro": true + predicted > 0, "weighted": true}[average]
    shares = shares.astype(hits.dtype)
    is_undefined = xp.any((shares > 0) & (tries == 0)) | (xp.sum(shares) == 0)
    return safe_divide(xp.sum(shares * safe_divide(hits, tries)), xp.sum(shares)), is_undefined


def indexed(
    y_true: Any, y_pred: Any, classes: Any, traced_default: int | None, sample_weight: Any, in_order: bool
) -> tuple[tuple[Any, Any, Any], Labels]:
    """For `measure`, with the class indices `(true, predicted)` as the columns."""
    if in_order:
        _inputs.warn_of_another_order(y_true, None, classes)
    y_true, y_pred, w, flagged = _inputs.label_pair(y_true, y_pred, sample_weight)
    known = _inputs.find_classes(classes, traced_default, y_true, y_pred, in_order=in_order)
    (true, a), (predicted, b) = (match("y_true", y_true, known, w), match("y_pred", y_pred, known, w))
    return ((true[:, None], predicted), w, [*flagged, a, b]), known
