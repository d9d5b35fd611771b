"""A table as people and spreadsheets save it gives the result of the clean one, or a message that names the cause."""

import functools
import io
import unicodedata
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pytest

import jaxml
from benchmarks import datasets
from jaxml import features, linear, logistic, naive_bayes
from tests.support import assert_close, classification

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FRAMES = pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
READERS = {
    "pandas": lambda text: pd.read_csv(io.StringIO(text)),
    "polars": lambda text: pl.read_csv(io.StringIO(text), infer_schema_length=None),
    "arrow": lambda text: pyarrow.csv.read_csv(io.BytesIO(text.encode())),
}


def declared(library, values, order=None):
    column = pd.Categorical(values, order, ordered=order is not None)
    if library == "polars":
        return pl.DataFrame({"c": pl.Series(values, dtype=pl.Enum(order) if order else pl.Categorical)})
    return pd.DataFrame({"c": column}) if library == "pandas" else pa.table({"c": pa.array(column)})


@FRAMES
@pytest.mark.parametrize("form", ["{:,.2f}", "${:.2f}", "{:.1f} mm", "{:.0f}g", "{:.0f} %", "EUR {:.2f}", "comma"])
@pytest.mark.parametrize("rows", [4, 60, 1500])
def test_amounts_as_text_are_named(frame, form, rows):
    amounts = 1096 + 7.3 * np.arange(rows)
    column = [f"{a:.2f}".replace(".", ",") if form == "comma" else form.format(a) for a in amounts]
    with pytest.raises((UserWarning, ValueError), match=r"column 'price'.*unit.*separator.*such as"):
        features.encode(frame({"price": column}))
    with pytest.raises(TypeError, match=r"column 'price'.*unit.*separator"):
        features.encode(frame({"price": amounts})).transform(frame({"price": column}))
    with pytest.raises(TypeError, match=r"column 'price'.*unit.*separator"):
        linear.fit(frame({"price": column}), amounts)


@pytest.mark.parametrize(
    "levels",
    [
        ["1", "2", "3+"],
        ["1st", "2nd", "3rd"],
        ["5 mg", "10 mg", "20 mg"],
        ["0-17", "18-64", "65+"],
        [f"C{i}" for i in range(30)],
        [f"{i:05}" for i in range(30)],
        ["Smith, J", "Jones, K"],
        ["None", "mild", "severe"],
    ],
    ids=lambda levels: levels[0],
)
def test_ordinary_levels_are_quiet(levels):
    table = pl.DataFrame({"c": levels * 4})
    assert features.encode(table).transform(table).sum(axis=0).tolist() == [4] * len(levels)


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize("separator", ";\t|")
def test_a_file_with_another_separator_is_named(read, separator):
    text = "a,b,c\n1,x,2.5\n2,y,3.5\n3,x,1.5\n"
    whole = READERS[read](text.replace(",", separator))
    with pytest.warns(UserWarning, match="whole lines.*sep="):
        features.encode(whole)
    with pytest.raises(ValueError, match=r"lacks columns.*whole lines"):
        features.encode(READERS[read](text)).transform(whole)


@FRAMES
@pytest.mark.parametrize(
    "other", ["adélie", "Adélie ", "Adélie\xa0", unicodedata.normalize("NFD", "Adélie")], ids=ascii
)
def test_two_spellings_of_a_level_are_named(frame, other):
    with pytest.warns(UserWarning, match="column 'species' holds '.+' and '.+'") as caught:
        features.encode(frame({"species": ["Adélie", "Gentoo", other]}))
    assert any(form(other) in str(caught[0].message) for form in (repr, ascii))
    clean = frame({"species": ["Adélie", "Gentoo"]})
    for method in features.encode(clean).transform, naive_bayes.fit(clean, [0, 1], kind="categorical").predict:
        with pytest.warns(UserWarning, match="column 'species' is spelt two ways, 'Ad.+' and '.+'"):
            method(frame({"species": [other, "Gentoo"]}))


def test_two_spellings_of_a_name_and_a_column_of_other_levels_are_named():
    encoder = features.encode(pd.DataFrame({"Town": ["a", "b"]}))
    with pytest.raises(ValueError, match="'Town' and 'town '"):
        encoder.transform(pd.DataFrame({"town ": ["a"]}))
    with pytest.warns(UserWarning, match="'Town' holds none of the levels"):
        encoder.transform(pd.DataFrame({"Town": ["north"] * 10}))


@pytest.mark.parametrize("library", READERS)
def test_a_declared_category_keeps_na_as_a_level(library, tmp_path):
    table = declared(library, ["EU", "NA", None])
    jaxml.save(tmp_path / "encoder", features.encode(table))
    encoder = jaxml.load(tmp_path / "encoder")
    assert encoder.output_names == ("c=EU", "c=NA", "c is missing")
    for later in table, pl.DataFrame({"c": ["EU", "NA", None]}):
        assert encoder.transform(later).tolist() == np.eye(3).tolist()
    with pytest.warns(UserWarning, match="had the level 'NA'.*keep_default_na"):
        encoder.transform(READERS["pandas"]("c\nEU\nNA\n"))


