"""Which solver a linear model gets, and running it. That follows from the shapes and the settings alone."""

import dataclasses
import enum
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxml._core.backend.control import in_stages, pytree, select, static, when
from jaxml._core.backend.linalg import eps
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled
from jaxml._core.info import Info, closed_form
from jaxml._core.linear import curvature, dependence, hessian, least_squares, piecewise, uncorrelated, wide
from jaxml._core.linear.family import Family
from jaxml._core.linear.objective import Linear, Penalty, mean_loss, pack, sizes_for
from jaxml._core.linear.problem import Problem, Survey, survey
from jaxml._core.linear.proximal import ProximalNewton
from jaxml._core.rows.rows import Rows
from jaxml._core.solve import driver
from jaxml._core.solve.driver import Budget
from jaxml._core.solve.lbfgs import LBFGS
from jaxml._core.solve.newton import Newton, Solution, Subproblem, minimise
from jaxml._core.solve.status import Status, first_status

_LEAST_STRIDE, _LEAST_SAMPLE = 8, 2**13
_LEAST_ROWS_PER_PARAMETER, _ROWS_PER_PARAMETER = 64, 256  # of a sample
_SAMPLE_STEPS, _SAMPLE_TOL = 20, 0.02


class Route(enum.Enum):
    DIRECT, PIECEWISE, PROXIMAL, EXACT_NEWTON, LBFGS = range(5)


@pytree
class Job:
    """Checked arguments. `classes` is the shape of the intercept, and `link` is for `survey`."""

    rows: Rows
    family: Family
    penalty: Penalty
    init: Linear | None
    budget: Budget
    classes: tuple[int, ...] = static()
    fit_intercept: bool = static()
    progress: bool | None = static()
    link: str | None = static()

    @property
    def scores(self) -> int:
        return max(self.classes, default=1)

    @property
    def width(self) -> int:
        """About the numbers that a pass computes for each row."""
        return self.scores * ((self.rows.n + 1) * self.scores if self.route is Route.EXACT_NEWTON else 1)

    @property
    def route(self) -> Route:
        rows = self.rows
        if is_direct(self.family, self.penalty, rows.m, rows.n, rows.is_sparse):
            return Route.DIRECT
        if self.family.slopes is not None:
            return Route.PIECEWISE
        if self.penalty.l1 is not None:
            return Route.PROXIMAL
        is_small = not self.family.is_quadratic and hessian.is_small(rows.m, rows.n, self.scores)
        return Route.EXACT_NEWTON if is_small else Route.LBFGS

    def surveyed(self, is_centred: bool, stride: int = 1, measures_all: bool = True) -> Survey:
        return survey(
            self.rows, self.family, self.penalty, self.fit_intercept, is_centred, self.link, stride, measures_all
        )

    def problem(self, found: Survey) -> Problem:
        problem = Problem.of(self.rows, self.family, self.penalty, self.fit_intercept, found)
        return dataclasses.replace(problem, starts_at_zero=self.init is None and found.sample is None)


def is_direct(family: Family, penalty: Penalty, m: int, n: int, is_sparse: bool) -> bool:
    is_wide = n > m and penalty.is_uniform and not is_sparse
    return family.is_quadratic and penalty.l1 is None and (is_wide or least_squares.has_gram(m, n, is_sparse))


class Outcome(NamedTuple):
    """What a solver leaves. `public` is where an optimizer ended, `inverse` is from the direct solver, `basis` is from
    `Piecewise`, and `difference` is from `lost_difference`."""

    survey: Survey
    solution: Solution
    info: Info
    public: Array | None = None
    inverse: least_squares.Inverse | None = None
    basis: piecewise.Basis | None = None
    difference: Array | None = None


def solve(job: Job) -> Outcome:
    route, rows = job.route, job.rows
    if route is Route.DIRECT:
        return _direct(job)
    if route is Route.PIECEWISE:
        return _piecewise(job)
    is_ridge = job.penalty.l1 is None and job.penalty.is_uniform
    if is_ridge and job.init is None and not rows.is_sparse and wide.suits_iterative_fit(rows.m, rows.n):
        return _in_row_space(job)
    return _by_newton(job)


