"""Where the restarts start."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxml._core.data.sampling import draw, fold_in, uniform
from jaxml._core.math.linalg import matmul, row_products, safe_divide
from jaxml.kmeans._tally import Points


@jax.jit
def centre(points: Points) -> Float[Array, "n"]:
    points = points.stop_gradient()
    return points.sum(lambda x, w: matmul(w, x), 1) / points.rows.weight


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def seeds(points: Points, mean: Array, key: Array, k: int, restarts: int, init: str) -> Float[Array, "r k n"]:
    points = points.stop_gradient()
    if init == "random":

        def rows(key: Array) -> Array:
            return points.project(points.rows.sample(k, key=key).whole()[0])

        return lax.map(rows, fold_in(key, jnp.arange(restarts)))

    # k-means++ passes over its rows k times, so it gets a sample. Half of that favours far rows, so that a
    # small distant cluster is in it (the lightweight coreset of Bachem, Lucic and Krause, 2018).
    far, w = points.map(lambda x, w: (w * jnp.sum((x - mean) ** 2, axis=1), w), 1)
    pool = points.rows.sample(max(4096, 64 * k), w / jnp.sum(w) + safe_divide(far, jnp.sum(far)), fold_in(key, 0))
    x, w = pool.whole()
    positions = uniform(fold_in(key, 1), (restarts, k, 2 + int(math.log(k))), x.dtype)
    positions = jnp.where(jnp.arange(k)[:, None] == 0, positions[..., :1], positions)  # the first has no rivals
    greedy = functools.partial(_greedy, points.project(x), w, mean)
    return lax.map(greedy, positions, batch_size=min(restarts, 16))


def _greedy(x: Array, w: Array, mean: Array, positions: Float[Array, "k trials"]) -> Float[Array, "k n"]:
    """Greedy k-means++: draw a few rows by their squared distance, and keep the one that lowers the cost most."""
    centred = x - mean
    norms = jnp.sum(centred**2, axis=1)

    def add(least: Array, position: Array) -> tuple[Array, Array]:
        index, _ = draw(w * jnp.where(jnp.isinf(least), 1, least), position)
        rough = norms[index, None] + norms - 2 * row_products(centred[index], centred)
        chosen = x[index[jnp.argmin(jnp.sum(w * jnp.minimum(least, rough), axis=1))]]
        return jnp.minimum(least, jnp.sum((x - chosen) ** 2, axis=1)), chosen

    return lax.scan(add, jnp.full_like(w, jnp.inf), positions)[1]
