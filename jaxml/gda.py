"""Gaussian discriminant analysis: a Gaussian for each class, and Bayes' rule.

    cost = -Σ wᵢ·[log N(xᵢ; mean and covariance of class yᵢ) + log prior of yᵢ] / Σ wᵢ

A `"shared"` covariance gives linear boundaries (LDA), and `"full"` or `"diag"` ones, per class, quadratic.

>>> from jaxml import gda
>>> model = gda.fit([[0.0], [2.0], [7.0], [9.0]], ["low", "low", "high", "high"])
>>> model.means.tolist(), model.predict([[4.0], [5.0]]).tolist()
([[8.0], [1.0]], ['low', 'high'])
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jaxtyping import Float

from jaxml._core.data import inputs, settings
from jaxml._core.data.calls import on_any_rows
from jaxml._core.data.rows import Rows
from jaxml._core.math.linalg import matmul, row_products
from jaxml._core.model import Classifier
from jaxml._core.normal import density, fitting, objective
from jaxml._core.normal.density import Normals
from jaxml._core.saved import saved_as
from jaxml._core.tracing import Scalar, pytree, static

__all__ = ["GDA", "Params", "cost", "fit", "grad", "log_likelihood"]

_FORMS = ["shared", "full", "diag"]


class Params(NamedTuple):
    priors: Float[Array, "K"]
    means: Float[Array, "K n"]
    cov: Float[Array, "n n"] | Float[Array, "K n n"] | Float[Array, "K n"]


@on_any_rows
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
    return objective.cost(*_arguments(params, X, y, covariance, shrinkage, sample_weight, class_weight))


@on_any_rows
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
    arguments = _arguments(params, X, y, covariance, shrinkage, sample_weight, class_weight)
    return settings.like(params, _public(objective.grad(*arguments), arguments[2]))


@on_any_rows
def log_likelihood(
    params: Any, X: Any, y: Any, *, covariance: str | None = None, sample_weight: Any = None, class_weight: Any = None
) -> Float[Array, ""]:
    """`Σ wᵢ·[log p(xᵢ | yᵢ) + log p(yᵢ)]`."""
    arguments = _arguments(params, X, y, covariance, 0, sample_weight, class_weight)
    return -objective.cost(*arguments) * arguments[1].weight


def _arguments(
    params: Any, X: Any, y: Any, covariance: str | None, shrinkage: Scalar, sample_weight: Any, class_weight: Any
) -> tuple[Any, ...]:
    priors = settings.parameter("params: priors", settings.fields("params", params, Params).priors, np.float32, ("K",))
    rows = inputs.labelled(X, y, sample_weight, class_weight, len(priors)).rows
    normals, form = _as_normals("params", params, rows, len(priors), covariance)
    return normals, rows, form, fitting.as_shrinkage(shrinkage, rows)


def _as_normals(name: str, params: Any, rows: Rows, classes: int, covariance: str | None) -> tuple[Normals, str]:
    priors, means, cov = settings.fields(name, params, Params)
    priors = settings.parameter(f"{name}: priors", priors, rows.dtype, (classes,))
    means = settings.parameter(f"{name}: means", means, rows.dtype, (classes, rows.n))
    cov, form = fitting.as_covariance(name, cov, rows, classes, covariance, _FORMS)
    return fitting.checked(name, Normals(priors, means, cov[None] if form == "shared" else cov)), form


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

    def decision_function(self, X: Any) -> Float[Array, "m K"]:
        """`log p(x | y) + log p(y)` for each class, less a term that all classes share."""
        kernel = _linear_scores if self.covariance == "shared" else _quadratic_scores
        return self._by_row(kernel, (self.priors, self.means, self._factors, self._constant), X, len(self._labels))

    def _sizes(self) -> dict[str, Any]:
        return {"features": self.means.shape[-1], "classes": self._labels, "covariance": self.covariance}


def _linear_scores(model: tuple[Array, ...], rows: Rows) -> Array:
    priors, means, (factor,), constant = model
    centre = lax.stop_gradient(matmul(priors, means))
    white = row_products(jnp.where(constant, 0, means - centre), factor)
    coef, intercept = matmul(white, factor), density.log_priors(priors) - jnp.sum(white**2, axis=1) / 2
    return rows.map(lambda x, w: row_products(jnp.where(constant, 0, x - centre), coef) + intercept, width=len(coef))


def _quadratic_scores(model: tuple[Array, ...], rows: Rows) -> Array:
    priors, means, factors, constant = model

    # A column that was constant favours no class, but a new value in it would drown all the others.
    def distances(x: Array, w: Array) -> Array:
        return lax.map(lambda k: density.mahalanobis(k[1], jnp.where(constant, 0, x - k[0])), (means, factors)).T

    peaks = density.log_peak(factors) + density.log_priors(priors)
    return peaks - rows.map(distances, width=2 * rows.n, at_least=factors[0].size // rows.n) / 2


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
    optimizer: optax.GradientTransformation | None = None,
    init: Any = None,
    max_steps: Scalar = 1000,
    tol: Scalar | None = None,
    history: bool = False,
    progress: bool | None = None,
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
    rows, names, labels = inputs.labelled(X, y, sample_weight, class_weight, classes, fitting=True)
    init = None if init is None else _as_normals("init", init, rows, len(labels), covariance)[0]
    params, factors, constant, info = fitting.fit(
        "gda.fit", rows, len(labels), covariance, shrinkage, optimizer, init, max_steps, tol, history, progress
    )
    return GDA(info, names, labels, covariance, *_public(params, covariance), factors, constant)
