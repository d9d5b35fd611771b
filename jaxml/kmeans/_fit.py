"""The k-means model and its fit."""

import dataclasses
from typing import Any, NamedTuple, Self

import numpy as np
import optax
from jax import Array
from jaxtyping import Float, Int

from jaxml._core.backend import platform
from jaxml._core.backend.control import Scalar, at_index, pytree, static, stop_gradient, vmap
from jaxml._core.backend.derivatives import with_gradient_of
from jaxml._core.backend.namespace import is_traced, xp
from jaxml._core.backend.programs import kernel
from jaxml._core.evaluation import evaluate
from jaxml._core.host import compiled_if_traced
from jaxml._core.info import ConvergenceWarning, Info, report, warn
from jaxml._core.inputs import arrays, checks, settings
from jaxml._core.inputs.calls import method_of_rows, on_any_rows
from jaxml._core.inputs.solver_settings import as_budget, as_descent
from jaxml._core.inputs.validation import CENTRED
from jaxml._core.model import Parametric, TableModel
from jaxml._core.restarts import best_of
from jaxml._core.rows.blocks import AnyRows
from jaxml._core.saved import saved_as
from jaxml._core.solve import driver
from jaxml._core.solve.optimizers import Descent, descend_from_each
from jaxml._core.threads import without_blas_threads
from jaxml.kmeans import _seeding, _verbs
from jaxml.kmeans._bounds import Tracker
from jaxml.kmeans._descent import Distortion, measure_each
from jaxml.kmeans._lloyd import Lloyd, Run
from jaxml.kmeans._points import Points
from jaxml.kmeans._refine import MANY_CLUSTERS, ROUGH_TOL, Refine

TOLS, _MINIBATCH_TOLS = (1e-4, 1e-9), (0.02, 0.02)


@saved_as("kmeans.KMeans")
@pytree
class KMeans(TableModel, Parametric):
    """A fitted clustering, with `centroids [k, n]` and the cost that each restart reached before refinement."""

    metric: str = static()
    centroids: Float[Array, "k n"]
    restart_costs: Float[Array, "restarts"]

    _TAGS = CENTRED

    @property
    def params(self) -> Array:
        return self.centroids

    @method_of_rows
    def predict(self, X: Any) -> Int[Array, "m"]:
        """The index of each row's nearest centroid."""
        return self._by_row(_verbs.labels, X, self.centroids, self.metric == "cosine", width=self.centroids.shape[-2])

    @method_of_rows
    def transform(self, X: Any) -> Float[Array, "m k"]:
        """The distance of each row from each centroid; under the cosine metric, `√(2 - 2·cos)`."""
        k = self.centroids.shape[-2]
        return self._by_row(_verbs.distances, X, self.centroids, self.metric == "cosine", results=k)

    def _with_params(self, params: Array) -> Self:
        return dataclasses.replace(self, centroids=params)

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
    batch_size: int | None = None,
    unroll: bool = False,
) -> KMeans:
    """Minimise `cost` by Lloyd's algorithm from several starts at once, then refine the best.

    Args:
        X: `[m, n]`, an array, a data frame or a sparse matrix.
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
        batch_size: each step sees this many shuffled rows. Without `optimizer` that is mini-batch k-means, with no
            refinement, and `tol` is 0.02 by default.
        unroll: with `optimizer` and `tol=0`, gradients go through the steps, also to `init` and the learning rate.
    """
    k, restarts, key = settings.count("k", k), settings.count("restarts", restarts), settings.as_seed(key)
    refine = settings.flag("refine", refine) and k > 1
    cosine = _verbs.is_cosine(metric)
    data = _verbs.check_rows(X, sample_weight, cosine, CENTRED)
    if k > data.m:
        raise ValueError(f"k is {k:,}, but X has only {data.m:,} rows. Ask for fewer clusters.")
    budget = as_budget(
        max_steps, tol, history, data.dtype, _MINIBATCH_TOLS if batch_size and optimizer is None else TOLS
    )
    descent = as_descent(optimizer, batch_size, key, unroll, budget, data.X, has_own_rule=True)
    starts = None
    if isinstance(init, str):
        restarts = settings.restarts(restarts, numbers_per_start(data, k), data.dtype)
        settings.choice("init", init, ["kmeans++", "random"])
    else:
        starts = settings.parameter("init", init, data.dtype, (k, data.n), ("restarts", k, data.n))
        restarts, init = starts.size // (k * data.n), "given"

    if arrays.is_sparse(data.X):
        job_size = 32 * data.m * k + 8 * k * data.n * data.dtype.itemsize
        platform.require_memory(job_size, f"{k:,} clusters of {data.m:,} sparse rows", "Lower k, or use pca.fit first.")
    job = Job(key, budget, k, restarts, init, refine, cosine, progress)
    rows = checks.placed(data, job, starts, in_one_array=descent is not None)
    with without_blas_threads(rows.is_on_host and (rows.is_sparse or not rows.sized_for(k).is_small)):
        centroids, restart_costs, counts, info = evaluate(solve, rows, job, starts, descent)
    report("kmeans.fit", info, budget.tol)
    if not is_traced(counts, info) and info.converged and (found := np.count_nonzero(np.asarray(counts))) < k:
        message = f"X has only {found:,} distinct rows, so {k - found:,} of the {k:,} clusters stay empty."
        warn(f"{message} Ask for fewer clusters.", ConvergenceWarning)
    return KMeans(info, data.names, metric, centroids, restart_costs)