@compiled
def _direct(job: Job) -> Outcome:
    is_centred = job.fit_intercept or job.rows.n <= job.rows.m  # whitening needs no intercept for that
    found = job.surveyed(is_centred, 0)
    theta, inverse = least_squares.solve(job.problem(found))
    zero = xp.zeros((), theta.dtype)
    info = closed_form(zero, job.budget.history, job.budget.valid)
    return Outcome(found, Solution(theta, theta, zero + np.inf), info, inverse=inverse)


def _piecewise(job: Job) -> Outcome:
    rows = job.rows
    is_few = rows.n < min(curvature.FEW_COLUMNS, rows.m) and not rows.is_in_parts
    whitens = is_few and job.penalty.l1 is None and job.init is None
    problem = job.problem(found := job.surveyed(job.fit_intercept or whitens))
    own, axes = uncorrelated.whitened(problem) if whitens else (problem, None)
    (solution, basis), info = driver.solve(piecewise.Piecewise(own, _start(own, job.init, 1)), job.budget, job.progress)
    if axes is None:
        return Outcome(found, _with_least_penalty(problem, solution, info), info, basis=basis)
    params = uncorrelated.in_own_columns(solution.params, axes)
    return Outcome(found, Solution(params, params, solution.slack), info, basis=basis)


def _in_row_space(job: Job) -> Outcome:
    found = job.surveyed(job.fit_intercept)
    space, reduced = wide.row_space(job.rows.with_origin(found.origin), job.fit_intercept)
    inner = _by_newton(dataclasses.replace(job, rows=reduced), in_row_space=True)
    return Outcome(found, _in_all_columns(space, inner), inner.info)


@compiled
def _in_all_columns(space: wide.RowSpace, inner: Outcome) -> Solution:
    def converted(theta: Array) -> Array:
        origin = 0 if inner.survey.origin is None else inner.survey.origin
        score = theta[:, -1] - xp.sum(theta[:, :-1] * origin, axis=1)
        return space.params(pack(theta[:, :-1], score))

    return inner.solution._replace(params=converted(inner.solution.params), step=converted(inner.solution.step))


