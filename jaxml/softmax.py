"""Softmax (multinomial logistic) regression: `p(y = k | x) ∝ exp(zₖ)`, where `z = x @ coef + intercept`.

    cost = (Σ wᵢ·[log Σₖ exp(zₖ) - z at yᵢ] + λ/2·‖coef‖² + l1·‖coef‖₁) / Σ wᵢ

>>> from jaxml import softmax
>>> model = softmax.fit([[0, 0], [0, 1], [5, 0], [5, 1], [0, 9], [1, 9]], [0, 0, 1, 1, 2, 2])
>>> model.predict([[6, 0], [0, 8]]).tolist()
[1, 2]
"""

from typing import Any

import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxml._core.backend.control import Scalar, pytree, stop_gradient
from jaxml._core.backend.linalg import optimization_barrier
from jaxml._core.backend.namespace import xp
from jaxml._core.inputs import checks, settings
from jaxml._core.inputs.calls import on_any_rows, on_batches, on_whole_rows
from jaxml._core.inputs.labels import Labels, as_classes
from jaxml._core.inputs.validation import SPARSE, InputTags
from jaxml._core.linear import fitting, verbs
from jaxml._core.linear import leave_one_out as loo
from jaxml._core.linear.family import Family
from jaxml._core.linear.model import LinearClassifier
from jaxml._core.linear.objective import Linear
from jaxml._core.linear.summary import Recipe
from jaxml._core.saved import saved_as
from jaxml._core.solve.optimizers import Optimizer
from jaxml._core.solve.status import Status

__all__ = ["Params", "Softmax", "cost", "fit", "grad", "log_likelihood"]

Params = Linear


def _is_own(z: Float[Array, "K m"], y: Int[Array, "m"]) -> Array:
    return y == xp.arange(len(z), dtype=y.dtype)[:, None]


def _recession(change: Float[Array, "K m"], y: Int[Array, "m"]) -> Float[Array, "m"]:
    return xp.max(change, axis=0) - xp.sum(xp.where(_is_own(change, y), change, 0), axis=0)


def _cross_entropy(z: Float[Array, "K m"], y: Int[Array, "m"]) -> tuple[Array, Array, Array]:
    """With its first two derivatives in each score, `p - one_hot(y)` and `p·(1 - p)`."""
    # The other classes are summed apart from the row's own, so that a tiny loss or residual keeps its digits.
    is_own = _is_own(z, y)
    z = z - optimization_barrier(xp.max(stop_gradient(z), axis=0))
    odds = xp.where(is_own, 0, xp.exp(z))
    own, others = xp.sum(xp.where(is_own, z, 0), axis=0), xp.sum(odds, axis=0)
    excess = others + xp.expm1(own)
    residual = xp.where(is_own, -others, odds) * (1 / (1 + excess))
    return xp.log1p(excess) - own, residual, xp.abs(residual) * (1 - xp.abs(residual))


def _probabilities(residual: Float[Array, "K m"], y: Int[Array, "m"]) -> Float[Array, "K m"]:
    return xp.where(_is_own(residual, y), residual + 1, residual)


_FAMILY = Family.with_derivatives(
    _cross_entropy,
    recession=_recession,
    probabilities=_probabilities,
    is_classifier=True,
    if_unbounded=Status.SEPARABLE,
)


def _soft_cross_entropy(z: Float[Array, "K m"], shares: Float[Array, "m K"]) -> tuple[Array, Array, Array]:
    """`_cross_entropy`, for a probability of each class. It holds off the simplex too, for the gradients in them."""
    z, shares = z - optimization_barrier(xp.max(stop_gradient(z), axis=0)), shares.T
    is_top, odds = z == 0, xp.exp(z)
    # The top class is summed apart, so that a tiny loss or residual keeps its digits.
    excess = xp.sum(xp.where(is_top, xp.expm1(z), odds), axis=0) + (xp.sum(is_top, axis=0, dtype=z.dtype) - 1)
    p, total = odds / (1 + excess), xp.sum(shares, axis=0)
    rest = xp.where(is_top, (excess - xp.expm1(z)) / (1 + excess), 1 - p)
    return xp.sum(shares * (xp.log1p(excess) - z), axis=0), p * (total - shares) - rest * shares, total * p * rest


def _soft_probabilities(residual: Float[Array, "K m"], shares: Float[Array, "m K"]) -> Float[Array, "K m"]:
    return residual + shares.T


def _soft_recession(change: Float[Array, "K m"], shares: Float[Array, "m K"]) -> Float[Array, "m"]:
    return xp.max(xp.where(shares.T > 0, xp.max(change, axis=0) - change, 0), axis=0)


_SOFT = Family.with_derivatives(
    _soft_cross_entropy, recession=_soft_recession, probabilities=_soft_probabilities, if_unbounded=Status.SEPARABLE
)


