"""The time and the peak memory of the largest fits."""

import functools
import tempfile
from pathlib import Path

import numpy as np

import jaxml
from benchmarks import datasets
from benchmarks.worker import alone
from jaxml import svm

ON_DISK = 4_000_000, 256


@functools.cache
def _file(folder):
    """Eight clusters, written a piece at a time, and which half of them each row is from."""
    (m, n), rng, file = ON_DISK, np.random.default_rng(0), Path(folder) / "rows.npy"
    X, y = np.lib.format.open_memmap(file, "w+", np.float32, ON_DISK), rng.integers(8, size=m)
    centres = 0.15 * rng.standard_normal((8, n), np.float32)
    for start in range(0, m, 100_000):
        X[start : start + 100_000] = centres[y[start : start + 100_000]] + rng.standard_normal((100_000, n), np.float32)
    X.flush()
    return {"path": np.array(str(file)), "y": y % 2}


def _streamed(fit):
    return _file, lambda path, y: fit(jaxml.stream(np.load(str(path), mmap_mode="r")), y)


JOBS = {
    "a Gaussian-kernel SVM of 500,000 × 20, with 1,000 landmarks": (
        lambda folder: datasets.ripples(500_000, 20),
        lambda X, y: svm.fit(X, y, kernel="rbf", landmarks=1000),
    ),
    "a 4.1 GB file, 4,000,000 × 256: logistic": _streamed(jaxml.logistic.fit),
    "the file: GDA": _streamed(jaxml.gda.fit),
    "the file: PCA, k=8": _streamed(lambda X, y: jaxml.pca.fit(X, 8)),
}


def _fit(name, **data):
    return JOBS[name][1](**data)


def table():
    yield "| job | first call | steps | peak memory |\n| --- | --- | --- | --- |"
    with tempfile.TemporaryDirectory() as folder:
        for name, (data, _) in JOBS.items():
            run = alone(functools.partial(_fit, name), data(folder))
            yield f"| {name} | {run.first:.0f} s | {run.steps} | {run.peak_mb / 1024:.2f} GB |"
