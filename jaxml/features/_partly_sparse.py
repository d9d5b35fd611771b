"""Sparse outputs beside the columns that later steps have yet to transform."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy

from jaxml._core.inputs import arrays
from jaxml._core.inputs.results import as_numpy
from jaxml._core.inputs.text import listed

_MOST_MADE_DENSE = 256  # columns that a step picks. More of them stay sparse.


class PartlySparse:
    """The columns of a SciPy or JAX matrix `sparse`, and then those of `rest`: a narwhals table, an array or `None`."""

    ndim = 2

    def __init__(self, sparse: Any, rest: Any = None) -> None:
        self.sparse, self.rest = sparse, rest
        self.shape = sparse.shape[0], sparse.shape[1] + (0 if rest is None else rest.shape[1])

    def __array__(self, *arguments: Any, **keywords: Any) -> np.ndarray:
        columns = f" ({listed(self.rest.columns)})" if hasattr(self.rest, "columns") else ""
        raise TypeError(
            f"Only numbers can join sparse outputs, and among the other columns{columns} is text. Give it a step of "
            "its own, such as features.on(name, features.tfidf) or features.on(name, features.encode)."
        )

    def split(self, places: Sequence[int]) -> tuple[Any, Any]:
        """The columns at `places`, from each side. A side that has none is `None`."""
        count = self.sparse.shape[1]
        first, second = [j for j in places if j < count], [j - count for j in places if j >= count]
        return _columns(self.sparse, first) if first else None, self.rest[:, second] if second else None

    def picked(self, places: Sequence[int]) -> Any:
        """The columns at `places`, as a step takes them."""
        sparse, rest = self.split(places)
        if rest is None:
            return sparse.todense() if len(places) <= _MOST_MADE_DENSE else sparse
        if sparse is None:
            return rest
        rest = np.asarray(rest.to_native() if hasattr(rest, "to_native") else rest, object)
        both = np.concatenate([np.asarray(sparse.todense(), object), rest], axis=1)
        return both[:, np.argsort(np.argsort(np.array(places) >= self.sparse.shape[1], kind="stable"))]


def _columns(X: Any, places: list[int]) -> Any:
    if scipy.sparse.issparse(X):
        return scipy.sparse.csr_array(X)[:, places]
    new = np.full(X.shape[1] + 1, -1, np.int32)  # the last is for padding
    new[places] = np.arange(len(places))
    columns = jnp.asarray(new)[X.indices[:, 1]]
    indices = jnp.column_stack([X.indices[:, 0], jnp.maximum(columns, 0)])
    return type(X)((jnp.where(columns < 0, 0, X.data), indices), shape=(X.shape[0], len(places)))


def side_by_side(*tables: Any) -> Any:
    """Sparse and dense tables of numbers as one sparse one: SciPy's or, if any is traced, JAX's."""
    known = [
        table if scipy.sparse.issparse(table) else None if arrays.is_sparse(table) else as_numpy(table)
        for table in tables
    ]
    if all(table is not None for table in known):
        return scipy.sparse.hstack(list(map(scipy.sparse.csr_array, known)), "csr")
    from jax.experimental.sparse import BCOO, bcoo_concatenate

    def of_jax(table: Any, concrete: Any) -> Any:
        if concrete is not None:
            return BCOO.from_scipy_sparse(scipy.sparse.coo_array(concrete))
        return table if arrays.is_sparse(table) else BCOO.fromdense(table, nse=table.size)

    return bcoo_concatenate(list(map(of_jax, tables, known)), dimension=1)
