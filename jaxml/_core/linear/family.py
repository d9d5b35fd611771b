"""A family is the loss of a row's score and its label. That is all that the solver knows of a model."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import elementwise_kernel, pytree, static
from jaxml._core.backend.linalg import log1p
from jaxml._core.backend.namespace import xp
from jaxml._core.solve.status import Status

Terms = tuple[Array, Array, Array]


def largest_exponent(dtype: Any) -> int:
    """Above this, `exp` is continued as a parabola, which leaves room for sums over the rows."""
    return 55 if dtype == jnp.float32 else 550


@pytree
class Family:
    """A convex loss. Poisson regression is `Family(lambda z, y: jnp.exp(z) - y * z)`.

    The functions take a block's scores `z`, its labels `y [m]`, and then the `numbers`. `z` is `[m]` or, with a score
    for each class, `[K, m]`, which makes a sum over the classes a vector add.

    Attributes:
        loss: that of each row, `[m]`.
        derivatives: the loss and its first two derivatives in each score, if autodiff would lose digits or time.
            It is written with `xp`, so a small concrete fit compiles nothing.
        recession: for a change of the scores in place of `z`, and with no `numbers`: about the slope of each row's
            loss far along that change. If no row's is above 0, the cost has no minimum in that direction.
        probabilities: for a loss with a score for each class, which a shift of all scores leaves as it is: from the
            residuals and `y`, the `p` for which its second derivative in two different scores is `-pᵢ·pⱼ`.
        slopes: for a loss of `y - z` that is linear away from 0: from the numbers, its slope below and above, and the
            range of `y - z` for each unit of slope between, which is 0 at a corner. `piecewise` solves these.
        statistic: what the fit averages over the rows for its third result, in place of the loss.
        is_classifier: whether `y` is a class. The loss then keeps its digits down to 0, and never overflows.
        is_quadratic: whether the loss is `½(z - y)²`, which has a direct solver. `y` may then be `[m, K]`.
        has_offset: whether `y` is `[m, 2]`, its second column being added to the score.
        is_exponential: whether the loss is true only below `largest_exponent`.
        is_user_defined: if so, it may not be convex, and its scores have no known unit.
        if_unbounded: the status of a fit that has no minimum, or `None` if there always is one.
        numbers: arrays that the functions take, such as a power.
        label_origin: the score of parameters that are all 0, or `None` for 0. It is subtracted from `y`, if the loss
            depends only on their difference.
    """

    loss: Callable[..., Array] = static()
    derivatives: Callable[..., Terms] | None = static(default=None)
    recession: Callable[[Array, Array], Array] | None = static(default=None)
    probabilities: Callable[[Array, Array], Array] | None = static(default=None)
    slopes: Callable[..., tuple[Any, Any, float]] | None = static(default=None)
    statistic: Callable[..., Array] | None = static(default=None)
    is_classifier: bool = static(default=False)
    is_quadratic: bool = static(default=False)
    has_offset: bool = static(default=False)
    is_exponential: bool = static(default=False)
    is_user_defined: bool = static(default=False)
    if_unbounded: Status | None = static(default=None)
    numbers: tuple[Any, ...] = ()
    label_origin: Any = None

    @classmethod
    def with_derivatives(cls, derivatives: Callable[..., Terms], **facts: Any) -> "Family":
        return cls(lambda *given: derivatives(*given)[0], derivatives, **facts)

    @property
    def is_shift_invariant(self) -> bool:
        return self.probabilities is not None

    @property
    def is_of_residuals(self) -> bool:
        return self.is_quadratic or self.slopes is not None

    @property
    def has_corner(self) -> bool:
        return self.slopes is not None and self.slopes(*self.numbers)[2] == 0

    def labels(self, y: Array) -> Array:
        return y if self.label_origin is None else y - self.label_origin

    def clipped_at_zero_weight(self, z: Float[Array, "C m"], w: Array) -> Float[Array, "C m"]:
        """The scores, such that the loss of a row of weight 0 cannot overflow, which would make the sum NaN."""
        most = largest_exponent(z.dtype)
        return xp.where(w == 0, xp.clip(z, -most, most), z) if self.is_exponential else z

    def arguments(self, z: Float[Array, "C m"], y: Array) -> tuple[Any, ...]:
        """Those of its functions."""
        own = z[0] if len(z) == 1 else z
        if self.is_of_residuals:
            return own, self.labels(y).T, *self.numbers
        y, shift = (y[:, 0], y[:, 1]) if self.has_offset else (y, None)
        if self.label_origin is not None:  # which nearly cancels a large offset
            shift = self.label_origin if shift is None else shift + self.label_origin
        return own if shift is None else own + shift, y, *self.numbers

    def terms(self, z: Float[Array, "C m"], y: Array, *, signed: bool = False) -> Terms:
        """Each row's loss, `[m]`, and its residual and its curvature in each score, `[C, m]`. Unless it is `signed`, a
        negative curvature is turned over, so that Newton's step still descends."""
        own, y, *numbers = self.arguments(z, y)
        if self.derivatives is None:
            loss, residual, curvature = elementwise_kernel(_by_autodiff(self.loss), (own, y), *numbers)
        else:
            loss, residual, curvature = self.derivatives(own, y, *numbers)
        curvature = xp.abs(curvature) if self.is_user_defined and not signed else curvature
        return loss, residual.reshape(z.shape), curvature.reshape(z.shape)

    def hessian_times(self, residual: Array, curvature: Array, y: Array, change: Float[Array, "C m"]) -> Array:
        """How each residual follows a `change` of the scores."""
        if self.probabilities is None:
            return curvature * change
        p = self.probabilities(residual, y)
        return p * (change - xp.sum(p * change, axis=0))


@functools.lru_cache(64)
def _by_autodiff(loss: Callable[..., Array]) -> Callable[..., Terms]:
    def derivatives(z: Array, *rest: Array) -> Terms:
        ones = jnp.ones_like(z)
        (value, residual), (_, curvature) = jax.jvp(
            lambda z: jax.jvp(lambda z: loss(z, *rest), (z,), (ones,)), (z,), (ones,)
        )
        return value, residual, curvature

    return derivatives


def _squared_error(z: Array, y: Array) -> Terms:
    residual = z - y
    return residual**2 / 2, residual, xp.ones_like(z)


SQUARED_ERROR = Family.with_derivatives(_squared_error, is_quadratic=True)


def log_loss(z: Float[Array, "m"], negatives: Any, positives: Array) -> Terms:
    """`negatives·log(1 + eᶻ) + positives·log(1 + e⁻ᶻ)`. A loss or a residual of 1e-20 keeps all its digits."""
    # Unlike `abs` and `maximum`, these products have the right derivatives at 0.
    above = (z >= 0).astype(z.dtype)
    below = 1 - above
    sign, opposed, total = above - below, above * negatives + below * positives, negatives + positives
    size = sign * z
    odds = xp.exp(-size)
    larger = 1 / (1 + odds)
    smaller = total * odds * larger
    return total * log1p(odds) + opposed * size, sign * (opposed - smaller), smaller * larger


def sigmoid(z: Array) -> Array:
    """With all its digits near 0, and its limits at infinity."""
    odds = xp.exp(xp.where(z >= 0, -z, z))
    return xp.where(z >= 0, 1, odds) / (1 + odds)


def recession_of_log_loss(change: Float[Array, "m"], y: Float[Array, "m"]) -> Float[Array, "m"]:
    """For the share `y` of positives. Even a small share of the other class keeps the minimum finite."""
    return xp.where((change > 0) & (y < 1), change, xp.where((change < 0) & (y > 0), -change, 0))
