"""Everything that depends on the machine: block sizes, layouts and the memory limit."""

import contextlib
import functools
import math
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
from jax import lax

from jaxml._core.backend import compat

T = TypeVar("T")

MOST_COUNTED = 2 * 10**9  # what 32-bit indices reach, with room for padding


class Platform(NamedTuple):
    """What suits a kind of device.

    Attributes:
        block: the numbers in a block of rows, with what is computed from them.
        most_rows: in a block.
        page: the numbers that a stream reads at a time, and that a Python loop passes to one compiled call.
        lanes: the bytes that the folds or resamples which run at once may hold.
        cache: the numbers that stay in the second-level cache from one of NumPy's operations to the next.
        many_ratings: from which the tables of factors seldom stay in any cache.
        small: the numbers in the largest array that NumPy takes in a concrete call, whatever the device.
        compile_work: the numbers that NumPy computes one by one in the time that XLA takes to compile a pass.
        shares_memory: whether the device can read a NumPy array in place.
        has_caches: whether it pays to take lanes, classes and tiles in turn, so that each stays in a cache.
        batches_lapack: whether factorisations may run side by side.
    """

    block: int
    most_rows: int
    page: int
    lanes: int
    cache: int
    many_ratings: int
    small: int
    compile_work: int
    shares_memory: bool
    has_caches: bool
    batches_lapack: bool


# On a CPU a block should stay in the second-level cache between its two uses. An accelerator wants few, large
# launches instead.
CPU = Platform(
    block=2**19,
    most_rows=8192,
    page=2**21,
    lanes=2**30,
    cache=2**17,
    many_ratings=2**22,
    small=2**18,
    compile_work=2**26,
    shares_memory=True,
    has_caches=True,
    batches_lapack=False,
)
ACCELERATOR = Platform(
    block=2**26,
    most_rows=2**18,
    page=2**24,
    lanes=2**32,
    cache=2**17,
    many_ratings=2**22,
    small=2**18,
    compile_work=2**26,
    shares_memory=False,
    has_caches=False,
    batches_lapack=True,
)


def device() -> Any:
    """Where a call runs: JAX's default device, which `on_device_of` sets."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.local_devices(backend=chosen)[0] if chosen is None or isinstance(chosen, str) else chosen


def on_device_of(*arrays: Any) -> contextlib.AbstractContextManager[Any]:
    """Make the device of `arrays` the default one. On a host with a GPU, they may well be on its CPU."""
    for array in arrays:
        if isinstance(array, jax.Array) and not isinstance(array, compat.Tracer) and array.committed:
            own: Any = array.sharding.addressable_devices
            if own and device() not in own:
                return jax.default_device(min(own, key=lambda each: each.id))
    return contextlib.nullcontext()


def is_committed(array: Any) -> bool:
    """Whether it is a concrete array that the user has put on one device."""
    is_concrete = isinstance(array, jax.Array) and not isinstance(array, compat.Tracer)
    return is_concrete and array.committed and not isinstance(array.sharding, jax.sharding.NamedSharding)


def to_call_device(tree: Any) -> Any:
    """`tree`, with any array that is committed to another device moved to that of the call."""

    def moved(leaf: Any) -> Any:
        is_elsewhere = is_committed(leaf) and device() not in leaf.devices()
        return jax.device_put(leaf, device()) if is_elsewhere else leaf

    return jax.tree.map(moved, tree, is_leaf=lambda node: isinstance(node, list | dict | Iterator))


def is_cpu(own: Any) -> bool:
    return own.platform == "cpu"


def current() -> Platform:
    return CPU if is_cpu(device()) else ACCELERATOR


def has_bfloat16() -> bool:
    """Whether the device multiplies in bfloat16 with instructions of its own, at twice the rate of float32 or more."""
    if is_cpu(device()):
        return _cpu_has_bfloat16()
    return device().platform == "tpu" or not getattr(device(), "compute_capability", "7").startswith(("5", "6", "7"))


@functools.cache
def _cpu_has_bfloat16() -> bool:
    return sys.platform == "linux" and "avx512_bf16" in Path("/proc/cpuinfo").read_text()


def per_platform(function: Callable[[], T]) -> T:
    """`function()`, with the constants of the device that it is compiled for. Under `jit` that is not yet known, and on
    a host with an accelerator it may be the CPU. So there it is traced for both, and XLA gets only one."""
    if is_cpu(device()) or jax.default_device.value is not None or not compat.is_staging():
        return function()

    def on(chosen: Any) -> T:
        with jax.default_device(chosen):
            return function()

    return lax.platform_dependent(cpu=lambda: on(jax.local_devices(backend="cpu")[0]), default=lambda: on(device()))


def power_of_two(count: int) -> int:
    """The largest that is at most `count`, or 1."""
    return 1 << max(count.bit_length() - 1, 0)


def power_of_four(count: int) -> int:
    """The smallest that is at least `count`."""
    return 4 ** -(-(count - 1).bit_length() // 2)


def repays_compiling(numbers: int) -> bool:
    """Whether work that computes so many `numbers` one by one, over the whole call, ends sooner compiled than in NumPy.
    This is the one estimate that decides what a concrete call on a CPU compiles."""
    return numbers > current().compile_work


def block_rows(width: int) -> int:
    """How many rows to take at a time, when each needs `width` numbers of working memory."""
    return min(max(current().block // width, 16), current().most_rows)


def _memory_limit() -> float:
    """The bytes that the device has or, under a cap on the process, that are left."""
    if not is_cpu(device()):
        return (device().memory_stats() or {}).get("bytes_limit", math.inf)
    if sys.platform == "win32":
        return math.inf
    import resource

    limit = _machine_memory()
    for cap, field in (resource.RLIMIT_AS, 0), (resource.RLIMIT_DATA, 5):
        if (most := resource.getrlimit(cap)[0]) != resource.RLIM_INFINITY and sys.platform == "linux":
            limit = min(limit, most - int(Path("/proc/self/statm").read_text().split()[field]) * resource.getpagesize())
    return limit


@functools.cache
def _machine_memory() -> int:
    """A container's limit, if it has one."""
    files = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")
    caps = [int(cap) for file in files if os.access(file, os.R_OK) and (cap := file.read_text().strip()).isdigit()]
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *caps])


def require_memory(size: float, job: str, cure: str) -> None:
    """Refuse a job of `size` bytes that the device cannot hold."""
    limit = _memory_limit()
    if size > limit:
        needs = f"{job} needs about {min(size, 1e30) / 1e9:,.1f} GB of memory"
        raise ValueError(f"{needs}, and the device has {limit / 1e9:,.1f} GB for it. {cure}")


def require_countable(count: int, what: str, cure: str) -> None:
    if count > MOST_COUNTED:
        raise ValueError(f"There are {count:,} {what}, and the limit is {MOST_COUNTED:,}. {cure}")
