import io

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from sklearn.calibration import calibration_curve
from sklearn.metrics import confusion_matrix, precision_recall_curve, roc_curve

import jaxml
from jaxml import anomaly, features, gda, kmeans, linear, logistic, pca, plot, selection
from tests.support import assert_close, classification

X, Y = classification(80, 2)
FRAME = pd.DataFrame(X, columns=["$ spent, $ \\left", "_hidden"])


@pytest.fixture
def ax():
    """Drawing it shows that no text of the user's was taken for a formula."""
    figure = Figure()
    yield figure.subplots()
    figure.savefig(io.BytesIO(), dpi=20)


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_cost_history_ends_at_the_last_step(ax):
    model = logistic.fit(X, Y, history=True)
    (line,) = plot.cost_history(model, ax=ax).lines
    assert (line.get_xdata()[-1], line.get_ydata()[-1]) == (model.info.steps, model.info.cost)
    with pytest.raises(ValueError, match="history=True"):
        plot.cost_history(logistic.fit(X, Y))


def test_decision_boundary_lies_where_the_classes_tie(ax):
    labels = np.array(["$a^$", "_b"])[Y]
    model = gda.fit(FRAME, labels, covariance="full")
    assert plot.decision_boundary(model, FRAME.iloc[:, ::-1], labels, ax=ax) is ax
    border = ax.collections[1].get_paths()[0].vertices
    assert_close(model.predict_proba(border), np.full((len(border), 2), 0.5), 1e-2)
    assert_close(ax.collections[-1].get_offsets(), X[Y == 1], 0)
    assert (legend(ax), ax.get_xlabel()) == (["$a^$", "_b"], FRAME.columns[0])
    wide = np.tile(X, 2)
    with pytest.raises(ValueError, match="two columns"):
        plot.decision_boundary(gda.fit(wide, Y), wide)


def test_clusters_and_the_sweep(ax):
    result = kmeans.sweep(FRAME, [2, 3, 4])
    model = result.models[1]
    assert_close(plot.clusters(model, FRAME, ax=ax).collections[-1].get_offsets(), model.centroids, 1e-2)
    costs, best = plot.sweep(result, ax=Figure().subplots()).lines
    assert_close(costs.get_ydata(), result.costs, 0)
    assert best.get_xdata()[0] == result.best


def test_clusters_of_a_chain_are_shown_after_its_transforms(ax):
    table = FRAME.assign(kind=np.array(["a", "b"])[Y])
    model = jaxml.chain(features.encode, kmeans.fit)(table, 2)
    rows = model.steps[0].transform(table)
    assert_close(
        plot.clusters(model, table, ax=ax).collections[0].get_offsets(), pca.fit(rows, 2).transform(rows), 1e-4
    )


def test_explained_variance_adds_up(ax):
    variances = np.linalg.eigvalsh(np.cov(X.T))
    (total,) = plot.explained_variance(pca.fit(X), ax=ax).lines
    assert total.get_ydata() == pytest.approx([variances[1] / variances.sum(), 1], rel=1e-5)
    with pytest.raises(TypeError, match="of a PCA"):
        plot.explained_variance(gda.fit(X, Y))


def test_density_rings_the_flagged_rows(ax):
    model = anomaly.fit(FRAME, false_alarm_rate=0.05)
    plot.density(model, FRAME, ax=ax)
    assert_close(ax.collections[-1].get_offsets(), X[np.asarray(model.predict(X)) == 1], 0)
    assert legend(ax) == ["rows", "flagged: 4"]


def test_precision_and_recall_are_those_of_scikit_learn(ax):
    scores, w = X[:, 0].round(1), 1 + np.arange(80) % 3
    (line,) = plot.precision_recall(Y, scores, sample_weight=w, label="_$x^$", ax=ax).lines
    precision, recall, _ = precision_recall_curve(Y, scores, sample_weight=w)
    assert_close(line.get_xydata()[1:], np.column_stack([recall, precision])[-2::-1], 1e-9)
    assert legend(ax)[0].startswith("_$x^$: average precision")


