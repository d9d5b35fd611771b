"""Estimators over `logistic`, `softmax`, `svm`, `gda` and `naive_bayes`."""

from typing import Any

import jax
import numpy as np

from jaxml import gda, logistic, naive_bayes, softmax, svm
from jaxml._core.inputs import settings
from jaxml.sklearn._base import Probabilistic, Scoring


def _by_class(model: Any) -> tuple[np.ndarray, np.ndarray]:
    """The coefficients and the intercepts in scikit-learn's shapes."""
    return np.array(model.coef.T, ndmin=2), np.array(model.intercept, ndmin=1)


class LogisticRegression(Scoring, Probabilistic):
    """`logistic.fit`, or for more classes `softmax.fit`, with `l2=(1 - l1_ratio)/C` and `l1=l1_ratio/C`.

    `C=np.inf` gives no penalty. It has `coef_` and `intercept_`.
    """

    _SPARSE = True

    def __init__(
        self,
        *,
        C: float = 1.0,
        l1_ratio: float = 0.0,
        fit_intercept: bool = True,
        class_weight: Any = None,
        max_iter: int = 1000,
        tol: float | None = None,
        random_state: Any = None,
    ) -> None:
        self.C, self.l1_ratio, self.fit_intercept, self.class_weight = C, l1_ratio, fit_intercept, class_weight
        self.max_iter, self.tol, self.random_state = max_iter, tol, random_state

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> Any:  # type: ignore[override]
        size = 0.0 if np.inf == self.C else 1 / settings.positive("C", self.C, float)
        share = settings.number("l1_ratio", self.l1_ratio, float, high=1)
        fit: Any = logistic.fit if len(self.classes_) == 2 else softmax.fit
        return fit(
            X,
            y,
            l2=size * (1 - share),
            l1=size * share or None,
            fit_intercept=self.fit_intercept,
            sample_weight=sample_weight,
            class_weight=self._class_weight(),
            max_steps=self.max_iter,
            tol=self.tol,
        )

    def _describe(self, model: Any, X: Any, sample_weight: Any) -> None:
        self.coef_, self.intercept_ = _by_class(model)
        self.n_iter_ = np.array([self.n_iter_])  # type: ignore[assignment]


class LinearSVC(Scoring):
    """`svm.fit` with the linear kernel. The intercept is not penalised. It has `coef_` and `intercept_`."""

    _SPARSE = True

    def __init__(
        self,
        *,
        C: float = 1.0,
        loss: str = "squared_hinge",
        class_weight: Any = None,
        max_iter: int = 1000,
        tol: float | None = None,
        random_state: Any = None,
    ) -> None:
        self.C, self.loss, self.class_weight = C, loss, class_weight
        self.max_iter, self.tol, self.random_state = max_iter, tol, random_state

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> Any:  # type: ignore[override]
        options = {"class_weight": self._class_weight(), "max_steps": self.max_iter, "tol": self.tol}
        return svm.fit(X, y, C=self.C, loss=self.loss, sample_weight=sample_weight, **options)

    def _describe(self, model: Any, X: Any, sample_weight: Any) -> None:
        self.coef_, self.intercept_ = _by_class(model)


class SVC(Scoring):
    """`svm.fit`. `kernel` is `"rbf"`, `"linear"` or a function in `jax.numpy`. `decision_function` is one against the
    rest. It has `support_vectors_` or, if linear, `coef_` and `intercept_`."""

    def __init__(
        self,
        *,
        C: float = 1.0,
        kernel: Any = "rbf",
        gamma: Any = "scale",
        class_weight: Any = None,
        max_iter: int = -1,
        tol: float | None = None,
        random_state: Any = None,
    ) -> None:
        self.C, self.kernel, self.gamma, self.class_weight = C, kernel, gamma, class_weight
        self.max_iter, self.tol, self.random_state = max_iter, tol, random_state

    @property
    def _SPARSE(self) -> bool:  # type: ignore[override]
        return self.kernel == "linear"

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> Any:  # type: ignore[override]
        class_weight = self._class_weight()
        if class_weight == "balanced":  # scikit-learn's SVC balances the counts, and its other classifiers the weights
            class_weight = dict(enumerate(len(y) / (len(self.classes_) * np.bincount(y))))
        return svm.fit(
            X,
            y,
            C=self.C,
            kernel=self.kernel,
            gamma=1 / X.shape[1] if self.gamma == "auto" else self.gamma,
            sample_weight=sample_weight,
            class_weight=class_weight,
            max_steps=None if self.max_iter == -1 else self.max_iter,
            tol=self.tol,
        )

    def _describe(self, model: Any, X: Any, sample_weight: Any) -> None:
        if isinstance(model, svm.LinearSVM):
            self.coef_, self.intercept_ = _by_class(model)
        else:
            self.support_vectors_ = np.array(model.params.support_vectors)


class LinearDiscriminantAnalysis(Scoring, Probabilistic):
    """`gda.fit` with a shared covariance. `shrinkage` is toward its diagonal. It has `priors_`, `means_` and
    `covariance_`, and no `transform`."""

    _COVARIANCE = "shared"

    def __init__(self, *, shrinkage: float | None = None) -> None:
        self.shrinkage = shrinkage

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> Any:  # type: ignore[override]
        return gda.fit(X, y, covariance=self._COVARIANCE, shrinkage=self.shrinkage or 0.0, sample_weight=sample_weight)

    def _describe(self, model: Any, X: Any, sample_weight: Any) -> None:
        self.priors_, self.means_, self.covariance_ = map(np.array, model.params)


class QuadraticDiscriminantAnalysis(LinearDiscriminantAnalysis):
    """`gda.fit` with a covariance for each class, which is divided by its count, not by one less."""

    _COVARIANCE = "full"


class GaussianNB(Probabilistic):
    """`naive_bayes.fit`, in which NaN means missing. It has `class_prior_`, `theta_` and `var_`."""

    _MISSING = True

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> Any:  # type: ignore[override]
        return naive_bayes.fit(X, y, sample_weight=sample_weight)

    def _describe(self, model: Any, X: Any, sample_weight: Any) -> None:
        self.class_prior_, self.theta_, self.var_ = map(np.array, model.params[:3])


class _DiscreteNB(Probabilistic):
    _KIND: str
    _MISSING = True

    def __init__(self, *, alpha: float = 1.0) -> None:
        self.alpha = alpha

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.poor_score = True  # on continuous columns
        tags.input_tags.categorical = self._KIND == "categorical"
        return tags

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> Any:  # type: ignore[override]
        return naive_bayes.fit(X, y, kind=self._KIND, smoothing=self.alpha, sample_weight=sample_weight)

    def _describe(self, model: Any, X: Any, sample_weight: Any) -> None:
        with np.errstate(divide="ignore"):
            self.class_log_prior_, logs = jax.tree.map(np.log, (model.priors, getattr(model.params, self._KIND)))
        self.feature_log_prob_ = list(logs) if isinstance(logs, tuple) else logs


class BernoulliNB(_DiscreteNB):
    """`naive_bayes.fit` with `kind="bernoulli"` and `smoothing=alpha`. It has `class_log_prior_` and
    `feature_log_prob_`."""

    _KIND, _SPARSE = "bernoulli", True


class MultinomialNB(_DiscreteNB):
    """As `BernoulliNB`, with `kind="multinomial"`."""

    _KIND, _SPARSE, _COUNTS = "multinomial", True, True


class CategoricalNB(_DiscreteNB):
    """As `BernoulliNB`, with `kind="categorical"`. An unseen category counts as missing."""

    _KIND = "categorical"
