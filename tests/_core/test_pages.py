"""The rows of a concrete call. Each is read once, within the caller's array, and only during the call."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import jaxml
from jaxml import gaussian, linear, logistic, softmax
from jaxml._core.backend import namespace, platform, programs
from jaxml._core.inputs import checks, placement
from jaxml._core.rows import ladder
from jaxml._core.rows.stream import Reader
from tests.support import assert_close, classification


@programs.kernel
def sums_and_rows(x, y, w):
    return (jnp.sum(w[:, None] * x, axis=0), jnp.sum(w * y)), 2 * x


@pytest.fixture
def short_pages(monkeypatch):
    monkeypatch.setattr(platform, "CPU", platform.CPU._replace(compile_work=0, most_rows=64, page=2**9))


def inside_a_buffer(m, n, lead):
    """Rows that start `lead` bytes after a 64-byte boundary, with NaN on both sides."""
    buffer = np.full(m * n + 200, np.nan, np.float32)
    skip = 32 + (lead - buffer.ctypes.data) % 64 // 4
    X = buffer[skip : skip + m * n].reshape(m, n)
    X[:] = np.random.default_rng(m).random(X.shape)
    return X


@pytest.mark.parametrize("n", [1, 3, 16])
@pytest.mark.parametrize(
    "form", [np.asarray, np.asfortranarray, lambda X: X.astype(float), lambda X: Reader(jaxml.stream(X))]
)
def test_each_row_counts_once_wherever_the_array_starts(n, form, short_pages):
    for m in 1, 64, 129, 130, 161, 544, 545, 1024, 1026, 1500:
        for lead in 0, 4, 16, 60:
            X, y, w = inside_a_buffer(m, n, lead), np.arange(m) % 5, 1.0 + np.arange(m) % 3
            if m == 1500:
                X[700], w[700] = np.nan, 0
            clean, origin = np.nan_to_num(X).astype(float), np.full(n, -0.5, np.float32)
            rows = placement.for_fit(checks.check_values(form(X), y, w)).with_origin(origin)
            with namespace.on_host():
                for each in rows, rows.for_many_passes(1):
                    sums, doubled = each.sum_and_map(sums_and_rows, width=1)
                    assert_close((sums, doubled), ((w @ (clean + 0.5), w @ y), 2 * clean + 1), 1e-6)


@pytest.mark.parametrize("n", [1, 3, 16])
@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, lambda X: X.astype(float)])
def test_so_does_it_in_the_tiles_of_numpy(n, form, monkeypatch):
    def in_numpy(x, y, w):
        assert type(x) is np.ndarray and x.dtype == np.float32
        return (w @ x, w @ y), 2 * x

    monkeypatch.setattr(platform, "CPU", platform.CPU._replace(block=2**11))
    for m in 1000, 2049, 5001, 20_003:
        X, y, w = inside_a_buffer(m, n, 4), np.arange(m) % 5, 1.0 + np.arange(m) % 3
        X[700], w[700] = np.nan, 0
        clean, given = np.nan_to_num(X).astype(float), placement.for_fit(checks.check_values(form(X), y, w))
        for shift, rows in (0, given), (0.5, given.with_origin(np.full(n, -0.5, np.float32))):
            with namespace.on_host():
                for each in rows, rows.for_many_passes(1):
                    sums, doubled = each.sum_and_map(in_numpy, blas=True)
                    assert_close((sums, doubled), ((w @ (clean + shift), w @ y), 2 * (clean + shift)), 1e-5)


@pytest.mark.cpu
def test_a_long_array_is_read_in_place():
    X = inside_a_buffer(50_000, 16, 16)
    assert np.shares_memory(placement.for_fit(checks.check_rows(X, None)).columns[0], X)


def test_a_bad_value_in_any_page_is_named(short_pages):
    for row in 0, 2500, 4999:
        X = inside_a_buffer(5000, 60, 16)
        X[row, 7] = np.inf
        for fit in logistic.fit, linear.fit:
            with pytest.raises(ValueError, match=f"infinity in row {row}, column 7"):
                fit(X, np.arange(5000) % 2)


def test_a_sum_of_millions_of_rows_keeps_its_digits():
    X = np.full((20_000_000, 1), 0.1, np.float32)
    assert linear.cost(([1.0], 0.0), X, np.zeros(len(X), np.float32)) == pytest.approx(0.005, rel=1e-6)


@pytest.mark.parametrize("n", [2, 12])
def test_so_do_the_fits_that_numpy_takes_of_equal_terms(n):
    rng, m = np.random.default_rng(n), 1_000_000
    X, w = np.float32(0.7) * (rng.random((m, n), np.float32) < 0.4), np.full(m, 0.1, np.float32)
    y = (rng.random(m) < 0.2 + X[:, 0] / 2).astype(np.float32)
    exact = np.linalg.lstsq(np.column_stack([X, np.ones(m)]), y)[0]
    assert_close(linear.fit(X, y, sample_weight=w).params, (exact[:-1], exact[-1]), 1e-5)
    model = logistic.fit(X, y, sample_weight=w, l2=0)
    p = scipy.special.expit(X @ np.asarray(model.coef, float) + float(model.intercept))
    assert model.info.converged and abs((p - y) @ X / m).max() < 1e-5
    variances = gaussian.fit(X, covariance="diag", sample_weight=w).cov
    np.testing.assert_allclose(variances, X.var(axis=0, dtype=float), rtol=1e-5)


@pytest.mark.parametrize("shape", [(300, 5), (30_000, 8), (3000, 70), (100, 600)])
def test_numpy_keeps_float32_while_x64_is_on(shape, x64):
    X, y = classification(*shape, 3)
    for options in {}, {"l1": 1.0}:
        for model in linear.fit(X, y, **options), logistic.fit(X, y > 0, **options), softmax.fit(X, y, **options):
            assert {a.dtype for a in (*model.params, model.info.cost)} == {np.dtype("float32")}


def test_the_source_of_a_stream_may_call_the_library():
    X, y = classification(300, 5)
    axes = jaxml.pca.fit(X, 2)

    class Projected:
        shape, dtype = (300, 2), np.dtype("float32")

        def __getitem__(self, rows):
            return axes.transform(X[rows])

    assert_close(logistic.fit(jaxml.stream(Projected()), y).coef, logistic.fit(axes.transform(X), y).coef, 1e-4)


def test_the_ladder_pads_a_large_size_by_at_most_an_eighth():
    sizes = {count: ladder.round_up(count) for count in range(1, 70_000, 7)}
    assert all(count <= size <= max(4096, count * 9 / 8) for count, size in sizes.items())
    assert len(set(sizes.values())) < 40


@pytest.mark.parametrize(
    ("module", "transform"),
    [*((linear, each) for each in ("plain", "vmap", "grad", "vjp", "jit")), (logistic, "vjp"), (softmax, "plain")],
)
def test_the_array_may_be_overwritten_once_the_call_returns(module, transform):
    given, y = classification(150_000, 64 if transform == "plain" else 28)

    def run(X, spoil):
        def first(l2):
            return module.fit(X, y, l2=l2).coef.ravel()[0]

        if transform == "vjp":
            value, backward = jax.vjp(first, 1e4)
            spoil()
            return value, backward(1.0)
        calls = {"plain": first, "vmap": jax.vmap(first), "grad": jax.value_and_grad(first), "jit": jax.jit(first)}
        result = calls[transform](np.float32([1e4, 1]) if transform == "vmap" else 1e4)
        spoil()
        return result

    X = given.copy()
    assert X.nbytes > 2**24
    assert_close(run(X, lambda: X.fill(1)), run(given, lambda: None), 1e-5)


def test_a_fit_starts_no_thread_and_sets_no_limit_on_blas():
    script = """
import sys, threading, numpy as np, jaxml
X = np.random.default_rng(0).random((300_000, 16), np.float32)
jaxml.kmeans.fit(X, 8, tol=0, max_steps=2), jaxml.naive_bayes.fit(X, X[:, 0] > 0.5, kind="multinomial")
print(threading.active_count(), "threadpoolctl" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["1", "False"]


def test_a_thread_that_outlives_the_main_one_can_fit():
    script = """
import threading, numpy as np, jaxml
X = np.random.default_rng(0).normal(size=(2**17, 32))
fit = lambda: print(round(float(jaxml.linear.fit(X, 3 * X[:, 0]).coef[0]), 3))
fit()
threading.Thread(target=lambda: (threading.main_thread().join(), fit())).start()
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["3.0", "3.0"]
