"""On hard tables a fit is right, or an error or its status says why not. Each check is a float64 formula."""

import gc
import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import scipy.optimize

import jaxml
from benchmarks import objectives
from jaxml import anomaly, cofi, gaussian, gda, kmeans, linear, logistic, mixture, naive_bayes, pca, quantize, svm
from tests.cases import CASES
from tests.support import assert_close, excess_cost

SEEDS = range(int(os.environ.get("JAXML_SEEDS", 40)))
SHAPES = {"tall": (48, 5), "wide": (6, 11), "one row": (1, 5)}


def hard_table(seed, m, n):
    """Columns of any scale and offset, some repeated or constant; three classes; and weights, some of them 0."""
    rng = np.random.default_rng(seed)
    y = rng.permutation(np.arange(m) % 3)
    X = rng.standard_normal((m, n)) + rng.choice([0, 1, 4]) * rng.standard_normal((3, n))[y]
    X = np.round(X) if rng.random() < 0.2 else X
    X = (X + rng.choice([0, 0, 3, -100], n)) * 10 ** rng.uniform(-6, 6, rng.choice([1, n]))
    X[:, 1] = X[:, 0] if rng.random() < 0.3 else X[:, 1]
    X[:, 2] = rng.choice([0, X[0, 2]]) if rng.random() < 0.3 else X[:, 2]
    w = rng.choice([0, 1, 1, 2.5], m) if rng.random() < 0.5 else np.ones(m)
    w[np.unique(y, return_index=True)[1]] = 1
    return X.astype(np.float32), y, w


def moments(X, w):
    mean = np.average(X - X[w > 0][0], axis=0, weights=w) + X[w > 0][0]
    return mean, np.sqrt(np.average((X - mean) ** 2, axis=0, weights=w))


def near_the_means(found, X, w):
    mean, spread = moments(X, w)
    assert (np.abs(found - mean) <= 1e-4 * spread + 3e-7 * np.abs(mean)).all()


def standardised(X, w):
    mean, spread = moments(X, w)
    return (X - mean) / np.where(spread > 0, spread, np.inf), np.where(spread > 0, spread, 1)


def values_of(X, y):
    return (y + np.cos(np.arange(len(y)))) * float(np.abs(X[0, 0]) + 1e-6)


def classified(model, X, y, w):
    assert excess_cost(model, X, y if len(model.classes) == 3 else y % 2, w=w) < 1e-4


def least_squares(model, X, y, w, l1=0.0):
    """A search from the fit, over the positive and negative parts of standardised coefficients, finds no better."""
    (Z, unit), y, n = standardised(X, w), values_of(X, y), X.shape[1]
    mean, (size,) = moments(y[:, None], w)
    target, slope = (y - mean) / (size or 1), np.tile(l1 / unit / (size or 1), 2)

    def cost(parts):
        residual = Z @ (parts[:n] - parts[n:]) - target
        pull = Z.T @ (w * residual)
        return w @ residual**2 / 2 + slope @ parts, np.append(pull, -pull) + slope

    coef = model.coef * unit / (size or 1)
    start = np.maximum(np.append(coef, -coef), 0)
    best = scipy.optimize.minimize(cost, start, jac=True, bounds=[(0, None)] * 2 * n).fun
    assert cost(start)[0] <= best * (1 + 1e-4) + 1e-7 * w.sum()
    assert abs(np.average(X @ model.coef + model.intercept - y, weights=w)) <= 1e-3 * size + 1e-6 * abs(mean)


