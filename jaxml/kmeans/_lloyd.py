"""Lloyd's algorithm, for all restarts at once."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxml._core.math.linalg import eps
from jaxml._core.math.quantiles import first_largest
from jaxml._core.solve.driver import BestOf, Iterate, StepContext
from jaxml._core.status import Status, first_status
from jaxml._core.tracing import any_lane, pytree, when
from jaxml.kmeans._nearest import least_squared_distance, prepare
from jaxml.kmeans._tally import Points


class Run(NamedTuple):
    """Centroids, and what a pass over the rows found of them."""

    centroids: Float[Array, "k n"]
    means: Float[Array, "k n"]
    counts: Float[Array, "k"]
    errors: Float[Array, "k"]
    cost: Float[Array, ""]
    shift: Float[Array, ""]  # the mean squared distance from a row's centroid to its cluster's mean
    repairable: Bool[Array, ""]

    def is_settled(self, tol: Array) -> Array:
        return ~self.repairable & (self.shift <= tol**2 * self.cost)


def unmeasured(centroids: Array) -> Run:
    """A run whose next move leaves it at `centroids`."""
    zeros, inf = jnp.zeros_like(centroids[:, 0]), jnp.full((), jnp.inf, centroids.dtype)
    return Run(centroids, centroids, zeros, zeros, inf, inf, jnp.bool_(False))


def measure(points: Points, centre: Array, centroids: Array, active: Array) -> Run:
    tally = points.tally(prepare(centroids, centre, active), differentiable=False)
    means = points.moved(centroids, tally)
    cost = points.mean(jnp.sum(tally.errors), centroids)
    shift = jnp.sum(tally.counts * jnp.sum((means - centroids) ** 2, axis=1)) / points.rows.weight
    rounding = (4 * eps(cost.dtype)) ** 2 * cost + points.least_cost
    repairable = jnp.any(active & (tally.counts == 0)) & (cost > points.least_cost)
    return Run(centroids, means, tally.counts, tally.errors, cost, jnp.maximum(shift - rounding, 0), repairable)


def next_centroids(points: Points, centre: Array, run: Run, active: Array) -> Array:
    """The means, with each empty cluster moved to the row that is farthest from all centroids."""

    def repaired() -> Array:
        k = len(active)
        search = prepare(run.centroids, centre, active)
        gaps = points.map(lambda x, w: jnp.where(w > 0, least_squared_distance(search, x), -1), k)

        def fill(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            centroids, empty, gaps = state
            which = (jnp.arange(k) == jnp.argmax(empty)) & empty
            row = points.project(points.rows.take(first_largest(gaps)[None])[0])
            gaps = jnp.minimum(gaps, points.map(lambda x, w: jnp.sum((x - row) ** 2, axis=1), 1))
            return jnp.where(which[:, None], row, centroids), empty & ~which, gaps

        start = run.means, active & (run.counts == 0) & run.repairable, gaps
        return lax.while_loop(lambda state: any_lane(state[1]), fill, start)[0]

    return when(run.repairable, repaired, run.means)


class _Lloyd(NamedTuple):
    points: Points
    centre: Array
    loosest: Array
    k: Array
    first: Float[Array, "k n"]

    def start(self) -> tuple[Run, None]:
        return unmeasured(self.points.project(self.first)), None

    def step(self, at: Iterate, clock: StepContext) -> Iterate:
        active = jnp.arange(len(self.first)) < self.k
        run = measure(self.points, self.centre, next_centroids(self.points, self.centre, at.params, active), active)
        tol = jnp.where(clock.tol > 0, jnp.maximum(clock.tol, self.loosest), 0)
        return Iterate(run, run.cost, first_status((run.is_settled(tol), Status.CONVERGED)), None)


@pytree
class Restarts:
    """Lloyd's algorithm from the first `k` centroids of each start. `tol` is raised to `loosest`, which suits it if
    refinement follows."""

    points: Points
    centre: Array
    loosest: Array
    k: Array
    starts: Float[Array, "r k n"]

    def _method(self) -> BestOf:
        points = self.points.stop_gradient().shared_by(len(self.starts))
        return BestOf(lambda first: _Lloyd(points, self.centre, self.loosest, self.k, first), self.starts)

    def start(self) -> tuple[Iterate, None]:
        return self._method().start()

    def step(self, at: Iterate, clock: StepContext) -> Iterate:
        return self._method().step(at, clock)
