"""Products at full precision, and small arithmetic with finite gradients."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxml._core.backend.control import stop_gradient
from jaxml._core.backend.namespace import aligned, xp

T = TypeVar("T")
_RUN = 1024  # terms of a product, which BLAS adds in sequence
_SMALL_RESULT = 500  # numbers, up to which NumPy's `@` holds the GIL, and `np.dot` does not


class Operator:
    """A matrix `[m, n]` that is not an array. `matmul` and `row_products` take one on either side."""

    @property
    def unit(self) -> Any:
        """See the function `unit`."""
        raise NotImplementedError

    def products(self, b: Float[Array, "c n"]) -> Float[Array, "c m"]:
        """`b @ selfᵀ`."""
        raise NotImplementedError

    def combined(self, a: Float[Array, "c m"]) -> Float[Array, "c n"]:
        """`a @ self`."""
        raise NotImplementedError

    def centred_products(self, b: Float[Array, "c n"], point: Float[Array, "n"]) -> Float[Array, "c m"]:
        """`b @ (self - point)ᵀ`."""
        raise NotImplementedError

    def squared_distances(self, points: Float[Array, "k n"]) -> Float[Array, "k m"]:
        raise NotImplementedError

    def residual_sums(self, points: Float[Array, "k n"], index: Array, w: Array) -> Float[Array, "k n"]:
        """For each of `points`, the sum of `w·(row - point)` over the rows whose `index` it is."""
        raise NotImplementedError


def matmul(a: Any, b: Any) -> Array:
    """`a @ b` at full precision, which GPUs and TPUs do not give unless asked."""
    if isinstance(b, Operator):
        return b.combined(a) if a.ndim == 2 else b.combined(a[None])[0]
    if isinstance(a, Operator):
        return a.products(b.T).T if b.ndim == 2 else a.products(b[None])[0]
    if xp.on_host:
        return _numpy_product(a, b)
    if a.ndim == b.ndim == 2 and len(a) == 1:  # as a vector, this runs faster on a CPU
        return matmul(a[0], b)[None]
    if a.ndim + b.ndim == 3:
        return _with_vectors(jnp.matmul, a, b)
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def row_products(a: Any, b: Any) -> Float[Array, "... p q"]:
    """`a @ bᵀ`, for `a [..., p, n]` and `b [..., q, n]`."""
    if isinstance(a, Operator) or isinstance(b, Operator):
        return b.products(a) if isinstance(b, Operator) else a.products(b).T
    if xp.on_host:
        return _numpy_product(a, b.mT)
    if a.ndim == b.ndim == 2 and len(a) == 1:  # with the vector first, the lanes of a `vmap` need no transposing
        return _with_vectors(functools.partial(lax.dot_general, dimension_numbers=(([0], [1]), ([], []))), a[0], b)[
            None
        ]
    return jnp.einsum("...pn,...qn->...pq", a, b, precision=lax.Precision.HIGHEST)


def _numpy_product(a: Any, b: Any) -> Any:
    """`a @ b`. For a small result BLAS adds the terms in sequence, which loses digits, so a long sum goes in runs."""
    is_plain = type(a) is type(b) is np.ndarray and a.ndim <= 2 and b.ndim <= 2
    if not is_plain or a.size * b.size > _SMALL_RESULT * len(b) ** 2:
        return a @ b
    if len(b) < 4 * _RUN:
        return np.dot(a, b) if a.flags.forc and b.flags.forc else a @ b
    runs, end = len(b) // _RUN, len(b) - len(b) % _RUN
    parts = a[..., :end].reshape(-1, runs, _RUN).swapaxes(0, 1) @ b[:end].reshape(runs, _RUN, -1)
    total = parts.sum(axis=0, dtype=np.float64).reshape(a.shape[:-1] + b.shape[1:]) + a[..., end:] @ b[end:]
    return total.astype(parts.dtype)


def matvec(a: Float[Array, "... p n"], v: Float[Array, "... n"]) -> Float[Array, "... p"]:
    """`a @ v` as a sum of products. XLA fuses that with its neighbours, so it compiles sooner than `matmul`."""
    return (a @ v[..., None])[..., 0] if xp.on_host else jnp.sum(a * v[..., None, :], axis=-1)


def vecmat(v: Float[Array, "... p"], a: Float[Array, "... p n"]) -> Float[Array, "... n"]:
    """`v @ a`, as in `matvec`."""
    return (v[..., None, :] @ a)[..., 0, :] if xp.on_host else jnp.sum(a * v[..., :, None], axis=-2)


def _is_thin(a: Any, b: Any) -> bool:
    return not (xp.on_host or isinstance(b, Operator)) and len(a) <= 2 and b.size <= 2**14 + 2**12


def thin_products(a: Float[Array, "p n"], b: Float[Array, "q n"]) -> Float[Array, "p q"]:
    """`row_products`, by `matvec` if `a` has a row or two and `b` is small."""
    return matvec(b[None], a) if _is_thin(a, b) else row_products(a, b)


def thin_matmul(a: Float[Array, "p q"], b: Float[Array, "q n"]) -> Float[Array, "p n"]:
    """`matmul`, in the same way."""
    return vecmat(a, b[None]) if _is_thin(a, b) else matmul(a, b)


def squared_norms(x: Float[Array, "... n"]) -> Float[Array, "..."]:
    """NumPy and XLA both sum along a short axis slowly. So one multiplies by a vector, and the other adds columns."""
    if not xp.on_host and 0 < x.shape[-1] <= 16 and x.ndim == 2 and isinstance(x.size, int) and x.size >= 2**13:
        return functools.reduce(jnp.add, [x[:, j] * x[:, j] for j in range(x.shape[1])])
    if xp.on_host and x.shape[-1] >= 64:
        return xp.vecdot(x, x)
    return xp.matmul(x * x, xp.ones(x.shape[-1], x.dtype)) if xp.on_host else jnp.sum(x * x, axis=-1)


def row_inner(a: Float[Array, "m n"], b: Float[Array, "m n"]) -> Float[Array, "m"]:
    """The inner product of each row of `a` with the same row of `b`."""
    return xp.einsum("ij,ij->i", a, b) if xp.on_host else jnp.sum(a * b, axis=1)


def product(subscripts: str, a: Array, b: Array) -> Array:
    """`einsum` at full precision, for batches of matrices and vectors."""
    if xp.on_host:
        return np.einsum(subscripts, a, b)
    return _with_vectors(functools.partial(jnp.einsum, subscripts), a, b)


def _with_vectors(multiply: Callable[..., Array], a: Array, b: Array) -> Array:
    plain, highest = (functools.partial(multiply, precision=p) for p in (lax.Precision.DEFAULT, lax.Precision.HIGHEST))
    # A CPU always multiplies at full precision, and asking for it turns off XLA's fast matrix-vector kernel.
    return lax.platform_dependent(a, b, cpu=plain, default=highest)


def optimization_barrier(value: T) -> T:
    """`value`, computed once. XLA's CPU backend would otherwise fuse a product or a reduction into each of its
    users, and repeat it for every tile of theirs."""
    return value if xp.on_host else lax.optimization_barrier(value)


def transposed(x: Float[Array, "m n"]) -> Float[Array, "n m"]:
    """`x.T`, with each column of `x` in one run of memory, so that arithmetic along the rows is vector code."""
    return np.ascontiguousarray(x.T) if xp.on_host else lax.optimization_barrier(x.T)  # type: ignore[return-value]


def appended(a: Float[Array, "... n"], last: Any) -> Float[Array, "... n+1"]:
    """`a` with `last` after each of its rows."""
    if xp.on_host:
        joined: Any = np.empty_like(a, shape=(*a.shape[:-1], a.shape[-1] + 1))
        joined[..., :-1], joined[..., -1] = a, last
        return joined
    return jnp.concatenate([a, jnp.broadcast_to(jnp.asarray(last, a.dtype), a.shape[:-1])[..., None]], axis=-1)


def with_unit_diagonal(a: Float[Array, "... n n"]) -> Float[Array, "... n n"]:
    """`a` with 1 on its diagonal. On the host, `a` itself is changed."""
    if xp.on_host:
        np.einsum("...ii->...i", a)[...] = 1
        return a
    return jnp.where(jnp.eye(a.shape[-1], dtype=bool), 1, a)


def is_column_major(x: Any) -> bool:
    """Whether `x` is a NumPy block whose columns each lie in one run of memory, as those of short rows do."""
    return isinstance(x, np.ndarray) and x.ndim == 2 and x.strides[0] < x.strides[1]


def top_k(values: Any, k: int) -> tuple[Array, Array]:
    """`lax.top_k`, computed once. On several devices, one barrier around both results crashes jaxlib 0.10.2."""
    if xp.on_host:
        index: Any = np.argpartition(-values, k - 1)[..., :k]
        index = np.take_along_axis(index, np.lexsort((index, -np.take_along_axis(values, index, -1))), -1)
        return np.take_along_axis(values, index, -1), index  # type: ignore[return-value]
    best, index = lax.top_k(values, k)
    return optimization_barrier(best), optimization_barrier(index)


def take(table: Any, index: Any) -> Array:
    """The rows of `table` at `index`, which is in bounds."""
    if xp.on_host:
        return np.take(table, index, axis=0)
    # Inside `shard_map`, jax 0.10.2 cannot index an array from outside, but it can index a copy, which costs nothing.
    return jnp.copy(table).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def differences(x: Float[Array, "m n"], points: Float[Array, "k n"], index: Any) -> Float[Array, "m n"]:
    """Each row of `x` less the one of `points` at its `index` or, for `None`, less the first.

    NumPy makes at most one new array. With two, the system would take their memory back after each block, and clear it
    again for the next.
    """
    if index is None:
        return x if xp.on_host and not points[0].any() else x - points[0]
    own = points.T.take(index, axis=1).T if is_column_major(x) else take(points, index)
    return xp.subtract(x, own, out=own) if xp.on_host and (own.dtype, own.shape) == (x.dtype, x.shape) else x - own


def squared_in_place(d: Array, keep: Array) -> Array:
    """`d * d`. NumPy overwrites `d`, unless that is `keep`."""
    return xp.multiply(d, d, out=d) if xp.on_host and not np.may_share_memory(d, keep) else d * d


def take_or(table: Any, index: Any, fill: Any) -> Array:
    """The rows of `table` at `index`, and `fill` where that is negative or too large."""
    if not xp.on_host:
        return jnp.copy(table).at[index].get(mode="fill", fill_value=fill, wrap_negative_indices=False)
    rows = np.take(table, np.ravel(index), axis=0, mode="clip")
    rows[np.ravel((index < 0) | (index >= len(table)))] = fill
    return rows.reshape(*np.shape(index), *table.shape[1:])  # type: ignore[return-value]


def take_from_both(first: Array, second: Array, index: Array) -> Array:
    """`take` from the rows of `first`, followed by those of `second`."""
    if not xp.on_host:
        return jnp.concatenate([first, second])[index]
    rows, is_second = aligned((len(index), *first.shape[1:]), first.dtype), index >= len(first)  # one copy in all
    np.take(first, index, axis=0, mode="clip", out=rows)
    rows[is_second] = second[index[is_second] - len(first)]
    return rows  # type: ignore[return-value]


def segment_sum(values: Any, index: Any, count: int) -> Array:
    """For each number below `count`, the sum of the rows of `values` whose `index` is that number. Every index is in
    bounds. NumPy adds in float64."""
    if not xp.on_host:
        return add_at(jnp.zeros((count, *values.shape[1:]), values.dtype), index, values)
    if is_column_major(values) and len(values) > 64 * values.shape[1]:
        return np.stack([np.bincount(index, column, count) for column in values.T], axis=1).astype(values.dtype)  # type: ignore[return-value]
    width = math.prod(values.shape[1:])
    cells = index if values.ndim == 1 else (index.astype(np.intp)[:, None] * width + np.arange(width)).ravel()
    return np.bincount(cells, values.ravel(), count * width).astype(values.dtype).reshape(count, *values.shape[1:])  # type: ignore[return-value]


def add_at(sums: Array, index: Array, values: Array) -> Array:
    """`sums + segment_sum(values, index, len(sums))`. In a compiled loop it takes no time for the other rows."""
    if xp.on_host:
        return sums + segment_sum(values, index, len(sums))
    return sums.at[index].add(values, mode="promise_in_bounds", wrap_negative_indices=False)


def long_segment_sum(w: Any, index: Any, count: int) -> Array:
    """`segment_sum` of a vector of any length, with no digits lost."""
    if xp.on_host:
        return segment_sum(w, index, count)
    return jnp.sum(exactly(lambda part: segment_sum(part, index, count), w), axis=0)


def exactly(add_up: Callable[[Array], T], w: Float[Array, "m"]) -> T:
    """`add_up` of a few parts of the weights `w`, the largest first. `add_up` gives sums of some of its entries.

    A scatter adds one number at a time, so a million weights of 0.1 come out 1% wrong in float32. Each part but the
    last is a multiple of a unit so large that any sum of it is exact, and the last is too small to matter.
    """
    if w.dtype == np.float64:  # which has digits to spare, and on a TPU has no `frexp`
        return lax.map(add_up, w[None])
    parts, rest = [], w
    for _ in range(2 if len(w) <= 2**18 else 4):  # each part leaves about `len(w) / 2**24` of what it got
        fixed = lax.stop_gradient(rest)
        _, exponent = jnp.frexp(jnp.sum(jnp.abs(fixed)))
        unit = jnp.maximum(jnp.ldexp(jnp.asarray(eps(w.dtype), w.dtype), exponent), np.finfo(w.dtype).tiny)
        parts.append(jnp.round(fixed / unit) * unit)
        rest = rest - parts[-1]
    return lax.map(add_up, jnp.stack([*parts, rest]))


def set_at(array: Any, index: Any, value: Any) -> Array:
    """`array.at[index].set(value)`, on the host too."""
    if not xp.on_host:
        return jnp.asarray(array).at[index].set(value)
    array = np.array(array)
    array[index] = value
    return array


def set_or_drop(vector: Array, index: Array, values: Array) -> Array:
    """`set_at`, but for the values whose `index` is past the end."""
    if xp.on_host:
        return set_at(vector, index[index < len(vector)], values[index < len(vector)])
    return jnp.asarray(vector).at[index].set(values, mode="drop")


@functools.cache
def eps(dtype: Any) -> float:
    return float(jnp.finfo(dtype).eps)


def largest_value(dtype: Any) -> float:
    """The largest size of value whose squares can still be summed."""
    return 1e15 if dtype == np.float32 else 1e140


def inner(a: Any, b: Any) -> Array:
    """The inner product of two pytrees."""
    if xp.on_host:
        parts: Any = [_vdot(a, b)] if isinstance(a, np.ndarray) else jax.tree.leaves(jax.tree.map(_vdot, a, b))
        return functools.reduce(np.add, parts)
    return functools.reduce(xp.add, jax.tree.leaves(jax.tree.map(lambda x, y: xp.sum(x * y), a, b)))


def _vdot(a: Any, b: Any) -> Any:
    """BLAS adds in sequence, which loses digits over millions of terms, so long vectors are summed in pieces."""
    size = 2**17
    if np.size(a) <= size:
        return np.vdot(a, b)
    a, b = a.ravel(), b.ravel()
    return np.sum([np.vdot(a[i : i + size], b[i : i + size]) for i in range(0, len(a), size)])


def add_scaled(a: Any, scale: Any, b: Any) -> Any:
    return a + scale * b if hasattr(a, "dtype") else jax.tree.map(lambda x, y: x + scale * y, a, b)


def widened(array: Any) -> Array:
    """In float64 on the host, where the digits cost little. A device keeps the dtype."""
    return array.astype(np.float64) if xp.on_host else array


def safe_divide(a: Any, b: Array) -> Array:
    """`a / b`, and 0 where `b` is 0, with finite gradients."""
    if xp.on_host and np.ndim(b) and b.all():
        return a / b
    return xp.where(b == 0, 0, a / xp.where(b == 0, 1, b))


def safe_sqrt(a: Array) -> Array:
    """The square root, with gradient 0 at 0."""
    if xp.on_host:
        return xp.sqrt(xp.maximum(a, 0))
    return xp.where(a <= 0, 0, xp.sqrt(xp.where(a <= 0, 1, a)))


def nan_unless(valid: Any, tree: T) -> T:
    """`tree`, or NaN in its shape and in its derivatives."""
    if isinstance(valid, bool | np.bool_ | np.ndarray) and valid:
        return tree
    return jax.tree.map(lambda a: a * xp.where(valid, 1, np.nan).astype(a.dtype), tree)


def zero_for_nan(x: Array) -> Array:
    return x if xp.on_host and not xp.isnan(x).any() else xp.where(xp.isnan(x), 0, x)


def safe_rsqrt(a: Array) -> Array:
    """`1/√a`, and 0 where `a` is too small to tell from 0."""
    return xp.where(a > np.finfo(a.dtype).tiny * 1e4, 1 / xp.sqrt(a), 0)


def log1p(a: Any) -> Array:
    """For a finite `a` from 0 up. On most CPUs NumPy's own is scalar code, and takes three times as long as this."""
    if not xp.on_host or a.size < 512:
        return xp.log1p(a)
    rounded = 1 + a
    return xp.log(rounded) - (rounded - 1 - a) / rounded


