"""The reconstruction error, and products with the covariance that never form it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxml._core.data import inputs, settings
from jaxml._core.data.calls import on_any_rows
from jaxml._core.data.rows import Rows
from jaxml._core.math.linalg import matmul, optimization_barrier, row_products


class Params(NamedTuple):
    components: Float[Array, "k n"]
    mean: Float[Array, "n"]


@on_any_rows
def cost(params: Any, X: Any, *, sample_weight: Any = None) -> Float[Array, ""]:
    """The mean squared distance of a row from its reconstruction. `params` is `(components [k, n], mean [n])`."""
    return _cost(*_arguments(params, X, sample_weight))


@on_any_rows
def grad(params: Any, X: Any, *, sample_weight: Any = None) -> Any:
    """The gradient of `cost`, with the components taken as free numbers."""
    return settings.like(params, _grad(*_arguments(params, X, sample_weight)))


def _arguments(params: Any, X: Any, sample_weight: Any) -> tuple[Params, Rows]:
    rows = inputs.unlabelled(X, sample_weight).rows
    components, mean = settings.fields("params", params, Params)
    components = settings.parameter("params: components", components, rows.dtype, ("k", rows.n))
    return Params(components, settings.parameter("params: mean", mean, rows.dtype, (rows.n,))), rows


def reconstruction_error(params: Params, rows: Rows) -> Array:
    def error(x: Array, w: Array) -> Array:
        return jnp.sum(w * jnp.sum(outside(params.components, x - params.mean) ** 2, axis=1))

    return rows.sum(error, width=rows.n, at_least=len(params.components)) / rows.weight


_cost, _grad = jax.jit(reconstruction_error), jax.jit(jax.grad(reconstruction_error))


def outside(basis: Float[Array, "k n"], vectors: Float[Array, "m n"]) -> Float[Array, "m n"]:
    """What is left of `vectors` after their parts along the orthonormal rows of `basis`."""
    return vectors - matmul(optimization_barrier(row_products(vectors, basis)), basis)


def column_moments(rows: Rows) -> tuple[Float[Array, "n"], Float[Array, "n"]]:
    """The mean and variance of each column, for rows that are seen from a typical one."""
    sums, squares = rows.sum(lambda x, w: (matmul(w, x), matmul(w, x * x)))
    mean = sums / rows.weight
    return mean, squares / rows.weight - mean**2


def times_covariance(vectors: Float[Array, "k n"], rows: Rows, mean: Array) -> Float[Array, "k n"]:
    def product(x: Array, w: Array) -> Array:
        d = x - mean
        return matmul(optimization_barrier(row_products(vectors, d)) * w, d)

    return rows.sum(product, width=len(vectors), at_least=4 * len(vectors)) / rows.weight
