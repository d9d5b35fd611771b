"""The fitted machines."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.data.rows import Rows
from jaxml._core.linear.model import LinearScorer
from jaxml._core.model import Scorer
from jaxml._core.saved import saved_as
from jaxml._core.tracing import is_traced, pytree
from jaxml.svm._kernels import Kernel
from jaxml.svm._objective import KernelParams, kernel_scores, query_width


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

    @property
    def support_vectors(self) -> Float[Array, "s n"]:
        return self._live(self.params.support_vectors)

    @property
    def dual_coef(self) -> Float[Array, "s *K"]:
        return self._live(self.params.dual_coef)

    @property
    def intercept(self) -> Array:
        return self.params.intercept

    @property
    def gamma(self) -> Array | None:
        """The Gaussian kernel's γ."""
        return self._kernel.gamma

    def _live(self, array: Array) -> Array:
        # A traced fit keeps the other rows in `params`, since one of weight 0 has a gradient in that weight.
        axis = len(self.batch_shape)
        live = jnp.arange(array.shape[axis]) < self.n_support[..., None]
        return jnp.where(jnp.expand_dims(live, range(axis + 1, array.ndim)), array, 0)

    def decision_function(self, X: Any) -> Array:
        """`[m]` scores of `classes[1]`, or `[m, K]`. With duels, a class scores the number that it wins, and less
        than a third of a point for its margins, which breaks ties."""
        params = self.params if self.batch_shape or is_traced(self.params) else _in_round_size(self.params)
        return self._by_row(_decision, (params, self._kernel), X, len(self._labels))

    def _sizes(self) -> dict[str, Any]:
        count, features = self.params.support_vectors.shape[-2:]
        return {"features": features, "classes": self._labels, "support_vectors": count}


def _in_round_size(params: KernelParams) -> KernelParams:
    """Padded by at most an eighth, so that models of much the same size share a compiled program."""
    vectors, coef = map(np.asarray, params[:2])
    extra = -len(coef) % max(2 ** len(coef).bit_length() // 16, 64)
    coef = np.concatenate([coef, np.zeros((extra, *coef.shape[1:]), coef.dtype)])
    return KernelParams(np.pad(vectors, ((0, extra), (0, 0)), "edge"), coef, params.intercept)  # type: ignore


def _decision(model: tuple[KernelParams, Kernel], rows: Rows) -> Array:
    params = model[0]

    def decide(x: Array, w: Array) -> Array:
        z = kernel_scores(*model, x)
        if params.intercept.ndim < 2:
            return z
        lead = jnp.sum(z, axis=2)
        return jnp.sum(z > 0, axis=2, dtype=z.dtype) + jax.nn.soft_sign(lead) / 3

    if not rows.m:
        return jnp.zeros((0, *params.intercept.shape[:1]), rows.dtype)
    return rows.map(decide, width=query_width(params))
