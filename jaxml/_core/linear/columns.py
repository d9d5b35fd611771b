"""The sizes of the columns, which the solver damps and samples by."""

from typing import NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.linalg import matmul, safe_divide
from jaxml._core.backend.namespace import xp
from jaxml._core.data.blocks import AnyRows, compiled_unless_blocks
from jaxml._core.data.sampling import stratified_sample
from jaxml._core.data.sparse import entrywise
from jaxml._core.host import compiled_if_traced

_OUTLYING = 100  # times a column's typical size


class Columns(NamedTuple):
    """Squared sizes of each centred column.

    Attributes:
        mean_square: of all its values.
        nonzero_square: of the values that matter in it, which is more for a column that is mostly 0, such as a rare
            category.
        outlier_limit: past which a value is an outlier, as a code of 9999999 for "missing" would be.
    """

    mean_square: Float[Array, "n"]
    nonzero_square: Float[Array, "n"]
    outlier_limit: Float[Array, "n"]

    @property
    def has_outliers(self) -> Array:
        """Which columns are dominated by outliers."""
        return self.nonzero_square > self.outlier_limit


@compiled_unless_blocks
def measure_columns(rows: AnyRows) -> Columns:
    sizes, squares = rows.sum(_sizes, blas=True)
    return Columns(squares / rows.weight, safe_divide(squares, sizes) ** 2, outlier_limits(rows))


@compiled_if_traced
def _sizes(x: Array, *vectors: Array) -> tuple[Array, Array]:
    w = vectors[-1]
    sizes = entrywise(abs, x)
    total = matmul(w, sizes)
    return total, matmul(w, np.square(sizes, out=sizes) if isinstance(sizes, np.ndarray) else entrywise(xp.square, x))


def outlier_limits(rows: AnyRows) -> Float[Array, "n"]:
    """From the geometric mean of the nonzero values in a few rows."""

    def limits(rows: AnyRows) -> Array:
        x, *_, w = rows.sample(64).whole() if rows.shards else rows.take(stratified_sample(rows.w, 64)[0])
        few = abs(x) * (w > 0)[:, None]
        count = xp.sum(few > 0, axis=0, dtype=few.dtype)
        typical = xp.exp(xp.sum(xp.log(xp.where(few > 0, few, 1)), axis=0) / xp.maximum(count, 1))
        return xp.where(count > 0, (_OUTLYING * typical) ** 2, np.inf)

    return rows.of_filled_columns(limits, np.inf) if rows.is_sparse else limits(rows)  # type: ignore[union-attr]
