"""The variances of the coefficients of least squares and of logistic regression, on the host in float64."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import scipy


class Block(NamedTuple):
    """Rows with weight. `w` counts repeats of a row, and `c` is its class weight."""

    x: np.ndarray
    y: np.ndarray
    w: np.ndarray
    c: np.ndarray


class Spread(NamedTuple):
    variances: np.ndarray  # for least squares without the sandwich, at a noise variance of 1
    loose: np.ndarray  # which coefficients collinear columns leave open
    m: float
    parameters: float  # their effective number
    squares: float  # of the residuals
    at_optimum: bool


def spread(
    blocks: Callable[[], Iterator[Block]],
    estimate: np.ndarray,
    ones: int,
    l2: float,
    is_logistic: bool,
    robust: bool,
    epsilon: float,
) -> Spread:
    """From a QR factorisation of the centred, weighted rows. The Hessian would square their condition number."""
    expit = scipy.special.expit
    p, m, sums, y_squares = len(estimate), 0.0, 0.0, 0.0
    for x, y, w, _ in blocks():
        m, sums, y_squares = m + w.sum(), sums + w @ x, y_squares + w @ y**2
    centre = np.append([0] * ones, ones * sums / m)
    back = np.eye(p) - np.outer(np.arange(p) < ones, centre)  # from the centred parameters to the public ones
    centred, ridge = estimate + (np.arange(p) < ones) * (centre @ estimate), np.sqrt(l2) * (np.arange(p) >= ones)

    def terms(block: Block) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows, their residuals and their curvature."""
        a = np.column_stack([np.ones((len(block.x), ones)), block.x]) - centre
        z = a @ centred
        return (a, block.y - expit(z), expit(z) * expit(-z)) if is_logistic else (a, block.y - z, np.ones_like(z))

    factor, rhs, squares, raw = np.diag(ridge), -(ridge**2) * centred, 0.0, np.zeros(p)
    for block in blocks():
        (a, residual, curvature), weight = terms(block), block.w * block.c
        factor = np.asarray(np.linalg.qr(np.vstack([factor, np.sqrt(weight * curvature)[:, None] * a]), "r"))
        rhs, squares = rhs + (weight * residual) @ a, squares + weight @ residual**2
        raw += (weight * curvature) @ (a + centre) ** 2

    # As in the fit, columns are collinear if they are dependent to within their own rounding.
    lengths = np.sum(factor**2, axis=0)
    rounded = max(epsilon / 2, 1e-13) ** 2 * raw + (2 * epsilon) ** 2 * lengths
    noise = np.sqrt(np.minimum(rounded, 1e-3 * lengths) + 1e-26 * lengths)
    unit = np.where(noise > 0, noise, 1)
    _, sizes, axes = np.linalg.svd(factor / unit)
    root, null = axes[sizes > 1].T / sizes[sizes > 1] / unit[:, None], axes[sizes <= 1].T / unit[:, None]
    loose = np.linalg.norm(back @ null * unit[:, None], axis=1) > 1e-3

    gain = np.sum((rhs @ root) ** 2)  # twice what a Newton step would take off the cost
    total = m if is_logistic else squares + l2 * np.sum(estimate[ones:] ** 2)
    rounding = 0 if is_logistic else (8 * epsilon) ** 2 * (y_squares + raw @ estimate**2)
    at_optimum = gain <= 1e-4 * total + rounding
    if at_optimum and l2 == 0:
        squares = max(squares - gain, 0)  # the part that comes from the rounding of the estimate
    variances = np.sum((back @ root) ** 2, axis=1)
    if robust:
        inverse, variances = root @ (back @ root).T, np.zeros(p)
        for block in blocks():
            a, residual, _ = terms(block)
            variances += (block.w * (block.c * residual) ** 2) @ (a @ inverse) ** 2
    return Spread(variances, loose, m, root.shape[1] - np.sum((ridge[:, None] * root) ** 2), squares, at_optimum)
