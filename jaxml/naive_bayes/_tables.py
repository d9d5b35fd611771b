"""The mathematics of naive Bayes: what the rows add up to, and the estimates, cost and scores that follow."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import for_each, when
from jaxml._core.backend.linalg import (
    eps,
    exactly,
    long_segment_sum,
    nan_unless,
    row_products,
    safe_divide,
    segment_sum,
    squared_norms,
    take_or,
    zero_for_nan,
)
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import kernel
from jaxml._core.backend.sparse import entrywise, least_entry, row_sums
from jaxml._core.math import covariance, density, moments
from jaxml._core.math.density import Normals
from jaxml._core.math.moments import without_gaps
from jaxml._core.rows.rows import Rows, weight_by_label
from jaxml._core.saved import saved_as
from jaxml.naive_bayes._inputs import Layout


@saved_as("naive_bayes.Params")
class Params(NamedTuple):
    """Each table has a row per class and a column for each column of its kind, or is `None` if there are none.

    Attributes:
        means: of the Gaussian columns, as are `variances`.
        bernoulli: the probability that a column is above 0.
        multinomial: each column's share of the counts.
        categorical: for each column, a table with the probability of each of its categories; 0 if never seen.
    """

    priors: Float[Array, "K"]
    means: Any = None
    variances: Any = None
    bernoulli: Any = None
    multinomial: Any = None
    categorical: Any = None


class SufficientStats(NamedTuple):
    """Weighted sums by class, leaving out missing values. Categorical columns lie side by side."""

    counts: Any = None
    gaussian: Any = None  # the weight that has a value, the means, and the variances
    bernoulli: Any = None  # the weight above 0, and the rest
    multinomial: Any = None
    categorical: Any = None


def _on_and_off(x: Array) -> tuple[Array, Array]:
    return (x > 0).astype(x.dtype), (x <= 0).astype(x.dtype)


def _code(levels: Array, values: Array) -> Array:
    index = xp.searchsorted(levels, values)
    return xp.where(levels[xp.minimum(index, len(levels) - 1)] == values, index, -1)


def _places(layout: Layout, x: Array) -> Array:
    """The place of each categorical value in the joint table; one past its end if it is not a code."""
    x = layout.pick(x, "categorical")
    if not layout.coded:
        found = [
            _code(xp.asarray(levels.values, x.dtype), values) for levels, values in zip(layout.levels, x.T, strict=True)
        ]
        x = xp.stack(found, axis=1)
    known = (x >= 0) & (x < layout.sizes) & (x == xp.floor(x))
    return xp.where(known, x.astype(np.int32) + layout.starts, int(layout.sizes.sum()))


def _takes_entries_alone(rows: Rows, layout: Layout) -> bool:
    """Whether sparse rows can be summed without their zeros."""
    return rows.is_sparse and layout.kind in ("bernoulli", "multinomial")


def _marks(x: Any, test: Callable[[Array], Array]) -> Any:
    return entrywise(lambda a: test(a).astype(a.dtype), x)


def _stats_of_entries(layout: Layout, classes: int, x: Any, y: Array, w: Array) -> tuple[SufficientStats, Array]:
    """As `_stats`, for sparse rows of one kind."""
    if layout.kind == "multinomial":
        amounts = entrywise(zero_for_nan, x).by_label(y, w, classes)
        return SufficientStats(multinomial=amounts), when(
            least_entry(x) < 0, lambda: xp.sum(w * row_sums(_marks(x, lambda a: a < 0))), xp.zeros((), w.dtype)
        )

    def on_and_off(w: Array) -> tuple[Array, Array]:
        on, missing = (_marks(x, test).by_label(y, w, classes) for test in (lambda a: a > 0, xp.isnan))
        return on, weight_by_label(y, w, classes)[:, None] - on - missing

    # The weight that is off is a difference, which has no digits left unless its terms are exact.
    on, off = (xp.sum(parts, axis=0) for parts in exactly(on_and_off, w))
    return SufficientStats(bernoulli=(on, xp.where(off > 0, off, 0))), xp.zeros((), w.dtype)


def _scores_of_entries(x: Any, params: Params) -> Array:
    if params.multinomial is not None:
        amounts = entrywise(lambda a: xp.where(a < 0, np.nan, zero_for_nan(a)), x)
        return row_products(amounts, _log(params.multinomial))
    off = _log(1 - params.bernoulli)
    on = row_products(_marks(x, lambda a: a > 0), _log(params.bernoulli) - off)
    return xp.sum(off, axis=1) + on - row_products(_marks(x, xp.isnan), off)


@kernel
def _stats(layout: Layout, classes: int, x: Array, y: Array, w: Array) -> tuple[SufficientStats, Array]:
    """The sums of the discrete columns, and the weight of the rows that have a negative count."""
    found, amounts = SufficientStats(), zero_for_nan(layout.pick(x, "multinomial"))
    if layout.has("bernoulli"):
        sides = _on_and_off(layout.pick(x, "bernoulli"))
        found = found._replace(bernoulli=tuple(moments.class_sums(side, (y, w), classes) for side in sides))
    if layout.has("multinomial"):
        found = found._replace(multinomial=moments.class_sums(amounts, (y, w), classes))
    if layout.has("categorical"):
        size = int(layout.sizes.sum()) + 1
        cells = y[:, None] * size + _places(layout, x)
        table = long_segment_sum(xp.repeat(w, cells.shape[1]), cells.ravel(), classes * size)
        found = found._replace(categorical=table.reshape(classes, size)[:, :-1])
    return found, xp.sum(xp.where(xp.any(amounts < 0, axis=1), w, 0))


def sufficient_stats(rows: Rows, layout: Layout, classes: int) -> SufficientStats:
    found, negative = SufficientStats(), xp.zeros((), rows.dtype)
    if _takes_entries_alone(rows, layout):
        found, negative = rows.sum(_stats_of_entries, layout, classes)
    elif any(map(layout.has, ("bernoulli", "multinomial", "categorical"))):
        at_least = classes * (1 + int(layout.sizes.sum()) // rows.n)
        found, negative = rows.densified().sum(_stats, layout, classes, width=rows.n, at_least=at_least)
    if layout.has("gaussian"):
        gaps = moments.Gaps(None if layout.kind == "gaussian" else xp.asarray(layout.places("gaussian"), np.int32))
        shares, means, variances = moments.estimate(rows.densified(), classes, "diag", gaps=gaps)
        found = found._replace(gaussian=(shares * rows.weight, means, variances))
    return found._replace(counts=nan_unless(rows.valid & (negative == 0), moments.class_weights(rows, classes)))


def estimate(found: SufficientStats, layout: Layout, smoothing: Array) -> tuple[Params, Array | None]:
    """The minimum of the cost, and which Gaussian columns are constant. A class that never shows a value of some
    column gets the overall Gaussian, or even odds."""
    params, constant = Params(found.counts / xp.sum(found.counts)), None
    if found.gaussian is not None:
        normals = Normals(*found.gaussian)
        variances, constant = covariance.floored(normals)
        variances = xp.where((normals.priors > 0) | constant, variances, covariance.overall(normals)[1])
        params = params._replace(means=normals.means, variances=variances)

    def shares(counts: Array, possible: Any, total: Any) -> Array:
        counts = counts + smoothing * possible
        totals = total(counts)
        is_empty = ~(totals > 0)
        return when(
            is_empty,
            lambda: safe_divide(possible, total(possible + 0 * counts)) + 0 * counts,
            safe_divide(counts, totals),
        )

    if found.bernoulli is not None:
        on = shares(xp.stack(found.bernoulli), 1.0, lambda a: xp.sum(a, axis=0))[0]
        params = params._replace(bernoulli=xp.where((on == 1) & (smoothing > 0), 1 - eps(on.dtype) / 2, on))
    if found.multinomial is not None:
        params = params._replace(multinomial=shares(found.multinomial, 1.0, lambda a: xp.sum(a, axis=1, keepdims=True)))
    if found.categorical is not None:
        owner = np.repeat(np.arange(len(layout.sizes), dtype=np.int32), layout.sizes)

        def in_own_column(a: Array) -> Array:
            return segment_sum(a.T, owner, len(layout.sizes))[owner].T

        occurs = xp.any(found.categorical > 0, axis=0).astype(smoothing.dtype)
        params = params._replace(categorical=shares(found.categorical, occurs, in_own_column))
    return params, constant


def _log(p: Array) -> Array:
    """Finite at 0, so that a row that is impossible in every class still gets probabilities."""
    return xp.log(xp.maximum(p, 4 * np.finfo(p.dtype).tiny))


def _log_categories(table: Array) -> Array:
    """0 for a category that no class has, which then counts as missing."""
    return xp.where(xp.any(table > 0, axis=0), _log(table), 0)


def log_posterior(params: Params, found: SufficientStats, smoothing: Array) -> Array:
    """The log likelihood of the rows that gave `found`, plus the log of the smoothing prior."""
    total = xp.sum(found.counts * xp.where(found.counts == 0, 0, density.log_priors(params.priors)))
    if found.gaussian is not None:
        seen, means, variances = found.gaussian
        misfit = (variances + (means - params.means) ** 2) / params.variances
        total -= xp.sum(seen * (xp.log(2 * math.pi * params.variances) + misfit)) / 2
    if found.bernoulli is not None:
        on, off = found.bernoulli
        total += xp.sum((on + smoothing) * _log(params.bernoulli) + (off + smoothing) * _log(1 - params.bernoulli))
    if found.multinomial is not None:
        total += xp.sum((found.multinomial + smoothing) * _log(params.multinomial))
    if found.categorical is not None:
        total += xp.sum((found.categorical + smoothing) * _log_categories(params.categorical))
    return total


def scores(rows: Rows, model: tuple[Params, Array | None], layout: Layout) -> Float[Array, "m K"]:
    """`log p(x, y)` for each class. A Gaussian column that was constant is left out."""
    params, constant = model
    if _takes_entries_alone(rows, layout):
        return rows.map(lambda x, w: _scores_of_entries(x, params)) + density.log_priors(params.priors)
    logs = None if params.categorical is None else _log_categories(params.categorical).T
    width = len(params.priors) * (1 + len(layout.levels) + rows.n * layout.has("gaussian") // 4) + rows.n
    return rows.densified().map(_scores, layout, params, constant, logs, width=width)


@kernel
def _scores(layout: Layout, params: Params, constant: Array, logs: Array | None, x: Array, w: Array) -> Array:
    total = xp.zeros_like(x[:, :1]) + density.log_priors(params.priors)
    if params.means is not None:
        values, seen = without_gaps(layout.pick(x, "gaussian"))
        seen = xp.where(constant, 0, seen)

        def of_class(normal: tuple[Array, Array]) -> Array:
            return xp.minimum(squared_norms(seen * (values - normal[0]) * normal[1]), np.finfo(x.dtype).max / 4)

        distances = for_each(of_class, (params.means, 1 / xp.sqrt(params.variances))).T
        total -= (row_products(seen, xp.log(2 * math.pi * params.variances)) + distances) / 2
    if params.bernoulli is not None:
        on, off = _on_and_off(layout.pick(x, "bernoulli"))
        total += row_products(on, _log(params.bernoulli)) + row_products(off, _log(1 - params.bernoulli))
    if params.multinomial is not None:
        amounts = zero_for_nan(layout.pick(x, "multinomial"))
        total += row_products(xp.where(amounts < 0, np.nan, amounts), _log(params.multinomial))
    if logs is not None:
        total += xp.sum(take_or(logs, _places(layout, x), 0), axis=1)
    return total
