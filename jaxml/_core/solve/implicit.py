"""Gradients of a solution, without differentiating the solver that found it."""

import functools
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxml._core.backend import compat, loops
from jaxml._core.backend.control import stop_gradient
from jaxml._core.backend.derivatives import partial_jvp, with_rule
from jaxml._core.backend.linalg import eps
from jaxml._core.backend.namespace import standard_modes
from jaxml._core.solve.conjugate import conjugate_gradient

T = TypeVar("T")
_MOST_TERMS = 20_000


class Minimised(Protocol):
    """A smooth cost, as a pytree that holds its data."""

    def gradient(self, params: Any) -> Any: ...

    def preconditioner(self, params: Any) -> Callable[[Any], Any]:
        """A function that is close to multiplying by the inverse Hessian."""


def at_minimum(solution: T, problem: Minimised) -> T:
    """`solution`, differentiable in the arrays of `problem`, which it minimises.

    The gradient g stays 0 as the problem changes, so the solution moves by `-H⁻¹ ∂g`.
    """
    return with_rule(_at_minimum, solution, problem)


@jax.custom_jvp
def _at_minimum(solution: Any, problem: Any) -> Any:
    return solution


@standard_modes()
def _at_minimum_jvp(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
    problem = primals[1]
    solution = _at_minimum(*primals)  # so that derivatives of this rule are right too
    change = partial_jvp(lambda problem: problem.gradient(solution), problem, tangents[1])
    precondition = stop_gradient(problem).preconditioner(lax.stop_gradient(solution))

    def hessian_times(vector: Any) -> Any:
        return jax.jvp(problem.gradient, (solution,), (vector,))[1]

    def solve(multiply: Callable[[Any], Any], b: Any) -> Any:
        return conjugate_gradient(multiply, b, precondition)

    return solution, jax.tree.map(jnp.negative, solve_symmetric(hessian_times, change, solve))


_at_minimum.defjvp(_at_minimum_jvp, symbolic_zeros=True)


def at_root(solution: T, residual: Callable[[T], T], solve: Callable[[T], T]) -> T:
    """`solution`, differentiable in what `residual` closes over, where `residual(solution)` stays as it is.

    The residual's derivative in the solution is symmetric, and `solve` applies its inverse.
    """
    solution = lax.stop_gradient(solution)
    (of_inputs, inputs), (invert, factors) = _opened(residual, solution), _opened(solve, solution)

    @jax.custom_jvp
    def attach(solution: T, inputs: Any, factors: Any) -> T:
        return solution

    @standard_modes()
    def attach_jvp(primals: tuple[T, Any, Any], tangents: tuple[Any, ...]) -> tuple[T, T]:
        solution, (_, inputs, factors) = attach(*primals), primals
        change = partial_jvp(lambda inputs: of_inputs(solution, inputs), inputs, tangents[1])

        def multiply(vector: T) -> T:
            return jax.jvp(lambda solution: of_inputs(solution, inputs), (solution,), (vector,))[1]

        return solution, jax.tree.map(jnp.negative, solve_symmetric(multiply, change, lambda _, b: invert(b, factors)))

    attach.defjvp(attach_jvp, symbolic_zeros=True)
    return attach(solution, inputs, lax.stop_gradient(factors))


def _opened(function: Callable[[T], T], example: T) -> tuple[Callable[[T, Any], T], Any]:
    """`function`, taking what it closes over as a second argument, and that argument. A derivative rule may run
    after the trace that made those values has ended."""
    traced, structure = jax.make_jaxpr(function)(example), jax.tree.structure(example)

    def call(value: T, closed_over: Any) -> T:
        leaves = compat.eval_jaxpr(traced.jaxpr, closed_over, *jax.tree.leaves(value))
        return jax.tree.unflatten(structure, leaves)

    return call, list(traced.consts)


@jax.custom_jvp
def first_order_only(value: T, condition: Array) -> T:
    """`value`, part of a derivative rule. Where `condition` holds that rule's own derivative is unknown, so NaN."""
    return value


@first_order_only.defjvp
@standard_modes()
def _first_order_only_jvp(primals: tuple[Any, Array], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
    factor = jnp.where(primals[1], jnp.nan, 1)
    return first_order_only(*primals), jax.tree.map(lambda tangent: tangent * factor, tangents[0])


def at_fixed_point(solution: T, step: Callable[[T, Any], T], inputs: Any) -> T:
    """`solution`, differentiable in `inputs`, where `step(solution, inputs)` is an attracting fixed point.

    With J the derivative of the step, the solution moves by `(I + J + J² + ...) ∂step`.
    """
    return with_rule(functools.partial(_at_fixed_point, step), solution, inputs)


def _at_fixed_point(step: Callable[[T, Any], T], solution: T, inputs: Any) -> T:
    flat, unflatten = ravel_pytree(solution)

    def flat_step(point: Array, inputs: Any) -> Array:
        return ravel_pytree(step(unflatten(point), inputs))[0]

    def series(multiply: Callable[[Array], Array], b: Array) -> Array:
        def unfinished(term: Array, total: Array) -> Array:
            leaves = (jax.tree.leaves(unflatten(jnp.abs(a))) for a in (term, total))
            return jnp.stack(
                [
                    t.max() > eps(b.dtype) ** 0.75 * s.max() + eps(b.dtype) ** 2 * jnp.abs(b).max()
                    for t, s in zip(*leaves, strict=True)
                ]
            ).any()

        def add(state: tuple[Any, ...]) -> tuple[Any, ...]:
            count, term, total = state
            term -= multiply(term)
            return count + 1, term, total + term

        _, term, total = loops.while_loop(lambda s: (s[0] < _MOST_TERMS) & unfinished(*s[1:]), add, (0, b, b))
        return jnp.where(unfinished(term, total), jnp.nan, total)

    @jax.custom_jvp
    def attach(point: Array, inputs: Any) -> Array:
        return point

    @standard_modes()
    def attach_jvp(primals: tuple[Array, Any], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
        point, inputs = attach(*primals), primals[1]
        change = partial_jvp(lambda inputs: flat_step(point, inputs), inputs, tangents[1])

        def multiply(vector: Array) -> Array:
            return vector - jax.jvp(lambda point: flat_step(point, inputs), (point,), (vector,))[1]

        return point, lax.custom_linear_solve(multiply, change, series, series)

    attach.defjvp(attach_jvp, symbolic_zeros=True)
    return unflatten(attach(flat, inputs))


def solve_symmetric(multiply: Callable[[T], T], b: T, solve: Callable[[Callable[[T], T], T], T]) -> T:
    """`solve(multiply, b)`, differentiable as the solution of that linear system.

    It is solved as one vector, since jax 0.10.2 cannot transpose a solve in which some leaf of `b` is constant.
    """
    flat, unflatten = ravel_pytree(b)

    def on_vectors(function: Callable[[T], T]) -> Callable[[Any], Any]:
        return lambda vector: ravel_pytree(function(unflatten(vector)))[0]

    def solve_flat(times: Callable[[Any], Any], vector: Any) -> Any:
        return on_vectors(lambda b: solve(lambda v: unflatten(times(ravel_pytree(v)[0])), b))(vector)

    return unflatten(lax.custom_linear_solve(on_vectors(multiply), flat, solve_flat, symmetric=True))
