"""The public verbs of a linear model, from checked arguments to parameters and outcome."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxml._core import hardware
from jaxml._core.data import inputs, settings
from jaxml._core.data.rows import Rows
from jaxml._core.data.sparse_formats import compacted
from jaxml._core.data.validation import SPARSE
from jaxml._core.linear import least_squares, objective, proximal
from jaxml._core.linear.objective import Family, Linear, Penalty, by_class, shaped_like
from jaxml._core.linear.problem import Centred, Plain
from jaxml._core.linear.proximal import OnSupport, with_exact_zeros
from jaxml._core.solve import driver
from jaxml._core.solve.implicit import at_minimum, straight_through
from jaxml._core.solve.lbfgs import LBFGS
from jaxml._core.solve.optimizers import check_optimizer, descend
from jaxml._core.status import Info, Status
from jaxml._core.tracing import Scalar, is_traced, select

_TOLS = 1e-4, 1e-9


def as_linear(name: str, params: Any, rows: Rows, classes: tuple[int, ...]) -> Linear:
    """Check parameters. `classes` is the shape of the intercept."""
    coef, intercept = settings.fields(name, params, Linear)
    return Linear(
        settings.parameter(f"{name}: coef", coef, rows.dtype, (rows.n, *classes)),
        settings.parameter(f"{name}: intercept", intercept, rows.dtype, classes),
    )


def as_penalty(l2: Scalar, l1: Scalar | None, rows: Rows) -> Penalty:
    return Penalty(settings.number("l2", l2, rows.dtype), None if l1 is None else settings.number("l1", l1, rows.dtype))


def arguments(
    params: Any,
    X: Any,
    y: Any,
    l2: Scalar,
    l1: Scalar | None,
    sample_weight: Any,
    class_weight: Any,
    classes: tuple[str, ...],
) -> tuple[Linear, Rows, Penalty]:
    """Check the arguments of a classifier's `cost`. `classes` is `("K",)` if there is a score for each class."""
    intercept = settings.fields("params", params, Linear).intercept
    shape = settings.parameter("params: intercept", intercept, np.float32, classes).shape
    rows = inputs.labelled(X, y, sample_weight, class_weight, max(shape, default=2), tags=SPARSE).rows
    return as_linear("params", params, rows, shape), rows, as_penalty(l2, l1, rows)


@functools.partial(jax.jit, static_argnums=0)
def cost(family: Family, params: Linear, rows: Rows, penalty: Penalty) -> Array:
    return objective.mean_cost(family, by_class(params), rows, penalty)


@functools.partial(jax.jit, static_argnums=0)
def grad(family: Family, params: Linear, rows: Rows, penalty: Penalty) -> Linear:
    return shaped_like(params, objective.mean_cost_and_grad(family, by_class(params), rows, penalty)[1])


def log_likelihood(family: Family, params: Linear, rows: Rows, penalty: Penalty) -> Array:
    return -cost(family, params, rows, penalty) * rows.weight


def fit(
    name: str,
    family: Family,
    rows: Rows,
    classes: tuple[int, ...],
    penalty: Penalty,
    fit_intercept: bool,
    optimizer: Any,
    init: Any,
    max_steps: Scalar,
    tol: Scalar | None,
    history: bool,
    progress: bool | None,
) -> tuple[Linear, Info]:
    check_optimizer(optimizer)
    fit_intercept = settings.flag("fit_intercept", fit_intercept)
    budget = driver.as_budget(max_steps, tol, history, rows.dtype, _TOLS)
    hardware.require_memory(
        (40 * rows.n + 8 * rows.m * rows.is_sparse) * max(classes, default=1) * rows.dtype.itemsize,
        f"A model of {rows.n:,} columns and {max(classes, default=2):,} classes",
        "Use fewer columns or classes.",
    )
    if init is None:
        init = np.zeros((rows.n, *classes), rows.dtype), np.zeros(classes, rows.dtype)
    init = as_linear("init", init, rows, classes)
    if optimizer is not None:
        problem = Centred.of(family, rows, penalty, fit_intercept)
        reached, info = descend(Plain(problem), init, optimizer, budget, progress)
        params, info = _finish_plain(problem, reached, info)
    elif family.is_quadratic and penalty.l1 is None and least_squares.suits(rows):
        params, info = least_squares.fit(family, rows, penalty, fit_intercept, budget)
    elif penalty.l1 is None and driver.is_brief(rows, 4 * max(classes, default=1), budget, progress):
        params, info = _iterate_at_once(family, fit_intercept, penalty, budget, False, rows, init)
    else:
        solve = functools.partial(_iterate, family, fit_intercept, penalty, budget, progress)
        params, info = on_used_columns(solve, rows, init)
    driver.report(name, info, budget)
    return params, info


