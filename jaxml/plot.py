"""Pictures of models and of results. Each draws on `ax`, or on a new figure, and returns the axes.

They need matplotlib, which the `plot` extra brings. A scatter shows at most 20,000 rows, evenly spread.

>>> import numpy as np
>>> from jaxml import pca, plot
>>> X = np.random.default_rng(0).normal(size=(100, 3)) * [5, 2, 1]
>>> plot.explained_variance(pca.fit(X)).get_xlabel()
'components'
"""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxml import features, metrics, pca
from jaxml._chain import Chain
from jaxml._core.data import arrays, inputs
from jaxml._core.data.frames import names_or_numbers
from jaxml._core.data.labels import as_vector, complete, distinct
from jaxml._core.data.text import listed
from jaxml._core.data.validation import IN_MEMORY
from jaxml._core.data.vectors import as_weights, check_length, label_indices, match

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = [
    "clusters",
    "cost_history",
    "decision_boundary",
    "density",
    "explained_variance",
    "precision_recall",
    "sweep",
    "validation_curve",
]

_MOST_POINTS = 20_000
_MOST_ENTRIES = 12
_GRID = 250
_ABOVE = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "ncols": 3, "frameon": False}


def cost_history(model: Any, *, ax: "Axes | None" = None) -> "Axes":
    """The cost after each step of a fit that was given `history=True`; a line for each model of a batch."""
    if model.info.history is None:
        raise ValueError("The model has no history. Fit it with history=True.")
    ax, history = _axes(ax), np.asarray(model.info.history)
    for costs, steps in zip(history.reshape(-1, history.shape[-1]), np.ravel(model.info.steps), strict=True):
        costs = costs[: max(steps, 1)]
        ax.plot(np.arange(1, len(costs) + 1), costs, marker="." if len(costs) <= 50 else None)
    if 0 < 100 * history.min() < history.max():
        ax.set_yscale("log")
    ax.locator_params("x", integer=True)
    return _titled(ax, "step", "cost")


def decision_boundary(model: Any, X: Any, y: Any = None, *, ax: "Axes | None" = None) -> "Axes":
    """The regions of a classifier of two columns, with the rows coloured by `y`, or else by their predictions."""
    _require(model, "classes", "a classifier")
    points, names = _plane(model, X)
    classes = distinct(np.asarray(model.classes))[0]
    y = as_vector("y", model.predict(X) if y is None else y)
    check_length("y", y, len(points), "X")
    index = match("y", complete("y", y), classes, np.ones(len(y)))[0]
    ax, (across, up, grid), colours = _axes(ax), _grid(points), _colours(len(classes))
    scores = np.asarray(model.decision_function(grid)).reshape(_GRID, _GRID, -1)
    scores = np.concatenate([-scores, scores], axis=2) if scores.shape[2] == 1 else scores
    scores = np.nan_to_num(scores.astype(float), neginf=-1e38)
    for k in np.unique(scores.argmax(axis=2)):
        lead = scores[..., k] - np.delete(scores, k, axis=2).max(axis=2)
        ax.contourf(across, up, lead, [0, np.inf], colors=[colours[k]], alpha=0.15)
        if lead.min() < 0 < lead.max():
            ax.contour(across, up, lead, [0], colors="0.3", linewidths=0.8)
    dots = [_scatter(ax, points[index == k], len(points), color=colours[k]) for k in range(len(classes))]
    _legend(ax, dots, classes.values)
    return _titled(ax, *names)


