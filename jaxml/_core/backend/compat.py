"""What depends on JAX's internals: every use of `jax.core`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import lax

Tracer = jax.core.Tracer
eval_jaxpr = jax.core.eval_jaxpr
eval_context = jax.core.eval_context


def is_staging() -> bool:
    """Whether operations are being recorded for later, as under `jit`. A bare `vmap` or `grad` runs them at once."""
    # JAX has no public query for this. While it records, even an operation on a constant gives a tracer.
    return isinstance(lax.stop_gradient(np.zeros((), np.float32)), Tracer)


@contextlib.contextmanager
def set_mesh(mesh: Any) -> Iterator[None]:
    """`jax.set_mesh`, which would refuse a bare `vmap` or `grad`."""
    with contextlib.ExitStack() as stack:
        with eval_context():
            stack.enter_context(jax.set_mesh(mesh))
        yield


def can_set_mesh() -> bool:
    """It cannot under a `vmap` whose axis is named or sharded."""
    try:
        with set_mesh(None):
            return True
    except ValueError:
        return False


def underlying(array: Any) -> tuple[Any, list[int]]:
    """What `array` stands for beneath any `grad` and `vmap`, and the axis that each `vmap` maps, innermost first."""
    mapped = []
    while isinstance(array, Tracer):
        # A tracer passes on unknown attributes to its type, so its class is asked.
        if hasattr(type(array), "batch_dim"):
            mapped += [] if array.batch_dim is None else [array.batch_dim]
            array = array.val
        elif hasattr(type(array), "primal"):
            array = array.primal
        else:
            break
    return array, mapped


def varying_axes(tree: Any) -> frozenset[Any]:
    """The axes of an enclosing `shard_map` along which some leaf may differ among devices."""
    return frozenset().union(*(jax.typeof(leaf).manual_axis_type.varying for leaf in jax.tree.leaves(tree)))
