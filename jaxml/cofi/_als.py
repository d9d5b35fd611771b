"""Alternating least squares.

With the items fixed, the cost is a small quadratic for each user, and the other way round. A few steps of conjugate
gradients, for all of them at once, come close to those minima without forming a matrix for each. Going on past the
minimum, by less than as far again, still lowers the cost, and cuts the sweeps severalfold (over-relaxation).
"""

from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import cond, in_turn, pytree, stop_gradient, when
from jaxml._core.backend.factors import eigh, whitener
from jaxml._core.backend.linalg import diagonal, eps, identity, matmul, row_products, safe_divide
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import kernel
from jaxml._core.solve.conjugate import conjugate_rows
from jaxml._core.solve.driver import Iterate, StepContext
from jaxml._core.solve.status import Status, first_status
from jaxml.cofi._lists import Lists, Terms
from jaxml.cofi._objective import Loss, Offsets, Params, Problem

_INNER_STEPS = 2
_WORK_PER_FACTOR = 16  # measured: compiling `improved` saves time from about 4 million factors up
_OVERSHOOT_PER_SWEEP, _MOST_OVERSHOOT = 0.15, 1.8


class Side(NamedTuple):
    """The users or the items. `masses` are the sums of the curvatures of each one's ratings."""

    factors: Float[Array, "count rank"]
    offsets: Float[Array, "count"] | None
    masses: Float[Array, "count"]


def masses_of(lists: Lists, loss: Loss, count: int) -> Array:
    return lists.by_owner(lambda own: xp.maximum(loss.curvature(own.values, own.w), 0), count)


def _sides(params: Params, of_users: Array, of_items: Array) -> tuple[Side, Side, Array]:
    """The users and the items, given their masses, and the mean."""
    mean, *offsets = params.offsets or (xp.zeros((), of_users.dtype), None, None)
    return Side(params.user_factors, offsets[0], of_users), Side(params.item_factors, offsets[1], of_items), mean


def _gram(table: Array) -> Array:
    return matmul(table.T, table)


def _tables(own: Side, other: Side, loss: Loss) -> tuple[Array, Array, Array]:
    """Both sides as tables, and the part of the Hessian that all of `own` share."""
    x, table = own.factors, other.factors
    if own.offsets is not None and other.offsets is not None:
        # An offset is one more factor, in a unit that gives it the same penalty.
        x = xp.column_stack([x, own.offsets / loss.offset_unit])
        table = xp.column_stack([table, xp.full_like(other.offsets, loss.offset_unit)])
    shared = loss.l2 * identity(x.shape[1], x.dtype)
    if loss.is_implicit:
        shared += _gram(table)

    return x, table, shared


def improved(
    own: Side, other: Side, mean: Array, lists: Lists, loss: Loss, steps: int, overshoot: Any = 1.0
) -> tuple[Side, Array, Array]:
    """`own` moved toward its least squares, `gᵀH⁻¹g` as far as the steps have seen it, and a bound on the rest."""
    x, table, shared = _tables(own, other, loss)
    turn, flat = common_axes(shared, _gram(table * xp.sqrt(other.masses / len(x))[:, None]))
    terms, turned = Terms(loss, mean, other.offsets), row_products(table, turn)
    grad = lists.sum(False, x, table, terms) + (matmul(x, shared) if loss.is_implicit else loss.l2 * x)

    def hessian_times(p: Array) -> Array:
        return flat * p + lists.sum(False, p, turned, terms._replace(target=np.float32(0)))

    # Each row is a system of its own. Its Hessian is about `flat`, plus the average one in proportion to its mass.
    likely = flat + safe_divide(own.masses, xp.mean(own.masses))[:, None] * (1 - flat)
    scales = (likely > 0) / xp.maximum(likely, np.finfo(x.dtype).tiny)
    solved = conjugate_rows(hessian_times, row_products(grad, -turn), lambda r: scales * r, steps)
    # Every Hessian is at least `flat`. Amounts of use can span many powers of ten, and a few steps then see little.
    unseen = xp.sum(solved.residual**2 * safe_divide(1, flat)) if loss.is_implicit else 0 * solved.decrement
    x, decrement = x + matmul(solved.x, overshoot * turn), solved.decrement
    if own.offsets is None:
        return own._replace(factors=x), decrement, unseen
    return Side(x[:, :-1], x[:, -1] * loss.offset_unit, own.masses), decrement, unseen


def common_axes(shared: Array, average: Array) -> tuple[Array, Array]:
    """Rows in whose coordinates `shared` is a diagonal, which is returned too, and `average` is the rest of I."""
    both = shared + average
    (factor,), _ = whitener((both + xp.diag(diagonal(both) == 0))[None], 4 * eps(both.dtype))
    flat, axes = eigh(row_products(matmul(factor, shared), factor))
    return matmul(axes, factor), xp.clip(flat, 0, 1)


