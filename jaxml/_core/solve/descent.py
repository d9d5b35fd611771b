"""Methods that take gradient steps on an objective: on all its rows, on minibatches, and unrolled."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxml._core.backend import loops
from jaxml._core.backend.control import refuse_gradient, select, when, zeros_from
from jaxml._core.backend.linalg import add_scaled, inner
from jaxml._core.info import Info
from jaxml._core.rows.batches import Batches
from jaxml._core.rows.rows import Rows
from jaxml._core.solve.driver import Budget, Iterate, Method, StepContext, nan_if_invalid
from jaxml._core.solve.status import Status, first_status

_NO_GRADIENT = (
    "A fit has no gradient in the settings of its optimizer: gradients are those of the solution, not of the "
    "path to it. To differentiate the steps, pass unroll=True and tol=0. Else use jax.lax.stop_gradient."
)
_STEPS_PER_TEST = 16  # at least, since the test of a minibatch method is a pass over all the rows


class Objective(Protocol):
    """A cost with a test of optimality, as a pytree that holds its data. If it has bounds, its
    `project(params)` gives the nearest point within them."""

    def cost(self, params: Any) -> Array: ...

    def batch_cost(self, params: Any, batch: Rows) -> Array:
        """An unbiased estimate of `cost`, from one of `Batches`."""

    def inspect(self, params: Any) -> tuple[Any, Any]:
        """`params`, repaired where no gradient can do it, and its curvature: the costly part of the test, which is
        reused for many steps and renewed before it is believed."""

    def error(self, curvature: Any, params: Any, cost: Array, grad: Any) -> Array:
        """The squared relative distance from the optimum, to compare with `tol²`."""


class Optax(NamedTuple):
    """An optimizer as the rule of a step."""

    init: Callable[..., Any]
    update: Callable[..., Any]
    has_extras: bool

    def first_state(self, params: Any, function: Callable[[Any], Array]) -> Any:
        state = self.init(params)
        if isinstance(state, optax.LookaheadState):
            raise TypeError(
                "optax.lookahead needs two sets of parameters, and a fit has one. Pass its inner optimizer."
            )
        # Some optimizers change the dtypes in their state at the first update, which a loop cannot.
        cost = jnp.zeros((), jax.tree.leaves(params)[0].dtype)
        _, later = jax.eval_shape(lambda: self.apply(params, state, function, cost, params))
        return jax.tree.map(lambda a, b: a if a is b else jnp.asarray(a, b.dtype), state, later)

    def apply(self, params: Any, state: Any, function: Callable[[Any], Array], cost: Array, grad: Any) -> Any:
        """The next `params` and `state`. A line search or a Hessian estimate gets the cost as a `function`."""

        def value_fn(params: Any, obj_fn: Any = None) -> Array:  # a line search passes on the keywords it does not know
            return function(params)

        offered = {"value": cost, "grad": grad, "value_fn": value_fn, "obj_fn": function}
        named = inspect.signature(self.update).parameters
        takes_all = self.has_extras and any(each.kind is each.VAR_KEYWORD for each in named.values())
        extras = {name: value for name, value in offered.items() if takes_all or name in list(named)[3:]}
        updates, state = self.update(grad, state, params, **extras)
        return optax.apply_updates(params, updates), state

    def batch_step(self, objective: Objective, params: Any, state: Any, batch: Rows | None) -> tuple[Any, Any, Array]:
        """`apply` on `batch`, or on all the rows. It also gives the cost from before the step."""
        function = objective.cost if batch is None else functools.partial(objective.batch_cost, batch=batch)
        cost, grad = jax.value_and_grad(function)(params)
        params, state = self.apply(params, state, function, cost, grad)
        return _feasible(objective, params), state, cost


def _feasible(objective: Any, params: Any) -> Any:
    return objective.project(params) if hasattr(objective, "project") else params


def _tested(objective: Objective, params: Any, curvature: Any, is_stale: Array, context: StepContext) -> Iterate:
    """`params` with their cost and status. The state is their gradient and the curvature."""
    cost, grad = jax.value_and_grad(objective.cost)(params)

    def met(curvature: Any) -> Array:
        return objective.error(curvature, params, cost, grad) <= context.tol**2

    renew = context.live & (is_stale | met(curvature))
    repaired, curvature = when(renew, lambda: objective.inspect(params), (params, curvature))
    difference = add_scaled(repaired, -1, params)
    converged = met(curvature) & (inner(difference, difference) == 0)
    diverged = ~jnp.isfinite(cost) & (context.now > 0)
    status = first_status((diverged, Status.DIVERGED), (converged, Status.CONVERGED))
    return Iterate(repaired, cost, status, (grad, curvature))


def _is_power_of_two(count: Array) -> Array:
    return count & (count - 1) == 0


class FullBatch(NamedTuple):
    objective: Objective
    rule: Optax
    init: Any

    def start(self) -> tuple[Any, Any]:
        state = refuse_gradient(self.rule.first_state(self.init, self.objective.cost), _NO_GRADIENT)
        grad, curvature = jax.tree.map(jnp.zeros_like, self.init), zeros_from(self.objective.inspect, self.init)[1]
        return self.init, (grad, curvature, state)

    def step(self, at: Iterate, context: StepContext) -> Iterate:
        grad, curvature, state = at.state

        def moved() -> tuple[Any, Any]:
            return refuse_gradient(self.rule.apply(at.params, state, self.objective.cost, at.cost, grad), _NO_GRADIENT)

        params, later = loops.cond(context.now > 0, moved, lambda: (at.params, state))
        new = _tested(
            self.objective, _feasible(self.objective, params), curvature, _is_power_of_two(context.now), context
        )
        params, cost = select(new.status == Status.DIVERGED.value, at[:2], new[:2])
        return Iterate(params, cost, new.status, (*new.state, later))


class Minibatch(NamedTuple):
    """A step sees one batch, and its cost is that batch's estimate. All the rows are seen only to test for the optimum:
    at the first step, at the last and, unless `tol` is 0, after each epoch.

    `rule` is an `Optax`, or has its `first_state` and `batch_step`.
    """

    objective: Objective
    rule: Any
    init: Any
    batches: Batches

    def start(self) -> tuple[Any, Any]:
        state = refuse_gradient(self.rule.first_state(self.init, self.objective.cost), _NO_GRADIENT)
        last = self.init, zeros_from(self.objective.cost, self.init)
        return self.init, (state, self.batches.start(), zeros_from(self.objective.inspect, self.init)[1], last)

    def step(self, at: Iterate, context: StepContext) -> Iterate:
        (state, cursor, curvature, last), now = at.state, context.now

        def moved() -> tuple[Any, ...]:
            batch, following = self.batches.next(cursor, now - 1)
            return *refuse_gradient(
                self.rule.batch_step(self.objective, at.params, state, batch), _NO_GRADIENT
            ), following

        params, later, estimate, following = loops.cond(now > 0, moved, lambda: (at.params, state, at.cost, cursor))
        tests, rest = jnp.divmod(now, jnp.maximum(self.batches.per_epoch, _STEPS_PER_TEST))
        is_last = (now >= context.max_steps) | ~jnp.isfinite(estimate)
        is_due = (now == 0) | is_last | ((rest == 0) & (context.tol > 0))

        def tested() -> tuple[Any, ...]:
            new = _tested(self.objective, params, curvature, _is_power_of_two(tests), context)
            kept = select(new.status == Status.DIVERGED.value, last, new[:2])
            return *kept, new.status, new.state[1], kept

        untested = params, estimate, first_status(), curvature, last
        reached, cost, status, *tests_state = when(context.live & is_due, tested, untested)
        return Iterate(reached, cost, status, (later, following, *tests_state))


class Restarts(NamedTuple):
    """`method(start)` for `BestOf`. An optimizer may evaluate the cost itself, so its step is not cut at the
    row sum."""

    method: Callable[[Any], Method]

    def start(self, first: Any) -> tuple[Any, Any]:
        return self.method(first).start()

    def stats(self, *given: Any) -> None:
        return None

    def first_stats(self, states: Any) -> None:
        return None

    def update(self, at: Iterate, stats: None, context: StepContext) -> Iterate:
        return self.method(None).step(at, context)


def unrolled(
    objective: Objective, rule: Optax, init: Any, batches: Batches | None, steps: int, budget: Budget
) -> tuple[Any, Info]:
    """Take `steps` steps and no test, in a loop that can be differentiated."""

    def step(carry: tuple[Any, ...], index: Array) -> tuple[tuple[Any, ...], Array]:
        params, state, cursor, last = carry
        batch, cursor = (None, None) if batches is None else batches.next(cursor, index)
        moved, state, cost = rule.batch_step(objective, params, state, batch)
        return (moved, state, cursor, select(jnp.isfinite(cost), params, last)), cost

    carry = init, rule.first_state(init, objective.cost), batches and batches.start(), init
    (params, *_, last), costs = loops.scan(
        jax.checkpoint(step, prevent_cse=False), carry, np.arange(steps, dtype=np.int32)
    )
    costs = jnp.append(costs, objective.cost(params))
    diverged = ~jnp.isfinite(costs[-1])
    params, cost = when(diverged, lambda: (last, objective.cost(last)), (params, costs[-1]))
    status = first_status((~(jnp.isfinite(costs[0]) & budget.valid), Status.INVALID_INPUT), (diverged, Status.DIVERGED))
    info = Info(status, jnp.int32(steps), cost, None if budget.history is None else costs[1:])
    return nan_if_invalid(info, params), info
