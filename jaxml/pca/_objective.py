"""The reconstruction error, and products with the covariance that never form it."""

from typing import Any, NamedTuple

from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import stop_gradient
from jaxml._core.backend.linalg import Operator, matmul, matvec, optimization_barrier, row_products, squared_norms
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled
from jaxml._core.backend.sparse import squared
from jaxml._core.evaluation import evaluate_cost, evaluate_gradient
from jaxml._core.inputs import checks, settings
from jaxml._core.inputs.calls import on_batches
from jaxml._core.inputs.validation import CENTRED
from jaxml._core.math import moments
from jaxml._core.rows.rows import Rows


class Params(NamedTuple):
    components: Float[Array, "k n"]
    mean: Float[Array, "n"]


@on_batches
def cost(params: Any, X: Any, *, sample_weight: Any = None) -> Float[Array, ""]:
    """The mean squared distance of a row from its reconstruction. `params` is `(components [k, n], mean [n])`."""
    data = checks.check_rows(X, sample_weight, tags=CENTRED.of_batch)
    return evaluate_cost(reconstruction_error, data, _as_params(params, data))


@on_batches
def grad(params: Any, X: Any, *, sample_weight: Any = None) -> Any:
    """The gradient of `cost`, with the components taken as free numbers."""
    data = checks.check_rows(X, sample_weight, tags=CENTRED.of_batch)
    return settings.like(params, evaluate_gradient(reconstruction_error, data, _as_params(params, data)))


def _as_params(params: Any, data: checks.Checked) -> Params:
    components, mean = settings.fields("params", params, Params)
    components = settings.parameter("params: components", components, data.dtype, ("k", data.n))
    return Params(components, settings.parameter("params: mean", mean, data.dtype, (data.n,)))


def reconstruction_error(rows: Rows, params: Params) -> Array:
    return rows.sum(_error, *params, width=rows.n, at_least=len(params.components), blas=True) / rows.weight


def _error(axes: Array, mean: Array, x: Array, w: Array) -> Array:
    if not isinstance(x, Operator):
        return xp.sum(w * squared_norms(outside(axes, x - mean)))
    z = x.centred_products(axes, mean)
    explained = xp.sum(z * (2 * z - matmul(row_products(axes, axes), z)), axis=0)
    return xp.maximum(xp.sum(w * (x.squared_distances(mean[None])[0] - explained)), 0)


def outside(basis: Float[Array, "k n"], vectors: Float[Array, "m n"]) -> Float[Array, "m n"]:
    """What is left of `vectors` after their parts along the orthonormal rows of `basis`."""
    return vectors - matmul(optimization_barrier(row_products(vectors, basis)), basis)


@compiled
def origin_of(rows: Rows) -> Float[Array, "n"]:
    """About their mean. A sparse column that is mostly 0 needs none."""

    def mean(rows: Rows) -> Array:
        return rows.sum(lambda x, w: matmul(w, x), blas=True) / rows.weight

    return stop_gradient(rows).of_filled_columns(mean, 0) if rows.can_be_centred else xp.zeros(rows.n, rows.dtype)


def centred_moments(rows: Rows) -> tuple[Float[Array, "n"], Float[Array, "n"]]:
    """The mean and the variances, in one pass over rows that are seen from `origin_of`.

    Rows with no origin are not to be centred, so their mean counts as 0.
    """
    zeros = xp.zeros((1, rows.n), rows.dtype)
    if rows.is_sparse:
        mean, squares = (total / rows.weight for total in rows.sum(_sparse_sums))
        mean = zeros[0] if rows.origin is None else mean
        variances = xp.maximum(squares - mean**2, 0)
        if rows.origin is None or rows.can_be_centred:
            return mean, variances
        # That difference loses the digits of a filled column whose mean is large.
        return mean, rows.of_filled_columns(lambda filled: moments.estimate(filled, 1, "diag")[2][0], variances)
    if rows.origin is None:
        return zeros[0], moments.deviation_sums(rows, "diag", zeros)[1][0] / rows.weight
    _, means, variances = moments.estimate(rows, 1, "diag", near=zeros)
    return means[0], variances[0]


def _sparse_sums(x: Operator, w: Array) -> tuple[Array, Array]:
    return matmul(w, x), matmul(w, squared(x))


def times_covariance(vectors: Float[Array, "k n"], rows: Rows, mean: Array) -> Float[Array, "k n"]:
    sizes = {"width": len(vectors), "at_least": max(4 * len(vectors), min(2**21 // rows.n, 1024)), "blas": True}
    images, total = rows.sum(_product, vectors, mean, **sizes)
    return (images - total[:, None] * mean) / rows.weight


def _product(vectors: Array, mean: Array, x: Array, w: Array) -> tuple[Array, Array]:
    if isinstance(x, Operator):
        z = x.centred_products(vectors, mean) * w
        return matmul(z, x), xp.sum(z, axis=1)
    # This saves a copy of `x`. `mean` is close to the rows' origin, so few digits cancel.
    z = (optimization_barrier(row_products(x, vectors)) - matvec(vectors, mean)) * w[:, None]
    return optimization_barrier(matmul(z.T, x)), xp.sum(z, axis=0)
