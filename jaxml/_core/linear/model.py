"""The fitted model that linear classifiers share, and the scores of any linear model."""

import math
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxml._core.data import inputs
from jaxml._core.data.calls import on_any_rows
from jaxml._core.data.rows import Rows
from jaxml._core.data.validation import SPARSE
from jaxml._core.host import compiled_if_traced, on_host
from jaxml._core.linear.objective import Linear, by_class, scores, sizes_for
from jaxml._core.model import Classifier, Scorer, TableModel
from jaxml._core.tracing import pytree


@pytree
class LinearScorer(Scorer):
    coef: Array
    intercept: Array

    _TAGS = SPARSE

    @property
    def params(self) -> Linear:
        return Linear(self.coef, self.intercept)

    def decision_function(self, X: Any) -> Array:
        """The scores `X @ coef + intercept`."""
        return linear_scores(self, self.params, X)

    def _sizes(self) -> dict[str, Any]:
        return {"features": self.coef.shape[len(self.batch_shape)], "classes": self._labels}


@pytree
class LinearClassifier(LinearScorer, Classifier):
    """Linear scores that are log probabilities."""


@on_any_rows
def linear_scores(model: TableModel, params: Linear, X: Any) -> Array:
    """`[*batch, m]`, or `[*batch, m, K]`."""
    depth, shape = len(model.batch_shape), params.intercept.shape
    width, data = max(shape[depth:], default=1), model._concrete_rows(X, params)
    if data is None:
        return model._by_row(_decision, params, X, width)
    model._require_memory(len(data.w), width)
    # The models of a batch are more rows of one matrix of coefficients.
    coef: Any = np.moveaxis(np.asarray(params.coef), depth, -1).reshape(-1, data.n)
    stacked, rows = Linear(coef, np.asarray(params.intercept).ravel()), inputs.placed(data)  # type: ignore[arg-type]
    with on_host():
        z = rows.sized_for(math.prod(shape)).map(_block_scores, stacked, **sizes_for(math.prod(shape)))[: len(data.w)]
    return jax.device_put(np.moveaxis(z.reshape(len(z), *shape), 0, depth))


@compiled_if_traced
def _block_scores(params: Linear, x: Array, w: Array) -> Array:
    return scores(params, x).T


def _decision(params: Linear, rows: Rows) -> Array:
    inner = by_class(params)
    z = rows.map(_block_scores, inner, width=len(inner.coef))
    return z.reshape(len(z), *params.intercept.shape)