def soft_threshold(value: Array, by: Array) -> Array:
    return value - xp.clip(value, -by, by)


def unit(x: Any) -> Array:
    """Rows scaled to length 1; a row of zeros stays as it is."""
    if isinstance(x, Operator):
        return x.unit
    if xp.on_host and x.size:  # one pass each for the norms and the result, unless a square leaves the range
        squares, least = squared_norms(x)[..., None], math.sqrt(np.finfo(x.dtype).tiny)
        if least < squares.min() and squares.max() < np.inf:
            return x / np.sqrt(squares)
    x = safe_divide(x, stop_gradient(xp.max(abs(x), axis=-1, keepdims=True)))
    return safe_divide(x, safe_sqrt(xp.sum(x * x, axis=-1, keepdims=True)))


def diagonal(a: Float[Array, "... n n"]) -> Float[Array, "... n"]:
    if xp.on_host:
        return a.diagonal(axis1=-2, axis2=-1)
    *batch, n, _ = a.shape  # unlike a gather, a slice needs no kernel for its indices
    return lax.slice_in_dim(a.reshape(*batch, n * n), 0, n * n, n + 1, axis=len(batch))


def identity(n: int, dtype: Any) -> Float[Array, "n n"]:
    """A small one is a constant, which needs no kernel."""
    return (np if n <= 128 else xp).eye(n, dtype=dtype)  # type: ignore[return-value]


def diagonal_matrix(d: Float[Array, "... n"]) -> Float[Array, "... n n"]:
    return d[..., None] * identity(d.shape[-1], d.dtype)
