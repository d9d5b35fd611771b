"""Leaving local minima, after the idea of breathing k-means (Fritzke, 2020).

Split the clusters with the most error, run Lloyd, remove as many centroids where they are missed least, and run
Lloyd again. Keep the result if it is better; if not, try with fewer. Each step is one Lloyd step.
"""

from typing import NamedTuple

import numpy as np
from jax import Array

from jaxml._core.backend.control import pytree, scan, select, when
from jaxml._core.backend.linalg import safe_divide, segment_sum, set_at, squared_norms, top_k
from jaxml._core.backend.namespace import xp
from jaxml._core.rows.sampling import fold_in, uniform
from jaxml._core.solve.driver import Iterate, StepContext
from jaxml._core.solve.status import Status, first_status
from jaxml.kmeans._bounds import Tracker
from jaxml.kmeans._lloyd import Run, measure, next_centroids
from jaxml.kmeans._nearest import Search, first_minimum, squared_distances
from jaxml.kmeans._points import Points

ROUGH_TOL = 1e-2  # enough to tell a better minimum from a worse one
MANY_CLUSTERS = 256
_LEAST_GAIN = 1e-4


class _State(NamedTuple):
    run: Run  # with spare centroids after the first k
    extra: Array  # how many of the spares are in use
    breadth: Array  # how many to use next time; 0 once only the last descent remains
    record: Array  # the best cost when this round began
    rounds: Array


@pytree
class Refine:
    """Improve on the first `k` centroids of `first`. The cost is that of the best k so far, so it never rises."""

    points: Points
    first: Array
    k: Array
    key: Array
    tracker: Tracker | None

    @property
    def _spares(self) -> int:
        return min(len(self.first), max(5, len(self.first) // 16))

    def _padded(self, centroids: Array) -> Array:
        return xp.concatenate([centroids, centroids[: self._spares]])

    def start(self) -> tuple[Run, _State]:
        run, zero = Run.at(self._padded(self.first)), np.int32(0)
        return run, _State(run, zero, xp.minimum(self.k, self._spares), run.cost, zero)  # type: ignore[arg-type]

    def step(self, at: Iterate, context: StepContext) -> Iterate:
        points, best, k = self.points, at.params, self.k
        run, extra, breadth, record, rounds = at.state

        def in_use(extra: Array) -> Array:
            return xp.arange(len(run.centroids)) < k + extra

        # Half of the steps are kept for the last descent.
        exploring = breadth > 0
        late = exploring & ((2 * context.now >= context.max_steps) | (best.cost <= points.least_cost))
        turn = exploring & (context.now > 0) & run.is_settled(xp.maximum(context.tol, ROUGH_TOL)) & ~late
        shrink, judge = turn & (extra > 0), turn & (extra == 0)
        # Among hundreds of clusters some round nearly always gains a little, so more is asked of one.
        is_many = k >= MANY_CLUSTERS
        failed = judge & ~(best.cost < record * (1 - xp.maximum(_LEAST_GAIN, is_many * breadth / (16 * k))))
        fewer = xp.where(is_many, breadth // 8, xp.minimum(breadth - 1, breadth * 4 // 5))
        breadth = xp.where(late, 0, xp.where(failed, fewer, breadth))
        grow, descend = judge & (breadth > 0), exploring & (breadth == 0)

        run = select(judge | descend, best, run)
        extra = xp.where(descend, 0, extra)
        centroids = next_centroids(points, run, in_use(extra))
        centroids = when(shrink, lambda: self._pruned(centroids, extra), centroids)
        centroids = when(grow, lambda: self._split(run, centroids, breadth, rounds), centroids)
        extra = xp.where(grow, breadth, xp.where(shrink, 0, extra))
        run = measure(points, centroids, in_use(extra), self.tracker)

        record = xp.where(judge, best.cost, record)
        best = select((extra == 0) & ((run.cost < best.cost) | (breadth == 0) | (context.now == 0)), run, best)
        status = first_status(((breadth == 0) & best.is_settled(context.tol), Status.CONVERGED))
        return Iterate(best, best.cost, status, _State(run, extra, breadth, record, rounds + grow))

    def _split(self, run: Run, centroids: Array, count: Array, rounds: Array) -> Array:
        """Split the `count` clusters with the most error in two, each along a random direction."""
        n = centroids.shape[1]
        _, worst = top_k(xp.where(xp.arange(len(centroids)) < self.k, run.errors, -1), self._spares)
        noise = uniform(fold_in(self.key, rounds + 2), (self._spares, n), centroids.dtype) - (0.5 - 2**-24)  # never 0
        radius = xp.sqrt(safe_divide(run.errors[worst], run.counts[worst])) * (xp.arange(self._spares) < count)
        offset = noise * 0.3 * radius[:, None] / xp.linalg.norm(noise, axis=1, keepdims=True)
        moved = set_at(centroids, worst, centroids[worst] - offset)
        return self.points.project(set_at(moved, self.k + xp.arange(self._spares), centroids[worst] + offset))

    def _pruned(self, centroids: Array, count: Array) -> Array:
        """Remove the `count` centroids whose rows would lose least by going to their second nearest."""
        index = xp.arange(len(centroids))
        active = index < self.k + count

        def remove(state: tuple[Array, Array], place: Array) -> tuple[tuple[Array, Array], None]:
            # Two close centroids each look dispensable because of the other, so the neighbour of one stays.
            kept, loss = state
            gone = (index == xp.argmin(xp.where(kept, loss, np.inf))) & (place < count)
            kept = kept & ~gone
            apart = squared_norms(centroids - centroids[xp.argmax(gone)])
            neighbour = index == xp.argmin(xp.where(kept, apart, np.inf))
            return (kept, xp.where(neighbour, np.finfo(loss.dtype).max, loss)), None

        if self.tracker is None:
            losses = self.points.sum(_losses, self.points.search(centroids, active))[: len(centroids)]
        else:
            losses = self.tracker.losses(0, centroids, active)
        (kept, _), _ = scan(remove, (active, losses), xp.arange(self._spares))
        # The spares that stay fill the gaps, so that no other centroid changes its place.
        is_gap, stays = ~kept & (index < self.k), kept & (index >= self.k)
        return centroids[xp.where(is_gap, xp.argsort(~stays, stable=True)[xp.cumsum(is_gap) - 1], index)]


def _losses(search: Search, x: Array, w: Array) -> Array:
    """What each cluster's rows would add to the cost at their second nearest centroids."""
    d = squared_distances(search, x)
    own = first_minimum(d, search.mask)
    second = xp.min(xp.where(own == xp.arange(len(d))[:, None], np.inf, d), axis=0)
    return segment_sum(w * (second - xp.min(d, axis=0)), own, len(d))
