"""Metrics of clusterings."""

from typing import Any

from jax import Array
from jaxtyping import Float

from jaxml._core.backend.linalg import eps, nan_unless
from jaxml._core.backend.namespace import in_numpy, xp
from jaxml._core.backend.programs import compiled
from jaxml._core.evaluation import evaluate
from jaxml._core.inputs import checks, placement
from jaxml._core.inputs.calls import on_any_rows, on_whole_rows
from jaxml._core.inputs.labels import as_vector, distinct
from jaxml._core.inputs.results import as_numpy
from jaxml._core.inputs.validation import IN_MEMORY
from jaxml._core.math.silhouette import silhouette as mean_silhouette
from jaxml._core.rows.rows import Rows, weight_by_label
from jaxml.metrics import _inputs
from jaxml.metrics._undefined import note


@on_whole_rows
def silhouette(X: Any, labels: Any, *, classes: Any = None, sample_weight: Any = None) -> Float[Array, ""]:
    """The mean of `(b - a) / max(a, b)`, from -1 to 1. Time grows as m², and memory as m.

    `a` is a row's mean distance to the rest of its cluster, and `b` to the nearest other cluster; a row that is
    alone scores 0. Traced labels need `classes`, a count or the labels.
    """
    data, known = checks.check_labelled(X, labels, sample_weight, None, classes, tags=IN_MEMORY, name="labels")
    (index,), clusters = data.labels, len(known)
    if as_numpy(index) is not None:  # `classes` may name many that do not occur
        present, index = distinct(index)
        data, clusters = data._replace(labels=(index,)), len(present)
    sizes = in_numpy(lambda index, w: weight_by_label(index, xp.where(w > 1, 2, xp.sign(w)), clusters), index, data.w)
    note((sizes != 0).sum() < 2, "silhouette is undefined, since only one cluster has rows. It is NaN.")
    note((sizes <= 1).all(), "silhouette is undefined, since each row is alone in its cluster. It counts as 0.")
    return evaluate(_silhouette, placement.for_one_pass(data), clusters)


@compiled
def _silhouette(rows: Rows, clusters: int) -> Array:
    return nan_unless(rows.valid, mean_silhouette(rows, clusters))


@on_any_rows
def adjusted_rand(y_true: Any, y_pred: Any, *, sample_weight: Any = None) -> Float[Array, ""]:
    """How well two clusterings agree on which pairs of rows belong together: 1 for the same, about 0 by chance.

    The names of the clusters do not matter, and the two may be of different types.
    """
    y_true, y_pred = as_vector("y_true", y_true), as_vector("y_pred", y_pred)
    w = _inputs.weights(y_true, y_pred, sample_weight)
    (first, a), (second, b) = _inputs.labels("y_true", y_true, w), _inputs.labels("y_pred", y_pred, w)
    first, second = map(_inputs.ranks, (first, second))
    unless = "adjusted_rand is undefined, since both have one cluster, or one for each row. It counts as 1."
    return _inputs.measure(_rand, (first[:, None], second), w, [a, b], unless=unless)


def _rand(rows: Rows) -> tuple[Array, Array]:
    (first, second, w), total = (rows.columns[0][:, 0], *rows.vectors), rows.weight

    def share_of_pairs(*labels: Any) -> Any:
        """The share of ordered pairs of rows, a row with itself included, that have all `labels` in common."""
        order = xp.lexsort(labels)
        starts = sum(xp.append(True, y[order][1:] != y[order][:-1]).astype(int) for y in labels) > 0
        return xp.sum((weight_by_label(xp.cumsum(starts) - 1, w[order], len(w)) / total) ** 2)

    itself = xp.sum(w * xp.minimum(w, 1)) / total**2
    both, one, other, pairs = (
        a - itself for a in (share_of_pairs(first, second), share_of_pairs(first), share_of_pairs(second), 1)
    )
    spread = one * (pairs - other) + other * (pairs - one)
    same = (both == one) & (both == other)
    return xp.where(same, 1, 2 * (both * pairs - one * other) / xp.where(same, 1, spread)), same & (
        abs(spread) <= 4 * eps(w.dtype) * pairs
    )
