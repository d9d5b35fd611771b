"""Factorisations that are safe under `vmap`."""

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

from jaxml._core.backend import loops, platform
from jaxml._core.backend.control import any_lane, when, while_loop
from jaxml._core.backend.derivatives import custom_jvp
from jaxml._core.backend.linalg import (
    diagonal,
    eps,
    identity,
    matmul,
    optimization_barrier,
    row_products,
    set_at,
    with_unit_diagonal,
)
from jaxml._core.backend.namespace import is_traced, standard_modes, xp

T = TypeVar("T")
_LARGEST_BY_HAND, _LARGEST_AT_ONCE = 32, 48
_FEW_MATRICES = 16  # which LAPACK takes in turn, in a loop that compiles sooner


def _invert_lower_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = invert_lower(primals[0])
    return inverse, -matmul(inverse, matmul(jnp.tril(tangents[0]), inverse))


@custom_jvp(_invert_lower_jvp)
def invert_lower(lower: Float[Array, "g n n"]) -> Float[Array, "g n n"]:
    """The inverses of lower triangular matrices."""
    if not xp.on_host:
        return _invert_lower(lower)
    if not (xp.isfinite(lower).all() and diagonal(lower).all()):
        return lower * np.nan
    return xp.linalg.solve(lower.mT, identity(lower.shape[-1], lower.dtype)).mT  # an upper triangle needs no swaps


@custom_vmap
def _invert_lower(lower: Array) -> Array:
    def lapack(lower: Array) -> Array:
        eye = jnp.broadcast_to(identity(lower.shape[-1], lower.dtype), lower.shape)
        return lax.linalg.triangular_solve(lower, eye, left_side=True, lower=True)

    return platform.per_platform(lambda: lapack(lower) if platform.current().batches_lapack else lax.map(lapack, lower))


@_invert_lower.def_vmap
@standard_modes()
def _invert_lower_mapped(size: int, mapped: list[bool], lower: Array) -> tuple[Array, bool]:
    return _invert_lower(lower.reshape(-1, *lower.shape[2:])).reshape(lower.shape), True


@custom_vmap
def _inverse_cholesky(a: Float[Array, "g n n"]) -> Float[Array, "g n n"]:
    """`L⁻¹` where `L Lᵀ = a`; NaN if there is none.

    Batched LAPACK calls that run side by side deadlock the thread pool of jaxlib 0.10.2, so none is made.
    """
    n = a.shape[-1]

    def lapack(a: Array) -> Array:
        lower = lax.linalg.cholesky_p.bind(a)  # its upper triangle is never read, so it is not cleared
        return lax.linalg.triangular_solve(
            lower, jnp.broadcast_to(identity(n, a.dtype), a.shape), left_side=True, lower=True
        )

    if len(a) == 1:
        return lapack(a[0])[None]

    def of_batch() -> Array:
        if platform.current().batches_lapack:
            return lapack(a)
        return _eliminate(a) if n <= _LARGEST_BY_HAND and len(a) > _FEW_MATRICES else lax.map(lapack, a)

    return platform.per_platform(of_batch)


@_inverse_cholesky.def_vmap
@standard_modes()
def _inverse_cholesky_mapped(size: int, mapped: list[bool], a: Array) -> tuple[Array, bool]:
    return _inverse_cholesky(a.reshape(-1, *a.shape[2:])).reshape(a.shape), True


def solve_cholesky(a: Float[Array, "n n"], b: Float[Array, "n k"]) -> Float[Array, "n k"]:
    """`L⁻¹ b` where `L Lᵀ = a`; NaN if there is none. It has no gradient."""
    return _inverse_cholesky_on_host(a) @ b if xp.on_host else _solve_cholesky(a, b)


@custom_vmap
def _solve_cholesky(a: Array, b: Array) -> Array:
    return lax.linalg.triangular_solve(lax.linalg.cholesky_p.bind(a), b, left_side=True, lower=True)


@_solve_cholesky.def_vmap
@standard_modes()
def _solve_cholesky_mapped(size: int, mapped: list[bool], a: Array, b: Array) -> tuple[Array, bool]:
    return matmul(_inverse_cholesky(a if mapped[0] else a[None]), b), True


def _inverse_cholesky_on_host(a: Any) -> Any:
    if a.shape[-1] > _LARGEST_AT_ONCE:
        return _by_halves(a)
    try:
        return np.linalg.inv(np.linalg.cholesky(a)) * _lower_triangle(a.shape[-1])
    except np.linalg.LinAlgError:
        return np.stack([_inverse_cholesky_on_host(each) for each in a]) if a.ndim > 2 else np.full_like(a, np.nan)


