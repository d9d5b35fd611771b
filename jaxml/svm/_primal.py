"""The fit of machines that are linear in the columns or in landmarks' features."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxml._core.data.rows import Rows
from jaxml._core.linear.objective import Linear, by_class, shaped_like
from jaxml._core.math.linalg import eps, matmul, safe_divide
from jaxml._core.solve import driver
from jaxml._core.solve.implicit import straight_through, with_gradient_of
from jaxml._core.solve.optimizers import descend
from jaxml._core.status import Info
from jaxml._core.tracing import pytree
from jaxml.svm._features import Features
from jaxml.svm._gradients import linear_machine
from jaxml.svm._margin import Box
from jaxml.svm._newton import Newton
from jaxml.svm._objective import KernelParams, Loss, primal, signs

_ABSENT = -1e9  # the intercept of a class with no weight, for which anything from -1 down is optimal


def solve(
    features: Features, loss: Loss, init: Linear, budget: driver.Budget, progress: bool | None
) -> tuple[Any, Info]:
    """`init` has the public shapes, as has the result."""
    (params, u), info = driver.solve(Newton(features, loss, _inward(features.rows, init)), budget, progress)
    return _finish(features, loss, params, u, info, init)


@jax.jit
def _inward(rows: Rows, init: Linear) -> Linear:
    coef, intercept = by_class(init)
    intercept = jnp.where(intercept == _ABSENT, 0, intercept)
    return Linear(coef, intercept if rows.origin is None else intercept + matmul(coef, rows.origin))


@jax.jit
def _finish(features: Features, loss: Loss, params: Linear, u: Array, info: Info, like: Linear) -> tuple[Any, Info]:
    rows = features.rows
    y = signs(rows.columns[1], len(u), u.dtype)

    def moving(inputs: tuple[Linear, Array, Array, Features, Loss]) -> Linear:
        def one(params: Linear, u: Array, y: Array) -> Linear:
            return linear_machine(jax.tree.map(lambda a: a[None], params), u, y, *inputs[3:])

        return jax.tree.map(lambda a: a[:, 0], jax.vmap(one)(*lax.stop_gradient(inputs[:3])))

    params = with_gradient_of(params, moving, (params, u, y, features, loss))
    params = _settled(params, u, y, features, loss, info.converged & (info.steps > 0))
    coef, intercept = features.of_raw(params)
    intercept = intercept if rows.origin is None else intercept - matmul(coef, rows.origin)
    if len(u) > 1:
        intercept = jnp.where(jnp.any((y > 0) & (rows.w > 0), axis=1), intercept, _ABSENT)
    result: Any = driver.nan_if_invalid(info, shaped_like(like, Linear(coef, intercept)))
    kernel = features.landmarks and features.landmarks.kernel
    if features.landmarks is not None:
        result = KernelParams(features.landmarks.points, *result)
    cost = lax.stop_gradient(primal(result, dataclasses.replace(rows, origin=None), loss, kernel))
    return result, info._ended(with_gradient_of(cost, _held_cost, (params, y, features, loss)))


def _held_cost(inputs: tuple[Linear, Array, Features, Loss]) -> Array:
    params, y, features, loss = inputs
    return jnp.sum(features.rows.w * loss.of(1 - y * features.scores(params)[0])) + jnp.sum(params.coef**2) / 2


def _settled(params: Linear, u: Array, y: Array, features: Features, loss: Loss, converged: Array) -> Linear:
    """Where a whole interval of intercepts is optimal, take its middle. Then stretch the scores by a hair, if the
    margins that fall short by that much cost more than it does, as they do under a large C."""
    w = lax.stop_gradient(features.rows.w)
    (z,) = features.scores(params)

    def shift(u: Array, y: Array, z: Array) -> Array:
        box, a = Box.of(y, w), w * y * u
        middle = jnp.sum(box.deciders(a, lax.stop_gradient(y - z)) * (y - z))
        return jnp.where(converged & (not loss.squared) & ~jnp.any(box.free(box.snapped(a))), middle, 0)

    shifts = jax.vmap(shift)(u, y, z)
    margins, squares = y * (z + shifts[:, None]), jnp.sum(params.coef**2, axis=1)
    stretches = jnp.asarray([1, *(1 + np.geomspace(8 * eps(w.dtype), 2 * eps(w.dtype) ** 0.5, 6))], w.dtype)
    costs = lax.map(lambda t: jnp.sum(w * loss.of(1 - t * margins), axis=1) + t * t * squares / 2, stretches)
    stretch = jnp.where(converged, stretches[jnp.argmin(costs * stretches[:, None], axis=0)], 1)
    return Linear(stretch[:, None] * params.coef, stretch * (params.intercept + shifts))


@pytree
class _Gap:
    """The cost, for an optimizer. The hinge's gradient does not vanish at the optimum, so the test is the excess over
    `least`, which the default solver has certified."""

    rows: Rows
    loss: Loss
    least: Array

    def stop_gradient(self) -> "_Gap":
        return _Gap(self.rows.stop_gradient(), *lax.stop_gradient((self.loss, self.least)))

    def cost(self, params: Linear) -> Array:
        return primal(params, self.rows, self.loss)

    def inspect(self, params: Linear) -> tuple[Linear, None]:
        return params, None

    def error(self, curvature: None, params: Linear, cost: Array, grad: Linear) -> Array:
        return jnp.maximum(safe_divide(cost - self.least, cost), 0) ** 2


def descend_to(best: tuple[Linear, Info], rows: Rows, loss: Loss, init: Linear, *how: Any) -> tuple[Linear, Info]:
    """Run an optimizer, which gets the gradients of `best`."""
    least = jnp.where(best[1].converged, best[1].cost, 0)
    params, info = descend(_Gap(rows, loss, least), init, *how)
    params = driver.nan_if_invalid(info, straight_through(params, best[0]))
    return params, info._ended(straight_through(info.cost, best[1].cost))
