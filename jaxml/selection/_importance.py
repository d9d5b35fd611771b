"""How much a fitted model relies on each column."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from jaxml._core.backend.linalg import set_at
from jaxml._core.backend.namespace import in_numpy
from jaxml._core.backend.programs import kernel
from jaxml._core.inputs import arrays, frames, settings
from jaxml._core.inputs.calls import on_whole_rows
from jaxml._core.model import Model
from jaxml._core.rows import sampling
from jaxml._core.rows.stream import StandIn
from jaxml._core.tables import Table, Tabular
from jaxml.metrics._undefined import note
from jaxml.selection._folds import concrete_key, shuffled
from jaxml.selection._inputs import last_of
from jaxml.selection._job import Data, trials
from jaxml.selection._scoring import as_scoring


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Importances(Tabular):
    """By how much `metric` gets worse when each of the columns in `names` is shuffled. It prints as a table.

    Attributes:
        mean: over the repeats. Higher means more important, whichever way the metric goes.
        std: over the repeats.
    """

    names: tuple[Any, ...]
    mean: np.ndarray
    std: np.ndarray
    metric: str

    def to_dict(self) -> dict[str, list[Any]]:
        """The table's columns, as `pd.DataFrame` and `pl.DataFrame` take them."""
        return {"name": list(map(str, self.names)), "mean": self.mean.tolist(), "std": self.std.tolist()}

    def _table(self) -> Table:
        order = np.argsort(-self.mean, kind="stable")
        columns = {heading: [column[j] for j in order] for heading, column in self.to_dict().items()}
        return Table(columns, ("", ".4g", ".2g"), [f"How much worse {self.metric} is when the column is shuffled."])


@on_whole_rows
def permutation_importance(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    metric: Any = None,
    repeats: int = 5,
    sample_weight: Any = None,
    offset: Any = None,
    key: Any = 0,
) -> Importances:
    """Shuffle each raw column in turn, and see how much worse the metric gets. Use rows that the fit did not see.

    Columns that stand in for each other share their importance, or hide it.

    Args:
        model: a fitted model or chain.
        X: a frame or a dense array.
        metric: one, as in `cross_validate`.
        offset: `[m]`, for a `glm`.

    >>> from jaxml import linear
    >>> X = np.random.default_rng(0).normal(size=(200, 2))
    >>> permutation_importance(linear.fit(X, X[:, 1]), X, X[:, 1]).mean.round().tolist()
    [0.0, 2.0]
    """
    repeats, key = settings.count("repeats", repeats, most=10**6), concrete_key(settings.as_seed(key))
    message = "permutation_importance needs one fitted model, outside jit, vmap and grad."
    settings.require_concrete(message, model, X, y)
    if not isinstance(model, Model) or model.batch_shape:
        raise TypeError(message)
    if arrays.is_sparse(X) or isinstance(X, StandIn) or last_of(model)._ROLE == "recommender":
        raise TypeError("permutation_importance shuffles the columns of a frame or of a dense array in memory.")
    table, names = _opened(X, getattr(model, "feature_names", None))
    settings.require_concrete("sample_weight decides which rows are drawn, so it cannot be traced.", sample_weight)
    data = Data(X, y, sample_weight, {"offset": offset})
    scoring, live = as_scoring(metric, data, model), np.flatnonzero(data.w)
    baseline, is_undefined = scoring(model, None, live, data.w[live])
    if math.isnan(baseline):
        raise ValueError(f"The metric {scoring.name} is NaN on these rows, which may all have one y.")
    note(is_undefined, " ".join(scoring.causes))

    scores, order = np.empty((len(names), repeats)), np.arange(data.m)
    for repeat in range(repeats):
        order[live] = shuffled(live, in_numpy(sampling.fold_in, key, repeat))
        for j in range(len(names)):
            data.X = _with_shuffled(table, j, order)
            with trials():  # any warning about these rows has been given
                scores[j, repeat] = scoring(model, None, live, data.w[live])[0]
    losses = scores - float(baseline) if scoring.lower_is_better else float(baseline) - scores
    return Importances(names, losses.mean(axis=1), losses.std(axis=1), scoring.name)


def _opened(X: Any, fitted: frames.Names) -> tuple[Any, tuple[Any, ...]]:
    """A narwhals table or an array, and the names of its columns."""
    if frames.is_frame(X):
        return frames.lined_up("X", X, fitted)  # type: ignore[return-value]
    X = arrays.as_table(X)
    if X.ndim != 2:
        raise ValueError(f"X must be a table, with shape [m, n], not {list(X.shape)}.")
    return arrays.for_many_calls(X), frames.names_or_numbers(fitted, X.shape[1])


def _with_shuffled(table: Any, j: int, order: np.ndarray) -> Any:
    if isinstance(table, jax.Array):
        return kernel(_with_column_in_order)(table, np.int32(j), order)
    if isinstance(table, np.ndarray):
        return in_numpy(_with_column_in_order, table, j, order)
    return table.with_columns(table[:, j][order]).to_native()


def _with_column_in_order(table: jax.Array, j: jax.Array, order: jax.Array) -> jax.Array:
    return set_at(table, (slice(None), j), table[order, j])
