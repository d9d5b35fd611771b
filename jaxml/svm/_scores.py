"""The scores of a kernel machine."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array
from jaxtyping import Float

from jaxml._core.backend import programs
from jaxml._core.backend.linalg import matmul, optimization_barrier
from jaxml._core.backend.namespace import xp
from jaxml._core.rows import ladder
from jaxml._core.rows.rows import Rows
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
    verb: str, rows: Rows, function: Callable[..., Any], kernel: Kernel, params: KernelParams, *arguments: Any
) -> Any:
    """The `"sum"` or the `"map"` of `function(*arguments, z, *labels, w)`, where `z` are the scores of a block: `[q]`,
    `[q, K]`, or for one-vs-one machines `[q, K, K]`, each class against each other."""
    vectors, coef, intercept = params
    size = ladder.for_reuse(len(coef), rows.passes * rows.m * len(coef), 64)
    given = (
        function,
        kernel,
        KernelParams(ladder.padded(vectors, size), ladder.padded(coef, size), intercept),
        arguments,
    )
    return getattr(rows, verb)(_of_block, *given, width=max(size, intercept.size), at_least=QUERIES)


@programs.kernel
def _of_block(function: Any, kernel: Kernel, params: KernelParams, arguments: Any, x: Array, *vectors: Array) -> Any:
    z = _products(kernel, params, x)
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
