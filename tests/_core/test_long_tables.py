"""Long tables. A smooth fit starts on a sample of their rows, which must only steer it."""

import functools

import jax
import numpy as np
import pytest

from benchmarks import datasets
from jaxml import glm, linear, logistic, softmax
from jaxml._core.rows import sampling
from jaxml._core.rows.rows import Rows
from tests._core.test_l1 import violation
from tests.support import assert_close, classification, device_rows, excess_cost
from tests.test_linear import least_norm

M, N = 70_000, 48


@functools.cache
def _plain():
    return datasets.sparse_signal(M, N)


@functools.cache
def unseen_rows():
    """Rows that are not in the sample."""
    return np.setdiff1d(np.arange(3000), sampling.one_in(8, M))


def table(kind):
    (X, y), w, rng = (a.copy() for a in _plain().values()), np.ones(M, np.float32), np.random.default_rng(5)
    unseen = unseen_rows()
    match kind:
        case "raw":
            X = X * np.logspace(-4, 4, N, dtype=np.float32) + np.logspace(-2, 6, N, dtype=np.float32)
        case "no noise":
            y = X @ rng.standard_normal(N, np.float32)
        case "drifting":
            X *= np.logspace(-1, 1, M, dtype=np.float32)[:, None]
        case "sorted":
            X, y = X[np.argsort(y)], np.sort(y)
        case "fold":
            w[::2] = 0
        case "heavy tails":
            X *= rng.standard_cauchy((M, 1)).astype(np.float32)
        case "uneven weights":
            w = np.exp(4 * rng.standard_normal(M, np.float32))
        case "rare column":
            X[:, 0] = np.isin(np.arange(M), unseen[:30])
            y += 50 * X[:, 0]
        case "rare difference":
            X[:, 0] = X[:, 1] + np.isin(np.arange(M), unseen[:30])
            y += 50 * (X[:, 0] - X[:, 1])
        case "outlier":
            X[unseen[0], 3] = 9999999
        case "collinear":
            X[:, 0], X[:, 2] = X[:, 1], 7
    return X, y, w


KINDS = [
    *("plain", "raw", "no noise", "drifting", "sorted", "fold", "heavy tails", "uneven weights"),
    *("rare column", "rare difference", "outlier", "collinear"),
]


@pytest.fixture
def strides(monkeypatch):
    """The stride of each sample that is taken."""
    seen, one_in = [], Rows.one_in
    monkeypatch.setattr(Rows, "one_in", lambda rows, stride: seen.append(stride) or one_in(rows, stride))
    return seen


