import functools
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.metrics import ndcg_score

import jaxml
from benchmarks import datasets
from jaxml import cofi, metrics, selection
from jaxml.cofi import Ratings
from tests import saved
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


def test_many_users_are_folded_in_as_one_is_and_under_jit():
    new = Ratings.from_triples(WHO, ITEMS[WHAT], Y[WHO, WHAT])
    model = cofi.fit(new, 3, l2=3.0, max_steps=8, tol=0)
    one = model.fold_in(Ratings.from_triples(WHO[WHO == 5], ITEMS[WHAT[WHO == 5]], Y[5, WHAT[WHO == 5]]))
    assert_close(model.fold_in(new).user_factors[5], one.user_factors[5], 1e-5)
    assert_close(jax.jit(cofi.CoFi.fold_in)(one, new).params, model.fold_in(new).params, 1e-4)


@pytest.mark.parametrize("implicit", [False, True])
def test_serving_new_users_compiles_nothing_and_replaced_ones_take_no_room(implicit, compilations):
    model, sizes = fit(implicit), []
    for turn, count in enumerate([1, 7, 690, 64, 65] * 6):
        user, rated = f"new{turn % 3}", rng.choice(ITEMS, count, replace=False)
        model = model.fold_in(Ratings.from_triples([user] * count, rated, np.ones(count)))
        assert set(ITEMS) - set(model.recommend(user, 700, min_count=1)[0]) == set(rated)
        sizes.append(sum(leaf.size for leaf in jax.tree.leaves(model)))
    assert max(sizes[15:]) <= max(sizes[:15]) + 690
    assert_close(model.recommend(USERS, 3), fit(implicit).recommend(USERS, 3), 1e-6)
    assert not compilations


def allowed(among=None, exclude=(), min_count=0):
    return np.isin(ITEMS, ITEMS if among is None else among) & ~np.isin(ITEMS, exclude) & (R.sum(axis=0) >= min_count)


@pytest.mark.parametrize("count", [3, 40])
@pytest.mark.parametrize("is_shared", [True, False])
def test_filters(count, is_shared):
    def drawn():
        return {
            "among": [*rng.choice(ITEMS, rng.integers(300)), 7],
            "exclude": rng.choice(ITEMS, rng.integers(300)),
            "min_count": rng.integers(12),
        }

    model, filters = fit(), [drawn()] * count if is_shared else [drawn() for _ in range(count)]
    given = filters[0] if is_shared else {name: [each[name] for each in filters] for name in filters[0]}
    kept, x = np.array([allowed(**each) for each in filters]), np.asarray(model.item_factors, float)
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    for method, queries, table, left_out in (
        (model.recommend, USERS[:count], model.predict(USERS[:count, None], ITEMS), R[:count]),
        (model.similar_items, ITEMS[:count], x[:count] @ x.T, np.eye(count, 700, dtype=bool)),
    ):
        table = np.where(kept & ~left_out, table, -np.inf)
        ids, scores = method(queries, 9, **given)
        np.testing.assert_allclose(scores, -np.sort(-table)[:, :9], atol=1e-5)
        found = np.take_along_axis(table, np.searchsorted(ITEMS, ids), 1)
        np.testing.assert_allclose(np.where(ids < 0, -np.inf, found), scores, atol=1e-5)


