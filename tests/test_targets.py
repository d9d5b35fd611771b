"""Several targets in `linear`, and soft labels in `softmax`."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.special
from sklearn import linear_model
from sklearn import metrics as theirs

import jaxml
from jaxml import features, linear, metrics, selection, softmax
from jaxml._core.linear import rank
from tests.support import assert_close, classification

rng = np.random.default_rng(0)
X, LABELS = classification(120, 5, 3)
Y = np.float32((X @ rng.normal(size=(5, 3)) + rng.normal(size=(120, 3))) * [1, 2, 4] + [0, 5, -9])
P = np.float32(scipy.special.softmax(Y - Y.mean(axis=0), axis=1))
W = np.float32(np.arange(120) % 3)


def test_several_targets_match_ridge_and_the_lasso(small_pages):
    ridge = linear_model.Ridge(2.0).fit(np.float64(X), Y, W)
    for rows, targets in (X, Y), (scipy.sparse.csr_array(X), pd.DataFrame(Y)), (jaxml.stream(X), Y), jaxml.shard(X, Y):
        model = linear.fit(rows, targets, l2=2.0, sample_weight=W)
        assert_close((*model.params, model.predict(X)), (ridge.coef_.T, ridge.intercept_, ridge.predict(X)), 1e-4)
    assert_close(model.noise_variance, W @ (Y - ridge.predict(X)) ** 2 / W.sum(), 1e-4)
    assert_close(model.info.cost, linear.cost(model.params, X, Y, l2=2.0, sample_weight=W), 1e-5)
    assert np.abs(linear.grad(model.params, X, Y, l2=2.0, sample_weight=W).coef).max() < 1e-4
    assert_close(linear.fit(X, Y, l1=24.0).coef, linear_model.Lasso(0.2, tol=1e-9).fit(np.float64(X), Y).coef_.T, 1e-4)
    assert linear.fit(X, Y[:, :1]).coef.shape == (5,)


def test_several_targets_share_one_factorisation(monkeypatch):
    calls, start = [], rank.start
    monkeypatch.setattr(rank, "start", lambda *given: calls.append(1) or start(*given))
    linear.fit(X, Y)
    assert len(calls) == 1
    A = np.column_stack([X, X[:, 0]])
    assert_close(linear.fit(A, Y).coef, linear_model.LinearRegression().fit(np.float64(A), Y).coef_.T, 1e-4)


def test_several_targets_under_transformations():
    def by_formula(X, Y, l2):
        A, B = X - X.mean(axis=0, keepdims=True), Y - Y.mean(axis=0, keepdims=True)
        return jnp.linalg.solve(A.T @ A + l2 * jnp.eye(5), A.T @ B).var()

    found = jax.jit(jax.grad(lambda X, Y, l2: linear.fit(X, Y, l2=l2).coef.var(), (0, 1, 2)))(X, Y, 3.0)
    assert_close(found, jax.grad(by_formula, (0, 1, 2))(X, Y, 3.0), 1e-3)
    batch = jax.vmap(lambda l2: linear.fit(X, Y, l2=l2))(np.float32([1, 50]))
    assert_close(batch.predict(X)[1], linear.fit(X, Y, l2=50).predict(X), 1e-4)


def test_several_targets_in_a_study(tmp_path):
    search = selection.cross_validate(jaxml.chain(features.standardize, linear.fit), X, Y, grid={"l2": [1.0, 1e3]})
    assert search.best == {"l2": 1.0}
    jaxml.save(tmp_path / "model", search.model)
    predicted = jaxml.load(tmp_path / "model").predict(X)
    assert metrics.r2(Y, predicted) == pytest.approx(theirs.r2_score(Y, predicted), rel=1e-5)
    assert metrics.rmse(Y, predicted) == pytest.approx(theirs.root_mean_squared_error(Y, predicted), rel=1e-5)
    with pytest.raises(TypeError, match="one target"):
        linear.fit(X, Y).summary(X, Y)
    with pytest.raises(ValueError, match=r"y holds NaN.* row 4"):
        linear.fit(X, np.where(Y[4, 2] == Y, np.nan, Y))


@pytest.mark.parametrize("penalty", [{"l2": 0.0}, {"l2": 2.0}, {"l1": 3.0}])
def test_soft_labels_are_a_weighted_row_for_each_class(penalty):
    spread = np.repeat(X, 3, axis=0), np.tile(np.arange(3), 120)
    expected = softmax.fit(*spread, sample_weight=(P * W[:, None]).ravel(), **penalty)
    for rows in X, scipy.sparse.csr_array(X):
        model = softmax.fit(rows, P, sample_weight=W, **penalty)
        assert_close((model.predict_proba(X), model.info.cost), (expected.predict_proba(X), expected.info.cost), 2e-4)
    log_p = scipy.special.log_softmax(np.float64(model.decision_function(X)), axis=1)
    assert softmax.log_likelihood(model.params, X, P) == pytest.approx(np.sum(P * log_p), rel=1e-5)
    assert_close(softmax.grad(model.params, X, P).coef, X.T @ (np.exp(log_p) - P) / 120, 1e-3)


def test_one_hot_labels_are_hard_ones():
    model = softmax.fit(X, np.eye(3)[LABELS], classes=["a", "b", "c"])
    assert_close(model.params, softmax.fit(X, LABELS).params, 1e-4)
    assert model.classes.tolist() == ["a", "b", "c"]
    with pytest.warns(jaxml.ConvergenceWarning, match="separable"):
        softmax.fit(np.column_stack([X, LABELS == 1]), np.eye(3)[LABELS], l2=0)
    with pytest.raises(ValueError, match="sum to 1, and row 0"):
        softmax.fit(X, 2 * P)


def test_gradients_in_soft_labels(x64):
    def loss(logits):
        model = softmax.fit(np.float64(X), jax.nn.softmax(logits), tol=1e-11)
        return model.coef.var() + model.info.cost

    logits, direction = rng.normal(size=(2, 120, 3))
    expected = float(loss(logits + 1e-6 * direction) - loss(logits - 1e-6 * direction)) / 2e-6
    assert np.vdot(jax.jit(jax.grad(loss))(logits), direction) == pytest.approx(expected, rel=1e-5)
