"""Generalised linear models, robust and quantile regression, and your own loss.

    cost = (Σ wᵢ·loss(zᵢ, yᵢ) + λ/2·‖coef‖² + l1·‖coef‖₁) / Σ wᵢ        z = x @ coef + intercept + offset

The loss is half the unit deviance, where the family has one.

>>> import numpy as np
>>> from jaxml import glm
>>> claims, years = [2, 3, 12, 18], np.array([1.0, 1.5, 2.0, 3.0])
>>> model = glm.fit([[0], [0], [1], [1]], claims, family="poisson", offset=np.log(years))
>>> np.asarray(model.predict([[0], [1]]), float).round(3).tolist()  # claims a year
[2.0, 6.0]
"""

from jaxml._core.linear.objective import Linear as Params
from jaxml._core.linear.summary import Summary
from jaxml.glm._families import Family, huber, negative_binomial, quantile, tweedie
from jaxml.glm._fit import cost, fit, grad
from jaxml.glm._model import GLM

__all__ = [
    "GLM",
    "Family",
    "Params",
    "Summary",
    "cost",
    "fit",
    "grad",
    "huber",
    "negative_binomial",
    "quantile",
    "tweedie",
]
