"""Expectation-maximisation, with a floor under each covariance.

The likelihood has no maximum once a component collapses onto a point or a plane. So each M step gives the exact
maximum among covariances that are at least that floor. The floor never rises, so the likelihood never falls.
Moments are taken in each component's whitened coordinates, where a thin direction keeps its digits.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxml._core.data.rows import Rows
from jaxml._core.math.factors import invert_lower, whitener
from jaxml._core.math.linalg import diagonal, eps, matmul, optimization_barrier, product, row_products, safe_divide
from jaxml._core.normal import objective
from jaxml._core.normal.density import Normals, is_diagonal, per_class
from jaxml._core.solve.driver import BestOf, Iterate, StepContext
from jaxml._core.status import Status, first_status
from jaxml._core.tracing import pytree, static, when
from jaxml.mixture._floor import Floor
from jaxml.mixture._objective import Components, log_joint, log_joint_at, mean_cost, over_blocks, posterior, whitened


class Point(NamedTuple):
    """A mixture, and the part of its floor that is relative to its own variances."""

    mixture: Components
    margin: Float[Array, "g n"]


def at_first(mixture: Components) -> Point:
    return Point(mixture, jnp.full(mixture.factors.shape[:2], jnp.finfo(mixture.means.dtype).max))


@pytree
class Problem:
    """The rows, the floor under the covariances, and how many mixtures share a block under `vmap`."""

    rows: Rows
    floor: Floor
    form: str = static()
    copies: int = static(default=1)

    def stop_gradient(self) -> "Problem":
        return dataclasses.replace(self, rows=self.rows.stop_gradient(), floor=lax.stop_gradient(self.floor))

    def step(self, point: Point) -> tuple[Array, Point, Array]:
        """The cost at `point`, the next point, and the squared step in the Fisher metric, per column."""
        old = point.mixture
        cost, counts, pull, scatter = self._expect(old)
        weights = counts / jnp.sum(counts)
        maximise = self._diagonal if is_diagonal(old.factors) else self._full
        means, factors, margin, change = maximise(point, weights, pull, scatter)
        error = jnp.sum(weights * change + safe_divide((weights - old.weights) ** 2, old.weights)) / self.rows.n

        # A component that no row belongs to has nothing to learn from.
        used = counts > 0
        means = jnp.where(used[:, None], means, lax.stop_gradient(old.means))
        if self.form != "shared":
            factors = jnp.where(per_class(used, factors), factors, lax.stop_gradient(old.factors))
        return cost, Point(Components(weights, means, factors), margin), error

    def _expect(self, mixture: Components) -> tuple[Array, ...]:
        """The cost, each component's weight of rows, and its means of z and zzᵀ, for whitened deviations z."""

        def sums(x: Array, w: Array) -> tuple[Array, ...]:
            z = whitened(mixture, x)
            log_density, shares = posterior(log_joint(mixture, z))
            r = optimization_barrier(shares * w)
            pulls = z * r[:, None, :]
            scatter = jnp.sum(pulls * z, axis=2) if is_diagonal(mixture.factors) else row_products(pulls, z)
            return jnp.sum(w * log_density), jnp.sum(r, axis=1), jnp.sum(pulls, axis=2), scatter

        def sums_along_columns(x: Array, w: Array) -> tuple[Array, ...]:
            # For diagonal covariances of many columns, every sum is then a product with a vector.
            z = optimization_barrier((x - mixture.means[:, None]) * mixture.factors[:, None])
            squares = optimization_barrier(jnp.minimum(z * z, jnp.finfo(z.dtype).max / (4 * self.rows.n)))
            distances = product("kmn,kn->km", squares, optimization_barrier(jnp.ones_like(mixture.means)))
            log_density, shares = posterior(log_joint_at(mixture, distances))
            r = optimization_barrier(shares * w)
            return jnp.sum(w * log_density), jnp.sum(r, axis=1), *(product("kmn,km->kn", a, r) for a in (z, squares))

        chosen = sums_along_columns if is_diagonal(mixture.factors) and self.rows.n > 8 else sums
        total, counts, *moments = over_blocks(self.rows.sum, mixture, chosen, self.copies)
        counts = jnp.where(counts > 1e-15 * self.rows.weight, counts, 0)
        return -total / self.rows.weight, counts, *(safe_divide(a, per_class(counts, a)) for a in moments)

    def _diagonal(self, point: Point, weights: Array, pull: Array, scatter: Array) -> tuple[Array, ...]:
        """The M step: the new means, factors and margin, and each component's squared step."""
        old = point.mixture
        means = old.means + pull / old.factors
        moved = (means - old.means) * old.factors  # what rounding has left of the pull
        variances = (scatter - moved * (2 * pull - moved)) / old.factors**2
        least = self.floor.least
        if self.form == "spherical":
            variances, least = jnp.mean(variances, axis=1, keepdims=True), jnp.full_like(least, jnp.mean(least))
        factors = lax.rsqrt(jnp.maximum(variances, least))
        return means, factors, point.margin, jnp.sum(moved**2 + 2 * (factors / old.factors - 1) ** 2, axis=1)

    def _full(self, point: Point, weights: Array, pull: Array, scatter: Array) -> tuple[Array, ...]:
        old, n, epsilon = point.mixture, self.rows.n, eps(self.rows.dtype)
        roots, pull = invert_lower(old.factors), pull[:, :, None]
        means = old.means + matmul(roots, pull)[:, :, 0]
        moved = matmul(old.factors, (means - old.means)[:, :, None])
        scatter = scatter - pull * pull.mT + (pull - moved) * (pull - moved).mT
        if self.form == "shared":
            scatter = jnp.sum(per_class(weights, scatter) * scatter, axis=0, keepdims=True)
        variances = jnp.maximum(jnp.sum(matmul(roots, scatter) * roots, axis=2), 0)
        margin = lax.stop_gradient(jnp.minimum(point.margin, 64 * epsilon * math.sqrt(n) * variances))
        thick = matmul(old.factors, jnp.asarray(self.floor.thickness).T)
        floor = row_products(old.factors * (margin + self.floor.least)[:, None, :], old.factors)
        update = _whitener_above(scatter, floor + row_products(thick, thick))
        factors, change = matmul(update, old.factors), update - jnp.eye(n, dtype=update.dtype)
        rounding = n * (2 * epsilon) ** 2 * jnp.sum(factors**2 * variances[:, None, :], axis=(1, 2))
        stretch = jnp.maximum(jnp.sum((change + change.mT) ** 2, axis=(1, 2)) / 4 - rounding, 0)
        return means, factors, margin, jnp.sum(moved**2, axis=(1, 2)) + 2 * stretch


