"""The primal cost of linear and kernel machines.

For more than two classes it is the sum of the costs of several machines: one for each class against the rest or,
with an exact kernel, one for each pair of classes (one-vs-one).
"""

from typing import Any

import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxml._core.backend.control import Scalar, pytree, static
from jaxml._core.backend.namespace import xp
from jaxml._core.evaluation import evaluate_cost, evaluate_gradient
from jaxml._core.inputs import checks, settings
from jaxml._core.inputs.calls import on_batches
from jaxml._core.inputs.vectors import as_weights
from jaxml._core.linear.objective import Linear, by_class, scores, sizes_for
from jaxml._core.linear.verbs import as_linear
from jaxml._core.rows.rows import Rows
from jaxml.svm._inputs import check_labelled
from jaxml.svm._kernels import Kernel, as_kernel, with_default_gamma
from jaxml.svm._scores import KernelParams, over_scores


@pytree
class Loss:
    C: Array
    squared: bool = static()

    def of(self, shortfall: Array) -> Array:
        """The loss where a margin is `shortfall` below 1."""
        hinge = shortfall * (shortfall > 0)
        return self.C * (hinge**2 if self.squared else hinge)


def as_loss(C: Scalar, loss: str, dtype: np.dtype) -> Loss:
    squared = settings.choice("loss", loss, ["hinge", "squared_hinge"]) == "squared_hinge"
    return Loss(settings.positive("C", C, dtype), squared)


def signs(y: Int[Array, "m"], machines: int, dtype: Any) -> Float[Array, "machines m"]:
    positive = xp.arange(machines)[:, None] + (machines == 1)
    return 2 * (y == positive).astype(dtype) - 1


@on_batches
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
    data, checked = _checked(params, X, y, kernel, sample_weight, class_weight)
    return evaluate_cost(_cost, data, checked, *as_objective(data, C, loss, kernel, gamma, sample_weight))


@on_batches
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
    data, checked = _checked(params, X, y, kernel, sample_weight, class_weight)
    objective = as_objective(data, C, loss, kernel, gamma, sample_weight)
    return settings.like(params, evaluate_gradient(_cost, data, checked, *objective))


def as_objective(
    data: checks.Checked, C: Scalar, loss: str, kernel: Any, gamma: Scalar | None, sample_weight: Any
) -> tuple[Loss, Kernel | None, Any]:
    """The loss, the kernel, and the weights for its default γ."""
    checked, kernel = as_loss(C, loss, data.dtype), as_kernel(kernel, gamma, data)
    return checked, kernel, kernel and as_weights(sample_weight, data.m, data.dtype, needs_weight=False)


def _checked(
    params: Any, X: Any, y: Any, kernel: Any, sample_weight: Any, class_weight: Any
) -> tuple[checks.Checked, Any]:
    linear = isinstance(kernel, str) and kernel == "linear"
    if linear and isinstance(params, KernelParams):
        raise TypeError("params are those of a kernel machine. Pass its kernel and gamma too.")
    params = settings.fields("params", params, Linear if linear else KernelParams)
    shape = settings.parameter("params: intercept", params.intercept, np.float32, (), ("K",), ("K", "K")).shape
    data, _ = check_labelled(X, y, sample_weight, class_weight, max(shape, default=2), kernel, is_batch=True)
    if linear:
        return data, as_linear("params", params, data, shape[:1])
    vectors = settings.parameter("params: support_vectors", params[0], data.dtype, ("s", data.n), (0, data.n))
    coef = settings.parameter("params: dual_coef", params[1], data.dtype, (len(vectors), *shape[:1]))
    intercept = settings.parameter("params: intercept", params[2], data.dtype, shape[:1] * len(shape))
    return data, KernelParams(vectors, coef, intercept)


def _cost(rows: Rows, params: Any, loss: Loss, kernel: Kernel | None, w: Array) -> Array:
    return primal(rows, params, loss, kernel and with_default_gamma(rows, kernel, w))


def primal(rows: Rows, params: Any, loss: Loss, kernel: Kernel | None = None) -> Array:
    if kernel is None:
        inner = by_class(params)
        return rows.sum(_linear_loss, inner, loss, **sizes_for(len(inner.coef))) + xp.sum(params.coef**2) / 2
    vectors, coef, intercept = params
    own = Rows.of(vectors, coef, xp.ones(len(coef), rows.dtype))
    squared_norm = over_scores("sum", own, _norm_terms, kernel, params._replace(intercept=xp.zeros_like(intercept)))
    return over_scores("sum", rows, _kernel_loss, kernel, params, loss) + squared_norm / 2


def _one_vs_rest(loss: Loss, z: Float[Array, "machines m"], y: Array, w: Array) -> Array:
    return xp.sum(w * loss.of(1 - signs(y, len(z), z.dtype) * z))


def _linear_loss(params: Linear, loss: Loss, x: Array, y: Array, w: Array) -> Array:
    return _one_vs_rest(loss, scores(params, x), y, w)


def _kernel_loss(loss: Loss, z: Array, y: Array, w: Array) -> Array:
    if z.ndim < 3:
        return _one_vs_rest(loss, z.reshape(len(z), -1).T, y, w)
    others = y[:, None] != xp.arange(z.shape[1])
    return xp.sum(w[:, None] * others * loss.of(1 - z[xp.arange(len(z)), y]))


def _norm_terms(z: Array, coef: Array, w: Array) -> Array:
    z = z if z.ndim < 3 else -z[xp.arange(len(z)), xp.argmax(coef, axis=1)]
    return xp.sum(w * (coef * z).T)
