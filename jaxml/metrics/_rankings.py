"""Metrics of recommendations. They work on ids of any type, on the host."""

from typing import Any

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.linalg import nan_unless, widened
from jaxml._core.backend.namespace import in_numpy, to_device, xp
from jaxml._core.inputs import arrays, frames, settings
from jaxml._core.inputs.calls import on_any_rows
from jaxml._core.inputs.vectors import as_weights, check_length


@on_any_rows
def recall_at_k(relevant_id_lists: Any, recommended_ids: Any, k: int, *, sample_weight: Any = None) -> Float[Array, ""]:
    """The share of a user's relevant ids that are among the first `k` recommended, averaged over users.

    Both arguments have an entry per user, in the same order. A user with no relevant id is left out.
    """
    hits, relevant, w = _hits(relevant_id_lists, recommended_ids, k, sample_weight)
    return _mean(hits.sum(axis=1) / np.maximum(relevant, 1), relevant, w)


@on_any_rows
def ndcg_at_k(relevant_id_lists: Any, recommended_ids: Any, k: int, *, sample_weight: Any = None) -> Float[Array, ""]:
    """`Σ 1 / log₂(1 + place)` over the hits among the first `k`, as a share of the most possible, averaged over users.

    The arguments are those of `recall_at_k`.
    """
    hits, relevant, w = _hits(relevant_id_lists, recommended_ids, k, sample_weight)
    most = np.clip(relevant, 1, min(k, relevant.max()))
    gains = 1 / np.log2(2 + np.arange(max(most.max(), hits.shape[1])))
    return _mean(hits @ gains[: hits.shape[1]] / np.cumsum(gains)[most - 1], relevant, w)


def _mean(scores: np.ndarray, relevant: np.ndarray, w: Array) -> Array:
    def mean(w: Array) -> Array:
        return nan_unless(xp.all(w >= 0), xp.sum(widened(w) * scores) / xp.sum(widened(w) * (relevant > 0)))

    settings.refuse(lambda w: not (w * relevant).any(), "No user has a relevant id.", w)
    return to_device(in_numpy(mean, w), w.dtype)


def _hits(
    relevant_id_lists: Any, recommended_ids: Any, k: int, sample_weight: Any
) -> tuple[np.ndarray, np.ndarray, Any]:
    """Whether each place holds a relevant id for the first time, each user's count of those, and the weights."""
    k = settings.count("k", k)
    relevant = [set(ids) for ids in _lists("relevant_id_lists", relevant_id_lists)]
    recommended = [ids[:k] for ids in _lists("recommended_ids", recommended_ids)]
    check_length("recommended_ids", recommended, len(relevant), "relevant_id_lists")
    if gaps := [user for user, ids in enumerate(relevant) if any(map(frames.is_missing, ids))]:
        raise ValueError(f"relevant_id_lists holds a missing value in row {gaps[0]}. Drop it.")
    if not any(relevant):
        raise ValueError("No user has a relevant id.")
    if len({isinstance(next(iter(ids)), str) for ids in (*relevant, *recommended) if ids}) > 1:
        raise TypeError("The ids mix text and numbers, which never match. Convert them to one type.")
    counts = np.array([len(ids) for ids in relevant])
    hits = np.zeros((len(relevant), max(map(len, recommended))), bool)
    for row, wanted, ids in zip(hits, relevant, recommended, strict=True):
        row[[ids.index(found) for found in wanted.intersection(ids)]] = True
    w = as_weights(sample_weight, len(relevant), arrays.float_dtype(np.float64), "relevant_id_lists")
    return hits, counts, w


def _lists(name: str, lists: Any) -> list[list[Any]]:
    message = f"{name} is traced, and ids are matched on the host. Call this outside jit and vmap."
    settings.require_concrete(message, lists if isinstance(lists, Array) else None)
    if isinstance(lists, tuple) and any(getattr(part, "ndim", 1) > 1 for part in lists):
        raise TypeError(f"{name} must be the ids alone, not (ids, scores).")
    lists = lists if (series := frames.as_series(lists)) is None else series.to_list()
    lists = np.asarray(lists) if hasattr(lists, "__array__") else lists
    if isinstance(lists, dict) or any(isinstance(ids, str) or not np.iterable(ids) for ids in lists):
        raise TypeError(f"{name} must hold a list of ids for each user, in order.")
    return [np.asarray(frames.plain(ids)).tolist() if hasattr(ids, "__array__") else list(ids) for ids in lists]
