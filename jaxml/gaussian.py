"""One multivariate Gaussian, by maximum likelihood.

    cost = ½·(n·log 2π + log det Σ + Σ wᵢ·(xᵢ - μ)ᵀΣ⁻¹(xᵢ - μ) / Σ wᵢ)

>>> from jaxml import gaussian
>>> model = gaussian.fit([[0.0, 0.0], [2.0, 0.0], [0.0, 4.0], [2.0, 4.0]])
>>> model.mean.tolist(), model.cov.tolist()
([1.0, 2.0], [[1.0, 0.0], [0.0, 4.0]])
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import Float

from jaxml._core.data import inputs, settings
from jaxml._core.data.calls import on_any_rows
from jaxml._core.data.rows import Rows
from jaxml._core.math.linalg import matmul, row_products
from jaxml._core.model import TableModel
from jaxml._core.normal import density, fitting, objective
from jaxml._core.normal.density import Normals
from jaxml._core.saved import saved_as
from jaxml._core.tracing import Scalar, pytree

__all__ = ["Gaussian", "Params", "cost", "fit", "grad"]


class Params(NamedTuple):
    mean: Float[Array, "n"]
    cov: Float[Array, "n n"] | Float[Array, "n"]


@on_any_rows
def cost(
    params: Any, X: Any, *, covariance: str | None = None, shrinkage: Scalar = 0.0, sample_weight: Any = None
) -> Float[Array, ""]:
    """The mean negative log density of `(mean, cov)`, whose shape tells its form if `covariance` is not given.

    `shrinkage` adds the penalty that moves the minimum to the shrunk covariance.
    """
    return objective.cost(*_arguments(params, X, covariance, shrinkage, sample_weight))


@on_any_rows
def grad(
    params: Any, X: Any, *, covariance: str | None = None, shrinkage: Scalar = 0.0, sample_weight: Any = None
) -> Any:
    """The gradient of `cost`. That of a full covariance is symmetric."""
    _, means, cov = objective.grad(*_arguments(params, X, covariance, shrinkage, sample_weight))
    return settings.like(params, (means[0], cov[0]))


def _arguments(params: Any, X: Any, covariance: str | None, shrinkage: Scalar, sample_weight: Any) -> tuple[Any, ...]:
    rows = inputs.unlabelled(X, sample_weight).rows
    normals = _as_normals("params", params, rows, covariance)
    return (
        normals,
        rows,
        "diag" if density.is_diagonal(normals.cov) else "shared",
        fitting.as_shrinkage(shrinkage, rows),
    )


def _as_normals(name: str, params: Any, rows: Rows, covariance: str | None) -> Normals:
    mean, cov = settings.fields(name, params, Params)
    shapes = {"full": (rows.n, rows.n), "diag": (rows.n,)}
    forms = list(shapes) if covariance is None else [settings.choice("covariance", covariance, list(shapes))]
    mean = settings.parameter(f"{name}: mean", mean, rows.dtype, (rows.n,))
    cov = settings.parameter(f"{name}: cov", cov, rows.dtype, *(shapes[form] for form in forms))
    return fitting.checked(name, Normals(np.ones(1, rows.dtype), mean[None], cov[None]))  # type: ignore[arg-type]


@saved_as("gaussian.Gaussian")
@pytree
class Gaussian(TableModel):
    """A fitted Gaussian, with `mean [n]` and `cov`, which is `[n, n]`, or `[n]` if diagonal."""

    mean: Array
    cov: Array
    _factor: Array

    @property
    def params(self) -> Params:
        return Params(self.mean, self.cov)

    def mahalanobis(self, X: Any) -> Float[Array, "m"]:
        """The squared distance of each row from the mean, in standard deviations."""
        return self._by_row(_mahalanobis, (self.mean, self._factor), X)

    def log_prob(self, X: Any) -> Float[Array, "m"]:
        """The log density of each row."""
        return self._by_row(_log_prob, (self.mean, self._factor), X)

    def sample(self, key: Any, m: int) -> Float[Array, "m n"]:
        """Draw `m` rows. `key` is a JAX key or an integer seed."""
        m = settings.count("m", m, least=0)
        return self._each(_sample, (self.mean, self.cov, self._factor), settings.as_key(key), m=m)

    def _sizes(self) -> dict[str, Any]:
        return {"features": self.mean.shape[-1], "covariance": "full" if self.cov.ndim > self.mean.ndim else "diag"}


def _mahalanobis(model: tuple[Array, Array], rows: Rows) -> Array:
    mean, factor = model
    return rows.map(lambda x, w: density.mahalanobis(factor, x - mean), width=rows.n, at_least=factor.size // rows.n)


def _log_prob(model: tuple[Array, Array], rows: Rows) -> Array:
    return density.log_peak(model[1][None])[0] - _mahalanobis(model, rows) / 2


def _sample(model: tuple[Array, Array, Array], key: Array, m: int) -> Array:
    mean, cov, factor = model
    noise = jax.random.normal(key, (m, len(mean)), mean.dtype)
    # W Σ is the transposed Cholesky factor of Σ.
    return mean + (noise * jnp.sqrt(cov) if cov.ndim == 1 else matmul(noise, row_products(factor, cov)))


@on_any_rows
def fit(
    X: Any,
    *,
    covariance: str = "full",
    shrinkage: Scalar = 0.0,
    sample_weight: Any = None,
    optimizer: optax.GradientTransformation | None = None,
    init: Any = None,
    max_steps: Scalar = 1000,
    tol: Scalar | None = None,
    history: bool = False,
    progress: bool | None = None,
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
    """
    form = "shared" if settings.choice("covariance", covariance, ["full", "diag"]) == "full" else "diag"
    rows, names = inputs.unlabelled(X, sample_weight, fitting=True)
    init = None if init is None else _as_normals("init", init, rows, covariance)
    (_, means, cov), factors, _, info = fitting.fit(
        "gaussian.fit", rows, 1, form, shrinkage, optimizer, init, max_steps, tol, history, progress
    )
    return Gaussian(info, names, *_only((means, cov, factors)))


@jax.jit
def _only(arrays: Any) -> Any:
    return jax.tree.map(lambda a: a[0], arrays)
