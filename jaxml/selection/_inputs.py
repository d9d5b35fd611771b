"""Reading the arguments of a search, which may be traced: its grid, and the labels that it is scored by."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxml._chain import Chain
from jaxml._core.backend.compat import Tracer
from jaxml._core.backend.namespace import in_numpy, xp
from jaxml._core.inputs.labels import Labels, as_vector
from jaxml._core.inputs.vectors import check_length, check_vector, label_indices
from jaxml.selection._job import Data

_MOST_FITS = 10**7


def as_grid(grid: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """Each setting's values as a list or, if they are traced, as a vector."""
    if not isinstance(grid, Mapping | None):
        raise TypeError(f"grid must map settings to their values, as in {{'l2': [0.1, 1, 10]}}, not {grid!r}.")
    found: dict[str, Any] = {}
    for name, values in (grid or {}).items():
        if isinstance(values, str | Mapping) or not np.iterable(values):
            raise TypeError(f"grid[{name!r}] must be a list of values, not {values!r}.")
        if name in keywords or name == "sample_weight":
            raise TypeError(f"{name} is an argument of the call, so it cannot also be in grid.")
        if isinstance(values, Tracer):
            found[name] = values
        elif getattr(values, "ndim", 0) == 1:
            found[name] = np.asarray(values).tolist()
        else:
            each = list(itertools.islice(values, _MOST_FITS + 1))
            found[name] = jnp.asarray(each) if any(isinstance(value, Tracer) for value in each) else each
        if getattr(found[name], "ndim", 1) != 1:
            raise TypeError(f"grid[{name!r}] is traced, so each of its values must be one number.")
        if not len(found[name]):
            raise ValueError(f"grid[{name!r}] is empty.")
    if math.prod(map(len, found.values())) > _MOST_FITS:
        raise ValueError(f"grid has over {_MOST_FITS:,} combinations, which is the limit. Try fewer values.")
    return found


def last_of(model: Any) -> Any:
    return model.steps[-1] if isinstance(model, Chain) else model


def strata(job: Data, like: Any) -> np.ndarray | None:
    """The index of each row's class, if `y` holds the labels of a classifier or of anomalies, and is not traced."""
    known = classes_of(last_of(like))
    return None if job.y is None or known is None or isinstance(job.y, Tracer) else indexed_labels(job, known)[1]


def classes_of(model: Any) -> Labels | None:
    if model._ROLE == "classifier":
        return model._labels
    return Labels(np.arange(2)) if model._ROLE == "detector" else None  # 1 marks an anomaly


def indexed_labels(job: Data, known: Labels | None) -> tuple[Labels, np.ndarray]:
    y = _likeliest(job, known) if is_soft(job.y) and known is not None else as_vector("y", job.y)
    check_length("y", y, job.m, "X")
    return label_indices(y, known, job.known_w)[:2]


def is_soft(y: Any) -> bool:
    shape: Any = np.shape(y[:1]) if isinstance(y, list | tuple) else getattr(y, "shape", ())
    return len(shape) == 2 and shape[1] > 1


def _likeliest(job: Data, known: Labels) -> np.ndarray:
    index = finite_values("y", job.y, job, 0).argmax(axis=1)
    return known.decode(index) if isinstance(index, Tracer) else known.values[index]


def finite_values(name: str, values: Any, job: Data, elsewhere: float) -> np.ndarray:
    """Numbers for each row, which at weight 0 may have been anything."""
    values = check_vector(name, values, job.m, "X", None, numbers=True, several=True)
    return in_numpy(lambda values: xp.where(xp.isfinite(values), values, elsewhere), values)
