"""Cross-validation and the bootstrap. A fold or a resample is a vector of weights, so many fits run as one.

>>> import numpy as np
>>> from jaxml import linear, selection
>>> X = np.random.default_rng(0).normal(size=(50, 2))
>>> y = X @ [1.0, -2.0]
>>> result = selection.cross_validate(linear.fit, X, y, grid={"l2": [0.01, 1.0, 100.0]}, metric="rmse")
>>> result.scores.shape, result.best
((3, 5), {'l2': 0.01})
"""

from jaxml.selection._bootstrap import bootstrap
from jaxml.selection._cross_validate import CrossValidation, cross_validate

__all__ = ["CrossValidation", "bootstrap", "cross_validate"]
