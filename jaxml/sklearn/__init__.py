"""The same fits as scikit-learn estimators, under its names, for `Pipeline`, `GridSearchCV` and the like.

As there, float64 input is fitted in float64, and results are NumPy arrays. Pass float32 for speed. A fitted estimator
keeps its jaxml model in `model_`, which attributes such as `coef_` describe, so they are read-only.
`tol=None` is the fit's own default, and `tol` means what it does in that fit.

>>> from jaxml.sklearn import LogisticRegression
>>> LogisticRegression(C=10.0).fit([[0.0], [1.0], [2.0], [3.0]], ["no", "no", "yes", "yes"]).predict([[2.5]]).tolist()
['yes']
"""

from jaxml.sklearn._classifiers import (
    SVC,
    BernoulliNB,
    CategoricalNB,
    GaussianNB,
    LinearDiscriminantAnalysis,
    LinearSVC,
    LogisticRegression,
    MultinomialNB,
    QuadraticDiscriminantAnalysis,
)
from jaxml.sklearn._regressors import (
    ElasticNet,
    GammaRegressor,
    Lasso,
    LinearRegression,
    PoissonRegressor,
    QuantileRegressor,
    Ridge,
    TweedieRegressor,
)
from jaxml.sklearn._unsupervised import PCA, EllipticEnvelope, GaussianMixture, KMeans

__all__ = [
    "PCA",
    "SVC",
    "BernoulliNB",
    "CategoricalNB",
    "ElasticNet",
    "EllipticEnvelope",
    "GammaRegressor",
    "GaussianMixture",
    "GaussianNB",
    "KMeans",
    "Lasso",
    "LinearDiscriminantAnalysis",
    "LinearRegression",
    "LinearSVC",
    "LogisticRegression",
    "MultinomialNB",
    "PoissonRegressor",
    "QuadraticDiscriminantAnalysis",
    "QuantileRegressor",
    "Ridge",
    "TweedieRegressor",
]
