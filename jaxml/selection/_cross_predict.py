"""Each row's result from a fit that has not seen it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxml._core.backend.namespace import in_numpy, xp
from jaxml._core.inputs import settings
from jaxml._core.inputs.calls import on_whole_rows
from jaxml._core.inputs.results import can_be_read, explain
from jaxml._core.linear.leave_one_out import warn_of_lost_rows
from jaxml.selection._folds import Fold, as_folds, is_leave_one_out
from jaxml.selection._inputs import last_of, strata
from jaxml.selection._job import Job, each_of, report, with_groups
from jaxml.selection._matching import matched_fit
from jaxml.selection._scoring import left_out, output_at, require_leave_one_out, seen_by_last

_METHODS = ["predict", "predict_proba", "decision_function", "transform", "log_prob", "anomaly_score"]


@on_whole_rows
def cross_predict(
    fit: Callable[..., Any],
    X: Any,
    y: Any = None,
    *,
    folds: Any = 5,
    method: str = "predict",
    groups: Any = None,
    sample_weight: Any = None,
    key: Any = 0,
    **keywords: Any,
) -> Any:
    """`method` of each row, from the fit of the other folds. Each row must be tested in one fold.

    Clusters and components are numbered and signed as in the fit of all the rows, which also gives the result of a row
    of weight 0. The other arguments are those of `cross_validate`, and like that it runs under `jit`, `vmap`
    and `grad`.

    >>> from jaxml import linear
    >>> np.float64(cross_predict(linear.fit, [[0.0], [1.0], [2.0]], [0.0, 1.0, 4.0], folds=3)).round(3).tolist()
    [-2.0, 2.0, 2.0]
    """
    settings.choice("method", method, _METHODS)
    job, can_read = (
        Job(fit, X, y, sample_weight, with_groups(fit, keywords, groups)),
        can_be_read(X, y, sample_weight, keywords),
    )
    like = job.first_fit({})
    drawn, last = as_folds(folds, job.known_w, strata(job, like), settings.as_seed(key), groups), last_of(like)
    if not hasattr(last, method) or last._ROLE == "recommender":
        raise ValueError(f"A {type(last).__name__} has no {method} of rows.")
    is_label = method == "predict" and last._ROLE == "classifier"
    if is_leave_one_out(folds):
        results = _of_left_out(job, like, method, is_label)
    else:
        results = out_of_fold("cross_predict", job, like, method, drawn, can_read=can_read)
    if not is_label:
        return results
    return last.classes[results] if can_read and results.min() >= 0 else last._labels.decode(results)


def _of_left_out(job: Job, like: Any, method: str, is_label: bool) -> Any:
    require_leave_one_out(like)
    report("cross_predict", like.info._code, job.keyword("tol"))
    last, rows = left_out(job, like, None)
    explain(warn_of_lost_rows, rows.is_lost)
    results = output_at(job, last, rows.scores, method, np.arange(job.m))
    return in_numpy(lambda a, is_lost: xp.where(is_lost, -1 if is_label else np.nan, a.T).T, results, rows.is_lost)


def out_of_fold(
    name: str, job: Job, like: Any, method: str, drawn: list[Fold], aligned: bool = False, can_read: bool = True
) -> Any:
    """`like` is the fit of all the rows. If `aligned`, each fold's results are shifted by what makes their mean on its
    training rows that of `like`, which needs a concrete call."""
    tested, has_weight = np.concatenate([fold.test for fold in drawn]), job.known_w > 0
    if (wrong := np.bincount(tested, minlength=job.m) != has_weight).any():
        raise ValueError(f"{name} needs each row in the test of exactly one fold, and row {np.argmax(wrong)} is not.")
    sizes, fit_with = np.array([len(fold.test) for fold in drawn]), matched_fit(job, like)

    def output(model: Any, prepared: Any, places: Any) -> Any:
        return output_at(job, last_of(model), seen_by_last(job, model, prepared), method, places)

    def arrays_of(fold: Fold) -> tuple[Any, np.ndarray]:
        return fold.weights(job.w), fold.held_out(job.w, int(sizes.max()))[0]

    def of_fold(fold: Any) -> tuple[Any, Any]:
        w, places = arrays_of(fold) if can_read else fold
        model, prepared = fit_with(w)
        results = output(model, prepared, places)
        if aligned:
            trained = np.flatnonzero(w)
            shifts = np.subtract(np.asarray(output(like, None, trained)), np.asarray(output(model, prepared, trained)))
            results = np.asarray(results) + np.average(np.where(np.isfinite(shifts), shifts, 0), 0, w[trained])
        return results, model.info._code

    folds = drawn if can_read else list(map(arrays_of, drawn))
    results, codes = each_of(of_fold, folds, can_read, job.folds_at_once(like))
    report(name, codes, job.keyword("tol"))
    parts, rest = [results[np.nonzero(np.arange(sizes.max()) < sizes[:, None])]], np.flatnonzero(~has_weight)
    parts += [output(like, None, rest)] if len(rest) else []
    return in_numpy(lambda parts: xp.concatenate(parts)[np.argsort(np.append(tested, rest))], parts)
