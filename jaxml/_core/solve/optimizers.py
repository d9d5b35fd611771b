"""Any optax optimizer, run on a model's own cost: on all the rows or on minibatches, and perhaps unrolled."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from typing_extensions import TypeAliasType

from jaxml._core.backend.chunks import Loop
from jaxml._core.backend.control import at_index, pytree, static
from jaxml._core.backend.programs import Programs
from jaxml._core.info import Info
from jaxml._core.inputs.closures import fingerprint
from jaxml._core.restarts import BestOf
from jaxml._core.rows.batches import Batches
from jaxml._core.rows.rows import Rows
from jaxml._core.solve import driver
from jaxml._core.solve.descent import FullBatch, Minibatch, Objective, Optax, Restarts, unrolled
from jaxml._core.solve.driver import Budget

Optimizer = TypeAliasType("Optimizer", optax.GradientTransformation)  # `help` would print optax's private module


class Descent(NamedTuple):
    """The checked keywords `optimizer`, `batch_size`, `key` and `unroll` of a fit.

    Attributes:
        optimizer: `None` if the objective has a rule of its own for a minibatch.
        batches: without their rows, or `None` for all the rows at each step.
        unrolled_steps: `None` unless gradients go through the steps.
    """

    optimizer: Any
    batches: Batches | None
    unrolled_steps: int | None

    @property
    def unrolls(self) -> bool:
        return self.unrolled_steps is not None


def descend(
    objective: Objective, rows: Rows, init: Any, descent: Descent, budget: Budget, progress: bool | None
) -> tuple[Any, Info]:
    """Minimise the `objective` of `rows`. The results have gradients only if `descent.unrolls`."""
    job, programs = _job(objective, rows, init, descent, False), _programs(descent.optimizer, init)
    if descent.unrolls:
        return programs.unrolled(job, budget)
    return driver.solve(job, budget, progress, programs.loop)


def descend_from_each(
    objective: Objective, rows: Rows, inits: Any, descent: Descent, budget: Budget, progress: bool | None
) -> tuple[Any, Info]:
    """Descend from a batch of starts at once. Returns where each ended, and the outcome of the best."""
    job, programs = _job(objective, rows, inits, descent, True), _programs(descent.optimizer, inits, 1)
    if descent.unrolls:
        return programs.unrolled(job, budget)
    each, info = driver.solve(job, budget, progress, programs.loop)
    return each.params, info


@pytree
class _Job:
    objective: Objective
    batches: Batches | None
    init: Any
    has_restarts: bool = static()
    unrolled_steps: int | None = static()


def _job(objective: Objective, rows: Rows, init: Any, descent: Descent, has_restarts: bool) -> _Job:
    own = descent.batches
    batches = own and Batches(rows, own.count, own.key, own.size, own.entries)
    return _Job(objective, batches, init, has_restarts, descent.unrolled_steps)


class _Programs(NamedTuple):
    loop: Loop
    unrolled: Callable[[_Job, Budget], tuple[Any, Info]]


def _compile(rule_for: Callable[[Any], Any]) -> _Programs:
    """`rule_for(objective)` gives the rule of a step."""

    def method(job: _Job) -> driver.Method:
        def of_start(init: Any) -> driver.Method:
            given = job.objective, rule_for(job.objective), init
            return FullBatch(*given) if job.batches is None else Minibatch(*given, job.batches)

        return BestOf(Restarts(of_start), job.init) if job.has_restarts else of_start(job.init)

    def unroll(job: _Job, budget: Budget) -> tuple[Any, Info]:
        def of_start(init: Any) -> tuple[Any, Info]:
            return unrolled(job.objective, rule_for(job.objective), init, job.batches, job.unrolled_steps or 0, budget)

        if not job.has_restarts:
            return of_start(job.init)
        ends, infos = jax.vmap(of_start)(job.init)
        return ends, at_index(infos, infos.cost.argmin())

    programs = Programs()
    return _Programs(driver.compile_loop(method, programs.jit), programs.jit(unroll))


_OWN_RULE = _compile(lambda objective: objective)
_CACHE: weakref.WeakKeyDictionary[Any, tuple[Any, Any, _Programs]] = weakref.WeakKeyDictionary()


def _programs(optimizer: Any, init: Any, batch_axes: int = 0) -> _Programs:
    """The compiled loops for one optimizer, kept exactly as long as the optimizer is, or until it computes otherwise.

    An optimizer is a pair of closures that may hold tracers. As a static argument it would leak them, and fill
    JAX's cache with programs that can never be used again.
    """
    if optimizer is None:
        return _OWN_RULE
    is_pair = isinstance(optimizer, tuple)  # else an object with the two methods, as `optax.MultiSteps` is
    key, beside = (optimizer.update, optimizer.init) if is_pair else (optimizer, optimizer)
    weak: Any = weakref.ref(key), weakref.ref(beside)
    has_extras = not is_pair or isinstance(optimizer, optax.GradientTransformationExtraArgs)

    def rule(objective: Any) -> Optax:
        key, beside = weak[0](), weak[1]()
        return Optax(beside, key, has_extras) if is_pair else Optax(key.init, key.update, has_extras)

    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[batch_axes:], a.dtype), init)
    computes = _fingerprint(rule(None), shapes)
    if key not in _CACHE or _CACHE[key][0]() is not beside:
        _CACHE[key] = weak[1], {}, _compile(rule)
    _, known, programs = _CACHE[key]
    if known.setdefault(form := (jax.tree.structure(shapes), *jax.tree.leaves(shapes)), computes) != computes:
        _CACHE[key] = weak[1], {form: computes}, (programs := _compile(rule))
    return programs


def _fingerprint(rule: Optax, shapes: Any) -> Any:
    """What a step computes. A schedule may read a variable, which may have changed since the last fit."""

    def cost(params: Any) -> Array:
        return sum(jnp.sum(leaf * leaf) for leaf in jax.tree.leaves(params))  # type: ignore[return-value]

    def step(params: Any) -> Any:
        return rule.apply(params, rule.first_state(params, cost), cost, cost(params), params)

    return fingerprint(jax.make_jaxpr(step)(shapes))
