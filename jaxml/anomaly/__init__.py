"""Anomaly detection: fit a density p to the rows, and flag those where `-log p(x)` reaches a threshold.

A robust fit finds the half of the rows whose covariance has the least determinant, from 64 starts, and refits on all
rows that this finds ordinary. A column or a direction that is constant in that half, such as a rare flag, is measured
by its overall variance. Gradients hold the choice of rows fixed. To flag all the anomalies among the training rows,
`false_alarm_rate` must be at least their share.

A mixture's component may collapse onto a few outliers, and would make them the most normal rows of all. Such rows are
left out, and the mixture is fitted again. `info.cost` is then that of the others.

>>> import numpy as np
>>> from jaxml import anomaly
>>> model = anomaly.fit(np.random.default_rng(0).normal(size=(1000, 2)))
>>> model.predict([[0.5, 0.0], [0.5, 9.0]]).tolist(), int(model.explain([[0.5, 9.0]]).argmax())
([0, 1], 1)
"""

from jaxml.anomaly._fit import Detector, fit
from jaxml.anomaly._threshold import select_threshold

__all__ = ["Detector", "fit", "select_threshold"]
