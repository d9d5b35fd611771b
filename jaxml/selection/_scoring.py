"""The metrics that cross-validation knows by name: what each asks of a model, and which way is better."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxml import cofi, metrics
from jaxml._chain import Chain
from jaxml._core.data import arrays, inputs, settings
from jaxml._core.data.labels import Labels, as_vector
from jaxml._core.data.vectors import check_length, label_indices
from jaxml._core.model import Scorer
from jaxml.selection._lanes import Job

_OF_LABELS = "accuracy", "precision", "recall", "f1", "adjusted_rand"
_OF_SCORES = "roc_auc", "average_precision"
_OF_VALUES = "rmse", "r2"
_NAMES = [*_OF_LABELS, "log_loss", *_OF_SCORES, *_OF_VALUES, "silhouette", "log_prob"]


def last_of(model: Any) -> Any:
    return model.steps[-1] if isinstance(model, Chain) else model


def strata(job: Job, like: Any) -> np.ndarray | None:
    """The index of each row's class, if `y` holds the labels of a classifier or of anomalies."""
    known = _classes_of(last_of(like))
    return None if job.y is None or known is None else _indexed(job, known)[1]


def _classes_of(model: Any) -> Labels | None:
    if isinstance(model, Scorer):
        return model._labels
    return Labels(np.arange(2)) if hasattr(model, "anomaly_score") else None  # 1 marks an anomaly


def _indexed(job: Job, known: Labels | None) -> tuple[Labels, np.ndarray]:
    y = as_vector("y", job.y)
    check_length("y", y, job.m, "X")
    return label_indices(y, known, job.w)[:2]


class Scoring:
    """A named metric for fits like `like`, which works under `vmap`."""

    def __init__(self, name: str | None, job: Job, like: Any) -> None:
        self.job, last = job, last_of(like)
        self.name = name = _default(job, last) if name is None else settings.choice("metric", name, _NAMES)
        self.lower_is_better = name in ("log_loss", "rmse")
        is_regression = isinstance(last, cofi.CoFi) or hasattr(last, "noise_variance")
        self.method = {"log_loss": "predict_proba", "log_prob": "log_prob"}.get(name, "predict")
        if name in _OF_SCORES:
            self.method = "anomaly_score" if hasattr(last, "anomaly_score") else "decision_function"
        needs_classes = name not in (*_OF_VALUES, "adjusted_rand", "silhouette", "log_prob")
        unsuited = is_regression != (name in _OF_VALUES) or (needs_classes and _classes_of(last) is None)
        if unsuited or not hasattr(last, self.method):
            raise ValueError(f"metric={name!r} does not suit a {type(last).__name__}.")
        self.truth: Any = None
        if isinstance(last, cofi.CoFi):
            self.truth = np.asarray(job.X.values)
        elif job.y is None and name not in ("silhouette", "log_prob"):
            raise ValueError(f"metric={name!r} needs y.")
        elif is_regression:
            self.truth = np.where(job.w > 0, as_vector("y", arrays.as_numbers("y", job.y)[0]), 0)
        elif name not in ("silhouette", "log_prob"):
            known, self.truth = _indexed(job, _classes_of(last))
            self.classes = len(known)

    def __call__(self, model: Any, places: Array, w: Array) -> Array:
        """The metric on the rows at `places`, whose weights are `w`."""
        X, name, last = self.job.X, self.name, last_of(model)
        if isinstance(model, cofi.CoFi):
            output = model._at(jnp.asarray(X.users)[places], jnp.asarray(X.items)[places])
        else:
            X = model._prepared(X, self.job.sample_weight) if isinstance(model, Chain) else X
            if isinstance(last, Scorer):  # JAX may not hold the labels themselves
                last = dataclasses.replace(last, _labels=Labels(np.arange(len(last.classes))))
            output = _at(getattr(last, self.method), last._counted(X, self.job.w), places)
        if name == "log_prob":
            return jnp.sum(w * output) / jnp.sum(w)
        if name == "silhouette":
            rows = jnp.asarray(arrays.as_numbers("X", X, last.feature_names)[0])[places]
            return metrics.silhouette(rows, output, classes=last._sizes()["k"], sample_weight=w)
        options: dict[str, Any] = (
            {} if name in ("accuracy", "adjusted_rand", *_OF_VALUES) else {"classes": self.classes}
        )
        if name in ("precision", "recall", "f1") and self.classes > 2:
            options["average"] = "macro"
        if name in _OF_SCORES and output.ndim == 2 and hasattr(last, "predict_proba"):
            output = output - jax.nn.logsumexp(output, axis=1, keepdims=True)  # so that rows can be compared
            output = output[:, 1] - output[:, 0] if self.classes == 2 else output
        truth = jnp.asarray(self.truth)[places]
        score = getattr(metrics, name)(truth, output, sample_weight=w, **options)
        return jnp.where(jnp.ptp(truth) == 0, jnp.nan, score) if name == "r2" else score


def _at(method: Any, X: Any, places: Array) -> Array:
    """`method(X)[places]`, from those rows alone if they can be picked."""
    if not isinstance(X, inputs.Data) or X.rows.is_sparse or X.rows.is_in_parts:
        return method(X)[places]
    return method(X._replace(rows=dataclasses.replace(X.rows, columns=X.rows.take(places))))


def _default(job: Job, last: Any) -> str:
    if isinstance(last, Scorer):
        return "accuracy"
    if isinstance(last, cofi.CoFi):
        return "rmse"
    if hasattr(last, "noise_variance"):
        return "r2"
    if hasattr(last, "log_prob"):
        return "log_prob"
    raise ValueError(f"A {type(last).__name__} has no default metric. Pass metric=, a name or a function.")
