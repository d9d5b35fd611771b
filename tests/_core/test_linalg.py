import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

from jaxml._core.backend import namespace
from jaxml._core.backend.csr import CSR
from jaxml._core.backend.factors import invert_lower, orthonormal_rows, whitener
from jaxml._core.backend.grams import gram, weighted_grams
from jaxml._core.backend.linalg import differences, inner, log1p, matmul, segment_sum, unit
from jaxml._core.solve.conjugate import conjugate_gradient
from tests.support import assert_close

pytestmark = pytest.mark.usefixtures("standard_modes")
rng = np.random.default_rng(0)


@pytest.mark.parametrize("n", [1, 7, 40])
def test_whitener_is_the_inverse_cholesky_factor(n):
    a = rng.standard_normal((2, 3, n, 3 * n))
    a = a @ a.swapaxes(-1, -2)
    w, ridge = jax.vmap(whitener)(a.astype(np.float32))
    assert not ridge.any()
    assert_close(w, np.linalg.inv(np.linalg.cholesky(a)), 1e-5)
    assert_close(invert_lower(w[0]), np.linalg.cholesky(a[0]), 1e-5)


@pytest.mark.parametrize("groups", [1, 2, 9])
def test_weighted_grams_under_vmap(groups):
    x, w = rng.standard_normal((2, 30, 4)), rng.random((2, groups, 30))
    assert_close(jax.vmap(weighted_grams)(x, w), np.einsum("bgm,bmi,bmj->bgij", w, x, x), 1e-5)
    assert_close(jax.vmap(weighted_grams, (None, 0))(x[0], w), np.einsum("bgm,mi,mj->bgij", w, x[0], x[0]), 1e-5)


def test_conjugate_gradient_gives_nan_if_there_is_no_solution():
    def solve(b):
        return conjugate_gradient(lambda v: jnp.array([1.0, 4, 0]) * v, jnp.array(b), lambda v: v)

    assert_close(solve([1e-25, 1e-25, 0]), np.array([1e-25, 0.25e-25, 0]), 1e-5)
    assert not solve([0.0, 0, 0]).any()
    assert np.isnan(solve([1.0, 1, 1])).all()


def test_independent_batched_factorisations_do_not_deadlock():
    script = """
import jax, jax.numpy as jnp
from jaxml._core.backend.factors import whitener
matrices = [i * jnp.broadcast_to(jnp.eye(40), (1024, 1, 40, 40)) for i in (1, 2, 3, 4)]
several = jax.jit(lambda matrices: sum(jax.vmap(whitener)(a)[0][0, 0, 0, 0] ** -2 for a in matrices))
print(round(float(several(matrices))))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=300).strip() == "10"


def test_a_gram_matrix_in_tiles_and_its_gradient():
    rng = np.random.default_rng(0)
    x, dx = rng.standard_normal((2, 300, 210), np.float32)
    w, dw = rng.integers(0, 3, (2, 300)).astype(np.float32)
    value, slope = jax.jit(lambda *point: jax.jvp(gram, point, (dx, dw)))(x, w)
    x = x.astype(float)
    assert_close((value, slope), (w * x.T @ x, w * dx.T @ x + w * x.T @ dx + dw * x.T @ x), 1e-5)


def test_a_large_inverse_factor_on_the_host():
    x = np.random.default_rng(0).normal(size=(2, 400, 131))
    with namespace.on_host():
        factor, _ = whitener(x.mT @ x)
    assert_close(factor, np.linalg.inv(np.linalg.cholesky(x.mT @ x)), 1e-12)


@pytest.mark.parametrize("kind", ["plain", "graded", "nearly dependent", "dependent", "with zeros"])
def test_orthonormal_rows_on_the_host(kind):
    a = rng.standard_normal((60, 300)) * (np.geomspace(1e3, 1e-3, 300) if kind == "graded" else 1)
    a[9] = {"nearly dependent": a[0] + 1e-5 * a[9], "dependent": a[0], "with zeros": 0}.get(kind, a[9])
    with namespace.on_host():
        basis = orthonormal_rows(a := np.float32(a)).astype(float)
    assert_close(basis @ basis.T, np.eye(60), 1e-6)
    assert_close(np.tril(a @ basis.T) @ basis, a, 1e-6)


def test_log1p_on_the_host_keeps_the_digits_of_small_values():
    a = np.float32([0, *np.geomspace(1e-30, 10, 5000)])
    with namespace.on_host():
        np.testing.assert_allclose(log1p(a), np.log1p(a.astype(float)), rtol=4e-7)


@pytest.mark.parametrize("size", [1e-25, 1, 1e25])
def test_unit_rows_of_any_size_on_the_host(size):
    a = rng.standard_normal((5, 100))
    with namespace.on_host():
        assert_close(unit(np.float32(size * a)), a / np.linalg.norm(a, axis=1, keepdims=True), 1e-6)


def test_a_long_inner_product_keeps_its_digits():
    a = np.random.default_rng(0).standard_normal((5000, 2000), np.float32)
    with namespace.on_host():
        assert inner(a, a) == pytest.approx(np.einsum("ij,ij", a, a, dtype=float), rel=1e-6)


@pytest.mark.parametrize("m", [0, 100, 4096, 100_003])
@pytest.mark.parametrize(("left", "right"), [((), ()), ((), (12,)), ((3,), ()), ((3,), (12,))])
@pytest.mark.parametrize("order", "CF")
def test_a_long_product_in_numpy_keeps_its_digits(m, left, right, order):
    a = np.full((*left, m), 0.1, np.float32, order)
    b = np.asarray(0.7 * (np.random.default_rng(m).random((m, *right)) < 0.4), np.float32, order)
    with namespace.on_host():
        found = matmul(a, b)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found.astype(float), a.astype(float) @ b, rtol=1e-5, strict=True)


@pytest.mark.parametrize("order", "CF")
def test_sums_of_differences_are_the_same_in_either_order(order):
    rng = np.random.default_rng(0)
    x, points, index = rng.normal(size=(500, 3)), rng.normal(size=(5, 3)), rng.integers(0, 4, 500)
    with namespace.on_host():
        found = segment_sum(differences(np.asarray(x, order=order), points, index), index, 5)
    assert_close(found, np.stack([(x[index == j] - points[j]).sum(axis=0) for j in range(5)]), 1e-12)


def test_the_products_of_sparse_rows_on_the_host_are_those_of_dense_ones():
    rng = np.random.default_rng(0)
    matrix = scipy.sparse.random_array((300, 40), density=0.1, format="csr", random_state=0)
    X, dense = CSR(matrix, np.dtype(np.float32)), matrix.toarray()
    points, w, labels = rng.standard_normal((3, 40)), rng.random(300), np.arange(300) % 3
    members = (labels == np.arange(3)[:, None]) * w
    assert_close(X.products(points), points @ dense.T, 1e-6)
    assert_close(X.combined(members), members @ dense, 1e-6)
    assert_close(X.squared_distances(points), np.sum((dense - points[:, None]) ** 2, axis=2), 1e-6)
    assert_close(X.residual_sums(points, labels, w), members @ dense - members.sum(axis=1)[:, None] * points, 1e-6)