def hinge(model, X, y, w):
    (Z, unit), sign, n = standardised(X, w), 2 * (y % 2) - 1, X.shape[1]
    scale = np.minimum(unit, 1)
    A = sign[:, None] * np.column_stack([Z * scale, np.ones(len(X))])

    def cost(theta):
        return w @ np.maximum(1 - A @ theta, 0) + np.sum((theta[:n] * scale / unit) ** 2) / 2

    def relaxed(v):
        return w @ v[n + 1 :] + np.sum((v[:n] * scale / unit) ** 2) / 2

    margins = scipy.optimize.LinearConstraint(np.hstack([A, np.eye(len(X))]), lb=1)
    bounds, start = [(None, None)] * (n + 1) + [(0, None)] * len(X), np.append(np.zeros(n + 1), np.ones(len(X)))
    best = cost(scipy.optimize.minimize(relaxed, start, method="SLSQP", bounds=bounds, constraints=margins).x[: n + 1])
    reached = w @ np.maximum(1 - sign * (X @ model.coef + model.intercept), 0) + np.sum(model.coef**2.0) / 2
    assert reached <= best + 2e-4 * w.sum()


def kernel_margins(model, X, y, w):
    """The duality gap is small."""
    vectors, coef = np.asarray(model.support_vectors, float), np.asarray(model.dual_coef, float)
    gamma = 1 / (np.average((X - np.average(X.mean(axis=1), weights=w)) ** 2, axis=0, weights=w).sum())

    def expansion(rows):
        return np.exp(-gamma * np.sum((rows[:, None] - vectors) ** 2, axis=2)) @ coef

    losses = np.maximum(1 - (2 * (y % 2) - 1) * (expansion(X) + float(model.intercept)), 0)
    assert abs(w @ losses + coef @ expansion(vectors) - np.abs(coef).sum()) <= 2e-3 * w.sum()


def one_gaussian(model, X, y, w):
    near_the_means(model.mean, X, w)
    spread = moments(X, w)[1]
    np.testing.assert_allclose(np.sqrt(np.diag(model.cov))[spread > 0], spread[spread > 0], rtol=1e-3)
    assert np.isfinite(model.log_prob(X)).all()


def class_means(model, X, y, w):
    for k, mean in enumerate(model.params.means):
        near_the_means(mean, X, w * (y == k))
    assert_close(model.predict_proba(X).sum(axis=1), np.ones(len(X)), 1e-5)


def mixed(model, X, y, w):
    """The mean of the mixture is that of the rows, as after any step of EM."""
    mean, spread = moments(X, w)
    assert (np.abs(model.weights @ (model.means - mean)) <= 1e-3 * spread + 1e-6 * np.abs(mean)).all()
    assert np.isfinite(model.log_prob(X)[w > 0]).all()


def flags(model, X, y, w):
    assert np.isfinite(model.anomaly_score(X)).all()
    assert w @ np.asarray(model.predict(X)) <= 0.1 * w.sum() + 1e-6


def centroids(model, X, y, w):
    distances = np.sum((X[:, None] - model.centroids) ** 2, axis=2)
    nearest, cost = distances.argmin(axis=1), np.average(distances.min(axis=1), weights=w)
    assert float(model.info.cost) == pytest.approx(cost, rel=1e-4, abs=0)
    parts = [w * (nearest == k) for k in np.unique(nearest[w > 0])]
    assert sum(part.sum() * np.sum(moments(X, part)[1] ** 2) for part in parts) / w.sum() >= cost * (1 - 1e-4)


def axes(model, X, y, w):
    values = np.linalg.svd((X - moments(X, w)[0]) * np.sqrt(w / w.sum())[:, None], compute_uv=False) ** 2
    rounding = 1e-12 * np.sum(model.components**2.0 @ np.mean(X**2, axis=0))
    np.testing.assert_allclose(model.explained_variance, values[: model.n_components], rtol=1e-3, atol=rounding)
    assert_close(model.components @ model.components.T, np.eye(model.n_components), 1e-5)


def levels(model, X, y, w):
    assert objectives.quantisation(model.codebook, X[:, 0]) == pytest.approx(float(model.info.cost), rel=1e-3, abs=0)
    assert model.info.cost <= objectives.quantisation(np.quantile(X[:, 0], [1 / 6, 1 / 2, 5 / 6]), X[:, 0]) * 1.001


