"""Classical machine learning as pure JAX functions: `jit`, `vmap` and `grad` a whole fit."""

from jaxml import cofi, gaussian, gda, kmeans, logistic, metrics, softmax
from jaxml._core.status import ConvergenceWarning, PrecisionWarning, Status

__version__ = "0.1.0"
__all__ = [
    "ConvergenceWarning",
    "PrecisionWarning",
    "Status",
    "cofi",
    "gaussian",
    "gda",
    "kmeans",
    "logistic",
    "metrics",
    "softmax",
]
