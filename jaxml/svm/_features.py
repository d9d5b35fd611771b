"""What a linear machine is linear in: the centred columns, or Nyström features of landmarks."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import pytree, stop_gradient, when
from jaxml._core.backend.factors import whitener
from jaxml._core.backend.grams import gram
from jaxml._core.backend.linalg import (
    Operator,
    eps,
    identity,
    matmul,
    optimization_barrier,
    row_products,
    safe_divide,
    squared_norms,
    thin_matmul,
    thin_products,
)
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled, kernel
from jaxml._core.backend.reductions import sums
from jaxml._core.backend.sparse import row_sums, squared
from jaxml._core.linear.columns import measure_columns, origin_and_sizes
from jaxml._core.linear.curvature import fullest_columns, of_sparse_rows
from jaxml._core.linear.objective import pack, residual_sum, scores_at
from jaxml._core.rows.rows import Rows
from jaxml._core.rows.subsets import with_weight
from jaxml.svm._kernels import Kernel

_GRAM_WORK = 2**27  # multiplications, beyond which a sample of the rows serves


@pytree
class Landmarks:
    """Features `k(x, points) @ whiteningᵀ`, whose inner products approximate the kernel. They are never stored."""

    kernel: Kernel
    points: Float[Array, "L n"]
    whitening: Float[Array, "L L"]
    size: Array  # the mean of `k(x, x)`


@compiled
def at_points(kernel: Kernel, points: Array, w: Array) -> Landmarks:
    """Points of weight 0 are left out."""
    block = kernel(points, points)
    live, size = (w > 0) & (xp.diagonal(block) > 0), xp.mean(xp.diagonal(block))
    block = xp.where(live[:, None] & live, block, xp.eye(len(live), dtype=block.dtype))
    (whitening,), _ = whitener(block[None], 16 * eps(block.dtype) * len(live) ** 0.5)
    return Landmarks(kernel, points, whitening * live, size)


@compiled
def _origin(rows: Rows) -> Array:
    return origin_and_sizes(stop_gradient(rows), True)[0]


@compiled
def _head(rows: Rows) -> Array:
    return fullest_columns(rows, measure_columns(stop_gradient(rows)))


@pytree
class Features:
    """`theta` is the coefficients and then the intercept. It has a row for each machine, and so have the numbers that
    belong to each row of the data."""

    rows: Rows
    landmarks: Landmarks | None
    head: Array | None = None  # of sparse rows, the columns whose curvature is factorised

    @classmethod
    def of_columns(cls, rows: Rows) -> "Features":
        rows = rows.with_origin(_origin(rows))
        return cls(rows, None, _head(rows) if rows.is_sparse else None)

    @property
    def n(self) -> int:
        return self.rows.n if self.landmarks is None else len(self.landmarks.points)

    def of_raw(self, theta: Float[Array, "machines n+1"]) -> Array:
        """The same scores, from the centred columns or from the kernel itself."""
        return theta if self.landmarks is None else pack(matmul(theta[:, :-1], self.landmarks.whitening), theta[:, -1])

    def _of_features(self, raw: Float[Array, "machines n+1"]) -> Array:
        """The transpose of `of_raw`."""
        return raw if self.landmarks is None else pack(_whitened(self.landmarks, raw[:, :-1]), raw[:, -1])

    def sizes(self, machines: int) -> dict[str, Any]:
        """Of the blocks of a pass."""
        return {"width": self.width(machines), "at_least": 256, "blas": self.landmarks is None}

    def width(self, machines: int) -> int:
        """The numbers that a pass holds for each row."""
        return (0 if self.landmarks is None else self.n) + 4 * machines

    def squared_size(self) -> Array:
        """The mean of `w·‖features‖²`, or about that, over the rows that have weight."""
        total, count = self.rows.sum(_squares, self.landmarks)
        return total / count

    def scores(self, *each: Array) -> list[Float[Array, "machines m"]]:
        """Of each `theta`."""
        found = self.rows.map(_scores, self.landmarks, list(map(self.of_raw, each)), **self.sizes(len(each[0])))
        return [z.T for z in found]

    def rmatvec(self, a: Float[Array, "machines m"]) -> Array:
        """The transpose of `scores`: `Σ a·features` and `Σ a`."""
        return self._of_features(self.rows.with_labels(a.T).sum(_rmatvec, self.landmarks, **self.sizes(len(a))))

    def hessian(self, curvature: Float[Array, "m"]) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
        """Products of a `theta` with one machine's Hessian, and with about its inverse. Where rows can be picked
        cheaply, both read only those that have curvature.

        With no such row the cost is flat in the intercept, which is given a curvature of 1.
        """
        landmarks, n, dtype, sizes = self.landmarks, self.n, curvature.dtype, self.sizes(0) | {"at_least": self.n}
        curved, few, stride = with_weight(self.rows.weighted(curvature), self.width(0), max(8 * n, _GRAM_WORK // n**2))
        totals = few.sum(_total, landmarks, **sizes)[0]
        total = stride * totals[-1]
        ridge = xp.where(np.arange(n + 1) < n, 1, total == 0).astype(dtype)

        def multiply(theta: Array) -> Array:
            return ridge * theta + self._of_features(curved.sum(_hessian_times, landmarks, self.of_raw(theta), **sizes))

        if self.head is not None:
            form = of_sparse_rows(curved, curved.w[None], self.head, pack(xp.ones((1, n), dtype), 0), True)

            def with_intercept(g: Array) -> Array:
                step = form.matvec(form.rmatvec(g))
                return when(total == 0, lambda: pack(step[:, :-1], step[:, -1] + g[:, -1]), step)

            return multiply, with_intercept

        # About the mean of these rows, the intercept is independent of the coefficients.
        mean, is_dense = safe_divide(totals[:-1], totals[-1]), n <= 512 or n <= min(4096, self.rows.m // 16)
        scatter, centre = (
            stride * few.sum(_scatter, landmarks, mean, is_dense, **sizes),
            _whitened(landmarks, mean[None]),
        )
        if is_dense:
            (white,), _ = whitener((scatter + identity(n, dtype))[None], 4 * eps(dtype))
        else:  # with few rows the Hessian is the identity and a term of low rank, which scaling would spread out
            scale = 1 / (1 + xp.where(xp.sum(curvature > 0) < n, 0, scatter))

        def precondition(g: Array) -> Array:
            coef = g[:, :-1] - g[:, -1:] * centre
            coef = thin_matmul(optimization_barrier(thin_products(coef, white)), white) if is_dense else coef * scale
            return pack(coef, g[:, -1] / (total + ridge[-1]) - xp.sum(coef * centre, axis=1))

        return multiply, precondition


def _raw(landmarks: Landmarks | None, x: Array) -> Array:
    return x if landmarks is None else optimization_barrier(landmarks.kernel(x, landmarks.points))


def _whitened(landmarks: Landmarks | None, raw: Array) -> Array:
    return raw if landmarks is None else row_products(raw, landmarks.whitening)


def _squares(landmarks: Landmarks | None, x: Array, y: Array, w: Array) -> list[Array]:
    if landmarks is not None:
        return sums(w * landmarks.size, w > 0)
    return sums(w * (row_sums(squared(x)) if isinstance(x, Operator) else squared_norms(x)), w > 0)


@kernel
def _scores(landmarks: Landmarks | None, each: list[Array], x: Array, y: Array, w: Array) -> list[Array]:
    x = _raw(landmarks, x)
    return [scores_at(theta, x).T for theta in each]


@kernel
def _rmatvec(landmarks: Landmarks | None, x: Array, a: Array, w: Array) -> Array:
    return residual_sum(optimization_barrier(a.T * w), _raw(landmarks, x))


@kernel
def _hessian_times(landmarks: Landmarks | None, theta: Array, x: Array, curvature: Array) -> Array:
    x = _raw(landmarks, x)
    return residual_sum(optimization_barrier(curvature * scores_at(theta, x)), x)


@kernel
def _total(landmarks: Landmarks | None, x: Array, curvature: Array) -> Array:
    return residual_sum(curvature[None], _raw(landmarks, x))


@kernel
def _scatter(landmarks: Landmarks | None, mean: Array, is_dense: bool, x: Array, curvature: Array) -> Array:
    d = optimization_barrier(_whitened(landmarks, _raw(landmarks, x) - mean))
    return gram(d, curvature, rough=True) if is_dense else matmul(curvature, d * d)
