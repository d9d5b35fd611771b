"""The detector and its fit."""

import dataclasses
from typing import Any, Self

import jax
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxml import gaussian, mixture
from jaxml._core.backend.control import Scalar, pytree
from jaxml._core.backend.linalg import matmul
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled
from jaxml._core.evaluation import evaluate
from jaxml._core.info import Info, report
from jaxml._core.inputs import checks, placement, settings
from jaxml._core.inputs.calls import method_of_rows, on_any_rows
from jaxml._core.inputs.sharded import Sharded
from jaxml._core.inputs.solver_settings import as_budget
from jaxml._core.model import Parametric, TableModel
from jaxml._core.rows.rows import Rows
from jaxml._core.saved import saved_as
from jaxml._core.solve.status import Status, first_status
from jaxml.anomaly import _inputs, _robust, _threshold
from jaxml.gaussian import _fitting
from jaxml.gaussian._model import as_form
from jaxml.gaussian._model import log_prob as gaussian_log_prob
from jaxml.mixture._model import log_prob as mixture_log_prob
from jaxml.mixture._objective import Components, log_joint, over_blocks, whitened
from jaxml.mixture._refit import fit_without_strays


@saved_as("anomaly.Detector")
@pytree
class Detector(TableModel, Parametric):
    """A fitted `density`, which is a `Gaussian` or a `Mixture`, and the `threshold` at which a score is flagged."""

    density: gaussian.Gaussian | mixture.Mixture
    threshold: Array

    _ROLE = "detector"

    @property
    def params(self) -> Any:
        return self.density.params

    @method_of_rows
    def anomaly_score(self, X: Any) -> Float[Array, "m"]:
        """`-log p(x)` for each row; higher is odder."""
        return _negated(self.density.log_prob(X))

    @method_of_rows
    def predict(self, X: Any) -> Int[Array, "m"]:
        """0 for a row whose score is below `threshold`, else 1, so that NaN never reads as normal."""
        return _flags(self.anomaly_score(X), self.threshold)

    @method_of_rows
    def explain(self, X: Any) -> Float[Array, "m n"]:
        """How far each value is from what the row's other columns lead one to expect, in standard deviations,
        with its sign. A mixture answers for the row's most probable component."""
        return self._by_row(_explain, X, self.density, results=self._sizes()["features"])

    @on_any_rows
    def with_threshold(self, t: Any) -> Self:
        """The same detector with another threshold: one number, or one for each model of a batch."""
        t = t if isinstance(t, jax.Array) else np.asarray(t)
        if t.dtype.kind not in "iuf":
            raise TypeError(f"The threshold must be a number, not {t!r}.")
        if t.shape not in ((), self.batch_shape):
            raise ValueError(f"The threshold must be one number, not shape {list(t.shape)}.")
        settings.refuse(np.isnan, "The threshold must be one number that is not NaN.", t)
        return dataclasses.replace(self, threshold=_filled(t, self.threshold))

    @on_any_rows
    def calibrate(self, X_val: Any, y_val: Any, *, sample_weight: Any = None) -> Self:
        """The same detector with the threshold that has the best F1 on labelled rows, 1 marking an anomaly."""
        if isinstance(X_val, Sharded):
            raise TypeError("calibrate sorts all the scores, so X_val must be a plain array or a stream.")
        scores = self.anomaly_score(X_val)
        labels = _inputs.anomaly_labels(y_val, sample_weight, scores.shape[-1], "X_val")
        return dataclasses.replace(self, threshold=self._apply(_best_threshold, labels, scores))

    @property
    def _interchangeable(self) -> int:
        return self.density._interchangeable

    def _signature(self, X: Any, sample_weight: Any) -> Array:
        return self.density._signature(X, sample_weight)

    def _reordered(self, order: Array, signs: Array) -> Self:
        return dataclasses.replace(self, density=self.density._reordered(order, signs))

    def _check_params(self, params: Any) -> None:
        self.density._check_params(params)

    def _with_params(self, params: Any) -> Self:
        return dataclasses.replace(self, density=self.density._with_params(params))

    def _sizes(self) -> dict[str, Any]:
        return self.density._sizes()


@compiled
def _negated(values: Array) -> Array:
    return -values


@compiled
def _filled(value: Array, like: Array) -> Array:
    return xp.full_like(like, value)


@compiled
def _flags(scores: Array, threshold: Array) -> Array:
    return (~(scores < threshold[..., None])).astype(np.int32)


def _best_threshold(labels: tuple[Array, Array, Array], scores: Array) -> Array:
    return _threshold.best_cut(labels, scores)[0]


def _explain(rows: Rows, density: gaussian.Gaussian | mixture.Mixture) -> Array:
    if isinstance(density, mixture.Mixture):
        return over_blocks("map", rows, _given_the_others, density._components)
    only = Components(xp.ones_like(density.mean[:1]), density.mean[None], density._factor[None])
    return over_blocks("map", rows, _given_the_others, only)


def _given_the_others(parts: Components, x: Array, w: Array) -> Array:
    """With the precision P = WᵀW, this is (P·d)ⱼ / √Pⱼⱼ."""
    z = whitened(parts, x)
    likeliest = xp.argmax(log_joint(parts, z), axis=0)
    if parts.factors.ndim == 3:
        z = matmul((parts.factors / xp.linalg.norm(parts.factors, axis=1, keepdims=True)).mT, z)
    return xp.sum(xp.where(likeliest == xp.arange(len(z))[:, None, None], z, 0), axis=0).T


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
    data = checks.check_rows(X, sample_weight)
    rate, seed = settings.number("false_alarm_rate", false_alarm_rate, data.dtype, high=1), settings.as_seed(key)
    density: gaussian.Gaussian | mixture.Mixture
    if components > data.m:
        raise ValueError(f"components is {components:,}, but X has only {data.m:,} rows. Ask for fewer.")
    if components > 1:
        density = fit_without_strays(data, components, covariance, seed, max_steps, tol, progress)
    elif not robust:
        density = gaussian.fit(data, covariance=covariance, max_steps=max_steps, tol=tol)
    else:
        form, budget = as_form(covariance), as_budget(max_steps, tol, False, data.dtype, (1e-3, 1e-6))
        _fitting.require_memory(data, 1, form)
        rows = placement.for_fit(data, seed, budget)
        info, *arrays = evaluate(_robust.solve, rows, seed, form, budget, progress)
        report("anomaly.fit", info, budget.tol)
        density = gaussian.Gaussian(info, data.names, *arrays)
    data = data._replace(tags=data.tags._replace(warns=False))
    info, threshold = evaluate(_at_rate, placement.for_one_pass(data, density, rate), density, rate)
    return Detector(info, data.names, density, threshold)


@compiled
def _at_rate(rows: Rows, density: gaussian.Gaussian | mixture.Mixture, rate: Array) -> tuple[Info, Array]:
    if isinstance(density, mixture.Mixture):
        log_prob = mixture_log_prob(rows, density._components)
    else:
        log_prob = gaussian_log_prob(rows, (density.mean, density._factor))
    status = first_status((xp.isnan(rate), Status.INVALID_INPUT), otherwise=density.info._code)
    return density.info._ended(density.info.cost, status), _threshold.at_rate(-log_prob, rows.w, rate)
