"""A family is the loss of a row's score and its label. That is all that the solver knows of a model."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import pytree, static
from jaxml._core.backend.namespace import xp
from jaxml._core.host import compiled_unless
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
        curvature: the second derivative alone, if that is far cheaper. Unlike XLA, NumPy does not skip unused results.
        margins: for a classifier, by how much each row's own class leads each of the others. It turns on the tests for
            separable classes.
        probabilities: for a loss with a score for each class, which a shift of all scores leaves as it is: from the
            residuals and `y`, the `p` for which its second derivative in two different scores is `-pᵢ·pⱼ`.
        slopes: for a loss of `y - z` that is linear away from 0: from the numbers, its slope below and above, and the
            range of `y - z` for each unit of slope between, which is 0 at a corner. `piecewise` solves these.
        statistic: what the fit averages over the rows for its third result, in place of the loss.
        is_quadratic: whether the loss is `½(z - y)²`, which has a direct solver.
        has_offset: whether `y` is `[m, 2]`, its second column being added to the score.
        is_exponential: whether the loss is true only below `largest_exponent`.
        is_foreign: whether it is a user's, so that it may not be convex and its scores have no known unit.
        is_path: whether there are several scores, each of a model of its own.
        if_unbounded: the status of a fit that has no minimum, if that is to be tested for without `margins`.
        numbers: arrays that the functions take, such as a power.
        label_origin: the score of parameters that are all 0, or `None` for 0. It is subtracted from `y`, if the loss
            depends only on their difference.
    """

    loss: Callable[..., Array] = static()
    derivatives: Callable[..., Terms] | None = static(default=None)
    curvature: Callable[..., Array] | None = static(default=None)
    margins: Callable[[Array, Array], Array] | None = static(default=None)
    probabilities: Callable[[Array, Array], Array] | None = static(default=None)
    slopes: Callable[..., tuple[Any, Any, float]] | None = static(default=None)
    statistic: Callable[..., Array] | None = static(default=None)
    is_quadratic: bool = static(default=False)
    has_offset: bool = static(default=False)
    is_exponential: bool = static(default=False)
    is_foreign: bool = static(default=False)
    is_path: bool = static(default=False)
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

    def arguments(self, z: Float[Array, "C m"], y: Array) -> tuple[Any, ...]:
        """Those of its functions."""
        own = z if self.is_shift_invariant or self.is_path else z[0]
        if self.is_of_residuals:
            return own, self.labels(y), *self.numbers
        y, shift = (y[:, 0], y[:, 1]) if self.has_offset else (y, None)
        if self.label_origin is not None:  # which nearly cancels a large offset
            shift = self.label_origin if shift is None else shift + self.label_origin
        return own if shift is None else own + shift, y, *self.numbers

    def terms(self, z: Float[Array, "C m"], y: Array, *, signed: bool = False) -> Terms:
        """Each row's loss, `[m]`, and its residual and its curvature in each score, `[C, m]`. Unless it is `signed`, a
        negative curvature is turned over, so that Newton's step still descends."""
        loss, residual, curvature = (self.derivatives or self._by_autodiff)(*self.arguments(z, y))
        curvature = xp.abs(curvature) if self.is_foreign and not signed else curvature
        return loss, residual.reshape(z.shape), curvature.reshape(z.shape)

    def curvatures(self, z: Float[Array, "C m"], y: Array) -> Float[Array, "C m"]:
        """The loss's second derivative in each score, as `terms` gives it."""
        return self.terms(z, y)[2] if self.curvature is None else self.curvature(*self.arguments(z, y)).reshape(z.shape)

    def _by_autodiff(self, z: Array, *rest: Array) -> Terms:
        ones = jnp.ones_like(z)
        (loss, residual), (_, curvature) = jax.jvp(
            lambda z: jax.jvp(lambda z: self.loss(z, *rest), (z,), (ones,)), (z,), (ones,)
        )
        return loss, residual, curvature


def _squared_error(z: Float[Array, "m"], y: Float[Array, "m"]) -> Terms:
    return (z - y) ** 2 / 2, z - y, xp.ones_like(z)


SQUARED_ERROR = Family.with_derivatives(_squared_error, is_quadratic=True)

# For a function of a family and a block of rows. NumPy cannot run one that needs autodiff.
block_function = compiled_unless(lambda arguments: arguments[0].derivatives is not None)
