"""The Gibbs sampler of Bayesian matrix factorisation (Salakhutdinov and Mnih, 2008), for standardised ratings.

    rating ~ N(mean + xᵀθ + item offset + user offset, 1/α)        α ~ Gamma(1, 0.1)
    [factors, offset] of each user ~ N(0, Λ⁻¹)                     Λ ~ Wishart(S⁻¹, rank + 3)

The items have a Λ of their own, and the mean has a flat prior. The offsets take the place of the paper's prior means.

Given the items, each user's posterior is the Gaussian whose mode ALS would find. All users are drawn at once, one
coordinate at a time, in the axes that precondition ALS. In those the coordinates are nearly independent, and a sweep
takes time in proportion to the rank, not to its square.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxml._core.backend.control import at_index, scan
from jaxml._core.backend.factors import whitener
from jaxml._core.backend.linalg import (
    add_at,
    diagonal_matrix,
    matmul,
    optimization_barrier,
    row_products,
    segment_sum,
    set_at,
    take,
    transposed,
)
from jaxml._core.backend.lists import Grouping
from jaxml._core.backend.namespace import for_kernels, xp
from jaxml._core.backend.programs import kernel
from jaxml._core.rows import ladder, sampling
from jaxml.cofi._als import common_axes
from jaxml.cofi._lists import Chunks, chunk_length, in_chunks, work

_NOISE_SHAPE, _NOISE_RATE = 1.0, 0.1
_OFFSET_VARIANCE = 0.2
# Each coordinate goes on past its conditional mean, by this share of its distance from it, with less noise to match.
# That keeps its distribution (Adler, 1981), and moves faster where ratings leave a narrow ridge.
# It would slow the first descent, so it grows from 0.
_OVERRELAXATION, _SWEEPS_TO_FULL = 0.8, 25


class Columns(NamedTuple):
    """Some owners' ratings, in chunks that run down the columns. Padding has weight 0.

    Attributes:
        sources: the place of each rating among the other side's. Its error is fetched from there, which is much
            quicker than computing it again.
    """

    owners: Int[Array, "chunks"]
    others: Int[Array, "length chunks"]
    sources: Int[Array, "length chunks"]
    w: Float[Array, "length chunks"]


class Side(NamedTuple):
    """The ratings of all users, or of all items."""

    columns: Columns
    masses: Float[Array, "owners"]


class Draw(NamedTuple):
    """The chain's state. A row of `users` or `items` is `[factors, offset]`, and 0 for an id with no ratings."""

    users: Float[Array, "users d"]
    items: Float[Array, "items d"]
    mean: Float[Array, ""]
    user_precision: Float[Array, "d d"]
    item_precision: Float[Array, "d d"]
    noise_precision: Float[Array, ""]


def sides(pairs: tuple[Array, Array], values: Array, w: Array, sizes: tuple[int, int], rank: int) -> tuple[Any, ...]:
    """The `Side` of the users and that of the items, and `values` in the items' order. A side may have a few more
    owners than `sizes`, so that a new size compiles nothing."""
    total, numbers = work(len(w), rank), xp.arange(len(w), dtype=np.int32)

    def chunked(owners: Array, count: int) -> tuple[Chunks, Array, Array]:
        """Chunks `[length, chunks]` of the ratings' numbers, each rating's place in them, and the masses."""
        grouping = Grouping.of(owners, count := ladder.for_reuse(count, total, 256))
        length = chunk_length(grouping)
        shape = 1, ladder.for_reuse(grouping.most_chunks(length), total, 256), length
        first, *rest = at_index(in_chunks(grouping, numbers, values[:, 0], w, shape), 0)
        chunks = Chunks(first, *map(transposed, rest))
        ratings = xp.where(chunks.w > 0, chunks.others, len(w)).ravel()
        places = set_at(xp.zeros(len(w) + 1, np.int32), ratings, xp.arange(len(ratings), dtype=np.int32))
        return chunks, places, segment_sum(w, owners, count)

    def side(own: tuple[Chunks, Array, Array], others: Array, places: Array) -> Side:
        chunks, _, masses = own
        columns = chunks.owners, take(others, chunks.others), take(places, chunks.others), chunks.w
        return Side(Columns(*map(for_kernels, columns)), masses)

    users, items = map(chunked, pairs, sizes)
    return side(users, pairs[1], items[1]), side(items, pairs[0], users[1]), items[0].values.ravel()