def test_validation_curve_holds_the_other_settings_at_their_best(ax):
    grid = {"fit_intercept": [False, True], "l2": [100.0, 0.0, 1.0]}
    result = selection.cross_validate(linear.fit, X, Y + 5, grid=grid, folds=2)
    curve, _ = plot.validation_curve(result, "l2", ax=ax).lines
    assert_close(curve.get_ydata(), result.scores[1].mean(axis=1)[[1, 2, 0]], 0)
    ticks = plot.validation_curve(result, ax=Figure().subplots()).get_xticklabels()
    assert [tick.get_text() for tick in ticks] == ["False", "True"]


def test_clusters_can_be_matched_to_their_colours():
    rows = np.random.default_rng(0).normal(size=(90, 4)) + 9 * np.eye(4)[np.arange(90) % 3]
    result = jaxml.chain(features.standardize, kmeans.sweep)(rows, [2, 3])
    ax, labels = plot.clusters(result, rows, ax=Figure().subplots()), np.asarray(result.predict(rows))
    assert legend(ax) == [f"{k}: 30 rows" for k in range(3)] and [text.get_text() for text in ax.texts] == list("012")
    keys = np.array([handle.get_color() for handle in ax.get_legend().legend_handles])
    assert_close(ax.collections[0].get_facecolors(), keys[labels], 0)
    share = pca.fit((rows - rows.mean(axis=0)) / rows.std(axis=0)).explained_ratio[1]
    assert ax.get_ylabel() == f"second principal axis, {share:.1%} of the variance"
    assert plot.sweep(result, ax=Figure().subplots()).get_xlabel() == "k"

    texts = ["cat dog pet", "dog pet vet", "tax law fee", "law fee due"]
    model = jaxml.chain(features.tfidf, kmeans.fit)(texts, 2)
    assert legend(plot.clusters(model, texts, ax=Figure().subplots())) == ["0: 2 rows", "1: 2 rows"]


def test_roc_calibration_and_confusion_match_scikit_learn():
    names = np.array(["$a^$", "_b"])[Y]
    model = logistic.fit(X, names)
    p, predicted = np.asarray(model.predict_proba(X), float), model.predict(X)
    roc = plot.roc(names, p, label="$x^$", ax=Figure().subplots())
    assert_close(tuple(roc.lines[0].get_data()), roc_curve(Y, p[:, 1], drop_intermediate=False)[:2], 1e-6)
    curve = plot.calibration(names, p, bins=4, ax=Figure().subplots())
    expected = calibration_curve(Y, p[:, 1], n_bins=4, strategy="uniform")
    assert_close(tuple(curve.lines[0].get_data()), expected[::-1], 1e-6)
    table = plot.confusion(names, predicted, ax=Figure().subplots())
    assert [int(text.get_text()) for text in table.texts] == confusion_matrix(names, predicted).ravel().tolist()
    for ax in roc, curve, table:
        ax.figure.savefig(io.BytesIO())


def test_coefficients_of_a_summary_and_of_importances():
    frame = pd.DataFrame(X, columns=["$a^$", "b"])
    model = logistic.fit(frame, Y)
    table, found = model.summary(frame, Y), selection.permutation_importance(model, frame, Y)
    ax = plot.coefficients(table, ax=Figure().subplots())
    assert [label.get_text() for label in ax.get_yticklabels()] == ["$a^$", "b"]
    assert_close(np.array(ax.collections[0].get_segments())[:, :, 0], np.c_[table.lower, table.upper][1:], 1e-9)
    ax.figure.savefig(io.BytesIO())
    assert_close(plot.coefficients(found, ax=Figure().subplots()).lines[-1].get_xdata(), np.sort(found.mean)[::-1], 0)
