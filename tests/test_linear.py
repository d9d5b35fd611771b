import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.io
import scipy.stats

import jaxml
from benchmarks import datasets
from jaxml import linear
from tests.support import assert_close, classification

X = classification(60, 5)[0]
Y = (X @ [2, 0, -1, 0, 1] + 3 + np.random.default_rng(1).standard_normal(60)).astype(np.float32)


def least_norm(X, y, l2=0.0, w=None, rcond=1e-10):
    """The float64 answer, by SVD."""
    X, y, w = np.asarray(X, float), np.asarray(y, float), np.ones(len(X)) if w is None else w
    mean, level = w @ X / w.sum(), w @ y / w.sum()
    U, s, Vt = np.linalg.svd(np.sqrt(w)[:, None] * (X - mean), full_matrices=False)
    coef = Vt.T @ (np.where(s > rcond * s[0], s / (s**2 + l2 + 1e-300), 0) * (U.T @ (np.sqrt(w) * (y - level))))
    return coef, level - mean @ coef


@pytest.mark.parametrize("l2", [0.0, 30.0])
def test_the_estimate_its_noise_and_its_likelihood(l2):
    model = linear.fit(X, Y, l2=l2)
    coef, intercept = least_norm(X, Y, l2)
    residuals = Y - X @ coef - intercept
    assert_close(model.params, (coef, intercept), 1e-6)
    assert model.noise_variance == pytest.approx(np.mean(residuals**2), rel=1e-5)
    expected = scipy.stats.norm(scale=np.sqrt(2)).logpdf(residuals).sum()
    assert linear.log_likelihood(model.params, X, Y, 2.0) == pytest.approx(expected, rel=1e-5)


def test_published_exercises():
    x, y = np.hsplit(np.loadtxt(datasets.path("coursera-ml/ex1data1.txt"), delimiter=","), 2)
    assert linear.cost(([0], 0), x, y) == pytest.approx(32.07, abs=0.005)
    assert linear.cost(([2], -1), x, y) == pytest.approx(54.24, abs=0.005)
    model = linear.fit(x, y, optimizer=optax.sgd(0.01), max_steps=1500, tol=0)
    assert [model.intercept, model.coef[0]] == pytest.approx([-3.6303, 1.1664], abs=1e-4)
    dam = scipy.io.loadmat(datasets.path("coursera-ml/ex5data1.mat"))
    assert linear.cost(([1], 1), dam["X"], dam["y"], l2=1) == pytest.approx(303.993192, rel=1e-6)
    (slope,), level = linear.grad((np.ones(1), 1.0), dam["X"], dam["y"], l2=1)
    assert [level, slope] == pytest.approx([-15.303016, 598.250744], rel=1e-6)


@pytest.mark.parametrize("name", ["Norris", "NoInt1", "Longley", "Wampler1"])
def test_nine_digits_on_nist(name, x64):
    lines = datasets.path(f"nist-strd/{name}.dat").read_text().splitlines()
    certified = [float(line.split()[1]) for line in lines[30:60] if line.strip()[:2] in {f"B{i}" for i in range(10)}]
    table = np.loadtxt(lines[60:])
    design = table[:, 1:] ** np.arange(1, 6) if name == "Wampler1" else table[:, 1:]
    model = linear.fit(design, table[:, 0], fit_intercept=name != "NoInt1")
    np.testing.assert_allclose([model.intercept, *model.coef][-len(certified) :], certified, rtol=1e-9)


def test_a_polynomial_whose_normal_equations_are_singular(x64):
    x = np.linspace(-9, -3, 82)
    y = np.sin(x) + 0.01 * np.random.default_rng(0).standard_normal(82)
    reference = np.polynomial.Legendre.fit(x, y, 10)  # a basis in which the problem is well conditioned
    model = linear.fit(x[:, None] ** np.arange(1, 11), y)
    np.testing.assert_allclose(
        [model.intercept, *model.coef], reference.convert(kind=np.polynomial.Polynomial).coef, 1e-5
    )


def test_many_rows_of_unequal_scales():
    X = (np.random.default_rng(0).standard_normal((500_000, 2)) * [100, 1]).astype(np.float32)
    model = linear.fit(X, X.sum(axis=1))
    np.testing.assert_allclose(model.coef, [1, 1], rtol=1e-6)
    assert 0 <= model.noise_variance < 1e-9


