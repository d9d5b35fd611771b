"""Damped Newton: the subproblem of a model whose Hessian is small enough to compute at every step."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import FALSE, pytree, select, when
from jaxml._core.backend.factors import whitener
from jaxml._core.backend.grams import pairs, weighted_grams
from jaxml._core.backend.linalg import (
    diagonal,
    diagonal_matrix,
    eps,
    matmul,
    matvec,
    optimization_barrier,
    row_products,
    safe_divide,
    safe_rsqrt,
    vecmat,
)
from jaxml._core.backend.namespace import xp
from jaxml._core.linear.family import Family, block_function
from jaxml._core.linear.objective import pack, residual_sum, weighted
from jaxml._core.linear.preconditioners import unit_diagonal, zero_mean
from jaxml._core.linear.problem import Problem, loss_and_size
from jaxml._core.solve.driver import StepContext
from jaxml._core.solve.newton import Point, Proposal, Search

_NEAR = 1e-3  # the share of the cost that is left when the damping ends


def is_small(m: int, parameters: int) -> bool:
    """Whether the Hessian costs about as much as the gradient, or less than a call does."""
    return parameters <= 32 or (parameters <= 160 and m * parameters**2 <= 2**24)


class _Memory(NamedTuple):
    """The last step's model: `factorᵀ factor` was its inverse Hessian, and `white` is `factor @ grad`."""

    factor: Float[Array, "d d"]
    white: Float[Array, "d"]
    is_inaccurate: Any


@pytree
class DampedNewton:
    """Near the optimum the Hessian may be too ill-conditioned to factorise accurately. BFGS updates of that factor
    then find its least eigenvalues from the gradients, which have twice the digits."""

    def evaluate(self, problem: Problem, theta: Array) -> Point:
        classes, size = theta.shape
        width = 4 * classes + classes**2 + size * min(size, classes**2) // 2
        return problem.point(theta, *problem.rows.sum(_evaluate, problem.family, theta, width=width, at_least=512))

    def start(self, problem: Problem, theta: Array) -> _Memory:
        return _Memory(xp.zeros((theta.size, theta.size), theta.dtype), xp.zeros(theta.size, theta.dtype), FALSE)

    def propose(
        self, problem: Problem, point: Point, search: Search, memory: _Memory, context: StepContext
    ) -> tuple[Proposal, _Memory]:
        near, grad = search.decrement <= xp.maximum(_NEAR * point.scale, search.enough), point.grad.ravel()
        # An exact Hessian takes back an overshoot in a step or two, so it needs less damping than a preconditioner.
        ridge = problem.ridge(point, xp.where(near, 0, xp.fmin(search.decrement, point.scale) / 16))
        hessian = _assemble(point.hessian / problem.rows.weight, ridge, len(point.params))
        fresh, accurate = _inverse_factor(hessian, point.params.shape, problem.fit_intercept)
        learning = memory.is_inaccurate & ~accurate
        factor = when(
            context.live & learning, lambda: _larger(_bfgs_update(memory, grad, search.taken), fresh, grad), fresh
        )
        white = matvec(factor, grad)
        step = -vecmat(white, factor).reshape(point.params.shape)
        step = zero_mean(step) if problem.family.is_shift_invariant else step
        proposal = Proposal(step, (white * white).sum(), near & (accurate | learning), accurate)
        return proposal, _Memory(factor, white, ~accurate & (near | learning))


def _bfgs_update(memory: _Memory, grad: Array, taken: Array) -> Array:
    """In product form, after `taken` of the last step has led to `grad`. A step with no curvature changes nothing."""
    move, change = -taken * memory.white, matvec(memory.factor, grad) - memory.white
    curvature = (move * change).sum()
    update = move * safe_rsqrt(curvature) * safe_rsqrt((move * move).sum()) - safe_divide(change, curvature)
    return memory.factor + xp.where(safe_rsqrt(curvature) > 0, update, 0)[:, None] * vecmat(move, memory.factor)


def _larger(learnt: Array, fresh: Array, grad: Array) -> Array:
    """`learnt`, unless the curvature has fallen so far since that the `fresh` factor gives a much larger decrement."""
    of_learnt, of_fresh = ((matvec(factor, grad) ** 2).sum() for factor in (learnt, fresh))
    return select(xp.isfinite(of_learnt) & (of_fresh < 4 * of_learnt), learnt, fresh)


@block_function
def _evaluate(family: Family, theta: Array, x: Array, y: Array, w: Array) -> tuple[Array, ...]:
    """The Hessian is a Gram matrix for each pair of classes, in the order of `pairs`."""
    a = pack(x, 1)
    z = optimization_barrier(row_products(theta, a))
    loss, residual, curvature = family.terms(z, y)
    of_pairs = curvature
    if family.probabilities is not None:
        (i, j, _), p = pairs(len(z)), optimization_barrier(family.probabilities(residual, y))
        of_pairs = xp.where((i == j)[:, None], optimization_barrier(curvature)[i], -p[i] * p[j])
    grad = residual_sum(weighted(w, residual), x) if xp.on_host else matmul(weighted(w, residual), a)
    return *loss_and_size(family, z, loss, curvature, w), grad, weighted_grams(a, weighted(w, of_pairs))


def _assemble(grams: Float[Array, "pairs s s"], ridge: Float[Array, "s"], classes: int) -> Float[Array, "d d"]:
    """The whole Hessian. With several classes, the ridge acts only on their differences, as the loss does."""
    if classes == 1:
        return grams[0] + diagonal_matrix(ridge)
    centring = (np.eye(classes) - 1 / classes).astype(ridge.dtype)
    blocks = grams[pairs(classes)[2]] + centring[:, :, None, None] * diagonal_matrix(ridge)
    return blocks.transpose(0, 2, 1, 3).reshape(classes * len(ridge), -1)


def _inverse_factor(hessian: Array, shape: tuple[int, ...], fit_intercept: bool) -> tuple[Array, Any]:
    """`F` such that `FᵀF` is the inverse, and whether rounding has left its least eigenvalue two digits."""
    classes, size = shape
    column = np.arange(classes * size) % size
    unit, scale = unit_diagonal(hessian, fit_intercept or column < size - 1)
    if classes > 1:
        # Shifting one coefficient alike in all classes changes nothing. Give each such direction a curvature of 1.
        roots = (diagonal(hessian) * scale).reshape(shape)
        shifts = safe_divide(roots, xp.sqrt(xp.sum(roots * roots, axis=0))).ravel()
        unit = unit + xp.where(column[:, None] == column, shifts[:, None] * shifts, 0)
    (factor,), _ = whitener(unit[None], 4 * eps(unit.dtype))
    return factor * scale, eps(unit.dtype) * (factor * factor).sum() < 0.02
