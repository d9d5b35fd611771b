"""Alternating least squares.

With the items fixed, the cost is a small quadratic for each user, and the other way round. A few steps of conjugate
gradients, for all of them at once, come close to those minima without forming a matrix for each. Going on past the
minimum, by less than as far again, still lowers the cost, and cuts the sweeps severalfold (over-relaxation).
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxml._core.math.factors import eigh, whitener
from jaxml._core.math.grams import gram
from jaxml._core.math.linalg import diagonal, eps, matmul, row_products, safe_divide, take
from jaxml._core.solve.driver import Iterate, StepContext
from jaxml._core.status import Status, first_status
from jaxml._core.tracing import any_lane, pytree, when
from jaxml.cofi._lists import Chunks, Lists
from jaxml.cofi._objective import Loss, Offsets, Params, Problem

_INNER_STEPS = 2
_OVERSHOOT_PER_SWEEP, _MOST_OVERSHOOT = 0.15, 1.8


class Side(NamedTuple):
    """The users or the items. `masses` are the sums of the curvatures of each one's ratings."""

    factors: Float[Array, "count rank"]
    offsets: Float[Array, "count"] | None
    masses: Float[Array, "count"]


def masses_of(lists: Lists, loss: Loss, count: int) -> Array:
    return lists.by_owner(lambda own: jnp.maximum(loss.curvature(own.values, own.w), 0), count)


def _sides(params: Params, of_users: Array, of_items: Array) -> tuple[Side, Side, Array]:
    """The users and the items, given their masses, and the mean."""
    mean, *offsets = params.offsets or (jnp.zeros((), of_users.dtype), None, None)
    return Side(params.user_factors, offsets[0], of_users), Side(params.item_factors, offsets[1], of_items), mean


def _quadratics(own: Side, other: Side, mean: Array, lists: Lists, loss: Loss) -> tuple[Array, ...]:
    """The cost, its gradient in `own`, both sides as tables, and the part of the Hessian that all of `own` share."""
    x, table = own.factors, other.factors
    penalty = loss.l2 * jnp.sum(table**2)
    if own.offsets is not None and other.offsets is not None:
        # An offset is one more factor, in a unit that gives it the same penalty.
        x = jnp.column_stack([x, own.offsets / loss.offset_unit])
        table = jnp.column_stack([table, jnp.full_like(other.offsets, loss.offset_unit)])
        penalty += loss.l2 * jnp.sum((other.offsets / loss.offset_unit) ** 2)
    shared = loss.l2 * jnp.eye(x.shape[1], dtype=x.dtype)
    if loss.is_implicit:
        shared += gram(table, jnp.ones_like(other.masses))

    def terms(scores: Array, block: Chunks) -> tuple[Array, Array]:
        values = block.values if other.offsets is None else block.values - mean - take(other.offsets, block.others)
        return loss.with_slope(scores, values, block.w)

    total, grad = lists.pull(x, table, terms)
    base = matmul(x, shared)
    return total + (jnp.sum(base * x) + penalty) / 2, grad + base, x, table, shared


def improved(
    own: Side, other: Side, mean: Array, lists: Lists, loss: Loss, steps: int, overshoot: Any = 1.0
) -> tuple[Side, Array, Array]:
    """`own` moved toward its least squares, `gᵀH⁻¹g` as far as the steps have seen it, and a bound on the rest."""
    _, grad, x, table, shared = _quadratics(own, other, mean, lists, loss)
    turn, flat = _common_axes(shared, gram(table, other.masses / len(x)))
    turned = row_products(table, turn)

    def hessian_times(p: Array) -> Array:
        return flat * p + lists.pull(p, turned, lambda s, block: (0 * s, loss.curvature(block.values, block.w) * s))[1]

    likely = flat + safe_divide(own.masses, jnp.mean(own.masses))[:, None] * (1 - flat)
    step, decrement, left = _descent(hessian_times, row_products(grad, turn), safe_divide(1, likely), steps)
    unseen = jnp.sum(safe_divide(left**2, flat))  # every Hessian is at least `flat`
    x += overshoot * matmul(step, turn)
    if own.offsets is None:
        return own._replace(factors=x), decrement, unseen
    return Side(x[:, :-1], x[:, -1] * loss.offset_unit, own.masses), decrement, unseen


def _common_axes(shared: Array, average: Array) -> tuple[Array, Array]:
    """Rows in whose coordinates `shared` is a diagonal, which is returned too, and `average` is the rest of I."""
    both = shared + average
    (factor,), _ = whitener((both + jnp.diag(diagonal(both) == 0))[None], 4 * eps(both.dtype))
    flat, axes = eigh(row_products(matmul(factor, shared), factor))
    return matmul(axes, factor), jnp.clip(flat, 0, 1)


def _descent(multiply: Any, grad: Array, scales: Array, steps: int) -> tuple[Array, Array, Array]:
    """Conjugate gradients for each row on its own: the steps, twice the descent in all, and the residuals."""

    def dots(a: Array, b: Array) -> Array:
        return jnp.sum(a * b, axis=1, keepdims=True)

    first = dots(grad, scales * grad)
    solved = (16 * eps(grad.dtype)) ** 2 * first

    def iterate(state: tuple[Any, ...]) -> tuple[Any, ...]:
        count, step, residual, direction, norm, descent = state
        image = multiply(direction)
        curvature = dots(direction, image)
        length = jnp.where((norm > solved) & (curvature > 0), norm / curvature, 0)
        residual -= length * image
        new = jnp.where(length > 0, dots(residual, scales * residual), 0)
        following = scales * residual + safe_divide(new, norm) * direction
        return count + 1, step + length * direction, residual, following, new, descent + jnp.sum(length * norm)

    state = jnp.int32(0), jnp.zeros_like(grad), -grad, -scales * grad, first, jnp.zeros((), grad.dtype)
    _, step, residual, *_, descent = lax.while_loop(lambda s: (s[0] < steps) & any_lane(s[4] > solved), iterate, state)
    return step, descent, residual


