"""The fitted recommender."""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core import compat, platform
from jaxml._core.data import settings
from jaxml._core.data.calls import on_any_rows, on_whole_rows
from jaxml._core.data.frames import is_frame, plain
from jaxml._core.data.labels import Labels, as_vector, check_same_kind, comparable, complete, distinct, exact
from jaxml._core.data.rows import Rows
from jaxml._core.host import compiled_if_traced, on_host, to_device, to_host, xp
from jaxml._core.math.linalg import nan_unless, set_at, take_or, unit
from jaxml._core.model import Parametric
from jaxml._core.saved import saved_as
from jaxml._core.tracing import is_traced, pytree, refuse_gradient, static
from jaxml.cofi import _als, _lists
from jaxml.cofi._objective import Loss, Offsets, Params
from jaxml.cofi._ranking import Rated, best
from jaxml.cofi._ratings import Ratings, as_ratings

_NO_GRADIENT = (
    "The factors of a fit have no gradient, since any rotation of them is as good. "
    "Differentiate predict or the cost instead."
)


@saved_as("cofi.CoFi")
@pytree
class CoFi(Parametric):
    """Fitted factors. Their rows follow `item_ids` and `user_ids`."""

    _users: Labels = static()
    _items: Labels = static()
    params: Params
    _loss: Loss
    _rated: Rated

    _ROLE, _GAINS_FROM_VMAP = "recommender", False

    @property
    def item_factors(self) -> Float[Array, "items rank"]:
        return refuse_gradient(self.params.item_factors, _NO_GRADIENT)

    @property
    def user_factors(self) -> Float[Array, "users rank"]:
        return refuse_gradient(self.params.user_factors, _NO_GRADIENT)

    @property
    def offsets(self) -> Offsets | None:
        return self.params.offsets

    @property
    def item_ids(self) -> np.ndarray:
        return self._items.values

    @property
    def user_ids(self) -> np.ndarray:
        return self._users.values

    @on_any_rows
    def predict(self, users: Any, items: Any) -> Array:
        """The predicted rating for each pair of ids; the two arguments broadcast against each other.

        An unknown user or item has factors and offset 0, so it gets the baseline of the offsets that are known.
        """
        found = _find("users", self._users, users), _find("items", self._items, items)
        try:
            np.broadcast_shapes(found[0].shape, found[1].shape)
        except ValueError:
            shapes = f"users has shape {list(found[0].shape)} but items has shape {list(found[1].shape)}"
            raise ValueError(f"{shapes}. The lengths must match, or broadcast.") from None
        return self._at(*found)

    def _at(self, users: Any, items: Any) -> Array:
        """`predict`, for indices."""
        return self._apply(_predict, (users, items), self.params)

    @on_any_rows
    def recommend(self, users: Any, n: int = 10, exclude_rated: bool = True) -> tuple[Any, Array]:
        """The ids of the `n` items with the highest predictions for each user, best first, and those predictions.

        An unfilled place scores -inf, and its id is -1 or empty. An unknown user gets the items with the highest
        offsets or, in a model without offsets, those that the average user likes.
        """
        users, exclude = _find("users", self._users, users), settings.flag("exclude_rated", exclude_rated)
        model = self.params, self._rated if exclude else None
        places, scores = self._apply(_recommend, users, model, self._places(users, n))
        return self._items.decode(places, gaps=True), scores

    @on_any_rows
    def similar_items(self, items: Any, n: int = 10) -> tuple[Any, Array]:
        """The ids of the `n` other items whose factors have the highest cosine with each item's, and the cosines.

        Nothing is similar to an item that is unknown or has no ratings, so its places are unfilled.
        """
        items = _find("items", self._items, items)
        places, scores = self._apply(_similar, items, self.params.item_factors, self._places(items, n))
        return self._items.decode(places, gaps=True), scores

    def _places(self, queries: Any, n: int) -> int:
        n = settings.count("n", n, most=platform.MOST_COUNTED)
        platform.require_memory(24 * queries.size * n, f"{queries.size:,} lists of n={n:,} items", "Lower n.")
        return n

    @on_whole_rows
    def fold_in(self, ratings: Ratings, *, sample_weight: Any = None) -> Self:
        """A new model with the users who have `ratings` added or replaced, each fitted to those ratings alone.

        The items stay as they are, and ratings of unknown ones are ignored. `info` remains that of the fit.
        """
        as_ratings(ratings)._require_whole("fold_in")
        rows = ratings._rows(sample_weight, self, counts=self._loss.is_implicit)
        (values, items, _, w), dtype = rows.columns, self.info.cost.dtype
        check_same_kind("ratings.user_ids", ratings.user_ids, self.user_ids)
        item_places = _find("ratings.item_ids", self._items, ratings.item_ids)
        if (item_places < 0).all():
            raise ValueError("ratings holds no item that the model knows.")
        values, w = refuse_gradient((values, w), "fold_in has no gradient.")
        grouping = _lists.grouped(ratings.users, len(ratings.user_ids))
        with on_host(rows.is_on_host):
            items = xp.asarray(item_places)[items]
            w = nan_unless(rows.valid, xp.where(items < 0, 0, w).astype(dtype))
            rank = self.params.item_factors.shape[-1]
            chunks = _lists.in_chunks(grouping, xp.maximum(items, 0), values.astype(dtype), w, rank)
            added = rated_from(grouping, items, w, len(self._items))

        # The halves of a split share their ids, so some may have no rating here. Those users are left alone.
        given = np.arange(len(ratings.user_ids)) if is_traced(grouping) else np.flatnonzero(grouping.counts)
        ids, index = distinct(np.concatenate(comparable(self.user_ids, ratings.user_ids[given])))
        source = np.empty(len(ids), np.int32)
        source[index[: len(self._users)]] = np.arange(len(self._users))
        source[index[len(self._users) :]] = len(self._users) + given
        model = refuse_gradient((self.params, self._loss, self._rated), "fold_in has no gradient.")
        with on_host(rows.is_on_host):
            params, rated = self._each(_folded, (chunks, added, source), to_host(model) if xp.on_host else model)
        params, rated = to_device((params, rated), dtype) if rows.is_on_host else (params, rated)
        return dataclasses.replace(self, _users=ids, params=params, _rated=rated)

    def _with_params(self, params: Params) -> Self:
        return dataclasses.replace(self, params=params)

    def _sizes(self) -> dict[str, Any]:
        return {"users": len(self._users), "items": len(self._items), "rank": self.params.item_factors.shape[-1]}


