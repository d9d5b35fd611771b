"""The penalised mean loss of linear scores, and its gradient.

Inside the core the parameters are one array `theta [C, n + 1]`: a row for each score, the intercept last.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend import platform
from jaxml._core.backend.linalg import matmul, optimization_barrier, row_products
from jaxml._core.backend.namespace import xp
from jaxml._core.data.blocks import AnyRows
from jaxml._core.linear.family import Family, block_function


class Linear(NamedTuple):
    """Scores are `X @ coef + intercept`."""

    coef: Array
    intercept: Array


class Penalty(NamedTuple):
    """`l2/2·‖coef‖² + l1·‖coef‖₁`. Each weight is one number, or one for each column.

    `bounds` are `(lower, upper)` in the same shapes. With them, `l1` is not `None`.
    """

    l2: Array
    l1: Array | None
    bounds: tuple[Array, Array] | None = None

    def value(self, coef: Array) -> Array:
        smooth = (self.l2 / 2 * coef * coef).sum()
        # Written with the sign, since the derivative that JAX gives `abs` at 0 is 1.
        return smooth if self.l1 is None else smooth + (self.l1 * xp.sign(coef) * coef).sum()

    def slope(self, coef: Array) -> Array:
        return self.l2 * coef if self.l1 is None else self.l2 * coef + self.l1 * xp.sign(coef)

    @property
    def spares(self) -> Array:
        """Which columns have no penalty."""
        return self.l2 == 0 if self.l1 is None else (self.l2 == 0) & (self.l1 == 0)

    @property
    def is_zero(self) -> Any:
        return self.spares.all() & (self.bounds is None)

    @property
    def is_uniform(self) -> bool:
        """Whether it treats all columns alike, and leaves the coefficient of an empty one at 0."""
        return self.bounds is None and all(weight.ndim == 0 for weight in self[:2] if weight is not None)

    def without_limit(self, direction: Float[Array, "C n+1"]) -> Float[Array, "C n+1"]:
        """The part of `direction` along which neither the penalty nor a bound holds the parameters back."""
        coef, free = direction[:, :-1], self.spares
        if self.bounds is not None:
            free = free & xp.isinf(xp.where(coef > 0, self.bounds[1], self.bounds[0]))
        return pack(xp.where(free, coef, 0), direction[:, -1])


def by_class(params: Linear) -> Linear:
    """`coef [C, n]` and `intercept [C]` from the public shapes."""
    return Linear(params.coef.reshape(len(params.coef), -1).T, params.intercept.reshape(-1))


def shaped_like(public: Linear, params: Linear) -> Linear:
    """The inverse of `by_class`."""
    return Linear(params.coef.T.reshape(public.coef.shape), params.intercept.reshape(public.intercept.shape))


def pack(coef: Float[Array, "... n"], intercept: Any) -> Float[Array, "... n+1"]:
    """`theta`, or anything else that has a value for each coefficient and then one for the intercept."""
    if xp.on_host:
        packed: Any = np.empty_like(coef, shape=(*coef.shape[:-1], coef.shape[-1] + 1))
        packed[..., :-1], packed[..., -1] = coef, intercept
        return packed
    last = jnp.broadcast_to(jnp.asarray(intercept, coef.dtype), coef.shape[:-1])
    return jnp.concatenate([coef, last[..., None]], axis=-1)


def unpack(theta: Float[Array, "C n+1"]) -> Linear:
    return Linear(theta[..., :-1], theta[..., -1])


def as_public(theta: Float[Array, "C n+1"], classes: tuple[int, ...]) -> Linear:
    """`coef [n, *classes]` and `intercept [*classes]`."""
    return Linear(theta[:, :-1].T.reshape(-1, *classes), theta[:, -1].reshape(classes))


def scores(params: Linear, x: Float[Array, "m n"]) -> Float[Array, "C m"]:
    return optimization_barrier(row_products(params.coef, x)) + params.intercept[:, None]


def residual_sum(residual: Float[Array, "C m"], x: Float[Array, "m n"]) -> Float[Array, "C n+1"]:
    """The transpose of `scores`: `Σ residual·x`, and `Σ residual`."""
    dtype = residual.dtype
    if xp.on_host and isinstance(x, np.ndarray) and len(x) <= 4096 and x.size <= platform.current().tile:
        # Near the optimum the terms cancel, and a small block is cheap to sum in float64.
        residual, x = residual.astype(np.float64), x.astype(np.float64)
    return pack(matmul(residual, x), residual.sum(axis=1)).astype(dtype)


def weighted(w: Array, terms: Array) -> Array:
    """`w * terms`, and 0 at weight 0 even if a term has overflowed. It has no gradient in a weight of 0."""
    return xp.where(w > 0, w * terms, 0)


def sizes_for(classes: int) -> dict[str, int]:
    """The sizes of blocks for a sum that holds a few numbers for each score."""
    return {"width": 4 * classes, "at_least": min(128 * classes, 1024)}


def mean_loss(family: Family, theta: Array, rows: AnyRows) -> Array:
    return rows.sum(_loss, family, theta, **sizes_for(len(theta))) / rows.weight


def mean_statistic(family: Family, theta: Array, rows: AnyRows) -> Array:
    return rows.sum(_statistic, family, theta, blas=True, **sizes_for(len(theta))) / rows.weight


@block_function
def _statistic(family: Family, theta: Array, x: Array, y: Array, w: Array) -> Array:
    return xp.sum(w * family.statistic(*family.arguments(scores(unpack(theta), x), y)))  # type: ignore[misc]


def mean_cost(family: Family, theta: Array, rows: AnyRows, penalty: Penalty) -> Array:
    return mean_loss(family, theta, rows) + penalty.value(theta[:, :-1]) / rows.weight


def mean_gradient(family: Family, theta: Array, rows: AnyRows, penalty: Penalty) -> Array:
    total = rows.sum(_gradient, family, theta, **sizes_for(len(theta)))
    return (total + pack(penalty.slope(theta[:, :-1]), 0)) / rows.weight


@block_function
def _loss(family: Family, theta: Array, x: Array, y: Array, w: Array) -> Array:
    return xp.sum(w * family.terms(scores(unpack(theta), x), y)[0])


@block_function
def _gradient(family: Family, theta: Array, x: Array, y: Array, w: Array) -> Array:
    return residual_sum(w * family.terms(scores(unpack(theta), x), y)[1], x)
