"""The cost, and the pieces of Lloyd's algorithm for use inside a training step."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxml._core.backend.control import Scalar
from jaxml._core.backend.linalg import largest_value, safe_sqrt
from jaxml._core.backend.namespace import in_numpy, xp
from jaxml._core.backend.nearest import Search, squared_distances, two_nearest
from jaxml._core.backend.programs import compiled
from jaxml._core.backend.sparse import row_sums, squared
from jaxml._core.evaluation import evaluate, evaluate_cost, evaluate_gradient
from jaxml._core.inputs import arrays, checks, placement, settings
from jaxml._core.inputs.calls import on_batches, on_each_row, reshaped
from jaxml._core.inputs.labels import as_vector
from jaxml._core.inputs.precision import warn_if_wiped_out
from jaxml._core.inputs.results import as_numpy
from jaxml._core.inputs.sharded import on_mesh
from jaxml._core.inputs.validation import CENTRED, DENSE, InputTags
from jaxml._core.inputs.vectors import check_length
from jaxml._core.rows.rows import Rows
from jaxml._core.rows.stream import StandIn
from jaxml.kmeans._online import Online, rounded_like, updated
from jaxml.kmeans._points import Points


@on_batches
def cost(centroids: Any, X: Any, *, metric: str = "euclidean", sample_weight: Any = None) -> Float[Array, ""]:
    """The mean squared distance of a row from its nearest centroid. `centroids` is `[k, n]`."""
    return evaluate_cost(_cost, *_checked(centroids, X, sample_weight), is_cosine(metric))


@on_batches
def grad(centroids: Any, X: Any, *, metric: str = "euclidean", sample_weight: Any = None) -> Float[Array, "k n"]:
    """The gradient of `cost`: `2·Σ w·(centroid - x) / Σw` over each cluster's rows."""
    return evaluate_gradient(_cost, *_checked(centroids, X, sample_weight), is_cosine(metric))


@on_each_row
def assign(centroids: Any, X: Any, *, metric: str = "euclidean") -> Int[Array, "..."]:
    """The index of the nearest centroid for `X [..., n]`: the first if tied, and -1 for a row that is not finite."""
    X, _ = arrays.as_numbers("X", X)
    if X.ndim == 0:
        raise ValueError("X must have shape [..., n], not be one number.")
    dtype = arrays.float_dtype(X.dtype)
    centroids = settings.parameter("centroids", centroids, dtype, ("k", X.shape[-1]))
    if any(map(jax.export.is_symbolic_dim, X.shape[:-1])):  # blocks need a number of rows, and `vmap` does not
        return jax.vmap(lambda x: assign(centroids, x, metric=metric))(X)
    table = reshaped(X, (math.prod(X.shape[:-1]), X.shape[-1]))
    is_usable = _is_usable(table, dtype)
    table = table if _is_known_true(is_usable) else _zero_unless(is_usable, table)
    if X.size:
        warn_if_wiped_out("X", table, dtype)
    rows = placement.for_prediction(on_mesh(table), None, dtype, DENSE, centroids, on_device=False)
    return _in_shape(evaluate(labels, rows, centroids, is_cosine(metric)), is_usable, X.shape[:-1])


@on_batches
def step(centroids: Any, X: Any, *, metric: str = "euclidean", sample_weight: Any = None) -> Float[Array, "k n"]:
    """One Lloyd step on `X [..., n]`: each centroid moves to the mean of its rows, or stays if it has none."""
    data, own = _checked(centroids, X, sample_weight)
    online = Online(np.zeros(len(own), data.dtype), 1.0)
    return _like(centroids, evaluate(updated, placement.for_one_pass(data, own), own, is_cosine(metric), online)[0])


@on_batches
def update(
    centroids: Any,
    counts: Any,
    X: Any,
    decay: Scalar = 1.0,
    *,
    metric: str = "euclidean",
    sample_weight: Any = None,
    axis_name: Any = None,
    min_count: Scalar = 0.0,
    key: Any = 0,
) -> tuple[Float[Array, "k n"], Float[Array, "k"]]:
    """One online step on a batch `X [..., n]`, giving the new `(centroids, counts)`.

    Each centroid becomes the mean of its rows in the batch and of itself, at weight `decay·counts`. Start
    `counts [k]` at zeros. `decay=1` gives running means, and a smaller one forgets old batches.

    A dense row that is not finite is left out. Both results keep their float types, and the sums are in float32 at
    least. A move too small for a 16-bit centroid is rounded at random, so that such moves add up. bfloat16 cannot
    count past 256, so keep `counts` in float32.

    Args:
        axis_name: of an enclosing `shard_map` or `vmap`, along which each has a part of the batch. All get one result.
        min_count: a centroid whose new count is below this restarts at a row of the batch, with this count.
        key: a JAX key or an integer seed, for those rows and that rounding.
    """
    given = centroids, counts
    data, centroids = _checked(centroids, *_without_unusable_rows(X, sample_weight))
    counts = settings.parameter("counts", counts, centroids.dtype, (len(centroids),))
    settings.refuse(lambda counts: counts < 0, "counts must not be negative.", counts)
    decay = settings.number("decay", decay, data.dtype, high=1)
    least = settings.unless_zero(settings.number("min_count", min_count, data.dtype))
    online = Online(counts, decay, least, settings.as_seed(key), axis_name)
    rows = placement.for_one_pass(data, centroids, online, on_device=axis_name is not None)
    centroids, counts = evaluate(updated, rows, centroids, is_cosine(metric), online)
    if getattr(given[0], "dtype", None) in (jnp.bfloat16, np.float16):
        centroids = rounded_like(given[0], centroids, online.key)
    return _like(given[0], centroids), _like(given[1], counts)


