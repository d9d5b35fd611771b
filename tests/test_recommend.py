import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import ndcg_score

from benchmarks import datasets
from jaxml import cofi, metrics
from jaxml.cofi import Ratings
from tests.support import assert_close

rng = np.random.default_rng(0)
Y, R = rng.integers(1, 6, (40, 700)).astype(float), rng.random((40, 700)) < rng.uniform(0.01, 0.4, (40, 1))
R[5], R[6], R[6, :3] = True, True, False
USERS, ITEMS = np.array([f"u{i:02}" for i in range(40)]), 2**40 + 3 * np.arange(700)
WHO, WHAT = rng.permutation(np.argwhere(R)).T


def fit(implicit=False, l2=3.0, **options):
    ratings = Ratings.from_triples(USERS[WHO], ITEMS[WHAT], Y[WHO, WHAT])
    return cofi.fit(ratings, 3, l2=l2, implicit=implicit, max_steps=8, tol=0, **options)


@pytest.mark.parametrize(("implicit", "n", "exclude"), [(False, 5, True), (True, 5, False), (True, 702, True)])
def test_recommendations_are_the_highest_predictions(implicit, n, exclude):
    model = fit(implicit)
    table = np.pad(
        np.where(R & exclude, -np.inf, model.predict(USERS[:, None], ITEMS)), (0, 2), constant_values=-np.inf
    )
    expected = -np.sort(-table[:40])[:, :n]
    ids, scores = model.recommend(pd.Series(USERS), n, exclude_rated=exclude)
    np.testing.assert_allclose(scores, expected, atol=1e-5)
    np.testing.assert_array_equal(ids == -1, np.isinf(expected))
    places = np.where(ids < 0, -1, np.searchsorted(ITEMS, ids))
    np.testing.assert_allclose(np.take_along_axis(table[:40], places, 1), expected, atol=1e-5)
    if exclude:
        assert np.isfinite(scores[5:7]).sum(axis=1).tolist() == [0, 3]


def test_an_unknown_user_gets_the_baseline():
    model = fit()
    ids, scores = model.recommend("new", 5)
    assert ids.tolist() == ITEMS[np.argsort(-model.offsets.items)[:5]].tolist()
    assert_close(scores, model.predict("new", ids), 1e-6)
    model = fit(implicit=True)
    ids, scores = model.recommend("new", 5)
    assert ids.tolist() == ITEMS[np.argsort(-model.item_factors @ model.user_factors.mean(axis=0))[:5]].tolist()
    assert not scores.any()
    with pytest.raises(TypeError, match="users is of the wrong type"):
        model.recommend([196], 5)


def test_a_rating_of_weight_0_is_not_left_out():
    ids, _ = fit(sample_weight=(WHO != 5) | (WHAT != 9)).recommend("u05", 5)
    assert ids.tolist() == [ITEMS[9], -1, -1, -1, -1]


def test_similar_items_have_the_highest_cosines():
    model = fit()
    x = np.asarray(model.item_factors, float)
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    cosines = (x @ x.T - 9 * np.eye(700))[:20]
    ids, scores = model.similar_items([*ITEMS[:20], 7], 4)
    assert_close(scores[:20], -np.sort(-cosines)[:, :4], 1e-5)
    assert_close(scores[:20], np.take_along_axis(cosines, np.searchsorted(ITEMS, ids[:20]), 1), 1e-5)
    assert (ids[20].tolist(), scores[20].tolist()) == ([-1] * 4, [-np.inf] * 4)


