"""Data whose variation float32 barely holds: the models that are built on moments get it right, or say so."""

import functools

import jax
import numpy as np
import pytest
import scipy.sparse
import scipy.stats

from jaxml import PrecisionWarning, anomaly, features, gaussian, gda, metrics, mixture, naive_bayes, pca
from jaxml._core.backend import platform
from tests.support import assert_close

both_ways = pytest.mark.parametrize("wrap", [lambda fit: fit, jax.jit], ids=["concrete", "jit"])


def timestamps(m=400):
    rng = np.random.default_rng(0)
    start, duration = 1_700_000_000 + rng.integers(0, 30_000_000, m), rng.integers(1, 1500, m)
    return np.float32(np.column_stack([start, start + duration])), duration


def with_outlier(value):
    X = np.random.default_rng(0).standard_normal((400, 3))
    y = X[:, 0] > X[:, 1]
    X[0] = value
    return np.float32(X), y


def reference(X):
    X = X.astype(float)
    return X.mean(axis=0), np.cov(X.T, bias=True)


def mahalanobis(X, points):
    mean, cov = reference(X)
    return np.sum((points - mean) * np.linalg.solve(cov, (points - mean).T).T, axis=1)


@both_ways
@pytest.mark.parametrize("covariance", ["shared", "full"])
def test_gda_sees_the_difference_of_two_timestamps(covariance, wrap):
    X, duration = timestamps()
    y = duration > 750
    model = wrap(lambda X: gda.fit(X, y, covariance=covariance))(X)
    assert np.mean(model.predict(X) == y) > 0.92


@pytest.mark.parametrize("m", [400, 200_000])
def test_a_gaussian_of_two_timestamps_has_their_density(m):
    X, _ = timestamps(m)
    model = gaussian.fit(X)
    # The mean is rounded to 128 seconds, and the durations spread over 430.
    assert model.info.cost == pytest.approx(
        np.log(2 * np.pi * np.e) + np.linalg.slogdet(reference(X)[1])[1] / 2, abs=0.05
    )
    assert np.mean(model.log_prob(X)) == pytest.approx(-float(model.info.cost), abs=1e-3)
    assert np.std(np.diff(model.sample(0, 5000))) == pytest.approx(np.std(np.diff(X)), rel=0.1)


@pytest.mark.parametrize("robust", [False, True])
def test_a_detector_flags_a_negative_duration(robust):
    X, _ = timestamps()
    assert anomaly.fit(X, robust=robust).predict([[1.71e9, 1.71e9 + 700], [1.71e9, 1.71e9 - 3000]]).tolist() == [0, 1]


def test_a_mixture_says_that_it_cannot_hold_two_timestamps():
    with pytest.warns(PrecisionWarning, match="widened.*difference"):
        mixture.fit(timestamps()[0], 1)


@both_ways
def test_one_extreme_row_does_not_hide_the_others(wrap):
    (X, y), point = with_outlier(99999), np.float32([[10, -10, 0]])
    assert np.mean(wrap(lambda X: gda.fit(X, y))(X).predict(X) == y) > 0.96
    assert_close(wrap(gaussian.fit)(X).mahalanobis(point), mahalanobis(X, point), 1e-3)


@pytest.mark.parametrize("fit", [gaussian.fit, anomaly.fit, lambda X: gda.fit(X, np.arange(400) % 2)])
def test_a_row_that_is_too_extreme_is_named(fit):
    with pytest.warns(PrecisionWarning, match="extreme values in columns 0, 1, 2.*sample_weight 0"):
        fit(with_outlier(999999999)[0])


def test_dependent_columns_stay_quiet_and_keep_their_cost():
    rng = np.random.default_rng(0)
    a = rng.standard_normal((500, 2))
    X = np.float32(np.column_stack([a, a.sum(axis=1) + 3, np.eye(4)[rng.integers(0, 4, 500)]]))
    model = gaussian.fit(X)
    assert_close(model.info.cost, gaussian.cost(model.params, X), 1e-5)


@pytest.mark.parametrize("apart", [1e5, 1e6])
@pytest.mark.parametrize("covariance", ["full", "shared", "diag"])
def test_clusters_that_are_far_apart_keep_their_own_variances(covariance, apart):
    X = np.float32(np.random.default_rng(0).standard_normal((1000, 3)) + apart * (np.arange(1000) % 2)[:, None])
    model = mixture.fit(X, 2, covariance=covariance)
    own = np.stack([reference(X[half::2])[1] for half in np.argsort(model.means[:, 0])])
    expected = {"full": own, "shared": own.mean(axis=0), "diag": np.diagonal(own, axis1=1, axis2=2)}[covariance]
    assert_close(model.cov, expected, 2e-3)


def test_one_huge_column_does_not_end_an_iterative_pca_early():
    X = np.random.default_rng(0).standard_normal((3000, 1500), np.float32)
    X[:, 0] *= 1e6
    X[:, 5] *= 1.6
    model = pca.fit(X, 5)
    assert model.info.steps > 0
    np.testing.assert_allclose(model.explained_variance, np.linalg.eigvalsh(reference(X)[1])[:-6:-1], rtol=1e-3)


def test_sparse_bernoulli_counts_the_few_rows_that_are_off():
    m = 1_000_000
    X, y, w = np.ones((m, 2), np.float32), np.arange(m) % 2, np.full(m, 0.1)
    X[:100, 0], X[:, 1] = 0, np.arange(m) % 7 == 0
    for form in np.asarray, scipy.sparse.csr_array:
        model = naive_bayes.fit(form(X), y, kind="bernoulli", sample_weight=w)
        np.testing.assert_allclose(1 - np.asarray(model.params.bernoulli[:, 0], float), 6 / 50_002, rtol=1e-3)


@both_ways
def test_a_million_small_weights_add_up_in_blocks_of_any_size(monkeypatch, wrap):
    monkeypatch.setattr(platform, "CPU", platform.CPU._replace(block=2**26, most_rows=2**18))
    m = 1_000_003
    true, predicted, w = np.arange(m) % 10 == 0, np.arange(m) % 20 == 0, np.full(m, 0.1, np.float32)
    expected = np.bincount(2 * true + predicted, w.astype(float), 4).reshape(2, 2)
    assert_close(wrap(lambda w: metrics.confusion_matrix(true, predicted, sample_weight=w))(w), expected, 1e-6)
    assert wrap(lambda w: metrics.recall(true, predicted, sample_weight=w))(w) == pytest.approx(0.5, rel=2e-5)


@pytest.mark.parametrize(
    ("fit", "centre"),
    [
        (features.standardize, lambda model: model.mean),
        (features.encode, lambda model: model.medians),
        (lambda X: naive_bayes.fit(X, np.arange(len(X)) % 2), lambda model: model.params.means),
        (anomaly.fit, lambda model: model.density.mean),
        (functools.partial(pca.fit, k=1), lambda model: model.mean),
    ],
)
def test_the_rows_may_change_as_soon_as_a_fit_returns(fit, centre):
    X = np.random.default_rng(0).standard_normal((1_500_000, 3), np.float32) + 100
    model = fit(X)
    X -= 100
    np.testing.assert_allclose(centre(model), 100, atol=0.01)