@FRAMES
@pytest.mark.parametrize("values", [["Europe", "NA", None], ["Europe", "NA", "Asia"]], ids=str)
def test_na_in_plain_text_is_named_where_it_may_be_a_level(frame, values):
    with pytest.warns(UserWarning, match="'region' holds the text 'NA', which is taken as missing"):
        features.encode(frame({"region": values}))


@pytest.mark.parametrize("library", READERS)
def test_a_declared_order_sets_the_outputs_and_the_baseline(library, tmp_path):
    table = declared(library, ["high", "placebo", "low"], ["placebo", "low", "unused", "high"])
    assert features.encode(table).categories[0].tolist() == ["placebo", "low", "high"]
    jaxml.save(tmp_path / "encoder", features.encode(table, drop_first=True))
    encoder = jaxml.load(tmp_path / "encoder")
    assert encoder.output_names == ("c=low", "c=high")
    assert encoder.transform(pl.DataFrame({"c": ["placebo", "low", "high"]})).tolist() == [[0, 0], [1, 0], [0, 1]]


@pytest.mark.parametrize("first", READERS)
@pytest.mark.parametrize("second", READERS)
def test_a_readers_guess_at_a_type_changes_nothing(first, second):
    header = "rooms,code,ok,day,count,pool\n"
    later = "1,007,true,2020-01-01,4,True\n2,012,false,2020-01-02,NA,NA\n,007,true,2020-01-01, 5,False\n"
    table = READERS[first](header + later + "3+,A1,maybe,never,6,True\n")
    encoder = features.encode(table)
    expected = [
        [1, 0, 0, 0, 1, 0, 0, 0, 0, 1, 1, 0, 0, 4, 1],
        [0, 1, 0, 0, 0, 1, 0, 1, 0, 0, 0, 1, 0, 5, 1],
        [0, 0, 0, 1, 1, 0, 0, 0, 0, 1, 1, 0, 0, 5, 0],
    ]
    assert encoder.transform(table)[:3].tolist() == expected
    assert encoder.transform(READERS[second](header + later)).tolist() == expected


def test_columns_that_arrow_holds_for_pandas_or_polars():
    ordered = declared("arrow", ["b", "a", None], ["b", "a"]).to_pandas(types_mapper=pd.ArrowDtype)
    assert features.encode(ordered).output_names == ("c=b", "c=a", "c is missing")
    assert features.encode(pa.table(pl.DataFrame({"c": ["a", None]}))).output_names == ("c=a", "c is missing")
    with pytest.raises(TypeError, match="column 'c' holds lists"):
        features.encode(pl.DataFrame({"c": [{"a": 1}, {"a": 2}]}))


def test_columns_that_a_trailing_separator_has_shifted_are_named():
    encoder = features.encode(READERS["pandas"]("a,b\n" + "1,2\n" * 30))
    with pytest.warns(UserWarning, match="'b' is missing in all 30 rows"):
        encoder.transform(READERS["pandas"]("a,b\n" + "1,2,\n" * 30))


def test_numbers_and_text_match_as_levels_both_ways():
    encoder = features.encode(pd.DataFrame({"c": pd.Categorical([1, 2, 3])}))
    assert encoder.transform(pl.DataFrame({"c": ["2", "NA", "3"]})).tolist() == [[0, 1, 0], [0, 0, 0], [0, 0, 1]]
    mixed = pd.DataFrame({"c": pd.Series([1, "1", 2.0, "3+"], dtype=object)})
    assert features.encode(mixed).transform(mixed).tolist() == [[1, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1]]
    model = naive_bayes.fit(pl.DataFrame({"c": ["1", "2", "3+"]}), [0, 1, 2], kind="categorical")
    assert model.predict(pd.DataFrame({"c": [2.0, 1.0]})).tolist() == [1, 0]
    with pytest.warns(UserWarning, match="any of the levels '01', '1'"):
        features.encode([["01"], ["1"], ["x"]]).transform([[1]])


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (["1", "2", "3", "?"], r"numbers and '\?'"),
        ([f"2020-01-{day:02}" for day in range(1, 31)], "dates or times"),
        ([f"{i} year{'s' * (i > 1)}" for i in range(30)] * 2, "amounts"),
        ([f"Rs. {i}" for i in range(30)] * 2, "amounts"),
        ([f"u{i}" for i in range(30)], "Nearly every row"),
    ],
    ids=["gaps", "dates", "two units", "prefix", "ids"],
)
def test_doubtful_levels_are_named(column, message):
    with pytest.warns(UserWarning, match=f"column 'c' is taken as a category.*{message}"):
        features.encode(pl.DataFrame({"c": column}))
    features.encode(declared("polars", column))


