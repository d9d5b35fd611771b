import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxml._core.linear.columns import origin_and_sizes
from jaxml._core.rows.sampling import priority_sample, stratified_sample
from tests.support import assert_close, device_rows

pytestmark = pytest.mark.usefixtures("standard_modes")


@pytest.mark.parametrize("m", [1, 8192, 8193, 30_001])
def test_each_row_counts_once(m):
    rng = np.random.default_rng(m)
    X, w, y = rng.random((m, 3)), rng.random(m), rng.choice([0, 2, 3], m, p=[0.9, 0.09, 0.01])
    rows = device_rows(X, w, y, 5)
    assert_close(rows.sum(lambda x, y, w: w @ x), w @ X, 1e-6)
    assert_close(rows.map(lambda x, y, w: 2 * x), 2 * X, 1e-7)
    assert_close(rows.sum_by_label(5, lambda k, x, w: (k + 1) * w @ x), (np.diag(np.arange(1, 6))[:, y] * w) @ X, 1e-6)

    def total(X, w):
        rows = device_rows(X, w, y, 5)
        return rows.sum(lambda x, y, w: jnp.sum(w @ x**2)) + jnp.sum(rows.sum_by_label(5, lambda k, x, w: w @ x))

    assert_close(jax.grad(total, (0, 1))(X, w), (w[:, None] * (2 * X + 1), np.sum(X**2 + X, axis=1)), 1e-6)


def test_a_sum_of_millions_of_rows_keeps_its_digits():
    rows = device_rows(np.full((20_000_000, 1), 0.1, np.float32), None)
    assert rows.sum(lambda x, w: jnp.sum(w * x[:, 0])) == pytest.approx(2e6, rel=3e-7)


def test_a_gradient_does_not_store_the_blocks():
    X = jnp.ones((400_000, 16))
    rows = device_rows(X, None)
    gradient = jax.jit(jax.grad(lambda v, rows: rows.sum(lambda x, w: jnp.sum(w @ jnp.sin(x * v)))))
    assert gradient.lower(X[0], rows).compile().memory_analysis().temp_size_in_bytes < X.nbytes / 5


@pytest.mark.parametrize("sample", [priority_sample, stratified_sample])
def test_samples_estimate_sums_and_keep_important_rows(sample):
    importance = jnp.tile(jnp.array([1.0, 0, 3, 1]), 25_000).at[123].set(1e4)
    index, factor = sample(importance, 2000)
    assert 123 in index
    np.testing.assert_allclose(np.bincount(index % 4, factor), [25_000, 0, 25_000, 25_000], rtol=0.1)


def test_the_origin_ignores_outliers_and_rows_without_weight():
    X = np.random.default_rng(0).normal(100, 1, (50, 2)) * [1, 0]
    X[0], X[10:] = 1e9, -1e9
    origin, _ = origin_and_sizes(device_rows(X, np.arange(50) < 10), True)
    assert abs(origin[0] - 100) < 1
    assert origin[1] == 0
