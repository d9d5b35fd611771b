"""The k-means model and its fit."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jaxtyping import Float, Int

from jaxml._core import hardware
from jaxml._core.data import inputs, settings
from jaxml._core.data.calls import on_any_rows
from jaxml._core.data.validation import InputTags
from jaxml._core.model import TableModel
from jaxml._core.saved import saved_as
from jaxml._core.solve import driver
from jaxml._core.solve.implicit import with_gradient_of
from jaxml._core.solve.optimizers import check_optimizer, descend_from_each
from jaxml._core.status import ConvergenceWarning, Info, warn
from jaxml._core.tracing import Scalar, is_traced, pytree, static
from jaxml.kmeans import _kernels, _seeding
from jaxml.kmeans._gradient import Distortion, measure_each
from jaxml.kmeans._lloyd import Restarts, Run
from jaxml.kmeans._nearest import prepare
from jaxml.kmeans._refine import ROUGH_TOL, Refine
from jaxml.kmeans._tally import Points

TOLS = 1e-4, 1e-9


@saved_as("kmeans.KMeans")
@pytree
class KMeans(TableModel):
    """A fitted clustering, with `centroids [k, n]` and the cost that each restart reached before refinement."""

    metric: str = static()
    centroids: Float[Array, "k n"]
    restart_costs: Float[Array, "restarts"]

    @property
    def params(self) -> Array:
        return self.centroids

    def predict(self, X: Any) -> Int[Array, "m"]:
        """The index of each row's nearest centroid."""
        return self._by_row(_kernels.labels, self.centroids, X, cosine=self.metric == "cosine")

    def transform(self, X: Any) -> Float[Array, "m k"]:
        """The distance of each row from each centroid; under the cosine metric, `√(2 - 2·cos)`."""
        k = self.centroids.shape[-2]
        return self._by_row(_kernels.distances, self.centroids, X, k, cosine=self.metric == "cosine")

    def _sizes(self) -> dict[str, Any]:
        return {"k": self.centroids.shape[-2], "features": self.centroids.shape[-1], "metric": self.metric}


@on_any_rows
def fit(
    X: Any,
    k: int,
    *,
    restarts: int = 4,
    init: Any = "kmeans++",
    refine: bool = True,
    metric: str = "euclidean",
    sample_weight: Any = None,
    key: Any = 0,
    optimizer: optax.GradientTransformation | None = None,
    max_steps: Scalar = 2000,
    tol: Scalar | None = None,
    history: bool = False,
    progress: bool | None = None,
) -> KMeans:
    """Minimise `cost` by Lloyd's algorithm from several starts at once, then refine the best.

    Args:
        X: `[m, n]`, an array or a data frame.
        k: the number of clusters.
        restarts: how many starts to draw.
        init: `"kmeans++"`, `"random"` (rows), or the starts themselves, `[k, n]` or `[restarts, k, n]`.
        refine: move centroids out of local minima afterwards. `False` gives plain Lloyd.
        metric: `"euclidean"`, or `"cosine"` to cluster by direction.
        sample_weight: `[m]`; from the same `init`, an integer weight equals repeating the row.
        key: a JAX key or an integer seed.
        optimizer: any optax optimizer, run on `cost` from each start in place of Lloyd and refinement.
        max_steps: the most steps in all. A step is one pass over the rows.
        tol: converged means that no cluster is empty, and that the centroids are within `tol·√cost` of their
            clusters' means. 1e-4 in float32, 1e-9 in float64. 0 takes exactly `max_steps` Lloyd steps.
        history: keep the best cost after each step in `info.history`.
        progress: draw a bar; by default, on a terminal or in a notebook after 2 seconds.
    """
    check_optimizer(optimizer)
    k, restarts, key = settings.count("k", k), settings.count("restarts", restarts), settings.as_seed(key)
    refine = settings.flag("refine", refine) and k > 1
    cosine = _kernels.is_cosine(metric)
    rows, names = inputs.unlabelled(X, sample_weight, fitting=True, tags=InputTags(zero_rows=not cosine))
    if k > rows.m:
        raise ValueError(f"k is {k:,}, but X has only {rows.m:,} rows. Ask for fewer clusters.")
    budget = driver.as_budget(max_steps, tol, history, rows.dtype, TOLS)
    starts = None
    if isinstance(init, str):
        size = 8 * restarts * k * rows.n * rows.dtype.itemsize
        hardware.require_memory(size, f"{restarts:,} restarts of {k:,} centroids", "Use fewer restarts.")
        settings.choice("init", init, ["kmeans++", "random"])
    else:
        starts = settings.parameter("init", init, rows.dtype, (k, rows.n), ("restarts", k, rows.n))
        starts, restarts, init = starts.reshape(-1, k, rows.n), starts.size // (k * rows.n), None
    brief = optimizer is None and driver.is_brief(rows, k * restarts, budget, progress)
    plan = _Plan(k, restarts, init, refine, optimizer, progress)
    centroids, restart_costs, found, info = (_solve_at_once if brief else _solve)(
        plan, Points(rows, cosine), starts, key, budget
    )
    driver.report("kmeans.fit", info, budget)
    if not is_traced(found, info) and info.converged and (found := np.count_nonzero(np.asarray(found))) < k:
        message = f"X has only {found:,} distinct rows, so {k - found:,} of the {k:,} clusters stay empty."
        warn(f"{message} Ask for fewer clusters.", ConvergenceWarning)
    return KMeans(info, names, metric, centroids, restart_costs)


