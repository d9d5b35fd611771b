"""Ratings as triples, with the users' own ids."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array
from jaxtyping import Float, Int

from jaxml._core.backend.control import at_index, pytree, static
from jaxml._core.backend.linalg import largest_value, segment_sum
from jaxml._core.backend.namespace import in_numpy, is_traced, on_host, standard_modes, xp
from jaxml._core.inputs import arrays, frames, meshes, placement, settings, sparse_formats, validation
from jaxml._core.inputs.frames import is_frame
from jaxml._core.inputs.labels import Labels, as_vector, complete, distinct
from jaxml._core.inputs.precision import warn_if_wiped_out
from jaxml._core.inputs.sharded import Sharded, all_labels
from jaxml._core.inputs.text import listed
from jaxml._core.inputs.vectors import as_weights, check_length, check_vector, on_devices
from jaxml._core.rows import sampling
from jaxml._core.rows.rows import Rows
from jaxml._core.rows.shards import Shardable, Shards, all_or_none, local


@pytree
class Ratings(Shardable):
    """Ratings, built by `from_triples` or `from_matrix`. A pytree, differentiable in `values`.

    Attributes:
        users: for each rating, its index in `user_ids`.
        items: likewise, in `item_ids`.
        values: the ratings.
    """

    users: Int[Array, "ratings"]
    items: Int[Array, "ratings"]
    values: Float[Array, "ratings"]
    _present: Array | None  # from a traced matrix, which entries are ratings
    _users: Labels = static()
    _items: Labels = static()
    _shards: Shards | None = static(default=None)  # the arrays are then padded

    @property
    def user_ids(self) -> np.ndarray:
        """The distinct user ids, sorted."""
        return self._users.values

    @property
    def item_ids(self) -> np.ndarray:
        """The distinct item ids, sorted."""
        return self._items.values

    def __len__(self) -> int:
        return np.shape(self.values)[-1] if self._shards is None else self._shards.m

    @standard_modes()
    def __getitem__(self, index: Any) -> "Ratings":
        """The ratings at `index`, under the same ids: a slice, places, or a mask. Places may be traced, so that `cost`
        takes minibatches."""
        self._require_whole("Indexing")
        if not isinstance(index, slice):
            index = arrays.as_array(frames.plain(index))
            if index.dtype.kind not in "iub" and index.size:
                raise TypeError(f"Ratings are indexed by a slice, places or a mask, not by {index.dtype}.")
            if is_traced(index) and index.dtype == bool:
                raise TypeError("A traced mask cannot pick ratings. Pass it to cost as sample_weight.")
            index = index.ravel() if index.dtype.kind in "iub" else np.zeros(0, np.int32)
            if index.dtype != bool and not is_traced(index) and ((index < -len(self)) | (index >= len(self))).any():
                raise IndexError(f"An index is out of range for {len(self):,} ratings.")
        return _on_device(in_numpy(_at, self, index))

    __iter__ = None  # ratings are no sequence, though they have a length and take an index

    def __repr__(self) -> str:
        count = f"{len(self):,} ratings, " if np.ndim(self.values) else ""
        return f"Ratings({count}{len(self._users):,} users, {len(self._items):,} items)"

    @classmethod
    @standard_modes()
    def from_triples(cls, users: Any, items: Any, values: Any, *, duplicates: str = "error") -> "Ratings":
        """Ratings from three columns of equal length, kept in their order. Ids are numbers, text or dates.

        A pair that is rated more than once is an error, unless `duplicates` is `"last"`, `"mean"` or `"sum"`.
        The merged rating takes the place of the last one. Columns from `jaxml.shard` give sharded ratings.
        """
        if isinstance(values, Sharded) and not is_traced(values):
            with all_or_none(values._shards.peers):
                given = {"users": users, "items": items, "values": values}
                own = [check_vector(name, a, len(values), "values", values._shards) for name, a in given.items()]
                nothing = np.zeros(0, np.int32), np.zeros(0, np.int32), np.zeros(0, values.dtype), None
                ratings = (
                    cls.from_triples(*own, duplicates=duplicates)
                    if len(own[0]) or not len(values)
                    else cls(*nothing, Labels(own[0]), Labels(own[1]))  # type: ignore[arg-type]
                )
                return ratings._sharded(Shards.of(values.mesh, len(ratings)))
        settings.choice("duplicates", duplicates, ["error", "last", "mean", "sum"])
        if is_traced(*(ids for ids in (users, items) if isinstance(ids, jax.Array))):
            raise TypeError("users and items fix the shapes, so they cannot be traced. Build Ratings outside jit.")
        sharding = values.sharding if meshes.mesh_of(values) and not is_traced(values) and values.ndim == 1 else None
        values = as_vector("values", arrays.as_numbers("values", values)[0])
        users, items = as_vector("users", users), as_vector("items", items)
        check_length("items", items, len(users), "users")
        check_length("values", values, len(users), "users")
        (user_ids, users), (item_ids, items) = (distinct(complete("users", users)), distinct(complete("items", items)))
        ratings = _checked(Ratings(users, items, values, None, user_ids, item_ids))  # type: ignore[arg-type]
        ratings = _on_device(_merged(ratings, duplicates))
        return ratings if sharding is None or len(ratings) < len(users) else jax.device_put(ratings, sharding)

    @classmethod
    @standard_modes()
    def from_matrix(cls, Y: Any, R: Any = None, *, rows: str) -> "Ratings":
        """Ratings from a dense or sparse matrix, whose `rows` are `"items"` or `"users"`.

        `R` is 1 where there is a rating. Without it, NaN or an absent sparse entry is unrated. The ids are
        positions, or a frame's column names and pandas index.
        """
        by_user = settings.choice("rows", rows, ["items", "users"]) == "users"
        frame, axes = Y if is_frame(Y) else None, ("index", "columns")
        if is_frame(Y) and is_frame(R) and any(list(getattr(Y, a, ())) != list(getattr(R, a, ())) for a in axes):
            raise ValueError("R must have the index and the columns of Y, in the same order.")
        Y, R = _as_matrix("Y", Y), None if R is None else _as_matrix("R", R)
        if R is not None and R.shape != Y.shape:
            raise ValueError(f"R has shape {list(R.shape)}, but Y has shape {list(Y.shape)}.")
        down, across, values, present = _entries(Y, R)
        ids = [Labels(np.arange(size)) for size in Y.shape]
        if frame is not None:
            ids[0], down = _named("Y's index", getattr(frame, "index", ids[0].values), down)
            ids[1], across = _named("Y's columns", frame.columns, across)
        order = slice(None, None, 1 if by_user else -1)
        return _on_device(_checked(Ratings(*(down, across)[order], values, present, *ids[order])))  # type: ignore

    @standard_modes()
    def split(self, fraction: float, key: Any = 0) -> tuple["Ratings", "Ratings"]:
        """`(train, test)`, where `test` is a random `fraction` of the ratings. Both keep all the ids."""
        self._require_whole("split")
        if is_traced(fraction):
            raise TypeError("fraction fixes a shape, so it cannot be traced. Close over it or make it static.")
        held = round(float(settings.number("fraction", fraction, np.float64, high=1)) * len(self))
        if not 0 < held < len(self):
            raise ValueError(f"A fraction of {fraction} of {len(self):,} ratings leaves train or test empty.")
        seed = settings.as_seed(key)
        with on_host(not is_traced(seed, self)):
            order = xp.argsort(sampling.random_bits(xp.asarray(seed), (len(self),)))
            parts = [at_index(jax.tree.map(xp.asarray, self), xp.sort(part)) for part in (order[held:], order[:held])]
        return _on_device(parts[0]), _on_device(parts[1])

    def _users_with_ratings(self) -> np.ndarray:
        """Their indices or, if that is not known, those of all."""
        return (
            np.arange(len(self._users))
            if is_traced(self.users)
            else np.flatnonzero(np.bincount(np.asarray(self.users)))
        )

    def _require_whole(self, verb: str) -> None:
        if self._shards is not None:
            raise TypeError(f"{verb} needs ratings that are not sharded.")

    def _sharded(self, shards: Shards) -> "Ratings":
        """These ratings, and those of the other processes, under the ids of them all."""
        self._require_whole("jaxml.shard")
        ids = all_labels("users", self._users, shards), all_labels("items", self._items, shards)
        users, items = (
            index if every == own or not len(own) else every.find("ids", own.values)[0][np.asarray(index)]
            for index, own, every in zip((self.users, self.items), (self._users, self._items), ids, strict=True)
        )
        own = Ratings(users, items, self.values, self._present, *ids, shards)
        return jax.tree.map(lambda a: shards.spread(arrays.as_array(a)), own)

    def _rows(
        self, sample_weight: Any, *others: Any, counts: bool, on_device: bool = False, is_batch: bool = False
    ) -> Rows:
        """Rows `(value, item, user, w)`. `others` are as in `placement.for_fit`. Of `counts`, a negative one is
        refused, and 0 is the same as no entry."""
        shards = self._shards
        with all_or_none(None if shards is None or is_traced(self) else shards.peers):
            own = self if shards is None else jax.tree.map(lambda a: a if is_traced(a) else shards.own(a), self)
            values, w, *flagged = own._checked_values(sample_weight, counts, not is_batch)
        if shards is None and not on_device:
            return placement.in_memory(values, (self.items, self.users), w, *flagged, others=others)
        return placement.assemble(values, (self.items, self.users), w, *flagged, shards=shards)

    def _checked_values(self, sample_weight: Any, counts: bool, needs_weight: bool) -> tuple[Any, ...]:
        """The values, the weights, and the ratings that must have no weight."""
        shards, dtype = self._shards, self.values.dtype
        if shards is not None and is_traced(self.values) and sample_weight is None:
            w = shards.real().astype(dtype)
        else:
            w = as_weights(sample_weight, len(self), dtype, "ratings", shards, needs_weight=needs_weight)
        if self._present is not None:
            w = w * arrays.as_array(self._present)
        values = arrays.as_array(self.values)
        values, unusable = validation.features(values[:, None], None, w, tags=validation.InputTags(warns=False))
        negative = values[:, 0] < 0 if counts else None
        if counts and not is_traced(values) and (row := validation.first_with_weight(negative, w)) is not None:  # type: ignore
            raise ValueError(
                f"values holds {values[row, 0]:g} in row {row}, for {_pair(self, row)}. "
                "With implicit=True a value is an amount of use, from 0 up."
            )
        if counts:
            kept = values[:, 0] != 0 if unusable is None else (values[:, 0] != 0) | unusable
            w = (on_devices(w, shards) if is_traced(kept) else w) * (on_devices(kept, shards) if is_traced(w) else kept)
            if needs_weight and shards is None and not is_traced(w) and not w.any():
                raise ValueError(
                    "Every value is 0. With implicit=True a value is an amount of use, so there is no rating."
                )
        return values, w, unusable, negative


def as_ratings(ratings: Any) -> Ratings:
    if not isinstance(ratings, Ratings):
        raise TypeError(
            f"ratings must be cofi.Ratings, not {type(ratings).__name__}. "
            "Build them with Ratings.from_triples or Ratings.from_matrix."
        )
    return ratings


def in_one_place(ratings: Ratings, rows: Rows) -> tuple[Any, Any, Any, Any]:
    """The values, users, items and weights of `rows`. A model remembers who has rated what, so every process needs
    them all in the end."""
    columns = rows.columns[0], ratings.users, ratings.items, rows.w
    columns = columns if rows.shards is None else local(columns)
    _refuse_shared_pairs(ratings, *columns[1:])
    return columns


def _refuse_shared_pairs(ratings: Ratings, users: Any, items: Any, w: Any) -> None:
    """Each process has merged its own repeats. These are the columns of them all."""
    peers = ratings._shards and ratings._shards.peers
    if not (peers and peers.is_multi_process) or is_traced(users, items, w):
        return
    count = len(ratings.item_ids)
    pairs = np.sort((np.asarray(users, np.int64) * count + np.asarray(items))[np.asarray(w) > 0])
    if (repeated := pairs[1:][np.diff(pairs) == 0]).size:
        user, item = ratings.user_ids[repeated[0] // count], ratings.item_ids[repeated[0] % count]
        raise ValueError(
            f"The pair of user {listed([user])} and item {listed([item])} is rated in more than one process. "
            "Give all the ratings of a user to the same one."
        )


def _at(ratings: Ratings, index: Any) -> Ratings:
    """A traced place that is out of range gives a value of NaN."""
    found = at_index(jax.tree.map(xp.asarray, ratings), index)
    if not is_traced(index):
        return found
    return dataclasses.replace(found, values=jnp.asarray(ratings.values).at[index].get(mode="fill", fill_value=np.nan))


def _pair(ratings: Ratings, row: Any) -> str:
    user, item = ratings.user_ids[ratings.users[row]], ratings.item_ids[ratings.items[row]]
    return f"user {listed([user])} and item {listed([item])}"


def _checked(ratings: Ratings) -> Ratings:
    if len(ratings) == 0:
        raise ValueError("There are no ratings.")
    dtype = arrays.float_dtype(ratings.values.dtype)
    if not is_traced(ratings.values):
        bad = ~(np.abs(np.asarray(ratings.values, np.float64)) <= largest_value(dtype))
        if bad.any():
            fault, _ = arrays.describe_unusable(float(ratings.values[np.argmax(bad)]), dtype)
            row = np.argmax(bad)
            raise ValueError(f"values holds {fault} in row {row}, for {_pair(ratings, row)}. Drop that rating.")
    warn_if_wiped_out("values", ratings.values, dtype)
    return dataclasses.replace(ratings, values=ratings.values.astype(dtype))  # a copy


def _on_device(ratings: Ratings) -> Ratings:
    with jax.ensure_compile_time_eval():
        if not is_traced(ratings):
            return jax.device_put(ratings)
        return jax.tree.map(lambda a: a if is_traced(a) else jax.device_put(a), ratings)


def _merged(ratings: Ratings, duplicates: str) -> Ratings:
    pairs = ratings.users.astype(np.int64) * len(ratings.item_ids) + ratings.items
    if np.diff(np.sort(pairs)).all():
        return ratings
    _, from_end, group, counts = np.unique(pairs[::-1], return_index=True, return_inverse=True, return_counts=True)
    group, last = group[::-1], np.sort(len(pairs) - 1 - from_end)
    if duplicates == "error":
        rows = np.flatnonzero(group == group[np.argmax(counts[group] > 1)])
        raise ValueError(
            f"The pair of {_pair(ratings, rows[0])} is rated more than once, in rows {listed(rows)}. "
            "Pass duplicates='last', 'mean' or 'sum'."
        )
    values = ratings.values[last]
    if duplicates != "last":
        with on_host(not is_traced(values)):
            values = segment_sum(xp.asarray(ratings.values), group, len(counts))[group[last]]
        values = values / counts[group[last]].astype(values.dtype) if duplicates == "mean" else values
    return dataclasses.replace(ratings, users=ratings.users[last], items=ratings.items[last], values=values)


def _as_matrix(name: str, matrix: Any) -> Any:
    if arrays.is_sparse(matrix):
        matrix = sparse_formats.as_scipy(sparse_formats.checked(matrix))
        given, matrix = matrix, scipy.sparse.csr_array(matrix, copy=True)
        matrix.sum_duplicates()
        if given.format == "coo" and matrix.nnz < given.nnz:
            places, counts = np.unique(np.column_stack(given.coords), axis=0, return_counts=True)
            raise ValueError(
                f"{name} has more than one entry at {places[np.argmax(counts)].tolist()}. To add them up, call its "
                "sum_duplicates(); for other choices, use Ratings.from_triples."
            )
    else:
        matrix, _ = arrays.as_numbers(name, matrix)
        matrix = arrays.as_array(matrix)
    if matrix.ndim != 2:
        raise ValueError(f"{name} must be 2-D, not of shape {list(matrix.shape)}.")
    return matrix


def _entries(Y: Any, R: Any) -> tuple[np.ndarray, np.ndarray, Any, Array | None]:
    """The row, column and value of each rating. If which they are is traced: of every entry, with a mask."""
    if is_traced(Y if R is None else R):
        Y = Y.toarray() if arrays.is_sparse(Y) else Y
        present = ~jnp.isnan(Y) if R is None else R != 0
        down, across = np.indices(Y.shape, np.int32).reshape(2, -1)
        return down, across, jnp.where(present, Y, 0).ravel(), present.ravel()
    if R is not None:
        marks = R.data if arrays.is_sparse(R) else R
        if not ((marks == 0) | (marks == 1)).all():
            raise ValueError("R must hold only 0 and 1. To weigh ratings, pass sample_weight to cost or fit.")
        down, across = R.nonzero()
    elif arrays.is_sparse(Y):
        stored = Y.tocoo()
        down, across = (axis[~np.isnan(stored.data)] for axis in stored.coords)
    else:
        down, across = np.nonzero(~np.isnan(Y))
    return down.astype(np.int32), across.astype(np.int32), Y[down, across] if len(down) else np.zeros(0), None


def _named(name: str, ids: Any, positions: np.ndarray) -> tuple[Labels, np.ndarray]:
    labels, index = distinct(complete(name, as_vector(name, ids)))
    if len(labels) < len(index):
        raise ValueError(f"{name} holds an id twice.")
    return labels, index[positions]
