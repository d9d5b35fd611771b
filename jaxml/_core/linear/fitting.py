"""The fit of any family: choose the subproblem, run the driver, and give the result its status and its gradients."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array

from jaxml._core.backend import compat, platform
from jaxml._core.backend.control import Scalar, pytree, select, stacked, static, stop_gradient
from jaxml._core.backend.linalg import set_at
from jaxml._core.backend.namespace import is_concrete, is_traced, on_host, to_host, xp
from jaxml._core.backend.programs import kernel
from jaxml._core.data import inputs, settings
from jaxml._core.data.rows import Rows
from jaxml._core.data.shards import local
from jaxml._core.data.sparse_formats import compacted
from jaxml._core.host import compiled_if_traced
from jaxml._core.linear import hessian, least_squares, piecewise, separation
from jaxml._core.linear.descent import PublicCost, as_solution
from jaxml._core.linear.family import Family
from jaxml._core.linear.objective import Linear, Penalty, as_public, by_class, mean_loss, mean_statistic, pack, unpack
from jaxml._core.linear.outcome import Outcome, differentiable, final_status, loss_and_cost
from jaxml._core.linear.path import Path, suits_together, together
from jaxml._core.linear.problem import Problem, sized
from jaxml._core.linear.proximal import ProximalNewton
from jaxml._core.linear.ridge_path import RidgePath, ridge_path
from jaxml._core.linear.verbs import as_linear
from jaxml._core.linear.wide import InRowSpace
from jaxml._core.solve import driver
from jaxml._core.solve.driver import Budget
from jaxml._core.solve.implicit import straight_through, with_gradient_of
from jaxml._core.solve.lbfgs import LBFGS
from jaxml._core.solve.newton import Newton, Solution, Subproblem
from jaxml._core.solve.optimizers import Descent, as_descent, descend
from jaxml._core.solve.status import Info, Status, closed_form
from jaxml._core.threads import without_blas_threads

T = TypeVar("T")
_TOLS = 1e-4, 1e-9


class Options(NamedTuple):
    """The keywords that the fits of all families share, as the user gave them.

    The model may add its `link`, for `Problem.of`, and a factorisation that is `shared` with other targets.
    """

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
    shared: least_squares.Shared | None = None


class Fitted(NamedTuple):
    """`loss` is the cost without the penalty, or the mean of the family's `statistic` if it has one."""

    params: Linear
    info: Info
    loss: Array


class _Finished(NamedTuple):
    """`Fitted`, and the `separation.divergence` of a concrete fit of separable classes."""

    params: Linear
    info: Info
    loss: Array
    diverging: Array | None


@pytree
class _Job:
    """Checked arguments. `classes` is the shape of the intercept."""

    rows: Any
    family: Family
    penalty: Penalty
    init: Linear | None
    budget: Budget
    classes: tuple[int, ...] = static()
    fit_intercept: bool = static()
    progress: bool | None = static()
    link: str | None = static()
    shared: least_squares.Shared | None = static()

    @property
    def scores(self) -> int:
        return max(self.classes, default=1)


def fit(
    name: str, family: Family, data: inputs.Checked, penalty: Penalty, options: Options, classes: tuple[int, ...] = ()
) -> Fitted:
    """Minimise the mean of the family's loss, plus the penalty. `classes` is `(K,)` if there is a score for each class,
    and `name` is for the warning."""
    return Fitted(*fit_and_weigh(name, family, data, penalty, options, classes)[:3])


