"""Where the restarts start."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import at_index, for_each, scan, select, stop_gradient
from jaxml._core.backend.linalg import eps, matmul, matvec, safe_divide, set_at, squared_norms
from jaxml._core.backend.namespace import xp
from jaxml._core.host import compiled_if_traced
from jaxml._core.rows import ladder
from jaxml._core.rows.sampling import draw, fold_in, uniform
from jaxml._core.threads import in_threads
from jaxml.kmeans._lloyd import distances_to
from jaxml.kmeans._points import Points

_ROUNDS = 128


@compiled_if_traced
def centre(points: Points) -> Float[Array, "n"]:
    return stop_gradient(points).sum(_total, blas=True) / stop_gradient(points.rows.weight)


def _total(x: Array, w: Array) -> Array:
    return matmul(w, x)


@compiled_if_traced
def seeds(points: Points, key: Array, k: int, restarts: int, init: str) -> Float[Array, "restarts k n"]:
    points = stop_gradient(points)
    if init == "random":

        def rows(key: Array) -> Array:
            return points.project(points.rows.sample(k, key=key).whole()[0])

        return for_each(rows, fold_in(key, xp.arange(restarts)))

    positions = uniform(
        fold_in(key, 1), (restarts, k, 2 + int(math.log(k)) if k <= 2 * _ROUNDS else 3), points.rows.dtype
    )
    positions = xp.where(xp.arange(k)[:, None] < -(-k // _ROUNDS), positions[..., :1], positions)  # the first: once
    if points.rows.is_sparse:  # a sample of them would be dense
        return for_each(functools.partial(_greedy_of_sparse, points), positions)

    # k-means++ passes over its rows k times, so it gets a sample. Half of that favours far rows, so that a
    # small distant cluster is in it (the lightweight coreset of Bachem, Lucic and Krause, 2018).
    w = points.rows.w
    far = w * points.map(distances_to, points.centre, blas=True)
    pool = points.rows.sample(
        max(4096, min(64 * k, 8192), 8 * k), w / xp.sum(w) + safe_divide(far, xp.sum(far)), fold_in(key, 0)
    )
    x, w = pool.whole()
    greedy = _Pool.of(points.project(x), w, points.centre).greedy
    if xp.on_host and k * x.size > 2**22:
        return np.stack(in_threads(greedy, list(positions), with_numpy=True))  # type: ignore[return-value]
    return for_each(greedy, positions, at_once=min(restarts, 16 if k <= _ROUNDS else 1))


class _Pool(NamedTuple):
    """The rows that seeds are drawn from. `left[i] @ right` gives about the squared distances from row i."""

    x: Float[Array, "m n"]
    w: Float[Array, "m"]
    left: Float[Array, "m n+2"]
    right: Float[Array, "n+2 m"]

    @classmethod
    def of(cls, x: Array, w: Array, mean: Any) -> "_Pool":
        centred, ones = x - mean, xp.ones_like(w)
        norms = squared_norms(centred)
        return cls(x, w, xp.column_stack([-2 * centred, norms, ones]), xp.column_stack([centred, ones, norms]).T)

    def greedy(self, positions: Float[Array, "k trials"]) -> Float[Array, "k n"]:
        """Greedy k-means++: draw a few rows by their squared distance, and keep the one that lowers the cost most.
        Past `_ROUNDS` clusters, each round chooses several in that way."""
        (x, w, left, right), (k, trials) = self, positions.shape
        each = -(-k // _ROUNDS)

        def add(least: Array, position: Array) -> tuple[Array, Array]:
            # Each draws from a stratum of its own, so that two seldom choose the same row.
            index = _candidates(least, w, ((position + xp.arange(each, dtype=x.dtype)[:, None]) / each).ravel())
            rough = matmul(left[index], right)
            rough = np.minimum(least, rough, out=rough) if xp.on_host else xp.minimum(least, rough)  # type: ignore
            best = trials * xp.arange(each) + xp.argmin(matvec(rough, w).reshape(each, trials), axis=1)
            chosen = x[index[best]]
            # Rounding in the products matters only where a distance is small beside the row's size.
            rough, is_close = xp.min(rough[best], axis=0), 1024 * eps(x.dtype) * right[-1]
            return _exact_where(rough < is_close, rough, least, x, chosen), chosen

        rounds = ladder.padded(positions, k + -k % each).reshape(-1, each, trials)
        return scan(add, xp.full_like(w, np.inf), rounds)[1].reshape(-1, x.shape[1])[:k]


def _exact_where(is_close: Array, rough: Array, least: Array, x: Array, chosen: Array) -> Array:
    """`rough`, or where it `is_close`, the least of `least` and the squared distances of `x` from the `chosen` rows."""

    def exact(x: Array, least: Array) -> Array:
        return scan(lambda least, row: (xp.minimum(least, squared_norms(x - row)), None), least, chosen)[0]

    if not xp.on_host:
        return xp.where(is_close, exact(x, least), rough)
    index = np.flatnonzero(is_close & (least > 0))
    return set_at(np.where(least > 0, rough, 0), index, exact(x[index], least[index]))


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
