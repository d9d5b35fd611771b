"""Tables on which a small gradient, or a small change of the cost, is not yet the optimum."""

import warnings

import jax
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from sklearn.linear_model import QuantileRegressor

from jaxml import ConvergenceWarning, Status, glm, linear, logistic, softmax
from jaxml._core.rows import sampling
from tests.support import assert_close, excess_cost, newton
from tests.test_linear import least_norm

pytestmark = pytest.mark.filterwarnings("ignore::jaxml.PrecisionWarning")


def plainly(fit, X, *arguments, **keywords):
    return fit(X, *arguments, **keywords)


def under_jit(fit, X, *arguments, **keywords):
    return jax.jit(lambda X: fit(X, *arguments, **keywords))(X)


def of_sparse_rows(fit, X, *arguments, **keywords):
    return fit(scipy.sparse.csr_array(X), *arguments, **keywords)


dense = pytest.mark.parametrize("call", [plainly, under_jit])
every_way = pytest.mark.parametrize("call", [plainly, under_jit, of_sparse_rows])


def timestamps(m, longest=600):
    """Starts and ends in seconds, and the minutes between."""
    rng = np.random.default_rng(0)
    start = np.float32(1.7e9 + rng.uniform(0, 3e7, m))
    X = np.float32(np.column_stack([start, start + rng.uniform(0, longest, m)]))
    return X, (X[:, 1] - X[:, 0]) / 60


@every_way
@pytest.mark.parametrize(("m", "others"), [(20, 0), (1000, 0), (1000, 200), (300_000, 0)])
def test_a_difference_of_timestamps_is_fitted_without_an_intercept(m, others, call):
    X, y = timestamps(m)
    X = np.column_stack([X, np.random.default_rng(1).standard_normal((m, others), np.float32)])
    model = call(linear.fit, X, y, fit_intercept=False)
    assert model.info.converged and model.intercept == 0
    assert_close(model.coef[:2], np.array([-1, 1]) / 60, 1e-3)


@dense
def test_so_it_is_by_a_classifier(call):
    X, minutes = timestamps(1000, 6000)
    y = (minutes + 10 * np.random.default_rng(1).logistic(size=1000) > 50) * 1
    model = call(logistic.fit, X, y, fit_intercept=False)
    steady = np.column_stack([np.float64(X[:, 0]) / 1e9, minutes])
    best = scipy.optimize.minimize(lambda b: np.logaddexp(0, (1 - 2 * y) * (steady @ b)).mean(), [0, 0]).x
    assert model.info.converged and model.coef[1] == pytest.approx(best[1] / 60, rel=0.01)


@every_way
@pytest.mark.parametrize("fit_intercept", [False, True])
def test_so_it_is_under_hubers_loss(fit_intercept, call):
    model = call(glm.fit, *timestamps(1000), family=glm.huber(1), fit_intercept=fit_intercept)
    assert model.info.converged and model.coef[1] == pytest.approx(1 / 60, rel=2e-3)


@every_way
@pytest.mark.parametrize("fit_intercept", [False, True])
@pytest.mark.parametrize("longest", [6000, 86_400])
def test_so_it_is_at_a_quantile(longest, fit_intercept, call):
    X, minutes = timestamps(500, longest)
    y = minutes / longest * 600 + np.random.default_rng(1).laplace(size=500)
    model = call(glm.fit, X, y, family=glm.quantile(0.5), fit_intercept=fit_intercept)
    steady = np.column_stack([minutes, np.float64(X[:, 0]) / 1e9])
    best = QuantileRegressor(alpha=0, fit_intercept=fit_intercept).fit(steady, y)
    assert model.info.converged and model.coef[1] == pytest.approx(best.coef_[0] / 60, rel=2e-3)


