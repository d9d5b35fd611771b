"""Running a formula on rows: in NumPy if they are on the host, and in JAX if not."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import Array

from jaxml._core.backend.linalg import nan_unless
from jaxml._core.backend.namespace import is_traced, on_host, to_device, to_host
from jaxml._core.data import inputs
from jaxml._core.data.blocks import AnyRows
from jaxml._core.data.rows import Rows
from jaxml._core.host import compiled_if_traced

T = TypeVar("T")


def evaluate(function: Callable[..., T], rows: AnyRows, *arguments: Any) -> T:
    """`function(rows, *arguments)`, as JAX arrays. Mark it `compiled_if_traced`, unless it runs the driver."""
    if not rows.is_on_host or is_traced(arguments):
        return function(rows, *arguments)
    with on_host():
        result = function(rows, *to_host(arguments))
    return to_device(result, rows.dtype)


def evaluate_cost(function: Callable[..., T], data: inputs.Checked, params: Any, *settings: Any, width: int = 0) -> T:
    """`function(rows, params, *settings)`, or NaN if a traced input is invalid. It holds `width` numbers a row."""
    return evaluate(_checked, inputs.placed(data, params, settings).sized_for(width), function, params, *settings)


def evaluate_gradient(function: Callable[..., Array], data: inputs.Checked, params: T, *settings: Any) -> T:
    """The gradient of `evaluate_cost` in `params`, by autodiff."""
    return _gradient(inputs.placed(data, params, settings, in_one_array=True), function, params, *settings)


@compiled_if_traced
def _checked(rows: AnyRows, function: Callable[..., T], *arguments: Any) -> T:
    return nan_unless(rows.valid, function(rows, *arguments))


@compiled_if_traced
def _gradient(rows: Rows, function: Callable[..., Array], params: T, *settings: Any) -> T:
    return jax.grad(lambda params: _checked(rows, function, params, *settings))(params)
