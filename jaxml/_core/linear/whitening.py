"""Preconditioners for linear scores: the curvature `Xᵀ diag(h) X + λI` of each class's score on its own.

Leaving out the curvature between classes costs about twice the steps of the full Hessian, at a sliver of the
work. One matrix shared by all classes takes four times as many.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxml._core.data.rows import Rows
from jaxml._core.data.sampling import stratified_sample
from jaxml._core.data.sparse import squared
from jaxml._core.linear.columns import Columns
from jaxml._core.linear.objective import Family, Linear, scores
from jaxml._core.linear.preconditioners import Dense, Headed, LowRank, factorised, inverse_root, low_rank_of, with_ones
from jaxml._core.math.factors import one_at_a_time
from jaxml._core.math.grams import gram, weighted_grams
from jaxml._core.math.linalg import diagonal, matmul, safe_divide, top_k
from jaxml._core.math.quantiles import weighted_quantile
from jaxml._core.solve.lbfgs import Whitening

_FEW_COLUMNS = 32  # up to here, using every row is cheaper than choosing some
_RANK = 384
_DWARFING = 1e4


def whiten_scores(
    family: Family, params: Linear, rows: Rows, columns: Columns, ridge: Array, fit_intercept: bool, rough: Array | bool
) -> Whitening:
    """Whiten the curvature of the mean loss at `params`, plus the diagonal `ridge`.

    `rough` saves a pass over the rows, by taking them all to have the curvature of scores of 0.
    """
    (classes, n), m = params.coef.shape, rows.m
    # Whichever is cheaper than some 25 passes over the rows; a pass costs about m·n·(60 + 4·classes) flops.
    dense = n <= 2 * _FEW_COLUMNS or (2 * n <= m and classes * n * n * 11 <= 25 * m * (60 + 4 * classes))
    dense &= classes * n * n <= max(m * n, 2**24)
    count = max(256, 4 * n, min(m // 16, 15 * m // n) // classes) if dense else _RANK
    count = min(count, max(m * n, 2**24) // (classes * n))

    def curvature(x: Array, y: Array, w: Array) -> Float[Array, "C m"]:
        return family.curvature(family.loss_and_residual(scores(params, x), y)[1]) * (w / rows.weight)

    if rows.is_sparse:
        h = rows.sum(curvature)  # they are one block
        return whiten_sparse(rows, h, head_of(rows, columns), ridge, fit_intercept, family.shiftable)
    if dense and (n <= _FEW_COLUMNS or m <= 2 * count):
        width = (n + 1) * min(n + 1, classes) // 2
        grams = rows.sum(
            lambda x, y, w: weighted_grams(with_ones(x), curvature(x, y, w)), width=width, at_least=max(n, 512)
        )
        return factorised(family.shiftable, grams, ridge, fit_intercept)

    # Sample rows by their curvature and, so that rare and extreme values are not missed, by their size.
    def survey(x: Array, y: Array, w: Array) -> tuple[Array, tuple[Array, Array]]:
        h, squares = curvature(x, y, w), x * x
        return matmul(h, squares), (h.T, 1 + matmul(squares, safe_divide(1 / n, columns.spread)))

    def surveyed(rows: Rows) -> tuple[Rows, Array, Array, Array]:
        """Few enough rows to hold a number for each class, the curvature's diagonal, and their `h` and size."""
        most = max(rows.m * n, 2**24) // classes
        pool = rows if most >= rows.m else rows.sample(most)

        def exactly() -> tuple[Array, Array, Array]:
            exact, (h, size) = pool.sum_and_map(survey, width=n // 2 + 4 * classes, at_least=4 * classes)
            return exact, h.T, size

        def guessed() -> tuple[Array, Array, Array]:
            h = family.curvature(jnp.full((classes, 1), 1 / max(classes, 2), rows.dtype)) / rows.weight
            return h * jnp.sum(pool.w) * columns.spread, h * pool.w, jnp.ones_like(pool.w)

        exact, h, size = lax.cond(rough, guessed, exactly)
        return pool, exact, h, size

    def of_part(part: Rows) -> tuple[Array, Array]:
        pool, exact, h, size = surveyed(part)

        @one_at_a_time
        def sampled_gram(pool: Rows, size: Array, h: Array) -> Array:
            index, factor = stratified_sample(h * size, max(-(-count * part.m // m), 32))
            sample = Rows.of(index[:, None], h[index] * factor).stop_gradient()
            return sample.sum(lambda i, h: gram(with_ones(pool.take(i[:, 0])[0]), h), width=4 * n, at_least=n)

        return exact, lax.map(lambda h: sampled_gram(pool, size, h), h)

    if dense:
        exact, grams = rows.sum_of_parts(of_part)
        unseen = jnp.maximum(exact - 2 * diagonal(grams)[:, :-1], 0)
        return factorised(family.shiftable, grams, ridge + unseen, fit_intercept)
    pool, exact, h, size = surveyed(rows)

    def low_rank(of_class: tuple[Array, Array, Array]) -> tuple[Array, ...]:
        h, exact, ridge = of_class
        x, own, weighted = dataclasses.replace(pool, columns=(pool.columns[0], h, h)).sample(count, h * size).whole()
        left_out = jnp.maximum(exact - matmul(own, x * x), 0)
        return low_rank_of(x, own, weighted, ridge + 0.4 * left_out + 1e-4 * exact, fit_intercept)

    return LowRank(family.shiftable, *lax.map(low_rank, (h, exact, jnp.broadcast_to(ridge, exact.shape))))


def head_of(rows: Rows, columns: Columns) -> Int[Array, "p"]:
    """The fullest columns of sparse rows: as many as take a few passes' time to factorise."""
    X = rows.columns[0]
    most = round((X.values.size + X.dense.size + 2**17) ** (1 / 3))
    return top_k(
        safe_divide(columns.spread, columns.reach).astype(jnp.float32), rows.n if rows.n <= 3 * most else most
    )[1]


def whiten_sparse(
    rows: Rows, h: Float[Array, "C m"], head: Int[Array, "p"], ridge: Array, fit_intercept: bool, shiftable: bool
) -> Headed:
    """Whiten `Xᵀ diag(h) X` plus the diagonal `ridge`, for sparse rows."""
    X = rows.sum(lambda x, y, w: x)  # they are one block
    squares, total = squared(X), jnp.sum(h, axis=1, keepdims=True)
    exact, mean = matmul(h, squares), safe_divide(matmul(h, X), total * fit_intercept)
    ridge, count = jnp.broadcast_to(ridge, exact.shape), 8 * len(head)
    units = safe_divide(jnp.sum(total) / len(head), jnp.sum(exact[:, head], axis=0))
    size = 1 + matmul(squares, jnp.zeros(rows.n, h.dtype).at[head].set(units))

    def sampled_gram(h: Array) -> Array:
        index, factor = (jnp.arange(rows.m), 1) if rows.m <= count else stratified_sample(h * size, count)
        return gram(with_ones(X.rows_at(index, head)), h[index] * factor)

    grams = lax.map(sampled_gram, h)
    unseen = jnp.maximum(exact[:, head] - 2 * diagonal(grams)[:, :-1], 0)
    dense = factorised(False, grams, ridge[:, head] + unseen, fit_intercept)
    return Headed(shiftable, head, dense, mean, inverse_root(_evened(ridge + exact, h)).at[:, head].set(0))


def _evened(diagonals: Float[Array, "C n"], h: Float[Array, "C m"]) -> Float[Array, "C n"]:
    """With more columns than rows, most directions have the penalty's curvature alone. A unit for each rare column
    would smear that one eigenvalue out, and triple the steps. So they share one, as far as that hides no gradient."""
    shares = safe_divide(h, jnp.sum(h, axis=1, keepdims=True))
    common = safe_divide(0.1, jnp.sum(shares**2, axis=1))  # a tenth of the rows that count
    level = lax.map(lambda a: weighted_quantile(a[0], jnp.ones_like(a[0]), a[1]), (diagonals, common))
    return jnp.clip(level[:, None], diagonals, 100 * diagonals)


def whiten_evenly(rows: Rows, columns: Columns, fit_intercept: bool) -> Headed:
    """For least squares: the centred columns in one unit, so that each step is a sum of rows, as the solution of least
    norm is. A column whose values dwarf the others' would hide them, so it alone gets its own unit."""
    mean = rows.sum(lambda x, y, w: matmul(w, x)) * (fit_intercept / rows.weight)
    used = columns.reach > 0
    typical = jnp.exp(jnp.sum(jnp.log(jnp.where(used, columns.reach, 1))) / jnp.maximum(jnp.sum(used), 1))
    unit = jnp.max(jnp.where(columns.reach <= _DWARFING * typical, columns.spread, 0))
    intercept = Dense(False, jnp.full((1, 1, 1), fit_intercept, rows.dtype))
    return Headed(
        False, jnp.zeros(0, jnp.int32), intercept, mean[None], inverse_root(jnp.maximum(columns.spread, unit))[None]
    )
