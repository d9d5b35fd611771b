"""Linear algebra at full precision, safe under `vmap`."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap, sequential_vmap
from jaxtyping import Float

from jaxml._core import hardware
from jaxml._core.tracing import any_lane

T = TypeVar("T")
_LARGEST_BY_HAND = 32
_TILE = 64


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
    if isinstance(a, Operator) or isinstance(b, Operator):
        return b.products(a) if isinstance(b, Operator) else a.products(b).T
    if a.ndim == b.ndim == 2 and len(a) == 1:  # with the vector first, the lanes of a `vmap` need no transposing
        return _with_vectors(functools.partial(lax.dot_general, dimension_numbers=(([0], [1]), ([], []))), a[0], b)[
            None
        ]
    return jnp.einsum("...pn,...qn->...pq", a, b, precision=lax.Precision.HIGHEST)


def product(subscripts: str, a: Array, b: Array) -> Array:
    """`einsum` at full precision, for batches of matrices and vectors."""
    return _with_vectors(functools.partial(jnp.einsum, subscripts), a, b)


def _with_vectors(multiply: Callable[..., Array], a: Array, b: Array) -> Array:
    plain, highest = (functools.partial(multiply, precision=p) for p in (lax.Precision.DEFAULT, lax.Precision.HIGHEST))
    # A CPU always multiplies at full precision, and asking for it turns off XLA's fast matrix-vector kernel.
    return lax.platform_dependent(a, b, cpu=plain, default=highest)


def stored(value: T) -> T:
    """`value`, computed once. XLA's CPU backend would otherwise fuse a product or a reduction into each of its
    users, and repeat it for every tile of theirs."""
    return lax.optimization_barrier(value)


def top_k(values: Array, k: int) -> tuple[Array, Array]:
    """`lax.top_k`, `stored`. On several devices, one barrier around both results crashes jaxlib 0.10.2."""
    best, index = lax.top_k(values, k)
    return stored(best), stored(index)


def take(table: Array, index: Array, mode: str = "promise_in_bounds", fill_value: int | None = None) -> Array:
    """The rows of `table` at `index`, which is in bounds unless `mode` says otherwise."""
    # Inside `shard_map`, jax 0.10.2 cannot index an array from outside, but it can index a copy, which costs nothing.
    return jnp.copy(table).at[index].get(mode=mode, fill_value=fill_value, wrap_negative_indices=False)


def eps(dtype: Any) -> float:
    return float(jnp.finfo(dtype).eps)


def inner(a: Any, b: Any) -> Array:
    """The inner product of two pytrees."""
    return functools.reduce(jnp.add, jax.tree.leaves(jax.tree.map(lambda x, y: jnp.sum(x * y), a, b)))


def add_scaled(a: Any, scale: Any, b: Any) -> Any:
    return jax.tree.map(lambda x, y: x + scale * y, a, b)


def ratio(a: Any, b: Array) -> Array:
    """`a / b`, and 0 where `b` is 0, with finite gradients."""
    return jnp.where(b == 0, 0, a / jnp.where(b == 0, 1, b))


def root(a: Array) -> Array:
    """The square root, with gradient 0 at 0."""
    return jnp.where(a <= 0, 0, jnp.sqrt(jnp.where(a <= 0, 1, a)))


def unit(x: Array) -> Array:
    """Rows scaled to length 1; a row of zeros stays as it is."""
    x = ratio(x, lax.stop_gradient(jnp.max(jnp.abs(x), axis=-1, keepdims=True)))
    return ratio(x, root(jnp.sum(x * x, axis=-1, keepdims=True)))


def diagonal(a: Float[Array, "... n n"]) -> Float[Array, "... n"]:
    return jnp.diagonal(jnp.copy(a), axis1=-2, axis2=-1)  # see `take`


def diagonal_matrix(d: Float[Array, "... n"]) -> Float[Array, "... n n"]:
    return d[..., None] * jnp.eye(d.shape[-1], dtype=d.dtype)


def gram(x: Float[Array, "m n"], w: Float[Array, "m"]) -> Float[Array, "n n"]:
    """`xᵀ diag(w) x`, for weights from 0 up."""
    m, n = x.shape
    in_tiles = hardware.platform().has_caches and n >= 3 * _TILE and m >= 256
    return _gram_in_tiles(x, w) if in_tiles else matmul(w * x.T, x)


@jax.custom_jvp
def _gram_in_tiles(x: Array, w: Array) -> Array:
    """Only the tiles on and above the diagonal are multiplied, since XLA has no symmetric product."""
    n, root_w = x.shape[1], jnp.sqrt(jnp.maximum(w, 0))[:, None]
    size = 16 * -(-n // (16 * min(n // _TILE, 4)))
    panels = [stored(x[:, start : start + size] * root_w) for start in range(0, n, size)]
    upper = {(i, j): stored(matmul(a.T, b)) for i, a in enumerate(panels) for j, b in enumerate(panels) if i <= j}
    places = range(len(panels))
    return jnp.block([[upper[i, j] if i <= j else upper[j, i].T for j in places] for i in places])


def _gram_jvp_in_x(dx: Array, result: Array, x: Array, w: Array) -> Array:
    half = matmul(w * dx.T, x)
    return half + half.T


_gram_in_tiles.defjvps(_gram_jvp_in_x, lambda dw, result, x, w: matmul(dw * x.T, x))


@custom_vmap
def weighted_grams(x: Float[Array, "m n"], weights: Float[Array, "g m"]) -> Float[Array, "g n n"]:
    """`xᵀ diag(w) x` for each row `w` of `weights`. Not differentiable."""
    n = x.shape[1]
    if 2 * len(weights) < n:
        return matmul(weights[:, None, :] * x.T, x)
    # The products of all pairs of columns are the smaller intermediate, and take half the arithmetic.
    i, j = np.triu_indices(n)
    place = np.zeros((n, n), np.int32)
    place[i, j] = place[j, i] = np.arange(len(i))
    columns = stored(x.T)
    return stored(row_products(weights, stored(columns[i] * columns[j])))[:, place]


@weighted_grams.def_vmap
def _weighted_grams_mapped(size: int, mapped: list[bool], x: Array, weights: Array) -> tuple[Array, bool]:
    if mapped[0]:
        return jax.vmap(weighted_grams.fun, (0, 0 if mapped[1] else None))(x, weights), True
    grams = weighted_grams(x, weights.reshape(-1, weights.shape[-1]))
    return grams.reshape(*weights.shape[:2], *grams.shape[1:]), True


def invert_lower(lower: Float[Array, "g n n"]) -> Float[Array, "g n n"]:
    """The inverses of lower triangular matrices, by substitution."""

    def substitute(j: Array, inverse: Array) -> Array:
        row = (jnp.arange(lower.shape[-1]) == j) - matmul(lower[:, j, None], inverse)[:, 0]
        return inverse.at[:, j].set(row / lower[:, j, j, None])

    return lax.fori_loop(0, lower.shape[-1], substitute, jnp.zeros_like(lower))


@custom_vmap
def _inverse_cholesky(a: Float[Array, "g n n"]) -> Float[Array, "g n n"]:
    """`L⁻¹` where `L Lᵀ = a`; NaN if there is none.

    Batched LAPACK calls that run side by side deadlock the thread pool of jaxlib 0.10.2, so none is made.
    """
    n = a.shape[-1]

    def lapack(a: Array) -> Array:
        lower = lax.linalg.cholesky(a, symmetrize_input=False)
        identity = jnp.broadcast_to(jnp.eye(n, dtype=a.dtype), a.shape)
        return lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True)

    if hardware.platform().batches_lapack:
        return lapack(a)
    return _eliminate(a) if n <= _LARGEST_BY_HAND else lax.map(lapack, a)


@_inverse_cholesky.def_vmap
def _inverse_cholesky_mapped(size: int, mapped: list[bool], a: Array) -> tuple[Array, bool]:
    return _inverse_cholesky(a.reshape(-1, *a.shape[2:])).reshape(a.shape), True


def _eliminate(a: Float[Array, "g n n"]) -> Float[Array, "g n n"]:
    """The inverse Cholesky factor by Gaussian elimination in place, with the batch as the vector axis."""
    n = a.shape[-1]
    index = jnp.arange(n)[:, None]

    def eliminate(j: Array, work: Array) -> Array:
        row = lax.dynamic_index_in_dim(work, j, keepdims=False)
        pivot = lax.dynamic_index_in_dim(row, j, keepdims=False)
        factor, row = jnp.where(index > j, row / pivot, 0), jnp.where(index == j, 1, row)
        factor, row = stored((factor, row))
        return jnp.where((index == j) & (index > j)[:, None], 0, work) - factor[:, None] * row

    work = jnp.moveaxis(lax.fori_loop(0, n, eliminate, jnp.moveaxis(a, 0, -1)), -1, 0)
    return (jnp.tril(work, -1) + jnp.eye(n, dtype=a.dtype)) * lax.rsqrt(diagonal(work))[..., None]


def one_at_a_time(function: Callable[..., T]) -> Callable[..., T]:
    """`function`, made to loop under `vmap` on a CPU: for LAPACK's sake, or to stay in the cache. No gradient."""
    return function if hardware.platform().batches_lapack else sequential_vmap(function)


