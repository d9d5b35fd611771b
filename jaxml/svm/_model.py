"""The fitted machines."""

import dataclasses
from typing import Any, Self

from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import pytree
from jaxml._core.backend.namespace import xp
from jaxml._core.inputs.calls import method_of_rows
from jaxml._core.linear.model import LinearScorer
from jaxml._core.model import Scorer
from jaxml._core.rows.rows import Rows
from jaxml._core.saved import saved_as
from jaxml.svm._kernels import Kernel
from jaxml.svm._scores import KernelParams, over_scores


@saved_as("svm.LinearSVM")
@pytree
class LinearSVM(LinearScorer):
    """For two classes, `coef [n]` and `intercept` score `classes[1]`. For more, each has a column against the rest."""


@saved_as("svm.KernelSVM")
@pytree
class KernelSVM(Scorer):
    """A kernel machine; `KernelParams` says how its arrays give scores. `n_support` counts the support vectors."""

    params: KernelParams
    n_support: Array
    _kernel: Kernel

    _GAINS_FROM_VMAP = False

    @property
    def support_vectors(self) -> Float[Array, "s n"]:
        return self._apply(_live, None, (self.params.support_vectors, self.n_support))

    @property
    def dual_coef(self) -> Float[Array, "s *K"]:
        return self._apply(_live, None, (self.params.dual_coef, self.n_support))

    @property
    def intercept(self) -> Array:
        return self.params.intercept

    @property
    def gamma(self) -> Array | None:
        """The Gaussian kernel's γ."""
        return self._kernel.gamma

    @method_of_rows
    def decision_function(self, X: Any) -> Array:
        """`[m]` scores of `classes[1]`, or `[m, K]`. With one-vs-one machines, a class scores the number of pairs
        that it wins, and less than a third of a point for its margins, which breaks ties."""
        model = self.params, self._kernel
        rows, m = self._rows(X, model, on_device=bool(self.batch_shape) or not self._kernel.is_gaussian)
        return self._on_rows(_decision, rows, m, model, results=len(self._labels))

    def _with_params(self, params: KernelParams) -> Self:
        return dataclasses.replace(self, params=params)

    def _sizes(self) -> dict[str, Any]:
        count, features = self.params.support_vectors.shape[-2:]
        return {"features": features, "classes": self._labels, "support_vectors": count}


def _live(_: None, model: tuple[Array, Array]) -> Array:
    # A traced fit keeps the other rows in `params`, since one of weight 0 has a gradient in that weight.
    array, count = model
    return xp.where(xp.arange(len(array)) < count, array.T, 0).T


def _decision(rows: Rows, model: tuple[KernelParams, Kernel]) -> Array:
    params, kernel = model
    if not rows.m:
        return xp.zeros((0, *params.intercept.shape[:1]), rows.dtype)
    return over_scores("map", rows, _votes, kernel, params)


def _votes(z: Array, w: Array) -> Array:
    if z.ndim < 3:
        return z
    lead = xp.sum(z, axis=2)
    return xp.sum(z > 0, axis=2, dtype=z.dtype) + lead / (abs(lead) + 1) / 3