def _each_cell(change, kinds):
    def save(table):
        chosen = [name for name in table if table[name].dtype.kind in kinds]
        return table.assign(**{name: table[name].map(change, na_action="ignore") for name in chosen}).to_csv(
            index=False
        )

    return save


SAVED = {
    "NA for gaps": lambda table: table.to_csv(index=False, na_rep="NA"),
    "all cells quoted": lambda table: table.convert_dtypes().to_csv(index=False, quoting=1),
    "spaces for gaps": lambda table: table.convert_dtypes().to_csv(index=False, na_rep=" "),
    "? for gaps": lambda table: table.to_csv(index=False, na_rep="?"),
    "semicolons": lambda table: table.to_csv(index=False, sep=";"),
    "decimal commas": lambda table: table.to_csv(index=False, decimal=","),
    "padded numbers": _each_cell(lambda value: f"{value} ", "ifb"),
    "units": _each_cell(lambda value: f"{value} mm", "f"),
    "thousands": _each_cell(lambda value: f"{1000 * value:,}", "f"),
    "capitals": _each_cell(lambda value: str(value).upper(), "Ob"),
    "some padded text": _each_cell(lambda value: value + " " * np.random.randint(2), "O"),
}


@pytest.mark.parametrize("read", ["pandas", "polars"])
@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize(("name", "target"), [("penguins", "species"), ("titanic", "alive")])
def test_a_table_saved_another_way_gives_the_same_predictions_or_names_a_column(name, target, saved, read):
    np.random.seed(0)
    clean = pd.read_csv(datasets.path(f"tables/{name}.csv")).drop(columns="survived", errors="ignore")
    y = clean.pop(target).isin(["yes", "Adelie"])
    fit, other = jaxml.chain(features.encode, features.standardize, logistic.fit), READERS[read](SAVED[saved](clean))
    model = fit(clean, y)
    for predict in model.predict_proba, lambda table: fit(table, y).predict_proba(table):
        try:
            found = predict(other)
        except (UserWarning, ValueError, TypeError) as told:
            assert any(column in str(told) for column in clean), told
            assert saved not in ("NA for gaps", "padded numbers"), told
        else:
            np.testing.assert_allclose(found, model.predict_proba(clean), atol=1e-3)


@pytest.mark.parametrize("nulls", [150, 300])
def test_a_column_of_objects_that_starts_with_nulls_holds_numbers(nulls):
    X, y = classification(300, 2)
    X[:nulls, 1] = np.nan
    frame = pd.DataFrame({"a": X[:, 0], "b": pd.Series([None] * nulls + X[nulls:, 1].tolist(), dtype=object)})
    expected = naive_bayes.fit(X, y).predict_proba(X)
    assert_close(naive_bayes.fit(frame, y).predict_proba(frame), expected, 1e-6)
    with pytest.raises(ValueError, match=r"NaN .* in row 0, column 'b'"):
        logistic.fit(frame, y)


@pytest.mark.filterwarnings("ignore:.*is missing in all")
@pytest.mark.parametrize("dtype", [object, "string", float])
def test_a_word_in_a_column_that_was_empty_is_an_unseen_level(dtype):
    encoder = features.encode(pd.DataFrame({"a": [1.0, 2.0], "note": pd.Series([None, None], dtype=dtype)}))
    assert encoder.transform(pd.DataFrame({"a": [3.0, 4.0], "note": ["new", None]})).tolist() == [[3, 0], [4, 0]]


def test_the_baseline_of_a_declared_category_is_its_first():
    frame = pd.DataFrame({"x": pd.Categorical(list("abcab"), ["c", "a", "b"])})
    encoder, expected = features.encode(frame, drop_first=True), pd.get_dummies(frame, prefix_sep="=", drop_first=True)
    assert encoder.output_names == tuple(expected) == ("x=a", "x=b")
    np.testing.assert_array_equal(encoder.transform(frame), expected)


@pytest.mark.parametrize("level", ["east", None])
def test_a_new_level_that_would_pass_for_the_baseline_is_named(level):
    frame = pd.DataFrame({"town": ["north", "south", "south", "north", level]})
    with pytest.warns(UserWarning, match=f"column 'town' holds {level!r}, which the fit never saw.*baseline"):
        features.encode(frame[:4], drop_first=True).transform(frame)
    with warnings.catch_warnings(action="error"):
        features.encode(frame[:4]).transform(frame)
        jaxml.chain(functools.partial(features.encode, drop_first=True), logistic.fit)(
            frame, [0, 1, 0, 1, 0], sample_weight=[1, 1, 1, 1, 0]
        )


@pytest.mark.parametrize("dtype", [">i4", ">u2", ">f8"])
def test_labels_in_big_endian_order_and_a_record_batch(dtype):
    X, y = classification(60, 2)
    batch = pa.RecordBatch.from_pydict({"a": X[:, 0], "b": X[:, 1]})
    np.testing.assert_array_equal(logistic.fit(batch, y.astype(dtype)).predict(batch), logistic.fit(X, y).predict(X))
