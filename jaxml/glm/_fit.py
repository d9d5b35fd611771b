"""The cost and the fit of any family."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import Scalar
from jaxml._core.backend.namespace import with_value, xp
from jaxml._core.backend.programs import compiled
from jaxml._core.evaluation import evaluate
from jaxml._core.info import IS_TRIAL, report
from jaxml._core.inputs import checks, placement, settings
from jaxml._core.inputs.calls import on_any_rows, on_batches
from jaxml._core.inputs.validation import SPARSE
from jaxml._core.linear import family as solver
from jaxml._core.linear import fitting, verbs
from jaxml._core.linear.objective import Linear, Penalty, by_class, scores
from jaxml._core.linear.summary import Recipe
from jaxml._core.rows.rows import Rows
from jaxml._core.solve.optimizers import Optimizer
from jaxml.glm import _alpha
from jaxml.glm._families import Named, lacks_alpha
from jaxml.glm._inputs import checked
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
    if lacks_alpha(family):
        raise ValueError("The cost needs a value of alpha. Pass family=glm.negative_binomial(alpha), or model.family.")
    data, _, loss = checked(X, y, family, offset, sample_weight, SPARSE.of_batch)
    return loss, verbs.Arguments(verbs.as_linear("params", params, data, ()), data, verbs.as_penalty(l2, l1, data))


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
    optimizer: Optimizer | None = None,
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
    data, family, loss = checked(X, y, family, offset, sample_weight, SPARSE)
    penalty = verbs.as_penalty(l2, l1, data, bounds)
    options = fitting.Options(
        fit_intercept, optimizer, init, max_steps, tol, history, progress, batch_size, key, unroll
    )
    options = options._replace(link={"binomial": "logit", "own": None}.get(family.name, "log"))
    recipe = Recipe.of(penalty, fit_intercept)
    if lacks_alpha(family):
        return _with_alpha(data, loss, penalty, options, dataclasses.replace(recipe, fits_alpha=True))
    params, info, statistic, weight = fitting.fit_and_weigh("glm.fit", loss, data, penalty, options)
    dispersion = _dispersion(family.has_dispersion, loss.is_quadratic, statistic, weight, params.coef, fit_intercept)
    return GLM(info, data.names, *params, dispersion, jax.device_put(family), recipe)


def _with_alpha(
    data: checks.Checked, loss: solver.Family, penalty: Penalty, options: fitting.Options, recipe: Recipe
) -> GLM:
    if options.unroll or checks.shards_of(data.X) is not None:
        raise ValueError("With unroll=True or sharded rows alpha cannot be fitted. Pass glm.negative_binomial(alpha).")
    (labels,), one = data.labels, jax.device_put(np.ones((), data.dtype))
    y, offset = (labels[:, 0], labels[:, 1]) if loss.has_offset else (labels, np.zeros(data.m, data.dtype))

    def fit_at(alpha: Array, init: Linear | None) -> Any:
        family = dataclasses.replace(loss, numbers=(alpha,))
        with with_value(IS_TRIAL, True):  # which does not warn
            return fitting.fit("glm.fit", family, data, penalty, options._replace(init=init))[:2]

    def means(params: Linear) -> Array:
        rows = placement.for_one_pass(data, params)
        return evaluate(_means, rows, params, offset)

    first = verbs.as_linear("init", options.init or (np.zeros(data.n), 0.0), data, ())
    params, info, alpha = _alpha.fit_both(fit_at, means, y, data.w, first, (data[:4], penalty, first, options.tol))
    report("glm.fit", info, 1 if options.tol is None else options.tol)
    return GLM(info, data.names, *params, one, Named("negative_binomial", alpha), recipe)


@compiled
def _means(rows: Rows, params: Linear, offset: Array) -> Array:
    z = rows.map(lambda x, y, w: scores(by_class(params), x)[0], blas=True)
    return xp.exp(xp.minimum(z[: len(offset)] + offset, solver.largest_exponent(z.dtype)))


@compiled
def _dispersion(is_free: bool, is_half: bool, statistic: Array, weight: Array, coef: Array, intercepts: int) -> Array:
    """Pearson's, from the mean `statistic`. It is infinite if the coefficients are as many as the rows."""
    if not is_free:
        return xp.ones_like(statistic)
    freedom = weight - xp.sum(coef != 0, dtype=weight.dtype) - intercepts
    return xp.where(freedom > 0, (1 + is_half) * statistic * weight / xp.where(freedom > 0, freedom, 1), np.inf)
