"""Gradients of a solution, without differentiating the solver that found it."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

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

    movement = lax.custom_linear_solve(hessian_times, change, solve, symmetric=True)
    return solution, jax.tree.map(jnp.negative, movement)


_at_minimum.defjvp(_at_minimum_jvp, symbolic_zeros=True)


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
