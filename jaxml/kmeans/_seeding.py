"""Where the restarts start."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import at_index, for_each, scan, stop_gradient, when
from jaxml._core.backend.linalg import differences, eps, matmul, matvec, safe_divide, squared_norms
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.nearest import squared_differences
from jaxml._core.backend.programs import compiled
from jaxml._core.rows import ladder
from jaxml._core.rows.sampling import draw, fold_in, uniform
from jaxml.kmeans._points import Points, projected

ROUNDS = 128
_FEW_NUMBERS = 2**14  # in a pool whose distances are all taken from differences


@compiled
def centre(points: Points) -> Float[Array, "n"]:
    rows = stop_gradient(points.rows)
    return rows.sum(projected, _total, points.cosine, (), blas=True) / rows.weight


def _total(x: Array, w: Array) -> Array:
    return matmul(w, x)


@compiled
def coreset(points: Points, size: int, key: Array) -> Points:
    """A weighted sample of dense rows. Half of it favours far rows, so that a small distant cluster is in it (the
    lightweight coreset of Bachem, Lucic and Krause, 2018)."""
    if (rows := points.rows).m <= size:
        return points
    far = rows.w * points.distances_to(points.centre)  # type: ignore[arg-type]
    return dataclasses.replace(
        points, rows=rows.sample(size, rows.w / rows.weight + safe_divide(far, xp.sum(far)), key)
    )


@compiled
def seeds(
    points: Points, key: Array, k: int, restarts: int, init: str, rounds: int = ROUNDS
) -> Float[Array, "restarts k n"]:
    points = stop_gradient(points)
    if init == "random":

        def rows(key: Array) -> Array:
            return points.project(points.rows.sample(k, key=key).whole()[0])

        return for_each(rows, fold_in(key, xp.arange(restarts)))
    trials = 2 + int(math.log(k)) if k <= 2 * rounds else 3
    positions = uniform(fold_in(key, 1), (restarts, k, trials), points.rows.dtype)
    positions = xp.where(xp.arange(k)[:, None] < -(-k // rounds), positions[..., :1], positions)  # the first: once
    if points.rows.is_sparse:  # a sample of them would be dense
        return for_each(functools.partial(_greedy_of_sparse, points), positions)

    # k-means++ passes over its rows k times, so it gets a sample.
    pool = coreset(points, max(4096, min(64 * k, 8192), 8 * k), fold_in(key, 0)).rows
    x, w = pool.whole()
    greedy = functools.partial(_Pool.of(points.project(x), w, points.centre).greedy, rounds)
    return for_each(greedy, positions, at_once=min(restarts, 16 if k <= rounds else 1))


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

    def greedy(self, rounds: int, positions: Float[Array, "k trials"]) -> Float[Array, "k n"]:
        """Greedy k-means++: draw a few rows by their squared distance, and keep the one that lowers the cost most.

        Past `rounds` clusters, each round chooses several in that way.
        """
        (x, w, left, right), (k, trials) = self, positions.shape
        each, is_exact = -(-k // rounds), x.size <= _FEW_NUMBERS

        def add(least: Array, position: Array) -> tuple[Array, Array]:
            # Each draws from a stratum of its own, so that two seldom choose the same row.
            index = _candidates(least, w, ((position + xp.arange(each, dtype=x.dtype)[:, None]) / each).ravel())
            rough = squared_differences(x[index], x) if is_exact else matmul(left[index], right)
            costs = (matvec if is_exact else matmul)(xp.minimum(least, rough), w).reshape(each, trials)
            best = trials * xp.arange(each) + xp.argmin(costs, axis=1)
            chosen = x[index[best]]
            nearest = xp.min(rough[best], axis=0) if is_exact else self._distances(chosen, rough[best], least)
            return xp.minimum(least, nearest), chosen

        draws = ladder.padded(positions, k + -k % each).reshape(-1, each, trials)
        return scan(add, xp.full_like(w, np.inf), draws)[1].reshape(-1, x.shape[1])[:k]

    def _distances(self, chosen: Array, rough: Float[Array, "each m"], least: Array) -> Float[Array, "m"]:
        """From the nearest of the `chosen` rows. Rounding in the `rough` ones matters only where they are small beside
        the row's size. Mostly those are just the chosen rows themselves."""

        def exact() -> Array:
            d = self.x - chosen if len(chosen) == 1 else differences(self.x, chosen, xp.argmin(rough, axis=0))
            return squared_norms(d)

        nearest = xp.min(rough, axis=0)
        is_close = nearest < 64 * eps(nearest.dtype) * self.right[-1]
        return when(xp.sum(is_close & (least > 0)) > len(chosen), exact, xp.where(is_close, 0, nearest))


def _greedy_of_sparse(points: Points, positions: Float[Array, "k trials"]) -> Float[Array, "k n"]:
    given, w = points.rows.sum(lambda *block: block)  # they are one block
    X: Any = points.project(given)

    def add(least: Array, position: Array) -> tuple[Array, Array]:
        rows = X[_candidates(least, w, position)]
        each = xp.minimum(least, X.squared_distances(rows))
        return at_index((each, rows), xp.argmin(matvec(each, w)))

    return scan(add, xp.full_like(w, np.inf), positions)[1]


def _candidates(least: Array, w: Array, position: Array) -> Array:
    """Before the first seed, and once every row is one, they are drawn by weight."""
    tiny = 1e6 * float(np.finfo(w.dtype).tiny)
    return draw(w * xp.where(least < np.inf, least + tiny, 1), position)[0]
