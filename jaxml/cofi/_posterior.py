"""Bayesian matrix factorisation: the fit, and its model."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend import platform
from jaxml._core.backend.control import for_each, pytree, refuse_gradient, stop_gradient, when
from jaxml._core.backend.factors import whitener
from jaxml._core.backend.linalg import (
    appended,
    eps,
    matmul,
    matvec,
    product,
    row_products,
    safe_sqrt,
    take,
    take_or,
    vecmat,
    widened,
)
from jaxml._core.backend.lists import Grouping
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled
from jaxml._core.evaluation import evaluate
from jaxml._core.info import ConvergenceWarning, Info, warn
from jaxml._core.inputs import settings
from jaxml._core.inputs.calls import on_any_rows
from jaxml._core.inputs.results import explain
from jaxml._core.inputs.solver_settings import as_budget
from jaxml._core.rows import sampling
from jaxml._core.rows.rows import Rows
from jaxml._core.saved import saved_as
from jaxml._core.solve import driver
from jaxml._core.solve.status import Status, first_status
from jaxml.cofi import _gibbs, _sampler
from jaxml.cofi._fold_in import Added, NewRatings, each_user, normal_equations, solved, stored_at
from jaxml.cofi._gibbs import as_regressors
from jaxml.cofi._model import CoFi, predict, remembered
from jaxml.cofi._objective import Loss, Offsets, Params
from jaxml.cofi._ratings import Ratings, as_ratings, in_one_place

_MOST_SAMPLES = 10**7


@saved_as("cofi.SamplerInfo")
@pytree
class SamplerInfo(Info):
    """The outcome of `posterior`. A sampler has no optimum to test, so `converged` means only that `r_hat` ≤ 1.1.

    Attributes:
        steps: the sweeps taken, burn-in included.
        cost: half the sum of the squared errors on the training ratings, averaged over the samples.
        r_hat: the split R-hat of the predictions for 1,024 random pairs, pooled. It is near 1 if the two halves of the
            samples agree.
    """

    r_hat: Array

    def __repr__(self) -> str:
        text = super().__repr__()
        return text if "batch_shape" in text else f"{text[:-1]}, r_hat={float(self.r_hat):.3f})"


@saved_as("cofi.Draws")
class Draws(NamedTuple):
    """The draws that are kept, for the ratings `(value - centre) / scale`. An id with no ratings has rows of 0.

    Attributes:
        projections: take a user's row in each draw, with a 1 after it, to the nearest row of the posterior mean.
        item_variances: what is unknown about each item adds this to the variance of a typical user's rating.
    """

    users: Float[Array, "users kept d"]
    items: Float[Array, "items kept d"]
    means: Float[Array, "kept"]
    noise_variances: Float[Array, "kept"]
    user_precisions: Float[Array, "kept d d"]
    covariances: Float[Array, "2 kept d d"]
    projections: Float[Array, "kept d+1 d"]
    item_variances: Float[Array, "items"]
    centre: Float[Array, ""]
    scale: Float[Array, ""]


@saved_as("cofi.Posterior")
@pytree
class Posterior(CoFi):
    """A `CoFi` whose predictions are the posterior mean, cut to the rank. It also knows how sure they are."""

    _draws: Draws = None  # type: ignore[assignment]

    @on_any_rows
    def predict_std(self, users: Any, items: Any) -> Array:
        """The standard deviation of a new rating about `predict(users, items)`, noise included.

        An unknown user or item counts as one drawn from the prior that was learnt.
        """
        model = self.params, self._draws, self._added
        return self._apply(_predict_std, self._pairs(users, items), model)

    def _with_params(self, params: Params) -> Self:
        return dataclasses.replace(self, params=params, _draws=_projected(self._draws, params))

    def _new_users(self, new: NewRatings, gram: Array | None) -> tuple[Array, Array]:
        """Each user's Gaussian posterior in the axes of each kept draw, with the items integrated out.

        So a rating is regressed on the item's mean, with more noise if that is unsure. To regress it on the item's
        draws would shrink the user, and give intervals that are too narrow.
        """
        (x, _, offsets), draws, (kept, d) = self.params, self._draws, self._draws.items.shape[1:]
        assert offsets is not None
        slopes, levels = draws.projections[:, :-1], draws.projections[:, -1]
        # The same for every user, so that the result does not depend on who else is added.
        normals = sampling.normal(xp.zeros(2, np.uint32), (kept, d), x.dtype)

        def terms(items: Array, values: Array, w: Array) -> tuple[Array, Array]:
            w = w / (draws.scale**2 * (xp.mean(draws.noise_variances) + take(draws.item_variances, items)))
            targets = values - offsets.mean - take(offsets.items, items)
            return normal_equations(widened(appended(take(x, items), 1)), w, w * targets)

        def solve(sums: tuple[Array, Array]) -> tuple[Array, Array]:
            gram, b = sums[0][:, None], sums[1][:, None]
            hessians = matmul(matmul(slopes, gram), slopes.mT) + draws.user_precisions
            means, roots = solved(hessians, matvec(slopes, b - matvec(gram, levels)))
            rows = xp.mean(vecmat(means, slopes) + levels, axis=1)
            return rows.astype(x.dtype), (means + vecmat(normals, roots)).astype(x.dtype)

        return each_user(new, terms, solve, kept * d, d)


@on_any_rows
def posterior(
    ratings: Ratings,
    rank: int,
    *,
    samples: int = 200,
    sample_weight: Any = None,
    key: Any = 0,
    progress: bool | None = None,
) -> Posterior:
    """Bayesian matrix factorisation with offsets, by Gibbs sampling (Salakhutdinov and Mnih, 2008).

        rating ~ N(mean + xᵀθ + item offset + user offset, σ²)

    The users' factors and offsets share a Gaussian prior, and so do the items'. Both covariances and σ are learnt, so
    there is nothing to tune, and the ratings may be on any scale. The fit has no gradient.

    Args:
        ratings: a `Ratings`. Sharded ones are gathered, and each process draws the same samples.
        rank: the number of factors. Those that the ratings do not need shrink toward 0.
        samples: the sweeps that are averaged. An eighth as many, and at least 25, are run first and dropped. At most
            32 draws are kept, for `predict_std` and `fold_in`, so memory does not grow past `samples=32`.
        sample_weight: one weight for each rating. A weight of 2 counts as two such ratings.
        key: a JAX key or an integer seed.
        progress: draw a bar; by default, on a terminal or in a notebook after 2 seconds.

    >>> from jaxml import cofi
    >>> users, items = zip(*[(user, item) for user in range(20) for item in range(10) if (user, item) != (0, 0)])
    >>> stars = [2 + 2 * ((user + item) % 2) for user, item in zip(users, items)]
    >>> model = cofi.posterior(cofi.Ratings.from_triples(users, items, stars), 2)
    >>> round(float(model.predict(0, 0)), 1), bool(model.predict_std(0, 0) < model.predict_std(0, 999))
    (2.0, True)
    """
    dtype, sizes = as_ratings(ratings).values.dtype, (len(ratings.user_ids), len(ratings.item_ids))
    rank, key = settings.count("rank", rank), settings.as_seed(key)
    samples = settings.count("samples", samples, least=4, most=_MOST_SAMPLES)
    kept = min(samples, _sampler.MOST_KEPT)
    size = ((2 * kept + 16) * (sum(sizes) + 4 * rank) * (rank + 1) + 32 * len(ratings)) * dtype.itemsize
    platform.require_memory(size, f"Rank {rank:,} for {sizes[0]:,} users and {sizes[1]:,} items", "Lower the rank.")
    budget = as_budget(_sampler.burn_in(samples) + samples, 0, False, dtype, (0, 0))
    rows = ratings._rows(sample_weight, key, counts=False)
    values, users, items, w = in_one_place(ratings, rows)
    values, w = refuse_gradient((values, w), "cofi.posterior has no gradient. For one, use cofi.fit.")
    if rows.shards is not None:
        rows = Ratings(users, items, values[:, 0], None, ratings._users, ratings._items)._rows(w, key, counts=False)
    info, params, draws = evaluate(_sampled, rows, key, budget, sizes, rank, samples, progress)
    explain(_warn_unless_mixed, info)
    kept = evaluate(
        lambda _, *given: remembered(*given), rows, Grouping.of(users, sizes[0]), values, items, w, sizes[1]
    )
    loss = jax.device_put(Loss(np.zeros((), dtype), None))  # type: ignore[arg-type]
    return Posterior(info, ratings._users, ratings._items, params, loss, *kept, None, draws)


def _warn_unless_mixed(info: SamplerInfo) -> None:
    if not info.converged:
        warn(f"cofi.posterior: R-hat is {float(info.r_hat):.2f}. {info.message}", ConvergenceWarning)


def _sampled(
    rows: Rows,
    key: Array,
    budget: driver.Budget,
    sizes: tuple[int, int],
    rank: int,
    samples: int,
    progress: bool | None,
) -> tuple[SamplerInfo, Params, Draws]:
    sampler, centre, scale = _sampler_of(rows, key, sizes, rank, samples)
    last, info = driver.last_iterate(sampler, budget.given(rows.valid), progress)
    return _finish(last.state[2], info, centre, scale, sizes, samples)


@compiled
def _sampler_of(
    rows: Rows, key: Array, sizes: tuple[int, int], rank: int, samples: int
) -> tuple[_sampler.Sampler, Array, Array]:
    """The sampler of the standardised ratings, and their centre and scale."""
    values, items, users, w = stop_gradient(rows).columns
    first = values[xp.argmax(w), 0]
    centre = first + rows.sum(lambda values, i, u, w: xp.sum(w * (values[:, 0] - first))) / rows.weight
    scale = xp.sqrt(rows.sum(lambda values, i, u, w: xp.sum(w * (values[:, 0] - centre) ** 2)) / rows.weight)
    scale = xp.where(scale > 0, scale, eps(w.dtype) * xp.maximum(abs(centre), 1)).astype(w.dtype)
    *sides, values = _gibbs.sides((users, items), xp.where(w[:, None] > 0, values - centre, 0) / scale, w, sizes, rank)
    positions = sampling.uniform(sampling.fold_in(key, 1), (2, _sampler.PROBES), w.dtype)
    probes = [
        sampling.draw((side.masses > 0).astype(w.dtype), at)[0] for side, at in zip(sides, positions, strict=True)
    ]
    return _sampler.Sampler(sides[0], sides[1], values, xp.stack(probes), key, rank, samples), centre, scale


@compiled
def _finish(
    summary: _sampler.Summary,
    info: Info,
    centre: Array,
    scale: Array,
    sizes: tuple[int, int],
    samples: int,
) -> tuple[SamplerInfo, Params, Draws]:
    """The results in the ratings' unit, without the sampler's padding."""
    (users, items), kept, (x, theta, offsets) = sizes, summary.kept, _sampler.balanced(summary.mean)
    assert offsets is not None
    offsets = Offsets(centre + scale * offsets.mean, scale * offsets.users[:users], scale * offsets.items[:items])
    params = Params(xp.sqrt(scale) * x[:items], xp.sqrt(scale) * theta[:users], offsets)
    roots = whitener(xp.concatenate([kept.user_precision, kept.item_precision]))[0]
    covariances = matmul(roots.mT, roots).reshape(2, *kept.user_precision.shape)

    tables = [xp.swapaxes(table[:, :count], 0, 1).copy() for table, count in zip(kept[:2], sizes, strict=True)]
    noise, unset = 1 / kept.noise_precision, xp.zeros_like(scale)
    draws = Draws(tables[0], tables[1], kept.mean, noise, kept.user_precision, covariances, unset, unset, centre, scale)
    draws = _projected(draws, params)
    r_hat, status = _sampler.outcome(summary, samples)
    status = first_status((info._code == Status.INVALID_INPUT.value, Status.INVALID_INPUT), otherwise=status)
    params, draws, cost = driver.nan_if_invalid(info, (params, draws, scale**2 * summary.cost))
    return SamplerInfo(status, info.steps, cost, None, r_hat), params, draws


def _projected(draws: Draws, params: Params) -> Draws:
    """`draws` with their `projections` and `item_variances`, from regressing each draw of the items on `params`."""
    assert params.offsets is not None
    levels = (params.offsets.items + (params.offsets.mean - draws.centre)) / draws.scale
    basis, has_ratings = appended(params.item_factors, 1), xp.any(draws.items[:, 0] != 0, axis=1)
    counted = basis * has_ratings[:, None]
    root = solved(matmul(basis.T, counted), basis[0])[1]
    pseudoinverse = matmul(matmul(counted, root.T), root)

    def of_draw(draw: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        rows, mean, of_users = draw
        table = xp.column_stack([as_regressors(rows), rows[:, -1] + mean - levels])
        projection = matmul(table.T, pseudoinverse)
        left = table - row_products(basis, projection)
        return projection, xp.sum(matmul(left[:, :-1], of_users) * left[:, :-1], axis=1) + left[:, -1] ** 2

    projections, variances = for_each(of_draw, (xp.swapaxes(draws.items, 0, 1), draws.means, draws.covariances[0]))
    of_prior = xp.mean(_of_both_priors(draws.covariances) + draws.covariances[1, :, -1, -1])
    variances = xp.where(has_ratings, xp.mean(variances, axis=0), of_prior)
    return draws._replace(projections=draws.scale * projections, item_variances=variances)


def _of_both_priors(covariances: Float[Array, "2 kept d d"]) -> Float[Array, "kept"]:
    """The variance of the product of a new user's factors and a new item's."""
    return xp.sum((covariances[0] * covariances[1])[:, :-1, :-1], axis=(1, 2))


def _predict_std(places: tuple[Array, Array], model: tuple[Params, Draws, Added | None]) -> Array:
    params, draws, added = model

    def of_block(pairs: Array, means: Array, w: Array) -> Array:
        in_fit, in_added = stored_at(added, len(draws.users), pairs[:, 0])
        users, items = take_or(draws.users, in_fit, 0), take_or(draws.items, pairs[:, 1], 0)
        users = users if added is None else users + take_or(added.draws, in_added, 0)
        each = product("mkd,mkd->mk", users[..., :-1], items[..., :-1]) + users[..., -1] + items[..., -1] + draws.means
        variances = (each - ((means - draws.centre) / draws.scale)[:, None]) ** 2 + draws.noise_variances

        # The row of an id with no ratings is a draw from the prior, whose variance has a formula.
        is_new = [xp.all(rows[:, 0] == 0, axis=1, keepdims=True) for rows in (users, items)]

        def of_prior(other: Array, covariances: Array) -> Array:
            v = xp.swapaxes(as_regressors(other), 0, 1)
            return xp.sum(matmul(v, covariances) * v, axis=2).T

        def with_priors() -> Array:
            of_users, of_items = draws.covariances
            both = is_new[0] * is_new[1] * _of_both_priors(draws.covariances)
            return variances + is_new[0] * of_prior(items, of_users) + is_new[1] * of_prior(users, of_items) + both

        variances = when(xp.any(is_new[0] | is_new[1]), with_priors, variances)
        return draws.scale * safe_sqrt(xp.mean(variances, axis=1))

    pairs, means = xp.stack(xp.broadcast_arrays(*places), axis=-1), predict(places, params).ravel()
    rows = Rows.of(pairs.reshape(-1, 2), means, xp.ones_like(means))
    return rows.map(of_block, width=4 * draws.users[0].size).reshape(pairs.shape[:-1])
