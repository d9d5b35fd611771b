"""Rows on disk. The contract suite compares each model's result with that of an array."""

import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pandas as pd
import pytest

import jaxml
from jaxml import gaussian, kmeans, logistic, naive_bayes, quantize, svm
from jaxml._core.backend import platform
from jaxml._core.rows.stream import _KEPT, Reader
from tests.support import assert_close, classification, device_rows, excess_cost

pytestmark = pytest.mark.usefixtures("small_pages")
X, y = classification(60, 5)


class Source:
    """Only a shape and row slices. `before(count)` runs ahead of each read."""

    def __init__(self, rows, before=lambda count: None):
        self._rows, self.shape, self.before, self.reads = rows, rows.shape, before, []

    def __getitem__(self, rows):
        self.reads.append((rows.start, rows.stop))
        self.before(len(self.reads))
        return self._rows[rows].tolist()


def test_a_file_is_read_a_page_at_a_time(tmp_path):
    np.save(tmp_path / "X.npy", np.asfortranarray(X, ">f8"))
    source = Source(np.load(tmp_path / "X.npy", mmap_mode="r"))
    for rows in source, source._rows:
        assert_close(gaussian.fit(jaxml.stream(rows)).cov, np.cov(X.T, bias=True), 1e-5)
    assert max(stop - start for start, stop in source.reads) == 16


def test_the_next_page_is_read_while_one_is_in_use():
    source, following = Source(X), threading.Event()
    source.before = lambda count: source.reads[-1] == (16, 32) and following.set()
    rows = device_rows(reader := Reader(jaxml.stream(source)), None)
    assert_close(rows.columns[0].rows(0, 16), X[:16], 0)
    assert following.wait(60)
    reader.settle()


def test_pages_that_hold_many_blocks_and_sampled_rows(monkeypatch):
    monkeypatch.setattr(platform, "CPU", platform.CPU._replace(page=2**19))
    X, y = classification(30_001, 40)
    X = X * np.float32(np.logspace(-2, 2, 40)) + 5
    model = logistic.fit(jaxml.stream(X), y)
    assert model.info.steps < 20
    assert excess_cost(model, X, y) < 1e-6
    options = {"refine": False, "max_steps": 0, "tol": 0}
    assert_close(kmeans.fit(jaxml.stream(X), 70, **options).centroids, kmeans.fit(X, 70, **options).centroids, 0)


