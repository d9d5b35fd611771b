"""Many penalties: in turn by `selection.path`, or as the lanes of a `vmap`."""

import jax
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, lasso_path

from benchmarks import datasets, objectives
from jaxml import ConvergenceWarning, Status, chain, features, glm, linear, logistic, selection, softmax, svm
from tests.support import assert_close, classification, excess_cost

PENALTIES = np.float32([30, 0.01, 1000, 1, 30])


@pytest.mark.parametrize(("m", "strength", "fit_intercept"), [(60, 20, True), (6000, 1.5, True), (6000, 4, False)])
def test_a_logistic_path_reaches_each_optimum(m, strength, fit_intercept, compilations):
    (X, y), w = classification(m, 7, strength=strength), np.arange(m) % 3
    X = X * np.float32(np.logspace(-1, 3, 7)) + 50 * fit_intercept
    X[:, 0] *= np.arange(m) % 500 == 1  # a column that a sample of the rows may miss
    path = selection.path(logistic.fit, X, y, grid={"l2": PENALTIES}, sample_weight=w, fit_intercept=fit_intercept)
    assert path.info.converged.all() and not compilations
    for l2, model in zip(PENALTIES, path, strict=True):
        assert excess_cost(model, X, y, l2, w, fit_intercept=fit_intercept) < 1e-6
        assert model.info.cost == pytest.approx(objectives.linear(*model.params, X, y, l2, w), rel=1e-5)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["in turn", "lanes"])
def test_a_lasso_path_is_that_of_coordinate_descent(wrap):
    data = datasets.sparse_signal(80, 700)
    X, y, l1 = data["X"], data["y"], np.geomspace(200, 4, 12)
    path = wrap(lambda l1: selection.path(linear.fit, X, y, grid={"l1": l1}, fit_intercept=False))(l1)
    coefs = lasso_path(X.astype(float), y.astype(float), alphas=l1 / 80, tol=1e-12, max_iter=10**6)[1].T
    assert_close(path.coef, coefs, 2e-3)
    assert_close(path.noise_variance, np.mean((coefs @ X.T - y) ** 2, axis=1), 1e-3)


@pytest.mark.parametrize("fit", [softmax.fit, lambda X, y, l2: glm.fit(X, y, family="poisson", l2=l2)])
def test_nested_maps_and_other_families(fit):
    X, y = classification(200, 4, 3)
    path = jax.vmap(jax.vmap(lambda l2: fit(X, y, l2=l2)))(PENALTIES[:4].reshape(2, 2))
    assert_close(path[1, 1].params, fit(X, y, l2=1.0).params, 1e-3)


def test_each_fit_has_its_own_status():
    X = np.float32([[0], [1], [2], [3]])
    path = jax.vmap(lambda l2: logistic.fit(X, [0, 0, 1, 1], l2=l2))(np.float32([1, 0]))
    assert path.info.status.tolist() == [Status.CONVERGED, Status.SEPARABLE]
    with pytest.warns(ConvergenceWarning, match="path.* 1 of 2"):
        in_turn = selection.path(logistic.fit, X, [0, 0, 1, 1], grid={"l2": [1, 0]})
    assert in_turn.info.status.tolist() == path.info.status.tolist()


def test_a_path_takes_fewer_steps_than_single_fits_and_runs_through_a_chain():
    (X, y), penalties = classification(400, 6, strength=6), np.geomspace(0.1, 100, 12)
    fit = chain(features.standardize, logistic.fit)
    path, singles = selection.path(fit, X, y, grid={"l2": penalties}), [fit(X, y, l2=l2) for l2 in penalties]
    assert_close(path.predict_proba(X), np.stack([model.predict_proba(X) for model in singles]), 1e-3)
    assert int(path.info.steps.sum()) < 0.7 * sum(int(model.info.steps) for model in singles)


def test_a_path_needs_one_list_of_numbers():
    X, y = classification(30, 3)
    for grid in {}, {"l1": [1], "l2": [1]}, [1, 2]:
        with pytest.raises(TypeError, match="one setting"):
            selection.path(logistic.fit, X, y, grid=grid)
    for values in [], 1.0, ["a"]:
        with pytest.raises(ValueError, match="list of numbers"):
            selection.path(logistic.fit, X, y, grid={"l2": values})


def test_a_large_search_scores_as_single_fits_do():
    (X, y), test = classification(4000, 30), np.arange(4000) % 4 == 0
    grid = {"l2": np.logspace(-1, 4, 40)}
    result = selection.cross_validate(logistic.fit, X, y, grid=grid, folds=[(~test, test)], metric="log_loss")
    for l2, score in zip(grid["l2"][::13], result.scores[::13, 0], strict=True):
        model = logistic.fit(X[~test], y[~test], l2=l2)
        assert score == pytest.approx(objectives.linear(*model.params, X[test], y[test], 0), rel=1e-4)


def test_a_path_follows_a_column_that_keeps_losing_curvature():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2500, 30))
    y = X[:, 0] + rng.normal(size=2500) > 0
    X = np.column_stack([X, np.arange(2500) == y.argmax()])
    path = selection.path(logistic.fit, X, y, grid={"l2": [1e-4, 1e-3, 1e-2]})
    exact = LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(X, y, np.full(2500, 1e4))
    assert path.coef[0, -1] == pytest.approx(exact.coef_[0, -1], rel=0.03)


@pytest.mark.parametrize(
    ("fit", "shape"), [(linear.fit, (60, 900)), (linear.fit, (20_000, 60)), (logistic.fit, (300, 40))]
)
def test_a_path_over_float64_penalties_far_apart_has_the_costs_of_single_fits(fit, shape):
    (X, y), penalties = classification(*shape), np.array([1e9, 1e4, 30, 29.9, 3, 0.3])
    path = selection.path(fit, X, y, grid={"l1": penalties})
    assert path.info.converged.all() and path.coef.dtype == np.float32
    np.testing.assert_allclose(path.info.cost, [fit(X, y, l1=l1).info.cost for l1 in penalties], rtol=1e-5)


def test_a_mapped_setting_in_half_precision_is_checked():
    X, y = classification(30, 3)
    models = jax.vmap(lambda C: svm.fit(X, y, C=C, loss="squared_hinge"))(np.float16([0, 1]))
    assert models.info.status.tolist() == [Status.INVALID_INPUT, Status.CONVERGED]
