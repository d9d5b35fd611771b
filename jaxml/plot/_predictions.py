"""Pictures of a classifier's predictions. Call a curve again on the same axes, with another `label`, to compare."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxml import metrics
from jaxml._core.inputs import arrays, settings
from jaxml._core.inputs.labels import as_vector
from jaxml._core.inputs.vectors import as_weights, check_length, label_indices
from jaxml.metrics._labels import indexed
from jaxml.plot._drawing import axes_of, legend, titled

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_CLASSES = 200


def precision_recall(
    y_true: Any,
    scores: Any,
    *,
    positive: Any = None,
    sample_weight: Any = None,
    label: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Precision against recall at every threshold of `[m]` scores, or of `[m, K]` probabilities.

    `positive` is by default the last class. Call it again on the same axes, with another `label`, to compare models.
    """
    area, is_positive, scores, w = _of_positive(metrics.average_precision, y_true, scores, positive, sample_weight)
    hits, calls = _above_each_score(scores, w * is_positive, w)
    recall, precision = np.pad(hits / hits[-1], (1, 0)), np.append(hits[0] / calls[0], hits / calls)
    ax = _curve(ax, recall, precision, label, f"average precision {area:.3f}", "lower left", drawstyle="steps-pre")
    return titled(ax, "recall", "precision")


def roc(
    y_true: Any,
    scores: Any,
    *,
    positive: Any = None,
    sample_weight: Any = None,
    label: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """The true positive rate against the false one, at every threshold. The arguments are `precision_recall`'s."""
    area, is_positive, scores, w = _of_positive(metrics.roc_auc, y_true, scores, positive, sample_weight)
    false, true = (np.pad(a / a[-1], (1, 0)) for a in _above_each_score(scores, w * ~is_positive, w * is_positive))
    ax = _with_diagonal(_curve(ax, false, true, label, f"AUC {area:.3f}", "lower right"))
    return titled(ax, "false positive rate", "true positive rate")


def calibration(
    y_true: Any,
    probabilities: Any,
    *,
    bins: int = 10,
    positive: Any = None,
    sample_weight: Any = None,
    label: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """How often the positive class occurs, against its mean predicted probability, in `bins` of equal width.

    Well calibrated probabilities lie on the diagonal. The other arguments are `precision_recall`'s.
    """
    bins = settings.count("bins", bins, most=1000)
    _, is_positive, p, w = _of_positive(metrics.roc_auc, y_true, probabilities, positive, sample_weight)
    if p.min() < 0 or p.max() > 1 + 1e-5:
        raise ValueError("probabilities must be from 0 to 1. To get them from scores, use selection.calibrate.")
    score = metrics.brier(is_positive, p, classes=[False, True], sample_weight=w)
    index = np.searchsorted(np.linspace(0, 1, bins + 1)[1:-1], p)
    total, predicted, found = (np.bincount(index, w * a) for a in (1, p, is_positive))
    across, up = (a[total > 0] / total[total > 0] for a in (predicted, found))
    ax = _with_diagonal(_curve(ax, across, up, label, f"Brier score {score:.3f}", "best", marker="o", markersize=4))
    return titled(ax, "predicted probability", "share that is positive")


def confusion(
    y_true: Any, y_pred: Any, *, classes: Any = None, sample_weight: Any = None, ax: "Axes | None" = None
) -> "Axes":
    """The counts of `metrics.confusion_matrix`. Each is shaded by its share of the true class."""
    known = indexed(y_true, y_pred, classes, None, sample_weight, in_order=False)[1].values
    if len(known) > _MOST_CLASSES:
        raise ValueError(
            f"There are {len(known):,} classes, and this picture takes {_MOST_CLASSES}. Use metrics.report."
        )
    counts = np.asarray(metrics.confusion_matrix(y_true, y_pred, classes=known, sample_weight=sample_weight))
    ax, shares = axes_of(ax), counts / np.maximum(counts.sum(axis=1, keepdims=True), 1e-30)
    ax.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    size, names = min(10, 150 / len(known)), list(map(str, known))
    for (row, column), count in np.ndenumerate(counts if len(known) <= 30 else np.zeros((0, 0))):
        text, colour = (
            f"{count:,.0f}" if count % 1 == 0 or count >= 100 else f"{count:.3g}",
            "white" if shares[row, column] > 0.5 else "black",
        )
        ax.text(column, row, text, ha="center", va="center", color=colour, size=size)
    is_crowded = sum(map(len, names)) > 40
    ax.set_xticks(range(len(known)), names, parse_math=False, size=size, rotation=90 * is_crowded)
    ax.set_yticks(range(len(known)), names, parse_math=False, size=size)
    return titled(ax, "predicted", "true")


def _of_positive(metric: Any, y_true: Any, scores: Any, positive: Any, sample_weight: Any) -> tuple[Any, ...]:
    """The `metric`, and then of the rows with weight: which are positive, their scores, and their weights."""
    y_true, scores = as_vector("y_true", y_true), np.asarray(arrays.as_numbers("scores", scores)[0], float)
    check_length("scores", scores, len(y_true), "y_true")
    w = as_weights(sample_weight, len(y_true), np.dtype(float), "y_true")
    known, index, _ = label_indices(y_true, None, w, "y_true")
    positive = known.values[-1] if positive is None and len(known) > 1 else positive
    area = metric(y_true, scores, positive=positive, sample_weight=sample_weight)
    place = known.values.tolist().index(np.asarray(known.values[0] if positive is None else positive).item())
    scores = scores.reshape(len(w), -1)[:, place if scores.size > len(w) else 0]
    return area, (index == place)[w > 0], scores[w > 0], w[w > 0]


def _above_each_score(scores: np.ndarray, *weights: np.ndarray) -> list[np.ndarray]:
    _, rank = np.unique(-scores, return_inverse=True)
    return [np.cumsum(np.bincount(rank, w)) for w in weights]


def _curve(ax: "Axes | None", across: Any, up: Any, label: Any, text: str, corner: str, **style: Any) -> "Axes":
    ax = axes_of(ax)
    ax.plot(across, up, label=text if label is None else f"{label}: {text}", gid="curve", **style)
    curves = [line for line in ax.lines if line.get_gid() == "curve"]
    legend(ax, curves, [line.get_label() for line in curves], loc=corner)
    ax.set(xlim=(-0.01, 1.01), ylim=(-0.01, 1.02))
    return ax


def _with_diagonal(ax: "Axes") -> "Axes":
    ax.axline((0, 0), slope=1, color="0.6", linestyle=":", linewidth=1, zorder=0)
    return ax
