"""Quantile and Huber regression."""

import jax
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
import statsmodels.api as sm
from sklearn.linear_model import QuantileRegressor

import jaxml
from jaxml import glm, linear
from tests.support import assert_close


def shipped(name, every=1):
    data = getattr(sm.datasets, name).load_pandas()
    return data.exog.to_numpy()[::every], data.endog.to_numpy()[::every]


def noisy(m, n, noise="standard_cauchy"):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(m, n))
    return X, X[:, 0] - 2 * X[:, 1] + getattr(rng, noise)(m)


TABLES = {
    "stackloss": lambda: shipped("stackloss"),
    "tied counts": lambda: shipped("randhie", 20),
    "heavy tails": lambda: noisy(800, 20),
    "many columns": lambda: noisy(500, 60),
    "barely more rows than columns": lambda: noisy(100, 90),
    "raw columns": lambda: (noisy(500, 4)[0] * [1e-3, 1, 1e2, 1e4] + [0.01, 50, 0, 1e5], 1e5 * noisy(500, 4)[1]),
    "every level": lambda: (np.eye(8)[np.arange(600) % 8], np.random.default_rng(0).integers(0, 5, 600)),
    "mostly zeros": lambda: (noisy(500, 3)[0], np.maximum(noisy(500, 3, "standard_normal")[1] - 2, 0)),
}


def pinball(coef, intercept, X, y, w, level, l1=0):
    coef = np.asarray(coef, float)
    r = y - X @ coef - float(intercept)
    return (w @ np.maximum(level * r, (level - 1) * r) + l1 * np.abs(coef).sum()) / w.sum()


@pytest.mark.parametrize("load", TABLES.values(), ids=TABLES)
@pytest.mark.parametrize(("level", "l1"), [(0.5, None), (0.02, None), (0.8, 4.0)])
def test_a_quantile_fit_reaches_the_linear_program(load, level, l1):
    X, y = (np.float32(a) for a in load())
    w = np.arange(len(y)) % 3 + 1.0
    theirs = QuantileRegressor(quantile=level, alpha=(l1 or 0) / w.sum()).fit(np.float64(X), np.float64(y), w)
    model = glm.fit(X, y, family=glm.quantile(level), l1=l1, sample_weight=w)
    least = pinball(theirs.coef_, theirs.intercept_, X, y, w, level, l1 or 0)
    assert model.info.converged
    # Rounding the parameters to float32 moves the n rows that are at the corner off it.
    rounding = 2**-24 * (np.abs(X).mean(axis=0) @ np.abs(theirs.coef_) + abs(theirs.intercept_)) * X.shape[1] / len(X)
    assert pinball(*model.params, X, y, w, level, l1 or 0) == pytest.approx(least, abs=3e-6 * least + rounding)
    assert model.info.cost == pytest.approx(least, abs=1e-5 * least + rounding)


def test_a_quantile_fit_is_a_vertex_with_exact_zeros_and_bounds(x64):
    X, y = noisy(200, 8)
    model = glm.fit(X, y, family=glm.quantile(0.3), l1=8.0, bounds=(-1, 5))
    A = np.hstack([X, -X, np.ones((200, 1)), np.eye(200), -np.eye(200)])
    ranges = [(0, 5)] * 8 + [(0, 1)] * 8 + [(None, None)] + [(0, None)] * 400
    found = scipy.optimize.linprog(np.repeat([8, 0, 0.3, 0.7], [16, 1, 200, 200]), A_eq=A, b_eq=y, bounds=ranges).x
    expected = found[:8] - found[8:16]
    assert_close(model.coef, expected, 1e-9)
    assert model.coef[1] == -1 and 0 in expected
    np.testing.assert_array_equal(model.coef == 0, expected == 0)


def test_the_size_of_an_outlier_does_not_move_a_quantile():
    X, y = (np.float32(a) for a in noisy(300, 3, "standard_normal"))
    near, far = (glm.fit(X, np.where(np.arange(300) < 9, big, y), family=glm.quantile(0.5)) for big in (50, 1e10))
    assert_close(far.params, near.params, 1e-5)


@pytest.mark.parametrize("family", [glm.quantile(0.3), glm.huber(0.5)], ids=repr)
def test_exact_data_and_every_kind_of_rows(family, small_pages):
    X, y = (np.float32(a) for a in noisy(200, 3))
    for coef in [0, 0, 0], [1, -2, 3]:
        assert_close(glm.fit(X, X @ np.float32(coef) + 4, family=family).predict(X), X @ coef + 4, 1e-5)
    expected = glm.fit(X, y - X[:, 0], family=family).predict(X)
    for rows in X, scipy.sparse.csr_array(X), jaxml.stream(X), jaxml.shard(X):
        assert_close(glm.fit(rows, y, family=family, offset=X[:, 0]).predict(X), expected, 1e-5)


def test_many_quantiles_in_one_call():
    (X, y), levels = shipped("stackloss"), np.float32([0.1, 0.5, 0.9])
    models = jax.vmap(lambda level: glm.fit(X, y, family=glm.quantile(level)))(levels)
    for model, level in zip(models, levels, strict=True):
        assert_close(model.predict(X), QuantileRegressor(quantile=level, alpha=0).fit(X, y).predict(X), 1e-5)
    with pytest.raises(ValueError, match="bootstrap"):
        models[0].summary(X, y)


@pytest.mark.parametrize("delta", [1e-3, 0.7, 1e5])
def test_huber_meets_its_estimating_equations(delta):
    X, y = noisy(400, 5)
    model = glm.fit(X, y, family=glm.huber(delta), l2=2 * min(delta, 1))
    coef, A = np.asarray(model.coef, float), np.column_stack([X, np.ones(400)])
    r = y - X @ coef - float(model.intercept)
    slope = np.append(2 * min(delta, 1) * coef, 0) - np.clip(r, -delta, delta) @ A
    inside = A[np.abs(r) < delta]
    assert np.abs(np.linalg.solve(inside.T @ inside, slope)).max() < 1e-5
    if delta > np.abs(r).max():
        sandwich = linear.fit(X, y, l2=2).summary(X, y, robust=True)
        assert_close(model.summary(X, y).std_error, sandwich.std_error, 1e-4)


def test_gradients_of_a_quantile_in_float32():
    @jax.jit
    def slopes(X, y, level):
        return jax.grad(lambda y, level: glm.fit(X, y, family=glm.quantile(level)).intercept, (0, 1))(y, level)

    for seed in range(24):
        X, noise = np.random.default_rng(seed).normal(size=(2, 2000, 1))
        X = np.sign(X) if seed % 4 == 0 else X  # whose median is not unique
        in_y, in_level = slopes(X, (X + noise)[:, 0], 0.3 if seed % 3 == 0 else 0.5)
        assert in_y.sum() == pytest.approx(1, abs=1e-3) and abs(in_level) < 0.01
