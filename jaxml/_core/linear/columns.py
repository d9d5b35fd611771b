"""The sizes of the columns, which the solvers damp and sample by."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxml._core.data.rows import Rows
from jaxml._core.data.sampling import stratified_sample
from jaxml._core.data.sparse import entrywise, squared
from jaxml._core.math.linalg import matmul, safe_divide

_ORDINARY = 100  # times a column's typical size


class Columns(NamedTuple):
    """Squared sizes of each centred column.

    Attributes:
        spread: of its average value.
        reach: of the values that matter in it, which is more for a column that is mostly 0, such as a rare category.
        ordinary: of the largest value that is not extreme, as a code of 9999999 for "missing" would be.
    """

    spread: Float[Array, "n"]
    reach: Float[Array, "n"]
    ordinary: Float[Array, "n"]

    @property
    def extreme(self) -> Array:
        """Which columns are dominated by extreme values."""
        return self.reach > self.ordinary


def measure_columns(rows: Rows) -> Columns:
    sizes, squares = rows.sum(lambda x, y, w: (matmul(w, entrywise(jnp.abs, x)), matmul(w, squared(x))))
    return Columns(squares / rows.weight, safe_divide(squares, sizes) ** 2, rows.of_filled_columns(_ordinary, jnp.inf))


def _ordinary(rows: Rows) -> Float[Array, "n"]:
    x, _, w = rows.sample(64).whole() if rows.shards else rows.take(stratified_sample(rows.w, 64)[0])
    few = jnp.abs(x) * (w > 0)[:, None]
    count = jnp.sum(few > 0, axis=0, dtype=few.dtype)
    typical = jnp.exp(jnp.sum(jnp.log(jnp.where(few > 0, few, 1)), axis=0) / jnp.maximum(count, 1))
    return jnp.where(count > 0, (_ORDINARY * typical) ** 2, jnp.inf)
