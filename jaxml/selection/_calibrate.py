"""Probabilities for a classifier, learnt from its scores of rows that it has not seen."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy
from jax import Array
from jaxtyping import Float

from jaxml import glm
from jaxml._core.backend.control import pytree, static
from jaxml._core.backend.namespace import in_numpy, to_device, xp
from jaxml._core.backend.programs import compiled
from jaxml._core.info import warn
from jaxml._core.inputs import settings
from jaxml._core.inputs.calls import on_each_row, on_whole_rows
from jaxml._core.inputs.frames import Names
from jaxml._core.inputs.labels import Labels
from jaxml._core.inputs.text import listed
from jaxml._core.model import Model, class_unless_nan
from jaxml._core.saved import saved_as
from jaxml.selection._cross_predict import out_of_fold
from jaxml.selection._folds import Fold, as_folds, is_leave_one_out
from jaxml.selection._inputs import last_of, strata
from jaxml.selection._job import Job, with_groups

_LARGEST_SCORE = 1e6  # a class with no weight has a score of minus infinity
_SURE = 15  # log odds past this grow as their log, or one very confident mistake would flatten the curve
_TIE_BREAK = 1e-5  # the sigmoid's share in an isotonic curve, which then has no ties and is never 0 or 1


@saved_as("selection.Calibrated")
@pytree
class Calibrated(Model):
    """A classifier, `model`, with a rising curve from its score to a probability.

    With more than two classes, each has a curve for its score against the rest, and the results are scaled to sum to 1.
    """

    model: Any
    method: str = static()
    _labels: Labels = static()
    _has_one_score: bool = static()
    _sigmoid: tuple[Array, Array]
    _points: tuple[tuple[Array, Array], ...] | None

    _ROLE, _GAINS_FROM_VMAP = "classifier", False

    @property
    def classes(self) -> np.ndarray:
        """The labels, sorted."""
        return self._labels.values

    @property
    def feature_names(self) -> Names:
        return self.model.feature_names

    @on_each_row
    def predict_proba(self, X: Any) -> Float[Array, "m K"]:
        """The probability of each class, in the order of `classes`."""
        return self._of_rows(_probabilities, X)

    @on_each_row
    def decision_function(self, X: Any) -> Array:
        """For two classes, the log odds of the second. For more, the log probabilities."""
        return self._of_rows(_log_odds if len(self._labels) == 2 else _log_probabilities, X)

    @on_each_row
    def predict(self, X: Any) -> Any:
        """The label with the highest probability. That may differ from what `model` predicts."""
        return self._labels.decode(self._of_rows(_likeliest, X))

    def _of_rows(self, function: Callable[..., Array], X: Any) -> Array:
        form = self._has_one_score, hasattr(last_of(self.model), "predict_proba")
        return compiled(_applied)(function, self.model.decision_function(X), self._sigmoid, self._points, *form)

    def _counted(self, X: Any, sample_weight: Any) -> Any:
        return self.model._counted(X, sample_weight)

    def _sizes(self) -> dict[str, Any]:
        return {"model": self.model, "method": self.method}


def _comparable(z: Array, has_one_score: bool, are_log_probabilities: bool) -> Float[Array, "... scores"]:
    """One score for two classes. For more, each class's score against the rest."""
    z = xp.clip(z, -np.finfo(z.dtype).max / 4, np.finfo(z.dtype).max / 4)
    if has_one_score or z.shape[-1] == 2:
        z = z[..., None] if has_one_score else z[..., 1:] - z[..., :1]
    elif are_log_probabilities:  # the rest of the top class is summed on its own, or it would round to nothing
        is_top = xp.arange(z.shape[-1]) == xp.argmax(z, axis=-1, keepdims=True)
        z = z - xp.max(z, axis=-1, keepdims=True)
        rest = xp.sum(xp.exp(z), axis=-1, keepdims=True) - xp.where(is_top, 0, xp.exp(z))
        z = z - xp.where(is_top, _log_sum_exp(xp.where(is_top, -np.inf, z)), xp.log(rest))
    if are_log_probabilities:
        z = xp.clip(z, -_SURE, _SURE) + xp.sign(z) * xp.log1p(xp.maximum(abs(z) - _SURE, 0))
    return xp.clip(z, -_LARGEST_SCORE, _LARGEST_SCORE)


def _log_sum_exp(z: Array) -> Array:
    top = xp.max(z, axis=-1, keepdims=True)
    return top + xp.log(xp.sum(xp.exp(z - top), axis=-1, keepdims=True))


def _applied(function: Callable[..., Array], z: Array, sigmoid: Any, points: Any, *form: bool) -> Array:
    """`function` of the log probabilities."""
    z = _comparable(z, *form)
    odds, is_binary = sigmoid[0] * z + sigmoid[1], z.shape[-1] == 1
    logs = -xp.logaddexp(0, xp.concatenate([odds, -odds], axis=-1) if is_binary else -odds)
    if points is not None:
        p = xp.stack([xp.interp(z[..., k], *own) for k, own in enumerate(points)], axis=-1).astype(z.dtype)
        p = xp.concatenate([1 - p, p], axis=-1) if is_binary else p
        logs = xp.log((1 - _TIE_BREAK) * p + _TIE_BREAK * xp.exp(xp.maximum(logs, -60)))
    return function(logs - _log_sum_exp(logs))


def _log_probabilities(logs: Array) -> Array:
    return logs


