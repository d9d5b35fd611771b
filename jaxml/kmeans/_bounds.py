"""The pass of a Lloyd step. With many clusters, it skips the rows whose nearest centroid cannot have changed.

Each row keeps a lower bound on its distance from all the centroids but its own (Hamerly, 2010). When they move, the
bound falls by as much, and the row is searched again only if its own centroid is no longer within it. The centroids
that moved most would loosen every bound, so their distances are computed instead. The assignments are plain Lloyd's.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxml._core.backend import platform
from jaxml._core.backend.control import any_lane, at_index, vmap_where, while_loop
from jaxml._core.backend.linalg import Operator, eps, set_at, squared_norms, take, top_k
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.nearest import Search, least_distance_excluding, two_nearest_again
from jaxml.kmeans._points import Assignment, Points, SufficientStats, assigned, projected, summed

_FEWEST_CLUSTERS = 48  # below which a search costs little beside the sums
# Bounds pay from `m·k` of this many times `min(n, 8)`: the more columns, the fewer rows they skip.
_FEWEST_DISTANCES = 2**19
_PROBES = 512  # rows from which the work of a step is estimated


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
    """The centroids that moved most, how many chunks of those have their distances computed, and the farthest that any
    other has moved. `places` has each centroid's place among the `movers`, or -1."""

    movers: Int[Array, "chunks size"]
    places: Int[Array, "k"]
    count: Array  # type: ignore[assignment]
    rest: Array


def before_any_pass(points: Points, centroids: Array) -> Measured | None:
    """For `centroids [k, n]`, or a batch of one: bounds that rule out nothing, or `None` if they would not pay. The
    lanes of a larger batch gain more from sharing one product."""
    rows, (*lanes, k, n) = points.rows, centroids.shape
    is_costly = k >= max(_FEWEST_CLUSTERS, n / 2) and rows.m * k >= _FEWEST_DISTANCES * min(n, 8)
    if rows.is_sparse or rows.is_in_parts or math.prod(lanes) > 1 or points.is_rough or not is_costly:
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
    given = search, _moves(centroids, active, last.bounds, last.gaps, resets)
    rows = rows.with_vectors(last.bounds.labels, last.bounds.second, rows.w)
    sizes = {"width": k // 4 + rows.n, "at_least": _block_rows(k, rows.n)}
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


def _moves(centroids: Array, active: Array, last: Bounds, gaps: Array, resets: Array) -> _Moves:
    k = len(active)
    size = max(platform.power_of_two(k // 16), min(k // 4, 128))  # of a chunk, which is long enough for a product
    drifts = xp.sqrt(squared_norms(centroids - last.centroids)) * (1 + 8 * eps(centroids.dtype))
    drifts = xp.where(last.active & ~xp.asarray(resets), drifts, np.inf)
    largest, movers = top_k(xp.where(active, drifts, 0), k // (2 * size) * size + 1)
    places = set_at(xp.full(k, -1, np.int32), movers[:-1], xp.arange(len(movers) - 1, dtype=np.int32))

    # Take as many movers as leave the fewest distances to compute: theirs, and those of the rows that stay unsettled.
    rests, probes = largest[::size], slice(None, None, len(gaps) // _PROBES + 1)
    room = xp.sqrt(last.second[probes]) - xp.sqrt(gaps[probes])
    count = xp.argmin(xp.mean(room <= rests[:, None], axis=1) + np.arange(len(rests), dtype=np.float32) * size / k)
    return _Moves(movers[:-1].reshape(-1, size), places, count.astype(np.int32), rests[count])


def _block_rows(k: int, n: int) -> int:
    """Long, since the unsettled rows of each block are searched in chunks, of which the last is partly empty."""
    return 2 * platform.block_rows(k // 64 + n // 4 + 1)


def _within_bounds(search: Search, moves: _Moves, x: Array, *vectors: Array) -> tuple[SufficientStats, Assignment]:
    (labels, second, w), each = vectors, moves.movers.shape[1]

    def with_movers(state: tuple[Any, Array]) -> tuple[Any, Array]:
        done, second = state
        movers, own = moves.movers[done], take(moves.places, labels) - done * each
        among = Search(take(search.points, movers), take(search.mask, movers), search.centre)
        return done + 1, xp.minimum(second, least_distance_excluding(among, x, xp.where(own < each, own, -1)))

    second = xp.where(moves.rest < np.inf, xp.maximum(xp.sqrt(second) - moves.rest, 0) ** 2, 0)
    second = while_loop(lambda state: any_lane(state[0] < moves.count), with_movers, (np.int32(0), second))[1]
    labels, second = two_nearest_again(search, x, (labels, second), w > 0)
    return summed(search.points, labels, second, x, w)
