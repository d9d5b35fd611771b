"""Cross-validation over a grid of settings."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxml._chain import UntraceableStepError
from jaxml._core.backend import platform
from jaxml._core.backend.control import at_index
from jaxml._core.backend.namespace import in_numpy, xp
from jaxml._core.info import warn
from jaxml._core.inputs import settings
from jaxml._core.inputs.calls import on_whole_rows
from jaxml._core.inputs.results import can_be_read, explain
from jaxml._core.inputs.text import listed
from jaxml._core.solve.status import succeeded
from jaxml.features._encode import Encoder
from jaxml.selection._folds import as_folds, is_leave_one_out
from jaxml.selection._inputs import as_grid, last_of, strata
from jaxml.selection._job import Job, models_in, report, with_groups
from jaxml.selection._path import is_linear
from jaxml.selection._scoring import Scoring, as_scoring, require_leave_one_out
from jaxml.selection._search import Search
from jaxml.selection._search_result import CrossValidation, is_number, picked

_TRACED = {"l2", "l1", "C", "gamma", "shrinkage", "smoothing", "confidence", "retain", "false_alarm_rate", "tol"}
# A search under `vmap` compiles for seconds, which this many fits repay if they add up to this many numbers. A fit's
# steps in Python count as `_OVERHEAD` numbers.
_MANY_FITS, _MANY_NUMBERS, _OVERHEAD = 32, 2**22, 15_000
_MANY_LINEAR_FITS = 2000  # on a CPU, where each takes milliseconds


@on_whole_rows
def cross_validate(
    fit: Callable[..., Any],
    X: Any,
    y: Any = None,
    *,
    grid: Mapping[str, Any] | None = None,
    folds: Any = 5,
    metric: Any = None,
    groups: Any = None,
    sample_weight: Any = None,
    key: Any = 0,
    **keywords: Any,
) -> CrossValidation:
    """Score each combination of settings on held-out rows, and fit the best to all of them.

    It also runs under `jit`, `vmap` and `grad`, for a grid of numbers that change no shape. The folds are then those of
    the concrete call, but a traced `y` does not stratify them, and traced weights count as 1 for them. A fit that
    fails, or whose score is NaN, shows in `converged`.

    Args:
        fit: a model's `fit`, a chain, or any function like them that takes `sample_weight`.
        X: what `fit` takes, but not sharded.
        y: for `fit` and the metric, or for the metric alone if `fit` takes none.
        grid: the values of each setting. In a large search, penalties and the like are mapped over by `vmap`.
        folds: a count, for folds that are shuffled and, for a classifier, stratified; or `(train, test)` pairs of
            row indices, such as a scikit-learn splitter's `split(X, y)`. `"loo"` scores a linear model's
            `leave_one_out`, at one fit for each setting, as one fold. A chain's first steps then see all the rows.
        metric: a name from `metrics`, `"log_prob"` for a density, or `f(model, X, y, sample_weight)`, which is
            given all the rows, with weight 0 for those that trained, and for which higher is better. By default
            `"accuracy"`, `"r2"`, `"log_prob"`, for `glm` the mean `"deviance"`, and for ratings `"rmse"` or, with
            `implicit=True`, `"ndcg_at_k"`. That and `"recall_at_k"` look for each user's held-out entries among the
            top 10 of the items that the user did not rate in training. Of a list of metrics, the first picks the best
            settings.
        groups: `[m]` labels, such as patients' ids. Each group's rows stay within one fold.
        sample_weight: `[m]`, for the fits and the metric.
        key: a JAX key or an integer seed, for the shuffle.
        keywords: passed on to `fit`.
    """
    grid = as_grid(grid, keywords)
    can_read = can_be_read(X, y, sample_weight, grid, keywords)
    mapped = _numeric(grid, can_read)
    job = Job(fit, X, y, sample_weight, with_groups(fit, keywords, groups), grid)
    like = job.first_fit({name: values[0] for name, values in grid.items()})
    drawn = as_folds(folds, job.known_w, strata(job, like), settings.as_seed(key), groups)
    scorings = [as_scoring(each, job, like) for each in (metric if isinstance(metric, list | tuple) else [metric])]
    names = [scoring.name for scoring in scorings]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"metric must list at least one metric, and no two of one name, not [{listed(names)}].")
    if is_leave_one_out(folds):
        require_leave_one_out(like)
        if not all(isinstance(scoring, Scoring) for scoring in scorings):
            raise TypeError("folds='loo' takes a metric by name. For your own, use cross_predict with folds='loo'.")

    looped = [name for name in grid if name not in mapped]
    search = Search(job, drawn, scorings, _every_combination(grid, mapped), is_leave_one_out(folds), can_read)
    results = None
    if can_read and not search.leaves_out and _is_worth_mapping(like, job, len(drawn) * search.count):
        with contextlib.suppress(UntraceableStepError):
            results = [search.at_once(others) for others in _combinations(grid, looped)]
    results = results or [search.in_turn(others, job.folds_at_once(like)) for others in _combinations(grid, looped)]

    shape, order = [len(grid[name]) for name in looped + mapped], [(looped + mapped).index(name) for name in grid]

    def by_setting(*parts: Any) -> Any:
        return xp.stack(parts).swapaxes(1, 2).reshape(*shape, len(drawn), -1).transpose(-1, *order, -2)

    *tables, models = zip(*results, strict=True)
    scores, undefined, (codes,) = (in_numpy(by_setting, *parts) for parts in tables)
    report("cross_validate", codes, job.keyword("tol"))
    explain(lambda *found: _explain(scorings, search.leaves_out, *found), scores, undefined)
    best = in_numpy(_best_place, scores[0] * (-1 if scorings[0].lower_is_better else 1))
    if models[0] is None:
        model = job(sample_weight, picked(grid, int(best) if can_read else best))
    else:
        model = at_index(models[0], (0, best))
    traced = {name: values for name, values in grid.items() if not isinstance(values, list)}
    fixed = tuple((name, None if name in traced else tuple(values)) for name, values in grid.items())
    is_scored = True if can_read else ~jnp.isnan(scores[0])  # a concrete call has warned
    return CrossValidation(model, succeeded(codes) & is_scored, tuple(scores), best, traced, fixed, tuple(names))


def _best_place(merits: Any) -> Any:
    means = merits.mean(axis=-1).ravel()
    return xp.argmax(xp.where(xp.isnan(means), -np.inf, xp.maximum(means, np.finfo(means.dtype).min)))


def _explain(scorings: list[Any], leaves_out: bool, scores: np.ndarray, undefined: np.ndarray) -> None:
    is_nan, name = np.isnan(scores[0]).reshape(-1, scores.shape[-1]), scorings[0].name
    lost = "With folds='loo', a row of leverage 1 or separable classes leave the scores open. Try a larger l2."
    if is_nan.any(axis=1).all():
        cause = f" in fold {np.argmax(is_nan.any(axis=0))}, whose rows may all have one y. Use fewer folds, or another."
        raise ValueError(f"The metric {name} is NaN" + (f". {lost}" if leaves_out else cause))
    for scoring, own, flags in zip(scorings, scores, undefined, strict=True):
        causes = [*scoring.causes, lost if leaves_out else "Use fewer folds, or another metric."]
        _warn_of_undefined(scoring.name, np.isnan(own), flags, causes, scoring is scorings[0])


def _numeric(grid: dict[str, Any], can_read: bool) -> list[str]:
    """The settings that may be traced. A traced call cannot vary any other, since the model's shapes might differ."""

    def is_numeric(name: str, values: Any) -> bool:
        if not isinstance(values, list):
            return True
        is_real = not can_read and any(isinstance(value, float) for value in values)
        return all(map(is_number, values)) and (name in _TRACED or is_real)

    found = [name for name, values in grid.items() if is_numeric(name, values)]
    if not can_read and (others := [name for name in grid if name not in found and len(grid[name]) > 1]):
        raise TypeError(
            f"Under jit, vmap or grad, grid can vary only numbers that change no shape, such as a penalty, and not "
            f"{listed(others)}. Make a call for each value, or call cross_validate outside them."
        )
    return found


