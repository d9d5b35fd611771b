import numpy as np
import optax
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_breast_cancer

from jaxml import gaussian
from tests.support import assert_close, classification

X = classification(300, 5)[0]


def assert_matches_numpy(model, X, tol, w=None):
    X = X.astype(float)
    cov = np.cov(X.T, bias=True, aweights=w)
    scale = np.sqrt(np.diag(cov))
    assert_close(model.cov / np.outer(scale, scale), cov / np.outer(scale, scale), tol)
    mean = np.average(X, axis=0, weights=w)
    assert (abs(model.mean - mean) <= tol * scale + 1e-7 * abs(mean)).all()


@pytest.mark.parametrize("form", ["full", "diag"])
def test_agrees_with_scipy(form):
    model = gaussian.fit(X, covariance=form)
    cov = np.cov(X.T, bias=True) if form == "full" else X.var(axis=0, dtype=float)
    reference = scipy.stats.multivariate_normal(X.mean(axis=0, dtype=float), cov)
    assert_close(model.params, (reference.mean, cov), 1e-5)
    assert_close(model.log_prob(X), reference.logpdf(X), 1e-5)
    assert_close(model.mahalanobis(X), 2 * (reference.logpdf(reference.mean) - reference.logpdf(X)), 1e-5)
    assert_close(gaussian.cost(model.params, X), -reference.logpdf(X).mean(), 1e-6)
    draws = np.asarray(model.sample(0, 100_000))
    assert_close(np.cov(draws.T), reference.cov, 0.02)
    assert abs(draws.mean(axis=0) - reference.mean).max() < 0.02


@given(st.lists(st.integers(-6, 6), min_size=5, max_size=5), st.sampled_from([0, 10, 1e4]))
def test_units_and_offsets_do_not_matter(exponents, offset):
    raw = ((X + offset) * 10.0 ** np.array(exponents)).astype(np.float32)
    model = gaussian.fit(raw)
    assert_matches_numpy(model, raw, 1e-5)
    assert model.mahalanobis(raw).mean() == pytest.approx(5, rel=1e-4)


def test_millions_of_weighted_rows_keep_their_digits():
    rng = np.random.default_rng(0)
    X, w = rng.normal(1000, 1, (3_000_000, 2)).astype(np.float32), rng.random(3_000_000)
    assert_matches_numpy(gaussian.fit(X, sample_weight=w), X, 2e-6, w)


def test_ill_conditioned_data_is_not_regularised():
    X, _ = load_breast_cancer(return_X_y=True)
    model = gaussian.fit(X)
    assert_matches_numpy(model, X, 2e-6)
    exact = (30 * np.log(2 * np.pi * np.e) + np.linalg.slogdet(np.cov(X.T, bias=True))[1]) / 2
    assert_close((model.info.cost, gaussian.cost(model.params, X)), (exact, exact), 1e-5)


def test_shrinkage_keeps_the_variances():
    cov = np.cov(X.T, bias=True)
    assert_close(gaussian.fit(X, shrinkage=0.25).cov, 0.75 * cov + 0.25 * np.diag(np.diag(cov)), 1e-5)


SINGULAR = {
    "repeated column": X[:, [0, 1, 2, 3, 0]],
    "a sum of others": np.column_stack([X[:, :4], X[:, :4].sum(axis=1)]),
    "constant columns": X * np.float32([1, 1, 1, 0, 0]) + np.float32([0, 0, 0, 0, 1234.567]),
    "one row": X[:1],
    "wide": classification(10, 60)[0],
}


@pytest.mark.parametrize("name", SINGULAR)
def test_singular_data_gives_finite_densities_that_tell_it_from_other_rows(name):
    X = SINGULAR[name]
    model = gaussian.fit(X)
    np.testing.assert_allclose(model.cov, np.cov(X.T, bias=True), atol=1e-4)
    assert_close(model.info.cost, -model.log_prob(X).mean(), 1e-4)
    assert_close(model.info.cost, gaussian.cost(model.params, X), 2e-3)
    assert np.isfinite(model.sample(0, 3)).all()
    off = model.log_prob(X + np.eye(X.shape[1])[-1])
    assert np.isfinite(off).all()
    assert off.max() < model.log_prob(X).min() - 100


def test_lbfgs_from_a_given_start():
    model = gaussian.fit(X, optimizer=optax.lbfgs(), init=(np.ones(5), 2 * np.eye(5)), tol=1e-3)
    assert model.info.steps > 3
    assert_matches_numpy(model, X, 5e-3)


def test_refusals():
    with pytest.raises(ValueError, match=r"GB of memory.*'diag'"):
        gaussian.fit(np.zeros((2, 2_000_000), np.float32))
    with pytest.raises(ValueError, match="positive definite"):
        gaussian.cost((np.zeros(5), 2 * np.ones((5, 5)) - np.eye(5)), X)
    with pytest.raises(ValueError, match="'full', 'diag'"):
        gaussian.fit(X, covariance="spherical")
