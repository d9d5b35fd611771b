"""The fit of one Gaussian per class, from checked arguments to parameters and outcome."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxml._core.backend import platform
from jaxml._core.backend.control import FALSE, Scalar, stop_gradient, when
from jaxml._core.backend.derivatives import straight_through
from jaxml._core.backend.factors import whitener, with_ridge
from jaxml._core.backend.linalg import eps, matmul, nan_unless, row_products
from jaxml._core.backend.namespace import in_numpy, xp
from jaxml._core.backend.programs import compiled, kernel
from jaxml._core.evaluation import evaluate
from jaxml._core.info import Info, PrecisionWarning, closed_form, report, warn
from jaxml._core.inputs import checks, placement, settings
from jaxml._core.inputs.frames import Names
from jaxml._core.inputs.results import explain
from jaxml._core.inputs.solver_settings import as_budget, as_descent
from jaxml._core.inputs.text import listed
from jaxml._core.linear.columns import measure_columns, origin_and_sizes
from jaxml._core.math import covariance, density, moments
from jaxml._core.math.density import Normals, per_class
from jaxml._core.math.moments import Moments
from jaxml._core.rows.rows import Rows
from jaxml._core.solve import driver
from jaxml._core.solve.optimizers import descend
from jaxml.gaussian import _objective

_TOLS = 1e-4, 1e-9


class Options(NamedTuple):
    """The keywords of a fit, as the user gave them, but for `init`, which is checked."""

    shrinkage: Scalar
    optimizer: Any
    init: Normals | None
    max_steps: Scalar
    tol: Scalar | None
    history: bool
    progress: bool | None
    batch_size: int | None
    key: Any
    unroll: bool


class Fitted(NamedTuple):
    """`constant` says which columns have one value in all rows, and `singular` whether some depend on others."""

    params: Normals
    factors: Array
    constant: Array
    singular: Array
    info: Info


def as_shrinkage(shrinkage: Scalar, data: checks.Checked) -> Array | None:
    """For `cost`: `None` for a concrete 0, which saves the pass that finds the moments."""
    return settings.unless_zero(settings.number("shrinkage", shrinkage, data.dtype, high=1))


def as_covariance(
    name: str, cov: Any, data: checks.Checked, count: int, form: str | None, forms: list[str]
) -> tuple[Array, str]:
    """Check the `cov` of `count` Gaussians. Without a `form`, it has the first of `forms` that fits."""
    n = data.n
    shapes = {"shared": (n, n), "full": (count, n, n), "diag": (count, n), "spherical": (count,)}
    forms = forms if form is None else [settings.choice("covariance", form, forms)]
    cov = settings.parameter(f"{name}: cov", cov, data.dtype, *(shapes[form] for form in forms))
    form, *others = (form for form in forms if shapes[form] == cov.shape)
    if others:
        message = f"{name}: cov is square but not symmetric. If it is diagonal, pass covariance='diag'."
        settings.refuse(_is_asymmetric, message, cov)
        cov = nan_unless(~in_numpy(_is_asymmetric, cov), cov)
    return cov, form


def _is_asymmetric(cov: Array) -> Array:
    return ~xp.asarray(xp.allclose(cov, cov.T, 0.01, 0.01 * xp.diagonal(cov).min()))


def checked(name: str, params: Normals, priors: str = "priors") -> Normals:
    """Refuse concrete parameters that describe no distribution."""
    settings.refuse(lambda priors: priors < 0, f"{name}: {priors} must not be negative.", params.priors)
    message = f"{name}: cov must be positive definite, with every variance above 0."
    settings.refuse(lambda cov: ~xp.isfinite(density.factorise(cov)[0]), message, params.cov)
    return params


def require_memory(data: checks.Checked, classes: int, form: str) -> None:
    if form != "diag":
        count = classes if form == "full" else 1
        platform.require_memory(
            8 * count * data.n**2 * data.dtype.itemsize,
            f"A full covariance of {data.n:,} columns" + (f" for {count:,} classes" if count > 1 else ""),
            "Use covariance='diag'.",
        )


def fit(name: str, data: checks.Checked, classes: int, form: str, options: Options) -> Fitted:
    """`name` is for warnings."""
    init = options.init
    shrinkage = settings.number("shrinkage", options.shrinkage, data.dtype, high=1)
    budget = as_budget(options.max_steps, options.tol, options.history, data.dtype, _TOLS)
    descent = as_descent(options.optimizer, options.batch_size, options.key, options.unroll, budget, data.X)
    require_memory(data, classes, form)
    rows = placement.for_fit(data, shrinkage, init, budget, on_device=descent is not None, propagates_nan=True)
    best = evaluate(maximum_likelihood, rows, shrinkage, classes, form, budget.history)
    if descent is not None:
        target = _objective.Unconstrained(best.params, _estimate(rows, classes, form) if descent.batches else None)
        free, info = descend(target, rows, _first(best.params, init), descent, budget, options.progress)
        best = _finish(rows, best, free, info, shrinkage, form, descent.unrolls)
    report(name, best.info, budget.tol)
    explain(_warn_of_outliers, name, rows, best.singular, data.names)
    return best


@compiled
def maximum_likelihood(rows: Rows, shrinkage: Array, classes: int, form: str, history: int | None) -> Fitted:
    exact, _ = found = moments.measure(rows, classes, form)
    target = exact._replace(cov=covariance.shrunk(exact.cov, shrinkage))
    cov, constant = covariance.floored(target)
    factors, ridge = density.factorise(cov, is_symmetric=True)
    widened, thickness, singular = cov, None, FALSE
    if form == "full" and classes > 1:
        as_is = xp.zeros_like(cov[0]), cov, factors, ridge
        thickness, widened, factors, ridge = when(xp.any(ridge > 0), lambda: _thickened(rows, found, cov), as_is)
    params = exact._replace(cov=cov if form == "diag" else with_ridge(widened, ridge))
    unexplained = xp.zeros(len(cov), cov.dtype)
    if form != "diag":
        # Rounding in the moments, harmless otherwise, is magnified by an ill-conditioned inverse. This is the trace of
        # the inverse correlation matrix, less that of the identity.
        condition = xp.sum(factors**2 * density.variances(cov)[:, None, :], axis=(1, 2)) - rows.n
        is_magnified = xp.any((ridge > 0) | (eps(rows.dtype) * condition > 2e-5 * rows.n))
        refined = functools.partial(_refined, rows, form, found, cov, thickness, factors, shrinkage)
        factors, unexplained = when(is_magnified, refined, (factors, unexplained))
        singular = xp.any(unexplained > 0) | (thickness is not None and xp.any(thickness != 0))
    # Each direction adds 1 to `trace(Σ⁻¹ S)`, but for the share of its variance in Σ that no row has.
    floors, squares = density.variances(cov) - density.variances(exact.cov), factors.reshape(len(cov), -1, rows.n) ** 2
    unexplained += xp.sum(squares * floors[:, None, :], axis=(1, 2))
    if thickness is not None:
        unexplained += xp.sum(row_products(factors, thickness) ** 2, axis=(1, 2))
    peaks = density.log_peak(factors) + xp.where(exact.priors == 0, 0, density.log_priors(exact.priors))
    info = closed_form(
        xp.sum(exact.priors * ((rows.n - unexplained) / 2 - peaks)), history, xp.isfinite(shrinkage) & rows.valid
    )
    params, factors = driver.nan_if_invalid(info, (params, factors))
    return Fitted(params, factors, constant, singular, info)


_estimate = kernel(moments.estimate)


def _thickened(rows: Rows, found: Moments, cov: Array) -> tuple[Array, Array, Array, Array]:
    """The thickness that all classes share, `cov` with it, and the factors and the ridge of that."""
    exact = found.normals
    pooled = xp.sum(per_class(exact.priors, cov) * exact.cov, axis=0, keepdims=True)
    thickness = covariance.thickness(*stop_gradient((rows, found._replace(normals=exact._replace(cov=pooled)))))
    cov = cov + matmul(thickness.T, thickness)
    return thickness, cov, *density.factorise(cov)


def _refined(
    rows: Rows, form: str, found: Moments, cov: Array, thickness: Array | None, factors: Array, shrinkage: Array
) -> tuple[Any, ...]:
    """Better `factors` of `cov` and its `thickness` from a second pass. Other directions in which no row varies keep
    the variance that the ridge gave them, and the second result is about their number."""
    variances = density.variances(found.normals.cov)
    added = factors * (shrinkage * variances + (density.variances(cov) - variances))[:, None, :]
    if thickness is not None:
        added += matmul(row_products(factors, thickness), thickness)
    white = (1 - shrinkage) * covariance.whitened(rows, form, found, factors) + row_products(added, factors)
    null = covariance.null_columns(white, found.normals, factors)
    correction, _ = whitener(density.with_variances(white, null), is_definite=True)
    return matmul(correction, factors), xp.sum(correction**2 * null[:, None, :], axis=(1, 2))


def _warn_of_outliers(name: str, rows: Rows, singular: Array, names: Names) -> None:
    """A row that is extreme in several columns makes them look dependent, and no second pass can undo that."""
    if singular and len(columns := np.flatnonzero(evaluate(_has_outliers, rows))) > 1:
        warn(
            f"{name}: extreme values in columns {listed([names[j] for j in columns] if names else columns)} hide the "
            f"other rows' variation in {rows.dtype}, so the covariance is singular. Look for a code such as 9999999 "
            "for a missing value, and drop those rows or give them sample_weight 0.",
            PrecisionWarning,
        )


@compiled
def _has_outliers(rows: Rows) -> Array:
    origin, sizes = origin_and_sizes(rows, True)
    return measure_columns(rows.with_origin(origin), sizes).has_outliers


@kernel
def _first(best: Normals, init: Normals | None) -> Any:
    """Without `init`: equal priors, and every class at the overall mean and variances."""
    if init is None:
        priors, means, cov = best
        mean, variance = covariance.overall(best)
        cov = density.with_variances(jnp.zeros_like(cov), variance[None])
        init = Normals(jnp.full_like(priors, 1 / len(priors)), jnp.broadcast_to(mean, means.shape), cov)
    return _objective.unconstrained(init, density.factorise(init.cov)[0])


@kernel
def _finish(rows: Rows, best: Fitted, free: Any, info: Info, shrinkage: Array, form: str, unrolled: bool) -> Fitted:
    params, factors = _objective.constrained(free)
    reached = params._replace(cov=density.covariance_of(factors)), factors
    if not unrolled:  # the optimizer aims at the closed form, so the result takes that one's gradients
        reached = straight_through(reached, (best.params, best.factors))
    params, factors = driver.nan_if_invalid(info, reached)
    return best._replace(
        params=params, factors=factors, info=info._ended(_objective.cost(rows, params, form, shrinkage))
    )
