import jax
import numpy as np
import pytest
import scipy.io
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score, roc_auc_score

from benchmarks import datasets
from jaxml import anomaly
from tests.support import assert_close

COV = np.array([[1, 0.8, 0], [0.8, 1, 0.3], [0, 0.3, 1]])
X = np.random.default_rng(0).multivariate_normal(np.zeros(3), COV, 2000).astype(np.float32)


def test_scores_threshold_and_explanation_follow_their_formulas():
    model, cov, d = anomaly.fit(X), np.cov(X.T, bias=True), X - X.mean(axis=0, dtype=float)
    scores = -scipy.stats.multivariate_normal(cov=cov).logpdf(d)
    assert_close(model.anomaly_score(X), scores, 1e-5)
    assert model.threshold == pytest.approx(np.sort(scores)[-21:-19].mean(), rel=1e-5)
    assert model.predict(X).sum() == 20
    slopes = np.linalg.solve(cov[1:, 1:], cov[1:, 0])
    assert_close(model.explain(X)[:, 0], (d[:, 0] - d[:, 1:] @ slopes) / np.sqrt(cov[0, 0] - cov[0, 1:] @ slopes), 1e-5)
    assert_close(anomaly.fit(X, covariance="diag").explain(X), d / d.std(axis=0), 1e-5)
    assert not anomaly.fit(X, false_alarm_rate=0).predict(X).any()
    assert model.with_threshold(0).predict(X).all()
    assert jax.jit(model.predict)(np.float32([[0, 0, 0], [0, np.nan, 0]])).tolist() == [0, 1]


@pytest.mark.parametrize("covariance", ["full", "diag"])
def test_a_change_in_a_constant_column_is_flagged(covariance):
    model = anomaly.fit(X * [1, 1, 0] + 5, covariance=covariance)
    assert model.predict([[5, 5, 5], [5, 5, 5.01]]).tolist() == [0, 1]
    assert model.explain([[5, 5, 5.01]]).argmax() == 2
    assert not anomaly.fit(0 * X + 5, covariance=covariance).predict([[5, 5, 5]]).any()


def test_hundreds_of_columns_do_not_underflow():
    wide = 100 * np.random.default_rng(0).standard_normal((300, 900))
    model = anomaly.fit(wide, covariance="diag")
    assert_close(model.anomaly_score(wide), -scipy.stats.norm(wide.mean(0), wide.std(0)).logpdf(wide).sum(1), 1e-5)


def test_a_mixture_flags_the_gap_between_clusters():
    two = X + 20 * (np.arange(2000) % 2)[:, None] * np.float32([0, 0, 1])
    model = anomaly.fit(two, components=2)
    assert model.predict([[0, 0, 0], [0, 0, 20], [0, 0, 9]]).tolist() == [0, 0, 1]
    assert model.explain([[0, 0, 9], [0, 0, 11]])[:, 2].round().tolist() == pytest.approx([10, -10], abs=1)


def test_a_robust_fit_ignores_a_third_of_the_rows():
    dirty = X.copy()
    dirty[:600] = 0.3 * X[:600] + [4, -4, 0]
    dirty[600] = 1e6
    model = anomaly.fit(dirty, robust=True)
    assert_close(model.density.cov, np.cov(X[601:].T), 0.1)
    assert model.anomaly_score(dirty[:601]).min() > model.anomaly_score(dirty[601:]).max()
    assert_close(anomaly.fit(X, robust=True).density.cov, np.cov(X.T), 0.05)
    units = np.float32([1e3, 1, 1e-3])
    assert_close(anomaly.fit(dirty * units, robust=True).density.cov / np.outer(units, units), model.density.cov, 1e-3)

    def mean(X, w):
        return anomaly.fit(X, robust=True, sample_weight=w).density.mean[0]

    pull = jax.jit(jax.grad(mean))(dirty, np.full(2000, 1e-3))
    assert not pull[:601].any()
    assert pull[:, 0].sum() == pytest.approx(1, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "robust", "least"),
    [
        ("cardio", False, 0.895),
        ("thyroid", False, 0.933),
        ("shuttle", False, 0.981),
        ("mammography", False, 0.859),
        ("thyroid", True, 0.98),
    ],
)
def test_public_data(name, robust, least):
    X, y = datasets.anomalies(name).values()
    assert roc_auc_score(y, anomaly.fit(X, robust=robust).anomaly_score(X)) > least


@pytest.mark.parametrize(("name", "published"), [("ex8data1", 0.875), ("ex8data2", 0.615385)])
def test_published_exercises(name, published):
    data = scipy.io.loadmat(datasets.path(f"coursera-ml/{name}.mat"))
    model = anomaly.fit(data["X"], covariance="diag").calibrate(data["Xval"], data["yval"])
    assert f1_score(data["yval"], model.predict(data["Xval"])) >= published - 1e-6


@given(st.lists(st.tuples(st.integers(0, 6), st.booleans()), min_size=12, max_size=12), st.booleans())
def test_the_selected_threshold_is_the_best_of_all(rows, traced):
    scores, y = np.float32([0.1 * score for score, _ in rows]), np.array([True] + [label for _, label in rows[1:]])
    threshold, f1 = (jax.jit(anomaly.select_threshold) if traced else anomaly.select_threshold)(scores, y)
    assert f1 == pytest.approx(max(f1_score(y, scores >= cut) for cut in scores))
    assert f1 == pytest.approx(f1_score(y, scores >= threshold))


def test_tied_and_very_close_scores():
    assert anomaly.select_threshold([0.1, 0.1, 0.2, 0.2, 0.2], [0, 0, 0, 1, 1]) == pytest.approx((0.15, 0.8))
    close = np.array([1, np.nextafter(1, 2), np.inf])
    assert anomaly.select_threshold(close, [0, 1, 1]) == (close[1], 1)


def test_bad_arguments_name_their_cause():
    with pytest.raises(ValueError, match="no anomaly"):
        anomaly.select_threshold([1, 2], [0, 0])
    with pytest.raises(ValueError, match=r"y holds -1.*\[0, 1\]"):
        anomaly.select_threshold([1, 2], [-1, 1])
    with pytest.raises(ValueError, match="scores holds NaN in row 1"):
        anomaly.select_threshold([1, np.nan], [0, 1])
    with pytest.raises(ValueError, match="components=1"):
        anomaly.fit(X, robust=True, components=2)
    with pytest.raises(ValueError, match="not NaN"):
        anomaly.fit(X).with_threshold(np.nan)


def test_a_category_that_the_central_half_lacks_does_not_set_the_threshold():
    rng = np.random.default_rng(0)
    for shares in [0.34, 0.33, 0.33], [0.45, 0.45, 0.1]:
        table = np.c_[rng.normal(size=2000), np.eye(3)[rng.choice(3, 2000, p=shares)][:, 1:]]
        assert anomaly.fit(table, robust=True).predict(table + np.array([20, 0, 0])).all()
