"""The fit of machines that are linear in the columns or in landmarks' features."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxml._core.backend.control import pytree, stop_gradient, vmap
from jaxml._core.backend.derivatives import straight_through, with_gradient_of
from jaxml._core.backend.linalg import eps, matvec, safe_divide, take
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled
from jaxml._core.backend.reductions import sums
from jaxml._core.info import Info
from jaxml._core.linear.objective import Linear, by_class, pack, shaped_like, unpack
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

_PASSES = 128
_ABSENT = -1e9  # the intercept of a class with no weight, for which anything from -1 down is optimal


def of_columns(
    rows: Rows, loss: Loss, init: Linear, budget: driver.Budget, progress: bool | None
) -> tuple[Linear, Info]:
    """`init` has the public shapes, as has the result."""
    return _solve(Features.of_columns(rows), loss, init, budget, progress)


def of_landmarks(
    rows: Rows,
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
        w = np.ones(len(points), rows.dtype)  # type: ignore[assignment]
    return _solve(Features(rows, at_points(kernel, points, w)), loss, init, budget, progress)


def _solve(
    features: Features, loss: Loss, init: Linear, budget: driver.Budget, progress: bool | None
) -> tuple[Any, Info]:
    rows = features.rows
    method = Newton(_for_many_passes(features, init.intercept.size), loss, _centred(rows.origin, init))
    (theta, u), info = driver.solve(method, budget.given(rows.valid), progress)
    return _finish(features, loss, theta, u, info, init)


def _for_many_passes(features: Features, machines: int) -> Features:
    sizes = features.sizes(machines)
    rows = stop_gradient(features.rows).for_many_passes(sizes["width"] * (not sizes["blas"]), _PASSES)
    return dataclasses.replace(features, rows=rows)


@compiled
def _centred(origin: Array | None, init: Linear) -> Array:
    coef, intercept = by_class(init)
    intercept = xp.where(intercept == _ABSENT, 0, intercept)
    return pack(coef, intercept if origin is None else intercept + matvec(coef, origin))


@compiled
def _finish(features: Features, loss: Loss, theta: Array, u: Array, info: Info, like: Linear) -> tuple[Any, Info]:
    rows = features.rows
    y = signs(rows.vectors[0], len(u), u.dtype)

    def moving(given: tuple[Array, Array, Array, Features, Loss]) -> Array:
        def one(theta: Array, u: Array, y: Array) -> Array:
            return linear_machine(theta[None], u, y, *given[3:])[0]

        return jax.vmap(one)(*stop_gradient(given[:3]))

    theta = with_gradient_of(theta, moving, (theta, u, y, features, loss))
    theta = _settled(theta, u, y, features, loss, (info._code == Status.CONVERGED.value) & (info.steps > 0))
    coef, intercept = unpack(features.of_raw(theta))
    intercept = intercept if rows.origin is None else intercept - matvec(coef, rows.origin)
    if len(u) > 1:
        intercept = xp.where(xp.any((y > 0) & (rows.w > 0), axis=1), intercept, _ABSENT)
    result: Any = driver.nan_if_invalid(info, shaped_like(like, Linear(coef, intercept)))
    kernel = None if features.landmarks is None else features.landmarks.kernel
    if features.landmarks is not None:
        result = KernelParams(features.landmarks.points, *result)
    cost = stop_gradient(primal(rows.with_origin(None), result, loss, kernel))
    return result, info._ended(with_gradient_of(cost, _held_cost, (theta, y, features, loss)))


def _held_cost(given: tuple[Array, Array, Features, Loss]) -> Array:
    theta, y, features, loss = given
    return xp.sum(features.rows.w * loss.of(1 - y * features.scores(theta)[0])) + xp.sum(theta[:, :-1] ** 2) / 2


def _settled(theta: Array, u: Array, y: Array, features: Features, loss: Loss, converged: Array) -> Array:
    """Where a whole interval of intercepts is optimal, take its middle. Then stretch the scores slightly, if the
    margins that fall short by that much cost more than it does, as they do under a large C."""
    w = stop_gradient(features.rows.w)
    (z,) = features.scores(theta)

    def shift(u: Array, y: Array, z: Array) -> Array:
        box = Box.of(y, w)
        middle, is_unique = box.middle(box.snapped(w * y * u), y - z)
        return xp.where(converged & ~is_unique, middle, 0)

    shifts = xp.zeros_like(z[:, 0]) if loss.squared else vmap(shift)(u, y, z)
    margins, squares = y * (z + shifts[:, None]), xp.sum(theta[:, :-1] ** 2, axis=1)
    stretches = np.array([1, *(1 + np.geomspace(8 * eps(w.dtype), 2 * eps(w.dtype) ** 0.5, 6))], w.dtype)
    losses = sums(*(w * loss.of(1 - t * margins) for t in stretches))
    costs = xp.stack([t * (own + t * t * squares / 2) for t, own in zip(stretches, losses, strict=True)])
    stretch = xp.where(converged, take(stretches, xp.argmin(costs, axis=0)), 1)
    return stretch[:, None] * pack(theta[:, :-1], theta[:, -1] + shifts)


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
