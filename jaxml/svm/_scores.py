"""The scores of a kernel machine."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxml._core.backend import platform
from jaxml._core.backend.control import at_index
from jaxml._core.backend.linalg import matmul, optimization_barrier, take
from jaxml._core.backend.namespace import xp
from jaxml._core.host import compiled_unless
from jaxml._core.rows import ladder
from jaxml._core.rows.blocks import AnyRows
from jaxml._core.rows.rows import Rows
from jaxml._core.rows.subsets import Subset
from jaxml._core.saved import saved_as
from jaxml.svm._kernels import Kernel

QUERIES = 512  # rows in a block that meets all the support vectors


@saved_as("svm.KernelParams")
class KernelParams(NamedTuple):
    """For two classes, or with an `intercept [K]`, scores are `k(X, support_vectors) @ dual_coef + intercept`.

    An `intercept [K, K]` means one-vs-one machines. A support vector's `dual_coef` then has, for each other class,
    minus its multiplier against that class, and for its own class their sum. `intercept[c, d]` favours c over d.
    """

    support_vectors: Float[Array, "s n"]
    dual_coef: Float[Array, "s *K"]
    intercept: Array


def over_scores(
    verb: str, rows: AnyRows, function: Callable[..., Any], kernel: Kernel, params: KernelParams, *arguments: Any
) -> Any:
    """The `"sum"` or the `"map"` of `function(*arguments, z, *labels, w)`, where `z` are the scores of a block: `[q]`,
    `[q, K]`, or for one-vs-one machines `[q, K, K]`, each class against each other."""
    width, counts = max(2 * QUERIES, params.intercept.size), None
    # NumPy computes some millions of the kernel's values sooner than XLA compiles.
    if xp.on_host and kernel.runs_on_host and rows.m * len(params.dual_coef) <= 64 * platform.current().on_host:
        rows = Rows(rows.whole(), rows.weight)
    elif xp.on_host:
        rows, (params, counts) = rows.sized_for(width), _packed(params)
    given = counts, function, kernel, params, arguments
    return getattr(rows, verb)(_of_block, *given, width=width, at_least=QUERIES * (counts is not None))


@compiled_unless(lambda arguments: arguments[0] is None)
def _of_block(
    counts: Array | None, function: Any, kernel: Kernel, params: KernelParams, arguments: Any, x: Array, *vectors: Array
) -> Any:
    z = _products(kernel, params, x) if counts is None else _packed_products(kernel, params, counts, x)
    z = z if params.intercept.ndim < 2 else xp.moveaxis(z, 0, 2) - xp.moveaxis(z, 0, 1)
    return function(*arguments, z + params.intercept, *vectors)


def _products(kernel: Kernel, params: KernelParams, x: Float[Array, "q n"]) -> Array:
    """`k(x, support_vectors) @ dual_coef`. For one-vs-one machines, that of each class's own vectors: `[K, q, K]`."""
    vectors, coef, intercept = params
    if intercept.ndim < 2:
        return kernel.times(x, vectors, coef)

    def of_class(c: Array, both: Array, w: Array) -> Array:
        return matmul(optimization_barrier(kernel(x, both[:, : x.shape[1]])), w[:, None] * both[:, x.shape[1] :])

    rows = Rows.of(xp.hstack([vectors, coef]), xp.argmax(coef, axis=1), xp.ones(len(coef), x.dtype))
    return rows.sum_by_label(len(intercept), of_class, width=len(x))


def _packed(params: Any) -> tuple[KernelParams, Any]:
    """The vectors by class and padded to a power of 4, and the count of each class. The compiled loop ends at the
    counts, so that models share a program and the padding costs no time."""
    vectors, coef, intercept = params
    owners = np.argmax(coef, axis=1) if intercept.ndim == 2 else np.zeros(len(coef), int)
    order, size = np.argsort(owners, kind="stable"), platform.power_of_four(max(len(coef), 1024))
    counts = np.bincount(owners, minlength=len(intercept) if intercept.ndim == 2 else 1).astype(np.int32)
    return KernelParams(ladder.padded(vectors[order], size), ladder.padded(coef[order], size), intercept), counts


def _packed_products(kernel: Kernel, params: KernelParams, counts: Array, x: Array) -> Array:
    vectors, coef, intercept = params

    def product(places: Array, real: Array) -> Array:
        block = optimization_barrier(kernel(x, optimization_barrier(take(vectors, places))))
        return matmul(block, (take(coef, places).T * real).T)

    def of_class(span: tuple[Array, Array]) -> Array:
        places = jnp.minimum(span[0] + jnp.arange(len(coef), dtype=np.int32), len(coef) - 1)
        return Subset(places, span[1]).sum(QUERIES // (1 if len(counts) == 1 else 4), product)

    spans = jnp.cumsum(counts, dtype=np.int32) - counts, counts
    return lax.map(of_class, spans) if intercept.ndim == 2 else of_class(at_index(spans, 0))
