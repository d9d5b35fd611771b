"""Print the time and the peak memory of the largest fits. Each runs in a process of its own, which holds the data."""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np

from benchmarks import datasets
from benchmarks.worker import peak_mb
from jaxml import cofi, svm


def _recommender(users, items, values):
    model = cofi.fit(cofi.Ratings.from_triples(users, items, values), 64, max_steps=10, tol=0)
    return model.recommend(model.user_ids, 10)


JOBS = {
    "20 million ratings by 140,000 users of 27,000 items: rank 64, 10 sweeps, then the top 10 for all": (
        lambda: datasets.plays(140_000, 27_000, 20_000_000),
        _recommender,
    ),
    "a Gaussian-kernel SVM of 500,000 × 20, with 1,000 landmarks": (
        lambda: datasets.ripples(500_000, 20),
        lambda X, y: svm.fit(X, y, kernel="rbf", landmarks=1000),
    ),
}


def _measure(name, file):
    with np.load(file) as arrays:
        data = dict(arrays)
    start = time.perf_counter()
    jax.block_until_ready(JOBS[name][1](**data))
    return f"| {name} | {time.perf_counter() - start:.0f} s | {peak_mb() / 1024:.1f} GB |"


if __name__ == "__main__":
    print("| job | first call | peak memory |\n| --- | --- | --- |")
    for name, (data, _) in JOBS.items():
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        ):
            np.savez(file := Path(folder) / "data.npz", **data())
            print(pool.submit(_measure, name, file).result(), flush=True)