def numbers_per_start(data: checks.Checked, k: int) -> int:
    """Its centroids, padded to the ladder, and its share of the work on a block."""
    return 8 * max(k, 8) * data.n + 2048


@pytree
class Job:
    """The checked settings of a fit."""

    key: Array
    budget: driver.Budget
    k: int = static()
    restarts: int = static()
    init: str = static()
    refine: bool = static()
    cosine: bool = static(default=False)
    progress: bool | None = static(default=None)

    def points(self, rows: AnyRows) -> Points:
        points = Points(rows.sized_for(self.k, many_passes=True), self.cosine)
        return dataclasses.replace(points, centre=_seeding.centre(points))


class Solution(NamedTuple):
    """`counts` are the clusters' weights."""

    centroids: Array
    restart_costs: Array
    counts: Array
    info: Info


def solve(rows: Any, job: Job, starts: Array | None = None, descent: Descent | None = None) -> Solution:
    rows = _verbs.with_directions(rows, job.cosine)
    points = job.points(rows)
    if starts is None:
        starts = _seeding.seeds(points, job.key, job.k, job.restarts, job.init)
    starts = starts.reshape(job.restarts, job.k, rows.n)
    if descent is None:
        return by_lloyd(points, starts, np.int32(job.k), job)
    distortion = Distortion(dataclasses.replace(points, copies=job.restarts))
    ends, info = descend_from_each(distortion, rows, starts, descent, job.budget.given(rows.valid), job.progress)
    if descent.unrolls:
        return _as_reached(distortion, ends, info)
    runs = measure_each(distortion, ends)
    return _finish(points, _best(runs), runs, info, np.ones(job.k, bool))


def by_lloyd(points: Points, starts: Array, k: Any, job: Job) -> Solution:
    """From the first `k` centroids of each of `starts`. The others are not in use."""
    active: Any
    budget, active = job.budget.given(points.rows.valid), np.arange(starts.shape[1]) < k
    # Starts with hundreds of clusters end at much the same cost, so only the best seeding is taken further.
    loosest: Any = np.asarray((ROUGH_TOL if k < MANY_CLUSTERS else 1e3) * job.refine, points.rows.dtype)
    tracker, lanes = Tracker.if_quicker(points, len(starts)), np.arange(len(starts), dtype=np.int32)
    each, info = best_of(Lloyd(points, active, loosest, tracker), (starts, lanes), budget, job.progress)
    best = _best(each.params)
    if job.refine and (is_traced(budget.tol) or budget.tol > 0):
        best, later = driver.solve(
            Refine(points, best.centroids, k, job.key, tracker), driver.remainder(budget, info), job.progress
        )
        info = driver.joined(info, later)
    return _finish(points, best, each.params, info, active)


@kernel
def _as_reached(distortion: Distortion, ends: Array, info: Info) -> Solution:
    costs, counts = vmap(distortion.cost)(ends), measure_each(distortion, stop_gradient(ends)).counts
    centroids, counts = at_index((ends, counts), xp.argmin(costs))
    return Solution(distortion.points.project(centroids), costs, counts, info)


@compiled_if_traced
def _best(runs: Run) -> Run:
    return at_index(runs, xp.argmin(runs.cost))


@compiled_if_traced
def _finish(points: Points, best: Run, runs: Run, info: Info, active: Array) -> Solution:
    """Give the results their gradients: those of the clusters' means, with the assignments held fixed."""

    def means(inputs: tuple[Points, Array, Array]) -> Array:
        points, centroids = inputs[0], stop_gradient(inputs[1])
        return points.means(centroids, points.stats(centroids, inputs[2]))

    def with_gradients(centroids: Array, cost: Array) -> tuple[Array, Array]:
        centroids = with_gradient_of(centroids, means, (points, centroids, active))
        return centroids, with_gradient_of(cost, lambda inputs: Points.cost(*inputs), (points, centroids, active))

    centroids, cost = with_gradients(best.centroids[: len(active)], best.cost)
    restart_costs = vmap(with_gradients)(runs.centroids, runs.cost)[1]
    centroids, cost, restart_costs = driver.nan_if_invalid(info, (centroids, cost, restart_costs))
    return Solution(centroids, restart_costs, best.counts[: len(active)], info._ended(cost))
