"""Cross-validation, the bootstrap, calibration and importances. A fold or a resample is a vector of weights.

A small search fits one model after another, which compiles little or nothing, and runs a chain's first steps once for
each fold. A linear model goes along its penalty, as in `path`. From 32 fits that add up to about 4 million numbers, or
2,000 such linear fits on a CPU, the numeric settings run together under `vmap`, in chunks of about 1 GB on a CPU and
4 GB on an accelerator. Kernel SVMs, texts and `cofi` always go in turn. Under `jit`, `vmap` or `grad` the same fits run
in a compiled loop.

- `"f1"` and its kin are of the last class or, among more than two, macro averages. For a detector, `y` is 1 for an
  anomaly.
- If a metric is undefined in a fold, one warning says where and why. A setting with a NaN score cannot be best.
- A `glm`'s `offset=` follows the rows.
- A calibration curve never falls. With more than two classes each has its own, and every fold must train on all of
  them. `predict` is then the class of highest probability, which may not be that of highest score.
- A bootstrap warns if a resample lacks a rare level of a category.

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
from jaxml.selection._cross_validate import cross_validate
from jaxml.selection._importance import Importances, permutation_importance
from jaxml.selection._path import path
from jaxml.selection._search_result import CrossValidation

__all__ = [
    "Calibrated",
    "CrossValidation",
    "Importances",
    "bootstrap",
    "calibrate",
    "cross_predict",
    "cross_validate",
    "path",
    "permutation_importance",
]
