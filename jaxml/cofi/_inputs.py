"""Looking up ids, and checks of the filters `among`, `exclude` and `min_count`."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxml._core.backend import compat
from jaxml._core.backend.namespace import is_traced
from jaxml._core.inputs import frames
from jaxml._core.inputs.labels import Labels, as_vector, complete, exact, split_missing
from jaxml.cofi._ranking import Rated


def find(name: str, known: Labels, ids: Any) -> Any:
    """The index of each id, or -1."""
    if isinstance(ids, compat.Tracer):
        return jnp.where(*known.find(name, ids)[::-1], -1)
    ids = list(ids) if isinstance(ids, set | frozenset) else ids
    ids = as_vector(name, ids) if frames.is_frame(ids) else frames.plain(ids)
    shape = np.shape(ids)
    index, found = known.find(name, complete(name, as_vector(name, ids if len(shape) == 1 else exact(ids).ravel())))
    return np.where(found, index, -1).reshape(shape)


def as_lists(name: str, given: Any, items: Labels, queries: Any, owners: Labels) -> Rated | None:
    """One list of item ids, or one for each of the `queries`, which are indices of `owners`."""
    if given is None:
        return None
    if isinstance(given, Mapping):
        raise TypeError(f"{name} must be item ids, or a list of them for each query in order, not a mapping.")
    if isinstance(given, compat.Tracer):
        _refuse_mask(name, given, items)
        places = find(name, items, given).reshape(-1, given.shape[-1] if given.ndim else 1)
        index, counts, is_shared = places.ravel(), np.full(len(places), places.shape[1]), given.ndim < 2
    else:
        rows = _listed(name, given)
        if is_shared := not _is_nested(rows):
            rows = [rows]
        else:
            _refuse_other_order(name, given, queries, owners)
        vectors = list(_vectors(name, rows))
        groups = itertools.groupby(filter(len, vectors), lambda vector: vector.dtype)  # joined, 1 and "1" would merge
        parts = [_known(name, items, np.concatenate(list(group))) for _, group in groups]
        index, counts = np.concatenate([np.zeros(0, np.int32), *parts]), np.array(list(map(len, vectors)), int)
    if not is_shared:
        _check_count(name, len(counts), queries.shape, "lists")
    on = jnp if is_traced(index) else np
    # An unknown id is out of range, and so is one more at the end, which keeps the array from being empty.
    index = on.append(on.where(index < 0, len(items), index), np.int32(len(items))).astype(np.int32)
    return Rated(index, (np.cumsum(counts) - counts).astype(np.int32), counts.astype(np.int32))  # type: ignore


def as_least(min_count: Any, shape: tuple[int, ...]) -> Any:
    """`None` if it rules out nothing."""
    least = min_count if is_traced(min_count) else np.asarray(frames.plain(min_count))
    if least.size and least.dtype.kind not in "iu":
        raise TypeError(f"min_count must be a whole number, or one for each query, not {min_count!r}.")
    if least.ndim:
        _check_count("min_count", least.size, shape, "numbers")
    if is_traced(least):
        return least.ravel().astype(np.int32)
    if (least < 0).any():
        raise ValueError(f"min_count must be at least 0, not {least.min()}.")
    return np.minimum(least.ravel().astype(np.uint64), 2**31 - 1).astype(np.int32) if least.any() else None


def _is_list(value: Any) -> bool:
    return np.iterable(value) and not isinstance(value, str | bytes)


def _is_nested(values: Any) -> bool:
    if getattr(values, "dtype", np.dtype(object)) != np.dtype(object):
        return values.ndim > 1
    return any(map(_is_list, values))


def _vectors(name: str, rows: Any) -> Iterator[np.ndarray]:
    """The innermost lists. A left join leaves a missing value where there is none."""
    for row in rows:
        if not _is_list(row) and frames.is_missing(row) and name == "among":
            raise ValueError("among has a missing value in place of a list. Give [] for no items, or all item_ids.")
        row = _listed(name, row)
        yield from _vectors(name, row) if _is_nested(row) else [as_vector(name, row)]


def _refuse_mask(name: str, ids: Any, items: Labels) -> None:
    if ids.dtype == bool and items.values.dtype != bool:
        raise TypeError(f"{name} must hold item ids, not booleans. For a mask, pass model.item_ids[mask].")


def _refuse_other_order(name: str, given: Any, queries: Any, owners: Labels) -> None:
    """Lists go by position, which a pandas series that is indexed by the queries' ids would hide."""
    index = getattr(given, "index", None)
    if is_traced(queries) or not hasattr(index, "dtype") or type(index).__name__ == "RangeIndex":
        return
    with contextlib.suppress(TypeError):  # an index of another type holds no ids
        own, asked = find(name, owners, index), queries.ravel()
        if np.array_equal(np.sort(own), np.sort(asked)) and (own != asked).any():
            raise ValueError(f"{name} is indexed by the same ids, in another order. Line it up with {name}.loc[ids].")


def _listed(name: str, given: Any) -> Any:
    """As a list or an array. One id becomes a list of one."""
    if frames.is_frame(given):
        return as_vector(name, given) if np.shape(given)[1] == 1 else np.asarray(given)
    if (series := frames.as_series(given)) is not None:
        return series.to_list() if series.dtype.is_nested() else frames.plain(given)
    if hasattr(given, "__array__"):
        return np.atleast_1d(frames.plain(given))
    return list(given) if _is_list(given) else [given]


def _known(name: str, items: Labels, ids: np.ndarray) -> np.ndarray:
    """A missing id, such as that of an unfilled place, is one more that is unknown."""
    ids, missing = split_missing(name, ids, allow_all=True)
    if missing is not None and missing.all():
        return np.full(len(ids), -1)
    _refuse_mask(name, ids, items)
    index, found = items.find(name, ids)
    return np.where(found if missing is None else found & ~missing, index, -1)


def _check_count(name: str, count: int, shape: tuple[int, ...], things: str) -> None:
    if count != (queries := int(np.prod(shape))):
        raise ValueError(f"{name} has {count:,} {things} for {queries:,} queries. Give one for each, or one for all.")
