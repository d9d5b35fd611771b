"""Estimators over `kmeans`, `mixture`, `pca` and `anomaly`."""

import dataclasses
from typing import Any

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, ClusterMixin, DensityMixin, OutlierMixin, TransformerMixin

from jaxml import anomaly, kmeans, mixture, pca
from jaxml._core.inputs import settings
from jaxml._core.inputs.vectors import as_weights
from jaxml.sklearn._base import Estimator, weights


class _Transformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def transform(self, X: Any) -> np.ndarray:
        return self._apply("transform", X)


class KMeans(ClusterMixin, _Transformer):
    """`kmeans.fit` with `restarts=n_init`. It has `cluster_centers_`, `labels_` and `inertia_`."""

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "k-means++",
        n_init: Any = "auto",
        max_iter: int = 2000,
        tol: float | None = None,
        random_state: Any = None,
    ) -> None:
        self.n_clusters, self.init, self.n_init = n_clusters, init, n_init
        self.max_iter, self.tol, self.random_state = max_iter, tol, random_state

    def _fit(self, X: Any, sample_weight: Any) -> Any:  # type: ignore[override]
        named = isinstance(self.init, str)
        return kmeans.fit(
            X,
            self.n_clusters,
            init=self.init.replace("k-means", "kmeans") if named else self.init,
            restarts=None if self.n_init == "auto" else self.n_init,
            refine=named,  # from given centres, plain Lloyd is expected
            sample_weight=sample_weight,
            key=self._seed(),
            max_steps=self.max_iter,
            tol=1e-30 if self.tol == 0 else self.tol,  # here 0 means until no row changes its cluster
        )

    def _describe(self, model: Any, X: Any, sample_weight: Any) -> None:
        self.cluster_centers_, self.labels_ = np.array(model.centroids), np.array(model.predict(X))
        self.inertia_ = float(model.info.cost * as_weights(sample_weight, len(X), X.dtype).sum())
        self._n_features_out = self.n_clusters

    def predict(self, X: Any) -> np.ndarray:
        return self._apply("predict", X)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Minus the sum of squared distances from the nearest centres."""
        distances = self._apply("transform", X).min(axis=1)
        return -float(
            as_weights(weights(sample_weight, len(distances)), len(distances), np.dtype(float)) @ distances**2
        )


class PCA(_Transformer):
    """`pca.fit`. A fractional `n_components` is `retain`. It has `components_`, `mean_`, `n_components_`,
    `explained_variance_ratio_` and `explained_variance_`, which like the whitening is divided by m - 1 here."""

    def __init__(self, n_components: Any = None, *, whiten: bool = False, random_state: Any = None) -> None:
        self.n_components, self.whiten, self.random_state = n_components, whiten, random_state

    def fit(self, X: Any, y: Any = None) -> "PCA":  # type: ignore[override]
        """Fit to `X`. `y` is ignored."""
        return super().fit(X)

    def _fit(self, X: Any, sample_weight: Any) -> Any:  # type: ignore[override]
        size: Any = {"retain" if isinstance(self.n_components, float | np.floating) else "k": self.n_components}
        model = pca.fit(X, whiten=self.whiten, key=self._seed(), **size)
        return dataclasses.replace(model, explained_variance=model.explained_variance * (len(X) / (len(X) - 1)))

    def _describe(self, model: Any, X: Any, sample_weight: Any) -> None:
        self.components_, self.mean_ = map(np.array, model.params)
        self.explained_variance_ = np.array(model.explained_variance)
        self.explained_variance_ratio_ = np.array(model.explained_ratio)
        self.n_components_ = self._n_features_out = model.n_components

    def inverse_transform(self, X: Any) -> np.ndarray:
        return self._call("inverse_transform", X)


class GaussianMixture(DensityMixin, Estimator):
    """`mixture.fit` with `restarts=n_init`. It has `weights_`, `means_`, `covariances_` and `converged_`."""

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        n_init: int = 1,
        max_iter: int = 5000,
        tol: float | None = None,
        random_state: Any = None,
    ) -> None:
        self.n_components, self.covariance_type, self.n_init = n_components, covariance_type, n_init
        self.max_iter, self.tol, self.random_state = max_iter, tol, random_state

    def fit(self, X: Any, y: Any = None) -> "GaussianMixture":  # type: ignore[override]
        """Fit to `X`. `y` is ignored."""
        return super().fit(X)

    def _fit(self, X: Any, sample_weight: Any) -> Any:  # type: ignore[override]
        form = settings.choice("covariance_type", self.covariance_type, ["full", "tied", "diag", "spherical"])
        options: Any = {"restarts": self.n_init, "key": self._seed(), "max_steps": self.max_iter, "tol": self.tol}
        return mixture.fit(X, self.n_components, covariance=form.replace("tied", "shared"), **options)

    def _describe(self, model: Any, X: Any, sample_weight: Any) -> None:
        self.weights_, self.means_, self.covariances_ = map(np.array, model.params)
        self.converged_ = bool(model.info.converged)

    def fit_predict(self, X: Any, y: Any = None) -> np.ndarray:
        return self.fit(X).predict(X)

    def predict(self, X: Any) -> np.ndarray:
        return self._apply("predict", X)

    def predict_proba(self, X: Any) -> np.ndarray:
        return self._apply("predict_proba", X)

    def score_samples(self, X: Any) -> np.ndarray:
        return self._apply("log_prob", X)

    def score(self, X: Any, y: Any = None) -> float:
        return float(self.score_samples(X).mean())

    def aic(self, X: Any) -> float:
        return float(self._apply("aic", X))

    def bic(self, X: Any) -> float:
        return float(self._apply("bic", X))


class EllipticEnvelope(OutlierMixin, Estimator):
    """`anomaly.fit` with `robust=True`. `score_samples` is the log density. It has `location_`, `covariance_` and
    `offset_`."""

    def __init__(self, *, contamination: float = 0.1, random_state: Any = None) -> None:
        self.contamination, self.random_state = contamination, random_state

    def fit(self, X: Any, y: Any = None) -> "EllipticEnvelope":  # type: ignore[override]
        """Fit to `X`. `y` is ignored."""
        return super().fit(X)

    def _fit(self, X: Any, sample_weight: Any) -> Any:  # type: ignore[override]
        rate = settings.number("contamination", self.contamination, float, high=0.5)
        return anomaly.fit(X, robust=True, false_alarm_rate=rate, key=self._seed())

    def _describe(self, model: Any, X: Any, sample_weight: Any) -> None:
        self.location_, self.covariance_ = map(np.array, model.params)
        self.offset_ = -np.nextafter(model.threshold, -np.inf)  # a score at the threshold is flagged

    def score_samples(self, X: Any) -> np.ndarray:
        return -self._apply("anomaly_score", X)

    def decision_function(self, X: Any) -> np.ndarray:
        """Negative for an outlier."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: Any) -> np.ndarray:
        """-1 for an outlier, else 1."""
        return np.where(self.decision_function(X) >= 0, 1, -1)
