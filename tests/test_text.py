"""Texts, and the sparse rows that they become."""

import functools

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import silhouette_score

import jaxml
from jaxml import features, kmeans, logistic, metrics, naive_bayes, pca, selection, softmax
from tests.support import assert_close

rng = np.random.default_rng(0)
TOPICS = np.arange(240) % 3
TEXTS = [
    " ".join(f"{'wxyz'[topic + 1 if i % 2 else 0]}{word}" for i, word in enumerate(rng.zipf(1.4, 16) % 150))
    for topic in TOPICS
]
TEXTS[:3] = "Größe, GRÖSSE; naïve_café 東京 a b 42!", "", ":-)"
ROWS = TfidfVectorizer(dtype=np.float32).fit_transform(TEXTS)
W = np.float32(np.arange(240) % 4 > 0) * (1 + np.arange(240, dtype=np.float32) % 2)


@pytest.mark.parametrize(("ngrams", "min_count"), [(1, 1), (2, 1), (3, 2)])
def test_tfidf_is_scikit_learns(ngrams, min_count):
    theirs = TfidfVectorizer(ngram_range=(1, ngrams), min_df=min_count).fit(np.repeat(TEXTS[::-1], np.int32(W)))
    model = features.tfidf(TEXTS[::-1], ngrams=ngrams, min_count=min_count, sample_weight=W)
    assert model.vocabulary.tolist() == theirs.get_feature_names_out().tolist()
    rows = model.transform([*TEXTS, "nothing known"])
    assert_close(rows.toarray(), theirs.transform([*TEXTS, "nothing known"]).toarray(), 1e-6)
    assert rows.dtype == np.float32 and rows[[-1]].nnz == 0


def test_texts_as_users_hold_them():
    model, gappy = features.tfidf(TEXTS), [text or None for text in TEXTS]
    frame = pd.DataFrame({"text": gappy})
    for texts in frame, frame.text, pl.Series(gappy), pl.DataFrame({"t": gappy}), np.array(TEXTS), frame.to_numpy():
        assert_close(features.tfidf(texts).transform(texts).toarray(), model.transform(TEXTS).toarray(), 0)
    assert features.tfidf(frame).transform(frame.assign(more=1)).shape == ROWS.shape
    assert model.transform([42]).nnz == 1 and model.transform([]).shape == (0, ROWS.shape[1])
    faults = [("one text", r"pass \[text\]"), ([b"ab"], "bytes in row 0"), ([["ab", "cd"]], "list in row 0")]
    for texts, message in faults:
        with pytest.raises(TypeError, match=message):
            features.tfidf(texts)
    with pytest.raises(ValueError, match=r"features\.on"):
        features.tfidf(frame.assign(more=1))
    with pytest.raises(ValueError, match="No word"):
        features.tfidf(["a", "b"])


@pytest.mark.parametrize("last", [softmax.fit, functools.partial(naive_bayes.fit, kind="multinomial")])
def test_a_chain_of_texts_learns_nothing_from_held_out_rows(last, tmp_path):
    fit, folds = jaxml.chain(features.tfidf, last), [(np.arange(100), np.arange(100, 240))]
    result = selection.cross_validate(fit, TEXTS, TOPICS, folds=folds, metric=["log_loss", "accuracy"])
    expected = metrics.log_loss(TOPICS[100:], fit(TEXTS[:100], TOPICS[:100]).predict_proba(TEXTS[100:]))
    assert result.scores[0] == pytest.approx(float(expected), rel=1e-4) and result.all_scores["accuracy"][0] > 0.95
    jaxml.save(tmp_path / "model", result.model)
    assert jaxml.load(tmp_path / "model").predict(["x1 x2", "z1"]).tolist() == [0, 2]


def test_traced_weights_leave_words_out_too():
    rows = jax.jit(lambda w: features.tfidf(TEXTS, min_count=2, sample_weight=w).transform(TEXTS).todense())(W)
    expected = features.tfidf(TEXTS, min_count=2, sample_weight=W).transform(TEXTS).toarray()
    assert_close(np.asarray(rows)[:, np.asarray(rows).any(axis=0)], expected, 1e-6)


def test_a_column_of_text_beside_numbers():
    frame = pd.DataFrame({"w1": 1e4 + rng.normal(size=240), "text": TEXTS})
    model = jaxml.chain(features.on("text", features.tfidf), logistic.fit)(frame, TOPICS == 0)
    dense = np.column_stack([ROWS.toarray(), frame.w1])
    assert_close(model.predict_proba(frame), logistic.fit(dense, TOPICS == 0).predict_proba(dense), 2e-3)
    assert model.steps[-1].feature_names[-1] == "w1" and "text: w1" in model.steps[-1].feature_names
    with pytest.raises(TypeError, match="Only numbers can join"):
        jaxml.chain(features.on("text", features.tfidf), logistic.fit)(frame.assign(town="a"), TOPICS == 0)


