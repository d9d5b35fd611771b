"""The fit of any family: from checked arguments to the public parameters, with their status and their gradients."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxml._core.backend import platform
from jaxml._core.backend.control import FALSE, Scalar, stop_gradient, when
from jaxml._core.backend.derivatives import with_gradient_of, with_rule
from jaxml._core.backend.linalg import eps, nan_unless
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled, kernel
from jaxml._core.evaluation import evaluate_solver, is_one_program
from jaxml._core.info import Info, report
from jaxml._core.inputs import checks, placement, settings
from jaxml._core.inputs.solver_settings import as_budget, as_descent
from jaxml._core.linear import differences, least_squares, piecewise, routes, separation
from jaxml._core.linear.descent import PublicCost, as_solution
from jaxml._core.linear.family import Family, largest_exponent
from jaxml._core.linear.objective import Linear, Penalty, as_public, by_class, mean_loss, mean_statistic, pack
from jaxml._core.linear.problem import Problem
from jaxml._core.linear.proximal import OnSupport
from jaxml._core.linear.routes import Job, Outcome, Route
from jaxml._core.linear.verbs import as_linear
from jaxml._core.rows.shards import local
from jaxml._core.solve.implicit import at_minimum
from jaxml._core.solve.optimizers import Descent, descend
from jaxml._core.solve.status import Status, first_status

_TOLS = 1e-4, 1e-9
_SMALL = 2**18  # numbers in a table whose final cost is quicker to measure than to doubt


class Options(NamedTuple):
    """The keywords that the fits of all families share, as the user gave them. The model may add its `link`."""

    fit_intercept: bool = True
    optimizer: Any = None
    init: Any = None
    max_steps: Scalar = 1000
    tol: Scalar | None = None
    history: bool = False
    progress: bool | None = None
    batch_size: int | None = None
    key: Any = 0
    unroll: bool = False
    link: str | None = None


class Fitted(NamedTuple):
    """`loss` is the cost without the penalty, or the mean of the family's `statistic` if it has one."""

    params: Linear
    info: Info
    loss: Array


def fit(
    name: str, family: Family, data: checks.Checked, penalty: Penalty, options: Options, classes: tuple[int, ...] = ()
) -> Fitted:
    """Minimise the mean of the family's loss, plus the penalty. `classes` is `(K,)` if there is a score for each class,
    and `name` is for the warning."""
    return Fitted(*fit_and_weigh(name, family, data, penalty, options, classes)[:3])


def fit_and_weigh(
    name: str, family: Family, data: checks.Checked, penalty: Penalty, options: Options, classes: tuple[int, ...] = ()
) -> tuple[Linear, Info, Array, Array]:
    """`fit`, and the total weight of the rows."""
    fit_intercept = settings.flag("fit_intercept", options.fit_intercept)
    progress = None if options.progress is None else settings.flag("progress", options.progress)
    budget = as_budget(options.max_steps, options.tol, options.history, data.dtype, _TOLS)
    descent = as_descent(options.optimizer, options.batch_size, options.key, options.unroll, budget, data.X)
    init = None if options.init is None else as_linear("init", options.init, data, classes)
    data = data._replace(tags=data.tags._replace(csr=_suits_csr(family, penalty, data)))
    rows = placement.for_fit(data, family, penalty, init, budget, on_device=descent is not None, propagates_nan=True)
    platform.require_memory(
        (40 * rows.n + 8 * rows.m * rows.is_sparse) * max(classes, default=1) * rows.dtype.itemsize,
        f"A model of {rows.n:,} columns and {max(classes, default=2):,} classes",
        "Use fewer columns or classes.",
    )
    job = Job(rows, family, penalty, init, budget.given(rows.valid), classes, fit_intercept, progress, options.link)
    is_direct = descent is None and job.route is Route.DIRECT
    if is_direct:
        least_squares.require_memory(rows.m, rows.n, rows.dtype)

    def solve(rows: Any, init: Linear | None, used: Any) -> Fitted:
        own = dataclasses.replace(job, rows=rows, init=init)
        fitted, outcome = _fit(own, descent)
        names = data.names or (range(rows.n) if used is None else used)
        # `tol=0` asks for a number of steps, which must not silence a solver that takes none.
        report(name, fitted.info, 1 if is_direct else budget.tol, lambda status: _blame(status, own, outcome, names))
        return fitted

    is_compacted = descent is None and not is_direct and penalty.is_uniform
    fitted = on_used_columns(solve, rows, init) if is_compacted else solve(rows, init, None)
    return *fitted, local(rows.weight)


