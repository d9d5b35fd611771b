"""The mean negative log density of one Gaussian per class: from the rows, and from their moments."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxml._core.data.rows import Rows
from jaxml._core.math.factors import invert_lower
from jaxml._core.math.linalg import matmul, row_products, safe_divide
from jaxml._core.normal import density, moments
from jaxml._core.normal.density import Normals, is_diagonal
from jaxml._core.tracing import pytree


def cost_of_rows(params: Normals, factors: Array, rows: Rows) -> Array:
    priors, means, _ = params
    peaks = density.log_peak(factors) + density.log_priors(priors)

    def loss(peak: Array, factor: Array, d: Array, w: Array) -> Array:
        return jnp.sum(w * (density.mahalanobis(factor, d) / 2 - jnp.where((w == 0) & jnp.isinf(peak), 0, peak)))

    def loss_of_all(x: Array, *rest: Array) -> Array:
        *labels, w = rest
        d = x - moments.own(means, labels)
        if len(factors) == 1:
            return loss(moments.own(peaks, labels), factors[0], d, w)
        return loss(moments.own(peaks, labels), jnp.ones_like(factors[0]), d * moments.own(factors, labels), w)

    if len(factors) == 1 or is_diagonal(factors):
        return rows.sum(loss_of_all, width=rows.n, at_least=1 if is_diagonal(factors) else rows.n) / rows.weight
    losses = rows.sum_by_label(lambda k, x, w: loss(peaks[k], factors[k], x - means[k], w), len(priors))
    return jnp.sum(losses) / rows.weight


@functools.partial(jax.jit, static_argnums=2)
def cost(params: Normals, rows: Rows, covariance: str, shrinkage: Array | None) -> Array:
    """Shrinkage adds the penalty `½ trace(Σ⁻¹(S̃ - S))`, which moves the minimum from S to the shrunk S̃."""
    factors, _ = density.factorise(params.cov)
    total = cost_of_rows(params, factors, rows)
    if shrinkage is None or covariance == "diag":
        return total
    fit = moments.estimate(rows, len(params.priors), covariance)
    return (
        total + jnp.sum(fit.priors * density.whitened_trace(factors, moments.shrunk(fit.cov, shrinkage) - fit.cov)) / 2
    )


grad = jax.jit(jax.grad(cost), static_argnums=2)


def cost_of_moments(params: Normals, factors: Array, target: Normals) -> Array:
    """The same cost for any rows whose moments are `target`, with no pass over them."""
    peaks = density.log_peak(factors) + jnp.where(target.priors == 0, 0, density.log_priors(params.priors))
    spread = density.whitened_trace(factors, target.cov) + _squared_misses(params, factors, target)
    return jnp.sum(target.priors * (spread / 2 - peaks))


def _squared_misses(params: Normals, factors: Array, target: Normals) -> Array:
    d = target.means - params.means
    if len(factors) == 1:
        return density.mahalanobis(factors[0], d)
    return jax.vmap(density.mahalanobis)(factors, d[:, None])[:, 0]


def unconstrained(params: Normals, factors: Array) -> Any:
    """Logits, the means, and `W = (I + N)·diag(eᵈ)` as `d` and the strictly lower `N`, which have no unit."""
    scales = density.variances(factors)
    logits = jnp.log(jnp.maximum(params.priors, 1e-30))
    lower = None if is_diagonal(factors) else jnp.tril(factors / scales[:, None, :], -1)
    return logits, params.means, jnp.log(scales), lower


def constrained(free: Any) -> tuple[Normals, Array]:
    """The inverse of `unconstrained`, with no covariance, which the cost does not need."""
    logits, means, log_scales, lower = free
    factors = jnp.exp(log_scales)
    if lower is not None:
        factors = (jnp.tril(lower, -1) + jnp.eye(means.shape[1], dtype=means.dtype)) * factors[:, None, :]
    return Normals(jax.nn.softmax(logits), means, None), factors  # type: ignore[arg-type]


def covariance_of(factors: Array) -> Array:
    if is_diagonal(factors):
        return factors**-2
    inverse = invert_lower(factors)
    return row_products(inverse, inverse)


@pytree
class Unconstrained:
    """The cost for an optimizer. The moments are sufficient, so a step does not depend on the number of rows."""

    target: Normals

    def stop_gradient(self) -> "Unconstrained":
        return lax.stop_gradient(self)

    def cost(self, free: Any) -> Array:
        return cost_of_moments(*constrained(free), self.target)

    def inspect(self, free: Any) -> tuple[Any, None]:
        return free, None

    def error(self, curvature: None, free: Any, cost: Array, grad: Any) -> Array:
        """The squared gradient in the Fisher metric, per column."""
        (params, factors), target = constrained(free), self.target
        if is_diagonal(factors):
            misfit = jnp.sum((factors**2 * target.cov - 1) ** 2, axis=1)
        else:
            white = row_products(matmul(factors, target.cov), factors)
            misfit = jnp.sum((white - jnp.eye(white.shape[1], dtype=white.dtype)) ** 2, axis=(1, 2))
        total = jnp.sum(target.priors * (misfit / 2 + _squared_misses(params, factors, target)))
        total += jnp.sum(safe_divide((target.priors - params.priors) ** 2, params.priors))
        return total / target.means.shape[1]
