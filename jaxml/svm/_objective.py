"""The primal cost of linear and kernel machines.

For more than two classes it is the sum of the costs of several machines: one for each class against the rest or,
with an exact kernel, one for each duel of two classes.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxml._core.data import inputs, settings
from jaxml._core.data.calls import on_any_rows
from jaxml._core.data.rows import Rows
from jaxml._core.linear.objective import Linear, by_class, scores, sizes_for
from jaxml._core.linear.verbs import as_linear
from jaxml._core.math.linalg import matmul, optimization_barrier
from jaxml._core.saved import saved_as
from jaxml._core.tracing import Scalar, pytree, static
from jaxml.svm._kernels import Kernel, as_kernel, tags_of

QUERIES = 512  # rows in a block that meets all the support vectors


@saved_as("svm.KernelParams")
class KernelParams(NamedTuple):
    """For two classes, or with an `intercept [K]`, scores are `k(X, support_vectors) @ dual_coef + intercept`.

    An `intercept [K, K]` means duels. A support vector's `dual_coef` then has, for each other class, minus its
    multiplier in that duel, and for its own class the sum of them. `intercept[c, d]` favours class c over d.
    """

    support_vectors: Float[Array, "s n"]
    dual_coef: Float[Array, "s *K"]
    intercept: Array


@pytree
class Loss:
    C: Array
    squared: bool = static()

    def of(self, shortfall: Array) -> Array:
        """The loss where a margin is `shortfall` below 1."""
        hinge = jax.nn.relu(shortfall)
        return self.C * (hinge**2 if self.squared else hinge)


def as_loss(C: Scalar, loss: str, rows: Rows) -> Loss:
    squared = settings.choice("loss", loss, ["hinge", "squared_hinge"]) == "squared_hinge"
    return Loss(settings.positive("C", C, rows.dtype), squared)


def signs(y: Int[Array, "m"], machines: int, dtype: Any) -> Float[Array, "machines m"]:
    positive = jnp.arange(machines)[:, None] + (machines == 1)
    return jnp.where(y == positive, 1, -1).astype(dtype)


@on_any_rows
def cost(
    params: Any,
    X: Any,
    y: Any,
    *,
    C: Scalar = 1.0,
    kernel: Any = "linear",
    gamma: Scalar | None = None,
    loss: str = "hinge",
    sample_weight: Any = None,
    class_weight: Any = None,
) -> Float[Array, ""]:
    """`C·Σ w·loss + ½‖coef‖²`. `params` is `(coef, intercept)`, or `KernelParams`, and `y` holds 0..K-1."""
    return primal(*_arguments(params, X, y, C, kernel, gamma, loss, sample_weight, class_weight))


@on_any_rows
def grad(
    params: Any,
    X: Any,
    y: Any,
    *,
    C: Scalar = 1.0,
    kernel: Any = "linear",
    gamma: Scalar | None = None,
    loss: str = "hinge",
    sample_weight: Any = None,
    class_weight: Any = None,
) -> Any:
    """The gradient of `cost`. A row exactly on the margin adds nothing to it."""
    return settings.like(params, _grad(*_arguments(params, X, y, C, kernel, gamma, loss, sample_weight, class_weight)))


def _arguments(
    params: Any, X: Any, y: Any, C: Scalar, kernel: Any, gamma: Any, loss: str, sample_weight: Any, class_weight: Any
) -> tuple[Any, Rows, Loss, Kernel | None]:
    linear = isinstance(kernel, str) and kernel == "linear"
    if linear and isinstance(params, KernelParams):
        raise TypeError("params are those of a kernel machine. Pass its kernel and gamma too.")
    params = settings.fields("params", params, Linear if linear else KernelParams)
    shape = settings.parameter("params: intercept", params.intercept, np.float32, (), ("K",), ("K", "K")).shape
    rows = inputs.labelled(X, y, sample_weight, class_weight, max(shape, default=2), tags=tags_of(kernel)).rows
    if linear:
        params = as_linear("params", params, rows, shape[:1])
    else:
        vectors = settings.parameter("params: support_vectors", params[0], rows.dtype, ("s", rows.n), (0, rows.n))
        coef = settings.parameter("params: dual_coef", params[1], rows.dtype, (len(vectors), *shape[:1]))
        intercept = settings.parameter("params: intercept", params[2], rows.dtype, shape[:1] * len(shape))
        params = KernelParams(vectors, coef, intercept)
    return params, rows, as_loss(C, loss, rows), as_kernel(kernel, gamma, rows, sample_weight)


@jax.jit
def primal(params: Any, rows: Rows, loss: Loss, kernel: Kernel | None = None) -> Array:
    def against_the_rest(z: Array, x: Array, y: Array, w: Array) -> Array:
        return jnp.sum(w * loss.of(1 - signs(y, len(z), z.dtype) * z))

    def of_kernel(x: Array, y: Array, w: Array) -> Array:
        z = kernel_scores(params, kernel, x)
        if params.intercept.ndim < 2:
            return against_the_rest(z.reshape(len(x), -1).T, x, y, w)
        others = y[:, None] != jnp.arange(z.shape[1])
        return jnp.sum(w[:, None] * others * loss.of(1 - z[jnp.arange(len(x)), y]))

    if kernel is None:
        inner = by_class(params)
        total = rows.sum(lambda x, y, w: against_the_rest(scores(inner, x), x, y, w), **sizes_for(len(inner.coef)))
        total += jnp.sum(params.coef**2) / 2
    else:
        total = rows.sum(of_kernel, width=query_width(params)) + _squared_norm(params, kernel) / 2
    return total * jnp.where(jnp.isnan(rows.weight), jnp.nan, 1)


_grad = jax.jit(jax.grad(primal))


def query_width(params: KernelParams) -> int:
    return max(2 * QUERIES, params.intercept.size)


def kernel_scores(params: KernelParams, kernel: Any, x: Float[Array, "q n"]) -> Array:
    """`[q]`, `[q, K]`, or for duels `[q, K, K]`: the score of each class against each other."""
    vectors, coef, intercept = params
    if intercept.ndim < 2:
        return kernel.times(x, vectors, coef) + intercept

    def of_class(c: Array, both: Array, w: Array) -> Array:
        return matmul(optimization_barrier(kernel(x, both[:, : x.shape[1]])), w[:, None] * both[:, x.shape[1] :])

    rows = Rows.of(jnp.hstack([vectors, coef]), jnp.argmax(coef, axis=1), jnp.ones(len(coef), x.dtype))
    against = jnp.moveaxis(rows.sum_by_label(of_class, len(intercept), width=len(x)), 0, 1)
    return against.mT - against + intercept


def _squared_norm(params: KernelParams, kernel: Kernel) -> Array:
    scores = functools.partial(kernel_scores, params._replace(intercept=jnp.zeros_like(params.intercept)), kernel)

    def of_block(x: Array, coef: Array, w: Array) -> Array:
        z = scores(x)
        z = z if params.intercept.ndim < 2 else -z[jnp.arange(len(x)), jnp.argmax(coef, axis=1)]
        return jnp.sum(w * (coef * z).T)

    return Rows.of(*params[:2], jnp.ones_like(params[0][:, 0])).sum(of_block, width=query_width(params))
