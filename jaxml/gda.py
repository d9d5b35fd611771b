"""Gaussian discriminant analysis: a Gaussian for each class, and Bayes' rule.

    cost = -Σ wᵢ·[log N(xᵢ; mean and covariance of class yᵢ) + log prior of yᵢ] / Σ wᵢ

A `"shared"` covariance gives linear boundaries (LDA), and `"full"` or `"diag"` ones, per class, quadratic.

`decision_function` is `log p(x, y)`, less a term that all classes share. A column that was constant in training is
ignored. A class with no weight has prior 0 and score `-inf`. `cost` reads the form from the shape of `cov`, so with as
many classes as columns a diagonal one needs `covariance="diag"`. Shrinkage and singular data are as in `gaussian`.

>>> from jaxml import gda
>>> model = gda.fit([[0.0], [2.0], [7.0], [9.0]], ["low", "low", "high", "high"])
>>> model.means.tolist(), model.predict([[4.0], [5.0]]).tolist()
([[8.0], [1.0]], ['low', 'high'])
"""

import dataclasses
from typing import Any, NamedTuple, Self

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import Scalar, for_each, pytree, static, stop_gradient
from jaxml._core.backend.linalg import matmul, row_products
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled, kernel
from jaxml._core.evaluation import evaluate_cost, evaluate_gradient
from jaxml._core.inputs import checks, settings
from jaxml._core.inputs.calls import method_of_rows, on_any_rows, on_batches
from jaxml._core.inputs.validation import DENSE
from jaxml._core.math import density
from jaxml._core.math.density import Normals
from jaxml._core.model import Classifier
from jaxml._core.rows.rows import Rows
from jaxml._core.saved import saved_as
from jaxml._core.solve.optimizers import Optimizer
from jaxml.gaussian import _fitting, _objective

__all__ = ["GDA", "Params", "cost", "fit", "grad", "log_likelihood"]

_FORMS = ["shared", "full", "diag"]


class Params(NamedTuple):
    priors: Float[Array, "K"]
    means: Float[Array, "K n"]
    cov: Float[Array, "n n"] | Float[Array, "K n n"] | Float[Array, "K n"]


@on_batches
def cost(
    params: Any,
    X: Any,
    y: Any,
    *,
    covariance: str | None = None,
    shrinkage: Scalar = 0.0,
    sample_weight: Any = None,
    class_weight: Any = None,
) -> Float[Array, ""]:
    """`-log_likelihood / m` of `(priors, means, cov)`, for `y` in 0..K-1.

    The shape of `cov` tells its form, but with as many classes as columns a diagonal one needs
    `covariance="diag"`. `shrinkage` adds the penalty that moves the minimum to the shrunk covariance.
    """
    data, normals, form = _checked(params, X, y, covariance, sample_weight, class_weight)
    return evaluate_cost(_objective.cost, data, normals, form, _fitting.as_shrinkage(shrinkage, data))


@on_batches
def grad(
    params: Any,
    X: Any,
    y: Any,
    *,
    covariance: str | None = None,
    shrinkage: Scalar = 0.0,
    sample_weight: Any = None,
    class_weight: Any = None,
) -> Any:
    """The gradient of `cost`, with the priors taken as free numbers."""
    data, normals, form = _checked(params, X, y, covariance, sample_weight, class_weight)
    slopes = evaluate_gradient(_objective.cost, data, normals, form, _fitting.as_shrinkage(shrinkage, data))
    return settings.like(params, _public(slopes, form))


@on_batches
def log_likelihood(
    params: Any, X: Any, y: Any, *, covariance: str | None = None, sample_weight: Any = None, class_weight: Any = None
) -> Float[Array, ""]:
    """`Σ wᵢ·[log p(xᵢ | yᵢ) + log p(yᵢ)]`."""
    return evaluate_cost(_log_likelihood, *_checked(params, X, y, covariance, sample_weight, class_weight))


def _log_likelihood(rows: Rows, params: Normals, form: str) -> Array:
    return -_objective.cost(rows, params, form, None) * rows.weight


def _checked(
    params: Any, X: Any, y: Any, covariance: str | None, sample_weight: Any, class_weight: Any
) -> tuple[checks.Checked, Normals, str]:
    priors = settings.parameter("params: priors", settings.fields("params", params, Params).priors, np.float32, ("K",))
    data, _ = checks.check_labelled(X, y, sample_weight, class_weight, len(priors), tags=DENSE.of_batch)
    return data, *_as_normals("params", params, data, len(priors), covariance)


