"""Forms in which the Hessian of linear scores can be inverted. All are block-diagonal, with a block for each class."""

import functools
from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxml._core.backend.control import for_each, pytree, stacked, static, unstacked
from jaxml._core.backend.factors import whitener
from jaxml._core.backend.linalg import (
    diagonal,
    diagonal_matrix,
    eps,
    matmul,
    matvec,
    optimization_barrier,
    row_products,
    safe_divide,
    safe_rsqrt,
    set_at,
    vecmat,
)
from jaxml._core.backend.namespace import xp
from jaxml._core.host import compiled_if_large
from jaxml._core.linear.objective import pack, unpack
from jaxml._core.threads import in_threads


@pytree
class Dense:
    """The inverse Cholesky factor of each block. With `centre_classes`, steps sum to 0 over the classes."""

    factor: Float[Array, "C n+1 n+1"]
    centre_classes: bool = static(default=False)

    def rmatvec(self, grad: Array) -> Array:
        return matvec(self.factor, grad)

    def matvec(self, direction: Array) -> Array:
        step = vecmat(direction, self.factor)
        return zero_mean(step) if self.centre_classes else step


@pytree
class LowRank:
    """Blocks `I + UᵀU`, after centring the columns on `mean` and multiplying them by `scale`.

    With `Q = [I; U]` that is `QᵀQ`, so `T = (QᵀQ)⁻¹Qᵀ` serves. `Tᵀg` is then `(a, Ua)` for the Newton step `a`, and so
    is any combination of such vectors: multiplying by T is reading off `a`, with no second product.
    """

    mean: Float[Array, "C n"]
    scale: Float[Array, "C n"]
    intercept_scale: Float[Array, "C"]
    u: Float[Array, "C s n"]
    factor: Float[Array, "C s s"]  # the inverse Cholesky factor of I + UUᵀ
    centre_classes: bool = static(default=False)

    def rmatvec(self, grad: Array) -> tuple[Array, Array, Array]:
        coef, intercept = unpack(grad)
        g = (coef - self.mean * intercept[:, None]) * self.scale
        image = vecmat(matvec(self.factor, matvec(self.u, g)), self.factor)
        return g - vecmat(image, self.u), image, intercept * self.intercept_scale

    def matvec(self, direction: tuple[Array, Array, Array]) -> Array:
        coef = direction[0] * self.scale
        step = pack(coef, direction[2] * self.intercept_scale - xp.sum(self.mean * coef, axis=1))
        return zero_mean(step) if self.centre_classes else step


@pytree
class PartlyDense:
    """`Dense` for the intercept and the columns in `chosen`, and diagonal for the others. Those are centred on `mean`
    and multiplied by `scale`, which is 0 in the chosen columns."""

    chosen: Int[Array, "p"]
    dense: Dense
    mean: Float[Array, "C n"]
    scale: Float[Array, "C n"]
    centre_classes: bool = static(default=False)

    def rmatvec(self, grad: Array) -> tuple[Array, Array]:
        coef, intercept = unpack(grad)
        rest = (coef - self.mean * intercept[:, None]) * self.scale
        return rest, self.dense.rmatvec(pack(coef[:, self.chosen], intercept))

    def matvec(self, direction: Any) -> Array:
        rest, (coef, intercept) = direction[0] * self.scale, unpack(self.dense.matvec(direction[1]))
        step = pack(set_at(rest, (slice(None), self.chosen), coef), intercept - xp.sum(self.mean * rest, axis=1))
        return zero_mean(step) if self.centre_classes else step


def zero_mean(theta: Array) -> Array:
    return theta - xp.mean(theta, axis=0)


def unit_diagonal(hessian: Float[Array, "... s s"], free: Any = True) -> tuple[Array, Float[Array, "... s"]]:
    """`hessian` scaled to a diagonal of 1, and the scale. That is 0 for a parameter that is not `free` or has no
    curvature, which then never moves."""
    scale = xp.where(free, safe_rsqrt(diagonal(hessian)), 0)
    scaled: Any = hessian * scale[..., :, None] * scale[..., None, :]
    if xp.on_host:
        np.einsum("...ii->...i", scaled)[...] = 1
        return scaled, scale
    return xp.where(xp.eye(scale.shape[-1], dtype=bool), 1, scaled), scale


@compiled_if_large
def factorise(grams: Float[Array, "C n+1 n+1"], ridge: Array, fit_intercept: bool) -> Dense:
    free = np.append(np.ones(grams.shape[-1] - 1, bool), fit_intercept)
    unit, scale = unit_diagonal(grams + diagonal_matrix(ridge), free)
    return Dense(whitener(unit, 4 * eps(unit.dtype))[0] * scale[:, None, :])


@compiled_if_large
def from_samples(samples: tuple[Array, ...], exact: Float[Array, "C n"], ridge: Array, fit_intercept: bool) -> LowRank:
    """For Hessians with the diagonals `exact`. Each class has a sample: some rows, their own curvatures, and the
    curvatures of all the rows that each stands for. If there is only one, the classes are alike."""
    distinct = len(samples[0])
    each = *samples, exact[:distinct], ridge[:distinct]
    of_class = functools.partial(_low_rank_block, fit_intercept)
    if xp.on_host and distinct > 1:
        blocks = stacked(in_threads(of_class, unstacked(each), with_numpy=True))
    else:
        blocks = for_each(of_class, each)
    return jax.tree.map(lambda a: xp.broadcast_to(a, (len(exact), *a.shape[1:])), blocks)


def _low_rank_block(fit_intercept: bool, of_class: tuple[Array, ...]) -> LowRank:
    x, own, h, exact, ridge = of_class
    left_out = xp.maximum(exact - matmul(own, x * x), 0)
    total, base = xp.sum(h) * fit_intercept, ridge[:-1] + 0.4 * left_out + 1e-4 * exact
    mean, scale, root_h = optimization_barrier((safe_divide(matmul(h, x), total), safe_rsqrt(base), xp.sqrt(h)))
    u = (x - mean) * root_h[:, None] * scale
    products = optimization_barrier(row_products(u, u))
    # A row stands for others only as far as rows point alike. Elsewhere its weight would overstate the curvature
    # along it, so the part that it borrows is shrunk, in the manner of Ledoit and Wolf.
    sizes = diagonal(products)
    noise = xp.sum(sizes**2)
    signal = xp.maximum(xp.sum(products * products) - noise - xp.sum(sizes) ** 2 / u.shape[1], 0)
    alike = optimization_barrier(safe_divide(signal, noise + signal) ** 2)
    kept = optimization_barrier(xp.sqrt(alike + (1 - alike) * safe_divide(own, h)))
    u, products = u * kept[:, None], optimization_barrier(products * kept[:, None] * kept)
    # Woodbury's formula subtracts nearly equal numbers, so the low-rank part may not be far larger than the diagonal.
    shrink = optimization_barrier(xp.minimum(1, 0.01 / eps(u.dtype) / xp.sqrt(xp.sum(products * products))))
    factor, _ = whitener((shrink * products + xp.eye(len(u), dtype=u.dtype))[None], eps(u.dtype) / 4)
    return LowRank(mean, scale, safe_rsqrt(total + ridge[-1]) * fit_intercept, u * xp.sqrt(shrink), factor[0])
