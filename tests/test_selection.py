import functools

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn import linear_model, model_selection
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxml
from jaxml import cofi, features, gaussian, gda, kmeans, linear, logistic, metrics, selection, softmax, svm
from jaxml._core.backend import platform
from tests.cases import CASES
from tests.support import assert_close, classification

X, Y = classification(90, 4)
LABELS = np.array(["no", "yes"])[Y]
VALUES = X @ np.float32([1, 2, 0, -1]) + np.random.default_rng(0).standard_normal(90, np.float32)
FOLDS = list(model_selection.StratifiedKFold(3).split(X, Y))
PENALTIES = [0.1, 10.0, 300.0]


@pytest.fixture
def mapped(monkeypatch):
    """Call it, and a search of any size runs under `vmap`."""
    return lambda: monkeypatch.setattr(selection._cross_validate, "_is_worth_mapping", lambda *given: True)


def searched(estimator, grid, X, y, scoring):
    search = model_selection.GridSearchCV(estimator, grid, scoring=scoring, cv=FOLDS).fit(X, y)
    return np.transpose([search.cv_results_[f"split{i}_test_score"] for i in range(3)]), search.best_index_


@pytest.mark.parametrize(
    ("metric", "theirs", "classes"),
    [
        (None, "accuracy", 2),
        ("log_loss", "neg_log_loss", 2),
        ("roc_auc", "roc_auc", 2),
        ("f1", "f1_macro", 3),
        ("roc_auc", "roc_auc_ovr", 3),
    ],
)
def test_scores_equal_those_of_a_grid_search(metric, theirs, classes):
    X, y = classification(90, 4, classes)
    y, fit = np.array(["a", "b", "c"])[y], logistic.fit if classes == 2 else softmax.fit
    estimator = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-10)
    scores, best = searched(estimator, {"C": 1 / np.array(PENALTIES)}, X.astype(float), y, theirs)
    result = selection.cross_validate(fit, X, y, grid={"l2": PENALTIES}, folds=FOLDS, metric=metric)
    assert_close(result.scores, np.abs(scores), 1e-3)
    assert result.best == {"l2": PENALTIES[best]}
    assert result.converged.all()
    assert_close(result.model.params, fit(X, y, **result.best).params, 0)


def test_nothing_leaks_through_a_chain():
    table = np.where(np.random.default_rng(0).random(X.shape) < 0.2, np.nan, X + 5 * (np.arange(90) < 30)[:, None])
    pipeline = make_pipeline(SimpleImputer(strategy="median"), StandardScaler(), linear_model.Ridge())
    scores, _ = searched(pipeline, {"ridge__alpha": PENALTIES}, table, VALUES, "r2")
    fit = jaxml.chain(features.encode, features.standardize, linear.fit)
    result = selection.cross_validate(fit, pd.DataFrame(table), VALUES, grid={"l2": PENALTIES}, folds=FOLDS)
    assert_close(result.scores, scores, 1e-4)


@pytest.mark.cpu
def test_a_grid_of_looped_and_mapped_settings_keeps_its_order_in_any_chunks(monkeypatch, mapped):
    grid = {"shrinkage": [0.0, 0.3, 0.9], "covariance": ["diag", "full"]}
    options = {"grid": grid, "folds": FOLDS, "metric": "log_loss"}
    whole = selection.cross_validate(gda.fit, X, LABELS, **options)
    assert whole.scores.shape == (3, 2, 3)
    train, test = FOLDS[2]
    model = gda.fit(X[train], Y[train], shrinkage=0.3, covariance="full")
    assert_close(whole.scores[1, 1, 2], metrics.log_loss(Y[test], model.predict_proba(X[test])), 1e-4)

    lanes = []

    def fit(X, y, sample_weight, **settings):
        lanes.append(1)
        return gda.fit(X, y, sample_weight=sample_weight, **settings)

    mapped()
    monkeypatch.setattr(platform, "CPU", platform.CPU._replace(lanes=1))
    assert_close(selection.cross_validate(fit, X, LABELS, **options).scores, whole.scores, 1e-4)
    assert len(lanes) > whole.scores.size


def test_counted_folds_are_stratified_shuffled_and_skip_rows_of_weight_zero():
    w, tests = np.where(np.arange(90) < 6, 0, 1 + np.arange(90) % 2), []

    def metric(model, X, y, sample_weight):
        tests.append(np.asarray(sample_weight))
        return -metrics.log_loss(y, model.predict_proba(np.nan_to_num(X)), sample_weight=sample_weight)

    gappy = np.where(w[:, None] > 0, X, np.nan)
    result = selection.cross_validate(logistic.fit, gappy, LABELS, folds=3, metric=metric, sample_weight=w)
    assert np.sum(tests, axis=0).tolist() == w.tolist()
    assert np.ptp([np.count_nonzero(test * Y) for test in tests]) <= 1
    named = functools.partial(selection.cross_validate, logistic.fit, gappy, LABELS, folds=3, metric="log_loss")
    assert_close(named(sample_weight=w).scores, -result.scores, 1e-5)
    assert not np.allclose(named(sample_weight=w, key=1).scores, -result.scores)


