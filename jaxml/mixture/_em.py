"""Expectation-maximisation, with a floor under each covariance.

The likelihood has no maximum once a component collapses onto a point or a plane. So each M step gives the exact
maximum among covariances that are at least that floor. The floor never rises, so the likelihood never falls.
Moments are taken in each component's whitened coordinates, where a thin direction keeps its digits.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import pytree, scan, static, stop_gradient, vmap_where, when
from jaxml._core.backend.factors import invert_lower, whitener
from jaxml._core.backend.linalg import (
    diagonal,
    eps,
    identity,
    matmul,
    matvec,
    optimization_barrier,
    product,
    row_products,
    safe_divide,
)
from jaxml._core.backend.namespace import xp
from jaxml._core.math.density import Normals, is_diagonal, per_class
from jaxml._core.rows.rows import Rows
from jaxml.gaussian import _objective as gaussian
from jaxml.mixture._floor import Floor
from jaxml.mixture._objective import Components, log_joint, log_joint_at, mean_cost, over_blocks, posterior, whitened

MARGIN = 64  # times eps·√n: the least share of its own variances that a component has in any direction


class Point(NamedTuple):
    """A mixture, and the part of its floor that is relative to its own variances."""

    mixture: Components
    margin: Float[Array, "g n"]


def at_first(mixture: Components) -> Point:
    return Point(mixture, xp.full(mixture.factors.shape[:2], np.finfo(mixture.means.dtype).max))


class Expectations(NamedTuple):
    """The E step: the cost, each component's weight of rows, and its means of z and zzᵀ, for whitened deviations z."""

    cost: Array
    counts: Float[Array, "k"]
    first_moments: Float[Array, "k n"]
    scatter: Float[Array, "k n n"] | Float[Array, "k n"]


def _sums_of_each(mixtures: Components, live: Array, x: Array, w: Array) -> tuple[Array, ...]:
    return vmap_where(live, lambda one: _sums(one, x, w), mixtures)


def _sums(mixture: Components, x: Array, w: Array) -> tuple[Array, ...]:
    if is_diagonal(mixture.factors) and x.shape[1] > 8:
        return _sums_along_columns(mixture, x, w)
    z = whitened(mixture, x)
    log_density, shares = posterior(log_joint(mixture, z))
    r = optimization_barrier(shares * w)
    weighted = z * r[:, None, :]
    scatter = xp.sum(weighted * z, axis=2) if is_diagonal(mixture.factors) else row_products(weighted, z)
    return xp.sum(w * log_density), xp.sum(r, axis=1), xp.sum(weighted, axis=2), scatter


def _sums_along_columns(mixture: Components, x: Array, w: Array) -> tuple[Array, ...]:
    """For diagonal covariances of many columns. Every sum is a product with a vector, which is quick."""
    z = optimization_barrier((x - mixture.means[:, None]) * mixture.factors[:, None])
    squares = optimization_barrier(xp.minimum(z * z, np.finfo(z.dtype).max / (4 * x.shape[1])))
    distances = product("kmn,kn->km", squares, optimization_barrier(xp.ones_like(mixture.means)))
    log_density, shares = posterior(log_joint_at(mixture, distances))
    r = optimization_barrier(shares * w)
    return xp.sum(w * log_density), xp.sum(r, axis=1), *(product("kmn,km->kn", a, r) for a in (z, squares))


