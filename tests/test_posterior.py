import functools

import jax
import numpy as np
import pytest
import scipy.stats

import jaxml
from benchmarks import datasets
from jaxml import cofi, selection
from jaxml._core.backend.namespace import on_host
from jaxml._core.rows import sampling
from jaxml.cofi import Ratings
from tests.support import assert_close

Z90 = scipy.stats.norm.ppf(0.95)


@functools.cache
def simulated(noise=0.4, m=9000, users=200, items=300):
    """Training and test triples from the model at rank 2. A few items have most of the ratings."""
    rng = np.random.default_rng(0)
    chances = np.tile(1 / np.arange(1, items + 1), users)
    u, i = np.divmod(rng.choice(users * items, m, replace=False, p=chances / chances.sum()), items)
    theta, x = rng.normal(size=(users, 3)), rng.normal(size=(items, 3))
    values = (
        3 + np.sum(theta[u, :2] * x[i, :2], axis=1) / 2 + 0.4 * (theta[u, 2] + x[i, 2]) + noise * rng.normal(size=m)
    )
    test = np.arange(m) % 4 == 0
    return (u[~test], i[~test], values[~test]), (u[test], i[test], values[test])


@functools.cache
def fitted():
    return cofi.posterior(Ratings.from_triples(*simulated()[0]), 3, samples=64)


def coverage(model, users, items, values):
    mean, std = np.asarray(model.predict(users, items)), np.asarray(model.predict_std(users, items))
    return np.mean(np.abs(mean - values) < Z90 * std)


def by_importance_sampling(users, items, values, n=1_000_000):
    """The posterior mean and standard deviation of a new rating for every pair, at rank 1. Factors and offsets are
    drawn from their prior, and the mean and the noise are integrated exactly."""
    rng, y, m = np.random.default_rng(0), (values - values.mean()) / values.std(), len(values)

    def rows(count):
        precisions = scipy.stats.wishart(4, np.diag([1 / 0.5, 1 / 0.2])).rvs(n, rng)
        return rng.normal(size=(n, count, 2)) @ np.linalg.inv(np.linalg.cholesky(precisions))

    theta, x = rows(users.max() + 1)[:, :, None], rows(items.max() + 1)[:, None]
    table = theta[..., 0] * x[..., 0] + theta[..., 1] + x[..., 1]
    errors = y - table[:, users, items]
    shape, rate = 1 + (m - 1) / 2, 0.1 + m * errors.var(axis=1) / 2
    table, w = table + errors.mean(axis=1)[:, None, None], rate**-shape
    mean = np.average(table, 0, w)
    variance = np.average((table - mean) ** 2, 0, w) + (1 + 1 / m) * np.average(rate / (shape - 1), 0, w)
    return values.mean() + values.std() * mean, values.std() * np.sqrt(variance)


def test_chains_under_jit_and_vmap_find_a_known_posterior():
    users, items, values = np.array([0, 0, 0, 1, 1, 1]), np.array([0, 1, 2, 1, 2, 3]), np.array([5, 1, 4, 2, 2, 5.0])
    ratings, pairs = Ratings.from_triples(users, items, values), (np.arange(2)[:, None], np.arange(4))

    @jax.jit
    @jax.vmap
    def chains(key):
        model = cofi.posterior(ratings, 1, samples=1000, key=key)
        return model.predict(*pairs), model.predict_std(*pairs) ** 2, model.info.converged

    means, variances, converged = map(np.asarray, chains(np.arange(96)))
    mean, std = by_importance_sampling(users, items, values)
    np.testing.assert_allclose(means.mean(axis=0), mean, atol=0.03)
    np.testing.assert_allclose(np.sqrt(variances.mean(axis=0)), std, rtol=0.04)
    assert converged.all()


@pytest.mark.parametrize("shape", [1, 3.5, 1e7])
def test_gamma_numbers(shape):
    with on_host():
        drawn = sampling.gamma(np.uint32([1, 2]), np.full(50_000, shape, np.float32))
    assert scipy.stats.kstest(drawn, scipy.stats.gamma(shape).cdf).pvalue > 0.01


def test_the_noise_is_learnt_and_intervals_cover():
    model, (train, test) = fitted(), simulated()
    assert np.sqrt(2 * model.info.cost / len(train[2])) == pytest.approx(0.4, rel=0.04)
    assert coverage(model, *test) == pytest.approx(0.9, abs=0.02)
    counts, std = np.bincount(train[1], minlength=300)[test[1]], np.asarray(model.predict_std(*test[:2]))
    assert std[counts < 5].mean() > 1.2 * std[counts > 100].mean()
    assert model.info.status == jaxml.Status.SAMPLED and model.info.converged and "not proof" in model.info.message


def test_unknown_ids_are_drawn_from_the_prior():
    # The products have variance 1/2, and each offset 0.16, as has the noise.
    assert fitted().predict_std(-1, -1) == pytest.approx(np.sqrt(0.98), rel=0.1)
    assert coverage(fitted(), simulated()[1][0], -1, simulated()[1][2]) == pytest.approx(0.9, abs=0.03)


