"""Each fold and resample numbers its clusters, and signs its axes, as the fit of all the rows does."""

import functools

import numpy as np
import pytest

import jaxml
from jaxml import anomaly, features, kmeans, logistic, metrics, mixture, pca, selection
from tests.support import assert_close

rng = np.random.default_rng(0)
BLOB = np.arange(300) % 3
BLOBS = np.float32(20 * np.eye(3)[BLOB] + rng.standard_normal((300, 3)))
# Its first axis is (1, -1, 0), so which entry is the largest, and with that the sign, is a matter of chance.
TIED = np.float32(rng.standard_normal((300, 1)) * [5, -5, 0] + rng.standard_normal((300, 3)) * [0.5, 0.5, 2])


@pytest.mark.parametrize("fit", [kmeans.fit, mixture.fit, jaxml.chain(features.standardize, kmeans.fit)])
def test_folds_share_the_numbers_of_their_clusters(fit):
    labels = selection.cross_predict(fit, BLOBS, k=3)
    assert metrics.adjusted_rand(BLOB, labels) == 1
    np.testing.assert_array_equal(labels, fit(BLOBS, 3).predict(BLOBS))


@pytest.mark.parametrize(("fit", "method"), [(kmeans.fit, "transform"), (mixture.fit, "predict_proba")])
def test_and_the_order_of_their_columns(fit, method):
    expected = getattr(fit(BLOBS, 3), method)(BLOBS)
    assert_close(selection.cross_predict(fit, BLOBS, k=3, method=method), expected, 0.02)


def test_so_they_do_inside_a_nested_step():
    fit = features.on([0, 1, 2], jaxml.chain(features.standardize, functools.partial(kmeans.fit, k=3)))
    assert metrics.adjusted_rand(BLOB, selection.cross_predict(fit, BLOBS, method="transform").argmin(axis=1)) == 1


def test_so_they_do_where_each_fold_has_its_own_vocabulary():
    texts = [f"{['red wine', 'green tea', 'black coffee'][j]} word{i}" for i, j in enumerate(BLOB[:60])]
    fit = jaxml.chain(features.tfidf, kmeans.fit)
    assert metrics.adjusted_rand(BLOB[:60], selection.cross_predict(fit, texts, k=3, metric="cosine")) == 1


@pytest.mark.parametrize(
    ("fit", "centres"),
    [
        (functools.partial(kmeans.fit, k=3), lambda model: model.centroids),
        (functools.partial(anomaly.fit, components=3, covariance="diag"), lambda model: model.density.means),
    ],
    ids=["kmeans", "mixture"],
)
def test_resampled_centres_spread_by_their_standard_error(fit, centres):
    found = np.asarray(centres(selection.bootstrap(fit, BLOBS, resamples=40)))
    np.testing.assert_allclose(found.std(axis=0), 0.1, rtol=0.45)
    np.testing.assert_allclose(found.mean(axis=0), centres(fit(BLOBS)), atol=0.1)


def test_axes_keep_their_signs():
    whole = pca.fit(TIED, 2)
    assert_close(selection.cross_predict(pca.fit, TIED, k=2, method="transform"), whole.transform(TIED), 0.05)
    axes = selection.bootstrap(pca.fit, TIED, k=2, resamples=40).components
    assert (np.sum(np.asarray(axes) * np.asarray(whole.components), axis=2) > 0.98).all()


@pytest.mark.parametrize(
    "step", [functools.partial(pca.fit, k=1), features.on([0, 1], functools.partial(pca.fit, k=1))]
)
def test_so_do_the_coefficients_of_a_later_step(step):
    fit, y = jaxml.chain(step, logistic.fit), TIED[:, 0] + 3 * np.random.default_rng(1).logistic(size=300) > 0
    assert (selection.bootstrap(fit, TIED, y, resamples=40).coef[:, 0] * fit(TIED, y).coef[0] > 0).all()
