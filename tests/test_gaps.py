"""PCA of the observed cells."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.stats
from sklearn.datasets import load_wine

import jaxml
from jaxml import features, pca
from tests.support import assert_close

fit = functools.partial(pca.fit, allow_missing=True)


def table(m=200, n=12, k=3, noise=0.1, missing=0.3):
    rng = np.random.default_rng(0)
    truth = 50 + rng.normal(size=(m, k)) * np.arange(k, 0, -1) @ rng.normal(size=(k, n))
    return np.float32(np.where(rng.random((m, n)) < missing, np.nan, truth + noise * rng.normal(size=(m, n)))), truth


@pytest.mark.parametrize(("noise", "n"), [(0, 20), (0.1, 20), (1, 20), (0.1, 300)])
def test_it_fills_a_table_of_low_rank(noise, n):
    X, truth = table(n=n, noise=noise)
    model = fit(X, 3)
    errors = (np.asarray(model.inverse_transform(model.transform(X))) - truth)[np.isnan(X)]
    assert model.info.converged
    assert np.sqrt(np.mean(errors**2)) < 0.65 * noise + 1e-3
    assert np.sqrt(model.noise_variance) == pytest.approx(noise, rel=0.06, abs=1e-3)


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("size", [{"k": 2}, {"k": 3, "whiten": True}, {"retain": 0.9}, {}])
def test_with_no_gaps_it_is_the_usual_pca(center, size):
    X = table(n=5, noise=0.5, missing=0)[0] - 49
    model, expected = fit(X, center=center, **size), pca.fit(X, center=center, **size)
    for name in "components", "explained_variance", "explained_ratio":
        assert_close(getattr(model, name), getattr(expected, name), 1e-3)
    assert_close(model.transform(X), expected.transform(X), 1e-3)
    assert model.info.cost == pytest.approx(float(expected.info.cost), rel=1e-3, abs=1e-6)


def test_it_maximises_the_likelihood_of_the_observed_cells(x64):
    X = np.float64(table(60, 5, 2, 0.5, 0.2)[0])
    model = fit(X, 2, tol=1e-9)
    noise = float(model.noise_variance)
    loadings = np.sqrt(np.asarray(model.explained_variance) - noise)[:, None] * np.asarray(model.components)

    def log_likelihood(p):
        cov = p[:10].reshape(2, 5).T @ p[:10].reshape(2, 5) + p[15] * np.eye(5)
        each = ((x[seen], p[10:15][seen], cov[seen][:, seen]) for x, seen in zip(X, ~np.isnan(X), strict=True))
        return sum(scipy.stats.multivariate_normal.logpdf(*given) for given in each)

    point = np.r_[loadings.ravel(), model.mean, noise]
    assert max(abs(log_likelihood(point + h) - log_likelihood(point - h)) / 2e-5 for h in 1e-5 * np.eye(16)) < 1e-4


@pytest.mark.parametrize("k", [1, 3, 6, 13])
def test_a_real_table_is_filled_better_than_by_its_means(k, tmp_path):
    wine = load_wine(as_frame=True).data
    gone = np.random.default_rng(0).random(wine.shape) < 0.2
    gone[0], gone[1, 1:] = True, True
    frame = wine.mask(gone)
    study = jaxml.chain(functools.partial(features.standardize, allow_missing=True), functools.partial(fit, k=k))
    jaxml.save(tmp_path / "model", study(frame))
    model = jaxml.load(tmp_path / "model")
    filled = pd.DataFrame(np.asarray(model.inverse_transform(model.transform(frame))), columns=wine.columns)
    error, by_means = (np.mean(((a - wine) / wine.std()).to_numpy()[gone] ** 2) for a in (filled, frame.mean()))
    assert error < 0.85 * by_means
    assert not model.transform(frame)[0].any()


def test_raw_columns_and_one_with_no_values():
    X = load_wine().data
    X = np.where(np.random.default_rng(0).random(X.shape) < [0.2] * 12 + [0.1], np.nan, X)
    model = fit(np.column_stack([X, np.full(len(X), np.nan)]), 4)
    assert model.info.converged and not model.components[:, -1].any()
    assert_close(model.explained_variance, fit(X, 4).explained_variance, 0.02)
    with pytest.raises(ValueError, match="NaN"):
        pca.fit(X, 2)


def test_weights_streams_shards_and_transformations(small_pages):
    X, w = table(60, 6, 2)[0], np.float32(np.arange(60) % 3)
    expected = fit(np.repeat(X, np.int32(w), axis=0), 2, tol=1e-5).transform(X)
    weighted = functools.partial(fit, k=2, tol=1e-5)
    batch = jax.jit(jax.vmap(lambda w: weighted(X, sample_weight=w)))(np.stack([w, -w]))
    for model in batch[0], *(weighted(rows, sample_weight=w) for rows in (X, jaxml.stream(X), jaxml.shard(X))):
        assert_close(model.transform(X), expected, 1e-3)
    assert batch.info.converged.tolist() == [True, False]


def test_gradients(x64):
    X, rng = np.float64(table(30, 4, 2, 0.5, 0.15)[0]), np.random.default_rng(1)
    w, direction = rng.uniform(1, 2, 30), (rng.normal(size=X.shape), rng.normal(size=30))

    def loss(X, w):
        model = fit(X, 2, sample_weight=w, tol=1e-12, max_steps=5000)
        return jnp.sum(jnp.sin(model.transform(X))) + model.explained_ratio[0] + model.info.cost

    after, before = (loss(X + h * direction[0], w + h * direction[1]) for h in (1e-5, -1e-5))
    slopes = jax.jit(jax.grad(loss, (0, 1)))(X, w)
    assert sum(map(np.vdot, slopes, direction)) == pytest.approx(float(after - before) / 2e-5, rel=1e-4)