def _is_soft(y: Any) -> bool:
    shape = (len(y), *np.shape(y[0])) if isinstance(y, list | tuple) and y else getattr(y, "shape", ())
    return len(shape) == 2 and shape[1] > 1


def _check_soft(X: Any, P: Any, sample_weight: Any, class_weight: Any, tags: InputTags) -> checks.Checked:
    if class_weight is not None:
        raise ValueError("class_weight needs one class for each row. With soft labels, pass sample_weight=P @ weights.")
    data = checks.check_values(X, P, sample_weight, tags=tags, several=True)
    (P,) = data.labels
    wrong = (P < 0).any(axis=1) | (abs(P.sum(axis=1) - 1) > 0.02)
    message = "y must hold labels, or rows of probabilities that sum to 1, and row {} does not."
    return checks.require(data, wrong, message.format)


def _arguments(
    params: Any, X: Any, y: Any, l2: Any, l1: Any, sample_weight: Any, class_weight: Any
) -> tuple[Family, verbs.Arguments]:
    if not _is_soft(y):
        return _FAMILY, verbs.of_classifier(params, X, y, l2, l1, sample_weight, class_weight, ("K",))
    data = _check_soft(X, y, sample_weight, class_weight, SPARSE.of_batch)
    params = verbs.as_linear("params", params, data, data.labels[0].shape[1:])
    return _SOFT, verbs.Arguments(params, data, verbs.as_penalty(l2, l1, data))


@on_batches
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
    """The mean cross-entropy plus the penalty. `params` is `(coef [n, K], intercept [K])`.

    `X` is `[..., n]`. `y` holds 0..K-1 in its leading axes, or is `[..., K]` probabilities. A batch with no
    weight gives 0.
    """
    return verbs.cost(*_arguments(params, X, y, l2, l1, sample_weight, class_weight))


@on_batches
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
    return settings.like(params, verbs.grad(*_arguments(params, X, y, l2, l1, sample_weight, class_weight)))


@on_batches
def log_likelihood(
    params: Any, X: Any, y: Any, *, sample_weight: Any = None, class_weight: Any = None
) -> Float[Array, ""]:
    """`Σ wᵢ·log p(yᵢ | xᵢ)`."""
    return -verbs.total_loss(*_arguments(params, X, y, 0, None, sample_weight, class_weight))[0]


@saved_as("softmax.Softmax")
@pytree
class Softmax(LinearClassifier):
    """A fitted softmax regression, with `coef [n, K]` and an `intercept [K]` that sums to 0."""

    _recipe: Recipe | None = None  # which a file of format version 1 or 2 lacks

    @on_whole_rows
    def leave_one_out(self, X: Any, y: Any, sample_weight: Any = None, *, offset: None = None) -> Float[Array, "m K"]:
        """The score that each row of the fit would get from a fit without it. It is found by one Newton step.

        Pass the rows and the weights of the fit. See `linear`'s `leave_one_out`.
        """
        loo.refuse_offset(offset)
        if self._recipe is None:
            raise ValueError("leave_one_out needs the penalty, which jaxml 0.2.0 did not save. Fit the model again.")
        weights = sample_weight, self._recipe.class_weight_of(self.classes)
        family, data, _ = _checked(self._read(X), y, *weights, self.classes, loo.TAGS)
        return loo.leave_one_out(self, family, data)


def _checked(
    X: Any, y: Any, sample_weight: Any, class_weight: Any, classes: Any, tags: InputTags
) -> tuple[Family, checks.Checked, Labels]:
    if not _is_soft(y):
        return _FAMILY, *checks.check_labelled(X, y, sample_weight, class_weight, classes, tags=tags)
    data = _check_soft(X, y, sample_weight, class_weight, tags)
    labels = as_classes(data.labels[0].shape[1] if classes is None else classes, in_order=True)
    if len(labels) != data.labels[0].shape[1]:
        raise ValueError(f"y has {data.labels[0].shape[1]} columns of probabilities, but classes is {labels}.")
    return _SOFT, data, labels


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
    optimizer: Optimizer | None = None,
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
    `y` needs `classes`: their count, or the labels. There are no `bounds`.

    `y` may also be soft labels: `[m, K]` probabilities of the sorted `classes`, which are 0..K-1 by default.
    """
    family, data, labels = _checked(X, y, sample_weight, class_weight, classes, SPARSE)
    penalty = verbs.as_penalty(l2, l1, data)
    options = fitting.Options(
        fit_intercept, optimizer, init, max_steps, tol, history, progress, batch_size, key, unroll
    )
    params, info, _ = fitting.fit("softmax.fit", family, data, penalty, options, (len(labels),))
    return Softmax(info, data.names, labels, *params, Recipe.of(penalty, fit_intercept, class_weight, labels.values))
