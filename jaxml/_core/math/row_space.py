"""Wide rows on the host, in an orthonormal basis of the space that they span.

If `L Lᵀ = X Xᵀ`, the rows of `L` have the same lengths and angles as those of `X`, in only `m` columns. The basis is
`L⁻¹ X`, which is never formed. In the same way, `L` may be the factor of the rows' differences.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxml._core.backend import platform
from jaxml._core.backend.factors import accurate_inverse_cholesky
from jaxml._core.rows.blocks import AnyRows, Blocks
from jaxml._core.threads import in_threads


class RowSpace(NamedTuple):
    """The rows `x [m, n]`, their `coordinates [m, p]` as seen from `centre [p]`, and the `factor [p, m]` that takes
    `x` to the basis. The last two are float64."""

    x: np.ndarray
    coordinates: np.ndarray
    centre: np.ndarray
    factor: np.ndarray

    @classmethod
    def of(cls, rows: AnyRows, centred: bool = False) -> "RowSpace | None":
        """Of float32 rows in a CPU's memory. `None` for others, or if they are too nearly dependent. A `centred` basis
        has `m - 1` vectors, which span the rows less their mean. That mean is then `centre`, which is otherwise 0."""
        is_in_memory = isinstance(rows, Blocks) and not rows.is_in_parts and platform.current().shares_memory
        if not is_in_memory or rows.dtype != np.float32 or rows.m < 2:
            return None
        x: Any = rows.whole()[0]
        products: Any = sum(_of_each_core(x, lambda panels: sum(panel @ panel.T for panel in panels)))
        factor = _of_differences(products) if centred else accurate_inverse_cholesky(products)
        if factor is None or products.trace() > 1e30:  # the squares of the coordinates must stay within float32
            return None
        coordinates = products @ factor.T
        centre = centred * np.average(coordinates, axis=0, weights=rows.w)
        return cls(x, (coordinates - centre).astype(x.dtype), centre, factor)

    def from_basis(self, vectors: Any) -> Any:
        """`[k, n]` from `[k, p]`."""
        of_rows = vectors @ self.factor
        parts = _of_each_core(self.x, lambda panels: np.hstack([of_rows @ panel for panel in panels]))
        return np.hstack(parts).astype(self.x.dtype)


def _of_differences(products: Any) -> Any:
    """The factor of the differences of the other rows from the shortest, as one that acts on all the rows."""
    pivot = np.argmin(products.diagonal())
    of_others = np.delete(products - products[pivot], pivot, axis=0)
    factor = accurate_inverse_cholesky(np.delete(of_others - of_others[:, pivot, None], pivot, axis=1))
    return None if factor is None else np.insert(factor, pivot, -factor.sum(axis=1), axis=1)


def _of_each_core(x: np.ndarray, function: Callable[[Any], Any]) -> list[Any]:
    """`function` of each core's share of the columns, which it gets in float64, a panel at a time."""
    tile = platform.current().tile
    width = max(tile // len(x), 512)

    def of_share(share: np.ndarray) -> Any:
        return function(share[:, start : start + width].astype(np.float64) for start in range(0, share.shape[1], width))

    # Each thread may hold a Gram matrix of the rows, so there are few enough that these stay about the size of `x`.
    cores = max(min(platform.cores(), x.size // (4 * tile), x.shape[1] // len(x)), 1)
    return in_threads(of_share, np.array_split(x, cores, axis=1), with_numpy=True)
