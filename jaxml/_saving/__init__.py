"""Models in files."""

# A file may hold any of their types, which register their names when they are imported.
from jaxml import (  # noqa: F401
    _chain,
    anomaly,
    cofi,
    features,
    gaussian,
    gda,
    glm,
    kmeans,
    linear,
    logistic,
    mixture,
    naive_bayes,
    pca,
    quantize,
    selection,
    softmax,
    svm,
)
from jaxml._saving._file import load, save

__all__ = ["load", "save"]
