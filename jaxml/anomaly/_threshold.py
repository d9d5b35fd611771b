"""Where to draw the line between normal and anomalous scores."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.linalg import eps, nan_unless
from jaxml._core.backend.namespace import is_traced, on_host, xp
from jaxml._core.backend.programs import kernel
from jaxml._core.backend.quantiles import weighted_quantile
from jaxml._core.inputs import arrays, validation
from jaxml._core.inputs.calls import on_any_rows
from jaxml._core.inputs.labels import Labels, as_vector
from jaxml._core.inputs.precision import warn_if_wiped_out
from jaxml._core.inputs.vectors import as_weights, check_length, label_indices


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
    anomalous, w, unknown = anomaly_labels(y, sample_weight, len(scores), "scores")
    if is_traced(scores, anomalous, w):
        warn_if_wiped_out("scores", scores, arrays.float_dtype(scores.dtype), w)
        scores = jnp.asarray(scores, arrays.float_dtype(scores.dtype))
        return kernel(best_cut)((anomalous, w, unknown), scores)
    scores = scores if scores.dtype.kind == "f" else scores.astype(np.float64)
    if (row := validation.first_with_weight(np.isnan(scores), w)) is not None:
        raise ValueError(f"scores holds NaN in row {row}. Drop that row.")
    with on_host():  # in the precision that the scores have
        return best_cut((anomalous, w.astype(np.float64), unknown), scores)


def anomaly_labels(y: Any, sample_weight: Any, m: int, against: str) -> tuple[Any, Any, Any]:
    """Which rows are anomalies, their weights, and the rows whose label is neither 0 nor 1."""
    y = as_vector("y", y)
    check_length("y", y, m, against)
    if m == 0:
        raise ValueError(f"{against} is empty: it has no rows.")
    w = as_weights(sample_weight, m, arrays.float_dtype(np.float64), against)
    _, index, unknown = label_indices(y, Labels(np.arange(2)), w)
    if not is_traced(index, w) and not w[index == 1].any():
        raise ValueError("y has no anomaly (1), so every threshold has F1 0. Use false_alarm_rate instead.")
    return index == 1, w, unknown


def best_cut(labels: tuple[Any, Any, Any], scores: Any) -> tuple[Any, Any]:
    """`select_threshold`, for the result of `anomaly_labels`."""
    anomalous, w, unknown = labels
    valid = xp.all((w >= 0) & ((w == 0) | ~(xp.isnan(scores) | unknown))) & xp.any(anomalous & (w > 0))
    scores = xp.where(w > 0, scores, xp.min(xp.where(w > 0, scores, xp.inf)))
    order = xp.argsort(-scores)
    scores, hits, flagged = scores[order], xp.cumsum((w * anomalous)[order]), xp.cumsum(w[order])
    f1 = 2 * hits / (flagged + hits[-1])
    best = xp.argmax(xp.where(xp.append(scores[1:] < scores[:-1], True), f1, -1))
    last, following = scores[best], scores[xp.minimum(best + 1, len(scores) - 1)]
    middle = last / 2 + xp.where(xp.isinf(following), last, following) / 2
    return nan_unless(valid, (xp.where(middle > following, middle, last)[()], f1[best]))
