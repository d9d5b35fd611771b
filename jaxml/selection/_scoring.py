"""The metrics that cross-validation knows by name: what each asks of a model, and which way is better."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxml import cofi, metrics
from jaxml._chain import Chain, Prepared
from jaxml._core.backend.linalg import eps, segment_sum
from jaxml._core.backend.namespace import in_numpy, xp
from jaxml._core.info import warn
from jaxml._core.inputs import arrays, checks, placement, settings
from jaxml._core.inputs.calls import reshaped
from jaxml._core.inputs.labels import Labels
from jaxml._core.inputs.results import as_numpy
from jaxml._core.model import Classifier
from jaxml._core.solve.status import Status
from jaxml.metrics import _undefined
from jaxml.selection._inputs import classes_of, finite_values, indexed_labels, is_soft, last_of
from jaxml.selection._job import Data, trials

_OF_LABELS = "accuracy", "precision", "recall", "f1", "adjusted_rand"
_OF_SCORES = "roc_auc", "average_precision"
_OF_PROBABILITIES = "log_loss", "brier"
_OF_VALUES = "rmse", "mae", "r2", "deviance"
_OF_RANKINGS, _RANKED = ("ndcg_at_k", "recall_at_k"), 10
_NAMES = [*_OF_LABELS, *_OF_PROBABILITIES, *_OF_SCORES, *_OF_VALUES, *_OF_RANKINGS, "silhouette", "log_prob"]


class Scoring:
    """A named metric for fits like `like`, concrete or under `vmap`."""

    def __init__(self, name: str | None, job: Data, like: Any) -> None:
        self.job, last = job, last_of(like)
        self.name = name = _default(last) if name is None else settings.choice("metric", name, _NAMES)
        self.lower_is_better = name in (*_OF_PROBABILITIES, "rmse", "mae", "deviance")
        is_regression = last._ROLE in ("regressor", "recommender", "glm")
        self.method = "predict_proba" if name in _OF_PROBABILITIES else "log_prob" if name == "log_prob" else "predict"
        if name in _OF_SCORES:
            self.method = "anomaly_score" if last._ROLE == "detector" else "decision_function"
        if name == "deviance":
            self.method = "decision_function"
        if name in _OF_RANKINGS:
            self.method = "recommend"
        needs_classes = name not in (*_OF_VALUES, *_OF_RANKINGS, "adjusted_rand", "silhouette", "log_prob")
        unsuited = is_regression != (name in (*_OF_VALUES, *_OF_RANKINGS)) or (
            needs_classes and classes_of(last) is None
        )
        if unsuited or (name == "deviance" and last._ROLE != "glm") or not hasattr(last, self.method):
            raise ValueError(f"metric={name!r} does not suit a {type(last).__name__}.")
        # A larger alpha would lower any deviance, so fits that find their own are all scored at one.
        self.judge = last if last._ROLE == "glm" and last._recipe.fits_alpha else None
        self.truth: Any = None
        self.has_warned = False
        self.causes: dict[str, None] = {}  # of undefined scores
        if isinstance(last, cofi.CoFi):
            self.truth = np.asarray(job.X.values)
        elif job.y is None and name not in ("silhouette", "log_prob"):
            raise ValueError(f"metric={name!r} needs y.")
        elif is_regression:
            self.truth = finite_values("y", job.y, job, 1)
        elif name not in ("silhouette", "log_prob"):
            known, self.truth = indexed_labels(job, classes_of(last))
            self.classes = len(known)
            if name in _OF_PROBABILITIES and is_soft(job.y):
                self.truth = finite_values("y", job.y, job, 0)

    def __call__(self, model: Any, prepared: Prepared | None, places: Any, w: Any) -> tuple[Array, Any]:
        """The metric on the rows at `places`, whose weights are `w`, and whether it is undefined there. `prepared` has
        the first steps of a chain."""
        with _undefined.collected() as notes:
            score = self._score(model, prepared, places, w)
        self.causes |= {message: None for flag, message in notes if as_numpy(flag) is None or flag}
        return score, functools.reduce(operator.or_, (flag for flag, _ in notes), np.False_)

    def _score(self, model: Any, prepared: Prepared | None, places: Array, w: Array) -> Array:
        X, name, last = self.job.X, self.name, last_of(model)
        if name in _OF_RANKINGS:
            return self._of_rankings(model, places)
        if isinstance(model, cofi.CoFi):
            if model._loss.is_implicit and not self.has_warned:
                self.has_warned = True
                warn(
                    f"cross_validate: {name} compares an implicit model's predictions, which lie about 0 to 1, with "
                    "the raw counts, and so favours bad settings. Use metric='ndcg_at_k' or 'recall_at_k'.",
                    UserWarning,
                )
            output = model._at(_at(X.users, places), _at(X.items, places))
        else:
            X = seen_by_last(self.job, model, prepared)
            output = output_at(self.job, last, X, self.method, places)
        if name == "deviance":
            output = (self.judge or last)._deviances(output, _at(self.truth, places))
        if name in ("log_prob", "deviance"):
            return in_numpy(_weighted_mean, output, w)
        if name in _OF_PROBABILITIES and self.truth.ndim == 2:
            return in_numpy(_weighted_mean, in_numpy(_soft_losses, output, _at(self.truth, places), name), w)
        if name in _OF_SCORES and output.ndim == 2 and isinstance(last, Classifier):
            output = in_numpy(_comparable, output)
        if name == "silhouette":
            rows = arrays.rows_at(arrays.as_numbers("X", X, last.feature_names)[0], places)
            return metrics.silhouette(rows, output, classes=last._sizes()["k"], sample_weight=w)
        return self._against_truth(_at(self.truth, places), output, w)

    def _of_rankings(self, model: cofi.CoFi, places: Array) -> Any:
        """The mean over the users who have a held-out entry. The model leaves out what they rated in training."""
        places = places[self.truth[places] != 0] if model._loss.is_implicit else places
        if not len(places):
            return np.nan
        users, items = _at(self.job.X.users, places), _at(self.job.X.items, places)
        order = np.argsort(users, kind="stable")
        users, starts = np.unique(users[order], return_index=True)
        return getattr(metrics, self.name)(np.split(items[order], starts[1:]), model._top(users, _RANKED), _RANKED)

    def _against_truth(self, truth: Any, output: Any, w: Array) -> Any:
        """NaN where the metric is undefined, as it is for a fold whose rows all have one y."""
        name = self.name
        options: dict[str, Any] = (
            {} if name in ("accuracy", "adjusted_rand", *_OF_VALUES) else {"classes": self.classes}
        )
        if name in ("precision", "recall", "f1") and self.classes > 2:
            options["average"] = "macro"
        if name in _OF_SCORES and as_numpy(truth) is not None:
            present = np.bincount(truth, minlength=self.classes) > 0
            if not (present.all() or (name == "average_precision" and self.classes == 2 and present[1])):
                return np.nan
        score = getattr(metrics, name)(truth, output, sample_weight=w, **options)
        if name != "r2":
            return score
        return in_numpy(lambda truth, score: xp.where(xp.any(xp.ptp(truth, axis=0) == 0), np.nan, score), truth, score)


class LeftOut(NamedTuple):
    """Each row's leave-one-out scores, `[m, K]`. They stand in for the rows of a model that passes them through."""

    scores: Array
    is_lost: Array  # whether they are NaN, and so stand there as 0


