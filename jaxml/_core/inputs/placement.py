"""From checked arguments to `Rows`, for a fit or for a loss."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxml._core.backend import platform
from jaxml._core.backend.linalg import nan_unless, set_at
from jaxml._core.backend.namespace import is_concrete, is_traced, xp
from jaxml._core.backend.programs import compiled, kernel
from jaxml._core.info import Info
from jaxml._core.inputs import arrays, checks, validation
from jaxml._core.inputs.checks import Checked
from jaxml._core.inputs.sparse_formats import compacted
from jaxml._core.rows.rows import Rows
from jaxml._core.rows.stream import Reader
from jaxml._core.rows.tiles import SHORT_ROW
from jaxml._core.solve.status import Status


def for_fit(data: Checked, *others: Any, may_compress: bool, on_device: bool) -> Rows:
    """`others` are the fit's other arguments, which may be traced. `on_device` asks for rows that a compiled loop can
    take. A sparse matrix stays on the host only if it `may_compress`."""
    if arrays.is_sparse(data.X):
        return compressed_or_placed(data, may_compress, on_device, *others)
    if not on_device and _suits_the_host(data, others):
        rows = _on_host(data)
        X, *vectors = rows.columns
        is_short = isinstance(X, np.ndarray) and rows.n < SHORT_ROW
        return dataclasses.replace(rows, columns=(np.asfortranarray(X), *vectors)) if is_short else rows
    if isinstance(data.X, jax.Array) and is_traced(data.X):
        X = data.X.astype(data.dtype)
        if not is_traced(data.w) and data.w.all():  # then a value that cannot be used makes the cost NaN
            return checks.assemble(X, data.labels, data.w, *data.flagged)
        rows = checks.assemble(X, data.labels, data.w, validation.unusable_rows(X), *data.flagged)
        return dataclasses.replace(rows, is_clean=False)
    return checks.placed(data, others, fitting=True, in_one_array=True)  # type: ignore[return-value]


def compressed_or_placed(data: Checked, may_compress: bool, on_device: bool, *others: Any) -> Any:
    """`checks.placed`. Sparse rows stay on the host if they `may_compress`, unless a column is so full that it may have
    an offset to subtract."""
    given = data._replace(tags=data.tags._replace(compressed=may_compress))
    rows: Any = checks.placed(given, others, fitting=True, in_one_array=on_device)
    is_full = rows.is_sparse and rows.is_on_host and rows.columns[0].shares(rows.w).max() > 0.95
    return checks.placed(data, fitting=True, in_one_array=True) if is_full else rows


def for_loss(data: Checked, *others: Any) -> Rows:
    """Rows for one pass, whose sum is NaN if a traced input is invalid. That takes no test of its own, so a loss in a
    training loop costs what its formula does."""
    if not arrays.is_sparse(data.X) and _suits_the_host(data, others):
        return _on_host(data)
    if not isinstance(data.X, jax.Array | np.ndarray):
        rows: Any = checks.placed(data, others, in_one_array=True)
        *columns, w = rows.columns
        return dataclasses.replace(rows, columns=(*columns, nan_unless(rows.valid | (rows.weight == 0), w)))
    X, unusable = (
        (data.X, None) if is_traced(data.X) else validation.features(data.X, data.names, data.w, tags=data.tags)
    )
    w = data.w if is_traced(data.w) or (data.w != 1).any() else None
    flagged = [rows for rows in (unusable, *data.flagged) if rows is not None]
    X, *labels = map(checks.on_device, (X.astype(data.dtype), *data.labels))
    w, weight = _weights_or_nan(w, flagged, data.m, data.dtype)
    if is_traced(data.X) and (is_traced(data.w) or not data.w.all()):
        X = _without_masked_faults(X, w)
    columns = X, *labels, w
    return Rows(columns, weight, None, tuple(i for i, column in enumerate(columns) if is_traced(column)))


@kernel
def _weights_or_nan(w: Array | None, flagged: list[Array], m: int, dtype: np.dtype) -> tuple[Array, Array]:
    """The weights, with NaN for a row that is invalid, and their sum. `None` is a weight of 1 for each row."""
    w, weight = (jnp.ones(m, dtype), jnp.asarray(m, dtype)) if w is None else (w, jnp.sum(w))
    is_invalid = w < 0
    for rows in flagged:
        is_invalid |= rows & (w != 0)
    return jnp.where(is_invalid, jnp.nan, w), weight


@kernel
def _without_masked_faults(X: Array, w: Array) -> Array:
    return jnp.where((w != 0)[:, None] | (abs(X) <= arrays.largest_value(X.dtype)), X, 0)


def _suits_the_host(data: Checked, others: Any) -> bool:
    device = platform.current()
    is_near = device.shares_memory or data.m * data.n <= device.on_host
    return is_near and is_concrete(others) and checks.is_on_host(data)


def _on_host(data: Checked) -> Rows:
    X = data.X if isinstance(data.X, Reader) else np.asarray(data.X)
    columns = validation.on_the_host(X, data.names, data.w, data.tags), *data.labels, data.w
    return Rows(columns, data.w.sum(dtype=np.float64).astype(data.dtype))


def used_columns(rows: Any) -> tuple[Any, np.ndarray | None]:
    """Concrete sparse rows without their empty columns, and the places of the others. Other rows are kept whole."""
    if not rows.is_sparse or is_traced(rows.columns[0]):
        return rows, None
    X, used = compacted(rows.columns[0])
    return dataclasses.replace(rows, columns=(X, *rows.vectors)), used


@compiled
def of_used_columns(coef: Array, used: Array) -> Array:
    return xp.asarray(coef)[used]


@compiled
def in_all_columns(coef: Array, used: Array, n: int, info: Info) -> Array:
    """With 0 for the columns that are not `used`."""
    zeros = xp.zeros((n, *coef.shape[1:]), coef.dtype)
    return set_at(nan_unless(info._code != Status.INVALID_INPUT.value, zeros), used, coef)
