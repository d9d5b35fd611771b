"""The one check for digits that a cast to a float loses."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._core.data.frames import Names
from jaxml._core.data.text import listed
from jaxml._core.solve.status import PrecisionWarning, warn
from jaxml._core.tracing import is_traced


def warn_if_wiped_out(name: str, X: Any, dtype: Any, w: Any = None, names: Names = None) -> None:
    """Warn about the columns of `X`, `[m, n]` or `[m]`, whose variation `dtype` cannot hold.

    Rows whose weight in `w` is 0 do not count. A traced `X` has been rounded already.
    """
    dtype, is_whole = np.dtype(dtype), jnp.issubdtype(X.dtype, jnp.integer)
    if is_traced(X) or not (is_whole or dtype == np.float32):
        return
    if isinstance(X, jax.Array) and X.dtype.itemsize <= 4 and not is_whole:
        return
    w = None if w is None or is_traced(w) or w[: len(X)].all() else w  # which may be padded
    if not (len(X) if w is None else w.any()):  # another process has the rows that count
        return
    X = np.asarray(X).reshape(len(X), -1)
    live = slice(None) if w is None else np.flatnonzero(w)
    stride = -(-(len(X) if w is None else np.count_nonzero(w)) // 128)
    few = X[::stride] if isinstance(live, slice) else X[live[::stride]]
    with np.errstate(all="ignore"):
        low, high = (each.reduce(few, axis=0).astype(np.float64) for each in (np.fmin, np.fmax))
        size = np.maximum(-low, high)
        narrow = (high - low < 100 * np.finfo(dtype).eps * size) & (is_whole or not np.can_cast(X.dtype, dtype))
        tiny = (size > 0) & (size < 1e-12)
        lost = [j for j in np.flatnonzero(narrow | tiny) if _is_wiped_out(X[live, j], dtype)]
    if lost:
        place = f" column {listed([names[j] for j in lost] if names else lost)}" if names or name == "X" else ""
        wider = ", or turn on jax_enable_x64 and pass float64" * (dtype == np.float32)
        warn(
            f"{dtype} cannot hold the variation of {name}{place}. Subtract its offset or rescale it first{wider}.",
            PrecisionWarning,
        )


def _is_wiped_out(column: np.ndarray, dtype: np.dtype) -> bool:
    rounded = column.astype(dtype).astype(np.float64)
    if column.dtype.kind in "iu":
        changes = (column - column.min()).astype(np.uint64).astype(np.float64)  # exact, even past 2⁵³
        return bool(np.std(rounded - rounded[0] - changes) > 0.05 * np.std(changes))
    column, rounded = (a[np.isfinite(column)].astype(np.float64) for a in (column, rounded))
    if not len(column) or (spread := np.std(column - column[0])) <= 1e-14 * abs(column[0]):
        return False  # constant, but for float64's own rounding
    return bool(spread < 1e-15 or np.std(rounded - column) > 0.05 * spread)
