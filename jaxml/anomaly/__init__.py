"""Anomaly detection: fit a density p to the rows, and flag those where `-log p(x)` reaches a threshold.

>>> import numpy as np
>>> from jaxml import anomaly
>>> model = anomaly.fit(np.random.default_rng(0).normal(size=(1000, 2)))
>>> model.predict([[0.5, 0.0], [0.5, 9.0]]).tolist(), int(model.explain([[0.5, 9.0]]).argmax())
([0, 1], 1)
"""

from jaxml.anomaly._fit import Detector, fit
from jaxml.anomaly._threshold import select_threshold

__all__ = ["Detector", "fit", "select_threshold"]
