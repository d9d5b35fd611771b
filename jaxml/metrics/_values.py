"""Metrics of predicted numbers."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.data import arrays, inputs
from jaxml._core.data.labels import as_vector
from jaxml._core.data.rows import Rows
from jaxml._core.math.linalg import safe_divide, safe_sqrt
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


def _root_mean_square(rows: Rows, values: Float[Array, "m"]) -> Array:
    """Taken at unit size, where no square overflows or underflows."""
    size = jax.lax.stop_gradient(jnp.max(jnp.where(rows.w > 0, jnp.abs(values), 0)))
    squares = Rows.of(safe_divide(values, size)[:, None], rows.w).sum(lambda v, w: jnp.sum(w * v[:, 0] * v[:, 0]))
    return size * safe_sqrt(squares / rows.weight)


@jax.jit
def _rmse(rows: Rows) -> Array:
    return _root_mean_square(rows, rows.columns[1])


@jax.jit
def _r2(rows: Rows) -> Array:
    mean = rows.sum(lambda y, error, w: jnp.sum(w * y[:, 0])) / rows.weight
    spread, error = _root_mean_square(rows, rows.columns[0][:, 0] - mean), _rmse(rows)
    return jnp.where(spread == 0, error == 0, 1 - safe_divide(error, spread) ** 2)
