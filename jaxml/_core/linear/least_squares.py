"""The direct solver for least squares: the pseudo-inverse, then Newton steps until only rounding is left."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxml._core import hardware
from jaxml._core.data.rows import Rows
from jaxml._core.linear import thinned
from jaxml._core.linear.objective import Family, Linear, Penalty, mean_cost, mean_cost_and_grad, sum_over
from jaxml._core.linear.problem import centred_regression
from jaxml._core.linear.pseudoinverse import Pseudoinverse, pseudoinverse
from jaxml._core.math.linalg import add_scaled, inner, matmul, safe_divide
from jaxml._core.solve import driver
from jaxml._core.solve.implicit import first_order_only, partial_jvp, solve_symmetric, with_gradient_of
from jaxml._core.status import Info, closed_form
from jaxml._core.tracing import any_lane, is_traced, select

_MOST_STEPS = 12


def suits(rows: Rows) -> bool:
    """Whether the Gram matrix is worth making. That of sparse rows takes the time of dense ones."""
    if not rows.is_sparse:
        return True
    return rows.n <= rows.m and (rows.n <= 256 or rows.m * rows.n**2 <= 2**34)


def fit(
    family: Family, rows: Rows, penalty: Penalty, fit_intercept: bool, budget: driver.Budget
) -> tuple[Linear, Info]:
    hardware.require_memory(
        (10 * min(rows.m, rows.n) ** 2 + 4 * rows.m * rows.n * (rows.n > rows.m)) * rows.dtype.itemsize,
        f"Least squares on {rows.m:,} rows and {rows.n:,} columns",
        "Pass l1= or optimizer=, which need no factorisation.",
    )
    rows, offset = centred_regression(rows, fit_intercept)
    # A traced fit keeps to the whole Gram matrix, which its gradients need, and which lanes of penalties share.
    if not is_traced(rows, penalty) and (stride := thinned.stride_for(rows, rows.n, thinned.share(rows))):
        solution, cost, reached = thinned.solve(family, rows, penalty, fit_intercept, stride)
        if reached:
            return _closed(solution, cost, rows.origin, offset, budget.history)
    return _fit(family, rows, offset, penalty, fit_intercept, budget.history)


@functools.partial(jax.jit, static_argnums=(0, 4, 5))
def _fit(
    family: Family, rows: Rows, offset: Array, penalty: Penalty, fit_intercept: bool, history: int | None
) -> tuple[Linear, Info]:
    solution, cost, inverse = _solve(family, rows.stop_gradient(), lax.stop_gradient(penalty), fit_intercept)
    solution = _differentiable(family, solution, (rows, penalty), inverse)
    cost = with_gradient_of(cost, lambda inputs: mean_cost(family, *inputs), (solution, rows, penalty))
    return _closed(solution, cost, rows.origin, offset, history)


@functools.partial(jax.jit, static_argnums=4)
def _closed(
    solution: Linear, cost: Array, origin: Array | None, offset: Array, history: int | None
) -> tuple[Linear, Info]:
    (coef,), (intercept,) = solution
    if origin is not None:
        intercept += offset - matmul(coef, origin)
    info = closed_form(cost, history)
    return driver.nan_if_invalid(info, Linear(coef, intercept)), info


def _solve(family: Family, rows: Rows, penalty: Penalty, fit_intercept: bool) -> tuple[Linear, Array, Pseudoinverse]:
    inverse, pull = pseudoinverse(rows, penalty.l2, fit_intercept)

    def refine(state: tuple[Any, ...]) -> tuple[Any, ...]:
        count, params, _, before, going = state
        cost, grad = mean_cost_and_grad(family, params, rows, penalty)
        step = jax.tree.map(lambda a: a * rows.weight, inverse.times(grad))
        decrement = inner(grad, step)
        # The cost after the step is known only while the step changes it little.
        slight, stuck = decrement <= thinned.share(rows) * cost, ~(decrement < before / 4)
        params = select(stuck, params, add_scaled(params, -1, step))
        return count + 1, *select(going, (params, cost, decrement, ~(slight | stuck)), state[1:])

    inf = jnp.full((), jnp.inf, rows.dtype)
    state = jnp.int32(0), inverse.times(pull), inf, inf, jnp.bool_(True)
    _, params, cost, *_ = lax.while_loop(lambda s: (s[0] < _MOST_STEPS) & any_lane(s[4]), refine, state)
    return params, cost, inverse


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _differentiable(family: Family, solution: Linear, problem: tuple[Rows, Penalty], inverse: Pseudoinverse) -> Linear:
    return solution


def _differentiable_jvp(family: Family, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Linear, Linear]:
    """As `implicit.at_minimum`, and in the null space the solution turns with the rows that it is a sum of."""
    solution, (_, (rows, penalty), inverse) = _differentiable(family, *primals), primals
    frozen, l2 = rows.stop_gradient(), lax.stop_gradient(penalty.l2)

    def grad(params: Linear, problem: tuple[Rows, Penalty]) -> Linear:
        return jax.tree.map(lambda a: a * problem[0].weight, mean_cost_and_grad(family, params, *problem)[1])

    def times_inverse(b: Linear) -> Linear:
        beyond = inverse.at_same_mean_score(safe_divide(inverse.beyond_the_rows(inverse.centred(b)), l2))
        return add_scaled(inverse.times(b), 1, beyond)

    def solve(multiply: Any, b: Linear) -> Linear:
        first = times_inverse(b)
        return add_scaled(first, 1, inverse.times(add_scaled(b, -1, multiply(first))))

    def hessian_times(vector: Linear) -> Linear:
        return jax.jvp(lambda params: grad(params, (rows, penalty)), (solution,), (vector,))[1]

    change = partial_jvp(functools.partial(grad, solution), (rows, penalty), tangents[1])
    movement = solve_symmetric(hessian_times, change, solve)

    dual = inverse.times(lax.stop_gradient(solution)._replace(intercept=0 * lax.stop_gradient(solution.intercept)))

    def as_sum_of_rows(rows: Rows) -> Array:
        def term(z: Array, x: Array, y: Array, w: Array) -> Array:
            return matmul(lax.stop_gradient(w * z), x)

        return sum_over(rows, dual, term)

    turn = partial_jvp(as_sum_of_rows, rows, tangents[1][0])
    turn = inverse.unseen(turn) + jnp.where(l2 == 0, inverse.beyond_the_rows(turn), 0)
    singular = jnp.any(inverse.null != 0) | ((l2 == 0) & (frozen.n > frozen.m))
    return solution, add_scaled(inverse.at_same_mean_score(turn), -1, first_order_only(movement, singular))


_differentiable.defjvp(_differentiable_jvp, symbolic_zeros=True)
