"""Each row's result from a fit that has not seen it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxml._core.inputs import settings
from jaxml._core.inputs.calls import on_whole_rows
from jaxml.selection._folds import Fold, as_folds
from jaxml.selection._job import Job, report, with_groups
from jaxml.selection._matching import matched_fit
from jaxml.selection._scoring import last_of, output_at, seen_by_last, strata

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
) -> np.ndarray:
    """`method` of each row, from the fit of the other folds. Each row must be tested in one fold.

    Clusters and components are numbered and signed as in the fit of all the rows, which also gives the result of a row
    of weight 0. The other arguments are those of `cross_validate`.

    >>> from jaxml import linear
    >>> np.float64(cross_predict(linear.fit, [[0.0], [1.0], [2.0]], [0.0, 1.0, 4.0], folds=3)).round(3).tolist()
    [-2.0, 2.0, 2.0]
    """
    settings.choice("method", method, _METHODS)
    job = concrete_job("cross_predict", fit, X, y, sample_weight, with_groups(fit, keywords, groups))
    like = job.first_fit({})
    drawn = as_folds(folds, job.w, strata(job, like), settings.as_seed(key), groups)
    results, last = out_of_fold("cross_predict", job, like, method, drawn), last_of(like)
    return last.classes[results] if method == "predict" and last._ROLE == "classifier" else results


def concrete_job(name: str, fit: Any, X: Any, y: Any, sample_weight: Any, keywords: dict[str, Any]) -> Job:
    message = f"{name} works through its folds on the host. Call it outside jit, vmap and grad."
    settings.require_concrete(message, X, y, keywords)
    return Job(fit, X, y, sample_weight, keywords)


def out_of_fold(name: str, job: Job, like: Any, method: str, drawn: list[Fold], aligned: bool = False) -> np.ndarray:
    """`like` is the fit of all the rows. If `aligned`, each fold's results are shifted by what makes their mean on its
    training rows that of `like`."""
    if not hasattr(last := last_of(like), method) or last._ROLE == "recommender":
        raise ValueError(f"A {type(last).__name__} has no {method} of rows.")
    places = [fold.test for fold in drawn]
    if (wrong := np.bincount(np.concatenate(places), minlength=job.m) != (job.w > 0)).any():
        raise ValueError(f"{name} needs each row in the test of exactly one fold, and row {np.argmax(wrong)} is not.")

    def output(model: Any, prepared: Any, places: np.ndarray) -> np.ndarray:
        return np.asarray(output_at(job, last_of(model), seen_by_last(job, model, prepared), method, places))

    parts, codes, fit_with = [], [], matched_fit(job, like)
    for fold in drawn:
        model, prepared = fit_with(w := fold.weights(job.w))
        parts.append(output(model, prepared, fold.test))
        if aligned:
            trained = np.flatnonzero(w)
            shifts = output(like, None, trained) - output(model, prepared, trained)
            parts[-1] = parts[-1] + np.average(np.where(np.isfinite(shifts), shifts, 0), 0, w[trained])
        codes.append(model.info._code)
    report(name, codes, job.keyword("tol"))
    if not job.w.all():
        places.append(np.flatnonzero(job.w == 0))
        parts.append(output(like, None, places[-1]))
    return np.concatenate(parts)[np.argsort(np.concatenate(places))]
