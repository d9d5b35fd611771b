"""Lloyd's algorithm."""

from typing import NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from jaxml._core.backend.control import any_lane, pytree, select, when, while_loop
from jaxml._core.backend.linalg import Operator, eps, squared_norms
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.quantiles import first_largest
from jaxml._core.solve.driver import Iterate, StepContext
from jaxml._core.solve.status import Status, first_status
from jaxml.kmeans._bounds import Tracker
from jaxml.kmeans._nearest import Search, least_squared_distance
from jaxml.kmeans._points import Points, SufficientStats


class Run(NamedTuple):
    """Centroids, and what a pass over the rows found of them."""

    centroids: Float[Array, "k n"]
    means: Float[Array, "k n"]
    counts: Float[Array, "k"]
    errors: Float[Array, "k"]
    cost: Float[Array, ""]
    shift: Float[Array, ""]  # the mean squared distance from a row's centroid to its cluster's mean
    repairable: Bool[Array, ""]  # whether a cluster is empty, and some row could fill it

    @classmethod
    def at(cls, centroids: Array) -> "Run":
        """Before any pass."""
        zeros, inf = xp.zeros_like(centroids[:, 0]), xp.full((), np.inf, centroids.dtype)
        return cls(centroids, centroids, zeros, zeros, inf, inf, xp.zeros((), bool))

    @classmethod
    def of(cls, points: Points, centroids: Array, active: Array, stats: SufficientStats) -> "Run":
        means, cost = points.means(centroids, stats), points.mean(stats.errors.sum(), centroids)
        shift = (stats.counts * squared_norms(means - centroids)).sum() / points.rows.weight
        rounding = (4 * eps(cost.dtype)) ** 2 * cost + points.least_cost
        repairable = (active & (stats.counts == 0)).any() & (cost > points.least_cost)
        return cls(centroids, means, stats.counts, stats.errors, cost, xp.maximum(shift - rounding, 0), repairable)

    def is_settled(self, tol: Array) -> Array:
        return ~self.repairable & (self.shift <= tol**2 * self.cost)


def measure(points: Points, centroids: Array, active: Array, tracker: Tracker | None = None) -> Run:
    stats = points.stats(centroids, active) if tracker is None else tracker.stats(0, centroids, active)
    return Run.of(points, centroids, active, stats)


def next_centroids(points: Points, run: Run, active: Array) -> Array:
    """The means, with each empty cluster moved to the row that is farthest from all centroids."""

    def fill(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        centroids, empty, gaps = state
        which = (xp.arange(len(active)) == xp.argmax(empty)) & empty
        row = points.project(points.rows.take(first_largest(gaps)[None])[0])
        return (
            xp.where(which[:, None], row, centroids),
            empty & ~which,
            xp.minimum(gaps, points.map(distances_to, row, blas=True)),
        )

    def repaired() -> Array:
        gaps = points.map(_gaps, points.search(run.centroids, active), blas=True)
        start = run.means, active & (run.counts == 0) & run.repairable, gaps
        return while_loop(lambda state: any_lane(state[1]), fill, start)[0]

    return when(run.repairable, repaired, run.means)


def _gaps(search: Search, x: Array, w: Array) -> Array:
    return xp.where(w > 0, least_squared_distance(search, x), -1)


def distances_to(point: Array, x: Array, w: Array) -> Array:
    return x.squared_distances(point.reshape(1, -1))[0] if isinstance(x, Operator) else squared_norms(x - point)


@pytree
class Lloyd:
    """Lloyd's algorithm on the `active` centroids of a start. A start, and its state, are the centroids to measure
    next and its number. `tol` is raised to `loosest`, which is enough if refinement follows."""

    points: Points
    active: Array
    loosest: Array
    tracker: Tracker | None

    @property
    def is_compiled(self) -> bool:
        return self.tracker is None and not self.points.rows.is_small

    def start(self, first: tuple[Array, Array]) -> tuple[Run, tuple[Array, Array]]:
        centroids = self.points.project(first[0])
        return Run.at(centroids), (centroids, first[1])

    def stats(self, states: tuple[Array, Array]) -> SufficientStats:
        if self.tracker is None:
            return self.points.stats(states[0], self.active)
        return self.tracker.stats(states[1], states[0], self.active)

    def update(self, at: Iterate, stats: SufficientStats, context: StepContext) -> Iterate:
        run = Run.of(self.points, at.state[0], self.active, stats)
        tol = select(context.tol > 0, xp.maximum(context.tol, self.loosest), context.tol)
        status = first_status((run.is_settled(tol), Status.CONVERGED))
        return Iterate(run, run.cost, status, (next_centroids(self.points, run, self.active), at.state[1]))
