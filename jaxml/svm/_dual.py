"""The exact kernel machine, from its dual: minimise `½ aᵀKa - yᵀa` within a box, with `Σ a = 0`.

A round picks the few hundred rows that most violate the conditions of optimality, improves their multipliers two at a
time on their own block of K (SMO), and passes the changes on to all rows by matrix products.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from jaxml._core.data.rows import Rows
from jaxml._core.data.subsets import Subset
from jaxml._core.math.factors import one_at_a_time
from jaxml._core.math.linalg import diagonal, eps, optimization_barrier, safe_divide
from jaxml._core.solve.driver import Budget, Iterate, StepContext, solve
from jaxml._core.status import Info, Status, first_status, joint_status
from jaxml._core.tracing import any_lane, is_traced, pytree, select, static, when
from jaxml.svm._kernels import Kernel
from jaxml.svm._margin import Box
from jaxml.svm._objective import Loss

_CUT = 0.1  # the share of its violation at which a working set is given up for the next
_PAIRS_PER_ROW = 16
_CHECKS = 3


class Duel(NamedTuple):
    """The rows of two classes, padded with rows of weight 0. `cells` are their places in a flat `[K, m]` table."""

    members: Int[Array, "size"]
    cells: Int[Array, "size"]
    size: Array
    y: Float[Array, "size"]
    w: Float[Array, "size"]

    def read(self, table: Array) -> Array:
        return table.at[self.cells].get(mode="fill", fill_value=0)

    def write(self, table: Array, values: Array) -> Array:
        return table.at[self.cells].set(values, mode="drop")

    def box(self, loss: Loss) -> Box:
        return Box.of(
            self.y, jnp.where(self.w > 0, jnp.inf, 0).astype(self.w.dtype) if loss.squared else loss.C * self.w
        )

    def ridge(self, loss: Loss) -> Array:
        """What the squared hinge adds to the diagonal of K."""
        return safe_divide(0.5, loss.C * self.w) if loss.squared else jnp.zeros_like(self.w)


@pytree
class Duels:
    """A machine for each pair of classes, the later class being +1. No pair has more than `size` rows."""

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
        order = jnp.arange(len(y)) if self.classes == 2 else jnp.argsort(y)
        return order.astype(jnp.int32), jnp.bincount(y, length=self.classes).astype(jnp.int32)

    def duel(self, pair: Array, grouping: tuple[Array, Array]) -> Duel:
        (order, counts), (_, y, w), m = grouping, self.rows.columns, self.rows.m
        ranks, (first, second) = jnp.arange(self.size, dtype=jnp.int32), counts[pair]
        starts = (jnp.cumsum(counts) - counts)[pair]
        index = order.at[jnp.where(ranks < first, starts[0], starts[1] - first) + ranks].get(mode="clip")
        real, later = ranks < first + second, y[index] == pair[1]
        cells = jnp.where(real, jnp.where(later, pair[0], pair[1]) * m + index, self.classes * m)
        return Duel(index, cells, first + second, jnp.where(later, 1, -1).astype(w.dtype), jnp.where(real, w[index], 0))

    def taker(self, duel: Duel) -> Any:
        return lambda places: self.rows.take(duel.members[places])[0]


class Progress(NamedTuple):
    """Of one duel. `churn` is the squared size of all that was added to `v`, whose rounding grows with it.
    `blurred` counts the rounds since the last check whose violation was near the rounding of `a`."""

    status: Array
    cost: Array
    intercept: Array
    working: Int[Array, "working"]
    churn: Array
    due: Array
    checks: Array
    blurred: Array


@pytree
class Decomposition:
    """A step is a round of each duel. Its `params` are the table of `a`, and each duel's intercept."""

    duels: Duels

    def start(self) -> tuple[Any, Any]:
        duels, dtype = self.duels, self.duels.rows.dtype
        zero, table = jnp.zeros((), dtype), jnp.zeros(duels.classes * duels.rows.m, dtype)
        working = jnp.arange(_working_size(duels.size), dtype=jnp.int32)
        each = Progress(first_status(), zero, zero, working, zero, jnp.bool_(True), jnp.int32(-1), jnp.int32(0))
        each = jax.tree.map(lambda a: jnp.broadcast_to(a, (len(duels.pairs), *a.shape)), each)
        return (table, each.intercept), (table, each, duels.grouping())

    def step(self, at: Iterate, clock: StepContext) -> Iterate:
        (table, _), (intercepts, each, grouping) = at.params, at.state

        def advance(tables: tuple[Array, Array], item: tuple[Any, Progress]) -> tuple[Any, Progress]:
            pair, old = item
            duel = self.duels.duel(pair, grouping)
            state = duel.read(tables[0]), duel.read(tables[1]), old
            wanted = clock.live & ((old.status == Status.MAX_STEPS.value) | (clock.tol == 0))
            a, v, new = when(wanted, lambda: self._round(duel, *state, clock.tol), state)
            return (duel.write(tables[0], a), duel.write(tables[1], v)), new

        (table, intercepts), each = lax.scan(advance, (table, intercepts), (self.duels.pairs, each))
        status = joint_status(each.status)
        cost = jnp.sum(each.cost) + 0 * (self.duels.rows.weight + sum(map(jnp.sum, self.duels.kernel.arguments)))
        return Iterate((table, each.intercept), cost, status, (intercepts, each, grouping))

    def _round(self, duel: Duel, a: Array, v: Array, old: Progress, tol: Array) -> tuple[Array, Array, Progress]:
        """Improve `a` or, if a check is due, work `v` out afresh."""
        loss, kernel, take = self.duels.loss, self.duels.kernel, self.duels.taker(duel)
        box, ridge, epsilon = duel.box(loss), duel.ridge(loss), eps(a.dtype)
        working = _working_set(old.working, box, a, v)
        x = optimization_barrier(take(working))
        block = optimization_barrier(kernel(x, x))
        size = jnp.max(jnp.abs(diagonal(block)))
        block += jnp.diag(ridge[working])
        goal = jnp.where(old.due, jnp.inf, tol)
        new = a.at[working].set(
            _smo(block, a[working], v[working], Box(*(b[working] for b in box)), goal, len(working) == len(a))
        )

        change, v = select(old.due, (a, duel.y), (new - a, v))
        everyone = Subset(jnp.arange(len(a), dtype=jnp.int32), duel.size)
        a, v = new, v - kernel.among(take, everyone, Subset.of(change != 0), change) - ridge * change
        churn = jnp.where(old.due, 0, old.churn) + jnp.sum((change * size) ** 2)

        intercept = jnp.sum(box.deciders(a, v) * v)
        norm = jnp.sum(a * (duel.y - v - ridge * a))
        cost = jnp.sum(duel.w * loss.of(duel.y * (v + ridge * a - intercept))) + norm / 2
        gap = cost - jnp.sum(a * (duel.y + v)) / 2

        violation, noise = sum(map(jnp.max, box.sides(a, v))), epsilon * jnp.sqrt(churn)
        grain = epsilon * size * jnp.max(jnp.abs(a))
        blurred = jnp.where(old.due, 0, old.blurred + (violation <= 64 * grain))
        settled = (violation <= jnp.maximum(tol, 2 * grain)) | (blurred > 8 + 2 * len(a) // len(working))
        checked = old.due & (old.checks >= 0)
        proven = (violation <= tol) & (noise <= tol / 2)
        proven |= checked & (noise <= 0.1) & ((violation <= tol) | (gap <= tol * cost))
        checks = old.checks + old.due
        broken = ~jnp.isfinite(cost)
        status = first_status(
            (broken, Status.INVALID_INPUT), (proven, Status.CONVERGED), (checks >= _CHECKS, Status.STALLED)
        )
        return a, v, Progress(status, cost, intercept, working, churn, settled & ~old.due, checks, blurred)


def solve_duels(duels: Duels, budget: Budget, progress: bool | None) -> tuple[tuple[Array, Array], Info]:
    def run(duels: Duels, budget: Budget) -> Any:
        return solve(Decomposition(duels), budget, progress)

    # The lanes of a `vmap` pick different rows, so they share no work. Side by side on a CPU they take 4 times as long.
    return one_at_a_time(run)(*lax.stop_gradient((duels, budget))) if is_traced(duels, budget) else run(duels, budget)


def _working_size(rows: int) -> int:
    """A small duel is solved whole. For a middling one, a smaller block costs less than the rounds that it adds."""
    return rows if rows <= 1024 else 256 if rows <= 2048 else 512


def _working_set(old: Int[Array, "working"], box: Box, a: Array, v: Array) -> Int[Array, "working"]:
    """Half of the old set, free rows first and then the newest, and the worst violators on each side."""
    if len(old) == len(a):
        return old
    count = len(old) // 4
    chosen = old[jnp.argsort(~box.free(a)[old], stable=True)[: len(old) - 2 * count]]
    for side in box.sides(a, v):
        # The floor keeps every row above those that are taken, so that none is taken twice.
        merit = jnp.maximum(side.astype(jnp.float32), -1e30).at[chosen].set(-jnp.inf)
        chosen = jnp.concatenate([optimization_barrier(lax.top_k(optimization_barrier(merit), count))[1], chosen])
    return chosen


def _smo(K: Float[Array, "q q"], a: Array, v: Array, box: Box, tol: Array, whole: bool) -> Array:
    """Move the pair that promises most (Fan, Chen and Lin, 2005), until little is left of the first violation."""
    highest, lowest = map(jnp.max, box.sides(a, v))
    goal = jnp.maximum(tol / 2, (not whole) * _CUT * (highest + lowest))
    d = diagonal(K)
    inverse = 1 / jnp.maximum(d[:, None] + d - 2 * K, eps(K.dtype) * jnp.abs(d[:, None] + d) + 1e-30)
    places = jnp.arange(len(a), dtype=jnp.int32)

    def row(array: Array, i: Array) -> Array:
        return lax.dynamic_index_in_dim(array, i, keepdims=False, allow_negative_indices=False)

    def move(state: tuple[Any, ...]) -> tuple[Any, ...]:
        count, _, a, v = state
        i = jnp.argmax(box.sides(a, v)[0]).astype(jnp.int32)
        lead = jnp.where((a > box.low) & (row(a, i) < row(box.high, i)), row(v, i) - v, 0)
        j = jnp.argmax(jnp.where(lead > goal, lead * lead * row(inverse, i), -1)).astype(jnp.int32)
        going = row(lead, j) > goal
        rooms = row(box.high, i) - row(a, i), row(a, j) - row(box.low, j)
        length = jnp.where(going, jnp.minimum(row(lead, j) * row(row(inverse, i), j), jnp.minimum(*rooms)), 0)
        raised = jnp.where(length == rooms[0], box.high, a + length)
        lowered = jnp.where(length == rooms[1], box.low, a - length)
        a = jnp.where(going & (places == i), raised, jnp.where(going & (places == j), lowered, a))
        return count + 1, going, a, v - length * (row(K, i) - row(K, j))

    state = jnp.int32(0), highest + lowest > goal, a, v
    return lax.while_loop(lambda s: (s[0] < _PAIRS_PER_ROW * len(a)) & any_lane(s[1]), move, state)[2]
