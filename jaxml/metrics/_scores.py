"""Metrics of probabilities and of scores that rank the rows."""

from typing import Any

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import for_each
from jaxml._core.backend.linalg import eps, safe_divide
from jaxml._core.backend.namespace import xp
from jaxml._core.info import warn
from jaxml._core.inputs import arrays, frames, settings
from jaxml._core.inputs.calls import on_any_rows
from jaxml._core.inputs.labels import Labels, as_vector
from jaxml._core.inputs.vectors import match
from jaxml._core.rows.rows import Rows, weight_by_label
from jaxml.metrics import _inputs


@on_any_rows
def log_loss(y_true: Any, y_pred: Any, *, classes: Any = None, sample_weight: Any = None) -> Float[Array, ""]:
    """The mean of `-log p(true class)`, where a probability counts as at least the epsilon of its dtype.

    `y_pred` is `[m, K]` probabilities in the order of the sorted classes, or `[m]` of the last of two. If
    `y_true` lacks a class and its labels are not 0..K-1, pass `classes`.
    """
    return _of_probabilities(_log_loss, y_true, y_pred, classes, sample_weight)


@on_any_rows
def brier(y_true: Any, y_pred: Any, *, classes: Any = None, sample_weight: Any = None) -> Float[Array, ""]:
    """The mean squared error of the probabilities, which are as in `log_loss`.

    For two classes it is that of the last one's, from 0 to 1. For more it is summed over the classes, from 0 to 2.
    """
    return _of_probabilities(_brier, y_true, y_pred, classes, sample_weight)


def _of_probabilities(formula: Any, y_true: Any, y_pred: Any, classes: Any, sample_weight: Any) -> Array:
    _inputs.warn_of_another_order(y_true, y_pred, classes)
    y_true, p, w, flagged = _scored(y_true, y_pred, sample_weight, infinite=False)
    count = max(p.shape[1], 2)
    known = _inputs.find_classes(classes, count, y_true, in_order=True)
    if classes is None and len(known) < count and set(known.values.tolist()) <= set(range(count)):
        if count > 2 and 0 not in known.values:
            warn(
                f"y_true holds only {known}, taken to be among 0 to {count - 1}. Pass classes= to be sure.", UserWarning
            )
        known = Labels(np.arange(count))
    if len(known) != count:
        raise ValueError(f"y_pred is for {count} classes, but the classes are {known}. Pass all of them in classes=.")
    index, unknown = match("y_true", y_true, known, w)
    p, wrong = _inputs.probabilities(p, w, index)
    return _inputs.measure(formula, (p, index), w, [*flagged, wrong, unknown])


def _brier(rows: Rows) -> Array:
    def squares(p: Array, y: Array, w: Array) -> Array:
        classes = xp.arange(rows.n) + (rows.n == 1)
        return xp.sum(w[:, None] * (p - (y[:, None] == classes)) ** 2)

    return rows.sum(squares) / rows.weight / (2 if rows.n == 2 else 1)


def _log_loss(rows: Rows) -> Array:
    def loss(p: Array, y: Array, w: Array) -> Array:
        p = xp.concatenate([1 - p, p], axis=1) if rows.n == 1 else p
        return -xp.sum(
            w * xp.log(xp.maximum(xp.take_along_axis(p, y[:, None], axis=1)[:, 0], eps(p.dtype)).astype(w.dtype))
        )

    return rows.sum(loss) / rows.weight


@on_any_rows
def roc_auc(
    y_true: Any, y_pred: Any, *, positive: Any = None, classes: Any = None, sample_weight: Any = None
) -> Float[Array, ""]:
    """The chance that a positive row scores above a negative one, a tie counting half.

    `y_pred` is `[m]` scores of `positive`, which is by default the last of two classes. With `[m, K]` scores,
    each class is ranked against the rest, and the result is that of `positive` or else their mean.
    """
    return _ranked(_roc_auc, y_true, y_pred, positive, classes, sample_weight)


