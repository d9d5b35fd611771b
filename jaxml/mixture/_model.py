"""The fitted mixture."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

from jax import Array
from jaxtyping import Float, Int

from jaxml._core.backend.control import pytree, scan, static
from jaxml._core.backend.linalg import nan_unless
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled
from jaxml._core.evaluation import evaluate
from jaxml._core.inputs import placement, settings
from jaxml._core.inputs.calls import method_of_rows, on_any_rows
from jaxml._core.math import density
from jaxml._core.model import Parametric, TableModel, class_unless_nan
from jaxml._core.rows import sampling
from jaxml._core.rows.rows import Rows
from jaxml._core.saved import saved_as
from jaxml.gaussian import _fitting
from jaxml.mixture._objective import (
    Components,
    Params,
    factorised,
    log_densities,
    log_joint,
    mean_cost,
    over_blocks,
    posterior,
    whitened,
)


@saved_as("mixture.Mixture")
@pytree
class Mixture(TableModel, Parametric):
    """A fitted mixture, with `weights [k]`, `means [k, n]` and `cov`, whose shape follows `covariance`:
    `[k, n, n]` if full, `[n, n]` if shared, `[k, n]` if diagonal and `[k]` if spherical."""

    covariance: str = static()
    weights: Array
    means: Array
    cov: Array
    restart_costs: Array
    _factors: Array

    _ROLE = "density"

    @property
    def params(self) -> Params:
        return Params(self.weights, self.means, self.cov)

    @property
    def _components(self) -> Components:
        return Components(self.weights, self.means, self._factors)

    @method_of_rows
    def log_prob(self, X: Any) -> Float[Array, "m"]:
        """The log density of each row."""
        return self._of_components(log_prob, X)

    @method_of_rows
    def predict(self, X: Any) -> Int[Array, "m"]:
        """The index of each row's most probable component; -1 for a traced NaN."""
        return self._of_components(likeliest_components, X)

    @method_of_rows
    def predict_proba(self, X: Any) -> Float[Array, "m k"]:
        """The probability that each row came from each component."""
        return self._of_components(_predict_proba, X, self.weights.shape[-1])

    def _of_components(self, function: Callable[..., Array], X: Any, results: int = 1) -> Array:
        return self._by_row(function, X, self._components, results=results)

    @on_any_rows
    def sample(self, key: Any, m: int) -> Float[Array, "m n"]:
        """Draw `m` rows, in random order. `key` is a JAX key or an integer seed."""
        m = settings.draws(m, self.means.shape[-1], self.info.cost)
        return self._apply(_sample, settings.as_seed(key), self._components, m)

    def aic(self, X: Any, *, sample_weight: Any = None) -> Float[Array, ""]:
        """`-2·log likelihood + 2·free parameters`; lower is better."""
        return self._criterion("aic", X, sample_weight)

    def bic(self, X: Any, *, sample_weight: Any = None) -> Float[Array, ""]:
        """`-2·log likelihood + free parameters·log m`; lower is better."""
        return self._criterion("bic", X, sample_weight)

    @on_any_rows
    def _criterion(self, name: str, X: Any, sample_weight: Any) -> Array:
        data, given = self._weighted(X, sample_weight), (self._components, name, self._free_parameters)
        rows = placement.for_one_pass(data, self, on_device=bool(self.batch_shape))
        return self._each(_criterion, rows, *given) if self.batch_shape else evaluate(_criterion, rows, *given)

    @property
    def _free_parameters(self) -> int:
        k, n = self.means.shape[-2:]
        in_cov = {"full": k * n * (n + 1) // 2, "shared": n * (n + 1) // 2, "diag": k * n, "spherical": k}
        return k - 1 + k * n + in_cov[self.covariance]

    @property
    def _interchangeable(self) -> int:
        return self.weights.shape[-1]

    def _reordered(self, order: Array, signs: Array) -> "Mixture":
        own = ["weights", "means", *["cov", "_factors"] * (self.covariance != "shared")]
        return dataclasses.replace(self, **{name: getattr(self, name)[order] for name in own})

    def _check_params(self, params: Any) -> None:
        shape = self._factors.shape[len(self.batch_shape) + 1 :]
        cov = params.cov.reshape(-1, *((1,) if self.covariance == "spherical" else shape))
        _fitting.checked("params", density.Normals(params.weights, params.means, cov), "weights")

    def _with_params(self, params: Params) -> Self:
        return dataclasses.replace(self, **params._asdict(), _factors=factorised(params, self.covariance).factors)

    def _sizes(self) -> dict[str, Any]:
        return {"k": self.means.shape[-2], "features": self.means.shape[-1], "covariance": self.covariance}


def log_prob(rows: Rows, mixture: Components) -> Array:
    return over_blocks("map", rows, log_densities, mixture)


@compiled
def _criterion(rows: Rows, mixture: Components, name: str, parameters: int) -> Array:
    penalty = parameters * (xp.log(rows.weight) if name == "bic" else 2)
    return nan_unless(rows.valid, 2 * rows.weight * mean_cost(rows, mixture) + penalty)


def likeliest_components(rows: Rows, mixture: Components) -> Array:
    return over_blocks("map", rows, _likeliest, mixture)


def _likeliest(mixture: Components, x: Array, w: Array) -> Array:
    joint = log_joint(mixture, whitened(mixture, x))
    return class_unless_nan(joint[0], xp.argmax(joint, axis=0))


def _predict_proba(rows: Rows, mixture: Components) -> Array:
    return over_blocks("map", rows, _responsibilities, mixture)


def _responsibilities(mixture: Components, x: Array, w: Array) -> Array:
    return posterior(log_joint(mixture, whitened(mixture, x)))[1].T


def _sample(key: Array, mixture: Components, m: int) -> Array:
    weights, means, factors = mixture
    which, _ = sampling.draw(weights, sampling.uniform(sampling.fold_in(key, 2), (m,), means.dtype))
    noise = sampling.normal(key, (m, means.shape[1]), means.dtype)
    if len(factors) == 1:
        return means[which] + density.coloured(factors[0], noise)

    def colour(drawn: Array, component: tuple[Array, Array]) -> tuple[Array, None]:
        return xp.where((which == component[0])[:, None], density.coloured(component[1], noise), drawn), None

    return means[which] + scan(colour, noise, (xp.arange(len(factors)), factors))[0]
