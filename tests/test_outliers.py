"""A mixture's component may collapse onto a few outliers, and a row of NaN has no class."""

import jax
import numpy as np
import pytest
import scipy.stats

from jaxml import anomaly, logistic, mixture, selection, svm
from tests.cases import CASES
from tests.support import classification

BLOBS = np.float32(np.random.default_rng(0).normal(size=(598, 2)) + 8 * (np.arange(598) % 2)[:, None])
OUTLIERS = {
    "one": [[999, 999]],
    "three apart": [[999, 999], [-500, 40], [70, -3000]],
    "a few together": [[999, 999], [1000, 999.5], [999.2, 998]],
    "a stand-in in one column": [[999, value] for value in np.linspace(-2, 2, 11)],
    "a repeated stand-in": [[9999, 9999]] * 9,
}


@pytest.mark.parametrize(("components", "covariance"), [(2, "full"), (3, "full"), (3, "diag"), (3, "shared")])
@pytest.mark.parametrize("name", OUTLIERS)
def test_a_mixture_detector_ranks_gross_outliers_first(name, components, covariance):
    X = np.float32(np.vstack([BLOBS, OUTLIERS[name]]))
    model = anomaly.fit(X, components=components, covariance=covariance, false_alarm_rate=0.02)
    scores = np.asarray(model.anomaly_score(X))
    assert scores[598:].min() > np.quantile(scores[:598], 0.99) and model.predict(X)[598:].all()


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_its_density_is_that_of_the_other_rows(wrap):
    model = wrap(lambda X: anomaly.fit(X, components=2))(np.float32(np.vstack([BLOBS, OUTLIERS["one"]])))
    each = [scipy.stats.multivariate_normal(x.mean(axis=0), np.cov(x.T, bias=True)) for x in (BLOBS[::2], BLOBS[1::2])]
    expected = -np.log(sum(normal.pdf(BLOBS) for normal in each) / 2)
    np.testing.assert_allclose(model.anomaly_score(BLOBS), expected, atol=0.01)


def test_a_small_cluster_that_is_no_outlier_keeps_its_component():
    X = np.float32(np.vstack([BLOBS, 50 + np.random.default_rng(1).normal(size=(20, 2))]))
    assert anomaly.fit(X, components=3).predict([[50.0, 50.0]]).tolist() == [0]


@pytest.mark.parametrize("covariance", ["full", "diag", "spherical"])
def test_a_mixture_tells_of_a_component_on_one_row(covariance):
    with pytest.warns(UserWarning, match="collapsed onto 1 row, which may be outliers"):
        mixture.fit(np.float32(np.vstack([BLOBS, OUTLIERS["one"]])), 3, covariance=covariance)


CLASSIFIERS = [
    case for case in CASES if "classes" in case.options and case.name != "naive_bayes"
]  # to which NaN is a gap


@pytest.mark.parametrize("case", CLASSIFIERS, ids=lambda case: case.name)
def test_a_traced_row_of_nan_has_no_class(case):
    model, X = case.fit(), case.X.copy()
    X[0, 1] = np.nan
    np.testing.assert_array_equal(jax.jit(model.predict)(X), [-1, *model.predict(X[1:])])


@pytest.mark.parametrize(
    ("classes", "blank"),
    [(np.float32([0, 1]), np.nan), (np.int8([-1, 1]), -128), (np.uint8([0, 1]), 255), (np.array([False, True]), False)],
)
def test_which_is_a_value_that_no_class_has(classes, blank):
    X, y = classification(60, 3)
    rows = np.float32([[np.nan, 0, 0]])
    for model in logistic.fit(X, classes[y]), selection.calibrate(svm.fit, X, classes[y], method="isotonic"):
        np.testing.assert_array_equal(jax.jit(model.predict)(rows), np.array([blank], classes.dtype), strict=True)
