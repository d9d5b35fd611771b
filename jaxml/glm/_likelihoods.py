"""For an information criterion: each family's log density of `y` when the mean is `y` itself, in float64. Less half the
deviance over the dispersion, that is the log likelihood."""

from typing import Any

import numpy as np
import scipy


def saturated(name: str, number: Any, y: np.ndarray, c: np.ndarray, dispersion: float) -> np.ndarray:
    """`c` divides the variance, or counts a share's trials. It is NaN where there is no density in closed form."""
    lgamma, xlogy, scale = scipy.special.gammaln, scipy.special.xlogy, dispersion / c
    name = {2.0: "gamma", 3.0: "inverse Gaussian"}.get(float(number), name) if name == "tweedie" else name
    if name == "gaussian":
        return -np.log(2 * np.pi * scale) / 2
    if name == "binomial":
        ways = lgamma(c + 1) - lgamma(c * y + 1) - lgamma(c * (1 - y) + 1)
        return ways + c * (xlogy(y, y) + xlogy(1 - y, 1 - y))
    if name == "poisson":
        return c * (xlogy(y, y) - y - lgamma(y + 1))
    if name == "negative_binomial":
        r = 1 / float(number)
        ways = -scipy.special.betaln(r, y + 1) - np.log(r + y)
        return c * (ways + xlogy(y, y / (y + r)) - r * np.log1p(y / r))
    if name == "gamma":
        return -(np.log(scale) + 1) / scale - lgamma(1 / scale) - np.log(y)
    if name == "inverse Gaussian":
        return -np.log(2 * np.pi * scale * y**3) / 2
    if name != "tweedie" or not 1 < number < 2:
        return np.full_like(y, np.nan)
    # Between 1 and 2 it is a Poisson sum of gamma amounts, whose series is Wright's function (Dunn and Smyth, 2005).
    p, amounts = float(number), np.where(y > 0, y, 1)
    shape = (2 - p) / (p - 1)
    series = scipy.special.log_wright_bessel(shape, 0, (amounts / (p - 1) / scale) ** shape / (2 - p) / scale)
    return np.where(y > 0, series - np.log(amounts) + amounts ** (2 - p) / ((1 - p) * (2 - p) * scale), 0)
