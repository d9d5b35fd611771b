"""What all the estimators share: scikit-learn's checks of the data, and the way to a model and back."""

import contextlib
import numbers
from typing import Any, Self

import jax
import numpy as np
import scipy
from sklearn import exceptions
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, check_non_negative, validate_data

from jaxml._core import info
from jaxml._core.backend.namespace import with_value
from jaxml._core.inputs import frames
from jaxml._core.inputs.labels import complete
from jaxml._core.inputs.vectors import as_weights

_FREE = {"labels_", "offset_"}  # which may be changed: one is only a result, and predictions do read the other


class ConvergenceWarning(info.ConvergenceWarning, exceptions.ConvergenceWarning):
    """A filter on either library's warning catches it."""


def weights(sample_weight: Any, m: int) -> Any:
    """scikit-learn takes one number for all the rows."""
    return np.full(m, sample_weight) if isinstance(sample_weight, numbers.Number) else sample_weight


class Estimator(BaseEstimator):
    """A subclass gives `_fit`, which returns a model, and `_describe`, which sets scikit-learn's attributes from it."""

    _SPARSE = False
    _MISSING = False
    _COUNTS = False
    _copies: tuple[str, ...] = ()  # the attributes that describe `model_`, which predictions do not read

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._copies:
            raise AttributeError(
                f"{name} describes the fitted model, and setting it would change no prediction. For a model with "
                "other parameters, call estimator.model_.with_params(...)."
            )
        super().__setattr__(name, value)

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        self._freeze()

    def _freeze(self) -> None:
        for array in jax.tree.leaves([vars(self).get(name) for name in self._copies]):
            if isinstance(array, np.ndarray):
                array.setflags(write=False)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse, tags.input_tags.allow_nan = self._SPARSE, self._MISSING
        tags.input_tags.positive_only = self._COUNTS
        return tags

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit to `X`. `y` is ignored."""
        return self._keep(self._checked(X, ensure_min_samples=2), sample_weight=sample_weight)

    def _fit(self, *data: Any, **weights: Any) -> Any:
        raise NotImplementedError

    def _describe(self, model: Any, X: Any, sample_weight: Any) -> None:
        raise NotImplementedError

    def _checked(self, X: Any, *y: Any, **options: Any) -> Any:
        options |= {
            "accept_sparse": self._SPARSE and "csr",
            "ensure_all_finite": "allow-nan" if self._MISSING else True,
        }
        data = validate_data(self, X, *y, dtype=[np.float64, np.float32], **options)
        if self._COUNTS:
            check_non_negative(data[0] if y else data, type(self).__name__)
        return data

    def _keep(self, X: Any, *y: Any, sample_weight: Any) -> Self:
        sample_weight = weights(sample_weight, X.shape[0])
        with _precision(X.dtype), with_value(info.CONVERGENCE, ConvergenceWarning):
            # NumPy arrays, since JAX's would lose their float64 in a pickle.
            self.model_ = jax.device_get(self._fit(X, *y, sample_weight=sample_weight))
            self.n_iter_ = max(int(self.model_.info.steps), 1)
            for name in self.__dict__.pop("_copies", ()):
                self.__dict__.pop(name, None)
            before = set(vars(self))
            self._describe(self.model_, X, sample_weight)
        self._copies = tuple(sorted(name for name in vars(self).keys() - before - _FREE if name.endswith("_")))
        self._freeze()
        return self

    def _apply(self, method: str, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self._call(method, self._checked(X, reset=False))

    def _call(self, method: str, *arguments: Any) -> np.ndarray:
        check_is_fitted(self)
        with _precision(self.model_.info.cost.dtype):
            return np.array(getattr(self.model_, method)(*arguments))

    def _seed(self) -> int:
        return int(check_random_state(self.random_state).randint(2**31 - 1))


def _read(y: Any) -> Any:
    """A column as jaxml reads it. scikit-learn would fill in an Arrow category's nulls, and round large integers."""
    if frames.as_series(y) is None:
        return y
    y = frames.plain(y)
    if y.dtype.kind != "f":  # scikit-learn finds a NaN itself
        complete("y", y)
    return y


def _precision(dtype: np.dtype) -> contextlib.AbstractContextManager[Any]:
    return jax.enable_x64(bool(dtype == np.float64))


class Regressor(RegressorMixin, Estimator):
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:  # type: ignore[override]
        """Fit to `X` and one column `y`."""
        X, y = self._checked(X, _read(y), y_numeric=True)
        return self._keep(X, y, sample_weight=as_weights(weights(sample_weight, len(y)), len(y), np.dtype(np.float64)))

    def predict(self, X: Any) -> np.ndarray:
        return self._apply("predict", X)


class Classifier(ClassifierMixin, Estimator):
    """Its model is fitted to the indices of `classes_`."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:  # type: ignore[override]
        """Fit to `X` and the labels `y`."""
        X, y = self._checked(X, _read(y))
        check_classification_targets(y)
        self.classes_, index = np.unique(y, return_inverse=True)
        return self._keep(X, index, sample_weight=sample_weight)

    def predict(self, X: Any) -> np.ndarray:
        index = self._apply("predict", X)
        return self.classes_[index]

    def _class_weight(self) -> Any:
        """By index."""
        given, known = self.class_weight, self.classes_.tolist()
        if not isinstance(given, dict):
            return given
        if set(given) - set(known) and set(known) - set(given):  # a fold may lack a class, but a typo is an error
            raise ValueError(f"class_weight names {sorted(set(given) - set(known))}, not among the classes {known}.")
        return {place: given.get(label, 1) for place, label in enumerate(known)}


class Scoring(Classifier):
    def decision_function(self, X: Any) -> np.ndarray:
        """`[m]` scores of `classes_[1]` for two classes, else `[m, K]`."""
        z = self._apply("decision_function", X)
        return z[:, 1] - z[:, 0] if z.shape[1:] == (2,) else z


class Probabilistic(Classifier):
    def predict_proba(self, X: Any) -> np.ndarray:
        return self._apply("predict_proba", X)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        z = self._apply("decision_function", X)
        return scipy.special.log_softmax(np.column_stack([0 * z, z]) if z.ndim == 1 else z, axis=1)
