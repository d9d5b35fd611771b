"""Softmax (multinomial logistic) regression: `p(y = k | x) ∝ exp(zₖ)`, where `z = x @ coef + intercept`.

    cost = (Σ wᵢ·[log Σₖ exp(zₖ) - z at yᵢ] + λ/2·‖coef‖² + l1·‖coef‖₁) / Σ wᵢ

>>> from jaxml import softmax
>>> model = softmax.fit([[0, 0], [0, 1], [5, 0], [5, 1], [0, 9], [1, 9]], [0, 0, 1, 1, 2, 2])
>>> model.predict([[6, 0], [0, 8]]).tolist()
[1, 2]
"""

from typing import Any

import jax.numpy as jnp
import optax
from jax import Array, lax
from jaxtyping import Float, Int

from jaxml._core.data import inputs, settings
from jaxml._core.data.calls import on_any_rows
from jaxml._core.data.validation import SPARSE
from jaxml._core.linear import fitting
from jaxml._core.linear.model import LinearClassifier
from jaxml._core.linear.objective import Family, Linear
from jaxml._core.math.linalg import optimization_barrier
from jaxml._core.saved import saved_as
from jaxml._core.tracing import Scalar, pytree

__all__ = ["Params", "Softmax", "cost", "fit", "grad", "log_likelihood"]

Params = Linear


def _is_own(z: Float[Array, "K m"], y: Int[Array, "m"]) -> Array:
    return y == jnp.arange(len(z), dtype=y.dtype)[:, None]


def _margins(z: Float[Array, "K m"], y: Int[Array, "m"]) -> Float[Array, "K m"]:
    return jnp.sum(jnp.where(_is_own(z, y), z, 0), axis=0) - z


def _loss_and_residual(z: Float[Array, "K m"], y: Int[Array, "m"]) -> tuple[Array, Array]:
    # The other classes are summed apart from the row's own, so that a tiny loss or residual keeps its digits.
    is_own = _is_own(z, y)
    z = z - optimization_barrier(jnp.max(lax.stop_gradient(z), axis=0))
    own = jnp.sum(jnp.where(is_own, z, 0), axis=0)
    odds = jnp.where(is_own, 0, jnp.exp(z))
    others = jnp.sum(odds, axis=0)
    excess = others + jnp.expm1(own)
    return jnp.log1p(excess) - own, jnp.where(is_own, -others, odds) / (1 + excess)


_FAMILY = Family(_loss_and_residual, _margins, shiftable=True)


@on_any_rows
def cost(
    params: Any,
    X: Any,
    y: Any,
    *,
    l2: Scalar = 0.0,
    l1: Scalar | None = None,
    sample_weight: Any = None,
    class_weight: Any = None,
) -> Float[Array, ""]:
    """The mean cross-entropy plus the penalty. `params` is `(coef [n, K], intercept [K])`; `y` holds 0..K-1."""
    return fitting.cost(_FAMILY, *fitting.arguments(params, X, y, l2, l1, sample_weight, class_weight, ("K",)))


@on_any_rows
def grad(
    params: Any,
    X: Any,
    y: Any,
    *,
    l2: Scalar = 0.0,
    l1: Scalar | None = None,
    sample_weight: Any = None,
    class_weight: Any = None,
) -> Any:
    """The gradient of `cost`: with `R = w·(P - one_hot(y))`, `(XᵀR + λ·coef + l1·sign(coef)) / Σw` and `ΣR / Σw`."""
    arguments = fitting.arguments(params, X, y, l2, l1, sample_weight, class_weight, ("K",))
    return settings.like(params, fitting.grad(_FAMILY, *arguments))


@on_any_rows
def log_likelihood(
    params: Any, X: Any, y: Any, *, sample_weight: Any = None, class_weight: Any = None
) -> Float[Array, ""]:
    """`Σ wᵢ·log p(yᵢ | xᵢ)`."""
    arguments = fitting.arguments(params, X, y, 0, None, sample_weight, class_weight, ("K",))
    return fitting.log_likelihood(_FAMILY, *arguments)


@saved_as("softmax.Softmax")
@pytree
class Softmax(LinearClassifier):
    """A fitted softmax regression, with `coef [n, K]` and an `intercept [K]` that sums to 0."""


@on_any_rows
def fit(
    X: Any,
    y: Any,
    *,
    l2: Scalar = 1.0,
    l1: Scalar | None = None,
    fit_intercept: bool = True,
    sample_weight: Any = None,
    class_weight: Any = None,
    classes: Any = None,
    optimizer: optax.GradientTransformation | None = None,
    init: Any = None,
    max_steps: Scalar = 1000,
    tol: Scalar | None = None,
    history: bool = False,
    progress: bool | None = None,
) -> Softmax:
    """Minimise `cost`. The columns need no scaling.

    The arguments are those of `logistic.fit`, but `y` may hold any number of classes from two up, and a traced
    `y` needs `classes`: their count, or the labels.
    """
    rows, names, labels = inputs.labelled(X, y, sample_weight, class_weight, classes, fitting=True, tags=SPARSE)
    shape = (len(labels),)
    penalty = fitting.as_penalty(l2, l1, rows)
    params, info = fitting.fit(
        "softmax.fit", _FAMILY, rows, shape, penalty, fit_intercept, optimizer, init, max_steps, tol, history, progress
    )
    return Softmax(info, names, labels, *params)
