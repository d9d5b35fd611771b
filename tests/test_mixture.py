import jax
import numpy as np
import pytest
from sklearn.datasets import load_iris
from sklearn.mixture import GaussianMixture

from benchmarks import datasets
from jaxml import metrics, mixture
from tests.support import assert_close

X, SPECIES = load_iris(return_X_y=True)
STARTS = {"full": np.stack([np.eye(4)] * 3), "shared": np.eye(4), "diag": np.ones((3, 4)), "spherical": np.ones(3)}


def start(form):
    return np.full(3, 1 / 3), X[[0, 60, 120]], STARTS[form]


@pytest.mark.filterwarnings("ignore:Best performing initialization")
@pytest.mark.parametrize("form", STARTS)
def test_steps_and_methods_agree_with_scikit_learn(form):
    weights, means, cov = start(form)
    given = {"weights_init": weights, "means_init": means, "precisions_init": cov, "reg_covar": 0}
    theirs = GaussianMixture(3, covariance_type=form.replace("shared", "tied"), max_iter=7, tol=0, **given).fit(X)
    model = mixture.fit(X, 3, covariance=form, init=start(form), max_steps=7, tol=0)
    assert_close(model.params, (theirs.weights_, theirs.means_, theirs.covariances_), 1e-4)
    assert_close((model.log_prob(X), model.predict_proba(X)), (theirs.score_samples(X), theirs.predict_proba(X)), 1e-4)
    assert_close((model.aic(X), model.bic(X)), (theirs.aic(X), theirs.bic(X)), 1e-5)
    assert mixture.cost(model.params, X) == pytest.approx(-theirs.score(X), rel=1e-5)
    np.testing.assert_array_equal(model.predict(X), theirs.predict(X))

    drawn = np.asarray(model.sample(0, 40_000), float)
    cov = np.asarray(model.cov)
    within = {"full": cov, "shared": cov * np.ones((3, 1, 1))}.get(form)
    within = np.eye(4) * cov.reshape(3, -1, 1) if within is None else within
    spread = np.tensordot(model.weights, within, 1) + np.cov(model.means.T, aweights=model.weights, bias=True)
    assert_close((drawn.mean(axis=0), np.cov(drawn.T)), (X.mean(axis=0), spread), 0.02)


def test_defaults_find_the_best_mixture_in_any_units():
    best = -GaussianMixture(3, n_init=10, tol=1e-9, reg_covar=0, random_state=0).fit(X).score(X)
    model = mixture.fit(X, 3)
    assert model.info.cost == pytest.approx(best, rel=1e-5)
    assert metrics.adjusted_rand(SPECIES, model.predict(X)) > 0.9
    raw = mixture.fit(X * [1e4, 1e-4, 1, 1] + [0, 0, 1e3, 0], 3)
    assert raw.info.cost == pytest.approx(best, rel=1e-3)
    several = mixture.fit(X, 3, restarts=4)
    assert several.restart_costs.shape == (4,)
    assert several.info.cost == pytest.approx(float(several.restart_costs.min()), rel=1e-6)
    assert several.info.cost == pytest.approx(best, rel=1e-5)


@pytest.mark.parametrize("form", ["full", "spherical"])
def test_components_that_collapse_onto_points_stay_finite(form):
    init = [0.5, 0.5], [[1], [9000]], np.ones((2, 1, 1) if form == "full" else 2) * 1e6
    model = mixture.fit([[0], [9999]], 2, covariance=form, init=init)
    assert model.means[:, 0].tolist() == [0, 9999]
    assert (model.cov > 0).all()
    assert np.isfinite(model.log_prob([[0], [5000]])).all()


def test_the_likelihood_never_falls_on_degenerate_data():
    flat = X.copy()
    flat[:50, 1], flat[50:100, 3] = 3, flat[50:100, 0] - flat[50:100, 2]
    for data in flat, np.column_stack([X[:, :2], X[:, 0] + X[:, 1], np.full(150, 7)]), X.round():
        model = mixture.fit(data, 3, init=(np.full(3, 1 / 3), data[[0, 60, 120]], STARTS["full"]), history=True)
        assert np.diff(model.info.history).max() <= 1e-5 * abs(model.info.cost)
        # A covariance in float32 holds the variance of a direction at the floor to about 1%.
        assert model.info.cost == pytest.approx(float(mixture.cost(model.params, data)), abs=5e-3)


def test_a_dependent_column_changes_nothing():
    model = mixture.fit(np.column_stack([X, X[:, 0] - 2 * X[:, 3]]), 3)
    assert_close(model.weights.sort(), mixture.fit(X, 3).weights.sort(), 2e-3)
    # These clusters make the overall covariance singular too, but no column depends on another.
    apart = np.column_stack([X, X[::-1, 0] ** 2]) + 3000 * SPECIES[:, None]
    model = mixture.fit(apart, 3)
    assert_close(model.cov[model.means[:, 0].argmin()], np.cov(apart[:50].T, bias=True), 1e-3)


def test_a_component_that_no_row_belongs_to_gets_no_weight():
    weights, means, cov = start("full")
    model = mixture.fit(X, 3, init=(weights, means + np.array([[0], [0], [1e4]]), cov))
    assert model.weights[2] == 0
    assert np.isfinite(model.log_prob(X)).all()


@pytest.mark.cpu
def test_responsibilities_are_never_stored():
    X = datasets.blobs(64, 4, 64, 3)["X"]
    init = np.full(64, 1 / 64), X, np.ones((64, 4))
    program = jax.jit(lambda X: mixture.fit(X, 64, covariance="diag", init=init).means)
    memory = program.lower(jax.ShapeDtypeStruct((10**6, 4), np.float32)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 10**6 * 64 * 4 / 3


def test_bad_arguments_name_their_cause():
    with pytest.raises(ValueError, match="only 2 rows"):
        mixture.fit(X[:2], 3)
    with pytest.raises(ValueError, match="covariance must be one of"):
        mixture.fit(X, 3, covariance="tied")
    with pytest.raises(ValueError, match="positive definite"):
        mixture.fit(X, 3, init=(*start("full")[:2], -STARTS["full"]))
    with pytest.raises(ValueError, match=r"GB.*diag"):
        mixture.fit(np.ones((3, 200_000), np.float32), 2)


@pytest.mark.parametrize("form", ["diag", "full", "shared", "spherical"])
def test_extrapolation_beats_plain_em_and_never_raises_the_cost(form):
    X = datasets.blobs(4000, 2, 3, 0.8)["X"]
    model = mixture.fit(X, 3, covariance=form, history=True, max_steps=1000)
    steps, history = int(model.info.steps), np.asarray(model.info.history)
    assert model.info.converged and np.diff(history).max() < 1e-6
    assert model.info.cost == pytest.approx(-np.mean(np.asarray(model.log_prob(X), float)), rel=2e-6)
    assert model.info.cost < mixture.fit(X, 3, covariance=form, tol=0, max_steps=2 * steps).info.cost + 5e-7
