"""Lloyd's passes over a long table on a CPU, skipping the rows whose nearest centroid cannot have changed.

Each row keeps an upper bound on its distance from its own centroid, and a lower bound on its distance from all the
others (Hamerly, 2010). When centroids move, the bounds loosen by as much, and only rows whose bounds cross are searched
again. The few centroids that moved most would loosen every bound, so their distances are computed instead. The sums of
each cluster are updated for the rows that changed. The assignments are those of plain Lloyd.
"""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy

from jaxml._core.backend import platform
from jaxml._core.backend.control import stacked
from jaxml._core.backend.linalg import eps, segment_sum
from jaxml._core.rows.blocks import Blocks
from jaxml._core.threads import in_threads
from jaxml.kmeans._points import Points, SufficientStats

_SAMPLE = 512  # rows, from which the work of a pass is estimated
_WORTH_THREADS = 1e6  # nanoseconds
_LONG_ROW = 512  # distances, from which `argmin` along a row is as quick as `min` down the columns


@jax.tree_util.register_static
class Tracker:
    """The rows, centred and with a column of ones, and an `_Assignment` of them for each restart, or `lane`."""

    def __init__(self, points: Points) -> None:
        rows: Any = points.rows
        self.points, self.w, self.lanes = points, rows.w, {}  # type: ignore[var-annotated]
        self.centre = np.asarray(points.project(rows.typical_row()))
        self.table, self.norms = np.ones((rows.m, rows.n + 1), rows.dtype), np.empty(rows.m, rows.dtype)

        def fill(span: slice) -> None:
            x = np.subtract(self.exact(np.arange(span.start, span.stop)), self.centre, out=self.table[span, :-1])
            self.norms[span] = np.einsum("ij,ij->i", x, x)

        in_threads(fill, _slices(rows.m, self.block_rows(rows.n)), with_numpy=True)

    @classmethod
    def if_quicker(cls, points: Points, restarts: int) -> "Tracker | None":
        rows, device = points.rows, platform.current()
        suits = isinstance(rows, Blocks) and not (rows.is_small or rows.is_in_parts) and device.shares_memory
        return cls(points) if suits and 24 * restarts * rows.m <= device.lanes else None

    def exact(self, index: np.ndarray) -> Any:
        return self.points.project(self.points.rows.take(index)[0])  # type: ignore[arg-type]

    def block_rows(self, k: int) -> int:
        return max(2 * platform.current().tile // (k + self.table.shape[1] // 4 + 8), 256)

    def stats(self, lanes: Any, centroids: Any, active: Any) -> SufficientStats:
        """As `Points.stats`, for one lane or a batch of them."""
        if np.ndim(lanes):
            return stacked([self.stats(lane, own, active) for lane, own in zip(lanes, centroids, strict=True)])
        if not np.isfinite(centroids).all():
            return self.points.stats(centroids, active)
        sums: Any = self._moved(int(lanes), centroids, active, everywhere=False).sums.astype(centroids.dtype)
        return SufficientStats(sums[:, -2], sums[:, :-2], sums[:, -1])

    def losses(self, lane: int, centroids: Any, active: Any) -> Any:
        """What each cluster's rows would add to the cost at their second nearest centroids."""
        own = self._moved(lane, centroids, active, everywhere=True)
        return np.bincount(own.labels, self.w * (own.lower**2 - own.upper**2), len(centroids)).astype(centroids.dtype)

    def _moved(self, lane: int, centroids: Any, active: Any, everywhere: bool) -> "_Assignment":
        if lane not in self.lanes or len(self.lanes[lane].centroids) != len(centroids):
            self.lanes[lane] = _Assignment(self, len(centroids))
        self.lanes[lane].move_to(np.array(centroids), np.array(active), everywhere)
        return self.lanes[lane]


class _Panel(NamedTuple):
    """The `chosen` centroids. `products @ tableᵀ` gives their squared distances from the rows, less the rows' norms.
    `places` has each centroid's place among them, or else their number."""

    chosen: np.ndarray
    products: np.ndarray
    places: np.ndarray


class _Plan(NamedTuple):
    """One pass.

    Attributes:
        all: the centroids in use.
        movers: those whose distances are computed for every row.
        drifts: how far each centroid has moved; infinite if it has come into use or gone out of it.
        rest: the farthest that any but the movers has moved. If it is infinite, every row is searched.
    """

    all: _Panel
    movers: _Panel | None
    drifts: np.ndarray
    rest: float
    nanoseconds: float


class _Assignment:
    """Each row's label and bounds. A row of `sums` is a cluster's `Σ w·d`, `Σ w` and `Σ w·‖d‖²`, for `d = x - c`."""

    def __init__(self, tracker: Tracker, k: int) -> None:
        m, n, dtype = len(tracker.w), len(tracker.centre), tracker.table.dtype
        self.tracker, self.centroids, self.active = tracker, np.zeros((k, n), dtype), np.zeros(k, bool)
        self.labels, self.upper, self.lower = np.zeros(m, np.intp), np.zeros(m, dtype), np.zeros(m, dtype)
        self.sums, self.peaks, self.is_new = np.zeros((k, n + 2)), np.zeros((k, 2)), True
        # The rounding of a squared distance, as a share of it and of the row's squared norm.
        self.rounding = dtype.type(eps(dtype) * (8 + math.sqrt(n)))

    def move_to(self, centroids: np.ndarray, active: np.ndarray, everywhere: bool) -> None:
        moves = centroids.astype(np.float64) - self.centroids
        squares, (residuals, counts) = np.einsum("ij,ij->i", moves, moves), (self.sums[:, :-2], self.sums[:, -2])
        self.sums[:, -1] += counts * squares - 2 * np.einsum("ij,ij->i", moves, residuals)
        residuals -= counts[:, None] * moves
        drifts = np.where(active == self.active, np.sqrt(squares), np.inf).astype(centroids.dtype)
        self.centroids, self.active, self.peaks = centroids, active, np.maximum(self.peaks, self.sums[:, -2:])

        plan, m = self._plan(drifts, everywhere), len(self.labels)
        size = -(-m // (platform.cores() if plan.nanoseconds > _WORTH_THREADS else 1))
        self.sums += sum(in_threads(lambda span: self._pass(plan, span), _slices(m, size), with_numpy=True))
        self.is_new = False

        # A sum that was once far larger has lost digits, and an empty cluster must have exactly 0.
        self.peaks = np.maximum(self.peaks, self.sums[:, -2:])
        stale: Any = (self.sums[:, -2:] < self.peaks / 8).any(axis=1)
        if stale.any():
            self.sums[stale] = self._sums_of(np.flatnonzero(stale[self.labels]))[stale]
            self.peaks[stale] = self.sums[stale, -2:]

    def _plan(self, drifts: np.ndarray, everywhere: bool) -> _Plan:
        """Take as many movers as leave the least work, going by a sample of the rows and by times from one CPU."""
        live, (m, width) = np.flatnonzero(self.active), self.tracker.table.shape
        order, few = live[np.argsort(-drifts[live])], slice(None, None, -(-m // _SAMPLE))
        counts = np.array([0, *(2**j for j in range((len(live) // 2).bit_length()))])
        rests = drifts[order[counts]]
        margins = np.sort(self.lower[few] - self.upper[few] - drifts[self.labels[few]])
        each, read = width / 36 + 0.25, width / 3 + 15
        to_search = len(live) * each + read
        shares = np.searchsorted(margins, rests, "right") / len(margins)
        work = (counts > 0) * (counts * each + read) + shares * (to_search + read)
        best = np.argmin(work)
        if everywhere or work[best] > to_search:
            return _Plan(self._panel(live), None, drifts, np.inf, m * to_search)
        movers = self._panel(order[: counts[best]]) if best else None
        return _Plan(self._panel(live), movers, drifts, rests[best], m * (work[best] + 3))

    def _panel(self, chosen: np.ndarray) -> _Panel:
        c, places = self.centroids[chosen] - self.tracker.centre, np.full(len(self.centroids), len(chosen))
        places[chosen] = np.arange(len(chosen))
        return _Panel(chosen, np.column_stack([-2 * c, np.einsum("ij,ij->i", c, c)]), places)

    def _pass(self, plan: _Plan, span: slice) -> np.ndarray:
        """Returns the change in `sums`."""
        upper, lower, index = self.upper[span], self.lower[span], span
        if plan.rest < np.inf:
            upper += plan.drifts.take(self.labels[span])
            lower -= plan.rest
            if plan.movers is not None:
                own, other, _ = self._measure(plan.movers, span, reassign=False)
                np.minimum(upper, self._bound(own, span, 1), out=upper)
                np.minimum(lower, self._bound(other, span, -1), out=lower)
            index = span.start + np.flatnonzero(upper >= lower)
            if not len(index):
                return np.zeros_like(self.sums)
        if len(plan.all.chosen) >= _LONG_ROW:
            own, other, labels = self._search(plan.all, index)
        else:
            own, other, labels = self._measure(plan.all, index, reassign=True)
        upper, lower = self._bound(own, index, 1), self._bound(other, index, -1)
        for close in _pieces(np.flatnonzero(upper >= lower), self.tracker.block_rows(len(plan.all.chosen))):
            exact = _squared_distances(self.tracker.exact(_at(index, close)), self.centroids[plan.all.chosen])
            nearest, *both = _two_least(exact)
            labels[close], (upper[close], lower[close]) = plan.all.chosen[nearest], np.sqrt(both)
        before: Any = self.labels[index]
        changed = np.flatnonzero((before != labels) | self.is_new)
        before = None if self.is_new else before[changed]
        self.labels[index], self.upper[index], self.lower[index] = labels, upper, lower
        return self._sums_of(_at(index, changed), before)

    def _search(self, panel: _Panel, index: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The results of `_measure` with `reassign`, from a row of distances for each row of the table."""
        table, right, count = self.tracker.table, np.ascontiguousarray(panel.products.T), len(self.labels[index])
        size = max(2 * platform.current().tile // len(panel.chosen), 64)
        found = (_two_least(table[_at(index, part)] @ right) for part in _slices(count, size))
        nearest, own, other = map(np.concatenate, zip(*found, strict=True))
        return own, other, panel.chosen[nearest]

    def _measure(self, panel: _Panel, index: Any, reassign: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For the rows at `index`: the product with their own centroid, which is infinite if that is not in `panel`,
        the least with any other, and their labels. With `reassign`, their own is the nearest."""
        table, k, labels = self.tracker.table, len(panel.chosen), np.array(self.labels[index])
        own, other, places = (
            np.empty(len(labels), table.dtype),
            np.empty(len(labels), table.dtype),
            panel.places[labels],
        )
        size = min(self.tracker.block_rows(k), len(labels))
        buffer, columns = np.empty((k + 1) * size, table.dtype), np.arange(size)
        for part in _slices(len(labels), size):
            rows, count = _at(index, part), part.stop - part.start
            d = buffer[: (k + 1) * count].reshape(k + 1, count)  # a row for each centroid, so minima are vector code
            np.matmul(panel.products, (table[rows] if isinstance(rows, slice) else table.take(rows, 0)).T, out=d[:k])
            d[k], cells = np.inf, places[part] * count + columns[:count]
            own[part] = buffer[cells]
            buffer[cells] = np.inf
            d.min(axis=0, out=other[part])
            if reassign and len(lost := np.flatnonzero(other[part] < own[part])):
                is_many = 4 * len(lost) > count
                rest, first = (d, other[part]) if is_many else (d.take(lost, axis=1), other[part][lost])
                nearest, second = (a[lost] if is_many else a for a in _place_and_next(rest[:k], first))
                lost += part.start
                labels[lost] = panel.chosen.take(nearest)
                own[lost], other[lost] = other[lost], np.minimum(second, own[lost])
        return own, other, labels

    def _bound(self, product: np.ndarray, index: Any, side: int) -> np.ndarray:
        """A distance that is surely above the true one (`side` 1), or below it (-1). It overwrites `product`."""
        product *= 1 + side * self.rounding
        product += self.tracker.norms[index] * (1 + 2 * side * self.rounding)
        return np.sqrt(np.maximum(product, 0, out=product), out=product)

    def _sums_of(self, index: np.ndarray, before: np.ndarray | None = None) -> np.ndarray:
        """The `sums` of these rows, less what they added to the clusters that they were in `before`."""
        total, k = np.zeros_like(self.sums), len(self.centroids)
        for span in _slices(len(index), self.tracker.block_rows(len(self.tracker.centre))):
            x, w = self.tracker.exact(index[span]), self.tracker.w.take(index[span])
            for labels, weights in (self.labels.take(index[span]), w), (None if before is None else before[span], -w):
                if labels is not None:
                    d = x - self.centroids.take(labels, 0)
                    total[:, :-2] += _by_label(d, labels, weights, k)
                    total[:, -2] += np.bincount(labels, weights, k)
                    total[:, -1] += np.bincount(labels, weights * np.einsum("ij,ij->i", d, d), k)
        return total


def _two_least(d: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The place of each row's least entry, that entry, and the next. NumPy's `argmin` is quicker than its `min`."""
    nearest, starts = d.argmin(axis=1), np.arange(0, d.size, d.shape[1])
    cells = starts + nearest
    first = d.take(cells)
    d.put(cells, np.inf)
    return nearest, first, d.take(starts + d.argmin(axis=1))


def _place_and_next(d: np.ndarray, least: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The place of each column's `least` entry, and its next least. Down columns, `argmin` is scalar code."""
    places = np.arange(len(d), dtype=np.min_scalar_type(len(d)))
    nearest = ((d == least) * places[:, None]).max(axis=0).astype(np.intp)
    d.put(nearest * d.shape[1] + np.arange(d.shape[1]), np.inf)
    return nearest, d.min(axis=0)


def _squared_distances(x: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """From differences, which settle what the rounding of products leaves open."""
    pieces = _pieces(x, max(platform.current().tile // centroids.size, 1))
    return np.concatenate(
        [np.square(rows[:, None] - centroids, dtype=np.float64) @ np.ones(x.shape[1]) for rows in pieces]
    )


def _by_label(d: np.ndarray, labels: np.ndarray, w: np.ndarray, k: int) -> Any:
    if d.size < 2**14:
        return segment_sum(np.multiply(d, w[:, None], dtype=np.float64), labels, k)
    return scipy.sparse.csc_array((w, labels, np.arange(len(w) + 1)), (k, len(w))) @ d


def _at(index: Any, part: Any) -> Any:
    """`index[part]`, where either may be a slice."""
    if not isinstance(index, slice):
        return index[part]
    return slice(index.start + part.start, index.start + part.stop) if isinstance(part, slice) else index.start + part


def _slices(count: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def _pieces(array: np.ndarray, size: int) -> list[Any]:
    return [array[start : start + size] for start in range(0, len(array), size)]
