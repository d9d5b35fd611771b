"""Measures of predictions, called as `(y_true, y_pred)`. All take `sample_weight`.

All but `report` and those of rankings work under `jit`.

Concrete values are computed in float64. `classes=` says which classes there are, for a batch that lacks some; there is
a warning if it, an ordered category or a frame's column names suggest an order other than the sorted one.

A score that has no meaning on the rows at hand comes with a warning or an error:

- `precision` of a class that is never predicted, `recall` of one that is not in `y_true`, and `f1` of one in neither,
  are 0.
- A lone class that is not 0 or 1 is taken as the positive one.
- `r2` of a constant `y_true` is 1 if that is hit exactly, and else 0.
- `adjusted_rand` is 1 if both clusterings have one cluster, or one for each row. `silhouette` is 0 if every row is
  alone.
- `roc_auc` and `average_precision` raise if there is no positive row, and `roc_auc` if there is no negative one.

Under `jit` they cannot warn or raise, and give those values, or NaN in place of an error, or counts of -1. Traced
labels are taken to be 0 and 1, or 0..K-1 for `[m, K]` scores, unless `classes` says otherwise.

>>> from jaxml import metrics
>>> float(metrics.recall(["ham", "spam", "spam"], ["ham", "spam", "ham"]))
0.5
"""

from jaxml.metrics._clusters import adjusted_rand, silhouette
from jaxml.metrics._labels import accuracy, confusion_matrix, f1, precision, recall
from jaxml.metrics._rankings import ndcg_at_k, recall_at_k
from jaxml.metrics._report import Report, report
from jaxml.metrics._scores import average_precision, brier, log_loss, roc_auc
from jaxml.metrics._values import mae, r2, rmse

__all__ = [
    "Report",
    "accuracy",
    "adjusted_rand",
    "average_precision",
    "brier",
    "confusion_matrix",
    "f1",
    "log_loss",
    "mae",
    "ndcg_at_k",
    "precision",
    "r2",
    "recall",
    "recall_at_k",
    "report",
    "rmse",
    "roc_auc",
    "silhouette",
]