def fit_and_weigh(
    name: str, family: Family, data: inputs.Checked, penalty: Penalty, options: Options, classes: tuple[int, ...] = ()
) -> tuple[Linear, Info, Array, Array]:
    """`fit`, and the total weight of the rows."""
    init, progress = options.init, options.progress
    fit_intercept = settings.flag("fit_intercept", options.fit_intercept)
    progress = None if progress is None else settings.flag("progress", progress)
    budget = driver.as_budget(options.max_steps, options.tol, options.history, data.dtype, _TOLS)
    descent = as_descent(options.optimizer, options.batch_size, options.key, options.unroll, budget, data.X)
    init = None if init is None else as_linear("init", init, data, classes)
    if (ridge := _ridge_path(family, data, penalty, options)) is not None:
        return *_on_path(ridge, penalty, budget.history), ridge.weight
    is_smooth = penalty.l1 is None and family.derivatives is not None and not family.is_of_residuals
    has_path = descent is None and _runs_to_the_end(budget) and family.slopes is None and inputs.are_blocks(data)
    # A direct solver under `vmap` shares its Gram matrix as it is.
    path = Path.of(penalty, family, init, budget) if has_path and (is_smooth or penalty.l1 is not None) else None
    if path is not None:
        mapped, penalty = penalty, path.at(penalty, path.values[-1])
    rows = placed(data, is_smooth, descent, family, penalty, init, budget)
    platform.require_memory(
        (40 * rows.n + 8 * rows.m * rows.is_sparse) * max(classes, default=1) * rows.dtype.itemsize,
        f"A model of {rows.n:,} columns and {max(classes, default=2):,} classes",
        "Use fewer columns or classes.",
    )
    budget = dataclasses.replace(budget, valid=rows.valid)
    shared = options.shared if rows.is_on_host else None
    job = _Job(rows, family, penalty, init, budget, classes, fit_intercept, progress, options.link, shared)
    if path is not None:
        return *path.picked(mapped, _along(path, job)), rows.weight
    if descent is not None:
        fitted = _unrolled(job, descent) if descent.unrolls else _finish(job, _descend(stop_gradient(job), descent))
    elif _is_direct(job):
        least_squares.require_memory(rows)
        budget = dataclasses.replace(budget, tol=np.ones((), rows.dtype))  # `tol=0` must not silence its warning
        fitted = _fit(job)
    elif not penalty.is_uniform:
        fitted = _fit(job)
    else:
        fitted = _Finished(
            *on_used_columns(lambda rows, init: _fit(dataclasses.replace(job, rows=rows, init=init)), rows, init)
        )
    detail = ""
    if fitted.diverging is not None:
        used = compacted(job.rows.columns[0])[1] if _is_compacted(job, descent) else range(rows.n)  # type: ignore[union-attr]
        detail = separation.blame(fitted.diverging, data.names or used, fitted.info.status)
    driver.report(name, fitted.info, budget, detail)
    result = fitted.params, fitted.info, fitted.loss, local(rows.weight)
    return result if is_traced(result) else jax.device_put(result)


def placed(data: inputs.Checked, may_compress: bool, descent: Descent | None, *others: Any) -> Any:
    """Sparse rows stay on the host if they `may_compress`, unless a column is so full that it may have an offset to
    subtract. `others` are the fit's other arguments."""
    given = data._replace(tags=data.tags._replace(compressed=may_compress))
    rows: Any = inputs.placed(given, others, fitting=True, in_one_array=descent is not None)
    is_full = rows.is_sparse and rows.is_on_host and rows.columns[0].shares(rows.w).max() > 0.95
    return inputs.placed(data, fitting=True, in_one_array=True) if is_full else rows


def _runs_to_the_end(budget: Budget) -> bool:
    """If not, the result depends on the start, and so on the other fits of a path."""
    return not is_traced(budget) and budget.history is None and budget.tol > 0 and bool(budget.max_steps >= 100)


