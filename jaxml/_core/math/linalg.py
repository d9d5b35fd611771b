"""Products at full precision, and small arithmetic with finite gradients."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxml._core.host import xp

T = TypeVar("T")


class Operator:
    """A matrix `[m, n]` that is not an array. `matmul` and `row_products` take one on either side."""

    def products(self, b: Float[Array, "c n"]) -> Float[Array, "c m"]:
        """`b @ selfᵀ`."""
        raise NotImplementedError

    def combined(self, a: Float[Array, "c m"]) -> Float[Array, "c n"]:
        """`a @ self`."""
        raise NotImplementedError


def matmul(a: Any, b: Any) -> Array:
    """`a @ b` at full precision, which GPUs and TPUs do not give unless asked."""
    if xp.on_host:
        return a @ b
    if isinstance(b, Operator):
        return b.combined(a) if a.ndim == 2 else b.combined(a[None])[0]
    if isinstance(a, Operator):
        return a.products(b.T).T if b.ndim == 2 else a.products(b[None])[0]
    if a.ndim == b.ndim == 2 and len(a) == 1:  # as a vector, this runs faster on a CPU
        return matmul(a[0], b)[None]
    if a.ndim + b.ndim == 3:
        return _with_vectors(jnp.matmul, a, b)
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def row_products(a: Any, b: Any) -> Float[Array, "... p q"]:
    """`a @ bᵀ`, for `a [..., p, n]` and `b [..., q, n]`."""
    if xp.on_host:
        return a @ b.mT
    if isinstance(a, Operator) or isinstance(b, Operator):
        return b.products(a) if isinstance(b, Operator) else a.products(b).T
    if a.ndim == b.ndim == 2 and len(a) == 1:  # with the vector first, the lanes of a `vmap` need no transposing
        return _with_vectors(functools.partial(lax.dot_general, dimension_numbers=(([0], [1]), ([], []))), a[0], b)[
            None
        ]
    return jnp.einsum("...pn,...qn->...pq", a, b, precision=lax.Precision.HIGHEST)


def matvec(a: Float[Array, "... p n"], v: Float[Array, "... n"]) -> Float[Array, "... p"]:
    """`a @ v` as a sum of products. XLA fuses that with its neighbours, so it compiles sooner than `matmul`."""
    return (a @ v[..., None])[..., 0] if xp.on_host else jnp.sum(a * v[..., None, :], axis=-1)


def vecmat(v: Float[Array, "... p"], a: Float[Array, "... p n"]) -> Float[Array, "... n"]:
    """`v @ a`, as in `matvec`."""
    return (v[..., None, :] @ a)[..., 0, :] if xp.on_host else jnp.sum(a * v[..., :, None], axis=-2)


def product(subscripts: str, a: Array, b: Array) -> Array:
    """`einsum` at full precision, for batches of matrices and vectors."""
    return _with_vectors(functools.partial(jnp.einsum, subscripts), a, b)


def _with_vectors(multiply: Callable[..., Array], a: Array, b: Array) -> Array:
    plain, highest = (functools.partial(multiply, precision=p) for p in (lax.Precision.DEFAULT, lax.Precision.HIGHEST))
    # A CPU always multiplies at full precision, and asking for it turns off XLA's fast matrix-vector kernel.
    return lax.platform_dependent(a, b, cpu=plain, default=highest)


def optimization_barrier(value: T) -> T:
    """`value`, computed once. XLA's CPU backend would otherwise fuse a product or a reduction into each of its
    users, and repeat it for every tile of theirs."""
    return value if xp.on_host else lax.optimization_barrier(value)


def top_k(values: Array, k: int) -> tuple[Array, Array]:
    """`lax.top_k`, computed once. On several devices, one barrier around both results crashes jaxlib 0.10.2."""
    if xp.on_host:
        index: Any = np.argpartition(-values, k - 1)[:k]
        index = index[np.argsort(-values[index], kind="stable")]
        return values[index], index
    best, index = lax.top_k(values, k)
    return optimization_barrier(best), optimization_barrier(index)


def take(table: Array, index: Array, mode: str = "promise_in_bounds", fill_value: int | None = None) -> Array:
    """The rows of `table` at `index`, which is in bounds unless `mode` says otherwise."""
    # Inside `shard_map`, jax 0.10.2 cannot index an array from outside, but it can index a copy, which costs nothing.
    return jnp.copy(table).at[index].get(mode=mode, fill_value=fill_value, wrap_negative_indices=False)


def set_at(array: Any, index: Any, value: Any) -> Array:
    """`array.at[index].set(value)`, on the host too."""
    if not xp.on_host:
        return jnp.asarray(array).at[index].set(value)
    array = np.array(array)
    array[index] = value
    return array


@functools.cache
def eps(dtype: Any) -> float:
    return float(jnp.finfo(dtype).eps)


def inner(a: Any, b: Any) -> Array:
    """The inner product of two pytrees."""
    if isinstance(a, np.ndarray):
        return (a * b).sum()
    return functools.reduce(xp.add, jax.tree.leaves(jax.tree.map(lambda x, y: xp.sum(x * y), a, b)))


def add_scaled(a: Any, scale: Any, b: Any) -> Any:
    return jax.tree.map(lambda x, y: x + scale * y, a, b)


def safe_divide(a: Any, b: Array) -> Array:
    """`a / b`, and 0 where `b` is 0, with finite gradients."""
    return xp.where(b == 0, 0, a / xp.where(b == 0, 1, b))


def safe_sqrt(a: Array) -> Array:
    """The square root, with gradient 0 at 0."""
    return xp.where(a <= 0, 0, xp.sqrt(xp.where(a <= 0, 1, a)))


def nan_unless(valid: Any, tree: T) -> T:
    """`tree`, or NaN in its shape and in its derivatives."""
    if isinstance(valid, np.bool_ | np.ndarray) and valid:
        return tree
    return jax.tree.map(lambda a: a * xp.where(valid, 1, np.nan).astype(a.dtype), tree)


def safe_rsqrt(a: Array) -> Array:
    """`1/√a`, and 0 where `a` is too small to tell from 0."""
    return xp.where(a > np.finfo(a.dtype).tiny * 1e4, 1 / xp.sqrt(a), 0)


def soft_threshold(value: Array, by: Array) -> Array:
    return value - xp.clip(value, -by, by)


def unit(x: Array) -> Array:
    """Rows scaled to length 1; a row of zeros stays as it is."""
    x = safe_divide(x, lax.stop_gradient(jnp.max(jnp.abs(x), axis=-1, keepdims=True)))
    return safe_divide(x, safe_sqrt(jnp.sum(x * x, axis=-1, keepdims=True)))


def diagonal(a: Float[Array, "... n n"]) -> Float[Array, "... n"]:
    return (a if xp.on_host else jnp.copy(a)).diagonal(axis1=-2, axis2=-1)  # see `take`


def diagonal_matrix(d: Float[Array, "... n"]) -> Float[Array, "... n n"]:
    return d[..., None] * xp.eye(d.shape[-1], dtype=d.dtype)