_lower_triangle = functools.cache(functools.partial(np.tri, dtype=bool))


def _by_halves(a: Any) -> Any:
    """NumPy has no triangular inverse, and its general one takes ten times as long as these products."""
    half, inverse = a.shape[-1] // 2, np.zeros_like(a)
    top = inverse[..., :half, :half] = _inverse_cholesky_on_host(a[..., :half, :half])
    left = a[..., half:, :half] @ top.mT
    bottom = inverse[..., half:, half:] = _inverse_cholesky_on_host(a[..., half:, half:] - left @ left.mT)
    inverse[..., half:, :half] = -bottom @ (left @ top)
    return inverse


def _eliminate(a: Float[Array, "g n n"]) -> Float[Array, "g n n"]:
    """The inverse Cholesky factor by Gaussian elimination in place, with the batch as the vector axis."""
    n = a.shape[-1]
    index = jnp.arange(n)[:, None]

    def eliminate(j: Array, work: Array) -> Array:
        row = lax.dynamic_index_in_dim(work, j, keepdims=False)
        pivot = lax.dynamic_index_in_dim(row, j, keepdims=False)
        factor, row = jnp.where(index > j, row / pivot, 0), jnp.where(index == j, 1, row)
        factor, row = optimization_barrier((factor, row))
        return jnp.where((index == j) & (index > j)[:, None], 0, work) - factor[:, None] * row

    work = jnp.moveaxis(loops.fori_loop(n, eliminate, jnp.moveaxis(a, 0, -1)), -1, 0)
    return (jnp.tril(work, -1) + identity(n, a.dtype)) * lax.rsqrt(diagonal(work))[..., None]


def one_at_a_time(function: Callable[..., T]) -> Callable[..., T]:
    """`function`, made to loop under `vmap` on a CPU: for LAPACK's sake, or to stay in the cache. No gradient."""
    if xp.on_host:
        return function

    def call(*arguments: Any) -> T:
        return (function if platform.current().batches_lapack else sequential_vmap(function))(*arguments)

    return lambda *given: platform.per_platform(lambda: call(*given)) if is_traced(given) else function(*given)


def eigh(a: Float[Array, "n n"]) -> tuple[Float[Array, "n"], Float[Array, "n n"]]:
    """The eigenvalues of a symmetric matrix, largest first, and its eigenvectors as rows."""
    values, vectors = one_at_a_time(lambda a: xp.linalg.eigh(a))(xp.nan_to_num(a))
    return values[::-1], vectors.T[::-1]


def resolved_ratio(dtype: np.dtype) -> float:
    """The ratio to the largest eigenvalue down to which `eigh` is accurate. NumPy works in float64."""
    return 2e4 * eps(dtype) if dtype == np.float32 and not xp.on_host else 1e-6


def accurate_inverse_cholesky(products: Any) -> Any:
    """`L⁻¹` for the float64 `products` of float32 rows on the host, or `None` if it would lose their digits. The
    products have the square of the rows' condition number, for which float64 mostly has room."""
    factor = _inverse_cholesky_on_host(products)
    return factor if np.sum(factor**2 * diagonal(products)) < 1e8 else None


def orthonormal_rows(a: Float[Array, "k n"]) -> Float[Array, "k n"]:
    """Orthonormal rows whose first j span the first j of `a`, even if those are dependent."""
    if xp.on_host and a.dtype == np.float32 and a.shape[1] >= 2 * len(a):
        wide: Any = a.astype(np.float64)
        if (factor := accurate_inverse_cholesky(wide @ wide.T)) is not None:  # Cholesky QR is several times quicker
            return (factor @ wide).astype(a.dtype)
    return one_at_a_time(lambda a: xp.linalg.qr(a.T)[0].T)(a)


def orthonormal_beyond(basis: Float[Array, "k n"], vectors: Float[Array, "p n"]) -> Float[Array, "p n"]:
    """Orthonormal rows that extend the span of the orthonormal `basis` to `vectors`, even if those lie within it."""

    def of_both() -> Array:
        return orthonormal_rows(xp.concatenate([basis, vectors]))[len(basis) :]

    if basis.shape[1] < 4 * (len(basis) + len(vectors)):
        return of_both()
    # Two projections take a fraction of the time of factorising both together, and nearly always suffice.
    found = orthonormal_rows(vectors - matmul(row_products(vectors, basis), basis))
    overlaps = row_products(found, basis)
    return when(~(xp.sum(overlaps**2) < eps(found.dtype)), of_both, found - matmul(overlaps, basis))


