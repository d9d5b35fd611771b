import copy
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import sklearn.cluster
import sklearn.svm
from sklearn.datasets import load_wine
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import all_estimators
from sklearn.utils.estimator_checks import check_estimator

import jaxml.sklearn
import jaxml.sklearn as ours
from tests.support import assert_close, classification

FRAME, Y = load_wine(return_X_y=True, as_frame=True)
X = StandardScaler().fit_transform(FRAME)
NAMES = [pytest.param(name, marks=pytest.mark.xdist_group(f"sklearn-{name}")) for name in ours.__all__]
REPEATS = "check_sample_weight_equivalence_on_dense_data"
EXCEPTIONS = {"KMeans": [REPEATS], "LinearDiscriminantAnalysis": [REPEATS], "QuadraticDiscriminantAnalysis": [REPEATS]}


def theirs(name):
    return dict(all_estimators())[name]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.filterwarnings("ignore")
def test_check_estimator(name):
    results = check_estimator(getattr(ours, name)(), on_fail=None)
    failed = {result["check_name"]: result["exception"] for result in results if result["status"] == "failed"}
    assert len(results) > 40
    assert list(failed) == EXCEPTIONS.get(name, []), failed


def test_each_exception_is_in_the_docs():
    page = (Path(__file__).parents[1] / "docs" / "scikit-learn.md").read_text(encoding="utf-8")
    assert [name for name in EXCEPTIONS if not re.search(f"`{name}`.*`{REPEATS}`", page)] == []


@pytest.mark.parametrize(
    ("name", "settings", "exactly", "attribute"),
    [
        ("LogisticRegression", {"C": 0.3, "class_weight": "balanced"}, {"tol": 1e-12}, "coef_"),
        ("LogisticRegression", {"C": 0.3, "l1_ratio": 0.5}, {"tol": 1e-9, "solver": "saga", "max_iter": 9999}, "coef_"),
        ("Ridge", {"alpha": 30}, {}, "coef_"),
        ("ElasticNet", {"alpha": 0.1, "l1_ratio": 0.3}, {"tol": 1e-12}, "coef_"),
        ("Lasso", {"alpha": 0.1}, {"tol": 1e-12}, "coef_"),
        ("PoissonRegressor", {"alpha": 0.3}, {"tol": 1e-12}, "coef_"),
        ("TweedieRegressor", {"alpha": 0.3, "power": 1.5}, {"tol": 1e-12}, "coef_"),
        ("QuantileRegressor", {"alpha": 0.03, "quantile": 0.7}, {}, "coef_"),
        ("LinearDiscriminantAnalysis", {}, {"solver": "lsqr"}, "covariance_"),
        ("GaussianNB", {}, {}, "var_"),
        ("BernoulliNB", {"alpha": 2}, {}, "feature_log_prob_"),
        ("PCA", {"n_components": 0.8, "whiten": True}, {}, "explained_variance_"),
        ("KMeans", {"n_clusters": 3, "init": X[[0, 100, 170]]}, {"tol": 0}, "inertia_"),
    ],
)
def test_settings_mean_what_they_do_in_scikit_learn(name, settings, exactly, attribute):
    model, expected = getattr(ours, name)(**settings).fit(X, Y), theirs(name)(**settings, **exactly).fit(X, Y)
    assert_close(getattr(model, attribute), getattr(expected, attribute), 1e-5)
    method = "transform" if name == "PCA" else "predict"
    assert_close(getattr(model, method)(X), getattr(expected, method)(X), 1e-5)


def test_a_pipeline_in_a_grid_search():
    def search(last):
        grid = {"svc__C": [0.01, 10.0], "svc__gamma": ["scale", 1.0]}
        return GridSearchCV(make_pipeline(StandardScaler(), last), grid, cv=3).fit(FRAME, Y.map("abc".__getitem__))

    found, expected = search(ours.SVC()), search(theirs("SVC")())
    assert found.best_params_ == expected.best_params_
    assert found.best_score_ == pytest.approx(expected.best_score_)
    assert pickle.loads(pickle.dumps(found)).predict(FRAME).tolist() == expected.predict(FRAME).tolist()


def test_a_linear_svc_takes_sparse_rows():
    rows, y = scipy.sparse.csr_array(X * (X > 0)), Y == 1
    model, expected = ours.SVC(kernel="linear").fit(rows, y), theirs("SVC")(kernel="linear", tol=1e-9).fit(rows, y)
    assert_close(model.decision_function(rows), expected.decision_function(rows), 1e-5)
    with pytest.raises(TypeError, match="dense"):
        ours.SVC().fit(rows, y)


@pytest.mark.parametrize("copied", [lambda fitted: fitted, copy.deepcopy])
def test_a_change_that_no_prediction_would_follow_is_refused(copied):
    X, y = classification(60, 3)
    fitted = copied(jaxml.sklearn.LogisticRegression().fit(X, y))
    with pytest.raises(ValueError, match="read-only"):
        fitted.coef_[0, 0] = 0
    with pytest.raises(AttributeError, match=r"intercept_.*with_params"):
        fitted.intercept_ = np.zeros(1)
    assert not np.array_equal(fitted.coef_, fitted.fit(X, 1 - y).coef_)


def test_a_refit_keeps_no_attribute_of_another_kernel():
    fitted = jaxml.sklearn.SVC(kernel="linear").fit(*classification(60, 3))
    assert not hasattr(fitted.set_params(kernel="rbf").fit(*classification(60, 3)), "coef_")


def test_an_svc_balances_its_classes_by_count():
    X, y = classification(60, 3)
    ours, theirs = (
        kind(class_weight="balanced", gamma=0.3, tol=1e-5).fit(X, y, sample_weight=1 + 4.0 * y).decision_function(X)
        for kind in (jaxml.sklearn.SVC, sklearn.svm.SVC)
    )
    assert_close(ours, theirs, 1e-3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_kmeans_with_no_tolerance_stops_once_the_labels_do(dtype):
    X = classification(500, 3)[0].astype(dtype)
    ours, theirs = (
        kind(4, init=X[:4], n_init=1, tol=0).fit(X) for kind in (jaxml.sklearn.KMeans, sklearn.cluster.KMeans)
    )
    np.testing.assert_array_equal(ours.labels_, theirs.labels_)
    assert abs(ours.n_iter_ - theirs.n_iter_) <= 2 and jaxml.sklearn.KMeans(4, tol=0).fit(X).n_iter_ < 500
