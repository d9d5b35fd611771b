"""The smooth families, beside statsmodels on the data sets that it ships."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import statsmodels.api as sm
from sklearn.metrics import mean_poisson_deviance

import jaxml
from jaxml import Status, features, glm, linear, selection
from tests.support import assert_close

LOG = sm.families.links.Log()


def visits():
    data = sm.datasets.randhie.load_pandas()
    return data.exog[::8], data.endog.to_numpy(float)[::8], None, None


def executions():
    data = sm.datasets.cpunish.load_pandas()
    return data.exog[["INCOME", "PERPOVERTY", "SOUTH"]], data.endog.to_numpy(), np.log(data.exog["VC100k96"]), None


def votes():
    data = sm.datasets.scotland.load_pandas()
    return data.exog, data.endog.to_numpy(), None, None


def schools():
    data = sm.datasets.star98.load_pandas()
    trials = data.endog.sum(axis=1).to_numpy()
    return data.exog.iloc[:, :12], data.endog["NABOVE"].to_numpy() / trials, None, trials


def spending():
    data = sm.datasets.engel.load_pandas().data
    return data[["income"]], data["foodexp"].to_numpy(), np.arange(len(data)) % 3 * 10.0, None


FAMILIES = {
    "gaussian": ("gaussian", sm.families.Gaussian(), spending),
    "binomial": ("binomial", sm.families.Binomial(), schools),
    "poisson": ("poisson", sm.families.Poisson(), visits),
    "poisson with exposure": ("poisson", sm.families.Poisson(), executions),
    "gamma": ("gamma", sm.families.Gamma(LOG), votes),
    "tweedie": (glm.tweedie(1.5), sm.families.Tweedie(LOG, 1.5), visits),
    "tweedie near poisson": (glm.tweedie(1.00001), sm.families.Tweedie(LOG, 1.00001), executions),
    "inverse gaussian": (glm.tweedie(3), sm.families.InverseGaussian(LOG), votes),
    "negative binomial": (glm.negative_binomial(0.7), sm.families.NegativeBinomial(alpha=0.7), visits),
}


def counts(m=400, seed=0):
    rng = np.random.default_rng(seed)
    X, offset = rng.normal(size=(m, 3)), np.log(rng.uniform(0.1, 3, m))
    return np.float32(X), np.float32(rng.poisson(np.exp(X @ [0.5, -0.3, 0] + 0.4 + offset))), np.float32(offset)


def flat(model):
    return np.append(model.intercept, model.coef)


@pytest.mark.parametrize(("family", "theirs", "load"), FAMILIES.values(), ids=FAMILIES)
def test_estimates_and_errors_are_those_of_statsmodels(family, theirs, load):
    X, y, offset, w = load()
    reference = sm.GLM(y, sm.add_constant(X), theirs, offset=offset, freq_weights=w)
    expected, model = reference.fit(tol=1e-12), glm.fit(X, y, family=family, offset=offset, sample_weight=w)
    table = model.summary(X, y, w, offset=offset)
    assert model.info.converged and model.coef.dtype == np.float32 and len(table.notes) == 1
    assert np.abs((flat(model) - expected.params) / expected.bse).max() < 2e-3
    np.testing.assert_allclose(table.std_error, expected.bse, 2e-4)
    np.testing.assert_allclose(table.p_value, expected.pvalues, atol=1e-3)
    np.testing.assert_allclose(model.predict(X, offset), expected.mu, 2e-4)
    assert model.dispersion == pytest.approx(expected.scale, rel=2e-4)
    assert model.info.cost == pytest.approx(expected.deviance / 2 / (len(y) if w is None else w.sum()), rel=2e-4)
    if w is None:
        groups = np.arange(len(y)) % 7
        sandwich, clustered = (
            model.summary(X, y, offset=offset, **how) for how in ({"robust": True}, {"groups": groups})
        )
        np.testing.assert_allclose(sandwich.std_error, reference.fit(cov_type="HC0", tol=1e-12).bse, 1e-3)
        by_group = reference.fit(cov_type="cluster", cov_kwds={"groups": groups}, tol=1e-12)
        np.testing.assert_allclose(clustered.std_error, by_group.bse, 1e-3)


@pytest.mark.parametrize("name", ["poisson", "gamma", "tweedie", "negative binomial"])
@pytest.mark.parametrize("unit", [1e-6, 1e7])
def test_raw_columns_and_amounts_of_any_size(name, unit):
    (family, theirs, _), rng = FAMILIES[name], np.random.default_rng(0)
    Z = rng.normal(size=(3000, 40))
    X = np.float32(Z * np.geomspace(1e-3, 1e5, 40) + np.geomspace(1e-1, 1e7, 40))
    y, Z = (
        np.float32(unit * rng.gamma(2, np.exp(Z[:, :4].sum(axis=1) / 2))),
        (X - X.mean(axis=0, dtype=float)) / X.std(axis=0),
    )
    start = np.append(np.log(y.mean()), np.zeros(40))
    expected = sm.GLM(np.float64(y), sm.add_constant(Z), theirs).fit(start, tol=1e-13, tol_criterion="params")
    model = glm.fit(X, y, family=family)
    assert model.info.converged
    assert_close(np.asarray(model.coef) * X.std(axis=0), expected.params[1:], 1e-3)


@pytest.mark.parametrize("family", [glm.tweedie, glm.negative_binomial, glm.huber, glm.quantile])
def test_gradients_in_the_offset_the_labels_and_the_family(family, x64):
    (X, y, offset), rng = map(np.float64, counts(80)), np.random.default_rng(0)
    point = y + rng.uniform(size=80), offset, np.float64(1.4 if family is glm.tweedie else 0.4), np.array([1.0, 2, 3])
    direction = rng.normal(size=80), rng.normal(size=80), np.float64(0.5), np.array([1.0, -1, 2])

    def loss(y, offset, number, l2):
        model = glm.fit(X, y, family=family(number), offset=offset, l2=l2, tol=1e-11)
        return jnp.sum(model.coef) + model.intercept + model.info.cost + model.dispersion

    after, before = (loss(*(p + h * d for p, d in zip(point, direction, strict=True))) for h in (1e-6, -1e-6))
    slopes = jax.jit(jax.grad(loss, (0, 1, 2, 3)))(*point)
    found = sum(np.vdot(g, d) for g, d in zip(slopes, direction, strict=True))
    assert found == pytest.approx(float(after - before) / 2e-6, rel=1e-4)


def test_your_own_loss(tmp_path, compilations):
    X, y, offset = counts()
    own = glm.Family(lambda z, y: jnp.exp(z) - y * z, jnp.exp)
    model, expected = (glm.fit(X, y, family=family, offset=offset) for family in (own, "poisson"))
    assert model.info.converged
    assert_close((model.params, model.predict(X, offset)), (expected.params, expected.predict(X, offset)), 1e-4)
    sandwich = expected.summary(X, y, robust=True, offset=offset)
    assert_close(model.summary(X, y, offset=offset).std_error, sandwich.std_error, 1e-4)
    compilations.clear()
    glm.fit(X[:-3], y[:-3], family=own, offset=offset[:-3], l2=2.0)
    assert not compilations
    with pytest.raises(TypeError, match="your own loss cannot be saved"):
        jaxml.save(tmp_path / "model", model)
    with pytest.raises(TypeError, match=r"written with jax\.numpy"):
        glm.fit(X, y, family=glm.Family(lambda z, y: np.exp(z) - y * z))


def test_your_own_loss_may_close_over_traced_values():
    X, y, _ = counts()

    def own(scale):
        return glm.fit(X, y, family=glm.Family(lambda z, y: (z - scale * y) ** 2 / 2, lambda z: z / scale))

    expected = linear.fit(X, y)
    assert_close(jax.jit(jax.jacobian(lambda scale: own(scale).coef))(2.0), expected.coef, 1e-4)
    assert_close(jax.vmap(own)(jnp.array([1.0, 3.0])).predict(X), np.stack([expected.predict(X)] * 2), 1e-4)


@pytest.mark.parametrize(
    "loss", [lambda z, y: jnp.log1p((z - y) ** 2), lambda z, y: -((z - y) ** 2), lambda z, y: jnp.cos(z - y)]
)
def test_a_loss_that_is_not_convex_says_so(loss):
    with pytest.warns(jaxml.ConvergenceWarning, match="not convex"):
        assert glm.fit(*counts()[:2], family=glm.Family(loss)).info.status is Status.NOT_CONVEX


@pytest.mark.parametrize(
    "family",
    ["poisson", glm.tweedie(1.5), glm.negative_binomial(1), "binomial", glm.Family(lambda z, y: jnp.exp(z) - y * z)],
)
def test_a_level_whose_counts_are_all_zero_is_named(family):
    X, y, offset = counts()
    frame = pd.DataFrame(X, columns=list("abc")).assign(island=np.arange(400) < 9)
    y = np.where(frame.island, 0, y.clip(0, 1) if family == "binomial" else y)
    with pytest.warns(jaxml.ConvergenceWarning, match="X column 'island'"):
        model = glm.fit(frame, y, family=family, offset=offset)
    assert model.info.status is (Status.SEPARABLE if family == "binomial" else Status.UNBOUNDED)
    assert np.isfinite(model.predict(frame)).all()
    for cure in {"l2": 0.1}, {"l2": [0, 0, 0, 1]}, {"bounds": (-3, None)}:
        assert glm.fit(frame, y, family=family, offset=offset, **cure).info.converged
    with pytest.warns(jaxml.ConvergenceWarning, match="intercept"):
        assert np.isfinite(glm.fit(X, 0 * y, family=family, l2=1.0).info.cost)


@pytest.mark.parametrize("family", ["poisson", "gamma", glm.tweedie(1.5), glm.negative_binomial(1), "binomial"])
def test_large_offsets_and_scores_stay_finite(family):
    X, y, offset = counts()
    y = y.clip(0, 1) if family == "binomial" else y + 0.5
    expected = glm.fit(X, y, family=family, offset=offset)
    for shift in -200, 200:
        model = glm.fit(X, y, family=family, offset=offset + shift)
        assert model.info.converged
        assert_close((model.coef, model.intercept + shift), tuple(expected.params), 1e-3)
        far = glm.fit(X, y, family=family, offset=offset, init=(np.full(3, shift / 10), shift))
        assert_close(far.params, expected.params, 1e-3)
        params = np.full(3, 10.0 * shift), 0.0
        assert np.isfinite(
            np.hstack([glm.cost(params, X, y, family=family), *glm.grad(params, X, y, family=family)])
        ).all()
        assert glm.fit(X, y, family=family, offset=np.where(np.arange(400) == 5, shift / 4, offset)).info.converged


def test_an_optimum_beyond_the_range_of_float32_is_not_called_converged():
    X, y, offset = counts()
    with pytest.warns(jaxml.ConvergenceWarning, match="float64"):
        model = glm.fit(X, y + 1, family=glm.tweedie(1.5), offset=np.where(np.arange(400) == 5, 200, offset))
    assert np.isfinite(flat(model)).all()


@pytest.mark.parametrize(
    ("family", "bad"),
    [
        ("poisson", -1),
        ("gamma", 0),
        ("binomial", 2),
        (glm.tweedie(1.5), -1),
        (glm.tweedie(2.5), 0),
        (glm.negative_binomial(1), -1),
    ],
)
def test_a_y_outside_the_range_names_its_row(family, bad):
    X, y = counts(20)[0], np.where(np.arange(20) % 10 == 7, bad, np.linspace(0.1, 0.9, 20))
    with pytest.raises(ValueError, match=f"y holds {bad} in row 7"):
        glm.fit(X, y, family=family)
    assert glm.fit(X, y, family=family, sample_weight=y != bad).info.converged
    assert np.isnan(jax.jit(lambda y: glm.cost((np.zeros(3), 0.0), X, y, family=family))(y))


def test_bad_arguments_name_their_cause():
    X, y, offset = counts(20)
    faults = [
        ({"family": "Poisson"}, ValueError, "family must be"),
        ({"family": glm.tweedie}, TypeError, r"glm\.tweedie\(power\)"),
        ({"offset": offset[1:]}, ValueError, "20 rows but offset has 19"),
        ({"offset": np.where(np.arange(20) == 4, -np.inf, 0)}, ValueError, "offset holds infinity in row 4"),
    ]
    for options, error, message in faults:
        with pytest.raises(error, match=message):
            glm.fit(X, y, **{"family": "poisson"} | options)
    for make, value in (glm.tweedie, 0.5), (glm.quantile, 1), (glm.huber, 0), (glm.negative_binomial, -1):
        with pytest.raises(ValueError, match="must be"):
            make(value)
    model = glm.fit(X, y, family="poisson", offset=offset)
    with pytest.raises(ValueError, match="offset must have a number for each row"):
        model.predict(X, offset[1:])
    with pytest.warns(UserWarning, match="gradient there is not 0.*any offset"):
        assert "any offset" in model.summary(X, y).notes[-1]


def test_the_offset_goes_with_rows_of_every_kind(small_pages):
    X, y, offset = counts()
    fit = functools.partial(glm.fit, family="poisson")
    expected, adam = fit(X, y, offset=offset), optax.adam(optax.cosine_decay_schedule(0.05, 2000))
    Xs, ys, offsets = jaxml.shard(X, y, offset)
    for model in (
        fit(scipy.sparse.csr_array(X), y, offset=offset),
        fit(jaxml.stream(X), y, offset=offset),
        fit(Xs, ys, offset=offsets),
        fit(pl.DataFrame(X), pl.Series(y), offset=pl.Series(offset)),
        jax.jit(fit)(X, y, offset=offset),
    ):
        assert_close(model.params, expected.params, 1e-4)
    assert_close(expected.predict(Xs, offsets), expected.predict(X, offset), 1e-6)
    assert_close(
        fit(X, y, offset=offset, optimizer=adam, batch_size=64, max_steps=2000, tol=0).params, expected.params, 0.02
    )


def test_in_a_study(tmp_path):
    X, y, offset = counts()
    frame = pd.DataFrame({"a": X[:, 0], "kind": np.where(X[:, 1] > 0, "van", "car")})
    fit = jaxml.chain(functools.partial(features.encode, drop_first=True), functools.partial(glm.fit, family="poisson"))
    folds = [(np.flatnonzero(np.arange(400) % 2 != k), np.flatnonzero(np.arange(400) % 2 == k)) for k in range(2)]
    search = selection.cross_validate(fit, frame, y, grid={"l2": [0.1, 1000]}, folds=folds, offset=offset)
    assert (search.metric, search.best) == ("deviance", {"l2": 0.1})
    for score, (train, test) in zip(search.scores[0], folds, strict=True):
        mean = fit(frame.iloc[train], y[train], offset=offset[train], l2=0.1).predict(
            frame.iloc[test], offset=offset[test]
        )
        assert score == pytest.approx(mean_poisson_deviance(y[test], mean), rel=1e-4)
    assert pl.DataFrame(search.to_dict()).shape == pd.DataFrame(search.to_dict()).shape == (4, 4)

    jaxml.save(tmp_path / "model", search.model)
    model = jaxml.load(tmp_path / "model")
    assert_close(model.predict(frame, offset), search.model.predict(frame, offset), 0)
    table = model.summary(frame, y, offset=offset)
    assert pl.DataFrame(table.to_dict())["name"].to_list() == ["intercept", "a", "kind=van"]

    resampled = selection.bootstrap(glm.fit, X, y, family="poisson", offset=offset)
    errors = glm.fit(X, y, family="poisson", offset=offset).summary(X, y, robust=True, offset=offset).std_error
    np.testing.assert_allclose(np.std(resampled.coef, axis=0), errors[1:], 0.25)


@pytest.mark.parametrize("share", [0.05, 0.5, 0.8, 0.95])
@pytest.mark.parametrize(("m", "n", "seeds"), [(3000, 1, 10), (3000, 40, 10), (12_000, 40, 4), (100_000, 40, 2)])
def test_a_reference_level_or_a_large_one_with_no_counts(share, m, n, seeds):
    for seed in range(seeds):
        rng = np.random.default_rng(seed)
        X, level = rng.normal(size=(m, n)), np.where(rng.random(m) < share, 0, rng.integers(1, 3, m))
        y = rng.poisson(np.exp(0.3 * X[:, 0])) * (level > 0)
        for dummies in [level == 0], [level == 1, level == 2]:
            table = np.column_stack([*dummies, X])
            with pytest.warns(jaxml.ConvergenceWarning, match="in X column [01]"):
                assert glm.fit(table, y, family="poisson").info.status is Status.UNBOUNDED
            with pytest.warns(jaxml.ConvergenceWarning, match="by X column [01]"):
                assert jaxml.logistic.fit(table, y > 0, l2=0).info.status is Status.SEPARABLE
            one = np.where(np.arange(m) == np.argmin(level), 1, y)
            assert glm.fit(table, one, family="poisson").info.converged
            assert jaxml.logistic.fit(table, one > 0, l2=0).info.converged


@pytest.mark.parametrize("loss", [lambda z, y: jnp.logaddexp(z - y, y - z), lambda z, y: jnp.sqrt(1 + (z - y) ** 2)])
def test_a_nearly_straight_loss_is_convex_and_bounded(loss):
    for seed in range(6):
        X, _, noise = counts(seed=seed)
        y = 1e4 * (3 + X[:, 0] + noise)
        model = glm.fit(X, y, family=glm.Family(loss))
        assert model.info.converged
        assert_close(model.predict(X), glm.fit(X, y, family=glm.quantile(0.5)).predict(X), 1e-3)
    assert glm.fit(X, y / 1e4 + 200, family=glm.Family(lambda z, y: jnp.log(jnp.cosh(z - y)))).info.converged


def test_a_share_is_one_observation_however_many_trials_it_has():
    X, rng = counts(200)[0], np.random.default_rng(1)
    trials = rng.integers(50, 150, 200)
    wins = rng.binomial(trials, 0.4)
    theirs = sm.GLM(np.c_[wins, trials - wins], sm.add_constant(np.float64(X)), sm.families.Binomial())
    expected, options = theirs.fit(cov_type="HC0").bse, {"family": "binomial", "sample_weight": trials}
    table = glm.fit(X, wins / trials, **options).summary(X, wins / trials, trials, robust=True)
    np.testing.assert_allclose(table.std_error, expected, 1e-3)
    resampled = selection.bootstrap(glm.fit, X, wins / trials, resamples=300, **options)
    np.testing.assert_allclose(np.std(resampled.coef, axis=0), expected[1:], 0.2)


def test_precision_weights_estimate_the_dispersion():
    (X, y, _), w = counts(), np.linspace(10, 90, 400)
    expected = sm.GLM(np.float64(y), sm.add_constant(np.float64(X)), sm.families.Poisson(), var_weights=w)
    table = glm.fit(X, y, family="poisson", sample_weight=w).summary(X, y, w, weight_kind="precision")
    np.testing.assert_allclose(table.std_error, expected.fit(scale="X2").bse, 1e-3)