def test_splitters_whose_folds_leave_rows_out():
    folds = list(model_selection.TimeSeriesSplit(3).split(X))
    expected = model_selection.cross_val_score(linear_model.LinearRegression(), X, VALUES, cv=folds)
    assert_close(selection.cross_validate(linear.fit, X, VALUES, folds=iter(folds)).scores, expected, 1e-4)


def test_sparse_rows_and_kernels():
    train, test = FOLDS[0]
    result = selection.cross_validate(svm.fit, X, Y, grid={"gamma": [0.1, 1]}, folds=FOLDS, kernel="rbf")
    model = svm.fit(X[train], Y[train], kernel="rbf", gamma=0.1)
    assert result.scores[0, 0] == pytest.approx(np.mean(model.predict(X[test]) == Y[test]))
    dense, sparse = (
        selection.cross_validate(linear.fit, rows, VALUES, folds=FOLDS) for rows in (X, scipy.sparse.csr_array(X))
    )
    assert_close(sparse.scores, dense.scores, 1e-4)


def test_fits_without_labels():
    train, test = FOLDS[0]
    result = selection.cross_validate(gaussian.fit, X, grid={"shrinkage": [0, 0.5]}, folds=FOLDS)
    assert_close(result.scores[0, 0], gaussian.fit(X[train]).log_prob(X[test]).mean(), 1e-4)
    blobs = X + 20 * np.eye(4)[np.arange(90) % 3]
    options = {"grid": {"k": [2, 3]}, "restarts": 1, "refine": False, "folds": FOLDS}
    assert selection.cross_validate(kmeans.fit, blobs, metric="silhouette", **options).best == {"k": 3}
    assert (
        selection.cross_validate(kmeans.fit, blobs, np.arange(90) % 3, metric="adjusted_rand", **options).scores[1] == 1
    ).all()


def test_ratings():
    case = next(case for case in CASES if case.module is cofi)
    (ratings,), test = case.data(case.X, case.y), np.arange(60) % 5 == 0
    result = selection.cross_validate(cofi.fit, ratings, grid={"l2": [1.0, 100.0]}, folds=[(~test, test)], rank=2)
    model = cofi.fit(ratings, 2, l2=1.0, sample_weight=~test)
    assert_close(result.scores[0, 0], metrics.rmse(case.X[test, 0], model.predict(*case.y[test].T)), 1e-2)


def test_fits_that_fail_are_reported_once():
    with pytest.warns(jaxml.ConvergenceWarning) as caught:
        result = selection.cross_validate(logistic.fit, X, Y, grid={"l2": PENALTIES}, folds=FOLDS, max_steps=0)
    assert "9 of 9 fits" in str(caught[0].message)
    assert not result.converged.any()


def test_bad_input_names_its_cause():
    faults = [
        ({"grid": {"l2": [1.0, -1.0, 2.0]}}, ValueError, "l2 must be"),
        ({"grid": {"l2": 1.0}}, TypeError, "list of values"),
        ({"grid": {"l2": []}}, ValueError, "empty"),
        ({"grid": {"C": [1.0]}}, TypeError, "'C'"),
        ({"folds": 91}, ValueError, "fewer folds"),
        ({"folds": model_selection.KFold()}, TypeError, r"splitter\.split"),
        ({"folds": [([0, 1, 2], [2, 3])]}, ValueError, "row 2 in both"),
        ({"folds": [([0, 1], [90])]}, ValueError, "out of range"),
        ({"metric": "rmse"}, ValueError, "does not suit"),
        ({"metric": "auc"}, ValueError, "roc_auc"),
        ({"X": np.where(np.arange(90)[:, None] == 7, np.nan, X)}, ValueError, "row 7"),
        ({"fit": lambda X, y, **rest: logistic.fit(X, y, l2=rest["l2"]), "grid": {"l2": [1, 2]}}, TypeError, "not use"),
        ({"fit": jaxml.chain(lambda X, **rest: jaxml.pca.fit(X, 2), logistic.fit)}, TypeError, "Step 0.*not use"),
        ({"fit": linear.fit, "folds": [(range(1, 90), [0])]}, ValueError, "r2 is NaN in fold 0"),
        ({"fit": jaxml.anomaly.fit, "y": 2 * Y - 1, "metric": metrics.roc_auc}, ValueError, "-1.*not among"),
        ({"fit": gaussian.fit, "y": 2}, TypeError, "k=2"),
        ({"fit": lambda X, y: logistic.fit(X, y)}, TypeError, "must take sample_weight"),
    ]
    for options, error, message in faults:
        with pytest.raises(error, match=message):
            selection.cross_validate(**{"fit": logistic.fit, "X": X, "y": Y, "folds": FOLDS} | options)


