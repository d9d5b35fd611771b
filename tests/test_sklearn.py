import pickle
import re
from pathlib import Path

import pytest
import scipy.sparse
from sklearn.datasets import load_wine
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import all_estimators
from sklearn.utils.estimator_checks import check_estimator

import jaxml.sklearn as ours
from tests.support import assert_close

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