def is_cosine(metric: str) -> bool:
    return settings.choice("metric", metric, ["euclidean", "cosine"]) == "cosine"


def check_rows(X: Any, sample_weight: Any, cosine: bool, tags: InputTags) -> checks.Checked:
    """For a fit. A row of zeros has no direction, which is an error if the user can drop that row. Among sparse rows,
    or from an earlier step of a chain, it stands for a text with no known word, and is left out."""
    step = checks.STEP_INPUT.get()
    is_made = cosine and step is not None and step.values is X and isinstance(X, jax.Array)
    data = checks.check_rows(X, sample_weight, tags=tags._replace(zero_rows=not cosine))
    if not is_made or not isinstance(data.X, jax.Array):
        return data
    return data._replace(w=in_numpy(lambda w, has_direction: w * has_direction, data.w, _has_direction(data.X)))


@compiled
def _has_direction(X: Array) -> Array:
    return xp.any(X != 0, axis=1)


def with_directions(rows: Any, cosine: bool) -> Any:
    """Sparse rows of zeros get weight 0."""
    return rows.weighted(rows.w * (row_sums(squared(rows.columns[0])) > 0)) if cosine and rows.is_sparse else rows


def _checked(centroids: Any, X: Any, sample_weight: Any) -> tuple[checks.Checked, Array]:
    data = checks.check_rows(X, sample_weight, tags=CENTRED.of_batch)
    return data, settings.parameter("centroids", centroids, data.dtype, ("k", data.n))


def _cost(rows: Rows, centroids: Array, cosine: bool) -> Array:
    points = Points(with_directions(rows, cosine), cosine)
    return points.cost(points.project(centroids))


@compiled
def _in_shape(labels: Array, is_usable: Array, shape: tuple[int, ...]) -> Array:
    return xp.where(is_usable, labels[: math.prod(shape)], -1).reshape(shape)


@compiled
def _is_usable(X: Array, dtype: np.dtype) -> Array:
    """Whether each row is finite, and small enough to square."""
    return xp.all(abs(X.astype(dtype)) <= largest_value(dtype), axis=1)


def _is_known_true(flags: Array) -> bool:
    return (known := as_numpy(flags)) is not None and known.all()


@compiled
def _zero_unless(is_usable: Array, values: Array) -> Array:
    return xp.where(is_usable.reshape(-1, *[1] * (values.ndim - 1)), values, 0)


def _without_unusable_rows(X: Any, sample_weight: Any) -> tuple[Any, Any]:
    """A dense batch, and its weights with 0 for each row that is not finite."""
    if arrays.is_sparse(X) or isinstance(X, StandIn) or (X := arrays.as_numbers("X", X)[0]).ndim != 2:
        return X, sample_weight
    dtype = arrays.float_dtype(X.dtype)
    if _is_known_true(is_usable := _is_usable(X, dtype)):
        return X, sample_weight
    if sample_weight is None:
        return X, _as_type(is_usable, dtype)
    w = as_vector("sample_weight", arrays.as_numbers("sample_weight", sample_weight)[0])
    check_length("sample_weight", w, len(X), "X")
    return X, _zero_unless(is_usable, w)


def _like(given: Any, result: Array) -> Array:
    """`result` in the float type of an array that was `given`, so that it can take its place in a loop."""
    if not isinstance(given, jax.Array | np.ndarray) or not jax.dtypes.issubdtype(given.dtype, np.floating):
        return result
    dtype = jax.dtypes.canonicalize_dtype(given.dtype)
    return result if dtype == result.dtype else _as_type(result, dtype)


@compiled
def _as_type(array: Array, dtype: np.dtype) -> Array:
    return array.astype(dtype)


@compiled
def labels(rows: Rows, centroids: Array, cosine: bool) -> Array:
    points = Points(rows, cosine)
    return points.map(_labels, points.search(points.project(centroids)))


def _labels(search: Search, x: Array, w: Array) -> Array:
    usable = xp.all(xp.isfinite(search.points)) & xp.isfinite(row_sums(x))
    return xp.where(usable, two_nearest(search, x)[0], -1)


def distances(rows: Rows, centroids: Array, cosine: bool) -> Array:
    points = Points(rows, cosine)
    return points.map(_distances, points.search(points.project(centroids)))


def _distances(search: Search, x: Array, w: Array) -> Array:
    return safe_sqrt(squared_distances(search, x)).T
