"""The fitted recommender."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxml._core.backend import platform
from jaxml._core.backend.control import pytree, refuse_gradient, static, stop_gradient, when
from jaxml._core.backend.linalg import add_at, matmul, nan_unless, set_at, take, take_from_both, take_or, unit
from jaxml._core.backend.lists import Grouping
from jaxml._core.backend.namespace import in_numpy, xp
from jaxml._core.backend.programs import compiled
from jaxml._core.inputs import settings
from jaxml._core.inputs.calls import on_any_rows, on_whole_rows
from jaxml._core.inputs.labels import Labels, check_same_kind, comparable
from jaxml._core.inputs.results import as_numpy, trimmed
from jaxml._core.model import Parametric
from jaxml._core.rows.rows import Rows
from jaxml._core.saved import saved_as
from jaxml.cofi import _fold_in
from jaxml.cofi._fold_in import Added, NewRatings, stored_at
from jaxml.cofi._inputs import as_least, as_lists, find
from jaxml.cofi._objective import Loss, Offsets, Params
from jaxml.cofi._ranking import Filter, Rated, best
from jaxml.cofi._ratings import Ratings, as_ratings

_NO_GRADIENT = (
    "The factors of a fit have no gradient, since any rotation of them is as good. "
    "Differentiate predict or the cost instead."
)


@saved_as("cofi.Seen")
class Seen(NamedTuple):
    """Of the training ratings that have weight: the least and the most, and how many each item has."""

    limits: Float[Array, "2"]
    counts: Int[Array, "items"]


@saved_as("cofi.CoFi")
@pytree
class CoFi(Parametric):
    """Fitted factors. Their rows follow `item_ids` and `user_ids`."""

    _users: Labels = static()
    _items: Labels = static()
    params: Params
    _loss: Loss
    _rated: Rated
    _seen: Seen | None = None  # which a file of format version 1 lacks
    _added: Added | None = None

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
    def predict(self, users: Any, items: Any, *, clip: bool = False) -> Array:
        """The predicted rating for each pair of ids; the two arguments broadcast against each other.

        An unknown user or item has factors and offset 0, so it gets the baseline of the offsets that are known.
        `clip=True` keeps to the range of the training ratings, which for an implicit model is 0 to 1.
        """
        predictions = self._at(*self._pairs(users, items))
        if not settings.flag("clip", clip):
            return predictions
        if self._seen is None and not self._loss.is_implicit:
            raise ValueError("This model's file does not hold the range of its ratings. Fit again, or use jnp.clip.")
        return _clipped(predictions, np.float32([0, 1]) if self._loss.is_implicit else self._seen.limits)  # type: ignore

    def _pairs(self, users: Array, items: Array) -> tuple[Any, Any]:
        found = find("users", self._users, users), find("items", self._items, items)
        try:
            np.broadcast_shapes(found[0].shape, found[1].shape)
        except ValueError:
            shapes = f"users has shape {list(found[0].shape)} but items has shape {list(found[1].shape)}"
            raise ValueError(f"{shapes}. The lengths must match, or broadcast.") from None
        return found

    def _at(self, users: Any, items: Any) -> Array:
        """`predict`, for indices."""
        return self._apply(predict, (users, items), self.params)

    @on_any_rows
    def recommend(
        self,
        users: Any,
        n: int = 10,
        exclude_rated: bool = True,
        *,
        among: Any = None,
        exclude: Any = None,
        min_count: Any = 0,
    ) -> tuple[Any, Array]:
        """The ids of the `n` items with the highest predictions for each user, best first, and those predictions.

        An unfilled place scores -inf, and its id is -1 or empty. An unknown user gets the items with the highest
        offsets or, in a model without offsets, those that the average user likes.

        Args:
            users: one id, or many.
            n: the length of each list.
            exclude_rated: leave out what the user has rated.
            among: give only these items: one list of ids for all users, or a list for each. Unknown ids are ignored.
            exclude: give none of these items, in the same forms.
            min_count: give only items that had this many ratings in the fit: one number, or one for each user.
        """
        users, exclude_rated = find("users", self._users, users), settings.flag("exclude_rated", exclude_rated)
        return self._decoded(*self._ranked(_recommend, users, n, among, exclude, min_count, exclude_rated))

    def _top(self, users: np.ndarray, n: int) -> np.ndarray:
        """The ids of `recommend`, as indices."""
        return np.asarray(self._ranked(_recommend, users, n, None, None, 0, True)[0])

    @on_any_rows
    def similar_items(
        self, items: Any, n: int = 10, *, among: Any = None, exclude: Any = None, min_count: Any = 0
    ) -> tuple[Any, Array]:
        """The ids of the `n` other items whose factors have the highest cosine with each item's, and the cosines.

        Nothing is similar to an item that is unknown or has no ratings, so its places are unfilled. The filters are
        those of `recommend`. An item with few ratings can be near by chance, so `min_count` is worth setting.
        """
        return self._decoded(*self._ranked(_similar, find("items", self._items, items), n, among, exclude, min_count))

    def _ranked(
        self,
        function: Callable[..., Any],
        queries: Any,
        n: int,
        among: Any,
        exclude: Any,
        min_count: Any,
        *options: Any,
    ) -> tuple[Array, Array]:
        n = settings.count("n", n, most=platform.MOST_COUNTED)
        platform.require_memory(24 * queries.size * n, f"{queries.size:,} lists of n={n:,} items", "Lower n.")
        owners = self._users if function is _recommend else self._items
        among = as_lists("among", among, self._items, queries, owners)
        exclude = as_lists("exclude", exclude, self._items, queries, owners)
        asked = queries, Filter(among, exclude, as_least(min_count, queries.shape), None)
        model = self.params, self._rated, self._seen, self._added and self._added._replace(draws=None)
        return self._apply(function, asked, model, n, *options)

    def _decoded(self, places: Array, scores: Array) -> tuple[Any, Array]:
        return self._items.decode(places, blank_float=-1), scores

    @on_whole_rows
    def fold_in(self, ratings: Ratings, *, sample_weight: Any = None) -> Self:
        """A new model with the users who have `ratings` added or replaced, each fitted to those ratings alone.

        The items stay as they are, and ratings of unknown ones are ignored. `info` remains that of the fit.
        """
        as_ratings(ratings)._require_whole("fold_in")
        rows = ratings._rows(sample_weight, self, counts=self._loss.is_implicit)
        (values, items, _, w), dtype = rows.columns, self.info.cost.dtype
        check_same_kind("ratings.user_ids", ratings.user_ids, self.user_ids)
        item_places = find("ratings.item_ids", self._items, ratings.item_ids)
        if (item_places < 0).all():
            raise ValueError("ratings holds no item that the model knows.")
        values, w, model = refuse_gradient((values, w, self), "fold_in has no gradient.")
        grouping = Grouping.of(ratings.users, len(ratings.user_ids))
        # The halves of a split share their ids, so some may have no rating here. Those users are left alone.
        given = ratings._users_with_ratings()
        ids, source = _with_users(self._users, ratings.user_ids[given])
        gram = self._item_gram if self._loss.is_implicit else None

        def fold(
            model: Self, gram: Any, grouping: Grouping, values: Array, items: Array, w: Array, valid: Array
        ) -> Any:
            items = xp.asarray(item_places)[items]
            w = nan_unless(valid, xp.where(items < 0, 0, w).astype(dtype))
            rated = rated_from(grouping, items, w, len(self._items))
            rated = rated._replace(starts=rated.starts[given], counts=rated.counts[given])
            new = NewRatings(rated, values[grouping.order, 0].astype(dtype), w[grouping.order])
            return self._each(_folded, (new, source), (model, gram))

        theta, of_users, added = in_numpy(fold, model, gram, grouping, values, items, w, rows.valid)
        theta, of_users = jax.device_put((theta, of_users))
        if not self.batch_shape:
            added = trimmed(lambda added: in_numpy(_fold_in.compacted, added, len(self._rated.counts)), added)
        offsets = self.offsets and self.offsets._replace(users=of_users)
        params = self.params._replace(user_factors=theta, offsets=offsets)
        folded = dataclasses.replace(self, _users=ids, params=params, _added=added)
        if gram is not None:
            vars(folded)["_item_gram"] = gram
        return folded

    @functools.cached_property
    def _item_gram(self) -> np.ndarray | None:
        """`None` for a traced model. It takes longer than all the rest of adding a user, so it is kept."""
        if (x := as_numpy(self.params.item_factors)) is None:
            return None
        x = x.astype(np.float64)
        return x.mT @ x

    def _new_users(self, new: NewRatings, gram: Array | None) -> tuple[Array, Array | None]:
        """For one model: each user's factors and offset, and a posterior's draws of them."""
        x = self.params.item_factors
        gram = matmul(x.T, x) if gram is None and self._loss.is_implicit else gram
        return _fold_in.least_squares(new, self.params, self._loss, gram), None

    def _with_params(self, params: Params) -> Self:
        return dataclasses.replace(self, params=params)

    def _sizes(self) -> dict[str, Any]:
        return {"users": len(self._users), "items": len(self._items), "rank": self.params.item_factors.shape[-1]}


@compiled
def rated_from(grouping: Grouping, items: Array, w: Array, count: int) -> Rated:
    return Rated.of(xp.where(w > 0, items, count).astype(np.int32)[grouping.order], grouping.counts)


@compiled
def remembered(grouping: Grouping, values: Array, items: Array, w: Array, count: int) -> tuple[Rated, Seen]:
    """What a model keeps of its ratings."""
    values, rated = stop_gradient(values[:, 0]), rated_from(grouping, items, w, count)
    limits = xp.stack([xp.min(values, where=w > 0, initial=np.inf), xp.max(values, where=w > 0, initial=-np.inf)])
    return rated, Seen(limits, _item_counts(rated, count))


def _item_counts(rated: Rated, count: int) -> Array:
    return add_at(xp.zeros(count + 1, np.int32), rated.items, xp.ones_like(rated.items))[:count]


def _with_users(known: Labels, new: np.ndarray) -> tuple[Labels, np.ndarray]:
    """All the ids, and for each its place among the `known` ones followed by the `new`. Both are sorted."""
    old, new = comparable(known.values, new)
    old, new = (ids.astype(np.result_type(old, new), copy=False) for ids in (old, new))
    at, source = np.searchsorted(old, new), np.arange(len(old), dtype=np.int32)
    is_known, numbers = old[np.minimum(at, len(old) - 1)] == new, np.arange(len(old), len(old) + len(new))
    source[at[is_known]] = numbers[is_known]
    at = at[~is_known]
    return Labels(np.insert(old, at, new[~is_known])), np.insert(source, at, numbers[~is_known])


def _folded(given: tuple[NewRatings, Array], own: tuple[CoFi, Array | None]) -> tuple[Array, Array | None, Added]:
    """The users' factors and offsets, and the `Added`."""
    (new, source), (model, gram) = given, own
    (_, theta, offsets), (rows, draws) = model.params, model._new_users(new, gram)
    of_users = None if offsets is None else take_from_both(offsets.users, rows[:, -1], source)
    added = _fold_in.appended(model._added, len(model._rated.counts), new.rated, draws, source)
    return take_from_both(theta, rows[:, : theta.shape[1]], source), of_users, added


