"""Generalised linear models and quantile regression: how each library is called, and the objectives in float64."""

import numpy as np
import scipy.special

from benchmarks.contenders import Call, Result

LEVEL = 0.9


def tweedie(library, data, solver=None, tol=None):
    X, y, offset, power = data["X"], data["y"], data["offset"], float(data["power"])
    if library == "jaxml":
        from jaxml import glm

        family = "poisson" if power == 1 else glm.tweedie(power)
        return lambda: Result(glm.fit(X, y, family=family, offset=offset, l2=1.0))
    if library == "glum":
        from glum import GeneralizedLinearRegressor, TweedieDistribution

        family = "poisson" if power == 1 else TweedieDistribution(power)
        estimator = GeneralizedLinearRegressor(family=family, alpha=1 / len(X), solver=solver, gradient_tol=tol)
        return lambda: (estimator.fit(X, y, offset=offset).coef_, estimator.intercept_)
    from sklearn.linear_model import TweedieRegressor

    def fit():  # it takes no offset, and these rates and weights have the same optimum
        rates, w = y / np.exp(offset), np.exp((2 - power) * offset)
        model = TweedieRegressor(power=power, alpha=1 / w.sum(), solver=solver, tol=tol, max_iter=1000).fit(X, rates, w)
        return model.coef_, model.intercept_

    return fit


def deviance(result, data):
    """Half its mean, with the penalty."""
    coef, y, p = np.asarray(result[0], float), data["y"].astype(float), float(data["power"])
    mean = np.exp(data["X"].astype(float) @ coef + float(result[1]) + data["offset"])
    if p == 1:
        losses = scipy.special.kl_div(y, mean)
    else:
        losses = y ** (2 - p) / (1 - p) / (2 - p) - y * mean ** (1 - p) / (1 - p) + mean ** (2 - p) / (2 - p)
    return (losses.sum() + coef @ coef / 2) / len(y)


def quantile(library, data, solver=None, tol=None, jit=False):
    X, y = data["X"], data["y"]
    if library == "jaxml":
        from jaxml import glm

        return Call(glm.fit, X, y, jit=jit, family=glm.quantile(LEVEL))
    if library == "statsmodels":
        import statsmodels.api as sm

        return lambda: np.split(sm.QuantReg(y, sm.add_constant(X, False)).fit(LEVEL, p_tol=tol).params, [-1])
    from sklearn.linear_model import QuantileRegressor

    estimator = QuantileRegressor(quantile=LEVEL, alpha=0, solver=solver)
    return lambda: (estimator.fit(X, y).coef_, estimator.intercept_)


def pinball(result, data):
    r = data["y"] - data["X"].astype(float) @ np.asarray(result[0], float) - np.asarray(result[1], float)
    return np.maximum(LEVEL * r, (LEVEL - 1) * r).mean()
