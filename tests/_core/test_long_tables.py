"""Long tables, whose curvature is estimated from some of the rows."""

import functools

import jax
import numpy as np
import pytest

from benchmarks import datasets
from jaxml import linear, logistic, softmax
from jaxml._core.backend import platform
from jaxml._core.backend.namespace import on_host
from jaxml._core.data import inputs, sampling
from jaxml._core.data.blocks import Blocks
from jaxml._core.linear import least_squares, proximal, subsampling
from tests._core.test_l1 import violation
from tests.support import assert_close, classification
from tests.test_linear import least_norm

M, N = 60_000, 96


@functools.cache
def _plain():
    return datasets.sparse_signal(M, N)


@functools.cache
def unseen_rows():
    """Rows that no estimate of the curvature uses."""
    return np.setdiff1d(np.arange(3000), np.concatenate([sampling.one_in(s, M) for s in subsampling.STRIDES]))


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


REGULAR = ["plain", "raw", "no noise", "drifting", "fold"]
IRREGULAR = ["heavy tails", "uneven weights", "rare column", "rare difference", "outlier", "collinear"]


@pytest.fixture
def strides(monkeypatch):
    """The stride of each subsample that is taken, where a Gram matrix is so slow that these tables repay one."""
    monkeypatch.setattr(platform, "CPU", platform.CPU._replace(gram_columns=20))
    seen, subsample = [], Blocks.subsample
    monkeypatch.setattr(Blocks, "subsample", lambda rows, stride: seen.append(stride) or subsample(rows, stride))
    return seen


@pytest.fixture
def whole_grams(monkeypatch):
    """Grows by one for each Hessian that is taken of all the rows."""
    seen, inverse, hessian = [], least_squares.factorise, proximal._hessian
    monkeypatch.setattr(least_squares, "factorise", lambda *given: seen.append(1) or inverse(*given))
    monkeypatch.setattr(proximal, "_hessian", lambda *given: seen.extend([1] * (not given[-1])) or hessian(*given))
    return seen


def test_subsampled_rows_are_distinct_and_keep_their_weights():
    X, w = np.arange(1003.0)[:, None] * [1, -1], np.arange(1003) % 3
    index = np.asarray(sampling.one_in(4, 1003))
    np.testing.assert_array_equal(index // 4, np.arange(250))
    assert np.bincount(index % 4).min() > 40
    with on_host():
        x, _, weights = inputs.placed(inputs.check_values(X, w, w)).subsample(4).whole()
    np.testing.assert_allclose(weights @ x, w[index] @ X[index])


@pytest.mark.parametrize("kind", REGULAR + IRREGULAR)
def test_least_squares_reach_the_float64_answer(kind, strides, whole_grams):
    X, y, w = table(kind)
    # Between equal columns, a penalty that is near the rounding of their squares decides nothing.
    for l2 in (0.0, 1e-2 if kind == "collinear" else 1e-6, 10.0):
        model, (coef, intercept) = linear.fit(X, y, l2=l2, sample_weight=w), least_norm(X, y, l2, w, rcond=1e-13)
        spread = X.std(axis=0, dtype=float)
        assert model.info.converged
        assert_close(model.coef * spread, coef * spread, 2e-5)
        assert model.intercept == pytest.approx(intercept, abs=2e-5 * (1 + np.abs(X.mean(axis=0) * coef).sum()))
    assert len(strides) == 3
    assert not whole_grams or kind in IRREGULAR


def test_least_squares_without_an_intercept_in_float64_and_traced(strides, whole_grams, monkeypatch):
    X, y, _ = table("plain")
    traced = jax.jit(lambda l2: linear.fit(X, y, l2=l2))(5.0)
    whole_grams.clear()
    model = linear.fit(X, y, l2=5.0)
    assert_close((model.coef, model.noise_variance), (traced.coef, traced.noise_variance), 1e-5)
    assert model.info.cost == pytest.approx(float(linear.cost(model.params, X, y, l2=5.0)), rel=1e-6)
    monkeypatch.setattr(least_squares, "stride_for", lambda *_: 4)  # in float64 it pays only on a larger table
    X, y = X.astype(float), y.astype(float)
    with jax.enable_x64():
        model = linear.fit(X + 1, y, fit_intercept=False)
        assert_close(model.coef, np.linalg.lstsq(X + 1, y)[0], 1e-11)
        assert model.intercept == 0
    assert len(strides) == 2 and not whole_grams


@pytest.mark.parametrize("kind", REGULAR + IRREGULAR)
def test_the_lasso_reaches_the_optimum_and_stays_there(kind, strides, whole_grams, monkeypatch):
    X, y, w = table(kind)
    model = linear.fit(X, y, l1=300.0, sample_weight=w)
    assert strides and (not whole_grams or kind in IRREGULAR)
    again = linear.fit(X, y, l1=300.0, sample_weight=w, init=model.params)
    monkeypatch.setattr(subsampling, "STRIDES", ())
    exact = linear.fit(X, y, l1=300.0, sample_weight=w)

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


def test_the_intercept_is_fitted_when_no_subsampled_row_has_weight(strides):
    X, y, _ = table("plain")
    w = np.isin(np.arange(M), unseen_rows()[:8])
    model = linear.fit(X, y, l1=300.0, sample_weight=w)
    assert strides and not model.coef.any()
    assert model.intercept == pytest.approx(float(y[w].mean()), rel=1e-5)


def test_a_lasso_of_few_steps_takes_exact_ones(strides):
    assert linear.fit(*table("plain")[:2], l1=300.0, max_steps=3).info.converged
    assert not strides


@pytest.mark.parametrize("module", [logistic, softmax])
def test_classifiers_reach_the_optimum(module, strides, whole_grams):
    X, y = classification(30_000, 40, 2 if module is logistic else 3)
    model = module.fit(X, y, l2=0.0, l1=100.0)
    assert model.info.converged and strides and not whole_grams
    assert 0 < np.count_nonzero(model.coef) < model.coef.size
    assert violation(model, X, y, 100) < 2e-3


def test_a_classifier_takes_exact_steps_beside_an_extreme_value(strides):
    X, y = classification(30_000, 40)
    X[7, 0] = 9999999
    assert logistic.fit(X, y, l2=0.0, l1=100.0).info.converged
    assert not strides
