import numpy as np
import pytest
import scipy.stats
from sklearn.metrics import silhouette_score

from benchmarks import datasets
from jaxml import kmeans

X = 12 * np.eye(5)[np.arange(300) % 4] + np.random.default_rng(0).standard_normal((300, 5))


@pytest.mark.parametrize("name", ["s1", "a1"])
def test_the_true_k_of_public_data(name):
    k, least = datasets.BEST_KNOWN[name]
    X = datasets.clustering(name)["X"]
    found = kmeans.sweep(X, range(10, 26))
    assert found.best == k
    assert (np.diff(found.costs) <= 0).all()
    assert found.costs[k - 10] * len(X) == pytest.approx(least, rel=1e-3)


def test_scores_follow_their_formulas():
    found = {
        criterion: kmeans.sweep(X, [6, 1, 4, 2], criterion=criterion) for criterion in ("silhouette", "bic", "aic")
    }
    assert found["silhouette"].best == found["bic"].best == 4
    assert found["aic"].ks.tolist() == [1, 2, 4, 6]
    for i, (k, model) in enumerate(zip(found["aic"].ks, found["aic"].models, strict=True)):
        labels = np.asarray(model.predict(X))
        d = X - np.asarray(model.centroids, float)[labels]
        assert model.centroids.shape == (k, 5)
        assert found["aic"].costs[i] == pytest.approx(np.sum(d**2) / 300, rel=1e-5)
        assert found["aic"].scores[i] == pytest.approx(2 * np.sum(d**2) + k * np.log(5), rel=1e-5)
        likelihood = scipy.stats.norm(scale=np.sqrt(np.mean(d**2))).logpdf(d).sum()
        likelihood += np.log(np.bincount(labels)[labels] / 300).sum()
        assert found["bic"].scores[i] == pytest.approx(-2 * likelihood + k * 6 * np.log(300), rel=1e-5)
        assert found["silhouette"].scores[i] == pytest.approx(silhouette_score(X, labels) if k > 1 else 0, abs=1e-5)


def test_other_values_of_k_compile_nothing(compilations):
    kmeans.sweep(X, [6, 1, 4, 2])
    compilations.clear()
    kmeans.sweep(X, [2, 3, 5, 6])
    assert not compilations


def test_bad_arguments_name_their_cause():
    with pytest.raises(TypeError, match="range"):
        kmeans.sweep(X, 5)
    with pytest.raises(ValueError, match="only 300 rows"):
        kmeans.sweep(X, [2, 301])
