"""k-means by any optax optimizer."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxml._core.math.linalg import safe_divide
from jaxml._core.tracing import pytree
from jaxml.kmeans._lloyd import Run, measure, next_centroids
from jaxml.kmeans._nearest import prepare
from jaxml.kmeans._tally import Points


@pytree
class Distortion:
    """The cost, with Lloyd's test of optimality and its repair of empty clusters."""

    points: Points
    centre: Array

    def stop_gradient(self) -> "Distortion":
        return Distortion(self.points.stop_gradient(), lax.stop_gradient(self.centre))

    def cost(self, centroids: Array) -> Array:
        return self.points.cost(prepare(self.points.project(centroids), self.centre))

    def run(self, centroids: Array) -> Run:
        return measure(self.points, self.centre, self.points.project(centroids), jnp.ones(len(centroids), bool))

    def inspect(self, centroids: Array) -> tuple[Array, Array]:
        run = self.run(centroids)._replace(means=centroids)
        return next_centroids(self.points, self.centre, run, jnp.ones(len(centroids), bool)), run.counts

    def error(self, counts: Array, centroids: Array, cost: Array, grad: Array) -> Array:
        # A centroid's Hessian is twice its share of the weight, so its Newton step is the one to the mean.
        if self.points.cosine:
            grad = grad * jnp.linalg.norm(centroids, axis=1, keepdims=True)
        shift = jnp.sum(safe_divide(jnp.sum(grad**2, axis=1), 4 * counts / self.points.rows.weight))
        return safe_divide(shift, cost)


@jax.jit
def measure_each(distortion: Distortion, centroids: Array) -> Run:
    return jax.vmap(distortion.stop_gradient().run)(centroids)
