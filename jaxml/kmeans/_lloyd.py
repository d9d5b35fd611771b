"""Lloyd's algorithm."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from jaxml._core.backend.control import any_lane, pytree, select, while_loop
from jaxml._core.backend.linalg import eps, squared_norms
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.quantiles import first_largest
from jaxml._core.solve.driver import Iterate, StepContext
from jaxml._core.solve.status import Status, first_status
from jaxml.kmeans._bounds import Measured, before_any_pass, measure_each
from jaxml.kmeans._points import Points


class Clusters(NamedTuple):
    """Centroids, each followed by its count and its error. Each array of a loop's state is a kernel to compile."""

    table: Float[Array, "k n+2"]

    @classmethod
    def of(cls, centroids: Array, found: Measured | None = None) -> "Clusters":
        sums = xp.zeros((len(centroids), 2), centroids.dtype) if found is None else found.stats.scalars[:, :2]
        return cls(xp.concatenate([centroids, sums], axis=1))

    @property
    def centroids(self) -> Float[Array, "k n"]:
        return self.table[..., :-2]

    @property
    def counts(self) -> Float[Array, "k"]:
        return self.table[..., -2]


class Step(NamedTuple):
    """The outcome of one Lloyd step.

    Attributes:
        cost: at the centroids that it started from.
        shift: the mean squared distance from a row's centroid to its cluster's mean, beyond rounding. It is infinite
            if a cluster was empty, and some row could fill it.
        following: the means, with each empty cluster moved to the row that is farthest from all centroids.
    """

    cost: Array
    shift: Array
    following: Float[Array, "k n"]

    def is_settled(self, tol: Any) -> Array:
        return self.shift <= tol**2 * self.cost


def lloyd_step(points: Points, centroids: Array, active: Array, found: Measured) -> Step:
    stats = found.stats
    means, cost = points.means(centroids, stats.residual_sums, stats.counts), points.mean(stats.total, centroids)
    is_empty = active & (stats.counts == 0) & (cost > points.least_cost)
    shifts = xp.where(is_empty, np.inf, stats.counts * squared_norms(means - centroids))
    shift = shifts.sum() / points.rows.weight - (4 * eps(cost.dtype)) ** 2 * cost - points.least_cost
    return Step(cost, shift, _filled(points, means, is_empty, found.gaps))


def _filled(points: Points, centroids: Array, is_empty: Bool[Array, "k"], gaps: Float[Array, "m"]) -> Array:
    rows = points.rows

    def fill(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        centroids, is_empty, gaps = state
        farthest = (xp.argmax if rows.shards is None else first_largest)(xp.where(rows.w > 0, gaps, -1))
        row = points.project(rows.take(farthest[None])[0])
        which = is_empty & (xp.arange(len(is_empty)) == xp.argmax(is_empty))
        return (
            xp.where(which[:, None], row, centroids),
            is_empty & ~which,
            xp.minimum(gaps, points.distances_to(row[0])),
        )

    return while_loop(lambda state: any_lane(state[1]), fill, (centroids, is_empty, gaps))[0]


@pytree
class Lloyd:
    """Lloyd's algorithm on the `active` centroids of each start, for `best_of`. Its state is the centroids to measure
    next. `tol` is raised to `loosest`, which is enough if refinement follows."""

    points: Points
    active: Array
    loosest: Array

    def start(self, first: Array) -> tuple[Clusters, Array]:
        centroids = self.points.project(first)
        return Clusters.of(centroids), centroids

    def first_stats(self, centroids: Array) -> Measured | None:
        return before_any_pass(self.points, centroids)

    def stats(self, centroids: Array, last: Measured | None, live: Array) -> Measured:
        return measure_each(self.points, centroids, self.active, last, live)

    def update(self, at: Iterate, found: Measured, context: StepContext) -> Iterate:
        step = lloyd_step(self.points, at.state, self.active, found)
        tol = select(context.tol > 0, xp.maximum(context.tol, self.loosest), context.tol)
        status = first_status((step.is_settled(tol), Status.CONVERGED))
        return Iterate(Clusters.of(at.state, found), step.cost, status, step.following)
