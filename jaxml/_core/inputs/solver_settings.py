"""Checks of the settings that iterative fits share."""

from typing import Any

import numpy as np

from jaxml._core.backend import platform
from jaxml._core.backend.chunks import FOREVER
from jaxml._core.backend.control import Scalar
from jaxml._core.backend.namespace import is_traced
from jaxml._core.inputs import arrays, settings, sparse_formats
from jaxml._core.rows import ladder
from jaxml._core.rows.batches import Batches
from jaxml._core.solve.driver import Budget
from jaxml._core.solve.optimizers import Descent


def as_budget(max_steps: Scalar, tol: Scalar | None, history: bool, dtype: Any, tols: tuple[float, float]) -> Budget:
    """Check the settings. `tols` are the defaults in float32 and in float64."""
    steps = settings.count("max_steps", max_steps, least=0, traced=True)
    if settings.flag("history", history) and is_traced(steps):
        raise TypeError("history=True needs a concrete max_steps, which is the length of the history.")
    if history:
        settings.count("With history=True, max_steps", steps, least=0, most=10**8)
        platform.require_memory(64 * steps, f"A history of max_steps={steps:,} costs", "Lower it.")
    default = tols[np.dtype(dtype) == np.float64]
    limit: Any = steps if is_traced(steps) else np.int32(min(steps, FOREVER))
    return Budget(limit, settings.number("tol", default if tol is None else tol, dtype), steps if history else None)


def as_descent(
    optimizer: Any, batch_size: Any, key: Any, unroll: Any, budget: Budget, X: Any, *, has_own_rule: bool = False
) -> Descent | None:
    """`None` for the model's default solver. `X` has a row for each row."""
    key, unroll = settings.as_seed(key), settings.flag("unroll", unroll)
    if optimizer is not None and not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        raise TypeError(f"optimizer must be an optax optimizer, such as optax.adam(1e-2), not {optimizer!r}.")
    if optimizer is None and (unroll or (batch_size is not None and not has_own_rule)):
        raise ValueError(
            f"{'unroll=True' if unroll else 'batch_size'} needs an optimizer, since the default solver does not take "
            "gradient steps. Pass one, such as optimizer=optax.adam(1e-2)."
        )
    if unroll and (is_traced(budget.tol, budget.max_steps) or budget.tol != 0):
        raise ValueError("unroll=True takes a fixed number of steps. Pass tol=0 and a concrete max_steps.")
    batches = None
    if batch_size is not None:
        size = min(settings.count("batch_size", batch_size), X.shape[0])
        batches = Batches(None, np.int32(X.shape[0]), key, size, _most_entries(X, size))  # type: ignore[arg-type]
    steps = settings.count("With unroll=True, max_steps", budget.max_steps, least=0, most=10**7) if unroll else None
    return None if optimizer is None and batches is None else Descent(optimizer, batches, steps)


def _most_entries(X: Any, size: int) -> int | None:
    """In a batch of sparse rows. One that spans two epochs may hold a row twice."""
    if not arrays.is_sparse(X) or is_traced(X):
        return None
    counts = np.sort(np.diff(sparse_formats.as_csr(X).indptr))
    return ladder.round_up(2 * int(counts[-size // 2 :].sum()) + 1)
