"""The penalised mean loss of linear scores, and its gradient.

Inside the core the parameters are one array `theta [C, n + 1]`: a row for each score, the intercept last.
"""

from typing import Any, NamedTuple

from jax import Array
from jaxtyping import Float

from jaxml._core.backend.linalg import (
    Operator,
    appended,
    matmul,
    optimization_barrier,
    row_products,
    thin_matmul,
    thin_products,
)
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import kernel
from jaxml._core.linear.family import Family
from jaxml._core.rows.rows import Rows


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
    def is_unpenalised(self) -> Array:
        """Which columns have no penalty."""
        return self.l2 == 0 if self.l1 is None else (self.l2 == 0) & (self.l1 == 0)

    @property
    def is_zero(self) -> Any:
        return self.is_unpenalised.all() & (self.bounds is None)

    @property
    def is_uniform(self) -> bool:
        """Whether it treats all columns alike, and leaves the coefficient of an empty one at 0."""
        return self.bounds is None and all(weight.ndim == 0 for weight in self[:2] if weight is not None)

    def is_free(self, direction: Float[Array, "C n+1"]) -> Array:
        """Which parameters can go on along `direction` with neither the penalty nor a bound to hold them back."""
        coef, free = direction[:, :-1], self.is_unpenalised
        if self.bounds is not None:
            free = free & xp.isinf(xp.where(coef > 0, self.bounds[1], self.bounds[0]))
        return pack(xp.broadcast_to(free, coef.shape), True)


def by_class(params: Linear) -> Linear:
    """`coef [C, n]` and `intercept [C]` from the public shapes."""
    return Linear(params.coef.reshape(len(params.coef), -1).T, params.intercept.reshape(-1))


def shaped_like(public: Linear, params: Linear) -> Linear:
    """The inverse of `by_class`."""
    return Linear(params.coef.T.reshape(public.coef.shape), params.intercept.reshape(public.intercept.shape))


# `theta`, or anything else that has a value for each coefficient and then one for the intercept.
pack = appended


def unpack(theta: Float[Array, "C n+1"]) -> Linear:
    return Linear(theta[..., :-1], theta[..., -1])


def as_public(theta: Float[Array, "C n+1"], classes: tuple[int, ...]) -> Linear:
    """`coef [n, *classes]` and `intercept [*classes]`."""
    return Linear(theta[:, :-1].T.reshape(-1, *classes), theta[:, -1].reshape(classes))


def scores(params: Linear, x: Float[Array, "m n"]) -> Float[Array, "C m"]:
    return optimization_barrier(row_products(params.coef, x)) + params.intercept[:, None]


def is_cheap_to_copy(x: Any) -> bool:
    """Whether to copy a block to save kernels, as a column of ones saves those of the intercept."""
    return not isinstance(x, Operator) and x.size <= 2**14


def scores_at(theta: Float[Array, "C n+1"], x: Float[Array, "m n"]) -> Float[Array, "C m"]:
    if not is_cheap_to_copy(x):
        return scores(unpack(theta), x)
    return optimization_barrier(thin_products(theta, pack(x, 1)))


def residual_sum(residual: Float[Array, "C m"], x: Float[Array, "m n"]) -> Float[Array, "C n+1"]:
    """The transpose of `scores_at`: `Σ residual·x`, and `Σ residual`."""
    if not is_cheap_to_copy(x):
        return pack(matmul(residual, x), residual.sum(axis=1))
    return thin_matmul(residual, pack(x, 1))


def weighted(w: Array, terms: Array) -> Array:
    """`w * terms`, and 0 at weight 0 even if a term has overflowed. It has no gradient in a weight of 0."""
    return xp.where(w > 0, w * terms, 0)


def sizes_for(classes: int) -> dict[str, int]:
    """The sizes of blocks for a sum that holds a few numbers for each score."""
    return {"width": 4 * classes, "at_least": min(128 * classes, 1024), "blas": classes == 1}


def mean_loss(family: Family, theta: Array, rows: Rows) -> Array:
    """Of several targets, there is one for each."""
    return rows.sum(_loss, family, theta, **sizes_for(len(theta))) / rows.weight


def mean_statistic(family: Family, theta: Array, rows: Rows) -> Array:
    return rows.sum(_statistic, family, theta, **sizes_for(len(theta))) / rows.weight


@kernel
def _statistic(family: Family, theta: Array, x: Array, y: Array, w: Array) -> Array:
    z = family.clipped_at_zero_weight(scores_at(theta, x), w)
    return xp.sum(w * family.statistic(*family.arguments(z, y)))  # type: ignore[misc]


def mean_gradient(family: Family, theta: Array, rows: Rows, penalty: Penalty) -> Array:
    total = rows.sum(_gradient, family, theta, **sizes_for(len(theta)))
    return (total + pack(penalty.slope(theta[:, :-1]), 0)) / rows.weight


@kernel
def _loss(family: Family, theta: Array, x: Array, y: Array, w: Array) -> Array:
    z = family.clipped_at_zero_weight(scores(unpack(theta), x), w)  # rounded as a prediction is
    return xp.sum(w * family.terms(z, y)[0], axis=-1)


@kernel
def _gradient(family: Family, theta: Array, x: Array, y: Array, w: Array) -> Array:
    return residual_sum(w * family.terms(family.clipped_at_zero_weight(scores_at(theta, x), w), y)[1], x)
