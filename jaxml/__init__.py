"""Classical machine learning as pure JAX functions: `jit`, `vmap` and `grad` a whole fit."""

from jaxml import (
    anomaly,
    cofi,
    gaussian,
    gda,
    kmeans,
    linear,
    logistic,
    metrics,
    mixture,
    naive_bayes,
    pca,
    quantize,
    softmax,
    svm,
)
from jaxml._core.status import ConvergenceWarning, PrecisionWarning, Status
from jaxml._core.storage.sharded import shard
from jaxml._core.storage.stream import stream

__version__ = "0.1.0"
__all__ = [
    "ConvergenceWarning",
    "PrecisionWarning",
    "Status",
    "anomaly",
    "cofi",
    "gaussian",
    "gda",
    "kmeans",
    "linear",
    "logistic",
    "metrics",
    "mixture",
    "naive_bayes",
    "pca",
    "quantize",
    "shard",
    "softmax",
    "stream",
    "svm",
]