def factors(model, X, y, w):
    """Each user's factors are the best for the items'."""
    items, users = (np.asarray(a, float) for a in model.params[:2])

    def cost(users):
        return np.sum((users @ items.T - X) ** 2) + 10 * (np.sum(users**2) + np.sum(items**2))

    best = np.linalg.solve(items.T @ items + 10 * np.eye(2), items.T @ X.T).T
    assert cost(users) <= cost(best) * (1 + 1e-4) + 1e-10 * np.sum(X**2)


def of(fit, target=None, *size, **options):
    return lambda X, y, w: fit(X, *([] if target is None else [target(X, y)]), *size, sample_weight=w, **options)


def two(X, y):
    return y % 2


def three(X, y):
    return y


MODELS = {
    "logistic": (of(logistic.fit, two), classified),
    "softmax": (of(jaxml.softmax.fit, three), classified),
    "linear": (of(linear.fit, values_of), least_squares),
    "lasso": (of(linear.fit, values_of, l1=1.0), lambda *given: least_squares(*given, l1=1.0)),
    "svm": (of(svm.fit, two), hinge),
    "svm-rbf": (of(svm.fit, two, kernel="rbf"), kernel_margins),
    "gaussian": (of(gaussian.fit), one_gaussian),
    "gda": (of(gda.fit, three, covariance="full"), class_means),
    "naive_bayes": (of(naive_bayes.fit, three), class_means),
    "mixture": (of(mixture.fit, None, 2), mixed),
    "anomaly": (of(anomaly.fit, robust=True, false_alarm_rate=0.1), flags),
    "kmeans": (of(kmeans.fit, None, 3), centroids),
    "pca": (of(pca.fit, None, 2), axes),
    "quantize": (lambda X, y, w: quantize.fit(X[:, 0], 3), levels),
    "cofi": (lambda X, y, w: cofi.fit(cofi.Ratings.from_matrix(X, rows="users"), 2, bias=False), factors),
}
FROM_ONE_ROW = "linear", "lasso", "gaussian", "anomaly", "quantize", "cofi"


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.xdist_group(f"hard-{name}")) for name in MODELS])
def test_a_fit_is_right_or_says_why_not(name, shape):
    (fit, check), converged = MODELS[name], 0
    for seed in SEEDS:
        X, y, w = hard_table(seed, *SHAPES[shape])
        if shape == "one row" and name not in FROM_ONE_ROW:
            with pytest.raises(ValueError, match=r"only one class|only 1 |fewer"):
                fit(X, y, w)
            return
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            model = jax.device_get(fit(X, y, w))
        print("seed", seed)
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(model.params))
        if model.info.converged:
            check(model, X.astype(float), y, w)
            converged += 1
        else:
            assert [warning.category for warning in said] == [jaxml.ConvergenceWarning]
    assert converged >= len(SEEDS) * (0.7 if shape == "wide" else 1)


def test_three_hundred_fits_hold_no_more_memory_than_ten(compilations):
    cases = [case for case in CASES if case.name in ("logistic", "kmeans-euclidean", "gda-shared", "cofi", "svm-rbf")]

    def held_after(rounds):
        for i in range(rounds):
            for case in cases:
                case.fit(case.X + np.float32(i / 1000))
        gc.collect()
        return len(jax.live_arrays()), len(compilations), len(gc.get_objects())

    *before, objects = held_after(2)
    *after, later = held_after(60)
    assert after == before
    assert later < objects + 200


@pytest.mark.parametrize("case", [case for case in CASES if not case.variant], ids=lambda case: case.name)
def test_fits_from_two_threads_agree_with_fits_from_one(case):
    def result(i):
        return jax.device_get(case.result(case.fit(w=1.0 + (np.arange(len(case.X)) % 8 == i))))

    with ThreadPoolExecutor(2) as pool:
        assert_close(list(pool.map(result, range(8))), list(map(result, range(8))), 0)
