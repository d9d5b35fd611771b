"""A family is the loss of a row's score and its label. That is all that the solver knows of a model."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxml._core.host import compiled_unless
from jaxml._core.tracing import pytree, static


@pytree
class Family:
    """A smooth, convex loss. Poisson regression is `Family(lambda z, y: jnp.exp(z) - y * z)`.

    The functions take a block's scores `z` and labels `y [m]`. `z` is `[m]` or, with a score for each class, `[K, m]`,
    which makes a sum over the classes a vector add.

    Attributes:
        loss: that of each row, `[m]`.
        derivatives: the loss and its first two derivatives in each score, if autodiff would lose digits or time.
            It is written with `host.xp`, so a small concrete fit compiles nothing.
        margins: for a classifier, by how much each row's own class leads each of the others. It turns on the tests for
            separable classes.
        probabilities: for a loss with a score for each class, which a shift of all scores leaves as it is: from the
            residuals and `y`, the `p` for which its second derivative in two different scores is `-pᵢ·pⱼ`.
        is_quadratic: whether the loss is `½(z - y)²`, which has a direct solver.
        label_origin: a number that is subtracted from `y`, or `None`. The solver sets it.
    """

    loss: Callable[[Array, Array], Array] = static()
    derivatives: Callable[[Array, Array], tuple[Array, Array, Array]] | None = static(default=None)
    margins: Callable[[Array, Array], Array] | None = static(default=None)
    probabilities: Callable[[Array, Array], Array] | None = static(default=None)
    is_quadratic: bool = static(default=False)
    label_origin: Any = None

    @classmethod
    def with_derivatives(cls, derivatives: Callable[..., tuple[Array, Array, Array]], **facts: Any) -> "Family":
        return cls(lambda z, y: derivatives(z, y)[0], derivatives, **facts)

    @property
    def is_shift_invariant(self) -> bool:
        return self.probabilities is not None

    def labels(self, y: Array) -> Array:
        return y if self.label_origin is None else y - self.label_origin

    def terms(self, z: Float[Array, "C m"], y: Array) -> tuple[Float[Array, "m"], Array, Array]:
        """Each row's loss, and its residual and its curvature in each score, `[C, m]`."""
        own, y = z if self.is_shift_invariant else z[0], self.labels(y)
        loss, residual, curvature = self.derivatives(own, y) if self.derivatives else self._by_autodiff(own, y)
        return loss, residual.reshape(z.shape), curvature.reshape(z.shape)

    def _by_autodiff(self, z: Array, y: Array) -> tuple[Array, Array, Array]:
        ones = jnp.ones_like(z)
        (loss, residual), (_, curvature) = jax.jvp(
            lambda z: jax.jvp(lambda z: self.loss(z, y), (z,), (ones,)), (z,), (ones,)
        )
        return loss, residual, curvature


# For a function of a family and a block of rows. NumPy cannot run one that needs autodiff.
block_function = compiled_unless(lambda arguments: arguments[0].derivatives is not None)
