"""The mean negative log density of one Gaussian per class: from the rows, and from their moments."""

from typing import Any

import jax
from jax import Array

from jaxml._core.backend.control import pytree
from jaxml._core.backend.linalg import matmul, matvec, row_products, safe_divide
from jaxml._core.backend.namespace import xp
from jaxml._core.math import density, moments
from jaxml._core.math.covariance import shrunk
from jaxml._core.math.density import Normals, is_diagonal
from jaxml._core.rows.rows import Rows


def cost(rows: Rows, params: Normals, form: str, shrinkage: Array | None) -> Array:
    """Shrinkage adds the penalty `½ trace(Σ⁻¹(S̃ - S))`, which moves the minimum from S to the shrunk S̃."""
    factors, _ = density.factorise(params.cov)
    total = cost_of_rows(rows, params, factors)
    if shrinkage is None or form == "diag":
        return total
    fit = moments.estimate(rows, len(params.priors), form)
    return total + xp.sum(fit.priors * density.whitened_trace(factors, shrunk(fit.cov, shrinkage) - fit.cov)) / 2


def cost_of_rows(rows: Rows, params: Normals, factors: Array) -> Array:
    given = density.log_peak(factors) + density.log_priors(params.priors), params.means, factors
    if len(factors) == 1 or is_diagonal(factors):
        return (
            rows.sum(_loss_of_all, *given, width=rows.n, at_least=1 if is_diagonal(factors) else rows.n) / rows.weight
        )
    return xp.sum(rows.sum_by_label(len(factors), _loss_of_class, *given)) / rows.weight


def _loss(peak: Array, distances: Array, w: Array) -> Array:
    distances = xp.where((w == 0) & xp.isinf(distances), 0, distances)
    return xp.sum(w * (distances / 2 - xp.where((w == 0) & xp.isinf(peak), 0, peak)))


def _loss_of_all(peaks: Array, means: Array, factors: Array, x: Array, *vectors: Array) -> Array:
    *labels, w = vectors
    d = moments.less_own(x, means, labels)
    z = density.whiten(factors[0], d) if len(factors) == 1 else d * moments.own(factors, labels)
    return _loss(moments.own(peaks, labels), xp.sum(z * z, axis=1), w)


def _loss_of_class(peaks: Array, means: Array, factors: Array, k: Array, x: Array, w: Array) -> Array:
    return _loss(peaks[k], density.mahalanobis(factors[k], x - means[k]), w)


def cost_of_moments(params: Normals, factors: Array, target: Normals) -> Array:
    """The same cost for any rows whose moments are `target`, with no pass over them."""
    peaks = density.log_peak(factors) + xp.where(target.priors == 0, 0, density.log_priors(params.priors))
    spread = density.whitened_trace(factors, target.cov) + _distances_of_means(params, factors, target)
    return xp.sum(target.priors * (spread / 2 - peaks))


def _distances_of_means(params: Normals, factors: Array, target: Normals) -> Array:
    d = target.means - params.means
    if len(factors) == 1:
        return density.mahalanobis(factors[0], d)
    return xp.sum((factors * d if is_diagonal(factors) else matvec(factors, d)) ** 2, axis=1)


def unconstrained(params: Normals, factors: Array) -> Any:
    """Logits, the means, and `W = (I + N)·diag(eᵈ)` as `d` and the strictly lower `N`, which have no unit."""
    scales = density.variances(factors)
    logits = xp.log(xp.maximum(params.priors, 1e-30))
    lower = None if is_diagonal(factors) else xp.tril(factors / scales[:, None, :], -1)
    return logits, params.means, xp.log(scales), lower


def constrained(free: Any) -> tuple[Normals, Array]:
    """The inverse of `unconstrained`, with no covariance, which the cost does not need."""
    logits, means, log_scales, lower = free
    factors = xp.exp(log_scales)
    if lower is not None:
        factors = (xp.tril(lower, -1) + xp.eye(means.shape[1], dtype=means.dtype)) * factors[:, None, :]
    priors = jax.nn.softmax(logits) if len(logits) > 1 else xp.ones_like(logits)
    return Normals(priors, means, None), factors  # type: ignore[arg-type]


@pytree
class Unconstrained:
    """The cost for an optimizer. The moments are sufficient, so a step does not depend on the number of rows.

    `target` has been shrunk and floored. Minibatches need the `exact` moments too.
    """

    target: Normals
    exact: Normals | None

    def cost(self, free: Any) -> Array:
        return cost_of_moments(*constrained(free), self.target)

    def batch_cost(self, free: Any, batch: Rows) -> Array:
        (params, factors), exact = constrained(free), self.exact or self.target
        penalty = xp.sum(exact.priors * density.whitened_trace(factors, self.target.cov - exact.cov)) / 2
        return cost_of_rows(batch, params, factors) + penalty

    def inspect(self, free: Any) -> tuple[Any, None]:
        return free, None

    def error(self, curvature: None, free: Any, cost: Array, grad: Any) -> Array:
        """The squared gradient in the Fisher metric, per column."""
        (params, factors), target = constrained(free), self.target
        if is_diagonal(factors):
            misfit = xp.sum((factors**2 * target.cov - 1) ** 2, axis=1)
        else:
            white = row_products(matmul(factors, target.cov), factors)
            misfit = xp.sum((white - xp.eye(white.shape[1], dtype=white.dtype)) ** 2, axis=(1, 2))
        total = xp.sum(target.priors * (misfit / 2 + _distances_of_means(params, factors, target)))
        total += xp.sum(safe_divide((target.priors - params.priors) ** 2, params.priors))
        return total / target.means.shape[1]