def _along(path: Path, job: _Job) -> Fitted:
    """The fits at all the values of `path`. From the strongest penalty down, each starts where the last ended."""
    with on_host(), without_blas_threads(not sized(job.rows, job.scores).is_small):
        job = _on_host(job)
        problem, before, fits = _problem(job), None, []
        if suits_together(problem, path) and (found := together(problem, path, job.budget.tol)):
            return Fitted(unpack(problem.uncentred(found[0])), found[1], found[1].cost)
        wide = _in_row_space(job, dataclasses.replace(problem, penalty=path.at(job.penalty, path.values[0])))
        for value in path.values[::-1]:
            own = dataclasses.replace(job, penalty=path.at(job.penalty, value))
            solved = _solve(own, dataclasses.replace(wide.problem if wide else problem, penalty=own.penalty), before)
            outcome = solved.in_columns_of(dataclasses.replace(problem, penalty=own.penalty), wide)
            fits.append(Fitted(*_finish(own, outcome)[:3]))
            before = solved if fits[-1].info.converged else None
    return stacked(fits[::-1])


def _is_direct(job: _Job) -> bool:
    is_ridge = job.family.is_quadratic and job.penalty.l1 is None
    return is_ridge and least_squares.suits(job.rows) and (job.penalty.is_uniform or job.rows.n <= job.rows.m)


def _is_compacted(job: _Job, descent: Descent | None) -> bool:
    return job.rows.is_sparse and descent is None and job.penalty.is_uniform


def _ridge_path(family: Family, data: inputs.Checked, penalty: Penalty, options: Options) -> RidgePath | None:
    is_ridge = family.is_quadratic and penalty.l1 is None and penalty.is_uniform and options.optimizer is None
    rows = inputs.as_blocks(data) if is_ridge and is_traced(penalty) else None
    return None if rows is None else ridge_path(rows, options.fit_intercept)


@kernel
def _on_path(path: RidgePath, penalty: Penalty, history: int | None) -> Fitted:
    params, loss = path.at(penalty.l2)
    cost = loss + penalty.value(params.coef) / path.weight
    return Fitted(params, closed_form(cost, history), loss)


def on_used_columns(solve: Callable[[Any, Any], tuple[Any, ...]], rows: Any, init: Linear | None) -> tuple[Any, ...]:
    """`solve(rows, init)`, which gives the parameters and the outcome first, without the empty columns of sparse rows.
    Their coefficients are 0."""
    if not rows.is_sparse or is_traced(rows.columns[0]):
        return solve(rows, init)
    X, used = compacted(rows.columns[0])
    init = init and init._replace(coef=(init.coef if is_traced(init) else np.asarray(init.coef))[used])
    params, info, *rest = solve(dataclasses.replace(rows, columns=(X, *rows.vectors)), init)
    with on_host(is_concrete(params, info)):
        given = to_host((params, info)) if xp.on_host else (params, info)
        return jax.device_put(_in_all_columns(*given, used, rows.n)), info, *rest


@compiled_if_traced
def _in_all_columns(params: Linear, info: Info, used: Array, n: int) -> Linear:
    zeros = xp.zeros((n, *params.coef.shape[1:]), params.coef.dtype)
    return params._replace(coef=set_at(driver.nan_if_invalid(info, zeros), used, params.coef))


def _fit(job: _Job) -> _Finished:
    """Under `jit`, and for a brief fit under `vmap`, it is one program. A concrete fit runs on the host."""
    is_brief = isinstance(job.rows, Rows) and driver.is_brief(job.rows, 4 * job.scores, job.budget, job.progress)
    if compat.is_staging():
        return _staged_fit(job)
    fixed = stop_gradient(job)
    if is_brief and is_traced(fixed):
        return _staged_fit(job)
    # A pass over sparse rows on the device can be quicker than a step of Python, so their loop is compiled.
    is_long = job.rows.is_on_host and (job.rows.is_sparse or not sized(job.rows, job.scores).is_small)
    is_compiled = not job.rows.is_on_host and (job.rows.is_sparse or job.family.slopes is not None)
    with on_host(not is_traced(fixed) and (_is_direct(job) or not is_compiled)), without_blas_threads(is_long):
        if xp.on_host and job.rows.is_on_host and not is_traced(job):
            problem = _problem(job := _on_host(job))
            wide = _in_row_space(job, problem)
            return _finish(job, _solve(job, wide.problem if wide else problem).in_columns_of(problem, wide))
        outcome = _solve(_on_host(fixed) if xp.on_host else fixed)._replace(last=None)
    with on_host(not is_traced(job)):
        return _finish(*((_on_host(job), _on_host(outcome)) if xp.on_host else (job, outcome)))


