"""The fitted model that linear classifiers share, and the scores of any linear model."""

from typing import Any

from jax import Array

from jaxml._core.backend.control import pytree
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled
from jaxml._core.inputs.calls import method_of_rows
from jaxml._core.inputs.validation import SPARSE
from jaxml._core.linear.objective import Linear, by_class, scores, sizes_for
from jaxml._core.model import Classifier, Scorer, TableModel
from jaxml._core.rows.rows import Rows


@pytree
class LinearScorer(Scorer):
    coef: Array
    intercept: Array

    _TAGS = SPARSE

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


def linear_scores(model: TableModel, params: Linear, X: Any) -> Array:
    """`[*batch, m]`, or `[*batch, m, K]`."""
    depth, shape = len(model.batch_shape), params.intercept.shape
    rows, m = model._rows(X, params)
    results = max(shape[depth:], default=1)
    return model._on_rows(_decision, rows, m, params, depth, results=results, of_batch=True)


def _block_scores(params: Linear, x: Array, w: Array) -> Array:
    return scores(params, x).T


@compiled
def _decision(rows: Rows, params: Linear, depth: int) -> Array:
    """The models of a batch are more columns of one matrix of coefficients."""
    inner = by_class(params._replace(coef=xp.moveaxis(params.coef, depth, 0)))
    z = rows.map(_block_scores, inner, **sizes_for(len(inner.coef)))
    return xp.moveaxis(z.reshape(len(z), *params.intercept.shape), 0, depth)