@compiled_if_traced
def rated_from(grouping: _lists.Grouping, items: Array, w: Array, count: int) -> Rated:
    order, counts = grouping
    return Rated(
        xp.where(w > 0, items, count).astype(np.int32)[order], xp.cumsum(counts, dtype=np.int32) - counts, counts
    )


def _find(name: str, known: Labels, ids: Any) -> Any:
    """The index of each id, or -1."""
    if isinstance(ids, compat.Tracer):
        return jnp.where(*known.find(name, ids)[::-1], -1)
    ids = list(ids) if isinstance(ids, set | frozenset) else ids
    ids = as_vector(name, ids) if is_frame(ids) else plain(ids)
    shape = np.shape(ids)
    index, found = known.find(name, complete(name, as_vector(name, ids if len(shape) == 1 else exact(ids).ravel())))
    return np.where(found, index, -1).reshape(shape)


def _of(table: Array, index: Array) -> Array:
    """The rows at `index`, and 0 for -1."""
    return take_or(table, index, 0)


def _predict(places: tuple[Array, Array], params: Params) -> Array:
    (users, items), (x, theta, offsets) = places, params

    def predict(pairs: Array, w: Array) -> Array:
        users, items = pairs.T
        products = xp.sum(_of(x, items) * _of(theta, users), axis=1)
        if offsets is None:
            return products
        return products + _of(offsets.users, users) + _of(offsets.items, items) + offsets.mean

    pairs = xp.stack(xp.broadcast_arrays(users, items), axis=-1)
    rows = Rows.of(pairs.reshape(-1, 2), xp.ones(pairs.size // 2, x.dtype))
    return rows.map(predict, width=2 * x.shape[1], at_least=len(x) + len(theta)).reshape(pairs.shape[:-1])


def _recommend(users: Array, model: tuple[Params, Rated | None], n: int) -> tuple[Array, Array]:
    ((x, theta, offsets), rated), shape, users = model, (*users.shape, n), users.ravel()
    queries = _of(theta, users)

    def mask(scores: Array, users: Array) -> Array:
        return scores if rated is None else rated.masked(scores, users)

    if offsets is None:
        cold = xp.all(queries == 0, axis=1, keepdims=True)
        scores, places = best(xp.where(cold, xp.mean(theta, axis=0), queries), users, x, n, mask)
        scores = xp.where(cold & (places >= 0), 0, scores)
    else:
        queries, x = xp.column_stack([queries, xp.ones_like(queries[:, 0])]), xp.column_stack([x, offsets.items])
        scores, places = best(queries, users, x, n, mask)
        scores = scores + _of(offsets.users, users)[:, None] + offsets.mean
    return places.reshape(shape), scores.reshape(shape)


def _similar(items: Array, x: Array, n: int) -> tuple[Array, Array]:
    shape, items, x = (*items.shape, n), items.ravel(), unit(x)
    queries = _of(x, items)

    def mask(scores: Array, items: Array) -> Array:
        return set_at(scores, (xp.arange(len(items)), xp.maximum(items, 0)), -np.inf)

    scores, places = best(queries, items, x, n, mask)
    blank = xp.all(queries == 0, axis=1, keepdims=True)
    return xp.where(blank, -1, places).reshape(shape), xp.where(blank, -np.inf, scores).reshape(shape)


def _folded(new: tuple[_lists.Chunks, Rated, Array], model: tuple[Params, Loss, Rated]) -> tuple[Params, Rated]:
    """The users of `model` and then those of `lists`, picked by `source`."""
    (lists, added, source), ((x, theta, offsets), loss, rated) = new, model
    masses, rank = _als.masses_of(lists, loss, len(added.counts)), x.shape[1]
    mean, of_items = (xp.zeros_like(loss.l2), None) if offsets is None else (offsets.mean, offsets.items)
    users = _als.Side(xp.zeros((len(masses), rank), x.dtype), offsets and xp.zeros_like(masses), masses)  # type: ignore
    items = _als.Side(x, of_items, xp.full(len(x), xp.sum(masses) / len(x)))
    users, *_ = _als.improved(users, items, mean, lists, loss, 8 * (rank + 1))

    def merged(old: Array, new: Any) -> Array:
        return xp.concatenate([old, new])[source]

    offsets = offsets and offsets._replace(users=merged(offsets.users, users.offsets))
    starts, counts = merged(rated.starts, added.starts + len(rated.items)), merged(rated.counts, added.counts)
    rated = Rated(xp.concatenate([rated.items, added.items]), starts, counts)
    return Params(x, merged(theta, users.factors), offsets), rated
