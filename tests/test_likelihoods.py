"""Deviances, information criteria and the negative binomial's alpha, beside statsmodels."""

import jax
import numpy as np
import pytest
import statsmodels.api as sm

from jaxml import ConvergenceWarning, Status, glm, linear, logistic, selection
from tests.support import assert_close

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 3)).astype(np.float32)
A, OFFSET, W = sm.add_constant(X.astype(float)), RNG.normal(size=300) / 3, RNG.integers(1, 4, 300)
MEAN, LOG = np.exp(1 + X @ [0.5, -0.3, 0] + OFFSET), sm.families.links.Log()
FAMILIES = {
    "gaussian": ("gaussian", sm.families.Gaussian(), RNG.normal(MEAN)),
    "binomial": ("binomial", sm.families.Binomial(), 1.0 * (RNG.poisson(MEAN) > 2)),
    "poisson": ("poisson", sm.families.Poisson(), RNG.poisson(MEAN)),
    "gamma": ("gamma", sm.families.Gamma(LOG), RNG.gamma(3, MEAN)),
    "tweedie": (glm.tweedie(1.4), sm.families.Tweedie(LOG, 1.4), RNG.gamma(RNG.poisson(MEAN), 2)),
    "inverse Gaussian": (glm.tweedie(3), sm.families.InverseGaussian(LOG), RNG.wald(MEAN, 20)),
    "negative binomial": (glm.negative_binomial(0.5), sm.families.NegativeBinomial(alpha=0.5), RNG.poisson(MEAN)),
}


def assert_same(table, peer):
    assert (table.deviance, table.aic, table.bic) == pytest.approx((peer.deviance, peer.aic, peer.bic_llf), rel=1e-5)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_criteria_of_each_family(name):
    family, theirs, y = FAMILIES[name]
    table = glm.fit(X, y, family=family, offset=OFFSET, sample_weight=W).summary(X, y, W, offset=OFFSET)
    assert_same(table, sm.GLM(np.repeat(y, W), np.repeat(A, W, 0), theirs, offset=np.repeat(OFFSET, W)).fit())


def test_the_criteria_of_least_squares_logistic_and_shares():
    y = FAMILIES["gaussian"][2]
    assert_same(linear.fit(X, y).summary(X, y), sm.GLM(y, A).fit())
    assert_same(linear.fit(X, y, fit_intercept=False).summary(X, y), sm.GLM(y, A[:, 1:]).fit())
    table, peer = linear.fit(X, y, sample_weight=W).summary(X, y, W, weight_kind="precision"), sm.WLS(y, A, W).fit()
    assert (table.deviance, table.aic, table.bic) == pytest.approx((peer.ssr, peer.aic, peer.bic), rel=1e-5)
    y = FAMILIES["binomial"][2]
    assert_same(logistic.fit(X, y, l2=0.0).summary(X, y), sm.GLM(y, A, sm.families.Binomial()).fit())
    trials = 4 * W
    won = np.random.default_rng(1).binomial(trials, MEAN / (3 + MEAN))
    table = glm.fit(X, won / trials, family="binomial", sample_weight=trials).summary(X, won / trials, trials)
    assert_same(table, sm.GLM(np.column_stack([won, trials - won]), A, sm.families.Binomial()).fit())
    table = glm.fit(X, y, family=glm.huber(0.3)).summary(X, y)
    assert np.isnan(table.aic) and "AIC" not in str(table) and table.deviance > 0


def test_ratios():
    y = FAMILIES["binomial"][2]
    ratios, peer = logistic.fit(X, y, l2=0.0).summary(X, y).exp(), sm.Logit(y, A).fit(disp=0)
    assert_close((ratios.estimate, ratios.lower, ratios.upper), (np.exp(peer.params), *np.exp(peer.conf_int().T)), 1e-4)
    assert ratios.p_value == pytest.approx(peer.pvalues, rel=1e-2) and "ratios" in str(ratios)


def counts(alpha, scale=1):
    return np.random.default_rng(2).negative_binomial(1 / alpha, 1 / (1 + alpha * scale * MEAN))


@pytest.mark.parametrize(("alpha", "scale"), [(0.5, 1), (8, 1), (0.002, 1000)])
def test_alpha_is_that_of_most_likelihood(alpha, scale):
    y = counts(alpha, scale)
    model = glm.fit(X, y, family=glm.negative_binomial(), offset=OFFSET, sample_weight=W)
    peer = sm.NegativeBinomial(np.repeat(y, W), np.repeat(A, W, 0), offset=np.repeat(OFFSET, W))
    peer = peer.fit([np.log(scale) + 1, 0.5, -0.3, 0, alpha], method="newton", tol=1e-10, disp=0)
    assert model.info.converged and float(model.alpha) == pytest.approx(peer.params[-1], rel=1e-3)
    assert_close(np.append(model.intercept, model.coef), peer.params[:-1], 1e-4)
    table = model.summary(X, y, W, offset=OFFSET)
    assert (table.aic, table.bic) == pytest.approx((peer.aic, peer.bic), rel=1e-6)


def test_counts_that_vary_less_than_poissons_give_its_fit():
    y = np.round(MEAN)
    model = glm.fit(X, y, family=glm.negative_binomial(), offset=OFFSET)
    assert model.info.converged and model.alpha < 1e-6
    assert_close(model.params, glm.fit(X, y, family="poisson", offset=OFFSET).params, 1e-4)


def test_alpha_under_jit_and_grad(x64):
    y, direction = counts(0.5), np.random.default_rng(3).normal(size=X.shape)

    def loss(X):
        model = glm.fit(X, y, family=glm.negative_binomial(), l2=30.0)
        return model.alpha + model.coef[0] + model.info.cost

    value, slope = jax.jit(jax.value_and_grad(loss))(X.astype(float))
    after, before = (float(loss(X + h * direction)) for h in (1e-4, -1e-4))
    assert float(value) == pytest.approx((after + before) / 2, rel=1e-6)
    assert np.vdot(slope, direction) == pytest.approx((after - before) / 2e-4, rel=1e-3)


def test_a_search_does_not_reward_a_larger_alpha():
    y = counts(0.2)
    result = selection.cross_validate(glm.fit, X, y, family=glm.negative_binomial(), grid={"l2": [1e5, 1.0]})
    assert result.best == {"l2": 1.0}
    with pytest.raises(ValueError, match=r"model\.family"):
        glm.cost(result.model.params, X, y, family=glm.negative_binomial())


def test_alpha_is_fitted_beside_a_group_with_no_events():
    is_in, y = np.arange(300) < 40, counts(0.5) * (np.arange(300) >= 40)
    with pytest.warns(ConvergenceWarning):
        model = glm.fit(np.column_stack([X, is_in]), y, family=glm.negative_binomial())
    assert model.info.status is Status.UNBOUNDED
    assert float(model.alpha) == pytest.approx(sm.NegativeBinomial(y[40:], A[40:]).fit(disp=0).params[-1], rel=1e-2)
