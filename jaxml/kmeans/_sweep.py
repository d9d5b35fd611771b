"""Choosing k. Every k runs in the programs of the largest, with the unused centroids barred."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.data import inputs, settings
from jaxml._core.data.calls import on_any_rows
from jaxml._core.data.rows import Rows
from jaxml._core.data.validation import InputTags
from jaxml._core.math.linalg import safe_divide
from jaxml._core.saved import saved_as
from jaxml._core.silhouette import silhouette
from jaxml._core.solve import driver
from jaxml._core.tracing import Scalar, is_traced, pytree, static
from jaxml.kmeans import _kernels, _seeding
from jaxml.kmeans._fit import TOLS, KMeans, by_lloyd, finish
from jaxml.kmeans._lloyd import Run
from jaxml.kmeans._nearest import nearest, prepare
from jaxml.kmeans._tally import Points

_SILHOUETTE_ROWS = 10_000


@saved_as("kmeans.Sweep")
@pytree
class Sweep:
    """A fit for each of `ks`, in rising order, with its cost and its score under `criterion`."""

    criterion: str = static()
    _ks: tuple[int, ...] = static()
    costs: Float[Array, "ks"]
    scores: Float[Array, "ks"]
    models: tuple[KMeans, ...]

    @property
    def ks(self) -> np.ndarray:
        return np.array(self._ks)

    @property
    def best(self) -> Any:
        """The k with the highest silhouette, or the lowest BIC or AIC; an array for a traced or batched sweep."""
        badness = -self.scores if self.criterion == "silhouette" else self.scores
        best = jnp.asarray(self.ks)[jnp.argmin(jnp.where(jnp.isnan(badness), jnp.inf, badness), axis=-1)]
        return best if is_traced(best) or best.ndim else int(best)

    def __repr__(self) -> str:
        return f"Sweep(ks={self._ks[0]}..{self._ks[-1]}, criterion={self.criterion}, best={self.best})"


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
        X: `[m, n]`, an array or a data frame.
        ks: the numbers of clusters, such as `range(2, 21)`.
        criterion: `"silhouette"`, on a sample of at most 10,000 rows, and 0 for k=1; `"bic"`, of a mixture of
            spheres of one size in which each row belongs to its cluster; or `"aic"`, which is
            `2·m·cost + k·log n` and depends on the units of X.

    The other arguments are those of `fit`.
    """
    settings.choice("criterion", criterion, ["silhouette", "bic", "aic"])
    if not np.iterable(ks):
        raise TypeError(f"ks must be several numbers of clusters, such as range(2, 21), not {ks!r}.")
    ks = sorted({settings.count("each of ks", k) for k in ks})
    if not ks:
        raise ValueError("ks is empty.")
    restarts, key, cosine = settings.count("restarts", restarts), settings.as_seed(key), _kernels.is_cosine(metric)
    refine = settings.flag("refine", refine) and ks[-1] > 1
    rows, names = inputs.unlabelled(X, sample_weight, fitting=True, tags=InputTags(zero_rows=not cosine))
    if ks[-1] > rows.m:
        raise ValueError(f"ks goes up to {ks[-1]:,}, but X has only {rows.m:,} rows. Ask for fewer clusters.")
    budget, points = driver.as_budget(max_steps, tol, False, rows.dtype, TOLS), Points(rows, cosine)
    centre = _seeding.centre(points)
    seeds = starts = _seeding.seeds(points, centre, key, ks[-1], restarts, "kmeans++")

    models, scores = [], []
    for k in ks:
        best, runs, info = by_lloyd(points, centre, starts, np.int32(k), refine, key, budget, progress)
        centroids, restart_costs, info = finish(points, best, runs, info, np.int32(k))
        driver.report(f"kmeans.sweep at k={k}", info, budget)
        starts = _carried(seeds, centroids, np.int32(k))
        scores.append(_score(points, best, info.cost, np.int32(k), key, criterion))
        # Cut on the host, where a new k compiles nothing.
        centroids = centroids[:k] if is_traced(centroids) else jax.device_put(np.asarray(centroids)[:k])
        models.append(KMeans(info, names, metric, centroids, restart_costs))
    return Sweep(
        criterion, tuple(ks), jnp.stack([model.info.cost for model in models]), jnp.stack(scores), tuple(models)
    )


@jax.jit
def _carried(seeds: Array, centroids: Array, k: Array) -> Array:
    """The seeds, with the last restart beginning from the first `k` of `centroids`."""
    return seeds.at[-1].set(jnp.where(jnp.arange(len(centroids))[:, None] < k, centroids, seeds[-1]))


@functools.partial(jax.jit, static_argnums=5)
def _score(points: Points, best: Run, cost: Array, k: Array, key: Array, criterion: str) -> Array:
    m, n, size = points.rows.weight, points.rows.n, len(best.centroids)
    if criterion == "aic":
        return 2 * m * cost + k * math.log(n)
    search = prepare(best.centroids, active=jnp.arange(size) < k)
    if criterion == "bic":
        counts = points.tally(search).counts
        mixing = jnp.sum(counts * jnp.log(jnp.where(counts > 0, safe_divide(counts, m), 1)))
        return m * n * (jnp.log(2 * math.pi * cost / n) + 1) - 2 * mixing + k * (n + 1) * jnp.log(m)
    sample = Points(points.rows.sample(_SILHOUETTE_ROWS, key=key), points.cosine)
    labelled = Rows.of(*sample.map(lambda x, w: (x, nearest(search, x), w), size))
    return jnp.where(k > 1, silhouette(labelled, size), 0) + 0 * m