def test_a_read_that_fails_at_any_point_is_raised_as_itself():
    def fit(before):
        source = Source(X, before)
        return logistic.fit(jaxml.stream(source), y), len(source.reads)

    model, total = fit(lambda count: None)
    for failing in *range(2, total, total // 7), total:
        error = OSError(5, "The disk is gone")

        def before(count, failing=failing, error=error):
            if count == failing:
                raise error

        with pytest.raises(OSError, match="disk") as caught:
            fit(before)
        assert caught.value is error
    with pytest.raises(ZeroDivisionError):
        model.predict(jaxml.stream(Source(X, lambda count: 1 / (count - 3))))


def test_a_stream_neither_recompiles_nor_outlives_its_call(compilations):
    gaussian.fit(jaxml.stream(X))
    compilations.clear()
    source = Source(X + 1)
    assert_close(gaussian.fit(jaxml.stream(source)).mean, X.mean(axis=0) + 1, 1e-6)
    assert not compilations
    source = weakref.ref(source)
    gc.collect()
    assert source() is None


def test_traced_weights_and_settings():
    holed, w = np.where(np.arange(60)[:, None] == 40, np.nan, X), np.float32([np.arange(60) != 40, np.ones(60)])
    fit = jax.jit(jax.vmap(lambda w: gaussian.fit(jaxml.stream(holed.copy()), sample_weight=w)))
    fit(w)
    gc.collect()
    assert fit(w).info.converged.tolist() == [True, False]
    assert_close(fit(w).mean[0], np.nanmean(holed, axis=0), 1e-6)


def test_calls_that_overlap_read_one_at_a_time_and_keep_one_reader():
    busy = threading.Lock()

    def before(count):
        assert busy.acquire(blocking=False)
        time.sleep(0.002)
        busy.release()

    def slope(rows):
        return jax.grad(lambda coef: sum(logistic.cost((coef, b), rows, y) for b in (0.0, 1.0)))(np.ones(5))

    source, kept = Source(X, before), len(_KEPT)
    with ThreadPoolExecutor(3) as pool:
        for found in pool.map(slope, [jaxml.stream(source) for _ in range(6)]):
            assert_close(found, slope(X), 1e-5)
    assert len(_KEPT) == kept + 1


def test_categories_are_found():
    codes = np.column_stack([np.arange(60) // 25, np.where(X[:, 0] > 0, -1.5, 1000), X[:, 1]])
    kind = ["categorical", "categorical", "gaussian"]
    model, expected = (naive_bayes.fit(rows, y, kind=kind) for rows in (jaxml.stream(codes), codes))
    assert [values.tolist() for values in model.categories] == [[0, 1, 2], [-1.5, 1000]]
    for rows in codes, jaxml.stream(codes):
        assert_close(model.predict_proba(rows), expected.predict_proba(codes), 1e-5)


def test_bad_input_names_its_cause():
    holed, short = np.where(np.arange(60)[:, None] == 41, [0, 0, np.nan, 0, 0], X), Source(X)
    short.shape = 70, 5
    faults = [
        (lambda: jaxml.stream("rows.npy"), TypeError, "mmap_mode"),
        (lambda: jaxml.stream(y), ValueError, r"shape \[m, n\]"),
        (lambda: jaxml.stream(pd.DataFrame(X)), TypeError, "in memory already"),
        (lambda: jax.grad(lambda X: gaussian.fit(jaxml.stream(X)).mean[0])(X), TypeError, "no gradient"),
        (lambda: gaussian.fit(jaxml.stream(holed)), ValueError, "NaN.* row 41, column 2"),
        (lambda: gaussian.fit(jaxml.stream(short)), ValueError, "cut short"),
        (lambda: gaussian.fit(jaxml.stream(X[:0])), ValueError, "no rows"),
        (lambda: gaussian.fit(jaxml.stream(X.astype(complex))), TypeError, "real numbers"),
        (lambda: logistic.fit(jaxml.stream(X), y[1:]), ValueError, "60 rows but y has 59"),
        (lambda: svm.fit(jaxml.stream(X), y, kernel="rbf"), TypeError, "Stream.*plain array"),
        (lambda: quantize.fit(jaxml.stream(X), 2), TypeError, "Stream.*plain array"),
    ]
    for call, error, message in faults:
        with pytest.raises(error, match=message):
            call()
    with pytest.warns(jaxml.PrecisionWarning, match="column 4"):
        gaussian.fit(jaxml.stream(X + np.array([0, 0, 0, 0, 1e10])))


def test_float64_reaches_a_callback_whose_thread_does_not_have_x64_on(monkeypatch):
    monkeypatch.setattr(platform, "CPU", platform.CPU._replace(page=2**21))
    X = 1 + 1e-9 * np.random.default_rng(0).standard_normal((300_000, 16))
    with jax.enable_x64(True):
        variances = jax.jit(lambda X: jaxml.gaussian.fit(X, covariance="diag").cov)(jaxml.stream(X))
        np.testing.assert_allclose(variances, X.var(axis=0), rtol=1e-6)


def test_a_compiled_fit_keeps_its_pages_whatever_device_its_callback_is_on(small_pages, monkeypatch):
    rows, labels = classification(100, 3)
    fit = jax.jit(lambda l2: logistic.fit(jaxml.stream(rows), labels, l2=l2).params).lower(1.0).compile()
    monkeypatch.undo()
    assert_close(fit(1.0), logistic.fit(rows, labels).params, 1e-4)
