"""Sparse rows with many columns. The contract suite compares narrow ones with dense arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import scipy.special
import sklearn.linear_model
import sklearn.naive_bayes
import sklearn.svm
from jax.experimental.sparse import BCOO, BCSR

from benchmarks import datasets, objectives
from jaxml import kmeans, linear, logistic, naive_bayes, pca, softmax, svm
from jaxml._core.backend import platform
from jaxml._core.backend.linalg import matmul, row_products, unit
from jaxml._core.backend.namespace import in_numpy
from jaxml._core.backend.programs import dispatch
from jaxml._core.backend.sparse import entrywise
from jaxml._core.inputs import validation
from jaxml._core.rows import sparse_layout
from tests.support import assert_close, classification, device_rows


def raw_table():
    """Words, beside a price, a year and a word that most rows have."""
    data, rng = datasets.documents(400, 1500, 12), np.random.default_rng(0)
    filled = np.column_stack(
        [1e4 * rng.lognormal(size=400), 2e4 + data["y"] + rng.normal(size=400), rng.random(400) < 0.6]
    )
    return scipy.sparse.hstack([data["X"], filled], format="csr", dtype=np.float32), data["y"]


def bcoo_with_repeats(dense):
    """Each entry in two halves, in no order, and then padding."""
    places = np.random.default_rng(0).permutation(np.tile(np.argwhere(dense), (2, 1)))
    return BCOO((jnp.append(dense[*places.T] / 2, 0), np.vstack([places, dense.shape])), shape=dense.shape)


@pytest.mark.parametrize("words", [0, 2, 40])
def test_every_format_gives_the_same_rows(words):
    rng = np.random.default_rng(0)
    dense = np.float32(rng.integers(1, 9, (50, 200)) * (rng.random((50, 200)) < words / 200))
    dense[1:, 3], dense[7, :100] = np.arange(49) * words, words
    a, b, index = rng.random((2, 50), np.float32), rng.random((3, 200), np.float32), np.array([7, 0, 49, 7])

    def results(X):
        rows = device_rows(X, None, tags=validation.SPARSE)
        return rows.sum(lambda x, w: (matmul(a, x), row_products(b, x))), rows.take(index)[0]

    expected, csr = ((a @ dense, b @ dense.T), dense[index]), scipy.sparse.csr_array(dense)
    halves = scipy.sparse.csr_array((np.repeat(csr.data, 2) / 2, np.repeat(csr.indices, 2), 2 * csr.indptr), csr.shape)
    formats = [csr.asformat(name) for name in ("csr", "csc", "coo", "lil", "dok", "bsr")]
    for X in *formats, halves, scipy.sparse.csr_matrix(csr, dtype=int), BCSR.fromdense(dense), bcoo_with_repeats(dense):
        assert_close(results(X), expected, 1e-6)
    assert halves.nnz == 2 * csr.nnz
    assert_close(jax.jit(results)(bcoo_with_repeats(dense)), expected, 1e-6)


@pytest.mark.parametrize("filled", [0, 3, 40])
@pytest.mark.parametrize("form", ["chunked", "concrete", "traced", "shuffled"])
def test_the_products_of_a_matrix_that_holds_its_transpose(monkeypatch, form, filled):
    monkeypatch.setattr(sparse_layout, "_MANY_ENTRIES", 0)
    rng = np.random.default_rng(0)
    dense = np.float32(rng.integers(1, 9, (61, 900)) * (rng.random((61, 900)) < 0.03))
    dense[:, 100 : 100 + filled], dense[5] = rng.normal(size=(61, filled)), 0
    a, b = rng.random((5, 61), np.float32), rng.random((5, 900), np.float32)

    def products(x):
        found = matmul(a, x), matmul(a[0], x), row_products(b, x), row_products(b[:1], x), matmul(a, unit(x))
        return *found, matmul(a, entrywise(lambda x, scale: x * x * scale, x, b[0]))

    expected, csr = in_numpy(products, dense.astype(float)), scipy.sparse.csr_array(dense)
    if form == "chunked":
        found = in_numpy(lambda: products(sparse_layout.Chunked(csr.astype(float), dense.dtype)))
    elif form == "concrete":
        found = dispatch(products, sparse_layout.from_csr(csr, 61, part_dense=True, is_reused=True))
    else:
        X = BCOO.fromdense(dense) if form == "traced" else bcoo_with_repeats(dense)
        found = dispatch(lambda X: products(sparse_layout.from_bcoo(X, dense.dtype, True, True)), X)
    assert_close(found, expected, 1e-6)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("model", ["ridge", "lasso", "softmax", "svm", "kmeans", "pca"])
def test_the_layout_of_a_large_matrix_changes_no_fit(monkeypatch, model, traced):
    X, y = datasets.documents(301, 700, 14).values()
    start = np.random.default_rng(0).random((3, 700))
    fit = {
        "ridge": lambda X: linear.fit(X, y, l2=1.0),
        "lasso": lambda X: linear.fit(X, y, l1=2.0),
        "softmax": lambda X: softmax.fit(X, y + np.arange(301) % 2),
        "svm": lambda X: svm.fit(X, y, C=0.05),
        "kmeans": lambda X: kmeans.fit(X, 3, init=start, metric="cosine", refine=False, max_steps=3, tol=0),
        "pca": lambda X: pca.fit(X, 3),
    }[model]
    expected = float(fit(X.toarray()).info.cost)
    monkeypatch.setattr(sparse_layout, "_MANY_ENTRIES", 0)
    monkeypatch.setattr(platform, "repays_compiling", lambda numbers: True)
    found = jax.jit(fit)(BCOO.from_scipy_sparse(X)) if traced else fit(X)
    assert found.info.cost == pytest.approx(expected, rel=1e-4)


def test_a_sum_of_millions_of_entries_keeps_its_digits():
    m = 5_000_000
    X = scipy.sparse.csr_array(
        (np.full(m, 0.1, np.float32), np.arange(m) % 10 // 2 % 5 * (np.arange(m) % 3 > 0), np.arange(m + 1))
    )
    rows = device_rows(X, None, tags=validation.SPARSE)
    assert_close(rows.sum(lambda x, w: matmul(w, x)), np.bincount(X.indices) / 10, 1e-4)


def test_text_messages_reach_the_optimum_of_scikit_learn():
    X, y = datasets.sms().values()
    peer = sklearn.linear_model.LogisticRegression(solver="newton-cg", tol=1e-10).fit(X.astype(float), y)
    model = logistic.fit(X, y)
    assert model.info.steps < 40
    assert_close(model.decision_function(X), peer.decision_function(X), 1e-3)


@pytest.mark.parametrize("traced", [False, True])
def test_filled_columns_need_no_scaling(traced):
    X, y = raw_table()
    model = jax.jit(lambda X: logistic.fit(X, y))(BCOO.from_scipy_sparse(X)) if traced else logistic.fit(X, y)
    dense, shift = X.toarray().astype(float), np.append(np.zeros(1500), [0, 2e4, 0])
    peer = sklearn.linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-10).fit(dense - shift, y)
    assert model.info.converged
    assert_close(model.coef, peer.coef_[0], 1e-3)


def test_ridge_and_the_least_norm_of_wide_rows():
    X, y = datasets.documents(200, 1500, 20).values()
    dense = X.toarray() - X.mean(axis=0, dtype=float)
    for l2 in 3.0, 0.0:
        coef = dense.T @ np.linalg.pinv(dense @ dense.T + l2 * np.eye(200), 1e-10) @ (y - y.mean())
        assert_close(linear.fit(X, y, l2=l2).coef, coef, 1e-3)


def test_l1_meets_its_conditions_of_optimality():
    X, y = datasets.documents(300, 600, 12).values()
    y = y + (np.arange(300) % 3 == 0)
    coef, intercept = (np.asarray(a, float) for a in softmax.fit(X, y, l2=0.1, l1=0.5).params)
    slope = X.T @ (scipy.special.softmax(X @ coef + intercept, axis=1) - np.eye(3)[y]) + 0.1 * coef
    assert 20 < np.count_nonzero(coef) < 600
    assert np.abs(slope).max() < 0.501
    assert_close(slope[coef != 0], -0.5 * np.sign(coef[coef != 0]), 2e-3)


def test_l1_within_bounds_where_few_columns_are_in_use():
    X, y = datasets.documents(400, 5000, 20).values()
    l1 = np.random.default_rng(0).uniform(0.5, 1.5, 5000)
    model = logistic.fit(X, y, l2=0.1, l1=l1, bounds=(-0.3, np.inf))
    coef, intercept = (np.asarray(a, float) for a in model.params)
    slope = X.T @ (scipy.special.expit(X @ coef + intercept) - y) + 0.1 * coef
    moved = coef - slope
    assert model.info.converged and 20 < np.count_nonzero(coef) < 400 and coef.min() == np.float32(-0.3)
    np.testing.assert_allclose(np.maximum(moved - np.clip(moved, -l1, l1), -0.3), coef, atol=2e-3)


@pytest.mark.parametrize(("C", "has_conflicts"), [(1, False), (30, False), (30, True)])
def test_a_linear_svm_of_wide_rows(C, has_conflicts):
    X, y = datasets.documents(300, 2000, 20).values()
    if has_conflicts:  # their multipliers are slow to reach the bound, so the width must still narrow
        X, y = scipy.sparse.vstack([X, X[:100]]), np.append(y, 1 - y[:100])
    peer = sklearn.svm.SVC(kernel="linear", C=C, tol=1e-7).fit(X.toarray(), y)
    best = objectives.hinge(peer.coef_[0], peer.intercept_[0], X, y, C)
    assert objectives.hinge(*svm.fit(X, y, C=C).params, X, y, C) == pytest.approx(best, rel=1e-4)


@pytest.mark.parametrize(("kind", "peer"), [("multinomial", "MultinomialNB"), ("bernoulli", "BernoulliNB")])
def test_naive_bayes_of_words(kind, peer):
    X, y = datasets.documents(300, 2000, 40).values()
    peer, model = getattr(sklearn.naive_bayes, peer)().fit(X, y), naive_bayes.fit(X, y, kind=kind)
    assert_close(model.predict_proba(X), peer.predict_proba(X), 1e-3)
    X.data[::7] = np.nan
    model, expected = (naive_bayes.fit(rows, y, kind=kind) for rows in (X, X.toarray()))
    assert_close(model.decision_function(X), expected.decision_function(X.toarray()), 1e-5)


def test_a_million_columns_are_never_made_dense():
    X = jax.eval_shape(lambda: BCOO((jnp.ones(10**6), jnp.zeros((10**6, 2), int)), shape=(10**5, 10**6)))
    fit = jax.jit(lambda X: naive_bayes.fit(X, np.arange(10**5) % 2, kind="bernoulli").predict_proba(X))
    assert fit.lower(X).compile().memory_analysis().temp_size_in_bytes < 2e8


def test_gradients_in_the_entries_and_the_weights():
    dense, y = classification(40, 4)
    X = BCOO.fromdense(dense * (np.abs(dense) > [0, 1, 1, 1.5]))

    def loss(values, w, convert):
        return logistic.fit(convert(BCOO((values, X.indices), shape=X.shape)), y, sample_weight=w).coef[1]

    slopes = jax.jit(jax.grad(loss, (0, 1)), static_argnums=2)
    assert_close(slopes(X.data, np.ones(40), lambda X: X), slopes(X.data, np.ones(40), BCOO.todense), 1e-3)


def test_one_column_with_one_entry():
    x, y = np.eye(40, 1, -3), np.arange(40.0)
    model = linear.fit(scipy.sparse.csr_array(x), y)
    assert_close(np.append(model.coef, model.intercept), np.polyfit(x[:, 0], y, 1), 1e-5)
    assert_close(pca.fit(scipy.sparse.csr_array(x), 1).transform(scipy.sparse.csr_array(x)), x - x.mean(), 1e-5)


def test_bad_entries():
    X, y = datasets.documents(30, 50, 5).values()
    X.data[X.indptr[7]], column = np.nan, X.indices[X.indptr[7]]
    with pytest.raises(ValueError, match=f"NaN.* row 7, column {column}"):
        logistic.cost((np.ones(50), 0.0), X, y)
    cost = jax.jit(lambda X, w: logistic.cost((np.ones(50), 0.0), X, y, sample_weight=w))
    assert np.isnan(cost(BCOO.from_scipy_sparse(X), np.ones(30)))
    kept = np.arange(30) != 7
    expected = objectives.linear(np.ones(50), 0.0, X[kept], y[kept], 0)
    assert cost(BCOO.from_scipy_sparse(X), kept) == pytest.approx(expected, rel=1e-5)
    assert logistic.cost((np.ones(50), 0.0), X, y, sample_weight=kept) == pytest.approx(expected, rel=1e-5)
    with pytest.raises(ValueError, match="negative value in row 0"):
        naive_bayes.fit(-X, y, kind="multinomial")
    with pytest.raises(TypeError, match="sparse"):
        svm.fit(X, y, kernel="rbf")


@pytest.mark.parametrize("size", [1e-9, 1, 1e6])
@pytest.mark.parametrize("largest", [1, 300])
def test_principal_axes_of_sparse_rows_in_any_unit(size, largest):
    X = scipy.sparse.random_array((400, 600), density=0.03, random_state=0).toarray() * np.append(largest, np.ones(599))
    X = np.float32(size * X)
    values = np.linalg.svd(X - X.mean(axis=0, dtype=float), compute_uv=False) ** 2
    np.testing.assert_allclose(pca.fit(scipy.sparse.csr_array(X), 8).explained_ratio, values[:8] / values.sum(), 1e-5)


def test_the_little_variance_beyond_nearly_low_rank_rows():
    S = scipy.sparse.random_array((1500, 600), density=0.01, format="csr", random_state=0)
    X = (scipy.sparse.hstack([S[:, :5]] * 120) + 1e-4 * S).tocsr().astype(np.float32)
    values = np.linalg.eigvalsh(np.cov(X.toarray().T, bias=True))
    assert pca.fit(X, 5).info.cost == pytest.approx(values[:-5].sum(), rel=1e-4)


@pytest.mark.parametrize(("offset", "spread"), [(1, 0), (1e6, 0), (1e6, 1), (-1.7e12, 0)])
def test_a_column_far_from_0_moves_no_distance(offset, spread):
    S = scipy.sparse.random_array((400, 600), density=0.02, random_state=0).toarray()
    dense = np.float32(np.column_stack([S, offset + spread * (np.arange(400) % 3)]))
    X, centred = scipy.sparse.csr_array(dense), dense - np.append(np.zeros(600), dense[0, -1])
    values, model = np.linalg.eigvalsh(np.cov(centred.T, bias=True))[::-1], pca.fit(X, 5)
    np.testing.assert_allclose(model.explained_ratio, values[:5] / values.sum(), 1e-4)
    clusters = kmeans.fit(X, 3)
    centroids = np.asarray(clusters.centroids, float) - (dense[0] - centred[0])
    distances = scipy.spatial.distance.cdist(centred, centroids, "sqeuclidean")
    assert clusters.info.cost == pytest.approx(distances.min(axis=1).mean(), rel=1e-4)
    np.testing.assert_array_equal(clusters.predict(X), distances.argmin(axis=1))
    assert [clusters.predict(X[[i]])[0] for i in range(8)] == list(distances.argmin(axis=1)[:8])
    assert_close(model.transform(X[[1]]), model.transform(dense[[1]]), 1e-4)
