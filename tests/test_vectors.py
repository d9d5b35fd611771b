"""Labels, ids, targets and weights mean the same from every library."""

import datetime
import decimal
import io

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxml
import jaxml.sklearn
from jaxml import cofi, features, gda, linear, metrics, selection
from tests.support import assert_close

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X = np.float32([[0], [1], [2], [7], [8], [9], [4]])
LAST_IS_OUT = [1, 1, 1, 1, 1, 1, 0]


def from_parquet(values):
    file = io.BytesIO()
    pd.DataFrame({"y": pd.Categorical(values)}).to_parquet(file)
    return pq.read_table(file)


COLUMNS = {
    "list": list,
    "pandas": lambda values: pd.Series(pd.array(values)),
    "pandas array": pd.array,
    "pandas index": lambda values: pd.Index(pd.array(values)),
    "pandas frame": lambda values: pd.DataFrame({"y": pd.array(values)}),
    "pandas category": lambda values: pd.Series(pd.array(values)).astype("category"),
    "pandas on arrow": lambda values: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(values))),
    "polars": pl.Series,
    "polars frame": lambda values: pl.DataFrame({"y": values}),
    "polars objects": lambda values: pl.Series(values, dtype=pl.Object),
    "arrow": pa.array,
    "arrow table": lambda values: pa.table({"y": values}),
    "arrow dictionary": lambda values: pa.chunked_array([values[:4], values[4:]]).dictionary_encode(),
}
PAIRS = {
    "text": ("ham", "spam"),
    "large": (2**53, 2**53 + 1),
    "booleans": (False, True),
    "durations": (datetime.timedelta(seconds=1), datetime.timedelta(days=1)),
    "dates": (datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)),
    "zoned times": tuple(datetime.datetime(2020, 1, day, tzinfo=datetime.UTC) for day in (1, 2)),
}


@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.parametrize("column", COLUMNS)
def test_labels_stay_apart_and_a_null_is_no_class(column, pair):
    low, high = PAIRS[pair]
    values = [low] * 3 + [high] * 3
    y = COLUMNS[column]([*values, None])
    with pytest.raises(ValueError, match="missing value in row 6"):
        gda.fit(X, y)
    with pytest.raises(ValueError, match="missing value in row 6"):
        cofi.Ratings.from_triples(y, np.arange(7), np.ones(7))
    model = gda.fit(X, y, sample_weight=LAST_IS_OUT)
    assert model.means.tolist() == [[1], [8]]
    assert metrics.accuracy(y, model.predict(X), sample_weight=LAST_IS_OUT) == 1
    assert metrics.confusion_matrix(values, model.predict(X[:6])).tolist() == [[3, 0], [0, 3]]


def test_the_nulls_of_a_category_in_parquet_are_missing():
    table = from_parquet(["a"] * 3 + ["b"] * 3 + [None])
    model = cofi.fit(cofi.Ratings.from_triples(list("aabb"), [0, 1, 0, 1], [1, 5, 5, 1]), 1, l2=0.1)
    for call in (
        lambda: gda.fit(X, table["y"]),
        lambda: gda.fit(*jaxml.shard(X, table["y"])),
        lambda: metrics.f1(table, list("aaabbbb")),
        lambda: jaxml.sklearn.LogisticRegression().fit(X, table["y"]),
        lambda: model.predict(table["y"], 0),
        lambda: selection.cross_validate(gda.fit, X, table["y"], folds=2),
    ):
        with pytest.raises(ValueError, match="missing value in row 6"):
            call()
    assert features.encode(table).output_names == ("y=a", "y=b", "y is missing")


@pytest.mark.parametrize("column", COLUMNS)
def test_a_null_target_or_weight_is_nan(column):
    values = COLUMNS[column]([1, 3, 5, 15, 17, 19, None])
    with pytest.raises(ValueError, match=r"y holds NaN.* row 6"):
        linear.fit(X, values)
    with pytest.raises(ValueError, match=r"sample_weight holds NaN.* row 6"):
        linear.fit(X, X[:, 0], sample_weight=values)
    assert_close(linear.fit(X, values, sample_weight=COLUMNS[column](LAST_IS_OUT)).predict(X), 2 * X[:, 0] + 1, 1e-5)


