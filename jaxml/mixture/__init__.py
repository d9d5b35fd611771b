"""A mixture of Gaussians, by maximum likelihood.

    cost = -Σ wᵢ·log Σⱼ weightⱼ·N(xᵢ; meanⱼ, covⱼ) / Σ wᵢ

>>> from jaxml import mixture
>>> model = mixture.fit([[0.0], [2.0], [100.0], [104.0]], 2)
>>> sorted(model.means[:, 0].tolist()), sorted(model.cov[:, 0, 0].round(3).tolist())
([1.0, 102.0], [1.0, 4.0])
"""

from jaxml.kmeans import Sweep
from jaxml.mixture._fit import fit
from jaxml.mixture._model import Mixture
from jaxml.mixture._objective import Params, cost, grad
from jaxml.mixture._sweep import sweep

__all__ = ["Mixture", "Params", "Sweep", "cost", "fit", "grad", "sweep"]
