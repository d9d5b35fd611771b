"""Metrics of predicted labels."""

from typing import Any

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core import platform
from jaxml._core.data import settings
from jaxml._core.data.labels import Labels
from jaxml._core.data.rows import Rows, weight_by_label
from jaxml._core.data.vectors import match
from jaxml._core.host import xp
from jaxml._core.math.linalg import safe_divide, segment_sum
from jaxml.metrics import _inputs


def accuracy(y_true: Any, y_pred: Any, *, sample_weight: Any = None) -> Float[Array, ""]:
    """The share of rows whose label is predicted."""
    y_true, y_pred, w, flagged = _inputs.label_pair(y_true, y_pred, sample_weight)
    return _inputs.measure(_share, ((y_true == y_pred)[:, None],), w, flagged)


def _share(rows: Rows) -> Array:
    return rows.sum(lambda hit, w: xp.sum(w * hit[:, 0])) / rows.weight


def confusion_matrix(y_true: Any, y_pred: Any, *, classes: Any = None, sample_weight: Any = None) -> Array:
    """`[K, K]` counts, a row for each true class and a column for each predicted one, in sorted order.

    They are integers, or sums of `sample_weight`. Traced labels are taken to be 0 and 1 without `classes`.
    """
    given, known = _indexed(y_true, y_pred, classes, 2, sample_weight)
    platform.require_memory(16 * len(known) ** 2, f"A confusion matrix of {len(known):,} classes", "Use f1 instead.")
    return _inputs.measure(_confusion, *given, len(known), sample_weight is None)


def _confusion(rows: Rows, classes: int, whole: bool) -> Array:
    true, predicted, w = rows.columns
    cells = true[:, 0] * classes + predicted
    counts = segment_sum(w.astype(np.int32), cells, classes**2) if whole else weight_by_label(cells, w, classes**2)
    return counts.reshape(classes, classes)


def precision(
    y_true: Any,
    y_pred: Any,
    *,
    positive: Any = None,
    average: str | None = "binary",
    classes: Any = None,
    sample_weight: Any = None,
) -> Array:
    """The share of predicted positives that are right; 0 if there are none. See `f1` for the arguments."""
    return _rate(0.0, y_true, y_pred, positive, average, classes, sample_weight)


def recall(
    y_true: Any,
    y_pred: Any,
    *,
    positive: Any = None,
    average: str | None = "binary",
    classes: Any = None,
    sample_weight: Any = None,
) -> Array:
    """The share of true positives that are found; 0 if there are none. See `f1` for the arguments."""
    return _rate(1.0, y_true, y_pred, positive, average, classes, sample_weight)


def f1(
    y_true: Any,
    y_pred: Any,
    *,
    positive: Any = None,
    average: str | None = "binary",
    classes: Any = None,
    sample_weight: Any = None,
) -> Array:
    """`2PR / (P + R)`, from precision and recall; 0 if undefined.

    Args:
        positive: the class to score against the rest; by default the last in sorted order.
        average: `"binary"` scores `positive`. Over all classes: `"macro"` (the plain mean), `"weighted"` (by
            each class's true count), `"micro"` (of the pooled counts), or `None` for one score per class.
        classes: a count or the labels. Traced labels are taken to be 0 and 1 if `average` is `"binary"`.
    """
    return _rate(0.5, y_true, y_pred, positive, average, classes, sample_weight)


def _rate(
    of_true: float, y_true: Any, y_pred: Any, positive: Any, average: str | None, classes: Any, sample_weight: Any
) -> Array:
    """Hits over a blend of the true and predicted counts, which is each of the three metrics."""
    if average is not None:
        settings.choice("average", average, ["binary", "macro", "weighted", "micro"])
    if positive is not None and average != "binary":
        raise ValueError(f"positive picks one class, and average={average!r} uses all. Pass only one of them.")
    given, known = _indexed(y_true, y_pred, classes, 2 if average == "binary" else None, sample_weight)
    chosen = _inputs.positive_index(known, positive)
    return _inputs.measure(_averaged, *given, of_true, chosen, len(known), average)


def _averaged(rows: Rows, of_true: float, positive: int, classes: int, average: str | None) -> Array:
    true, predicted, w = rows.columns[0][:, 0], *rows.vectors
    pairs = (predicted, w * (true == predicted)), (true, w), (predicted, w)
    hits, true, predicted = (weight_by_label(labels, amounts, classes) for labels, amounts in pairs)
    tries = of_true * true + (1 - of_true) * predicted
    if average is None:
        result = safe_divide(hits, tries)
    elif average == "micro":
        result = xp.sum(hits) / xp.sum(tries)
    else:
        shares = {"binary": xp.arange(classes) == positive, "macro": true + predicted > 0, "weighted": true}[average]
        result = safe_divide(xp.sum(shares * safe_divide(hits, tries)), xp.sum(shares, dtype=hits.dtype))
    return result


def _indexed(
    y_true: Any, y_pred: Any, classes: Any, traced_default: int | None, sample_weight: Any
) -> tuple[tuple[Any, Any, Any], Labels]:
    """For `measure`, with the class indices `(true, predicted)` as the columns."""
    y_true, y_pred, w, flagged = _inputs.label_pair(y_true, y_pred, sample_weight)
    known = _inputs.find_classes(classes, traced_default, y_true, y_pred)
    (true, a), (predicted, b) = (match("y_true", y_true, known, w), match("y_pred", y_pred, known, w))
    return ((true[:, None], predicted), w, [*flagged, a, b]), known