@pytree
class EM:
    """The two steps. `copies` is how many mixtures share a block under `vmap`."""

    rows: Rows
    floor: Floor
    form: str = static()
    copies: int = static(default=1)

    def stats(self, point: Point, live: Array | None = None) -> Expectations:
        """At one point, or at the `live` ones of a batch."""
        given = (_sums, point.mixture) if live is None else (_sums_of_each, point.mixture, live)
        total, counts, *moments = over_blocks("sum", self.rows, *given, copies=self.copies)
        counts = xp.where(counts > 1e-15 * self.rows.weight, counts, 0)
        means = (safe_divide(a, counts.reshape(counts.shape + (1,) * (a.ndim - counts.ndim))) for a in moments)
        return Expectations(-total / self.rows.weight, counts, *means)

    def step(self, point: Point) -> tuple[Point, Array]:
        return self.maximise(point, self.stats(point))

    def maximise(self, point: Point, stats: Expectations) -> tuple[Point, Array]:
        """The next point, and the squared step in the Fisher metric, per column."""
        old, (_, counts, first, scatter) = point.mixture, stats
        weights = counts / xp.sum(counts)
        maximise = self._diagonal if is_diagonal(old.factors) else self._full
        means, factors, margin, change = maximise(point, weights, first, scatter)
        error = xp.sum(weights * change + safe_divide((weights - old.weights) ** 2, old.weights)) / self.rows.n

        # A component that no row belongs to has nothing to learn from.
        used = counts > 0
        means = xp.where(used[:, None], means, stop_gradient(old.means))
        if self.form != "shared":
            factors = xp.where(per_class(used, factors), factors, stop_gradient(old.factors))
        return Point(Components(weights, means, factors), margin), error

    def _diagonal(self, point: Point, weights: Array, first: Array, scatter: Array) -> tuple[Array, ...]:
        """The M step: the new means, factors and margin, and each component's squared step."""
        old = point.mixture
        means = old.means + first / old.factors
        moved = (means - old.means) * old.factors  # what rounding has left of the step
        variances = (scatter - moved * (2 * first - moved)) / old.factors**2
        least = self.floor.least
        if self.form == "spherical":
            variances, least = xp.mean(variances, axis=1, keepdims=True), xp.full_like(least, xp.mean(least))
        factors = 1 / xp.sqrt(xp.maximum(variances, least))
        return means, factors, point.margin, xp.sum(moved**2 + 2 * (factors / old.factors - 1) ** 2, axis=1)

    def _full(self, point: Point, weights: Array, first: Array, scatter: Array) -> tuple[Array, ...]:
        old, n, epsilon = point.mixture, self.rows.n, eps(self.rows.dtype)
        roots = invert_lower(old.factors)
        means = old.means + matvec(roots, first)
        first, moved = first[:, :, None], matvec(old.factors, means - old.means)[:, :, None]
        scatter = scatter - first * first.mT + (first - moved) * (first - moved).mT
        if self.form == "shared":
            scatter = xp.sum(per_class(weights, scatter) * scatter, axis=0, keepdims=True)
        variances = xp.maximum(xp.sum(matmul(roots, scatter) * roots, axis=2), 0)
        margin = stop_gradient(xp.minimum(point.margin, MARGIN * epsilon * math.sqrt(n) * variances))
        thick = matmul(old.factors, xp.asarray(self.floor.thickness).T)
        halves = xp.concatenate([old.factors * xp.sqrt(margin + self.floor.least)[:, None, :], thick], axis=2)
        update = _whitener_above(scatter, row_products(halves, halves))
        factors, change = matmul(update, old.factors), update - identity(n, update.dtype)
        rounding = n * (2 * epsilon) ** 2 * xp.sum(factors**2 * variances[:, None, :], axis=(1, 2))
        stretch = xp.maximum(xp.sum((change + change.mT) ** 2, axis=(1, 2)) / 4 - rounding, 0)
        return means, factors, margin, xp.sum(moved**2, axis=(1, 2)) + 2 * stretch


def _whitener_above(scatter: Float[Array, "g n n"], floor: Float[Array, "g n n"]) -> Float[Array, "g n n"]:
    """The whitener of the likeliest covariance that is at least `floor`, for rows of the given `scatter`."""
    eye = identity(scatter.shape[-1], scatter.dtype)
    # A variance that is 0 can round to just below it.
    both = xp.where(eye == 1, xp.maximum(scatter, 0), scatter) + floor
    first, _ = whitener(both + 4 * eps(both.dtype) * eye)
    share = row_products(matmul(first, floor), first)

    # Here the floor is `share` and the scatter is the rest of I, so the larger of the two is (I + |I - 2·share|)/2.
    # Newton and Schulz's iteration for the matrix sign needs no eigenvectors, and has a gradient everywhere.
    def larger() -> Array:
        a = eye - 2 * share
        sign = scan(lambda s, _: (1.5 * s - 0.5 * matmul(s, matmul(s, s)), None), a, xp.arange(16))[0]
        return (eye + matmul(a, sign)) / 2

    touches = (xp.sum(diagonal(share), axis=1) > 0.5)[:, None, None]
    return matmul(whitener(when(touches, larger, eye - share), is_definite=True)[0], first)


@pytree
class Unconstrained:
    """The cost for an optimizer, with EM's test of optimality."""

    em: EM

    def free(self, mixture: Components) -> Any:
        logits, means, log_scales, lower = gaussian.unconstrained(Normals(*mixture), mixture.factors)
        return logits, means, log_scales[:, :1] if self.em.form == "spherical" else log_scales, lower

    def mixture(self, free: Any) -> Components:
        logits, means, log_scales, lower = free
        least = self.em.floor.least
        least = xp.mean(least) if self.em.form == "spherical" else least
        log_scales = xp.minimum(log_scales, -xp.log(least) / 2) + xp.zeros_like(means[:1])
        normals, factors = gaussian.constrained((logits, means, log_scales, lower))
        return Components(normals.priors, means, factors)

    def cost(self, free: Any) -> Array:
        return self.batch_cost(free, self.em.rows)

    def batch_cost(self, free: Any, batch: Rows) -> Array:
        return mean_cost(batch, self.mixture(free), self.em.copies)

    def inspect(self, free: Any) -> tuple[Any, None]:
        return free, None

    def error(self, curvature: None, free: Any, cost: Array, grad: Any) -> Array:
        return self.em.step(at_first(self.mixture(free)))[1]
