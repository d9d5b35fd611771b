"""Generalised linear models, robust and quantile regression, and your own loss.

    cost = (Σ wᵢ·loss(zᵢ, yᵢ) + λ/2·‖coef‖² + l1·‖coef‖₁) / Σ wᵢ        z = x @ coef + intercept + offset

The loss is half the unit deviance, where the family has one.

- Gradients reach `X`, `y`, the weights, the offset, the penalties, the bounds and the family's own number.
- `dispersion` is Pearson's estimate for the Gaussian, gamma and Tweedie families, and 1 for the others.
- For sandwich errors and the bootstrap, a binomial share is one observation, however many trials it has. Huber's loss
  and your own have sandwich errors by default.
- Above a score of 55, or 550 in float64, the cost grows more slowly than `exp`, so that it stays finite. A fit whose
  optimum may lie there is `STALLED`.
- A quantile is solved exactly, as by a linear program: its cost is proven to be within `tol²` of the least, or within
  the rounding of the coefficients. Of several equally good fits it gives one. Without `l2` it changes in jumps as the
  level or a weight does, so those gradients are 0. An `optimizer=` has converged within `tol` of that cost.
- If your own loss has negative curvature where the fit ends, the status is `NOT_CONVEX`. A new function compiles anew,
  so keep it in a variable.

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
