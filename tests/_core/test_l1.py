"""The l1 penalty of `linear`, `logistic` and `softmax`."""

import jax
import numpy as np
import optax
import pytest
import scipy.special
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import ElasticNet, LogisticRegression

from benchmarks import datasets
from jaxml import Status, linear, logistic, softmax
from tests.support import assert_close, classification


def violation(model, X, y, l1, l2=0.0):
    """The largest failure of the conditions for an optimum, in float64, relative to l1."""
    X, coef = np.asarray(X, float), np.asarray(model.coef, float)
    z = X @ coef + np.asarray(model.intercept, float)
    if isinstance(model, linear.LinearRegression):
        residual = z - y
    else:
        residual = scipy.special.expit(z) - y if z.ndim == 1 else scipy.special.softmax(z, 1) - np.eye(z.shape[1])[y]
    slope = (X - X.mean(axis=0)).T @ residual + l2 * coef
    return np.where(coef == 0, np.abs(slope) - l1, np.abs(slope + l1 * np.sign(coef))).max() / l1


@pytest.mark.parametrize(("l1", "l2"), [(200.0, 0.0), (20.0, 0.0), (100.0, 50.0)])
def test_lasso_and_elastic_net_agree_with_scikit_learn(l1, l2):
    X, y = datasets.sparse_signal(500, 30).values()
    theirs = ElasticNet((l1 + l2) / 500, l1_ratio=l1 / (l1 + l2), tol=1e-12, max_iter=10**5).fit(X.astype(float), y)
    model = linear.fit(X, y, l1=l1, l2=l2)
    assert_close(model.coef, theirs.coef_, 1e-4)
    assert 0 < np.count_nonzero(model.coef) < 30
    np.testing.assert_array_equal(model.coef == 0, theirs.coef_ == 0)


@pytest.mark.parametrize("module", [logistic, softmax])
def test_classifiers_agree_with_scikit_learn_and_have_gradients(module):
    X, y = classification(200, 8, 2 if module is logistic else 3)

    def theirs(l1):
        model = LogisticRegression(C=1 / l1, l1_ratio=1, solver="saga", tol=1e-11, max_iter=10**5, random_state=0)
        return model.fit(X.astype(float), y).coef_.T.squeeze()

    coef, slope = jax.jvp(lambda l1: module.fit(X, y, l2=0, l1=l1).coef, (6.0,), (1.0,))
    assert_close(coef, theirs(6), 1e-4)
    assert (theirs(6) == 0).any()
    np.testing.assert_array_equal(coef == 0, theirs(6) == 0)
    assert_close(slope, (theirs(6.01) - theirs(5.99)) / 0.02, 1e-3)


def test_an_optimizer_ends_with_the_same_zeros_and_gradient():
    X, y = classification(200, 8)
    adam = optax.adam(optax.exponential_decay(0.1, 200, 0.5))
    options = {"l2": 0, "max_steps": 3000, "tol": 1e-3}
    coef, slope = jax.jvp(lambda l1: logistic.fit(X, y, l1=l1, optimizer=adam, **options).coef, (6.0,), (1.0,))
    expected = jax.jvp(lambda l1: logistic.fit(X, y, l2=0, l1=l1).coef, (6.0,), (1.0,))
    np.testing.assert_array_equal(coef == 0, expected[0] == 0)
    assert_close((coef, slope), expected, 1e-2)


def test_raw_correlated_columns():
    X, y = load_breast_cancer(return_X_y=True)
    path = jax.vmap(lambda l1: logistic.fit(X, y, l2=0, l1=l1))(np.float32([1, 30, 1e6, 0]))
    assert path.info.status.tolist() == [Status.CONVERGED] * 3 + [Status.SEPARABLE]
    assert violation(path[0], X, y, 1) < 0.02
    assert violation(path[1], X, y, 30) < 0.02
    assert not path[2].coef.any()


def test_more_coefficients_than_the_working_set():
    X, y = datasets.sparse_signal(100, 3000).values()
    model = linear.fit(X, y, l1=5)
    assert violation(model, X, y, 5) < 1e-3
    assert np.count_nonzero(model.coef) < 100


def test_a_support_that_outgrows_the_first_working_set():
    rng = np.random.default_rng(0)
    X, y = rng.standard_normal((1500, 700)), rng.standard_normal(1500)
    model = linear.fit(X, y, l1=5, history=True)
    assert violation(model, X, y, 5) < 1e-2
    assert np.count_nonzero(model.coef) > 512
    assert np.diff(model.info.history).max() <= 1e-6 * model.info.cost


def test_repeated_and_constant_columns():
    X, y = datasets.sparse_signal(500, 30).values()
    X[:, 1], X[:, 2] = X[:, 0], 5
    model = linear.fit(X, y, l1=20, init=(np.ones(30), 0))
    assert violation(model, X, y, 20) < 1e-3
    assert model.coef[2] == 0


@pytest.mark.parametrize("seed", range(12))
def test_the_optimum_from_any_start_on_correlated_columns(seed):
    rng = np.random.default_rng(seed)
    m, n, shared = rng.choice([40, 300]), rng.choice([10, 150]), rng.choice([0, 1, 10])
    X = np.float32(rng.standard_normal((m, n)) + shared * rng.standard_normal((m, 2)) @ rng.standard_normal((2, n)))
    y = np.float32(X[:, :5] @ rng.standard_normal(5) + rng.standard_normal(m))
    l1 = np.abs((y - y.mean()) @ X).max() * rng.choice([0.3, 0.01])
    model = linear.fit(X, y, l1=l1, init=(rng.standard_normal(n), 0.0) if seed % 2 else None)
    assert model.info.converged
    assert violation(model, X, y, l1) < 2e-3
