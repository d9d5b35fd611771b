"""Tables on which float32 is at its limit. A linear model is right there, or it says that it is not."""

import warnings

import jax
import numpy as np
import pytest
import scipy.sparse
import statsmodels.api as sm

from jaxml import ConvergenceWarning, Status, linear, logistic, softmax
from tests.support import assert_close, classification, excess_cost
from tests.test_linear import least_norm

traced_or_not = pytest.mark.parametrize("transform", [lambda fit: fit, jax.jit], ids=["concrete", "jit"])


def timestamps(longest, m=400):
    """Starts and ends in seconds, and the durations."""
    rng = np.random.default_rng(0)
    start, duration = 1_700_000_000 + rng.integers(0, 3e7, m), rng.integers(1, longest, m)
    return np.column_stack([start, start + duration]), duration


def with_a_code(code, n=3):
    X = np.random.default_rng(0).standard_normal((400, n), np.float32)
    y = X[:, 0] - X[:, 1]
    X[0] = code
    return X, y


@traced_or_not
@pytest.mark.parametrize("longest", [200, 500, 1500, 86_400])
def test_a_small_difference_of_large_columns_is_fitted(longest, transform):
    X, y = (a.astype(np.float32) for a in timestamps(longest))
    model = transform(linear.fit)(X, y)
    assert model.info.converged
    assert_close(model.coef, least_norm(X, y)[0], 2e-3)


@pytest.mark.filterwarnings("ignore::jaxml.ConvergenceWarning")
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_so_it_is_by_the_other_solvers_unless_they_say_otherwise(form):
    X, duration = (a.astype(np.float32) for a in timestamps(1500))
    lasso = linear.fit(form(X), duration, l1=1.0)
    assert not lasso.info.converged or lasso.coef[1] == pytest.approx(least_norm(X, duration)[0][1], rel=0.01)
    y = (duration + 200 * np.random.default_rng(1).logistic(size=400) > 750).astype(int)
    for module in logistic, softmax:
        model = module.fit(form(X), y)
        assert not model.info.converged or excess_cost(model, X, y) < 1e-3


@traced_or_not
@pytest.mark.parametrize("penalty", [{}, {"l2": 1.0}, {"l1": 1.0}], ids=["least squares", "ridge", "lasso"])
def test_a_row_of_codes_for_missing_values_gives_the_right_fit_or_a_stall(penalty, transform):
    fit = transform(lambda X, y: linear.fit(X, y, **penalty))
    for code in 999, 99_999, 999_999, 9_999_999, 99_999_999, 999_999_999, -1e12:
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            model = fit(*with_a_code(code))
        if model.info.converged:
            np.testing.assert_allclose(model.coef, [1, -1, 0], atol=0.01)
        else:
            assert abs(code) > 1e4 and model.info.status is Status.STALLED
            assert transform is jax.jit or "extreme values in X" in str(said[0].message)


@pytest.mark.parametrize("kind", ["wide", "sparse", "no steps asked for"])
def test_so_it_does_in_other_tables(kind):
    X, y = with_a_code(999_999_999, 500 if kind == "wide" else 3)
    with pytest.warns(ConvergenceWarning, match="extreme values"):
        linear.fit(scipy.sparse.csr_array(X) if kind == "sparse" else X, y, tol=0 if kind.startswith("no") else None)


@traced_or_not
def test_exactly_dependent_columns_stay_quiet(transform):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((2, 3000))
    year, level, other = rng.integers(2018, 2023, 3000), *rng.integers(4, size=(2, 3000))
    amounts, coded = np.exp(4 * np.stack([a, b])).round(), np.where(np.arange(3000) == 5, 999_999_999, a)
    tables = [
        (np.column_stack([np.eye(4)[level], np.eye(4)[other]]), (level == other) + 0.1 * a),
        (np.column_stack([a, a + 273.15, 1.8 * a + 32]), a + b),
        (np.column_stack([a + 1e4, b + 1e4, a + b + 2e4]), np.float32(a + b + 2e4)),
        (np.column_stack([year, year / 10, a]), 0.3 * year + a + b),
        (np.column_stack([*amounts, amounts.sum(axis=0)]), amounts[0] + a),
        (np.column_stack([coded, coded, b]), b + 0.1 * a),
    ]
    for X, y in tables:
        model = transform(linear.fit)(X.astype(np.float32), y.astype(np.float32))
        assert model.info.converged
        assert_close(model.coef, least_norm(X, y, rcond=1e-11)[0], 2e-3)


