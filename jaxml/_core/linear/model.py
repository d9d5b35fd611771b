"""The fitted model that linear classifiers share, and the scores of any linear model."""

from typing import Any

from jax import Array

from jaxml._core.data.rows import Rows
from jaxml._core.data.validation import SPARSE
from jaxml._core.linear.objective import Linear, by_class, scores
from jaxml._core.model import Classifier, Scorer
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
        return self._by_row(decision, self.params, X, len(self._labels))

    def _sizes(self) -> dict[str, Any]:
        return {"features": self.coef.shape[len(self.batch_shape)], "classes": self._labels}


@pytree
class LinearClassifier(LinearScorer, Classifier):
    """Linear scores that are log probabilities."""


def decision(params: Linear, rows: Rows) -> Array:
    inner = by_class(params)
    z = rows.map(lambda x, w: scores(inner, x).T, width=len(inner.coef))
    return z.reshape(len(z), *params.intercept.shape)
