"""Any optax optimizer, run on a model's own cost."""

import weakref
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxml._core.host import Programs
from jaxml._core.math.linalg import add_scaled, inner
from jaxml._core.solve import driver
from jaxml._core.solve.driver import Budget, Iterate, StepContext
from jaxml._core.solve.status import Info, Status, first_status
from jaxml._core.tracing import pytree, refuse_gradient, select, static, when, zeros_from

_NO_GRADIENT = (
    "A fit has no gradient in the settings of its optimizer: gradients are those of the solution, not of the "
    "path to it. Wrap the setting in jax.lax.stop_gradient."
)


class Objective(Protocol):
    """A cost with a test of optimality, as a pytree that holds its data."""

    def cost(self, params: Any) -> Array: ...

    def inspect(self, params: Any) -> tuple[Any, Any]:
        """`params`, repaired where no gradient can do it, and its curvature: the costly part of the test, which is
        reused for many steps and renewed before it is believed."""

    def error(self, curvature: Any, params: Any, cost: Array, grad: Any) -> Array:
        """The squared relative distance from the optimum, to compare with `tol²`."""


def check_optimizer(optimizer: Any) -> None:
    if optimizer is not None and not isinstance(optimizer, optax.GradientTransformation):
        raise TypeError(f"optimizer must be an optax optimizer, such as optax.adam(1e-2), not {optimizer!r}.")


def descend(objective: Objective, init: Any, optimizer: Any, budget: Budget, progress: bool | None) -> tuple[Any, Info]:
    return driver.solve(_Job(objective, init, False), budget, progress, _loop(optimizer))


def descend_from_each(
    objective: Objective, inits: Any, optimizer: Any, budget: Budget, progress: bool | None
) -> tuple[Any, Info]:
    """Descend from a batch of starts at once. Returns where each ended, and the outcome of the best."""
    each, info = driver.solve(_Job(objective, inits, True), budget, progress, _loop(optimizer))
    return each.params, info


@pytree
class _Job:
    objective: Objective
    init: Any
    batched: bool = static()


class _Descent:
    def __init__(self, objective: Objective, init: Any, optimizer: Any) -> None:
        self.objective, self.init = objective, init
        self.optimizer = optax.with_extra_args_support(optimizer)

    def start(self) -> tuple[Any, Any]:
        grad = jax.tree.map(jnp.zeros_like, self.init)
        state = refuse_gradient(self.optimizer.init(self.init), _NO_GRADIENT)
        # Some optimizers change the dtypes in their state at the first update, which a loop cannot.
        cost = jnp.zeros((), jax.tree.leaves(grad)[0].dtype)
        _, later = jax.eval_shape(self._update, self.init, cost, grad, state)
        state = jax.tree.map(lambda a, b: jnp.asarray(a, b.dtype), state, later)
        return self.init, (grad, state, zeros_from(self.objective.inspect, self.init)[1])

    def _update(self, params: Any, cost: Array, grad: Any, state: Any) -> tuple[Any, Any]:
        extras = {"value": cost, "grad": grad, "value_fn": self.objective.cost}
        updates, state = self.optimizer.update(grad, state, params, **extras)
        return optax.apply_updates(params, refuse_gradient(updates, _NO_GRADIENT)), state

    def step(self, at: Iterate, context: StepContext) -> Iterate:
        objective, (grad, state, curvature), index = self.objective, at.state, context.now
        params, state = lax.cond(
            index > 0, lambda: self._update(at.params, at.cost, grad, state), lambda: (at.params, state)
        )
        cost, grad = jax.value_and_grad(objective.cost)(params)

        def met(curvature: Any) -> Array:
            return objective.error(curvature, params, cost, grad) <= context.tol**2

        power_of_two = index & (index - 1) == 0
        renew = context.live & (power_of_two | met(curvature))
        repaired, curvature = when(renew, lambda: objective.inspect(params), (params, curvature))
        difference = add_scaled(repaired, -1, params)
        converged = met(curvature) & (inner(difference, difference) == 0)
        diverged = ~jnp.isfinite(cost) & (index > 0)
        status = first_status((diverged, Status.DIVERGED), (converged, Status.CONVERGED))
        params, cost = select(diverged, (at.params, at.cost), (repaired, cost))
        return Iterate(params, cost, status, (grad, state, curvature))


class _Descents(NamedTuple):
    """`_Descent` from many starts. An optimizer may evaluate the cost itself, so its step is not cut at the row sum."""

    objective: Objective
    optimizer: Any
    rows: Any = None

    def start(self, first: Any) -> tuple[Any, Any]:
        return _Descent(self.objective, first, self.optimizer).start()

    def stats(self, states: Any) -> None:
        return None

    def update(self, at: Iterate, stats: None, context: StepContext) -> Iterate:
        return _Descent(self.objective, None, self.optimizer).step(at, context)


_CACHE: weakref.WeakKeyDictionary[Any, tuple[Any, driver.Loop]] = weakref.WeakKeyDictionary()


def _loop(optimizer: Any) -> driver.Loop:
    """The compiled loop for one optimizer, kept exactly as long as the optimizer is.

    An optimizer is a pair of closures that may hold tracers. As a static argument it would leak them, and fill
    JAX's cache with programs that can never be used again.
    """
    init, update, kind = optimizer.init, optimizer.update, type(optimizer)
    if update in _CACHE and _CACHE[update][0]() is init:
        return _CACHE[update][1]
    references = weakref.ref(init), weakref.ref(update)

    def method(job: _Job) -> driver.Method:
        optimizer = kind(*(reference() for reference in references))
        if job.batched:
            return driver.BestOf(_Descents(job.objective, optimizer), job.init)
        return _Descent(job.objective, job.init, optimizer)

    programs = driver.compile_loop(method, Programs().jit)
    _CACHE[update] = references[0], programs
    return programs
