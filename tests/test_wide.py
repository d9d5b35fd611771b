"""Tables with far more columns than rows, which a concrete fit solves in a basis of the rows."""

import jax
import numpy as np
import pytest

from benchmarks import objectives
from jaxml import PrecisionWarning, Status, glm, linear, logistic, pca, softmax
from tests.support import assert_close, excess_cost
from tests.test_linear import least_norm
from tests.test_pca import by_svd

KINDS = "plain", "scales", "offset", "huge column", "repeated row"


def table(kind, m=30, n=200):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(m, 3)) @ rng.normal(size=(3, n)) + 0.3 * rng.normal(size=(m, n))
    X = X * np.geomspace(0.01, 100, n) if kind == "scales" else X + 100 * (kind == "offset")
    X[:, 3] *= 1e5 if kind == "huge column" else 1
    X[4] = X[5 if kind == "repeated row" else 4]
    return np.float32(X), np.arange(m) % 4


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("fit", "classes"), [(logistic.fit, 2), (softmax.fit, 3)])
def test_a_classifier_reaches_the_optimum(fit, classes, kind):
    (X, w), y = table(kind), np.arange(30) % classes
    model = fit(X, y, sample_weight=w)
    assert model.info.converged and excess_cost(model, X, y, 1.0, w) < 1e-6
    assert model.info.cost == pytest.approx(objectives.linear(*model.params, X, y, 1.0, w), rel=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_ridge_and_pca_are_those_of_the_svd(kind):
    (X, w), y = table(kind), np.float32(np.sin(np.arange(30)) + 7)
    assert_close(linear.fit(X, y, l2=0.1, sample_weight=w).params, least_norm(X, y, 0.1, w), 1e-4)
    model, (variances, axes) = pca.fit(X, 3, sample_weight=w), by_svd(X, w)
    np.testing.assert_allclose(model.explained_variance, variances[:3], rtol=1e-4)
    assert_close(model.components, axes[:3], 1e-4)


def test_rows_with_no_weight_may_hold_anything():
    (X, w), y = table("plain"), np.arange(30) % 3
    spoilt = np.where(w[:, None] == 0, np.float32(np.nan), X)
    assert excess_cost(softmax.fit(spoilt, y, sample_weight=w), X, y, 1.0, w) < 1e-6


def test_a_path_with_no_intercept_reaches_each_optimum():
    (X, _), y, penalties = table("scales"), np.arange(30) % 2, np.float32([100, 0.01, 1])
    path = jax.vmap(lambda l2: logistic.fit(X, y, l2=l2, fit_intercept=False))(penalties)
    for l2, model in zip(penalties, path, strict=True):
        assert model.info.converged and excess_cost(model, X, y, l2, fit_intercept=False) < 1e-6


def test_a_cost_with_no_minimum_is_still_reported():
    X, _ = table("plain")
    with pytest.warns(Warning, match="intercept"):
        assert glm.fit(X, np.zeros(30), family="poisson", l2=1.0).info.status is Status.UNBOUNDED


@pytest.mark.parametrize("kind", ["plain", "repeated row"])
def test_many_columns_take_few_steps(kind):
    X, y = table(kind, 150, 30_000)
    model = softmax.fit(X, y)
    assert model.info.converged and model.info.steps < 60


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["concrete", "jit"])
@pytest.mark.parametrize("n", [50, 200])
def test_a_weak_ridge_does_not_magnify_rounding(wrap, n):
    rng, fit = np.random.default_rng(4), wrap(linear.fit)
    X, y = np.float32(rng.normal(size=(20, n)) * 1e5), np.float32(rng.normal(size=20))
    repeated = np.arange(20) % 17
    for rows, w in (X, np.ones(20)), (X, np.arange(20.0) % 4), (X[repeated], np.arange(20.0) % 4):
        for l2 in np.geomspace(1e-3, 1e4, 8):
            assert_close(fit(rows, y, l2=l2, sample_weight=w).coef, least_norm(rows, y, l2, w)[0], 1e-5)


def test_values_whose_squares_underflow_leave_the_intercept():
    with pytest.warns(PrecisionWarning):
        model = logistic.fit(table("plain")[0] * np.float32(1e-25), np.arange(30) % 3 == 0)
    assert model.intercept == pytest.approx(np.log(1 / 2), rel=1e-3)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["concrete", "jit"])
def test_rows_of_low_rank_get_the_coefficients_of_least_norm(wrap):
    rng = np.random.default_rng(0)
    X, y = np.float32(rng.integers(-9, 9, (100, 8)) @ rng.integers(-9, 9, (8, 1000))), np.float32(rng.normal(size=100))
    assert_close(wrap(linear.fit)(X, y).params, least_norm(X, y), 1e-4)
