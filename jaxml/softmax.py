"""Softmax (multinomial logistic) regression: `p(y = k | x) ∝ exp(zₖ)`, where `z = x @ coef + intercept`.

    cost = (Σ wᵢ·[log Σₖ exp(zₖ) - z at yᵢ] + λ/2·‖coef‖² + l1·‖coef‖₁) / Σ wᵢ

>>> from jaxml import softmax
>>> model = softmax.fit([[0, 0], [0, 1], [5, 0], [5, 1], [0, 9], [1, 9]], [0, 0, 1, 1, 2, 2])
>>> model.predict([[6, 0], [0, 8]]).tolist()
[1, 2]
"""

from typing import Any

import optax
from jax import Array
from jaxtyping import Float, Int

from jaxml._core.data import inputs, settings
from jaxml._core.data.calls import on_any_rows
from jaxml._core.data.validation import SPARSE
from jaxml._core.host import xp
from jaxml._core.linear import fitting, verbs
from jaxml._core.linear.family import Family
from jaxml._core.linear.model import LinearClassifier
from jaxml._core.linear.objective import Linear
from jaxml._core.math.linalg import optimization_barrier
from jaxml._core.saved import saved_as
from jaxml._core.tracing import Scalar, pytree, stop_gradient

__all__ = ["Params", "Softmax", "cost", "fit", "grad", "log_likelihood"]

Params = Linear


def _is_own(z: Float[Array, "K m"], y: Int[Array, "m"]) -> Array:
    return y == xp.arange(len(z), dtype=y.dtype)[:, None]


def _margins(z: Float[Array, "K m"], y: Int[Array, "m"]) -> Float[Array, "K m"]:
    return xp.sum(xp.where(_is_own(z, y), z, 0), axis=0) - z


def _cross_entropy(z: Float[Array, "K m"], y: Int[Array, "m"]) -> tuple[Array, Array, Array]:
    """With its first two derivatives in each score, `p - one_hot(y)` and `p·(1 - p)`."""
    # The other classes are summed apart from the row's own, so that a tiny loss or residual keeps its digits.
    is_own = _is_own(z, y)
    z = z - optimization_barrier(xp.max(stop_gradient(z), axis=0))
    own = xp.sum(xp.where(is_own, z, 0), axis=0)
    odds = xp.where(is_own, 0, xp.exp(z))
    others = xp.sum(odds, axis=0)
    excess = others + xp.expm1(own)
    residual = xp.where(is_own, -others, odds) * (1 / (1 + excess))
    return xp.log1p(excess) - own, residual, xp.abs(residual) * (1 - xp.abs(residual))


def _probabilities(residual: Float[Array, "K m"], y: Int[Array, "m"]) -> Float[Array, "K m"]:
    return residual + _is_own(residual, y)


_FAMILY = Family.with_derivatives(_cross_entropy, margins=_margins, probabilities=_probabilities)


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
    return verbs.cost(_FAMILY, verbs.of_classifier(params, X, y, l2, l1, sample_weight, class_weight, ("K",)))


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
    arguments = verbs.of_classifier(params, X, y, l2, l1, sample_weight, class_weight, ("K",))
    return settings.like(params, verbs.grad(_FAMILY, arguments))


@on_any_rows
def log_likelihood(
    params: Any, X: Any, y: Any, *, sample_weight: Any = None, class_weight: Any = None
) -> Float[Array, ""]:
    """`Σ wᵢ·log p(yᵢ | xᵢ)`."""
    arguments = verbs.of_classifier(params, X, y, 0, None, sample_weight, class_weight, ("K",))
    return -verbs.total_loss(_FAMILY, arguments)[0]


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
    batch_size: int | None = None,
    key: Any = 0,
    unroll: bool = False,
) -> Softmax:
    """Minimise `cost`. The columns need no scaling.

    The arguments are those of `logistic.fit`, but `y` may hold any number of classes from two up, and a traced
    `y` needs `classes`: their count, or the labels.
    """
    data, labels = inputs.check_labelled(X, y, sample_weight, class_weight, classes, tags=SPARSE)
    penalty = verbs.as_penalty(l2, l1, data.dtype)
    options = fitting.Options(
        fit_intercept, optimizer, init, max_steps, tol, history, progress, batch_size, key, unroll
    )
    params, info, _ = fitting.fit("softmax.fit", _FAMILY, data, penalty, options, (len(labels),))
    return Softmax(info, data.names, labels, *params)
