"""The fit of one Gaussian per class, from checked arguments to parameters and outcome."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxml._core import hardware
from jaxml._core.data import settings
from jaxml._core.data.rows import Rows
from jaxml._core.math.factors import with_ridge
from jaxml._core.math.linalg import diagonal_matrix, eps
from jaxml._core.normal import density, moments, objective
from jaxml._core.normal.density import Normals
from jaxml._core.solve import driver
from jaxml._core.solve.implicit import straight_through
from jaxml._core.solve.optimizers import check_optimizer, descend
from jaxml._core.status import Info, closed_form
from jaxml._core.tracing import Scalar, is_traced, when

_TOLS = 1e-4, 1e-9


class Fitted(NamedTuple):
    params: Normals
    factors: Array
    constant: Array  # which columns have one value in all rows
    info: Info


def as_shrinkage(shrinkage: Scalar, rows: Rows) -> Array | None:
    """For `cost`: `None` for a concrete 0, which saves the pass that finds the moments."""
    value = settings.number("shrinkage", shrinkage, rows.dtype, high=1)
    return value if is_traced(value) or value > 0 else None


def as_covariance(
    name: str, cov: Any, rows: Rows, count: int, covariance: str | None, forms: list[str]
) -> tuple[Array, str]:
    """Check the `cov` of `count` Gaussians. Its form is `covariance`, or else the first of `forms` that fits."""
    n = rows.n
    shapes = {"shared": (n, n), "full": (count, n, n), "diag": (count, n), "spherical": (count,)}
    forms = forms if covariance is None else [settings.choice("covariance", covariance, forms)]
    cov = settings.parameter(f"{name}: cov", cov, rows.dtype, *(shapes[form] for form in forms))
    form, *others = (form for form in forms if shapes[form] == cov.shape)
    if others:
        xp: Any = jnp if is_traced(cov) else np
        symmetric = xp.allclose(cov, xp.transpose(cov), 0.01, 0.01 * xp.diagonal(cov).min())
        if is_traced(cov):
            return cov * jnp.where(symmetric, 1, jnp.nan), form
        if not symmetric:
            raise ValueError(f"{name}: cov is square but not symmetric. If it is diagonal, pass covariance='diag'.")
    return cov, form


def checked(name: str, params: Normals, priors: str = "priors") -> Normals:
    """Refuse concrete parameters that describe no distribution."""
    if not is_traced(params.priors) and (np.asarray(params.priors) < 0).any():
        raise ValueError(f"{name}: {priors} must not be negative.")
    if not is_traced(params.cov):
        with jax.ensure_compile_time_eval():
            if not _is_positive(params.cov):
                raise ValueError(f"{name}: cov must be positive definite, with every variance above 0.")
    return params


@jax.jit
def _is_positive(cov: Array) -> Array:
    return jnp.all(jnp.isfinite(density.factorise(cov)[0]))


def require_memory(rows: Rows, classes: int, covariance: str) -> None:
    if covariance != "diag":
        count = classes if covariance == "full" else 1
        hardware.require_memory(
            8 * count * rows.n**2 * rows.dtype.itemsize,
            f"A full covariance of {rows.n:,} columns" + (f" for {count:,} classes" if count > 1 else ""),
            "Use covariance='diag'.",
        )


def fit(
    name: str,
    rows: Rows,
    classes: int,
    covariance: str,
    shrinkage: Scalar,
    optimizer: Any,
    init: Normals | None,
    max_steps: Scalar,
    tol: Scalar | None,
    history: bool,
    progress: bool | None,
) -> Fitted:
    check_optimizer(optimizer)
    shrinkage = settings.number("shrinkage", shrinkage, rows.dtype, high=1)
    budget = driver.as_budget(max_steps, tol, history, rows.dtype, _TOLS)
    require_memory(rows, classes, covariance)
    best = _closed_form(rows, shrinkage, classes, covariance, budget.history)
    if optimizer is not None:
        free, info = descend(objective.Unconstrained(best.params), _first(best, init), optimizer, budget, progress)
        best = _finish(best, free, info, rows, shrinkage, covariance)
    driver.report(name, best.info, budget)
    return best


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _closed_form(rows: Rows, shrinkage: Array, classes: int, covariance: str, history: int | None) -> Fitted:
    exact = moments.estimate(rows, classes, covariance)
    target = exact._replace(cov=moments.shrunk(exact.cov, shrinkage))
    cov, constant = moments.floored(target)
    factors, ridge = density.factorise(cov)
    params = exact._replace(cov=cov if covariance == "diag" else with_ridge(cov, ridge))

    cost = objective.cost_of_moments(params, factors, target)
    if covariance != "diag":
        # Rounding in the moments, harmless otherwise, is magnified by an ill-conditioned inverse.
        frozen = lax.stop_gradient((params, factors, exact, cost))
        condition = jnp.sum(exact.priors * density.whitened_trace(factors, diagonal_matrix(density.variances(cov))))
        magnified = eps(rows.dtype) * (condition - rows.n) > 2e-5 * jnp.maximum(jnp.abs(cost), rows.n)

        def correction() -> Array:
            return objective.cost_of_rows(*frozen[:2], rows.stop_gradient()) - objective.cost_of_moments(*frozen[:3])

        cost += when(magnified, correction, jnp.zeros_like(cost))
    info = closed_form(cost, history, jnp.isfinite(shrinkage))
    params, factors = driver.nan_if_invalid(info, (params, factors))
    return Fitted(params, factors, constant, info)


@jax.jit
def _first(best: Fitted, init: Normals | None) -> Any:
    """Without `init`: equal priors, and every class at the overall mean and variances."""
    if init is None:
        priors, means, cov = lax.stop_gradient(best.params)
        mean, variance = moments.overall(Normals(priors, means, cov))
        cov = density.with_variances(jnp.zeros_like(cov), variance[None])
        init = Normals(jnp.full_like(priors, 1 / len(priors)), jnp.broadcast_to(mean, means.shape), cov)
    return objective.unconstrained(init, density.factorise(init.cov)[0])


@functools.partial(jax.jit, static_argnums=5)
def _finish(best: Fitted, free: Any, info: Info, rows: Rows, shrinkage: Array, covariance: str) -> Fitted:
    params, factors = objective.constrained(free)
    reached = params._replace(cov=objective.covariance_of(factors)), factors
    # The optimizer aims at the closed form, so that is what its result moves with.
    params, factors = driver.nan_if_invalid(info, straight_through(reached, (best.params, best.factors)))
    return Fitted(params, factors, best.constant, info._ended(objective.cost(params, rows, covariance, shrinkage)))