def by_svd(dense, w, k, center):
    mean = center * w @ np.float64(dense) / w.sum()
    _, sizes, axes = np.linalg.svd(np.sqrt(w / w.sum())[:, None] * (dense - mean), full_matrices=False)
    return sizes[:k] ** 2, (dense - mean) @ axes[:k].T @ axes[:k] + mean, np.sum(sizes[k:] ** 2)


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("columns", [slice(None), slice(40)], ids=["iterative", "direct"])
def test_pca_of_sparse_rows(center, columns):
    X = scipy.sparse.hstack([ROWS[:, columns], np.float32(100 * center + rng.normal(size=(240, 1)) / 9)], "csr")
    fit, expected = functools.partial(pca.fit, k=4, center=center, sample_weight=W), by_svd(X.toarray(), W, 4, center)
    traced = jax.jit(fit)(BCOO.from_scipy_sparse(X))
    for model, rows in (
        (fit(X), X),
        (fit(X, history=True), X),
        (fit(X.toarray()), X),
        (traced, BCOO.from_scipy_sparse(X)),
    ):
        assert model.info.converged
        assert_close((model.explained_variance, model.info.cost), expected[::2], 1e-3)
        np.testing.assert_allclose(model.inverse_transform(model.transform(rows)), expected[1], atol=2e-3)
        assert pca.cost(model.params, rows, sample_weight=W) == pytest.approx(expected[2], rel=1e-3)


def test_axes_of_equal_variance_are_all_found():
    X = scipy.sparse.block_diag([ROWS[:60]] * 4, "csr")
    expected = by_svd(X.toarray(), np.ones(240), 8, False)
    assert_close(pca.fit(X, 8, center=False).explained_variance, expected[0], 1e-4)
    assert not pca.fit(0 * X, 2).explained_variance.any()


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_kmeans_of_sparse_rows(metric):
    X = scipy.sparse.hstack(
        [ROWS[3:], np.float32((metric == "euclidean") * (1000 + rng.normal(size=(237, 1)) / 9))], "csr"
    )
    fit = functools.partial(kmeans.fit, k=3, metric=metric, sample_weight=W[3:])
    plain = functools.partial(fit, init=X[:3].toarray(), refine=False)
    expected = plain(X.toarray())
    for model, rows in (plain(X), X), (jax.jit(plain)(BCOO.from_scipy_sparse(X)), BCOO.from_scipy_sparse(X)):
        np.testing.assert_allclose(model.centroids, expected.centroids, 1e-6, 1e-5)
        assert_close(
            (model.info.cost, model.transform(rows)), (expected.info.cost, expected.transform(X.toarray())), 1e-3
        )
    for model in fit(X), jax.jit(fit)(BCOO.from_scipy_sparse(X)), fit(X, batch_size=128, tol=0, max_steps=50):
        assert metrics.adjusted_rand(TOPICS[3:], model.predict(X)) > 0.85
        assert_close(model.info.cost, kmeans.cost(model.centroids, X, metric=metric, sample_weight=W[3:]), 1e-4)


@pytest.mark.parametrize("fit", [pca.fit, kmeans.fit])
def test_gradients_of_sparse_rows_are_those_of_dense_ones(fit):
    X = ROWS[3:60, :30]
    options = {"init": X[:2].toarray(), "refine": False} if fit is kmeans.fit else {}

    def loss(w, rows):
        return fit(rows, 2, sample_weight=w, **options).transform(rows)[:5].sum()

    slope = jax.jit(jax.grad(loss))
    assert_close(slope(W[:57], BCOO.from_scipy_sparse(X)), slope(W[:57], X.toarray()), 2e-3)


def test_a_text_with_no_known_word_has_no_part_in_cosine_clusters():
    cluster, lsa = functools.partial(kmeans.fit, k=3, metric="cosine"), functools.partial(pca.fit, k=5, center=False)
    for steps in (features.tfidf, cluster), (features.tfidf, lsa, cluster):
        model = jaxml.chain(*steps)(TEXTS[1:])
        assert metrics.adjusted_rand(TOPICS[3:], model.predict(TEXTS[1:])[2:]) > 0.85
    assert cluster(ROWS[1:]).info.cost == pytest.approx(float(cluster(ROWS[3:]).info.cost), rel=5e-3)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_a_sweep_of_sparse_rows_has_the_silhouettes_of_dense_ones(metric):
    rows = ROWS[3:]
    for result in (
        kmeans.sweep(rows, [2, 3], metric=metric),
        jax.jit(lambda X: kmeans.sweep(X, [2], metric=metric, refine=False))(BCOO.from_scipy_sparse(rows)),
    ):
        expected = [silhouette_score(rows.toarray(), np.asarray(model.predict(rows))) for model in result.models]
        assert_close(result.scores, np.array(expected), 1e-3)


@pytest.mark.cpu
def test_a_study_of_texts_compiles_nothing(compilations):
    assert selection.cross_validate(jaxml.chain(features.tfidf, logistic.fit), TEXTS, TOPICS == 1).scores.min() > 0.6
    assert pca.fit(ROWS, 9).transform(ROWS).shape == (240, 9)
    assert kmeans.fit(ROWS, 4, metric="cosine").predict(ROWS).shape == (240,)
    assert not compilations


def test_a_million_columns_are_never_dense(monkeypatch):
    X = scipy.sparse.csr_array((ROWS.data, ROWS.indices * 2000, ROWS.indptr), (240, 10**6))
    toarray = scipy.sparse.csr_array.toarray
    monkeypatch.setattr(scipy.sparse.csr_array, "toarray", lambda a: toarray(a) if min(a.shape) < 9 else 1 / 0)
    assert_close(pca.fit(X, 2).explained_variance, pca.fit(ROWS, 2).explained_variance, 1e-4)
    assert kmeans.fit(X, 2, restarts=1, refine=False).info.converged
