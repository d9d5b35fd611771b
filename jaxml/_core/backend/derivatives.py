"""Giving a value the derivatives of another. On the host there are none, so these return the value as it is."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax

from jaxml._core.backend import loops
from jaxml._core.backend.namespace import is_traced, standard_modes, xp

T = TypeVar("T")


def with_rule(rule: Callable[..., T], value: T, *inputs: Any) -> T:
    """`value`, with the derivatives that `rule(value, *inputs)` gives it. That is an identity with a custom JVP."""
    return value if xp.on_host else rule(*loops.alike((lax.stop_gradient(value), *inputs)))


def custom_jvp(rule: Callable[..., Any], *static: int) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """`jax.custom_jvp` with its `rule`, for a function that is written with `xp`."""

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        ruled = jax.custom_jvp(function, nondiff_argnums=static)
        ruled.defjvp(standard_modes()(rule))
        return functools.wraps(function)(lambda *arguments: (function if xp.on_host else ruled)(*arguments))

    return decorate


def straight_through(value: T, guide: T) -> T:
    """`value`, with the derivatives of `guide`."""
    if xp.on_host:
        return value
    return jax.tree.map(lambda a, b: lax.stop_gradient(a) + (b - lax.stop_gradient(b)), value, guide)


def with_gradient_of(value: T, function: Callable[[Any], T], inputs: Any) -> T:
    """`value`, with the derivatives of `function(inputs)`, which runs only if they are asked for."""
    if xp.on_host or not is_traced(inputs):
        return value

    @jax.custom_jvp
    def attach(value: T, inputs: Any) -> T:
        return value

    @standard_modes()
    def attach_jvp(primals: tuple[T, Any], tangents: tuple[Any, Any]) -> tuple[T, T]:
        return attach(*primals), partial_jvp(function, primals[1], tangents[1])

    attach.defjvp(attach_jvp, symbolic_zeros=True)
    return with_rule(attach, value, inputs)


def partial_jvp(function: Callable[[Any], T], inputs: Any, tangents: Any) -> T:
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
