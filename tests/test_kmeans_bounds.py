"""With many clusters, Lloyd's steps skip the rows that are settled. They must be those of the plain algorithm."""

import functools

import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist

from benchmarks import datasets, objectives
from jaxml import kmeans
from jaxml._core.backend import nearest, platform, programs
from jaxml.kmeans import _bounds
from tests.support import assert_close


@pytest.fixture(autouse=True)
def _bounds_on_any_table(monkeypatch):
    monkeypatch.setattr(_bounds, "_FEWEST_CLUSTERS", 8)
    monkeypatch.setattr(_bounds, "_FEWEST_DISTANCES", 0)


def plain_lloyd(X, w, centroids, steps):
    X, centroids = X.astype(float), centroids.astype(float)
    for _ in range(steps):
        members = (cdist(X, centroids).argmin(axis=1) == np.arange(len(centroids))[:, None]) * w
        centroids = (members @ X / members.sum(axis=1, keepdims=True)).astype(np.float32).astype(float)
    return centroids, w @ cdist(X, centroids, "sqeuclidean").min(axis=1) / w.sum()


@pytest.mark.parametrize(
    ("n", "k", "apart"),
    [(1, 5, 0), (2, 40, 0), (20, 30, 0), (3, 12, 1e4), (70, 2, 0), (8, 300, 0), (16, 600, 0), (16, 600, 1e3)],
)
def test_the_steps_are_those_of_plain_lloyd(n, k, apart):
    rng = np.random.default_rng(n)
    X, w = datasets.blobs(3000, n, k, 1)["X"], rng.integers(0, 4, 3000) / 10
    X[::2] += apart
    start = X[np.flatnonzero(w)[:k]]
    centroids, cost = plain_lloyd(X, w, start, 25)
    fit = functools.partial(kmeans.fit, k=k, init=start, sample_weight=w, refine=False, max_steps=25, tol=0)
    for model in fit(X), *[jax.jit(fit)(X) for _ in range(n in (3, 16))]:
        np.testing.assert_allclose(model.centroids, centroids, atol=1e-5, rtol=1e-6)
        assert model.info.cost == pytest.approx(cost, rel=1e-5)


@pytest.mark.parametrize("data", ["blobs", "one wide column", "far groups", "twins"])
def test_bfloat16_changes_no_assignment(monkeypatch, data):
    monkeypatch.setattr(platform, "has_bfloat16", lambda: True)
    monkeypatch.setattr(nearest, "_MANY_POINTS", 128)
    monkeypatch.setattr(nearest, "_MANY_COLUMNS", 64)
    X = datasets.blobs(4000, 70, 40, 0.5)["X"]
    X[:, 0] *= 300 if data == "one wide column" else 1
    X[::2] += 200 if data == "far groups" else 0
    start = X[:150].copy()
    if data == "twins":  # closer than bfloat16 can tell apart
        start[75:] = start[:75] + 1e-3 * X[150:225]
    distances = cdist(X.astype(float), start.astype(float), "sqeuclidean")
    search = nearest.Search(start, np.zeros(150, np.float32), X.mean(axis=0))
    labels, second = programs.dispatch(nearest.two_nearest, search, X)
    own, least = distances[np.arange(len(X)), labels], np.sort(distances, axis=1)
    assert (own <= least[:, 0] * (1 + 1e-6)).all() and (second <= least[:, 1] * (1 + 1e-6)).all()
    fit = functools.partial(kmeans.fit, k=150, init=X[:150], refine=False, max_steps=8, tol=0)
    np.testing.assert_allclose(
        jax.jit(fit)(X).centroids, plain_lloyd(X, np.ones(len(X)), X[:150], 8)[0], atol=1e-4, rtol=1e-5
    )


@pytest.mark.cpu
def test_most_rows_are_skipped(monkeypatch):
    search, searched = nearest._in_full, []
    monkeypatch.setattr(nearest, "_in_full", lambda among, x, real: searched.append(len(x)) or search(among, x, real))
    X = datasets.blobs(20_000, 2, 50, 10)["X"]
    model = kmeans.fit(X, 50, init=X[:50], refine=False)
    assert model.info.converged and 0 < sum(searched) < 0.25 * int(model.info.steps) * len(X)


def test_clusters_of_equal_rows_cost_exactly_0():
    X = np.repeat(np.random.default_rng(0).normal(size=(6, 3)) * [1, 1e3, 1e6], 200, axis=0).astype(np.float32)
    model = kmeans.fit(X, 6, init=X[:6] + np.arange(6)[:, None])
    assert model.info.converged and model.info.cost == 0
    assert_close(np.sort(model.centroids, axis=0), np.sort(X[::200], axis=0), 0)


def test_hundreds_of_clusters_are_all_found():
    data = datasets.blobs(12_000, 4, 400, 40)
    means = np.array([data["X"][data["y"] == j].mean(axis=0) for j in range(400)])
    model = kmeans.fit(data["X"], 400)
    assert model.info.converged and model.restart_costs.shape == (4,)
    assert objectives.distortion(model.centroids, data["X"]) < 1.001 * objectives.distortion(means, data["X"])
