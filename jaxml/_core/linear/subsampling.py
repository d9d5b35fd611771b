"""When a long table's Hessian is better taken from some of its rows.

A Gram matrix costs a pass over the rows for every 20 columns or so. That of `s` of the rows is cheaper, and each Newton
step with it leaves about `n / s` of the cost's excess. The `s` rows keep their weights, so their Hessian is at most the
whole one: however they were picked, their decrement bounds the true one, up to the factor `m / s`. Rows that they do
not represent only slow the steps, and the solver then turns to all the rows.
"""

import math

from jaxml._core.backend import platform
from jaxml._core.data.blocks import AnyRows, Blocks

STRIDES = 4, 6, 8, 12, 16, 24, 32, 64


def stride_for(rows: AnyRows, columns: int, share: float, grams: int = 1) -> int | None:
    """One row in how many to use for `grams` Gram matrices of `columns`, to leave `share` of the cost soonest. `None`
    if it is sooner to use all."""
    gram = grams * columns**2 / (rows.n * platform.current().gram_columns)

    def passes(stride: int) -> float:
        return 1.5 * gram / stride + 1 + math.log(share) / math.log(columns * stride / rows.m)

    strides = [stride for stride in STRIDES if 16 * columns * stride <= rows.m]
    # Short rows are slow to gather, and their Gram matrix is too cheap to repay it.
    if not isinstance(rows, Blocks) or rows.is_in_parts or not strides or gram < 3:
        return None
    best = min(strides, key=passes)
    return best if passes(best) < gram + 3 else None
