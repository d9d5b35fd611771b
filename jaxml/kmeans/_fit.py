"""The k-means model and its fit."""

import dataclasses
from typing import Any, NamedTuple, Self

import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxml._core.backend import platform
from jaxml._core.backend.control import Scalar, at_index, for_each, pytree, static, stop_gradient, vmap
from jaxml._core.backend.derivatives import with_gradient_of
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled, kernel
from jaxml._core.evaluation import evaluate
from jaxml._core.info import ConvergenceWarning, Info, report, warn
from jaxml._core.inputs import arrays, checks, placement, settings
from jaxml._core.inputs.calls import method_of_rows, on_any_rows
from jaxml._core.inputs.results import explain
from jaxml._core.inputs.solver_settings import as_budget, as_descent
from jaxml._core.inputs.validation import CENTRED
from jaxml._core.model import Parametric, TableModel
from jaxml._core.restarts import best_of
from jaxml._core.rows.rows import Rows
from jaxml._core.rows.sampling import fold_in
from jaxml._core.saved import saved_as
from jaxml._core.solve import driver
from jaxml._core.solve.driver import Iterate
from jaxml._core.solve.optimizers import Descent, Optimizer, descend_from_each
from jaxml.kmeans import _seeding, _verbs
from jaxml.kmeans._descent import Distortion, measure_ends
from jaxml.kmeans._lloyd import Clusters, Lloyd
from jaxml.kmeans._points import Points
from jaxml.kmeans._refine import MANY_CLUSTERS, ROUGH_TOL, Refine

TOLS, _MINIBATCH_TOLS = (1e-4, 1e-9), (0.02, 0.02)
_PASSES, _SAMPLED_PER_CLUSTER = 16, 128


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
        return self._by_row(_verbs.labels, X, self.centroids, self.metric == "cosine")

    @method_of_rows
    def transform(self, X: Any) -> Float[Array, "m k"]:
        """The distance of each row from each centroid; under the cosine metric, `√(2 - 2·cos)`."""
        k = self.centroids.shape[-2]
        return self._by_row(_verbs.distances, X, self.centroids, self.metric == "cosine", results=k)

    def _with_params(self, params: Array) -> Self:
        return dataclasses.replace(self, centroids=params)

    @property
    def _interchangeable(self) -> int:
        return self.centroids.shape[-2]

    def _reordered(self, order: Array, signs: Array) -> Self:
        return dataclasses.replace(self, centroids=self.centroids[order])

    def _sizes(self) -> dict[str, Any]:
        return {"k": self.centroids.shape[-2], "features": self.centroids.shape[-1], "metric": self.metric}


