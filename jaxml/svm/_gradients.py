"""Gradients through a fit. The rows on the margin stay on it, and the others keep their side of it."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxml._core.backend import loops
from jaxml._core.backend.control import stop_gradient
from jaxml._core.backend.derivatives import straight_through
from jaxml._core.backend.linalg import safe_divide
from jaxml._core.backend.subsets import Subset
from jaxml._core.linear.objective import pack
from jaxml._core.rows.rows import Rows
from jaxml._core.solve.conjugate import conjugate_gradient
from jaxml._core.solve.implicit import at_root
from jaxml.svm._dual import OneVsOne, Pair
from jaxml.svm._features import Features
from jaxml.svm._margin import Box
from jaxml.svm._objective import Loss
from jaxml.svm._scores import QUERIES


def linear_machine(theta: Array, u: Array, y: Array, features: Features, loss: Loss) -> Array:
    """One machine's `theta [1, n+1]`, with its derivatives. `u` are the shares of its multipliers."""
    fixed = stop_gradient(features)
    bounds = lax.stop_gradient(loss.C * features.rows.w)
    shortfall = 1 - y * fixed.scores(theta)[0][0]
    box = Box.of(y, bounds)
    a = box.snapped(bounds * y * u)
    free = jnp.zeros_like(y, bool) if loss.squared else box.free(a)
    at_bound = jnp.where((bounds > 0) & (not loss.squared), (a != 0) & ~free, shortfall > 0)
    curved = (at_bound if loss.squared else free) * bounds * (1 + loss.squared)
    flat = ~jnp.any(curved > 0)

    def residual(unknowns: tuple[Array, Array]) -> tuple[Array, Array]:
        theta, a = unknowns
        z = features.scores(theta)[0][0]
        bounded = at_bound * loss.C * features.rows.w * (2 * (y - z) if loss.squared else y)
        rhs = features.rmatvec(jnp.where(free, a, bounded)[None])
        return pack(theta[:, :-1] - rhs[:, :-1], jnp.where(flat, theta[:, -1], -rhs[:, -1])), free * (y - z)

    def solve(b: tuple[Array, Array]) -> tuple[Array, Array]:
        # The constraints are added to the Hessian, which makes it definite and its Schur complement nearly diagonal.
        times, precondition = fixed.hessian(curved)

        def inverse(g: Array) -> Array:
            return conjugate_gradient(times, g, precondition)

        def answer(a: Array) -> Array:
            rhs = fixed.rmatvec((free * (a - curved * b[1]))[None])
            return inverse(b[0] + rhs)

        if loss.squared:
            return inverse(b[0]), jnp.zeros_like(y)

        def margins(theta: Array) -> Array:
            return free * fixed.scores(theta)[0][0]

        def complement(a: Array) -> Array:
            return margins(inverse(fixed.rmatvec((free * a)[None])))

        a = conjugate_gradient(complement, -free.astype(y.dtype) * b[1] - margins(answer(0 * y)), lambda r: curved * r)
        return answer(a), a

    return at_root((theta, a), residual, solve)[0]


def pair_machine(problem: OneVsOne, pair: Pair, a: Array, intercept: Array) -> tuple[Array, Array]:
    """One pair's multipliers and intercept, with their derivatives."""

    def products(problem: OneVsOne, coef: Array) -> Array:
        x = problem.taker(pair)(None)
        return Rows.of(x, jnp.ones_like(coef)).map(lambda q, w: problem.kernel.times(q, x, coef), width=2 * QUERIES)

    fixed, still = lax.stop_gradient((problem, pair))
    box, y = still.box(fixed.loss), still.y
    free, ridge = box.free(box.snapped(a)), still.ridge(fixed.loss)
    v = y - products(fixed, a) - ridge * a
    at_bound = jnp.where(still.w > 0, (box.snapped(a) != 0) & ~free, y * (v - intercept) > 0)
    slope = 2 * (v - intercept) if problem.loss.squared else y
    share = safe_divide(free, jnp.sum(free, dtype=a.dtype))

    def balanced(change: Array) -> Array:
        return free * change - share * jnp.sum(free * change)

    def state(change: Array) -> tuple[Array, Array]:
        moved = jnp.where(free, a, at_bound * problem.loss.C * pair.w * slope)
        moved = moved - share * jnp.sum(moved) + balanced(change)
        return moved, y - products(problem, moved) - pair.ridge(problem.loss) * moved

    def solve(b: Array) -> Array:
        among, take = Subset.of(free), fixed.taker(still)
        return conjugate_gradient(
            lambda p: balanced(fixed.kernel.among(take, among, among, p) + ridge * p), balanced(b), balanced
        )

    change = at_root(jnp.zeros_like(a), lambda change: -balanced(state(change)[1]), solve)
    moved, moved_v = state(change)
    return moved, box.intercept(a, straight_through(v, moved_v))


def one_vs_one(table: Array, intercepts: Array, problem: OneVsOne) -> tuple[Array, Array]:
    grouping = problem.grouping()

    def one(moving: Array, item: tuple[Array, Array]) -> tuple[Array, Array]:
        pair = problem.pair(item[0], grouping)
        a, intercept = pair_machine(problem, pair, pair.read(table), item[1])
        return pair.write(moving, a), intercept

    return loops.scan(jax.checkpoint(one), table, (problem.pairs, intercepts))
