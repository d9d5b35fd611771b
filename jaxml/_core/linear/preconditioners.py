"""Forms in which the curvature of linear scores can be inverted, for each class's score on its own."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxml._core.linear.objective import Linear, levelled
from jaxml._core.math.factors import whitener
from jaxml._core.math.linalg import (
    diagonal,
    diagonal_matrix,
    eps,
    matmul,
    optimization_barrier,
    row_products,
    safe_divide,
)
from jaxml._core.tracing import pytree, static


@pytree
class Dense:
    """The inverse Cholesky factor of each class's curvature, the intercept last."""

    shiftable: bool = static()
    factor: Float[Array, "C n+1 n+1"]

    def whiten(self, grad: Linear) -> Array:
        return _apply(self.factor, jnp.concatenate([grad.coef, grad.intercept[:, None]], axis=1))

    def restore(self, white: Array) -> Linear:
        step = _apply_transposed(self.factor, white)
        return levelled(Linear(step[:, :-1], step[:, -1]), self.shiftable)


@pytree
class LowRank:
    """Curvature `I + UᵀU`, after centring the columns on `mean` and multiplying them by `scale`.

    With `Q = [I; U]` it is `QᵀQ`, so `T = (QᵀQ)⁻¹Qᵀ` whitens. A whitened gradient is then `(a, Ua)` for the
    Newton step `a`, and so is any combination of them: restoring is reading off `a`, with no second product.
    """

    shiftable: bool = static()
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
        intercept = white[2] * self.intercept_scale - jnp.sum(self.mean * coef, axis=1)
        return levelled(Linear(coef, intercept), self.shiftable)


@pytree
class Headed:
    """`Dense` for the columns in `head`. The others are centred on `mean` and multiplied by `scale`, which is 0 in the
    head."""

    shiftable: bool = static()
    head: Int[Array, "p"]
    dense: Dense
    mean: Float[Array, "C n"]
    scale: Float[Array, "C n"]

    def whiten(self, grad: Linear) -> tuple[Array, Array]:
        rest = (grad.coef - self.mean * grad.intercept[:, None]) * self.scale
        return rest, self.dense.whiten(Linear(grad.coef[:, self.head], grad.intercept))

    def restore(self, white: Any) -> Linear:
        rest, (coef, intercept) = white[0] * self.scale, self.dense.restore(white[1])
        step = Linear(rest.at[:, self.head].set(coef), intercept - jnp.sum(self.mean * rest, axis=1))
        return levelled(step, self.shiftable)


def _apply(matrices: Array, vectors: Array) -> Array:
    return jnp.sum(matrices * vectors[:, None, :], axis=2)


def _apply_transposed(matrices: Array, vectors: Array) -> Array:
    return jnp.sum(matrices * vectors[:, :, None], axis=1)


def with_ones(x: Array) -> Array:
    return jnp.concatenate([x, jnp.ones_like(x[..., :1])], axis=-1)


def inverse_root(a: Array) -> Array:
    """`1/√a`, and 0 for a direction with no curvature at all, which is then never moved along."""
    return jnp.where(a > jnp.finfo(a.dtype).tiny * 1e4, lax.rsqrt(a), 0)


def factorised(shiftable: bool, grams: Array, ridge: Array, fit_intercept: bool) -> Dense:
    hessian = grams + diagonal_matrix(jnp.concatenate([ridge, jnp.zeros_like(ridge[..., :1])], axis=-1))
    scale = inverse_root(diagonal(hessian))
    scale = scale if fit_intercept else scale.at[:, -1].set(0)
    unit = jnp.where(jnp.eye(scale.shape[1], dtype=bool), 1, hessian * scale[:, :, None] * scale[:, None, :])
    return Dense(shiftable, whitener(unit, 4 * eps(unit.dtype))[0] * scale[:, None, :])


def low_rank_of(x: Array, own: Array, h: Array, ridge: Array, fit_intercept: bool) -> tuple[Array, ...]:
    """The fields of `LowRank` for one class, from sampled rows with their `own` curvatures, which stand for `h`."""
    total = jnp.sum(h) * fit_intercept
    mean, scale, root = optimization_barrier((safe_divide(matmul(h, x), total), inverse_root(ridge), jnp.sqrt(h)))
    u = (x - mean) * root[:, None] * scale
    products = optimization_barrier(row_products(u, u))
    # A row stands for others only as far as rows point alike. Elsewhere its weight would overstate the curvature
    # along it, so the part that it borrows is shrunk, in the manner of Ledoit and Wolf.
    sizes = diagonal(products)
    noise = jnp.sum(sizes**2)
    signal = jnp.maximum(jnp.sum(products * products) - noise - jnp.sum(sizes) ** 2 / u.shape[1], 0)
    alike = optimization_barrier(safe_divide(signal, noise + signal) ** 2)
    kept = optimization_barrier(jnp.sqrt(alike + (1 - alike) * safe_divide(own, h)))
    u, products = u * kept[:, None], optimization_barrier(products * kept[:, None] * kept)
    # Woodbury's formula subtracts nearly equal numbers, so the low-rank part may not dwarf the diagonal.
    shrink = optimization_barrier(jnp.minimum(1, 0.01 / eps(u.dtype) / jnp.sqrt(jnp.sum(products * products))))
    factor, _ = whitener((shrink * products + jnp.eye(len(u), dtype=u.dtype))[None], eps(u.dtype) / 4)
    return mean, scale, inverse_root(total), u * jnp.sqrt(shrink), factor[0]