@pytest.mark.cpu
def test_added_users_are_as_good_as_fitted_ones(compilations):
    (train, test), model = simulated(), fitted()
    old, new = ([a[(train[0] < 50) == is_new] for a in train] for is_new in (False, True))
    test = [a[test[0] < 50] for a in test]
    folded = cofi.posterior(Ratings.from_triples(*old), 3, samples=64).fold_in(Ratings.from_triples(*new))
    errors = [np.std(np.asarray(each.predict(*test[:2])) - test[2]) for each in (folded, model)]
    assert errors[0] < 1.05 * errors[1]
    assert coverage(folded, *test) == pytest.approx(0.9, abs=0.03)
    assert not compilations


def test_the_unit_of_the_ratings_and_those_of_weight_0_do_not_matter():
    (users, items, values), pairs = simulated()[0], simulated()[1][:2]
    ratings = Ratings.from_triples(np.r_[users, 0], np.r_[items, 999], np.r_[1000 * values + 1e4, 1e9])
    model = cofi.posterior(ratings, 3, samples=64, sample_weight=np.r_[np.ones(len(values)), 0])
    assert_close((model.predict(*pairs) - 1e4) / 1000, fitted().predict(*pairs), 0.01)
    assert_close(model.predict_std(*pairs) / 1000, fitted().predict_std(*pairs), 0.02)
    assert model.predict_std(0, 999) == model.predict_std(0, -1)


def test_the_compiled_sweeps_of_a_long_table_draw_the_same(long_table):
    ratings, pairs = Ratings.from_triples(*simulated()[0]), simulated()[1][:2]
    assert_close(cofi.posterior(ratings, 3, samples=64).predict(*pairs), fitted().predict(*pairs), 0.01)


def test_weak_factors_survive_beside_a_strong_one():
    rng = np.random.default_rng(0)
    table = rng.normal(size=(80, 3)) * [1, 0.01, 0.01] @ rng.normal(size=(3, 60))
    seen = rng.random(table.shape) < 0.6
    ratings = Ratings.from_matrix(table + 0.01 * rng.normal(size=table.shape), seen, rows="users")
    assert np.std(cofi.posterior(ratings, 3).predict(*np.nonzero(~seen)) - table[~seen]) < 0.006


def test_fold_in_follows_new_params():
    model, new = fitted(), Ratings.from_triples([-1, -1], [0, 1], [5, 1])
    x, theta, offsets = jax.device_get(model.params)
    turned = model.with_params((-2 * x, -theta / 2, offsets))
    assert_close(*(each.fold_in(new).predict(-1, range(9)) for each in (turned, model)), 1e-4)


def test_a_chain_that_has_not_mixed_says_so():
    with pytest.warns(jaxml.ConvergenceWarning, match="R-hat.*Raise samples"):
        model = cofi.posterior(Ratings.from_triples(*simulated(0.001, 3000)[0]), 2, samples=8)
    assert model.info.status == jaxml.Status.NOT_MIXED and not model.info.converged and model.info.r_hat > 1.1


def test_memory_stops_growing_at_32_samples():
    model = cofi.posterior(Ratings.from_triples(*simulated()[0]), 3, samples=32)
    assert list(map(np.shape, jax.tree.leaves(model))) == list(map(np.shape, jax.tree.leaves(fitted())))


@pytest.mark.parametrize("triples", [([0], [0], [4.0]), ([0, 0, 1], [0, 1, 1], [2.0] * 3)])
def test_ratings_that_are_all_equal(triples):
    # The R-hat of a single pair is noisy: with 200 samples, about one chain in 13 is above 1.1 and warns.
    model = cofi.posterior(Ratings.from_triples(*triples), 3, samples=2000)
    assert model.predict([0, 9], [0, 9]).tolist() == pytest.approx([triples[2][0]] * 2)


def test_refusals():
    ratings = Ratings.from_triples([0, 0, 1], [0, 1, 1], [1.0, 2.0, 3.0])
    for samples in 3, 10**10:
        with pytest.raises(ValueError, match="samples"):
            cofi.posterior(ratings, 1, samples=samples)
    with pytest.raises(ValueError, match="Rank"):
        cofi.posterior(ratings, 10**9)
    with pytest.raises(TypeError, match="no gradient"):
        jax.grad(lambda w: cofi.posterior(ratings, 1, sample_weight=w).predict(1, 0))(np.ones(3))


def test_cross_validation():
    ratings = Ratings.from_triples(*simulated()[0])
    result = selection.cross_validate(cofi.posterior, ratings, grid={"rank": [1, 2]}, folds=2, samples=64)
    assert result.best == {"rank": 2} and result.converged.all()


def test_movielens():
    data = datasets.movielens()
    model = cofi.posterior(Ratings.from_triples(data["users"], data["items"], data["values"]), 16)
    test = data["test_users"], data["test_items"], data["test_values"]
    assert jaxml.metrics.rmse(test[2], model.predict(*test[:2])) <= 0.832
    assert 0.87 <= coverage(model, *test) <= 0.93
