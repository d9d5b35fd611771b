"""The exact minimum of a piecewise linear or quadratic loss, the pinball or Huber's, by the method of `multipliers`.

`l1` and the bounds are further corners, with a multiplier for each coefficient. Each step is a Newton step on the
smoothed cost, with an exact line search. Converged means that the duality gap is at most `tol²` times the cost.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import FALSE, pytree, select, stop_gradient
from jaxml._core.backend.linalg import eps, inner, matmul, safe_divide
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.quantiles import weighted_quantile
from jaxml._core.linear import curvature
from jaxml._core.linear.family import Family, Terms
from jaxml._core.linear.objective import pack, residual_sum, scores_at
from jaxml._core.linear.preconditioners import factorise
from jaxml._core.linear.problem import Problem
from jaxml._core.linear.whitening import products_of
from jaxml._core.rows.subsets import with_weight
from jaxml._core.solve.conjugate import conjugate_steps
from jaxml._core.solve.driver import Iterate, StepContext
from jaxml._core.solve.line_search import root_of_slope
from jaxml._core.solve.multipliers import Smoothed
from jaxml._core.solve.newton import Solution
from jaxml._core.solve.status import Status, first_status

_NARROWING = 4
_NEAR = 0.2
_RIDGE = 0.01  # the curvature that every row is given, as a share of a typical row's at the widest smoothing
_STIFFNESS = 3  # of a coefficient at a corner, against that of its column if every row had curvature
_L1_STIFFNESS = 40  # its limit under `l1`, against that of a row whose loss has the slopes of that penalty
_MANY_ROWS = 2**14
_OUTLYING = 5  # times the typical size of a residual


class Basis(NamedTuple):
    """What the gradients need of the solution: the rows' multipliers and residuals, and a width to hold it with."""

    multipliers: Float[Array, "m"]
    residuals: Float[Array, "m"]
    width: Array


class _State(NamedTuple):
    """The parameters are `theta + excess`, where `theta` obeys the bounds and has exact zeros. Those and the residuals
    are updated, not recomputed, so that the small ones keep all their digits."""

    theta: Array
    excess: Array
    of_coef: Array  # their multipliers
    residuals: Array
    of_rows: Array  # their multipliers
    width: Array
    size: Array  # of a typical residual
    least_size: Array
    renewed: Array
    gram: Array | None  # of all the rows, if the columns are few


