"""The variances of the coefficients of a linear model, on the host in float64."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy

from jaxml._core.backend.namespace import in_numpy
from jaxml._core.linear.inverse_root import inverse_root


class Likelihood(NamedTuple):
    """What the errors need to know of a loss.

    Attributes:
        terms: from scores and labels, each row's residual (minus the slope of the loss), its Fisher information, and
            its observed curvature.
        deviances: from scores and labels, twice each row's loss.
        saturated: from labels, their precisions and the dispersion, each one's log density at a mean of itself.
        has_dispersion: whether the information is to be divided by an estimate of the noise.
        is_student: whether classical intervals come from the t distribution.
        is_true: whether the loss is a negative log likelihood. If not, the default errors are a sandwich.
    """

    terms: Callable[[np.ndarray, np.ndarray], tuple[Any, Any, Any]]
    deviances: Callable[[np.ndarray, np.ndarray], Any]
    saturated: Callable[[np.ndarray, np.ndarray, float], Any]
    has_dispersion: bool = False
    is_student: bool = False
    is_true: bool = True
    is_gaussian: bool = False


class Block(NamedTuple):
    """Rows with weight. `w` counts repeats of a row, and `c` weighs each of those. `groups` are indices."""

    x: np.ndarray
    y: np.ndarray
    w: np.ndarray
    c: np.ndarray
    offset: np.ndarray
    groups: np.ndarray


class Spread(NamedTuple):
    variances: np.ndarray  # at a dispersion of 1 or, of a sandwich, before its correction for few rows
    loose: np.ndarray  # which coefficients collinear columns leave open
    m: float
    parameters: float  # their effective number
    squares: float  # Pearson's
    at_optimum: bool


def spread(
    blocks: Callable[[], Iterator[Block]],
    likelihood: Likelihood,
    estimate: np.ndarray,
    ones: int,
    l2: Any,
    sandwich: str | None,
    epsilon: float,
) -> Spread:
    """`sandwich` is `None`, `"HC0"`, `"HC3"` or `"cluster"`."""
    p, m, sums, last_group = len(estimate), 0.0, 0.0, 0
    for block in blocks():
        m, sums, last_group = m + block.w.sum(), sums + block.w @ block.x, block.groups.max(initial=last_group)
    centre = np.append([0] * ones, ones * sums / m)
    back = np.eye(p) - np.outer(np.arange(p) < ones, centre)  # from the centred parameters to the public ones
    centred = estimate + (np.arange(p) < ones) * (centre @ estimate)
    ridge = np.append([0] * ones, np.sqrt(l2) * np.ones(p - ones))

    def terms(block: Block) -> tuple[np.ndarray, ...]:
        """The rows, their scores, their residuals, their information, and their curvature in the errors."""
        a = np.column_stack([np.ones((len(block.x), ones)), block.x]) - centre
        z = a @ centred + block.offset
        residual, information, observed = likelihood.terms(z, block.y)
        return a, z, residual, information, observed if sandwich else information

    def hessian_in(basis: Any) -> Any:
        total = (basis * ridge**2) @ basis.T
        for block in blocks():
            a, *_, curvature = terms(block)
            rooted = np.sqrt(block.w * block.c * np.maximum(curvature, 0))[:, None] * (a @ basis.T)
            total += rooted.T @ rooted
        return total

    basis = in_numpy(lambda basis: inverse_root(hessian_in, basis, hessian_in(basis)), np.eye(p))
    values, axes = np.linalg.eigh(hessian_in(basis))  # about 1, or 0 where the columns cancel exactly
    factor = scipy.linalg.solve_triangular(basis, axes * np.sqrt(np.maximum(values, 0)), lower=True).T

    rhs, squares, raw, sizes = -(ridge**2) * centred, 0.0, np.zeros(p), 0.0
    concave = np.zeros((p, p))  # the part of the Hessian that has no square root
    for block in blocks():
        (a, z, residual, information, curvature), weight = terms(block), block.w * block.c
        if (below := curvature < 0).any():
            concave, curvature = concave + (a[below].T * (weight * curvature)[below]) @ a[below], curvature * ~below
        pearson = residual**2 / np.maximum(information, 1e-300) if likelihood.is_true else residual**2
        rhs, squares = rhs + (weight * residual) @ a, squares + weight @ pearson
        raw, sizes = raw + (weight * curvature) @ (a + centre) ** 2, sizes + (weight * curvature) @ z**2

    # As in the fit, columns are collinear if they are dependent to within their own rounding.
    lengths = np.sum(factor**2, axis=0)
    rounded = max(epsilon / 2, 1e-13) ** 2 * raw + (2 * epsilon) ** 2 * lengths
    noise = np.sqrt(np.minimum(rounded, 1e-3 * lengths) + 1e-26 * lengths)
    unit = np.where(noise > 0, noise, 1)
    _, values, axes = np.linalg.svd(factor / unit)
    root, null = axes[values > 1].T / values[values > 1] / unit[:, None], axes[values <= 1].T / unit[:, None]
    loose = np.linalg.norm(back @ null * unit[:, None], axis=1) > 1e-3

    gain = np.sum((rhs @ root) ** 2)  # twice what a Newton step would take off the cost
    is_free = likelihood.has_dispersion or not likelihood.is_true
    total = squares + np.sum((ridge * estimate) ** 2) if is_free else m
    at_optimum = gain <= 1e-4 * total + (8 * epsilon) ** 2 * (sizes + raw @ estimate**2)
    if at_optimum and not ridge.any():
        squares = max(squares - gain, 0)  # the part that comes from the rounding of the estimate
    variances = np.sum((back @ root) ** 2, axis=1)
    if sandwich:
        inverse = root @ np.linalg.solve(np.eye(root.shape[1]) + root.T @ concave @ root, (back @ root).T)
        variances = np.zeros(p)
        by_group = np.zeros((last_group + 1, p))
        for block in blocks():
            a, _, residual, _, curvature = terms(block)
            influence = (block.c * residual)[:, None] * (a @ inverse)
            if sandwich == "HC3":
                leverage = block.c * curvature * np.sum((a @ root) ** 2, axis=1)
                influence /= np.maximum(1 - leverage, 1e-12)[:, None]
            variances += block.w @ influence**2
            if sandwich == "cluster":
                np.add.at(by_group, block.groups, block.w[:, None] * influence)
        variances = np.sum(by_group**2, axis=0) if sandwich == "cluster" else variances
    return Spread(variances, loose, m, root.shape[1] - np.sum((ridge[:, None] * root) ** 2), squares, at_optimum)
