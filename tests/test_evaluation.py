"""Groups, several metrics, out-of-fold results, calibration, importances, reports and sweeps."""

import functools

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn.metrics
import sklearn.svm
from sklearn import calibration, inspection, linear_model, model_selection
from sklearn import metrics as theirs
from sklearn.multiclass import OneVsRestClassifier
from sklearn.svm import SVC

import jaxml
from jaxml import features, gda, glm, kmeans, linear, logistic, metrics, mixture, naive_bayes, selection, softmax, svm
from jaxml.selection import _cross_validate
from tests.support import assert_close, classification

X, Y = classification(300, 4)
X3, Y3 = classification(300, 4, 3)
rng = np.random.default_rng(0)
VALUES, W = X @ [2, 0, -1, 0] + rng.normal(size=300), np.arange(300) % 3 + 0.5
FOLDS = list(model_selection.KFold(3).split(X))


def test_mae_and_brier():
    p, P = np.asarray(logistic.fit(X, Y).predict_proba(X)), np.asarray(softmax.fit(X3, Y3).predict_proba(X3))
    pairs = [("mae", VALUES, X[:, 0]), ("brier", Y, p), ("brier", Y, p[:, 1]), ("brier", Y3, P)]
    for name, truth, predicted in pairs:
        reference = theirs.mean_absolute_error if name == "mae" else theirs.brier_score_loss
        for metric in getattr(metrics, name), jax.jit(getattr(metrics, name)):
            assert_close(metric(truth, predicted, sample_weight=W), reference(truth, predicted, sample_weight=W), 1e-5)
    with pytest.raises(ValueError, match="must hold probabilities"):
        metrics.brier(Y, X[:, 0])


def test_a_report_is_a_table_in_which_text_stays_text():
    names = np.array(["<b>$a$</b>", "b\n", "c"])
    truth, predicted = names[Y3], names[np.asarray(softmax.fit(X3, Y3).predict(X3))]
    report = metrics.report(truth, predicted, sample_weight=W)
    expected = theirs.precision_recall_fscore_support(truth, predicted, sample_weight=W)
    assert_close((report.precision, report.recall, report.f1, report.support), expected, 1e-6)
    assert pl.DataFrame(report.to_dict())["class"].to_list() == names.tolist()
    assert len(str(report).splitlines()) == 6 and f"{report.f1[2]:.3f}" in repr(report)
    assert "&lt;b&gt;" in report._repr_html_() and "<b>" not in report._repr_html_()
    with pytest.warns(UserWarning, match="precision is undefined for 2, which is never predicted"):
        assert metrics.report(Y3, Y3 % 2).precision[2] == 0


@pytest.mark.parametrize("is_mapped", [False, True])
def test_several_metrics_are_each_what_it_gives_alone(is_mapped, monkeypatch):
    def margin(model, X, y, w):
        return np.average(np.asarray(model.decision_function(X)) * (2 * y - 1), weights=w)

    search = functools.partial(selection.cross_validate, logistic.fit, X, Y, grid={"l2": [1e3, 1.0]}, folds=FOLDS)
    each = {name: search(metric=metric) for name, metric in {"brier": "brier", "margin": margin, "f1": "f1"}.items()}
    monkeypatch.setattr(_cross_validate, "_is_worth_mapping", lambda *given: is_mapped)
    result = search(metric=["brier", margin, metrics.f1])
    assert (result.metric, result.best, list(result.all_scores)) == ("brier", {"l2": 1.0}, list(each))
    assert_close(result.all_scores, {name: alone.scores for name, alone in each.items()}, 1e-4)
    assert list(result.to_dict()) == ["l2", "fold", "brier", "margin", "f1", "converged"]
    assert str(result).splitlines()[2].startswith("best") and "<table>" in result._repr_html_()


def test_groups_stay_within_a_fold_and_classes_stay_balanced():
    groups, tests = np.char.add("patient ", np.minimum(rng.integers(0, 60, 300), 50).astype(str)), []

    def record(model, X, y, w):
        tests.append(np.flatnonzero(w))
        return 0

    selection.cross_validate(logistic.fit, X, Y, groups=pl.Series(groups), metric=record)
    assert sorted(np.concatenate(tests)) == list(range(300))
    assert sum(len(set(groups[test])) for test in tests) == len(set(groups))
    assert all(abs(len(test) - 60) <= 5 and abs(Y[test].mean() - Y.mean()) < 0.06 for test in tests)
    faults = [
        ({"groups": Y}, "only 2 groups"),
        ({"groups": groups[1:]}, "300 rows but groups has 299"),
        ({"groups": groups, "folds": FOLDS}, "one group in both"),
        ({"metric": ["f1", "f1"]}, "no two of one name"),
    ]
    for options, message in faults:
        with pytest.raises(ValueError, match=message):
            selection.cross_validate(logistic.fit, X, Y, **options)


