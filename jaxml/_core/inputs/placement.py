"""The last step of the front door: from checked arguments to `Rows`, on the host or on the device."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxml._core.backend import platform
from jaxml._core.backend.csr import CSR
from jaxml._core.backend.linalg import largest_value, nan_unless, set_at
from jaxml._core.backend.namespace import in_numpy, is_concrete, is_traced, xp
from jaxml._core.backend.programs import compiled, kernel, suits_the_host
from jaxml._core.info import Info
from jaxml._core.inputs import arrays, checks, validation
from jaxml._core.inputs.checks import Checked, Named
from jaxml._core.inputs.frames import Names
from jaxml._core.inputs.sharded import Sharded
from jaxml._core.inputs.sparse_formats import as_csr, compacted
from jaxml._core.inputs.validation import InputTags
from jaxml._core.inputs.vectors import on_devices
from jaxml._core.rows import ladder
from jaxml._core.rows.rows import Rows
from jaxml._core.rows.shards import Shards, is_shared
from jaxml._core.rows.sparse_layout import Chunked, from_bcoo
from jaxml._core.rows.stream import Reader
from jaxml._core.solve.status import Status

_SHORT_ROW = 12  # columns. NumPy is slow along fewer, so a fit gets such rows in column-major order.


def for_fit(
    data: Checked,
    *others: Any,
    on_device: bool = False,
    propagates_nan: bool = False,
    round_up: Callable[[int], int] = ladder.round_up,
) -> Rows:
    """Rows for many passes. `others` are the fit's other arguments, which may be traced.

    Args:
        on_device: whether they must be rows that a compiled loop can take.
        propagates_nan: whether a value that cannot be used makes the cost NaN, so that a traced `X` needs no test.
        round_up: gives the length that concrete rows are padded to on the device.
    """
    if not on_device and (rows := _on_host(data, others, fitting=True)) is not None:
        X, *vectors = rows.columns
        is_short = isinstance(X, np.ndarray) and rows.n < _SHORT_ROW
        return dataclasses.replace(rows, columns=(np.asfortranarray(X), *vectors)) if is_short else rows
    if not (isinstance(data.X, jax.Array) and is_traced(data.X) and data.tags.takes_any_finite_value):
        return _on_device(data, others, True, round_up)
    X = data.X.astype(data.dtype)
    if propagates_nan and not is_traced(data.w) and data.w.all():
        return assemble(X, data.labels, data.w, *data.flagged)
    rows = assemble(X, data.labels, data.w, validation.unusable_rows(X), *data.flagged)
    return dataclasses.replace(rows, is_clean=False)


def for_one_pass(data: Checked, *others: Any, on_device: bool = False) -> Rows:
    rows = None if on_device else _on_host(data, others, fitting=False)
    return _on_device(data, others, fitting=False) if rows is None else dataclasses.replace(rows, passes=1)


def for_prediction(X: Any, names: Names, dtype: np.dtype, tags: InputTags, *others: Any, on_device: bool) -> Rows:
    """For the result of `checks.like_the_fit`. It may have no rows, and a traced NaN spoils only its own row."""
    if X.shape[0] == 0:
        empty: Any = np.zeros(X.shape, dtype), np.ones(0, dtype)
        return Rows(empty if is_concrete(others) and not on_device else jax.device_put(empty), empty[1].sum())
    if not is_traced(X):
        return for_one_pass(
            checks.check_rows(Named(X, names), None, tags=tags, dtype=dtype), *others, on_device=on_device
        )
    if shards := checks.shards_of(X):
        return Rows.of(X._array.astype(dtype), shards.real().astype(dtype), shards=shards)
    w: Any = np.ones(X.shape[0], dtype)
    X = from_bcoo(X, dtype, tags.centred, False) if arrays.is_sparse(X) else X.astype(dtype)
    return Rows((X, w), w.sum(), None, (0,))


def for_loss(data: Checked, *others: Any, on_device: bool = False) -> Rows:
    """Rows whose sum is NaN if a traced input is invalid. That takes no test of its own, so a loss in a training loop
    costs what its formula does."""
    if not on_device and (rows := _on_host(data, others, fitting=False)) is not None:
        return rows
    if not isinstance(data.X, jax.Array | np.ndarray) or is_concrete(data[:-1], others):
        rows = _on_device(data, others, fitting=False)
        *columns, w = rows.columns
        return dataclasses.replace(rows, columns=(*columns, nan_unless(rows.valid | (rows.weight == 0), w)))
    X, unusable = data.X, None
    if not (is_traced(X) and data.tags.takes_any_finite_value):
        X, unusable = validation.features(X, data.names, data.w, tags=data.tags)
    w = data.w if is_traced(data.w) or (data.w != 1).any() else None
    flagged = [rows for rows in (unusable, *data.flagged) if rows is not None]
    X, *labels = map(_as_jax, (X.astype(data.dtype), *data.labels))
    w, weight = _weights_or_nan(w, flagged, data.m, data.dtype)
    if is_traced(data.X) and unusable is None and (is_traced(data.w) or not data.w.all()):
        X = _zero_unusable_values(X, w)
    traced = tuple(i for i, column in enumerate((X, *labels, w)) if is_traced(column))
    return Rows((X, *labels, w), weight, None, traced, is_batch=True)


def _on_host(data: Checked, others: Any, fitting: bool) -> Rows | None:
    """Rows for a Python loop, or `None` if the call is traced, sharded, or large and for an accelerator."""
    X, tags, device = data.X, data.tags, platform.current()
    if (
        isinstance(X, Sharded)
        or is_traced(X, data.labels, data.w)
        or not (arrays.is_on_host(X) and suits_the_host(others))
    ):
        return None
    if arrays.is_sparse(X):
        # SciPy's products are about as quick as XLA's on a CPU, but it holds the entries in float64.
        if not tags.csr or getattr(X, "nnz", np.inf) > device.small * (256 if device.shares_memory else 4):
            return None
        X = validation.as_csr(X, data.w, tags)
        if (tags.centred and X.has_offsets(data.w)) or (fitting and tags.intercept and X.shares(data.w).max() > 0.95):
            return None
        if tags.warns:
            validation.warn_of_lost_digits(data.X, data.names, data.w)
    elif device.shares_memory or data.m * data.n <= device.small:
        X = validation.on_the_host(X if isinstance(X, Reader) else np.asarray(X), data.names, data.w, tags)
    else:
        return None
    return Rows((X, *data.labels, data.w), data.w.sum(dtype=np.float64).astype(data.dtype))


def is_large_without_offsets(data: Checked) -> bool:
    """Whether `X` is a concrete sparse matrix that a fit would take as `Chunked`."""
    if not arrays.is_sparse(data.X) or is_traced(data.X, data.w):
        return False
    return platform.repays_compiling(16 * getattr(data.X, "nnz", 0)) and Chunked.suits(
        CSR(as_csr(data.X), data.dtype), data.w
    )


def _on_device(data: Checked, others: Any, fitting: bool, round_up: Callable[[int], int] = ladder.round_up) -> Rows:
    """Rows on the device. A concrete call pads them to a size from the ladder, so a new row count seldom compiles."""
    X, names, labels, w, flagged, tags = data
    if is_concrete(X, labels, w, others) and not isinstance(X, Reader | Sharded):
        length = round_up(len(w))
        labels, w = in_numpy(
            lambda: (tuple(ladder.padded(y, length, "edge") for y in labels), ladder.padded(w, length))
        )
        flagged = ()
    with checks.checking(X):
        X, unusable = validation.features(X, names, w, fitting, tags=tags)
    return assemble(X, labels, w, unusable, *flagged, shards=checks.shards_of(data.X))


def rows_at(data: Checked, places: Any) -> Checked:
    """Some of dense rows `(x, w)`. If `places` are traced, all the rows are checked first, while they are concrete."""
    X = data.X
    if is_traced(places) and not is_traced(X):
        X = validation.features(X, data.names, data.w, tags=data.tags)[0]
    return data._replace(X=arrays.rows_at(X, places), w=arrays.rows_at(data.w, places))


def in_memory(X: Any, labels: tuple[Any, ...], w: Any, *flagged: Any, others: Any = None) -> Rows:
    """`assemble`, but columns that suit the host stay there. `others` are as in `for_fit`."""
    if not suits_the_host((X, labels, w, others)):
        return assemble(X, labels, w, *flagged)
    return Rows(tuple(map(np.asarray, (X, *labels, w))), w.sum(dtype=np.float64).astype(w.dtype))


def assemble(X: Any, labels: tuple[Any, ...], w: Any, *flagged: Any, shards: Shards | None = None) -> Rows:
    """Put checked columns on the device. If a row that is `flagged` has weight, they are not `valid`."""
    if shards is not None:  # every process must run the same program, whatever its own rows hold
        flagged = tuple(np.zeros(shards.own_rows, bool) if rows is None else rows for rows in flagged)
    X, labels, w, flagged = jax.tree.map(lambda a: on_devices(a, shards), (X, labels, w, flagged))
    weight: Any
    valid: Any
    marks = [rows for rows in flagged if rows is not None]
    if shards is not None or is_traced(w):
        w, weight, valid = _total_weight(w, marks, shards)
    else:
        weight, marks = np.asarray(np.asarray(w).sum(dtype=np.float64), w.dtype), list(filter(is_traced, marks))
        valid = _are_weightless(marks, None if np.all(w) else w) if marks else np.True_
    columns = X, *labels, w
    traced = tuple(i for i, column in enumerate(columns) if is_traced(column))
    return Rows(tuple(map(_as_jax, columns)), weight, None, traced, shards, valid)


def _as_jax(column: Any) -> Array:
    if is_traced(column):
        return column
    column = column if is_shared(column) else jax.device_put(column)
    # Inside `jit`, data that is closed over is a constant, and XLA would spend minutes folding sums over it.
    return lax.optimization_barrier(column) if is_traced(column) else column


@kernel
def _total_weight(w: Array, flagged: list[Array], shards: Shards | None) -> tuple[Array, Array, Array]:
    w = w if shards is None else jnp.where(shards.real(), w, 0)
    fine = jnp.isfinite(w) & (w >= 0)
    w = jnp.where(fine, w, 0)
    for rows in flagged:
        fine &= ~rows | (w == 0)
    total = jnp.sum(w)
    return w, total, jnp.all(fine) & (total > 0)


@kernel
def _are_weightless(flagged: list[Array], w: Array | None) -> Array:
    """Whether every flagged row has weight 0. `None` stands for weights that are all above 0."""
    rows = functools.reduce(jnp.logical_or, flagged)
    return ~jnp.any(rows if w is None else rows & (w > 0))


@kernel
def _weights_or_nan(w: Array | None, flagged: list[Array], m: int, dtype: np.dtype) -> tuple[Array, Array]:
    """The weights, with NaN for a row that is invalid, and their sum. `None` is a weight of 1 for each row."""
    w, weight = (jnp.ones(m, dtype), jnp.asarray(m, dtype)) if w is None else (w, jnp.sum(w))
    is_invalid = w < 0
    for rows in flagged:
        is_invalid |= rows & (w != 0)
    return jnp.where(is_invalid, jnp.nan, w), weight


@kernel
def _zero_unusable_values(X: Array, w: Array) -> Array:
    return jnp.where((w != 0)[:, None] | (abs(X) <= largest_value(X.dtype)), X, 0)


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