def test_bootstrap_spreads_as_the_sandwich_says():
    models = selection.bootstrap(linear.fit, X, VALUES, resamples=2000)
    summary = linear.fit(X, VALUES).summary(X, VALUES, robust=True)
    assert models.batch_shape == (2000,)
    np.testing.assert_allclose(np.std(models.coef, axis=0), summary.std_error[1:], rtol=0.12)


def test_bootstrap_depends_on_its_key_and_not_on_its_chunks(monkeypatch):
    whole = selection.bootstrap(gaussian.fit, X, resamples=7)
    assert not np.allclose(selection.bootstrap(gaussian.fit, X, resamples=7, key=1).mean, whole.mean)
    assert_close(jax.jit(lambda X: selection.bootstrap(gaussian.fit, X, resamples=7).mean)(X), whole.mean, 1e-5)
    monkeypatch.setattr(platform, "CPU", platform.CPU._replace(lanes=70_000))
    assert_close(selection.bootstrap(gaussian.fit, X, resamples=7).params, whole.params, 1e-5)


def test_bootstrap_names_a_level_that_some_resamples_lack():
    table = pd.DataFrame({"g": ["a"] * 2 + ["b", "c"] * 44})
    with pytest.warns(UserWarning, match="no row with 'g=a'"):
        selection.bootstrap(
            jaxml.chain(functools.partial(features.encode, drop_first=True), linear.fit), table, Y, resamples=50
        )


def test_bootstrap_draws_weights_as_repeats():
    x, w = np.float32([[0], [1], [np.nan]]), [300, 100, 0]
    means = selection.bootstrap(gaussian.fit, x, resamples=1000, sample_weight=w).mean
    assert (means.mean(), means.std()) == pytest.approx((0.25, np.sqrt(0.25 * 0.75 / 400)), rel=0.08)
    with pytest.raises(ValueError, match="fewer resamples"):
        selection.bootstrap(gaussian.fit, X, resamples=10**12)


def test_a_fit_may_add_rows_of_its_own():
    X, y = classification(80, 3)

    def with_prior(X, y, sample_weight):
        rows, labels = np.vstack([X, np.zeros((2, 3))]), np.append(y, [0, 1])
        return logistic.fit(rows, labels, sample_weight=np.append(sample_weight, [1, 1]))

    plain = selection.cross_validate(logistic.fit, X, y, metric="log_loss", sample_weight=np.ones(80))
    result = selection.cross_validate(with_prior, X, y, metric="log_loss", sample_weight=np.ones(80))
    assert_close(result.scores, plain.scores, 0.05)


@pytest.mark.parametrize(
    "metric", ["log_loss", "roc_auc", "f1", lambda model, X, y, w: w @ model.decision_function(X)[:, 0]]
)
def test_a_search_under_vmap_gives_the_scores_of_a_loop(metric, mapped):
    fit, options = jaxml.chain(features.standardize, gda.fit), {"grid": {"shrinkage": [0.0, 0.9]}, "metric": metric}
    looped = selection.cross_validate(fit, X, LABELS, **options)
    mapped()
    result = selection.cross_validate(fit, X, LABELS, **options)
    assert_close(result.scores, looped.scores, 1e-4)
    assert result.best == looped.best


@pytest.mark.parametrize("settings", [1, 60], ids=["in turn", "mapped"])
def test_undefined_scores_are_reported_once(settings):
    X, y = np.random.default_rng(0).normal(size=(40, 2)), np.arange(40) < 3
    search = functools.partial(selection.cross_validate, logistic.fit, X, y, grid={"l2": 1e3 + np.arange(settings)})
    with pytest.warns(
        UserWarning, match=rf"{2 * settings} of {5 * settings} scores of recall.*not in y_true"
    ) as caught:
        search(metric="recall")
    assert len(caught) == 1


def test_a_setting_whose_score_is_nan_is_reported():
    def metric(model, X, y, sample_weight):
        return np.nan if model.coef[0] < 0.5 else 1.0

    with pytest.warns(UserWarning, match="2 of 4 scores of metric.*NaN"):
        x = np.arange(8.0)
        assert selection.cross_validate(linear.fit, x[:, None], x, grid={"l2": [1e6, 0]}, folds=2, metric=metric).best


def test_a_bootstrap_of_a_chain_that_asks_for_a_number_of_steps_is_quiet():
    rows = np.random.default_rng(0).normal(size=(40, 2))
    fit = jaxml.chain(features.standardize, functools.partial(logistic.fit, tol=0, max_steps=2))
    assert selection.bootstrap(fit, rows, rows[:, 0] > 0, resamples=3).info.steps.tolist() == [2, 2, 2]
