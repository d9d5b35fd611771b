"""Kernels, and their products with coefficients, a block at a time."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxml._core.backend import compat, platform, programs
from jaxml._core.backend.control import Scalar, any_lane, cond, pytree, static, stop_gradient
from jaxml._core.backend.derivatives import custom_jvp
from jaxml._core.backend.linalg import matmul, optimization_barrier, row_products, squared_norms
from jaxml._core.backend.namespace import standard_modes, xp
from jaxml._core.backend.nearest import squared_differences
from jaxml._core.backend.programs import compiled
from jaxml._core.backend.subsets import Subset
from jaxml._core.inputs import checks, settings
from jaxml._core.inputs.closures import fingerprint
from jaxml._core.inputs.validation import IN_MEMORY, SPARSE, InputTags
from jaxml._core.math import moments
from jaxml._core.rows import ladder
from jaxml._core.rows.rows import Rows
from jaxml._core.saved import saved_as

_FEW_COLUMNS = 4
_FAR = 64  # γ·‖x‖² beyond which the rounding of a matrix product shows in the kernel
_SOURCES = 128


@standard_modes()
def rbf_kernel(A: Any, B: Any, gamma: Scalar) -> Float[Array, "p q"]:
    """`exp(-γ·‖a - b‖²)` for each row of `A [p, n]` and of `B [q, n]`. One point, `[n]`, gives no axis."""
    A, B = (checks.as_points(name, points) for name, points in (("A", A), ("B", B)))
    if A.shape[-1] != B.shape[-1]:
        raise ValueError(f"A has {A.shape[-1]:,} columns but B has {B.shape[-1]:,}. They must match.")
    return _rbf_kernel(A, B, settings.number("gamma", gamma, jnp.result_type(A, B)))


@compiled
def _rbf_kernel(A: Array, B: Array, gamma: Array) -> Array:
    a, b = (xp.atleast_2d(points).astype(gamma.dtype) for points in (A, B))
    return _gaussian(a, b, gamma).reshape(A.shape[:-1] + B.shape[:-1])


@saved_as("svm.rbf")
def _gaussian(a: Array, b: Array, gamma: Array) -> Array:
    return _of_exponent(xp.exp, a, b, gamma)


def _of_exponent_jvp(function: Any, primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    # The derivative of the differences would be held as [p, q, n]. So it is a product, about a point amid the rows.
    (a, b, gamma), (da, db, dgamma) = primals, tangents
    some = stop_gradient(jnp.concatenate([a[:16], b[:16]]))
    origin = jnp.sort(some, axis=0)[len(some) // 2] if len(some) else 0
    a, b = a - origin, b - origin
    own = jnp.sum(a * da, axis=1)[:, None] + jnp.sum(b * db, axis=1)
    exponent = _of_exponent(jnp.positive, *primals)
    change = 2 * gamma * (row_products(a, db) + row_products(da, b) - own) + exponent * (dgamma / gamma)
    return jax.jvp(function, (exponent,), (change,))


@custom_jvp(_of_exponent_jvp, 0)
def _of_exponent(function: Callable[[Array], Array], a: Array, b: Array, gamma: Array) -> Array:
    """`function(-γ·‖a - b‖²)`. It is applied inside the branches, where it costs no pass of its own."""

    def by_difference() -> Array:
        return function(-gamma * squared_differences(a, b))

    def by_product() -> Array:
        products = optimization_barrier(row_products(2 * gamma * near_a, near_b))
        return function(xp.minimum(products - of_a[:, None] - of_b, 0))

    if a.shape[1] <= _FEW_COLUMNS or not (len(a) and len(b)):
        return by_difference()
    near_a, near_b = _centred(a, b)
    of_a, of_b = optimization_barrier((gamma * squared_norms(near_a), gamma * squared_norms(near_b)))
    return cond(any_lane(xp.minimum(xp.max(of_a), xp.max(of_b)) > _FAR), by_difference, by_product)


def _centred(a: Array, b: Array) -> tuple[Array, Array]:
    origin = optimization_barrier(stop_gradient(xp.mean(min(a, b, key=len)[:16], axis=0)))
    return a - origin, b - origin


@saved_as("svm.Kernel")
@pytree
class Kernel:
    """`function(a, b, *arguments)`, where the arguments may be traced."""

    function: Callable[..., Array] = static()
    arguments: tuple[Any, ...]

    def __call__(self, a: Float[Array, "p n"], b: Float[Array, "q n"]) -> Float[Array, "p q"]:
        return _gaussian(a, b, *self.arguments) if self.is_gaussian else _of_user(self, a, b)

    @property
    def is_gaussian(self) -> bool:
        """Any other is a user's function, which NumPy cannot run."""
        return self.function is _gaussian

    @property
    def gamma(self) -> Array | None:
        return self.arguments[0] if self.is_gaussian else None

    def times(self, x: Float[Array, "q n"], vectors: Float[Array, "s n"], coef: Float[Array, "s *K"]) -> Array:
        """`k(x, vectors) @ coef`, for a block `x`."""

        def product(vectors: Array, coef: Array, w: Array) -> Array:
            return matmul(optimization_barrier(self(x, vectors)), (coef.T * w).T)

        return Rows.of(vectors, coef, xp.ones(len(coef), x.dtype)).sum(product, width=len(x), at_least=_SOURCES)

    def among(self, take: Callable[[Array], Array], targets: Subset, sources: Subset, coef: Float[Array, "m"]) -> Array:
        """`K @ coef` for the rows that `take` gives, at `targets` alone, and with `coef` read at `sources` alone."""

        def of_targets(places: Array, _: Array) -> Array:
            x = optimization_barrier(take(places))
            return sources.sum(
                _SOURCES, lambda at, real: matmul(coef[at] * real, optimization_barrier(self(take(at), x)))
            )

        most, m = platform.block_rows(2 * _SOURCES), len(targets.places)
        return targets.replace(-(-m // -(-m // most)), of_targets, xp.zeros_like(coef))


@programs.kernel
def _of_user(kernel: Kernel, a: Array, b: Array) -> Array:
    with jax.default_matmul_precision("highest"):
        return kernel.function(a, b, *kernel.arguments).astype(a.dtype)


def _gaussian_function(kernel: Any) -> bool:
    return kernel is rbf_kernel or (not callable(kernel) and kernel == "rbf")


def tags_of(kernel: Any) -> InputTags:
    if not callable(kernel) and not (isinstance(kernel, str) and kernel in ("linear", "rbf")):
        raise ValueError(f"kernel must be 'linear', 'rbf' or a function of two tables of rows, not {kernel!r}.")
    return SPARSE if not callable(kernel) and kernel == "linear" else IN_MEMORY


def as_kernel(kernel: Any, gamma: Scalar | None, data: checks.Checked) -> Kernel | None:
    """`None` for the linear kernel. The default `gamma` is left as `None`, for `with_default_gamma`."""
    if not callable(kernel) and kernel == "linear":
        return None
    if _gaussian_function(kernel):
        if gamma is None or (isinstance(gamma, str) and gamma == "scale"):
            return Kernel(_gaussian, (None,))
        return Kernel(_gaussian, (settings.positive("gamma", gamma, data.dtype),))

    def probe(p: int, q: int) -> Any:
        return jax.make_jaxpr(lambda a, b: kernel(a, b))(
            *(jax.ShapeDtypeStruct((m, data.n), data.dtype) for m in (p, q))
        )

    try:
        traced = probe(2, 3)
    except jax.errors.JAXTypeError as error:
        raise TypeError("kernel is compiled, so it must be written with jax.numpy.") from error
    if [a.shape for a in traced.out_avals] != [(2, 3)]:
        raise ValueError("kernel(A, B) must take rows [p, n] and [q, n], and give a matrix [p, q].")
    if (identity := fingerprint(traced)) is not None:
        return Kernel(_Given(kernel, identity), ())
    with jax.default_matmul_precision("highest"):
        traced = probe(1, 1)
    return Kernel(_OfPairs(traced.jaxpr), tuple(traced.consts))


@dataclasses.dataclass(frozen=True)
class _Given:
    """`traced` is what `function` computes, so that it compiles anew once a variable that it reads has changed."""

    function: Callable[..., Array]
    traced: tuple[Any, ...]

    def __call__(self, a: Array, b: Array) -> Array:
        return self.function(a, b)


@dataclasses.dataclass(frozen=True, eq=False)
class _OfPairs:
    """A kernel that closed over tracers, which are now its arguments. `jaxpr` takes one row of each side."""

    jaxpr: Any

    def __call__(self, a: Array, b: Array, *arguments: Array) -> Array:
        of_pair = functools.partial(compat.eval_jaxpr, self.jaxpr, arguments)
        return jax.vmap(jax.vmap(of_pair, (None, 0)), (0, None))(a[:, None], b[:, None])[0][:, :, 0, 0]


@compiled
def with_default_gamma(rows: Rows, kernel: Kernel, w: Array) -> Kernel:
    """A γ of `None` becomes `1 / (n·variance)`, of all the values of X together. `w` leaves out the class weights."""
    if not kernel.is_gaussian or kernel.gamma is not None:
        return kernel
    _, (means,), (variances,) = moments.estimate(rows.weighted(ladder.padded(w, len(rows.w))), 1, "diag")
    spread = xp.sum(variances) + rows.n * xp.var(means - stop_gradient(means[0]))
    return Kernel(_gaussian, (1 / xp.where(spread == 0, 1, spread),))
