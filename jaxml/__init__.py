"""Classical machine learning as pure JAX functions: `jit`, `vmap` and `grad` a whole fit."""

import importlib
from typing import TYPE_CHECKING

from jaxml._core.info import ConvergenceWarning, PrecisionWarning
from jaxml._core.inputs.sharded import shard
from jaxml._core.rows.stream import stream
from jaxml._core.solve.status import Status

if TYPE_CHECKING:
    from jaxml import (
        anomaly,
        cofi,
        features,
        gaussian,
        gda,
        glm,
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
    from jaxml._saving import load, save

__version__ = "0.3.0"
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
    "glm",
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


_HOMES = {"Chain": "_chain", "chain": "_chain", "load": "_saving", "save": "_saving"}


def __getattr__(name: str) -> object:
    """A module is imported on first use, so that a script waits only for the models that it fits."""
    if name in _HOMES:
        return getattr(importlib.import_module(f"jaxml.{_HOMES[name]}"), name)
    if name not in (*__all__, "sklearn"):
        raise AttributeError(f"module 'jaxml' has no attribute {name!r}")
    return importlib.import_module(f"jaxml.{name}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
