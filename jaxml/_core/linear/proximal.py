"""Proximal Newton: the subproblem under `l1` or bounds, which minimises the quadratic model plus the penalty.

The model has the Hessian of a working set, which is all the coefficients unless there are many. With many sparse
columns there is no working set, and products with the rows stand in for the Hessian.
"""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxml._core.backend.control import for_each, pytree, when
from jaxml._core.backend.grams import gram, gram_blocks
from jaxml._core.backend.linalg import (
    diagonal_matrix,
    eps,
    matmul,
    row_inner,
    safe_divide,
    safe_rsqrt,
    set_at,
    soft_threshold,
    top_k,
)
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import kernel
from jaxml._core.backend.sparse import squared
from jaxml._core.linear.family import Family
from jaxml._core.linear.objective import pack, residual_sum, scores_at, sizes_for, unpack, weighted
from jaxml._core.linear.preconditioners import unit_diagonal
from jaxml._core.linear.problem import Problem
from jaxml._core.linear.whitening import products_of
from jaxml._core.solve.driver import StepContext
from jaxml._core.solve.lasso import Product, l1_change, solve_lasso
from jaxml._core.solve.newton import Point, Position, Proposal, Search, evaluate_move, unevaluated

_SIZES = 256, 1024, 4096  # of a working set, each of which is compiled
_ALL_AT_ONCE, _LARGEST_KEPT = 512, 1024


class _Hessian(NamedTuple):
    chosen: Int[Array, "s"]  # the working set, as places in the flattened parameters
    matrix: Float[Array, "s s"]


@pytree
class ProximalNewton:
    """Its decrement is the descent that the step promises, plus that of each coefficient outside the working set.

    Its memory has, for least squares, the last Hessian of each size.
    """

    is_newton: ClassVar[bool] = True  # the last step is what sets a coefficient to exactly 0
    is_whitened: ClassVar[bool] = False

    def start(self, problem: Problem, theta: Array) -> tuple[Point, dict[int, _Hessian]]:
        kept = [
            size
            for size in _sizes(problem, theta)
            if problem.family.is_quadratic and size - len(theta) <= _LARGEST_KEPT
        ]
        return unevaluated(theta), {
            size: _Hessian(xp.full(size, -1, np.int32), xp.zeros((size, size), theta.dtype)) for size in kept
        }

    def evaluate(self, problem: Problem, last: Position) -> tuple[Point, Array, Array]:
        return evaluate_move(problem, last)

    def propose(
        self, problem: Problem, point: Point, search: Search, memory: dict[int, _Hessian], context: StepContext
    ) -> tuple[Proposal, Any]:
        def propose() -> tuple[Array, Array, Any]:
            if not _sizes(problem, point.params):
                return *_by_products(problem, point, search.enough), memory
            return _by_working_set(problem, point, search.enough, memory, context.live)

        renew = (context.now == 0) | (search.taken > 0)
        step, decrement, memory = when(context.live & renew, propose, (point.grad, search.decrement, memory))
        return Proposal(step, decrement, renew, problem.needs_review, renew), memory


def _sizes(problem: Problem, theta: Array) -> list[int]:
    """Those that a working set can have, with the intercepts. There are none if it would be slow to gather."""
    classes, count = len(theta), theta.size - len(theta)
    if count <= _ALL_AT_ONCE and (problem.rows.is_sparse or count <= max(problem.rows.m, _SIZES[0])):
        return [theta.size]
    most = min(count, 2 * classes * problem.rows.m)  # a row supports about one coefficient of each class
    wanted = [size for size, before in zip(_SIZES, (0, *_SIZES), strict=False) if before < most]
    return [] if problem.rows.is_sparse else [classes + min(size, count) for size in wanted]


