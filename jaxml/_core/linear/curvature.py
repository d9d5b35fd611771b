"""Building a preconditioner: the curvature `Xᵀ diag(h) X + ridge` of each class's score on its own.

Leaving out the curvature between classes costs about twice the steps of the full Hessian, for a small part of the
work. One matrix shared by all classes takes four times as many.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxml._core.backend import platform
from jaxml._core.backend.control import cond, for_each
from jaxml._core.backend.factors import one_at_a_time
from jaxml._core.backend.grams import gram, gram_blocks, weighted_grams
from jaxml._core.backend.linalg import diagonal, matmul, safe_divide, safe_rsqrt, set_at, top_k
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import kernel
from jaxml._core.backend.quantiles import weighted_quantile
from jaxml._core.data.blocks import AnyRows, compiled_unless_blocks
from jaxml._core.data.ladder import power_of_four, power_of_two
from jaxml._core.data.rows import Rows
from jaxml._core.data.sampling import stratified_sample
from jaxml._core.data.sparse import squared
from jaxml._core.host import compiled_if_traced
from jaxml._core.linear.columns import Columns
from jaxml._core.linear.family import Family, block_function
from jaxml._core.linear.objective import pack, scores, sizes_for, unpack, weighted
from jaxml._core.linear.preconditioners import Dense, LowRank, PartlyDense, factorise, from_samples

FEW_COLUMNS = 32  # up to here, using every row is cheaper than choosing some
WIDE = 512  # columns, from which NumPy's products outweigh its passes over each tile
_RANK = 384
_OUT_OF_SCALE = 1e4  # times the typical column's squared size


class Curvature(NamedTuple):
    """Where the curvature of the mean loss is taken, and what is added to it.

    Attributes:
        ridge: a diagonal, `[n + 1]` or like `theta`.
        is_rough: whether a pass over the rows may be saved, by taking all to have the curvature of a classifier's
            scores of 0. That serves for the first steps.
    """

    family: Family
    theta: Float[Array, "C n+1"]
    columns: Columns
    ridge: Array
    is_rough: Any


@compiled_unless_blocks
def precondition(rows: AnyRows, at: Curvature, fit_intercept: bool) -> Dense | LowRank | PartlyDense:
    classes, m, n = len(at.theta), rows.m, rows.n
    ridge = xp.broadcast_to(at.ridge, at.theta.shape)
    if isinstance(rows, Rows) and rows.is_sparse:
        h = rows.sum(_curvatures, at.family, at.theta, rows.weight)  # they are one block
        return of_sparse_rows(rows, h, fullest_columns(rows, at.columns), ridge, fit_intercept)

    # Whichever is cheaper than some 25 passes over the rows; a pass costs about m·n·(60 + 4·classes) flops.
    dense = n <= 128 or (2 * n <= m and classes * n * n * 11 <= 25 * m * (60 + 4 * classes))
    dense &= classes * n * n <= max(m * n, 2**24)
    if xp.on_host and at.theta[:, :-1].any():  # a warm start
        at = at._replace(is_rough=False)
    if not dense:
        # On a wide table, a sample that leaves out half of the rows takes ten times the steps. A concrete fit is not
        # under `vmap`, so it can afford more memory.
        room = max(m * n, 2**26 if xp.on_host else 2**24)
        count = min(_RANK, power_of_four(max(m, 64)), power_of_two(room // (classes * n)))
        if xp.on_host and classes * count * n <= platform.current().update_on_host:  # which compiles nothing
            count = min(count, m)
        return _low_rank(rows, at, ridge, count, fit_intercept)
    count = max(256, 4 * n, power_of_two(min(m // 16, 15 * m // n, classes * 2**22 // n) * 4 // (3 * classes)))
    if n <= FEW_COLUMNS or m <= 2 * count:
        if xp.on_host and at.is_rough and classes > 1:  # one Gram matrix then serves all the classes
            grams = _rough_curvature(rows, at)[:, :, None] * rows.sum(_gram_of_block, **gram_blocks(n))
            return factorise(grams, ridge, fit_intercept)
        width = (n + 1) * min(n + 1, classes) // 2
        grams = rows.sum(_grams, at.family, at.theta, rows.weight, width=width, at_least=max(n, 512))
        return factorise(grams, ridge, fit_intercept)
    exact, grams = rows.sum_of_parts(lambda part: _sampled_grams(part, at, max(-(-count * part.m // m), 32)))
    return factorise(grams, ridge + _unseen(exact, grams), fit_intercept)


def _rough_curvature(rows: AnyRows, at: Curvature) -> Float[Array, "C 1"]:
    p = 1 / max(len(at.theta), 2)
    return xp.full((len(at.theta), 1), p * (1 - p), rows.dtype) / rows.weight


@compiled_if_traced
def _gram_of_block(x: Array, y: Array, w: Array) -> Array:
    return gram(pack(x, 1), w, rough=True)


def _curvatures(family: Family, theta: Array, total: Array, x: Array, y: Array, w: Array) -> Float[Array, "C m"]:
    return weighted(w / total, family.curvatures(scores(unpack(theta), x), y))


@block_function
def _grams(family: Family, theta: Array, total: Array, x: Array, y: Array, w: Array) -> Array:
    return weighted_grams(pack(x, 1), _curvatures(family, theta, total, x, y, w))


@block_function
def _survey(family: Family, theta: Array, total: Array, units: Array, x: Array, y: Array, w: Array) -> tuple[Any, Any]:
    h, squares = _curvatures(family, theta, total, x, y, w), xp.square(x)
    return matmul(h, squares), (h.T, 1 + matmul(squares, units))


def _surveyed(rows: AnyRows, at: Curvature) -> tuple[AnyRows, Array, Array, Array]:
    """Few enough rows to hold a number for each class, the Hessian's diagonal, and those rows' curvatures and sizes.

    Rows are sampled by their curvature and, so that rare and extreme values are not missed, by their size.
    """
    classes, n = len(at.theta), rows.n
    most = max(rows.m * n, 2**24) // classes
    pool = rows if most >= rows.m else rows.sample(most)

    def exactly() -> tuple[Array, Array, Array]:
        given = at.family, at.theta, rows.weight, safe_divide(1 / n, at.columns.mean_square)
        # A fit takes this pass once or twice, which seldom repays compiling it.
        blas = n >= WIDE or (n >= 48 * classes and pool.m * classes <= 2**19)
        exact, (h, size) = pool.sum_and_map(_survey, *given, blas=blas, **sizes_for(classes))
        return exact, h.T, size

    def roughly() -> tuple[Array, Array, Array]:
        h = _rough_curvature(rows, at)
        return h * xp.sum(pool.w) * at.columns.mean_square, h * pool.w, xp.ones_like(pool.w)

    return pool, *cond(at.family.margins is not None and at.is_rough, roughly, exactly)


def _sampled_grams(rows: AnyRows, at: Curvature, count: int) -> tuple[Array, Array]:
    pool, exact, h, size = _surveyed(rows, at)

    @one_at_a_time
    def of_class(pool: AnyRows, size: Array, h: Array) -> Array:
        index, factor = stratified_sample(h * size, count)
        if xp.on_host:
            few = pool.with_vectors(h, h).subset(index, factor)  # type: ignore[union-attr]
            return few.sum(_gram_of_block, **gram_blocks(pool.n))
        return gram(pack(pool.take(index)[0], 1), h[index] * factor)

    if xp.on_host and at.is_rough and (h == h[0]).all():
        return exact, xp.repeat(of_class(pool, size, h[0])[None], len(h), axis=0)
    return exact, for_each(lambda h: of_class(pool, size, h), h)


def _unseen(exact: Float[Array, "C n"], grams: Float[Array, "C n+1 n+1"]) -> Float[Array, "C n+1"]:
    """The curvature of columns that a sample has mostly missed."""
    return pack(xp.maximum(exact - 2 * diagonal(grams)[:, :-1], 0), 0)


def _low_rank(rows: AnyRows, at: Curvature, ridge: Array, count: int, fit_intercept: bool) -> LowRank:
    pool, exact, h, size = _surveyed(rows, at)
    distinct = 1 if xp.on_host and at.is_rough and (h == h[0]).all() else len(h)
    samples = for_each(lambda h: pool.with_vectors(h, h).sample(count, h * size).whole(), h[:distinct])
    return from_samples(samples, exact, ridge, fit_intercept)


def fullest_columns(rows: Rows, columns: Columns) -> Int[Array, "p"]:
    """Of sparse rows: as many as take a few passes' time to factorise."""
    X = rows.columns[0]
    entries = X.matrix.nnz if rows.is_on_host else X.values.size + X.dense.size
    most = round((entries + 2**17) ** (1 / 3))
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


@kernel
def in_one_unit(rows: Rows, columns: Columns, fit_intercept: bool) -> PartlyDense:
    """For least squares: the centred columns in one unit, so that each step is a sum of rows, as the solution of least
    norm is. A column with far larger values would hide the others, so it alone gets its own unit."""
    mean = rows.sum(lambda x, y, w: matmul(w, x)) * (fit_intercept / rows.weight)
    sizes, used = columns.nonzero_square, columns.nonzero_square > 0
    typical = jnp.exp(jnp.sum(jnp.log(jnp.where(used, sizes, 1))) / jnp.maximum(jnp.sum(used), 1))
    unit = jnp.max(jnp.where(sizes <= _OUT_OF_SCALE * typical, columns.mean_square, 0))
    intercept, scale = (
        jnp.full((1, 1, 1), fit_intercept, rows.dtype),
        safe_rsqrt(jnp.maximum(columns.mean_square, unit)),
    )
    return PartlyDense(jnp.zeros(0, jnp.int32), Dense(intercept), mean[None], scale[None])
