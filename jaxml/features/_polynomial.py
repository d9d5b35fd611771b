"""Products of columns."""

import collections
import itertools
import math
from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend import platform
from jaxml._core.backend.control import pytree, static
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled
from jaxml._core.inputs import arrays, checks, settings
from jaxml._core.inputs.calls import method_of_rows, on_each_row
from jaxml._core.inputs.frames import Names, names_or_numbers
from jaxml._core.inputs.precision import warn_if_wiped_out
from jaxml._core.inputs.validation import IN_MEMORY
from jaxml._core.saved import saved_as

_MOST_COLUMNS = 1_000_000
_HIGHEST = 100


@on_each_row
def polynomial(X: Any, degree: int) -> Float[Array, "... terms"]:
    """Every product of 1 to `degree` columns, lowest degree first: `a, b, a², ab, b², a³, ...`. None is constant.

    A NaN spoils the products that it is in. As a step of a chain, write `functools.partial(polynomial, degree=3)`.

    >>> polynomial([[2.0, 3.0]], 2).tolist()
    [[2.0, 3.0, 4.0, 6.0, 9.0]]
    """
    table = X
    if getattr(X, "ndim", 0) > 1 and any(map(jax.export.is_symbolic_dim, X.shape)):
        table = np.zeros((1, X.shape[-1]))
    elif getattr(X, "ndim", 0) > 2:
        table = X.reshape(-1, X.shape[-1])
    return Products.of(table, degree).transform(X)


@saved_as("features.Products")
@pytree
class Products:
    """`polynomial` as a step of a chain."""

    degree: int = static()
    n: int = static()
    feature_names: Names = static()

    @classmethod
    def of(cls, X: Any, degree: int) -> "Products":
        X, names = checks.as_matrix(X, None, IN_MEMORY)
        degree, n = settings.count("degree", degree), X.shape[1]
        if degree > _HIGHEST or math.comb(n + degree, degree) > _MOST_COLUMNS:
            raise ValueError(
                f"degree is {degree:,} for {n:,} columns, and the limits are {_HIGHEST} and {_MOST_COLUMNS:,} "
                "products. Lower it, or use svm.fit with a kernel."
            )
        warn_if_wiped_out("X", X, arrays.float_dtype(X.dtype), names=names)
        return cls(degree, n, names)

    @property
    def output_names(self) -> Names:
        names = names_or_numbers(self.feature_names, self.n)
        powers = (collections.Counter(term).items() for d in range(self.degree) for term in _terms(self.n, d + 1))
        return tuple(" ".join(f"{names[j]}" + f"^{p}" * (p > 1) for j, p in term) for term in powers)

    @property
    def _columns(self) -> int:
        return self.n

    @method_of_rows
    def transform(self, X: Any) -> Array:
        X, _ = checks.as_matrix(X, self.feature_names, IN_MEMORY)
        checks.check_columns(X.shape[1], self.n)
        dtype, count = arrays.float_dtype(X.dtype), math.comb(self.n + self.degree, self.degree) - 1
        job = f"{count:,} products for each of {len(X):,} rows"
        platform.require_memory(2 * len(X) * count * dtype.itemsize, job, "Lower degree, or use svm.fit with a kernel.")
        return _products(X, dtype, self.degree)

    def __repr__(self) -> str:
        return f"polynomial(degree={self.degree})"


def _terms(n: int, degree: int) -> list[tuple[int, ...]]:
    return list(itertools.combinations_with_replacement(range(n), degree))


@compiled
def _products(X: Array, dtype: np.dtype, degree: int) -> Array:
    """Each term is one of the degree before, times a column from its last one on."""
    X = X.astype(dtype)
    n, blocks, last = X.shape[1], [X], np.arange(X.shape[1])
    for _ in range(1, degree):
        parents = np.repeat(np.arange(len(last)), n - last)
        last = np.concatenate([np.arange(first, n) for first in last])
        blocks.append(blocks[-1][:, parents] * X[:, last])
    return xp.concatenate(blocks, axis=1)
