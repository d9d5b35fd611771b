"""Principal component analysis: the orthonormal `components` C that best reconstruct the rows.

    cost = Σ wᵢ·‖dᵢ - dᵢ CᵀC‖² / Σ wᵢ        dᵢ = xᵢ - mean

Each component has its largest entry positive. Gradients need only the kept variances to be distinct. A traced fit with
`retain` pads with rows of zeros, and `n_components` counts the live ones.

- Tall tables take the eigenvectors of the covariance, which are found again where small variances would be lost beside
  large ones. Wide ones do the same within a basis of the rows, so that nothing is n × n.
- Tables that are large both ways, with a small `k`, take LOBPCG, which a long one starts from a sample's axes. If
  the variances are too close together for that to be quick, the covariance takes over.
- With `allow_missing`, EM finds a local optimum of probabilistic PCA, in time `m·n·k²` a step. A row with few cells
  stays near the mean, where least squares would give it wild values. `info.cost` is the squared error of the observed
  cells.

>>> from jaxml import pca
>>> model = pca.fit([[0.0, 0.0], [3.0, 4.0], [6.0, 8.0]], retain=0.99)
>>> model.n_components, [round(value, 3) for value in model.components[0].tolist()]
(1, [0.6, 0.8])
"""

from jaxml.pca._fit import fit
from jaxml.pca._model import PCA
from jaxml.pca._objective import Params, cost, grad

__all__ = ["PCA", "Params", "cost", "fit", "grad"]
