"""What a linear machine is linear in: the centred columns, or Nyström features of landmarks."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import pytree, stop_gradient, when
from jaxml._core.backend.factors import whitener
from jaxml._core.backend.grams import gram
from jaxml._core.backend.linalg import eps, matmul, optimization_barrier, row_products, safe_divide
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.sparse import row_sums, squared
from jaxml._core.host import compiled_if_large, compiled_unless
from jaxml._core.linear.columns import measure_columns
from jaxml._core.linear.curvature import fullest_columns, of_sparse_rows
from jaxml._core.linear.objective import Linear, pack, scores, unpack
from jaxml._core.rows.blocks import AnyRows, compiled_unless_blocks
from jaxml._core.rows.rows import Rows
from jaxml._core.rows.subsets import with_weight
from jaxml.svm._kernels import Kernel

_GRAM_WORK = 2**27  # multiplications, beyond which a sample of the rows serves
_FEW_ROWS = 512


@pytree
class Landmarks:
    """Features `k(x, points) @ whiteningᵀ`, whose inner products approximate the kernel. They are never stored."""

    kernel: Kernel
    points: Float[Array, "L n"]
    whitening: Float[Array, "L L"]
    size: Array  # the mean of `k(x, x)`


@compiled_if_large
def at_points(kernel: Kernel, points: Array, w: Array) -> Landmarks:
    """Points of weight 0 are left out."""
    block = kernel(points, points)
    live, size = (w > 0) & (xp.diagonal(block) > 0), xp.mean(xp.diagonal(block))
    block = xp.where(live[:, None] & live, block, xp.eye(len(live), dtype=block.dtype))
    (whitening,), _ = whitener(block[None], 16 * eps(block.dtype) * len(live) ** 0.5)
    return Landmarks(kernel, points, whitening * live, size)


@compiled_unless_blocks
def _head(rows: Rows) -> Array:
    return fullest_columns(rows, measure_columns(stop_gradient(rows)))


@pytree
class Features:
    """Parameters have a row for each machine, and so have the numbers that belong to each row of the data."""

    rows: AnyRows
    landmarks: Landmarks | None
    head: Array | None = None  # of sparse rows, the columns whose curvature is factorised

    @classmethod
    def of_columns(cls, rows: AnyRows) -> "Features":
        rows = rows.with_origin(rows.typical_row())
        return cls(rows, None, _head(rows) if rows.is_sparse else None)

    @property
    def n(self) -> int:
        return self.rows.n if self.landmarks is None else len(self.landmarks.points)

    def of_raw(self, params: Linear) -> Linear:
        """The same scores, from the centred columns or from the kernel itself."""
        return params if self.landmarks is None else params._replace(coef=matmul(params.coef, self.landmarks.whitening))

    def width(self, machines: int) -> int:
        """The numbers that a pass holds for each row."""
        return (0 if self.landmarks is None else self.n) + 4 * machines

    def squared_size(self) -> Array:
        """The mean of `w·‖features‖²`, or about that, over the rows that have weight."""
        total = self.rows.sum(_squares) if self.landmarks is None else self.landmarks.size * self.rows.weight
        return total / xp.sum(self.rows.w > 0, dtype=total.dtype)

    def scores(self, *each: Linear) -> list[Float[Array, "machines m"]]:
        raw = [self.of_raw(params) for params in each]
        return [
            z.T for z in self.rows.map(_scores, self.landmarks, raw, width=self.width(len(raw[0].coef)), at_least=256)
        ]

    def rmatvec(self, a: Float[Array, "machines m"]) -> Linear:
        """The transpose of `scores`: `Σ a·features` and `Σ a`."""
        total = self.rows.with_labels(a.T).sum(_rmatvec, self.landmarks, width=self.width(len(a)), at_least=256)
        return total._replace(coef=_whitened(self.landmarks, total.coef))

    def hessian(self, curvature: Float[Array, "m"]) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
        """Products of packed parameters with one machine's Hessian, and with about its inverse. Where rows can be
        picked cheaply, both read only those that have curvature.

        With no such row the cost is flat in the intercept, which is given a curvature of 1.
        """
        landmarks, n, total, dtype = self.landmarks, self.n, xp.sum(curvature), curvature.dtype
        sizes = {"width": self.width(0), "at_least": n}
        curved, few, stride = with_weight(self.rows.weighted(curvature), self.width(0), max(8 * n, _GRAM_WORK // n**2))

        def multiply(vector: Array) -> Array:
            p = unpack(vector)
            coef, intercept = curved.sum(_hessian_times, landmarks, self.of_raw(p), **sizes)
            return pack(p.coef + _whitened(landmarks, coef), intercept + (total == 0) * p.intercept)

        if xp.on_host and landmarks is None and not self.rows.is_in_parts and 0 < curved.m <= min(n // 2, _FEW_ROWS):
            return multiply, _by_woodbury(curved, total)
        if self.head is not None:
            rows = curved if xp.on_host else self.rows.weighted(curvature)
            form = of_sparse_rows(rows, rows.w[None], self.head, pack(xp.ones((1, n), dtype), 0), True)  # type: ignore[arg-type]

            def with_intercept(g: Array) -> Array:
                step = form.matvec(form.rmatvec(g))
                return when(total == 0, lambda: pack(step[:, :-1], step[:, -1] + g[:, -1]), step)

            return multiply, with_intercept

        # About the mean of these rows, the intercept is independent of the coefficients.
        mean = safe_divide(*few.sum(_total, landmarks, **sizes))
        is_dense = n <= 512 or n <= min(4096, self.rows.m // 16)
        scatter = stride * few.sum(_scatter, landmarks, mean, is_dense, **sizes)
        white = _inverse_factor(scatter) if is_dense else None
        centre = _whitened(landmarks, mean[None])

        def precondition(vector: Array) -> Array:
            g = unpack(vector)
            coef = g.coef - g.intercept[:, None] * centre
            if white is not None:
                coef = matmul(optimization_barrier(row_products(coef, white)), white)
            else:  # with few rows the Hessian is the identity and a term of low rank, which scaling would spread out
                coef = coef / (1 + xp.where(xp.sum(curvature > 0) < n, 0, scatter))
            return pack(coef, g.intercept / xp.where(total > 0, total, 1) - xp.sum(coef * centre, axis=1))

        return multiply, precondition


def _by_woodbury(rows: Any, total: Array) -> Callable[[Array], Array]:
    """Products with the inverse Hessian of a few rows with many columns, through the rows' own Gram matrix, in
    float64. Conjugate gradients then take one step, where they would take dozens."""
    x = rows.columns[0].matrix if rows.is_sparse else rows.whole()[0].astype(np.float64)
    roots, transposed = np.sqrt(rows.w, dtype=np.float64), x.T
    mean = transposed @ safe_divide(roots**2, np.sum(roots**2))
    along, products = x @ mean - mean @ mean / 2, x @ transposed
    products = (products.toarray() if rows.is_sparse else products) - along - along[:, None]
    (white,), _ = whitener((roots * products * roots[:, None] + np.eye(len(roots)))[None])

    def precondition(g: Array) -> Array:
        coef = g[0, :-1] - g[0, -1] * mean
        dual = roots * (white @ (roots * (x @ coef - mean @ coef)) @ white)
        coef = coef - transposed @ dual + mean * dual.sum()
        return pack(coef[None], g[0, -1] / (total or 1) - coef @ mean).astype(g.dtype)

    return precondition


@compiled_if_large
def _inverse_factor(scatter: Array) -> Array:
    return whitener((scatter + xp.eye(len(scatter), dtype=scatter.dtype))[None], 4 * eps(scatter.dtype))[0][0]


def _raw(landmarks: Landmarks | None, x: Array) -> Array:
    return x if landmarks is None else optimization_barrier(landmarks.kernel(x, landmarks.points))


def _whitened(landmarks: Landmarks | None, raw: Array) -> Array:
    return raw if landmarks is None else row_products(raw, landmarks.whitening)


def _squares(x: Array, y: Array, w: Array) -> Array:
    return xp.sum(w * row_sums(squared(x)))


# For a function of the landmarks and a block of rows. NumPy cannot run a user's kernel.
_block_function = compiled_unless(lambda arguments: arguments[0] is None or arguments[0].kernel.runs_on_host)


@_block_function
def _scores(landmarks: Landmarks | None, each: list[Linear], x: Array, y: Array, w: Array) -> list[Array]:
    x = _raw(landmarks, x)
    return [scores(params, x).T for params in each]


@_block_function
def _rmatvec(landmarks: Landmarks | None, x: Array, a: Array, w: Array) -> Linear:
    a = optimization_barrier(a.T * w)
    return Linear(matmul(a, _raw(landmarks, x)), xp.sum(a, axis=1))


@_block_function
def _hessian_times(landmarks: Landmarks | None, p: Linear, x: Array, curvature: Array) -> tuple[Array, Array]:
    x = _raw(landmarks, x)
    z = optimization_barrier(curvature * scores(p, x))
    return matmul(z, x), xp.sum(z, axis=1)


@_block_function
def _total(landmarks: Landmarks | None, x: Array, curvature: Array) -> tuple[Array, Array]:
    return matmul(curvature, _raw(landmarks, x)), xp.sum(curvature)


@_block_function
def _scatter(landmarks: Landmarks | None, mean: Array, is_dense: bool, x: Array, curvature: Array) -> Array:
    d = optimization_barrier(_whitened(landmarks, _raw(landmarks, x) - mean))
    return gram(d, curvature, rough=True) if is_dense else matmul(curvature, d * d)
