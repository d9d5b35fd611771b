"""Sharing the CPU's cores among NumPy, XLA and the pieces of one pass."""

import concurrent.futures
import contextlib
import functools
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from jaxml._core.backend import platform
from jaxml._core.backend.namespace import on_host, standard_modes, xp

T = TypeVar("T")


def in_threads(function: Callable[[Any], T], items: list[Any], with_numpy: bool = False) -> list[T]:
    """`function` of each item, on several cores at once. XLA shares out only the largest kernels of one call.
    `with_numpy` runs it inside `on_host`, and with one BLAS thread."""
    if with_numpy and len(items) == 1:
        with on_host():
            return [function(items[0])]
    x64, device, todo, results = jax.enable_x64.value, jax.default_device.value, enumerate(items), list(items)

    def work() -> None:
        with jax.enable_x64(x64), jax.default_device(device), standard_modes():  # the settings of the caller's thread
            for place, item in todo:
                with on_host(with_numpy or xp.on_host):
                    results[place] = jax.tree.map(np.asarray, function(item))

    with without_blas_threads(with_numpy):
        helpers = []
        with contextlib.suppress(RuntimeError):  # once the main thread has ended, a pool takes no more work
            for _ in range(min(platform.cores(), len(items)) - 1):
                helpers.append(_helpers(os.getpid()).submit(work))
        try:
            work()
        finally:
            # A helper that has not begun has no items left. In a nested call it would wait for this very thread.
            for helper in helpers:
                if not helper.cancel():
                    helper.result()
    return results


@functools.cache
def _helpers(process: int) -> concurrent.futures.Executor:
    """Starting a thread takes as long as a short pass. A forked process needs its own."""
    return concurrent.futures.ThreadPoolExecutor(max(platform.cores() - 1, 1))


class _WithoutBlasThreads(contextlib.AbstractContextManager[None]):
    """Around work that uses `in_threads` between NumPy products. After a product, BLAS's threads spin for a while, and
    would take those cores. The limit is the whole process's, so it lasts until the last such work has ended."""

    def __init__(self) -> None:
        self.lock, self.users = threading.Lock(), 0
        self.controller: Any = None

    def __enter__(self) -> None:
        import threadpoolctl

        # Once glibc has freed a block this large it keeps smaller ones, so NumPy's temporaries cause no page faults.
        np.empty(30 * 2**20, np.uint8)
        with self.lock:
            self.controller = self.controller or threadpoolctl.ThreadpoolController()
            self.users += 1
            if self.users == 1:
                self.limit = self.controller.limit(limits=1, user_api="blas")

    def __exit__(self, *error: Any) -> None:
        with self.lock:
            self.users -= 1
            if self.users == 0:
                self.limit.restore_original_limits()


_ONE_BLAS_THREAD = _WithoutBlasThreads()


def without_blas_threads(wanted: bool = True) -> contextlib.AbstractContextManager[None]:
    return _ONE_BLAS_THREAD if wanted else contextlib.nullcontext()
