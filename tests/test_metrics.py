import functools

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference

from jaxml import metrics

RATES = {"precision": "precision_score", "recall": "recall_score", "f1": "f1_score"}


def draw(seed, classes):
    rng = np.random.default_rng(seed)
    y = rng.permutation(np.arange(40) % classes)
    p = rng.integers(1, 5, (40, classes)) + np.eye(classes)[y]  # with ties
    p /= p.sum(axis=1, keepdims=True)
    return y, p, rng.integers(1, 9, 40) / 4 if seed % 2 else None


def check(ours, theirs, y, predicted, w):
    expected = theirs(y, predicted, sample_weight=w)
    for function in ours, traced(ours):
        np.testing.assert_allclose(function(y, predicted, sample_weight=w), expected, rtol=1e-5, atol=1e-7)


traced = functools.cache(jax.jit)
partial = functools.cache(functools.partial)


@given(st.integers(0, 999))
def test_two_classes_agree_with_scikit_learn(seed):
    y, p, w = draw(seed, 2)
    for ours, theirs in (RATES | {"accuracy": "accuracy_score", "confusion_matrix": "confusion_matrix"}).items():
        check(getattr(metrics, ours), getattr(reference, theirs), y, p.argmax(axis=1), w)
    check(metrics.log_loss, reference.log_loss, y, p[:, 1], w)
    check(metrics.roc_auc, reference.roc_auc_score, y, p[:, 1], w)
    check(metrics.average_precision, reference.average_precision_score, y, p[:, 1], w)
    assert metrics.roc_auc(y, p) == metrics.roc_auc(y, p[:, 1])


@given(st.integers(0, 999), st.sampled_from(["macro", "micro", "weighted", None]))
def test_many_classes_agree_with_scikit_learn(seed, average):
    y, p, w = draw(seed, 4)
    for ours, theirs in RATES.items():
        theirs = partial(getattr(reference, theirs), average=average, zero_division=0)
        check(partial(getattr(metrics, ours), average=average, classes=4), theirs, y, p.argmax(axis=1), w)
    check(metrics.log_loss, reference.log_loss, y, p, w)
    check(metrics.roc_auc, partial(reference.roc_auc_score, multi_class="ovr"), y, p, w)


@given(st.integers(0, 999))
def test_regression_agrees_with_scikit_learn(seed):
    _, p, w = draw(seed, 3)
    check(metrics.rmse, reference.root_mean_squared_error, p[:, 0], p[:, 1], w)
    check(metrics.r2, reference.r2_score, p[:, 0], p[:, 1], w)


def test_offsets_and_close_scores_survive_float32():
    y, predicted = 1e9 + np.array([0.0, 1, 2]), 1e9 + np.array([0.0, 1, 3])
    assert metrics.r2(y, predicted) == pytest.approx(0.5)
    assert metrics.roc_auc([0, 1, 1], y) == 1
    assert metrics.accuracy([2**40 + 5, 2**41 + 5], [2**41 + 5, 2**41 + 5]) == 0.5


def test_labels_of_any_type_and_the_positive_class():
    y, predicted = pd.Series(["ham", "spam", "spam"]), ["ham", "spam", "ham"]
    assert (metrics.precision(y, predicted), metrics.precision(y, predicted, positive="ham")) == (1, 0.5)
    assert metrics.confusion_matrix(y, predicted).tolist() == [[1, 0], [1, 1]]
    assert metrics.roc_auc(y, [0.1, 0.2, np.inf], positive="ham") == 0