def _centred(side: Side, mean: Array, loss: Loss) -> tuple[Side, Array, Array]:
    """Move what all offsets share into the mean, which has no penalty. Returns twice the saving too."""
    if side.offsets is None:
        return side, mean, xp.zeros_like(mean)
    has_ratings = side.masses > 0
    count = xp.sum(has_ratings, dtype=mean.dtype)
    total = xp.sum(xp.where(has_ratings, side.offsets, 0))
    shift = (mean + total / count) - mean  # as far as the mean can hold it
    saving = loss.l2 / loss.offset_unit**2 * shift * (2 * total - count * shift)
    return side._replace(offsets=side.offsets - shift * has_ratings), mean + shift, saving


def _balanced(users: Side, items: Side, loss: Loss) -> tuple[Side, Side, Array]:
    """Θe⁻ᴱ and Xeᴱ predict the same. Take Newton's step in E on their penalty, which sweeps lower only slowly when λ is
    small. Returns twice the saving too."""
    of_users, of_items = (_gram(side.factors) for side in (users, items))
    sizes, axes = eigh(of_users + of_items)
    gap = row_products(matmul(axes, of_users - of_items), axes)
    logs, turn = eigh(safe_divide(gap, sizes + sizes[:, None] + 64 * eps(sizes.dtype) * sizes[0]))
    axes = matmul(turn, axes)
    a, b = (xp.sum(axes * matmul(axes, g), axis=1) for g in (of_users, of_items))
    savings = -loss.l2 * (a * xp.expm1(-2 * logs) + b * xp.expm1(2 * logs))
    logs = xp.where(savings > 0, logs, 0)

    def stretched(side: Side, logs: Array) -> Side:
        return side._replace(factors=side.factors + matmul(side.factors, matmul(axes.T * xp.expm1(logs), axes)))

    return stretched(users, -logs), stretched(items, logs), xp.sum(xp.maximum(savings, 0))


class _State(NamedTuple):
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

    def start(self) -> tuple[Params, _State]:
        problem, (x, theta, _) = self.problem, self.init
        masses = masses_of(self.by_user, problem.loss, len(theta)), masses_of(self.by_item, problem.loss, len(x))
        negligible = problem.negligible(self.init)
        return self.init, _State(masses, negligible, xp.zeros_like(negligible), xp.zeros_like(negligible))

    def step(self, at: Iterate, context: StepContext) -> Iterate:
        state, overshoot = at.state, xp.minimum(1 + _OVERSHOOT_PER_SWEEP * (context.now - 1), _MOST_OVERSHOOT)
        params, saving, decrement = cond(
            context.now == 0,
            lambda: (at.params, xp.zeros_like(at.cost), xp.full_like(at.cost, np.inf)),
            lambda: self._sweep(at.params, state.masses, overshoot.astype(at.cost.dtype)),
        )
        # The quadratics give the saving exactly, so the cost is summed again only before rounding can build up, and
        # at the end.
        saved = state.saved + saving
        converged = decrement <= context.tol**2 * (state.summed - saved + state.negligible)
        is_last = (converged & (context.tol > 0)) | (context.now >= context.max_steps)
        stale = context.live & (is_last | ~(saved < state.summed / 2))
        summed, saved = when(stale, lambda: (self.cost(params), xp.zeros_like(saved)), (state.summed, saved))
        status = first_status((decrement <= context.tol**2 * (summed - saved + state.negligible), Status.CONVERGED))
        return Iterate(params, summed - saved, status, state._replace(summed=summed, saved=saved))

    def cost(self, params: Params) -> Array:
        """That of `problem`, several times faster, with no gradient."""
        loss, params = stop_gradient((self.problem.loss, params))
        users, items, mean = _sides(params, *(xp.ones_like(a[:, 0]) for a in params[1::-1]))
        x, table, shared = _tables(users, items, loss)
        total = self.by_user.sum(True, x, table, Terms(loss, mean, items.offsets))
        of_items = xp.sum(items.factors**2) + (
            0 if items.offsets is None else xp.sum((items.offsets / loss.offset_unit) ** 2)
        )
        return total + (xp.sum(matmul(x, shared) * x) + loss.l2 * of_items) / 2

    def _sweep(self, params: Params, masses: tuple[Array, Array], overshoot: Array) -> tuple[Params, Array, Array]:
        """The new `params`, the fall in the cost, and `gᵀH⁻¹g`."""
        (users, items, mean), loss = _sides(params, *masses), self.problem.loss

        def half(state: tuple[Any, ...], lists: Lists) -> tuple[Any, ...]:
            own, other, mean, totals = state
            improve = kernel(improved, _WORK_PER_FACTOR * own.factors.size)
            own, descent, unseen = improve(own, other, mean, lists, loss, _INNER_STEPS, overshoot)
            own, mean, centring = _centred(own, mean, loss)
            return other, own, mean, totals + xp.stack([descent, centring, unseen])

        first, sides = (users, items, mean, xp.zeros(3, mean.dtype)), [self.by_user, self.by_item]
        is_square = users.factors.shape == items.factors.shape
        users, items, mean, (descent, centring, unseen) = in_turn(half, first, sides, is_square)
        users, items, of_both = _balanced(users, items, loss)
        offsets = params.offsets and Offsets(mean, users.offsets, items.offsets)  # type: ignore[arg-type]
        saving = (overshoot * (2 - overshoot) * descent + centring + of_both) / 2
        return Params(items.factors, users.factors, offsets), saving, descent + centring + of_both + unseen