def on_used_columns(
    solve: Callable[[Rows, Linear], tuple[Linear, Info]], rows: Rows, init: Linear
) -> tuple[Linear, Info]:
    """`solve(rows, init)`, without the empty columns of sparse rows, whose coefficients are 0."""
    X, *rest = rows.columns
    if not rows.is_sparse or is_traced(X):
        return solve(rows, init)
    X, used = compacted(X)
    params, info = solve(dataclasses.replace(rows, columns=(X, *rest)), init._replace(coef=init.coef[used]))
    return _in_all_columns(params, used, info, rows.n), info


@functools.partial(jax.jit, static_argnums=3)
def _in_all_columns(params: Linear, used: Array, info: Info, n: int) -> Linear:
    zeros = jnp.zeros((n, *params.coef.shape[1:]), params.coef.dtype)
    return params._replace(coef=driver.nan_if_invalid(info, zeros).at[used].set(params.coef))


def _iterate(
    family: Family,
    fit_intercept: bool,
    penalty: Penalty,
    budget: driver.Budget,
    progress: bool | None,
    rows: Rows,
    init: Linear,
) -> tuple[Linear, Info]:
    problem, (l2, l1) = Centred.of(family, rows, penalty, fit_intercept), penalty
    if l1 is not None:
        reached, info = proximal.solve(problem, init, budget, progress)
    elif problem.family.is_quadratic and (is_traced(l2) or l2 == 0):
        reached, info = _toward_least_norm(problem, init, budget, progress)
    else:
        reached, info = driver.solve(LBFGS(problem, init), budget, progress)
    return _finish_tuned(problem, reached, info, init)


_iterate_at_once = jax.jit(_iterate, static_argnums=(0, 1, 4))


def _toward_least_norm(
    problem: Centred, init: Linear, budget: driver.Budget, progress: bool | None
) -> tuple[Any, Info]:
    """Whitening would pick another of many solutions, so it only finishes what plain steps from 0 have left."""
    steps = jnp.where(problem.penalty.l2 == 0, budget.max_steps - budget.max_steps // 4, 0)
    plain = LBFGS(dataclasses.replace(problem, least_norm=True), jax.tree.map(jnp.zeros_like, init))
    reached, first = driver.solve(plain, dataclasses.replace(budget, max_steps=steps, tol=budget.tol / 8), progress)
    start = shaped_like(init, problem.stop_gradient().outward(reached.params))
    reached, second = driver.solve(LBFGS(problem, start), driver.remainder(budget, first), progress)
    return reached, driver.joined(first, second)


@jax.jit
def _finish_tuned(problem: Centred, reached: Any, info: Info, like: Linear) -> tuple[Linear, Info]:
    status = problem.stop_gradient().verdict(reached.params, lambda: reached.step, info._code)
    params = shaped_like(like, _differentiable(problem, reached.params))
    return _closed(problem, params, info, status)


@jax.jit
def _finish_plain(problem: Centred, reached: Linear, info: Info) -> tuple[Linear, Info]:
    intercept = shaped_like(reached, problem.family.level(by_class(reached))).intercept
    reached = Linear(reached.coef, intercept if problem.fit_intercept else jnp.zeros_like(intercept))
    frozen = problem.stop_gradient()
    inner = frozen.inward(reached)
    status = frozen.verdict(inner, lambda: Plain(frozen).newton_step(reached), info._code)
    if problem.penalty.l1 is not None:
        # An optimizer hovers about 0 and never lands there, but the support has to be known for the gradient.
        inner = with_exact_zeros(inner, frozen)
        reached = select(info._code == Status.CONVERGED.value, shaped_like(reached, frozen.outward(inner)), reached)
    moving = shaped_like(reached, _differentiable(problem, inner))
    return _closed(problem, straight_through(reached, moving), info, status)


def _differentiable(problem: Centred, solution: Linear) -> Linear:
    smooth = problem if problem.penalty.l1 is None else OnSupport.at(solution, problem)
    return problem.level(problem.outward(at_minimum(solution, smooth)))


def _closed(problem: Centred, params: Linear, info: Info, status: Array) -> tuple[Linear, Info]:
    params = driver.nan_if_invalid(info, params)
    return params, info._ended(Plain(problem).cost(params), status)