def _suits_csr(family: Family, penalty: Penalty, data: checks.Checked) -> bool:
    """A `CSR` cannot be centred, which least squares and `l1` need at any offset. So they take only a large one that
    has none, for which compiling the whole solver would take longer than the fit."""
    if penalty.l1 is None and not family.is_of_residuals:
        return True
    return family.slopes is None and placement.is_large_without_offsets(data)


def on_used_columns(
    solve: Callable[[Any, Any, Any], tuple[Any, ...]], rows: Any, init: Linear | None
) -> tuple[Any, ...]:
    """`solve(rows, init, used)`, which gives the parameters and the outcome first, without the empty columns of sparse
    rows. Their coefficients are 0."""
    own, used = placement.used_columns(rows)
    if used is None:
        return solve(rows, init, None)
    params, info, *rest = solve(own, init and init._replace(coef=placement.of_used_columns(init.coef, used)), used)
    return params._replace(coef=placement.in_all_columns(params.coef, used, rows.n, info)), info, *rest


def _fit(job: Job, descent: Descent | None) -> tuple[Fitted, Any]:
    if descent is None:
        is_short = is_one_program(job.rows, 4 * job.scores, job.budget, job.progress)
        fitted, outcome = evaluate_solver(_by_default_solver, job, is_one_program=is_short)
    elif descent.unrolls:
        return _unrolled(job, descent), None
    else:
        outcome = _descend(fixed := stop_gradient(job), descent)
        fitted = _finish(fixed, outcome)
    # None of the solver is differentiated, and the rule for the gradients is traced only if they are asked for.
    result = fitted.params, fitted.loss, fitted.info.cost
    params, loss, cost = with_gradient_of(result, lambda given: _at_minimum(*given), (job, outcome))
    return Fitted(params, dataclasses.replace(fitted.info, cost=cost), loss), outcome


def _by_default_solver(job: Job) -> tuple[Fitted, Outcome]:
    outcome = routes.solve(job)
    if job.route not in (Route.DIRECT, Route.EXACT_NEWTON):
        outcome = outcome._replace(difference=_lost_difference(job, outcome))
    return _finish(job, outcome), outcome._replace(survey=outcome.survey._replace(sample=None))


@compiled
def _lost_difference(job: Job, outcome: Outcome) -> Array:
    return differences.lost_difference(job.problem(outcome.survey), outcome.solution.params, job.budget.tol)


def _descend(job: Job, descent: Descent) -> Outcome:
    problem, exact, least = job.problem(found := job.surveyed(job.fit_intercept)), None, None
    if job.family.has_corner:
        budget = as_budget(1000, None, False, job.rows.dtype, _TOLS).given(job.budget.valid)
        exact = routes.solve(dataclasses.replace(job, budget=budget, init=None, progress=False))
        least = xp.where(exact.info.converged, exact.info.cost, 0)
    reached, info = descend(PublicCost(problem, least), job.rows, _first(job), descent, job.budget, job.progress)
    solution, public, info = as_solution(problem, reached, info)
    return Outcome(found, solution, info, public) if exact is None else exact._replace(info=info, public=public)


def _first(job: Job) -> Linear:
    zeros: Any = np.zeros((job.scores, job.rows.n + 1), job.rows.dtype)
    return job.init or as_public(zeros, job.classes)


def _unrolled(job: Job, descent: Descent) -> Fitted:
    problem = Problem(job.rows, job.family, job.penalty, None, None, job.fit_intercept)  # type: ignore[arg-type]
    return _as_reached(job, *descend(PublicCost(problem), job.rows, _first(job), descent, job.budget, job.progress))


@kernel
def _as_reached(job: Job, params: Linear, info: Info) -> Fitted:
    params = params._replace(intercept=params.intercept * job.fit_intercept)
    loss = info.cost - job.penalty.value(by_class(params).coef) / job.rows.weight
    if job.family.statistic is not None:
        loss = mean_statistic(job.family, pack(*by_class(params)), job.rows)
    return Fitted(params, info, loss)


