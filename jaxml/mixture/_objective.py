"""The density of a mixture, and its cost."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import stop_gradient
from jaxml._core.backend.linalg import matmul, optimization_barrier, transposed
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import kernel
from jaxml._core.evaluation import evaluate_cost, evaluate_gradient
from jaxml._core.inputs import arrays, checks, settings
from jaxml._core.inputs.calls import on_batches
from jaxml._core.inputs.validation import DENSE
from jaxml._core.math import density
from jaxml._core.math.density import Normals, is_diagonal
from jaxml._core.rows.rows import Rows
from jaxml.gaussian import _fitting

FORMS = ["full", "shared", "diag", "spherical"]


class Params(NamedTuple):
    weights: Float[Array, "k"]
    means: Float[Array, "k n"]
    cov: Array


class Components(NamedTuple):
    """A mixture with each covariance as the factor that whitens it: `[k, n, n]`, `[1, n, n]` or `[k, n]`."""

    weights: Float[Array, "k"]
    means: Float[Array, "k n"]
    factors: Array


@on_batches
def cost(params: Any, X: Any, *, covariance: str | None = None, sample_weight: Any = None) -> Float[Array, ""]:
    """The mean negative log density of `(weights, means, cov)`.

    The shape of `cov` tells its form, but with as many components as columns a diagonal one needs
    `covariance="diag"`.
    """
    data = checks.check_rows(X, sample_weight, tags=DENSE.of_batch)
    return evaluate_cost(_cost, data, *as_params("params", params, data, "k", covariance))


@on_batches
def grad(params: Any, X: Any, *, covariance: str | None = None, sample_weight: Any = None) -> Any:
    """The gradient of `cost`, with the weights taken as free numbers."""
    data = checks.check_rows(X, sample_weight, tags=DENSE.of_batch)
    return settings.like(params, evaluate_gradient(_cost, data, *as_params("params", params, data, "k", covariance)))


def as_params(name: str, params: Any, data: checks.Checked, k: int | str, covariance: str | None) -> tuple[Params, str]:
    weights, means, cov = settings.fields(name, params, Params)
    weights = settings.parameter(f"{name}: weights", weights, data.dtype, (k,))
    means = settings.parameter(f"{name}: means", means, data.dtype, (len(weights), data.n))
    cov, form = _fitting.as_covariance(name, cov, data, len(weights), covariance, FORMS)
    _fitting.checked(
        name,
        Normals(weights, means, by_component(arrays.as_array(cov), form, data.n)),
        "weights",
    )
    return Params(weights, means, cov), form


def by_component(cov: Any, form: str, n: int) -> Array:
    """`cov` in the shapes of `Components.factors`."""
    return cov[None] if form == "shared" else cov[:, None].repeat(n, axis=1) if form == "spherical" else cov


def public(cov: Array, form: str) -> Array:
    """The inverse of `by_component`."""
    return cov[0] if form == "shared" else cov[:, 0] if form == "spherical" else cov


def factorised(params: Params, form: str) -> Components:
    weights, means, cov = params
    return Components(weights, means, density.factorise(by_component(cov, form, means.shape[1]))[0])


def whitened(mixture: Components, x: Float[Array, "m n"]) -> Float[Array, "k n m"]:
    """Each row's whitened difference from each mean. Rows come last, so sums over the rest are vector adds."""
    d, factors = transposed(x) - mixture.means[:, :, None], mixture.factors
    return d * factors[:, :, None] if is_diagonal(factors) else optimization_barrier(matmul(factors, d))


def log_joint(mixture: Components, z: Float[Array, "k n m"]) -> Float[Array, "k m"]:
    """`log weight + log density` for each component and row."""
    return log_joint_at(mixture, xp.sum(z * z, axis=1))


def log_joint_at(mixture: Components, distances: Float[Array, "k m"]) -> Float[Array, "k m"]:
    """`log_joint`, from the squared whitened distances."""
    distances = xp.minimum(distances, np.finfo(distances.dtype).max / 4)
    return (density.log_priors(mixture.weights) + density.log_peak(mixture.factors))[:, None] - distances / 2


def posterior(joint: Float[Array, "k m"]) -> tuple[Float[Array, "m"], Float[Array, "k m"]]:
    """Each row's log density, and the share of it that each component is responsible for."""
    joint = optimization_barrier(joint)
    peak = optimization_barrier(xp.max(stop_gradient(joint), axis=0))
    odds = xp.exp(joint - peak)
    total = optimization_barrier(xp.sum(odds, axis=0))
    return peak + xp.log(total), odds / total


def over_blocks(
    verb: str, rows: Rows, function: Callable[..., Any], mixture: Components, *given: Any, copies: int = 1
) -> Any:
    """The `"sum"` or the `"map"` of `function(mixture, *given, x, w)`, where `mixture` may be a batch. Its blocks suit
    `copies` of it under `vmap`."""
    at_least = 1 if mixture.factors.ndim == mixture.means.ndim else 2 * rows.n
    return getattr(rows, verb)(
        _of_block, function, mixture, *given, width=copies * mixture.means.size, at_least=at_least
    )


@kernel
def _of_block(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def log_densities(mixture: Components, x: Array, w: Array) -> Float[Array, "m"]:
    return posterior(log_joint(mixture, whitened(mixture, x)))[0]


def _log_likelihood(mixture: Components, x: Array, w: Array) -> Array:
    return xp.sum(w * log_densities(mixture, x, w))


def mean_cost(rows: Rows, mixture: Components, copies: int = 1) -> Array:
    return -over_blocks("sum", rows, _log_likelihood, mixture, copies=copies) / rows.weight


def _cost(rows: Rows, params: Params, form: str) -> Array:
    return mean_cost(rows, factorised(params, form))
