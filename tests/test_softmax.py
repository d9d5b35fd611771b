import jax
import numpy as np
import pytest
from sklearn.datasets import load_digits, load_iris, load_wine
from sklearn.linear_model import LogisticRegression

from benchmarks import datasets, objectives
from jaxml import ConvergenceWarning, softmax
from tests.support import assert_close, classification, excess_cost

X, Y = load_iris(return_X_y=True)


def test_cost_and_log_likelihood_follow_the_formula():
    rng = np.random.default_rng(0)
    for size in 1, 1000:
        params = size * rng.standard_normal((4, 3)), rng.standard_normal(3)
        assert_close(softmax.cost(params, X, Y, l2=2), objectives.linear(*params, X, Y, 2), 1e-6)
        assert_close(softmax.log_likelihood(params, X, Y), -150 * objectives.linear(*params, X, Y, 0), 1e-6)


@pytest.mark.parametrize("load", [load_iris, load_wine, load_digits])
def test_raw_data_agrees_with_scikit_learn(load):
    X, y = load(return_X_y=True)
    theirs = LogisticRegression(solver="newton-cholesky", tol=1e-12, max_iter=200).fit(X, y)
    ours = softmax.fit(X, y)
    assert objectives.linear(*ours.params, X, y) < objectives.linear(theirs.coef_.T, theirs.intercept_, X, y) * (
        1 + 1e-6
    )
    assert_close(ours.coef, theirs.coef_.T, 2e-3)
    assert_close(ours.predict_proba(X), theirs.predict_proba(X), 1e-3)
    assert abs(ours.intercept.sum()) < 1e-5 * np.abs(ours.intercept).max()


def test_nearly_separable_data_at_a_large_scale():
    X, y = load_digits(return_X_y=True)
    assert excess_cost(softmax.fit(100 * X, y), 100 * X, y) < 1e-5


def test_wide_data():
    X, y = classification(500, 450, classes=3)
    assert excess_cost(softmax.fit(X + 3, y), X + 3, y) < 1e-6


@pytest.mark.parametrize("load", [datasets.letter, datasets.mnist])
def test_public_data(load):
    X, y = load().values()
    ours = softmax.fit(X, y)
    # The cost is convex, so the reference may start from here, which saves it most of its time.
    theirs = LogisticRegression(solver="newton-cholesky" if X.shape[1] < 99 else "newton-cg", tol=1e-7, warm_start=True)
    theirs.coef_, theirs.intercept_ = np.array(ours.coef.T, float), np.array(ours.intercept, float)
    theirs.fit(X.astype(float), y)
    best = objectives.linear(theirs.coef_.T, theirs.intercept_, X, y)
    assert objectives.linear(*ours.params, X, y) < best * (1 + 1e-6)


def test_a_class_of_weight_zero_keeps_its_column():
    model = softmax.fit(X, Y, sample_weight=Y < 2)
    assert model.predict_proba(X).shape == (150, 3)
    assert model.predict_proba(X)[:, 2].max() < 1e-4
    assert_close(model.predict_proba(X)[:, :2], softmax.fit(X[:100], Y[:100]).predict_proba(X), 1e-3)


def test_one_separable_class_is_reported():
    with pytest.warns(ConvergenceWarning, match="separable"):
        model = softmax.fit(X, Y, l2=0)
    assert np.isfinite(model.coef).all()


def test_no_penalty():
    X, y = classification(150, 4, classes=3)
    assert excess_cost(softmax.fit(X, y, l2=0), X, y, 0) < 1e-6


def test_traced_labels_need_classes_and_may_be_any_numbers():
    with pytest.raises(ValueError, match="classes="):
        jax.jit(softmax.fit)(X, Y)
    fit = jax.jit(lambda y: softmax.fit(X, y, classes=[30, 10, 20]))
    np.testing.assert_array_equal(fit(10 * Y + 10).predict(X), 10 * softmax.fit(X, Y).predict(X) + 10)
    assert not fit(Y).info.converged


@pytest.mark.filterwarnings("ignore::jaxml.ConvergenceWarning")
def test_a_code_for_a_missing_value_never_gives_false_convergence():
    X, y = classification(200, 4, 4)
    for label in range(4):
        spoilt = X.copy()
        spoilt[np.argmax(y == label), 1] = 1e7
        model = softmax.fit(spoilt, y)
        assert not model.info.converged or excess_cost(model, spoilt, y) < 1e-5


def test_the_gradient_of_one_class_alone(x64):
    X, y = classification(40, 4, 3)

    def loss(l2):
        return softmax.fit(X.astype(float), y, l2=l2, tol=1e-11).decision_function(X[:5])[:, 0].sum()

    assert float(jax.grad(loss)(2.0)) == pytest.approx(float(loss(2.0001) - loss(1.9999)) / 2e-4, rel=1e-4)


def test_a_batch_of_soft_labels_with_no_weight_gives_zero():
    given = (np.ones((2, 3)), np.zeros(3)), np.ones((4, 2)), np.full((4, 3), 1 / 3)
    assert softmax.cost(*given, sample_weight=np.zeros(4)) == 0
    assert not softmax.grad(*given, sample_weight=np.zeros(4))[0].any()
