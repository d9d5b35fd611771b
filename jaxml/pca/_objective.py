"""The reconstruction error, and products with the covariance that never form it."""

from typing import Any, NamedTuple

from jax import Array
from jaxtyping import Float

from jaxml._core.backend.linalg import Operator, matmul, optimization_barrier, row_products, squared_norms
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.sparse import squared
from jaxml._core.evaluation import evaluate_cost, evaluate_gradient
from jaxml._core.inputs import checks, settings
from jaxml._core.inputs.calls import on_any_rows
from jaxml._core.inputs.validation import CENTRED
from jaxml._core.math import moments
from jaxml._core.rows import ladder
from jaxml._core.rows.blocks import AnyRows


class Params(NamedTuple):
    components: Float[Array, "k n"]
    mean: Float[Array, "n"]


@on_any_rows
def cost(params: Any, X: Any, *, sample_weight: Any = None) -> Float[Array, ""]:
    """The mean squared distance of a row from its reconstruction. `params` is `(components [k, n], mean [n])`."""
    data = checks.check_rows(X, sample_weight, tags=CENTRED)
    return evaluate_cost(reconstruction_error, data, _as_params(params, data), width=data.n)


@on_any_rows
def grad(params: Any, X: Any, *, sample_weight: Any = None) -> Any:
    """The gradient of `cost`, with the components taken as free numbers."""
    data = checks.check_rows(X, sample_weight, tags=CENTRED)
    return settings.like(params, evaluate_gradient(reconstruction_error, data, _as_params(params, data)))


def _as_params(params: Any, data: checks.Checked) -> Params:
    components, mean = settings.fields("params", params, Params)
    components = settings.parameter("params: components", components, data.dtype, ("k", data.n))
    return Params(components, settings.parameter("params: mean", mean, data.dtype, (data.n,)))


def reconstruction_error(rows: AnyRows, params: Params) -> Array:
    axes = ladder.padded(params.components, rows.capacity(len(params.components), 8))
    return rows.sum(_error, axes, params.mean, width=rows.n, at_least=len(axes)) / rows.weight


def _error(axes: Array, mean: Array, x: Array, w: Array) -> Array:
    if not isinstance(x, Operator):
        return xp.sum(w * squared_norms(outside(axes, x - mean)))
    z = x.centred_products(axes, mean)
    explained = xp.sum(z * (2 * z - matmul(row_products(axes, axes), z)), axis=0)
    return xp.maximum(xp.sum(w * (x.squared_distances(mean[None])[0] - explained)), 0)


def outside(basis: Float[Array, "k n"], vectors: Float[Array, "m n"]) -> Float[Array, "m n"]:
    """What is left of `vectors` after their parts along the orthonormal rows of `basis`."""
    return vectors - matmul(optimization_barrier(row_products(vectors, basis)), basis)


def centred_moments(rows: AnyRows, form: str = "diag") -> tuple[Float[Array, "n"], Array]:
    """The mean and the variances, or the covariance, in one pass over rows that are centred on a typical one.

    Rows with no origin are not to be centred, so their mean counts as 0.
    """
    zeros = xp.zeros((1, rows.n), rows.dtype)
    if rows.is_sparse:
        mean, squares = (total / rows.weight for total in rows.sum(_sparse_sums))
        mean = zeros[0] if rows.origin is None else mean
        return mean, xp.maximum(squares - mean**2, 0)
    if rows.origin is None:
        return zeros[0], moments.deviation_sums(rows, form, zeros)[1][0] / rows.weight
    _, means, cov = moments.estimate(rows, 1, form, near=zeros)
    return means[0], cov[0]


def _sparse_sums(x: Operator, w: Array) -> tuple[Array, Array]:
    return matmul(w, x), matmul(w, squared(x))


def times_covariance(vectors: Float[Array, "k n"], rows: AnyRows, mean: Array) -> Float[Array, "k n"]:
    return rows.sum(_product, vectors, mean, width=len(vectors), at_least=4 * len(vectors), blas=True) / rows.weight


def _product(vectors: Array, mean: Array, x: Array, w: Array) -> Array:
    if isinstance(x, Operator):
        z = x.centred_products(vectors, mean) * w
        return matmul(z, x) - xp.sum(z, axis=1, keepdims=True) * mean
    if xp.on_host:
        # This saves a copy of `x`. `mean` is within a standard deviation of the rows' origin, so few digits cancel.
        z = (row_products(x, vectors) - vectors @ mean) * w[:, None]
        return matmul(z.T, x) - xp.sum(z, axis=0)[:, None] * mean
    d = x - mean
    return matmul(optimization_barrier(row_products(vectors, d)) * w, d)
