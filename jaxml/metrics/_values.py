"""Metrics of predicted numbers."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core import arrays, inputs
from jaxml._core.labels import as_vector
from jaxml._core.linalg import ratio, root
from jaxml._core.rows import Rows
from jaxml._core.tracing import is_traced
from jaxml.metrics import _inputs


def rmse(y_true: Any, y_pred: Any, *, sample_weight: Any = None) -> Float[Array, ""]:
    """The root of the mean squared error."""
    return _rmse(_rows(y_true, y_pred, sample_weight))


def r2(y_true: Any, y_pred: Any, *, sample_weight: Any = None) -> Float[Array, ""]:
    """`1 - mean squared error / variance of y_true`. For a constant `y_true`: 1 if it is hit exactly, else 0."""
    return _r2(_rows(y_true, y_pred, sample_weight))


def _rows(y_true: Any, y_pred: Any, sample_weight: Any) -> Rows:
    """Rows `(y_true less one of its values, error, w)`. Concrete ones are subtracted before they are rounded."""
    y_true = as_vector("y_true", arrays.as_numbers("y_true", y_true)[0])
    y_pred = as_vector("y_pred", arrays.as_numbers("y_pred", y_pred)[0])
    w = _inputs.weights(y_true, y_pred, sample_weight)
    (y_true, a), (y_pred, b) = _inputs.numbers("y_true", y_true, w), _inputs.numbers("y_pred", y_pred, w)
    wide = w.dtype if is_traced(y_true, y_pred) else np.float64
    y_true, y_pred = y_true.astype(wide), y_pred.astype(wide)
    base = jnp.asarray(y_true)[jnp.argmax(w)] if is_traced(w) else y_true[np.argmax(w)]
    return inputs.assemble((y_true - base).astype(w.dtype)[:, None], ((y_pred - y_true).astype(w.dtype),), w, a, b)


def _mean_squared_error(rows: Rows) -> Array:
    return rows.sum(lambda y, error, w: jnp.sum(w * error * error)) / rows.weight


@jax.jit
def _rmse(rows: Rows) -> Array:
    return root(_mean_squared_error(rows))


@jax.jit
def _r2(rows: Rows) -> Array:
    mean = rows.sum(lambda y, error, w: jnp.sum(w * y[:, 0])) / rows.weight
    variance = rows.sum(lambda y, error, w: jnp.sum(w * (y[:, 0] - mean) * (y[:, 0] - mean))) / rows.weight
    error = _mean_squared_error(rows)
    return jnp.where(variance == 0, error == 0, 1 - ratio(error, variance))
