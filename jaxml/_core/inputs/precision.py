"""The one check for digits that a cast to a float loses."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._core.backend.namespace import is_traced
from jaxml._core.info import PrecisionWarning, warn
from jaxml._core.inputs.frames import Names
from jaxml._core.inputs.text import listed


def warn_if_wiped_out(name: str, X: Any, dtype: Any, w: Any = None, names: Names = None) -> None:
    """Warn about the columns of `X`, `[m, n]` or `[m]`, whose variation or whose difference `dtype` cannot hold.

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
        is_rounded = is_whole or not np.can_cast(X.dtype, dtype)
        narrow = (high - low < 100 * np.finfo(dtype).eps * size) & is_rounded
        tiny = (size > 0) & (size < 1e-12)
        lost = [j for j in np.flatnonzero(narrow | tiny) if _is_wiped_out(X[live, j], dtype)]
        close = _nearly_equal(few, np.flatnonzero(high - low < size / 2), dtype) if is_rounded and not lost else []
        pair = next((pair for pair in close if _is_difference_wiped_out(X[:, pair][live], dtype)), None)
    wider = ", or turn on jax_enable_x64 and pass float64" * (dtype == np.float32)
    if lost:
        place = f" column {listed([names[j] for j in lost] if names else lost)}" if names or name == "X" else ""
        warn(
            f"{dtype} cannot hold the variation of {name}{place}. Subtract its offset or rescale it first{wider}.",
            PrecisionWarning,
        )
    if pair:
        first, second = (names[j] if names else j for j in pair)
        warn(
            f"{dtype} cannot hold the difference of {name} columns {first!r} and {second!r}. "
            f"Replace one of them with that difference{wider}.",
            PrecisionWarning,
        )


def _nearly_equal(few: np.ndarray, columns: np.ndarray, dtype: np.dtype) -> list[list[int]]:
    """The pairs of `columns` whose difference, in the rows `few`, varies by little more than their rounding.

    The start and the end of short events are such a pair. Only columns that are next in order of size are compared.
    """
    if len(columns) < 2:
        return []
    values = few[:, columns].astype(np.float64)
    order = np.argsort(np.fmax.reduce(values, axis=0))
    differences = np.diff(values[:, order], axis=1)
    spread = np.fmax.reduce(differences, axis=0) - np.fmin.reduce(differences, axis=0)
    size = np.fmax.reduce(np.abs(values), axis=0)[order[1:]]
    close = (spread > 1e-14 * size) & (spread < 100 * np.finfo(dtype).eps * size)
    return [sorted(columns[order[at : at + 2]].tolist()) for at in np.flatnonzero(close)]


def _is_difference_wiped_out(pair: np.ndarray, dtype: np.dtype) -> bool:
    exact, rounded = (np.diff(a.astype(np.float64)) for a in (pair, pair.astype(dtype)))
    return bool(np.nanstd(rounded - exact) > 0.05 * np.nanstd(exact))


def _is_wiped_out(column: np.ndarray, dtype: np.dtype) -> bool:
    rounded = column.astype(dtype).astype(np.float64)
    if column.dtype.kind in "iu":
        changes = (column - column.min()).astype(np.uint64).astype(np.float64)  # exact, even past 2⁵³
        return bool(np.std(rounded - rounded[0] - changes) > 0.05 * np.std(changes))
    column, rounded = (a[np.isfinite(column)].astype(np.float64) for a in (column, rounded))
    if not len(column) or (spread := np.std(column - column[0])) <= 1e-14 * abs(column[0]):
        return False  # constant, but for float64's own rounding
    return bool(spread < 1e-15 or np.std(rounded - column) > 0.05 * spread)
