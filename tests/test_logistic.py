import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import PolynomialFeatures

from benchmarks import datasets, objectives
from jaxml import ConvergenceWarning, PrecisionWarning, Status, logistic
from tests.support import assert_close, classification, excess_cost, newton

X, Y = classification(300, 5)


def course(name):
    table = np.loadtxt(datasets.path(f"coursera-ml/{name}.txt"), delimiter=",")
    return table[:, :2], table[:, 2].astype(int)


def test_published_admissions():
    X, y = course("ex2data1")
    zero = np.zeros(2), 0.0
    assert logistic.cost(zero, X, y) == pytest.approx(0.693, abs=5e-4)
    coef, intercept = logistic.grad(zero, X, y)
    np.testing.assert_allclose([intercept, *coef], [-0.1, -12.0092, -11.2628], atol=1e-4)
    model = logistic.fit(X, y, l2=0)
    assert model.info.cost == pytest.approx(0.203, abs=5e-4)
    np.testing.assert_allclose([model.intercept, *model.coef], [-25.161, 0.206, 0.201], atol=1e-3)
    assert np.sum(model.predict(X) == y) == 89


def test_published_microchips():
    X, y = course("ex2data2")
    X = PolynomialFeatures(6, include_bias=False).fit_transform(X)
    assert logistic.cost((np.ones(27), 1.0), X, y, l2=10) == pytest.approx(3.16, abs=5e-3)
    assert np.mean(logistic.fit(X, y).predict(X) == y) == pytest.approx(0.831, abs=1e-3)


@pytest.mark.parametrize("class_weight", [None, "balanced", {0: 3.0}])
def test_agrees_with_scikit_learn(class_weight):
    w = np.random.default_rng(0).uniform(0, 2, len(X))
    theirs = LogisticRegression(C=0.5, solver="newton-cholesky", tol=1e-12, class_weight=class_weight)
    theirs.fit(X.astype(float), Y, w)
    ours = logistic.fit(X, Y, l2=2, sample_weight=w, class_weight=class_weight)
    assert_close(ours.coef, theirs.coef_[0], 1e-4)
    assert_close(ours.predict_proba(X), theirs.predict_proba(X), 1e-4)
    traced = jax.jit(lambda y, w: logistic.cost(ours.params, X, y, l2=2, sample_weight=w, class_weight=class_weight))
    assert_close(traced(Y, w), ours.info.cost, 1e-5)


def test_cost_and_log_likelihood_follow_the_formula():
    params = np.linspace(-1, 1, 5), 0.3
    assert_close(logistic.cost(params, X, Y, l2=3), objectives.linear(*params, X, Y, 3), 1e-6)
    assert_close(logistic.log_likelihood(params, X, Y), -300 * objectives.linear(*params, X, Y, 0), 1e-6)


@pytest.mark.parametrize(("score", "expected"), [(-1000.0, (1000, -1, 0)), (0.0, (np.log(2), -0.5, 0.25))])
def test_derivatives_at_extreme_and_zero_scores(score, expected):
    def cost(b):
        return logistic.cost((np.zeros(1), b), [[0.0]], [1])

    np.testing.assert_allclose([cost(score), jax.grad(cost)(score), jax.hessian(cost)(score)], expected, rtol=1e-6)


@given(st.integers(0, 999), st.lists(st.integers(-6, 6), min_size=5, max_size=5), st.sampled_from([0, 1e-3, 1, 100]))
def test_units_and_offsets_do_not_matter(seed, exponents, l2):
    X, y = classification(300, 5, seed=seed)
    X = ((X + np.array([0, 1e3, -30, 0, 5])) * 10.0 ** np.array(exponents)).astype(np.float32)
    assert excess_cost(logistic.fit(X, y, l2=l2), X, y, l2) < 1e-6


def changed(column, values):
    new = X.copy()
    new[:, column] = values
    return new


HARD = {
    "scale and offset": X * np.float32([1e4, 1, 1, 1, 1]) + np.float32([0, 1e4, 0, 0, 0]),
    "repeated column": changed(1, X[:, 0]),
    "nearly repeated column": changed(1, X[:, 0] + 1e-3 * X[:, 1]),
    "constant column": changed(1, 7.3),
    "outlier": changed(0, np.where(np.arange(300) == np.argmax(X[:, 0]), 1e6, X[:, 0])),
    "heavy tails": np.exp(3 * X),
    "powers": np.vander(X[:, 0] + 5, 6)[:, :5].astype(np.float32),
}


