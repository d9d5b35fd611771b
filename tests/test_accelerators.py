"""The programs that a GPU or TPU gets. They are lowered for those, and run on whatever device is at hand."""

import jax
import numpy as np
import pytest
from jax.experimental.sparse import BCOO

import jaxml
from jaxml import anomaly, cofi, features, gaussian, kmeans, linear, logistic, metrics, mixture, pca, softmax, svm
from jaxml._core.backend import platform, programs
from tests.cases import CASES
from tests.support import assert_close, classification

CURRENT = platform.current


class GPU:
    platform = "gpu"

    def memory_stats(self):
        return {"bytes_limit": 10}


@pytest.fixture(scope="module", autouse=True)
def _accelerator_layouts():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(platform, "current", lambda: platform.ACCELERATOR)
        patch.setattr(programs, "_PROGRAMS", programs.Programs())  # those that were traced for the CPU must not be used
        yield


def assert_lowers_at_full_precision(function, *arguments):
    text = jax.export.export(jax.jit(function), platforms=["cuda", "tpu"])(*arguments).mlir_module()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert all("HIGHEST, HIGHEST" in line for line in products)
    assert "callback" not in text
    assert "convolution" not in text
    return len(products)


@pytest.mark.parametrize("model", CASES, ids=lambda case: case.name)
def test_each_fit_lowers(model):
    assert_lowers_at_full_precision(lambda X: model.result(model.fit(X)), model.X)


@pytest.mark.parametrize("name", ["anomaly", "cofi", "naive_bayes", "quantize", "logistic"])
def test_float64_is_never_cast_bit_for_bit_which_a_tpu_cannot_do(name, x64):
    (case,) = (case for case in CASES if case.name == name)

    def study(X):
        return case.result(case.fit(X)), features.encode(X).medians, metrics.roc_auc(np.arange(60) % 2, X[:, 0])

    text = jax.export.export(jax.jit(study), platforms=["tpu"])(case.X.astype(float)).mlir_module()
    assert [line for line in text.splitlines() if "bitcast_convert" in line and "64>" in line] == []


def test_the_platform_is_that_of_the_arrays(monkeypatch):
    """The default device is made to look like a GPU, while the array is on the CPU."""
    monkeypatch.setattr(platform, "current", CURRENT)
    monkeypatch.setattr(jax, "local_devices", lambda backend: [GPU()])
    assert (platform.current(), platform._memory_limit()) == (platform.ACCELERATOR, 10)
    X = jax.device_put(classification(20, 2)[0], jax.devices("cpu")[0])
    with platform.on_device_of(X):
        assert platform.current() is platform.CPU
    assert gaussian.fit(X).info.converged
    with pytest.raises(ValueError, match="the device has"):
        gaussian.fit(np.asarray(X))


Y = np.arange(3000) % 3
OTHER_SOLVERS = {
    "sampled whitening": (100, lambda X: logistic.fit(X, Y > 0)),
    "low-rank whitening": (2000, lambda X: softmax.fit(X, Y)),
    "working set": (2000, lambda X: softmax.fit(X, Y, l1=1.0)),
    "seeding": (8, lambda X: mixture.fit(X, 3)),
    "robust": (8, lambda X: anomaly.fit(X, robust=True)),
    "LOBPCG": (3000, lambda X: pca.fit(X, 2)),
    "landmarks": (8, lambda X: svm.fit(X, Y, kernel="rbf", landmarks=20)),
    "sparse": (2000, lambda X: softmax.fit(BCOO.fromdense(X, nse=30_000), Y)),
    "sharded": (8, lambda X: kmeans.fit(jaxml.shard(X), 3, refine=False)),
    "implicit": (8, lambda X: cofi.fit(cofi.Ratings.from_matrix(X, rows="users"), 4, implicit=True).params),
    "gradient": (8, jax.grad(lambda X: linear.fit(X, Y).coef[0])),
}


@pytest.mark.parametrize("name", OTHER_SOLVERS)
def test_the_solvers_for_other_shapes_lower(name):
    n, fit = OTHER_SOLVERS[name]
    assert assert_lowers_at_full_precision(fit, jax.ShapeDtypeStruct((len(Y), n), np.float32)) > 0


def test_their_layouts_give_the_same_numbers():
    X = classification(9000, 200)[0]
    model = gaussian.fit(X)
    cov, d = np.cov(X.T.astype(float), bias=True), X[:5] - X.mean(axis=0, dtype=float)
    assert_close(model.cov, cov, 1e-5)
    assert_close(model.mahalanobis(X[:5]), np.sum(d * np.linalg.solve(cov, d.T).T, axis=1), 1e-4)


@pytest.mark.parametrize("name", ["gda-full", "kmeans-euclidean", "mixture-full", "cofi", "svm-linear", "pca"])
def test_so_do_the_passes_of_a_concrete_fit(name, monkeypatch):
    (case,) = (case for case in CASES if case.name == name)
    expected = case.result(case.fit())
    monkeypatch.setattr(platform, "ACCELERATOR", platform.ACCELERATOR._replace(small=0))
    assert_close(case.result(case.fit()), expected, 1e-3)