def test_soft_labels_are_scored_as_they_are():
    P = (np.eye(3)[Y3] + 0.2) / 1.6
    result = selection.cross_validate(softmax.fit, X3, P, folds=FOLDS[:1], metric=["log_loss", "accuracy"])
    train, test = FOLDS[0]
    assert_close(result.scores[0], softmax.cost(softmax.fit(X3[train], P[train]).params, X3[test], P[test]), 1e-4)


def test_cross_predict_matches_scikit_learn():
    names, reference = np.array(["no", "yes"])[Y], linear_model.LogisticRegression(tol=1e-10)
    for method in "predict_proba", "decision_function":
        expected = model_selection.cross_val_predict(reference, np.float64(X), names, cv=FOLDS, method=method)
        assert_close(selection.cross_predict(logistic.fit, X, names, folds=FOLDS, method=method), expected, 1e-4)
    labels = selection.cross_predict(logistic.fit, X, names, folds=FOLDS)
    np.testing.assert_array_equal(labels, np.where(expected > 0, "yes", "no"))
    with pytest.raises(ValueError, match="exactly one fold, and row 200"):
        selection.cross_predict(logistic.fit, X, Y, folds=FOLDS[:2])

    offset, w = X[:, 0], np.arange(300) > 0
    fit = jaxml.chain(features.standardize, functools.partial(glm.fit, family="poisson", offset=offset))
    found = selection.cross_predict(fit, X, Y, folds=FOLDS, sample_weight=w)
    assert_close(found[1:100], fit(X, Y, sample_weight=np.arange(300) >= 100).predict(X, offset)[1:100], 1e-4)
    assert_close(found[0], fit(X, Y, sample_weight=w).predict(X, offset)[0], 1e-4)


@pytest.mark.parametrize("method", ["sigmoid", "isotonic"])
@pytest.mark.parametrize(("X", "Y"), [(X, Y), (X3 + np.float32(np.eye(3, 4)[Y3]), Y3)], ids=["two", "three"])
def test_calibration_matches_scikit_learn(method, X, Y):
    reference = calibration.CalibratedClassifierCV(
        OneVsRestClassifier(SVC(kernel="linear", tol=1e-6)), method=method, cv=FOLDS, ensemble=False
    )
    model = selection.calibrate(svm.fit, X, Y, method=method, folds=FOLDS, tol=1e-6)
    errors = np.abs(np.asarray(model.predict_proba(X)) - reference.fit(np.float64(X), Y).predict_proba(np.float64(X)))
    assert np.quantile(errors, 0.98) < 2e-3


@pytest.mark.parametrize("method", ["sigmoid", "isotonic"])
@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("fit", [naive_bayes.fit, gda.fit, functools.partial(svm.fit, kernel="rbf")])
def test_calibrated_probabilities_keep_the_order_of_the_classes(fit, classes, method, tmp_path):
    A, y = classification(1200, 3, classes)
    A, names = np.tile(A, 6) + np.float32(rng.normal(size=(1200, 18)) / 9), np.array(list("abcd"))[y]
    jaxml.save(
        tmp_path / "model",
        selection.calibrate(jaxml.chain(features.standardize, fit), A[:700], names[:700], method=method, folds=3),
    )
    model, A, y = jaxml.load(tmp_path / "model"), A[700:], y[700:]
    p, z = np.asarray(model.predict_proba(A)), np.asarray(model.model.decision_function(A))
    assert_close(p.sum(axis=1), np.ones(500), 1e-5)
    np.testing.assert_array_equal(model.predict(A), model.classes[p.argmax(axis=1)])
    if classes == 2:
        assert (np.diff(p[np.argsort(z if z.ndim == 1 else z[:, 1] - z[:, 0]), 1]) > -1e-6).all()
    assert np.mean(p.argmax(axis=1) == y) > np.mean(model.model.predict(A) == model.classes[y]) - 0.04
    assert abs(p.max(axis=1).mean() - np.mean(p.argmax(axis=1) == y)) < 0.07
    assert_close(jax.jit(model.predict_proba)(A.reshape(5, 100, 18))[0], p[:100], 1e-3)


def test_a_rare_class_or_a_wild_score_does_not_flatten_the_curve():
    with pytest.raises(ValueError, match="no rows of the class 7 to train on"):
        selection.calibrate(svm.fit, X, np.append(7, Y[1:]))
    wild = np.vstack([X[:-1], 20 * X[Y[-1] != Y].mean(axis=0)])
    found, expected = (selection.calibrate(naive_bayes.fit, A, Y).predict_proba(X) for A in (wild, X))
    assert metrics.log_loss(Y, found) < metrics.log_loss(Y, expected) + 0.15


