"""Building a preconditioner: the curvature `Xᵀ diag(h) X + ridge` of each class's score on its own.

Leaving out the curvature between classes costs about twice the steps of the full Hessian, for a small part of the
work. One matrix shared by all classes takes four times as many.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxml._core.backend import platform
from jaxml._core.backend.control import at_index, for_each, placeholder, scan, when
from jaxml._core.backend.factors import one_at_a_time
from jaxml._core.backend.grams import gram, gram_blocks, weighted_grams
from jaxml._core.backend.linalg import diagonal, matmul, safe_divide, safe_rsqrt, set_at, top_k
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.platform import power_of_two
from jaxml._core.backend.programs import kernel
from jaxml._core.backend.quantiles import weighted_quantile
from jaxml._core.backend.sparse import squared
from jaxml._core.linear.columns import Columns
from jaxml._core.linear.family import Family
from jaxml._core.linear.objective import pack, scores_at, sizes_for, weighted
from jaxml._core.linear.preconditioners import Dense, LowRank, PartlyDense, factorise, low_rank
from jaxml._core.linear.whitening import products_of
from jaxml._core.rows.rows import Rows
from jaxml._core.rows.sampling import stratified_sample

T = TypeVar("T")
FEW_COLUMNS = 32  # up to here, using every row is cheaper than choosing some
_RANK = 384
_OUT_OF_SCALE = 1e4  # times the typical column's squared size


class Curvature(NamedTuple):
    """Where the curvature of the mean loss is taken, and what is added to it.

    Attributes:
        ridge: a diagonal, `[n + 1]` or like `theta`.
        is_uniform: whether all rows and classes have the curvature of a classifier's scores of 0.
    """

    family: Family
    theta: Float[Array, "C n+1"]
    columns: Columns
    ridge: Array
    is_uniform: Any


def precondition(rows: Rows, at: Curvature, fit_intercept: bool) -> Dense | LowRank | PartlyDense:
    classes, m, n = len(at.theta), rows.m, rows.n
    ridge = xp.broadcast_to(at.ridge, at.theta.shape)
    if rows.is_sparse:
        h = rows.sum(_curvatures, at.family, at.theta, rows.weight)  # they are one block
        return of_sparse_rows(rows, h, fullest_columns(rows, at.columns), ridge, fit_intercept)
    if not has_dense_blocks(m, n, classes):
        return _low_rank(rows, at, ridge, fit_intercept)
    # Four rows for each column keep a sample's Gram matrix well conditioned. More are taken up to the cost of a pass.
    count = max(256, 4 * n, power_of_two(min(m // 16, 15 * m // n, classes * 2**22 // n) * 4 // (3 * classes)))
    if n <= FEW_COLUMNS or m <= 2 * count:
        return factorised(grams_of(rows, at), at, ridge, fit_intercept)
    exact, grams = rows.sum_of_parts(lambda part: _sampled_grams(part, at, max(-(-count * part.m // m), 32)))
    return factorised(grams, at, ridge + _unseen(exact, grams), fit_intercept)


def factorised(grams: Float[Array, "C n+1 n+1"], at: Curvature, ridge: Array, fit_intercept: bool) -> Dense:
    """Large blocks go one at a time, so that each stays in the cache."""
    if grams.size <= platform.current().block:
        return factorise(grams, ridge, fit_intercept)
    return _for_each_class(lambda g, r: at_index(factorise(g[None], r[None], fit_intercept), 0), at, grams, ridge)


def has_dense_blocks(m: int, n: int, classes: int) -> bool:
    """Whether to factorise a Gram matrix for each class: if they are no larger than the table, and cheaper than some 25
    passes over it."""
    flops_of_pass, flops_of_blocks = m * n * (60 + 4 * classes), 11 * classes * n**3
    is_cheap = n <= 128 or (2 * n <= m and flops_of_blocks <= 25 * flops_of_pass)
    return is_cheap and classes * n * n <= max(m * n, 2**24)


def grams_of(rows: Rows, at: Curvature) -> Float[Array, "C n+1 n+1"]:
    """From all of `rows`."""
    classes, n = len(at.theta), rows.n
    sizes = gram_blocks(n) if classes == 1 else {"width": (n + 1) * min(n + 1, classes) // 2, "at_least": max(n, 512)}
    return rows.sum(_grams, at.family, at.theta, rows.weight, **sizes)


def _curvatures(family: Family, theta: Array, total: Array, x: Array, y: Array, w: Array) -> Float[Array, "C m"]:
    return weighted(w / total, family.terms(scores_at(theta, x), y)[2])


@kernel
def _grams(family: Family, theta: Array, total: Array, x: Array, y: Array, w: Array) -> Array:
    h = _curvatures(family, theta, total, x, y, w)
    return products_of(x, h[0])[None] if len(h) == 1 else weighted_grams(pack(x, 1), h)


@kernel
def _survey(family: Family, theta: Array, total: Array, units: Array, x: Array, y: Array, w: Array) -> tuple[Any, Any]:
    h, squares = _curvatures(family, theta, total, x, y, w), xp.square(x)
    return matmul(h, squares), (h.T, 1 + matmul(squares, units))


def _surveyed(rows: Rows, at: Curvature) -> tuple[Rows, Array, Array, Array]:
    """Few enough rows to hold a number for each class, the Hessian's diagonal, and those rows' curvatures and sizes.

    Rows are sampled by their curvature and, so that rare and extreme values are not missed, by their size.
    """
    classes, n = len(at.theta), rows.n
    most = max(rows.m * n, 2**24) // classes
    pool = rows if most >= rows.m else rows.sample(most)
    given = at.family, at.theta, rows.weight, safe_divide(1 / n, at.columns.mean_square)
    exact, (h, size) = pool.sum_and_map(_survey, *given, **sizes_for(classes))
    return pool, exact, h.T, size


def _for_each_class(function: Callable[..., T], at: Curvature, *items: Array) -> T:
    """`function` of each class's part of `items`. If the curvature is uniform, the first class serves for all."""

    def of_class(first: T, item: tuple[Any, ...]) -> tuple[T, T]:
        found = when((item[0] == 0) | ~at.is_uniform, lambda: function(*item[1:]), first)
        return found, found

    if len(at.theta) == 1:
        return at_index(function(*at_index(items, 0)), None)
    return scan(of_class, placeholder(lambda: function(*at_index(items, 0))), (np.arange(len(at.theta)), *items))[1]


