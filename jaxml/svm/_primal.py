"""The fit of machines that are linear in the columns or in landmarks' features."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxml._core.backend.control import for_each, pytree, stop_gradient, vmap
from jaxml._core.backend.derivatives import straight_through, with_gradient_of
from jaxml._core.backend.linalg import eps, matmul, safe_divide
from jaxml._core.backend.namespace import xp
from jaxml._core.host import compiled_if_traced
from jaxml._core.info import Info
from jaxml._core.linear.objective import Linear, by_class, shaped_like
from jaxml._core.rows.blocks import AnyRows
from jaxml._core.rows.rows import Rows
from jaxml._core.solve import driver
from jaxml._core.solve.optimizers import descend
from jaxml._core.solve.status import Status
from jaxml.svm._features import Features, at_points
from jaxml.svm._gradients import linear_machine
from jaxml.svm._kernels import Kernel
from jaxml.svm._margin import Box
from jaxml.svm._newton import Newton
from jaxml.svm._objective import Loss, primal, signs
from jaxml.svm._scores import KernelParams

_ABSENT = -1e9  # the intercept of a class with no weight, for which anything from -1 down is optimal


def of_columns(
    rows: AnyRows, loss: Loss, init: Linear, budget: driver.Budget, progress: bool | None
) -> tuple[Linear, Info]:
    """`init` has the public shapes, as has the result."""
    return _solve(Features.of_columns(rows), loss, init, budget, progress)


def of_landmarks(
    rows: AnyRows,
    loss: Loss,
    init: Linear,
    budget: driver.Budget,
    progress: bool | None,
    kernel: Kernel,
    points: Any,
    key: Array,
) -> tuple[KernelParams, Info]:
    """Without `points`, as many rows are drawn as `init` has coefficients."""
    if points is None:
        points, _, w = rows.sample(len(init.coef), key=key).whole()
    else:
        w = np.ones(len(points), rows.dtype)
    return _solve(Features(rows, at_points(kernel, points, w)), loss, init, budget, progress)


def _solve(
    features: Features, loss: Loss, init: Linear, budget: driver.Budget, progress: bool | None
) -> tuple[Any, Info]:
    rows = features.rows.sized_for(
        features.width(init.intercept.size), many_passes=True, matvecs=features.landmarks is None
    )
    features = dataclasses.replace(features, rows=rows)
    method = Newton(features, loss, _centred(rows.origin, init))
    (params, u), info = driver.solve(method, budget.given(rows.valid), progress)
    return _finish(features, loss, params, u, info, init)


@compiled_if_traced
def _centred(origin: Array | None, init: Linear) -> Linear:
    coef, intercept = by_class(init)
    intercept = xp.where(intercept == _ABSENT, 0, intercept)
    return Linear(coef, intercept if origin is None else intercept + matmul(coef, origin))


@compiled_if_traced
def _finish(features: Features, loss: Loss, params: Linear, u: Array, info: Info, like: Linear) -> tuple[Any, Info]:
    rows = features.rows
    y = signs(rows.vectors[0], len(u), u.dtype)

    def moving(inputs: tuple[Linear, Array, Array, Features, Loss]) -> Linear:
        def one(params: Linear, u: Array, y: Array) -> Linear:
            return linear_machine(jax.tree.map(lambda a: a[None], params), u, y, *inputs[3:])

        return jax.tree.map(lambda a: a[:, 0], jax.vmap(one)(*stop_gradient(inputs[:3])))

    params = with_gradient_of(params, moving, (params, u, y, features, loss))
    params = _settled(params, u, y, features, loss, (info._code == Status.CONVERGED.value) & (info.steps > 0))
    coef, intercept = features.of_raw(params)
    intercept = intercept if rows.origin is None else intercept - matmul(coef, rows.origin)
    if len(u) > 1:
        intercept = xp.where(xp.any((y > 0) & (rows.w > 0), axis=1), intercept, _ABSENT)
    result: Any = driver.nan_if_invalid(info, shaped_like(like, Linear(coef, intercept)))
    kernel = None if features.landmarks is None else features.landmarks.kernel
    if features.landmarks is not None:
        result = KernelParams(features.landmarks.points, *result)
    cost = stop_gradient(primal(rows.with_origin(None), result, loss, kernel))
    return result, info._ended(with_gradient_of(cost, _held_cost, (params, y, features, loss)))


def _held_cost(inputs: tuple[Linear, Array, Features, Loss]) -> Array:
    params, y, features, loss = inputs
    return xp.sum(features.rows.w * loss.of(1 - y * features.scores(params)[0])) + xp.sum(params.coef**2) / 2


def _settled(params: Linear, u: Array, y: Array, features: Features, loss: Loss, converged: Array) -> Linear:
    """Where a whole interval of intercepts is optimal, take its middle. Then stretch the scores slightly, if the
    margins that fall short by that much cost more than it does, as they do under a large C."""
    w = stop_gradient(features.rows.w)
    (z,) = features.scores(params)

    def shift(u: Array, y: Array, z: Array) -> Array:
        box, a = Box.of(y, w), w * y * u
        middle = xp.sum(box.deciders(a, stop_gradient(y - z)) * (y - z))
        return xp.where(converged & (not loss.squared) & ~xp.any(box.free(box.snapped(a))), middle, 0)

    shifts = vmap(shift)(u, y, z)
    margins, squares = y * (z + shifts[:, None]), xp.sum(params.coef**2, axis=1)
    stretches = xp.asarray([1, *(1 + np.geomspace(8 * eps(w.dtype), 2 * eps(w.dtype) ** 0.5, 6))], w.dtype)
    costs = for_each(lambda t: xp.sum(w * loss.of(1 - t * margins), axis=1) + t * t * squares / 2, stretches)
    stretch = xp.where(converged, stretches[xp.argmin(costs * stretches[:, None], axis=0)], 1)
    return Linear(stretch[:, None] * params.coef, stretch * (params.intercept + shifts))


@pytree
class _Gap:
    """The cost, for an optimizer. The hinge's gradient does not vanish at the optimum, so the test is the excess over
    `least`, which the default solver has certified."""

    rows: Rows
    loss: Loss
    least: Array

    def cost(self, params: Linear) -> Array:
        return primal(self.rows, params, self.loss)

    def batch_cost(self, params: Linear, batch: Rows) -> Array:
        return primal(batch, params, dataclasses.replace(self.loss, C=self.loss.C * (self.rows.weight / batch.weight)))

    def inspect(self, params: Linear) -> tuple[Linear, None]:
        return params, None

    def error(self, curvature: None, params: Linear, cost: Array, grad: Linear) -> Array:
        return xp.maximum(safe_divide(cost - self.least, cost), 0) ** 2


def descend_to(
    best: tuple[Linear, Info] | None, rows: Rows, loss: Loss, init: Linear, *how: Any
) -> tuple[Linear, Info]:
    """Run an optimizer, which gets the gradients of `best`. Unrolled steps need none."""
    least = np.zeros((), rows.dtype) if best is None else xp.where(best[1].converged, best[1].cost, 0)
    params, info = descend(_Gap(rows, loss, least), rows, init, *how)  # type: ignore[arg-type]
    if best is None:
        return params, info
    params = driver.nan_if_invalid(info, straight_through(params, best[0]))
    return params, info._ended(straight_through(info.cost, best[1].cost))
