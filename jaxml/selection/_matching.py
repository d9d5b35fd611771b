"""Clusters and components have no order of their own, and principal axes no sign. So each fold or resample gets those
of the fit of all the rows, by comparing what both make of the same rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxml._chain import Chain, Prepared
from jaxml._core.backend.control import any_lane, stop_gradient, while_loop
from jaxml._core.backend.linalg import matmul, safe_divide, safe_sqrt, segment_sum
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled
from jaxml._core.model import Model
from jaxml.features._steps import through
from jaxml.selection._job import Job, trials
from jaxml.selection._scoring import seen_by_last


def matched_fit(job: Job, like: Model) -> Callable[[Any], tuple[Any, Prepared | None]]:
    """The fit as a function of the weights, with its parts in the order of `like`'s. A chain's step is matched before
    the next one is fitted to its outputs."""
    steps, X = getattr(like, "steps", (like,)), job.X
    places = [place for place, step in enumerate(steps) if getattr(step, "_interchangeable", 0)]
    references = {}
    with trials():
        for place in range(max(places, default=-1) + 1):
            X = through(steps[place - 1], X, job.sample_weight) if place else X
            if place in places:
                references[place] = steps[place]._signature(X, job.w), steps[place]._interchangeable

    def matched(place: int, step: Any, X: Any) -> Any:
        if place not in references:
            return step
        own = stop_gradient(step)._signature(X, job.w)
        return _reordered(step, *_matching(own, step._interchangeable, *references[place], job.w))

    def fit(w: Any) -> tuple[Any, Prepared | None]:
        with trials():
            fit_last, prepared = job.on(w, matched)
            model, last = fit_last({}), len(steps) - 1
            if last not in references:
                return model, prepared
            X = seen_by_last(job, model, prepared)
            if isinstance(model, Chain):
                return model._ending_in(matched(last, model.steps[-1], X)), prepared
            return matched(last, model, X), prepared

    return fit


@compiled
def _reordered(model: Any, order: Int[Array, "k"], signs: Float[Array, "k"]) -> Any:
    return model._reordered(order, signs)


@compiled
def _matching(own: Array, k: int, reference: Array, known: int, w: Array) -> tuple[Array, Array]:
    """For each part of the reference, the model's own that is most like it, and the sign that makes them agree. The
    signatures are each row's cluster, or its coordinates."""
    if own.ndim == 1:
        similarity = segment_sum(w, xp.maximum(reference, 0) * k + xp.maximum(own, 0), known * k).reshape(known, k)
    else:
        a, b = (safe_divide(z, safe_sqrt(matmul(w, z * z))) for z in (reference, own))
        similarity = matmul(a.T * w, b)
    both = min(k, known)
    similarity = xp.nan_to_num(similarity[:both, :both])
    order = _greedy_pairs(abs(similarity))
    signs = xp.where(similarity[xp.arange(both), order] < 0, -1, 1)
    return xp.concatenate([order, xp.arange(both, k)]), xp.concatenate([signs, xp.ones(k - both, signs.dtype)])


def _greedy_pairs(similarity: Float[Array, "k k"]) -> Int[Array, "k"]:
    """A column for each row. Each round pairs the rows and columns that are each other's best among those left."""
    places = xp.arange(len(similarity), dtype=np.int32)

    def pair(order: Array) -> Array:
        is_taken = xp.any(order[:, None] == places, axis=0)
        left = xp.where((order >= 0)[:, None] | is_taken, -1, similarity)
        best = xp.argmax(left, axis=1).astype(np.int32)
        return xp.where((order < 0) & (xp.argmax(left, axis=0)[best] == places), best, order)

    return while_loop(lambda order: any_lane(xp.any(order < 0)), pair, xp.full_like(places, -1))
