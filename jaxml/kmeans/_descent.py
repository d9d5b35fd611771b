"""k-means by any optax optimizer."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxml._core.host import compiled
from jaxml._core.math.linalg import safe_divide
from jaxml._core.tracing import pytree, stop_gradient
from jaxml.kmeans._lloyd import Run, measure, next_centroids
from jaxml.kmeans._points import Points


@pytree
class Distortion:
    """The cost, with Lloyd's test of optimality and its repair of empty clusters."""

    points: Points

    def cost(self, centroids: Array) -> Array:
        return self.points.cost(self.points.project(centroids))

    def run(self, centroids: Array) -> Run:
        return measure(self.points, self.points.project(centroids), jnp.ones(len(centroids), bool))

    def inspect(self, centroids: Array) -> tuple[Array, Array]:
        run = self.run(centroids)._replace(means=centroids)
        return next_centroids(self.points, run, jnp.ones(len(centroids), bool)), run.counts

    def error(self, counts: Array, centroids: Array, cost: Array, grad: Array) -> Array:
        # A centroid's Hessian is twice its share of the weight, so its Newton step is the one to the mean.
        if self.points.cosine:
            grad = grad * jnp.linalg.norm(centroids, axis=1, keepdims=True)
        shift = jnp.sum(safe_divide(jnp.sum(grad**2, axis=1), 4 * counts / self.points.rows.weight))
        return safe_divide(shift, cost)


@compiled
def measure_each(distortion: Distortion, centroids: Array) -> Run:
    return jax.vmap(stop_gradient(distortion).run)(centroids)