def solve_among(a: Float[Array, "n n"], among: Array, b: Float[Array, "n"]) -> tuple[Float[Array, "n"], Array]:
    """`a⁻¹b` and `bᵀa⁻¹b`, for the rows and columns `among` some. `a` has a unit diagonal, and `b` is 0 elsewhere."""
    if xp.on_host:
        own = np.flatnonzero(among) if among.any() else np.arange(1)
        (factor,), _ = whitener(a.take(own, 0).take(own, 1)[None], 4 * eps(b.dtype))
        white = factor @ b[own]
        return set_at(np.zeros_like(b), own, white @ factor), xp.sum(white**2)
    part = with_unit_diagonal(jnp.where(among[:, None] & among, a, 0))
    if len(b) <= _LARGEST_BY_HAND:
        (factor,), _ = whitener(part[None], 4 * eps(b.dtype))
        return matmul(white := matmul(factor, b), factor), jnp.sum(white**2)
    return one_at_a_time(_solve_shifted)(part, b)


def _solve_shifted(a: Array, b: Array) -> tuple[Array, Array]:
    """With the least ridge that keeps the pivots above rounding. It inverts no factor."""

    def attempt(state: Any) -> Any:
        lower = lax.linalg.cholesky(with_ridge(a[None], state[1][None])[0], symmetrize_input=False)
        return lower, 8 * state[1], ~jnp.all(diagonal(lower) ** 2 >= state[1] / 2) & (state[1] < 0.01)

    lower = loops.while_loop(
        lambda state: state[2], attempt, (a, jnp.asarray(4 * eps(a.dtype), a.dtype), jnp.asarray(True))
    )[0]
    x = jax.scipy.linalg.cho_solve((lower, True), b)
    return x, jnp.sum(x * b)


def with_ridge(a: Float[Array, "g n n"], ridge: Float[Array, "g"]) -> Float[Array, "g n n"]:
    return a * (1 + ridge[:, None, None] * identity(a.shape[-1], a.dtype))


def whitener(
    a: Float[Array, "g n n"], least: float = 0.0, is_definite: bool = False
) -> tuple[Float[Array, "g n n"], Float[Array, "g"]]:
    """Lower triangular `W` and `ridge` with `W (a + ridge·diag(a)) Wᵀ = I`.

    `ridge` is `least` unless rounding leaves `a` singular; it is then about the smallest that does not. The
    result does not depend on the units of the columns. It is NaN if `a` is plainly not positive semidefinite.
    One that `is_definite` by construction gets a single attempt, which compiles sooner.
    """
    return _whitener(a, least, is_definite)


def _whitener_jvp(least: float, is_definite: bool, primals: tuple[Array], tangents: tuple[Array]) -> Any:
    w, ridge = whitener(primals[0], least, is_definite)
    change = with_ridge(tangents[0], ridge)
    n = w.shape[-1]
    lower_half = jnp.tri(n, dtype=w.dtype) - identity(n, w.dtype) / 2
    return (w, ridge), (-matmul(lower_half * matmul(matmul(w, change), w.mT), w), jnp.zeros_like(ridge))


@custom_jvp(_whitener_jvp, 1, 2)
def _whitener(a: Array, least: float, is_definite: bool) -> tuple[Array, Array]:
    factorise = _inverse_cholesky_on_host if xp.on_host else _inverse_cholesky
    n, first = a.shape[-1], xp.full(a.shape[0], least, a.dtype)
    if is_definite:
        return factorise(with_ridge(a, first) if least else a), first
    floor = least or 16 * eps(a.dtype) * math.sqrt(n)

    def unfinished(state: tuple[Array, ...]) -> Array:
        _, ridge, done = state
        return any_lane(~done & (ridge < 0.01))

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        _, ridge, done = state
        ridged = with_ridge(a, ridge)  # rounded as the caller's will be, so that both have the same factor
        scale = 1 / xp.sqrt(diagonal(ridged))
        w = factorise(ridged * scale[:, :, None] * scale[:, None, :])
        done = (w * w).sum(axis=1).max(axis=1) * xp.maximum(ridge, floor) <= 2
        return w * scale[:, None, :], xp.where(done, ridge, xp.maximum(8 * ridge, floor)), done

    start = a, first, xp.zeros(a.shape[0], bool)
    w, ridge, done = while_loop(unfinished, attempt, start)
    return xp.where(done[:, None, None], w, xp.nan), ridge
