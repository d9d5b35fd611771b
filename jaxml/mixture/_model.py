"""The fitted mixture."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from jaxml._core.data import inputs, settings
from jaxml._core.data.calls import on_any_rows
from jaxml._core.data.rows import Rows
from jaxml._core.math.linalg import matmul, row_products
from jaxml._core.model import TableModel
from jaxml._core.saved import saved_as
from jaxml._core.tracing import pytree, static
from jaxml.mixture._objective import (
    Components,
    Params,
    by_component,
    log_densities,
    log_joint,
    over_blocks,
    posterior,
    whitened,
)


@saved_as("mixture.Mixture")
@pytree
class Mixture(TableModel):
    """A fitted mixture, with `weights [k]`, `means [k, n]` and `cov`, whose shape follows `covariance`:
    `[k, n, n]` if full, `[n, n]` if shared, `[k, n]` if diagonal and `[k]` if spherical."""

    covariance: str = static()
    weights: Array
    means: Array
    cov: Array
    restart_costs: Array
    _factors: Array

    @property
    def params(self) -> Params:
        return Params(self.weights, self.means, self.cov)

    @property
    def _components(self) -> Components:
        return Components(self.weights, self.means, self._factors)

    def log_prob(self, X: Any) -> Float[Array, "m"]:
        """The log density of each row."""
        return self._by_row(_log_prob, self._components, X)

    def predict(self, X: Any) -> Int[Array, "m"]:
        """The index of each row's most probable component; -1 for a traced NaN."""
        return self._by_row(_predict, self._components, X)

    def predict_proba(self, X: Any) -> Float[Array, "m k"]:
        """The probability that each row came from each component."""
        return self._by_row(_predict_proba, self._components, X, self.weights.shape[-1])

    def sample(self, key: Any, m: int) -> Float[Array, "m n"]:
        """Draw `m` rows, in random order. `key` is a JAX key or an integer seed."""
        m = settings.count("m", m, least=0)
        return self._each(_sample, (self._components, self.cov), settings.as_key(key), m=m, form=self.covariance)

    def aic(self, X: Any, *, sample_weight: Any = None) -> Float[Array, ""]:
        """`-2·log likelihood + 2·free parameters`; lower is better."""
        deviance, _ = self._deviance(X, sample_weight)
        return deviance + 2 * self._free_parameters

    def bic(self, X: Any, *, sample_weight: Any = None) -> Float[Array, ""]:
        """`-2·log likelihood + free parameters·log m`; lower is better."""
        deviance, m = self._deviance(X, sample_weight)
        return deviance + self._free_parameters * jnp.log(m)

    @on_any_rows
    def _deviance(self, X: Any, sample_weight: Any) -> tuple[Array, Array]:
        rows = inputs.to_score(X, sample_weight, self.means.shape[-1], self.feature_names, self.means.dtype)
        return self._each(_deviance, self._components, rows), rows.weight

    @property
    def _free_parameters(self) -> int:
        k, n = self.means.shape[-2:]
        in_cov = {"full": k * n * (n + 1) // 2, "shared": n * (n + 1) // 2, "diag": k * n, "spherical": k}
        return k - 1 + k * n + in_cov[self.covariance]

    def _sizes(self) -> dict[str, Any]:
        return {"k": self.means.shape[-2], "features": self.means.shape[-1], "covariance": self.covariance}


def _log_prob(mixture: Components, rows: Rows) -> Array:
    return over_blocks(rows.map, mixture, lambda x, w: log_densities(mixture, x))


def _deviance(mixture: Components, rows: Rows) -> Array:
    total = over_blocks(rows.sum, mixture, lambda x, w: jnp.sum(w * log_densities(mixture, x)))
    return jnp.where(jnp.isnan(rows.weight), jnp.nan, -2 * total)


def _predict(mixture: Components, rows: Rows) -> Array:
    def likeliest(x: Array, w: Array) -> Array:
        joint = log_joint(mixture, whitened(mixture, x))
        return jnp.where(jnp.isnan(joint[0]), -1, jnp.argmax(joint, axis=0)).astype(jnp.int32)

    return over_blocks(rows.map, mixture, likeliest)


def _predict_proba(mixture: Components, rows: Rows) -> Array:
    return over_blocks(rows.map, mixture, lambda x, w: posterior(log_joint(mixture, whitened(mixture, x)))[1].T)


def _sample(model: tuple[Components, Array], key: Array, m: int, form: str) -> Array:
    (weights, means, factors), (choice_key, noise_key) = model[0], jax.random.split(key)
    which = jax.random.choice(choice_key, len(weights), (m,), p=weights)
    noise = jax.random.normal(noise_key, (m, means.shape[1]), means.dtype)
    if factors.ndim == 2:
        return means[which] + noise / factors[which]
    # W Σ is the transposed Cholesky factor of Σ.
    roots = row_products(factors, by_component(model[1], form, means.shape[1]))

    def colour(j: Array, drawn: Array) -> Array:
        return jnp.where((which == j)[:, None] | (form == "shared"), matmul(noise, roots[j]), drawn)

    return means[which] + jax.lax.fori_loop(0, len(roots), colour, noise)
