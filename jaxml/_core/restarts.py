"""One method from many starts at once, which share each pass over the rows."""

from typing import Any, Protocol

import jax
import numpy as np
from jax import Array

from jaxml._core.backend.control import pytree, vmap, vmap_where
from jaxml._core.backend.namespace import xp
from jaxml._core.info import Info
from jaxml._core.solve.driver import Budget, Iterate, StepContext, held, is_wanted, solve
from jaxml._core.solve.status import Status, first_status


class Restartable(Protocol):
    """A method whose step is cut at the row sum, so that many starts can share each pass over the rows."""

    def start(self, first: Any) -> tuple[Any, Any]:
        """The first `params` and `state`."""

    def stats(self, states: Any, last: Any, live: Array) -> Any:
        """What a pass over the rows finds for a batch of states, of which those that are `live` are needed."""

    def first_stats(self, states: Any) -> Any:
        """`None`, unless `stats` builds on its `last` result. Then what stands in for that at first."""

    def update(self, at: Iterate, stats: Any, context: StepContext) -> Iterate:
        """The step of one start."""


@pytree
class BestOf:
    """`method` from each of a batch of `starts`, all at once. It runs until all have stopped, and ends as the best of
    them did. Its `params` are the batch of iterates."""

    method: Restartable
    starts: Any

    def start(self) -> tuple[Any, Any]:
        params, state = vmap(self.method.start)(self.starts)
        first = jax.tree.leaves(self.starts)[0]
        each = Iterate(params, xp.full(len(first), np.inf, first.dtype), xp.full(len(first), first_status()), None)
        return each, (state, self.method.first_stats(state))

    def step(self, at: Iterate, context: StepContext) -> Iterate:
        def update(old: Iterate, stats: Any, live: Array) -> Iterate:
            return held(live, self.method.update(old, stats, context._replace(live=live)), old)

        (states, last), live = at.state, context.live & is_wanted(at.params.status, context.tol)
        each, stats = at.params._replace(state=states), self.method.stats(states, last, live)
        each = vmap_where(live, update, each, stats, live, otherwise=each)
        more = xp.any(each.status == Status.MAX_STEPS.value) & (context.now < context.max_steps)
        status = first_status((more, Status.MAX_STEPS), otherwise=each.status[xp.argmin(each.cost)])
        return Iterate(
            each._replace(state=None), xp.min(each.cost), status, (each.state, None if last is None else stats)
        )


def best_of(method: Restartable, starts: Any, budget: Budget, progress: bool | None) -> tuple[Iterate, Info]:
    """Run `method` from each of `starts`. Returns where each ended, and the outcome of the best."""
    return solve(BestOf(method, starts), budget, progress)
