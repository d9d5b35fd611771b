import jax
import numpy as np
import pytest
import scipy.special
import scipy.stats
from sklearn.datasets import load_digits, load_iris
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from jaxml import gda
from tests.support import assert_close, classification

FORMS = ["shared", "full", "diag"]
X, Y = load_iris(return_X_y=True)


def reference(X, y, form):
    groups = [X[y == k].astype(float) for k in range(y.max() + 1)]
    priors, means = np.bincount(y) / len(y), np.array([group.mean(axis=0) for group in groups])
    covs = np.array([np.cov(group.T, bias=True) for group in groups])
    cov = {"shared": np.tensordot(priors, covs, 1), "full": covs, "diag": covs.diagonal(0, 1, 2)}[form]
    each = zip(means, [cov] * len(means) if form == "shared" else cov, strict=True)
    return (priors, means, cov), np.log(priors) + np.array(
        [scipy.stats.multivariate_normal(*p).logpdf(X) for p in each]
    ).T


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("data", [(X, Y), classification(20_000, 6, classes=40)], ids=["iris", "many classes"])
def test_agrees_with_the_formula(data, form):
    X, y = data
    params, joint = reference(X, y, form)
    model = gda.fit(X, y, covariance=form)
    assert_close(model.params, params, 1e-5)
    assert_close(model.predict_proba(X), scipy.special.softmax(joint, axis=1), 1e-4)
    assert_close(gda.log_likelihood(model.params, X, y), joint[np.arange(len(y)), y].sum(), 1e-5)


@pytest.mark.parametrize("form", FORMS)
def test_units_and_offsets_do_not_matter(form):
    raw = X * [1e6, 1e-6, 1, 1] + [0, 0, 1000, 0]
    expected = gda.fit(X, Y, covariance=form, shrinkage=0.2).predict_proba(X)
    assert_close(gda.fit(raw, Y, covariance=form, shrinkage=0.2).predict_proba(raw), expected, 1e-3)


@pytest.mark.parametrize("form", FORMS)
def test_a_column_that_was_constant_has_no_vote(form):
    X0 = X * [0, 1, 1, 1] + [0.1, 0, 0, 0]
    expected = scipy.special.softmax(reference(X[:, 1:], Y, form)[1], axis=1)
    assert_close(gda.fit(X0, Y, covariance=form).predict_proba(X), expected, 1e-4)


@pytest.mark.parametrize("form", FORMS)
def test_a_class_of_weight_zero_or_of_one_row(form):
    model = gda.fit(X, Y, covariance=form, sample_weight=Y < 2)
    expected = scipy.special.softmax(reference(X[:100], Y[:100], form)[1], axis=1)
    assert_close(model.predict_proba(X[:100]), np.pad(expected, [(0, 0), (0, 1)]), 1e-4)
    lonely = gda.fit(X, Y, covariance=form, sample_weight=np.arange(150) <= 100)
    np.testing.assert_array_equal(lonely.predict(X[:101]), Y[:101])


def test_a_class_on_a_line():
    rng = np.random.default_rng(0)
    X = np.concatenate([np.outer(rng.standard_normal(30), [1, 2]), rng.normal(3, 1, (30, 2))])
    y = np.repeat([0, 1], 30)
    model = gda.fit(X, y, covariance="full")
    assert np.isfinite(model.decision_function(X)).all()
    np.testing.assert_array_equal(model.predict(X), y)


def test_digits_agree_with_scikit_learn_despite_blank_pixels():
    X, y = load_digits(return_X_y=True)
    theirs = LinearDiscriminantAnalysis(solver="lsqr").fit(X[:1000], y[:1000])
    assert_close(gda.fit(X[:1000], y[:1000]).predict_proba(X), theirs.predict_proba(X), 1e-3)


def test_balanced_classes_have_equal_priors():
    model = gda.fit(X, Y, sample_weight=1 + Y, class_weight="balanced")
    assert_close(model.priors, np.full(3, 1 / 3), 1e-6)


def test_a_square_diagonal_covariance_must_be_named():
    model = gda.fit(X[:, :3], Y, covariance="diag")
    assert_close(gda.cost(model.params, X[:, :3], Y, covariance="diag"), model.info.cost, 1e-5)
    with pytest.raises(ValueError, match="covariance='diag'"):
        gda.cost(model.params, X[:, :3], Y)


def test_a_traced_diagonal_that_looks_shared_is_not_misread():
    X, y = classification(60, 2)
    model = gda.fit(X * np.where(y[:, None] == 0, [3, 1], [2, 3]), y, covariance="diag")
    assert np.isnan(jax.jit(gda.cost)(model.params, X, y))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["concrete", "jit"])
def test_a_column_that_depends_on_others_favours_no_class(wrap):
    wider = np.c_[X, X[:, 2], X[:, 0] - X[:, 1]]
    model = wrap(lambda X: gda.fit(X, Y, covariance="full"))(wider)
    expected = scipy.special.softmax(reference(X, Y, "full")[1], axis=1)
    np.testing.assert_allclose(model.predict_proba(wider), expected, atol=1e-4)


def test_the_rounding_of_the_means_does_not_decide_the_class():
    """The classes are 11 standard deviations apart, so a new row's class is plain."""
    rng, y = np.random.default_rng(0), np.arange(524) % 3
    X = np.float32((rng.standard_normal((524, 120)) + y[:, None]) * np.geomspace(0.01, 100, 120) + 3)
    assert np.mean(gda.fit(X[:24], y[:24], covariance="shared").predict(X[24:]) == y[24:]) > 0.99


@pytest.mark.parametrize("form", ["shared", "full"])
def test_far_more_columns_than_rows_give_what_a_traced_fit_does(form):
    """A concrete fit looks for the directions that vary among fewer candidates."""
    rng, y = np.random.default_rng(0), np.arange(24) % 3
    X = np.float32((rng.standard_normal((24, 120)) + y[:, None]) * np.geomspace(0.01, 100, 120) + 3)
    X[:, 5] = 2
    model, traced = gda.fit(X, y, covariance=form), jax.jit(lambda X: gda.fit(X, y, covariance=form))(X)
    assert_close(model.info.cost, traced.info.cost, 0.01)
    np.testing.assert_array_equal(model.predict(X), y)
