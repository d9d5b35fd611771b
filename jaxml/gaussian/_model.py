"""The cost, the model and the fit of one Gaussian."""

import dataclasses
from typing import Any, NamedTuple, Self

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import Scalar, at_index, pytree
from jaxml._core.backend.programs import compiled
from jaxml._core.evaluation import evaluate_cost, evaluate_gradient
from jaxml._core.inputs import checks, settings
from jaxml._core.inputs.calls import method_of_rows, on_any_rows, on_batches
from jaxml._core.inputs.validation import DENSE
from jaxml._core.math import density
from jaxml._core.math.density import Normals
from jaxml._core.model import Parametric, TableModel
from jaxml._core.rows import sampling
from jaxml._core.rows.rows import Rows
from jaxml._core.saved import saved_as
from jaxml._core.solve.optimizers import Optimizer
from jaxml.gaussian import _fitting, _objective


class Params(NamedTuple):
    mean: Float[Array, "n"]
    cov: Float[Array, "n n"] | Float[Array, "n"]


@on_batches
def cost(
    params: Any, X: Any, *, covariance: str | None = None, shrinkage: Scalar = 0.0, sample_weight: Any = None
) -> Float[Array, ""]:
    """The mean negative log density of `(mean, cov)`, whose shape tells its form if `covariance` is not given.

    `shrinkage` adds the penalty that moves the minimum to the shrunk covariance.
    """
    data = checks.check_rows(X, sample_weight, tags=DENSE.of_batch)
    return evaluate_cost(
        _objective.cost, data, *_as_normals("params", params, data, covariance), _fitting.as_shrinkage(shrinkage, data)
    )


@on_batches
def grad(
    params: Any, X: Any, *, covariance: str | None = None, shrinkage: Scalar = 0.0, sample_weight: Any = None
) -> Any:
    """The gradient of `cost`. That of a full covariance is symmetric."""
    data = checks.check_rows(X, sample_weight, tags=DENSE.of_batch)
    normals, form = _as_normals("params", params, data, covariance)
    slopes = evaluate_gradient(_objective.cost, data, normals, form, _fitting.as_shrinkage(shrinkage, data))
    return settings.like(params, _only(slopes[1:]))


def _as_normals(name: str, params: Any, data: checks.Checked, covariance: str | None) -> tuple[Normals, str]:
    mean, cov = settings.fields(name, params, Params)
    shapes = {"full": (data.n, data.n), "diag": (data.n,)}
    forms = list(shapes) if covariance is None else [settings.choice("covariance", covariance, list(shapes))]
    mean = settings.parameter(f"{name}: mean", mean, data.dtype, (data.n,))
    cov = settings.parameter(f"{name}: cov", cov, data.dtype, *(shapes[form] for form in forms))
    normals = Normals(np.ones(1, data.dtype), mean[None], cov[None])  # type: ignore[arg-type]
    return _fitting.checked(name, normals), "diag" if cov.ndim == 1 else "shared"


def as_form(covariance: str) -> str:
    """The one Gaussian is one class, whose full covariance is also the shared one."""
    return "shared" if settings.choice("covariance", covariance, ["full", "diag"]) == "full" else "diag"


@compiled
def _only(arrays: Any) -> Any:
    return at_index(arrays, 0)


@saved_as("gaussian.Gaussian")
@pytree
class Gaussian(TableModel, Parametric):
    """A fitted Gaussian, with `mean [n]` and `cov`, which is `[n, n]`, or `[n]` if diagonal."""

    mean: Array
    cov: Array
    _factor: Array

    _ROLE = "density"

    @property
    def params(self) -> Params:
        return Params(self.mean, self.cov)

    @method_of_rows
    def mahalanobis(self, X: Any) -> Float[Array, "m"]:
        """The squared distance of each row from the mean, in standard deviations."""
        return self._by_row(_mahalanobis, X, (self.mean, self._factor))

    @method_of_rows
    def log_prob(self, X: Any) -> Float[Array, "m"]:
        """The log density of each row."""
        return self._by_row(log_prob, X, (self.mean, self._factor))

    @on_any_rows
    def sample(self, key: Any, m: int) -> Float[Array, "m n"]:
        """Draw `m` rows. `key` is a JAX key or an integer seed."""
        m = settings.draws(m, self.mean.shape[-1], self.info.cost)
        return self._apply(_sample, settings.as_seed(key), (self.mean, self._factor), m)

    def _check_params(self, params: Any) -> None:
        cov = params.cov.reshape(-1, *self._factor.shape[len(self.batch_shape) :])
        _fitting.checked("params", Normals(np.ones(1), params.mean, cov))  # type: ignore[arg-type]

    def _with_params(self, params: Params) -> Self:
        return dataclasses.replace(self, **params._asdict(), _factor=density.factorise(params.cov[None])[0][0])

    def _sizes(self) -> dict[str, Any]:
        return {"features": self.mean.shape[-1], "covariance": "full" if self.cov.ndim > self.mean.ndim else "diag"}


def _mahalanobis(rows: Rows, model: tuple[Array, Array]) -> Array:
    return density.distances(rows, *model)


def log_prob(rows: Rows, model: tuple[Array, Array]) -> Array:
    """For the mean and the factor in `model`."""
    return density.log_peak(model[1][None])[0] - density.distances(rows, *model) / 2


def _sample(key: Array, model: tuple[Array, Array], m: int) -> Array:
    mean, factor = model
    return mean + density.coloured(factor, sampling.normal(key, (m, len(mean)), mean.dtype))


@on_any_rows
def fit(
    X: Any,
    *,
    covariance: str = "full",
    shrinkage: Scalar = 0.0,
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
) -> Gaussian:
    """The maximum-likelihood mean and covariance, which is divided by m, not m - 1.

    A singular covariance is made just positive definite, so that densities are finite.

    Args:
        X: `[m, n]`, an array or a data frame.
        covariance: `"full"` or `"diag"`.
        shrinkage: from 0 to 1; the covariances between columns are multiplied by `1 - shrinkage`.
        sample_weight: `[m]`; an integer weight equals repeating the row.
        optimizer: any optax optimizer, to reach the same optimum by descent. The default is the closed form,
            which needs none of the remaining arguments.
        init: the starting `(mean, cov)`; by default the columns' means and variances.
        max_steps: the most steps to take.
        tol: converged means that the gradient in the Fisher metric, per column, is at most `tol`.
        history: keep the cost after each step in `info.history`.
        progress: draw a bar; by default, on a terminal or in a notebook after 2 seconds.
        batch_size: with `optimizer`, each step sees this many rows, in an order that `key` shuffles for each epoch.
        key: a JAX key or an integer seed.
        unroll: with `optimizer` and `tol=0`, gradients go through the steps, also to `init` and the learning rate.
    """
    form, data = as_form(covariance), checks.check_rows(X, sample_weight)
    init = None if init is None else _as_normals("init", init, data, covariance)[0]
    options = _fitting.Options(shrinkage, optimizer, init, max_steps, tol, history, progress, batch_size, key, unroll)
    fitted = _fitting.fit("gaussian.fit", data, 1, form, options)
    return Gaussian(fitted.info, data.names, *_only((fitted.params.means, fitted.params.cov, fitted.factors)))
