"""The tuned solver under `l1`: a proximal Newton method on a working set of coefficients.

Each step takes the exact Hessian of the working set, which is all the coefficients unless there are many, and
minimises that quadratic plus the penalty. With many sparse columns there is no working set, and products with the
rows stand in for the Hessian.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxml._core.data.sparse import squared
from jaxml._core.linear import thinned
from jaxml._core.linear.objective import Linear, Penalty, mean_cost_and_grad, scores, soft_threshold, sum_over
from jaxml._core.linear.problem import Centred
from jaxml._core.linear.whitening import whiten_scores
from jaxml._core.math.grams import gram
from jaxml._core.math.linalg import add_scaled, diagonal, eps, matmul, safe_divide
from jaxml._core.solve import driver
from jaxml._core.solve.driver import Budget, Iterate, StepContext
from jaxml._core.solve.lasso import Product, solve_lasso
from jaxml._core.solve.lbfgs import Reached, Whitening
from jaxml._core.status import Info, Status, first_status
from jaxml._core.tracing import Scalar, is_traced, pytree, select, static, when

_WORKING_SETS = 512, 1024, 2048, 4096
_TRACED_WORKING_SET = 1024
_PATIENCE = 30


class _Work(NamedTuple):
    grad: Linear  # of the smooth part
    target: Linear  # the minimum of the last quadratic
    promised: Array  # the rate of descent toward it
    length: Array  # the fraction of the way to try next
    chosen: Any  # the working set, `[s]`
    hessian: Any  # `[s, s]`
    marks: tuple[Array, Array]  # the cost and decrement when progress was last seen
    idle: Array


def solve(problem: Centred, init: Linear, budget: Budget, progress: bool | None) -> tuple[Reached, Info]:
    """A working set that is smaller than the support still converges, but slowly. So a concrete fit moves on to a
    larger one when its own is full. On a long table it tries the Hessian of some rows before that of all."""
    first = _first_point(problem, init)
    if problem.rows.is_sparse and first.coef.size > _WORKING_SETS[0]:
        return driver.solve(ProximalNewton(problem, first, 0, False), budget, progress)
    needed = min(first.coef.size, max(2 * len(first.coef) * problem.rows.m, 64))
    if is_traced(problem, budget, first):
        return driver.solve(ProximalNewton(problem, first, min(needed, _TRACED_WORKING_SET), False), budget, progress)
    sizes, info, may_thin = [min(needed, size) for size in _WORKING_SETS], None, True
    while True:
        size, can_grow = sizes[0], sizes[0] < sizes[-1]
        stride = _stride(problem, budget, size) if may_thin else None
        left = budget if info is None else driver.remainder(budget, info)
        reached, last = driver.solve(ProximalNewton(problem, first, size, can_grow, stride), left, progress)
        first, info = reached.params, last if info is None else driver.joined(info, last)
        if info.status != Status.STALLED or not (can_grow or stride):
            return reached, info
        if stride and not (can_grow and _is_full(first, size)):
            may_thin = False
        else:
            sizes.pop(0)


def _stride(problem: Centred, budget: Budget, size: int) -> int | None:
    """One row in how many to take for the Hessian of `size` coefficients, or `None` for all."""
    tol, quadratic = float(budget.tol), problem.family.is_quadratic
    if int(budget.max_steps) < 100 or not 1e-20 < tol <= 0.01:
        return None  # exact steps go further, and `tol=0` would overrule a stall
    # Newton steps gain less than conjugate ones. A classifier takes several, each with a Hessian of its own.
    stride = thinned.stride_for(problem.rows, size, tol**2.5, 1 if quadratic else 7)
    if stride is None or quadratic:
        return stride
    # The tests for separable classes and for extreme values need exact steps.
    penalty, columns = jax.device_get((problem.penalty, problem.columns))
    return None if penalty.is_zero or columns.extreme.any() else stride


def _is_full(params: Linear, size: int) -> Array:
    return jnp.count_nonzero(params.coef) > 0.9 * size


_first_point = jax.jit(Centred.first_point)


@pytree
class ProximalNewton:
    """Minimise `problem` from `first`. Converged means that the descent which the Newton step promises, plus
    that of each coefficient outside the working set on its own, is at most `tol²·scale`. A `size` of 0 means that there
    is no working set. With a `stride` the Hessian is that of `Rows.thinned`, and it stalls as soon as that is slow."""

    problem: Centred
    first: Linear
    size: int = static()
    stops_when_full: bool = static()
    stride: int | None = static(default=None)

    def start(self) -> tuple[Reached, _Work]:
        first, size = self.first, self.size + len(self.first.coef)
        zero, still = jnp.zeros((), first.coef.dtype), jax.tree.map(jnp.zeros_like, first)
        hessian, marks = jnp.zeros((size, size), zero.dtype), (zero + jnp.inf, zero + jnp.inf)
        work = _Work(still, first, zero, zero + 1, jnp.full(size, -1, jnp.int32), hessian, marks, jnp.int32(0))
        return Reached(first, still), work

    def step(self, at: Iterate, clock: StepContext) -> Iterate:
        problem, here, work = self.problem.stop_gradient(), at.params.params, at.state
        l1 = problem.penalty.l1 / problem.rows.weight  # type: ignore[operator]
        move = add_scaled(work.target, -1, here)
        trial = select(work.length == 1, work.target, add_scaled(here, work.length, move))
        cost, grad = mean_cost_and_grad(problem.family, trial, problem.rows, Penalty(problem.penalty.l2, None))
        cost += l1 * jnp.sum(jnp.abs(trial.coef))
        rounding = 64 * eps(cost.dtype) * problem.scale(at.cost)
        accept = (clock.now == 0) | (cost <= at.cost - 1e-4 * work.length * work.promised + rounding)
        params, cost, grad = select(accept, (trial, cost, grad), (here, at.cost, work.grad))
        enough = clock.tol**2 * problem.scale(cost)

        def proposed() -> tuple[_Work, Array]:
            if not self.size:
                target, promised, unsolved = _newton_point(problem, params, grad, l1, None, None, enough)
                new = work._replace(grad=grad, target=target, promised=promised, length=jnp.ones_like(cost))
                return new, promised + unsolved
            chosen, outside = _working_set(problem, params, grad, l1, len(work.chosen))
            stale = jnp.any(chosen != work.chosen) | (not problem.family.is_quadratic)
            hessian = work.hessian
            if self.stride and problem.family.is_quadratic:
                hessian = _taught(hessian, _flat(move)[chosen], (_flat(grad) - _flat(work.grad))[chosen])
            hessian = when(clock.live & stale, lambda: _hessian(problem, params, chosen, self.stride), hessian)
            target, promised, unsolved = _newton_point(problem, params, grad, l1, chosen, hessian, enough)
            new = _Work(grad, target, promised, jnp.ones_like(cost), chosen, hessian, work.marks, work.idle)
            return new, promised + unsolved + outside

        shorter = work._replace(length=work.length / 3), jnp.full_like(cost, jnp.inf)
        work, decrement = when(clock.live & accept, proposed, shorter)
        gains = cost < work.marks[0] * (1 - 8 * eps(cost.dtype)), decrement < work.marks[1] / 2
        far = (decrement > 0.01 * cost) & (not problem.family.is_quadratic)  # where even exact steps gain little
        slow = (self.stride is not None) & ~(decrement < work.marks[1] / jnp.where(far, 1, 3))
        # The last step is taken too: it is what sets a coefficient to exactly 0. One from an estimated Hessian could
        # overshoot, so the test must be met again after it.
        step, met = add_scaled(work.target, -1, params), decrement <= enough
        met, last = (met & (work.marks[1] <= enough), params) if self.stride else (met, work.target)
        marks = jnp.where(gains[0], cost, work.marks[0]), jnp.where(gains[1], decrement, work.marks[1])
        work = work._replace(marks=marks, idle=jnp.where(gains[0] | gains[1], 0, work.idle + 1))
        converged = met & ~when(clock.live & met, lambda: problem.misleads(params, step, enough), jnp.bool_(False))
        status = first_status(
            (converged, Status.CONVERGED),
            (slow | (self.stops_when_full & _is_full(params, self.size)), Status.STALLED),
            (work.idle >= _PATIENCE + clock.now // 2, Status.STALLED),
            otherwise=problem.hopeless(cost),
        )
        reached = Reached(select(converged & (clock.tol > 0), last, params), step)
        return Iterate(reached, cost, status, work)


def _flat(params: Linear) -> Array:
    return jnp.concatenate([params.coef.ravel(), params.intercept])


def _working_set(problem: Centred, params: Linear, grad: Linear, l1: Array, size: int) -> tuple[Array, Array]:
    """Places in `_flat(params)`, ending in the intercepts, and the descent that the others offer."""
    classes, total = len(params.coef), params.coef.size
    if size == total + classes:
        return jnp.arange(size, dtype=jnp.int32), jnp.zeros_like(l1)

    def curvatures(z: Array, x: Array, y: Array, w: Array) -> Array:
        return matmul(w * problem.family.curvature(problem.family.loss_and_residual(z, y)[1]), squared(x))

    rows, spread = problem.rows, problem.columns.spread
    h = spread if problem.family.is_quadratic else sum_over(rows, params, curvatures) / rows.weight
    h += problem.penalty.l2 / rows.weight + eps(rows.dtype) * spread
    gain = safe_divide((h * params.coef - soft_threshold(h * params.coef - grad.coef, l1)) ** 2, h).ravel()
    used = params.coef.ravel() != 0
    # Those in use come first while they fit, then those that want to move, then those that nearly do.
    rank = jnp.where(gain > 0, gain, safe_divide(jnp.abs(grad.coef) - l1, jnp.sqrt(h)).ravel().clip(max=0))
    rank = jnp.where(
        used & (jnp.sum(used) <= 0.9 * size),
        jnp.inf,
        jnp.where(spread > 0, rank.reshape(classes, -1), -jnp.inf).ravel(),
    )
    chosen = jnp.sort(lax.top_k(rank, size - classes)[1])
    return jnp.concatenate([chosen, total + jnp.arange(classes, dtype=jnp.int32)]), jnp.sum(gain.at[chosen].set(0))


def _hessian(problem: Centred, params: Linear, chosen: Int[Array, "s"], stride: int | None) -> Float[Array, "s s"]:
    (classes, n), family, rows = params.coef.shape, problem.family, problem.rows
    owner, column = jnp.divmod(chosen[:-classes], n)
    owner = jnp.concatenate([owner, jnp.arange(classes, dtype=owner.dtype)])

    def block(x: Array, y: Array, w: Array) -> Array:
        z = scores(params, x)
        h = w * family.curvature(family.loss_and_residual(z, y)[1])
        picked = x if classes == 1 and len(column) == n else x[:, column]
        a = jnp.concatenate([picked, jnp.full((len(x), classes), problem.fit_intercept, x.dtype)], axis=1)
        if classes == 1:
            return gram(a, h[0])
        within, between = a * jnp.sqrt(h).T[:, owner], a * jax.nn.softmax(z, axis=0).T[:, owner]
        return jnp.where(owner[:, None] == owner, gram(within, jnp.ones_like(w)), -gram(between, w))

    few = rows.densified() if stride is None else rows.thinned(stride)
    hessian = few.sum(block, width=len(chosen), at_least=min(4 * len(chosen), 2**24 // n))
    if stride is not None:  # a column that these rows lack must not seem to have no effect
        spread = jnp.pad(problem.columns.spread[column], (0, classes), constant_values=problem.fit_intercept)
        least = eps(rows.dtype) * rows.weight * spread
        hessian = stride * hessian + jnp.diag(jnp.where(diagonal(hessian) == 0, least, 0))
    return (hessian + jnp.diag(jnp.where(chosen < classes * n, problem.penalty.l2, 0))) / rows.weight


def _taught(hessian: Float[Array, "s s"], move: Float[Array, "s"], change: Float[Array, "s"]) -> Float[Array, "s s"]:
    """The BFGS update of an estimated Hessian, by the `change` in the gradient that a `move` made."""
    foretold = matmul(hessian, move)
    seen, expected = jnp.sum(change * move), jnp.sum(foretold * move)
    update = (change / seen)[:, None] * change - (foretold / expected)[:, None] * foretold
    return jnp.where((expected < 4 * seen) & (seen < 4 * expected), hessian + update, hessian)


def _by_products(problem: Centred, params: Linear) -> tuple[Array, Callable[[Array], Array]]:
    """The diagonal of the whole Hessian of sparse rows, and its product with a vector."""
    (classes, n), family, rows, l2 = params.coef.shape, problem.family, problem.rows, problem.penalty.l2
    x, y, w = rows.sum(lambda *block: block)  # they are one block
    z = scores(params, x)
    h, p = w * family.curvature(family.loss_and_residual(z, y)[1]), jax.nn.softmax(z, axis=0)

    def gathered(a: Array, x: Any, ridge: Array) -> Array:
        return _flat(Linear(matmul(a, x) + ridge, problem.fit_intercept * jnp.sum(a, axis=1))) / rows.weight

    def times(flat: Array) -> Array:
        v = Linear(flat[:-classes].reshape(classes, n), flat[-classes:])
        dz = scores(v, x)
        return gathered(h * dz if classes == 1 else w * p * (dz - jnp.sum(p * dz, axis=0)), x, l2 * v.coef)

    return gathered(h, squared(x), l2), times


def _newton_point(
    problem: Centred, params: Linear, grad: Linear, l1: Array, chosen: Any, hessian: Any, enough: Array
) -> tuple[Linear, Array, Array]:
    """The minimum of the quadratic, the rate of descent toward it, and how much descent was left unsolved."""
    total, flat = params.coef.size, _flat(params)
    own, times = _by_products(problem, params) if hessian is None else (diagonal(hessian), None)
    chosen = slice(None) if hessian is None else chosen
    is_coef = jnp.arange(len(flat))[chosen] < total
    start, slope, l1s = flat[chosen], _flat(grad)[chosen], jnp.where(is_coef, l1, 0)
    # A coefficient with no curvature has no effect on the scores, so the penalty alone decides.
    moves = own > jnp.finfo(own.dtype).tiny * 1e4
    scale = jnp.where(moves, lax.rsqrt(own), 0)
    unit: Any
    if times is None:
        unit = jnp.where(jnp.eye(len(scale), dtype=bool), 1, hessian * scale[:, None] * scale)
    else:
        unit = Product(lambda vectors: lax.map(lambda v: jnp.where(moves, scale * times(scale * v), v), vectors))
    scaled = safe_divide(start, scale)
    step, unsolved = solve_lasso(unit, slope * scale, l1s * scale, scaled, enough)
    end = jnp.where(moves | ~is_coef, start + step * scale, 0)
    end = jnp.where(moves & (scaled + step == 0), 0, end)
    promised = -jnp.sum(slope * (end - start) + l1s * (jnp.abs(end) - jnp.abs(start)))
    flat = flat.at[chosen].set(end)
    return Linear(flat[:total].reshape(params.coef.shape), flat[total:]), jnp.maximum(promised, 0), unsolved


def with_exact_zeros(params: Linear, problem: Centred) -> Linear:
    """`params`, with 0 for each coefficient that a proximal gradient step would take there."""
    l2, l1 = problem.penalty
    _, grad = mean_cost_and_grad(problem.family, params, problem.rows, Penalty(l2, None))
    used = jnp.abs(problem.columns.spread * params.coef - grad.coef) * problem.rows.weight > jnp.asarray(l1)
    return params._replace(coef=jnp.where(used, params.coef, 0))


@pytree
class OnSupport:
    """The cost with the coefficients that are 0 held there, which is smooth near the solution."""

    problem: Centred
    used: Array

    @classmethod
    def at(cls, solution: Linear, problem: Centred) -> "OnSupport":
        return cls(problem, solution.coef != 0)

    def stop_gradient(self) -> "OnSupport":
        return OnSupport(self.problem.stop_gradient(), self.used)

    def value_and_grad(self, params: Linear) -> tuple[Array, Linear]:
        cost, grad = self.problem.value_and_grad(params._replace(coef=jnp.where(self.used, params.coef, 0)))
        return cost, grad._replace(coef=jnp.where(self.used, grad.coef, 0))

    def whitening(self, params: Linear, distance: Scalar) -> "_Masked":
        problem, rows = self.problem, self.problem.rows
        ridge = problem.penalty.l2 / rows.weight + jnp.where(self.used, 0, 1e4 * problem.columns.spread)
        family = dataclasses.replace(problem.family, shiftable=False)
        return _Masked(
            whiten_scores(family, params, rows, problem.columns, ridge, problem.fit_intercept, False), self.used
        )


class _Masked(NamedTuple):
    whitening: Whitening
    used: Array

    def whiten(self, grad: Linear) -> object:
        return self.whitening.whiten(grad._replace(coef=jnp.where(self.used, grad.coef, 0)))

    def restore(self, white: object) -> Linear:
        step = self.whitening.restore(white)
        return step._replace(coef=jnp.where(self.used, step.coef, 0))
