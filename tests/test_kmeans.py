import jax
import numpy as np
import optax
import pytest
import scipy.io
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans

from benchmarks import datasets, objectives
from jaxml import ConvergenceWarning, kmeans
from tests.support import assert_close

X = datasets.blobs(2000, 8, 12, spread=2)["X"]


def test_published_first_step():
    X = scipy.io.loadmat(datasets.path("coursera-ml/ex7data2.mat"))["X"]
    start = [[3, 3], [6, 2], [8, 5]]
    expected = [[2.428301, 3.157924], [5.813503, 2.633656], [7.119387, 3.616684]]
    assert kmeans.assign(start, X[:3]).tolist() == [0, 2, 1]
    np.testing.assert_allclose(kmeans.step(start, X), expected, atol=2e-6)
    np.testing.assert_allclose(kmeans.fit(X, 3, init=start, max_steps=1, tol=0).centroids, expected, atol=2e-6)


@pytest.mark.parametrize("name", datasets.BEST_KNOWN)
def test_defaults_reach_the_best_known_cost(name):
    X, (k, best) = datasets.clustering(name)["X"], datasets.BEST_KNOWN[name]
    costs = [len(X) * objectives.distortion(kmeans.fit(X, k, key=seed).centroids, X) for seed in range(10)]
    assert np.sum(np.array(costs) <= 1.001 * best) >= 9


def test_each_restart_is_lloyds_algorithm():
    X, _, starts = datasets.blobs(20_000, 16, 20, spread=3, starts=3).values()
    starts = starts[:2]  # the third empties a cluster, which scikit-learn repairs in another way
    theirs = [KMeans(20, init=start, max_iter=3, tol=0).fit(X.astype(float)) for start in starts]
    ours = kmeans.fit(X, 20, init=starts, refine=False, max_steps=3, tol=0)
    assert_close(ours.restart_costs, np.array([model.inertia_ / len(X) for model in theirs]), 1e-5)
    assert_close(ours.centroids, min(theirs, key=lambda model: model.inertia_).cluster_centers_, 1e-3)


def test_refinement_leaves_a_bad_minimum_and_the_cost_never_rises():
    bad = X[np.argsort(X[:, 0])[:12]]
    plain = kmeans.fit(X, 12, init=bad, refine=False, history=True)
    refined = kmeans.fit(X, 12, init=bad, history=True)
    best = KMeans(12, n_init=30, random_state=0).fit(X).inertia_ / len(X)
    assert refined.info.cost < 1.0001 * best < 0.99 * plain.info.cost
    for model in plain, refined:
        assert np.diff(model.info.history).max() <= 1e-6 * best
        assert_close(kmeans.step(model.centroids, X), model.centroids, 1e-4)


def test_seeds_differ_repeat_and_can_be_mapped():
    def fit(key):
        return kmeans.fit(X, 12, init="random", restarts=3, refine=False, key=key)

    batch = jax.vmap(fit)(np.arange(2))
    assert len(np.unique(batch.restart_costs)) > 3
    assert_close(batch.info.cost, batch.restart_costs.min(axis=1), 0)
    for key in 1, jax.random.key(1), jax.random.PRNGKey(1):
        assert_close(fit(key).centroids, batch[1].centroids, 1e-5)


def test_seeding_finds_a_tiny_far_cluster_and_ignores_weight_zero():
    X = np.random.default_rng(0).standard_normal((50_000, 2))
    X[777], X[888:900] = 1e4, -1e6
    model = kmeans.fit(X, 2, refine=False, restarts=1, sample_weight=X[:, 0] > -100, max_steps=0, tol=0)
    assert sorted(np.round(model.centroids[:, 0], -2).tolist()) == [0, 1e4]


@pytest.mark.parametrize(
    "options", [{"refine": False}, {}, {"optimizer": optax.sgd(0.5)}], ids=["plain", "refined", "sgd"]
)
def test_an_empty_cluster_is_repaired(options):
    model = kmeans.fit([[0], [0], [5], [5]], 2, init=[[0], [0]], **options)
    # A mean is exact, and a gradient step is rounded.
    assert_close(np.sort(model.centroids[:, 0]), np.array([0, 5]), 1e-7 * ("optimizer" in options))


@pytest.mark.parametrize(("init", "metric"), [("kmeans++", "euclidean"), ("random", "cosine")])
def test_fewer_distinct_rows_than_clusters(init, metric):
    with pytest.warns(ConvergenceWarning, match="only 9 distinct rows"):
        model = kmeans.fit(X[np.arange(17) % 9], 10, init=init, metric=metric)
    assert model.info.cost <= (0 if metric == "euclidean" else 1e-12)
    assert model.info.steps < 10


@given(st.integers(0, 99), st.sampled_from([2, 8]), st.sampled_from([0, 1e4]), st.sampled_from([1e-6, 1, 1e6]))
def test_distances_are_exact_for_close_centroids_far_from_the_rest(seed, n, offset, scale):
    rng = np.random.default_rng(seed)
    X = (scale * (rng.standard_normal((200, n)) + offset * rng.integers(-1, 2, (200, 1)))).astype(np.float32)
    exact = cdist(X, X[:37], "sqeuclidean")
    chosen = exact[np.arange(200), kmeans.assign(X[:37], X)]
    np.testing.assert_allclose(chosen, exact.min(axis=1), rtol=1e-4)
    assert_close(kmeans.cost(X[:37], X), exact.min(axis=1).mean(), 1e-5)
    model = kmeans.fit(X, 37, init=X[:37], max_steps=0, tol=0)
    np.testing.assert_allclose(model.transform(X), np.sqrt(exact), rtol=1e-4)


