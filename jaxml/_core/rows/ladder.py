"""The sizes that concrete arrays are padded to. A program is compiled for each size, so there are few."""

from typing import Any

from jaxml._core.backend import platform
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.platform import power_of_four, power_of_two


def round_up(count: int, coarse_below: int = 2**12) -> int:
    """The next size: a power of 4 while padding costs little, and past that at most an eighth more than `count`."""
    if count <= coarse_below:
        return power_of_four(max(count, 64))
    return count + -count % max(power_of_two(count) // 8, 1)


def round_count(count: int, step: int) -> int:
    """The next number of clusters or components: a multiple of `step`, and of about an eighth of `count`."""
    return count + -count % max(power_of_two(count) // 8, step)


def padded(array: Any, length: int, mode: Any = "constant", axis: int = 0) -> Any:
    """`array` with `length` entries along `axis`. The new ones are zeros or, with `"edge"`, copies of the last."""
    widths = [(0, 0)] * array.ndim
    widths[axis] = 0, length - array.shape[axis]
    return xp.pad(array, widths, mode) if widths[axis][1] else array


def page_rows(width: int) -> int:
    """The rows of a longer table that one call takes."""
    device = platform.current()
    return power_of_two(max(min(device.call // width, 8 * device.most_rows), 16))


def tile_rows(m: int, width: int, at_least: int) -> int:
    """The rows of a page that a compiled loop takes at a time."""
    rows = power_of_two(max(platform.current().tile // width, at_least, 16))
    return min(rows, power_of_four(max(m, 64)))
