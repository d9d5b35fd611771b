"""Leaving local minima, after the idea of breathing k-means (Fritzke, 2020).

Split the clusters with the most error, run Lloyd, remove as many centroids where they are missed least, and run
Lloyd again. Keep the result if it is better; if not, try with fewer. Each step is one Lloyd step.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxml._core.data.sampling import fold_in, uniform
from jaxml._core.math.linalg import safe_divide
from jaxml._core.solve.driver import Iterate, StepContext
from jaxml._core.status import Status, first_status
from jaxml._core.tracing import pytree, select, when
from jaxml.kmeans._lloyd import Run, measure, next_centroids, unmeasured
from jaxml.kmeans._nearest import first_minimum, prepare, squared_distances
from jaxml.kmeans._tally import Points

ROUGH_TOL = 1e-2  # enough to tell a better minimum from a worse one
_WORTH_KEEPING = 1 - 1e-4


class _Work(NamedTuple):
    run: Run  # with spare centroids after the first k
    extra: Array  # how many of the spares are in use
    breadth: Array  # how many to use next time; 0 once only the last descent remains
    mark: Array  # the best cost when this round began
    rounds: Array


@pytree
class Refine:
    """Improve on the first `k` centroids of `first`. The cost is that of the best k so far, so it never rises."""

    points: Points
    centre: Array
    first: Array
    k: Array
    key: Array

    @property
    def _spares(self) -> int:
        return min(len(self.first), max(5, len(self.first) // 16))

    def _padded(self, centroids: Array) -> Array:
        return jnp.concatenate([centroids, centroids[: self._spares]])

    def start(self) -> tuple[Run, _Work]:
        run, zero = unmeasured(self._padded(self.first)), jnp.int32(0)
        return run, _Work(run, zero, jnp.minimum(self.k, self._spares), run.cost, zero)

    def step(self, at: Iterate, clock: StepContext) -> Iterate:
        points, best, k = self.points.stop_gradient(), at.params, self.k
        run, extra, breadth, mark, rounds = at.state

        def in_use(extra: Array) -> Array:
            return jnp.arange(len(run.centroids)) < k + extra

        # Half of the steps are kept for the last descent.
        exploring = breadth > 0
        late = exploring & ((2 * clock.now >= clock.max_steps) | (best.cost <= points.least_cost))
        turn = exploring & (clock.now > 0) & run.is_settled(jnp.maximum(clock.tol, ROUGH_TOL)) & ~late
        shrink, judge = turn & (extra > 0), turn & (extra == 0)
        failed = judge & ~(best.cost < mark * _WORTH_KEEPING)
        breadth = jnp.where(late, 0, jnp.where(failed, jnp.minimum(breadth - 1, breadth * 4 // 5), breadth))
        grow, descend = judge & (breadth > 0), exploring & (breadth == 0)

        run = select(judge | descend, best, run)
        extra = jnp.where(descend, 0, extra)
        centroids = next_centroids(points, self.centre, run, in_use(extra))
        centroids = when(shrink, lambda: self._pruned(points, centroids, extra), centroids)
        centroids = when(grow, lambda: self._split(run, centroids, breadth, rounds), centroids)
        extra = jnp.where(grow, breadth, jnp.where(shrink, 0, extra))
        run = measure(points, self.centre, centroids, in_use(extra))

        mark = jnp.where(judge, best.cost, mark)
        best = select((extra == 0) & ((run.cost < best.cost) | (breadth == 0) | (clock.now == 0)), run, best)
        status = first_status(((breadth == 0) & best.is_settled(clock.tol), Status.CONVERGED))
        return Iterate(best, best.cost, status, _Work(run, extra, breadth, mark, rounds + grow))

    def _split(self, run: Run, centroids: Array, count: Array, rounds: Array) -> Array:
        """Split the `count` clusters with the most error in two, each along a random direction."""
        n = centroids.shape[1]
        _, worst = lax.top_k(jnp.where(jnp.arange(len(centroids)) < self.k, run.errors, -1), self._spares)
        noise = uniform(fold_in(self.key, rounds + 2), (self._spares, n), centroids.dtype) - (0.5 - 2**-24)  # never 0
        radius = jnp.sqrt(safe_divide(run.errors[worst], run.counts[worst])) * (jnp.arange(self._spares) < count)
        offset = noise * 0.3 * radius[:, None] / jnp.linalg.norm(noise, axis=1, keepdims=True)
        halves = centroids.at[worst].add(-offset), centroids[worst] + offset
        return self.points.project(lax.dynamic_update_slice_in_dim(*halves, self.k, 0))

    def _pruned(self, points: Points, centroids: Array, count: Array) -> Array:
        """Remove the `count` centroids whose rows would lose least by going to their second nearest."""
        k, total = self.k, len(centroids)
        index = jnp.arange(total)
        active = index < k + count
        search = prepare(centroids, self.centre, active)

        def losses(x: Array, w: Array) -> Array:
            d = squared_distances(search, x)
            own = first_minimum(d, search.barred)
            second = jnp.min(jnp.where(own == index[:, None], jnp.inf, d), axis=0)
            return jax.ops.segment_sum(w * (second - jnp.min(d, axis=0)), own, total)

        def remove(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            # Two close centroids each look dispensable because of the other, so the neighbour of one stays.
            kept, loss = state
            gone = (index == jnp.argmin(jnp.where(kept, loss, jnp.inf))) & (i < count)
            kept &= ~gone
            apart = jnp.sum((centroids - centroids[jnp.argmax(gone)]) ** 2, axis=1)
            neighbour = index == jnp.argmin(jnp.where(kept, apart, jnp.inf))
            return kept, jnp.where(neighbour, jnp.finfo(loss.dtype).max, loss)

        kept, _ = lax.fori_loop(0, self._spares, remove, (active, points.sum(losses, total)))
        return centroids[jnp.argsort(~kept)]