@pytest.mark.parametrize("l2", [0.0, 1.0])
@pytest.mark.parametrize("name", HARD)
def test_hard_columns(name, l2):
    assert excess_cost(logistic.fit(HARD[name], Y, l2=l2), HARD[name], Y, l2) < 1e-6


@pytest.mark.parametrize("l2", [1e-3, 1.0])
def test_raw_breast_cancer(l2):
    X, y = load_breast_cancer(return_X_y=True)
    assert excess_cost(logistic.fit(X, y, l2=l2), X, y, l2) < 1e-6


def test_tall_sorted_data_with_rare_columns_and_few_positives():
    X, _ = classification(60_000, 40)
    rng = np.random.default_rng(0)
    X[:, :10] = 50 * (rng.random((60_000, 10)) < 2e-4)
    y = (rng.logistic(size=60_000) < X[:, 10] - X[:, 11] + X[:, 0] / 10 - 6).astype(int)
    order = np.argsort(y)
    model = logistic.fit(X[order], y[order])
    assert excess_cost(model, X, y) < 1e-6
    assert model.info.steps < 60


@pytest.mark.parametrize("scale", [1, 100, np.logspace(-2, 3, 900)], ids=["unit", "large", "mixed"])
def test_more_columns_than_rows(scale):
    X, y = classification(80, 900)
    X = (X * scale).astype(np.float32)
    assert excess_cost(logistic.fit(X, y), X, y) < 1e-5


def test_without_intercept():
    model = logistic.fit(X + 1, Y, fit_intercept=False)
    assert model.intercept == 0
    assert_close(model.coef, newton(X + 1, Y, fit_intercept=False)[0], 1e-4)


def test_separable_classes_are_reported():
    with pytest.warns(ConvergenceWarning, match=r"separable.*l2"):
        model = logistic.fit([[-2], [-1], [1], [2]], [0, 0, 1, 1], l2=0)
    assert model.info.status is Status.SEPARABLE
    assert 0 < model.coef[0] < 100


def test_a_category_with_one_class_is_separable_too():
    pure = changed(4, (Y == 1) & (np.arange(300) < 12))
    with pytest.warns(ConvergenceWarning, match="separable"):
        logistic.fit(pure, Y, l2=0)
    assert logistic.fit(pure, Y, l2=0.1).info.converged


def test_weights_that_leave_one_class_are_reported():
    with pytest.warns(ConvergenceWarning, match="one class"):
        model = logistic.fit(X, Y, sample_weight=Y)
    assert (model.predict(X) == 1).all()


def test_a_tolerance_below_rounding_stalls():
    with pytest.warns(ConvergenceWarning, match="stalled"):
        model = logistic.fit(X, Y, tol=1e-12)
    assert model.info.status is Status.STALLED
    assert excess_cost(model, X, Y) < 1e-9


def test_a_far_start_and_a_warm_start():
    model = logistic.fit(X, Y, init=(np.full(5, -300.0), 50.0))
    assert excess_cost(model, X, Y) < 1e-6
    assert logistic.fit(X, Y, init=model.params).info.steps <= 2


def test_sgd_is_textbook_gradient_descent():
    A, theta = np.column_stack([X, np.ones(300)]), np.zeros(6)
    for _ in range(25):
        theta -= 0.3 * (A.T @ (1 / (1 + np.exp(-A @ theta)) - Y) + np.append(theta[:5], 0)) / 300
    model = logistic.fit(X, Y, optimizer=optax.sgd(0.3), max_steps=25, tol=0)
    assert_close(np.append(*model.params), theta, 1e-5)


@pytest.mark.parametrize("labels", [["no", "yes"], [2**40 + 5, 2**41 + 5], [False, True], [-1, 1], [0.5, 1.5]])
def test_labels_come_back_exactly(labels):
    expected = np.array(labels)[np.asarray(logistic.fit(X, Y).predict(X))]
    for y in np.array(labels)[Y], pd.Series(np.array(labels)[Y]).astype("category"), [labels[i] for i in Y]:
        model = logistic.fit(X, y)
        assert model.classes.tolist() == labels
        assert model.predict(X).tolist() == expected.tolist()


