"""The fitted generalised linear model."""

import functools
from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import pytree
from jaxml._core.backend.namespace import in_numpy
from jaxml._core.backend.programs import compiled
from jaxml._core.inputs import checks, vectors
from jaxml._core.inputs.calls import method_of_rows, on_any_rows, on_each_row, on_whole_rows
from jaxml._core.inputs.validation import SPARSE
from jaxml._core.linear import leave_one_out as loo
from jaxml._core.linear.errors import Likelihood
from jaxml._core.linear.model import linear_scores
from jaxml._core.linear.objective import Linear
from jaxml._core.linear.summary import Recipe, Request, Summary, summarise
from jaxml._core.model import Parametric, TableModel
from jaxml._core.saved import saved_as
from jaxml.glm import _likelihoods, _losses
from jaxml.glm._families import Named, Own
from jaxml.glm._inputs import checked


@saved_as("glm.GLM")
@pytree
class GLM(TableModel, Parametric):
    """A fitted model, with `coef [n]` and `intercept`.

    Attributes:
        dispersion: Pearson's estimate for the Gaussian, gamma and Tweedie families, and 1 for the others.
        family: that of the fit, which `cost` takes.
    """

    coef: Array
    intercept: Array
    dispersion: Array
    family: Named | Own
    _recipe: Recipe

    _TAGS, _ROLE = SPARSE, "glm"

    @property
    def params(self) -> Linear:
        return Linear(self.coef, self.intercept)

    @on_each_row
    def decision_function(self, X: Any, offset: Any = None) -> Float[Array, "m"]:
        """The scores `X @ coef + intercept + offset`."""
        z = self._scores(X)
        return z if offset is None else _added(z, vectors.as_offset(offset, z.shape[len(self.batch_shape) :]))

    @on_each_row
    def predict(self, X: Any, offset: Any = None) -> Float[Array, "m"]:
        """The mean of `y`, or its quantile. Without `offset`, that of counts is for one unit of exposure."""
        return self._mean(self.decision_function(X, offset))

    @on_any_rows
    def summary(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        level: float = 0.95,
        robust: bool | str | None = None,
        *,
        groups: Any = None,
        weight_kind: str = "frequency",
        offset: Any = None,
    ) -> Summary:
        """Standard errors, p-values and normal intervals, from the rows, the weights and the offset of the fit.

        They come from the Fisher information and the dispersion. For Huber's loss and your own they are sandwich errors
        by default, and a quantile has none. The other arguments are those of `linear`'s `summary`.
        """
        if self.family.name == "quantile":
            raise ValueError("The pinball loss has no curvature to take errors from. Use selection.bootstrap.")
        name, number = self.family.name, getattr(self.family, "number", None)
        likelihood = Likelihood(
            self._terms,
            lambda z, y: 2 * self._in_float64(z, y)[0],
            functools.partial(_likelihoods.saturated, name, number),
            has_dispersion=self.family.has_dispersion,
            is_true=name not in ("huber", "own"),
            is_gaussian=name == "gaussian",
        )
        return summarise(self, likelihood, X, y, Request(sample_weight, level, robust, groups, weight_kind, offset))

    @on_whole_rows
    def leave_one_out(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> Float[Array, "m"]:
        """The score, with its offset, that each row of the fit would get from a fit without it, by one Newton step.

        Pass the rows, the weights and the offset of the fit. The family's own number stays as it is, and Huber's loss
        and quantiles are refused. See `linear`'s `leave_one_out`.
        """
        first = jax.tree.map(lambda number: number[(0,) * len(self.batch_shape)], self.family)
        data, _, loss = checked(self._read(X), y, first, offset, sample_weight, loo.TAGS)
        z = loo.leave_one_out(self, loss, data)
        return z if offset is None else _added(z, checks.check_numbers("offset", offset, data)[0])

    @property
    def alpha(self) -> Array:
        """That of a negative binomial, given or fitted."""
        if not isinstance(self.family, Named) or self.family.name != "negative_binomial":
            raise AttributeError(f"Only a negative binomial has an alpha, and this family is {self.family}.")
        return self.family.number

    @method_of_rows
    def _scores(self, X: Any) -> Array:
        return linear_scores(self, self.params, X)

    def _has_trials(self, y: np.ndarray) -> bool:
        """Whether `y` holds shares. A weight then counts trials, and not repeats of the row."""
        return self.family.name == "binomial" and bool(((y > 0) & (y < 1)).any())

    def _mean(self, z: Array) -> Array:
        if isinstance(self.family, Own) and self.batch_shape:
            return self._each(_own_mean, None, (self.family, z))
        return self.family.mean(z)

    def _deviances(self, z: Array, y: Array) -> Array:
        """Twice each row's loss."""
        return _deviances(self.family, z, y)

    def _in_float64(self, z: np.ndarray, y: np.ndarray) -> list[np.ndarray]:
        """The loss and its two derivatives. Your own loss keeps the dtype of any arrays that it closes over."""
        family = jax.device_get(self.family)
        with jax.enable_x64(not getattr(family, "of_loss", ()) or self.coef.dtype == np.float64):
            return [np.asarray(a, np.float64) for a in in_numpy(family.solver.terms, z[None], y)]

    def _terms(self, z: np.ndarray, y: np.ndarray) -> tuple[Any, Any, Any]:
        """For `Likelihood`."""
        family, (_, (residual,), (curvature,)) = jax.device_get(self.family), self._in_float64(z, y)
        if isinstance(family, Own):
            return -residual, curvature, curvature
        information = (
            curvature if family.name == "huber" else in_numpy(_losses.information, family.name, z, family.number)
        )
        if family.name == "tweedie":  # whose curvature the solver keeps positive
            curvature = information + (1 - family.number) * residual
        return -residual, information, curvature

    def _sizes(self) -> dict[str, Any]:
        return {"family": self.family, "features": self.coef.shape[-1]}


@compiled
def _deviances(family: Named | Own, z: Array, y: Array) -> Array:
    return 2 * family.solver.terms(z[None], y.astype(z.dtype))[0]


def _own_mean(_: None, given: tuple[Own, Array]) -> Array:
    return given[0].mean(given[1])


@compiled
def _added(z: Array, offset: Array) -> Array:
    return (z + offset).astype(z.dtype)
