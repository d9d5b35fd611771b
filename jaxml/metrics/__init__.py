"""Measures of predictions, called as `(y_true, y_pred)`. All take `sample_weight`.

All but `report` and those of rankings work under `jit`.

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