def clusters(model: Any, X: Any, *, ax: "Axes | None" = None) -> "Axes":
    """The rows coloured by their cluster under k-means or a mixture, and a cross at the mean of each cluster's rows.

    More than two columns are shown on their first two principal axes, after a chain's transforms.
    """
    _require(model, "restart_costs", "k-means or a mixture")
    labels = np.asarray(model.predict(X))
    if isinstance(model, Chain) and np.shape(X)[1] > 2:
        model, X = model.steps[-1], model._prepared(X, None)
    points, names = _numbers(model, X)
    if points.shape[1] > 2:
        present = np.where(np.isnan(points), np.nanmean(points, axis=0), points)
        points, names = (
            np.asarray(pca.fit(present, 2).transform(present)),
            ("first principal axis", "second principal axis"),
        )
    elif points.shape[1] == 1:
        points, names = np.column_stack([points, labels]), (*names, "cluster")
    ax, shown, found = _axes(ax), slice(None, None, -(-len(points) // _MOST_POINTS)), np.unique(labels)
    _scatter(ax, points[shown], len(points[shown]), c=_colours(found[-1] + 1)[labels[shown]])
    counts = np.bincount(labels)[found]
    means = [np.bincount(labels, np.nan_to_num(column))[found] / counts for column in points.T]
    ax.scatter(means[0], means[1], marker="X", color="black", edgecolors="white", s=70)
    return _titled(ax, *names)


def sweep(result: Any, *, ax: "Axes | None" = None) -> "Axes":
    """The cost of each k in a `kmeans.sweep`, its score on a second scale, and the best k."""
    if not hasattr(result, "ks") or np.ndim(result.costs) != 1:
        raise TypeError(f"This needs the result of one kmeans.sweep, not {type(result).__name__}.")
    ax = _axes(ax)
    twin: Any = ax.twinx()
    handles = [
        *ax.plot(result.ks, result.costs, "o-", color="C0", markersize=4),
        *twin.plot(result.ks, result.scores, "s-", color="C1", markersize=4),
        ax.axvline(result.best, color="0.5", linestyle=":"),
    ]
    _legend(twin, handles, ["cost", result.criterion, f"best: k={result.best}"], **_ABOVE)
    twin.set_ylabel(result.criterion)
    ax.locator_params("x", integer=True)
    return _titled(ax, "k", "cost")


def explained_variance(model: Any, *, ax: "Axes | None" = None) -> "Axes":
    """Each principal component's share of the variance, and their running total."""
    _require(model, "explained_ratio", "a PCA")
    ax, shares = _axes(ax), np.asarray(model.explained_ratio)[: model.n_components]
    counts = np.arange(1, len(shares) + 1)
    each = ax.stairs(shares, np.append(counts - 0.5, len(counts) + 0.5), fill=True, color="C0", alpha=0.6)
    (total,) = ax.plot(counts, np.cumsum(shares), color="C1", marker="." if len(counts) <= 50 else None)
    _legend(ax, [each, total], ["each", f"in all: {shares.sum():.1%}"], loc="center right")
    ax.set_ylim(0, 1.02)
    ax.locator_params("x", integer=True)
    return _titled(ax, "components", "share of the variance")


def density(model: Any, X: Any, *, ax: "Axes | None" = None) -> "Axes":
    """The contours of a Gaussian, a mixture or a detector of two columns. A detector's flagged rows are ringed."""
    detects = hasattr(model, "anomaly_score")
    _require(model, "anomaly_score" if detects else "log_prob", "a Gaussian, a mixture or a detector")
    points, names = _plane(model, X)

    def score(X: Any) -> np.ndarray:
        return np.asarray(model.anomaly_score(X) if detects else -model.log_prob(X), float)

    ax, (across, up, grid) = _axes(ax), _grid(points)
    surface = score(grid).reshape(_GRID, _GRID)
    levels = np.unique(np.quantile(score(X), [0.1, 0.3, 0.5, 0.7, 0.9]))
    ax.contour(across, up, surface, levels, colors="C0", linewidths=0.9, linestyles="solid")
    dots = _scatter(ax, points, len(points), color="0.45", zorder=0)
    if detects:
        flagged = points[np.asarray(model.predict(X)) == 1]
        if surface.min() < float(model.threshold) < surface.max():
            ax.contour(across, up, surface, [float(model.threshold)], colors="C3", linestyles="dashed")
        rings = _scatter(ax, flagged, len(flagged), s=60, facecolors="none", edgecolors="C3", linewidths=1)
        _legend(ax, [dots, rings], ["rows", f"flagged: {len(flagged):,}"])
    return _titled(ax, *names)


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
    y_true, scores = as_vector("y_true", y_true), np.asarray(arrays.as_numbers("scores", scores)[0], float)
    check_length("scores", scores, len(y_true), "y_true")
    w = as_weights(sample_weight, len(y_true), np.dtype(float), "y_true")
    known, index, _ = label_indices(y_true, None, w, "y_true")
    positive = known.values[-1] if positive is None and len(known) > 1 else positive
    area = metrics.average_precision(y_true, scores, positive=positive, sample_weight=sample_weight)
    positive = known.values[0] if positive is None else positive
    place = known.values.tolist().index(np.asarray(positive).item())
    scores = scores.reshape(len(w), -1)[:, place if scores.size > len(w) else 0]
    _, rank = np.unique(-scores[w > 0], return_inverse=True)
    hits, calls = (np.cumsum(np.bincount(rank, a[w > 0])) for a in (w * (index == place), w))
    ax, name = _axes(ax), "" if label is None else f"{label}: "
    recall, precision = np.append(0, hits / hits[-1]), np.append(hits[0] / calls[0], hits / calls)
    ax.plot(recall, precision, drawstyle="steps-pre", label=f"{name}average precision {area:.3f}", gid="precision")
    curves = [line for line in ax.lines if line.get_gid() == "precision"]
    _legend(ax, curves, [line.get_label() for line in curves], loc="lower left")
    ax.set(xlim=(0, 1.01), ylim=(0, 1.02))
    return _titled(ax, "recall", "precision")


def validation_curve(result: Any, setting: str | None = None, *, ax: "Axes | None" = None) -> "Axes":
    """The mean score of a `cross_validate` along one `setting`, by default the first, with the others at their best.

    The band is one standard deviation of the folds' scores each way.
    """
    if not getattr(result, "grid", None):
        raise TypeError("This needs the result of selection.cross_validate with a grid.")
    setting = next(iter(result.grid)) if setting is None else setting
    if setting not in result.grid:
        raise ValueError(f"setting is {setting!r}, and the grid has {listed(list(result.grid))}.")
    ax, axis, values = _axes(ax), list(result.grid).index(setting), result.grid[setting]
    scores = result.scores[(*result._place[:axis], slice(None), *result._place[axis + 1 :])]
    mean, spread = scores.mean(axis=1), scores.std(axis=1)
    if all(isinstance(value, int | float | np.number) and not isinstance(value, bool) for value in values):
        places = np.array(values, float)
        order = np.argsort(places)
        (line,) = ax.plot(places[order], mean[order], "o-", markersize=4)
        ax.fill_between(
            places[order], (mean - spread)[order], (mean + spread)[order], color=line.get_color(), alpha=0.2
        )
        if places.max() > 30 * (least := places[places > 0].min(initial=np.inf)):
            ax.set_xscale("log") if places.min() > 0 else ax.set_xscale("symlog", linthresh=least)
    else:
        places = np.arange(len(values))
        ax.errorbar(places, mean, spread, fmt="o", capsize=4)
        ax.set_xticks(places, list(map(str, values)), parse_math=False)
    ax.axvline(places[result._place[axis]], color="0.5", linestyle=":")
    return _titled(ax, setting, f"held-out {result.metric}")


def _axes(ax: "Axes | None") -> "Axes":
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.subplots(layout="constrained")[1]


def _require(model: Any, attribute: str, what: str) -> None:
    if not hasattr(model, attribute):
        raise TypeError(f"This picture is of {what}, not of a {type(model).__name__}.")
    if model.batch_shape:
        raise TypeError("This picture is of one model, and this is a batch. Pick one, as in model[0].")


def _numbers(model: Any, X: Any) -> tuple[np.ndarray, tuple[Any, ...]]:
    first = model.steps[0] if isinstance(model, Chain) else model
    if isinstance(first, features.Encoder) and all(levels is None for levels in first.categories):
        X = first._read(X)
    points, names = inputs.as_matrix(X, model.feature_names, IN_MEMORY)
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


def _colours(count: int) -> np.ndarray:
    from matplotlib import colormaps

    if count <= 10:
        return colormaps["tab10"](np.arange(count))
    return colormaps["turbo"](np.arange(count) * 0.618034 % 1)


def _scatter(ax: "Axes", points: np.ndarray, of: int, **style: Any) -> Any:
    """Some of `points`, which are among `of` rows."""
    style = {"s": np.clip(8000 / max(of, 1), 2, 16), "linewidths": 0, "rasterized": of > 5000} | style
    return ax.scatter(*points[:: max(-(-of // _MOST_POINTS), 1)].T, **style)


def _legend(ax: "Axes", handles: list[Any], texts: Any, **style: Any) -> None:
    """Users' text is set afterwards, since matplotlib would typeset dollar signs, and hide a leading underscore."""
    if len(handles) <= _MOST_ENTRIES:
        legend = ax.legend(handles, ["entry"] * len(handles), **style)
        for entry, text in zip(legend.get_texts(), texts, strict=True):
            entry.set(text=str(text), parse_math=False)


def _titled(ax: "Axes", across: Any, up: Any) -> "Axes":
    ax.set_xlabel(str(across), parse_math=False)
    ax.set_ylabel(str(up), parse_math=False)
    return ax