def _by_working_set(
    problem: Problem, point: Point, enough: Array, memory: dict[int, _Hessian], live: Array
) -> tuple[Array, Array, Any]:
    theta, sizes, memory = point.params, _sizes(problem, point.params), dict(memory)

    def solved(hessian: _Hessian, outside: Any, share: float) -> tuple[Array, Array, Any]:
        corners = problem.l1, *(problem.bounds or ())
        step, decrement = _on_working_set(point, corners, *hessian, enough, share)
        return step, decrement + outside, {size: hessian for size in memory if size == len(hessian.chosen)}

    if sizes == [theta.size]:
        first = functools.partial(_hessian, problem, theta, xp.arange(theta.size, dtype=np.int32))
        kept = memory.get(theta.size)
        return solved(first() if kept is None else when(kept.chosen[0] < 0, first, kept), 0, 1e-7)
    gains, ranks = _gains(problem, point)
    used = xp.count_nonzero(theta[:, :-1])
    is_held = (theta[:, :-1] != 0) & (used <= 0.9 * sizes[-1])
    ranks = pack(xp.where(is_held, np.finfo(ranks.dtype).max, ranks), np.inf).ravel()
    # There must be room for new coefficients, but no more than the data asks for.
    wanted = used + xp.minimum(xp.count_nonzero((gains > 0) & (theta.ravel() == 0)), used // 2 + 16) + len(theta)
    level = sum(((wanted > size).astype(np.int32) for size in sizes[:-1]), np.int32(0))

    def of_size(size: int) -> tuple[Array, Array, Any]:
        def fresh() -> _Hessian:
            return _hessian(problem, theta, xp.sort(top_k(ranks, size)[1]).astype(np.int32))

        matter = (gains > 0) | (theta.ravel() != 0)
        hessian = _reused(problem, memory[size], ranks, matter, used, fresh) if size in memory else fresh()
        # The step will make others want to enter the set, so it is not worth finding exactly.
        return solved(hessian, xp.sum(set_at(gains, hessian.chosen, 0)), 0.01)

    step, decrement = point.grad, enough
    for place, size in enumerate(sizes):
        own = {size: memory[size]} if size in memory else {}
        step, decrement, own = when(live & (level == place), functools.partial(of_size, size), (step, decrement, own))
        memory |= own
    return step, decrement, memory


def _reused(
    problem: Problem, kept: _Hessian, ranks: Array, matter: Array, used: Array, fresh: Callable[[], _Hessian]
) -> _Hessian:
    """For least squares. The `kept` Hessian serves while it has all the coefficients that `matter`. If it lacks a few,
    they take the places of its lowest in rank."""
    size, count = len(kept.chosen), min(len(kept.chosen) // 8, len(ranks) - len(kept.chosen))
    is_outside = set_at(xp.ones(len(ranks), bool), kept.chosen, False)
    missing = xp.where(kept.chosen[0] < 0, len(ranks), xp.count_nonzero(is_outside & matter))

    def exchanged() -> _Hessian:
        places, new = top_k(-ranks[kept.chosen], count)[1], top_k(xp.where(is_outside, ranks, -np.inf), count)[1]
        chosen = set_at(kept.chosen, places, new.astype(np.int32))
        products = problem.rows.sum(_cross_products, chosen, places, **gram_blocks(size)) / problem.rows.weight
        products = pack(products[:, :-1], products[:, -1] * problem.fit_intercept)
        products = set_at(products, (xp.arange(count), places), products[xp.arange(count), places] + problem.l2[new])
        return _Hessian(chosen, set_at(set_at(kept.matrix, places, products), (slice(None), places), products.T))

    is_few = (missing <= 2 * count) & (used + count < size) & (kept.chosen[0] >= 0) & (count > 0)
    kept = when((missing > 0) & is_few, exchanged, kept) if count else kept
    return when((missing > 0) & ~is_few, fresh, kept)


def _cross_products(chosen: Array, places: Array, x: Array, y: Array, w: Array) -> Array:
    """The rows at `places` of the Gram matrix of the `chosen`, whose last is the intercept."""
    x = xp.take(x, chosen[:-1], axis=1)
    return residual_sum(xp.take(x, places, axis=1).T * w, x)


def _gains(problem: Problem, point: Point) -> tuple[Float[Array, "C·s"], Float[Array, "C n"]]:
    """The descent that each parameter offers on its own, and a rank of the coefficients: first those that want to move,
    then those that nearly do."""
    theta, rows, mean_square = point.params, problem.rows, problem.columns.mean_square
    (coef, _), (grad, _), (l1, _) = unpack(theta), unpack(point.grad), unpack(problem.l1)
    h = mean_square
    if not problem.family.is_quadratic:
        h = rows.sum(_hessian_diagonal, problem.family, theta, **sizes_for(len(theta))) / rows.weight
    h = h + problem.l2[:-1] + eps(rows.dtype) * mean_square
    pull = soft_threshold(h * coef - grad, l1) - h * coef
    if problem.penalty.bounds is not None:
        pull = h * unpack(problem.within_bounds(theta, pack(safe_divide(pull, h), 0))).coef
    gain = safe_divide(pull**2, h)
    rank = xp.where(gain > 0, gain, xp.minimum(safe_divide(abs(grad) - l1, xp.sqrt(h)), 0))
    return pack(gain, 0).ravel(), xp.where(mean_square > 0, rank, -np.inf)


@kernel
def _hessian_diagonal(family: Family, theta: Array, x: Array, y: Array, w: Array) -> Array:
    return matmul(weighted(w, family.terms(scores_at(theta, x), y)[2]), squared(x))


def _hessian(problem: Problem, theta: Array, chosen: Int[Array, "s"]) -> _Hessian:
    rows, size = problem.rows.densified(), len(chosen)
    sizes = {"width": size, "at_least": min(4 * size, 2**24 // rows.n)}
    total, column = rows.sum(_block_hessian, problem.family, theta, chosen, blas=True, **sizes), chosen % (rows.n + 1)
    free = (column < rows.n) | problem.fit_intercept
    matrix = xp.where(free[:, None] & free, total / rows.weight + diagonal_matrix(problem.l2[column]), 0)
    return _Hessian(chosen, matrix)


def _block_hessian(family: Family, theta: Array, chosen: Array, x: Array, y: Array, w: Array) -> Array:
    owner, column = xp.divmod(chosen, theta.shape[1])
    if len(theta) == 1:  # the intercept is the last of the chosen
        h = w if family.is_quadratic else weighted(w, family.terms(scores_at(theta, x), y)[2][0])
        return products_of(x if len(chosen) == theta.size else xp.take(x, column[:-1], axis=1), h)
    _, residual, curvature = family.terms(scores_at(theta, x), y)
    a, h = pack(x, 1)[:, column], weighted(w, curvature)
    within, between = a * xp.sqrt(h).T[:, owner], a * family.probabilities(residual, y).T[:, owner]  # type: ignore[misc]
    return xp.where(owner[:, None] == owner, gram(within, xp.ones_like(w)), -gram(between, w))


def _on_working_set(
    point: Point, corners: tuple[Array, ...], chosen: Array, hessian: Array, enough: Array, share: float
) -> tuple[Array, Array]:
    """`corners` are the weights of `l1`, and any bounds."""
    theta, (unit, scale) = point.params, unit_diagonal(hessian)
    own = tuple(xp.broadcast_to(a, theta.shape).ravel()[chosen] for a in (theta, point.grad, *corners))
    step, decrement = _minimise_model(unit, scale, own, enough, share)
    return set_at(xp.zeros(theta.size, theta.dtype), chosen, step).reshape(theta.shape), decrement


def _by_products(problem: Problem, point: Point, enough: Array) -> tuple[Array, Array]:
    theta, family, weight = point.params, problem.family, problem.rows.weight
    x, y, w = problem.rows.sum(lambda *block: block)  # sparse rows are one block
    _, residual, curvature = family.terms(scores_at(theta, x), y)
    free = pack(xp.ones(problem.rows.n, theta.dtype), problem.fit_intercept)
    # Rare columns of one row are nearly dependent, which shortens every step, so those that would stay at 0 are held.
    free = free * ((theta != 0) | (abs(point.grad) >= 0.9 * problem.l1))
    h = weighted(w / weight, curvature)
    # In terms of the score at the columns' mean. Otherwise the intercept would be nearly a sum of the common columns.
    sums = residual_sum(h, x)
    mean = safe_divide(sums[:, :-1], sums[:, -1:]) * problem.fit_intercept
    squares = residual_sum(h, squared(x))
    scale = safe_rsqrt(free * (xp.maximum(squares - pack(mean * sums[:, :-1], 0), 1e-3 * squares) + problem.l2)).ravel()

    def uncentred(step: Array) -> Array:
        return pack(step[:, :-1], step[:, -1] - row_inner(mean, step[:, :-1]))

    def centred(grad: Array) -> Array:
        return pack(grad[:, :-1] - mean * grad[:, -1:], grad[:, -1])

    def times(vectors: Array) -> Array:
        steps = (scale * vectors).reshape(-1, *theta.shape)
        return xp.where(scale > 0, scale * for_each(of_step, steps).reshape(vectors.shape), vectors)

    def of_step(step: Array) -> Array:
        change = weighted(w / weight, family.hessian_times(residual, curvature, y, scores_at(uncentred(step), x)))
        return centred(residual_sum(change, x)) + problem.l2 * step

    own = tuple(
        xp.broadcast_to(a, theta.shape).ravel()
        for a in (theta, centred(point.grad), problem.l1, *(problem.bounds or ()))
    )
    step, decrement = _minimise_model(Product(times), scale, own, enough)
    return uncentred(step.reshape(theta.shape)), decrement


def _minimise_model(
    unit: Array | Product, scale: Array, point: tuple[Array, ...], enough: Array, share: float = 1e-5
) -> tuple[Array, Array]:
    """The step to the model's minimum, and the decrement. `unit` is the Hessian, scaled by `scale` on both sides.
    `point` has the parameters, the gradient, the weights of `l1`, and any bounds."""
    start, slope, l1, *bounds = point
    scaled, room = safe_divide(start, scale), [bound - start for bound in bounds]
    limits: Any = tuple(xp.where(scale > 0, side / scale, 0) for side in room) or None
    step, unsolved = solve_lasso(unit, slope * scale, l1 * scale, scaled, enough, limits, share)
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
    return xp.where(used, theta, 0)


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
        sides = xp.where(solution <= bounds[0], -1, xp.where(solution >= bounds[1], 1, 0))
        return cls(problem, used & (sides == 0), sides)

    def held(self, theta: Array) -> Array:
        """`theta`, in which a coefficient at a bound moves with that bound."""
        if self.sides is None or (bounds := self.problem.bounds) is None:
            return self._masked(theta)
        return xp.where(self.sides < 0, bounds[0], xp.where(self.sides > 0, bounds[1], self._masked(theta)))

    def gradient(self, theta: Array) -> Array:
        return self._masked(self.problem.gradient(self.held(theta)))

    def preconditioner(self, theta: Array) -> Callable[[Array], Array]:
        problem = self.problem
        ridge = problem.l2 + xp.where(self.used, 0, 1e4 * pack(problem.columns.mean_square, 0))
        smooth = problem.preconditioner(theta, ridge)
        return lambda grad: self._masked(smooth(self._masked(grad)))

    def _masked(self, theta: Array) -> Array:
        return xp.where(self.used, theta, 0)
