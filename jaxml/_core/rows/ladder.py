"""The sizes that concrete arrays are padded to. A program is compiled for each size, so there are few."""

from typing import Any

import numpy as np

from jaxml._core.backend import platform
from jaxml._core.backend.namespace import aligned, xp
from jaxml._core.backend.platform import power_of_four, power_of_two


def round_up(count: int, coarse_below: int = 2**12) -> int:
    """The next size: a power of 4 while padding costs little, and past that at most an eighth more than `count`."""
    if count <= coarse_below:
        return power_of_four(max(count, 64))
    return round_count(count, 1)


def for_reuse(count: int, work: int, coarse_below: int = 2**12) -> int:
    """`round_up`, for an array that a `kernel` of this `work` takes on the host. Any other program is for one shape."""
    return round_up(count, coarse_below) if xp.on_host and platform.repays_compiling(work) else count


def round_count(count: int, step: int) -> int:
    """The next number of clusters or components: a multiple of `step`, and of about an eighth of `count`."""
    return count + -count % max(power_of_two(count) // 8, step)


def padded(array: Any, length: int, mode: Any = "constant", axis: int = 0) -> Any:
    """`array` with `length` entries along `axis`. The new ones are zeros or, with `"edge"`, copies of the last."""
    widths = [(0, 0)] * array.ndim
    widths[axis] = 0, length - array.shape[axis]
    return xp.pad(array, widths, mode) if widths[axis][1] else array


def page_rows(m: int, width: int) -> int:
    """How many of `m` rows a Python loop passes to one compiled call. Only short tables have sizes of their own."""
    return min(power_of_four(max(m, 64)), power_of_two(min(max(platform.current().page // width, 16), 2**17)))


def page_of(column: Any, start: int, count: int, filled: int, size: int, fill: Any = None) -> np.ndarray:
    """`count` rows from `start` in an array of `size`. The next, up to `filled`, are `fill` or copies of the last."""
    rows = column[start : start + count]
    if count == size:
        return rows
    page = aligned((size, *rows.shape[1:]), rows.dtype)
    page[:count], page[count:filled] = rows, rows[-1] if fill is None else fill
    return page
