import functools
import io

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, PolynomialFeatures, StandardScaler

import jaxml
from benchmarks import datasets
from jaxml import anomaly, features, linear, logistic, pca, softmax
from tests.support import assert_close, classification

CSV = """size,colour,count,ripe
1.5,red,3,True
NA,blue,4,False
2.5,,NA,True
8.0,red,10,False
3.0,green,1,True
"""
NAMES = "size", "colour=blue", "colour=green", "colour=red", "colour is missing", "count", "ripe"
ENCODED = [
    [1.5, 0, 0, 1, 0, 3, 1],
    [2.75, 1, 0, 0, 0, 4, 0],
    [2.5, 0, 0, 0, 1, 3.5, 1],
    [8, 0, 0, 1, 0, 10, 0],
    [3, 0, 1, 0, 0, 1, 1],
]
READERS = {
    "pandas": pd.read_csv,
    "nullable": functools.partial(pd.read_csv, dtype_backend="numpy_nullable"),
    "categorical": lambda file: pd.read_csv(file).astype({"colour": "category"}),
    "polars": pl.read_csv,
    "polars with nulls": functools.partial(pl.read_csv, null_values="NA"),
}
PREPARED = features.encode, features.standardize


def fruit(reader="pandas"):
    return READERS[reader](io.StringIO(CSV))


def test_standardize_equals_scikit_learn_on_raw_columns():
    rng = np.random.default_rng(0)
    X = np.float32(rng.standard_normal((300, 4)) * [1e-4, 1, 1e4, 0] + [0, 1e4, 0, 0.1])
    w = rng.integers(0, 3, 300)
    model, expected = features.standardize(X, sample_weight=w), StandardScaler().fit(X.astype(float), sample_weight=w)
    np.testing.assert_allclose(model.scale, expected.scale_, rtol=1e-5)
    assert_close(model.transform(X), expected.transform(X.astype(float)), 1e-3)
    np.testing.assert_allclose(model.inverse_transform(model.transform(X)), X, rtol=1e-5, atol=1e-9)
    slope = jax.grad(lambda X: features.standardize(X).transform(X)[0].sum())(X)
    assert np.isfinite(slope).all()


@pytest.mark.parametrize(("n", "degree"), [(1, 4), (2, 6), (4, 3), (3, 1)])
def test_polynomial_equals_scikit_learn(n, degree):
    X = np.random.default_rng(0).standard_normal((9, n))
    assert_close(features.polynomial(X, degree), PolynomialFeatures(degree, include_bias=False).fit_transform(X), 1e-6)


def test_polynomial_refuses_what_cannot_be_held():
    with pytest.raises(ValueError, match="kernel"):
        features.polynomial(np.ones((2, 1000)), 5)
    with pytest.raises(ValueError, match="degree must be at least 1"):
        features.polynomial(np.ones((2, 2)), 0)


@pytest.mark.parametrize("reader", READERS)
def test_encode_gives_one_result_however_the_file_was_read(reader):
    encoder = features.encode(fruit(reader))
    assert encoder.output_names == NAMES
    for other in READERS:
        assert encoder.transform(fruit(other)).tolist() == ENCODED


def test_encode_takes_new_rows_with_unseen_levels_and_empty_columns():
    encoder = features.encode(fruit())
    later = {"ripe": [None], "count": [None], "note": ["x"], "colour": ["mauve"], "size": [None]}
    for frame in pd.DataFrame(later), pl.DataFrame(later):
        assert encoder.transform(frame).tolist() == [[2.75, 0, 0, 0, 0, 3.5, 1]]
    assert encoder.transform(fruit()[:0]).shape == (0, 7)
    assert features.encode(fruit(), drop_first=True).output_names == (NAMES[0], *NAMES[2:])


def test_encode_learns_nothing_from_rows_of_weight_zero():
    w = np.array([2, 1, 1, 3, 0])
    weighted, repeated = features.encode(fruit(), sample_weight=w), features.encode(fruit().loc[np.repeat(range(5), w)])
    assert weighted.medians.tolist() == repeated.medians.tolist()
    assert weighted.transform(fruit()).tolist() == repeated.transform(fruit()).tolist()
    traced = jax.jit(lambda w: features.encode(fruit(), sample_weight=w).transform(fruit()))(w)
    assert traced.tolist() == np.insert(repeated.transform(fruit()), 2, 0, axis=1).tolist()


def test_the_level_that_is_dropped_is_the_first_with_weight():
    w = np.array([1, 0, 1, 1, 1])  # no blue
    encoded = jax.jit(lambda w: features.encode(fruit(), drop_first=True, sample_weight=w).transform(fruit()))(w)
    expected = features.encode(fruit()[w > 0], drop_first=True).transform(fruit())
    assert encoded.tolist() == np.insert(expected, 1, 0, axis=1).tolist()


def test_codes_and_bins_are_categories(tmp_path):
    table = pd.DataFrame(
        {"zip": ["10001", "", "94110"], "rooms": ["1", "3+", "2"], "age": pd.cut([5, 30, 9], [0, 18, 99])}
    )
    jaxml.save(tmp_path / "encoder", features.encode(table))
    later = jaxml.load(tmp_path / "encoder").transform(table[2:].assign(rooms=2))
    assert later.tolist() == [[0, 1, 0, 0, 1, 0, 1, 0]]