@traced_or_not
@pytest.mark.parametrize(("m", "penalty"), [(400, {}), (400, {"l2": 1.0}), (60_000, {})])
def test_the_noise_and_the_cost_are_those_of_the_predictions(m, penalty, transform):
    X, y = timestamps(86_400, m)
    X = X if transform is not jax.jit else X.astype(np.float32)
    model = transform(lambda X: linear.fit(X, y, **penalty))(X)
    squares = np.mean((np.asarray(transform(model.predict)(X), float) - y) ** 2)
    assert squares > 2500
    assert model.noise_variance == pytest.approx(squares, rel=0.01)
    assert model.info.cost == pytest.approx(squares / 2, rel=0.01)


FITS = {
    "ridge": (linear.fit, {}),
    "elastic net at l1=0": (linear.fit, {"l1": 0.0}),
    "logistic": (logistic.fit, {}),
    "softmax": (softmax.fit, {}),
}


@pytest.mark.parametrize(("fit", "options"), FITS.values(), ids=FITS)
def test_gradients_at_columns_that_do_not_vary(fit, options):
    X, y = classification(40, 4)
    column, first = np.float32([np.arange(4) == 0]), np.float32(np.arange(40) == 0)
    paths = {
        "all columns": lambda t: (t * X, None),
        "one column": lambda t: (X * (1 - column) + column * (7 + t * X), None),
        "a row that alone fills a column": lambda t: (X * (1 - column) + column * first[:, None], 1 + (t - 1) * first),
    }
    for path in paths.values():

        def coef(t, path=path):
            rows, w = path(t)
            return fit(rows, y, l2=1.0, sample_weight=w, **options).coef.ravel()[0]

        with jax.enable_x64():
            expected = (coef(np.float64(1e-6) + np.zeros(1)) - coef(np.zeros(1))) / 1e-6
        assert abs(expected) > 0.01
        assert jax.grad(coef)(0.0) == pytest.approx(float(expected), rel=2e-3)


def test_the_gradient_of_a_wide_ridge_fit_at_zero():
    X, y = classification(6, 9)
    assert_close(jax.jacfwd(lambda t: linear.fit(t * X, y, l2=2.0).coef)(0.0), X.T @ (y - y.mean()) / 2, 1e-5)


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_a_mapped_ridge_penalty_gives_the_concrete_fits(fit_intercept):
    X, y = classification(80, 6, 9)
    X, w = (X + 2) * np.logspace(-3, 3, 6, dtype=np.float32), np.arange(80) % 3
    for table in X, X[:, [0, 1, 2, 2]]:

        def fit(l2, table=table):
            return linear.fit(table, y, l2=l2, sample_weight=w, fit_intercept=fit_intercept, history=True)

        path = jax.vmap(fit)(np.float32([0, 0.1, 1e6, -1]))
        assert path[3].info.status is Status.INVALID_INPUT and np.isnan(path[3].coef).all()
        for found, expected in zip(path, map(fit, [0, 0.1, 1e6]), strict=False):
            assert_close(found.coef * table.std(axis=0), expected.coef * table.std(axis=0), 1e-4)
            assert_close(found.predict(table), expected.predict(table), 1e-5)
            assert_close((found.info, found.noise_variance), (expected.info, expected.noise_variance), 1e-5)