def test_scores_with_no_signal_give_the_prior_and_a_calibration_can_be_scored():
    y = rng.random(300) < 0.2
    p = np.asarray(selection.calibrate(svm.fit, X, y, kernel="rbf", C=100).predict_proba(X))[:, 1]
    assert np.abs(p - y.mean()).mean() < 0.05
    fit = jaxml.chain(features.standardize, functools.partial(selection.calibrate, svm.fit, folds=2))
    result = selection.cross_validate(fit, X, np.array(["no", "yes"])[Y], folds=2, metric=["log_loss", "roc_auc", "f1"])
    assert result.scores.max() < np.log(2)
    with pytest.raises(TypeError, match="for a classifier"):
        selection.calibrate(linear.fit, X, VALUES)


@pytest.mark.parametrize(("metric", "scoring"), [(None, "r2"), ("mae", "neg_mean_absolute_error")])
def test_importances_match_scikit_learn(metric, scoring):
    reference = linear_model.LinearRegression().fit(X, VALUES)
    expected = inspection.permutation_importance(reference, X, VALUES, scoring=scoring, n_repeats=60, random_state=0)
    found = selection.permutation_importance(linear.fit(X, VALUES), X, VALUES, metric=metric, repeats=60)
    assert_close(found.mean, expected.importances_mean, 0.03)
    assert_close(found.std, expected.importances_std, 0.3)


@pytest.mark.parametrize("form", [lambda table: pd.DataFrame(table, index=np.arange(300)[::-1]), pl.DataFrame])
def test_importances_are_of_the_raw_columns(form):
    table = {"noise": X[:, 0], "<town>": np.where(Y, "north", "south")}
    model = jaxml.chain(features.encode, logistic.fit)(form(table), Y)
    found = selection.permutation_importance(model, form({"id": np.arange(300)} | table), Y)
    assert found.names == ("noise", "<town>") and found.mean[0] == 0 and 0.4 < found.mean[1] < 0.6
    assert str(found).splitlines()[1].startswith("<town>") and "&lt;town&gt;" in found._repr_html_()


BLOBS = pd.DataFrame(
    np.float32((rng.normal(size=(300, 3)) + 7 * np.eye(3)[np.arange(300) % 3]) * [1, 10, 1000]), columns=list("abc")
)


def test_a_sweep_of_mixtures():
    result = mixture.sweep(BLOBS, [4, 1, 2, 3], sample_weight=W, criterion="aic", covariance="diag")
    assert result.ks.tolist() == [1, 2, 3, 4] and result.best_model is result.models[result.best - 1]
    expected = [
        mixture.fit(BLOBS, k, covariance="diag", sample_weight=W).aic(BLOBS, sample_weight=W) for k in result.ks
    ]
    assert_close(result.scores, np.array(expected), 1e-6)
    assert result.best_model.feature_names == ("a", "b", "c") and "The best k is" in str(result)
    with pytest.warns(UserWarning, match="no spread in X column 'year'"):
        mixture.sweep(BLOBS.assign(year=2007 + np.arange(300) % 3), [1, 3])
    with pytest.raises(ValueError, match="criterion must be"):
        mixture.sweep(BLOBS, [1, 2], criterion="silhouette")


@pytest.mark.parametrize("sweep", [kmeans.sweep, mixture.sweep])
def test_a_sweep_may_end_a_chain(sweep, tmp_path):
    fit = jaxml.chain(features.standardize, sweep)
    jaxml.save(tmp_path / "sweep", fit(BLOBS, range(2, 5)))
    result = jaxml.load(tmp_path / "sweep")
    jaxml.save(tmp_path / "best", result.best_model)
    assert result.best == 3 and result.info.converged and result.scores.shape == (3,)
    for model in result, jaxml.load(tmp_path / "best"), result.models[1]:
        assert metrics.adjusted_rand(np.arange(300) % 3, model.predict(BLOBS[["c", "b", "a"]])) == 1


@pytest.mark.parametrize("seed", range(4))
def test_calibration_keeps_the_ranking_of_scores_that_are_closer_than_the_folds_intercepts(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(41, 2))
    y, options = X[:, 0] + 0.6 * rng.normal(size=41) > 0, {"kernel": "rbf", "C": 0.01}
    p = np.asarray(selection.calibrate(svm.fit, X, y, **options).predict_proba(X)[:, 1])
    expected = sklearn.metrics.roc_auc_score(y, sklearn.svm.SVC(**options).fit(X, y).decision_function(X))
    assert sklearn.metrics.roc_auc_score(y, p) == pytest.approx(expected, abs=0.01) and np.ptp(p) > 0.3


def test_a_flat_curve_is_told():
    with pytest.warns(UserWarning, match="every row gets the same probability"):
        selection.calibrate(logistic.fit, np.arange(40.0)[:, None], np.arange(40) % 4 // 2, folds=40)
