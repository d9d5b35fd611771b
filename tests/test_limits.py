"""A job past a limit is refused before any work, with its size and the cheaper option."""

import numpy as np
import pytest
import scipy.sparse

import jaxml
from jaxml import gaussian, kmeans, logistic, softmax, svm
from jaxml._core import platform


def endless(m, n):
    """An array that takes no memory."""
    return np.broadcast_to(np.float32(1), (m, n))


def test_each_refusal_names_the_cheaper_option(monkeypatch):
    model = kmeans.KMeans(
        jaxml._core.solve.status.closed_form(np.float32(0), None), None, "euclidean", endless(10**5, 1), None
    )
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