def test_the_summary_keeps_a_small_difference_of_large_columns_too():
    X, y = (a.astype(np.float32) for a in timestamps(1500))
    expected = sm.OLS(y.astype(float), sm.add_constant(X - X.mean(axis=0, dtype=float))).fit().bse[1:]
    assert_close(linear.fit(X, y).summary(X, y).std_error[1:], expected, 0.2)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_a_few_rows_many_times_over_get_the_least_norm(form, dtype):
    for seed in range(30):
        rng = np.random.default_rng(seed)
        rows = rng.integers(9, size=40)
        X, y = (rng.random((9, 30)) - seed % 2 / 2).astype(dtype)[rows], rng.integers(3, size=9)[rows]
        with jax.enable_x64(dtype is np.float64):
            assert_close(linear.fit(form(X), y).coef, least_norm(X, y)[0], 1e-4)


def with_a_total(m):
    parts = np.random.default_rng(0).integers(1000, size=(m, 5))
    return np.column_stack([parts, parts[:, 0] + parts[:, 1]])


def of_rank_8(m, n):
    rng = np.random.default_rng(0)
    return rng.integers(-5, 5, (m, 8)) @ rng.integers(-5, 5, (8, n))


def noisy_labels(X):
    rng = np.random.default_rng(1)
    return np.float32(X / X.std(axis=0) @ rng.standard_normal(X.shape[1]) + 3 * rng.standard_normal(len(X)))


def ridge_of_exact_rank(X, y, l2):
    units = np.sqrt(l2)
    u, s, vt = np.linalg.svd((X - X.mean(axis=0)) / units, full_matrices=False)
    shrunk = np.where(s > 1e-11 * s[0], s / (s * s + 1), 0)
    return (y - y.mean(dtype=np.float64)) @ u * shrunk @ vt / units


@traced_or_not
@pytest.mark.parametrize(
    "X", [with_a_total(300), with_a_total(20_000), of_rank_8(100, 1000)], ids=["short", "long", "wide"]
)
def test_a_weak_penalty_puts_no_rounding_into_dependent_columns(transform, X):
    y, fit = noisy_labels(X), transform(lambda X, y, l2: linear.fit(X, y, l2=l2))
    for l2 in 1e-6, 1e-4, 1e-2, 1.0, 100.0:
        model, expected = fit(np.float32(X), y, l2), ridge_of_exact_rank(X, y, l2)
        assert model.info.converged
        assert np.abs(model.coef - expected).max() < 1e-4 * np.abs(expected).max()


@traced_or_not
def test_weak_penalties_of_their_own_decide_between_dependent_columns(transform):
    X = with_a_total(300)
    y, fit = noisy_labels(X), transform(lambda X, y, l2: linear.fit(X, y, l2=l2))
    for scale in 1e-9, 1e-4, 1.0:
        l2 = scale * np.float32([1, 10, 1, 1, 1, 3])
        expected = ridge_of_exact_rank(X, y, np.float64(l2))
        assert np.abs(fit(np.float32(X), y, l2).coef - expected).max() < 1e-4 * np.abs(expected).max()


def test_each_lane_and_each_target_keeps_rounding_out_of_dependent_columns():
    X, penalties = with_a_total(300), np.float32([0, 1e-2, 1e6])
    y = noisy_labels(X)
    mapped = jax.jit(jax.vmap(lambda l2: linear.fit(np.float32(X), y, l2=l2).coef))(penalties)
    both = linear.fit(np.float32(X), np.column_stack([y, -y]), l2=1e-4).coef
    for found, l2 in [*zip(mapped, penalties, strict=True), (both[:, 0], 1e-4), (-both[:, 1], 1e-4)]:
        expected = ridge_of_exact_rank(X, y, max(float(l2), 1e-12))
        assert np.abs(found - expected).max() < 1e-4 * np.abs(expected).max()


def test_rounding_in_long_sums_hides_no_dependent_column():
    fit = jax.jit(linear.fit)
    for seed in range(60):
        rng = np.random.default_rng(seed)
        parts = rng.integers(10 ** rng.uniform(0.4, 5), size=(20_000, 5)) * (rng.random((20_000, 5)) < rng.random())
        X = np.column_stack([parts, parts[:, 0] + parts[:, 1]])
        y = noisy_labels(X)
        expected = ridge_of_exact_rank(X, y, 1e-12)
        assert np.abs(fit(np.float32(X), y).coef - expected).max() < 1e-4 * np.abs(expected).max()