def test_units_and_offsets_do_not_matter():
    raw, y = X * np.float32([1e4, 1, 1e-4, 1, 1]) + np.float32([0, 1e4, 0, 0, 0]), Y + np.float32(1e4)
    np.testing.assert_allclose(linear.fit(raw, y).coef, least_norm(raw, y)[0], rtol=1e-4)


def test_collinear_columns_get_the_least_norm():
    a, b, c = X[:, :3].T
    coef = linear.fit(np.stack([a, a + 2, b, 0 * a + 7, c], axis=1), Y).coef
    expected = least_norm(X[:, :3], Y)[0]
    np.testing.assert_allclose(coef, [expected[0] / 2, expected[0] / 2, expected[1], 0, expected[2]], rtol=1e-4)
    # Two groups of dependent columns, in units far apart.
    coef = linear.fit(np.stack([1e4 * a, 2e4 * a, b, b, 1e-3 * c], axis=1), Y).coef
    shares = expected[[0, 0, 1, 1, 2]] * [0.2e-4, 0.4e-4, 0.5, 0.5, 1e3]
    np.testing.assert_allclose(coef, shares, rtol=1e-4)
    levels = np.eye(5, dtype=np.float32)[np.arange(60) % 5]
    assert_close(linear.fit(levels, Y).params, least_norm(levels, Y), 1e-5)


@pytest.mark.parametrize("l2", [0.0, 5.0])
def test_more_columns_than_rows(l2):
    rng = np.random.default_rng(0)
    X, y, w = rng.standard_normal((20, 3000), np.float32) + 3, rng.standard_normal(20), rng.integers(0, 3, 20) * 1.0
    assert_close(linear.fit(X, y, l2=l2, sample_weight=w).params, least_norm(X, y, l2, w), 1e-4)


def test_gradients_of_a_wide_fit_in_x_and_y(x64):
    rng = np.random.default_rng(0)
    X, dX, y, dy = *rng.standard_normal((2, 6, 9)), *rng.standard_normal((2, 6))
    slope = jax.jit(lambda l2: jax.jvp(lambda X, y: linear.fit(X, y, l2=l2).params, (X, y), (dX, dy))[1])
    for l2 in 0.0, 0.5:
        after, before = (least_norm(X + h * dX, y + h * dy, l2) for h in (1e-6, -1e-6))
        assert_close(slope(l2), jax.tree.map(lambda a, b: (a - b) / 2e-6, after, before), 1e-6)


def test_second_derivative_in_the_penalty():
    second = jax.grad(jax.grad(lambda l2: linear.fit(X, Y, l2=l2).coef[0]))(20.0)
    at = [least_norm(X, Y, l2)[0][0] for l2 in (19.9, 20, 20.1)]
    assert second == pytest.approx((at[0] - 2 * at[1] + at[2]) / 0.01, rel=1e-3)


def test_a_constant_target_is_fitted_exactly():
    model = linear.fit(X, np.full(60, 4.5))
    assert (model.intercept, model.noise_variance, jnp.abs(model.coef).max()) == (4.5, 0, 0)


def test_bad_targets_name_their_cause():
    with pytest.raises(ValueError, match=r"y holds NaN.* row 3\."):
        linear.fit(X, np.where(np.arange(60) == 3, np.nan, Y))
    with pytest.raises(TypeError, match="y holds text"):
        linear.fit(X, ["a"] * 60)
    with pytest.raises(ValueError, match="60 rows but y has 59"):
        linear.fit(X, Y[1:])
    with pytest.warns(jaxml.PrecisionWarning, match="variation of y"):
        linear.fit(X, Y.astype(float) + 1e9)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["concrete", "jit"])
def test_wide_ridge_keeps_the_digits_of_small_columns(wrap):
    rng = np.random.default_rng(0)
    plain = rng.normal(size=(40, 60)) + rng.normal(size=(40, 1))
    X, y = np.float32(plain * np.geomspace(1e-3, 1e6, 60)), np.float32(plain[:, 0] + rng.normal(size=40))
    coef = least_norm(X, y, 1.0)[0]
    np.testing.assert_allclose(wrap(linear.fit)(X, y, l2=1.0).coef, coef, atol=1e-4 * abs(coef).max())
