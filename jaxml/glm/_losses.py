"""Each family's loss with its first two derivatives in the score `z`, and its Fisher information.

Where the mean is near `y`, a deviance is a small difference of large terms, so there it uses `expm1` or a series.
"""

import math
from typing import Any

import numpy as np
from jax import Array

from jaxml._core.backend.linalg import safe_divide
from jaxml._core.backend.namespace import xp
from jaxml._core.linear.family import Terms, largest_exponent, log_loss, sigmoid


def exp(t: Array) -> Terms:
    """`eᵗ` and two derivatives. Far above any `y` it goes on as a parabola, so that a large score stays finite."""
    most = largest_exponent(t.dtype)
    below = xp.minimum(t, most)
    value, beyond = xp.exp(below), t - below
    slope = value + value * beyond
    return slope + value * beyond * beyond / 2, slope, value


def _log(y: Array) -> Array:
    """0 for 0, where it is multiplied by 0."""
    return xp.log(xp.where(y > 0, y, 1))


def _rise(a: Any, d: Array, value: Array, at_y: Array) -> Array:
    """`(value - at_y) / a`, where `value = at_y·exp(a·d)`. A series serves if they are close, or `a` is 0."""
    is_near = (abs(a * d) < 0.25) & (at_y > 0)
    d = d * is_near
    t, terms = a * d, 6 if d.dtype == np.float32 else 12
    series: Any = 1 / math.factorial(terms)
    for k in range(terms - 1, 0, -1):
        series = series * t + 1 / math.factorial(k)
    return xp.where(is_near, at_y * d * series, (value - at_y) * (1 / xp.where(a == 0, 1, a)))


def poisson(z: Array, y: Array) -> Terms:
    """`μ - y - y·log(μ / y)`."""
    (mean, slope, curvature), d = exp(z), z - _log(y)
    is_near = (abs(d) < 1) & (y > 0)
    return xp.where(is_near, y * xp.expm1(d * is_near), mean - y) - y * d, slope - y, curvature


def recession_of_counts(change: Array, y: Array) -> Array:
    """For a log link: only at `y = 0` does the loss keep falling as the mean does."""
    return xp.where(y > 0, abs(change), change)


def gamma(z: Array, y: Array) -> Terms:
    """`y/μ - 1 + log(μ / y)`."""
    d = z - _log(y)
    (ratio, slope, curvature), is_near = exp(-d), abs(d) < 1
    return xp.where(is_near, xp.expm1(-d * is_near), ratio - 1) + d, 1 - slope, curvature


def tweedie(z: Array, y: Array, power: Array) -> Terms:
    """`(μ^a - y^a) / a - y·(μ^b - y^b) / b`, where `a = 2 - power` and `b = 1 - power`."""
    a, b, log_y = 2 - power, 1 - power, _log(y)
    first, second, at_y = exp(a * z), _times_exp(y, b * z), xp.exp(a * log_y) * (y > 0)
    loss = _rise(a, z - log_y, first[0], at_y) - _rise(b, z - log_y, second[0], at_y)
    return loss, first[1] - second[1], _positive_curvature(first[2], second[2], power)


def _positive_curvature(first: Array, second: Array, power: Array) -> Array:
    """Above a power of 2 Tweedie's can be negative, and a part of the Fisher information stands in for it."""
    return xp.maximum((2 - power) * first - (1 - power) * second, (power > 2) * first / 4)


def _times_exp(y: Array, t: Array) -> list[Array]:
    """`y` times `exp(t)`, even where that alone overflows."""
    factor = xp.where(y > 0, 1, y)
    return [factor * term for term in exp(t + _log(y))]


def _two_sided(t: Array, negatives: Any, positives: Array) -> Terms:
    """`log_loss`, less its least value."""
    least = negatives * xp.log1p(safe_divide(positives, negatives + 0 * positives))
    least = least + positives * xp.log1p(safe_divide(negatives, positives))
    loss, residual, curvature = log_loss(t, negatives, positives)
    return loss - least, residual, curvature


def binomial(z: Array, y: Array) -> Terms:
    return _two_sided(z, 1 - y, y)


def negative_binomial(z: Array, y: Array, alpha: Array) -> Terms:
    return _two_sided(z + xp.log(alpha), 1 / alpha, y)


def huber(z: Array, y: Array, delta: Array) -> Terms:
    slope = xp.clip(z - y, -delta, delta)
    return slope * (z - y - slope / 2), slope, (abs(z - y) < delta).astype(z.dtype)


def quantile(z: Array, y: Array, level: Array) -> Terms:
    slope = xp.where(z > y, 1 - level, -level)
    return slope * (z - y), slope, xp.zeros_like(z)


def huber_slopes(delta: Array) -> tuple[Array, Array, float]:
    return -delta, delta, 1.0


def quantile_slopes(level: Array) -> tuple[Array, Array, float]:
    return level - 1, level, 0.0


def gamma_pearson(z: Array, y: Array) -> Array:
    """`(y - μ)² / V(μ)`."""
    return (1 - exp(_log(y) - z)[1]) ** 2


def tweedie_pearson(z: Array, y: Array, power: Array) -> Array:
    half = 1 - power / 2
    return (exp(half * z)[1] - _times_exp(y, (half - 1) * z)[1]) ** 2


def information(name: str, z: Array, number: Any) -> Array:
    """The expected curvature, `(dμ/dz)² / V(μ)`."""
    if name in ("binomial", "negative_binomial"):
        return sigmoid(z) * sigmoid(-z) if name == "binomial" else sigmoid(z + xp.log(number)) / number
    return exp({"gaussian": 0, "gamma": 0, "poisson": 1}.get(name, 2 - (number or 0)) * z)[0]


def mean(name: str, z: Array) -> Array:
    if name in ("gaussian", "huber", "quantile"):
        return z
    return sigmoid(z) if name == "binomial" else xp.exp(z)