def test_assign_keeps_leading_axes_and_breaks_ties_low():
    centroids = np.concatenate([X[:20], X[:20]])
    labels = jax.jit(kmeans.assign)(centroids, X.reshape(4, 5, 100, 8))
    np.testing.assert_array_equal(labels, cdist(X, X[:20]).argmin(axis=1).reshape(4, 5, 100))
    assert jax.jit(kmeans.assign)(centroids, np.full(8, np.nan)) == -1


def test_update_keeps_decayed_running_means():
    centroids, counts = np.array([[0.0], [10.0], [99.0]]), np.zeros(3)
    centroids, counts = kmeans.update(centroids, counts, [[1.0], [3.0], [12.0]])
    centroids, counts = kmeans.update(centroids, counts, np.array([[[4.0]], [[9.0]]]), decay=0.5)
    assert_close((centroids[:, 0], counts), (np.array([3, 10, 99]), np.array([2, 1.5, 0])), 1e-6)


def test_cosine_ignores_length():
    lengths = 10.0 ** np.random.default_rng(0).uniform(-6, 6, (len(X), 1))
    model = kmeans.fit(X * lengths, 5, metric="cosine", refine=False)
    distances = cdist(X, model.centroids, "cosine")
    assert_close(np.linalg.norm(model.centroids, axis=1), np.ones(5), 1e-6)
    assert_close(model.info.cost, 2 * distances.min(axis=1).mean(), 1e-5)
    np.testing.assert_array_equal(model.predict(X), distances.argmin(axis=1))


def test_memory_does_not_grow_with_rows_times_clusters_times_restarts():
    data = jax.ShapeDtypeStruct((2_000_000, 8), np.float32)
    compiled = jax.jit(lambda X: kmeans.fit(X, 200, restarts=8).centroids).lower(data).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2_000_000 * 200 * 4 / 3


def test_refusals():
    with pytest.raises(ValueError, match="k is 4, but X has only 3 rows"):
        kmeans.fit(X[:3], 4)
    with pytest.raises(ValueError, match="all zeros in row 1"):
        kmeans.fit([[1, 2], [0, 0]], 1, metric="cosine")
    with pytest.raises(TypeError, match="k fixes a shape"):
        jax.jit(kmeans.fit)(X, 3)
    with pytest.raises(ValueError, match="k must be at least 1"):
        kmeans.fit(X, 0)


def test_an_update_over_a_mapped_axis_is_that_of_the_whole_batch():
    X = np.random.default_rng(0).standard_normal((4, 10, 3), np.float32)
    centroids, counts = X[0, :3], np.float32([1, 0, 5])
    each = jax.vmap(lambda x: kmeans.update(centroids, counts, x, 0.9, axis_name="part"), axis_name="part")(X)
    for part in range(4):
        assert_close(jax.tree.map(lambda a: a[part], each), kmeans.update(centroids, counts, X, 0.9), 1e-5)  # noqa: B023


@pytest.mark.parametrize("mapped", [False, True])
def test_dead_centroids_restart_at_distinct_rows_of_the_batch(mapped):
    X = np.random.default_rng(0).standard_normal((2, 10, 3), np.float32)
    centroids, w = np.float32([[0, 0, 0], [99, 0, 0], [0, 99, 0], [0, 0, 99]]), np.tile(np.arange(10) < 1, (2, 1))

    def update(X, w, key=0, **axis):
        return kmeans.update(centroids, np.zeros(4), X, sample_weight=w, min_count=0.5, key=key, **axis)

    if mapped:
        found, counts = jax.vmap(lambda X, w: update(X, w, axis_name="i"), axis_name="i")(X, w)
        assert_close(found[0], found[1], 0)
    found, counts = (found[0], counts[0]) if mapped else update(X, w)
    assert counts.tolist() == [2, 0.5, 0.5, 0]  # only two rows have weight
    assert sorted(found[1:3].tolist()) == sorted(X[:, 0].tolist()) and found[3].tolist() == [0, 0, 99]
    assert len({float(update(X, None, key)[0][1, 0]) for key in range(8)}) > 4


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_a_long_table_is_explored_on_a_sample_and_finished_on_all_its_rows(wrap):
    """Five of the rows are a far cluster, which a uniform sample would miss. Rows of weight 0 are further still."""
    rng = np.random.default_rng(0)
    labels, centres = np.r_[np.arange(40_000) % 5, [5] * 5, [6] * 50], np.diag([9, 9, 9, 9, 9, 1e4, 1e6])
    X, w = (
        np.float32(centres[labels] + rng.standard_normal((len(labels), 7))),
        rng.integers(1, 4, len(labels)) * (labels < 6),
    )
    model = wrap(lambda X: kmeans.fit(X, 6, sample_weight=w))(X)
    means = np.array([np.average(np.float64(X[labels == j]), 0, w[labels == j]) for j in range(6)])
    centroids = np.asarray(model.centroids)[np.argsort(model.centroids.argmax(axis=1))]
    np.testing.assert_allclose(centroids, means, atol=2e-3, rtol=1e-6)
    cost = np.average(np.sum((X[:-50] - means[labels[:-50]]) ** 2, axis=1), weights=w[:-50])
    assert model.info.converged and model.info.cost == pytest.approx(cost, rel=1e-5)
    assert (model.restart_costs >= cost * (1 - 1e-5)).all()
