"""A mixture of Gaussians, by maximum likelihood.

    cost = -Σ wᵢ·log Σⱼ weightⱼ·N(xᵢ; meanⱼ, covⱼ) / Σ wᵢ

Starts come from k-means on a sample, scaled so that the columns' units do not matter. Where EM is slow it is
extrapolated (SQUAREM), and the likelihood never falls. Such a fit ends in a flat valley, so rounding can move its
parameters by about 1e-3 of their spread.

The likelihood has no maximum once a component collapses onto a point or a plane, so covariances have a floor. It is
1e-12 of a column's mean square, or 1e-10 of its variance if that is less, and across a plane `64·ε·√n` of the
component's own variance. Dependent columns give all components the same thickness. The final cost is above the last
step's only if a collapsed covariance must be thickened to be stored. A concrete fit warns if the floor widens a
component whose rows do not lie in a plane. Gradients hold the floor fixed.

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
