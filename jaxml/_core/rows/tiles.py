"""Passes that NumPy takes over dense rows: their tiles, the order of a tile in memory, and the cores."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxml._core.backend import platform
from jaxml._core.rows import scan
from jaxml._core.threads import in_threads

SHORT_ROW = 12  # columns. NumPy is slow along fewer, so it gets such rows in column-major order.
_MOST_ROWS = 2**15  # of a tile. NumPy's temporaries for them stay in the cache.
_ROWS_AS_ONE = 32


def empty(m: int, n: int, dtype: np.dtype) -> np.ndarray:
    return np.empty((m, n), dtype, "F" if n < SHORT_ROW else "C")


def centred(x: Any, origin: Any, out: np.ndarray) -> np.ndarray:
    """`out`, filled with `x - origin`, or with `x` if `origin` is `None`."""
    if origin is None:
        out[...] = x
        return out
    first, options = 0, dict[str, Any](dtype=out.dtype, casting="unsafe")
    if out.flags.c_contiguous and x.flags.c_contiguous and len(x) >= 16 * _ROWS_AS_ONE:
        # NumPy calls its vector loop once for each row, so it is given longer ones.
        first, run = len(x) - len(x) % _ROWS_AS_ONE, np.tile(origin, _ROWS_AS_ONE)
        np.subtract(x[:first].reshape(-1, run.size), run, out=out[:first].reshape(-1, run.size), **options)
    np.subtract(x[first:], origin, out=out[first:], order="K" if out.flags.c_contiguous else "F", **options)
    return out


def sum_and_map(function: Callable[[slice], tuple[Any, Any]], m: int, n: int, width: int, at_least: int) -> Any:
    """The sum of the first results of `function` over tiles of the rows, and its second results joined. Each core
    takes a run of tiles. Threads wait for the GIL after each NumPy call, so they get longer tiles."""
    tile = platform.current().tile
    cores, numbers = (platform.cores(), 8 * tile) if m * n > 8 * tile else (1, 2 * tile)
    each = -(-m // (cores * max(min(numbers // (n + width // 2), _MOST_ROWS), 2 * at_least)))
    spans = list(itertools.starmap(slice, itertools.pairwise(np.linspace(0, m, cores * each + 1).astype(int).tolist())))
    runs = [spans[start : start + each] for start in range(0, len(spans), each)]
    return scan.joined(in_threads(lambda run: scan.joined(map(function, run)), runs, with_numpy=True))