@pytree
class Piecewise:
    """A method whose `params` are a `Solution` and its `Basis`."""

    problem: Problem
    init: Array

    def _smoothed(self, state: _State) -> Smoothed:
        family: Any = self.problem.family
        return Smoothed(state.of_rows, state.width, *family.slopes(*family.numbers))

    def _widest(self, state: _State) -> Array:
        """The width at which most rows have curvature."""
        _, _, low, high, own = self._smoothed(state)
        return xp.maximum(state.size / (high - low), own)

    @property
    def _shares(self) -> Array:
        return self.problem.rows.w / self.problem.rows.weight

    def start(self) -> tuple[Any, _State]:
        rows, theta = self.problem.rows, self.init
        r = rows.map(_residuals, self.problem.family, theta, blas=True)
        size = weighted_quantile(abs(r), self._shares, xp.asarray(0.25, r.dtype))
        size = xp.where(size > 0, size, _dot(self._shares, abs(r)))
        size = xp.maximum(size, float(np.finfo(r.dtype).tiny) ** 0.25)
        gram = None if rows.is_sparse or rows.n > curvature.FEW_COLUMNS else self._gram(xp.ones(r.shape, bool), False)
        state = _State(theta, 0 * theta, 0 * theta, r, 0 * r, size, size, eps(r.dtype) * size, xp.asarray(FALSE), gram)
        state = state._replace(width=self._widest(state))
        return self._result(state, 0 * theta, 0 * r), state

    def _result(self, state: _State, step: Array, u: Array) -> tuple[Solution, Basis]:
        width = xp.maximum(eps(u.dtype) ** 0.5 * self._widest(state), self._smoothed(state).own)
        return Solution(state.theta, step, xp.full_like(width, np.inf)), Basis(u, state.residuals, width)

    def _of_coef(self, state: _State, move: Any = 0) -> tuple[Array, Array, Array]:
        """The multipliers of the coefficients after `move`, their curvature, and how `theta` would change."""
        problem = self.problem
        if problem.l1 is None:
            return state.of_coef, state.of_coef, state.of_coef
        mean_square = pack(problem.columns.mean_square, 1)
        stiffness = _STIFFNESS * xp.where(mean_square > 0, mean_square, 1)
        if problem.penalty.bounds is None:
            _, _, low, high, _ = self._smoothed(state)
            like_a_row = _L1_STIFFNESS * problem.l1 * xp.sqrt(mean_square) / (high - low)
            stiffness = xp.where(like_a_row > 0, xp.minimum(stiffness, like_a_row), stiffness)
        give = state.width / stiffness
        wanted = state.excess + move + give * state.of_coef
        shrunk = xp.clip(-state.theta, wanted - give * problem.l1, wanted + give * problem.l1)
        change = problem.within_bounds(state.theta, shrunk)
        is_held = ((shrunk == -state.theta) & (problem.l1 > 0)) | (change != shrunk)
        slope = xp.where(is_held, (wanted - change) / give, problem.l1 * xp.sign(state.theta + change))
        return slope, is_held / give, change

    def step(self, at: Iterate, context: StepContext) -> Iterate:
        problem, state, shares = self.problem, at.state, self._shares
        smoothed, r = self._smoothed(state), state.residuals
        u, (v, stiffness, _) = smoothed.at(r), self._of_coef(state)
        aim, is_curved = smoothed.aim(r, u, state.renewed & (smoothed.own == 0))
        of_rows = self._rows_with(aim).sum(_sum_of_labels, blas=True) / problem.rows.weight
        grad = problem.l2 * (state.theta + state.excess) + v - of_rows
        grad = pack(grad[:, :-1], grad[:, -1] * problem.fit_intercept)
        direction = self._direction(state, grad, is_curved, stiffness)
        gain = problem.rows.map(_scores, direction, blas=True)
        weighted_gain, penalty = shares * gain, inner(problem.l2 * direction, direction)
        decrement, squares = _dot(weighted_gain, u - aim) - inner(grad, direction), weighted_gain * gain

        def derivatives(t: Array) -> tuple[Array, Array]:
            now, (later, stiffness, _) = smoothed.at(r - t * gain), self._of_coef(state, t * direction)
            slope = t * penalty - decrement - _dot(weighted_gain, now - u) + inner(later - v, direction)
            of_rows = _dot(squares, smoothed.is_curved(now)) / state.width
            return slope, penalty + of_rows + inner(stiffness * direction, direction)

        length = root_of_slope(derivatives, decrement) * (context.now > 0)
        # In a direction that many rows have curvature in, the decrement hides a gradient that is not yet small.
        units = pack(problem.columns.mean_square, 1) * (_dot(shares, u * u) + (eps(u.dtype) * state.least_size) ** 2)
        is_level = (aim == u).all() & (grad**2 <= xp.maximum(context.tol, 16 * eps(u.dtype)) ** 2 * units).all()
        return self._reviewed(state, length * direction, r - length * gain, decrement, is_level, context.tol)

    def _reviewed(self, state: _State, move: Array, r: Array, decrement: Array, is_level: Array, tol: Array) -> Iterate:
        """Take the move, judge it, and renew the multipliers if the smoothed cost is near its minimum."""
        problem, shares, smoothed, epsilon = self.problem, self._shares, self._smoothed(state), eps(r.dtype)
        u, slope, (v, _, change) = smoothed.at(r), smoothed.slope(r), self._of_coef(state, move)
        change = move if problem.l1 is None else change
        theta, excess = problem.moved(state.theta, change), state.excess + move - change
        sizes, is_curved = xp.minimum(abs(r), _OUTLYING * state.size), smoothed.is_curved(u)
        state = state._replace(theta=theta, excess=excess, residuals=r, size=self._size(state, sizes, is_curved))

        penalty, weighted_slope = problem.penalty.value(theta[:, :-1]) / problem.rows.weight, shares * slope
        cost = inner(weighted_slope, r - smoothed.own / 2 * slope) + penalty
        # An outlier adds much to the cost and nothing to its error, so the gap is set against the other rows.
        scale = (
            _dot(abs(weighted_slope), sizes) + penalty + state.least_size * smoothed.slope(state.least_size) / epsilon
        )
        mean_square, steepest = pack(problem.columns.mean_square, 1), abs(u).max()
        rounding = epsilon * xp.sqrt(inner(theta**2, mean_square))  # of a score
        unmet = xp.maximum(inner(abs(excess), xp.sqrt(mean_square)) - rounding - epsilon * state.size, 0)
        slack = _dot(shares, smoothed.slack(r, slope, u)) + unmet * steepest
        enough = xp.maximum(tol**2, epsilon**1.25) * scale
        if not smoothed.own:  # rounding the parameters moves the rows that are at the corner off it
            enough += rounding * steepest * _dot(shares, is_curved)
        status = first_status(((is_level & (slack + abs(decrement) <= enough)) | (cost <= enough), Status.CONVERGED))

        drift = _dot(shares, smoothed.drift(u) ** 2) / state.width + inner(excess, v - state.of_coef)
        is_too_wide = (slack > enough / 2) | ((smoothed.own > 0) & (state.width > smoothed.own))
        renew, widest = (abs(decrement) <= _NEAR * drift) & is_too_wide, self._widest(state)
        narrowest = xp.maximum(epsilon ** (2 / 3) * widest, smoothed.own)
        smoothed = smoothed.renewed(renew, u, xp.minimum(xp.maximum(state.width / _NARROWING, narrowest), widest))
        state = state._replace(
            of_rows=smoothed.multipliers, width=smoothed.width, of_coef=select(renew, v, state.of_coef), renewed=renew
        )
        error = xp.maximum(safe_divide(slack + abs(decrement), scale), np.finfo(r.dtype).tiny)
        return Iterate(self._result(state, move, u), cost, status, state, error)

    def _size(self, state: _State, sizes: Array, is_curved: Array) -> Array:
        """Of a typical residual. Rows at the corner may be most of the rows, so they alone do not make it smaller."""
        outside = self._shares * ~is_curved
        of_outside = select(outside.any(), safe_divide(_dot(outside, sizes), outside.sum()), state.size)
        return xp.maximum(xp.maximum(_dot(self._shares, sizes), xp.minimum(of_outside, state.size)), state.least_size)

    def _rows_with(self, labels: Array) -> Any:
        return self.problem.rows.with_vectors(labels, self.problem.rows.w)

    def _gram(self, chosen: Array, is_few: bool = True) -> Array:
        """The mean over the rows, in which only the `chosen` count. Of a long table, only they are read."""
        rows = self.problem.rows.weighted(self.problem.rows.w * chosen)
        if is_few and rows.m >= _MANY_ROWS:
            rows = with_weight(rows, rows.n, rows.m)[0]
        return rows.sum(products_of, blas=True)[None] / self.problem.rows.weight

    def _direction(self, state: _State, grad: Array, is_curved: Array, stiffness: Array) -> Array:
        problem, of_all = self.problem, _RIDGE / self._widest(state)
        # Without this damping, rounding would send the step far along any collinear columns.
        damping = 16 * eps(grad.dtype) * (_dot(self._shares, is_curved) / state.width + of_all)
        ridge = problem.l2 + stiffness + damping * pack(problem.columns.mean_square, 1)
        if state.gram is not None:
            exact = factorise(self._gram(is_curved) / state.width + of_all * state.gram, ridge, problem.fit_intercept)
            return exact.matvec(exact.rmatvec(-grad))
        rows = self._rows_with(is_curved / state.width + of_all)
        at = curvature.Curvature(_CURVATURE_IS_LABEL, 0 * grad, problem.columns, ridge, FALSE)
        form: Any = curvature.precondition(rows, at, problem.fit_intercept)

        def multiply(vector: Array) -> Array:
            return rows.sum(_hessian_times, vector, blas=True) / rows.weight + ridge * vector

        return conjugate_steps(multiply, -grad, lambda grad: form.matvec(form.rmatvec(grad)), 1e-3, 100)


