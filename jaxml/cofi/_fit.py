"""The fit of a recommender."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxml._core.backend import platform
from jaxml._core.backend.control import Scalar, pytree, static
from jaxml._core.backend.derivatives import with_gradient_of
from jaxml._core.backend.linalg import segment_sum
from jaxml._core.backend.lists import Grouping
from jaxml._core.backend.namespace import in_numpy, xp
from jaxml._core.backend.programs import compiled
from jaxml._core.evaluation import evaluate
from jaxml._core.info import Info, report, warn
from jaxml._core.inputs import settings
from jaxml._core.inputs.calls import on_any_rows
from jaxml._core.inputs.results import explain
from jaxml._core.inputs.solver_settings import as_budget, as_descent
from jaxml._core.rows import ladder, sampling
from jaxml._core.rows.rows import Rows
from jaxml._core.solve import driver
from jaxml._core.solve.implicit import at_minimum
from jaxml._core.solve.optimizers import Optimizer, descend
from jaxml.cofi._als import Alternation
from jaxml.cofi._lists import of_both_sides, on_each_device, work
from jaxml.cofi._model import CoFi, remembered
from jaxml.cofi._objective import Loss, Offsets, Params, Problem, as_loss, as_params
from jaxml.cofi._ratings import Ratings, in_one_place

_TOLS = 1e-3, 1e-7
_FEW_FACTORS = 2**14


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
    optimizer: Optimizer | None = None,
    init: Any = None,
    max_steps: Scalar = 2000,
    tol: Scalar | None = None,
    history: bool = False,
    progress: bool | None = None,
    batch_size: int | None = None,
    unroll: bool = False,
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
        batch_size: with `optimizer`, each step sees this many ratings, shuffled by `key` for each epoch.
        unroll: with `optimizer` and `tol=0`, gradients go through the steps, also to `init` and the learning rate.
    """
    loss = as_loss(ratings, l2, implicit, confidence)
    rank, bias, key = settings.count("rank", rank), settings.flag("bias", bias) and not implicit, settings.as_seed(key)
    dtype, users, items = ratings.values.dtype, len(ratings.user_ids), len(ratings.item_ids)
    budget = as_budget(max_steps, tol, history, dtype, _TOLS)
    descent = as_descent(optimizer, batch_size, key, unroll, budget, np.broadcast_to(0, len(ratings)))
    devices = 1 if ratings._shards is None else len(ratings._shards.counts)
    size = (16 * (users + items + rank) * rank + 16 * len(ratings) // devices) * dtype.itemsize
    platform.require_memory(size, f"Rank {rank:,} for {users:,} users and {items:,} items", "Lower the rank.")
    init = None if init is None else as_params("init", init, ratings, rank, bias)
    job = _Job(loss, key, budget, init, users, items, rank, bias, progress)
    rows = ratings._rows(sample_weight, job, counts=loss.is_implicit, on_device=descent is not None)

    values, *pairs = in_one_place(ratings, rows)
    by_user = Grouping.of(pairs[0], users)
    if descent is None:
        params, info = evaluate(_by_als, rows, job, by_user)
    else:
        problem = Problem(rows, loss)
        first = evaluate(_first, rows, job)
        params, info = descend(problem, problem.rows, first, descent, budget.given(rows.valid), progress)
        params, info = (params, info) if descent.unrolls else _finish(problem, params, info)
    report("cofi.fit", info, budget.tol)
    explain(_warn_if_negligible, params, info, loss.l2)
    kept = evaluate(lambda _, *given: remembered(*given), rows, by_user, values, pairs[1], pairs[2], items)
    return CoFi(info, ratings._users, ratings._items, params, jax.device_put(loss), *kept)


@pytree
class _Job:
    """The checked settings of a fit."""

    loss: Loss
    key: Array
    budget: driver.Budget
    init: Params | None
    users: int = static()
    items: int = static()
    rank: int = static()
    bias: bool = static()
    progress: bool | None = static()


def _by_als(rows: Rows, job: _Job, by_user: Grouping) -> tuple[Params, Info]:
    problem, sizes = Problem(rows, job.loss), (job.users, job.items)
    padded = [ladder.for_reuse(size, work(rows.m, job.rank), 256) for size in sizes]
    if max(sizes) * job.rank <= _FEW_FACTORS:  # with one shape, both sides share a program
        padded = [max(padded)] * 2
    lists: tuple[Any, Any]
    if rows.shards is not None:
        lists = on_each_device(rows, *padded, job.rank)
    else:
        by_user = by_user._replace(counts=in_numpy(ladder.padded, by_user.counts, padded[0]))
        is_large = rows.m >= platform.current().many_ratings
        by_item = (by_user.regrouped if is_large else Grouping.of)(rows.columns[1], padded[1])
        lists = of_both_sides(by_user, by_item, rows.columns, job.rank)
    method = Alternation(problem, lists[0], lists[1], _resized(_first(rows, job), *padded))
    params, info = driver.solve(method, job.budget.given(rows.valid), job.progress)
    return _finish(problem, _resized(params, *sizes), info)


@compiled
def _resized(params: Params, users: int, items: int) -> Params:
    """Cut, or padded with zeros."""

    def resized(table: Array, count: int) -> Array:
        return ladder.padded(table[:count], count)

    x, theta, offsets = params
    offsets = offsets and Offsets(offsets.mean, resized(offsets.users, users), resized(offsets.items, items))
    return Params(resized(x, items), resized(theta, users), offsets)


def _warn_if_negligible(params: Params, info: Info, l2: Array) -> None:
    """`‖X‖²·‖Θ‖²` bounds the squared predictions, and may be nothing beside the cost."""
    x, theta = (np.sum(np.square(np.asarray(factors)), dtype=np.float64) for factors in params[:2])
    if info.converged and l2 > 0 and x * theta <= 1e-4 * float(info.cost):
        message = f"cofi.fit: at l2={float(l2):g} the penalty outweighs these ratings, and every factor is about 0."
        warn(f"{message} Lower l2.", UserWarning)


@compiled
def _first(rows: Rows, job: _Job) -> Params:
    """Fill in what `init` lacks: random factors on the scale of the ratings, and the mean rating."""
    init, users, items, rank, bias = job.init, job.users, job.items, job.rank, job.bias
    mean = bias * rows.sum(lambda values, i, u, w: xp.sum(w * values[:, 0])) / rows.weight
    if init is None:
        variance = rows.sum(lambda values, i, u, w: xp.sum(w * (values[:, 0] - mean) ** 2)) / rows.weight
        if job.loss.is_implicit:
            variance = xp.minimum(rows.weight / (float(users) * items), 1)
        factors = sampling.normal(job.key, (items + users, rank), rows.dtype) * (variance / rank) ** 0.25 / 2

        # Without a penalty nothing would bring the factors of an id with no ratings back to 0.
        def count(values: Array, i: Array, u: Array, w: Array) -> Array:
            return xp.concatenate([segment_sum(w, i, items), segment_sum(w, u, users)])

        factors *= rows.sum(count, at_least=items + users)[:, None] > 0
        init = Params(factors[:items], factors[items:])
    if bias and init.offsets is None:
        init = init._replace(offsets=Offsets(mean, xp.zeros(users, rows.dtype), xp.zeros(items, rows.dtype)))
    return init


@compiled
def _finish(problem: Problem, params: Params, info: Info) -> tuple[Params, Info]:
    params, cost = driver.nan_if_invalid(info, (params, info.cost))
    # At a minimum the cost's derivative in the factors is 0, so its gradient needs no linear solve.
    cost = with_gradient_of(cost, lambda inputs: inputs[0].cost(inputs[1]), (problem, params))
    return at_minimum(params, problem), info._ended(cost)