@compiled
def _clipped(predictions: Array, limits: Float[Array, "*batch 2"]) -> Array:
    low, high = (limits[..., j][(..., *[None] * (predictions.ndim + 1 - limits.ndim))] for j in range(2))
    return xp.clip(predictions, low, high)


def _of(table: Array, index: Array) -> Array:
    """The rows at `index`, and 0 for -1."""
    return take_or(table, index, 0)


def predict(places: tuple[Array, Array], params: Params) -> Array:
    (users, items), (x, theta, offsets) = places, params

    def of_block(pairs: Array, w: Array) -> Array:
        users, items = pairs.T
        products = xp.sum(_of(x, items) * _of(theta, users), axis=1)
        if offsets is None:
            return products
        return products + _of(offsets.users, users) + _of(offsets.items, items) + offsets.mean

    pairs = xp.stack(xp.broadcast_arrays(users, items), axis=-1)
    rows = Rows.of(pairs.reshape(-1, 2), xp.ones(pairs.size // 2, x.dtype))
    return rows.map(of_block, width=2 * x.shape[1], at_least=len(x) + len(theta)).reshape(pairs.shape[:-1])


_Served = tuple[Params, Rated, Seen | None, Added | None]


def _with_counts(wanted: Filter, model: _Served) -> Filter:
    params, rated, seen, _ = model
    if wanted.least is None:
        return wanted
    return wanted._replace(counts=_item_counts(rated, len(params.item_factors)) if seen is None else seen.counts)


def _recommend(asked: tuple[Array, Filter], model: _Served, n: int, exclude_rated: bool) -> tuple[Array, Array]:
    ((x, theta, offsets), rated, _, added), wanted = model, _with_counts(asked[1], model)
    shape, users = (*asked[0].shape, n), asked[0].ravel()
    queries, (in_fit, in_added) = _of(theta, users), stored_at(added, len(rated.counts), users)

    def mask(scores: Array, keys: Array) -> Array:
        if exclude_rated:
            scores = rated.masked(scores, take(in_fit, keys))
            scores = scores if added is None else added.rated.masked(scores, take(in_added, keys))
        return wanted.masked(scores, keys)

    if offsets is None:
        cold = xp.all(queries == 0, axis=1, keepdims=True)
        queries = when(xp.any(cold), lambda: xp.where(cold, xp.mean(theta, axis=0), queries), queries)
        scores, places = best(queries, x, None, n, mask)
        scores = xp.where(cold & (places >= 0), 0, scores)
    else:
        scores, places = best(queries, x, offsets.items, n, mask)
        scores = scores + _of(offsets.users, users)[:, None] + offsets.mean
    return places.reshape(shape), scores.reshape(shape)


def _similar(asked: tuple[Array, Filter], model: _Served, n: int) -> tuple[Array, Array]:
    shape, items, x = (*asked[0].shape, n), asked[0].ravel(), unit(model[0].item_factors)
    queries, wanted = _of(x, items), _with_counts(asked[1], model)

    def mask(scores: Array, keys: Array) -> Array:
        return wanted.masked(set_at(scores, (xp.arange(len(keys)), xp.maximum(take(items, keys), 0)), -np.inf), keys)

    scores, places = best(queries, x, None, n, mask)
    blank = xp.all(queries == 0, axis=1, keepdims=True)
    return xp.where(blank, -1, places).reshape(shape), xp.where(blank, -np.inf, scores).reshape(shape)