def _in_row_space(job: _Job, problem: Problem) -> InRowSpace | None:
    """A smaller problem to solve instead, if there is one. There is none with `init`, which need not be a sum of rows,
    or for several targets, which share a factorisation already."""
    return InRowSpace.if_quicker(problem, job.scores) if job.init is None and job.shared is None else None


@kernel
def _staged_fit(job: _Job) -> _Finished:
    return _finish(job, _solve(stop_gradient(job)))


def _on_host(tree: T) -> T:
    """`tree` with NumPy arrays, but for the columns of its rows."""

    def convert(node: Any) -> Any:
        return (
            dataclasses.replace(node, weight=to_host(node.weight), origin=to_host(node.origin))
            if isinstance(node, Rows)
            else to_host(node)
        )

    return jax.tree.map(convert, tree, is_leaf=lambda node: isinstance(node, Rows))


def _problem(job: _Job) -> Problem:
    measure = not _is_direct(job)
    return Problem.of(job.rows, job.family, job.penalty, job.fit_intercept, job.scores, measure=measure, link=job.link)


def _solve(job: _Job, problem: Problem | None = None, before: Outcome | None = None) -> Outcome:
    """`before` is the outcome at the previous penalty of a path."""
    problem, budget, progress = problem or _problem(job), job.budget, job.progress
    if _is_direct(job):
        solution, info, inverse, lost = least_squares.solve(problem, budget, job.shared if xp.on_host else None)
        return Outcome(problem, solution, info, None, inverse, lost)

    start, (l2, l1, _) = before.solution.params if before else _start(problem, job.init, job.scores), job.penalty
    if job.family.slopes is not None:
        (solution, basis), info = driver.solve(piecewise.Piecewise(problem, start), budget, progress)
        return Outcome(problem, solution, info, basis=basis)
    if job.family.is_quadratic and l1 is None and job.penalty.is_uniform and (is_traced(l2) or l2 == 0):
        return Outcome(problem, *_toward_least_norm(problem, start, budget, progress))
    subproblem: Subproblem = LBFGS()
    if l1 is not None:
        subproblem = ProximalNewton()
        if before and np.array_equal(l2, before.problem.penalty.l2):
            subproblem = ProximalNewton.resumed(problem, before.problem, before.last.point, before.last.memory)
            start = before.last.point.params
    elif not job.rows.is_sparse and hessian.is_small(job.rows.m, start.size):
        subproblem = hessian.DampedNewton()
    last, info = driver.last_iterate(Newton(problem, subproblem, start), budget, progress)
    return Outcome(problem, last.params, info, last=last.state if xp.on_host else None)


@compiled_if_traced
def _start(problem: Problem, init: Linear | None, scores: int) -> Array:
    theta = xp.zeros((scores, problem.rows.n + 1), problem.rows.dtype) if init is None else problem.from_public(init)
    if problem.family.is_foreign and problem.fit_intercept and init is None:  # its scores may be in the units of y
        rows, (y, w) = problem.rows, problem.rows.vectors
        at_mean = pack(theta[:, :-1], xp.sum(w / rows.weight * (y[:, 0] if y.ndim == 2 else y)))
        there, here = (mean_loss(problem.family, each, rows) for each in (at_mean, theta))
        theta = select(xp.isfinite(there) & ~(here <= there), at_mean, theta)
    return theta if (bounds := problem.bounds) is None else xp.clip(theta, *bounds)


