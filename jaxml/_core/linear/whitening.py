"""Preconditioners for linear scores: the curvature `Xᵀ diag(h) X + λI` of each class's score on its own.

Leaving out the curvature between classes costs about twice the steps of the full Hessian, at a sliver of the
work. One matrix shared by all classes takes four times as many.
"""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxml._core.linalg import (
    diagonal,
    diagonal_matrix,
    eps,
    gram,
    matmul,
    ratio,
    row_products,
    stored,
    weighted_grams,
    whitener,
)
from jaxml._core.linear.columns import Columns
from jaxml._core.linear.objective import Family, Linear, scores
from jaxml._core.rows import Rows, priority_sample, stratified_sample
from jaxml._core.tracing import pytree, static

_FEW_COLUMNS = 32  # up to here, using every row is cheaper than choosing some
_RANK = 384


@pytree
class Dense:
    """The inverse Cholesky factor of each class's curvature, the intercept last."""

    family: Family = static()
    factor: Float[Array, "C n+1 n+1"]

    def whiten(self, grad: Linear) -> Array:
        return _apply(self.factor, jnp.concatenate([grad.coef, grad.intercept[:, None]], axis=1))

    def restore(self, white: Array) -> Linear:
        step = _apply_transposed(self.factor, white)
        return self.family.level(Linear(step[:, :-1], step[:, -1]))


@pytree
class LowRank:
    """Curvature `I + UᵀU`, after centring the columns on `mean` and multiplying them by `scale`.

    With `Q = [I; U]` it is `QᵀQ`, so `T = (QᵀQ)⁻¹Qᵀ` whitens. A whitened gradient is then `(a, Ua)` for the
    Newton step `a`, and so is any combination of them: restoring is reading off `a`, with no second product.
    """

    family: Family = static()
    mean: Float[Array, "C n"]
    scale: Float[Array, "C n"]
    intercept_scale: Float[Array, "C"]
    u: Float[Array, "C s n"]
    factor: Float[Array, "C s s"]  # whitens I + UUᵀ

    def whiten(self, grad: Linear) -> tuple[Array, Array, Array]:
        g = (grad.coef - self.mean * grad.intercept[:, None]) * self.scale
        image = _apply_transposed(self.factor, _apply(self.factor, _apply(self.u, g)))
        return g - _apply_transposed(self.u, image), image, grad.intercept * self.intercept_scale

    def restore(self, white: tuple[Array, Array, Array]) -> Linear:
        coef = white[0] * self.scale
        return self.family.level(Linear(coef, white[2] * self.intercept_scale - jnp.sum(self.mean * coef, axis=1)))


def _apply(matrices: Array, vectors: Array) -> Array:
    return jnp.sum(matrices * vectors[:, None, :], axis=2)


def _apply_transposed(matrices: Array, vectors: Array) -> Array:
    return jnp.sum(matrices * vectors[:, :, None], axis=1)


def whiten_scores(
    family: Family, params: Linear, rows: Rows, columns: Columns, ridge: Array, fit_intercept: bool, rough: Array | bool
) -> Dense | LowRank:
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

    if dense and (n <= _FEW_COLUMNS or m <= 2 * count):
        width = (n + 1) * min(n + 1, classes) // 2
        grams = rows.sum(
            lambda x, y, w: weighted_grams(_with_ones(x), curvature(x, y, w)), width=width, at_least=max(n, 512)
        )
        return _dense(family, grams, ridge, fit_intercept)

    # Sample rows by their curvature and, so that rare and extreme values are not missed, by their size.
    def survey(x: Array, y: Array, w: Array) -> tuple[Array, tuple[Array, Array]]:
        h, squares = curvature(x, y, w), x * x
        return matmul(h, squares), (h.T, 1 + matmul(squares, ratio(1 / n, columns.spread)))

    pool = rows.sample(max(m * n, 2**24) // classes)

    def surveyed() -> tuple[Array, Array, Array]:
        exact, (h, size) = pool.sum_and_map(survey, width=n // 2 + 4 * classes, at_least=4 * classes)
        return exact, h.T, size

    def guessed() -> tuple[Array, Array, Array]:
        h = family.curvature(jnp.full((classes, 1), 1 / max(classes, 2), rows.dtype))
        return h * columns.spread, h * pool.w / rows.weight, jnp.ones_like(pool.w)

    exact, h, size = lax.cond(rough, guessed, surveyed)

    def sampled_gram(h: Array) -> Array:
        index, factor = stratified_sample(h * size, count)
        sample = Rows.of(index[:, None], h[index] * factor).frozen()
        return sample.sum(lambda i, h: gram(_with_ones(pool.take(i[:, 0])[0]), h), width=4 * n, at_least=n)

    def low_rank(of_class: tuple[Array, Array, Array]) -> tuple[Array, ...]:
        h, exact, ridge = of_class
        index, factor = priority_sample(h * size, count)
        x = pool.take(index)[0]
        left_out = jnp.maximum(exact - matmul(h[index], x * x), 0)
        return _low_rank(x, h[index] * factor, ridge + 0.4 * left_out + 1e-4 * exact, fit_intercept)

    if not dense:
        return LowRank(family, *lax.map(low_rank, (h, exact, jnp.broadcast_to(ridge, exact.shape))))
    grams = lax.map(sampled_gram, h)
    unseen = jnp.maximum(exact - 2 * diagonal(grams)[:, :-1], 0)
    return _dense(family, grams, ridge + unseen, fit_intercept)


def _with_ones(x: Array) -> Array:
    return jnp.concatenate([x, jnp.ones_like(x[..., :1])], axis=-1)


def _inverse_root(a: Array) -> Array:
    """`1/√a`, and 0 for a direction with no curvature at all, which is then never moved along."""
    return jnp.where(a > jnp.finfo(a.dtype).tiny * 1e4, lax.rsqrt(a), 0)


def _dense(family: Family, grams: Array, ridge: Array, fit_intercept: bool) -> Dense:
    hessian = grams + diagonal_matrix(jnp.concatenate([ridge, jnp.zeros_like(ridge[..., :1])], axis=-1))
    scale = _inverse_root(diagonal(hessian))
    scale = scale if fit_intercept else scale.at[:, -1].set(0)
    unit = jnp.where(jnp.eye(scale.shape[1], dtype=bool), 1, hessian * scale[:, :, None] * scale[:, None, :])
    return Dense(family, whitener(unit, 4 * eps(unit.dtype))[0] * scale[:, None, :])


def _low_rank(x: Array, h: Array, ridge: Array, fit_intercept: bool) -> tuple[Array, ...]:
    """The fields of `LowRank` for one class."""
    total = jnp.sum(h) * fit_intercept
    mean, scale, root = stored((ratio(matmul(h, x), total), _inverse_root(ridge), jnp.sqrt(h)))
    u = (x - mean) * root[:, None] * scale
    products = stored(row_products(u, u))
    # Woodbury's formula subtracts nearly equal numbers, so the low-rank part may not dwarf the diagonal.
    shrink = stored(jnp.minimum(1, 0.01 / eps(u.dtype) / jnp.sqrt(jnp.sum(products * products))))
    factor, _ = whitener((shrink * products + jnp.eye(len(u), dtype=u.dtype))[None], eps(u.dtype) / 4)
    return mean, scale, _inverse_root(total), u * jnp.sqrt(shrink), factor[0]
