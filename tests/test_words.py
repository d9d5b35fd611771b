"""What `features.tfidf` takes for a word, and several texts in one table."""

import unicodedata

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from sklearn.feature_extraction.text import TfidfVectorizer

import jaxml
from jaxml import features, logistic
from tests import saved
from tests.support import assert_close

TEXTS = ["the cat and the hat", "a cat sat on the cat mat", "the dog and a cat", "dog dog sat", "I x-ray the hat"]


@pytest.mark.parametrize("text", ["पानी ठंडा किताब अच्छी खाना गरम", "தமிழ் மொழி", "كَتَبَ الوَلَدُ", "می\u200cخواهم بروم"])
def test_a_word_keeps_its_combining_marks(text):
    words = unicodedata.normalize("NFC", text).split()
    assert features.tfidf([f"{text}, ।"]).vocabulary.tolist() == sorted(words)


def test_composed_and_decomposed_spellings_are_one_word():
    text = "Café Việt 한국어"
    both = [unicodedata.normalize(form, text) for form in ("NFC", "NFD")]
    model = features.tfidf(both)
    assert model.vocabulary.tolist() == sorted(text.lower().split())
    np.testing.assert_allclose(model.transform(both).toarray(), 3**-0.5, 1e-6)


def test_characters_that_are_not_written_do_not_count():
    model = features.tfidf(["İzmir izmir co\u00adoperate cooperate ok\ufe0f ok"])
    assert model.vocabulary.tolist() == ["cooperate", "izmir", "ok"]


def test_a_model_of_an_earlier_format_keeps_its_rule():
    old = jaxml.load(saved.__path__[0] + "/v2/text.safetensors")
    rows = old.transform(["weight\u0301", unicodedata.normalize("NFD", "größe")]).toarray()
    assert old.vocabulary[rows[0] > 0].tolist() == ["weight"] and not rows[1].any()


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"stop_words": {"The", "and"}, "ngrams": 2}, {"stop_words": ["the", "and"], "ngram_range": (1, 2)}),
        ({"max_features": 3}, {"max_features": 3}),
        ({"pattern": r"[\w-]+"}, {"token_pattern": r"[\w-]+"}),
        ({"pattern": r"(\w+)at\b", "min_count": 2}, {"token_pattern": r"(\w+)at\b", "min_df": 2}),
    ],
)
def test_its_settings_are_those_of_scikit_learn(ours, theirs, tmp_path):
    expected = TfidfVectorizer(**theirs).fit(TEXTS)
    jaxml.save(tmp_path / "model", features.tfidf(TEXTS, **ours))
    model = jaxml.load(tmp_path / "model")
    assert model.vocabulary.tolist() == expected.get_feature_names_out().tolist()
    assert_close(model.transform(TEXTS).toarray(), expected.transform(TEXTS).toarray(), 1e-6)


def test_the_most_frequent_terms_follow_the_weights_also_if_they_are_traced():
    w = np.float32([0, 1, 0, 3, 0])
    assert features.tfidf(TEXTS, max_features=2, sample_weight=w).vocabulary.tolist() == ["dog", "sat"]
    traced = jax.jit(lambda w: features.tfidf(TEXTS, max_features=2, sample_weight=w))(w)
    assert traced.vocabulary[np.asarray(traced.idf) > 0].tolist() == ["dog", "sat"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stop_words": "english"}, "the words themselves"),
        ({"pattern": "("}, "not a regular expression"),
        ({"pattern": "(a)(b)"}, "2 groups"),
        ({"pattern": "q"}, "matches pattern"),
        ({"max_features": 0}, "max_features"),
    ],
)
def test_refusals(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        features.tfidf(TEXTS, **options)


TABLE = {"age": [1.0, 2, 3, 4, 10], "title": TEXTS[::-1], "town": list("ababa"), "body": TEXTS}
STEPS = [features.on(name, features.tfidf) for name in ("title", "body")]
STEPS += [features.on("age", features.standardize), features.on("town", features.encode)]


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_each_column_may_have_its_own_step_after_a_sparse_one(frame, tmp_path):
    title, body = (TfidfVectorizer().fit_transform(TABLE[name]).toarray() for name in ("title", "body"))
    age = (np.array(TABLE["age"]) - 4) / np.std(TABLE["age"])
    jaxml.save(tmp_path / "model", jaxml.chain(*STEPS)(frame(TABLE)))
    Z = jaxml.load(tmp_path / "model").transform(frame(TABLE))
    assert scipy.sparse.issparse(Z)
    assert_close(Z.toarray(), np.column_stack([np.eye(2)[np.arange(5) % 2], age, body, title]), 1e-6)


def test_so_it_may_under_traced_weights():
    def probabilities(w):
        table = pd.DataFrame(TABLE)
        return jaxml.chain(*STEPS, logistic.fit)(table, np.arange(5) % 2, sample_weight=w).predict_proba(table)

    w = np.float32([1, 2, 1, 1, 0])
    assert_close(jax.jit(probabilities)(w), probabilities(w), 1e-4)


def test_text_that_no_step_has_taken_is_named():
    with pytest.raises(TypeError, match=r"'town'.*features\.on\(name, features\.encode\)"):
        jaxml.chain(*STEPS[:2], logistic.fit)(pd.DataFrame(TABLE), np.arange(5) % 2)