def left_out(job: Data, model: Any, prepared: Prepared | None) -> tuple[Any, LeftOut]:
    """A model and rows whose results are those that each row would get from a fit without it."""
    last, offset = last_of(model), job.keyword("offset")
    with trials():
        z = last.leave_one_out(seen_by_last(job, model, prepared), job.y, job.w, offset=offset)
    z = (
        z
        if offset is None
        else in_numpy(lambda z, offset: z - offset.astype(z.dtype), z, finite_values("offset", offset, job, 0))
    )
    count, zeros = last.intercept.size, np.zeros(last.intercept.shape, z.dtype)
    coef = np.eye(count, dtype=z.dtype).reshape(count, *zeros.shape)
    is_separable = last.info._plain_code == Status.SEPARABLE.value  # one step then says nothing of a refit
    z, is_lost = in_numpy(
        lambda z, lost: (xp.nan_to_num(z), xp.isnan(z).any(axis=1) | lost), reshaped(z, (job.m, count)), is_separable
    )
    return dataclasses.replace(last, coef=coef, intercept=zeros, feature_names=None), LeftOut(z, is_lost)


def require_leave_one_out(like: Any) -> None:
    if not hasattr(last := last_of(like), "leave_one_out"):
        models = "linear, logistic, softmax and glm"
        raise ValueError(f"folds='loo' is for {models}, not a {type(last).__name__}. Pass a count as folds.")