@on_any_rows
def average_precision(
    y_true: Any, y_pred: Any, *, positive: Any = None, classes: Any = None, sample_weight: Any = None
) -> Float[Array, ""]:
    """The mean, over the positive rows, of the precision at each one's score. The arguments are `roc_auc`'s."""
    return _ranked(_average_precision, y_true, y_pred, positive, classes, sample_weight)


def _scored(y_true: Any, y_pred: Any, sample_weight: Any, infinite: bool) -> tuple[Any, Any, Any, list[Any]]:
    y_true, (scores, _) = as_vector("y_true", y_true), arrays.as_numbers("y_pred", y_pred)
    if scores.ndim not in (1, 2):
        raise ValueError(f"y_pred must have shape [m] or [m, K], not {list(scores.shape)}.")
    scores = arrays.as_array(scores)
    w = _inputs.weights(y_true, scores, sample_weight)
    y_true, missing = _inputs.labels("y_true", y_true, w)
    scores, unusable = _inputs.numbers("y_pred", scores.reshape(len(w), -1), w, infinite=infinite)
    return y_true, scores, w, [missing, unusable]


def _ranked(metric: Any, y_true: Any, y_pred: Any, positive: Any, classes: Any, sample_weight: Any) -> Array:
    if positive is None or frames.is_frame(y_pred) or np.ndim(y_pred) > 1:
        _inputs.warn_of_another_order(y_true, y_pred, classes)
    y_true, scores, w, flagged = _scored(y_true, y_pred, sample_weight, infinite=True)
    columns = scores.shape[1]
    known = _inputs.find_classes(classes, max(columns, 2), y_true, in_order=columns > 1 or positive is None)
    index, unknown = match("y_true", y_true, known, w)
    if columns > 1 and columns != len(known):
        raise ValueError(f"y_pred has {columns} columns, but the classes are {known}. Each needs one, and rows.")
    if columns == 1 and len(known) > 2 and positive is None:
        raise ValueError(f"y_true has {len(known)} classes. Say which y_pred scores with positive=, or give [m, K].")
    one = positive is not None or len(known) <= 2
    targets = np.array([_inputs.positive_index(known, positive)]) if one else np.arange(columns)

    def lacks_a_class(index: Any, w: Any) -> bool:
        totals = np.bincount(index, w, len(known) + 1)
        return bool((totals[targets] == 0).any() or (metric is _roc_auc and np.count_nonzero(totals) < 2))

    message = "y_true has only one class, or lacks the positive one, so there is nothing to rank."
    settings.refuse(lacks_a_class, message, index, w)
    scores = _inputs.rankable(scores if columns == 1 else scores[:, targets], w, index)
    return _inputs.measure(metric, (scores, index), w, [*flagged, unknown], targets)


def _mean_over_classes(area: Any, rows: Rows, targets: Array) -> Array:
    """The mean of `area(hits, misses)`, the weights of each distinct score from the highest down."""
    scores, y, w = rows.columns

    def of_class(column: tuple[Array, Array]) -> Array:
        order = xp.argsort(column[0])[::-1]
        ordered, hit = column[0][order], y[order] == column[1]
        tie = xp.cumsum(ordered != xp.concatenate([ordered[:1], ordered[:-1]]))
        return area(*(weight_by_label(tie, w[order] * side, len(w)) for side in (hit, ~hit)))

    return xp.mean(for_each(of_class, (scores.T, targets)))


def _roc_auc(rows: Rows, targets: Array) -> Array:
    def area(hits: Array, misses: Array) -> Array:
        return xp.sum(misses / xp.sum(misses) * (xp.cumsum(hits) - hits / 2)) / xp.sum(hits)

    return _mean_over_classes(area, rows, targets)


def _average_precision(rows: Rows, targets: Array) -> Array:
    def area(hits: Array, misses: Array) -> Array:
        return xp.sum(hits * safe_divide(xp.cumsum(hits), xp.cumsum(hits + misses))) / xp.sum(hits)

    return _mean_over_classes(area, rows, targets)
