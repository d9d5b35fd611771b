import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.stats
from sklearn import naive_bayes as reference

from jaxml import naive_bayes
from tests.support import assert_close, classification

X, Y = classification(200, 4, 3)
COUNTS = np.abs(X).astype(int).clip(max=2)
W = np.random.default_rng(0).uniform(0.5, 2, 200)
MIXED = ["categorical", "gaussian", "categorical", "bernoulli"]


@pytest.mark.parametrize(
    ("kind", "data", "theirs"),
    [
        ("gaussian", X + 1000, reference.GaussianNB(var_smoothing=0)),
        ("bernoulli", COUNTS, reference.BernoulliNB(alpha=0.5)),
        ("multinomial", COUNTS, reference.MultinomialNB(alpha=0.5)),
        ("categorical", COUNTS, reference.CategoricalNB(alpha=0.5)),
    ],
    ids=["gaussian", "bernoulli", "multinomial", "categorical"],
)
def test_each_kind_agrees_with_scikit_learn(kind, data, theirs):
    joint = theirs.fit(data.astype(float), Y, W).predict_joint_log_proba(data.astype(float))
    model = naive_bayes.fit(data, Y, kind=kind, smoothing=0.5, sample_weight=W)
    assert_close(model.decision_function(data), joint, 1e-4)
    likelihood = naive_bayes.log_likelihood(model.params, data, Y, kind=kind, sample_weight=W)
    assert likelihood == pytest.approx(W @ joint[np.arange(200), Y], rel=1e-5)
    cost = naive_bayes.cost(model.params, data, Y, kind=kind, smoothing=0.5, sample_weight=W)
    assert cost == pytest.approx(float(model.info.cost), rel=1e-5)


def mixed_table():
    rng = np.random.default_rng(0)
    columns = {"colour": np.array(["red", "green", "blue"])[COUNTS[:, 0]], "size": X[:, 1]}
    frame = pd.DataFrame(columns | {"zip": 10_000.0 + COUNTS[:, 2], "flag": (X[:, 3] > 0) * 1.0})
    return frame.mask(rng.random(frame.shape) < 0.2)


def test_mixed_columns_with_missing_values_follow_the_formula():
    frame = mixed_table()
    joint = np.log(np.bincount(Y) / 200) + np.zeros((200, 3))
    for k in range(3):
        own = frame[k == Y]
        joint[:, k] += np.nan_to_num(
            scipy.stats.norm(own["size"].mean(), own["size"].std(ddof=0)).logpdf(frame["size"])
        )
        for name in "colour", "zip", "flag":
            counts = own[name].value_counts().reindex(frame[name].dropna().unique(), fill_value=0) + 1
            joint[:, k] += np.log(frame[name].map(counts / counts.sum()).astype(float).fillna(1))

    as_lists = frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
    polars = pl.DataFrame(as_lists, list(frame), orient="row")
    for table in frame, frame.astype({"colour": "category", "zip": "Int64", "flag": "boolean"}), as_lists, polars:
        model = naive_bayes.fit(table, Y, kind=MIXED)
        assert_close(model.decision_function(table), joint, 1e-5)
    assert_close(model.decision_function(frame[frame.columns[::-1]]), joint, 1e-5)
    assert model.categories[0].tolist() == ["blue", "green", "red"]
    cost = naive_bayes.cost(model.params, frame, Y, kind=MIXED, smoothing=1, categories=model.categories)
    assert cost == pytest.approx(float(model.info.cost), rel=1e-5)
    with pytest.raises(ValueError, match=r"categories=model\.categories"):
        naive_bayes.cost(model.params, frame, Y, kind=MIXED)


def test_an_unseen_category_is_missing():
    model = naive_bayes.fit([[0], [0], [2], [2], [2]], [0, 0, 1, 1, 1], kind="categorical")
    assert_close(model.predict_proba([[1], [3], [-1], [0.5], [np.nan]]), np.tile([0.4, 0.6], (5, 1)), 1e-6)
    model = naive_bayes.fit([["a"], ["a"], ["c"], ["c"], ["c"]], [0, 0, 1, 1, 1], kind="categorical")
    assert_close(model.predict_proba([["b"], ["z"], [None]]), np.tile([0.4, 0.6], (3, 1)), 1e-6)
    with pytest.raises(TypeError, match="wrong type"):
        model.predict([[1]])


def test_traced_categories():
    data, kind = np.column_stack([COUNTS[:, 0] * 1000, X[:, 1]]).astype(np.float32), MIXED[:2]
    model = jax.jit(lambda data: naive_bayes.fit(data, Y, kind=kind, categories=[[0, 1000, 2000]]))(data)
    assert_close(jax.jit(model.predict_proba)(data), naive_bayes.fit(data, Y, kind=kind).predict_proba(data), 1e-5)
    with pytest.raises(ValueError, match="Pass categories="):
        jax.jit(lambda data: naive_bayes.fit(data, Y, kind=kind))(data)


def test_the_variance_floor_is_per_column():
    noise = np.random.default_rng(0).standard_normal((200, 4))
    data = noise * [0.1, 1e7, 0, 0] + np.column_stack([Y, 0 * Y, Y == 2, 0 * Y + 0.3])
    model = naive_bayes.fit(data, Y)
    assert (model.predict(data + np.array([0, 0, 0, 5])) == Y).all()


def test_columns_and_classes_with_nothing_in_them():
    data = X.copy()
    data[:, 0], data[Y == 0, 1] = np.nan, np.nan
    model = naive_bayes.fit(data, Y, sample_weight=Y < 2)
    assert np.isfinite(model.predict_proba(X)).all()
    assert not model.predict_proba(X)[:, 2].any()
    unsmoothed = naive_bayes.fit([[1, 0], [0, 1]], [0, 1], kind="multinomial", smoothing=0)
    assert_close(unsmoothed.predict_proba([[1, 0], [1, 1]]), np.array([[1, 0], [0.5, 0.5]]), 1e-6)


def test_bad_arguments_name_their_cause():
    with pytest.raises(ValueError, match=r"negative value in row \d+, column \d"):
        naive_bayes.fit(X, Y, kind="multinomial")
    with pytest.raises(ValueError, match="4 columns, but kind names 2"):
        naive_bayes.fit(X, Y, kind=MIXED[:2])
    with pytest.raises(ValueError, match="kind must be one of"):
        naive_bayes.fit(X, Y, kind="poisson")
    with pytest.raises(TypeError, match=r"column 'colour'.* text"):
        naive_bayes.fit(mixed_table(), Y, kind=MIXED[::-1])


def test_counts_of_a_long_table():
    rng = np.random.default_rng(0)
    X, y = rng.random((300_000, 100), np.float32), np.arange(300_000) % 3
    expected = reference.MultinomialNB().fit(np.float64(X), y).predict_proba(X[:50])
    assert_close(naive_bayes.fit(X, y, kind="multinomial").predict_proba(X[:50]), expected, 1e-4)
