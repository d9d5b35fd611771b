"""Estimators over `linear.fit`."""

from typing import Any

import numpy as np

from jaxml import linear
from jaxml._core.data import settings
from jaxml.sklearn._base import Regressor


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
