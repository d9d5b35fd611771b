"""Least squares of several targets, `Y [m, K]`. Each is a fit of its own, and they share one factorisation."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxml._core.backend.namespace import is_concrete, is_traced, xp
from jaxml._core.backend.programs import compiled
from jaxml._core.data import inputs
from jaxml._core.data.vectors import on_devices
from jaxml._core.linear import fitting, least_squares
from jaxml._core.linear.family import Family
from jaxml._core.linear.objective import Linear, Penalty
from jaxml._core.linear.verbs import as_linear
from jaxml._core.solve.status import Info


def count(data: inputs.Checked) -> tuple[int, ...]:
    """`(K,)` for several targets, and `()` for one."""
    return data.labels[0].shape[1:]


def for_each(function: Callable[..., Any], data: inputs.Checked, params: Linear | None, *others: Any) -> Any:
    """`function(data, params, k)` of each target `k`, stacked along a last axis. `others` are what it closes over.

    Under `vmap`, what depends on the columns alone is computed once.
    """
    (Y,), given = data.labels, jax.device_get(params) if is_concrete(params) else params

    def of_target(y: Array, params: Linear | None, k: int | None = None) -> Any:
        return function(data._replace(labels=(y,)), params, k)

    if not is_concrete(data.X, Y, data.w, params, others):
        return jax.vmap(of_target, -1, -1)(on_devices(Y, inputs.shards_of(data.X)), given)
    each = (of_target(Y[:, k], jax.tree.map(lambda a: a[..., k], given), k) for k in range(Y.shape[1]))  # noqa: B023
    return _stacked(list(each))


@compiled
def _stacked(results: list[Any]) -> Any:
    return jax.tree.map(lambda *parts: xp.stack(parts, axis=-1), *results)


def fit(name: str, family: Family, data: inputs.Checked, penalty: Penalty, options: fitting.Options) -> fitting.Fitted:
    """Its cost is the sum of the targets' costs, and its status is the worst of theirs."""
    init = None if options.init is None else as_linear("init", options.init, data, count(data))
    shared = least_squares.Shared()

    def of_target(data: inputs.Checked, init: Linear | None, k: int | None) -> fitting.Fitted:
        own = options._replace(init=init, shared=None if k is None else shared)
        return fitting.fit(f"{name} of target {k}", family, data, penalty, own)

    arrays = [value for value in options if is_traced(value)]
    params, info, loss = for_each(of_target, data, init, penalty, arrays)
    return fitting.Fitted(params, _joined(info), loss)


@compiled
def _joined(each: Info) -> Info:
    history = None if each.history is None else xp.sum(each.history, axis=-1)
    return dataclasses.replace(
        each,
        _code=xp.max(each._code),
        steps=xp.max(each.steps).astype(np.int32),
        cost=xp.sum(each.cost),
        history=history,
    )
