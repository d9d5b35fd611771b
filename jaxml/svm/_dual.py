"""The exact kernel machine, from its dual: minimise `½ aᵀKa - yᵀa` within a box, with `Σ a = 0`.

A round picks the few hundred rows that most violate the conditions of optimality, improves their multipliers two at a
time on their own block of K (SMO), and passes the changes on to all rows by matrix products.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxml._core.backend.control import any_lane, pytree, scan, select, static, when, while_loop
from jaxml._core.backend.linalg import (
    diagonal,
    eps,
    matmul,
    optimization_barrier,
    safe_divide,
    segment_sum,
    set_at,
    set_or_drop,
    take_or,
    top_k,
)
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.reductions import maxima, sums
from jaxml._core.backend.subsets import Subset
from jaxml._core.rows.rows import Rows
from jaxml._core.solve.driver import Iterate, StepContext
from jaxml._core.solve.status import Status, first_status, joint_status
from jaxml.svm._kernels import Kernel
from jaxml.svm._margin import Box
from jaxml.svm._objective import Loss

_CUT = 0.1  # the share of its violation at which a working set is given up for the next
_PAIRS_PER_ROW = 16
_CHECKS = 3


class Pair(NamedTuple):
    """The rows of two classes, padded with rows of weight 0. `cells` are their places in a flat `[K, m]` table. With
    only two classes they are all the rows, the table is one vector, and both indices are `None`."""

    members: Any
    cells: Any
    size: Any
    y: Float[Array, "size"]
    w: Float[Array, "size"]

    def read(self, table: Array) -> Array:
        return table if self.cells is None else take_or(table, self.cells, 0)

    def write(self, table: Array, values: Array) -> Array:
        return values if self.cells is None else set_or_drop(table, self.cells, values)

    def box(self, loss: Loss) -> Box:
        return Box.of(self.y, xp.where(self.w > 0, np.inf, 0).astype(self.w.dtype) if loss.squared else loss.C * self.w)

    def ridge(self, loss: Loss) -> Array:
        """What the squared hinge adds to the diagonal of K."""
        return safe_divide(0.5, loss.C * self.w) if loss.squared else xp.zeros_like(self.w)


@pytree
class OneVsOne:
    """A machine for each pair of classes, the later class being +1. No pair has more than `size` rows. Rows
    of padding come last, and have the label `classes`."""

    rows: Rows
    loss: Loss
    kernel: Kernel
    classes: int = static()
    size: int = static()

    @property
    def pairs(self) -> np.ndarray:
        return np.stack(np.triu_indices(self.classes, 1), axis=1).astype(np.int32)

    def grouping(self) -> tuple[Array, Array]:
        y = self.rows.columns[1]
        if self.classes == 2:
            return None, xp.sum(y < 2, dtype=np.int32)  # type: ignore[return-value]
        return xp.argsort(y, stable=True).astype(np.int32), segment_sum(xp.ones(len(y), np.int32), y, self.classes + 1)[
            :-1
        ]

    def pair(self, labels: Array, grouping: tuple[Array, Array]) -> Pair:
        (order, counts), (_, y, w), m = grouping, self.rows.columns, self.rows.m
        if self.classes == 2:
            return Pair(None, None, counts, xp.where(y == 1, 1, -1).astype(w.dtype), w)
        ranks, (first, second) = xp.arange(self.size, dtype=np.int32), counts[labels]
        starts = (xp.cumsum(counts) - counts)[labels]
        index = order[xp.minimum(xp.where(ranks < first, starts[0], starts[1] - first) + ranks, m - 1)]
        real, later = ranks < first + second, y[index] == labels[1]
        cells = xp.where(real, xp.where(later, labels[0], labels[1]) * m + index, self.classes * m)
        return Pair(index, cells, first + second, xp.where(later, 1, -1).astype(w.dtype), xp.where(real, w[index], 0))

    def taker(self, pair: Pair) -> Any:
        """For the rows at some places of `pair` or, with `None`, at all."""

        def take(places: Any) -> Array:
            index = places if pair.members is None else pair.members if places is None else pair.members[places]
            return (self.rows.whole() if index is None else self.rows.take(index))[0]

        return take


class _Machine(NamedTuple):
    """Of one pair. `roundoff` is the squared size of all that was added to `v`, which its error grows with.
    `noisy` counts the rounds since the last check whose violation was near the rounding of `a`."""

    status: Array
    cost: Array
    intercept: Array
    working: Int[Array, "working"]
    roundoff: Array
    due: Array
    checks: Array
    noisy: Array


@pytree
class Decomposition:
    """A step is a round of each pair. Its `params` are the table of `a`, and each pair's intercept."""

    problem: OneVsOne

    def start(self) -> tuple[Any, Any]:
        problem, dtype = self.problem, self.problem.rows.dtype
        zero, table = (
            xp.zeros((), dtype),
            xp.zeros(problem.rows.m * (problem.classes if problem.classes > 2 else 1), dtype),
        )
        working = xp.arange(_working_size(problem.size), dtype=np.int32)
        each = _Machine(first_status(), zero, zero, working, zero, np.True_, np.int32(-1), np.int32(0))  # type: ignore[arg-type]
        each = jax.tree.map(lambda a: xp.broadcast_to(a, (len(problem.pairs), *a.shape)), each)
        return (table, each.intercept), (table, each, problem.grouping())

    def step(self, at: Iterate, context: StepContext) -> Iterate:
        (table, _), (intercepts, each, grouping) = at.params, at.state

        def advance(tables: tuple[Array, Array], item: tuple[Any, _Machine]) -> tuple[Any, _Machine]:
            labels, old = item
            pair = self.problem.pair(labels, grouping)
            state = pair.read(tables[0]), pair.read(tables[1]), old
            wanted = context.live & ((old.status == Status.MAX_STEPS.value) | (context.tol == 0))
            a, v, new = when(wanted, lambda: self._round(pair, *state, context.tol), state)
            return (pair.write(tables[0], a), pair.write(tables[1], v)), new

        (table, intercepts), each = scan(advance, (table, intercepts), (self.problem.pairs, each))
        status = joint_status(each.status)
        cost = xp.sum(each.cost) + 0 * sum(map(xp.sum, self.problem.kernel.arguments))
        return Iterate((table, each.intercept), cost, status, (intercepts, each, grouping))

    def _round(self, pair: Pair, a: Array, v: Array, old: _Machine, tol: Array) -> tuple[Array, Array, _Machine]:
        """Improve `a` or, if a check is due, work `v` out afresh."""
        loss, kernel, take = self.problem.loss, self.problem.kernel, self.problem.taker(pair)
        box, ridge, epsilon = pair.box(loss), pair.ridge(loss), eps(a.dtype)
        goal, working = xp.where(old.due, np.inf, tol), old.working
        if is_whole := len(working) == len(a):
            x = take(None)
            block = optimization_barrier(kernel(x, x))
            new = _smo(block + xp.diag(ridge) if loss.squared else block, a, v, box, goal, True)
        else:
            x = optimization_barrier(take(working := _working_set(working, box, a, v)))
            block, own = optimization_barrier(kernel(x, x)), (a[working], v[working], Box(*(b[working] for b in box)))
            new = set_at(
                a, working, _smo(block + xp.diag(ridge[working]) if loss.squared else block, *own, goal, False)
            )

        change, v = select(old.due, (a, pair.y), (new - a, v))
        if is_whole:
            products = matmul(change, block)
        else:
            everyone = Subset(xp.arange(len(a), dtype=np.int32), pair.size)
            products = kernel.among(take, everyone, Subset.of(change != 0), change)
        a, v, size = new, v - products - ridge * change, 1 if kernel.is_gaussian else xp.max(xp.abs(diagonal(block)))

        intercept = box.intercept(a, v)
        losses = pair.w * loss.of(pair.y * (v + ridge * a - intercept))
        cost, dual, added = sums(losses + a * (pair.y - v - ridge * a) / 2, a * (pair.y + v) / 2, (change * size) ** 2)
        gap, roundoff = cost - dual, xp.where(old.due, 0, old.roundoff) + added
        highest, lowest, largest = maxima(*box.sides(a, v), xp.abs(a))
        violation, noise, ulp = highest + lowest, epsilon * xp.sqrt(roundoff), epsilon * size * largest
        noisy = xp.where(old.due, 0, old.noisy + (violation <= 64 * ulp))
        settled = (violation <= xp.maximum(tol, 2 * ulp)) | (noisy > 8 + 2 * len(a) // len(working))
        checked = old.due & (old.checks >= 0)
        proven = (violation <= tol) & (noise <= tol / 2)
        proven |= checked & (noise <= 0.1) & ((violation <= tol) | (gap <= tol * cost))
        checks = old.checks + old.due
        broken = ~xp.isfinite(cost)
        status = first_status(
            (broken, Status.INVALID_INPUT), (proven, Status.CONVERGED), (checks >= _CHECKS, Status.STALLED)
        )
        return a, v, _Machine(status, cost, intercept, working, roundoff, settled & ~old.due, checks, noisy)


def _working_size(rows: int) -> int:
    """A small pair is solved whole. For a middling one, a smaller block costs less than the rounds that it adds."""
    return rows if rows <= 1024 else 256 if rows <= 2048 else 512


def _working_set(old: Int[Array, "working"], box: Box, a: Array, v: Array) -> Int[Array, "working"]:
    """Half of the old set, free rows first and then the newest, and the worst violators on each side."""
    count = len(old) // 4
    chosen = old[xp.argsort(~box.free(a)[old], stable=True)[: len(old) - 2 * count]]
    for side in box.sides(a, v):
        # The floor keeps every row above those that are taken, so that none is taken twice.
        merit = set_at(xp.maximum(side.astype(np.float32), -1e30), chosen, -np.inf)
        chosen = xp.concatenate([top_k(optimization_barrier(merit), count)[1].astype(np.int32), chosen])
    return chosen


def _smo(K: Float[Array, "q q"], a: Array, v: Array, box: Box, tol: Array, whole: bool) -> Array:
    """Move the pair that promises most (Fan, Chen and Lin, 2005), until little is left of the first violation."""
    violation, d = 0 if whole else sum(maxima(*box.sides(a, v))), diagonal(K)
    goal = xp.maximum(tol / 2, _CUT * violation)
    inverse = 1 / xp.maximum(d[:, None] + d - 2 * K, eps(K.dtype) * xp.abs(d[:, None] + d) + 1e-30)
    places, (low, high) = xp.arange(len(a), dtype=np.int32), box

    def move(state: tuple[Any, ...]) -> tuple[Any, ...]:
        count, _, a, v = state
        i = xp.where(a < high, v, -np.inf).argmax()
        lead = (v[i] - v) * (a > low)
        j = (lead * lead * inverse[i] * (lead > goal)).argmax()
        going, rooms = (lead[j] > goal) & (a[i] < high[i]), (high[i] - a[i], a[j] - low[j])
        length = select(going, xp.minimum(lead[j] * inverse[i, j], xp.minimum(*rooms)), 0 * a[i])
        raised, lowered = (
            select(length == rooms[0], high[i], a[i] + length),
            select(length == rooms[1], low[j], a[j] - length),
        )
        a = select(going, xp.where(places == i, raised, xp.where(places == j, lowered, a)), a)
        return count + 1, going, a, v - length * (K[i] - K[j])

    first = np.int32(0), goal < np.inf, a, v
    return while_loop(lambda state: (state[0] < _PAIRS_PER_ROW * len(a)) & any_lane(state[1]), move, first)[2]
