"""The fit of a recommender."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxml._core import hardware
from jaxml._core.data import settings
from jaxml._core.data.calls import on_any_rows
from jaxml._core.data.shards import local
from jaxml._core.solve import driver
from jaxml._core.solve.implicit import at_minimum, with_gradient_of
from jaxml._core.solve.optimizers import check_optimizer, descend
from jaxml._core.status import Info
from jaxml._core.tracing import Scalar
from jaxml.cofi._als import Alternation
from jaxml.cofi._lists import grouped, in_chunks, on_each_device
from jaxml.cofi._model import CoFi, rated_from
from jaxml.cofi._objective import Offsets, Params, Problem, as_loss, as_params, as_problem
from jaxml.cofi._ratings import Ratings, refuse_shared_pairs

_TOLS = 1e-3, 1e-7


@on_any_rows
def fit(
    ratings: Ratings,
    rank: int,
    *,
    l2: Scalar = 10.0,
    bias: bool = True,
    implicit: bool = False,
    confidence: Scalar = 1.0,
    sample_weight: Any = None,
    key: Any = 0,
    optimizer: optax.GradientTransformation | None = None,
    init: Any = None,
    max_steps: Scalar = 2000,
    tol: Scalar | None = None,
    history: bool = False,
    progress: bool | None = None,
) -> CoFi:
    """Minimise `cost`, to a local optimum.

    Args:
        ratings: a `Ratings`, perhaps from `jaxml.shard`.
        rank: the number of factors.
        l2: λ. J is a sum, not a mean, so λ is in units of ratings.
        bias: add `Offsets` to the predictions. `False` minimises exactly J.
        implicit: take the ratings as counts of use, and fit 1 for each rated pair and 0 for every other, with no
            offsets. This is the mode for ranking.
        confidence: with `implicit`, a rated pair has the weight `1 + confidence·value`, and any other has 1.
        sample_weight: one weight for each rating.
        key: a JAX key or an integer seed, for the starting factors.
        optimizer: any optax optimizer, run on `cost` itself. The default is alternating least squares.
        init: the starting `(item_factors, user_factors, offsets=None)`.
        max_steps: the most steps to take. A step is one sweep over the users and the items.
        tol: converged means `√(gᵀH⁻¹g / cost) ≤ tol`; 1e-3 in float32, 1e-7 in float64. 0 runs all `max_steps`.
        history: keep the cost after each step in `info.history`.
        progress: draw a bar; by default, on a terminal or in a notebook after 2 seconds.
    """
    check_optimizer(optimizer)
    problem = as_problem(ratings, as_loss(ratings, l2, implicit, confidence), sample_weight)
    rank, bias, key = settings.count("rank", rank), settings.flag("bias", bias) and not implicit, settings.as_key(key)
    dtype, users, items = problem.rows.dtype, len(ratings.user_ids), len(ratings.item_ids)
    budget = driver.as_budget(max_steps, tol, history, dtype, _TOLS)
    devices = 1 if ratings._shards is None else len(ratings._shards.counts)
    size = (16 * (users + items + rank) * rank + 16 * len(ratings) // devices) * dtype.itemsize
    hardware.require_memory(size, f"Rank {rank:,} for {users:,} users and {items:,} items", "Lower the rank.")
    init = None if init is None else as_params("init", init, ratings, rank, bias)
    init = _first(problem, key, init, users, items, rank, bias)
    (values, item_index, user_index, w), sharded = problem.rows.columns, problem.rows.shards is not None
    # The model remembers who has rated what, so every process needs those pairs in the end.
    raters, rated, counted = local((ratings.users, item_index, w)) if sharded else (ratings.users, item_index, w)
    refuse_shared_pairs(ratings, raters, rated, counted)
    by_user = grouped(raters, users)
    if optimizer is None:
        if sharded:
            method = Alternation(problem, *on_each_device(problem.rows, users, items, rank), init)  # type: ignore
        else:
            of_items = in_chunks(grouped(ratings.items, items), user_index, values, w, rank)
            method = Alternation(problem, in_chunks(by_user, item_index, values, w, rank), of_items, init)
        params, info = driver.solve(method, budget, progress)
        cost = _cost_of(method, params)
    else:
        params, info = descend(problem, init, optimizer, budget, progress)
        cost = info.cost
    params, info = _finish(problem, params, info, cost)
    driver.report("cofi.fit", info, budget)
    loss = jax.tree.map(jnp.asarray, problem.loss)
    return CoFi(info, ratings._users, ratings._items, params, loss, rated_from(by_user, rated, counted, items))


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6))
def _first(problem: Problem, key: Array, init: Params | None, users: int, items: int, rank: int, bias: bool) -> Params:
    """Fill in what `init` lacks: random factors on the scale of the ratings, and the mean rating."""
    rows = problem.rows.stop_gradient()
    mean = bias * rows.sum(lambda values, i, u, w: jnp.sum(w * values[:, 0])) / rows.weight
    if init is None:
        variance = rows.sum(lambda values, i, u, w: jnp.sum(w * (values[:, 0] - mean) ** 2)) / rows.weight
        if problem.loss.is_implicit:
            variance = jnp.minimum(rows.weight / (float(users) * items), 1)
        factors = jax.random.normal(key, (items + users, rank), rows.dtype) * (variance / rank) ** 0.25 / 2

        # Without a penalty nothing would pull the factors of an id with no ratings back to 0.
        def count(values: Array, i: Array, u: Array, w: Array) -> Array:
            return jnp.zeros(items + users, w.dtype).at[i].add(w).at[items + u].add(w)

        factors *= rows.sum(count, at_least=items + users)[:, None] > 0
        init = Params(factors[:items], factors[items:])
    if bias and init.offsets is None:
        init = init._replace(offsets=Offsets(mean, jnp.zeros(users, rows.dtype), jnp.zeros(items, rows.dtype)))
    return lax.stop_gradient(init)


_cost_of = jax.jit(Alternation.cost)


@jax.jit
def _finish(problem: Problem, params: Params, info: Info, cost: Array) -> tuple[Params, Info]:
    params = driver.nan_if_invalid(info, params)
    # At a minimum the cost does not feel the factors move, so its gradient needs no linear solve.
    cost = with_gradient_of(cost, lambda inputs: inputs[0].cost(inputs[1]), (problem, params))
    return at_minimum(params, problem), info._ended(cost)
