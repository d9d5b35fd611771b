"""Leaving local minima, after the idea of breathing k-means (Fritzke, 2020).

A round splits the clusters with the most error, runs Lloyd, removes as many centroids where they are missed least, and
runs Lloyd again. If the result is no better, the next round splits fewer. Each step is one Lloyd step.
"""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxml._core.backend.control import any_lane, pytree, select, while_loop
from jaxml._core.backend.linalg import appended, safe_divide, squared_norms
from jaxml._core.backend.namespace import xp
from jaxml._core.rows.sampling import fold_in, uniform
from jaxml._core.solve.driver import Iterate, StepContext
from jaxml._core.solve.status import Status, first_status
from jaxml.kmeans._bounds import Measured, before_any_pass, measure
from jaxml.kmeans._lloyd import Clusters, lloyd_step
from jaxml.kmeans._points import Points

ROUGH_TOL = 1e-2  # enough to tell a better minimum from a worse one
MANY_CLUSTERS = 256
_ROUGH_TOL_OF_MANY = 3e-2  # among which a round splits so many that it gains more
_LEAST_GAIN = 1e-4


class _State(NamedTuple):
    """The `centroids` to measure next, with room for extra ones after the first k, and the `last` pass.

    Attributes:
        counters: how many extra centroids are in use; how many the next round takes, which is 0 once only the last
            descent remains; the rounds so far; and whether the next pass decides which centroids to remove.
        record: the best cost when this round began.
    """

    centroids: Array
    counters: Array
    record: Array
    last: Measured | None


@pytree
class Refine:
    """Improve on the first `k` centroids of `first`. The cost is that of the best k so far, so it never rises."""

    points: Points
    first: Array
    k: Array
    key: Array

    def start(self) -> tuple[Clusters, _State]:
        room = min(len(self.first), max(5, len(self.first) // 16))
        centroids = self.points.project(xp.concatenate([self.first, self.first[:room]]))
        counters = xp.minimum(self.k, room) * np.int32([0, 1, 0, 0])
        record = xp.full((), np.inf, centroids.dtype)
        return Clusters.of(centroids), _State(centroids, counters, record, before_any_pass(self.points, centroids))

    def step(self, at: Iterate, context: StepContext) -> Iterate:
        points, k, (centroids, (extra, breadth, rounds, removes), record, last) = self.points, self.k, at.state
        active = xp.arange(len(centroids)) < k + extra
        found = measure(points, centroids, active, last, removes > 0)
        step = lloyd_step(points, centroids, active, found)
        is_best = (extra == 0) & (~(step.cost >= at.cost) | (breadth == 0))
        best, cost = select(is_best, (Clusters.of(centroids, found), step.cost), (at.params, at.cost))
        status = first_status(((breadth == 0) & step.is_settled(context.tol), Status.CONVERGED))

        # Half of the steps are kept for the last descent.
        is_late = (breadth > 0) & ((2 * context.now >= context.max_steps) | (cost <= points.least_cost))
        is_many = k >= MANY_CLUSTERS
        rough = xp.where(is_many, _ROUGH_TOL_OF_MANY, ROUGH_TOL).astype(cost.dtype)
        is_settled = (breadth > 0) & step.is_settled(xp.maximum(context.tol, rough))
        ends_round = is_late | (is_settled & (extra == 0))
        # Among hundreds of clusters some round nearly always gains a little, so more is asked of one.
        failed = ends_round & ~(cost < record * (1 - xp.maximum(_LEAST_GAIN, is_many * breadth / (16 * k))))
        fewer = xp.where(is_many, breadth // 8, xp.minimum(breadth - 1, breadth * 4 // 5))
        breadth = ~is_late * xp.where(failed, fewer, breadth)

        following = self._pruned(step.following, found.stats.removal_costs, removes * extra)
        following = select(ends_round, self._split(best, ends_round * breadth, rounds), following)
        extra = xp.where(ends_round, breadth, (1 - removes) * extra)
        counters = xp.stack([extra, breadth, rounds + ends_round, is_settled & ~ends_round & (removes == 0)])
        state = _State(following, counters.astype(np.int32), select(ends_round, cost, record), last and found)
        return Iterate(best, cost, status, state)

    def _split(self, clusters: Clusters, count: Array, rounds: Array) -> Array:
        """Split the `count` clusters with the most error in two, each along a random direction."""
        places = xp.arange(len(clusters.table))[:, None]

        def split(state: tuple[Array, Array]) -> tuple[Array, Array]:
            done, table = state
            worst = xp.argmax(xp.where(places[:, 0] < self.k, table[:, -1], -1))
            centroid, (weight, error) = table[worst, :-2], table[worst, -2:]
            key = fold_in(self.key, 2 + rounds * len(table) + done)
            noise = uniform(key, centroid.shape, table.dtype) - (0.5 - 2**-24)  # never 0
            offset = noise * 0.3 * xp.sqrt(safe_divide(error, weight) / xp.sum(noise**2))
            halves = self.points.project(centroid + xp.where(places == worst, -offset, offset))
            is_half = ((places == worst) | (places == self.k + done)) & (done < count)
            return done + 1, xp.where(is_half, xp.pad(halves, [(0, 0), (0, 2)]), table)

        first: Any = np.int32(0), clusters.table
        return while_loop(lambda state: any_lane(state[0] < count), split, first)[1][:, :-2]

    def _pruned(self, centroids: Array, costs: Array, count: Array) -> Array:
        """Remove the `count` centroids of least cost. The last one in use fills each gap, so no other moves."""
        places = xp.arange(len(centroids))

        def remove(state: tuple[Array, Array]) -> tuple[Array, Array]:
            left, table = state
            is_used = places < self.k + left
            gone = xp.argmin(xp.where(is_used, table[:, -1], np.inf))
            # Two close centroids each look dispensable because of the other, so the neighbour of one stays.
            apart = squared_norms(table[:, :-1] - table[gone, :-1])
            neighbour = xp.argmin(xp.where(is_used & (places != gone), apart, np.inf))
            is_kept = (places == neighbour)[:, None] & (xp.arange(table.shape[1]) == table.shape[1] - 1)
            table = xp.where(is_kept, np.finfo(table.dtype).max, table)
            return left - 1, xp.where((places == gone)[:, None] & (left > 0), table[self.k + left - 1], table)

        return while_loop(lambda state: any_lane(state[0] > 0), remove, (count, appended(centroids, costs)))[1][:, :-1]
