"""Everything that depends on the machine: block sizes and the memory limit."""

import math
import os

import jax

# On a CPU a block should stay in the second-level cache between its two uses. An accelerator wants few, large
# launches instead.
_CPU_BLOCK = 2**19
_ACCELERATOR_BLOCK = 2**26


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def block_rows(width: int) -> int:
    """How many rows to take at a time, when each needs `width` numbers of working memory."""
    if on_cpu():
        return min(max(_CPU_BLOCK // width, 16), 8192)
    return min(max(_ACCELERATOR_BLOCK // width, 16), 2**18)


def _memory_limit() -> float:
    if not on_cpu():
        return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", math.inf)
    if hasattr(os, "sysconf"):
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return math.inf


def require_memory(size: float, job: str, cure: str) -> None:
    """Refuse a job of `size` bytes that the device cannot hold."""
    limit = _memory_limit()
    if size > limit:
        raise ValueError(
            f"{job} needs about {size / 1e9:,.1f} GB of memory, and the device has {limit / 1e9:,.1f} GB. {cure}"
        )
