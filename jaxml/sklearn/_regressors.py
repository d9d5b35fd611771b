"""Estimators over `linear.fit` and `glm.fit`."""

from typing import Any

import numpy as np
from sklearn.metrics import d2_tweedie_score

from jaxml import glm, linear
from jaxml._core.inputs import settings
from jaxml.sklearn._base import Regressor, weights


class LinearRegression(Regressor):
    """`linear.fit`. It has `coef_` and `intercept_`."""

    _SPARSE = True

    def __init__(self, *, fit_intercept: bool = True) -> None:
        self.fit_intercept = fit_intercept

    def _settings(self, m: float) -> dict[str, Any]:
        return {}

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> Any:  # type: ignore[override]
        options = self._settings(sample_weight.sum())
        return linear.fit(X, y, sample_weight=sample_weight, fit_intercept=self.fit_intercept, **options)

    def _describe(self, model: Any, X: Any, sample_weight: Any) -> None:
        self.coef_, self.intercept_ = np.array(model.coef), model.intercept[()]


class Ridge(LinearRegression):
    """`linear.fit` with `l2=alpha`."""

    def __init__(self, alpha: float = 1.0, *, fit_intercept: bool = True) -> None:
        self.alpha, self.fit_intercept = alpha, fit_intercept

    def _settings(self, m: float) -> dict[str, Any]:
        return {"l2": settings.number("alpha", self.alpha, float)}


class ElasticNet(LinearRegression):
    """`linear.fit` with `l1=m·alpha·l1_ratio` and `l2=m·alpha·(1 - l1_ratio)`."""

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        l1_ratio: float = 0.5,
        fit_intercept: bool = True,
        max_iter: int = 1000,
        tol: float | None = None,
    ) -> None:
        self.alpha, self.l1_ratio, self.fit_intercept = alpha, l1_ratio, fit_intercept
        self.max_iter, self.tol = max_iter, tol

    def _settings(self, m: float) -> dict[str, Any]:
        size = m * settings.number("alpha", self.alpha, float)
        share = settings.number("l1_ratio", self.l1_ratio, float, high=1)
        return {"l2": size * (1 - share), "l1": size * share, "max_steps": self.max_iter, "tol": self.tol}


class Lasso(ElasticNet):
    """`linear.fit` with `l1=m·alpha`."""

    l1_ratio = 1.0

    def __init__(
        self, alpha: float = 1.0, *, fit_intercept: bool = True, max_iter: int = 1000, tol: float | None = None
    ) -> None:
        self.alpha, self.fit_intercept, self.max_iter, self.tol = alpha, fit_intercept, max_iter, tol


class TweedieRegressor(LinearRegression):
    """`glm.fit` with `l2=m·alpha`. `power=0` is least squares, and from 1 up the link is the log. `score` is D², the
    share of the deviance that is explained."""

    def __init__(
        self,
        *,
        power: float = 0.0,
        alpha: float = 1.0,
        fit_intercept: bool = True,
        max_iter: int = 1000,
        tol: float | None = None,
    ) -> None:
        self.power, self.alpha, self.fit_intercept, self.max_iter, self.tol = power, alpha, fit_intercept, max_iter, tol

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.power != 0
        return tags

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> Any:  # type: ignore[override]
        options: dict[str, Any] = self._settings(sample_weight.sum()) | {"max_steps": self.max_iter, "tol": self.tol}
        return glm.fit(X, y, sample_weight=sample_weight, fit_intercept=self.fit_intercept, **options)

    def _settings(self, m: float) -> dict[str, Any]:
        family = {0: "gaussian", 1: "poisson", 2: "gamma"}.get(self.power) or glm.tweedie(self.power)  # type: ignore[call-overload]
        return {"family": family, "l2": m * settings.number("alpha", self.alpha, float)}

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        return d2_tweedie_score(y, self.predict(X), sample_weight=weights(sample_weight, len(y)), power=self.power)


class PoissonRegressor(TweedieRegressor):
    """`TweedieRegressor` at a power of 1."""

    power = 1.0

    def __init__(
        self, *, alpha: float = 1.0, fit_intercept: bool = True, max_iter: int = 1000, tol: float | None = None
    ) -> None:
        self.alpha, self.fit_intercept, self.max_iter, self.tol = alpha, fit_intercept, max_iter, tol


class GammaRegressor(PoissonRegressor):
    """`TweedieRegressor` at a power of 2."""

    power = 2.0


class QuantileRegressor(LinearRegression):
    """`glm.fit` with `glm.quantile(quantile)` and `l1=m·alpha`."""

    def __init__(self, *, quantile: float = 0.5, alpha: float = 1.0, fit_intercept: bool = True) -> None:
        self.quantile, self.alpha, self.fit_intercept = quantile, alpha, fit_intercept

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.regressor_tags.poor_score = True  # at the default alpha
        return tags

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> Any:  # type: ignore[override]
        l1, family = sample_weight.sum() * settings.number("alpha", self.alpha, float), glm.quantile(self.quantile)
        return glm.fit(
            X, y, family=family, l1=l1 or None, sample_weight=sample_weight, fit_intercept=self.fit_intercept
        )