def _as_normals(
    name: str, params: Any, data: checks.Checked, classes: int, covariance: str | None
) -> tuple[Normals, str]:
    priors, means, cov = settings.fields(name, params, Params)
    priors = settings.parameter(f"{name}: priors", priors, data.dtype, (classes,))
    means = settings.parameter(f"{name}: means", means, data.dtype, (classes, data.n))
    cov, form = _fitting.as_covariance(name, cov, data, classes, covariance, _FORMS)
    return _fitting.checked(name, Normals(priors, means, cov[None] if form == "shared" else cov)), form


@compiled
def _public(normals: Normals, form: str) -> Params:
    return Params(normals.priors, normals.means, normals.cov[0] if form == "shared" else normals.cov)


@saved_as("gda.GDA")
@pytree
class GDA(Classifier):
    """A fitted discriminant, with `priors [K]`, `means [K, n]` and `cov`, whose shape follows `covariance`:
    `[n, n]` if shared, `[K, n, n]` if full, `[K, n]` if diagonal."""

    covariance: str = static()
    priors: Array
    means: Array
    cov: Array
    _factors: Array
    _constant: Array

    @property
    def params(self) -> Params:
        return Params(self.priors, self.means, self.cov)

    @method_of_rows
    def decision_function(self, X: Any) -> Float[Array, "m K"]:
        """`log p(x | y) + log p(y)` for each class, less a term that all classes share."""
        scores = _linear_scores if self.covariance == "shared" else _quadratic_scores
        model = self.priors, self.means, self._factors, self._constant
        return self._by_row(scores, X, model, results=len(self._labels))

    def _check_params(self, params: Any) -> None:
        cov = params.cov.reshape(-1, *self._factors.shape[len(self.batch_shape) + 1 :])
        _fitting.checked("params", Normals(params.priors, params.means, cov))

    def _with_params(self, params: Params) -> Self:
        factors, _ = density.factorise(params.cov.reshape(self._factors.shape))
        return dataclasses.replace(self, **params._asdict(), _factors=factors)

    def _sizes(self) -> dict[str, Any]:
        return {"features": self.means.shape[-1], "classes": self._labels, "covariance": self.covariance}


def _linear_scores(rows: Rows, model: tuple[Array, ...]) -> Array:
    priors, means, (factor,), constant = model
    centre = stop_gradient(matmul(priors, means))
    white = row_products(xp.where(constant, 0, means - centre), factor)
    intercept = density.log_priors(priors) - xp.sum(white**2, axis=1) / 2
    return rows.map(_products, constant, centre, matmul(white, factor), width=len(means)) + intercept


def _products(constant: Array, centre: Array, coef: Array, x: Array, w: Array) -> Array:
    return row_products(xp.where(constant, 0, x - centre), coef)


def _quadratic_scores(rows: Rows, model: tuple[Array, ...]) -> Array:
    priors, means, factors, constant = model
    distances = rows.map(
        _distances, constant, means, factors, width=len(means) * rows.n, at_least=factors[0].size // rows.n
    )
    return density.log_peak(factors) + density.log_priors(priors) - distances / 2


@kernel
def _distances(constant: Array, means: Array, factors: Array, x: Array, w: Array) -> Array:
    # A column that was constant favours no class, but a new value in it would outweigh all the other columns.
    return for_each(lambda k: density.mahalanobis(k[1], xp.where(constant, 0, x - k[0])), (means, factors)).T


@on_any_rows
def fit(
    X: Any,
    y: Any,
    *,
    covariance: str = "shared",
    shrinkage: Scalar = 0.0,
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
) -> GDA:
    """The maximum-likelihood priors, means and covariance.

    Args:
        X: `[m, n]`, an array or a data frame.
        y: `[m]` labels of any type.
        covariance: `"shared"` by all classes, or `"full"` or `"diag"` for each.
        class_weight: `"balanced"` or a mapping from label to factor.
        classes: a count or the labels. Found from a concrete `y`; a traced one needs it.
        init: the optimizer's starting `(priors, means, cov)`; by default all classes start alike.

    The other arguments are those of `gaussian.fit`.
    """
    settings.choice("covariance", covariance, _FORMS)
    data, labels = checks.check_labelled(X, y, sample_weight, class_weight, classes)
    init = None if init is None else _as_normals("init", init, data, len(labels), covariance)[0]
    options = _fitting.Options(shrinkage, optimizer, init, max_steps, tol, history, progress, batch_size, key, unroll)
    params, factors, constant, _, info = _fitting.fit("gda.fit", data, len(labels), covariance, options)
    return GDA(info, data.names, labels, covariance, *_public(params, covariance), factors, constant)
