"""Gradients through a fit. The rows on the margin stay on it, and the others keep their side of it."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxml._core.data.rows import Rows
from jaxml._core.data.subsets import Subset
from jaxml._core.linear.objective import Linear
from jaxml._core.math.linalg import add_scaled, safe_divide
from jaxml._core.solve.conjugate import conjugate_gradient
from jaxml._core.solve.implicit import at_root
from jaxml.svm._dual import Duel, Duels
from jaxml.svm._features import Features
from jaxml.svm._margin import Box
from jaxml.svm._objective import QUERIES, Loss


def linear_machine(params: Linear, u: Array, y: Array, features: Features, loss: Loss) -> Linear:
    """One machine's `params`, `[1, n]` and `[1]`, with their derivatives. `u` are the shares of its multipliers."""
    frozen = features.stop_gradient()
    bounds = lax.stop_gradient(loss.C * features.rows.w)
    shortfall = 1 - y * frozen.scores(params)[0][0]
    box = Box.of(y, bounds)
    a = box.snapped(bounds * y * u)
    free = jnp.zeros_like(y, bool) if loss.squared else box.free(a)
    pulling = jnp.where((bounds > 0) & (not loss.squared), (a != 0) & ~free, shortfall > 0)
    curved = (pulling if loss.squared else free) * bounds * (1 + loss.squared)
    flat = ~jnp.any(curved > 0)

    def residual(unknowns: tuple[Linear, Array]) -> tuple[Linear, Array]:
        params, a = unknowns
        z = features.scores(params)[0][0]
        pulls = pulling * loss.C * features.rows.w * (2 * (y - z) if loss.squared else y)
        pull = features.pull(jnp.where(free, a, pulls)[None])
        return Linear(params.coef - pull.coef, jnp.where(flat, params.intercept, -pull.intercept)), free * (y - z)

    def solve(b: tuple[Linear, Array]) -> tuple[Linear, Array]:
        # The constraints are added to the Hessian, which makes it definite and its Schur complement nearly diagonal.
        times, precondition = frozen.hessian(curved)

        def answer(a: Array) -> Linear:
            pull = frozen.pull((free * (a - curved * b[1]))[None])
            return conjugate_gradient(times, add_scaled(b[0], 1, pull), precondition)

        if loss.squared:
            return conjugate_gradient(times, b[0], precondition), jnp.zeros_like(y)

        def margins(params: Linear) -> Array:
            return free * frozen.scores(params)[0][0]

        def complement(a: Array) -> Array:
            return margins(conjugate_gradient(times, frozen.pull((free * a)[None]), precondition))

        a = conjugate_gradient(complement, -free.astype(y.dtype) * b[1] - margins(answer(0 * y)), lambda r: curved * r)
        return answer(a), a

    return at_root((params, a), residual, solve)[0]


def kernel_duel(duels: Duels, duel: Duel, a: Array, intercept: Array) -> tuple[Array, Array]:
    """One duel's multipliers and intercept, with their derivatives."""

    def products(duels: Duels, index: Array, coef: Array) -> Array:
        x = duels.rows.take(index)[0]
        return Rows.of(x, jnp.ones_like(coef)).map(lambda q, w: duels.kernel.times(q, x, coef), width=2 * QUERIES)

    fixed, still = lax.stop_gradient((duels, duel))
    box, y = still.box(fixed.loss), still.y
    free, ridge = box.free(box.snapped(a)), still.ridge(fixed.loss)
    v = y - products(fixed, duel.members, a) - ridge * a
    pulling = jnp.where(still.w > 0, (box.snapped(a) != 0) & ~free, y * (v - intercept) > 0)
    pull = 2 * (v - intercept) if duels.loss.squared else y
    share = safe_divide(free, jnp.sum(free, dtype=a.dtype))

    def balanced(change: Array) -> Array:
        return free * change - share * jnp.sum(free * change)

    def state(change: Array) -> tuple[Array, Array]:
        moved = jnp.where(free, a, pulling * duels.loss.C * duel.w * pull)
        moved = moved - share * jnp.sum(moved) + balanced(change)
        return moved, y - products(duels, duel.members, moved) - duel.ridge(duels.loss) * moved

    def solve(b: Array) -> Array:
        among, take = Subset.of(free), fixed.taker(still)
        return conjugate_gradient(
            lambda p: balanced(fixed.kernel.among(take, among, among, p) + ridge * p), balanced(b), balanced
        )

    change = at_root(jnp.zeros_like(a), lambda change: -balanced(state(change)[1]), solve)
    moved, moved_v = state(change)
    return moved, jnp.sum(box.deciders(a, v) * moved_v)


def kernel_duels(table: Array, intercepts: Array, duels: Duels) -> tuple[Array, Array]:
    grouping = duels.grouping()

    def one(moving: Array, item: tuple[Array, Array]) -> tuple[Array, Array]:
        duel = duels.duel(item[0], grouping)
        a, intercept = kernel_duel(duels, duel, duel.read(table), item[1])
        return duel.write(moving, a), intercept

    return lax.scan(jax.checkpoint(one), table, (duels.pairs, intercepts))
