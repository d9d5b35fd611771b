"""Cross-validation, the bootstrap, calibration and importances. A fold or a resample is a vector of weights.

>>> import numpy as np
>>> from jaxml import linear, selection
>>> X = np.random.default_rng(0).normal(size=(50, 2))
>>> y = X @ [1.0, -2.0]
>>> result = selection.cross_validate(linear.fit, X, y, grid={"l2": [0.01, 1.0, 100.0]}, metric="rmse")
>>> result.scores.shape, result.best
((3, 5), {'l2': 0.01})
"""

from jaxml.selection._bootstrap import bootstrap
from jaxml.selection._calibrate import Calibrated, calibrate
from jaxml.selection._cross_predict import cross_predict
from jaxml.selection._cross_validate import CrossValidation, cross_validate
from jaxml.selection._importance import Importances, permutation_importance

__all__ = [
    "Calibrated",
    "CrossValidation",
    "Importances",
    "bootstrap",
    "calibrate",
    "cross_predict",
    "cross_validate",
    "permutation_importance",
]
