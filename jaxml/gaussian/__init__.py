"""One multivariate Gaussian, by maximum likelihood.

    cost = ½·(n·log 2π + log det Σ + Σ wᵢ·(xᵢ - μ)ᵀΣ⁻¹(xᵢ - μ) / Σ wᵢ)

>>> from jaxml import gaussian
>>> model = gaussian.fit([[0.0, 0.0], [2.0, 0.0], [0.0, 4.0], [2.0, 4.0]])
>>> model.mean.tolist(), model.cov.tolist()
([1.0, 2.0], [[1.0, 0.0], [0.0, 4.0]])
"""

from jaxml.gaussian._model import Gaussian, Params, cost, fit, grad

__all__ = ["Gaussian", "Params", "cost", "fit", "grad"]
