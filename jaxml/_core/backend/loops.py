"""JAX's loops and branches, in a form that also runs inside a user's `shard_map`.

There, each value's type says whether it varies among devices. A loop's state must keep its type, but it often starts
as a constant and then comes to depend on the rows. So all of it is marked as varying from the start.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax

from jaxml._core.backend import compat

T = TypeVar("T")


def _tracks_variation() -> bool:
    axes = jax.sharding.get_abstract_mesh().manual_axes
    return bool(axes) and bool(compat.varying_axes(lax.axis_index(axes[0])))


def _axes_of(function: Callable[..., Any], *arguments: Any) -> frozenset[Any]:
    """Along which its arguments or its results vary."""
    found = []
    jax.eval_shape(lambda: found.append(compat.varying_axes((arguments, function(*arguments)))))
    return found[0]


def varying(tree: T, axes: frozenset[Any]) -> T:
    def cast(leaf: Any) -> Any:
        lacking = axes - compat.varying_axes(leaf)
        return lax.pcast(leaf, tuple(sorted(lacking)), to="varying") if lacking else leaf

    return jax.tree.map(cast, tree)


def alike(tree: T) -> T:
    """`tree` with every leaf varying along the same axes. `lax.custom_linear_solve` casts what its functions close over
    in this way, but only after it has traced them, and then fails."""
    return varying(tree, compat.varying_axes(tree)) if _tracks_variation() else tree


def while_loop(condition: Callable[[T], Any], body: Callable[[T], T], state: T) -> T:
    if not _tracks_variation():
        return lax.while_loop(condition, body, state)
    axes = _axes_of(lambda state: (condition(state), body(state)), jax.tree.map(jax.numpy.asarray, state))
    return lax.while_loop(condition, lambda state: varying(body(state), axes), varying(state, axes))


def fori_loop(count: int, body: Callable[[Any, T], T], state: T) -> T:
    return scan(lambda state, i: (body(i, state), None), state, jax.numpy.arange(count))[0]


def scan(function: Callable[[T, Any], tuple[T, Any]], carry: T, items: Any) -> tuple[T, Any]:
    if not _tracks_variation():
        return lax.scan(function, carry, items)
    axes = _axes_of(
        lambda carry: function(carry, jax.tree.map(lambda a: jax.numpy.asarray(a)[0], items)),
        jax.tree.map(jax.numpy.asarray, carry),
    )

    def step(carry: T, item: Any) -> tuple[T, Any]:
        carry, result = function(carry, item)
        return varying(carry, axes), result

    return lax.scan(step, varying(carry, axes), items)


def cond(condition: Any, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    if not _tracks_variation():
        return lax.cond(condition, if_true, if_false)
    axes = _axes_of(lambda: (condition, if_true(), if_false()))
    return lax.cond(condition, lambda: varying(if_true(), axes), lambda: varying(if_false(), axes))