def test_filters_in_any_container():
    model, some, users = fit(), ITEMS[100:104], USERS[:2]
    ids = functools.partial(model.recommend, users, 5, False)
    expected = ids(among=some)[0].tolist()
    lists = [some.tolist()] * 2
    shared = set(some), pd.Series(some), pd.Index(some), pl.Series(some), iter(some), [*some, None], expected[0]
    for among in *shared, lists, np.array(lists), pd.Series(lists), pl.Series(lists), list(map(set, lists)):
        assert ids(among=among)[0].tolist() == expected
    assert ids(among=some[0])[0][:, :2].tolist() == [[some[0], -1]] * 2
    assert ids(among=[[], some])[0].tolist() == [[-1] * 5, expected[1]]
    assert np.isinf(ids(among=[])[1]).all() and np.isinf(ids(min_count=10**12)[1]).all()
    assert ids(exclude=[])[0].tolist() == ids()[0].tolist()
    first = ids()[0]
    for exclude in [None, first[1]], pd.Series([np.nan, first[1]]), pl.Series([None, first[1].tolist()]):
        assert np.isin(ids(exclude=exclude)[0], first).sum(axis=1)[0] == 5
        assert not set(ids(exclude=exclude)[0][1]) & set(first[1])
    assert model.recommend([users], 5, False, among=[lists])[0].tolist() == [expected]
    assert model.recommend(users[:0], 5, among=np.zeros((0, 3), int), min_count=[])[0].shape == (0, 5)
    for error, message, given in (
        (TypeError, "not booleans", {"among": np.isin(ITEMS, some)}),
        (ValueError, "missing value", {"among": [some, None]}),
        (ValueError, "another order", {"among": pd.Series(lists, users[::-1])}),
        (TypeError, "among is of the wrong type", {"among": ["7"]}),
        (TypeError, "exclude is of the wrong type", {"exclude": [[7], ["7"]]}),
        (TypeError, "mapping", {"exclude": {"u00": [7]}}),
        (ValueError, "3 lists for 2", {"among": [[7]] * 3}),
        (ValueError, "3 numbers for 2", {"min_count": [1] * 3}),
        (ValueError, "at least 0", {"min_count": -1}),
        (TypeError, "whole number", {"min_count": 0.5}),
    ):
        with pytest.raises(error, match=message):
            ids(**given)


def test_filters_and_clip_under_jit():
    model = cofi.fit(Ratings.from_triples(WHO, WHAT, Y[WHO, WHAT]), 3, l2=0.1, max_steps=8, tol=0)
    model = model.fold_in(Ratings.from_triples([99, 99], [0, 1], [5, 1]))

    def served(model, users, among, exclude, min_count):
        ranked = model.recommend(users, 4, among=among, exclude=exclude, min_count=min_count)
        return ranked, model.predict(users[:, None], np.arange(700), clip=True)

    given = np.array([0, 99]), np.arange(-5, 40), np.array([[2, 3], [4, 900]]), np.array([0, 9])
    assert_close(jax.jit(served)(model, *given), served(model, *given), 1e-5)
    unclipped = model.predict(given[0][:, None], np.arange(700))
    assert unclipped.max() > 5
    np.testing.assert_array_equal(served(model, *given)[1], np.clip(unclipped, 1, 5))


def test_a_model_of_format_version_1_has_counts_but_no_range():
    model = jaxml.load(Path(__file__).parent / "saved" / "v1" / "cofi.safetensors")
    ids, counts = np.unique(saved.ITEMS, return_counts=True)
    assert set(model.recommend("new", 7, min_count=4)[0]) == {*ids[counts >= 4], -1}
    with pytest.raises(ValueError, match="Fit again"):
        model.predict("u", ids, clip=True)


def test_cross_validation_by_ranking():
    counts, test = Y[WHO, WHAT] - 1, np.arange(len(WHO)) % 3 == 0  # a count of 0 is no entry
    ratings, options = Ratings.from_triples(WHO, WHAT, counts), {"implicit": True, "max_steps": 4, "tol": 0}
    search = functools.partial(selection.cross_validate, cofi.fit, ratings, folds=[(~test, test)], rank=3, **options)
    scores = np.array(cofi.fit(ratings, 3, sample_weight=~test, **options).predict(np.arange(40)[:, None], range(700)))
    scores[WHO[~test & (counts > 0)], WHAT[~test & (counts > 0)]] = -99
    truth = np.zeros(R.shape, bool)
    truth[WHO[test], WHAT[test]] = counts[test] > 0
    truth, scores = truth[truth.any(axis=1)], scores[truth.any(axis=1)]
    recall = np.take_along_axis(truth, np.argsort(-scores)[:, :10], 1).sum(axis=1) / truth.sum(axis=1)
    assert (search().metric, search().scores[0]) == ("ndcg_at_k", pytest.approx(ndcg_score(truth, scores, k=10)))
    assert search(metric=metrics.recall_at_k).scores[0] == pytest.approx(recall.mean())
    with pytest.warns(UserWarning, match="rmse.*implicit.*ndcg_at_k"):
        search(metric="rmse")
    with pytest.raises(ValueError, match="does not suit"):
        selection.cross_validate(jaxml.linear.fit, Y, Y[:, 0], metric="ndcg_at_k")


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
