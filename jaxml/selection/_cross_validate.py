"""Cross-validation over a grid of settings."""

import contextlib
import dataclasses
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxml._chain import UntraceableStepError
from jaxml._core.backend import platform
from jaxml._core.info import warn
from jaxml._core.inputs import settings
from jaxml._core.inputs.calls import on_whole_rows
from jaxml._core.inputs.results import can_be_read
from jaxml._core.inputs.text import listed
from jaxml._core.solve.status import Status, succeeded
from jaxml._core.tables import Table, Tabular
from jaxml.features._encode import Encoder
from jaxml.selection._folds import Fold, as_folds
from jaxml.selection._job import Job, chunks, models_in, report, trials, with_groups
from jaxml.selection._path import along_path, is_linear
from jaxml.selection._scoring import Scoring, as_scoring, last_of, strata

_TRACED = {"l2", "l1", "C", "gamma", "shrinkage", "smoothing", "confidence", "retain", "false_alarm_rate", "tol"}
_MOST_FITS = 10**7
# A search under `vmap` compiles for seconds, which this many fits repay if they add up to this many numbers. A fit's
# steps in Python count as `_OVERHEAD` numbers.
_MANY_FITS, _MANY_NUMBERS, _OVERHEAD = 32, 2**22, 15_000
_MANY_LINEAR_FITS = 2000  # on a CPU, where each takes milliseconds


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class CrossValidation(Tabular):
    """The outcome of `cross_validate`. `print` gives a table of the mean scores.

    Attributes:
        scores: the metric on each fold's held-out rows: an axis for each key of `grid`, then one for the folds.
        best: the settings with the best mean score; of equals, the first.
        model: the fit of all the rows at `best`.
        converged: whether each fit converged, in the shape of `scores`.
        grid: the values of each setting.
        metric: the name of the first metric, which is that of `scores` and `best`.
        all_scores: the `scores` of each metric, by its name.
    """

    scores: np.ndarray
    best: dict[str, Any]
    model: Any
    converged: np.ndarray
    grid: dict[str, list[Any]]
    metric: str
    _place: tuple[int, ...]
    all_scores: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def to_dict(self) -> dict[str, list[Any]]:
        """Columns for `pd.DataFrame` or `pl.DataFrame`, with a row for each fit: its settings, fold and score."""
        *places, folds = np.indices(self.scores.shape).reshape(self.scores.ndim, -1).tolist()
        chosen = {
            name: [_cell(values[i]) for i in index]
            for (name, values), index in zip(self.grid.items(), places, strict=True)
        }
        # Polars refuses a column that starts with an integer and goes on with floats.
        for name, cells in chosen.items():
            if all(map(_is_number, cells)):
                chosen[name] = np.array(cells).tolist()
        results = {name: scores.ravel().tolist() for name, scores in self.all_scores.items()}
        return chosen | {"fold": folds} | results | {"converged": self.converged.ravel().tolist()}

    def _table(self) -> Table:
        folds, each = self.scores.shape[-1], self.to_dict()
        columns = {name: [f"{v:.4g}" if _is_number(v) else v for v in each[name][::folds]] for name in self.grid}
        for name, scores in self.all_scores.items():
            columns[name] = [f"{own.mean():.4g} ± {own.std():.2g}" for own in scores.reshape(-1, folds)]
        best = int(np.ravel_multi_index(self._place, self.scores.shape[:-1])) if self.grid else -1
        columns = {"": ["best" * (row == best) for row in range(self.scores.size // folds)]} | columns
        return Table(columns, [""] * len(columns), [f"The mean and the standard deviation over {folds} folds."])

    def __repr__(self) -> str:
        own = self.scores[self._place]
        return f"CrossValidation(best={self.best}, {self.metric}={own.mean():.4g} ± {own.std():.2g}, folds={len(own)})"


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

    Args:
        fit: a model's `fit`, a chain, or any function like them that takes `sample_weight`.
        X: what `fit` takes, but not sharded.
        y: for `fit` and the metric, or for the metric alone if `fit` takes none.
        grid: the values of each setting. In a large search, penalties and the like are mapped over by `vmap`.
        folds: a count, for folds that are shuffled and, for a classifier, stratified; or `(train, test)` pairs of
            row indices, such as a scikit-learn splitter's `split(X, y)`.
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
    grid = _as_grid(grid, keywords)
    message = "cross_validate picks the best settings on the host. Call it outside jit, vmap and grad."
    settings.require_concrete(message, X, y, grid, keywords)
    job = Job(fit, X, y, sample_weight, with_groups(fit, keywords, groups), grid)
    like = job.first_fit({name: values[0] for name, values in grid.items()})
    drawn = as_folds(folds, job.w, strata(job, like), settings.as_seed(key), groups)
    scorings = [as_scoring(each, job, like) for each in (metric if isinstance(metric, list | tuple) else [metric])]
    names = [scoring.name for scoring in scorings]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"metric must list at least one metric, and no two of one name, not [{listed(names)}].")
    mapped = [name for name, values in grid.items() if name in _TRACED and all(map(_is_number, values))]
    results = None
    if _is_worth_mapping(like, job, len(drawn) * math.prod(len(grid[name]) for name in mapped)):
        with contextlib.suppress(UntraceableStepError):
            results = _mapped_over(job, drawn, grid, mapped, scorings, like)
    if results is None:
        mapped, results = [], [_in_turn(job, drawn, _combinations(grid, list(grid)), scorings)]

    looped = [name for name in grid if name not in mapped]
    order = [(looped + mapped).index(name) for name in grid]
    shape = [len(grid[name]) for name in looped + mapped]
    scores, undefined, (codes,) = (
        np.reshape(a, (*shape, len(drawn), -1)).transpose(-1, *order, -2) for a in zip(*results, strict=True)
    )
    report("cross_validate", codes, job.keyword("tol"))
    merit = scores[0].mean(axis=-1) * (-1 if scorings[0].lower_is_better else 1)
    if np.isnan(merit).all():
        fold = np.argmax(np.isnan(scores[0]).reshape(-1, len(drawn)).any(axis=0))
        raise ValueError(
            f"The metric {names[0]} is NaN in fold {fold}, whose rows may all have one y. Use fewer folds, or another."
        )
    for scoring, own, flags in zip(scorings, scores, undefined, strict=True):
        _warn_of_undefined(scoring.name, np.isnan(own), flags, scoring.causes, scoring is scorings[0])
    place = tuple(map(int, np.unravel_index(np.nanargmax(merit), merit.shape)))
    best = {setting: values[i] for (setting, values), i in zip(grid.items(), place, strict=True)}
    model, all_scores = job(sample_weight, best), dict(zip(names, scores, strict=True))
    return CrossValidation(scores[0], best, model, succeeded(codes), grid, names[0], place, all_scores)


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
            warn(" ".join([f"cross_validate: {scope}", *causes, "Use fewer folds, or another metric."]), UserWarning)


def _cell(setting: Any) -> Any:
    """A setting as a table holds it. Anything but a number or text is written out."""
    return setting if setting is None or isinstance(setting, str | numbers.Real) else str(setting)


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


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _as_grid(grid: Any, keywords: dict[str, Any]) -> dict[str, list[Any]]:
    if not isinstance(grid, Mapping | None):
        raise TypeError(f"grid must map settings to their values, as in {{'l2': [0.1, 1, 10]}}, not {grid!r}.")
    found = {}
    for name, values in (grid or {}).items():
        if isinstance(values, str | Mapping) or not np.iterable(values):
            raise TypeError(f"grid[{name!r}] must be a list of values, not {values!r}.")
        if name in keywords or name == "sample_weight":
            raise TypeError(f"{name} is an argument of the call, so it cannot also be in grid.")
        is_vector = getattr(values, "ndim", 0) == 1 and can_be_read(values)
        found[name] = np.asarray(values).tolist() if is_vector else list(itertools.islice(values, _MOST_FITS + 1))
        if not found[name]:
            raise ValueError(f"grid[{name!r}] is empty.")
    if math.prod(map(len, found.values())) > _MOST_FITS:
        raise ValueError(f"grid has over {_MOST_FITS:,} combinations, which is the limit. Try fewer values.")
    return found


class _Results(NamedTuple):
    """Each fit's score, whether that is undefined, and its status: `[combinations, folds, metrics or 1]`."""

    scores: np.ndarray
    undefined: np.ndarray
    codes: np.ndarray

    @classmethod
    def empty(cls, *shape: int) -> "_Results":
        return cls(np.empty(shape), np.zeros(shape, bool), np.empty((*shape[:2], 1), np.int32))


def _in_turn(job: Job, folds: list[Fold], combinations: list[dict[str, Any]], scorings: list[Any]) -> _Results:
    """From concrete fits."""
    scores, undefined, codes = results = _Results.empty(len(combinations), len(folds), len(scorings))
    for i, fold in enumerate(folds):
        held_out = fold.held_out(job.w, len(fold.test))
        with trials():
            fit, prepared = job.on(fold.weights(job.w))
        for j, model in along_path(job, fit, combinations):
            codes[j, i] = model.info._code
            for k, scoring in enumerate(scorings):
                scores[j, i, k], undefined[j, i, k] = scoring(model, prepared, *held_out)
    return results


def _mapped_over(
    job: Job, folds: list[Fold], grid: dict[str, list[Any]], mapped: list[str], scorings: list[Any], like: Any
) -> list[_Results]:
    """`_at_once` for the `mapped` settings, at each combination of the others."""
    lanes = np.array(list(itertools.product(*(grid[name] for name in mapped))), job.dtype)
    numeric, results = dict(zip(mapped, lanes.T, strict=True)), []
    for turn, others in enumerate(_combinations(grid, [name for name in grid if name not in mapped])):
        like = job.first_fit({name: grid[name][0] for name in mapped} | others) if turn else like
        most = job.most_at_once(like)
        results.append(_at_once(job, folds, numeric, len(lanes), others, scorings, most))
    return results


def _at_once(
    job: Job,
    folds: list[Fold],
    numeric: dict[str, Any],
    count: int,
    others: dict[str, Any],
    scorings: list[Any],
    most: int,
) -> _Results:
    """As `_in_turn`, under `vmap`, for `count` values of each of the `numeric` settings.

    Settings are mapped inside folds, so that what depends on the fold alone, such as a transform, is done once.
    """
    size = max(len(fold.test) for fold in folds)
    scores, undefined, codes = results = _Results.empty(count, len(folds), len(scorings))

    def of_fold(chosen: dict[str, Any], w: Any, places: Any, w_test: Any) -> tuple[Any, Any]:
        fit, prepared = job.on(w)

        def of_setting(setting: dict[str, Any]) -> tuple[Any, Any]:
            model = fit(setting | others)
            each = [own(model, prepared, places, w_test) if isinstance(own, Scoring) else model for own in scorings]
            return model.info._code, each

        return jax.vmap(of_setting)(chosen) if chosen else jax.tree.map(lambda a: a[None], of_setting({}))

    for which in chunks(count, most):
        chosen = {name: column[which] for name, column in numeric.items()}
        for some in chunks(len(folds), max(most // len(which), 1)):
            each = [(folds[i].weights(job.w), *folds[i].held_out(job.w, size)) for i in some]
            w, places, w_test = map(np.stack, zip(*each, strict=True))
            code, result = jax.vmap(of_fold, (None, 0, 0, 0))(chosen, w, places, w_test)
            codes[np.ix_(which, some)] = (code := np.asarray(code)).T[..., None]
            for i, j in np.argwhere(code == Status.INVALID_INPUT)[:1]:  # outside vmap, the cause is named
                job(w[i], {name: column[j] for name, column in chosen.items()} | others)
            for k, (scoring, own) in enumerate(zip(scorings, result, strict=True)):
                if isinstance(scoring, Scoring):
                    own, undefined[..., k][np.ix_(which, some)] = own[0], np.asarray(own[1]).T
                else:
                    tests = zip(own, places, w_test, strict=True)
                    own = [[scoring(one, None, *test)[0] for one in row] for row, *test in tests]
                scores[..., k][np.ix_(which, some)] = np.asarray(own).T
    return results
