"""Where to draw the line between normal and anomalous scores."""

from typing import Any

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.linalg import eps, nan_unless, widened
from jaxml._core.backend.namespace import in_numpy, xp
from jaxml._core.backend.programs import compiled
from jaxml._core.backend.quantiles import weighted_quantile
from jaxml._core.inputs import arrays
from jaxml._core.inputs.calls import on_any_rows
from jaxml._core.inputs.labels import as_vector
from jaxml.anomaly import _inputs


def at_rate(scores: Float[Array, "m"], w: Float[Array, "m"], rate: Array) -> Array:
    """A threshold that at most `rate` of the weight reaches, halfway between the scores on either side of it."""
    edge = weighted_quantile(scores, w, rate * xp.sum(w) * (1 + 4 * eps(w.dtype)))
    last = xp.max(xp.where((scores <= edge) & (w > 0), scores, -np.inf))
    following = xp.min(xp.where((scores > edge) & (w > 0), scores, np.inf))
    middle = (last + xp.where(xp.isinf(following), last, following)) / 2
    # A row that ties with `last` must stay normal, however its score is rounded.
    return xp.maximum(middle, last + 16 * eps(w.dtype) * (xp.abs(last) + 1)) + 0 * rate


@on_any_rows
def select_threshold(scores: Any, y: Any, *, sample_weight: Any = None) -> tuple[Any, Any]:
    """The threshold with the best F1 for flagging `scores >= threshold`, and that F1. Every cut is tried.

    `y` is 1 for an anomaly and 0 for a normal row. The threshold is halfway between the scores on either side of
    the cut; of cuts that tie, the highest is taken.
    """
    scores = as_vector("scores", arrays.as_numbers("scores", scores)[0])
    anomalous, w, unknown = _inputs.anomaly_labels(y, sample_weight, len(scores), "scores")
    scores = _inputs.as_scores(scores, anomalous, w)
    return in_numpy(best_cut, (anomalous, w, unknown), scores)


@compiled
def best_cut(labels: tuple[Any, Any, Any], scores: Any) -> tuple[Any, Any]:
    """`select_threshold`, for the result of `anomaly_labels`."""
    anomalous, w, unknown = labels[0], widened(labels[1]), labels[2]
    valid = xp.all((w >= 0) & ((w == 0) | ~(xp.isnan(scores) | unknown))) & xp.any(anomalous & (w > 0))
    scores = xp.where(w > 0, scores, xp.min(xp.where(w > 0, scores, xp.inf)))
    order = xp.argsort(-scores)
    scores, hits, flagged = scores[order], xp.cumsum((w * anomalous)[order]), xp.cumsum(w[order])
    f1 = 2 * hits / (flagged + hits[-1])
    best = xp.argmax(xp.where(xp.append(scores[1:] < scores[:-1], True), f1, -1))
    last, following = scores[best], scores[xp.minimum(best + 1, len(scores) - 1)]
    middle = last / 2 + xp.where(xp.isinf(following), last, following) / 2
    return nan_unless(valid, (xp.where(middle > following, middle, last)[()], f1[best]))