def test_sampled_rows_are_distinct_and_stand_for_the_others():
    X, w = np.arange(1003.0)[:, None] * [1, -1], np.arange(1003) % 3
    index = np.asarray(sampling.one_in(4, 1003))
    np.testing.assert_array_equal(index // 4, np.arange(250))
    assert np.bincount(index % 4).min() > 40
    x, weights = device_rows(X, w).one_in(4).whole()
    np.testing.assert_allclose(weights @ x, 4 * w[index] @ X[index])


def labels(y):
    spread = np.subtract(*np.quantile(y, [0.75, 0.25]))
    return (np.tanh((y - np.median(y)) / spread) * 2 > np.random.default_rng(1).logistic(size=M)) * 1


_traced = jax.jit(lambda X, y, w: logistic.fit(X, y, sample_weight=w))


@pytest.mark.parametrize("kind", KINDS)
def test_a_classifier_that_starts_on_a_sample_reaches_the_optimum(kind, strides):
    X, y, w = table(kind)
    y = labels(y)
    plain = logistic.fit(X, y, sample_weight=w)
    assert jax.default_backend() != "cpu" or strides[0] == 8
    for model in plain, _traced(X, y, w):
        assert model.info.converged and excess_cost(model, X, y, w=w) < (1e-5 if kind == "raw" else 2e-7)


@pytest.mark.parametrize("columns", [6, N])
def test_a_sample_with_no_weight_or_no_event_does_no_harm(columns):
    X, y, _ = table("plain")
    X, w = X[:, :columns], np.isin(np.arange(M), unseen_rows())
    model = logistic.fit(X, labels(y), sample_weight=w)
    assert model.info.converged and excess_cost(model, X, labels(y), w=w) < 2e-7
    counts = np.float32(np.isin(np.arange(M), unseen_rows()[:500]))
    model = glm.fit(X, counts, family="poisson")
    assert model.info.converged and abs((model.predict(X) - counts) @ X).max() < 0.05


def test_a_sample_saves_steps_over_all_the_rows():
    X, y, _ = table("plain")
    sampled, whole = (logistic.fit(X, labels(y), init=init) for init in (None, (np.zeros(N), 0)))
    assert sampled.info.steps < whole.info.steps


@pytest.mark.parametrize("kind", KINDS)
def test_least_squares_reach_the_float64_answer(kind):
    X, y, w = table(kind)
    for l2 in 0.0, 1e-6, 10.0:
        model, spread = linear.fit(X, y, l2=l2, sample_weight=w), X.std(axis=0, dtype=float)
        # The reference cannot tell so weak a penalty from the rounding of equal columns.
        coef, intercept = least_norm(X, y, 0 if kind == "collinear" and l2 < 1 else l2, w, rcond=1e-13)
        assert model.info.converged
        assert_close(model.coef * spread, coef * spread, 2e-5)
        assert model.intercept == pytest.approx(intercept, abs=2e-5 * (1 + np.abs(X.mean(axis=0) * coef).sum()))


def test_least_squares_without_an_intercept_in_float64_and_traced():
    X, y, _ = table("plain")
    traced, model = jax.jit(lambda l2: linear.fit(X, y, l2=l2))(5.0), linear.fit(X, y, l2=5.0)
    assert_close((model.coef, model.noise_variance), (traced.coef, traced.noise_variance), 1e-5)
    assert model.info.cost == pytest.approx(float(linear.cost(model.params, X, y, l2=5.0)), rel=1e-6)
    X, y = X.astype(float), y.astype(float)
    with jax.enable_x64():
        for offset in 1, 100:
            model = linear.fit(X + offset, y, fit_intercept=False)
            assert_close(model.coef, np.linalg.lstsq(X + offset, y)[0], 1e-11)
            assert model.intercept == 0


@pytest.mark.parametrize("kind", KINDS)
def test_the_lasso_reaches_the_optimum_and_stays_there(kind):
    X, y, w = table(kind)
    model = linear.fit(X, y, l1=300.0, sample_weight=w)
    again = linear.fit(X, y, l1=300.0, sample_weight=w, init=model.params)
    with jax.enable_x64():
        exact = linear.fit(X.astype(float), y.astype(float), l1=300.0, sample_weight=w)

    def cost(model):
        root = np.sqrt(w.astype(float))
        residuals = root * (X.astype(float) @ np.asarray(model.coef, float) - y)
        residuals -= root * (root @ residuals) / w.sum(dtype=float)
        return residuals @ residuals / 2 + 300 * np.abs(np.asarray(model.coef, float)).sum()

    assert model.info.converged and again.info.converged
    assert max(cost(model), cost(again)) < cost(exact) * (1 + 1e-7)
    assert kind != "plain" or violation(model, X, y, 300) < 1e-3


@pytest.mark.parametrize("kind", ["small units", "noise", "sentinel"])
def test_coefficients_that_explain_little_keep_their_digits(kind):
    X, y, _ = table("plain")
    if kind == "small units":
        X *= 1e-5
    elif kind == "noise":
        y = np.random.default_rng(0).standard_normal(M, np.float32)
    else:
        X[5], y[5] = 0, 9999999
    wide = X.astype(float)
    expected = np.linalg.solve(wide.T @ wide + np.eye(N), wide.T @ y)
    assert_close(linear.fit(X, y, l2=1.0, fit_intercept=False).coef, expected, 2e-5)


@pytest.mark.parametrize("module", [logistic, softmax])
def test_classifiers_reach_the_optimum_under_l1(module):
    X, y = classification(30_000, 40, 2 if module is logistic else 3)
    model = module.fit(X, y, l2=0.0, l1=100.0)
    assert model.info.converged
    assert 0 < np.count_nonzero(model.coef) < model.coef.size
    assert violation(model, X, y, 100) < 2e-3


def test_so_they_do_beside_an_extreme_value():
    X, y = classification(30_000, 40)
    X[7, 0] = 9999999
    assert logistic.fit(X, y, l2=0.0, l1=100.0).info.converged