@pytest.mark.filterwarnings("ignore::jaxml.ConvergenceWarning")
@every_way
@pytest.mark.parametrize("kind", ["lasso", "many columns"])
def test_with_an_intercept_the_other_solvers_find_it_or_do_not_claim_to(kind, call):
    X, y = timestamps(1000)
    if kind == "lasso":
        model = call(linear.fit, X, y / 10, l1=1.0)
    else:
        X = np.column_stack([X, np.random.default_rng(1).standard_normal((1000, 200), np.float32)])
        model = call(glm.fit, X, np.exp(y / 10), family="poisson")
    assert not model.info.converged or model.coef[1] == pytest.approx(1 / 600, rel=0.02)


LOSES_IT = {
    "l1": lambda X, y: logistic.fit(X, y > 5, l1=1.0, fit_intercept=False),
    "huber with l1": lambda X, y: glm.fit(X, y, family=glm.huber(1), l1=1.0, fit_intercept=False),
    "quantile with l1": lambda X, y: glm.fit(X, y, family=glm.quantile(0.5), l1=1.0, fit_intercept=False),
}


@pytest.mark.parametrize("fit", LOSES_IT.values(), ids=LOSES_IT)
def test_a_solver_that_cannot_find_it_says_so(fit):
    X, y = timestamps(1000)
    X = np.column_stack([np.random.default_rng(1).standard_normal((1000, 3), np.float32), X])
    for table in X, scipy.sparse.csr_array(X):
        with pytest.warns(ConvergenceWarning, match="columns 3 and 4 are so nearly equal"):
            assert not fit(table, y).info.converged
    as_difference = np.column_stack([X[:, :3], X[:, 3] / 1e9, y])
    lanes = jax.jit(jax.vmap(lambda X: fit(X, y + np.cos(np.arange(1000)))))(np.stack([X, as_difference]))
    assert list(lanes.info.converged) == [False, True]


@dense
def test_nor_is_a_difference_as_small_as_the_rounding_dropped_in_silence(call):
    start = np.float32(np.random.default_rng(0).uniform(7e8, 1.7e9, 3000))
    X = np.float32(np.column_stack([start, start + np.random.default_rng(1).uniform(0, 600, 3000)]))
    with warnings.catch_warnings(action="ignore"):
        model = call(glm.fit, X, (X[:, 1] - X[:, 0]) / 60, family=glm.quantile(0.5))
    assert not model.info.converged or model.coef[1] == pytest.approx(1 / 60, rel=0.02)


@pytest.mark.parametrize("m", [12, 40, 3000])
@pytest.mark.parametrize("options", [{"l1": 0.01}, {"family": glm.quantile(0.3)}], ids=["l1", "quantile"])
def test_columns_that_differ_by_rounding_alone_are_no_fault(options, m):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        celsius = rng.normal(15, 8, m)
        X, y = np.float32(np.column_stack([celsius, 1.8 * celsius + 32])), celsius + rng.normal(size=m)
        assert glm.fit(X, y, **{"family": "gaussian"} | options).info.converged


def test_nor_is_a_difference_that_a_bound_or_a_penalty_holds_back():
    rng = np.random.default_rng(0)
    first, gap = rng.normal(size=(2, 5000))
    X = np.float32(np.column_stack([first, first + 5e-4 * gap]))
    for options in {"bounds": (0, None)}, {"l1": 5.0}, {"l1": 1e-3, "l2": 10.0}:
        assert linear.fit(X, first + gap, **options).info.converged


def with_a_double(m, n, scales=100):
    rng = np.random.default_rng(0)
    Z = rng.standard_normal((m, n))
    X = np.float32(Z * scales)
    return np.insert(X, 1, 2 * X[:, 0], axis=1), (Z[:, 0] - Z[:, 1]) / 2, rng


