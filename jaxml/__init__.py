"""Classical machine learning as pure JAX functions: `jit`, `vmap` and `grad` a whole fit."""

import importlib

from jaxml import (
    anomaly,
    cofi,
    features,
    gaussian,
    gda,
    kmeans,
    linear,
    logistic,
    metrics,
    mixture,
    naive_bayes,
    pca,
    plot,
    quantize,
    selection,
    softmax,
    svm,
)
from jaxml._chain import Chain, chain
from jaxml._core.data.sharded import shard
from jaxml._core.data.stream import stream
from jaxml._core.status import ConvergenceWarning, PrecisionWarning, Status
from jaxml._saving import load, save

__version__ = "0.1.0"
__all__ = [
    "Chain",
    "ConvergenceWarning",
    "PrecisionWarning",
    "Status",
    "anomaly",
    "chain",
    "cofi",
    "features",
    "gaussian",
    "gda",
    "kmeans",
    "linear",
    "load",
    "logistic",
    "metrics",
    "mixture",
    "naive_bayes",
    "pca",
    "plot",
    "quantize",
    "save",
    "selection",
    "shard",
    "softmax",
    "stream",
    "svm",
]


def __getattr__(name: str) -> object:
    """`jaxml.sklearn` needs scikit-learn, so it is imported on first use."""
    if name != "sklearn":
        raise AttributeError(f"module 'jaxml' has no attribute {name!r}")
    return importlib.import_module("jaxml.sklearn")
