"""A family is a loss and nothing more: the solver fits one that it has never seen."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import statsmodels.api as sm
from sklearn.linear_model import PoissonRegressor

import jaxml
from jaxml._core.inputs import checks
from jaxml._core.inputs.calls import on_any_rows
from jaxml._core.inputs.validation import SPARSE
from jaxml._core.linear import fitting, verbs
from jaxml._core.linear.family import Family
from tests.support import assert_close, classification

POISSON = Family(lambda z, y: jnp.exp(z) - y * z)


@on_any_rows
def fit_poisson(X, y, l2=0.0, l1=None, sample_weight=None, **options):
    data = checks.check_values(X, y, sample_weight, tags=SPARSE)
    return fitting.fit("poisson", POISSON, data, verbs.as_penalty(l2, l1, data), fitting.Options(**options))


def counts(m, n, level=1.0):
    """Raw columns, and counts whose mean is about `exp(level)`."""
    base, rng = classification(m, n)[0], np.random.default_rng(0)
    y = rng.poisson(np.exp(level + base @ rng.standard_normal(n) / (2 * np.sqrt(n))))
    return (base + 3) * np.logspace(-2, 3, n, dtype=np.float32), y.astype(np.float32)


def reference(X, y, w=None):
    return sm.GLM(y, sm.add_constant(X.astype(float)), sm.families.Poisson(), freq_weights=w).fit(tol=1e-12)


@pytest.mark.parametrize(("m", "n", "level"), [(500, 6, 1), (500, 6, -2), (500, 6, 9), (6000, 70, 1)])
def test_poisson_regression_matches_statsmodels(m, n, level):
    (X, y), w = counts(m, n, level), np.arange(m) % 3
    (coef, intercept), info, _ = fit_poisson(X, y, sample_weight=w)
    expected = reference(X[w > 0], y[w > 0], w[w > 0])
    assert info.converged
    assert np.abs((np.append(intercept, coef) - expected.params) / expected.bse).max() < 0.02


def test_it_takes_every_kind_of_rows_and_has_gradients():
    X, y = counts(500, 6)
    expected = reference(X, y)
    for rows in scipy.sparse.csr_array(X), jaxml.stream(X):
        assert_close(fit_poisson(rows, y).params.coef * X.std(0), expected.params[1:] * X.std(0), 1e-3)
    slope = jax.jit(jax.grad(lambda y: fit_poisson(X, y).params.coef[0]))(y)
    assert_close(slope, sm.add_constant(X.astype(float)) @ expected.cov_params()[1], 1e-3)


def test_it_takes_both_penalties():
    X, y = counts(500, 6)
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    peer = PoissonRegressor(alpha=200 / 500, solver="newton-cholesky", tol=1e-10).fit(X.astype(float), y)
    assert_close(fit_poisson(X, y, l2=200.0).params.coef, peer.coef_, 1e-4)
    coef, intercept = (np.asarray(a, float) for a in fit_poisson(X, y, l1=100.0).params)
    slope = X.T @ (np.exp(X @ coef + intercept) - y)
    assert 0 < np.count_nonzero(coef) < 6
    assert np.where(coef == 0, np.abs(slope) - 100, np.abs(slope + 100 * np.sign(coef))).max() < 0.01