def seen_by_last(job: Data, model: Any, prepared: Any) -> Any:
    """`X` after the first steps of a chain."""
    if isinstance(prepared, LeftOut):
        return prepared.scores
    if not isinstance(model, Chain):
        return job.X
    is_prepared = prepared is not None and len(prepared.steps) + 1 == len(model.steps)
    return prepared.X if is_prepared else model._prepared(job.X, job.sample_weight)  # type: ignore[union-attr]


def output_at(job: Data, last: Any, X: Any, method: str, places: Any) -> Any:
    """A method's results for the rows at `places`. Classes are given as indices, since JAX may not hold the labels."""
    if last._ROLE == "classifier":
        last = dataclasses.replace(last, _labels=Labels(np.arange(len(last.classes))))
    if last._ROLE != "glm":
        return _method_at(getattr(last, method), last._counted(X, job.w), places)
    z = _method_at(last.decision_function, last._counted(X, job.w), places)
    if (offset := job.keyword("offset")) is not None:
        z = arrays.as_array(z) + _at(finite_values("offset", offset, job, 0), places).astype(z.dtype)
    return last._mean(z) if method == "predict" else z


class OwnScoring:
    """The user's `metric(model, X, y, sample_weight)`, for which higher is better. A concrete call never traces it."""

    lower_is_better, causes = False, ()

    def __init__(self, metric: Callable[..., Any], job: Data) -> None:
        self.metric, self.job, self.name = metric, job, getattr(metric, "__name__", "metric")

    def __call__(self, model: Any, prepared: Any, places: Any, w: Any) -> tuple[Any, bool]:
        job = self.job
        score = self.metric(model, job.X, job.y, in_numpy(lambda w, places: segment_sum(w, places, job.m), w, places))
        if np.ndim(score):
            raise ValueError(f"metric must give one number, not shape {list(np.shape(score))}.")
        return score, False


def as_scoring(metric: Any, job: Data, like: Any) -> Scoring | OwnScoring:
    if getattr(metric, "__module__", "").startswith("jaxml.metrics"):
        metric = metric.__name__
    return OwnScoring(metric, job) if callable(metric) else Scoring(metric, job, like)


def _weighted_mean(values: Array, w: Array) -> Array:
    return xp.sum(w * values) / xp.sum(w)


def _soft_losses(p: Array, truth: Array, name: str) -> Array:
    if name == "brier":
        return xp.sum((p - truth) ** 2, axis=1) / (2 if p.shape[1] == 2 else 1)
    return -xp.sum(truth * xp.log(xp.maximum(p, eps(p.dtype))), axis=1)


def _comparable(scores: Array) -> Array:
    """Log probabilities, so that rows can be ranked; for two classes, the log odds."""
    if scores.shape[1] == 2:
        return scores[:, 1] - scores[:, 0]
    scores = scores - xp.max(scores, axis=1, keepdims=True)
    return scores - xp.log(xp.sum(xp.exp(scores), axis=1, keepdims=True))


def _at(values: Any, places: Any) -> Any:
    return in_numpy(lambda values, places: xp.asarray(values)[places], values, places)


def _method_at(method: Any, X: Any, places: Array) -> Array:
    """`method(X)[places]`, from those rows alone if they can be picked."""
    if not isinstance(X, checks.Checked) or not isinstance(X.X, np.ndarray | jax.Array):
        if arrays.is_sparse(result := method(X)):
            raise TypeError("Each fold has its own vocabulary, so their rows cannot be joined. End in a model.")
        return _at(result, places)
    return method(placement.rows_at(X, places))


def _default(last: Any) -> str:
    if isinstance(last, cofi.CoFi) and last._loss.is_implicit:
        return "ndcg_at_k"
    names = {
        "classifier": "accuracy",
        "recommender": "rmse",
        "regressor": "r2",
        "density": "log_prob",
        "glm": "deviance",
    }
    if last._ROLE not in names:
        raise ValueError(f"A {type(last).__name__} has no default metric. Pass metric=, a name or a function.")
    return names[last._ROLE]
