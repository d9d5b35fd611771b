"""The density of a mixture, and its cost."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxml._core.data import inputs, settings
from jaxml._core.data.calls import on_any_rows
from jaxml._core.data.rows import Rows
from jaxml._core.math.linalg import matmul, optimization_barrier
from jaxml._core.normal import density, fitting
from jaxml._core.normal.density import Normals, is_diagonal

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


@on_any_rows
def cost(params: Any, X: Any, *, covariance: str | None = None, sample_weight: Any = None) -> Float[Array, ""]:
    """The mean negative log density of `(weights, means, cov)`.

    The shape of `cov` tells its form, but with as many components as columns a diagonal one needs
    `covariance="diag"`.
    """
    return _cost(*_arguments(params, X, covariance, sample_weight))


@on_any_rows
def grad(params: Any, X: Any, *, covariance: str | None = None, sample_weight: Any = None) -> Any:
    """The gradient of `cost`, with the weights taken as free numbers."""
    return settings.like(params, _grad(*_arguments(params, X, covariance, sample_weight)))


def _arguments(params: Any, X: Any, covariance: str | None, sample_weight: Any) -> tuple[Params, Rows, str]:
    rows = inputs.unlabelled(X, sample_weight).rows
    params, form = as_params("params", params, rows, "k", covariance)
    return params, rows, form


def as_params(name: str, params: Any, rows: Rows, k: int | str, covariance: str | None) -> tuple[Params, str]:
    weights, means, cov = settings.fields(name, params, Params)
    weights = settings.parameter(f"{name}: weights", weights, rows.dtype, (k,))
    means = settings.parameter(f"{name}: means", means, rows.dtype, (len(weights), rows.n))
    cov, form = fitting.as_covariance(name, cov, rows, len(weights), covariance, FORMS)
    fitting.checked(name, Normals(weights, means, by_component(cov, form, rows.n)), "weights")
    return Params(weights, means, cov), form


def by_component(cov: Array, form: str, n: int) -> Array:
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
    d, factors = optimization_barrier(x.T) - mixture.means[:, :, None], mixture.factors
    return d * factors[:, :, None] if is_diagonal(factors) else optimization_barrier(matmul(factors, d))


def log_joint(mixture: Components, z: Float[Array, "k n m"]) -> Float[Array, "k m"]:
    """`log weight + log density` for each component and row."""
    return log_joint_at(mixture, jnp.sum(z * z, axis=1))


def log_joint_at(mixture: Components, distances: Float[Array, "k m"]) -> Float[Array, "k m"]:
    """`log_joint`, from the squared whitened distances."""
    distances = jnp.minimum(distances, jnp.finfo(distances.dtype).max / 4)
    return (density.log_priors(mixture.weights) + density.log_peak(mixture.factors))[:, None] - distances / 2


def posterior(joint: Float[Array, "k m"]) -> tuple[Float[Array, "m"], Float[Array, "k m"]]:
    """Each row's log density, and the share of it that each component is responsible for."""
    joint = optimization_barrier(joint)
    peak = optimization_barrier(jnp.max(lax.stop_gradient(joint), axis=0))
    odds = jnp.exp(joint - peak)
    total = optimization_barrier(jnp.sum(odds, axis=0))
    return peak + jnp.log(total), odds / total


def over_blocks(verb: Callable[..., Any], mixture: Components, function: Callable[..., Any], copies: int = 1) -> Any:
    """`verb`, the `sum` or `map` of some rows, with blocks sized for `copies` mixtures."""
    k, n = mixture.means.shape
    return verb(function, width=copies * k * n, at_least=1 if is_diagonal(mixture.factors) else 2 * n)


def log_densities(mixture: Components, x: Array) -> Float[Array, "m"]:
    return posterior(log_joint(mixture, whitened(mixture, x)))[0]


def mean_cost(mixture: Components, rows: Rows, copies: int = 1) -> Array:
    return -over_blocks(rows.sum, mixture, lambda x, w: jnp.sum(w * log_densities(mixture, x)), copies) / rows.weight


@functools.partial(jax.jit, static_argnums=2)
def _cost(params: Params, rows: Rows, form: str) -> Array:
    return mean_cost(factorised(params, form), rows)


_grad = jax.jit(jax.grad(_cost), static_argnums=2)