def _centred(side: Side, mean: Array, loss: Loss) -> tuple[Side, Array, Array]:
    """Move what all offsets share into the mean, which has no penalty. Returns twice the saving too."""
    if side.offsets is None:
        return side, mean, jnp.zeros_like(mean)
    has_ratings = side.masses > 0
    count = jnp.sum(has_ratings, dtype=mean.dtype)
    total = jnp.sum(jnp.where(has_ratings, side.offsets, 0))
    shift = (mean + total / count) - mean  # as far as the mean can hold it
    saving = loss.l2 / loss.offset_unit**2 * shift * (2 * total - count * shift)
    return side._replace(offsets=side.offsets - shift * has_ratings), mean + shift, saving


def _balanced(users: Side, items: Side, loss: Loss) -> tuple[Side, Side, Array]:
    """Θe⁻ᴱ and Xeᴱ predict the same. Take Newton's step in E on their penalty, which sweeps lower only slowly when λ is
    small. Returns twice the saving too."""
    of_users, of_items = (gram(side.factors, jnp.ones_like(side.masses)) for side in (users, items))
    sizes, axes = eigh(of_users + of_items)
    gap = row_products(matmul(axes, of_users - of_items), axes)
    logs, turn = eigh(safe_divide(gap, sizes + sizes[:, None] + 64 * eps(sizes.dtype) * sizes[0]))
    axes = matmul(turn, axes)
    a, b = (jnp.sum(axes * matmul(axes, g), axis=1) for g in (of_users, of_items))
    savings = -loss.l2 * (a * jnp.expm1(-2 * logs) + b * jnp.expm1(2 * logs))
    logs = jnp.where(savings > 0, logs, 0)

    def stretched(side: Side, logs: Array) -> Side:
        return side._replace(factors=side.factors + matmul(side.factors, matmul(axes.T * jnp.expm1(logs), axes)))

    return stretched(users, -logs), stretched(items, logs), jnp.sum(jnp.maximum(savings, 0))


class Work(NamedTuple):
    """The masses of both sides, a cost as good as 0, the cost when it was last summed, and what was saved since."""

    masses: tuple[Array, Array]
    negligible: Array
    summed: Array
    saved: Array


@pytree
class Alternation:
    """A step is a sweep over the users and then the items. Converged means `gᵀH⁻¹g ≤ tol²·cost`, where H has the
    blocks of the Hessian that belong to one user or one item."""

    problem: Problem
    by_user: Lists
    by_item: Lists
    init: Params

    def start(self) -> tuple[Params, Work]:
        problem, (x, theta, _) = self.problem.stop_gradient(), self.init
        masses = masses_of(self.by_user, problem.loss, len(theta)), masses_of(self.by_item, problem.loss, len(x))
        negligible = problem.negligible(self.init)
        return self.init, Work(masses, negligible, jnp.zeros_like(negligible), jnp.zeros_like(negligible))

    def step(self, at: Iterate, clock: StepContext) -> Iterate:
        work, overshoot = at.state, jnp.minimum(1 + _OVERSHOOT_PER_SWEEP * (clock.now - 1), _MOST_OVERSHOOT)
        params, saving, decrement = lax.cond(
            clock.now == 0,
            lambda: (at.params, jnp.zeros_like(at.cost), jnp.full_like(at.cost, jnp.inf)),
            lambda: self._sweep(at.params, work.masses, overshoot.astype(at.cost.dtype)),
        )
        # The quadratics give the saving exactly, so the cost is summed again only before rounding can build up.
        saved = work.saved + saving
        stale = clock.live & ~(saved < work.summed / 2)
        summed, saved = when(stale, lambda: (self.cost(params), jnp.zeros_like(saved)), (work.summed, saved))
        converged = decrement <= clock.tol**2 * (summed - saved + work.negligible)
        status = first_status((converged, Status.CONVERGED))
        return Iterate(params, summed - saved, status, work._replace(summed=summed, saved=saved))

    def cost(self, params: Params) -> Array:
        """That of `problem`, several times faster, with no gradient."""
        problem, params = self.problem.stop_gradient(), lax.stop_gradient(params)
        sides = _sides(params, *(jnp.ones_like(a[:, 0]) for a in params[1::-1]))
        return _quadratics(*sides, self.by_user, problem.loss)[0] + 0 * problem.rows.weight

    def _sweep(self, params: Params, masses: tuple[Array, Array], overshoot: Array) -> tuple[Params, Array, Array]:
        """The new `params`, the fall in the cost, and `gᵀH⁻¹g`."""
        (users, items, mean), loss = _sides(params, *masses), self.problem.stop_gradient().loss
        users, first, more_first = improved(users, items, mean, self.by_user, loss, _INNER_STEPS, overshoot)
        users, mean, of_users = _centred(users, mean, loss)
        items, second, more_second = improved(items, users, mean, self.by_item, loss, _INNER_STEPS, overshoot)
        items, mean, of_items = _centred(items, mean, loss)
        users, items, of_both = _balanced(users, items, loss)
        offsets = params.offsets and Offsets(mean, users.offsets, items.offsets)  # type: ignore[arg-type]
        descent, centring = first + second, of_users + of_items + of_both
        saving = (overshoot * (2 - overshoot) * descent + centring) / 2
        # Amounts of use can span many powers of ten, and two steps then see little of what is left.
        unseen = more_first + more_second if loss.is_implicit else 0
        return Params(items.factors, users.factors, offsets), saving, descent + centring + unseen
