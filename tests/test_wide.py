"""Tables with far more columns than rows, which a concrete fit solves in a basis of the rows."""

import jax
import numpy as np
import pytest

from benchmarks import objectives
from jaxml import Status, glm, linear, logistic, pca, softmax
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
