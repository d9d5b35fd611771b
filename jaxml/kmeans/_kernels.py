"""The cost, and the pieces of Lloyd's algorithm for use inside a training step."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxml._core.data import arrays, inputs, settings
from jaxml._core.data.calls import on_any_rows
from jaxml._core.data.rows import Rows
from jaxml._core.math.linalg import safe_sqrt
from jaxml._core.tracing import Scalar, is_traced
from jaxml.kmeans._nearest import nearest, prepare, squared_distances
from jaxml.kmeans._tally import Points


@on_any_rows
def cost(centroids: Any, X: Any, *, metric: str = "euclidean", sample_weight: Any = None) -> Float[Array, ""]:
    """The mean squared distance of a row from its nearest centroid. `centroids` is `[k, n]`."""
    return _cost(*_arguments(centroids, X, metric, sample_weight))


@on_any_rows
def grad(centroids: Any, X: Any, *, metric: str = "euclidean", sample_weight: Any = None) -> Float[Array, "k n"]:
    """The gradient of `cost`: `2·Σ w·(centroid - x) / Σw` over each cluster's rows."""
    return _grad(*_arguments(centroids, X, metric, sample_weight))


def assign(centroids: Any, X: Any, *, metric: str = "euclidean") -> Int[Array, "..."]:
    """The index of the nearest centroid for `X [..., n]`: the first if tied, and -1 for a traced NaN."""
    X, _ = arrays.as_numbers("X", X)
    if X.ndim == 0:
        raise ValueError("X must have shape [..., n], not be one number.")
    dtype = arrays.float_dtype(X.dtype)
    centroids = settings.parameter("centroids", centroids, dtype, ("k", X.shape[-1]))
    rows = inputs.to_predict(X.reshape(-1, X.shape[-1]), X.shape[-1], None, dtype)
    return _labels(centroids, rows, is_cosine(metric)).reshape(X.shape[:-1])


@on_any_rows
def step(centroids: Any, X: Any, *, metric: str = "euclidean", sample_weight: Any = None) -> Float[Array, "k n"]:
    """One Lloyd step on `X [..., n]`: each centroid moves to the mean of its rows, or stays if it has none."""
    centroids, points = _arguments(centroids, X, metric, sample_weight)
    return _update(centroids, np.zeros(len(centroids), centroids.dtype), points)[0]


@on_any_rows
def update(
    centroids: Any, counts: Any, X: Any, decay: Scalar = 1.0, *, metric: str = "euclidean", sample_weight: Any = None
) -> tuple[Float[Array, "k n"], Float[Array, "k"]]:
    """One online step on a batch `X [..., n]`, giving the new `(centroids, counts)`.

    Each centroid becomes the mean of its rows in the batch and of itself, at weight `decay·counts`. Start
    `counts [k]` at zeros. `decay=1` gives running means, and a smaller one forgets old batches.
    """
    centroids, points = _arguments(centroids, X, metric, sample_weight)
    counts = settings.parameter("counts", counts, centroids.dtype, (len(centroids),))
    if not is_traced(counts) and (np.asarray(counts) < 0).any():
        raise ValueError("counts must not be negative.")
    return _update(centroids, counts * settings.number("decay", decay, centroids.dtype, high=1), points)


def is_cosine(metric: str) -> bool:
    return settings.choice("metric", metric, ["euclidean", "cosine"]) == "cosine"


def _arguments(centroids: Any, X: Any, metric: str, sample_weight: Any) -> tuple[Array, Points]:
    if getattr(X, "ndim", 0) > 2:
        if sample_weight is not None:
            sample_weight = arrays.as_numbers("sample_weight", sample_weight)[0].reshape(-1)
        X = X.reshape(-1, X.shape[-1])
    rows = inputs.unlabelled(X, sample_weight).rows
    return settings.parameter("centroids", centroids, rows.dtype, ("k", rows.n)), Points(rows, is_cosine(metric))


@jax.jit
def _cost(centroids: Array, points: Points) -> Array:
    return points.cost(prepare(points.project(centroids)))


@jax.jit
def _grad(centroids: Array, points: Points) -> Array:
    projected, pull_back = jax.vjp(points.project, centroids)
    return pull_back(points.mean(-2 * points.tally(prepare(projected)).pulls, projected))[0]


@jax.jit
def _update(centroids: Array, counts: Array, points: Points) -> tuple[Array, Array]:
    centroids = points.project(centroids)
    tally = points.tally(prepare(centroids))
    tally = tally._replace(counts=counts + tally.counts)
    spoilt = jnp.where(jnp.isnan(points.rows.weight) & jnp.any(tally.counts > 0), jnp.nan, 1)
    return points.moved(centroids, tally) * spoilt, tally.counts


def labels(centroids: Array, rows: Rows, cosine: bool) -> Array:
    points = Points(rows, cosine)
    search = prepare(points.project(centroids))
    usable = jnp.all(jnp.isfinite(centroids))

    def label(x: Array, w: Array) -> Array:
        return jnp.where(usable & jnp.isfinite(jnp.sum(x, axis=1)), nearest(search, x), -1)

    return points.map(label, len(centroids))


_labels = functools.partial(jax.jit, static_argnums=2)(labels)


def distances(centroids: Array, rows: Rows, cosine: bool) -> Array:
    points = Points(rows, cosine)
    search = prepare(points.project(centroids))
    return points.map(lambda x, w: safe_sqrt(squared_distances(search, x)).T, len(centroids))
