"""Where the columns lie and how large they are, which the solver centres, damps and samples by."""

import math
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.grams import column_squares
from jaxml._core.backend.linalg import Operator, matmul, safe_divide, take
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled
from jaxml._core.backend.sparse import entrywise, squared
from jaxml._core.linear.objective import is_cheap_to_copy
from jaxml._core.rows.rows import Rows
from jaxml._core.rows.sampling import top_priorities

_OUTLYING = 100  # times a column's typical size
_NEAR_ZERO = 6  # times a column's typical size: an offset that costs too few digits to repay subtracting it
_FEW_ROWS, _MOST_DRAWN_FROM = 32, 2**14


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

    @property
    def ordinary_square(self) -> Float[Array, "n"]:
        """`nonzero_square`, with no more than a little of any outliers."""
        return xp.minimum(self.nonzero_square, self.outlier_limit)


def few_rows(rows: Rows) -> tuple[Array, ...]:
    """A block of a few rows, which are drawn by weight. Those that have weight come first, and its last array
    marks them."""
    rows = rows if rows.shards is None else rows.sample(_FEW_ROWS)
    run, candidates = -(-rows.m // _MOST_DRAWN_FROM), None
    if run > 1:  # only the heaviest row of each run is drawn from
        padded = xp.pad(rows.w, (0, -rows.m % run)).reshape(-1, run)
        candidates = xp.argmax(padded, axis=1) + run * xp.arange(len(padded))
    shares = (rows.w if candidates is None else take(rows.w, candidates)) / rows.weight
    index = top_priorities(shares, xp.arange(len(shares), dtype=np.int32), _FEW_ROWS - 1, None)[1]
    *data, w = rows.take(index if candidates is None else take(candidates, index))
    return *data, w > 0


def medians(x: Float[Array, "s n"], has_weight: Array) -> Float[Array, "n"]:
    """Of `few_rows`. Unlike a mean, they are exact for a constant column and unmoved by an outlier."""
    ends = np.resize(np.array([-np.inf, np.inf], x.dtype), (len(x), 1))  # rows of no weight go to each end in turn
    return xp.sort(xp.where(has_weight[:, None], x, ends), axis=0)[(len(x) - 1) // 2]


def typical_sizes(x: Float[Array, "s n"], has_weight: Array) -> tuple[Float[Array, "n"], Array]:
    """The geometric mean of each column's nonzero values in `few_rows`, and their number. It is raised if they are
    too few to trust, and infinite if there are none."""
    counts = (x != 0) & has_weight[:, None]
    count = xp.sum(counts, axis=0, dtype=x.dtype)
    logs = xp.sum(xp.log(xp.where(counts, abs(x), 1)), axis=0) + math.log(_OUTLYING)
    return xp.where(count > 0, xp.exp(xp.minimum(logs / xp.maximum(count, 1), 80)), np.inf), count


def origin_and_sizes(rows: Rows, is_centred: bool) -> tuple[Any, Array]:
    """The point to subtract from the rows, or `None`, and the `typical_sizes` about their medians."""

    def of_dense(rows: Rows) -> Array:
        x, *_, has_weight = few_rows(rows)
        middle = medians(x, has_weight) if is_centred else xp.zeros(x.shape[1], x.dtype)
        sizes, count = typical_sizes(x - middle, has_weight)
        is_near = (abs(middle) <= _NEAR_ZERO * sizes) & (count >= 8)
        return xp.stack([xp.where(is_near, 0, middle), sizes])

    if not rows.is_sparse:
        origin, sizes = of_dense(rows)
    else:
        origin, sizes = rows.of_filled_columns(of_dense, np.array([[0], [np.inf]], rows.dtype))
        origin = origin * rows.can_be_centred
    return origin if is_centred else None, sizes


@compiled
def measure_columns(rows: Rows, typical: Float[Array, "n"] | None = None) -> Columns:
    """`typical` are the sizes from `origin_and_sizes`, if they are at hand."""
    typical = origin_and_sizes(rows, False)[1] if typical is None else typical
    sizes, squares = rows.sum(_sizes, blas=True)
    return Columns(squares / rows.weight, safe_divide(squares, sizes) ** 2, (_OUTLYING * typical) ** 2)


def _sizes(x: Array, *vectors: Array) -> Any:
    if is_cheap_to_copy(x):
        powers = abs(x)[:, None] * xp.where(np.array([[[False], [True]]]), abs(x)[:, None], 1)
        return xp.split(matmul(vectors[-1], powers.reshape(len(x), -1)), 2)
    return matmul(vectors[-1], entrywise(abs, x)), sum_of_squares(x, *vectors)


def sum_of_squares(x: Array, *vectors: Array) -> Float[Array, "n"]:
    """Of each column of a block."""
    return matmul(vectors[-1], squared(x)) if isinstance(x, Operator) else column_squares(x, vectors[-1])
