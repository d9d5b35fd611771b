"""What a linear machine is linear in: the centred columns, or Nyström features of landmarks."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxml._core import hardware
from jaxml._core.data.rows import Rows
from jaxml._core.data.sparse import row_sums, squared
from jaxml._core.data.subsets import Subset
from jaxml._core.linear.columns import measure_columns
from jaxml._core.linear.curvature import fullest_columns, of_sparse_rows
from jaxml._core.linear.objective import Linear, pack, scores, unpack
from jaxml._core.math.factors import whitener
from jaxml._core.math.grams import gram
from jaxml._core.math.linalg import eps, matmul, optimization_barrier, row_products, safe_divide
from jaxml._core.tracing import pytree
from jaxml.svm._kernels import Kernel

_GRAM_WORK = 2**30  # multiplications, beyond which a sample of the rows serves


@pytree
class Landmarks:
    """Features `k(x, points) @ whiteningᵀ`, whose inner products approximate the kernel. They are never stored."""

    kernel: Kernel
    points: Float[Array, "L n"]
    whitening: Float[Array, "L L"]
    size: Array  # the mean of `k(x, x)`


@jax.jit
def at_rows(kernel: Kernel, rows: Rows) -> Landmarks:
    points, *_, w = rows.whole()
    block = kernel(points, points)
    live, size = (w > 0) & (jnp.diagonal(block) > 0), jnp.mean(jnp.diagonal(block))
    block = jnp.where(live[:, None] & live, block, jnp.eye(len(live), dtype=block.dtype))
    (whitening,), _ = whitener(block[None], 16 * eps(block.dtype) * len(live) ** 0.5)
    return Landmarks(kernel, points, whitening * live, size)


@jax.jit
def _head(rows: Rows) -> Array:
    return fullest_columns(rows, measure_columns(rows.stop_gradient()))


@pytree
class Features:
    """Parameters have a row for each machine, and so have the numbers that belong to each row of the data."""

    rows: Rows
    landmarks: Landmarks | None
    head: Array | None = None  # of sparse rows, the columns whose curvature is factorised

    @classmethod
    def of_columns(cls, rows: Rows) -> "Features":
        rows = rows.centred()
        return cls(rows, None, _head(rows) if rows.is_sparse else None)

    @property
    def n(self) -> int:
        return self.rows.n if self.landmarks is None else len(self.landmarks.points)

    def stop_gradient(self) -> "Features":
        return Features(self.rows.stop_gradient(), lax.stop_gradient(self.landmarks), self.head)

    def _raw(self, x: Array) -> Array:
        return x if self.landmarks is None else optimization_barrier(self.landmarks.kernel(x, self.landmarks.points))

    def _whitened(self, raw: Array) -> Array:
        return raw if self.landmarks is None else row_products(raw, self.landmarks.whitening)

    def of_raw(self, params: Linear) -> Linear:
        """The same scores, from the centred columns or from the kernel itself."""
        return params if self.landmarks is None else params._replace(coef=matmul(params.coef, self.landmarks.whitening))

    def _width(self, machines: int) -> int:
        return self.n - self.rows.n + 4 * machines

    def squared_size(self) -> Array:
        """The mean of `w·‖features‖²`, or about that, over the rows that have weight."""
        if self.landmarks is None:
            total = self.rows.sum(lambda x, y, w: jnp.sum(w * row_sums(squared(x))))
        else:
            total = self.landmarks.size * self.rows.weight
        return total / jnp.sum(self.rows.w > 0, dtype=total.dtype)

    def scores(self, *each: Linear) -> list[Float[Array, "machines m"]]:
        raw = [self.of_raw(params) for params in each]

        def of_block(x: Array, y: Array, w: Array) -> list[Array]:
            x = self._raw(x)
            return [scores(params, x).T for params in raw]

        return [z.T for z in self.rows.map(of_block, width=self._width(len(raw[0].coef)), at_least=256)]

    def pull(self, a: Float[Array, "machines m"]) -> Linear:
        """`Σ a·features` and `Σ a`."""

        def of_block(x: Array, a: Array, w: Array) -> Linear:
            a = optimization_barrier(a.T * w)
            return Linear(matmul(a, self._raw(x)), jnp.sum(a, axis=1))

        total = self.rows.beside(a.T).sum(of_block, width=self._width(len(a)), at_least=256)
        return total._replace(coef=self._whitened(total.coef))

    def hessian(self, curvature: Float[Array, "m"]) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
        """Products with one machine's Hessian, and with about its inverse. Of dense rows in one memory, both read
        only those that have curvature.

        With no such row the cost is flat in the intercept, which is given a curvature of 1.
        """
        band = None if self.rows.is_sparse or self.rows.is_in_parts else Subset.of(curvature > 0)
        size = max(hardware.block_rows(4 * self.n), 128)
        total, dtype = jnp.sum(curvature), curvature.dtype

        def over(subset: Subset | None, function: Callable[[Array, Array], Any]) -> Any:
            if subset is None:
                return self.rows.weighted(curvature).sum(function, at_least=self.n)
            return subset.sum(
                size,
                lambda at, real: function(optimization_barrier(self._raw(self.rows.take(at)[0])), curvature[at] * real),
            )

        def multiply(p: Linear) -> Linear:
            raw = self.of_raw(p)

            def of_block(x: Array, c: Array) -> tuple[Array, Array]:
                z = optimization_barrier(c * scores(raw, x))
                return matmul(z, x), jnp.sum(z, axis=1)

            coef, intercept = over(band, of_block)
            return Linear(p.coef + self._whitened(coef), intercept + (total == 0) * p.intercept)

        if self.head is not None:
            ridge = pack(jnp.ones((1, self.n), dtype), 0)
            form = of_sparse_rows(self.rows, curvature[None], self.head, ridge, True)

            def with_intercept(g: Linear) -> Linear:
                step = unpack(form.matvec(form.rmatvec(pack(*g))))
                return step._replace(intercept=step.intercept + (total == 0) * g.intercept)

            return multiply, with_intercept

        # About the mean of these rows, the intercept is independent of the coefficients.
        few, stride = (None, 1) if band is None else band.thinned(max(8 * self.n, _GRAM_WORK // self.n**2))
        sums, mass = over(few, lambda x, c: (matmul(c, x), jnp.sum(c)))
        mean = safe_divide(sums, mass)
        if self.n <= 512 or self.n <= min(4096, self.rows.m // 16):
            block = stride * over(few, lambda x, c: gram(optimization_barrier(self._whitened(x - mean)), c))
            (white,), _ = whitener((block + jnp.eye(self.n, dtype=dtype))[None], 4 * eps(dtype))

            def divide(g: Array) -> Array:
                return matmul(optimization_barrier(row_products(g, white)), white)
        else:
            squares = stride * over(few, lambda x, c: matmul(c, self._whitened(x - mean) ** 2))

            def divide(g: Array) -> Array:
                # With few rows the Hessian is the identity and a term of low rank, which scaling would smear out.
                return g / (1 + jnp.where(jnp.sum(curvature > 0) < self.n, 0, squares))

        centre = self._whitened(mean[None])

        def precondition(g: Linear) -> Linear:
            coef = divide(g.coef - g.intercept[:, None] * centre)
            return Linear(coef, g.intercept / jnp.where(total > 0, total, 1) - jnp.sum(coef * centre, axis=1))

        return multiply, precondition
