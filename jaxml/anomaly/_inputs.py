"""Checks of the labelled scores that a threshold is chosen from."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxml._core.backend.namespace import is_traced
from jaxml._core.inputs import arrays, validation
from jaxml._core.inputs.labels import Labels, as_vector
from jaxml._core.inputs.precision import warn_if_wiped_out
from jaxml._core.inputs.vectors import as_weights, check_length, label_indices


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


def as_scores(scores: Any, anomalous: Any, w: Any) -> Any:
    """Floats. Concrete ones keep the precision that they have."""
    if is_traced(scores, anomalous, w):
        warn_if_wiped_out("scores", scores, arrays.float_dtype(scores.dtype), w)
        return jnp.asarray(scores, arrays.float_dtype(scores.dtype))
    scores = scores if scores.dtype.kind == "f" else scores.astype(np.float64)
    if (row := validation.first_with_weight(np.isnan(scores), w)) is not None:
        raise ValueError(f"scores holds NaN in row {row}. Drop that row.")
    return scores
