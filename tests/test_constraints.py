"""Bounds, and a penalty for each column."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.optimize
import scipy.sparse
import scipy.special

from jaxml import Status, glm, linear, logistic, softmax
from tests.support import assert_close, classification

X, LABELS = classification(200, 6)
Y = np.float32(X @ [2, -1, 0.3, 0, 1, -0.5] + np.random.default_rng(1).normal(size=200))
MODELS = {
    "linear": (linear.fit, Y, lambda z, y: (z - y) ** 2 / 2),
    "logistic": (logistic.fit, LABELS, lambda z, y: np.logaddexp(0, z) - y * z),
    "poisson": (functools.partial(glm.fit, family="poisson"), np.abs(Y), lambda z, y: np.exp(z) - y * z),
    "huber": (functools.partial(glm.fit, family=glm.huber(1)), Y, lambda z, y: scipy.special.huber(1, z - y)),
}
LOWER, UPPER = np.array([-np.inf, -0.02, 0.5, 0, -1, 0.125]), np.array([0.01, np.inf, 2, 0, 5, 0.125])
WEIGHTS = np.array([0, 30, 1, 0, 300, 5.0])
every = pytest.mark.parametrize(("fit", "y", "loss"), MODELS.values(), ids=MODELS)


def by_scipy(loss, y, l2, l1=0, lower=-np.inf, upper=np.inf):
    """The coefficients, as the difference of two that are not negative."""

    def cost(p):
        coef = p[:6] - p[6:12]
        return (loss(X @ coef + p[12], y).sum() + np.sum(l2 * coef**2 / 2 + l1 * (p[:6] + p[6:12]))) / len(y)

    ends = [
        np.r_[np.maximum(a, 0) + np.zeros(6), np.maximum(-b, 0) + np.zeros(6)]
        for a, b in ((lower, upper), (upper, lower))
    ]
    bounds = [*zip(*ends, strict=True), (None, None)]
    p = scipy.optimize.minimize(cost, np.zeros(13), jac="3-point", bounds=bounds, tol=1e-15).x
    return p[:6] - p[6:12], p[12]


@every
def test_bounded_fits_match_scipy(fit, y, loss):
    expected = by_scipy(loss, y, 1.0, 0, LOWER, UPPER)
    bounded = functools.partial(fit, l2=1.0, bounds=(LOWER, UPPER))
    for model in bounded(X, y), bounded(scipy.sparse.csr_array(X), y), jax.jit(bounded)(X, y):
        coef = np.asarray(model.coef)
        assert model.info.converged
        assert_close(tuple(model.params), expected, 1e-4)
        assert ((np.float32(LOWER) <= coef) & (coef <= np.float32(UPPER))).all()
        np.testing.assert_array_equal(coef == np.float32(LOWER), expected[0] == LOWER)


@every
def test_a_penalty_for_each_column_matches_scipy(fit, y, loss):
    for l2, l1 in (WEIGHTS, None), (1.0, WEIGHTS), (WEIGHTS[::-1], WEIGHTS):
        assert_close(tuple(fit(X, y, l2=l2, l1=l1).params), by_scipy(loss, y, l2, 0 if l1 is None else l1), 1e-4)


@pytest.mark.parametrize(("m", "n", "density"), [(300, 40, 1), (60, 700, 1), (2000, 800, 0.02)])
def test_least_squares_that_is_not_negative(m, n, density):
    rng = np.random.default_rng(0)
    A = np.float32(rng.normal(size=(m, n)) * (rng.random((m, n)) < density) * np.geomspace(0.1, 10, n))
    y = np.float32(A[:, ::7].sum(axis=1) + rng.normal(size=m))
    model = linear.fit(
        A if density == 1 else scipy.sparse.csr_array(A), y, l2=5.0, bounds=(0, None), fit_intercept=False
    )
    coef, norm = scipy.optimize.nnls(np.vstack([A, 5**0.5 * np.eye(n)]), np.append(y, np.zeros(n)))
    assert model.info.converged and model.coef.min() == 0
    assert model.info.cost == pytest.approx(norm**2 / 2 / m, rel=1e-5)
    assert_close(model.coef, coef, 2e-3)


@pytest.mark.parametrize(("m", "n"), [(500, 30), (30, 200)])
@pytest.mark.parametrize("fit", [linear.fit, softmax.fit])
def test_a_penalty_for_each_column_is_a_change_of_units(fit, m, n):
    (A, y), l2 = classification(m, n, 3), np.geomspace(0.1, 100, n)
    expected = np.asarray(fit(A / np.sqrt(l2), y, l2=1.0).coef).T / np.sqrt(l2)
    for rows in A, scipy.sparse.csr_array(A):
        assert_close(fit(rows, y, l2=l2).coef.T, expected, 2e-3)


@every
def test_gradients_in_the_penalties_and_the_bounds(fit, y, loss, x64):
    def result(l2, l1, upper):
        return jnp.sum(fit(np.float64(X), y, l2=l2, l1=l1, bounds=(None, upper), tol=1e-11).coef * np.arange(1.0, 7))

    point, direction = (WEIGHTS + 1, WEIGHTS / 10 + 0.1, np.full(6, 0.02)), np.random.default_rng(0).normal(size=(3, 6))
    after, before = (result(*(point + h * direction)) for h in (1e-6, -1e-6))
    slopes = np.array(jax.jit(jax.grad(result, (0, 1, 2)))(*point))
    assert slopes[2].any()
    assert np.vdot(slopes, direction) == pytest.approx(float(after - before) / 2e-6, rel=1e-5)


def test_tuning_a_penalty_for_each_column_finds_the_useless_ones():
    rng = np.random.default_rng(0)
    A = rng.normal(size=(430, 20)).astype(np.float32)
    y = A[:, :3].sum(axis=1) + rng.normal(size=430).astype(np.float32)

    @jax.jit
    @jax.value_and_grad
    def held_out(log_l2):
        return linear.cost(linear.fit(A[:30], y[:30], l2=jnp.exp(log_l2)).params, A[30:], y[30:])

    log_l2 = jnp.zeros(20)
    for _ in range(200):
        log_l2 -= 5 * held_out(log_l2)[1]
    assert held_out(log_l2)[0] < 0.6 < held_out(jnp.zeros(20))[0]
    assert np.median(log_l2[3:]) > log_l2[:3].max()


def test_an_optimizer_keeps_to_the_bounds():
    expected, adam = linear.fit(X, Y, bounds=(LOWER, UPPER)), optax.adam(optax.exponential_decay(0.1, 200, 0.5))
    for options in {"tol": 1e-3}, {"tol": 0, "unroll": True}:
        model = linear.fit(X, Y, bounds=(LOWER, UPPER), optimizer=adam, **options)
        assert_close(model.params, expected.params, 5e-3)
        assert model.coef[5] == 0.125


def test_bounds_or_a_penalty_on_the_separating_column_give_an_optimum():
    A = np.column_stack([X[:, :2], LABELS])
    assert logistic.fit(A, LABELS, l2=0, bounds=(-4, 4)).coef[2] == 4
    assert logistic.fit(A, LABELS, l2=[0, 0, 1]).info.converged
    for options in {"l2": [1, 1, 0]}, {"l2": 0, "bounds": (0, None)}:
        with pytest.warns(match="separated mainly by X column 2"):
            assert logistic.fit(A, LABELS, **options).info.status is Status.SEPARABLE


def test_a_series_goes_by_the_names_of_the_columns():
    frame, l2 = pd.DataFrame(X, columns=list("abcdef")), pd.Series(WEIGHTS, list("abcdef"))
    for given in l2[::-1], l2.to_dict(), pd.Series(WEIGHTS):
        assert_close(linear.fit(frame, Y, l2=given).coef, linear.fit(X, Y, l2=WEIGHTS).coef, 1e-6)
    with pytest.raises(ValueError, match="do not have those names"):
        linear.fit(X, Y, l2=l2)


def test_bad_bounds_and_penalties_name_their_cause():
    faults = [
        ({"bounds": (1, 0)}, ValueError, "no value for X column 0"),
        ({"bounds": (0, [1, 1, np.nan, 1, 1, 1])}, ValueError, "upper must be a number"),
        ({"bounds": [(0, 1)] * 6}, TypeError, r"\(lower, upper\)"),
        ({"l2": np.ones(7)}, ValueError, "one for each of the 6 columns"),
        ({"l1": -WEIGHTS}, ValueError, "l1 must be finite and at least 0"),
    ]
    for options, error, message in faults:
        with pytest.raises(error, match=message):
            linear.fit(X, Y, **options)
    assert jax.jit(lambda low: linear.fit(X, Y, bounds=(low, 0)))(1.0).info.status is Status.INVALID_INPUT
