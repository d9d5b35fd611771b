"""Lost digits, seeds, habits from scikit-learn, and messages that name the step or the column."""

import functools
import warnings

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn.exceptions

import jaxml
import jaxml.sklearn
from jaxml import anomaly, cofi, features, gaussian, kmeans, linear, logistic, metrics, quantize, selection, softmax
from tests.support import assert_close, classification

X, Y = classification(60, 3)
TIMES = 1.7e9 + 0.1 * np.arange(400)[:, None]
HALVES = np.arange(400) // 200

CASTS = {
    "polynomial": lambda x: features.polynomial(x, 1),
    "polynomial in a chain": lambda x: jaxml.chain(functools.partial(features.polynomial, degree=1), gaussian.fit)(x),
    "silhouette": lambda x: metrics.silhouette(x, HALVES),
    "quantize.fit": lambda x: quantize.fit(x, 2),
    "quantize.cost": lambda x: quantize.cost([0.0], x),
    "kmeans.step": lambda x: kmeans.step(x[:2], x),
    "kmeans.assign": lambda x: kmeans.assign(x[:2], x),
    "kmeans.cost": lambda x: kmeans.cost(x[:2], x),
    "linear.cost": lambda x: linear.cost(([1.0], 0.0), x, HALVES),
    "its y": lambda x: linear.cost(([1.0], 0.0), HALVES[:, None], x),
    "sparse": lambda x: linear.cost(([1.0], 0.0), scipy.sparse.csr_array(x), HALVES),
    "a traced l2": lambda x: jax.jit(lambda l2: linear.fit(x, HALVES, l2=l2))(1.0),
    "a column with gaps": lambda x: features.encode(np.append(x, [[np.nan]], axis=0)),
    "ratings": lambda x: cofi.Ratings.from_triples(np.arange(400), HALVES, x),
    "a traced metric": lambda x: jax.jit(lambda y: metrics.r2(x, y))(x),
    "a threshold": lambda x: jax.jit(lambda y: anomaly.select_threshold(x, y))(HALVES),
}


@pytest.mark.parametrize("name", CASTS)
def test_every_cast_to_float32_says_when_it_wipes_out_a_column(name):
    CASTS[name](TIMES - 1.7e9)
    with pytest.raises(jaxml.PrecisionWarning, match="float32 cannot hold the variation"):
        CASTS[name](TIMES)


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_a_cast_says_when_it_wipes_out_the_difference_of_two_columns(dtype):
    rng = np.random.default_rng(0)
    start, share = rng.uniform(1.7e9, 1.73e9, 400), rng.uniform(size=400)

    def events(duration):
        return pd.DataFrame({"start": start, "guests": HALVES, "end": start + duration}).astype(dtype)

    for duration in 86_400 * share, 60, 0:  # a difference that float32 holds, and two that do not vary
        linear.fit(events(duration), share)
    with pytest.raises(jaxml.PrecisionWarning, match="the difference of X columns 'start' and 'end'"):
        linear.fit(events(60 * share), share, fit_intercept=False)


def test_integers_that_float64_cannot_hold_are_named(x64):
    whole = 2**62 + np.arange(400)[:, None]
    for table in whole, pd.DataFrame(whole):
        for fit in features.standardize, features.encode:
            with pytest.raises(jaxml.PrecisionWarning, match="float64 cannot hold the variation of X column 0"):
                fit(table)


def test_each_seed_and_generator_has_draws_of_its_own():
    sample = functools.partial(gaussian.fit(X).sample, m=2)
    keys = [5, 2**32 + 5, np.int64(2**33 + 5), -5, jax.random.key(5, impl="rbg"), jax.random.key(6, impl="rbg")]
    assert len({float(sample(key)[0, 0]) for key in keys}) == len(keys)
    assert_close(sample(5), sample(jax.random.key(5)), 0)
    for key in 5, -5, keys[-1]:
        assert_close(jax.jit(sample)(key), sample(key), 1e-5)
    assert kmeans.fit(X, 2, key=keys[-1]).info.converged
    with pytest.raises(ValueError, match="key must fit in 64 bits"):
        sample(2**64)


@pytest.mark.parametrize(
    ("call", "ours"),
    [
        (lambda: logistic.fit(X, Y, C=1), "l2=1/C"),
        (lambda: jaxml.chain(features.standardize, softmax.fit)(X, Y, max_iter=9), "max_steps"),
        (lambda: kmeans.fit(X, n_clusters=2), "k"),
        (lambda: selection.cross_validate(logistic.fit, X, Y, cv=3), "folds"),
        (lambda: selection.cross_validate(logistic.fit, X, Y, grid={"C": [1]}), "l2=1/C"),
        (lambda: selection.bootstrap(linear.fit, X, Y, n_resamples=3), "resamples"),
        (lambda: metrics.f1(Y, Y, pos_label=0), "positive"),
    ],
)
def test_a_keyword_of_scikit_learns_is_answered_with_ours(call, ours):
    with pytest.raises(TypeError, match=rf"takes no keyword.*Use {ours}\."):
        call()


def test_a_numpy_step_is_cross_validated_at_any_size_and_named_where_it_is_traced():
    X, y = classification(2000, 60)
    fit, grid = jaxml.chain(features.standardize, np.tanh, logistic.fit), {"l2": np.logspace(-1, 2, 8)}
    expected = selection.cross_validate(fit, X, y, grid={"l2": grid["l2"][:1]}).scores
    found = selection.cross_validate(fit, X, y, grid=grid).scores[:1]
    np.testing.assert_array_equal(np.rint(400 * found), np.rint(400 * expected))  # the rows that each fold got right
    with pytest.raises(TypeError, match=r"Step 1 of the chain, tanh,.*jax\.numpy"):
        selection.bootstrap(fit, X, y, resamples=2)
    with pytest.raises(ValueError, match="Step 1 of the chain, fit, raised"):
        jaxml.chain(features.standardize, functools.partial(kmeans.fit, k=0), logistic.fit)(X, y)


def test_separable_classes_name_the_column():
    table = pd.DataFrame(X, columns=list("abc"))
    rare = table.assign(deck=np.where((Y == 1) & (np.arange(60) < 9), "top", "main"))
    encode = functools.partial(features.encode, drop_first=True)
    fits = [
        (lambda: logistic.fit(table.assign(leak=1000.0 * Y), Y, l2=0), "'leak'"),
        (lambda: jaxml.chain(encode, features.standardize, logistic.fit)(rare, Y, l2=0), "'deck=top'"),
        (lambda: softmax.fit(scipy.sparse.csr_array(np.c_[0 * Y, X, Y]), Y, l2=0), "4"),
    ]
    for fit, column in fits:
        with pytest.warns(jaxml.ConvergenceWarning, match=rf"separated mainly by X column {column}\."):
            fit()


def test_estimators_take_one_weight_and_warn_as_scikit_learn_does():
    for estimator in jaxml.sklearn.Ridge, jaxml.sklearn.LogisticRegression:
        one, each = (estimator().fit(X, Y, sample_weight=w).coef_ for w in (3, np.full(60, 3)))
        assert_close(one, each, 0)
    means = jaxml.sklearn.KMeans(2, random_state=0).fit(X, sample_weight=2.0)
    assert means.score(X, sample_weight=2.0) == pytest.approx(-means.inertia_, rel=1e-4)
    for category in sklearn.exceptions.ConvergenceWarning, jaxml.ConvergenceWarning:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.simplefilter("error", category)
            with pytest.raises(category):
                jaxml.sklearn.LogisticRegression(max_iter=1).fit(X, Y)