def test_encode_names_what_it_cannot_decide():
    numbers = [f"{i}.5" for i in range(30)]
    faults = [
        ({"price": [*numbers[:3], "?"]}, ValueError, r"'price' holds numbers as text, and also '\?'"),
        ({"id": [f"u{i}" for i in range(1001)]}, ValueError, "'id' has 1,001 levels"),
        ({"day": pd.date_range("2020-01-01", periods=3)}, TypeError, "'day'.*dates"),
        ({"x": [1.0, np.inf]}, ValueError, "infinity in row 1, column 'x'"),
    ]
    for table, error, message in faults:
        with pytest.raises(error, match=message):
            features.encode(pd.DataFrame(table))
    with pytest.raises(TypeError, match=r"'size' held numbers.*'big'"):
        features.encode(fruit()).transform(fruit().assign(size="big"))


@pytest.mark.parametrize("read", [pd.read_csv, pl.read_csv])
@pytest.mark.parametrize(
    ("name", "target", "fit"), [("titanic", "survived", logistic.fit), ("penguins", "species", softmax.fit)]
)
def test_a_file_goes_straight_to_the_model_of_a_scikit_learn_pipeline(name, target, fit, read):
    table, plain = read(datasets.path(f"tables/{name}.csv")), pd.read_csv(datasets.path(f"tables/{name}.csv"))
    columns = [column for column in plain.columns if column not in (target, "alive")]
    text = [column for column in columns if plain[column].dtype.kind not in "fib"]
    parts = (
        (OneHotEncoder(sparse_output=False), text),
        (SimpleImputer(strategy="median"), [column for column in columns if column not in text]),
    )
    last = LogisticRegression(C=0.5, solver="newton-cholesky", tol=1e-10)
    expected = make_pipeline(make_column_transformer(*parts), StandardScaler(), last).fit(plain, plain[target])

    model = jaxml.chain(*PREPARED, fit)(table[columns], table[target], l2=2.0)
    assert_close(model.predict_proba(table), expected.predict_proba(plain), 1e-3)
    assert model.predict(table).tolist() == expected.predict(plain).tolist()
    assert model.feature_names == tuple(columns)


def test_a_chain_carries_names_and_maps_over_weights():
    fit, y = jaxml.chain(*PREPARED, logistic.fit), ["no", "yes", "no", "yes", "no"]
    weights = np.float32([[1, 1, 1, 1, 0], [0, 1, 2, 1, 1]])
    batch = jax.jit(jax.vmap(lambda w: fit(fruit(), y, sample_weight=w)))(weights)
    assert batch.steps[-1].feature_names == NAMES
    for i, w in enumerate(weights):
        single = fit(fruit(), y, sample_weight=w)
        assert_close(batch.predict_proba(fruit())[i], single.predict_proba(fruit()), 1e-4)
        assert batch.predict(fruit())[i].tolist() == batch[i].predict(fruit()).tolist() == y
    assert repr(single).startswith("Chain(Encoder(")


def test_a_chain_drops_rows_of_weight_zero_whatever_they_hold():
    X, y = classification(40, 3)
    fit = jaxml.chain(
        features.standardize,
        functools.partial(pca.fit, k=2),
        functools.partial(features.polynomial, degree=2),
        logistic.fit,
    )
    w = np.arange(40) < 30
    model = fit(np.where(w[:, None], X, np.nan), y, sample_weight=w)
    assert_close(model.predict_proba(X), fit(X[:30], y[:30]).predict_proba(X), 1e-3)


def test_a_chain_has_gradients_and_takes_plain_functions():
    X = np.random.default_rng(0).uniform(1, 2, (30, 2)).astype(np.float32)
    y, fit = np.log(X) @ [1, 2], jaxml.chain(jax.numpy.log, features.standardize, linear.fit)
    assert_close(fit(X, y).predict(X), y, 1e-5)
    frame = pd.DataFrame(X, columns=["a", "b"])
    assert_close(jaxml.chain(lambda X: np.log(X.to_numpy()), linear.fit)(frame, y).predict(frame[["b", "a"]]), y, 1e-5)
    slope = jax.grad(lambda l2: fit(X, y, l2=l2).coef[1])(3.0)
    assert_close(slope, (fit(X, y, l2=3.1).coef[1] - fit(X, y, l2=2.9).coef[1]) / 0.2, 1e-3)


def test_a_chain_keeps_its_steps_when_the_last_model_is_replaced():
    X = classification(40, 3)[0] * 100
    model = jaxml.chain(features.standardize, anomaly.fit)(X)
    truth = np.arange(40) == np.argmax(model.anomaly_score(X))
    assert model.calibrate(X, truth).predict(X).tolist() == truth.tolist()
    assert model.with_threshold(-100.0).predict(X).all()
    whole = jaxml.chain(features.standardize, pca.fit)(X, 3)
    assert_close(whole.inverse_transform(whole.transform(X)), X, 1e-4)


def test_a_chain_refuses_steps_that_would_leak_or_cannot_transform():
    X, y = classification(40, 3)
    with pytest.raises(TypeError, match="held out"):
        jaxml.chain(lambda X: pca.fit(X, 2), logistic.fit)(X, y, sample_weight=np.ones(40))
    with pytest.raises(TypeError, match="no transform"):
        jaxml.chain(jaxml.gaussian.fit, logistic.fit)(X, y)
    with pytest.raises(TypeError, match="must be a fit"):
        jaxml.chain(features.standardize(X), logistic.fit)