def _whitener_above(scatter: Float[Array, "g n n"], floor: Float[Array, "g n n"]) -> Float[Array, "g n n"]:
    """The whitener of the likeliest covariance that is at least `floor`, for rows of the given `scatter`."""
    identity = jnp.eye(scatter.shape[-1], dtype=scatter.dtype)
    # A variance that is 0 can round to just below it.
    both = jnp.where(identity == 1, jnp.maximum(scatter, 0), scatter) + floor
    first, _ = whitener(both + 4 * eps(both.dtype) * identity)
    share = row_products(matmul(first, floor), first)

    # Here the floor is `share` and the scatter is the rest of I, so the larger of the two is (I + |I - 2·share|)/2.
    # Newton and Schulz's iteration for the matrix sign needs no eigenvectors, and has a gradient everywhere.
    def larger() -> Array:
        a = identity - 2 * share
        sign = lax.fori_loop(0, 16, lambda _, s: 1.5 * s - 0.5 * matmul(s, matmul(s, s)), a)
        return (identity + matmul(a, sign)) / 2

    touches = (jnp.sum(diagonal(share), axis=1) > 0.5)[:, None, None]
    return matmul(whitener(when(touches, larger, identity - share))[0], first)


class _EM(NamedTuple):
    problem: Problem
    first: Components

    def start(self) -> tuple[Point, Point]:
        return at_first(self.first), at_first(self.first)

    def step(self, at: Iterate, clock: StepContext) -> Iterate:
        cost, following, error = self.problem.step(at.state)
        point = Point(at.state.mixture, following.margin)
        return Iterate(point, cost, first_status((error <= clock.tol**2, Status.CONVERGED)), following)


@pytree
class Restarts:
    """EM from each of `starts` at once."""

    problem: Problem
    starts: Components

    def _method(self) -> BestOf:
        problem = dataclasses.replace(self.problem.stop_gradient(), copies=len(self.starts.weights))
        return BestOf(lambda first: _EM(problem, first), self.starts)

    def start(self) -> tuple[Iterate, Any]:
        return self._method().start()

    def step(self, at: Iterate, clock: StepContext) -> Iterate:
        return self._method().step(at, clock)


@pytree
class Unconstrained:
    """The cost for an optimizer, with EM's test of optimality."""

    problem: Problem

    def stop_gradient(self) -> "Unconstrained":
        return Unconstrained(self.problem.stop_gradient())

    def free(self, mixture: Components) -> Any:
        logits, means, log_scales, lower = objective.unconstrained(Normals(*mixture), mixture.factors)
        return logits, means, log_scales[:, :1] if self.problem.form == "spherical" else log_scales, lower

    def mixture(self, free: Any) -> Components:
        logits, means, log_scales, lower = free
        least = self.problem.floor.least
        least = jnp.mean(least) if self.problem.form == "spherical" else least
        log_scales = jnp.minimum(log_scales, -jnp.log(least) / 2) + jnp.zeros_like(means[:1])
        normals, factors = objective.constrained((logits, means, log_scales, lower))
        return Components(normals.priors, means, factors)

    def cost(self, free: Any) -> Array:
        return mean_cost(self.mixture(free), self.problem.rows, self.problem.copies)

    def inspect(self, free: Any) -> tuple[Any, None]:
        return free, None

    def error(self, curvature: None, free: Any, cost: Array, grad: Any) -> Array:
        return self.problem.step(at_first(self.mixture(free)))[2]