@pytest.mark.parametrize(
    ("m", "n", "call"),
    [
        *((m, n, plainly) for m, n in [(5000, 2), (5000, 150), (20_000, 150), (200_000, 40)]),
        (5000, 2, under_jit),
        (200_000, 40, under_jit),
        (5000, 150, of_sparse_rows),
    ],
)
def test_l2_divides_a_coefficient_among_dependent_columns(m, n, call):
    X, z, rng = with_a_double(m, n)
    model = call(logistic.fit, X, (rng.logistic(size=m) < z) * 1)
    assert model.info.converged and model.coef[1] == pytest.approx(2 * float(model.coef[0]), rel=2e-3)


def test_so_it_does_among_rare_columns_that_a_sample_lacks():
    X, z, rng = with_a_double(20_000, 150)
    rare, y = np.setdiff1d(np.arange(20_000), sampling.one_in(8, 20_000))[::400], (rng.logistic(size=20_000) < z) * 1
    X[:, :2] *= np.isin(np.arange(20_000), rare)[:, None]
    model = logistic.fit(X, y)
    assert model.info.converged and model.coef[1] == pytest.approx(2 * float(model.coef[0]), rel=2e-3)


@dense
@pytest.mark.parametrize("family", ["softmax", "poisson", "gamma", "huber", "quantile"])
def test_so_it_does_in_any_family_and_beside_columns_in_other_units(family, call):
    X, z, rng = with_a_double(2000, 4, np.array([1e4, 1e-3, 1, 100]))
    if family == "softmax":
        model = call(softmax.fit, X, np.digitize(z + rng.logistic(size=2000), [-1, 1]))
    else:
        named = {"huber": glm.huber(1), "quantile": glm.quantile(0.5)}.get(family, family)
        model = call(glm.fit, X, 1.0 + rng.poisson(np.exp(z)), family=named, l2=1e-3)
    assert model.info.converged
    assert_close(model.coef[1], 2 * model.coef[0], 5e-3)


@pytest.mark.parametrize(
    ("m", "rare", "l2", "call"),
    [
        *((m, rare, l2, plainly) for m, rare, l2 in [(5000, 1, 0.1), (20_000, 1, 1.0), (200_000, 20, 10.0)]),
        (20_000, 1, 1.0, under_jit),
        (5000, 1, 0.1, of_sparse_rows),
    ],
)
def test_a_rare_level_among_all_the_levels_gets_its_share_of_the_penalty(m, rare, l2, call):
    rng = np.random.default_rng(0)
    level = np.where(np.arange(m) < rare, 3, rng.integers(3, size=m))
    X, y = np.eye(4, dtype=np.float32)[level], np.float32(level + rng.standard_normal(m))
    expected = least_norm(X, y, l2)
    assert_close(call(linear.fit, X, y, l2=l2).params, expected, 1e-4)
    assert_close(call(glm.fit, X, y, l2=l2, family=glm.huber(100)).params, expected, 1e-3)


@dense
def test_so_it_does_after_an_iterative_fit(call):
    rng = np.random.default_rng(0)
    level = np.where(np.arange(30_000) < 2, 49, rng.integers(49, size=30_000))
    X, y = 5 * np.eye(50, dtype=np.float32)[level], (rng.logistic(size=30_000) < level / 25) * 1
    assert_close(call(logistic.fit, X, y).params, newton(X, y), 2e-3)


def huge_and_small_counts():
    rng = np.random.default_rng(0)
    y = np.float32(np.concatenate([np.round(1e8 * rng.lognormal(size=100)), rng.poisson(0.5, 100)]))
    return np.float32(np.arange(200) < 100)[:, None], y


@every_way
def test_huge_counts_do_not_hide_a_group_of_small_ones(call):
    X, y = huge_and_small_counts()
    model = call(glm.fit, X, y, family="poisson", l2=0)
    assert model.info.converged
    np.testing.assert_allclose(model.predict(X[[0, 199]]), [y[:100].mean(), y[100:].mean()], rtol=2e-3)


