"""Pictures of rows in a plane."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxml import features, pca
from jaxml._chain import Chain
from jaxml._core.inputs import arrays, checks
from jaxml._core.inputs.frames import names_or_numbers
from jaxml._core.inputs.labels import as_vector, complete, distinct
from jaxml._core.inputs.validation import IN_MEMORY
from jaxml._core.inputs.vectors import check_length, match
from jaxml.plot._drawing import MOST_POINTS, axes_of, colours_for, legend, require, scatter, titled

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_GRID = 250
_MOST_NUMBERS, _MOST_KEYS = 500, 30


def decision_boundary(model: Any, X: Any, y: Any = None, *, ax: "Axes | None" = None) -> "Axes":
    """The regions of a classifier of two columns, with the rows coloured by `y`, or else by their predictions."""
    require(model, "classes", "a classifier")
    points, names = _plane(model, X)
    classes = distinct(np.asarray(model.classes))[0]
    y = as_vector("y", model.predict(X) if y is None else y)
    check_length("y", y, len(points), "X")
    index = match("y", complete("y", y), classes, np.ones(len(y)))[0]
    ax, (across, up, grid), colours = axes_of(ax), _grid(points), colours_for(len(classes))
    scores = np.asarray(model.decision_function(grid)).reshape(_GRID, _GRID, -1)
    scores = np.concatenate([-scores, scores], axis=2) if scores.shape[2] == 1 else scores
    scores = np.nan_to_num(scores.astype(float), neginf=-1e38)
    for k in np.unique(scores.argmax(axis=2)):
        lead = scores[..., k] - np.delete(scores, k, axis=2).max(axis=2)
        ax.contourf(across, up, lead, [0, np.inf], colors=[colours[k]], alpha=0.15)
        if lead.min() < 0 < lead.max():
            ax.contour(across, up, lead, [0], colors="0.3", linewidths=0.8)
    dots = [scatter(ax, points[index == k], len(points), color=colours[k]) for k in range(len(classes))]
    legend(ax, dots, classes.values)
    return titled(ax, *names)


def clusters(model: Any, X: Any, *, ax: "Axes | None" = None) -> "Axes":
    """The rows coloured by their cluster under k-means or a mixture, with its number at the mean of its rows.

    More than two columns are shown on their first two principal axes, after a chain's transforms.
    """
    model = model.best_model if hasattr(model, "ks") else model
    require(model, "restart_costs", "k-means or a mixture")
    labels = np.asarray(model.predict(X))
    if isinstance(model, Chain) and not _is_a_plane(X):
        model, X = model.steps[-1], model._prepared(X, None)
    points, names = (X, ()) if arrays.is_sparse(X) else _numbers(model, X)
    if points.shape[1] > 2 or not names:
        axes = pca.fit(points, min(2, *points.shape), allow_missing=bool(names and np.isnan(points).any()))
        shares = zip(("first", "second"), axes.explained_ratio.tolist(), strict=False)
        points = np.asarray(axes.transform(points))
        names = tuple(f"{which} principal axis, {share:.1%} of the variance" for which, share in shares)
    if points.shape[1] == 1:
        points, names = np.column_stack([points, labels]), (*names, "cluster")
    ax, shown, found = axes_of(ax), slice(None, None, -(-len(points) // MOST_POINTS)), np.unique(labels)
    colours, counts = colours_for(found[-1] + 1), np.bincount(labels)[found]
    scatter(ax, points[shown], len(points[shown]), c=colours[labels[shown]])
    means = np.transpose([np.bincount(labels, np.nan_to_num(column))[found] / counts for column in points.T])
    size = 170 if len(found) <= 50 else 60
    ax.scatter(means[:, 0], means[:, 1], s=size, color="white", edgecolors=colours[found].tolist())
    for cluster, mean in zip(found[:_MOST_NUMBERS], means, strict=False):
        ax.text(mean[0], mean[1], str(cluster), ha="center", va="center_baseline", size=8 if len(found) <= 50 else 5)
    if len(found) <= _MOST_KEYS:
        dots = [ax.plot([], [], "o", color=colours[cluster])[0] for cluster in found]
        texts = [f"{cluster}: {count:,} rows" for cluster, count in zip(found, counts, strict=True)]
        sizes: Any = {"ncols": -(-len(found) // 15), "fontsize": "x-small" if len(found) > 8 else None}
        ax.legend(dots, texts, title="cluster", loc="upper left", bbox_to_anchor=(1, 1), frameon=False, **sizes)
    return titled(ax, *names)


def _is_a_plane(X: Any) -> bool:
    """Whether `X` is one or two columns of numbers."""
    try:
        return checks.as_matrix(X, None, IN_MEMORY)[0].shape[1] <= 2
    except (TypeError, ValueError):
        return False


def density(model: Any, X: Any, *, ax: "Axes | None" = None) -> "Axes":
    """The contours of a Gaussian, a mixture or a detector of two columns. A detector's flagged rows are ringed."""
    detects = hasattr(model, "anomaly_score")
    require(model, "anomaly_score" if detects else "log_prob", "a Gaussian, a mixture or a detector")
    points, names = _plane(model, X)

    def score(X: Any) -> np.ndarray:
        return np.asarray(model.anomaly_score(X) if detects else -model.log_prob(X), float)

    ax, (across, up, grid) = axes_of(ax), _grid(points)
    surface = score(grid).reshape(_GRID, _GRID)
    levels = np.unique(np.quantile(score(X), [0.1, 0.3, 0.5, 0.7, 0.9]))
    ax.contour(across, up, surface, levels, colors="C0", linewidths=0.9, linestyles="solid")
    dots = scatter(ax, points, len(points), color="0.45", zorder=0)
    if detects:
        flagged = points[np.asarray(model.predict(X)) == 1]
        if surface.min() < float(model.threshold) < surface.max():
            ax.contour(across, up, surface, [float(model.threshold)], colors="C3", linestyles="dashed")
        rings = scatter(ax, flagged, len(flagged), s=60, facecolors="none", edgecolors="C3", linewidths=1)
        legend(ax, [dots, rings], ["rows", f"flagged: {len(flagged):,}"])
    return titled(ax, *names)


def _numbers(model: Any, X: Any) -> tuple[np.ndarray, tuple[Any, ...]]:
    first = model.steps[0] if isinstance(model, Chain) else model
    if isinstance(first, features.Encoder) and all(levels is None for levels in first.categories):
        X = first._read(X)
    points, names = checks.as_matrix(X, model.feature_names, IN_MEMORY)
    return np.asarray(points, float), names_or_numbers(model.feature_names or names, points.shape[1])


def _plane(model: Any, X: Any) -> tuple[np.ndarray, tuple[Any, ...]]:
    points, names = _numbers(model, X)
    if points.shape[1] != 2:
        raise ValueError(
            f"This picture needs a model of two columns, and X has {points.shape[1]:,}. "
            "Fit one to two of them, or to pca.fit(X, 2).transform(X)."
        )
    return points, names


def _grid(points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    points = np.where(np.isfinite(points), points, np.nan)
    low, high = np.nanmin(points, axis=0), np.nanmax(points, axis=0)
    margin = np.where(high > low, 0.06 * (high - low), 1)
    across, up = np.linspace(low - margin, high + margin, _GRID).T
    return across, up, np.stack(np.meshgrid(across, up), axis=-1).reshape(-1, 2)