@pytest.mark.parametrize("implicit", [False, True])
def test_fold_in_solves_each_users_least_squares(implicit):
    model, places, values = fit(implicit), np.array([3, 50, 60, 200, 699]), np.array([5.0, 1, 4, 2, 3])
    given = ["a longer id"] * 6 + ["u05"] * 5, [*ITEMS[places], 7, *ITEMS[places]], [*values, 1, *values]
    folded = model.fold_in(Ratings.from_triples(*given))

    x = np.asarray(model.item_factors, float)
    if implicit:
        trust = np.ones(700)
        trust[places] += values
        expected = x @ np.linalg.solve(x.T * trust @ x + 3 * np.eye(3), x[places].T @ trust[places])
    else:
        A, level = np.column_stack([x, np.ones(700)]), np.asarray(model.offsets.mean + model.offsets.items, float)
        hessian = A[places].T @ A[places] + np.diag([3, 3, 3, 5 * 3 / (5 + 3)])
        expected = level + A @ np.linalg.solve(hessian, A[places].T @ (values - level[places]))
    assert folded.user_ids.tolist() == ["a longer id", *USERS]
    assert model.user_ids.tolist() == USERS.tolist()
    for user in "a longer id", "u05":
        assert_close(folded.predict(user, ITEMS), expected, 1e-4)
        assert set(ITEMS) - set(folded.recommend(user, 702)[0]) == set(ITEMS[places])
    assert_close(folded.recommend(USERS[7:], 5), model.recommend(USERS[7:], 5), 1e-6)


def test_a_batch_recommends_and_folds_in():
    batch, new = jax.vmap(lambda l2: fit(l2=l2))(np.float32([3, 30])), Ratings.from_triples(["z"], ITEMS[:1], [5])
    ids, scores = batch.fold_in(new).recommend(["u00", "z"], 5)
    expected = fit().fold_in(new).recommend(["u00", "z"], 5)
    assert (ids.shape, ids[0].tolist()) == ((2, 2, 5), expected[0].tolist())
    assert_close(scores[0], expected[1], 1e-3)


def test_split_parts_the_ratings_and_keeps_the_ids():
    def triples(ratings):
        return set(zip(*(a.tolist() for a in (ratings.users, ratings.items, ratings.values)), strict=True))

    ratings = Ratings.from_triples(USERS[WHO], ITEMS[WHAT], Y[WHO, WHAT])
    train, test = ratings.split(0.2, 1)
    assert (len(test), len(train) + len(test)) == (round(0.2 * len(ratings)), len(ratings))
    assert triples(train) | triples(test) == triples(ratings)
    assert train.item_ids.tolist() == test.item_ids.tolist() == ITEMS.tolist()
    assert triples(ratings.split(0.2, jax.random.key(1))[1]) == triples(test) != triples(ratings.split(0.2, 2)[1])
    with pytest.raises(ValueError, match="empty"):
        ratings.split(1.0)


def test_ranking_metrics():
    scores, truth = rng.random((30, 20)), rng.random((30, 20)) < rng.random((30, 1))
    truth[0], names = False, np.array(list("abcdefghijklmnopqrst"))
    relevant, ranked, some = [set(names[row]) for row in truth], np.argsort(-scores)[:, :8], truth.any(axis=1)
    assert metrics.ndcg_at_k(relevant, names[ranked], 5) == pytest.approx(ndcg_score(truth[some], scores[some], k=5))
    found = np.take_along_axis(truth, ranked[:, :5], 1).sum(axis=1)[some] / truth[some].sum(axis=1)
    assert metrics.recall_at_k(pd.Series(relevant), names[ranked], 5) == pytest.approx(found.mean())
    assert metrics.recall_at_k([[1, 2], [3]], [[1, 1], []], 2, sample_weight=[3, 1]) == pytest.approx(3 / 8)
    with pytest.raises(TypeError, match="text and numbers"):
        metrics.ndcg_at_k(relevant, ranked, 5)


def test_movielens():
    data = datasets.movielens()
    ratings = Ratings.from_triples(data["users"], data["items"], data["values"])
    predictions = cofi.fit(ratings, 32, l2=12).predict(data["test_users"], data["test_items"])
    assert metrics.rmse(data["test_values"], predictions) <= 0.845

    relevant = [data["test_items"][data["test_users"] == user] for user in ratings.user_ids]
    popular = ratings.item_ids[np.argsort(-np.bincount(ratings.items))]
    unseen = [popular[~np.isin(popular, data["items"][data["users"] == user])][:10] for user in ratings.user_ids]
    ids, _ = cofi.fit(ratings, 32, implicit=True).recommend(ratings.user_ids, 10)
    assert metrics.ndcg_at_k(relevant, ids, 10) > 1.4 * metrics.ndcg_at_k(relevant, unseen, 10)
