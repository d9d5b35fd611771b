"""The fit of a mixture."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxml._core.backend import platform
from jaxml._core.backend.control import (
    FALSE,
    Scalar,
    at_index,
    for_each,
    pytree,
    static,
    stop_gradient,
    when,
)
from jaxml._core.backend.derivatives import with_gradient_of
from jaxml._core.backend.factors import eigh, with_ridge
from jaxml._core.backend.linalg import eps, set_at
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled, kernel
from jaxml._core.evaluation import evaluate
from jaxml._core.info import Info, PrecisionWarning, report, warn
from jaxml._core.inputs import checks, placement, settings
from jaxml._core.inputs.calls import on_any_rows
from jaxml._core.inputs.results import explain
from jaxml._core.inputs.solver_settings import as_budget, as_descent
from jaxml._core.math import covariance as covariances
from jaxml._core.math import density
from jaxml._core.math.density import Normals, per_class
from jaxml._core.restarts import best_of
from jaxml._core.rows.rows import Rows
from jaxml._core.solve import driver
from jaxml._core.solve.implicit import at_fixed_point
from jaxml._core.solve.optimizers import Descent, Optimizer, descend_from_each
from jaxml.mixture._em import EM, MARGIN, Point, Unconstrained, at_first
from jaxml.mixture._floor import Floor, moments_and_floor
from jaxml.mixture._model import Mixture
from jaxml.mixture._objective import FORMS, Components, Params, as_params, by_component, factorised, mean_cost, public
from jaxml.mixture._squarem import SQUAREM
from jaxml.mixture._starts import starts
from jaxml.mixture._strays import SMALL_SHARE, stray_rows

TOLS = 2e-4, 1e-7
PASSES = 32


@on_any_rows
def fit(
    X: Any,
    k: int,
    *,
    covariance: str = "full",
    restarts: int = 1,
    sample_weight: Any = None,
    key: Any = 0,
    optimizer: Optimizer | None = None,
    init: Any = None,
    max_steps: Scalar = 5000,
    tol: Scalar | None = None,
    history: bool = False,
    progress: bool | None = None,
    batch_size: int | None = None,
    unroll: bool = False,
) -> Mixture:
    """Minimise `cost` by expectation-maximisation, from several starts at once. The optimum is local.

    Args:
        X: `[m, n]`, an array or a data frame.
        k: the number of components.
        covariance: `"full"`, `"diag"` or `"spherical"` for each component, or one `"shared"` by all.
        restarts: how many starts to draw, by k-means.
        sample_weight: `[m]`; from the same `init`, an integer weight equals repeating the row.
        key: a JAX key or an integer seed.
        optimizer: any optax optimizer, run on `cost` from each start in place of EM.
        init: the one start, `(weights, means, cov)`.
        max_steps: the most steps to take. A step is one pass over the rows.
        tol: converged means that an EM step, in the Fisher metric and per column, is at most `tol`; 2e-4 in
            float32, 1e-7 in float64. 0 takes exactly `max_steps` of plain EM.
        history: keep the best cost after each step in `info.history`.
        progress: draw a bar; by default, on a terminal or in a notebook after 2 seconds.
        batch_size: with `optimizer`, each step sees this many rows, in an order that `key` shuffles for each epoch.
        unroll: with `optimizer` and `tol=0`, gradients go through the steps, also to `init` and the learning rate.
    """
    k, restarts, key = settings.count("k", k), settings.count("restarts", restarts), settings.as_seed(key)
    form = settings.choice("covariance", covariance, FORMS)
    data = checks.check_rows(X, sample_weight)
    if k > data.m:
        raise ValueError(f"k is {k:,}, but X has only {data.m:,} rows. Ask for fewer components.")
    budget = as_budget(max_steps, tol, history, data.dtype, TOLS)
    descent = as_descent(optimizer, batch_size, key, unroll, budget, data.X)
    numbers = require_memory(data, k, form)
    restarts = settings.restarts(restarts, numbers + 2048, data.dtype) if init is None else 1
    init = None if init is None else as_params("init", init, data, k, form)[0]

    job = Job(key, budget, init, k, restarts, form, progress)
    rows = placement.for_fit(data, job, on_device=descent is not None, propagates_nan=True)
    model, least = evaluate(_solve, rows, job, descent)
    if not isinstance(X, checks.Checked):  # a sweep warns of its best model alone
        explain(_warn_of_strays, rows, model, least)
    return reported("mixture.fit", model, rows, data, budget)


def require_memory(data: checks.Checked, k: int, form: str) -> int:
    """Returns the numbers that each start holds."""
    numbers = 20 * k * data.n ** (1 + (is_full := form in ("full", "shared")))
    cure = "Use covariance='diag'." if is_full else "Lower k."
    platform.require_memory(numbers * data.dtype.itemsize, f"{k:,} {form} covariances of {data.n:,} columns", cure)
    return numbers


def reported(name: str, model: Mixture, rows: Rows, data: checks.Checked, budget: driver.Budget) -> Mixture:
    report(name, model.info, budget.tol)
    if model.covariance in ("full", "shared"):
        explain(_warn_if_thickened, rows, model)
    return dataclasses.replace(model, feature_names=data.names)


@pytree
class Job:
    """The checked settings of a fit."""

    key: Array
    budget: driver.Budget
    init: Params | None
    k: int = static()
    restarts: int = static()
    form: str = static()
    progress: bool | None = static()


def _solve(rows: Rows, job: Job, descent: Descent | None) -> tuple[Mixture, Array]:
    """The model, and the least variance that it may have in each column."""
    rows = rows.for_many_passes(job.restarts * job.k * rows.n, PASSES)
    floor, *ends = from_each_start(rows, job, descent)
    return finish(EM(rows, floor, job.form), *ends, descent is not None and descent.unrolls), floor.least


def from_each_start(rows: Rows, job: Job, descent: Descent | None) -> tuple[Floor, Point, Array, Info]:
    """The floor, where each start ends and at what cost, and the outcome of the best."""
    columns = moments_and_floor(rows, job.form)
    first = (
        _only_start(job.init, job.form) if job.init else starts(rows, columns, job.key, job.k, job.restarts, job.form)
    )
    em, budget = EM(rows, columns[2], job.form), job.budget.given(rows.valid)
    if descent is None:
        each, info = best_of(method := SQUAREM(em, job.k), first, budget, job.progress)
        points, costs = _unpacked(method, each.params), each.cost
    else:
        free = Unconstrained(dataclasses.replace(em, copies=len(first.weights)))
        ends, info = descend_from_each(free, rows, _freed(free, first), descent, budget, job.progress)
        points, costs = _measured(free, ends)
    return em.floor, points, costs, info


_unpacked = compiled(SQUAREM.unpacked)


@compiled
def _only_start(init: Params, form: str) -> Components:
    return at_index(factorised(init._replace(weights=init.weights / xp.sum(init.weights)), form), None)


@kernel
def _freed(free: Unconstrained, first: Components) -> Any:
    return jax.vmap(free.free)(first)


@kernel
def _measured(free: Unconstrained, ends: Any) -> tuple[Point, Array]:
    free = stop_gradient(free)
    return jax.vmap(lambda end: (at_first(free.mixture(end)), free.cost(end)))(ends)


@compiled
def finish(em: EM, points: Point, costs: Array, info: Info, unrolled: bool) -> Mixture:
    """The best of `points` as a model, with the gradients of a fixed point of EM unless they are `unrolled`."""
    best, rows = xp.argmin(xp.nan_to_num(costs, nan=np.inf)), em.rows
    mixture, margin = at_index(points, best)

    def em_step(mixture: Components, inputs: tuple[EM, Array]) -> Components:
        if not density.is_diagonal(mixture.factors):  # a step would keep a rotation of a factor, not undo it
            mixture = mixture._replace(factors=jnp.tril(mixture.factors))
        return inputs[0].step(Point(mixture, inputs[1]))[0].mixture

    weights, means, factors = mixture if unrolled else at_fixed_point(mixture, em_step, (em, margin))
    cov = density.covariance_of(factors)
    # The model is its public parameters, and a thin covariance does not survive rounding unchanged.
    factors, ridge = density.factorise(cov)
    mixture, cov = Components(weights, means, factors), cov if density.is_diagonal(cov) else with_ridge(cov, ridge)
    cost = when(xp.any(ridge > 0), lambda: mean_cost(*stop_gradient((rows, mixture))), costs[best])
    cost = with_gradient_of(cost, lambda inputs: mean_cost(*inputs), (rows, mixture))

    def each_cost(inputs: tuple[Rows, Components]) -> Array:  # at a minimum, only the rows move the cost
        return jax.vmap(lambda mixture: mean_cost(inputs[0], mixture, len(costs)))(inputs[1])

    costs = with_gradient_of(set_at(costs, best, cost), each_cost, (rows, points.mixture))
    cost, *arrays = driver.nan_if_invalid(info, (cost, weights, means, public(cov, em.form), costs, factors))
    return Mixture(info._ended(cost), None, em.form, *arrays)


@compiled
def _is_thickened(rows: Rows, model: Mixture) -> Array:
    """The floor is meant for a component whose rows lie in a plane. Whether it has widened one whose rows do not."""
    mixture, n = model._components, rows.n
    fit = Normals(model.weights, model.means, by_component(model.cov, model.covariance, n))

    def is_widened() -> Array:
        _, counts, _, white = EM(rows, None, model.covariance).stats(at_first(mixture))  # type: ignore[arg-type]
        members = counts / rows.weight * xp.sum(rows.w > 0, dtype=rows.dtype)
        if model.covariance == "shared":
            white, members = xp.sum(per_class(model.weights, white) * white, axis=0)[None], members.sum()[None]
        least = for_each(
            lambda a: eigh(a)[0][-1],
            density.with_variances(white, covariances.null_columns(white, fit, mixture.factors)),
        )
        return xp.any((least < 0.5) & (members > 10 * n))

    condition = xp.max(xp.sum(mixture.factors**2, axis=1) * density.variances(fit.cov))
    return when(condition * MARGIN * eps(rows.dtype) * math.sqrt(n) > 1 / (2 * n), is_widened, FALSE)


def _warn_if_thickened(rows: Rows, model: Mixture) -> None:
    if evaluate(_is_thickened, rows, model):
        warn(
            f"mixture.fit: some columns so nearly depend on each other that {rows.dtype} cannot hold a component's "
            "covariance, and it was widened. Replace a column by its difference from the others, or use float64.",
            PrecisionWarning,
        )


def _warn_of_strays(rows: Rows, model: Mixture, least: Array) -> None:
    weights = np.asarray(model.weights)
    if not (len(weights) * weights.min() < SMALL_SHARE or weights.min() * rows.m < 2):  # which saves a pass
        return
    counts = np.asarray(evaluate(stray_rows, rows, model._components, least)[1])
    if counts.any():
        j = int(np.argmax(counts > 0))
        warn(
            f"mixture.fit: component {j} has collapsed onto {counts[j]:,} row{'s' * int(counts[j] > 1)}, which may be "
            "outliers, and gives them a density that means nothing. Drop them, lower k, or raise restarts. "
            "anomaly.fit finds them.",
            UserWarning,
        )
