"""The fitted model that linear classifiers share, and the scores of any linear model."""

import math
from typing import Any

from jax import Array

from jaxml._core.backend.control import pytree
from jaxml._core.backend.namespace import xp
from jaxml._core.data.blocks import AnyRows
from jaxml._core.data.calls import method_of_rows
from jaxml._core.data.validation import COMPRESSED
from jaxml._core.linear.objective import Linear, by_class, scores, sizes_for
from jaxml._core.model import Classifier, Scorer, TableModel


@pytree
class LinearScorer(Scorer):
    coef: Array
    intercept: Array

    _TAGS = COMPRESSED

    @property
    def params(self) -> Linear:
        return Linear(self.coef, self.intercept)

    @method_of_rows
    def decision_function(self, X: Any) -> Array:
        """The scores `X @ coef + intercept`."""
        return linear_scores(self, self.params, X)

    def _sizes(self) -> dict[str, Any]:
        return {"features": self.coef.shape[len(self.batch_shape)], "classes": self._labels}


@pytree
class LinearClassifier(LinearScorer, Classifier):
    """Linear scores that are log probabilities."""

    _PATHS = "l1 l2"


def linear_scores(model: TableModel, params: Linear, X: Any) -> Array:
    """`[*batch, m]`, or `[*batch, m, K]`."""
    depth, shape = len(model.batch_shape), params.intercept.shape
    rows, m = model._rows(X, params)
    if not rows.is_on_host:
        return model._on_rows(_decision, rows, m, params, results=max(shape[depth:], default=1))
    rows = rows.sized_for(4 * math.prod(shape))  # as in the fit, whose cost then has the same rounding
    return model._on_rows(_decision_of_batch, rows, m, params, depth, results=max(shape[depth:], default=1))


def _block_scores(params: Linear, x: Array, w: Array) -> Array:
    return scores(params, x).T


def _decision(rows: AnyRows, params: Linear) -> Array:
    inner = by_class(params)
    z = rows.map(_block_scores, inner, **sizes_for(len(inner.coef)))
    return z.reshape(len(z), *params.intercept.shape)


def _decision_of_batch(rows: AnyRows, params: Linear, depth: int) -> Array:
    """The models of a batch are more columns of one matrix of coefficients."""
    return xp.moveaxis(_decision(rows, params._replace(coef=xp.moveaxis(params.coef, depth, 0))), 0, depth)
