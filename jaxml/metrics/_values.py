"""Metrics of predicted numbers."""

from collections.abc import Callable
from typing import Any

from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import stop_gradient
from jaxml._core.backend.linalg import safe_divide, safe_sqrt
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled
from jaxml._core.inputs import arrays
from jaxml._core.inputs.calls import on_any_rows
from jaxml._core.rows.rows import Rows
from jaxml.metrics import _inputs

_CONSTANT = "r2 is undefined, since y_true is constant. It counts as 1 if that is hit exactly, else as 0. Use rmse."


@on_any_rows
def rmse(y_true: Any, y_pred: Any, *, sample_weight: Any = None) -> Float[Array, ""]:
    """The root of the mean squared error. For several targets, `[m, K]`, each of these is the mean of theirs."""
    return _measure(_rmse, y_true, y_pred, sample_weight)


@on_any_rows
def mae(y_true: Any, y_pred: Any, *, sample_weight: Any = None) -> Float[Array, ""]:
    """The mean absolute error."""
    return _measure(_mae, y_true, y_pred, sample_weight)


@on_any_rows
def r2(y_true: Any, y_pred: Any, *, sample_weight: Any = None) -> Float[Array, ""]:
    """`1 - mean squared error / variance of y_true`.

    For a constant `y_true` it warns, and is 1 if that is hit exactly, else 0.
    """
    return _measure(_r2, y_true, y_pred, sample_weight, _CONSTANT)


def _measure(formula: Callable[[Rows], Any], y_true: Any, y_pred: Any, sample_weight: Any, unless: str = "") -> Array:
    """Of the rows of `_inputs.errors`."""
    y_true, y_pred = arrays.as_numbers("y_true", y_true)[0], arrays.as_numbers("y_pred", y_pred)[0]
    if y_true.ndim == 2 and y_true.shape[1] > 1 and y_true.shape == y_pred.shape:
        y_true, y_pred = arrays.as_array(y_true), arrays.as_array(y_pred)
        return _mean([_measure(formula, *pair, sample_weight, unless) for pair in zip(y_true.T, y_pred.T, strict=True)])
    columns, w, flagged = _inputs.errors(y_true, y_pred, sample_weight, bool(unless))
    return _inputs.measure(formula, columns, w, flagged, unless=unless)


@compiled
def _mean(scores: list[Array]) -> Array:
    return xp.mean(xp.stack(scores))


def _root_mean_square(rows: Rows, values: Float[Array, "m"]) -> Array:
    """Taken at unit size, where no square overflows or underflows."""
    size = stop_gradient(xp.max(xp.where(rows.w > 0, xp.abs(values), 0)))
    squares = Rows.of(safe_divide(values, size)[:, None], rows.w, shards=rows.shards).sum(
        lambda v, w: xp.sum(w * v[:, 0] * v[:, 0])
    )
    return size * safe_sqrt(squares / rows.weight)


def _rmse(rows: Rows) -> Array:
    return _root_mean_square(rows, rows.columns[1])


def _mae(rows: Rows) -> Array:
    return rows.sum(lambda y, error, w: xp.sum(w * xp.sign(error) * error)) / rows.weight


def _r2(rows: Rows) -> tuple[Array, Array]:
    mean = rows.sum(lambda y, error, w: xp.sum(w * y[:, 0])) / rows.weight
    spread, error = _root_mean_square(rows, rows.columns[0][:, 0] - mean), _rmse(rows)
    return xp.where(spread == 0, error == 0, 1 - safe_divide(error, spread) ** 2), spread == 0
