"""The direct solver for least squares: a factor of the Hessian's inverse, then Newton steps until only rounding is
left. Several targets share the factor."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxml._core.backend import platform
from jaxml._core.backend.control import any_lane, either, when, while_loop
from jaxml._core.backend.derivatives import partial_jvp
from jaxml._core.backend.linalg import eps, matmul, matvec, row_products, safe_divide, thin_matmul, thin_products
from jaxml._core.backend.namespace import standard_modes, xp
from jaxml._core.backend.programs import kernel
from jaxml._core.linear import rank
from jaxml._core.linear.columns import sum_of_squares
from jaxml._core.linear.family import Family
from jaxml._core.linear.objective import pack, residual_sum, scores, scores_at, sizes_for, unpack
from jaxml._core.linear.problem import Problem
from jaxml._core.linear.whitening import Rounding
from jaxml._core.linear.wide import RowSpace, row_space
from jaxml._core.rows.rows import Rows
from jaxml._core.solve.implicit import first_order_only, solve_symmetric

_MOST_STEPS = 12  # after the rounds of whitening


def has_gram(m: int, n: int, is_sparse: bool) -> bool:
    """Whether a Gram matrix of the columns is worth making. That of sparse rows takes the time of dense ones."""
    return n <= m and (not is_sparse or n <= 256 or m * n**2 <= 2**34)


def require_memory(m: int, n: int, dtype: np.dtype) -> None:
    platform.require_memory(
        (16 * min(m, n) ** 2 + 4 * m * n * (n > m)) * dtype.itemsize,
        f"Least squares on {m:,} rows and {n:,} columns",
        "Pass l1= or optimizer=, which need no factorisation.",
    )


class Inverse(NamedTuple):
    """Of the Hessian of the sum.

    Attributes:
        space: of a wide table, in whose basis the `factor` and the `metric` then are.
        is_lost: whether rounding hides a direction that the fit needs.
    """

    factor: rank.Factor
    metric: Float[Array, "s"]
    space: RowSpace | None
    is_lost: Any

    def times(self, grad: Float[Array, "K n+1"], among: Array) -> Float[Array, "K n+1"]:
        """`among` some of the factor's directions."""
        return _params(self.space, self.factor.solve(_gradient(self.space, grad), among))


def _params(space: RowSpace | None, theta: Array) -> Array:
    return theta if space is None else space.params(theta)


def _gradient(space: RowSpace | None, grad: Array) -> Array:
    return grad if space is None else space.gradient(grad)


class _State(NamedTuple):
    """`theta` is in the columns of the design, and `decrements` is 0 for a target that has stopped. It is
    stacked on the sums of squares at the start."""

    count: Any  # type: ignore[assignment]
    factor: rank.Factor
    theta: Float[Array, "K s"]
    decrements: Float[Array, "2 K"]


def solve(problem: Problem) -> tuple[Array, Inverse]:
    rows = problem.rows
    design, factor, space, own_noise = _design(problem)
    # The share of the residuals that a direction of mere rounding errors could explain.
    by_chance = 0.01 + 25 / xp.maximum(1 / xp.sum((rows.w / rows.weight) ** 2) - len(factor.basis) + 15, 1)

    def advance(state: _State) -> _State:
        count, factor, theta, (before, label_squares) = state
        factor = when(xp.any(before > 0) & ~factor.is_settled, lambda: design.next_round(state.factor), factor)
        is_in_doubt = factor.is_null & (factor.noise_ratios < 20)
        squares, of_rows, variation = _gradient_in_basis(problem, space, theta, factor.basis, xp.any(is_in_doubt))
        white = xp.where(factor.is_null, 0, of_rows + thin_products(design.metric * theta, factor.basis))

        decrements, label_squares = xp.sum(white * white, axis=1), xp.maximum(label_squares, squares)

        # A difference of large values can be as small as their rounding, and still be what `y` depends on.
        # That shows once a step has taken out of the residuals what the other directions explain.
        least = by_chance * squares + 1e-4 * label_squares + 16 * decrements
        is_large = (of_rows**2 > least[:, None] * variation) & (factor.is_settled & (before > 0))[:, None]
        is_needed = is_in_doubt & xp.any(is_large, axis=0)
        phase = xp.where(xp.any(is_needed), rank.Phase.PENALISED.value, factor.phase)
        factor = factor._replace(noise_ratios=xp.where(is_needed, 0, factor.noise_ratios), phase=phase)

        is_falling = factor.is_settled & (decrements < before / 4)
        is_slight = (decrements <= eps(rows.dtype) ** 1.5 * squares / 2) & (before < np.inf)
        moved = theta - thin_matmul(white, factor.basis)
        theta = xp.where(is_falling[:, None], moved - factor.solve(design.metric * moved, factor.is_null), theta)
        decrements = xp.where(is_falling & ~is_slight, decrements + np.finfo(rows.dtype).tiny, 0)
        return _State(
            count + 1, factor, theta, xp.stack([xp.where(factor.is_settled, decrements, np.inf), label_squares])
        )

    zeros: Any = np.zeros((rows.vectors[0].shape[1:] or (1,))[0], rows.dtype)
    first = _State(
        np.int32(0), factor, xp.outer(zeros, np.zeros(len(factor.basis), rows.dtype)), xp.stack([zeros + np.inf, zeros])
    )
    _, factor, theta, _ = while_loop(
        lambda state: any_lane((state.decrements[0] > 0) & (state.count < rank.MOST_ROUNDS + _MOST_STEPS)),
        advance,
        first,
    )

    probe = _params(space, rank.null_probe(factor, design.noise)[None])[0]
    # A direction that was kept for `y`'s sake is whitened, so this is the share of it that the products round away.
    is_rounded = (factor.noise_ratios == 0) & (matvec(factor.basis**2, design.noise.arithmetic) > 0.4)
    is_lost = ~factor.is_settled | xp.any(is_rounded) | rank.outliers_hide_columns(rows.densified(), own_noise, probe)
    return _params(space, theta), Inverse(factor, design.metric, space, is_lost)