def prior_scatter(rank: int, dtype: Any) -> Array:
    """S, the prior mean of Λ⁻¹. With it the factors explain a quarter of the ratings' variance."""
    return xp.diag(xp.asarray([0.5 / math.sqrt(rank)] * rank + [_OFFSET_VARIANCE], dtype))


def first_draw(users: Side, items: Side, rank: int, key: Array) -> Draw:
    """Random item factors. All predictions are 0, so the errors are the ratings."""
    dtype = users.masses.dtype
    precision = xp.diag(1 / xp.diag(prior_scatter(rank, dtype)))
    factors = sampling.normal(key, (len(items.masses), rank), dtype) * (items.masses > 0)[:, None] / 10
    of_users, of_items = xp.zeros((len(users.masses), rank + 1), dtype), ladder.padded(factors, rank + 1, axis=1)
    return Draw(of_users, of_items, xp.zeros((), dtype), precision, precision, xp.full((), 2, dtype))


def sweep(draw: Draw, errors: Array, users: Side, items: Side, key: Array, number: Array) -> tuple[Draw, Array, Array]:
    """The next draw, its errors in the items' order, and their weighted sum of squares."""
    keys, noise, d = sampling.fold_in(key, 4 * number + xp.arange(4)), draw.noise_precision, draw.users.shape[1]
    beyond = (_OVERRELAXATION * xp.minimum(number / _SWEEPS_TO_FULL, 1)).astype(noise.dtype)
    given = _Given(errors, draw.user_precision, noise, beyond, keys[0])
    of_users, errors, _ = _rows(users, items, draw.users, draw.items, given)
    given = _Given(errors, draw.item_precision, noise, beyond, keys[1])
    of_items, errors, squares = _rows(items, users, draw.items, of_users, given)

    counted = [(side.masses > 0).astype(noise.dtype) for side in (users, items)]
    freedom = [xp.sum(c) + d + 2 - xp.arange(d, dtype=noise.dtype) for c in counted]
    shapes = xp.concatenate([*freedom, 2 * _NOISE_SHAPE + xp.sum(users.masses, keepdims=True)]) / 2
    gammas, normals = sampling.gamma(keys[2], shapes), sampling.normal(keys[3], (2, d, d), noise.dtype)
    # Bartlett's decomposition leaves the diagonal of the normals unused.
    of_users, mean = _shifted(of_users, counted[0], draw.mean, draw.user_precision, normals[0, 0, 0])
    of_items, mean = _shifted(of_items, counted[1], mean, draw.item_precision, normals[1, 0, 0])
    scatters = prior_scatter(d - 1, noise.dtype) + xp.stack([matmul(rows.T, rows) for rows in (of_users, of_items)])
    user_precision, item_precision = _wishart(scatters, gammas[:-1].reshape(2, d), normals)
    noise = gammas[-1] / (_NOISE_RATE + squares / 2)
    return Draw(of_users, of_items, mean, user_precision, item_precision, noise), errors, squares


def as_regressors(rows: Float[Array, "... d"]) -> Float[Array, "... d"]:
    """What the other side's `[factors, offset]` multiply: these factors, and 1."""
    return set_at(rows, (..., -1), 1)


class _Given(NamedTuple):
    """What one side's rows are drawn from, beside the other's."""

    errors: Float[Array, "places"]
    precision: Float[Array, "d d"]
    noise: Float[Array, ""]
    overrelaxation: Float[Array, ""]
    key: Array


