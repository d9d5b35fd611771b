"""Exact Newton: the subproblem of a model whose Hessian is small enough to compute at every step.

Each pass takes the Hessian in the basis that whitened the last one. It is then close to the identity, so float32 can
factorise it however ill-conditioned the columns or uneven the curvatures are.
"""

import math
from typing import ClassVar, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import pytree
from jaxml._core.backend.linalg import (
    eps,
    matmul,
    matvec,
    optimization_barrier,
    row_products,
    safe_divide,
    vecmat,
)
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import kernel
from jaxml._core.linear.family import Family
from jaxml._core.linear.objective import pack, scores_at, unpack
from jaxml._core.linear.problem import Problem, loss_and_size, times_weight
from jaxml._core.linear.whitening import Rounding, first_basis, refined, without_errors
from jaxml._core.solve.driver import StepContext
from jaxml._core.solve.newton import Point, Position, Proposal, Search, unevaluated


def is_small(m: int, n: int, classes: int) -> bool:
    """Whether the Hessian costs about as much as a few gradients, or as compiling anything else would."""
    size = (n + 1) * max(classes - 1, 1)
    return size * classes <= 33 or (size <= 160 and m * classes * size**2 <= 2**25)


class _Whitening(NamedTuple):
    """`basis` has a direction of the flattened parameters in each row, and the gradient along it last. In it the
    Hessian of the sum is the identity. `sums` are the decrement, the slope on arriving, and the number of directions
    that are not yet accurate."""

    basis: Float[Array, "d C·s+1"]
    sums: Float[Array, "3"]


@pytree
class ExactNewton:
    is_newton: ClassVar[bool] = True
    is_whitened: ClassVar[bool] = True

    def start(self, problem: Problem, theta: Array) -> tuple[Point, None]:
        classes, size = theta.shape
        basis = first_basis(problem.rows.origin, _rounding(problem).squares, problem.fit_intercept)
        if classes > 1:
            basis = (contrasts(classes, theta.dtype)[:, None, :, None] * basis[None, :, None, :]).reshape(
                -1, classes * size
            )
        return unevaluated(theta)._replace(
            grad=None, curvature=_Whitening(pack(basis, 0), xp.zeros(3, theta.dtype))
        ), None

    def evaluate(self, problem: Problem, last: Position) -> tuple[Point, Array, Array]:
        theta, (basis, before) = last.point.params + last.move, unpack(last.point.curvature.basis)
        (classes, size), count, noise = theta.shape, len(basis), _rounding(problem)
        # Far from the optimum a row's curvature can underflow while its residual does not. So it has a floor, which
        # keeps a step to some multiple of the row's loss, and which fades as the fit converges.
        floor = xp.minimum(xp.sqrt(last.decrement / last.point.scale), 1 / 16)
        given = problem.family, xp.concatenate([theta, basis.reshape(-1, size)]), classes, floor, last.point.scale
        # `_evaluate` makes several arrays with a row for each direction. With blocks twice as long, their page faults
        # can triple the time of a pass.
        sizes = {"width": 6 * classes * count, "at_least": 1024, "blas": classes == 1}
        loss, scale, variation, grad, products = problem.sum(_evaluate, *given, **sizes)

        rounding = matmul(basis * basis, xp.tile(noise.total, classes))
        is_null, metric = variation <= rounding, noise.metric(problem.for_each_parameter(problem.penalty.l2))
        basis = without_errors(basis, is_null, rounding, noise)
        penalty, pull = unpack(row_products(basis * xp.tile(metric, classes), xp.vstack([basis, theta.ravel()])))
        grad = xp.where(is_null, 0, grad) + pull
        # A direction that is nearly null is damped, or later ones would take in its rounding and look null too.
        products = products * (1 + xp.where(xp.eye(count, dtype=bool), safe_divide(rounding, variation), 0))
        shift = (256 + 64 * math.sqrt(count)) * eps(theta.dtype)  # so large that the factorisation does not fail
        found, errors = refined(pack(basis, grad), products, is_null, penalty, shift)
        # A direction that is still mostly the shift may prove to be a null vector, so no step is taken along it yet.
        found = xp.where((errors > 0.5)[:, None] & (np.arange(found.shape[1]) == theta.size), 0, found)
        # If the Hessian has overflowed, the slope is NaN and the step is rejected.
        parts = xp.stack([found[:, -1] ** 2, (grad + 0 * errors) * before, ~(errors < 0.05)], dtype=theta.dtype)
        sums = xp.sum(parts, axis=1) / problem.rows.weight
        point = problem.point(theta, loss, scale, None, _Whitening(found, sums))
        return point, -last.length * last.decrement, -last.length * sums[1]

    def propose(
        self, problem: Problem, point: Point, search: Search, memory: None, context: StepContext
    ) -> tuple[Proposal, None]:
        basis, (decrement, _, inaccurate) = point.curvature
        step = -vecmat(basis[:, -1], basis)[:-1].reshape(point.params.shape)
        # Newton's steps cut a small decrement quickly, unless it is the gradient's rounding.
        is_rounding = (decrement > search.decrement / 2) & (decrement <= 16 * search.enough)
        decrement = xp.where(is_rounding, xp.minimum(decrement, search.enough), decrement)
        return Proposal(step, decrement, inaccurate == 0, problem.needs_review), None


def _rounding(problem: Problem) -> Rounding:
    """Outliers are left out of it, or they would make the other rows look like rounding."""
    rows = problem.rows
    return Rounding.of(problem.columns.ordinary_square * rows.weight, rows.origin, rows.weight, rows.m, ulps=4)


def contrasts(classes: int, dtype: np.dtype) -> Float[np.ndarray, "classes-1 classes"]:
    """Helmert's: an orthonormal basis of the vectors that sum to 0."""
    rows = (np.tri(classes) - np.diag(np.arange(1, classes + 1)))[1:]
    return (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(dtype)


@kernel
def _evaluate(
    family: Family, directions: Array, classes: int, floor: Array, scale: Array, x: Array, y: Array, w: Array
) -> tuple[Array, ...]:
    """The first `directions` are the parameters, and the gradient and the Hessian are in the basis of the others, as is
    the rows' sum of squares."""
    along = scores_at(directions, x)
    z, white = along[:classes], along[classes:].reshape(-1, classes, len(w))
    loss, residual, curvature = family.terms(z, y)
    variation = xp.sum(white * white * w, axis=(1, 2))
    least, diagonal = floor * residual * safe_divide(residual, abs(loss) + scale), curvature
    if family.probabilities is not None:  # the Hessian of a row is then the covariance of `white` over the classes
        diagonal = family.probabilities(residual, y)
        white = white - optimization_barrier(xp.sum(diagonal * white, axis=1, keepdims=True))
    white = white.reshape(len(white), -1)
    grad = matvec(white, times_weight(family, w, residual).ravel())
    rooted = white * xp.sqrt(times_weight(family, w, xp.maximum(diagonal, least))).ravel()
    return *loss_and_size(family, z, loss, curvature, w), variation, grad, row_products(rooted, rooted)
