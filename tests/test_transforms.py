"""`power`, `splines`, `on`, and the rare levels and missing flags of `encode`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.stats
from sklearn import preprocessing

import jaxml
from jaxml import features, linear, logistic, selection
from tests.support import assert_close

rng = np.random.default_rng(0)
Z = rng.normal(size=(300, 8))
SKEWED = np.column_stack(
    [
        np.exp(Z[:, 0]),
        -np.exp(2 * Z[:, 1]),
        Z[:, 2] ** 3 + 1,
        1e6 * np.exp(Z[:, 3]),
        np.maximum(Z[:, 4] - 1, 0),
        Z[:, 5] > 1,
        5 - Z[:, 6] ** 2,
        Z[:, 7] / 10,
    ]
).astype(np.float32)
W = np.float32(np.arange(300) % 3)
FITS = {"power": features.power, "splines": functools.partial(features.splines, knots=4)}
each_fit = pytest.mark.parametrize("fit", FITS.values(), ids=FITS)


def test_power_matches_scikit_learn():
    X = np.where(rng.random(SKEWED.shape) < 0.1, np.nan, SKEWED)
    model, theirs = features.power(X), preprocessing.PowerTransformer().fit(np.float64(X))
    later = np.float32(1.1 * SKEWED - 0.01)
    assert model.info.converged
    alike = np.arange(8) != 4  # for that column, which is mostly 0, scikit-learn's power of -16 merges values
    np.testing.assert_allclose(model.powers[alike], theirs.lambdas_[alike], atol=1e-3)
    np.testing.assert_allclose(model.transform(X)[:, alike], theirs.transform(np.float64(X))[:, alike], atol=1e-3)
    expected = theirs.transform(np.float64(later))[:, alike]
    np.testing.assert_allclose(model.transform(later)[:, alike], expected, 1e-3, 1e-3)
    undone = np.asarray(model.inverse_transform(model.transform(SKEWED)))
    assert_close(model.transform(undone), model.transform(SKEWED), 1e-5)
    np.testing.assert_allclose(undone, SKEWED, 1e-3, 1e-4)


@pytest.mark.parametrize("offset", [2000, -1e5, 0])
def test_power_of_a_narrow_column_far_from_zero(offset):
    x = np.float32(offset + (20 if offset else 1e-4) * rng.gamma(3, size=(500, 1)))
    found = np.asarray(features.power(np.hstack([x, 0 * x + 7])).transform(np.hstack([x, 0 * x + 7])))
    assert_close((found[:, 0].std(), 1 + found[:, 0].mean(), 1 + found[:, 1]), (1, 1, np.ones(500)), 1e-4)
    assert abs(scipy.stats.skew(found[:, 0])) < 0.3 < scipy.stats.skew(np.float64(x[:, 0]))
    assert (np.diff(found[np.argsort(x[:, 0]), 0]) >= 0).all()


@pytest.mark.parametrize(("knots", "degree"), [(5, 3), (2, 1), (7, 2), (4, 0)])
def test_splines_match_scikit_learn(knots, degree):
    X, later = SKEWED[:, [0, 2, 3, 6]], 1.5 * SKEWED[:, [0, 2, 3, 6]]
    theirs = preprocessing.SplineTransformer(knots, degree, knots="quantile").fit(np.float64(X))
    model = features.splines(X, knots=knots, degree=degree)
    inside = np.clip(later, X.min(axis=0) + 1e-3, X.max(axis=0) - 1e-3) if degree == 0 else later
    assert_close(model.transform(inside), theirs.transform(np.float64(inside)), 1e-4)
    assert len(model.output_names) == theirs.n_features_out_


def test_splines_of_tied_values_still_sum_to_one():
    basis = np.asarray(features.splines(SKEWED[:, 4:6]).transform(SKEWED[:, 4:6])).reshape(300, 2, 7)
    assert_close(basis.sum(axis=2), np.ones((300, 2)), 1e-6)
    assert basis.min() >= 0 and not features.splines(np.ones((5, 1))).transform([[1.0], [2.0]]).any()


@each_fit
def test_weights_are_repeats_and_a_fit_can_be_traced_and_saved(fit, tmp_path, request):
    gappy = np.where(W[:, None] > 0, SKEWED, np.inf)
    expected = fit(np.repeat(SKEWED, np.int32(W), axis=0)).transform(SKEWED)
    batch = jax.jit(jax.vmap(lambda w: fit(gappy, sample_weight=w)))(np.stack([W, -W]))
    jaxml.save(tmp_path / "model", fit(gappy, sample_weight=W))
    for model in jaxml.load(tmp_path / "model"), batch[0]:
        assert_close(model.transform(SKEWED), expected, 1e-3)
    assert_close(jax.jit(batch[0].transform)(SKEWED.reshape(3, 100, 8))[0], expected[:100], 1e-3)
    assert batch.info.converged.tolist() == [True, False]
    request.getfixturevalue("long_table")
    assert_close(fit(gappy, sample_weight=W).transform(SKEWED), expected, 1e-3)


def test_power_of_a_column_that_was_read_as_text():
    expected = features.power([[1.0], [np.nan], [2.5], [9.0]])
    model = features.power(pl.DataFrame({"a": ["1", "NA", "2.5", "9"]}))
    assert model.powers == expected.powers and np.isnan(model.transform(pd.DataFrame({"a": [None]})))
    with pytest.raises(TypeError, match="column 'a' is not numeric"):
        features.power(pl.DataFrame({"a": ["1", "much"]}))


def test_power_of_streamed_and_sharded_rows(small_pages):
    for rows in jaxml.stream(SKEWED), jaxml.shard(SKEWED):
        assert_close(features.power(rows).transform(rows), features.power(SKEWED).transform(SKEWED), 1e-3)


@each_fit
def test_gradients_through_the_fit(fit, x64):
    X, direction = np.float64(SKEWED[:40, [0, 2, 6]]), rng.normal(size=(40, 3))

    def loss(X):
        return jnp.sum(jnp.sin(fit(X).transform(X[:9])))

    expected = float(loss(X + 1e-6 * direction) - loss(X - 1e-6 * direction)) / 2e-6
    assert np.vdot(jax.jit(jax.grad(loss))(X), direction) == pytest.approx(expected, rel=1e-4)


TOWNS = np.array(["a"] * 8 + ["b"] * 5 + ["c", "c", "d", None, "e"])
TABLE = {
    "age": np.where(np.arange(18) % 5 == 0, np.nan, np.arange(18) - 3.0),
    "town": TOWNS.tolist(),
    "n": np.arange(18),
}


def test_rare_levels_are_pooled_as_in_scikit_learn():
    known, later = np.delete(TOWNS, 16)[:, None], np.array([["a"], ["b"], ["c"], ["new"]], object)
    theirs = preprocessing.OneHotEncoder(min_frequency=3, handle_unknown="infrequent_if_exist").fit(known)
    model = features.encode(known, min_count=3, max_levels=2)
    assert model.output_names == ("x0=a", "x0=b", "x0 is rare")
    assert_close(model.transform(later), theirs.transform(later).toarray(), 0)
    assert features.encode(known, min_count=3, sample_weight=np.full(17, 0.01)).output_names == model.output_names
    assert features.encode(known, min_count=99).transform(later).tolist() == [[1]] * 4


@pytest.mark.parametrize("drop_first", [False, True])
def test_rare_levels_and_flags_are_learnt_from_rows_with_weight(drop_first):
    frame, w = pd.DataFrame(TABLE), np.float32(np.arange(18) % 9 > 1)
    fit = functools.partial(features.encode, min_count=4, flag_missing=True, drop_first=drop_first)
    model, traced = fit(frame, sample_weight=w), jax.jit(lambda w: fit(frame, sample_weight=w))(w)
    names = ("age", "age is missing", *["town=a"][drop_first:], "town is rare", "town is missing", "n")
    assert model.output_names == names
    found = pd.DataFrame(np.asarray(traced.transform(frame)), columns=traced.output_names)
    assert_close(found[list(names)].to_numpy(), model.transform(frame), 0)
    assert not found.drop(columns=list(names)).to_numpy().any()
    np.testing.assert_array_equal(found["age is missing"], frame.age.isna())
    np.testing.assert_array_equal(found["town is rare"], np.isin(TOWNS, list("bcde")))


@pytest.mark.parametrize("frame", [pd.DataFrame(TABLE, index=np.arange(18)[::-1]), pl.DataFrame(TABLE)], ids=type)
def test_on_transforms_some_columns_and_passes_text_on(frame, tmp_path):
    y = np.arange(18) % 2
    fit = jaxml.chain(
        features.on("age", features.power), features.encode, features.on(["n"], features.splines), logistic.fit
    )
    jaxml.save(tmp_path / "model", fit(frame, y))
    model = jaxml.load(tmp_path / "model")
    assert model.steps[-1].feature_names[6:9] == ("n spline 6", "age", "town=a")

    by_hand = pd.DataFrame(TABLE).assign(
        age=np.asarray(features.power(TABLE["age"][:, None]).transform(TABLE["age"][:, None]))
    )
    encoded = np.asarray(features.encode(by_hand).transform(by_hand))
    by_hand = np.hstack([features.splines(encoded[:, -1:]).transform(encoded[:, -1:]), encoded[:, :-1]])
    assert_close(
        model.predict_proba(frame[["n", "town", "age"]]), logistic.fit(by_hand, y).predict_proba(by_hand), 1e-5
    )
    assert selection.cross_validate(fit, frame, y, folds=2).scores.shape == (2,)


def test_on_takes_functions_chains_and_traced_rows():
    X, y = SKEWED[:, [0, 3, 7]], Z[:, 0] + Z[:, 3]
    inner = jaxml.chain(jnp.log, features.standardize)
    for step in features.on([0, 1], jnp.log), features.on([0, -2], inner):
        fit = jaxml.chain(step, linear.fit)
        assert_close(jax.jit(fit)(X, y, sample_weight=W).predict(X), y, 1e-4)
        assert selection.cross_validate(fit, X, y).scores.min() > 0.9999
    with pytest.raises(ValueError, match="X lacks 'agee'"):
        features.on(["agee", "n"], features.power)(pd.DataFrame(TABLE))
    with pytest.raises(TypeError, match="does not use sample_weight"):
        features.on(0, lambda X: features.power(X))(X, sample_weight=W)


@pytest.mark.parametrize(("base", "sign"), [(0, 1), (0, -1), (1000, 1)])
def test_the_power_of_a_column_that_is_mostly_one_value_keeps_the_others_apart(base, sign):
    rng = np.random.default_rng(0)
    x = np.float32(base + sign * np.where(rng.random(1000) < 0.95, 0, rng.lognormal(size=1000)))[:, None]
    model = features.power(x)
    z = np.asarray(model.transform(x))
    assert model.info.converged and len(np.unique(z)) == len(np.unique(x)) and z.std() == pytest.approx(1, 1e-3)
    np.testing.assert_allclose(model.inverse_transform(z) - base, x - base, rtol=2e-3, atol=2e-4)
