"""Least squares of several targets, `Y [m, K]`. The direct solver takes them all at once, and
for any other each is a fit of its own."""

import dataclasses

import numpy as np
from jax import Array

from jaxml._core.backend.control import each_of_last_axis
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled
from jaxml._core.info import Info
from jaxml._core.inputs import arrays, checks
from jaxml._core.linear import fitting, routes
from jaxml._core.linear.family import Family
from jaxml._core.linear.objective import Linear, Penalty
from jaxml._core.linear.verbs import as_linear


def count(data: checks.Checked) -> tuple[int, ...]:
    """`(K,)` for several targets, and `()` for one."""
    return data.labels[0].shape[1:]


def fit(name: str, family: Family, data: checks.Checked, penalty: Penalty, options: fitting.Options) -> fitting.Fitted:
    """Its cost is the sum of the targets' costs, and its status is the worst of theirs."""
    is_direct = options.optimizer is None and routes.is_direct(
        family, penalty, data.m, data.n, arrays.is_sparse(data.X)
    )
    if is_direct or not count(data):
        return fitting.fit(name, family, data, penalty, options, count(data))
    init = None if options.init is None else as_linear("init", options.init, data, count(data))

    def of_target(y: Array, init: Linear | None, k: int | None) -> fitting.Fitted:
        return fitting.fit(
            f"{name} of target {k}", family, data._replace(labels=(y,)), penalty, options._replace(init=init)
        )

    others = data.X, data.w, penalty, options._replace(optimizer=None, init=None)
    params, info, loss = each_of_last_axis(of_target, (checks.beside(data, data.labels[0], others, init), init), others)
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