def test_threshold():
    model = logistic.fit(X, Y)
    np.testing.assert_array_equal(model.predict(X, threshold=0.8), model.predict_proba(X)[:, 1] >= 0.8)


@pytest.mark.parametrize(
    ("y", "options", "error", "message"),
    [
        (np.ones(300), {}, ValueError, "only one class"),
        (np.arange(300) % 3, {}, ValueError, "3 classes.*softmax"),
        (Y[1:], {}, ValueError, "300 rows but y has 299"),
        (X[:, 0], {}, ValueError, "continuous"),
        (np.eye(2)[Y], {}, ValueError, "one-hot"),
        (["a", "b", None] * 100, {}, ValueError, "missing value in row 2"),
        (["a", "b", np.nan] * 100, {}, ValueError, "missing value in row 2"),
        (pd.array([1, 0, None] * 100, "Int64"), {}, ValueError, "missing value in row 2"),
        (["a", 1] * 150, {}, TypeError, "mixes"),
        (Y, {"classes": [1, 2]}, ValueError, "holds 0 in row"),
        (Y, {"class_weight": {"1": 2}}, ValueError, "class_weight names '1'"),
        (Y, {"class_weight": {1: -2}}, ValueError, "class_weight"),
    ],
)
def test_bad_labels(y, options, error, message):
    with pytest.raises(error, match=message):
        logistic.fit(X, y, **options)


def test_a_wiped_out_column_is_named():
    frame = pd.DataFrame(X.astype(float), columns=list("abcde")).assign(c=lambda f: f.c + 1e9)
    with pytest.warns(PrecisionWarning, match="column 'c'"):
        logistic.fit(frame, Y)


def test_bootstrap_in_nested_vmaps():
    counts = np.random.default_rng(0).poisson(1, (8, 300))
    fits = jax.vmap(lambda l2: jax.vmap(lambda w: logistic.fit(X, Y, l2=l2, sample_weight=w))(counts))
    models = fits(jnp.array([0.0, 4.0, -1.0]))
    assert models.predict_proba(X).shape == (3, 8, 300, 2)
    assert (models[2].info.status == Status.INVALID_INPUT).all()
    assert "16 of 24: The fit converged" in models.info.message
    for i, j in (0, 0), (1, 7):
        assert_close(models[i, j].coef, newton(X, Y, 4 * i, counts[j])[0], 2e-4)


def test_first_and_second_derivatives_in_the_penalty_in_float32():
    raw, probe = HARD["scale and offset"], np.array([1e4, 1, 1, 0, 0])
    at = [newton(raw, Y, l2)[0] @ probe for l2 in (19.9, 20, 20.1)]
    first, second = jax.jvp(jax.grad(lambda l2: logistic.fit(raw, Y, l2=l2).coef @ probe), (20.0,), (1.0,))
    assert first == pytest.approx((at[2] - at[0]) / 0.2, rel=1e-3)
    assert second == pytest.approx((at[2] - 2 * at[1] + at[0]) / 0.01, rel=1e-3)


def test_labels_have_no_gradient_and_text_cannot_be_traced():
    with pytest.raises(TypeError, match="no gradient"):
        jax.grad(lambda y: logistic.fit(X, y).intercept)(Y.astype(float))
    with pytest.raises(TypeError, match="cannot be returned under jit"):
        jax.jit(logistic.fit(X, np.array(["a", "b"])[Y]).predict)(X)


@pytest.mark.parametrize("code", [1e6, -1e7, 1e12])
def test_a_code_for_a_missing_value_hides_no_column(code):
    X, y = classification(200, 4)
    for row in np.argmin(y), np.argmax(y):  # one of them sits far on its own side
        spoilt = X.copy()
        spoilt[row, 1] = code
        model = logistic.fit(spoilt, y)
        assert model.info.cost <= logistic.cost(logistic.fit(X, y).params, spoilt, y, l2=1) + 1e-6
        assert model.info.cost <= logistic.fit(X * [1, 0, 1, 1], y).info.cost + 1e-6
