"""Product and residual quantizers, beside SciPy's distances."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

import jaxml
from benchmarks import datasets
from jaxml import kmeans, quantize
from jaxml.quantize import _search
from tests.support import assert_close

X = datasets.blobs(700, 11, 9, 2)["X"] + np.float32(50)
both = pytest.mark.parametrize("kind", ["product", "residual"])


@functools.cache
def fitted(kind):
    return getattr(quantize, kind)(X, 3, levels=16)


@both
def test_codes_are_the_nearest_levels_and_the_cost_is_their_error(kind):
    model, left = fitted(kind), X.astype(float)
    codes, codebooks = np.asarray(model.encode(X)), np.asarray(model.codebooks, float)
    assert (codes.dtype, codes.shape) == (np.uint8, (700, 3))
    for part, columns in enumerate(np.array_split(np.arange(11), 3) if kind == "product" else [np.arange(11)] * 3):
        levels = codebooks[part, :, : len(columns)]
        np.testing.assert_array_equal(codes[:, part], cdist(left[:, columns], levels).argmin(axis=1))
        left[:, columns] -= levels[codes[:, part]]
    assert_close(model.decode(codes), X - left, 1e-6)
    assert float(model.info.cost) == pytest.approx(np.mean(np.sum(left**2, axis=1)), rel=1e-4)


def test_each_part_is_a_fit_of_k_means():
    init = np.stack(np.split(X[:5, :10], 2, axis=1))
    model = quantize.product(X[:, :10], 2, levels=5, init=init, tol=1e-4)
    assert_close(model.codebooks[1], kmeans.fit(X[:, 5:10], 5, init=init[1], refine=False).centroids, 1e-6)
    assert quantize.product(X, 11, levels=300).encode(X[0]).dtype == np.uint16


@both
@pytest.mark.parametrize("metric", ["euclidean", "dot"])
@pytest.mark.parametrize(("count", "k", "is_traced"), [(1, 1, False), (150, 7, False), (9, 700, False), (9, 7, True)])
def test_search_agrees_with_an_exact_search_of_the_decoded_rows(monkeypatch, kind, metric, count, k, is_traced):
    monkeypatch.setattr(_search, "_MOST_CODES", 256)
    model, queries = fitted(kind), X[:count] + np.float32(0.3)
    codes = model.encode(X)
    rows, search = np.asarray(model.decode(codes), float), functools.partial(model.search, k=k, metric=metric)
    exact = -(queries @ rows.T) if metric == "dot" else cdist(queries, rows, "sqeuclidean")
    indices, values = map(np.asarray, (jax.jit(search) if is_traced else search)(queries, codes))
    np.testing.assert_allclose(abs(values), abs(np.sort(exact, axis=1)[:, :k]), rtol=2e-5)
    np.testing.assert_allclose(abs(values), abs(np.take_along_axis(exact, indices, 1)), rtol=2e-5)
    assert np.diff(np.sort(indices, axis=1)).all()


def test_search_of_many_parts_and_any_leading_axes():
    wide = np.tile(X, 4)[:, :38]
    model = quantize.product(pd.DataFrame(wide), 19, levels=4)
    codes = np.asarray(model.encode(wide), np.int64)
    expected = np.sort(cdist(wide[:6], model.decode(codes), "sqeuclidean"))[:, :3]
    assert_close(model.search(wide[:6].reshape(2, 3, 38), codes, 3)[1], expected.reshape(2, 3, 3), 1e-5)
    assert_close(model.search(pd.DataFrame(wide[:6]).iloc[:, ::-1], codes, 3)[1], expected, 1e-5)
    assert model.search(wide[:0], codes, 3)[0].shape == (0, 3)


@both
@pytest.mark.cpu
def test_search_holds_no_more_than_a_page(kind):
    shapes = jax.ShapeDtypeStruct((1000, 11), np.float32), jax.ShapeDtypeStruct((10**7, 3), np.uint8)
    program = jax.jit(functools.partial(fitted(kind).search, k=10)).lower(*shapes).compile()
    assert program.memory_analysis().temp_size_in_bytes < 1e8


@both
def test_decode_has_gradients_in_the_codebooks(kind):
    model = fitted(kind)
    codes = np.asarray(model.encode(X))
    slopes = jax.grad(lambda codebooks: model.with_params(codebooks).decode(codes).sum())(model.codebooks)
    np.testing.assert_array_equal(slopes[:, :, 0], [np.bincount(own, minlength=16) for own in codes.T])


@both
def test_bad_input_gets_a_clear_answer(kind):
    model, fit = fitted(kind), getattr(quantize, kind)
    codes = np.array(model.encode(X[:5]))
    faults = {
        "from 0 to 15": [lambda: model.decode(codes + 16), lambda: model.search(X, -1 - np.int8(codes), 1)],
        r"shape \[\.\.\., 3\]": [lambda: model.decode(codes[:, :2]), lambda: model.search(X, codes[:, :2], 1)],
        "only 5 codes": [lambda: model.search(X, codes, 6)],
        "11 columns": [lambda: model.search(X[:, :9], codes, 1)],
        "queries holds NaN": [lambda: model.search(X * np.nan, codes, 1)],
        "only 9 rows": [lambda: fit(X[:9], 2)],
        "only 11 columns": [lambda: quantize.product(X, 12)],
    }
    for message, calls in faults.items():
        for call in calls:
            with pytest.raises(ValueError, match=message):
                call()
    codes[2, 1] = 200
    assert np.isnan(jax.jit(model.decode)(codes)).any(axis=1).tolist() == [False, False, True, False, False]
    assert sorted(jax.jit(lambda codes: model.search(X[0], codes, 5)[0])(codes).tolist()) == [-1, 0, 1, 3, 4]
    with pytest.warns(UserWarning, match="fewer distinct rows than the 8 levels"):
        few = fit(np.tile(X[:3], (20, 1)), 2, levels=8)
    assert_close(few.decode(few.encode(X[:3])), X[:3], 1e-6)


@both
def test_a_long_table_or_stream_starts_on_a_sample_and_reports_the_cost_of_all(kind, capsys):
    rows = datasets.blobs(17_000, 4, 4, 3)["X"]
    for given in rows, jaxml.stream(rows):
        model = getattr(quantize, kind)(given, 2, levels=4, progress=True)
        error = np.mean(np.sum((rows - np.asarray(model.decode(model.encode(given)))) ** 2, axis=1))
        assert model.info.converged and float(model.info.cost) == pytest.approx(error, rel=1e-4)
        assert "2/2" in capsys.readouterr().err


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize("weights", [None, np.arange(700.0) % 3])
def test_an_update_leaves_out_rows_that_are_not_finite(is_traced, weights):
    spoilt, kept = X.copy(), np.arange(700) >= 3
    spoilt[[0, 1, 2], [4, 0, 9]] = np.nan, np.inf, 1e30

    def step(X, w):
        return kmeans.update(np.float32(np.eye(4, 11) + 50), np.ones(4), X, 0.9, sample_weight=w, min_count=1.0)

    wrap = jax.jit if is_traced else lambda function: function
    assert_close(wrap(step)(spoilt, weights), step(X[kept], None if weights is None else weights[kept]), 1e-6)
    assert (np.asarray(wrap(kmeans.assign)(X[5:9], spoilt)) >= 0).tolist() == kept.tolist()


def test_a_bfloat16_codebook_goes_through_a_scan():
    batches, first = (X - 50).reshape(7, 100, 11), ((X[:4] - 50), np.zeros(4, np.float32))

    def run(codebook, batches):
        return jax.lax.scan(lambda state, x: (kmeans.update(*state, x, 0.9), None), (codebook, first[1]), batches)[0]

    codebook, counts = run(jnp.asarray(first[0], jnp.bfloat16), jnp.asarray(batches, jnp.bfloat16))
    assert (codebook.dtype, counts.dtype) == (jnp.bfloat16, np.float32)
    assert_close(np.float32(codebook), run(first[0], batches)[0], 0.02)


def test_a_bfloat16_codebook_follows_a_slow_average():
    batches = np.random.default_rng(0).normal(1.3, 0.05, (1500, 10, 3)).astype(np.float32)
    first = jnp.ones((1, 3), jnp.bfloat16), np.full(1, 1000, np.float32)
    codebook, _ = jax.lax.scan(lambda state, x: (kmeans.update(*state, x, 0.99), None), first, batches)[0]
    np.testing.assert_allclose(np.float32(codebook), 1.3, atol=0.03)
    assert kmeans.update(*first, batches[0], 0.99)[0].dtype == jnp.bfloat16