class _Axes(NamedTuple):
    """In the axes `turn`, the prior's precision is `diag(flat)`, and the other side's rows are `regressors`."""

    turn: Float[Array, "d d"]
    flat: Float[Array, "d"]
    regressors: Float[Array, "d others"]


def _rows(side: Side, opposite: Side, own: Array, other: Array, given: _Given) -> tuple[Array, Array, Array]:
    """New rows in place of `own`, given the `other` ones. Also their errors, and the sum of their squares."""
    table, has_ratings = as_regressors(other), side.masses > 0
    average = given.noise * matmul(table.T * opposite.masses, table) / xp.sum(has_ratings, dtype=own.dtype)
    turn, flat = common_axes(given.precision, average)
    turn = xp.where(xp.sum(turn, axis=1, keepdims=True) < 0, -turn, turn)  # so that NumPy and JAX draw alike
    places = xp.where(has_ratings, xp.arange(len(own), dtype=np.int32), -1)
    draw = kernel(_by_coordinate, work(side.columns.w.size, own.shape[1] - 1))
    return draw(side.columns, own, places, _Axes(turn, flat, row_products(turn, table)), given)


def _by_coordinate(part: Columns, own: Array, places: Array, axes: _Axes, given: _Given) -> tuple[Array, Array, Array]:
    """`_rows`, in its axes. `places` are the owners' indices, which fix their random numbers, or -1 for those with no
    ratings."""
    (owners, others, sources, w), (count, d) = part, own.shape

    def summed(terms: Array) -> Array:
        # XLA's CPU backend adds whole rows faster than it reduces over them.
        by_chunk = optimization_barrier(functools.reduce(xp.add, terms))
        return given.noise * add_at(xp.zeros(count, own.dtype), owners, by_chunk)

    def draw(errors: Array, coordinate: tuple[Array, ...]) -> tuple[Array, Array]:
        regressor, prior_slope, flat, normal = coordinate
        v = optimization_barrier(take(regressor, others))
        curvature = flat + summed(w * v * v)
        to_mean = (summed(w * v * errors) - prior_slope) / curvature
        move = (1 + given.overrelaxation) * to_mean + normal * xp.sqrt((1 - given.overrelaxation**2) / curvature)
        return errors - v * optimization_barrier(take(optimization_barrier(move), owners)), move

    # The prior is diagonal in these axes, so its slope along one does not depend on the moves along the others.
    prior_slopes = row_products(matmul(axes.turn, given.precision), own)
    normals = sampling.normal_at(given.key, d * places + xp.arange(d, dtype=np.int32)[:, None], own.dtype)
    errors, moves = scan(draw, take(given.errors, sources), (axes.regressors, prior_slopes, axes.flat, normals))
    return xp.where(places[:, None] < 0, 0, own + matmul(moves.T, axes.turn)), errors.ravel(), xp.sum(w * errors**2)


def _shifted(rows: Array, counted: Array, mean: Array, precision: Array, normal: Array) -> tuple[Array, Array]:
    """Draw an amount to move from all offsets to the mean. That changes no prediction, so it follows the prior."""
    curvature = xp.sum(counted) * precision[-1, -1]
    shift = matmul(matmul(counted, rows), precision[-1]) / curvature + normal / xp.sqrt(curvature)
    return set_at(rows, (slice(None), -1), rows[:, -1] - shift * counted), mean + shift


def _wishart(scatters: Float[Array, "g d d"], gammas: Float[Array, "g d"], normals: Float[Array, "g d d"]) -> Array:
    """Draws whose scale matrices are the inverses of `scatters`, by Bartlett's decomposition."""
    lower = xp.tril(normals, -1) + diagonal_matrix(xp.sqrt(2 * gammas))
    factor = matmul(lower.mT, whitener(scatters)[0])
    return matmul(factor.mT, factor)