def _log_odds(logs: Array) -> Array:
    return logs[..., 1] - logs[..., 0]


def _probabilities(logs: Array) -> Array:
    return xp.exp(logs)


def _likeliest(logs: Array) -> Array:
    return class_unless_nan(xp.max(logs, axis=-1), xp.argmax(xp.exp(logs), axis=-1))


@on_whole_rows
def calibrate(
    fit: Callable[..., Any],
    X: Any,
    y: Any,
    *,
    method: str = "sigmoid",
    folds: Any = 5,
    groups: Any = None,
    sample_weight: Any = None,
    key: Any = 0,
    **keywords: Any,
) -> Calibrated:
    """Fit a classifier to all the rows, and learn its probabilities from out-of-fold scores.

    Args:
        method: `"sigmoid"` is Platt's. `"isotonic"` is any rising curve, and needs about a thousand rows.

    The other arguments are those of `cross_predict`.

    >>> from jaxml import svm
    >>> X, y = np.arange(40.0)[:, None], ["low"] * 20 + ["high"] * 20
    >>> model = calibrate(svm.fit, X, y)
    >>> model.predict([[35.0]]).tolist(), bool(model.predict_proba([[35.0]])[0, 0] > 0.9)
    (['high'], True)
    """
    settings.choice("method", method, ["sigmoid", "isotonic"])
    message = "calibrate works through its folds on the host. Call it outside jit, vmap and grad."
    settings.require_concrete(message, X, y, sample_weight, keywords)
    if is_leave_one_out(folds):
        raise ValueError("calibrate takes a count or (train, test) pairs as folds, not 'loo'.")
    job = Job(fit, X, y, sample_weight, with_groups(fit, keywords, groups))
    like = job.first_fit({})
    if (last := last_of(like))._ROLE != "classifier":
        raise TypeError(f"calibrate is for a classifier, not for a {type(last).__name__}.")
    labels: Any = strata(job, like)
    drawn, live = as_folds(folds, job.w, labels, settings.as_seed(key), groups), job.w > 0
    for place, fold in enumerate(drawn):
        if len(absent := np.setdiff1d(labels[live], labels[fold.weights(job.w) > 0])):
            raise ValueError(
                f"Fold {place} has no rows of the class {listed(last.classes[absent])} to train on, so its scores say "
                "nothing of that class. Merge or drop a rare class, or use other folds or groups."
            )
    # A strong penalty leaves scores so close together that the folds' own intercepts may outweigh them. The curves are
    # then learnt again, with those intercepts aligned.
    for aligned in False, True:
        z = out_of_fold("calibrate", job, like, "decision_function", drawn, aligned)
        scores: Any = in_numpy(_comparable, z, z.ndim == 1, hasattr(last, "predict_proba"))
        targets = [1] if scores.shape[1] == 1 else range(scores.shape[1])
        each = [(own[live], labels[live] == k, job.w[live]) for own, k in zip(scores.T, targets, strict=True)]
        curves = np.transpose([_platt(*given) for given in each])
        if curves[0].all() and not _differ_by_fold(scores, drawn):
            break
    if not curves[0].all():
        flat = listed(last.classes[np.array(targets)[curves[0] == 0]])
        warn(
            f"calibrate: out of fold, a higher score does not make the class {flat} more likely, so every row gets the "
            "same probability of it. Weaken the penalty, or use more rows.",
            UserWarning,
        )
    sigmoid: Any = to_device(tuple(curves), z.dtype)
    points: Any = to_device(tuple(_isotonic(*given) for given in each), z.dtype) if method == "isotonic" else None
    model = like if like.info.converged else job(sample_weight, {})  # again, for its warning
    return Calibrated(model.info, model, method, last._labels, z.ndim == 1, sigmoid, points)


def _differ_by_fold(scores: np.ndarray, drawn: list[Fold]) -> bool:
    """Whether some score varies more between the folds than within them."""
    parts = [scores[fold.test] for fold in drawn if len(fold.test)]
    between = np.var([part.mean(axis=0) for part in parts], axis=0)
    return min(map(len, parts)) > 2 and bool((between > np.mean([part.var(axis=0) for part in parts], axis=0)).any())


def _platt(scores: np.ndarray, hits: np.ndarray, w: np.ndarray) -> tuple[float, float]:
    """The slope and the intercept. The targets are short of 0 and 1, so that separated classes give a finite slope."""
    counts = w * max(len(w) / w.sum(), 1)
    targets = np.where(hits, 1 - 1 / (counts @ hits + 2), 1 / (counts @ ~hits + 2))
    curve = glm.fit(scores[:, None], targets, family="binomial", bounds=(0, None), sample_weight=w)
    return curve.coef.item(), curve.intercept.item()


def _isotonic(scores: np.ndarray, hits: np.ndarray, w: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The corners of the rising curve with the least squared error."""
    unit = 100 * np.spacing(np.median(abs(scores)))  # so that no step is fitted to the rounding of tied scores
    _, first, index = np.unique(np.round(scores / np.float64(unit)), return_index=True, return_inverse=True)
    totals = np.bincount(index, w)
    found = scipy.optimize.isotonic_regression(np.bincount(index, w * hits) / totals, weights=totals)
    corners = np.union1d(found.blocks[:-1], found.blocks[1:] - 1)
    return scores[first[corners]], found.x[corners].clip(0, 1)
