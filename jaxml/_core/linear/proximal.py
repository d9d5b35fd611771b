"""Proximal Newton: the subproblem under `l1` or bounds, which minimises the quadratic model plus the penalty.

The model has the Hessian of a working set, which is all the coefficients unless there are many. With many sparse
columns there is no working set, and products with the rows stand in for the Hessian.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from jaxml._core.backend.control import placeholder, pytree, when
from jaxml._core.backend.grams import gram
from jaxml._core.backend.linalg import (
    diagonal,
    diagonal_matrix,
    eps,
    matmul,
    safe_divide,
    safe_rsqrt,
    set_at,
    soft_threshold,
    top_k,
)
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import kernel
from jaxml._core.data.ladder import round_count, round_up
from jaxml._core.data.sparse import squared
from jaxml._core.host import compiled_if_large
from jaxml._core.linear.curvature import WIDE
from jaxml._core.linear.family import Family, block_function
from jaxml._core.linear.objective import pack, residual_sum, scores, sizes_for, unpack, weighted
from jaxml._core.linear.preconditioners import unit_diagonal
from jaxml._core.linear.problem import Problem
from jaxml._core.linear.subsampling import stride_for
from jaxml._core.solve.driver import StepContext
from jaxml._core.solve.lasso import Product, l1_change, solve_lasso
from jaxml._core.solve.newton import Point, Proposal, Search

_FIRST_WORKING_SET, _ALL_AT_ONCE, _TRACED_WORKING_SET, _LARGEST_WORKING_SET = 96, 512, 1024, 4096


class _Memory(NamedTuple):
    chosen: Int[Array, "s"]  # the working set, as places in the flattened parameters
    hessian: Float[Array, "s s"]
    stride: Any  # one row in how many gave `hessian`; `None` for all


@pytree
class ProximalNewton:
    """Its decrement is the descent that the step promises, plus that of each coefficient outside the working set.

    A concrete fit adapts between steps: it enlarges a working set that is full, and on a long table it takes the
    Hessian of some of the rows for as long as that makes quick progress.

    Attributes:
        known: a point that needs no evaluation, and `memory` the working set to start with. See `resumed`.
    """

    known: Point | None = None
    memory: _Memory | None = None

    @classmethod
    def resumed(cls, problem: Problem, before: Problem, point: Point, memory: _Memory | None) -> "ProximalNewton":
        """For a concrete fit that starts at the `point` where one with another `l1` ended. The gradient there is the
        same, and so is the Hessian of least squares."""
        change = np.sum((problem.l1 - before.l1) * abs(point.params))
        known = point._replace(cost=point.cost + change, scale=point.scale + change)
        keeps_digits = known.scale > point.scale / 8  # the subtraction has lost at most three bits
        return cls(known if keeps_digits else None, memory if problem.family.is_quadratic else None)

    def evaluate(self, problem: Problem, theta: Array) -> Point:
        is_known = self.known is not None and np.array_equal(theta, self.known.params)
        return self.known if is_known else problem.evaluate(theta)  # type: ignore[return-value]

    def start(self, problem: Problem, theta: Array) -> _Memory | None:
        if _is_matrix_free(problem, theta) or self.memory is not None:
            return self.memory

        def memory() -> _Memory:
            size = _size(problem, theta, _TRACED_WORKING_SET)
            return _Memory(jnp.zeros(size, jnp.int32), jnp.zeros((size, size), theta.dtype), None)

        return placeholder(memory)

    def propose(
        self, problem: Problem, point: Point, search: Search, memory: Any, context: StepContext
    ) -> tuple[Proposal, Any]:
        def propose() -> tuple[Array, Array, Any]:
            if _is_matrix_free(problem, point.params):
                step, decrement = _by_products(problem, point, search.enough)
                return step, decrement, None
            corners = problem.l1, *(problem.bounds or ())
            chosen, gains = _working_set(problem, point, memory)
            outside = xp.sum(set_at(gains, chosen, 0))
            updated = _updated(problem, point, search, memory, chosen, context)
            step, decrement = _on_working_set(point, corners, chosen, updated.hessian, search.enough)
            if updated.stride and _is_slow(problem, point, search, decrement + outside, context):
                updated = _Memory(chosen, _hessian(problem, point.params, chosen, None), None)
                step, decrement = _on_working_set(point, corners, chosen, updated.hessian, search.enough)
            return step, decrement + outside, updated

        was_subsampled = memory is not None and memory.stride is not None
        renew = (context.now == 0) | (search.taken > 0) | was_subsampled
        step, decrement, memory = when(renew, propose, (point.grad, search.decrement, memory))
        # The last step is taken too: it is what sets a coefficient to exactly 0. One from a subsampled Hessian could
        # overshoot, so it is evaluated, and the test must be met again after it.
        exact = memory is None or memory.stride is None
        conclusive = renew & (exact | (search.decrement <= search.enough))
        return Proposal(step, decrement, conclusive, is_accurate=exact, is_new=renew), memory


def _is_matrix_free(problem: Problem, theta: Array) -> bool:
    return problem.rows.is_sparse and theta.size - len(theta) > _ALL_AT_ONCE


def _size(problem: Problem, theta: Array, most: int) -> int:
    """The size of a working set of at most `most` coefficients, with the intercepts. A row supports about one."""
    classes = len(theta)
    return classes + min(theta.size - classes, most, round_up(2 * classes * problem.rows.m, 256))


def _next_size(problem: Problem, theta: Array, memory: _Memory | None) -> int:
    """A working set that is smaller than the support still converges, but slowly."""
    if not xp.on_host:
        return len(memory.chosen)  # type: ignore[union-attr]
    used, size = int(np.count_nonzero(theta[:, :-1])), 0 if memory is None else len(memory.chosen) - len(theta)
    if used < 0.8 * size:
        return size + len(theta)
    wanted = round_count(max(2 * size, 3 * used // 2 + 16, _FIRST_WORKING_SET), 32)
    is_all = (
        theta.size <= 4 * wanted and problem.rows.m > theta.size
    )  # which spares gathering columns from a long table
    return _size(
        problem, theta, theta.size if is_all and theta.size <= _ALL_AT_ONCE else min(wanted, _LARGEST_WORKING_SET)
    )


def _working_set(problem: Problem, point: Point, memory: _Memory | None) -> tuple[Array, Any]:
    """The places of the parameters to optimise, and the descent that each parameter offers on its own."""
    theta, rows, mean_square = point.params, problem.rows, problem.columns.mean_square
    if (size := _next_size(problem, theta, memory)) == theta.size:
        return xp.arange(size, dtype=np.int32), xp.zeros(size, theta.dtype)
    (coef, _), (grad, _), (l1, _) = unpack(theta), unpack(point.grad), unpack(problem.l1)
    h = mean_square
    if not problem.family.is_quadratic:
        h = (
            rows.sum(_hessian_diagonal, problem.family, theta, blas=rows.n >= WIDE, **sizes_for(len(theta)))
            / rows.weight
        )
    h = h + problem.l2[:-1] + eps(rows.dtype) * mean_square
    pull = soft_threshold(h * coef - grad, l1) - h * coef
    if problem.penalty.bounds is not None:
        pull = h * unpack(problem.within_bounds(theta, pack(safe_divide(pull, h), 0))).coef
    gain = safe_divide(pull**2, h)
    gains = pack(gain, 0).ravel()
    if xp.on_host and memory is not None and size == len(memory.chosen) and not set_at(gains, memory.chosen, 0).any():
        return memory.chosen, gains  # which keeps its Hessian
    # Those in use come first while they fit, then those that want to move, then those that nearly do.
    rank = xp.where(gain > 0, gain, xp.minimum(safe_divide(abs(grad) - l1, xp.sqrt(h)), 0))
    rank = xp.where(mean_square > 0, rank, -np.inf)
    rank = xp.where((coef != 0) & (xp.count_nonzero(coef) <= 0.9 * size), np.finfo(rank.dtype).max, rank)
    chosen = xp.sort(top_k(pack(rank, np.inf).ravel(), size)[1]).astype(np.int32)
    return chosen, gains


@block_function
def _hessian_diagonal(family: Family, theta: Array, x: Array, y: Array, w: Array) -> Array:
    return matmul(weighted(w, family.curvatures(scores(unpack(theta), x), y)), squared(x))


def _updated(
    problem: Problem, point: Point, search: Search, memory: Any, chosen: Array, context: StepContext
) -> _Memory:
    """The Hessian of the `chosen` parameters. That of least squares is kept until they change."""
    stride = _first_stride(problem, len(chosen), context) if memory is None else memory.stride
    if memory is None or len(chosen) != len(memory.chosen):
        return _Memory(chosen, _hessian(problem, point.params, chosen, stride), stride)
    is_unset = (context.now == 0) & (not xp.on_host)
    stale = is_unset | xp.any(chosen != memory.chosen) | (not problem.family.is_quadratic)
    hessian = when(context.live & stale, lambda: _hessian(problem, point.params, chosen, stride), memory.hessian)
    return _Memory(chosen, hessian, stride)


def _is_slow(problem: Problem, point: Point, search: Search, decrement: Array, context: StepContext) -> bool:
    """Whether a subsampled Hessian has stopped paying."""
    far = not problem.family.is_quadratic and decrement > 0.01 * point.scale  # where even exact steps gain little
    return bool(context.now > 0 and not decrement < max(search.decrement / (1 if far else 3), search.enough))


def _first_stride(problem: Problem, size: int, context: StepContext) -> int | None:
    """One row in how many to take for the Hessian, or `None` for all."""
    quadratic, tol = problem.family.is_quadratic, float(context.tol)
    # Exact steps go further, and the tests for separable classes and for outliers need them.
    needs_exact = not quadratic and (problem.penalty.is_zero or problem.columns.has_outliers.any())
    if needs_exact or context.max_steps < 100 or not 1e-20 < tol <= 0.01:
        return None
    return stride_for(problem.rows, size, tol**2.5, grams=1 if quadratic else 7)


def _hessian(problem: Problem, theta: Array, chosen: Int[Array, "s"], stride: int | None) -> Float[Array, "s s"]:
    rows, size = problem.rows, len(chosen)
    few = rows.densified() if stride is None else rows.subsample(stride)  # type: ignore[union-attr]
    sizes = {"width": size, "at_least": min(4 * size, 2**24 // rows.n)}
    total = few.sum(_block_hessian, problem.family, theta, chosen, blas=True, **sizes)
    hessian, column = total * ((stride or 1) / rows.weight), chosen % (rows.n + 1)
    ridge = problem.l2[column]
    if stride is not None:  # a column that these rows lack must not seem to have no effect
        ridge = ridge + xp.where(
            diagonal(hessian) == 0, eps(rows.dtype) * pack(problem.columns.mean_square, 1)[column], 0
        )
    free = (column < rows.n) | problem.fit_intercept
    return xp.where(free[:, None] & free, hessian + diagonal_matrix(ridge), 0)


@block_function
def _block_hessian(family: Family, theta: Array, chosen: Array, x: Array, y: Array, w: Array) -> Array:
    z = y[None] if family.is_quadratic else scores(unpack(theta), x)  # whose curvature is the same everywhere
    _, residual, curvature = family.terms(z, y)
    h, (owner, column) = weighted(w, curvature), xp.divmod(chosen, theta.shape[1])
    if len(theta) == 1:  # the intercept is the last of the chosen
        return gram(pack(x if len(chosen) == theta.size else xp.take(x, column[:-1], axis=1), 1), h[0])
    a = pack(x, 1)[:, column]
    within, between = a * xp.sqrt(h).T[:, owner], a * family.probabilities(residual, y).T[:, owner]  # type: ignore[misc]
    return xp.where(owner[:, None] == owner, gram(within, xp.ones_like(w)), -gram(between, w))


@compiled_if_large
def _on_working_set(
    point: Point, corners: tuple[Array, ...], chosen: Array, hessian: Array, enough: Array
) -> tuple[Array, Array]:
    """`corners` are the weights of `l1`, and any bounds."""
    theta, (unit, scale) = point.params, unit_diagonal(hessian)
    own = tuple(xp.broadcast_to(a, theta.shape).ravel()[chosen] for a in (theta, point.grad, *corners))
    step, decrement = _minimise_model(unit, scale, own, enough)
    return set_at(xp.zeros(theta.size, theta.dtype), chosen, step).reshape(theta.shape), decrement


@kernel
def _by_products(problem: Problem, point: Point, enough: Array) -> tuple[Array, Array]:
    theta, family, weight = point.params, problem.family, problem.rows.weight
    x, y, w = problem.rows.sum(lambda *block: block)  # sparse rows are one block
    _, residual, curvature = family.terms(scores(unpack(theta), x), y)
    free = pack(jnp.ones(problem.rows.n, theta.dtype), problem.fit_intercept)
    h, p = weighted(w / weight, curvature), family.probabilities and family.probabilities(residual, y)
    scale = safe_rsqrt(free * (residual_sum(h, squared(x)) + problem.l2)).ravel()

    def times(v: Array) -> Array:
        step = (scale * v).reshape(theta.shape)
        dz = scores(unpack(step), x)
        change = h * dz if p is None else w / weight * p * (dz - jnp.sum(p * dz, axis=0))
        return jnp.where(scale > 0, scale * (residual_sum(change, x) + problem.l2 * step).ravel(), v)

    own = tuple(
        jnp.broadcast_to(a, theta.shape).ravel() for a in (theta, point.grad, problem.l1, *(problem.bounds or ()))
    )
    step, decrement = _minimise_model(Product(lambda vectors: lax.map(times, vectors)), scale, own, enough)
    return step.reshape(theta.shape), decrement


def _minimise_model(
    unit: Array | Product, scale: Array, point: tuple[Array, ...], enough: Array
) -> tuple[Array, Array]:
    """The step to the model's minimum, and the decrement. `unit` is the Hessian, scaled by `scale` on both sides.
    `point` has the parameters, the gradient, the weights of `l1`, and any bounds."""
    start, slope, l1, *bounds = point
    scaled, room = safe_divide(start, scale), [bound - start for bound in bounds]
    limits: Any = tuple(xp.where(scale > 0, side / scale, 0) for side in room) or None
    step, unsolved = solve_lasso(unit, slope * scale, l1 * scale, scaled, enough, limits)
    # A coefficient with no curvature has no effect on the scores, so the penalty alone decides.
    to_zero = xp.where(scale > 0, scaled + step == 0, l1 > 0)
    reached, step = step, xp.where(to_zero, -start, step * scale)
    if limits:
        for limit, side in zip(limits, room, strict=True):
            step = xp.where((scale > 0) & (reached == limit), side, step)
        step = xp.clip(step, *room)
    promised = -xp.sum(slope * step + l1 * l1_change(start, step))
    return step, xp.maximum(promised, 0) + unsolved


def with_exact_zeros(theta: Array, problem: Problem) -> Array:
    """`theta`, with 0 for each coefficient that a proximal gradient step would take there."""
    used = abs(pack(problem.columns.mean_square, 1) * theta - problem.evaluate(theta).grad) >= problem.l1
    return jnp.where(used, theta, 0)


@pytree
class OnSupport:
    """The cost with the coefficients that are at 0 under `l1`, or at a bound, held there. That is smooth near the
    solution. `sides` is -1 at a lower bound, and 1 at an upper one."""

    problem: Problem
    used: Array
    sides: Array | None

    @classmethod
    def at(cls, solution: Array, problem: Problem) -> "OnSupport":
        used = (solution != 0) | (problem.l1 == 0)
        if (bounds := problem.bounds) is None:
            return cls(problem, used, None)
        sides = jnp.where(solution <= bounds[0], -1, jnp.where(solution >= bounds[1], 1, 0))
        return cls(problem, used & (sides == 0), sides)

    def held(self, theta: Array) -> Array:
        """`theta`, in which a coefficient at a bound moves with that bound."""
        if self.sides is None or (bounds := self.problem.bounds) is None:
            return self._masked(theta)
        return jnp.where(self.sides < 0, bounds[0], jnp.where(self.sides > 0, bounds[1], self._masked(theta)))

    def gradient(self, theta: Array) -> Array:
        return self._masked(self.problem.gradient(self.held(theta)))

    def preconditioner(self, theta: Array) -> Callable[[Array], Array]:
        problem = self.problem
        ridge = problem.l2 + jnp.where(self.used, 0, 1e4 * pack(problem.columns.mean_square, 0))
        form = problem.precondition_with(theta, ridge, centre_classes=False)
        return lambda grad: self._masked(form.matvec(form.rmatvec(self._masked(grad))))

    def _masked(self, theta: Array) -> Array:
        return jnp.where(self.used, theta, 0)