@compiled
def _finish(job: Job, outcome: Outcome) -> Fitted:
    problem, theta = job.problem(outcome.survey), outcome.solution.params
    public = problem.uncentred(theta) if outcome.public is None else outcome.public
    penalty = job.penalty.value(public[:, :-1]) / job.rows.weight
    loss = _loss(job, outcome, public, penalty)
    cost = xp.sum(loss) + penalty
    if job.family.statistic is not None:
        loss = mean_statistic(problem.family, theta, problem.rows)
    status = _status(problem, outcome, cost)
    params, loss, cost = nan_unless(status != Status.INVALID_INPUT.value, (as_public(public, job.classes), loss, cost))
    return Fitted(params, outcome.info._ended(cost, status), loss)


def _loss(job: Job, outcome: Outcome, public: Array, penalty: Array) -> Array:
    """Of the `public` parameters. The solver's own cost saves a pass over a large table, if it is as good."""
    rows, cost, origin = job.rows, outcome.info.cost, outcome.survey.origin
    if outcome.inverse is not None or rows.m * rows.n <= _SMALL:
        return mean_loss(job.family, public, rows)
    doubtful = (outcome.solution.slack > 1e-7 * abs(cost)) | (job.family.is_quadratic & (cost - penalty < cost / 16))
    if origin is not None:
        # The solver works on centred columns. A prediction does not, so large offsets round it.
        rounding = eps(rows.dtype) * xp.max(xp.sum(abs(public * pack(origin, 1)), axis=1))
        doubtful |= rounding**2 > 1e-8 * abs(cost - penalty)
    return when(doubtful, lambda: mean_loss(job.family, public, rows), cost - penalty)


def _status(problem: Problem, outcome: Outcome, cost: Array) -> Array:
    rows, family, status = problem.rows, problem.family, outcome.info._code
    is_invalid, is_lost = status == Status.INVALID_INPUT.value, FALSE
    if outcome.inverse is not None:
        is_invalid, is_lost = is_invalid | ~xp.isfinite(cost), outcome.inverse.is_lost
    if problem.columns is not None:
        is_invalid |= ~xp.all(problem.columns.mean_square < np.inf)
    if family.is_exponential:  # a row with a billionth of the weight may then be past the largest exponent
        is_lost = outcome.info.cost > math.exp(largest_exponent(rows.dtype)) / 1e9
    if outcome.difference is not None:
        is_lost |= xp.any(outcome.difference != 0)
    cases = [(is_invalid, Status.INVALID_INPUT)]
    if problem.classes is not None:
        cases += [(problem.classes.only_one, Status.ONE_CLASS)]
    if family.is_user_defined:
        cases += [(separation.is_concave(rows, family, outcome.solution.params), Status.NOT_CONVEX)]
    return first_status(*cases, (is_lost & (status == Status.CONVERGED.value), Status.STALLED), otherwise=status)


def _blame(status: Status, job: Job, outcome: Any, names: Any) -> str:
    if status in (Status.STALLED, Status.MAX_STEPS) and outcome is not None and outcome.difference is not None:
        return differences.blame(np.asarray(outcome.difference), names)
    if status not in (Status.SEPARABLE, Status.UNBOUNDED):
        return ""
    found, solution, cost, penalty = jax.device_get(
        stop_gradient((outcome.survey, outcome.solution, outcome.info.cost, job.penalty))
    )
    is_complete = found.classes is not None and cost < found.classes.separated
    return separation.blame(solution.params if is_complete else solution.step, penalty, found.columns, names, status)


@kernel
def _at_minimum(job: Job, outcome: Outcome) -> tuple[Linear, Array, Array]:
    """The parameters, the loss and the cost, with the derivatives of the minimum in whatever `job` is traced in."""
    found, theta = outcome.survey, outcome.solution.params
    if outcome.inverse is None and not job.fit_intercept and found.origin is not None:
        found, theta = found._replace(origin=None), pack(theta[:, :-1], 0)
    problem = job.problem(found)
    if outcome.inverse is not None:
        theta = with_rule(least_squares.differentiable, theta, problem, outcome.inverse)
    else:
        smooth = problem if outcome.basis is None else piecewise.on_basis(problem, theta, outcome.basis)
        support = None if job.penalty.l1 is None else OnSupport.at(theta, smooth)
        theta = at_minimum(theta, smooth) if support is None else support.held(at_minimum(theta, support))
    loss = mean_loss(problem.family, theta, problem.rows)
    cost = xp.sum(loss) + job.penalty.value(theta[:, :-1]) / job.rows.weight
    if job.family.statistic is not None:
        loss = mean_statistic(problem.family, theta, problem.rows)
    is_valid = outcome.info._code != Status.INVALID_INPUT.value
    return nan_unless(is_valid, (as_public(problem.uncentred(theta), job.classes), loss, cost))