def _toward_least_norm(problem: Problem, start: Array, budget: Budget, progress: bool | None) -> tuple[Solution, Info]:
    """A preconditioner would pick another of many solutions, so it only finishes what plain steps from 0 have left."""
    steps = xp.where(problem.penalty.l2 == 0, budget.max_steps - budget.max_steps // 4, 0)
    plain = Newton(dataclasses.replace(problem, least_norm=True), LBFGS(), xp.zeros_like(start))
    reached, first = driver.solve(plain, dataclasses.replace(budget, max_steps=steps, tol=budget.tol / 8), progress)
    solution, second = driver.solve(Newton(problem, LBFGS(), reached.params), driver.remainder(budget, first), progress)
    return solution, driver.joined(first, second)


def _descend(job: _Job, descent: Descent) -> Outcome:
    problem, exact, least = Problem.of(job.rows, job.family, job.penalty, job.fit_intercept, job.scores), None, None
    if job.family.has_corner:
        budget = driver.as_budget(1000, None, False, job.rows.dtype, _TOLS).given(job.budget.valid)
        exact = _solve(dataclasses.replace(job, budget=budget, init=None, progress=False))
        least = xp.where(exact.info.converged, exact.info.cost, 0)
    reached, info = descend(PublicCost(problem, least), job.rows, _first(job), descent, job.budget, job.progress)
    solution, public = as_solution(problem, reached, info)
    return Outcome(problem, solution, info, public) if exact is None else exact._replace(info=info, public=public)


def _first(job: _Job) -> Linear:
    zeros: Any = np.zeros((job.scores, job.rows.n + 1), job.rows.dtype)
    return job.init or as_public(zeros, job.classes)


def _unrolled(job: _Job, descent: Descent) -> _Finished:
    problem = Problem(job.rows, job.family, job.penalty, None, None, job.fit_intercept)  # type: ignore[arg-type]
    return _as_reached(job, *descend(PublicCost(problem), job.rows, _first(job), descent, job.budget, job.progress))


@kernel
def _as_reached(job: _Job, params: Linear, info: Info) -> _Finished:
    params = params._replace(intercept=params.intercept * job.fit_intercept)
    loss = info.cost - job.penalty.value(by_class(params).coef) / job.rows.weight
    if job.family.statistic is not None:
        loss = mean_statistic(job.family, pack(*by_class(params)), job.rows)
    return _Finished(params, info, loss, None)


@compiled_if_traced
def _finish(job: _Job, outcome: Outcome) -> _Finished:
    """The public parameters, with the gradients of the minimum in whatever `job` is traced in."""
    fixed, solution, info = outcome.problem, outcome.solution, outcome.info
    public = fixed.uncentred(solution.params) if outcome.public is None else outcome.public
    loss, cost = loss_and_cost(fixed, public, info.cost, solution.slack)
    problem, theta = fixed, solution.params
    if not xp.on_host:
        family = dataclasses.replace(job.family, label_origin=fixed.family.label_origin)
        problem = dataclasses.replace(
            fixed, rows=job.rows.with_origin(fixed.rows.origin), family=family, penalty=job.penalty
        )
        theta = differentiable(
            problem if outcome.basis is None else piecewise.on_basis(problem, theta, outcome.basis),
            theta,
            outcome.inverse,
        )
        public = straight_through(public, problem.uncentred(theta))
        loss = with_gradient_of(loss, lambda given: mean_loss(*given), (problem.family, theta, problem.rows))
        cost = straight_through(cost, loss + problem.penalty.value(theta[:, :-1]) / problem.rows.weight)
    if job.family.statistic is not None:
        loss = mean_statistic(problem.family, theta, problem.rows)
    params, loss, cost = driver.nan_if_invalid(info, (as_public(public, job.classes), loss, cost))
    status, diverging = final_status(outcome), None
    if xp.on_host and status in (Status.SEPARABLE, Status.UNBOUNDED):
        diverging = separation.divergence(fixed.rows, fixed.family, fixed.penalty, fixed.columns, solution)
    return _Finished(params, info._ended(cost, status), loss, diverging)
