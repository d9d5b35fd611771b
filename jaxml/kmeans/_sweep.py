"""Choosing k. Every k runs in the programs of the largest, with the unused centroids masked."""

import dataclasses
import itertools
import math
from typing import Any

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend import platform
from jaxml._core.backend.control import Scalar, for_each, pytree, static, stop_gradient
from jaxml._core.backend.linalg import nan_unless, row_products, safe_sqrt, set_at
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.nearest import Search, two_nearest
from jaxml._core.backend.programs import compiled
from jaxml._core.evaluation import evaluate
from jaxml._core.info import report, warn
from jaxml._core.inputs import checks, placement, settings
from jaxml._core.inputs.calls import on_any_rows
from jaxml._core.inputs.results import as_python, explain
from jaxml._core.inputs.solver_settings import as_budget
from jaxml._core.inputs.text import listed
from jaxml._core.inputs.validation import CENTRED
from jaxml._core.math.silhouette import of_each_row, silhouette
from jaxml._core.rows import ladder, sampling
from jaxml._core.rows.rows import Rows
from jaxml._core.saved import saved_as
from jaxml._core.tables import Table, Tabular
from jaxml.kmeans import _seeding, _verbs
from jaxml.kmeans._fit import TOLS, Job, KMeans, Solution, by_lloyd, numbers_per_start
from jaxml.kmeans._points import Points

_SILHOUETTE_ROWS, _SPARSE_ROWS = 10_000, 1000


@saved_as("kmeans.Sweep")
@pytree
class Sweep(Tabular):
    """A fit for each of `ks`, in rising order, with its cost and its score under `criterion`."""

    criterion: str = static()
    _ks: tuple[int, ...] = static()
    costs: Float[Array, "ks"]
    scores: Float[Array, "ks"]
    models: tuple[Any, ...]

    @property
    def ks(self) -> np.ndarray:
        return np.array(self._ks)

    @property
    def best(self) -> Any:
        """The k with the highest silhouette, or the lowest BIC or AIC; an array for a traced or batched sweep."""
        best = _best(self.ks.astype(np.int32), self.scores, self.criterion)
        return as_python(best)

    @property
    def best_model(self) -> Any:
        """The fit at `best`."""
        if not isinstance(best := self.best, int):
            raise TypeError("The models differ in shape, so one can be picked only outside jit, vmap and grad.")
        return self.models[self._ks.index(best)]

    def to_dict(self) -> dict[str, list[Any]]:
        """Columns for `pd.DataFrame` or `pl.DataFrame`, with a row for each k."""
        return {"k": list(self._ks), "cost": self.costs.tolist(), self.criterion: self.scores.tolist()}

    def _table(self) -> Table | None:
        is_one = self.costs.ndim == 1 and isinstance(self.best, int)
        return Table(self.to_dict(), ("", ".6g", ".6g"), [f"The best k is {self.best}."]) if is_one else None

    def __repr__(self) -> str:
        return f"Sweep(ks={self._ks[0]}..{self._ks[-1]}, criterion={self.criterion}, best={self.best})"


@compiled
def _best(ks: Array, scores: Array, criterion: str) -> Array:
    badness = -scores if criterion == "silhouette" else scores
    return ks[xp.argmin(xp.where(xp.isnan(badness), np.inf, badness), axis=-1)]


@on_any_rows
def sweep(
    X: Any,
    ks: Any,
    *,
    criterion: str = "silhouette",
    restarts: int = 4,
    refine: bool = True,
    metric: str = "euclidean",
    sample_weight: Any = None,
    key: Any = 0,
    max_steps: Scalar = 2000,
    tol: Scalar | None = None,
    progress: bool | None = None,
) -> Sweep:
    """Fit each k in `ks`, and score it. One start of each is the fit before, so the costs never rise.

    Args:
        X: `[m, n]`, an array, a data frame or a sparse matrix.
        ks: the numbers of clusters, such as `range(2, 21)`.
        criterion: `"silhouette"`, on a sample of at most 10,000 rows, and 0 for k=1; `"bic"`, of a mixture of
            spheres of one size in which each row belongs to its cluster; or `"aic"`, which is
            `2·m·cost + k·log n` and depends on the units of X.

    The other arguments are those of `fit`.
    """
    settings.choice("criterion", criterion, ["silhouette", "bic", "aic"])
    key, cosine = settings.as_seed(key), _verbs.is_cosine(metric)
    data = _verbs.check_rows(X, sample_weight, cosine, CENTRED)
    ks = as_ks(ks, data)
    restarts = settings.restarts(restarts, numbers_per_start(data, ks[-1]), data.dtype)
    if criterion == "silhouette" and ks[0] == 1:
        warn("The silhouette is undefined at k=1, and counts as 0. To compare k=1, use criterion='bic'.", UserWarning)
    budget = as_budget(max_steps, tol, False, data.dtype, TOLS)
    refine = settings.flag("refine", refine) and ks[-1] > 1 and settings.readable(budget.tol) != 0
    job = Job(key, budget, ks[-1], restarts, "kmeans++", refine, cosine, progress)
    costs, scores, solutions = evaluate(_solve, placement.for_fit(data, job), job, ks, criterion)
    for k, solution in zip(ks, solutions, strict=True):
        report(f"kmeans.sweep at k={k}", solution.info, budget.tol)
    explain(_warn_if_undefined, scores, ks, criterion)
    models = (KMeans(each.info, data.names, metric, each.centroids, each.restart_costs) for each in solutions)
    return Sweep(criterion, tuple(ks), costs, scores, tuple(models))


