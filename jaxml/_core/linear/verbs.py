"""`cost`, `grad` and `log_likelihood` of any family, and the checks of their arguments."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxml._core.backend.control import Scalar
from jaxml._core.backend.linalg import matmul, row_products, safe_divide
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled
from jaxml._core.evaluation import evaluate
from jaxml._core.inputs import checks, placement, settings
from jaxml._core.inputs.text import listed
from jaxml._core.inputs.validation import SPARSE
from jaxml._core.linear.family import Family
from jaxml._core.linear.objective import Linear, Penalty, by_class, shaped_like, sizes_for
from jaxml._core.rows.rows import Rows


class Arguments(NamedTuple):
    params: Linear
    data: checks.Checked
    penalty: Penalty


def as_linear(name: str, params: Any, rows: Any, classes: tuple[int, ...]) -> Linear:
    """Check parameters against the columns and the dtype of `rows`. `classes` is the shape of the intercept."""
    coef, intercept = settings.fields(name, params, Linear)
    return Linear(
        settings.parameter(f"{name}: coef", coef, rows.dtype, (rows.n, *classes)),
        settings.parameter(f"{name}: intercept", intercept, rows.dtype, classes),
    )


def as_penalty(l2: Any, l1: Any, data: checks.Checked, bounds: Any = None) -> Penalty:
    l2 = _per_column("l2", l2, data)
    l1 = None if l1 is None and bounds is None else _per_column("l1", 0 if l1 is None else l1, data)
    return Penalty(l2, l1, None if bounds is None else _as_bounds(bounds, data))


def _per_column(name: str, value: Any, data: checks.Checked, any_size: bool = False) -> Any:
    """A pandas series goes by its index, unless that only counts."""
    if hasattr(value, "keys") and list(value.keys()) != list(data.names or range(data.n)):
        if data.names is not None and set(value.keys()) == set(data.names):
            value = [value[column] for column in data.names]
        elif list(value.keys()) != list(range(data.n)):
            raise ValueError(f"{name} is for {listed(list(value.keys()))}, and X's columns do not have those names.")
    value = list(value.values()) if isinstance(value, Mapping) else value
    return settings.per_column(name, value, data.n, data.dtype, any_size=any_size)


def _as_bounds(bounds: Any, data: checks.Checked) -> tuple[Array, Array]:
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise TypeError("bounds must be (lower, upper), each a number, one for each column, or None for no bound.")
    lower, upper = (
        _per_column(f"bounds: {name}", side * np.inf if given is None else given, data, any_size=True)
        for name, side, given in zip(("lower", "upper"), (-1, 1), bounds, strict=True)
    )
    return settings.bounds(lower, upper, data.names)


def of_classifier(
    params: Any,
    X: Any,
    y: Any,
    l2: Scalar,
    l1: Scalar | None,
    sample_weight: Any,
    class_weight: Any,
    classes: tuple[str, ...],
) -> Arguments:
    """`classes` is `("K",)` if there is a score for each class."""
    intercept = settings.fields("params", params, Linear).intercept
    shape = settings.parameter("params: intercept", intercept, np.float32, classes).shape
    data, _ = checks.check_labelled(X, y, sample_weight, class_weight, max(shape, default=2), tags=SPARSE.of_batch)
    return Arguments(as_linear("params", params, data, shape), data, as_penalty(l2, l1, data))


def cost(family: Family, arguments: Arguments) -> Array:
    return _evaluate(_cost, family, arguments)


def grad(family: Family, arguments: Arguments) -> Linear:
    return _evaluate(_grad, family, arguments)


def total_loss(family: Family, arguments: Arguments) -> tuple[Array, Array]:
    """The sum of the weighted losses, and that of the weights."""
    return _evaluate(_total_loss, family, arguments)


def _evaluate(function: Callable[..., Any], family: Family, arguments: Arguments) -> Any:
    params, data, penalty = arguments
    return evaluate(function, placement.for_loss(data, params, family, penalty), params, family, penalty)


def _sum(function: Callable[..., Any], rows: Rows, params: Linear, family: Family) -> Any:
    return rows.sum(function, family, params, **sizes_for(params.intercept.size))


def _scores(family: Family, params: Linear, x: Array, w: Array) -> Array:
    coef, intercept = by_class(params)
    return family.clipped_at_zero_weight(row_products(coef, x) + intercept[:, None], w)


def _losses(family: Family, params: Linear, x: Array, y: Array, w: Array) -> Array:
    return xp.sum(w * family.terms(_scores(family, params, x, w), y)[0], axis=-1)


def _slopes(family: Family, params: Linear, x: Array, y: Array, w: Array) -> Linear:
    residual = w * family.terms(_scores(family, params, x, w), y)[1]
    return shaped_like(params, Linear(matmul(residual, x), xp.sum(residual, axis=1)))


def _per_weight(rows: Rows) -> Array:
    """0 for a batch with no weight."""
    return safe_divide(1, rows.weight).astype(rows.dtype)


@compiled
def _total_loss(rows: Rows, params: Linear, family: Family, penalty: Penalty) -> tuple[Array, Array]:
    return xp.sum(_sum(_losses, rows, params, family)), rows.weight


@compiled
def _cost(rows: Rows, params: Linear, family: Family, penalty: Penalty) -> Array:
    return (xp.sum(_sum(_losses, rows, params, family)) + penalty.value(by_class(params).coef)) * _per_weight(rows)


@compiled
def _grad(rows: Rows, params: Linear, family: Family, penalty: Penalty) -> Linear:
    coef, intercept = _sum(_slopes, rows, params, family)
    slope = penalty.slope(by_class(params).coef).T.reshape(coef.shape)
    return Linear((coef + slope) * _per_weight(rows), intercept * _per_weight(rows))
