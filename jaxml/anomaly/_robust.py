"""A Gaussian that outliers cannot move: the minimum covariance determinant (Rousseeuw and Van Driessen, 1999).

A concentration step fits a Gaussian to the half of the rows that the last one found nearest, and never raises its
determinant. Many starts take a few steps on a sample, and the best goes on with all the rows.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import (
    at_index,
    for_each,
    placeholder,
    pytree,
    repeat,
    static,
    stop_gradient,
    vmap,
    when,
)
from jaxml._core.backend.factors import eigh, with_ridge
from jaxml._core.backend.linalg import diagonal, eps, matmul, row_products, safe_divide, segment_sum
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled, kernel
from jaxml._core.backend.quantiles import lowest_share, weighted_quantile
from jaxml._core.info import Info
from jaxml._core.math import covariance, density, moments
from jaxml._core.math.density import Normals
from jaxml._core.rows.rows import Rows
from jaxml._core.rows.sampling import draw, fold_in, uniform
from jaxml._core.solve import driver
from jaxml._core.solve.driver import Iterate, StepContext
from jaxml._core.solve.status import Status, first_status
from jaxml.gaussian import _fitting, _objective

_STARTS = 64
_EARLY_STEPS = 6
_KEPT = 0.975


class _Fit(NamedTuple):
    normal: Normals
    factors: Array
    cost: Array  # half the log determinant, plus a constant
    constant: Array  # which columns have one value in the rows that were kept


def _fitted(rows: Rows, form: str, floor: Float[Array, "n"], amend: Callable[[Array], Array] = lambda cov: cov) -> _Fit:
    """The Gaussian of `rows`, a constant column getting the variance `floor`."""
    normal = moments.estimate(rows, 1, form)
    constant = density.variances(normal.cov) == 0
    cov = amend(density.with_variances(normal.cov, xp.where(constant, floor, 0)))
    factors, ridge = density.factorise(cov)
    normal = normal._replace(cov=cov if form == "diag" else with_ridge(cov, ridge))
    return _Fit(normal, factors, -density.log_peak(factors)[0], constant)


def _widened(cov: Array, rows: Rows, form: str) -> Array:
    """`cov [1, ...]`, with the variance of all `rows` along directions in which it has none. The kept rows may lack one
    of a set of one-hot columns, whose rows would otherwise score as more anomalous than any true anomaly."""
    if form == "diag":
        return cov
    fixed = stop_gradient(cov[0])
    spreads = xp.sqrt(diagonal(fixed))
    values, axes = eigh(fixed / spreads / spreads[:, None])
    null = axes * (values <= 32 * eps(cov.dtype) * rows.n**0.5)[:, None]

    def variance() -> Array:
        onto = matmul(null.T * spreads[:, None], null / spreads)
        return row_products(matmul(onto, moments.estimate(stop_gradient(rows), 1, form).cov[0]), onto)

    return cov + when(xp.any(null != 0), variance, xp.zeros_like(fixed))


def _overall_variances(rows: Rows) -> Float[Array, "n"]:
    return covariance.floored(moments.estimate(rows, 1, "diag"))[0][0]


def _share(rows: Rows) -> Array:
    """`(m + n + 1) / 2m`, the share of the rows to keep that tolerates the most outliers."""
    return xp.minimum((1 + (rows.n + 1) / xp.maximum(rows.weight, xp.sum(rows.w > 0, dtype=rows.dtype))) / 2, 1)


def _nearest(rows: Rows, fit: _Fit, share: Array) -> Float[Array, "m"]:
    """The weights that keep the `share` of the rows that is nearest under `fit`."""
    return lowest_share(density.distances(rows, fit.normal.means[0], fit.factors[0]), rows.w, share)


def _best_start(x: Array, w: Array, key: Array, share: Array, floor: Array, form: str) -> _Fit:
    """Take a few steps on the rows of a sample from each of many starts."""
    pool = stop_gradient(Rows.of(x, w))

    def median(values: Float[Array, "m n"]) -> Float[Array, "n"]:
        return vmap(lambda column: weighted_quantile(column, w, pool.weight / 2))(values.T)

    def step(state: tuple[Array, _Fit]) -> tuple[Array, _Fit]:
        fit = _fitted(pool.weighted(state[0]), form, floor)
        return _nearest(pool, fit, share), fit

    def run(first: Float[Array, "m"]) -> _Fit:
        return repeat(_EARLY_STEPS, step, (first, placeholder(lambda: _fitted(pool, form, floor))))[1]

    # A few random rows are unlikely to be all clean in many columns. The rows nearest the medians are the
    # start for that case.
    gaps = abs(x - median(x))
    central = lowest_share(xp.sum(safe_divide(gaps, median(gaps)) ** 2, axis=1), w, share)
    drawn, _ = draw(w, uniform(key, (_STARTS - 1, x.shape[1] + 1), x.dtype))
    firsts = vmap(lambda index: segment_sum(xp.ones(len(index), w.dtype), index, len(w)))(drawn)
    fits = for_each(run, xp.concatenate([central[None], firsts]), 2 ** min(6, max(0, 22 - x.size.bit_length())))
    return at_index(fits, xp.argmin(xp.nan_to_num(fits.cost, nan=np.inf)))


@pytree
class _Concentration:
    """Concentration steps on all the rows. Converged means that the kept rows no longer change."""

    rows: Rows
    key: Array
    form: str = static()

    def start(self) -> tuple[_Fit, tuple[Array, Array]]:
        rows, size = self.rows, max(1500, 10 * self.rows.n)
        share, floor = _share(rows), 1e-6 * _overall_variances(rows)
        given: Any = *rows.sample(size, key=fold_in(self.key, 0)).whole(), fold_in(self.key, 1), share, floor, self.form
        return kernel(_best_start, work=_STARTS * _EARLY_STEPS * 4 * given[0].size)(*given), (share, floor)

    def step(self, at: Iterate, context: StepContext) -> Iterate:
        share, floor = at.state
        fit = _fitted(self.rows.weighted(_nearest(self.rows, at.params, share)), self.form, floor)
        # The determinant falls whenever the kept rows change.
        return Iterate(fit, fit.cost, first_status((fit.cost >= at.cost - context.tol**2, Status.CONVERGED)), at.state)


def solve(rows: Rows, key: Array, form: str, budget: driver.Budget, progress: bool | None) -> tuple[Any, ...]:
    """The outcome, the mean, the covariance and its factor."""
    rows = rows.for_many_passes(rows.n)
    return _reweighted(rows, *driver.solve(_Concentration(rows, key, form), budget.given(rows.valid), progress), form)


@compiled
def _reweighted(rows: Rows, raw: _Fit, info: Info, form: str) -> tuple[Info, Array, Array, Array]:
    """The Gaussian of all the rows that `raw` finds ordinary, scaled to be right for Gaussian data. The choice of rows
    is held fixed under `grad`."""
    n, fixed, variances = rows.n, stop_gradient(rows), _overall_variances(rows)
    # A column that is constant in the central half, such as a rare flag, has only its overall variance to go by.
    cov = density.with_variances(raw.normal.cov, xp.where(raw.constant, stop_gradient(variances), 0))
    distances = density.distances(fixed, raw.normal.means[0], density.factorise(_widened(cov, rows, form))[0][0])
    median = weighted_quantile(distances, fixed.w, fixed.weight / 2)
    limit = float(scipy.special.chdtri(n, 1 - _KEPT))
    ordinary = distances <= limit * xp.maximum(median / float(scipy.special.chdtri(n, 0.5)), 1)
    kept = rows.weighted(xp.where(ordinary, rows.w, 0))

    def widened() -> tuple[Normals, Array, Array]:
        normal, factors, *_ = _fitted(kept, form, variances, lambda cov: _widened(cov, rows, form))
        return normal, factors, _objective.cost_of_rows(kept, normal, factors)

    plain = _fitting.maximum_likelihood(kept, xp.zeros((), rows.dtype), 1, form, None)
    degenerate = plain.singular | xp.any(plain.constant)
    normal, factors, cost = when(degenerate, widened, (plain.params, plain.factors, plain.info.cost))
    scale = _KEPT / float(scipy.special.chdtr(n + 2, limit))
    mean, cov, factor, cost = driver.nan_if_invalid(
        info, (normal.means[0], scale * normal.cov[0], factors[0] / scale**0.5, cost)
    )
    return info._ended(cost), mean, cov, factor