@on_any_rows
def fit(
    X: Any,
    k: int,
    *,
    restarts: int | None = None,
    init: Any = "kmeans++",
    refine: bool = True,
    metric: str = "euclidean",
    sample_weight: Any = None,
    key: Any = 0,
    optimizer: Optimizer | None = None,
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
        restarts: how many starts to draw; by default 4, and 1 from 1,000 clusters up, where all end about alike.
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
    k, key = settings.count("k", k), settings.as_seed(key)
    restarts = (4 if k < 1000 else 1) if restarts is None else settings.count("restarts", restarts)
    cosine = _verbs.is_cosine(metric)
    data = _verbs.check_rows(X, sample_weight, cosine, CENTRED)
    if k > data.m:
        raise ValueError(f"k is {k:,}, but X has only {data.m:,} rows. Ask for fewer clusters.")
    budget = as_budget(
        max_steps, tol, history, data.dtype, _MINIBATCH_TOLS if batch_size and optimizer is None else TOLS
    )
    descent = as_descent(optimizer, batch_size, key, unroll, budget, data.X, has_own_rule=True)
    refine = settings.flag("refine", refine) and k > 1 and settings.readable(budget.tol) != 0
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
    rows = placement.for_fit(data, job, starts, on_device=descent is not None, propagates_nan=True)
    centroids, restart_costs, counts, info = evaluate(solve, rows, job, starts, descent)
    report("kmeans.fit", info, budget.tol)
    explain(_warn_if_empty, counts, info)
    return KMeans(info, data.names, metric, centroids, restart_costs)


def _warn_if_empty(counts: Array, info: Info) -> None:
    if info.converged and (found := np.count_nonzero(np.asarray(counts))) < (k := len(counts)):
        message = f"X has only {found:,} distinct rows, so {k - found:,} of the {k:,} clusters stay empty."
        warn(f"{message} Ask for fewer clusters.", ConvergenceWarning)


def numbers_per_start(data: checks.Checked, k: int) -> int:
    """Its centroids, each row's bounds, and its share of the work on a block."""
    return 8 * max(k, 8) * data.n + 8 * data.m + 2048


@pytree
class Job:
    """The checked settings of a fit. A rough one gives the size of the `sample` that it starts on."""

    key: Array
    budget: driver.Budget
    k: int = static()
    restarts: int = static()
    init: str = static()
    refine: bool = static()
    cosine: bool = static(default=False)
    progress: bool | None = static(default=None)
    sample: int | None = static(default=None)

    def points(self, rows: Rows) -> Points:
        points = Points(rows.for_many_passes(self.k + rows.n, _PASSES), self.cosine, is_rough=self.sample is not None)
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
    size = job.sample or max(_SAMPLED_PER_CLUSTER * job.k, 2**13)
    if (
        starts is None
        and descent is None
        and (job.refine or job.sample)
        and not rows.is_sparse
        and rows.m >= (2 if job.sample else 4) * size
    ):
        return _from_a_sample(points, size, job)
    if starts is None:
        starts = _seeding.seeds(points, job.key, job.k, job.restarts, job.init)
    starts = starts.reshape(job.restarts, job.k, rows.n)
    if descent is None:
        return by_lloyd(points, starts, np.int32(job.k), job)
    distortion = Distortion(dataclasses.replace(points, copies=job.restarts))
    ends, info = descend_from_each(distortion, rows, starts, descent, job.budget.given(rows.valid), job.progress)
    if descent.unrolls:
        return _as_reached(distortion, ends, info)
    each, costs = measure_ends(distortion, ends)
    return _finish(points, _best(each, costs), each.centroids, costs, info, np.ones(job.k, bool))


def by_lloyd(points: Points, starts: Array, k: Any, job: Job) -> Solution:
    """From the first `k` centroids of each of `starts`. The others are not in use."""
    active = np.arange(starts.shape[1]) < k
    each, best, info = _explore(points, starts, k, job)
    return _finish(points, best, each.params.centroids, each.cost, info, active)


def _explore(points: Points, starts: Array, k: Any, job: Job) -> tuple[Iterate, Clusters, Info]:
    """Where each start ends, and the best of them after any refinement."""
    budget, active = job.budget.given(points.rows.valid), np.arange(starts.shape[1]) < k
    # Starts with hundreds of clusters end at much the same cost, so only the best seeding is taken further.
    loosest = np.asarray((ROUGH_TOL if k < MANY_CLUSTERS else 1e3) * job.refine, points.rows.dtype)
    each, info = best_of(Lloyd(points, active, loosest), starts, budget, job.progress)  # type: ignore[arg-type]
    best = _best(each.params, each.cost)
    if not job.refine:
        return each, best, info
    best, later = driver.solve(Refine(points, best.centroids, k, job.key), driver.remainder(budget, info), job.progress)
    return each, best, driver.joined(info, later)


def _from_a_sample(points: Points, size: int, job: Job) -> Solution:
    """The restarts and the refinement see only a sample of the rows, and Lloyd takes their best on with all of them."""
    sample, active = _seeding.coreset(stop_gradient(points), size, fold_in(job.key, 2**20)), np.ones(job.k, bool)
    starts = _seeding.seeds(sample, job.key, job.k, job.restarts, job.init, 32 if points.is_rough else _seeding.ROUNDS)
    rough = dataclasses.replace(job.budget, tol=_at_least_rough(job.budget.tol), history=None)
    each, best, _ = _explore(sample, starts, np.int32(job.k), dataclasses.replace(job, budget=rough, progress=False))
    is_one = job.restarts == 1 and not job.refine
    first, costs = (each.params.centroids, each.cost) if is_one else _cheapest(points, each.params, best)
    method = Lloyd(points, active, np.zeros((), points.rows.dtype))  # type: ignore[arg-type]
    last, info = best_of(method, first, job.budget.given(points.rows.valid), job.progress)
    return _finish(points, _best(last.params, last.cost), each.params.centroids, costs, info, active)


@compiled
def _at_least_rough(tol: Array) -> Array:
    return xp.maximum(tol, ROUGH_TOL)


@compiled
def _cheapest(points: Points, each: Clusters, refined: Clusters) -> tuple[Array, Array]:
    """On all the rows: the best of these centroids, as a batch of one, and the costs of `each`."""
    points, count = stop_gradient(points), len(each.table)
    candidates = xp.concatenate([each.centroids, refined.centroids[None, : each.table.shape[1]]])
    costs = for_each(points.cost, candidates)
    return candidates[xp.argmin(costs)][None], costs[:count]


@kernel
def _as_reached(distortion: Distortion, ends: Array, info: Info) -> Solution:
    costs, counts = vmap(distortion.cost)(ends), measure_ends(distortion, stop_gradient(ends))[0].counts
    centroids, counts = at_index((ends, counts), xp.argmin(costs))
    return Solution(distortion.points.project(centroids), costs, counts, info)


@compiled
def _best(each: Clusters, costs: Array) -> Clusters:
    return at_index(each, xp.argmin(costs))


@compiled
def _finish(points: Points, best: Clusters, ends: Array, costs: Array, info: Info, active: Array) -> Solution:
    """Give the results their gradients: those of the clusters' means, with the assignments held fixed."""

    def means(given: tuple[Points, Array, Array]) -> Array:
        points, centroids = given[0], stop_gradient(given[1])
        stats = points.stats(centroids, given[2])
        return points.means(centroids, stats.residual_sums, stats.counts)

    def with_gradients(centroids: Array, cost: Array) -> tuple[Array, Array]:
        centroids = with_gradient_of(centroids, means, (points, centroids, active))
        return centroids, with_gradient_of(cost, lambda given: Points.cost(*given), (points, centroids, active))

    centroids, cost = with_gradients(best.centroids[: len(active)], info.cost)
    centroids, cost, costs = driver.nan_if_invalid(info, (centroids, cost, vmap(with_gradients)(ends, costs)[1]))
    return Solution(centroids, costs, best.counts[: len(active)], info._ended(cost))
