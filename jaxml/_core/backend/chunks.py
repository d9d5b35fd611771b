"""Running the solver's loop for half a second at a time, so that Python can draw a progress bar and raise
KeyboardInterrupt. Under `jit` it runs to its end."""

import contextlib
import math
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jaxml._core.backend import compat, loops, platform
from jaxml._core.backend.namespace import is_traced, xp

T = TypeVar("T")
FOREVER = 2**31 - 2
_CHUNK_SECONDS = 0.5
_QUIET_SECONDS = 2.0


class Loop(NamedTuple):
    """Compiled forms of `driver.start` and `driver.advance`, and the `uncompiled` ones that the host runs."""

    start: Callable[..., Any]
    advance: Callable[..., Any]
    uncompiled: Any = None


def run_in_chunks(loop: Loop, method: Any, budget: Any, progress: bool | None) -> tuple[Any, Any]:
    """The last state of the loop, and its `Info`."""
    loop = loop.uncompiled if xp.on_host else loop
    if not xp.on_host and compat.is_staging():
        return platform.per_platform(lambda: loop.advance(method, budget, loop.start(method, budget), None)[:2])
    run = loop.start(method, budget)
    # Processes that work together must stop at the same steps, whatever their clocks say.
    is_shared = not xp.on_host and any(
        isinstance(leaf, jax.Array) and not is_traced(leaf) and not leaf.is_fully_addressable
        for leaf in jax.tree.leaves(method)
    )
    until, chunk, more = 0, 1, True
    with contextlib.closing(_Bar(progress, "step")) as bar:
        while more:
            before, until = time.perf_counter(), until + chunk
            run, info, live = loop.advance(method, budget, run, np.int32(min(until, FOREVER)))
            more, seconds = bool(live), time.perf_counter() - before
            if not is_traced(info, budget) and not budget.is_quiet:
                bar.update(info.steps, budget.max_steps, more, info.cost)
            chunk = min(2 * chunk, 16) if is_shared else int(min(max(chunk * _CHUNK_SECONDS / seconds, 1), 64 * chunk))
    return run, info


def in_parts(function: Callable[[Any, Any], tuple[Any, T]], carry: Any, count: int, progress: bool | None) -> T:
    """The results of a `scan` of whole fits, numbered up to `count`. Outside `jit` the loop is Python's, and draws one
    bar for all. Inside, an accelerator runs fits that need no `carry` at once."""
    places = np.arange(count, dtype=np.int32)
    if not xp.on_host and compat.is_staging():
        if carry is None and not platform.current().has_caches:
            return jax.vmap(lambda place: function(None, place)[1])(places)
        return loops.scan(function, carry, places)[1]
    results = []
    with contextlib.closing(_Bar(progress, "codebook")) as bar:
        for place in places:
            carry, result = function(carry, place)
            results.append(result)
            bar.update(place + 1, count, bool(place + 1 < count))
    return jax.tree.map(lambda *parts: xp.stack(parts), *results)


class _Bar:
    """A progress bar, which appears if it is asked for, or once a fit that someone is watching has run for a while."""

    def __init__(self, wanted: bool | None, unit: str) -> None:
        self.wanted, self.unit, self.began = wanted, unit, math.nan
        self.bar: Any = None

    def update(self, done: Any, total: Any, more: bool, cost: Any = None) -> None:
        if math.isnan(self.began):  # the first steps compile, which is no sign of a long fit
            self.began = time.perf_counter()
        watched = self.wanted is None and more and _watched(time.perf_counter() - self.began)
        if not (self.bar is not None or self.wanted or watched):
            return
        if self.bar is None:
            from tqdm.auto import tqdm

            self.bar = tqdm(total=int(total), unit=self.unit)
        if cost is not None:
            self.bar.set_postfix(cost=f"{float(cost):.6g}", refresh=False)
        self.bar.update(int(done) - self.bar.n)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


def _watched(seconds: float) -> bool:
    return seconds >= _QUIET_SECONDS and ("ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty()))
