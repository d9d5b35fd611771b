"""The pass of a Lloyd step. With many clusters, it skips the rows whose nearest centroid cannot have changed.

Each row keeps its distance from its own centroid, and a lower bound on that from all the others (Hamerly, 2010). When
centroids move, both loosen by as much, and only rows for which they cross are searched again. The few centroids that
moved most would loosen every bound, so their distances are computed instead. The assignments are those of plain Lloyd.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxml._core.backend import platform
from jaxml._core.backend.control import at_index, vmap_where, when
from jaxml._core.backend.linalg import Operator, eps, set_at, squared_norms, take, top_k
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.nearest import Search, least_distance_excluding, two_nearest
from jaxml._core.backend.subsets import Subset
from jaxml.kmeans._points import Assignment, Points, SufficientStats, assigned, projected, summed

_FEWEST_CLUSTERS, _FEWEST_DISTANCES = 48, 2**19  # below which a search costs little beside the sums
_CENTROIDS_PER_MOVER = 4  # for so many centroids, one has its distances computed and not bounded


class Bounds(NamedTuple):
    """At these centroids: each row's cluster, and a lower bound on its squared distance from any other centroid."""

    centroids: Float[Array, "k n"]
    active: Bool[Array, "k"]
    labels: Int[Array, "m"]
    second: Float[Array, "m"]


class Measured(NamedTuple):
    """What a pass finds. `gaps` are the rows' squared distances from their centroids."""

    stats: SufficientStats
    gaps: Float[Array, "m"]
    bounds: Bounds | None


class _Moves(NamedTuple):
    """How far each centroid has moved, those that moved most, and the farthest that any of the others has. `places`
    has each centroid's place among the `movers`, or -1."""

    drifts: Float[Array, "k"]
    movers: Int[Array, "few"]
    places: Int[Array, "k"]
    rest: Array


def before_any_pass(points: Points, centroids: Array) -> Measured | None:
    """For `centroids [k, n]`, or a batch of one: bounds that rule out nothing, or `None` if they would not pay. The
    lanes of a larger batch gain more from sharing one product."""
    rows, (*lanes, k, n) = points.rows, centroids.shape
    is_costly = k >= max(_FEWEST_CLUSTERS, n / 2) and rows.m * k >= _FEWEST_DISTANCES
    if rows.is_sparse or rows.is_in_parts or math.prod(lanes) > 1 or not is_costly:
        return None
    zeros = xp.zeros((*lanes, rows.m), rows.dtype)
    stats = SufficientStats(0 * centroids, xp.zeros((*lanes, k, 3), rows.dtype), zeros[..., 0])
    return Measured(stats, zeros, Bounds(centroids, xp.zeros((*lanes, k), bool), zeros.astype(np.int32), zeros))


def measure(points: Points, centroids: Array, active: Array, last: Measured | None, resets: Any = False) -> Measured:
    """One pass. The `removal_costs` may be too low, unless it `resets` the bounds and so searches every row."""
    rows, search, k = points.rows, points.search(centroids, active), len(active)
    if last is None or last.bounds is None:
        return Measured(
            *rows.sum_and_map(
                projected, _full_search, points.cosine, (search, None if resets is False else resets), **points.sizes(k)
            ),
            None,
        )
    given, sizes = (search, _moves(centroids, active, last.bounds, resets)), points.sizes(k // _CENTROIDS_PER_MOVER)
    rows = rows.with_vectors(last.gaps, last.bounds.labels, last.bounds.second, rows.w)
    stats, (labels, gaps, second) = rows.sum_and_map(projected, _within_bounds, points.cosine, given, **sizes)
    return Measured(stats, gaps, Bounds(centroids, active, labels, second))


def measure_each(points: Points, centroids: Array, active: Array, last: Measured | None, live: Array) -> Measured:
    """`measure`, for the `live` ones of a batch of `centroids`, which share the pass."""
    if len(centroids) == 1:
        return at_index(measure(points, centroids[0], active, at_index(last, 0)), None)
    points = dataclasses.replace(points, copies=len(centroids))
    given = points.search(centroids[0], active)._replace(points=centroids), live
    stats, gaps = points.rows.sum_and_map(
        projected, _full_search_of_each, points.cosine, given, **points.sizes(len(active))
    )
    return Measured(stats, gaps.T, None)


def _full_search(search: Search, resets: Any, x: Array, w: Array) -> tuple[SufficientStats, Array]:
    stats, found = assigned(search, x, w, False if resets is None else resets)
    return stats, found.first


def _full_search_of_each(search: Search, live: Array, x: Array, w: Array) -> tuple[SufficientStats, Array]:
    def of_lane(centroids: Array) -> tuple[SufficientStats, Array]:
        return _full_search(search._replace(points=centroids), None, x, w)

    # Sparse rows are one block, for which each lane holds every distance, so those take turns.
    stats, gaps = vmap_where(live, of_lane, search.points, one_by_one=isinstance(x, Operator))
    return stats, gaps.T


def _moves(centroids: Array, active: Array, last: Bounds, resets: Array) -> _Moves:
    drifts = xp.sqrt(squared_norms(centroids - last.centroids)) * (1 + 8 * eps(centroids.dtype))
    drifts = xp.where((active == last.active) & ~xp.asarray(resets), drifts, np.inf)
    largest, movers = top_k(xp.where(active, drifts, 0), len(active) // _CENTROIDS_PER_MOVER + 1)
    places = set_at(xp.full(len(active), -1, np.int32), movers[:-1], xp.arange(len(movers) - 1, dtype=np.int32))
    return _Moves(drifts, movers[:-1], places, largest[-1])


def _within_bounds(search: Search, moves: _Moves, x: Array, *vectors: Array) -> tuple[SufficientStats, Assignment]:
    first, labels, second, w = vectors
    movers = Search(take(search.points, moves.movers), take(search.mask, moves.movers), search.centre)
    second = xp.maximum(xp.sqrt(second) - moves.rest, 0) ** 2
    second = when(
        moves.rest < np.inf,
        lambda: xp.minimum(second, least_distance_excluding(movers, x, take(moves.places, labels))),
        second,
    )
    is_settled = (xp.sqrt(first) + take(moves.drifts, labels)) ** 2 * (1 + 32 * eps(w.dtype)) < second
    size = min(max(len(x) // 8, 256), platform.block_rows(len(search.mask)) * 2)
    labels, second = Subset.of(~is_settled).replace(
        size, lambda places: two_nearest(search, take(x, places)), (labels, second)
    )
    return summed(search.points, labels, second, x, w)
