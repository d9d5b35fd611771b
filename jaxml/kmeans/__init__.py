"""k-means clustering.

    cost = Σ wᵢ·‖xᵢ - nearest centroid‖² / Σ wᵢ

With `metric="cosine"`, rows and centroids are scaled to length 1 first, so each term is `2 - 2·cos`.

- The cost never rises, and `max_steps` counts the Lloyd steps of both the restarts and the refinement, which follows
  Fritzke's breathing k-means. From 256 clusters up, only the best of the seeded starts is taken further.
- On a long table, from 512 rows for each cluster, the drawn restarts and the refinement see a sample. Lloyd then takes
  their best on with all the rows, and only those steps count in `info`.
- With many clusters, a step skips the rows whose centroid cannot have changed, and a large search starts in bfloat16
  where the device has it. Neither changes an assignment.
- An empty cluster moves to the row that is farthest from any centroid. With fewer distinct rows than k, the cost is 0
  and the fit warns.
- Gradients hold the assignments fixed.
- A row of zeros has no direction, so the cosine metric refuses it. Among sparse rows, or from an earlier step of a
  chain, it is left out.
- Sparse rows have dense centroids, and the fit holds `m·k` distances.
- In mini-batch k-means, each centroid is a running mean of its rows in which early batches count less.

>>> from jaxml import kmeans
>>> model = kmeans.fit([[0.0], [2.0], [10.0], [12.0]], 2)
>>> sorted(model.centroids[:, 0].tolist()), float(model.info.cost)
([1.0, 11.0], 1.0)
"""

from jaxml.kmeans._fit import KMeans, fit
from jaxml.kmeans._sweep import Sweep, sweep
from jaxml.kmeans._verbs import assign, cost, grad, step, update

__all__ = ["KMeans", "Sweep", "assign", "cost", "fit", "grad", "step", "sweep", "update"]
