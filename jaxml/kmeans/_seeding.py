"""Where the restarts start."""

import functools
import math
from typing import Any

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.data.sampling import draw, fold_in, uniform
from jaxml._core.host import compiled, compiled_if_traced, xp
from jaxml._core.math.linalg import matmul, matvec, safe_divide, squared_norms
from jaxml._core.tracing import at_index, for_each, scan, select, stop_gradient
from jaxml.kmeans._lloyd import distances_to
from jaxml.kmeans._points import Points


@compiled_if_traced
def centre(points: Points) -> Float[Array, "n"]:
    return stop_gradient(points).sum(_total) / stop_gradient(points.rows.weight)


def _total(x: Array, w: Array) -> Array:
    return matmul(w, x)


@compiled_if_traced
def seeds(points: Points, key: Array, k: int, restarts: int, init: str) -> Float[Array, "restarts k n"]:
    points = stop_gradient(points)
    if init == "random":

        def rows(key: Array) -> Array:
            return points.project(points.rows.sample(k, key=key).whole()[0])

        return for_each(rows, fold_in(key, xp.arange(restarts)))

    positions = uniform(fold_in(key, 1), (restarts, k, 2 + int(math.log(k))), points.rows.dtype)
    positions = xp.where(xp.arange(k)[:, None] == 0, positions[..., :1], positions)  # the first is drawn once
    if points.rows.is_sparse:  # a sample of them would be dense
        return for_each(functools.partial(_greedy_of_sparse, points), positions)

    # k-means++ passes over its rows k times, so it gets a sample. Half of that favours far rows, so that a
    # small distant cluster is in it (the lightweight coreset of Bachem, Lucic and Krause, 2018).
    w = points.rows.w
    far = w * points.map(distances_to, points.centre)
    pool = points.rows.sample(max(4096, 64 * k), w / xp.sum(w) + safe_divide(far, xp.sum(far)), fold_in(key, 0))
    x, w = pool.whole()
    is_long = restarts * k * len(x) * (x.shape[1] + 8) > 2**28  # enough to repay compiling for this k
    return (compiled(_each_greedy) if is_long else _each_greedy)(points.project(x), w, points.centre, positions)


def _each_greedy(x: Array, w: Array, mean: Any, positions: Float[Array, "restarts k trials"]) -> Array:
    return for_each(functools.partial(_greedy, x, w, mean), positions, at_once=min(len(positions), 16))


def _greedy(x: Array, w: Array, mean: Any, positions: Float[Array, "k trials"]) -> Float[Array, "k n"]:
    """Greedy k-means++: draw a few rows by their squared distance, and keep the one that lowers the cost most."""
    centred = x - mean
    norms, columns = squared_norms(centred), xp.asarray(centred.T, order="C") if xp.on_host else centred.T

    def add(least: Array, position: Array) -> tuple[Array, Array]:
        index = _candidates(least, w, position)
        rough = matmul(-2 * centred[index], columns) + norms + norms[index, None]
        chosen = x[index[xp.argmin(matvec(xp.minimum(least, rough), w))]]
        return xp.minimum(least, squared_norms(x - chosen)), chosen

    return scan(add, xp.full_like(w, np.inf), positions)[1]


def _greedy_of_sparse(points: Points, positions: Float[Array, "k trials"]) -> Float[Array, "k n"]:
    given, w = points.rows.sum(lambda *block: block)  # they are one block
    X: Any = points.project(given)

    def add(least: Array, position: Array) -> tuple[Array, Array]:
        rows = X[_candidates(least, w, position)]
        each = xp.minimum(least, X.squared_distances(rows))
        return at_index((each, rows), xp.argmin(matvec(each, w)))

    return scan(add, xp.full_like(w, np.inf), positions)[1]


def _candidates(least: Array, w: Array, position: Array) -> Array:
    chances = w * least
    return draw(select(xp.isfinite(least[0]) & (chances.max() > 0), chances, w), position)[0]
