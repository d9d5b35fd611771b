"""What depends on JAX's internals: every use of `jax.core`."""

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