def _every_combination(grid: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """For each of `names`, a vector of its value in each."""
    vectors = [np.array(grid[name], float) if isinstance(grid[name], list) else grid[name] for name in names]
    return dict(zip(names, in_numpy(_crossed, vectors), strict=True))


def _crossed(vectors: list[Any]) -> list[Any]:
    return [a.ravel() for a in xp.meshgrid(*vectors, indexing="ij")]


def _warn_of_undefined(
    name: str, is_nan: np.ndarray, undefined: np.ndarray, causes: Iterable[str], picks: bool
) -> None:
    for flags, verdict in (
        (is_nan, "NaN" + ", so their settings cannot be best" * picks),
        (undefined & ~is_nan, "undefined"),
    ):
        if flags.any():
            folds = listed(np.flatnonzero(flags.reshape(-1, flags.shape[-1]).any(axis=0)))
            scope = f"{flags.sum():,} of {flags.size:,} scores of {name}, in fold {folds}, are {verdict}."
            warn(" ".join([f"cross_validate: {scope}", *causes]), UserWarning)


def _combinations(grid: dict[str, list[Any]], names: list[str]) -> list[dict[str, Any]]:
    return [dict(zip(names, values, strict=True)) for values in itertools.product(*(grid[name] for name in names))]


def _is_worth_mapping(like: Any, job: Job, fits: int) -> bool:
    last, m = last_of(like), job.m
    if is_linear(like) and platform.current().shares_memory and fits < _MANY_LINEAR_FITS:
        return False
    # Under `vmap` a level that a fold lacks still gets a column, all zeros, which would inflate a density.
    if last._ROLE in ("density", "detector") and any(map(_has_levels, models_in(like))):
        return False
    numbers = fits * (m * last._sizes().get("features", 1) + _OVERHEAD)
    return all(step._GAINS_FROM_VMAP for step in models_in(like)) and fits >= _MANY_FITS and numbers > _MANY_NUMBERS


def _has_levels(step: Any) -> bool:
    inner = [step.step] if hasattr(step, "step") else getattr(step, "steps", ())
    return any(map(_has_levels, inner)) or (isinstance(step, Encoder) and any(step._layout.levels))
