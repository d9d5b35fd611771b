"""Metrics of clusterings."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.data import inputs
from jaxml._core.data.labels import as_vector
from jaxml._core.data.rows import Rows
from jaxml._core.data.validation import IN_MEMORY
from jaxml._core.silhouette import silhouette as mean_silhouette
from jaxml._core.tracing import is_traced
from jaxml.metrics import _inputs


def silhouette(X: Any, labels: Any, *, classes: Any = None, sample_weight: Any = None) -> Float[Array, ""]:
    """The mean of `(b - a) / max(a, b)`, from -1 to 1. Time grows as m², and memory as m.

    `a` is a row's mean distance to the rest of its cluster, and `b` to the nearest other cluster; a row that is
    alone scores 0. Traced labels need `classes`, a count or the labels.
    """
    rows, _, known = inputs.labelled(X, labels, sample_weight, None, classes, tags=IN_MEMORY, name="labels")
    return mean_silhouette(rows, len(known))


def adjusted_rand(y_true: Any, y_pred: Any, *, sample_weight: Any = None) -> Float[Array, ""]:
    """How well two clusterings agree on which pairs of rows belong together: 1 for the same, about 0 by chance.

    The names of the clusters do not matter, and the two may be of different types.
    """
    y_true, y_pred = as_vector("y_true", y_true), as_vector("y_pred", y_pred)
    w = _inputs.weights(y_true, y_pred, sample_weight)
    (first, a), (second, b) = _inputs.labels("y_true", y_true, w), _inputs.labels("y_pred", y_pred, w)
    first, second = (y if is_traced(y) else np.unique(y, return_inverse=True)[1] for y in (first, second))
    if is_traced(first, second, w):
        return _traced_rand(inputs.assemble(first[:, None], (second,), w, a, b))
    return jnp.asarray(_rand(np, first, second, w.astype(np.float64)), w.dtype)


@jax.jit
def _traced_rand(rows: Rows) -> Array:
    first, second, w = rows.columns
    return _rand(jnp, first[:, 0], second, w) + 0 * rows.weight


def _rand(xp: Any, first: Any, second: Any, w: Any) -> Any:
    """In `xp`, NumPy or `jax.numpy`, so that concrete labels are counted in float64."""
    total = xp.sum(w)

    def together(*labels: Any) -> Any:
        """The share of ordered pairs of rows, a row with itself included, that have all `labels` in common."""
        order = xp.lexsort(labels)
        starts = sum(xp.append(True, y[order][1:] != y[order][:-1]).astype(int) for y in labels) > 0
        size = {} if xp is np else {"length": len(w)}
        return xp.sum((xp.bincount(xp.cumsum(starts) - 1, w[order], **size) / total) ** 2)

    itself = xp.sum(w * xp.minimum(w, 1)) / total**2
    both, one, other, pairs = (a - itself for a in (together(first, second), together(first), together(second), 1))
    spread = one * (pairs - other) + other * (pairs - one)
    same = (both == one) & (both == other)
    return xp.where(same, 1, 2 * (both * pairs - one * other) / xp.where(same, 1, spread))