def eigh(a: Float[Array, "n n"]) -> tuple[Float[Array, "n"], Float[Array, "n n"]]:
    """The eigenvalues of a symmetric matrix, largest first, and its eigenvectors as rows."""
    values, vectors = one_at_a_time(lambda a: jnp.linalg.eigh(a))(jnp.nan_to_num(a))
    return values[::-1], vectors.T[::-1]


def orthonormal_rows(a: Float[Array, "k n"]) -> Float[Array, "k n"]:
    """Orthonormal rows whose first j span the first j of `a`, even if those are dependent."""
    return one_at_a_time(lambda a: jnp.linalg.qr(a.T)[0].T)(a)


def with_ridge(a: Float[Array, "g n n"], ridge: Float[Array, "g"]) -> Float[Array, "g n n"]:
    return a * (1 + ridge[:, None, None] * jnp.eye(a.shape[-1], dtype=a.dtype))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def whitener(a: Float[Array, "g n n"], least: float = 0.0) -> tuple[Float[Array, "g n n"], Float[Array, "g"]]:
    """Lower triangular `W` and `ridge` with `W (a + ridge·diag(a)) Wᵀ = I`.

    `ridge` is `least` unless rounding leaves `a` singular; it is then about the smallest that does not. The
    result does not depend on the units of the columns. It is NaN if `a` is plainly not positive semidefinite.
    """
    n = a.shape[-1]
    floor = least or 16 * eps(a.dtype) * math.sqrt(n)

    def unfinished(state: tuple[Array, ...]) -> Array:
        _, ridge, done = state
        return any_lane(~done & (ridge < 0.01))

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        _, ridge, done = state
        ridged = with_ridge(a, ridge)  # rounded as the caller's will be, so that both have the same factor
        scale = lax.rsqrt(diagonal(ridged))
        w = _inverse_cholesky(ridged * scale[:, :, None] * scale[:, None, :])
        done = jnp.all(jnp.sum(w * w, axis=1) * jnp.maximum(ridge, floor)[:, None] <= 2, axis=1)
        return w * scale[:, None, :], jnp.where(done, ridge, jnp.maximum(8 * ridge, floor)), done

    start = a, jnp.full(a.shape[0], least, a.dtype), jnp.zeros(a.shape[0], bool)
    w, ridge, done = lax.while_loop(unfinished, attempt, start)
    return jnp.where(done[:, None, None], w, jnp.nan), ridge


