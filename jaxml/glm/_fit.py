"""The cost and the fit of any family."""

import dataclasses
from typing import Any

import jax
import numpy as np
import optax
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import Scalar
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled
from jaxml._core.inputs import checks, settings
from jaxml._core.inputs.calls import on_any_rows, on_batches
from jaxml._core.inputs.validation import SPARSE, InputTags
from jaxml._core.linear import family as solver
from jaxml._core.linear import fitting, verbs
from jaxml._core.linear.summary import Recipe
from jaxml.glm._families import Named, Own, as_family
from jaxml.glm._model import GLM


@on_batches
def cost(
    params: Any,
    X: Any,
    y: Any,
    *,
    family: Any,
    offset: Any = None,
    l2: Any = 0.0,
    l1: Any = None,
    sample_weight: Any = None,
) -> Float[Array, ""]:
    """The mean loss plus the penalty. `params` is `(coef [n], intercept)`.

    `X` is `[..., n]`, and `y`, the offset and the weights have its leading axes. A batch with no weight gives 0.
    """
    return verbs.cost(*_arguments(params, X, y, family, offset, l2, l1, sample_weight))


@on_batches
def grad(
    params: Any,
    X: Any,
    y: Any,
    *,
    family: Any,
    offset: Any = None,
    l2: Any = 0.0,
    l1: Any = None,
    sample_weight: Any = None,
) -> Any:
    """The gradient of `cost`."""
    return settings.like(params, verbs.grad(*_arguments(params, X, y, family, offset, l2, l1, sample_weight)))


def _arguments(
    params: Any, X: Any, y: Any, family: Any, offset: Any, l2: Any, l1: Any, sample_weight: Any
) -> tuple[solver.Family, verbs.Arguments]:
    data, _, loss = _checked(X, y, family, offset, sample_weight, SPARSE.of_batch)
    return loss, verbs.Arguments(verbs.as_linear("params", params, data, ()), data, verbs.as_penalty(l2, l1, data))


def _checked(
    X: Any, y: Any, family: Any, offset: Any, sample_weight: Any, tags: InputTags
) -> tuple[checks.Checked, Named | Own, solver.Family]:
    """The rows, whose labels take in the offset, the family, and its loss of those labels."""
    data = checks.check_values(X, y, sample_weight, tags=tags)
    family, (y,) = as_family(family, data.dtype), data.labels
    outside, allowed = family.outside(checks.beside(data, y, family))
    data = checks.require(
        data, outside, lambda row: f"y holds {y[row]:g} in row {row}, and the {family} family takes {allowed}."
    )
    offset, unusable = (None, None) if offset is None else checks.check_numbers("offset", offset, data)
    loss = family.solver
    labels = checks.of_vectors(_labels, data, y, outside, offset, loss.is_of_residuals)
    loss = dataclasses.replace(loss, has_offset=labels.ndim == 2)
    return data._replace(labels=(labels,), flagged=(*data.flagged, unusable)), family, loss


def _labels(y: Array, outside: Array, offset: Array | None, is_of_residuals: bool) -> Array:
    y = xp.where(outside, 1, y)  # at weight 0
    if offset is None:
        return y
    return y - offset if is_of_residuals else xp.stack([y, offset], axis=1)


@on_any_rows
def fit(
    X: Any,
    y: Any,
    *,
    family: Any,
    offset: Any = None,
    l2: Any = 0.0,
    l1: Any = None,
    bounds: tuple[Any, Any] | None = None,
    fit_intercept: bool = True,
    sample_weight: Any = None,
    optimizer: optax.GradientTransformation | None = None,
    init: Any = None,
    max_steps: Scalar = 1000,
    tol: Scalar | None = None,
    history: bool = False,
    progress: bool | None = None,
    batch_size: int | None = None,
    key: Any = 0,
    unroll: bool = False,
) -> GLM:
    """Minimise `cost`. The columns need no scaling.

    Args:
        X: `[m, n]`, an array, a data frame or a sparse matrix.
        y: `[m]` numbers in the family's range. For `"binomial"` they are shares, weighted by their trials.
        family: `"gaussian"`, `"binomial"`, `"poisson"` or `"gamma"`; the result of `tweedie`, `negative_binomial`,
            `huber` or `quantile`; or a `Family`.
        offset: `[m]`, added to the scores. For counts it is the log of the exposure.

    The other arguments are those of `logistic.fit`.
    """
    data, family, loss = _checked(X, y, family, offset, sample_weight, SPARSE)
    penalty = verbs.as_penalty(l2, l1, data, bounds)
    options = fitting.Options(
        fit_intercept, optimizer, init, max_steps, tol, history, progress, batch_size, key, unroll
    )
    link = {"binomial": "logit", "own": None}.get(family.name, "log")
    params, info, statistic, weight = fitting.fit_and_weigh("glm.fit", loss, data, penalty, options._replace(link=link))
    dispersion = _dispersion(family.has_dispersion, loss.is_quadratic, statistic, weight, params.coef, fit_intercept)
    family = jax.device_put(family)
    return GLM(info, data.names, *params, dispersion, family, Recipe.of(penalty, fit_intercept))


@compiled
def _dispersion(is_free: bool, is_half: bool, statistic: Array, weight: Array, coef: Array, intercepts: int) -> Array:
    """Pearson's, from the mean `statistic`. It is infinite if the coefficients are as many as the rows."""
    if not is_free:
        return xp.ones_like(statistic)
    freedom = weight - xp.sum(coef != 0, dtype=weight.dtype) - intercepts
    return xp.where(freedom > 0, (1 + is_half) * statistic * weight / xp.where(freedom > 0, freedom, 1), np.inf)
