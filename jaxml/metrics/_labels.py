"""Metrics of predicted labels."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxml._core import hardware
from jaxml._core.data import inputs, settings
from jaxml._core.data.labels import Labels
from jaxml._core.data.rows import Rows
from jaxml._core.data.vectors import match
from jaxml._core.math.linalg import safe_divide
from jaxml.metrics import _inputs


def accuracy(y_true: Any, y_pred: Any, *, sample_weight: Any = None) -> Float[Array, ""]:
    """The share of rows whose label is predicted."""
    y_true, y_pred, w, flagged = _inputs.label_pair(y_true, y_pred, sample_weight)
    return _share(inputs.assemble((y_true == y_pred)[:, None], (), w, *flagged))


@jax.jit
def _share(rows: Rows) -> Array:
    return rows.sum(lambda hit, w: jnp.sum(w * hit[:, 0])) / rows.weight


def confusion_matrix(y_true: Any, y_pred: Any, *, classes: Any = None, sample_weight: Any = None) -> Array:
    """`[K, K]` counts, a row for each true class and a column for each predicted one, in sorted order.

    They are integers, or sums of `sample_weight`. Traced labels are taken to be 0 and 1 without `classes`.
    """
    rows, known = _indexed(y_true, y_pred, classes, 2, sample_weight)
    hardware.require_memory(16 * len(known) ** 2, f"A confusion matrix of {len(known):,} classes", "Use f1 instead.")
    return _confusion(rows, len(known), sample_weight is None)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _confusion(rows: Rows, classes: int, whole: bool) -> Array:
    def count(true: Array, predicted: Array, w: Array) -> Array:
        w = w.astype(jnp.int32) if whole else w
        return jnp.zeros((classes, classes), w.dtype).at[true[:, 0], predicted].add(w)

    return jnp.where(jnp.isnan(rows.weight), -1 if whole else jnp.nan, rows.sum(count, at_least=classes**2))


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
    rows, known = _indexed(y_true, y_pred, classes, 2 if average == "binary" else None, sample_weight)
    chosen = _inputs.positive_index(known, positive)
    return _averaged(rows, of_true, chosen, len(known), average)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _averaged(rows: Rows, of_true: float, positive: int, classes: int, average: str | None) -> Array:
    def count(true: Array, predicted: Array, w: Array) -> list[Array]:
        pairs = (w * (true[:, 0] == predicted), predicted), (w, true[:, 0]), (w, predicted)
        return [jax.ops.segment_sum(*pair, classes) for pair in pairs]

    hits, true, predicted = rows.sum(count, at_least=classes)
    tries = of_true * true + (1 - of_true) * predicted
    if average is None:
        result = safe_divide(hits, tries)
    elif average == "micro":
        result = jnp.sum(hits) / jnp.sum(tries)
    else:
        shares = {"binary": jnp.arange(classes) == positive, "macro": true + predicted > 0, "weighted": true}[average]
        result = safe_divide(jnp.sum(shares * safe_divide(hits, tries)), jnp.sum(shares, dtype=hits.dtype))
    return jnp.where(jnp.isnan(rows.weight), jnp.nan, result)


def _indexed(
    y_true: Any, y_pred: Any, classes: Any, traced_default: int | None, sample_weight: Any
) -> tuple[Rows, Labels]:
    """Rows `(true, predicted, w)` of class indices."""
    y_true, y_pred, w, flagged = _inputs.label_pair(y_true, y_pred, sample_weight)
    known = _inputs.find_classes(classes, traced_default, y_true, y_pred)
    (true, a), (predicted, b) = (match("y_true", y_true, known, w), match("y_pred", y_pred, known, w))
    return inputs.assemble(true[:, None], (predicted,), w, *flagged, a, b), known
