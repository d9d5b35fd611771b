"""The penalised mean loss of linear scores, and its gradient."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from jaxml._core.data.rows import Rows
from jaxml._core.math.linalg import matmul, optimization_barrier, row_products


class Linear(NamedTuple):
    """Scores are `X @ coef + intercept`."""

    coef: Array
    intercept: Array


@dataclasses.dataclass(frozen=True)
class Family:
    """A loss of scores. Scores have a row per class, `[C, m]`, so that sums over classes are vector adds.

    Attributes:
        loss_and_residual: each row's loss, and its derivative in each score: prediction minus truth.
        margins: by how much each row's own class leads each of the others; `None` for least squares.
        shiftable: whether the loss stays the same when one number is added to all of a row's scores.
    """

    loss_and_residual: Callable[[Float[Array, "C m"], Array], tuple[Array, Array]]
    margins: Callable[[Float[Array, "C m"], Int[Array, "m"]], Float[Array, "C m"]] | None
    shiftable: bool

    @property
    def is_quadratic(self) -> bool:
        return self.margins is None

    def curvature(self, residual: Float[Array, "C m"]) -> Float[Array, "C m"]:
        """The second derivative of the loss in each score."""
        size = jnp.abs(residual)
        return jnp.ones_like(size) if self.is_quadratic else size * (1 - size)

    def level(self, params: Linear) -> Linear:
        """`params` summing to 0 over the classes, if such a shift leaves the loss as it is."""
        return levelled(params, self.shiftable)


def levelled(params: Linear, shiftable: bool) -> Linear:
    return jax.tree.map(lambda a: a - jnp.mean(a, axis=0), params) if shiftable else params


class Penalty(NamedTuple):
    """`l2/2·‖coef‖² + l1·‖coef‖₁`."""

    l2: Array
    l1: Array | None

    def value(self, coef: Array) -> Array:
        smooth = self.l2 / 2 * jnp.sum(coef**2)
        # Written with the sign, since the derivative that JAX gives `abs` at 0 is 1.
        return smooth if self.l1 is None else smooth + self.l1 * jnp.sum(jnp.sign(coef) * coef)

    def slope(self, coef: Array) -> Array:
        return self.l2 * coef if self.l1 is None else self.l2 * coef + self.l1 * jnp.sign(coef)

    @property
    def is_zero(self) -> Array:
        return self.l2 == 0 if self.l1 is None else (self.l2 == 0) & (self.l1 == 0)


def soft_threshold(value: Array, by: Array) -> Array:
    return value - jnp.clip(value, -by, by)


def by_class(params: Linear) -> Linear:
    """`coef [C, n]` and `intercept [C]` from the public shapes."""
    return Linear(params.coef.reshape(len(params.coef), -1).T, params.intercept.reshape(-1))


def shaped_like(public: Linear, params: Linear) -> Linear:
    """The inverse of `by_class`."""
    return Linear(params.coef.T.reshape(public.coef.shape), params.intercept.reshape(public.intercept.shape))


def scores(params: Linear, x: Float[Array, "m n"]) -> Float[Array, "C m"]:
    return optimization_barrier(row_products(params.coef, x)) + params.intercept[:, None]


def sum_over(rows: Rows, params: Linear, function: Callable[..., Any]) -> Any:
    """`Rows.sum` of `function(z, x, y, w)`, with blocks sized for the scores `z`."""
    classes = len(params.coef)
    return rows.sum(lambda x, y, w: function(scores(params, x), x, y, w), width=4 * classes, at_least=4 * classes)


def mean_cost(family: Family, params: Linear, rows: Rows, penalty: Penalty) -> Array:
    loss = sum_over(rows, params, lambda z, x, y, w: jnp.sum(w * family.loss_and_residual(z, y)[0]))
    return (loss + penalty.value(params.coef)) / rows.weight


def mean_cost_and_grad(family: Family, params: Linear, rows: Rows, penalty: Penalty) -> tuple[Array, Linear]:
    def terms(z: Array, x: Array, y: Array, w: Array) -> tuple[Array, Linear]:
        loss, residual = family.loss_and_residual(z, y)
        return jnp.sum(w * loss), Linear(matmul(w * residual, x), jnp.sum(w * residual, axis=1))

    loss, grad = sum_over(rows, params, terms)
    total = loss + penalty.value(params.coef), Linear(grad.coef + penalty.slope(params.coef), grad.intercept)
    return jax.tree.map(lambda a: a / rows.weight, total)
