"""A job past a limit is refused before any work, with its size and the cheaper option."""

import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse

import jaxml
from jaxml import (
    anomaly,
    cofi,
    features,
    gaussian,
    kmeans,
    logistic,
    metrics,
    mixture,
    naive_bayes,
    pca,
    quantize,
    selection,
    softmax,
    svm,
)
from jaxml._core.backend import platform


def endless(m, n):
    """An array that takes no memory."""
    return np.broadcast_to(np.float32(1), (m, n))


def test_each_refusal_names_the_cheaper_option(monkeypatch):
    model = kmeans.KMeans(jaxml._core.info.closed_form(np.float32(0), None), None, "euclidean", endless(10**5, 1), None)
    monkeypatch.setattr(platform, "_memory_limit", lambda: 8e9)
    jobs = [
        (lambda: gaussian.fit(endless(10**6, 10**4)), "40.0 GB.*jaxml.stream"),
        (lambda: jaxml.shard(endless(10**6, 10**4)), "40.0 GB.*more devices"),
        (lambda: gaussian.fit(jaxml.stream(endless(10**9, 2))), "24.0 GB.*jaxml.shard"),
        (lambda: gaussian.fit(jaxml.stream(endless(10**10, 2))), "10,000,000,000 rows.*limit"),
        (lambda: gaussian.fit(jaxml.stream(endless(2, 200_000))), "GB.*covariance='diag'"),
        (lambda: logistic.fit(scipy.sparse.csr_array((2, 10**9)), [0, 1]), "GB.*fewer columns"),
        (lambda: softmax.fit(scipy.sparse.csr_array((10**6, 2)), np.arange(10**6) % 10**4), "GB.*fewer"),
        (lambda: model.transform(endless(10**5, 1)), "80.0 GB.*slice of the rows"),
        (lambda: svm.fit(endless(10**6 + 1, 1), np.arange(10**6 + 1) % 2, kernel="rbf"), "1e.12.*landmarks"),
    ]
    for job, message in jobs:
        with pytest.raises(ValueError, match=message):
            job()


def test_a_sparse_table_of_counts_must_be_countable(monkeypatch):
    monkeypatch.setattr(platform, "_memory_limit", lambda: 1e15)
    with pytest.raises(ValueError, match=r"3,000,000,000 pairs of a class and a column.*Hash"):
        jaxml.naive_bayes.fit(scipy.sparse.eye_array(3000, 10**6), np.arange(3000), kind="multinomial")


X, Y = np.float32([[0, 1], [1, 0], [2, 3], [5, 4]]), [0, 0, 1, 1]


def ratings():
    return cofi.Ratings.from_triples([0, 0, 1, 1], [0, 1, 0, 1], [1, 5, 5, 1])


COUNTS = [
    ("ks", lambda n: kmeans.sweep(X, range(2, n))),
    ("ks", lambda n: kmeans.sweep(X, (k for k in range(2, n)))),
    ("restarts", lambda n: kmeans.sweep(X, [2], restarts=n)),
    ("restarts", lambda n: kmeans.fit(X, 2, restarts=n)),
    ("restarts", lambda n: mixture.fit(X, 2, restarts=n)),
    ("restarts", lambda n: mixture.fit(X, 2, covariance="diag", restarts=n)),
    ("k", lambda n: pca.fit(X, n)),
    ("components", lambda n: anomaly.fit(X, components=n)),
    ("classes", lambda n: softmax.fit(X, Y, classes=n)),
    ("classes", lambda n: metrics.f1(Y, Y, classes=range(n))),
    ("categories", lambda n: naive_bayes.fit(X, Y, kind="categorical", categories=n)),
    ("max_steps", lambda n: logistic.fit(X, Y, max_steps=n, history=True)),
    ("m", lambda n: gaussian.fit(X).sample(0, n)),
    ("m", lambda n: mixture.fit(X, 1).sample(0, n)),
    ("levels", lambda n: quantize.fit(X, n)),
    ("degree", lambda n: features.polynomial(X, n)),
    ("[Rr]ank", lambda n: cofi.fit(ratings(), n)),
    ("n", lambda n: cofi.fit(ratings(), 1, l2=0.1).recommend([0], n)),
    ("folds", lambda n: selection.cross_validate(logistic.fit, X, Y, folds=n)),
    ("grid", lambda n: selection.cross_validate(logistic.fit, X, Y, grid={"l2": range(n)})),
    ("resamples", lambda n: selection.bootstrap(logistic.fit, X, Y, resamples=n)),
]


@pytest.mark.parametrize("count", [10**10, 10**30])
@pytest.mark.parametrize(("name", "call"), COUNTS, ids=[name for name, _ in COUNTS])
def test_an_absurd_count_is_refused_by_name(name, call, count):
    with pytest.raises(ValueError, match=rf"\b{name}\b"):
        call(count)


def test_a_count_that_is_only_an_upper_bound_may_be_any_size():
    assert logistic.fit(X, Y, max_steps=10**30).info.converged
    assert metrics.ndcg_at_k([[1]], [[1]], 10**30) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="the memory in use is read from /proc")
@pytest.mark.parametrize("cap", ["RLIMIT_AS", "RLIMIT_DATA"])
@pytest.mark.cpu
def test_a_cap_on_the_process_is_a_limit(cap):
    script = f"""
import resource, jaxml
model = jaxml.gaussian.fit([[0.0, 1], [1, 0], [2, 3]])
used = int(open("/proc/self/statm").read().split()[{0 if cap == "RLIMIT_AS" else 5}]) * resource.getpagesize()
resource.setrlimit(resource.{cap}, (used + 2**30, -1))
assert model.sample(0, 10**6).shape == (10**6, 2)
model.sample(0, 10**8)
"""
    error = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300).stderr
    assert "ValueError: A sample of m=100,000,000 rows needs" in error
