"""The detector and its fit."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxml import gaussian, mixture
from jaxml._core.data import inputs, settings
from jaxml._core.data.calls import on_any_rows
from jaxml._core.data.rows import Rows
from jaxml._core.data.sharded import Sharded
from jaxml._core.math.linalg import matmul
from jaxml._core.model import TableModel
from jaxml._core.normal import fitting
from jaxml._core.saved import saved_as
from jaxml._core.solve import driver
from jaxml._core.status import Info, Status, first_status
from jaxml._core.tracing import Scalar, is_traced, pytree
from jaxml.anomaly import _threshold
from jaxml.anomaly._robust import Concentration, reweighted
from jaxml.mixture._objective import Components, log_joint, over_blocks, whitened


@saved_as("anomaly.Detector")
@pytree
class Detector(TableModel):
    """A fitted `density`, which is a `Gaussian` or a `Mixture`, and the `threshold` at which a score is flagged."""

    density: gaussian.Gaussian | mixture.Mixture
    threshold: Array

    @property
    def params(self) -> Any:
        return self.density.params

    def anomaly_score(self, X: Any) -> Float[Array, "m"]:
        """`-log p(x)` for each row; higher is odder."""
        return -self.density.log_prob(X)

    def predict(self, X: Any) -> Int[Array, "m"]:
        """0 for a row whose score is below `threshold`, else 1, so that NaN never reads as normal."""
        return _flags(self.anomaly_score(X), self.threshold)

    def explain(self, X: Any) -> Float[Array, "m n"]:
        """How far each value is from what the row's other columns lead one to expect, in standard deviations,
        with its sign. A mixture answers for the row's most probable component."""
        return self._by_row(_explain, self.density, X, self._sizes()["features"])

    def with_threshold(self, t: Any) -> Self:
        """The same detector with another threshold: one number, or one for each model of a batch."""
        t = t if isinstance(t, jax.Array) else np.asarray(t)
        if t.dtype.kind not in "iuf":
            raise TypeError(f"The threshold must be a number, not {t!r}.")
        if t.shape not in ((), self.batch_shape) or (not is_traced(t) and np.isnan(t).any()):
            raise ValueError(f"The threshold must be one number that is not NaN, not {t}.")
        return dataclasses.replace(self, threshold=jnp.full(self.batch_shape, t, self.threshold.dtype))

    def calibrate(self, X_val: Any, y_val: Any, *, sample_weight: Any = None) -> Self:
        """The same detector with the threshold that has the best F1 on labelled rows, 1 marking an anomaly."""
        if isinstance(X_val, Sharded):
            raise TypeError("calibrate sorts all the scores, so X_val must be a plain array or a stream.")
        scores = self.anomaly_score(X_val)
        labels = _threshold.anomaly_labels(y_val, sample_weight, scores.shape[-1], "X_val")
        return dataclasses.replace(self, threshold=self._each(_threshold.best_cut, scores, *labels)[0])

    def _sizes(self) -> dict[str, Any]:
        return self.density._sizes()


@jax.jit
def _flags(scores: Array, threshold: Array) -> Array:
    return (~(scores < threshold[..., None])).astype(jnp.int32)


def _explain(density: gaussian.Gaussian | mixture.Mixture, rows: Rows) -> Array:
    if isinstance(density, mixture.Mixture):
        parts = density._components
    else:
        parts = Components(jnp.ones_like(density.mean[:1]), density.mean[None], density._factor[None])

    def given_the_others(x: Array, w: Array) -> Array:
        # With the precision P = WᵀW, this is (P·d)ⱼ / √Pⱼⱼ.
        z = whitened(parts, x)
        likeliest = jnp.argmax(log_joint(parts, z), axis=0)
        if parts.factors.ndim == 3:
            z = matmul((parts.factors / jnp.linalg.norm(parts.factors, axis=1, keepdims=True)).mT, z)
        return jnp.sum(jnp.where(likeliest == jnp.arange(len(z))[:, None, None], z, 0), axis=0).T

    return over_blocks(rows.map, parts, given_the_others)


@on_any_rows
def fit(
    X: Any,
    *,
    covariance: str = "full",
    components: int = 1,
    robust: bool = False,
    false_alarm_rate: Scalar = 0.01,
    sample_weight: Any = None,
    key: Any = 0,
    max_steps: Scalar = 5000,
    tol: Scalar | None = None,
    progress: bool | None = None,
) -> Detector:
    """Fit a density to the rows, and a threshold to their scores.

    Args:
        X: `[m, n]`, an array or a data frame.
        covariance: `"full"`, or `"diag"` to model each column on its own; a mixture also takes `"shared"` and
            `"spherical"`.
        components: more than 1 fits a mixture, for normal rows of several kinds.
        robust: fit the Gaussian to the central rows alone, for when `X` already holds anomalies.
        false_alarm_rate: the threshold flags at most this share of `X`.
        sample_weight: `[m]`; an integer weight equals repeating the row.
        key: a JAX key or an integer seed. This and the remaining arguments are for a mixture, where they are those
            of `mixture.fit`, and for a robust fit, which has converged when a step lowers half the log determinant
            by at most `tol²`.
    """
    components, robust = settings.count("components", components), settings.flag("robust", robust)
    if robust and components > 1:
        raise ValueError("robust=True fits one Gaussian, so it needs components=1.")
    data = rows, names = inputs.unlabelled(X, sample_weight, fitting=True)
    rate, key = settings.number("false_alarm_rate", false_alarm_rate, rows.dtype, high=1), settings.as_key(key)
    density: gaussian.Gaussian | mixture.Mixture
    if components > 1:
        options = {"key": key, "max_steps": max_steps, "tol": tol, "progress": progress}
        density = mixture.fit(data, components, covariance=covariance, **options)
    elif not robust:
        density = gaussian.fit(data, covariance=covariance, max_steps=max_steps, tol=tol)
    else:
        form = "shared" if settings.choice("covariance", covariance, ["full", "diag"]) == "full" else "diag"
        fitting.require_memory(rows, 1, form)
        budget = driver.as_budget(max_steps, tol, False, rows.dtype, (1e-3, 1e-6))
        *fields, info = reweighted(rows, *driver.solve(Concentration(rows, key, form), budget, progress), form)
        driver.report("anomaly.fit", info, budget)
        density = gaussian.Gaussian(info, names, *fields)
    threshold = _threshold.at_rate(-density.log_prob(data), rows.w, rate)
    return Detector(_with_rate(density.info, rate), names, density, threshold)


@jax.jit
def _with_rate(info: Info, rate: Array) -> Info:
    return info._ended(info.cost, first_status((jnp.isnan(rate), Status.INVALID_INPUT), otherwise=info._code))
