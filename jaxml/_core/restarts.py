"""One method from many starts at once, which share each pass over the rows."""

from collections.abc import Callable
from typing import Any, Protocol

import jax
import numpy as np
from jax import Array

from jaxml._core.backend.control import pytree, stacked, unstacked, vmap
from jaxml._core.backend.namespace import xp
from jaxml._core.info import Info
from jaxml._core.solve.driver import Budget, Iterate, StepContext, held, is_wanted, solve
from jaxml._core.solve.status import Status, first_status


class Restartable(Protocol):
    """A method whose step is cut at the row sum, so that many starts can share each pass over the rows."""

    @property
    def is_compiled(self) -> bool:
        """Whether `stats` is compiled for the number of states, also on the host."""

    def start(self, first: Any) -> tuple[Any, Any]:
        """The first `params` and `state`."""

    def stats(self, states: Any) -> Any:
        """Sums over the rows, for a batch of states."""

    def update(self, at: Iterate, stats: Any, context: StepContext) -> Iterate:
        """The step of one start."""


@pytree
class BestOf:
    """`method` from each of a batch of `starts`, all at once. It runs until all have stopped, and ends as the best of
    them did. Its `params` are the batch of iterates or, on the host, a list of them."""

    method: Restartable
    starts: Any

    def start(self) -> tuple[Any, Any]:
        params, state = vmap(self.method.start)(self.starts)
        first = jax.tree.leaves(self.starts)[0]
        each = Iterate(params, xp.full(len(first), np.inf, first.dtype), xp.full(len(first), first_status()), state)
        return (unstacked(each), None) if xp.on_host else (each._replace(state=None), state)

    def step(self, at: Iterate, context: StepContext) -> Iterate:
        def update(old: Iterate, stats: Any) -> Iterate:
            live = context.live & is_wanted(old.status, context.tol)
            return held(live, self.method.update(old, stats, context._replace(live=live)), old)

        params: Any
        costs: Any
        codes: Any
        if xp.on_host:
            params, state = self._on_host(at.params, update, context.tol), None
            costs, codes = np.array([lane.cost for lane in params]), np.array([lane.status for lane in params])
        else:
            each = jax.vmap(update)(at.params._replace(state=at.state), self.method.stats(at.state))
            params, state, costs, codes = each._replace(state=None), each.state, each.cost, each.status
        more = xp.any(codes == Status.MAX_STEPS.value) & (context.now < context.max_steps)
        status = first_status((more, Status.MAX_STEPS), otherwise=codes[xp.argmin(costs)])
        return Iterate(params, xp.min(costs), status, state)

    def _on_host(self, lanes: list[Iterate], update: Callable[[Iterate, Any], Iterate], tol: Array) -> list[Iterate]:
        """NumPy skips the starts that have stopped. A compiled pass takes them all, so that it keeps its shape."""
        running = [i for i, lane in enumerate(lanes) if is_wanted(lane.status, tol)]
        asked = range(len(lanes)) if self.method.is_compiled else running
        stats = dict(zip(asked, unstacked(self.method.stats(stacked([lanes[i].state for i in asked]))), strict=True))
        return [update(lane, stats[i]) if i in running else lane for i, lane in enumerate(lanes)]


def best_of(method: Restartable, starts: Any, budget: Budget, progress: bool | None) -> tuple[Iterate, Info]:
    """Run `method` from each of `starts`. Returns where each ended, and the outcome of the best."""
    each, info = solve(BestOf(method, starts), budget, progress)
    return stacked(each) if xp.on_host else each, info
