"""Principal component analysis: the orthonormal `components` C that best reconstruct the rows.

    cost = Σ wᵢ·‖dᵢ - dᵢ CᵀC‖² / Σ wᵢ        dᵢ = xᵢ - mean

>>> from jaxml import pca
>>> model = pca.fit([[0.0, 0.0], [3.0, 4.0], [6.0, 8.0]], retain=0.99)
>>> model.n_components, [round(value, 3) for value in model.components[0].tolist()]
(1, [0.6, 0.8])
"""

from jaxml.pca._fit import fit
from jaxml.pca._model import PCA
from jaxml.pca._objective import Params, cost, grad

__all__ = ["PCA", "Params", "cost", "fit", "grad"]
