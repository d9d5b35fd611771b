import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer, load_digits

from jaxml import pca
from tests.support import assert_close, classification

X = classification(60, 5)[0]


def by_svd(X, w=None):
    """The variances and the signed axes, in float64."""
    X, w = np.asarray(X, float), np.ones(len(X)) if w is None else w
    _, s, axes = np.linalg.svd(np.sqrt(w / w.sum())[:, None] * (X - w @ X / w.sum()), full_matrices=False)
    return s**2, axes * np.sign(axes[np.arange(len(axes)), np.abs(axes).argmax(axis=1)])[:, None]


def decaying(m, n):
    rng = np.random.default_rng(0)
    signal = rng.standard_normal((m, 20)) * 0.8 ** np.arange(20) @ rng.standard_normal((20, n))
    return (signal + 0.3 * rng.standard_normal((m, n)) + 5).astype(np.float32)


@pytest.mark.parametrize(("m", "n", "iterative"), [(300, 40, False), (30, 5000, False), (1200, 1100, True)])
def test_each_method_agrees_with_the_svd(m, n, iterative):
    X, w = decaying(m, n), np.random.default_rng(0).integers(0, 3, m) * 1.0
    values, axes = by_svd(X, w)
    model = pca.fit(X, 4, sample_weight=w)
    assert (model.info.steps > 0) == iterative
    assert_close(model.components, axes[:4], 1e-3)
    assert_close((model.explained_variance, model.explained_ratio), (values[:4], values[:4] / values.sum()), 1e-5)
    assert model.info.cost == pytest.approx(values[4:].sum(), rel=1e-4)


def test_retain_keeps_the_fewest_components():
    X = load_digits().data
    values, _ = by_svd(X)
    for retain in 0.5, 0.99, 1.0:
        model = pca.fit(X, retain=retain)
        expected = 61 if retain == 1 else np.searchsorted(np.cumsum(values) / values.sum(), retain) + 1
        assert model.n_components == len(model.components) == len(model.explained_ratio) == expected
        error = np.mean(np.sum((model.inverse_transform(model.transform(X)) - X) ** 2, axis=1))
        assert float(error) == pytest.approx(values[expected:].sum(), rel=1e-4, abs=1e-6)
        assert model.info.cost == pytest.approx(float(error), rel=1e-4, abs=1e-6)


def test_a_traced_fit_pads_and_k_is_a_bound():
    batch = jax.vmap(lambda retain: pca.fit(X, 4, retain=retain))(jnp.array([0.5, 1.0, 2.0]))
    trimmed = pca.fit(X, 4, retain=0.5)
    assert batch.n_components[:2].tolist() == [trimmed.n_components, 4]
    assert batch.info.converged.tolist() == [True, True, False]
    assert_close(batch[0].components[: trimmed.n_components], trimmed.components, 1e-5)
    assert not batch[0].components[trimmed.n_components :].any()
    assert_close(
        batch[:2].inverse_transform(batch[:2].transform(X))[0], trimmed.inverse_transform(trimmed.transform(X)), 1e-5
    )


def test_small_variances_of_raw_data_keep_their_digits():
    X = load_breast_cancer().data.astype(np.float32)  # they span twelve orders of magnitude
    model = pca.fit(X, whiten=True)
    np.testing.assert_allclose(model.explained_variance, by_svd(X)[0], rtol=1e-3)
    assert_close(np.cov(model.transform(X).T, bias=True), np.eye(30), 2e-3)
    assert_close(model.inverse_transform(model.transform(X)), X, 1e-6)


def test_an_offset_costs_no_digits():
    assert_close(pca.fit(np.eye(2) + 10_000, 1).components, np.array([[1, -1]]) / np.sqrt(2), 1e-6)


def test_constant_and_dependent_columns():
    flat = np.column_stack([X[:, 0], np.full(60, 3.3), X[:, 1], X[:, 0] + X[:, 1], np.zeros(60)]).astype(np.float32)
    model = pca.fit(flat, whiten=True)
    assert (model.explained_variance > 0).tolist() == [True, True, False, False, False]
    assert_close(model.transform(flat).var(axis=0), np.array([1, 1, 0, 0, 0]), 1e-5)
    slope = jax.grad(lambda X: jnp.sum(jnp.sin(pca.fit(X).transform(X))))(flat)
    assert np.isfinite(slope).all()
    assert pca.fit(np.ones((60, 5)), retain=0.9).n_components == 1


def test_gradient_of_a_wide_fit(x64):
    X, direction = np.random.default_rng(0).standard_normal((2, 6, 9))
    slope = jax.jvp(lambda X: pca.fit(X, 2).components, (X,), (direction,))[1]
    assert_close(slope, (by_svd(X + 1e-6 * direction)[1] - by_svd(X - 1e-6 * direction)[1])[:2] / 2e-6, 1e-6)


def test_wide_data_never_forms_a_square_of_columns():
    program = jax.jit(lambda X: pca.fit(X, 5).components).lower(jax.ShapeDtypeStruct((200, 100_000), np.float32))
    assert "100000x100000" not in program.as_text()


def test_bad_sizes_name_their_cause():
    with pytest.raises(ValueError, match="only 5 columns"):
        pca.fit(X, 6)
    with pytest.raises(TypeError, match=r"retain=0\.9"):
        pca.fit(X, 0.9)
    with pytest.raises(ValueError, match="retain must be"):
        pca.fit(X, retain=99)
    with pytest.raises(ValueError, match=r"Z must have shape \[m, 2\]"):
        pca.fit(X, 2).inverse_transform(X)


def long_table(kind):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((8000, 600), np.float32)
    if kind != "noise":
        X = X / np.arange(1, 601, dtype=np.float32) ** 0.7
    if kind == "one far row":  # its column has no other value, so only that row shows the first axis
        X[:, 599], X[4321] = 0, 0
        X[4321, 599] = 120
    return X + np.float32(1e4 if kind == "offset" else 0.01 if kind == "sorted" else 0)


@pytest.mark.parametrize("kind", ["sorted", "offset", "one far row", "noise"])
def test_a_start_from_a_sample_ends_at_the_axes_of_all_the_rows(kind):
    X = long_table(kind)
    X = X[np.argsort(X[:, 0])] if kind == "sorted" else X
    values, vectors = np.linalg.eigh(np.cov(X.astype(float).T, bias=True))
    k = 10 if kind == "noise" else 2  # nearly equal variances, for which the direct method takes over
    for model in pca.fit(X, k), *[jax.jit(lambda X: pca.fit(X, k))(X) for _ in range(kind == "noise")]:
        assert model.info.converged and 0 < model.info.steps < (25 if kind == "noise" else 10)
        np.testing.assert_allclose(model.explained_variance, values[::-1][:k], rtol=1e-5)
        np.testing.assert_allclose(abs(np.diag(np.asarray(model.components) @ vectors[:, ::-1][:, :k])), 1, atol=1e-5)
        np.testing.assert_allclose(model.mean, X.mean(axis=0, dtype=float), rtol=1e-6, atol=1e-6)
        assert model.info.cost == pytest.approx(values[:-k].sum(), rel=1e-5)
