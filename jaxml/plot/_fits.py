"""Pictures of fits, searches and tables."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxml._core.inputs.text import listed
from jaxml.plot._drawing import axes_of, legend, require, titled

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_ABOVE = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "ncols": 3, "frameon": False}
_MOST_ROWS = 40


def cost_history(model: Any, *, ax: "Axes | None" = None) -> "Axes":
    """The cost after each step of a fit that was given `history=True`; a line for each model of a batch."""
    if model.info.history is None:
        raise ValueError("The model has no history. Fit it with history=True.")
    ax, history = axes_of(ax), np.asarray(model.info.history)
    for costs, steps in zip(history.reshape(-1, history.shape[-1]), np.ravel(model.info.steps), strict=True):
        costs = costs[: max(steps, 1)]
        ax.plot(np.arange(1, len(costs) + 1), costs, marker="." if len(costs) <= 50 else None)
    if 0 < 100 * history.min() < history.max():
        ax.set_yscale("log")
    ax.locator_params("x", integer=True)
    return titled(ax, "step", "cost")


def sweep(result: Any, *, ax: "Axes | None" = None) -> "Axes":
    """The cost of each k in a sweep, its score on a second scale, and the best k."""
    if not hasattr(result, "ks") or np.ndim(result.costs) != 1:
        raise TypeError(f"This needs the result of one kmeans.sweep or mixture.sweep, not {type(result).__name__}.")
    ax = axes_of(ax)
    twin: Any = ax.twinx()
    handles = [
        *ax.plot(result.ks, result.costs, "o-", color="C0", markersize=4),
        *twin.plot(result.ks, result.scores, "s-", color="C1", markersize=4),
        ax.axvline(result.best, color="0.5", linestyle=":"),
    ]
    legend(twin, handles, ["cost", result.criterion, f"best: k={result.best}"], **_ABOVE)
    twin.set_ylabel(result.criterion)
    ax.locator_params("x", integer=True)
    return titled(ax, "k", "cost")


def explained_variance(model: Any, *, ax: "Axes | None" = None) -> "Axes":
    """Each principal component's share of the variance, and their running total."""
    require(model, "explained_ratio", "a PCA")
    ax, shares = axes_of(ax), np.asarray(model.explained_ratio)[: model.n_components]
    counts = np.arange(1, len(shares) + 1)
    each = ax.stairs(shares, np.append(counts - 0.5, len(counts) + 0.5), fill=True, color="C0", alpha=0.6)
    (total,) = ax.plot(counts, np.cumsum(shares), color="C1", marker="." if len(counts) <= 50 else None)
    legend(ax, [each, total], ["each", f"in all: {shares.sum():.1%}"], loc="center right")
    ax.set_ylim(0, 1.02)
    ax.locator_params("x", integer=True)
    return titled(ax, "components", "share of the variance")


def validation_curve(result: Any, setting: str | None = None, *, ax: "Axes | None" = None) -> "Axes":
    """The mean score of a `cross_validate` along one `setting`, by default the first, with the others at their best.

    The band is one standard deviation of the folds' scores each way.
    """
    if not getattr(result, "grid", None):
        raise TypeError("This needs the result of selection.cross_validate with a grid.")
    setting = next(iter(result.grid)) if setting is None else setting
    if setting not in result.grid:
        raise ValueError(f"setting is {setting!r}, and the grid has {listed(list(result.grid))}.")
    ax, axis, values = axes_of(ax), list(result.grid).index(setting), result.grid[setting]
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
    return titled(ax, setting, f"held-out {result.metric}")


def coefficients(result: Any, *, ax: "Axes | None" = None) -> "Axes":
    """A `summary`'s estimates with their intervals, but for the intercept; or importances, ± a standard deviation.

    Of more than 40, the largest are shown.
    """
    if hasattr(result, "std_error"):
        own = slice(int(result.names[0] == "intercept" and len(result.names) > 1), None)
        names, values, low, high = result.names[own], result.estimate[own], result.lower[own], result.upper[own]
        order, title = (
            np.sort(np.argsort(-abs(values))[:_MOST_ROWS]),
            f"estimate, with its {result.level * 100:g}% interval",
        )
    elif hasattr(result, "std"):
        names, values, low, high = result.names, result.mean, result.mean - result.std, result.mean + result.std
        order, title = (
            np.argsort(-values, kind="stable")[:_MOST_ROWS],
            f"how much worse {result.metric} is when shuffled",
        )
    else:
        raise TypeError(f"This needs a summary or a permutation_importance, not {type(result).__name__}.")
    ax, places, is_known = axes_of(ax, height=1.2 + 0.22 * len(order)), np.arange(len(order)), np.isfinite(low)[order]
    ax.axvline(0, color="0.6", linewidth=1)
    ax.hlines(places[is_known], low[order][is_known], high[order][is_known])
    ax.plot(values[order], places, "o", color="C0")
    texts = (f"{names[j]}" + " (not determined)" * (not known) for j, known in zip(order, is_known, strict=True))
    ax.set_yticks(places, list(texts), parse_math=False)
    ax.set_ylim(len(order) - 0.5, -0.5)
    return titled(ax, title, f"the largest {len(order)} of {len(names):,}" * (len(order) < len(names)))
