"""The fit of one Gaussian per class, from checked arguments to parameters and outcome."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxml._core.backend import platform
from jaxml._core.backend.control import FALSE, Scalar, stop_gradient, when
from jaxml._core.backend.derivatives import straight_through
from jaxml._core.backend.factors import with_ridge
from jaxml._core.backend.linalg import eps, matmul, nan_unless
from jaxml._core.backend.namespace import is_traced, on_host, xp
from jaxml._core.backend.programs import kernel
from jaxml._core.evaluation import evaluate
from jaxml._core.host import compiled_if_large, compiled_if_traced
from jaxml._core.info import Info, PrecisionWarning, closed_form, report, warn
from jaxml._core.inputs import checks, settings
from jaxml._core.inputs.frames import Names
from jaxml._core.inputs.solver_settings import as_budget, as_descent
from jaxml._core.inputs.text import listed
from jaxml._core.linear.columns import measure_columns
from jaxml._core.math import covariance, density, moments
from jaxml._core.math.density import Normals, per_class
from jaxml._core.rows.blocks import AnyRows
from jaxml._core.rows.rows import Rows
from jaxml._core.solve import driver
from jaxml._core.solve.optimizers import descend
from jaxml.gaussian import _objective

_TOLS = 1e-4, 1e-9


class Options(NamedTuple):
    """The keywords of a fit, as the user gave them, but for `init`, which is checked."""

    shrinkage: Scalar = 0.0
    optimizer: Any = None
    init: Normals | None = None
    max_steps: Scalar = 1000
    tol: Scalar | None = None
    history: bool = False
    progress: bool | None = None
    batch_size: int | None = None
    key: Any = 0
    unroll: bool = False


class Fitted(NamedTuple):
    """`constant` says which columns have one value in all rows, and `singular` whether some depend on others."""

    params: Normals
    factors: Array
    constant: Array
    singular: Array
    info: Info


def as_shrinkage(shrinkage: Scalar, data: checks.Checked) -> Array | None:
    """For `cost`: `None` for a concrete 0, which saves the pass that finds the moments."""
    value = settings.number("shrinkage", shrinkage, data.dtype, high=1)
    return value if is_traced(value) or value > 0 else None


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
        with on_host(not is_traced(cov)):
            square = xp.asarray(cov)
            symmetric = xp.allclose(square, square.T, 0.01, 0.01 * xp.diagonal(square).min())
        if is_traced(symmetric):
            return nan_unless(symmetric, cov), form
        if not symmetric:
            raise ValueError(f"{name}: cov is square but not symmetric. If it is diagonal, pass covariance='diag'.")
    return cov, form


def checked(name: str, params: Normals, priors: str = "priors") -> Normals:
    """Refuse concrete parameters that describe no distribution."""
    if not is_traced(params.priors) and (np.asarray(params.priors) < 0).any():
        raise ValueError(f"{name}: {priors} must not be negative.")
    with on_host():
        if not is_traced(params.cov) and not xp.isfinite(density.factorise(np.asarray(params.cov))[0]).all():  # type: ignore[arg-type]
            raise ValueError(f"{name}: cov must be positive definite, with every variance above 0.")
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
    rows: Any = checks.placed(data, shrinkage, init, budget, in_one_array=descent is not None)
    best = evaluate(maximum_likelihood, rows, shrinkage, classes, form, budget.history)
    if descent is not None:
        target = _objective.Unconstrained(best.params, _estimate(rows, classes, form) if descent.batches else None)
        free, info = descend(target, rows, _first(best.params, init), descent, budget, options.progress)
        best = _finish(rows, best, free, info, shrinkage, form, descent.unrolls)
    report(name, best.info, budget.tol)
    warn_of_outliers(name, rows, best.singular, data.names)
    return best


@compiled_if_traced
def maximum_likelihood(rows: AnyRows, shrinkage: Array, classes: int, form: str, history: int | None) -> Fitted:
    exact = moments.estimate(rows, classes, form)
    target = exact._replace(cov=covariance.shrunk(exact.cov, shrinkage))
    cov, constant = covariance.floored(target)
    factors, ridge = _factorise(cov)
    widened, thickness = cov, None
    if form == "full" and classes > 1:
        as_is = xp.zeros_like(cov[0]), cov, factors, ridge
        thickness, widened, factors, ridge = when(xp.any(ridge > 0), lambda: _thickened(rows, exact, cov), as_is)
    params = exact._replace(cov=cov if form == "diag" else with_ridge(widened, ridge))
    cost, condition = _cost_and_condition(params, factors, target)
    singular = FALSE
    if form != "diag":
        # Rounding in the moments, harmless otherwise, is magnified by an ill-conditioned inverse.
        magnified = xp.any(ridge > 0) | (eps(rows.dtype) * (condition - rows.n) > 2e-5 * xp.maximum(abs(cost), rows.n))
        factors, cost, singular = when(
            magnified,
            lambda: _refined(rows, form, exact, cov, thickness, factors, shrinkage),
            (factors, cost, singular),
        )
    info = closed_form(cost, history, xp.isfinite(shrinkage) & rows.valid)
    params, factors = driver.nan_if_invalid(info, (params, factors))
    return Fitted(params, factors, constant, singular, info)


_estimate = kernel(moments.estimate)
_factorise = compiled_if_large(density.factorise)


@compiled_if_large
def _cost_and_condition(params: Normals, factors: Array, target: Normals) -> tuple[Array, Array]:
    """The second is the trace of the inverse correlation matrix."""
    scaled = factors.reshape(len(factors), -1, factors.shape[-1]) ** 2 * density.variances(params.cov)[:, None, :]
    return _objective.cost_of_moments(params, factors, target), xp.sum(target.priors * xp.sum(scaled, axis=(1, 2)))


def _thickened(rows: AnyRows, exact: Normals, cov: Array) -> tuple[Array, Array, Array, Array]:
    """The thickness that all classes share, `cov` with it, and the factors and the ridge of that."""
    pooled = xp.sum(per_class(exact.priors, cov) * exact.cov, axis=0, keepdims=True)
    thickness = covariance.thickness(*stop_gradient((rows, exact._replace(cov=pooled))))
    cov = cov + matmul(thickness.T, thickness)
    return thickness, cov, *_factorise(cov)


def _refined(
    rows: AnyRows, form: str, exact: Normals, cov: Array, thickness: Array | None, factors: Array, shrinkage: Array
) -> tuple[Any, ...]:
    """Better `factors` of `cov` and its `thickness` from a second pass, the cost with them, and whether
    `cov` is singular. Other directions in which no row varies keep the variance that the ridge gave them."""
    variances, identity = density.variances(exact.cov), xp.eye(rows.n, dtype=rows.dtype)
    target = (1 - shrinkage) * covariance.whitened(rows, form, exact, factors)
    target = covariance.with_diagonal(target, factors, shrinkage * variances)
    white = covariance.with_diagonal(target, factors, density.variances(cov) - variances)
    is_thickened = FALSE
    if thickness is not None:
        added = matmul(factors, thickness.T)
        white, is_thickened = white + matmul(added, added.mT), xp.any(thickness != 0)
    is_of_rows_alone = xp.on_host and shrinkage == 0 and not is_thickened
    rank = covariance.most_rank(rows, variances) if is_of_rows_alone else np.inf
    null = covariance.null_projector(white, exact, factors, rank)
    correction, _ = density.factorise(matmul(matmul(identity - null, white), identity - null) + null)
    factors = matmul(correction, factors)
    peaks = density.log_peak(factors) + xp.where(exact.priors == 0, 0, density.log_priors(exact.priors))
    cost = xp.sum(exact.priors * (density.whitened_trace(correction, target) / 2 - peaks))
    return factors, cost, is_thickened | xp.any(null != 0)


def warn_of_outliers(name: str, rows: AnyRows, singular: Array, names: Names) -> None:
    """A row that is extreme in several columns makes them look dependent, and no second pass can undo that."""
    if is_traced(singular, rows) or not singular:
        return
    columns = np.flatnonzero(evaluate(_has_outliers, rows))
    if len(columns) > 1:
        warn(
            f"{name}: extreme values in columns {listed([names[j] for j in columns] if names else columns)} hide the "
            f"other rows' variation in {rows.dtype}, so the covariance is singular. Look for a code such as 9999999 "
            "for a missing value, and drop those rows or give them sample_weight 0.",
            PrecisionWarning,
        )


@compiled_if_traced
def _has_outliers(rows: AnyRows) -> Array:
    return measure_columns(rows.with_origin(rows.typical_row())).has_outliers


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