def _gradient_in_basis(
    problem: Problem, space: RowSpace | None, theta: Array, basis: Array, by_row: Array
) -> tuple[Array, ...]:
    """The sums of squared residuals, their gradient, and the rows' sum of squares along each direction. Where that is
    tiny, the last two have digits only if the basis is applied `by_row`."""
    rows, given = problem.rows, (problem.family, _params(space, theta))

    def each_row() -> tuple[Array, ...]:
        return rows.densified().sum(_sums_in_basis, *given, _params(space, basis), width=len(basis), blas=True)

    def at_once() -> tuple[Array, ...]:
        squares, grad = rows.sum(_residual_sums, *given, **sizes_for(len(theta)) | {"blas": True})
        return squares, row_products(_gradient(space, grad), basis), xp.ones(len(basis), basis.dtype)

    return each_row() if rank.is_cheap(rows) else either(by_row, each_row, at_once)


@kernel
def _residual_sums(family: Family, theta: Array, x: Array, y: Array, w: Array) -> tuple[Array, Array]:
    residual = family.terms(scores_at(theta, x), y)[1]
    return xp.sum(w * residual * residual, axis=1), residual_sum(w * residual, x)


@kernel
def _sums_in_basis(family: Family, theta: Array, basis: Array, x: Array, y: Array, w: Array) -> tuple[Array, ...]:
    residual, white = family.terms(scores_at(theta, x), y)[1], scores_at(basis, x)
    return xp.sum(w * residual * residual, axis=1), thin_products(w * residual, white), matvec(white * white, w)


def _design(problem: Problem) -> tuple[rank.Design, rank.Factor, RowSpace | None, Rounding]:
    """The rows to factorise and their first factor. Of a wide table they are in a basis of its rows, and the last
    result is the rounding of its own columns."""
    rows, l2 = problem.rows.densified(), problem.penalty.l2
    if rows.n <= rows.m:
        design, factor = rank.start(rows, problem.for_each_parameter(l2), problem.fit_intercept)
        return design, factor, None, design.noise
    space, reduced = row_space(rows, problem.fit_intercept)
    own = Rounding.of(rows.sum(sum_of_squares, blas=True), rows.origin, rows.weight, rows.m)
    projected = pack(reduced.sum(sum_of_squares, blas=True), rows.weight)

    # Projecting the rows rounds both the terms and their sums. And where the rows span less than the basis, a direction
    # is made of rounding errors, which then all add up.
    squares = pack(matmul(abs(space.basis), xp.sqrt(own.squares[:-1])) ** 2, 0) + projected
    added = (4 * eps(rows.dtype)) ** 2 * squares
    noise = Rounding(squares, *(pack(matmul(space.basis**2, part[:-1]), 0) + added for part in own[1:]))
    return *rank.start(reduced, pack(xp.zeros(reduced.n, rows.dtype) + l2, 0), problem.fit_intercept, noise), space, own


@jax.custom_jvp
def differentiable(solution: Array, problem: Problem, inverse: Inverse) -> Array:
    """As `implicit.at_minimum`, by the `inverse`. With no penalty, the solution turns in the null space with the rows
    that it is a sum of."""
    return solution


@standard_modes()
def _differentiable_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    solution, (_, problem, inverse) = differentiable(*primals), primals
    (factor, metric, space, _), l2 = inverse, lax.stop_gradient(problem.penalty.l2)
    is_unpenalised = jnp.all(l2 == 0)
    curved = ~(factor.is_null & is_unpenalised)

    def gradient(theta: Array, problem: Problem) -> Array:
        return problem.gradient(theta) * problem.rows.weight

    def solve(multiply: Any, b: Array) -> Array:
        first = inverse.times(b, curved) + (0 if space is None else safe_divide(space.outside(b), l2))
        return first + inverse.times(b - multiply(first), curved)

    def hessian_times(vector: Array) -> Array:
        return jax.jvp(lambda theta: gradient(theta, problem), (solution,), (vector,))[1]

    change = partial_jvp(lambda problem: gradient(solution, problem), problem, tangents[1])
    movement = -solve_symmetric(hessian_times, change, solve)
    movement = first_order_only(movement, is_unpenalised & (jnp.any(factor.is_null) | (space is not None)))
    if isinstance(jax.tree.leaves(tangents[1].rows.columns[0])[0], jax.custom_derivatives.SymbolicZero):
        return solution, movement

    dual = unpack(inverse.times(pack(lax.stop_gradient(solution)[:, :-1], 0), ~factor.is_null))

    def as_sum_of_rows(rows: Rows) -> Array:
        return rows.sum(lambda x, y, w: matmul(lax.stop_gradient(w * scores(dual, x)), x))

    turn = pack(partial_jvp(as_sum_of_rows, problem.rows, tangents[1].rows), 0)
    unseen = inverse.times(turn * metric[0], factor.is_null) + (0 if space is None else space.outside(turn))
    return solution, movement + jnp.where(is_unpenalised, unseen, 0)


differentiable.defjvp(_differentiable_jvp, symbolic_zeros=True)