def test_edge_cases():
    assert np.isfinite(metrics.log_loss([0, 1], [1.0, 0.0]))
    assert metrics.rmse([1, np.nan], [3, 0], sample_weight=[1, 0]) == 2
    assert np.isnan(jax.jit(metrics.f1)(np.array([0, 2]), np.array([0, 1])))
    assert np.isnan(jax.jit(metrics.roc_auc)(np.array([0, 1]), np.array([0, np.nan])))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: metrics.accuracy([0, 1], [0]), ValueError, "lengths"),
        (lambda: metrics.accuracy([], []), ValueError, "no rows"),
        (lambda: metrics.accuracy(["0", "1"], [0, 1]), TypeError, "wrong type"),
        (lambda: metrics.accuracy([0, 1, 1], [0.1, 0.7, 0.8]), ValueError, "continuous"),
        (lambda: metrics.f1([0, 1], [0, 1], positive=2), ValueError, "positive is 2"),
        (lambda: metrics.f1([0, 1], [0, 1], average="mean"), ValueError, "average"),
        (lambda: metrics.log_loss([0, 1], [-1.0, 2.0]), ValueError, "probabilities"),
        (lambda: metrics.log_loss(["a", "b"], np.eye(3)[:2]), ValueError, "classes="),
        (lambda: metrics.roc_auc([1, 1], [0.1, 0.2]), ValueError, "one class"),
        (lambda: metrics.rmse([1, 2], [1, np.nan]), ValueError, "y_pred holds NaN.* row 1"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_silhouette_agrees_with_scikit_learn():
    rng = np.random.default_rng(0)
    labels = np.append(rng.integers(4, size=1499), 4)  # the last row is alone
    X = (rng.standard_normal((1500, 6)) + labels[:, None] + 1e4 * (labels[:, None] > 1)).astype(np.float32)
    names, w = np.array(list("abcde"))[labels], rng.integers(3, size=1500)
    assert metrics.silhouette(X, names) == pytest.approx(reference.silhouette_score(X.astype(float), labels), abs=1e-5)
    weighted = jax.jit(lambda *data: metrics.silhouette(*data, classes=5, sample_weight=w))(X, labels)
    assert weighted == pytest.approx(
        reference.silhouette_score(X.repeat(w, 0).astype(float), labels.repeat(w)), abs=1e-5
    )
    with pytest.raises(ValueError, match="labels has only one class"):
        metrics.silhouette(X, 0 * labels)


def test_adjusted_rand_agrees_with_scikit_learn():
    rng = np.random.default_rng(0)
    first, w = rng.integers(5, size=300), rng.integers(3, size=300)
    for second in np.where(rng.random(300) < 0.3, 7, first), rng.integers(200, size=300), -first, 0 * first:
        assert metrics.adjusted_rand(first.astype(str), second) == pytest.approx(
            reference.adjusted_rand_score(first, second)
        )
        weighted = jax.jit(lambda *pair: metrics.adjusted_rand(*pair, sample_weight=w))(first, second)
        assert weighted == pytest.approx(reference.adjusted_rand_score(first.repeat(w), second.repeat(w)), abs=1e-5)


def test_extreme_labels_and_values():
    large = np.array([2**62 + 1, 2**62 + 2])
    assert metrics.f1(large.astype(np.uint64), large[::-1]) == 0
    with pytest.raises(TypeError, match="cannot hold"):
        jax.jit(lambda y: metrics.accuracy(large, y))(np.array([1, 2]))
    with pytest.raises(ValueError, match="continuous"):
        metrics.accuracy([0, 1], [0.2, 0.8])
    for unit in 1e-25, 1e20:
        assert metrics.rmse([3 * unit, 0], [0, 4 * unit]) == pytest.approx(12.5**0.5 * unit, rel=1e-6, abs=0)
        assert metrics.r2([unit, 3 * unit], [unit, 2 * unit]) == pytest.approx(0.5)


LEVELS = ["low", "mid", "high"]


@pytest.mark.parametrize(
    ("call", "value", "message"),
    [
        (lambda: metrics.precision([0, 1], [0, 0]), 0, "precision is undefined.*never predicted"),
        (lambda: metrics.recall([0, 0], [0, 1]), 0, "recall is undefined.*not in y_true"),
        (lambda: metrics.f1([0, 0], [0, 0]), 0, "f1 is undefined"),
        (lambda: metrics.f1([0, 1], [0, 1], sample_weight=[1, 0]), 0, "f1 is undefined"),
        (lambda: metrics.f1(["ham"] * 2, ["ham"] * 2), 1, r"only class is \['ham'\].*positive="),
        (lambda: metrics.f1(["ham"] * 2, ["ham"] * 2, positive="spam"), 0, "f1 is undefined"),
        (lambda: metrics.average_precision(["ham"] * 2, [0.1, 0.2]), 1, "only class"),
        (lambda: metrics.precision([0, 1, 2], [0, 1, 1], average="macro"), 0.5, "precision is undefined for a class"),
        (lambda: metrics.f1([0, 1], [0, 1], average=None, classes=3), [1, 1, 0], "f1 is undefined for a class"),
        (lambda: metrics.confusion_matrix(["ham"], ["ham"]), [[1]], "1 × 1"),
        (lambda: metrics.r2([2, 2], [2, 2]), 1, "r2 is undefined"),
        (lambda: metrics.r2([2, 2], [2, 3]), 0, "r2 is undefined"),
        (lambda: metrics.adjusted_rand([0, 0], [1, 1]), 1, "adjusted_rand is undefined"),
        (lambda: metrics.adjusted_rand([0, 1, 2], [1, 0, 2]), 1, "adjusted_rand is undefined"),
        (lambda: metrics.silhouette([[0], [1], [3]], [0, 1, 2]), 0, "silhouette is undefined"),
        (lambda: metrics.silhouette([[0], [1], [3]], [0, 0, 0], classes=2), np.nan, "silhouette is undefined"),
        (lambda: metrics.log_loss([1, 2], np.full((2, 3), 1 / 3)), np.log(3), "among 0 to 2"),
        (lambda: metrics.log_loss(LEVELS, 0.05 + 0.85 * np.eye(3), classes=LEVELS), -np.log(0.05), "sorted order"),
        (lambda: metrics.confusion_matrix(LEVELS, LEVELS, classes=LEVELS), np.eye(3), "sorted order"),
        (lambda: metrics.log_loss(pd.Categorical(LEVELS, LEVELS, True), np.full((3, 3), 1 / 3)), np.log(3), "sorted"),
        (lambda: metrics.log_loss(LEVELS, pd.DataFrame(1 / 3, range(3), LEVELS)), np.log(3), "y_pred's columns"),
        (lambda: metrics.roc_auc(["b", "a"], [1, 0], classes=["b", "a"]), 1, "sorted order"),
    ],
)
def test_a_score_that_is_undefined_or_ambiguous_warns(call, value, message):
    with pytest.warns(UserWarning, match=message):
        np.testing.assert_allclose(call(), value, rtol=1e-6)


@pytest.mark.filterwarnings("error")
def test_a_score_that_is_defined_is_quiet():
    assert metrics.f1([0, 1], [0, 0]) == 0
    assert metrics.f1([1, 1], [1, 1]) == metrics.f1(LEVELS, LEVELS, average="macro", classes=LEVELS) == 1
    assert metrics.adjusted_rand([0, 0, 1], [1, 1, 0]) == 1
    assert metrics.silhouette([[0], [0], [5], [5]], [0, 0, 1, 1], classes=10**6, sample_weight=[0.25] * 4) == 1
    for label, expected in (0, [[2, 0], [0, 0]]), (True, [[0, 0], [0, 2]]):
        y = np.full(2, label)
        assert metrics.confusion_matrix(y, y).tolist() == jax.jit(metrics.confusion_matrix)(y, y).tolist() == expected
    assert metrics.log_loss([0, 1], [1 - 1e-10, 1]) == pytest.approx(-np.log(1e-10) / 2)


@pytest.mark.parametrize("name", RATES)
def test_scoring_one_of_many_classes_by_default_warns(name):
    rate, y, predicted = getattr(metrics, name), list("aabbc"), list("bbaac")
    with pytest.warns(UserWarning, match="only the last of these 3 classes"):
        assert rate(y, predicted) == 1
    assert rate(y, predicted, positive="c") == 1
