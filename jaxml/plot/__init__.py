"""Pictures of models and of results. Each draws on `ax`, or on a new figure, and returns the axes.

They need matplotlib, which the `plot` extra brings. A scatter shows at most 20,000 rows, evenly spread.

>>> import numpy as np
>>> from jaxml import pca, plot
>>> X = np.random.default_rng(0).normal(size=(100, 3)) * [5, 2, 1]
>>> plot.explained_variance(pca.fit(X)).get_xlabel()
'components'
"""

from jaxml.plot._fits import coefficients, cost_history, explained_variance, sweep, validation_curve
from jaxml.plot._predictions import calibration, confusion, precision_recall, roc
from jaxml.plot._rows import clusters, decision_boundary, density

__all__ = [
    "calibration",
    "clusters",
    "coefficients",
    "confusion",
    "cost_history",
    "decision_boundary",
    "density",
    "explained_variance",
    "precision_recall",
    "roc",
    "sweep",
    "validation_curve",
]
