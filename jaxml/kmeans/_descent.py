"""k-means by any optax optimizer, and mini-batch k-means."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxml._core.backend.control import pytree, stop_gradient
from jaxml._core.backend.linalg import safe_divide
from jaxml._core.backend.programs import kernel
from jaxml._core.rows.rows import Rows
from jaxml.kmeans._bounds import measure
from jaxml.kmeans._lloyd import Clusters, Step, lloyd_step
from jaxml.kmeans._points import Points

# Batch t has a weight that grows as t to this power, less 1. Early batches were assigned to poor centroids, and with
# equal weights they would hold the means back.
_FORGETTING = 8


@pytree
class Distortion:
    """The cost, with Lloyd's test of optimality and its repair of empty clusters. It also takes a minibatch step."""

    points: Points

    def cost(self, centroids: Array) -> Array:
        return self.points.cost(self.points.project(centroids))

    def batch_cost(self, centroids: Array, batch: Rows) -> Array:
        return Distortion(dataclasses.replace(self.points, rows=batch)).cost(centroids)

    def first_state(self, centroids: Array, cost: Any) -> tuple[Array, Array]:
        return jnp.zeros_like(centroids[:, 0]), jnp.zeros((), centroids.dtype)

    def batch_step(self, _: Any, centroids: Array, state: tuple[Array, Array], batch: Rows) -> tuple[Any, ...]:
        """Each centroid is a running mean of its rows (Sculley, 2010). The state is their counts, and the step."""
        (counts, step), points = state, dataclasses.replace(self.points, rows=batch)
        stats = points.stats(centroids := points.project(centroids))
        counts = (step / (step + _FORGETTING)) * counts + stats.counts
        means = points.means(centroids, stats.residual_sums, counts)
        return means, (counts, step + 1), points.mean(stats.total, centroids)

    def measured(self, centroids: Array) -> tuple[Clusters, Step]:
        centroids, active = self.points.project(centroids), jnp.ones(len(centroids), bool)
        found = measure(self.points, centroids, active, None)
        return Clusters.of(centroids, found), lloyd_step(self.points, centroids, active, found)

    def inspect(self, centroids: Array) -> tuple[Array, Array]:
        clusters, step = self.measured(centroids)
        is_moved = (clusters.counts[:, None] == 0) & jnp.isinf(step.shift)
        return jnp.where(is_moved, step.following, centroids), clusters.counts

    def error(self, counts: Array, centroids: Array, cost: Array, grad: Array) -> Array:
        # A centroid's Hessian is twice its share of the weight, so its Newton step is the one to the mean.
        if self.points.cosine:
            grad = grad * jnp.linalg.norm(centroids, axis=1, keepdims=True)
        shift = jnp.sum(safe_divide(jnp.sum(grad**2, axis=1), 4 * counts / self.points.rows.weight))
        return safe_divide(shift, cost)


@kernel
def measure_ends(distortion: Distortion, centroids: Array) -> tuple[Clusters, Array]:
    """The clusters and the cost of each of a batch."""
    clusters, steps = jax.vmap(stop_gradient(distortion).measured)(centroids)
    return clusters, steps.cost