@pytest.mark.filterwarnings("ignore::jaxml.ConvergenceWarning")
@every_way
def test_with_many_columns_they_are_fitted_within_their_error_or_reported(call):
    flag, y = huge_and_small_counts()
    X = np.tile(np.column_stack([flag, np.zeros((200, 199), np.float32)]), (5, 1))
    model = call(glm.fit, X, np.tile(y, 5), family="poisson", l2=0)
    assert not model.info.converged or abs(model.predict(X[199]) - y[100:].mean()) < 2 * np.sqrt(0.6 / 500)


@pytest.mark.filterwarnings("ignore::jaxml.ConvergenceWarning")
@pytest.mark.parametrize("form", ["dense", "jit", "sparse"])
def test_a_baseline_level_with_no_events_is_unbounded(form):
    def fit(X, y):
        return glm.fit(scipy.sparse.csr_array(X) if form == "sparse" else X, y, family="poisson", l2=0)

    fit = jax.jit(fit) if form == "jit" else fit
    for seed in range(25):
        rng = np.random.default_rng(seed)
        level = rng.integers(100, size=3000)
        y = np.float32(rng.poisson(rng.uniform(1, 5, 100)[level]) * (level > 0))
        assert fit(np.eye(100, dtype=np.float32)[level, 1:], y).info.status is Status.UNBOUNDED


@every_way
def test_a_rare_level_with_one_event_is_not_separable(call):
    m = 10**6
    X, y = np.zeros((m, 1), np.float32), np.random.default_rng(0).integers(2, size=m)
    X[:30], y[:30] = 1, np.arange(30) == 0
    model = call(logistic.fit, X, y, l2=0)
    assert model.info.converged and model.coef[0] + model.intercept == pytest.approx(np.log(1 / 29), abs=2e-3)


@pytest.mark.parametrize("wrap", [lambda fit: fit, jax.jit], ids=["plain", "jit"])
@pytest.mark.parametrize("apart", [1e-2, 1e-3, 3e-4])
def test_huber_converges_on_columns_that_are_nearly_equal(apart, wrap):
    fit = wrap(lambda X, y: glm.fit(X, y, family=glm.huber(1), l2=0))
    for seed in range(20):
        a, b, c = np.random.default_rng(seed).standard_normal((3, 200))
        X, y = np.float32(np.column_stack([a, a + apart * b])), np.float32(a + 2 * c)
        model, steady = fit(X, y), np.column_stack([X[:, 0], (np.float64(X[:, 1]) - X[:, 0]) / apart, np.ones(200)])
        best = scipy.optimize.least_squares(lambda b, A=steady, y=y: A @ b - y, np.zeros(3), loss="huber", ftol=1e-13)
        reached = scipy.special.huber(1, X @ np.float64(model.coef) + float(model.intercept) - y).sum()
        assert model.info.converged and reached < best.cost * (1 + 1e-6)


@pytest.mark.parametrize(("m", "n"), [(20, 100), (300, 5000)])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_sparse_rows_that_stand_twice_get_the_least_norm(m, n, fit_intercept):
    is_stored = np.random.default_rng(0).random((m // 2, n)) < 10 / n  # one pattern, so one program
    for seed in range(8):
        rng = np.random.default_rng(seed)
        X = np.float32(np.tile(rng.standard_normal((m // 2, n)) * is_stored, (2, 1)))
        y = rng.standard_normal(m, np.float32)
        expected = least_norm(X, y)[0] if fit_intercept else np.linalg.lstsq(np.float64(X), y)[0]
        model = linear.fit(scipy.sparse.csr_array(X), y, fit_intercept=fit_intercept)
        assert model.info.converged
        assert_close(model.coef, expected, 1e-3)


@dense
def test_an_outlier_does_not_stop_a_classifier_early(call):
    X, z, rng = with_a_double(400, 3, 1)
    X, y = X[:, 1:], (rng.logistic(size=400) < z) * 1
    X[np.argmax(y), 0] = 9999999
    model = call(logistic.fit, X, y)
    assert model.info.converged and excess_cost(model, X, y) < 1e-6