class _Plan(NamedTuple):
    k: int
    restarts: int
    init: str | None
    refine: bool
    optimizer: Any
    progress: bool | None


def _solve(plan: _Plan, points: Points, starts: Any, key: Array, budget: driver.Budget) -> tuple[Any, Any, Any, Info]:
    """The centroids, the restarts' costs, the clusters' weights and the outcome."""
    centre, k = _seeding.centre(points), np.int32(plan.k)
    starts = _seeding.seeds(points, centre, key, plan.k, plan.restarts, plan.init) if starts is None else starts
    if plan.optimizer is None:
        best, runs, info = by_lloyd(points, centre, starts, k, plan.refine, key, budget, plan.progress)
    else:
        distortion = Distortion(points.shared_by(len(starts)), centre)
        ends, info = descend_from_each(distortion, starts, plan.optimizer, budget, plan.progress)
        runs = measure_each(distortion, ends)
        best = _best(runs)
    centroids, restart_costs, info = finish(points, best, runs, info, k)
    return centroids, restart_costs, best.counts, info


_solve_at_once = jax.jit(_solve, static_argnums=0)


def by_lloyd(
    points: Points,
    centre: Array,
    starts: Array,
    k: Any,
    refine: bool,
    key: Array,
    budget: driver.Budget,
    progress: bool | None,
) -> tuple[Run, Run, Info]:
    """The best run and all the restarts, using the first `k` centroids of each of `starts`."""
    loosest: Any = np.asarray(ROUGH_TOL * refine, points.rows.dtype)
    each, info = driver.solve(Restarts(points, centre, loosest, k, starts), budget, progress)
    best = _best(each.params)
    if refine and (is_traced(budget.tol) or budget.tol > 0):
        best, later = driver.solve(
            Refine(points, centre, best.centroids, k, key), driver.remainder(budget, info), progress
        )
        info = driver.joined(info, later)
    return best, each.params, info


@jax.jit
def _best(runs: Run) -> Run:
    return jax.tree.map(lambda a: a[jnp.argmin(runs.cost)], runs)


@jax.jit
def finish(points: Points, best: Run, runs: Run, info: Info, k: Array) -> tuple[Array, Array, Info]:
    """Give the results their gradients: those of the clusters' means, with the assignments held fixed."""

    def means(inputs: tuple[Points, Array, Array]) -> Array:
        points, centroids = inputs[0], lax.stop_gradient(inputs[1])
        return points.moved(centroids, points.tally(prepare(centroids, active=inputs[2])))

    def cost(inputs: tuple[Points, Array, Array]) -> Array:
        return inputs[0].cost(prepare(inputs[1], active=inputs[2]))

    def solution(centroids: Array, value: Array) -> tuple[Array, Array]:
        active = jnp.arange(len(centroids)) < k
        centroids = with_gradient_of(centroids, means, (points, centroids, active))
        return centroids, with_gradient_of(value, cost, (points, centroids, active))

    centroids, value = solution(best.centroids[: runs.centroids.shape[1]], best.cost)
    restart_costs = jax.vmap(solution)(runs.centroids, runs.cost)[1]
    return driver.nan_if_invalid(info, centroids), restart_costs, info._ended(value)