def _warn_if_undefined(scores: Array, ks: list[int], criterion: str) -> None:
    if (undefined := np.array(ks)[~np.isfinite(np.asarray(scores))]).size:
        warn(f"{criterion} is undefined at k={listed(undefined)}, since X has too few distinct rows.", UserWarning)


def as_ks(given: Any, data: checks.Checked) -> list[int]:
    if not np.iterable(given):
        raise TypeError(f"ks must be several numbers of clusters, such as range(2, 21), not {given!r}.")
    ks = set()
    for each in itertools.chain(given[-1:], given) if isinstance(given, range) else given:
        if (k := settings.count("each of ks", each)) > data.m:
            raise ValueError(f"ks goes up to {k:,}, but X has only {data.m:,} rows. Ask for fewer clusters.")
        ks.add(k)
    if not ks:
        raise ValueError("ks is empty.")
    size = 2 * len(ks) * max(ks) * data.n * data.dtype.itemsize
    platform.require_memory(size, f"Keeping a model for each of {len(ks):,} ks", "Try fewer.")
    return sorted(ks)


def _solve(rows: Rows, job: Job, ks: list[int], criterion: str) -> tuple[Array, Array, list[Solution]]:
    points = job.points(_verbs.with_directions(rows, job.cosine))
    seeds = starts = _seeding.seeds(points, job.key, job.k, job.restarts, job.init)
    solutions, scores = [], []
    for k in ks:
        solution = by_lloyd(points, starts, np.int32(k), job)
        starts = _carried(seeds, solution.centroids, np.int32(k))
        scores.append(_score(points, solution, np.int32(k), job.key, criterion))
        solutions.append(solution._replace(centroids=solution.centroids[:k]))
    return xp.stack([each.info.cost for each in solutions]), xp.stack(scores), solutions


@compiled
def _carried(seeds: Array, centroids: Array, k: Array) -> Array:
    """The seeds, with the last restart beginning from the first `k` of `centroids`."""
    return set_at(seeds, -1, xp.where(xp.arange(len(centroids))[:, None] < k, centroids, seeds[-1]))


@compiled
def _score(points: Points, solution: Solution, k: Array, key: Array, criterion: str) -> Array:
    m, n, cost, centroids = points.rows.weight, points.rows.n, solution.info.cost, stop_gradient(solution.centroids)
    if criterion == "aic":
        return 2 * m * cost + k * math.log(n)
    active = xp.arange(len(centroids)) < k
    if criterion == "bic":
        counts = points.stats(centroids, active).counts
        mixing = xp.sum(counts * xp.log(xp.where(counts > 0, counts / m, 1)))
        return m * n * (xp.log(2 * math.pi * cost / n) + 1) - 2 * mixing + k * (n + 1) * xp.log(m)
    if points.rows.is_sparse:
        return nan_unless(points.rows.valid, (k > 1) * _sparse_silhouette(points, centroids, active, key))
    sample = dataclasses.replace(points, rows=points.rows.sample(_SILHOUETTE_ROWS, key=key))
    score = silhouette(Rows.of(*sample.map(_labelled, sample.search(centroids, active))), len(centroids))
    return nan_unless(points.rows.valid, xp.where(k > 1, score, 0))


def _sparse_silhouette(points: Points, centroids: Array, active: Array, key: Array) -> Array:
    """The mean over a sample of the rows, each of which is compared with all of them."""
    rows, clusters = stop_gradient(points.rows), xp.arange(len(centroids))
    given, w = rows.sum(lambda *block: block)  # they are one block
    X: Any = points.project(given)
    labels = two_nearest(points.search(centroids, active), X)[0]
    members = w * (labels == clusters[:, None])
    totals, size = xp.sum(members, axis=1), max(min(2**22 // max(rows.m, rows.n), 64), 1)

    def of_block(index: Array) -> Array:
        sums = row_products(members, safe_sqrt(X.squared_distances(X[index])))
        return of_each_row(sums, totals, labels[index], w[index])

    index, factor = sampling.priority_sample(w, _SPARSE_ROWS, key)
    scores = for_each(of_block, ladder.padded(index, len(index) + -len(index) % size).reshape(-1, size)).ravel()
    return xp.average(scores[: len(index)], weights=w[index] * factor)


def _labelled(search: Search, x: Array, w: Array) -> tuple[Array, Array, Array]:
    return x, two_nearest(search, x)[0], w
