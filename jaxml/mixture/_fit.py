"""The fit of a mixture."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxml._core import hardware
from jaxml._core.data import inputs, settings
from jaxml._core.data.calls import on_any_rows
from jaxml._core.data.rows import Rows
from jaxml._core.math.factors import with_ridge
from jaxml._core.normal import density, objective
from jaxml._core.solve import driver
from jaxml._core.solve.implicit import at_fixed_point, with_gradient_of
from jaxml._core.solve.optimizers import check_optimizer, descend_from_each
from jaxml._core.status import Info
from jaxml._core.tracing import Scalar, when
from jaxml.mixture._em import Point, Problem, Restarts, Unconstrained, at_first
from jaxml.mixture._floor import survey
from jaxml.mixture._model import Mixture
from jaxml.mixture._objective import FORMS, Components, Params, as_params, factorised, mean_cost, public
from jaxml.mixture._starts import starts

_TOLS = 2e-4, 1e-7


@on_any_rows
def fit(
    X: Any,
    k: int,
    *,
    covariance: str = "full",
    restarts: int = 1,
    sample_weight: Any = None,
    key: Any = 0,
    optimizer: optax.GradientTransformation | None = None,
    init: Any = None,
    max_steps: Scalar = 5000,
    tol: Scalar | None = None,
    history: bool = False,
    progress: bool | None = None,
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
            float32, 1e-7 in float64. 0 takes exactly `max_steps`.
        history: keep the best cost after each step in `info.history`.
        progress: draw a bar; by default, on a terminal or in a notebook after 2 seconds.
    """
    check_optimizer(optimizer)
    k, restarts, key = settings.count("k", k), settings.count("restarts", restarts), settings.as_key(key)
    form = settings.choice("covariance", covariance, FORMS)
    rows, names = inputs.unlabelled(X, sample_weight, fitting=True)
    if k > rows.m:
        raise ValueError(f"k is {k:,}, but X has only {rows.m:,} rows. Ask for fewer components.")
    budget = driver.as_budget(max_steps, tol, history, rows.dtype, _TOLS)
    if form in ("full", "shared"):
        size = 20 * restarts * k * rows.n**2 * rows.dtype.itemsize
        hardware.require_memory(size, f"{k:,} full covariances of {rows.n:,} columns", "Use covariance='diag'.")

    mean, variances, floor = survey(rows, form)
    if init is None:
        first = starts(rows, mean, variances, floor.least, key, k, restarts, form)
    else:
        first = _only_start(as_params("init", init, rows, k, form)[0], form)
    problem = Problem(rows, floor, form)
    if optimizer is None:
        each, info = driver.solve(Restarts(problem, first), budget, progress)
        points, costs = each.params, each.cost
    else:
        free = Unconstrained(dataclasses.replace(problem, copies=len(first.weights)))
        ends, info = descend_from_each(free, _freed(free, first), optimizer, budget, progress)
        points, costs = _measured(free, ends)
    model = _finish(problem, points, costs, info)
    driver.report("mixture.fit", model.info, budget)
    return dataclasses.replace(model, feature_names=names)


@functools.partial(jax.jit, static_argnums=1)
def _only_start(init: Params, form: str) -> Components:
    return jax.tree.map(
        lambda a: a[None], factorised(init._replace(weights=init.weights / jnp.sum(init.weights)), form)
    )


@jax.jit
def _freed(free: Unconstrained, first: Components) -> Any:
    return jax.vmap(free.free)(first)


@jax.jit
def _measured(free: Unconstrained, ends: Any) -> tuple[Point, Array]:
    free = free.stop_gradient()
    return jax.vmap(lambda end: (at_first(free.mixture(end)), free.cost(end)))(ends)


@jax.jit
def _finish(problem: Problem, points: Point, costs: Array, info: Info) -> Mixture:
    rows, form = problem.rows, problem.form
    best = jnp.argmin(jnp.nan_to_num(costs, nan=jnp.inf))
    mixture, margin = jax.tree.map(lambda a: a[best], points)

    def em_step(mixture: Components, inputs: tuple[Problem, Array]) -> Components:
        if not density.is_diagonal(mixture.factors):  # a step would keep a rotation of a factor, not undo it
            mixture = mixture._replace(factors=jnp.tril(mixture.factors))
        return inputs[0].step(Point(mixture, inputs[1]))[1].mixture

    weights, means, factors = at_fixed_point(mixture, em_step, (problem, margin))
    cov = objective.covariance_of(factors)
    # The model is its public parameters, and a thin covariance does not survive rounding unchanged.
    factors, ridge = density.factorise(cov)
    mixture, cov = Components(weights, means, factors), cov if density.is_diagonal(cov) else with_ridge(cov, ridge)
    cost = when(jnp.any(ridge > 0), lambda: mean_cost(lax.stop_gradient(mixture), rows.stop_gradient()), costs[best])
    cost = with_gradient_of(cost, lambda inputs: mean_cost(*inputs), (mixture, rows))

    def each_cost(inputs: tuple[Components, Rows]) -> Array:  # at a minimum, only the rows move the cost
        return jax.vmap(lambda mixture: mean_cost(mixture, inputs[1], len(costs)))(inputs[0])

    costs = with_gradient_of(costs.at[best].set(cost), each_cost, (points.mixture, rows))
    weights, means, cov, factors = driver.nan_if_invalid(info, (weights, means, public(cov, form), factors))
    return Mixture(info._ended(cost), None, form, weights, means, cov, costs, factors)