@whitener.defjvp
def _whitener_jvp(least: float, primals: tuple[Array], tangents: tuple[Array]) -> Any:
    w, ridge = whitener(primals[0], least)
    change = with_ridge(tangents[0], ridge)
    n = w.shape[-1]
    lower_half = jnp.tri(n, dtype=w.dtype) - jnp.eye(n, dtype=w.dtype) / 2
    return (w, ridge), (-matmul(lower_half * matmul(matmul(w, change), w.mT), w), jnp.zeros_like(ridge))


def conjugate_gradient(multiply: Callable[[Any], Any], b: Any, precondition: Callable[[Any], Any]) -> Any:
    """Solve a symmetric positive semidefinite system over pytrees. NaN if no solution is found."""
    _, best, left = _conjugate(multiply, b, precondition, eps(jax.tree.leaves(b)[0].dtype) ** 1.5, 2000)
    return jax.tree.map(lambda leaf: jnp.where(left <= 1e-4, leaf, jnp.nan), best)


def conjugate_steps(
    multiply: Callable[[Any], Any], b: Any, precondition: Callable[[Any], Any], share: float, most: int
) -> Any:
    """Approach the solution of a definite system until `share` of the squared residual is left, in `most` steps."""
    return _conjugate(multiply, b, precondition, share, most)[0]


def _conjugate(
    multiply: Callable[[Any], Any], b: Any, precondition: Callable[[Any], Any], share: float, most: int
) -> tuple[Any, Any, Array]:
    """The last iterate, the one with the least residual, and the share of the squared residual that this leaves."""
    # Solving at unit size keeps the squared norms below in range.
    size = functools.reduce(jnp.maximum, [jnp.max(jnp.abs(leaf)) for leaf in jax.tree.leaves(b)])
    b = jax.tree.map(lambda leaf: ratio(leaf, size), b)
    first = precondition(b)
    initial = inner(b, first)

    def unfinished(state: tuple[Any, ...]) -> Array:
        count, *_, norm, _, least = state
        return (count < most) & (norm > share * initial) & (norm < 1e6 * least)

    def iterate(state: tuple[Any, ...]) -> tuple[Any, ...]:
        count, x, residual, direction, norm, best, least = state
        image = multiply(direction)
        length = norm / inner(direction, image)
        x, residual = add_scaled(x, length, direction), add_scaled(residual, -length, image)
        smoothed = precondition(residual)
        new = inner(residual, smoothed)
        # On a singular system the iterates drift off once the residual is rounding, so the best is kept.
        best = jax.tree.map(lambda a, b: jnp.where(new < least, a, b), x, best)
        direction = add_scaled(smoothed, new / norm, direction)
        return count + 1, x, residual, direction, new, best, jnp.fmin(new, least)

    zero = jax.tree.map(jnp.zeros_like, b)
    _, last, *_, best, least = lax.while_loop(unfinished, iterate, (0, zero, b, first, initial, zero, initial))
    last, best = jax.tree.map(lambda leaf: size * leaf, (last, best))
    return last, best, ratio(least, initial)
