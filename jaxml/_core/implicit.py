"""Gradients of a solution, without differentiating the solver that found it."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxml._core.linalg import conjugate_gradient

T = TypeVar("T")


def at_minimum(solution: T, problem: Any) -> T:
    """`solution`, differentiable in the arrays of `problem`, a `lbfgs.Smooth` that it minimises.

    The gradient g stays 0 as the problem changes, so the solution moves by `-H⁻¹ ∂g`.
    """
    return _at_minimum(lax.stop_gradient(solution), problem)


@jax.custom_jvp
def _at_minimum(solution: Any, problem: Any) -> Any:
    return solution


def _at_minimum_jvp(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
    problem = primals[1]
    solution = _at_minimum(*primals)  # so that derivatives of this rule are right too
    change = _partial_jvp(lambda problem: problem.value_and_grad(solution)[1], problem, tangents[1])
    whitening = problem.frozen().whitening(lax.stop_gradient(solution), 0.0)

    def hessian_times(vector: Any) -> Any:
        return jax.jvp(lambda params: problem.value_and_grad(params)[1], (solution,), (vector,))[1]

    def solve(multiply: Callable[[Any], Any], b: Any) -> Any:
        return conjugate_gradient(multiply, b, lambda g: whitening.restore(whitening.whiten(g)))

    return solution, jax.tree.map(jnp.negative, solve_symmetric(hessian_times, change, solve))


_at_minimum.defjvp(_at_minimum_jvp, symbolic_zeros=True)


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


def moving_with(value: T, guide: T) -> T:
    """`value`, with the derivatives of `guide`."""
    return jax.tree.map(lambda a, b: lax.stop_gradient(a) + (b - lax.stop_gradient(b)), value, guide)


def with_gradient_of(value: T, function: Callable[[Any], T], inputs: Any) -> T:
    """`value`, with the derivatives of `function(inputs)`, which runs only if they are asked for."""

    @jax.custom_jvp
    def attach(value: T, inputs: Any) -> T:
        return value

    def attach_jvp(primals: tuple[T, Any], tangents: tuple[Any, Any]) -> tuple[T, T]:
        return attach(*primals), _partial_jvp(function, primals[1], tangents[1])

    attach.defjvp(attach_jvp, symbolic_zeros=True)
    return attach(lax.stop_gradient(value), inputs)


def _partial_jvp(function: Callable[[Any], T], inputs: Any, tangents: Any) -> T:
    """The derivative of `function` along `tangents`, with no zeros the size of X made for what is fixed."""
    leaves, structure = jax.tree.flatten(inputs)
    moving = {
        i: tangent
        for i, tangent in enumerate(jax.tree.leaves(tangents))
        if not isinstance(tangent, jax.custom_derivatives.SymbolicZero)
    }

    def of_moving(values: dict[int, Any]) -> T:
        return function(jax.tree.unflatten(structure, [values.get(i, leaf) for i, leaf in enumerate(leaves)]))

    return jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))[1]
