"""The sizes that concrete arrays are padded to. A program is compiled for each size, so there are few."""

from jaxml._core import hardware


def power_of_two(count: int) -> int:
    """The largest that is at most `count`, or 1."""
    return 1 << max(count.bit_length() - 1, 0)


def power_of_four(count: int) -> int:
    """The smallest that is at least `count`."""
    return 4 ** -(-(count - 1).bit_length() // 2)


def round_up(count: int, coarse_below: int = 2**12) -> int:
    """The next size: a power of 4 while padding costs little, and past that at most an eighth more than `count`."""
    if count <= coarse_below:
        return power_of_four(max(count, 64))
    return count + -count % max(power_of_two(count) // 8, 1)


def page_rows(width: int) -> int:
    """The rows of a longer table that one call takes."""
    platform = hardware.platform()
    return power_of_two(max(min(platform.call // width, 8 * platform.most_rows), 16))


def tile_rows(m: int, width: int, at_least: int) -> int:
    """The rows of a page that a compiled loop takes at a time."""
    rows = power_of_two(max(hardware.platform().tile // width, at_least, 16))
    return min(rows, power_of_four(max(m, 64)))