def test_large_integers_in_a_list_or_as_floats():
    y = [2**53] * 3 + [2**53 + 1] * 3 + [np.nan]
    assert gda.fit(X, y, sample_weight=LAST_IS_OUT).classes.tolist() == [2**53, 2**53 + 1]
    wide = pl.Series([2**70] * 3 + [2**70 + 1] * 4, dtype=pl.Int128)
    assert gda.fit(X, wide).classes.tolist() == [2**70, 2**70 + 1]
    with pytest.warns(UserWarning, match="users holds labels or ids as float64.*merged"):
        cofi.Ratings.from_triples(np.array([2.0**53, 1]), [0, 1], [1, 2])


def test_durations_are_labels_in_any_unit_and_numbers_only_with_a_warning():
    seconds = np.array([1, 1, 1, 9, 9, 9, 1], "m8[s]")
    assert metrics.f1(seconds.astype("m8[ms]"), gda.fit(X, seconds).predict(X)) == 1
    with pytest.raises(TypeError, match="numbers, but is matched with durations"):
        metrics.accuracy(seconds, seconds.astype(int))
    for durations in X.astype(int).astype("m8[s]"), list(map(list, X.astype(int).astype("m8[s]"))):
        with pytest.warns(UserWarning, match="X holds durations.*'s'"):
            model = linear.fit(durations, 2 * X[:, 0])
        assert_close(model.coef[0], 2, 1e-5)
    with pytest.warns(UserWarning, match="X holds durations.*'ms'"):
        model.predict(np.array([[1000]], "m8[ms]"))
    with pytest.warns(UserWarning, match="y holds durations"), pytest.raises(ValueError, match=r"NaN.* row 6"):
        linear.fit(X, pd.Series(seconds).where(np.arange(7) < 6))


def test_columns_of_unusual_types_are_read_or_named():
    whole = X[:, 0].astype(int).tolist()
    for frame in (
        pl.DataFrame({"a": pl.Series(whole, dtype=pl.Int128)}),
        pl.DataFrame({"a": pl.Series(whole, dtype=pl.Object)}),
        pl.DataFrame({"a": list(map(decimal.Decimal, whole))}),
        pd.DataFrame({"a": np.array(whole, complex)}),
    ):
        assert_close(linear.fit(frame, whole).coef[0], 1, 1e-5)
    large = pa.table({"a": [value * 2**54 + 1 for value in whole]})
    with jax.enable_x64():
        assert_close(linear.fit(large, whole).coef[0] * 2.0**54, 1, 1e-9)
    with pytest.raises(ValueError, match=r"too large to square in float32 in row 1, column 'a'"):
        linear.fit(large, whole)
    for fit in features.encode, features.standardize:
        with pytest.raises(TypeError, match=r"column 'z'.*complex"):
            fit(pd.DataFrame({"z": X[:, 0] + 1j}))
        with pytest.raises(TypeError, match="column 'o'"):
            fit(pl.DataFrame({"o": pl.Series([object(), object()], dtype=pl.Object)}))


def test_classes_that_look_misread_are_named():
    with pytest.warns(UserWarning, match="y holds 'Yes' and 'yes'"):
        gda.fit(X, ["no", "no", "no", "yes", "Yes", "yes", "Yes"])
    with pytest.warns(UserWarning, match="y holds the text 'NA'"):
        gda.fit(X, list("aaabb") + ["NA"] * 2)
    gda.fit(X, list("aaabb") + ["NA"] * 2, classes=["NA", "a", "b"])
    with pytest.warns(UserWarning, match="'yes' and 'yes '"):
        metrics.accuracy(["no", "yes"], ["no", "yes "])


def test_rankings_take_columns_of_lists():
    relevant, recommended = [[2**53 + 1], [3, 4]], [[2**53, 5], [4, 3]]
    for column in pl.Series, pa.array, pd.Series:
        assert metrics.recall_at_k(column(relevant), column(recommended), 2) == 0.5
    with pytest.raises(ValueError, match="missing value in row 0"):
        metrics.recall_at_k([[1, None]], [[1, 2]], 2)
