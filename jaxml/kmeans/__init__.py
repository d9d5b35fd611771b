"""k-means clustering.

    cost = Σ wᵢ·‖xᵢ - nearest centroid‖² / Σ wᵢ

With `metric="cosine"`, rows and centroids are scaled to length 1 first, so each term is `2 - 2·cos`.

>>> from jaxml import kmeans
>>> model = kmeans.fit([[0.0], [2.0], [10.0], [12.0]], 2)
>>> sorted(model.centroids[:, 0].tolist()), float(model.info.cost)
([1.0, 11.0], 1.0)
"""

from jaxml.kmeans._fit import KMeans, fit
from jaxml.kmeans._sweep import Sweep, sweep
from jaxml.kmeans._verbs import assign, cost, grad, step, update

__all__ = ["KMeans", "Sweep", "assign", "cost", "fit", "grad", "step", "sweep", "update"]
