"""On an accelerator, a table moves once or not at all, and a new row count compiles next to nothing."""

import functools

import jax
import numpy as np
import optax
import pytest

import jaxml
from jaxml import (
    anomaly,
    features,
    gda,
    kmeans,
    linear,
    logistic,
    mixture,
    naive_bayes,
    pca,
    quantize,
    selection,
    svm,
)
from jaxml._core.backend import platform
from tests.accelerator import on_an_accelerator, traffic
from tests.devices import on_four_devices
from tests.support import assert_close, classification, newton

M, N = 5000, 60  # 1.2 MB, which is more than NumPy takes beside an accelerator


def table(m=M):
    X, y = classification(m, N)
    return np.abs(X + 3 * y[:, None].astype(np.float32) * (np.arange(N) < 9)), y


JOBS = {
    "logistic": lambda X, y: logistic.fit(X, y).predict(X),
    "linear": lambda X, y: linear.fit(X, y).predict(X),
    "gda": lambda X, y: gda.fit(X, y).predict_proba(X),
    "multinomial": lambda X, y: naive_bayes.fit(X, y, kind="multinomial").predict(X),
    "cosine": lambda X, y: kmeans.fit(X, 2, metric="cosine").predict(X),
    "mixture": lambda X, y: mixture.fit(X, 2, covariance="diag").predict(X),
    "pca": lambda X, y: pca.fit(X, 2).transform(X),
    "anomaly": lambda X, y: anomaly.fit(X).predict(X),
    "svm": lambda X, y: svm.fit(X, y).predict(X),
    "rbf": lambda X, y: svm.fit(X, y, kernel="rbf").predict(X),
    "standardize": lambda X, y: features.standardize(X).transform(X),
    "quantize": lambda X, y: quantize.fit(X, 4).encode(X),
    "scoring": lambda X, y: selection.cross_validate(gda.fit, X, y, folds=2).best,
    "importance": lambda X, y: selection.permutation_importance(gda.fit(X, y), X, y, repeats=1),
}
each_job = pytest.mark.parametrize("name", JOBS)


def weights_of(name):
    """The bytes of the weights and labels that go with the table, in all of a job's calls."""
    return 4 * M * {"quantize": 1.1 * N, "importance": 11 * N, "scoring": 24}.get(name, 12)


@each_job
@on_an_accelerator
def test_a_table_on_the_device_stays_there(name):
    X, y = table()
    on_device = jax.device_put(X)
    with traffic() as seen:
        JOBS[name](on_device, y)
    assert seen.largest_read < X.nbytes / 8 and seen.sent < X.nbytes / 4 + weights_of(name), seen


@each_job
@on_an_accelerator
def test_one_on_the_host_is_sent_with_little_padding(name):
    X, y = table()
    with traffic() as seen:
        JOBS[name](X, y)
    # A fit and a prediction each send it. A detector's threshold is one more pass, and the study has four fits.
    times = {"anomaly": 3, "scoring": 4, "importance": 3, "rbf": 2.5}.get(name, 2)
    assert seen.largest_read < X.nbytes / 8 and seen.sent < 1.125 * times * X.nbytes + weights_of(name), seen


@pytest.mark.parametrize(("name", "m"), [*((name, M) for name in JOBS), ("logistic", 150), ("gda", 150)])
@on_an_accelerator
def test_a_new_row_count_compiles_no_solver(name, m):
    """Only the programs that pad a table and trim a result see the count."""
    X, y = table(m + 1)
    JOBS[name](jax.device_put(X[:m]), y[:m])
    on_device = jax.device_put(X)
    with traffic() as seen:
        JOBS[name](on_device, y)
    assert len(seen.compiled) <= (2 if name in ("logistic", "linear", "gda", "pca") else 4), seen


@pytest.mark.parametrize("way", ["jit", "grad", "optimizer"])
@on_an_accelerator
def test_a_stream_has_the_same_pages_inside_its_callback(way):
    """JAX runs a callback with the CPU as its default device."""
    X, y = classification(150_000, 20)
    fit = functools.partial(logistic.fit, jaxml.stream(X), y)
    expected = newton(X, y, 1e4)[0]
    if way == "grad":
        slope = (newton(X, y, 1.01e4)[0][0] - newton(X, y, 0.99e4)[0][0]) / 200
        assert_close(jax.grad(lambda l2: fit(l2=l2).coef[0])(1e4), slope, 1e-2)
    elif way == "jit":
        assert_close(jax.jit(lambda l2: fit(l2=l2).coef)(1e4), expected, 1e-3)
    else:
        assert_close(fit(l2=1e4, optimizer=optax.sgd(2.0, momentum=0.5)).coef, expected, 1e-2)


@on_an_accelerator
def test_a_codebook_of_over_a_million_values():
    x = np.random.default_rng(0).standard_normal(2**20 + 1, np.float32)
    assert_close(quantize.fit(x, 4).codebook, np.array([-1.510, -0.4528, 0.4528, 1.510]), 5e-3)  # Max (1960)


@on_four_devices
def test_a_call_runs_where_x_is():
    X, y = table()
    first, second = jax.devices()[:2]
    there = jax.device_put(X, second)
    model = jax.device_put(logistic.fit(X, y), first)
    centroids = jax.device_put(X[:2], first)
    results = model.predict_proba(there), logistic.fit(there, y, init=model.params).coef
    results += kmeans.fit(there, 2, init=centroids).centroids, logistic.cost(model.params, there, y)
    assert all(result.devices() == {second} for result in results)
    assert_close(results[0], model.predict_proba(X), 1e-5)


@pytest.mark.parametrize("name", ["logistic", "mixture"])
@on_four_devices
def test_jit_for_the_cpu_beside_an_accelerator_has_the_constants_of_a_cpu(name):
    X, y = classification(40_000, 8)
    fit = {"logistic": lambda X: logistic.fit(X, y).params, "mixture": lambda X: mixture.fit(X, 2).params}[name]

    def factorisations():
        text = jax.export.export(jax.jit(lambda X: fit(X)), platforms=["cpu"])(X).mlir_module()
        return sorted(line.rpartition(" : ")[2].partition(" loc")[0] for line in text.splitlines() if "@lapack" in line)

    expected = factorisations()
    with pytest.MonkeyPatch.context() as patch:
        local_devices, gpu = jax.local_devices, jax.devices()[1]
        patch.setattr(jax, "local_devices", lambda backend: local_devices() if backend == "cpu" else [gpu])
        patch.setattr(platform, "is_cpu", lambda device: device != gpu)
        patch.setattr(platform, "_memory_limit", lambda: 2**33)
        assert factorisations() == expected != []