def _dot(a: Array, b: Array) -> Array:
    return matmul(a, b.astype(a.dtype, copy=False))


def _label_as_curvature(z: Array, y: Array) -> Terms:
    return z, z, y


_CURVATURE_IS_LABEL = Family.with_derivatives(_label_as_curvature)


def _residuals(family: Family, theta: Array, x: Array, y: Array, w: Array) -> Array:
    return family.labels(y) - _scores(theta, x, y, w)


def _scores(theta: Array, x: Array, y: Array, w: Array) -> Array:
    return scores_at(theta, x)[0]


def _sum_of_labels(x: Array, y: Array, w: Array) -> Array:
    return residual_sum((w * y)[None], x)


def _hessian_times(vector: Array, x: Array, h: Array, w: Array) -> Array:
    return residual_sum(w * h * scores_at(vector, x), x)


def on_basis(problem: Problem, theta: Array, basis: Basis) -> Problem:
    """A smooth problem with the same minimum and the same derivatives of it: the rows at the corner are held there."""
    rows, family = problem.rows, problem.family
    if not family.has_corner:
        return problem
    (low, high, _), (y, w) = family.slopes(*family.numbers), rows.vectors  # type: ignore[misc]
    u = xp.where(w > 0, basis.multipliers, xp.where(basis.residuals > 0, high, low))
    is_held = ((u > low) & (u < high) & (w > 0)).astype(w.dtype)
    count, is_linear = xp.sum(is_held), xp.all(problem.penalty.l2 == 0)
    free = (
        theta != 0
        if problem.bounds is None
        else (theta != 0) & (theta > problem.bounds[0]) & (theta < problem.bounds[1])
    )
    free = xp.sum(free[:, :-1]) + problem.fit_intercept
    # The width is an error in the derivatives. It is needed only where the curvature of `l2` must not be rounded away.
    width = xp.where(is_linear | (count == free), basis.width * eps(w.dtype) ** 0.5 * (free + 1) / rows.m, basis.width)
    # If the minimum is not unique, the other rows decide where it moves.
    is_held = xp.maximum(is_held, (is_linear & (count < free)) * 1e-3 * free / rows.m)
    labels = xp.stack([family.labels(y), u, is_held], axis=1)
    held = dataclasses.replace(_HELD, numbers=(low, high, width))
    return dataclasses.replace(problem, rows=rows.with_vectors(labels, w), family=held)


def _held(z: Array, labels: Array, low: Array, high: Array, width: Array) -> Terms:
    y, u, is_held = labels.T
    slope = xp.where(is_held == 1, u, xp.where(u > 0, high, low)) + is_held / width * (y - z - stop_gradient(y - z))
    return slope * (y - z), -slope, is_held / width


_HELD = Family.with_derivatives(_held)