def _sampled_grams(rows: Rows, at: Curvature, count: int) -> tuple[Array, Array]:
    pool, exact, h, size = _surveyed(rows, at)

    @one_at_a_time
    def of_class(pool: Rows, size: Array, h: Array) -> Array:
        index, factor = stratified_sample(h * size, count)
        return products_of(pool.take(index)[0], h[index] * factor)

    return exact, _for_each_class(lambda h: of_class(pool, size, h), at, h)


def _unseen(exact: Float[Array, "C n"], grams: Float[Array, "C n+1 n+1"]) -> Float[Array, "C n+1"]:
    """The curvature of columns that a sample has mostly missed."""
    return pack(xp.maximum(exact - 2 * diagonal(grams)[:, :-1], 0), 0)


def _low_rank(rows: Rows, at: Curvature, ridge: Array, fit_intercept: bool) -> LowRank:
    # On a wide table, a sample that leaves out half of the rows takes ten times the steps.
    count = min(_RANK, rows.m, power_of_two(max(rows.m * rows.n, 2**25) // (len(at.theta) * rows.n)))
    pool, exact, h, size = _surveyed(rows, at)

    def of_class(h: Array, exact: Array, ridge: Array) -> LowRank:
        return low_rank(pool.with_vectors(h, h).sample(count, h * size).whole(), exact, ridge, fit_intercept)

    return _for_each_class(of_class, at, h, exact, ridge)


def fullest_columns(rows: Rows, columns: Columns) -> Int[Array, "p"]:
    """Of sparse rows: as many as take a few passes' time to factorise."""
    most = round((rows.columns[0].entries + 2**17) ** (1 / 3))
    filled = safe_divide(columns.mean_square, columns.nonzero_square).astype(np.float32)
    return top_k(filled, rows.n if rows.n <= 3 * most else most)[1]


def of_sparse_rows(
    rows: Rows, h: Float[Array, "C m"], chosen: Int[Array, "p"], ridge: Float[Array, "C n+1"], fit_intercept: bool
) -> PartlyDense:
    """For `Xᵀ diag(h) X` plus the diagonal `ridge`."""
    X = rows.sum(lambda x, *vectors: x)  # they are one block
    squares, total = squared(X), xp.sum(h, axis=1, keepdims=True)
    exact, mean = matmul(h, squares), safe_divide(matmul(h, X), total * fit_intercept)
    units = safe_divide(xp.sum(total) / len(chosen), xp.sum(exact[:, chosen], axis=0))
    size, count = 1 + matmul(squares, set_at(xp.zeros(rows.n, h.dtype), chosen, units)), 8 * len(chosen)

    def sampled_gram(h: Array) -> Array:
        index, factor = (xp.arange(rows.m), 1) if rows.m <= count else stratified_sample(h * size, count)
        return gram(pack(X.rows_at(index, chosen), 1), h[index] * factor)

    grams = for_each(sampled_gram, h)
    dense = factorise(grams, pack(ridge[:, chosen], ridge[:, -1]) + _unseen(exact[:, chosen], grams), fit_intercept)
    scale = safe_rsqrt(_floored(ridge[:, :-1] + exact, h))
    return PartlyDense(chosen, dense, mean, set_at(scale, (slice(None), chosen), 0))


def _floored(diagonals: Float[Array, "C n"], h: Float[Array, "C m"]) -> Float[Array, "C n"]:
    """With more columns than rows, most directions have the penalty's curvature alone. Scaling each rare column by its
    own diagonal would spread that one eigenvalue out, and triple the steps. So they share a floor, but one of at most
    100 times their own curvature, so that no gradient is hidden."""
    shares = safe_divide(h, xp.sum(h, axis=1, keepdims=True))
    common = safe_divide(0.1, xp.sum(shares**2, axis=1))  # a tenth of the rows that count
    floor = for_each(lambda a: weighted_quantile(a[0], xp.ones_like(a[0]), a[1]), (diagonals, common))
    return xp.clip(floor[:, None], diagonals, 100 * diagonals)


def in_one_unit(rows: Rows, columns: Columns, fit_intercept: bool) -> PartlyDense:
    """For least squares: the centred columns in one unit, so that each step is a sum of rows, as the solution of least
    norm is. A column with far larger values would hide the others, so it alone gets its own unit."""
    mean = rows.sum(lambda x, y, w: matmul(w, x)) * (fit_intercept / rows.weight)
    sizes, used = columns.nonzero_square, columns.nonzero_square > 0
    typical = xp.exp(xp.sum(xp.log(xp.where(used, sizes, 1))) / xp.maximum(xp.sum(used), 1))
    unit = xp.max(xp.where(sizes <= _OUT_OF_SCALE * typical, columns.mean_square, 0))
    intercept, scale = (
        xp.full((1, 1, 1), fit_intercept, rows.dtype),
        safe_rsqrt(xp.maximum(columns.mean_square, unit)),
    )
    return PartlyDense(xp.zeros(0, np.int32), Dense(intercept), mean[None], scale[None])
