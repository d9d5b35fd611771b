"""A Gaussian that outliers cannot pull: the minimum covariance determinant (Rousseeuw and Van Driessen, 1999).

A concentration step fits a Gaussian to the half of the rows that the last one found nearest, and never raises its
determinant. Many starts take a few steps on a sample, and the best goes on with all the rows.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import scipy
from jax import Array, lax
from jaxtyping import Float

from jaxml._core.data.rows import Rows
from jaxml._core.data.sampling import draw
from jaxml._core.math.factors import eigh, with_ridge
from jaxml._core.math.linalg import diagonal, eps, matmul, row_products, safe_divide
from jaxml._core.math.quantiles import lowest_share, weighted_quantile
from jaxml._core.normal import density, moments, objective
from jaxml._core.normal.density import Normals
from jaxml._core.solve import driver
from jaxml._core.solve.driver import Iterate, StepContext
from jaxml._core.status import Info, Status, first_status
from jaxml._core.tracing import pytree, static, when, zeros_from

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
    cov = amend(density.with_variances(normal.cov, jnp.where(constant, floor, 0)))
    factors, ridge = density.factorise(cov)
    normal = normal._replace(cov=cov if form == "diag" else with_ridge(cov, ridge))
    return _Fit(normal, factors, -density.log_peak(factors)[0], constant)


def _widened(cov: Array, rows: Rows, form: str) -> Array:
    """`cov [1, ...]`, with the variance of all `rows` along directions in which it has none. The kept rows may lack one
    of a set of one-hot columns, whose rows would otherwise score as more anomalous than any true anomaly."""
    if form == "diag":
        return cov
    fixed = lax.stop_gradient(cov[0])
    spreads = jnp.sqrt(diagonal(fixed))
    values, axes = eigh(fixed / spreads / spreads[:, None])
    null = axes * (values <= 32 * eps(cov.dtype) * rows.n**0.5)[:, None]

    def variance() -> Array:
        onto = matmul(null.T * spreads[:, None], null / spreads)
        return row_products(matmul(onto, moments.estimate(rows.stop_gradient(), 1, form).cov[0]), onto)

    return cov + when(jnp.any(null != 0), variance, jnp.zeros_like(fixed))


def _distances(rows: Rows, mean: Array, factor: Array) -> Float[Array, "m"]:
    return rows.map(lambda x, w: density.mahalanobis(factor, x - mean), width=rows.n, at_least=factor.size // rows.n)


def _overall_variances(rows: Rows) -> Float[Array, "n"]:
    return moments.floored(moments.estimate(rows, 1, "diag"))[0][0]


def _share(rows: Rows) -> Array:
    """`(m + n + 1) / 2m`, the share of the rows to keep that tolerates the most outliers."""
    return jnp.minimum((1 + (rows.n + 1) / jnp.maximum(rows.weight, jnp.sum(rows.w > 0, dtype=rows.dtype))) / 2, 1)


@pytree
class Concentration:
    """Concentration steps on all the rows. Converged means that the kept rows no longer change."""

    rows: Rows
    key: Array
    form: str = static()

    def _concentrated(self, rows: Rows, fit: _Fit, share: Array, floor: Array) -> _Fit:
        kept = lowest_share(_distances(rows, fit.normal.means[0], fit.factors[0]), rows.w, share)
        return _fitted(rows.weighted(kept), self.form, floor)

    def start(self) -> tuple[_Fit, Array]:
        rows, (pool_key, key) = self.rows.stop_gradient(), jax.random.split(self.key)
        share, floor = _share(rows), 1e-6 * _overall_variances(rows)
        pool = rows.sample(max(1500, 10 * rows.n), key=pool_key)
        x, w = pool.whole()
        pool = Rows.of(x, w).stop_gradient()

        def median(values: Float[Array, "m n"]) -> Float[Array, "n"]:
            return jax.vmap(weighted_quantile, (1, None, None))(values, w, pool.weight / 2)

        def run(first: Float[Array, "m"]) -> _Fit:
            def step(_: int, state: tuple[Array, _Fit]) -> tuple[Array, _Fit]:
                fit = _fitted(pool.weighted(state[0]), self.form, floor)
                return lowest_share(_distances(pool, fit.normal.means[0], fit.factors[0]), w, share), fit

            return lax.fori_loop(0, _EARLY_STEPS, step, (first, zeros_from(lambda: _fitted(pool, self.form, floor))))[1]

        # A few random rows are unlikely to be all clean in many columns. The rows nearest the medians are the
        # start for that case.
        gaps = jnp.abs(x - median(x))
        central = lowest_share(jnp.sum(safe_divide(gaps, median(gaps)) ** 2, axis=1), w, share)
        drawn, _ = draw(w, jax.random.uniform(key, (_STARTS - 1, rows.n + 1), rows.dtype))
        firsts = jnp.concatenate([central[None], jax.vmap(lambda index: jnp.zeros_like(w).at[index].add(1))(drawn)])
        fits = lax.map(run, firsts, batch_size=2 ** min(6, max(0, 22 - x.size.bit_length())))
        return jax.tree.map(lambda a: a[jnp.argmin(jnp.nan_to_num(fits.cost, nan=jnp.inf))], fits), floor

    def step(self, at: Iterate, clock: StepContext) -> Iterate:
        rows = self.rows.stop_gradient()
        fit = self._concentrated(rows, at.params, _share(rows), at.state)
        # The determinant falls whenever the kept rows change.
        return Iterate(fit, fit.cost, first_status((fit.cost >= at.cost - clock.tol**2, Status.CONVERGED)), at.state)


@functools.partial(jax.jit, static_argnums=3)
def reweighted(rows: Rows, raw: _Fit, info: Info, form: str) -> tuple[Array, Array, Array, Info]:
    """The mean, covariance and its factor from all the rows that `raw` finds ordinary, scaled to be right for
    Gaussian data. The choice of rows is held fixed under `grad`."""
    n, frozen, variances = rows.n, rows.stop_gradient(), _overall_variances(rows)
    # A column that is constant in the central half, such as a rare flag, has only its overall variance to go by.
    cov = density.with_variances(raw.normal.cov, jnp.where(raw.constant, lax.stop_gradient(variances), 0))
    distances = _distances(frozen, raw.normal.means[0], density.factorise(_widened(cov, rows, form))[0][0])
    inflation = jnp.maximum(
        weighted_quantile(distances, frozen.w, frozen.weight / 2) / float(scipy.special.chdtri(n, 0.5)), 1
    )
    limit = float(scipy.special.chdtri(n, 1 - _KEPT))
    kept = rows.weighted(jnp.where(distances <= limit * inflation, rows.w, 0))
    normal, factors, *_ = _fitted(kept, form, variances, lambda cov: _widened(cov, rows, form))
    scale = _KEPT / float(scipy.special.chdtr(n + 2, limit))
    mean, cov, factors = driver.nan_if_invalid(info, (normal.means, scale * normal.cov, factors / scale**0.5))
    return mean[0], cov[0], factors[0], info._ended(objective.cost_of_rows(normal, factors, kept))
