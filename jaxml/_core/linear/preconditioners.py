"""Forms in which the Hessian of linear scores can be inverted. All are block-diagonal, with a block for each class."""

from typing import Any

import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxml._core.backend.control import pytree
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
    with_unit_diagonal,
)
from jaxml._core.backend.namespace import xp
from jaxml._core.linear.objective import pack, unpack


@pytree
class Dense:
    """The inverse Cholesky factor of each block."""

    factor: Float[Array, "C n+1 n+1"]

    def rmatvec(self, grad: Array) -> Array:
        return matvec(self.factor, grad)

    def matvec(self, direction: Array) -> Array:
        return vecmat(direction, self.factor)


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

    def rmatvec(self, grad: Array) -> Array:
        coef, intercept = unpack(grad)
        g = (coef - self.mean * intercept[:, None]) * self.scale
        image = vecmat(matvec(self.factor, matvec(self.u, g)), self.factor)
        return xp.hstack([g - vecmat(image, self.u), image, (intercept * self.intercept_scale)[:, None]])

    def matvec(self, direction: Array) -> Array:
        coef = direction[:, : self.scale.shape[1]] * self.scale
        return pack(coef, direction[:, -1] * self.intercept_scale - xp.sum(self.mean * coef, axis=1))


@pytree
class PartlyDense:
    """`Dense` for the intercept and the columns in `chosen`, and diagonal for the others. Those are centred on `mean`
    and multiplied by `scale`, which is 0 in the chosen columns."""

    chosen: Int[Array, "p"]
    dense: Dense
    mean: Float[Array, "C n"]
    scale: Float[Array, "C n"]

    def rmatvec(self, grad: Array) -> Array:
        coef, intercept = unpack(grad)
        rest = (coef - self.mean * intercept[:, None]) * self.scale
        return xp.hstack([rest, self.dense.rmatvec(pack(coef[:, self.chosen], intercept))])

    def matvec(self, direction: Array) -> Array:
        n = self.scale.shape[1]
        rest, (coef, intercept) = direction[:, :n] * self.scale, unpack(self.dense.matvec(direction[:, n:]))
        return pack(set_at(rest, (slice(None), self.chosen), coef), intercept - xp.sum(self.mean * rest, axis=1))


@pytree
class Centred:
    """A form whose steps sum to 0 over the classes."""

    form: Dense | LowRank | PartlyDense

    def rmatvec(self, grad: Array) -> Array:
        return self.form.rmatvec(grad)

    def matvec(self, direction: Array) -> Array:
        return zero_mean(self.form.matvec(direction))


def zero_mean(theta: Array) -> Array:
    return theta - xp.mean(theta, axis=0)


def unit_diagonal(hessian: Float[Array, "... s s"], free: Any = True) -> tuple[Array, Float[Array, "... s"]]:
    """`hessian` scaled to a diagonal of 1, and the scale. That is 0 for a parameter that is not `free` or has no
    curvature, which then never moves."""
    scale = xp.where(free, safe_rsqrt(diagonal(hessian)), 0)
    return with_unit_diagonal(hessian * scale[..., :, None] * scale[..., None, :]), scale


def factorise(grams: Float[Array, "C n+1 n+1"], ridge: Array, fit_intercept: bool) -> Dense:
    free = np.append(np.ones(grams.shape[-1] - 1, bool), fit_intercept)
    unit, scale = unit_diagonal(grams + diagonal_matrix(ridge), free)
    return Dense(whitener(unit, 4 * eps(unit.dtype))[0] * scale[:, None, :])


def low_rank(sample: tuple[Array, ...], exact: Float[Array, "n"], ridge: Array, fit_intercept: bool) -> LowRank:
    """One class's block, for a Hessian with the diagonal `exact`. The `sample` has some rows, their own curvatures, and
    the curvatures of all the rows that each stands for."""
    x, own, h = sample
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
