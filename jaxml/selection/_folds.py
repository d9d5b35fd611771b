"""Folds, as the weights of the rows that train and the places of those that test."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxml._core.backend.namespace import in_numpy
from jaxml._core.inputs import settings
from jaxml._core.inputs.vectors import as_groups
from jaxml._core.rows import sampling


def concrete_key(key: Array) -> Any:
    settings.require_concrete("These draws are made on the host, so key cannot be traced. Pass an integer seed.", key)
    return np.asarray(key)


class Fold(NamedTuple):
    """`train` is `None` if it is all the rows that are not in `test`."""

    train: np.ndarray | None
    test: np.ndarray

    def weights(self, w: Any) -> Any:
        """Those of the fit."""
        if self.train is None:
            return w * (np.bincount(self.test, minlength=len(w)) == 0)
        return w * np.bincount(self.train, minlength=len(w)).astype(w.dtype)

    def held_out(self, w: Any, size: int) -> tuple[np.ndarray, Any]:
        """The places of the test rows and their weights, padded to `size`."""
        places = np.pad(self.test, (0, size - len(self.test)), "edge").astype(np.int32)
        return places, w[places] * (np.arange(size) < len(self.test))


def is_leave_one_out(folds: Any) -> bool:
    return isinstance(folds, str) and folds == "loo"


def as_folds(folds: Any, w: np.ndarray, strata: np.ndarray | None, key: Array, groups: Any = None) -> list[Fold]:
    """From a count or from pairs of indices. No test holds a row of weight 0."""
    if is_leave_one_out(folds):  # one fit of all the rows, which then scores them all
        if groups is not None:
            raise ValueError("folds='loo' leaves out one row, and groups asks for more. Pass a count as folds.")
        return [Fold(np.arange(len(w)), np.flatnonzero(w))]
    if isinstance(folds, str):
        raise ValueError(f"folds must be a count, 'loo' or (train, test) pairs, not {folds!r}.")
    settings.require_concrete(
        "Folds are drawn on the host, so folds and groups cannot be traced.",
        folds if isinstance(folds, list | tuple) else None,
        groups,
    )
    if hasattr(folds, "split"):
        raise TypeError("folds must be a count or (train, test) pairs. For a splitter, pass splitter.split(X, y).")
    groups = None if groups is None else as_groups(groups, w)
    if not np.iterable(folds):
        count = settings.count("folds", folds, least=2)
        return _stratified(count, w, strata, key) if groups is None else _grouped(count, w, strata, key, groups)
    found = [_given(place, pair, w) for place, pair in enumerate(folds)]
    if not found:
        raise ValueError("folds is empty. A splitter's split(...) can be gone through only once.")
    for place, fold in enumerate(found if groups is not None else ()):
        if np.isin(groups[fold.test], groups[fold.weights(w) > 0]).any():
            raise ValueError(f"Fold {place} has rows of one group in both train and test. Pass a count as folds.")
    return found


def shuffled(values: np.ndarray, key: Any) -> np.ndarray:
    return values[np.argsort(in_numpy(sampling.random_bits, concrete_key(key), values.shape))]


def _stratified(count: int, w: np.ndarray, strata: np.ndarray | None, key: Array) -> list[Fold]:
    """Shuffled, sorted by stratum and given to the folds in turn, so that their shares differ by at most a row."""
    order = shuffled(np.flatnonzero(w), key)
    if count > len(order):
        raise ValueError(f"folds is {count:,}, but only {len(order):,} rows have weight. Ask for fewer folds.")
    order = order if strata is None else order[np.argsort(strata[order], kind="stable")]
    return [Fold(None, np.sort(order[place::count])) for place in range(count)]


def _grouped(count: int, w: np.ndarray, strata: np.ndarray | None, key: Array, groups: np.ndarray) -> list[Fold]:
    """The largest groups first, each to the fold that has the least share of the group's strata."""
    live = np.flatnonzero(w)
    _, groups, sizes = np.unique(groups[live], return_inverse=True, return_counts=True)
    if count > len(sizes):
        raise ValueError(f"folds is {count:,}, but there are only {len(sizes):,} groups. Ask for fewer folds.")
    strata = np.zeros(len(live), int) if strata is None else strata[live]
    totals = np.bincount(strata)
    members = np.split(strata[np.argsort(groups, kind="stable")], np.cumsum(sizes)[:-1])
    order = shuffled(np.arange(len(sizes)), key)
    shares, fold_of = np.zeros((len(totals), count)), np.zeros(len(sizes), int)
    for turn, group in enumerate(order[np.argsort(-sizes[order], kind="stable")]):
        own, parts = members[group], 1 / totals[members[group]]
        fold_of[group] = turn if turn < count else np.argmin(parts @ shares[own])
        np.add.at(shares[:, fold_of[group]], own, parts)
    return [Fold(None, live[fold_of[groups] == place]) for place in range(count)]


def _given(place: int, pair: Any, w: np.ndarray) -> Fold:
    if not np.iterable(pair) or len(pair := list(pair)) != 2:
        raise TypeError(f"folds must be a count or (train, test) pairs of row indices, and entry {place} is no pair.")
    train, test = (_indices(f"Fold {place}'s {name}", a, w) for name, a in zip(("train", "test"), pair, strict=True))
    if (shared := train[np.isin(train, test)]).size:
        raise ValueError(f"Fold {place} has row {shared[0]} in both train and test, which would flatter its score.")
    is_rest = (np.bincount(np.concatenate([train, test]), minlength=len(w)) == (w > 0)).all()
    return Fold(None if is_rest else train, test)


def _indices(title: str, given: Any, w: np.ndarray) -> np.ndarray:
    index = np.asarray(given)
    index = np.flatnonzero(index) if index.dtype == bool and index.shape == w.shape else index
    if index.size and (index.ndim != 1 or index.dtype.kind not in "iu"):
        raise TypeError(f"{title} must be row indices, not {index.dtype}{list(index.shape)}.")
    index = index.astype(np.int64)
    if index.size and not 0 <= index.min() <= index.max() < len(w):
        raise ValueError(f"{title} has an index out of range: X has {len(w):,} rows, which go by position.")
    if not w[index].any():
        raise ValueError(f"{title} is empty, or has only rows of weight 0.")
    return index[w[index] > 0]
