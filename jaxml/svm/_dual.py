"""The exact kernel machine, from its dual: minimise `½ aᵀKa - yᵀa` within a box, with `Σ a = 0`.

A round picks the few hundred rows that most violate the conditions of optimality, improves their multipliers two at a
time on their own block of K (SMO), and passes the changes on to all rows by matrix products.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from jaxml._core.backend import loops
from jaxml._core.backend.control import any_lane, pytree, scan, select, static, when
from jaxml._core.backend.linalg import (
    diagonal,
    eps,
    matmul,
    optimization_barrier,
    safe_divide,
    segment_sum,
    set_at,
    take_or,
)
from jaxml._core.backend.namespace import xp
from jaxml._core.rows.rows import Rows
from jaxml._core.rows.subsets import Subset
from jaxml._core.solve.driver import Iterate, StepContext
from jaxml._core.solve.status import Status, first_status, joint_status
from jaxml.svm._kernels import Kernel
from jaxml.svm._margin import Box
from jaxml.svm._objective import Loss

_CUT = 0.1  # the share of its violation at which a working set is given up for the next
_PAIRS_PER_ROW = 16
_CHECKS = 3


class Pair(NamedTuple):
    """The rows of two classes, padded with rows of weight 0. `cells` are their places in a flat `[K, m]` table."""

    members: Int[Array, "size"]
    cells: Int[Array, "size"]
    size: Array
    y: Float[Array, "size"]
    w: Float[Array, "size"]

    def read(self, table: Array) -> Array:
        return take_or(table, self.cells, 0)

    def write(self, table: Array, values: Array) -> Array:
        if xp.on_host:
            return set_at(table, self.cells[: self.size], values[: self.size])
        return table.at[self.cells].set(values, mode="drop")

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
        order = xp.arange(len(y)) if self.classes == 2 else xp.argsort(y, stable=True)
        return order.astype(np.int32), segment_sum(xp.ones(len(y), np.int32), y, self.classes + 1)[:-1]

    def pair(self, labels: Array, grouping: tuple[Array, Array]) -> Pair:
        (order, counts), (_, y, w), m = grouping, self.rows.columns, self.rows.m
        ranks, (first, second) = xp.arange(self.size, dtype=np.int32), counts[labels]
        starts = (xp.cumsum(counts) - counts)[labels]
        index = order[xp.minimum(xp.where(ranks < first, starts[0], starts[1] - first) + ranks, m - 1)]
        real, later = ranks < first + second, y[index] == labels[1]
        cells = xp.where(real, xp.where(later, labels[0], labels[1]) * m + index, self.classes * m)
        return Pair(index, cells, first + second, xp.where(later, 1, -1).astype(w.dtype), xp.where(real, w[index], 0))

    def taker(self, pair: Pair) -> Any:
        return lambda places: self.rows.take(pair.members[places])[0]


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
        zero, table = xp.zeros((), dtype), xp.zeros(problem.classes * problem.rows.m, dtype)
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
        working = _working_set(old.working, box, a, v)
        x = optimization_barrier(take(working))
        block = optimization_barrier(kernel(x, x))
        size = xp.max(xp.abs(diagonal(block)))
        goal = xp.where(old.due, np.inf, tol)
        own, whole = (a[working], v[working], Box(*(b[working] for b in box))), len(working) == len(a)
        new = set_at(a, working, _smo(block + xp.diag(ridge[working]) if loss.squared else block, *own, goal, whole))

        change, v = select(old.due, (a, pair.y), (new - a, v))
        if whole:
            products = matmul(change, block)
        else:
            products = kernel.among(
                take, Subset(xp.arange(len(a), dtype=np.int32), pair.size), Subset.of(change != 0), change
            )
        a, v = new, v - products - ridge * change
        roundoff = xp.where(old.due, 0, old.roundoff) + xp.sum((change * size) ** 2)

        intercept = xp.sum(box.deciders(a, v) * v)
        norm = xp.sum(a * (pair.y - v - ridge * a))
        cost = xp.sum(pair.w * loss.of(pair.y * (v + ridge * a - intercept))) + norm / 2
        gap = cost - xp.sum(a * (pair.y + v)) / 2

        violation, noise = sum(map(xp.max, box.sides(a, v))), epsilon * xp.sqrt(roundoff)
        ulp = epsilon * size * xp.max(xp.abs(a))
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
    return rows if rows <= 1024 or xp.on_host else 256 if rows <= 2048 else 512


def _working_set(old: Int[Array, "working"], box: Box, a: Array, v: Array) -> Int[Array, "working"]:
    """Half of the old set, free rows first and then the newest, and the worst violators on each side."""
    if len(old) == len(a):
        return old
    count = len(old) // 4
    chosen = old[xp.argsort(~box.free(a)[old], stable=True)[: len(old) - 2 * count]]
    for side in box.sides(a, v):
        # The floor keeps every row above those that are taken, so that none is taken twice.
        merit = xp.maximum(side.astype(np.float32), -1e30).at[chosen].set(-np.inf)
        chosen = xp.concatenate([optimization_barrier(lax.top_k(optimization_barrier(merit), count))[1], chosen])
    return chosen


def _smo(K: Float[Array, "q q"], a: Array, v: Array, box: Box, tol: Array, whole: bool) -> Array:
    """Move the pair that promises most (Fan, Chen and Lin, 2005), until little is left of the first violation."""
    highest, lowest = map(xp.max, box.sides(a, v))
    goal = xp.maximum(tol / 2, (not whole) * _CUT * (highest + lowest))
    if xp.on_host and not highest + lowest > goal:
        return a
    d = diagonal(K)
    inverse = 1 / xp.maximum(d[:, None] + d - 2 * K, eps(K.dtype) * xp.abs(d[:, None] + d) + 1e-30)
    if xp.on_host:
        return _smo_on_host(K, inverse, a.copy(), v.copy(), box, goal)
    places = xp.arange(len(a), dtype=np.int32)

    def row(array: Array, i: Array) -> Array:
        return lax.dynamic_index_in_dim(array, i, keepdims=False, allow_negative_indices=False)

    def move(state: tuple[Any, ...]) -> tuple[Any, ...]:
        count, _, a, v = state
        i = xp.argmax(box.sides(a, v)[0]).astype(np.int32)
        lead = xp.where((a > box.low) & (row(a, i) < row(box.high, i)), row(v, i) - v, 0)
        j = xp.argmax(xp.where(lead > goal, lead * lead * row(inverse, i), -1)).astype(np.int32)
        going = row(lead, j) > goal
        rooms = row(box.high, i) - row(a, i), row(a, j) - row(box.low, j)
        length = xp.where(going, xp.minimum(row(lead, j) * row(row(inverse, i), j), xp.minimum(*rooms)), 0)
        raised = xp.where(length == rooms[0], box.high, a + length)
        lowered = xp.where(length == rooms[1], box.low, a - length)
        a = xp.where(going & (places == i), raised, xp.where(going & (places == j), lowered, a))
        return count + 1, going, a, v - length * (row(K, i) - row(K, j))

    state = np.int32(0), highest + lowest > goal, a, v
    return loops.while_loop(lambda s: (s[0] < _PAIRS_PER_ROW * len(a)) & any_lane(s[1]), move, state)[2]


def _smo_on_host(K: Any, inverse: Any, a: Any, v: Any, box: Box, goal: Any) -> Any:
    """The same moves, made in place. That takes NumPy a quarter of the operations."""
    cannot_rise, cannot_fall = (np.where(room, 0, np.inf).astype(a.dtype) for room in (a < box.high, a > box.low))
    for _ in range(_PAIRS_PER_ROW * len(a)):
        i = (v - cannot_rise).argmax()
        lead = v[i] - v - cannot_fall
        j = np.where(lead > goal, lead * lead * inverse[i], -1).argmax()
        if cannot_rise[i] or not lead[j] > goal:
            break
        rooms = box.high[i] - a[i], a[j] - box.low[j]
        length = min(lead[j] * inverse[i, j], *rooms)
        a[i] = box.high[i] if length == rooms[0] else a[i] + length
        a[j] = box.low[j] if length == rooms[1] else a[j] - length
        v -= length * (K[i] - K[j])
        for k in i, j:
            cannot_rise[k], cannot_fall[k] = 0 if a[k] < box.high[k] else np.inf, 0 if a[k] > box.low[k] else np.inf
    return a
