"""Every model's `cost` and `grad`, as a training loop calls them."""

import dataclasses

import jax
import numpy as np
import pytest

from jaxml import cofi
from tests.cases import CASES, M
from tests.support import assert_close

WITH_A_LOSS = [case for case in CASES if hasattr(case.module, "grad")]
each_case = pytest.mark.parametrize("case", WITH_A_LOSS, ids=lambda case: case.name)


def both_verbs(case, params, w):
    return case.call("cost", params, w), case.call("grad", params, w)


def away_from_the_optimum(case):
    return case.fit(w=np.arange(M) < M // 2).params


@pytest.mark.parametrize("case", [case for case in WITH_A_LOSS if case.module is not cofi], ids=lambda case: case.name)
def test_leading_axes_are_rows(case):
    params, w = away_from_the_optimum(case), np.float32(np.arange(M) % 4)
    shape = (3, 20) if case.table else (3, 20, 1)
    batches = dataclasses.replace(case, X=case.X.reshape(3, 20, -1), y=case.y.reshape(3, 20))
    assert_close(both_verbs(batches, params, w.reshape(shape)), both_verbs(case, params, w), 1e-5)


@each_case
def test_a_batch_with_no_weight_gives_zero_and_a_traced_mask_what_a_concrete_one_does(case):
    params, mask = away_from_the_optimum(case), np.float32(np.arange(M) % 5 > 0)

    @jax.jit
    def traced(params, w):
        return jax.value_and_grad(lambda params: case.call("cost", params, w))(params)

    for found in traced(params, 0 * mask), both_verbs(case, params, 0 * mask):
        assert not any(np.any(leaf) for leaf in jax.tree.leaves(found))
    assert_close(traced(params, mask)[0], case.call("cost", params, mask), 1e-5)


@pytest.fixture(scope="module")
def rated():
    rng = np.random.default_rng(0)
    users, items = np.argwhere(np.ones((9, 8)))[rng.permutation(72)[:M]].T
    values = rng.integers(1, 6, M).astype(np.float32)
    ratings = cofi.Ratings.from_triples([f"u{user}" for user in users], 10 * items, values)
    return ratings, cofi.Params(*(rng.standard_normal((count, 2), np.float32) for count in (8, 9)))


@pytest.mark.parametrize("index", [slice(5, 40, 3), [7, -1, 0], np.arange(M) % 3 == 0], ids=["slice", "places", "mask"])
def test_indexed_ratings_keep_their_ids(rated, index):
    ratings, params = rated
    users, items, values = (np.asarray(a)[index] for a in (ratings.users, ratings.items, ratings.values))
    some = ratings[index]
    assert (some.user_ids.tolist(), some.item_ids.tolist()) == (ratings.user_ids.tolist(), ratings.item_ids.tolist())
    errors = np.sum(np.float64(params.user_factors[users]) * params.item_factors[items], axis=1) - values
    assert_close(cofi.cost(params, some), np.sum(errors**2) / 2, 1e-5)


def test_traced_minibatches_of_ratings_add_up_to_the_whole(rated):
    ratings, params = rated
    batches = np.random.default_rng(1).permutation(M).reshape(4, -1)
    each = jax.jit(jax.vmap(lambda index: jax.value_and_grad(cofi.cost)(params, ratings[index])))(batches)
    whole = cofi.cost(params, ratings), cofi.grad(params, ratings)
    assert_close(jax.tree.map(lambda a: a.sum(axis=0), each), whole, 1e-5)
    assert np.isnan(jax.jit(lambda index: cofi.cost(params, ratings[index]))(np.array([0, M])))


def test_an_index_that_picks_no_ratings_is_refused_by_name(rated):
    ratings, _ = rated
    with pytest.raises(IndexError, match="out of range for 60 ratings"):
        ratings[[M]]
    with pytest.raises(TypeError, match="a slice, places or a mask"):
        ratings["u1"]
    with pytest.raises(TypeError, match="sample_weight"):
        jax.jit(lambda mask: ratings[mask].values)(np.ones(M, bool))


@pytest.mark.parametrize("case", [case for case in WITH_A_LOSS if case.table], ids=lambda case: case.name)
def test_a_row_of_no_weight_may_be_huge_beside_the_others(case):
    w = np.float32(np.arange(M) % 4 > 0)
    options = {name: value for name, value in case.options.items() if name != "init"}
    small = dataclasses.replace(case, X=case.X * np.float32(1e-6), options=options)
    spoilt = dataclasses.replace(small, X=np.where(w[:, None] > 0, small.X, np.float32(1e15)))
    expected = small.fit(w=w)
    assert_close(spoilt.fit(w=w).info.cost, expected.info.cost, 1e-3)
    assert_close(spoilt.call("cost", expected.params, w), small.call("cost", expected.params, w), 1e-4)