def _stride(job: Job) -> int:
    """One row in how many make the sample, or 1 for none. A Newton step with the Hessian of `s` rows leaves about
    `n / s` of the cost's excess."""
    rows, size = job.rows, job.scores * (job.rows.n + 1)
    stride = max(rows.m // max(_ROWS_PER_PARAMETER * size, _LEAST_SAMPLE), _LEAST_STRIDE)
    is_long = rows.m // stride >= max(_LEAST_ROWS_PER_PARAMETER * size, _LEAST_SAMPLE)
    is_smooth = job.route in (Route.EXACT_NEWTON, Route.LBFGS) and not job.family.is_quadratic
    can_sample = not rows.is_sparse and rows.shards is None and curvature.has_dense_blocks(rows.m, rows.n, job.scores)
    return stride if is_long and is_smooth and can_sample else 1


def _by_newton(job: Job, in_row_space: bool = False) -> Outcome:
    is_exact = job.route is Route.EXACT_NEWTON
    found = job.surveyed(job.fit_intercept or is_exact, _stride(job), is_exact)
    problem = job.problem(found)
    if is_exact:
        problem = dataclasses.replace(problem, rows=problem.rows.densified())
    elif job.rows.is_sparse or (job.route is Route.LBFGS and not problem.has_sample):
        problem = dataclasses.replace(problem, rows=_for_many_passes(problem.rows, sizes_for(job.scores)["width"]))
    start = _start(problem, job.init, job.scores)
    subproblem: Subproblem = (
        hessian.ExactNewton() if is_exact else LBFGS() if job.route is Route.LBFGS else ProximalNewton()
    )
    if job.family.is_quadratic and job.route is Route.LBFGS and job.penalty.is_uniform:
        solution, info = _toward_least_norm(problem, start, job)
    elif problem.has_sample:
        solution, info = _from_sample(Newton(problem, subproblem, start), job)
    else:
        solution, info = minimise(Newton(problem, subproblem, start), job.budget, job.progress)
    if not (is_exact or in_row_space):
        solution = _with_least_penalty(problem, solution, info)
    return Outcome(found, solution, info)


_for_many_passes = compiled(Rows.for_many_passes)


@compiled
def _start(problem: Problem, init: Linear | None, scores: int) -> Array:
    theta = xp.zeros((scores, problem.rows.n + 1), problem.rows.dtype) if init is None else problem.from_public(init)
    if problem.family.is_user_defined and problem.fit_intercept and init is None:  # its scores may be in y's units
        rows, (y, w) = problem.rows, problem.rows.vectors
        at_mean = pack(theta[:, :-1], xp.sum(w / rows.weight * (y[:, 0] if y.ndim == 2 else y)))
        there, here = (mean_loss(problem.family, each, rows) for each in (at_mean, theta))
        theta = select(xp.isfinite(there) & ~(here <= there), at_mean, theta)
    return theta if (bounds := problem.bounds) is None else xp.clip(theta, *bounds)


@compiled
def _with_least_penalty(problem: Problem, solution: Solution, info: Info) -> Solution:
    params = dependence.with_least_penalty(problem, solution.params, info._code == Status.CONVERGED.value)
    saved = (
        problem.penalty.value(solution.params[:, :-1]) - problem.penalty.value(params[:, :-1])
    ) / problem.rows.weight
    return solution._replace(params=params, slack=solution.slack + saved)


def _from_sample(method: Newton, job: Job) -> tuple[Solution, Info]:
    """Solve the sample roughly, and then all the rows from there. If the sample has misled, start again without it.

    These are three turns of one loop, so the solver is compiled once.
    """
    budget, start = job.budget, method.init

    def stage(turn: Array, before: tuple[Solution, Info]) -> tuple[Solution, Info]:
        first, ceiling, own, is_wanted = _stage(turn, start, budget, job.init is None, *before)
        problem = dataclasses.replace(method.problem, on_sample=own.is_quiet)  # type: ignore[type-var]
        return when(
            is_wanted, lambda: minimise(Newton(problem, method.subproblem, first, ceiling), own, job.progress), before
        )

    zero: Any = np.zeros((), start.dtype)
    history: Any = None if budget.history is None else np.zeros(budget.history, zero.dtype)
    unstarted = Info(first_status(), zero.astype(np.int32), zero, history)
    return in_stages(3, stage, (Solution(start, start, zero), unstarted))


@compiled
def _stage(turn: Array, start: Array, budget: Budget, may_sample: bool, last: Solution, info: Info) -> tuple[Any, ...]:
    """Its start, its ceiling, its budget, and whether it runs."""
    on_sample, from_guess = turn == 0, (turn == 1) & (info._code == Status.CONVERGED.value)
    steps, tol = xp.where(on_sample, _SAMPLE_STEPS, budget.max_steps), xp.where(on_sample, _SAMPLE_TOL, budget.tol)
    has_failed = (info._code == Status.DIVERGED.value) | (info._code == Status.INVALID_INPUT.value)
    may_sample &= (budget.tol > 0) & (budget.max_steps >= _SAMPLE_STEPS)
    return (
        select(from_guess, last.params, start),
        xp.where(from_guess, info.cost + abs(info.cost), np.inf),
        dataclasses.replace(budget, max_steps=steps, tol=tol, is_quiet=on_sample),
        (turn == 1) | (on_sample & may_sample) | ((turn == 2) & has_failed),
    )


def _toward_least_norm(problem: Problem, start: Array, job: Job) -> tuple[Solution, Info]:
    """A preconditioner would pick another of many solutions, so it only finishes what plain steps from 0 have left."""
    budget, plain = job.budget, dataclasses.replace(problem, is_least_norm=True)
    steps = xp.where(problem.penalty.l2 == 0, budget.max_steps - budget.max_steps // 4, 0)
    own = dataclasses.replace(budget, max_steps=steps, tol=budget.tol / 8)
    reached, first = minimise(Newton(plain, LBFGS(), xp.zeros_like(start)), own, job.progress)
    start = select(problem.penalty.l2 == 0, reached.params, start)
    solution, second = minimise(Newton(problem, LBFGS(), start), driver.remainder(budget, first), job.progress)
    # Steps that gain nothing have only magnified rounding along the other solutions.
    is_idle = (problem.penalty.l2 == 0) & (first.cost - second.cost <= 16 * eps(start.dtype) * first.cost)
    return select(is_idle, reached, solution), driver.joined(first, second)
