"""`cost`, `grad` and `log_likelihood` of any family, and the checks of their arguments."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxml._core.backend.control import Scalar
from jaxml._core.backend.linalg import nan_unless
from jaxml._core.backend.namespace import is_traced
from jaxml._core.data import inputs, settings
from jaxml._core.data.blocks import AnyRows
from jaxml._core.data.text import listed
from jaxml._core.data.validation import SPARSE
from jaxml._core.evaluation import evaluate_cost
from jaxml._core.linear.family import Family
from jaxml._core.linear.objective import Linear, Penalty, as_public, by_class, mean_cost, mean_gradient, pack


class Arguments(NamedTuple):
    params: Linear
    data: inputs.Checked
    penalty: Penalty


def as_linear(name: str, params: Any, rows: Any, classes: tuple[int, ...]) -> Linear:
    """Check parameters against the columns and the dtype of `rows`. `classes` is the shape of the intercept."""
    coef, intercept = settings.fields(name, params, Linear)
    return Linear(
        settings.parameter(f"{name}: coef", coef, rows.dtype, (rows.n, *classes)),
        settings.parameter(f"{name}: intercept", intercept, rows.dtype, classes),
    )


def as_penalty(l2: Any, l1: Any, data: inputs.Checked, bounds: Any = None) -> Penalty:
    l2 = _per_column("l2", l2, data)
    l1 = None if l1 is None and bounds is None else _per_column("l1", 0 if l1 is None else l1, data)
    return Penalty(l2, l1, None if bounds is None else _as_bounds(bounds, data))


def _per_column(name: str, value: Any, data: inputs.Checked, any_size: bool = False) -> Any:
    """A pandas series goes by its index, unless that only counts."""
    if hasattr(value, "keys") and list(value.keys()) != list(data.names or range(data.n)):
        if data.names is not None and set(value.keys()) == set(data.names):
            value = [value[column] for column in data.names]
        elif list(value.keys()) != list(range(data.n)):
            raise ValueError(f"{name} is for {listed(list(value.keys()))}, and X's columns do not have those names.")
    value = list(value.values()) if isinstance(value, Mapping) else value
    return settings.per_column(name, value, data.n, data.dtype, any_size=any_size)


def _as_bounds(bounds: Any, data: inputs.Checked) -> tuple[Array, Array]:
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise TypeError("bounds must be (lower, upper), each a number, one for each column, or None for no bound.")
    lower, upper = (
        _per_column(f"bounds: {name}", side * np.inf if given is None else given, data, any_size=True)
        for name, side, given in zip(("lower", "upper"), (-1, 1), bounds, strict=True)
    )
    is_empty = ~(lower <= upper) | (lower == np.inf) | (upper == -np.inf)
    if is_traced(is_empty):
        return nan_unless(~is_empty.any(), (lower, upper))
    if is_empty.any():
        column = int(np.argmax(is_empty))
        raise ValueError(f"bounds leave no value for X column {data.names[column] if data.names else column!r}.")
    return lower, upper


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
    data, _ = inputs.check_labelled(X, y, sample_weight, class_weight, max(shape, default=2), tags=SPARSE)
    return Arguments(as_linear("params", params, data, shape), data, as_penalty(l2, l1, data))


def cost(family: Family, arguments: Arguments) -> Array:
    return _evaluate(_cost, family, arguments)


def grad(family: Family, arguments: Arguments) -> Linear:
    return _evaluate(_grad, family, arguments)


def total_loss(family: Family, arguments: Arguments) -> tuple[Array, Array]:
    """The sum of the weighted losses and the penalty, and that of the weights."""
    return _evaluate(_total_loss, family, arguments)


def _evaluate(function: Callable[..., Any], family: Family, arguments: Arguments) -> Any:
    params, data, penalty = arguments
    return evaluate_cost(function, data, params, family, penalty, width=4 * params.intercept.size)


def _cost(rows: AnyRows, params: Linear, family: Family, penalty: Penalty) -> Array:
    return mean_cost(family, pack(*by_class(params)), rows, penalty)


def _grad(rows: AnyRows, params: Linear, family: Family, penalty: Penalty) -> Linear:
    return as_public(mean_gradient(family, pack(*by_class(params)), rows, penalty), params.intercept.shape)


def _total_loss(rows: AnyRows, params: Linear, family: Family, penalty: Penalty) -> tuple[Array, Array]:
    return _cost(rows, params, family, penalty) * rows.weight, rows.weight
