"""Users who are added to a fitted model: the least squares of each, and what the model keeps of them."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxml._core.backend import linalg, platform
from jaxml._core.backend.control import any_lane, at_index, while_loop
from jaxml._core.backend.factors import whitener
from jaxml._core.backend.linalg import (
    diagonal,
    diagonal_matrix,
    matmul,
    matvec,
    set_at,
    take,
    take_from_both,
    vecmat,
    widened,
)
from jaxml._core.backend.lists import entries
from jaxml._core.backend.namespace import xp
from jaxml._core.rows.rows import Rows
from jaxml._core.saved import saved_as
from jaxml.cofi._objective import Loss, Params
from jaxml.cofi._ranking import Rated

T = TypeVar("T")
_WINDOW = 64  # ratings of each user at a time, that a block has room for


class NewRatings(NamedTuple):
    """Sorted by user. A rating of an unknown item has weight 0."""

    rated: Rated
    values: Float[Array, "ratings"]
    w: Float[Array, "ratings"]


@saved_as("cofi.Added")
class Added(NamedTuple):
    """What is kept of added users, apart from those of the fit, whose far larger arrays are then never copied.

    Attributes:
        places: for each of the model's users, its place among those of the fit or, past them, among these.
        draws: of a posterior.
    """

    places: Int[Array, "users"]
    rated: Rated
    draws: Float[Array, "added kept d"] | None


def stored_at(added: Added | None, fitted: int, users: Array) -> tuple[Array, Array]:
    """The places of `users` among the `fitted` ones and among the `added`, each -1 where they are not there."""
    if added is None:
        return users, xp.full_like(users, -1)
    places = xp.where(users < 0, -1, take(added.places, xp.maximum(users, 0)))
    return xp.where(places < fitted, places, -1), xp.maximum(places - fitted, -1)


def each_user(new: NewRatings, terms: Callable[..., Any], solve: Callable[[Any], T], width: int, d: int) -> T:
    """`solve` of the sums of `terms(items, values, w)` over each user's ratings, a block of users at a time. A rating
    takes `width` numbers, and a user's sums `d` times as many."""
    items, starts, counts = new.rated

    def of_block(starts: Array, counts: Array, _: Array) -> T:
        most = max(platform.current().block // (len(counts) * width), d)
        window = int(np.clip(2 * len(items) // len(new.rated.counts), 1, min(most, len(items))))

        def of_window(done: Array) -> Any:
            steps = done + xp.arange(window, dtype=np.int32)
            places = xp.minimum(starts[:, None] + steps, len(items) - 1)
            w = xp.where(steps < counts[:, None], take(new.w, places), 0)
            return terms(xp.where(w > 0, take(items, places), 0), take(new.values, places), w)

        def add(state: tuple[Array, Any]) -> tuple[Array, Any]:
            return state[0] + window, jax.tree.map(xp.add, state[1], of_window(state[0]))

        first: Any = np.int32(window), of_window(np.int32(0))  # type: ignore[arg-type]
        return solve(while_loop(lambda state: any_lane(state[0] < counts), add, first)[1])

    if len(counts) == 1:
        return of_block(starts, counts, counts)
    order = xp.argsort(counts)  # so that a block's lists have about one length
    rows = Rows.of(starts[order][:, None], counts[order], xp.ones(len(order), new.w.dtype))
    solved = rows.map(lambda starts, *rest: of_block(starts[:, 0], *rest), width=width * max(d, _WINDOW))
    return at_index(solved, xp.argsort(order))


def normal_equations(v: Float[Array, "... l d"], weights: Array, amounts: Array) -> tuple[Array, Array]:
    """`Σ weight·v·vᵀ` and `Σ amount·v`."""
    return matmul(v.mT * weights[..., None, :], v), vecmat(amounts, v)


def solved(hessians: Float[Array, "... d d"], b: Float[Array, "... d"]) -> tuple[Array, Array]:
    """`H⁻¹b`, and `W` with `WᵀW = H⁻¹`."""
    hessians = hessians + diagonal_matrix((diagonal(hessians) == 0).astype(b.dtype))
    root = whitener(hessians.reshape(-1, *hessians.shape[-2:]))[0].reshape(hessians.shape)
    return vecmat(matvec(root, b), root), root


def least_squares(new: NewRatings, params: Params, loss: Loss, gram: Array | None) -> Float[Array, "users d"]:
    """Each user's factors and, if the model has them, offset. `gram` is that of an implicit model's items."""
    x, _, offsets = params
    d = x.shape[1] + (offsets is not None)
    penalty = xp.full(d, loss.l2)
    if offsets is not None:
        penalty = set_at(penalty, -1, loss.l2 / loss.offset_unit**2)

    def terms(items: Array, values: Array, w: Array) -> tuple[Array, Array]:
        v = widened(take(x, items))
        if offsets is not None:
            v, values = linalg.appended(v, 1), values - offsets.mean - take(offsets.items, items)
        return normal_equations(v, loss.curvature(values, w), -loss.with_slope(0 * w, values, w)[1])

    def solve(sums: tuple[Array, Array]) -> Array:
        return solved(sums[0] + xp.diag(penalty) + (0 if gram is None else gram), sums[1])[0].astype(x.dtype)

    return each_user(new, terms, solve, 2 * d, d)


def appended(added: Added | None, fitted: int, rated: Rated, draws: Array | None, source: Array) -> Added:
    """`added` with more users, whom `source` picks as in `take_from_both`."""
    places, first = xp.arange(fitted, dtype=np.int32), fitted
    if added is not None:
        places, first = added.places, fitted + len(added.rated.counts)
    places = take_from_both(places, first + xp.arange(len(rated.counts), dtype=np.int32), source)
    if added is not None:
        rated = rated._replace(starts=rated.starts + len(added.rated.items))
        rated, draws = jax.tree.map(lambda *parts: xp.concatenate(parts), added[1:], (rated, draws))
    return Added(places, rated, draws)


def compacted(added: Any, fitted: int) -> Added:
    """Without the users who were added and later replaced, once they are the greater part. In NumPy."""
    places, rated, draws = added
    is_added = places >= fitted
    live = places[is_added] - fitted
    if 2 * len(live) > len(rated.counts):
        return added
    counts = rated.counts[live]
    lists = Rated.of(np.append(rated.items[entries(rated.starts[live], counts)[1]], rated.items[:1]), counts)
    places = set_at(places, is_added, fitted + np.arange(len(live)))
    return Added(places, lists, None if draws is None else draws[live])
