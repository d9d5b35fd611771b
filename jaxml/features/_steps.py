"""Fitting one transform and passing a table through it, for `jaxml.chain` and `on`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxml._core.backend.control import pytree, static
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled
from jaxml._core.info import IS_TRIAL
from jaxml._core.inputs import frames
from jaxml._core.inputs.frames import Names
from jaxml._core.inputs.results import as_numpy
from jaxml._core.inputs.settings import takes
from jaxml._core.inputs.sharded import Sharded, shard
from jaxml._core.model import Model, TableModel
from jaxml.features._inputs import ignores_traced_weights
from jaxml.features._polynomial import Products, polynomial


@compiled
def worst(codes: list[Array]) -> Array:
    return functools.reduce(xp.maximum, codes)


def ignores_weights(fit: Callable[..., Any], m: int, model: Any) -> bool:
    """Whether `fit(sample_weight=...)`, which gave `model`, gives it again when none of its `m` rows has weight."""
    try:
        with np.errstate(all="ignore"):
            other = fit(sample_weight=np.zeros(m, np.float32))
    except ValueError:
        return False
    return as_numpy(model) is None or all(map(np.array_equal, jax.tree.leaves(model), jax.tree.leaves(other)))


def fitted(
    title: str,
    prepare: Callable[..., Any],
    X: Any,
    names: Names,
    weights: dict[str, Any],
    adjust: Callable[[Any, Any], Any] | None = None,
) -> tuple[Any, Any]:
    """A step, and `X` after it. `title` names it in an error, and `adjust(step, X)` may change it first."""
    if isinstance(prepare, functools.partial) and prepare.func is polynomial:
        step = named(Products.of(X, *prepare.args, **prepare.keywords), names)
        return step, step.transform(X)
    weighted = takes(prepare, "sample_weight")
    step = prepare(X, **weights) if weighted else prepare(X)
    if not isinstance(step, Model):
        return Function(prepare, frames.lined_up("X", X)[1] if frames.is_frame(X) else None), step
    if not hasattr(step, "transform"):
        raise TypeError(f"{title} gives a {type(step).__name__}, which has no transform.")
    ignored = not weighted or ignores_traced_weights(weights, step)
    if hasattr(step, "_through"):  # whose own step has been checked
        ignored = not weighted
    elif weights and IS_TRIAL.get() and not ignored:
        ignored = ignores_weights(functools.partial(prepare, X), len(weights["sample_weight"]), step)
    if weights and ignored:
        raise TypeError(
            f"{title} does not use sample_weight, so it would learn from rows that are held out. "
            "Give it its settings with functools.partial, as in partial(pca.fit, k=2), or pass sample_weight on."
        )
    step = step if adjust is None else adjust(step, X)
    return named(step, names), through(step, X, weights.get("sample_weight"))


def named(step: Any, names: Names) -> Any:
    unnamed = names is not None and isinstance(step, TableModel | Products) and step.feature_names is None
    return dataclasses.replace(step, feature_names=names) if unnamed else step


def through(step: Any, X: Any, sample_weight: Any) -> Any:
    """`step.transform(X)`, where a row of weight 0 may hold anything. Sharded rows stay so."""
    if hasattr(step, "_prepared"):
        return through(step.steps[-1], step._prepared(X, sample_weight), sample_weight)
    if hasattr(step, "_through"):
        return step._through(X, sample_weight)
    Z = step.transform(step._counted(X, sample_weight) if hasattr(step, "_counted") else X)
    return shard(Z, mesh=X._shards.peers) if isinstance(X, Sharded) else Z


@pytree
class Function:
    """A step that learns nothing."""

    function: Callable[[Any], Any] = static()
    feature_names: Names = static()

    def transform(self, X: Any) -> Any:
        by_name = self.feature_names is not None and frames.is_frame(X)
        return self.function(frames.lined_up("X", X, self.feature_names)[0].to_native() if by_name else X)

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", "function")
