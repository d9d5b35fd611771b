"""The direct solver for least squares: the pseudo-inverse, then Newton steps until only rounding is left."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxml._core.backend import platform
from jaxml._core.backend.control import FALSE, any_lane, select, while_loop
from jaxml._core.backend.linalg import diagonal, eps, inner, matmul, safe_divide
from jaxml._core.backend.namespace import standard_modes, xp
from jaxml._core.data.blocks import AnyRows
from jaxml._core.host import compiled_if_traced
from jaxml._core.linear.objective import pack, scores, unpack
from jaxml._core.linear.problem import Problem
from jaxml._core.linear.pseudoinverse import Pseudoinverse, factorise, moments, regular_inverse
from jaxml._core.linear.subsampling import stride_for
from jaxml._core.solve.driver import Budget
from jaxml._core.solve.implicit import first_order_only, partial_jvp, solve_symmetric
from jaxml._core.solve.newton import Solution
from jaxml._core.solve.status import Info, closed_form

_MOST_STEPS = 12


def suits(rows: AnyRows) -> bool:
    """Whether the Gram matrix is worth making. That of sparse rows takes the time of dense ones."""
    if not rows.is_sparse:
        return True
    return rows.n <= rows.m and (rows.n <= 256 or rows.m * rows.n**2 <= 2**34)


def require_memory(rows: AnyRows) -> None:
    platform.require_memory(
        (10 * min(rows.m, rows.n) ** 2 + 4 * rows.m * rows.n * (rows.n > rows.m)) * rows.dtype.itemsize,
        f"Least squares on {rows.m:,} rows and {rows.n:,} columns",
        "Pass l1= or optimizer=, which need no factorisation.",
    )


@jax.tree_util.register_static
class Shared:
    """The inverse that the first of several targets leaves for the others, on the host."""

    inverse: Pseudoinverse | None = None


@compiled_if_traced
def solve(problem: Problem, budget: Budget, shared: Shared | None) -> tuple[Solution, Info, Any, Array]:
    """The minimum, its outcome, the pseudo-inverse that its gradients need if that was made, and whether rounding has
    spoilt it."""
    rows, inverse, lost = problem.rows, None, FALSE
    stride = None if shared else stride_for(rows, rows.n, _accuracy(rows))
    found = None if stride is None else _from_subsample(problem, stride)
    if shared and (inverse := shared.inverse):
        found = _refined(problem, inverse, xp.zeros((1, rows.n + 1), rows.dtype))
    if found is None:
        inverse, for_steps, rhs, lost, has_null_space = factorise(
            rows, problem.family, problem.penalty.l2, problem.fit_intercept
        )
        found = _refined(problem, for_steps, for_steps.times(rhs))
        if shared and not has_null_space:
            shared.inverse = inverse
    theta, cost = found
    return Solution(theta, theta, xp.zeros_like(cost)), closed_form(cost, budget.history, budget.valid), inverse, lost


def _accuracy(rows: AnyRows) -> float:
    """The share of the cost that a direct solver may leave."""
    return eps(rows.dtype) ** 1.5


def _refined(problem: Problem, inverse: Pseudoinverse, theta: Array) -> tuple[Array, Array]:
    """Iterative refinement. The cost is that before the last step, which changes it by no more than rounding."""

    def refine(state: tuple[Any, ...]) -> tuple[Any, ...]:
        count, theta, _, before, going = state
        point = problem.evaluate(theta)
        step = inverse.times(point.grad) * problem.rows.weight
        decrement = inner(point.grad, step)
        slight, stuck = decrement <= _accuracy(problem.rows) * point.cost, ~(decrement < before / 4)
        new = select(stuck, theta, theta - step), point.cost, decrement, ~(slight | stuck)
        return count + 1, *select(going, new, state[1:])

    inf = xp.full((), np.inf, theta.dtype)
    first = np.int32(0), theta, inf, inf, np.True_
    return while_loop(lambda state: (state[0] < _MOST_STEPS) & any_lane(state[4]), refine, first)[1:3]


def _from_subsample(problem: Problem, stride: int) -> tuple[Array, Array] | None:
    """The minimum and its cost, by Newton steps with the Hessian of some rows; `None` if they are slow."""
    rows, few, accuracy = problem.rows, problem.rows.subsample(stride), _accuracy(problem.rows)  # type: ignore[union-attr]
    found = moments(few, problem.family)
    inverse, regular = regular_inverse(few, found, problem.penalty.l2 / stride, problem.fit_intercept)
    units, theta, before = diagonal(found.products) * (stride / rows.weight), inverse.times(found.rhs), xp.inf

    # With this momentum the steps are as quick as conjugate gradients (Ozaslan, Pilanci and Arikan, 2019).
    momentum, move = rows.n / few.m, xp.zeros_like(theta)

    def size(theta: Array) -> Array:
        return xp.sum(theta[:, :-1] ** 2 * units)

    while regular:
        point = problem.evaluate(theta)
        step = inverse.times(point.grad) * (rows.weight / stride)
        decrement = inner(point.grad, step)
        # The last step leaves about the share of the error that the one before it left.
        allowed = accuracy * (1 if before == np.inf else xp.clip(before / decrement / 4, 1, 16))
        # Coefficients can be far off at almost no cost, if columns are nearly collinear or explain little of `y`. So
        # the step must be small too, beside both the residuals and the coefficients.
        left = max(decrement, size(step) / 16)
        is_near = left <= allowed * point.cost + eps(rows.dtype) ** 2 * size(theta)
        # Steps that stop shrinking this near the end are the gradient's rounding, which no better Hessian removes.
        regular = decrement < before / 4
        if is_near and size(step) <= allowed * (1 if regular else 4) * size(theta):
            return theta - step, point.cost
        move = momentum * move - (1 - momentum) ** 2 * step
        theta, before = theta + move, decrement
    return None


@jax.custom_jvp
def differentiable(solution: Array, problem: Problem, inverse: Pseudoinverse) -> Array:
    """As `implicit.at_minimum`, by the pseudo-inverse. In the null space the solution turns with the rows that it is a
    sum of."""
    return solution


@standard_modes()
def _differentiable_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    solution, (_, problem, inverse) = differentiable(*primals), primals
    rows, l2, is_wide = problem.rows, lax.stop_gradient(problem.penalty.l2), inverse.basis is not None

    def gradient(theta: Array, problem: Problem) -> Array:
        return problem.gradient(theta) * problem.rows.weight

    def times_inverse(b: Array) -> Array:
        if not is_wide:
            return inverse.times(b)
        return inverse.times(b) + inverse.with_mean_score(safe_divide(inverse.outside_basis(inverse.centred(b)), l2))

    def solve(multiply: Any, b: Array) -> Array:
        first = times_inverse(b)
        return first + inverse.times(b - multiply(first))

    def hessian_times(vector: Array) -> Array:
        return jax.jvp(lambda theta: gradient(theta, problem), (solution,), (vector,))[1]

    change = partial_jvp(lambda problem: gradient(solution, problem), problem, tangents[1])
    movement = -solve_symmetric(hessian_times, change, solve)
    movement = first_order_only(movement, jnp.any(inverse.null != 0) | (jnp.all(l2 == 0) & is_wide))
    if isinstance(jax.tree.leaves(tangents[1].rows.columns[0])[0], jax.custom_derivatives.SymbolicZero):
        return solution, movement

    dual = unpack(inverse.times(pack(lax.stop_gradient(solution)[:, :-1], 0)))

    def as_sum_of_rows(rows: AnyRows) -> Array:
        return rows.sum(lambda x, y, w: matmul(lax.stop_gradient(w * scores(dual, x)), x))

    turn = partial_jvp(as_sum_of_rows, rows, tangents[1].rows)
    unseen = inverse.from_basis(matmul(inverse.to_basis(turn), inverse.null))
    return solution, movement + inverse.with_mean_score(
        unseen + jnp.where(jnp.all(l2 == 0), inverse.outside_basis(turn), 0)
    )


differentiable.defjvp(_differentiable_jvp, symbolic_zeros=True)
