"""The sparse matrices of SciPy and JAX, as the front door reads them."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from jaxml._core.backend.csr import CSR
from jaxml._core.backend.linalg import take
from jaxml._core.backend.programs import kernel
from jaxml._core.backend.sparse import Sparse
from jaxml._core.rows.ladder import round_up


def checked(X: Any) -> Any:
    """A SciPy matrix as it is, or one of JAX's as a plain BCOO."""
    if X.dtype.kind == "c":
        raise TypeError(f"X must hold real numbers, not {X.dtype}.")
    if scipy.sparse.issparse(X):
        return X
    X = X.to_bcoo() if hasattr(X, "to_bcoo") else X
    if not hasattr(X, "update_layout"):
        raise TypeError(f"X is a {type(X).__name__}. Of JAX's sparse matrices, pass a BCOO or a BCSR.")
    return X.update_layout(n_batch=0, n_dense=0) if X.n_batch or X.n_dense else X


def as_scipy(X: Any) -> Any:
    """A concrete matrix that `checked` gave, as one of SciPy's."""
    if scipy.sparse.issparse(X):
        return X
    data, indices = np.asarray(X.data), np.asarray(X.indices)
    real = (indices < X.shape).all(axis=1)  # BCOO pads with indices out of bounds
    return scipy.sparse.coo_array(
        (data[real].astype(np.result_type(data, np.float32)), tuple(indices[real].T)), X.shape
    )


def as_csr(X: Any) -> Any:
    """`as_scipy`, by rows and with no place stored twice. It may share its arrays with `X`."""
    X = as_scipy(X).tocsr()
    if not X.has_canonical_format or len(X.data) > X.nnz:
        X = X.copy()
        X.sum_duplicates()
        X.prune()
    return X


def compacted(X: Any) -> tuple[Any, np.ndarray]:
    """The columns of a concrete `X` that have entries, and their places. The fullest come first, to share a cache."""
    if isinstance(X, CSR):
        return X.compacted()
    counts = np.bincount(np.asarray(X.indices).ravel(), minlength=X.shape[1])
    counts[np.asarray(X.dense_columns)] += 1
    used = np.argsort(-np.frexp(counts)[1].astype(np.int8), kind="stable").astype(np.int32)
    used = used[: round_up(int(np.count_nonzero(counts)), coarse_below=64)]
    return _renumbered(X, used), used


@kernel
def _renumbered(X: Sparse, used: Array) -> Sparse:
    places = jnp.zeros(X.shape[1], jnp.int32).at[used].set(jnp.arange(len(used), dtype=jnp.int32))
    shape, other = (len(X), len(used)), X.transposed
    other = None if other is None else dataclasses.replace(other, owners=take(places, other.owners), shape=shape[::-1])
    dense_columns, indices = take(places, X.dense_columns), take(places, X.indices)
    return dataclasses.replace(X, dense_columns=dense_columns, indices=indices, shape=shape, transposed=other)
