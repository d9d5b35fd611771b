"""The test for a difference of two nearly equal columns, such as timestamps, that a solver has not resolved.

Least squares and exact Newton have tests of their own. The other solvers judge convergence by sums over each column, in
which such a difference is lost to rounding. Here it is taken in each row, before the sum.
"""

from typing import Any

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import when
from jaxml._core.backend.linalg import matvec, row_products, safe_divide, safe_rsqrt, take, top_k, vecmat
from jaxml._core.backend.namespace import xp
from jaxml._core.inputs.text import listed
from jaxml._core.linear.columns import few_rows
from jaxml._core.linear.family import Family
from jaxml._core.linear.objective import pack, scores_at, sizes_for, weighted
from jaxml._core.linear.problem import Problem
from jaxml._core.rows.rows import Rows

_NEARLY_EQUAL = 1e-3  # the distance between two columns of length 1
_MOST_PAIRS = 8
_NEGLIGIBLE = 1e-3  # share of the loss


def lost_difference(problem: Problem, theta: Float[Array, "C n+1"], tol: Array) -> Float[Array, "n"]:
    """The coefficients of a difference of two columns along which the cost still falls, or zeros."""
    rows = problem.rows
    none = xp.zeros(rows.n, rows.dtype)
    if rows.n < 2:
        return none
    found = rows.of_filled_columns(
        lambda rows: _candidates(rows, problem.fit_intercept), np.zeros((_MOST_PAIRS + 1, 1), rows.dtype)
    )
    coef, mean = found[:-1], found[-1]

    def steepest() -> Array:
        shares = _descents(problem, theta, pack(coef, -matvec(coef, mean)))
        return xp.where(xp.max(shares) > xp.maximum(_NEGLIGIBLE, tol**2), take(coef, xp.argmax(shares)), 0)

    return when(xp.any(coef != 0), steepest, none)


def blame(difference: np.ndarray, names: Any) -> str:
    """For the warning, from the result of `lost_difference`."""
    if not difference.any():
        return ""
    first, second = (listed([names[place]]) for place in np.flatnonzero(difference))
    return (
        f" X columns {first} and {second} are so nearly equal that rounding loses their difference, which bears "
        "on y. Replace one of them by that difference."
    )


def _candidates(rows: Rows, is_centred: bool) -> Float[Array, "p+1 n"]:
    """For each pair of columns that are nearly multiples of each other in a few rows, but not exactly, the coefficients
    of their difference. The other pairs are zeros, and the last row is the columns' mean.

    Such columns are neighbours in the order of their products with any vector.
    """
    x, *_, has_weight = few_rows(rows)
    counts = has_weight.astype(x.dtype)
    mean = vecmat(counts / xp.sum(counts), x) * is_centred
    # Columns that are mostly 0 are often alike by chance.
    is_filled = 2 * vecmat(counts, (x != 0).astype(x.dtype)) > xp.sum(counts)
    x = xp.where(has_weight[:, None] & is_filled, x - mean, 0)
    keys = vecmat(xp.asarray(np.cos(np.arange(len(x))), x.dtype), x)
    scale = xp.sign(keys) * safe_rsqrt(xp.sum(x * x, axis=0))
    order = xp.argsort(keys * scale)
    distances = xp.sum(xp.diff(take((x * scale).T, order), axis=0) ** 2, axis=1)
    nearness = xp.where(distances > 0, _NEARLY_EQUAL**2 - distances, 0)
    nearness, places = top_k(xp.pad(nearness, (0, _MOST_PAIRS)), _MOST_PAIRS)
    first, second = (take(order, xp.minimum(places + step, rows.n - 1))[:, None] for step in (0, 1))
    columns = xp.arange(rows.n)
    coef = xp.where(columns == second, 1, xp.where(columns == first, -safe_divide(scale, take(scale, second)), 0))
    return xp.concatenate([xp.where(nearness[:, None] > 0, coef, 0), mean[None]])


def _descents(problem: Problem, theta: Array, directions: Float[Array, "p n+1"]) -> Float[Array, "p"]:
    """The share of the loss that a Newton step along each direction would save, for the class that gains most."""
    rows, family, both = problem.rows, problem.family, xp.concatenate([theta, directions])
    sums, totals = rows.sum(_along, family, both, **sizes_for(len(both)) | {"blas": True})
    (slope, curvature, noise, size), (loss, steepness) = sums / rows.weight, totals / rows.weight
    if family.has_corner:  # it has no curvature, so that of a parabola of about its size stands in
        curvature = size * xp.sqrt(steepness) / (2 * loss)
    slope = slope + matvec(directions, problem.l2 * theta)
    curvature = curvature + matvec(directions**2, problem.l2)
    # Only the part of the slope counts that exceeds `l1` and five standard errors. The difference may be nothing but
    # the rounding of two dependent columns, which any y fits a little.
    allowed = 5 * xp.sqrt(noise / rows.weight) + (0 if problem.l1 is None else matvec(abs(directions), problem.l1))
    excess = xp.maximum(abs(slope) - allowed, 0)
    length = safe_divide(excess, curvature)
    counts = size <= (10 * _NEARLY_EQUAL) ** 2 * matvec(directions[:, :-1] ** 2, problem.columns.mean_square)
    if problem.bounds is not None:  # a bound may rightly hold the coefficients back
        step = -(xp.sign(slope) * length)[..., None] * directions
        counts = counts & xp.all(problem.within_bounds(theta[:, None], step) == step, axis=-1)
    return xp.max(xp.where(counts, safe_divide(excess * length, 2 * loss), 0), axis=0)


def _along(family: Family, both: Array, x: Array, y: Array, w: Array) -> tuple[Float[Array, "4 C p"], Array]:
    """`both` are the parameters and the directions. For each class and direction: the sums of the slope, the curvature,
    the squares of the slope's terms, and the squares of the change in the scores. Then those of the loss's size, and of
    its squared derivative."""
    z, change = xp.split(scores_at(both, x), [len(both) - _MOST_PAIRS])
    loss, residual, curvature = family.terms(z, y)
    slopes, squares = weighted(w, residual), weighted(w, residual**2)
    factors = xp.stack([slopes, weighted(w, curvature), w * squares, xp.broadcast_to(w, z.shape)])
    powers = xp.stack([change, *3 * [change**2]])
    return row_products(factors, powers), xp.stack([xp.sum(weighted(w, abs(loss))), xp.sum(squares)])
