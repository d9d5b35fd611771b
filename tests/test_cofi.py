import warnings

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO

from benchmarks import datasets
from jaxml import cofi
from jaxml._core.backend import platform
from jaxml.cofi import Ratings
from tests.support import assert_close

rng = np.random.default_rng(0)
Y, R = rng.integers(1, 6, (12, 7)).astype(float), rng.random((12, 7)) < 0.6
R[3] = False
X, THETA = rng.standard_normal((12, 3)), rng.standard_normal((7, 3))

SAME_RATINGS = {
    "mask": lambda: Ratings.from_matrix(Y, R, rows="items"),
    "users as rows": lambda: Ratings.from_matrix(Y.T, R.T.astype(int), rows="users"),
    "NaN": lambda: Ratings.from_matrix(np.where(R, Y, np.nan), rows="items"),
    "NaN and mask": lambda: Ratings.from_matrix(np.where(R, Y, np.nan), R, rows="items"),
    "SciPy": lambda: Ratings.from_matrix(scipy.sparse.csc_matrix(Y * R), rows="items"),
    "sparse mask": lambda: Ratings.from_matrix(scipy.sparse.coo_array(Y), scipy.sparse.csr_array(R), rows="items"),
    "BCOO": lambda: Ratings.from_matrix(BCOO.fromdense(Y * R, nse=84), rows="items"),
    "frame": lambda: Ratings.from_matrix(pd.DataFrame(Y).where(R).iloc[::-1, ::-1], rows="items"),
    "traced": lambda: jax.jit(lambda Y, R: Ratings.from_matrix(Y, R, rows="items"))(Y, R),
}


@pytest.mark.parametrize("form", SAME_RATINGS)
def test_cost_and_gradients_follow_the_formula(form):
    ratings, E = SAME_RATINGS[form](), (X @ THETA.T - Y) * R
    expected = np.sum(E**2) / 2 + 1.5 / 2 * (np.sum(X**2) + np.sum(THETA**2))
    assert_close(cofi.cost((X, THETA), ratings, l2=1.5), expected, 1e-6)
    assert_close(cofi.grad((X, THETA), ratings, l2=1.5), (E @ THETA + 1.5 * X, E.T @ X + 1.5 * THETA), 1e-6)


def test_a_full_matrix_gives_the_shrunken_svd():
    U, s, Vt = np.linalg.svd(Y)
    model = cofi.fit(Ratings.from_matrix(Y, rows="items"), 3, l2=2, bias=False)
    assert model.offsets is None
    assert_close(model.item_factors @ model.user_factors.T, U[:, :3] * (s[:3] - 2) @ Vt[:3], 2e-3)


def test_an_exact_factorisation_converges_without_a_penalty():
    model = cofi.fit(Ratings.from_matrix(X @ THETA.T, rows="items"), 3, l2=0, bias=False)
    assert_close(model.item_factors @ model.user_factors.T, X @ THETA.T, 1e-4)


def test_ids_are_kept_and_unknown_ones_get_the_baseline():
    items, users = np.nonzero(R)
    names, numbers = np.array(["196", "7", "é", "d", "e", "f", "g"]), 2**40 * np.arange(1, 13) + 5
    model = cofi.fit(Ratings.from_triples(pd.Series(names[users]), numbers[items], Y[R]), 2, l2=1)
    assert model.item_ids.tolist() == np.delete(numbers, 3).tolist()
    assert model.user_ids.tolist() == sorted(names)
    mean, of_users, of_items = model.offsets
    known = model.item_factors[1] @ model.user_factors[0] + mean + of_users[0] + of_items[1]
    expected = np.array([known, mean + of_users[0], mean + of_items[1], mean])
    assert_close(model.predict(["196", "196", "new", "new"], [2**41 + 5, 5, 2**41 + 5, 5]), expected, 1e-6)
    with pytest.raises(TypeError, match="users is of the wrong type"):
        model.predict(196, numbers[0])
    with pytest.raises(ValueError, match="lengths must match"):
        model.predict(names[:2], numbers[:3])


def test_a_repeated_pair():
    columns = ["ann", "bo", "ann"], [7, 7, 7], [1, 2, 5]
    with pytest.raises(ValueError, match=r"user 'ann' and item 7 .* rows 0, 2"):
        Ratings.from_triples(*columns)
    for duplicates, value in ("last", 5), ("mean", 3), ("sum", 6):
        ratings = Ratings.from_triples(*columns, duplicates=duplicates)
        assert (ratings.users.tolist(), ratings.values.tolist()) == ([1, 0], [2, value])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Ratings.from_triples([1, 2], ["a", "b"], [1, np.nan]), ValueError, "NaN.*user 2 and item 'b'"),
        (lambda: Ratings.from_triples([1, None], [1, 2], [1, 2]), ValueError, "users holds NaN.* row 1"),
        (lambda: Ratings.from_triples([1, 2], [1], [1, 2]), ValueError, "lengths"),
        (lambda: Ratings.from_triples([], [], []), ValueError, "no ratings"),
        (lambda: Ratings.from_matrix(Y), TypeError, "rows"),
        (lambda: Ratings.from_matrix(Y, R.T, rows="items"), ValueError, "R has shape"),
        (lambda: Ratings.from_matrix(Y, Y, rows="items"), ValueError, "only 0 and 1"),
        (lambda: cofi.fit(Y, 2), TypeError, "from_matrix"),
        (lambda: cofi.cost((THETA, X), SAME_RATINGS["mask"]()), ValueError, r"item_factors must have shape \[12"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_factors_have_no_gradient():
    with pytest.raises(TypeError, match="rotation"):
        jax.grad(lambda l2: cofi.fit(SAME_RATINGS["mask"](), 2, l2=l2).item_factors.sum())(1.0)


def test_the_implicit_cost_and_its_optimum():
    ratings, trust = SAME_RATINGS["mask"](), 1 + 0.5 * Y * R
    settings = {"l2": 1.5, "implicit": True, "confidence": 0.5}

    def formula(x, theta):
        E = x @ theta.T - R
        cost = np.sum(trust * E**2) / 2 + 1.5 / 2 * (np.sum(x**2) + np.sum(theta**2))
        return cost, (trust * E @ theta + 1.5 * x, (trust * E).T @ x + 1.5 * theta)

    assert_close([verb((X, THETA), ratings, **settings) for verb in (cofi.cost, cofi.grad)], formula(X, THETA), 1e-6)
    model = cofi.fit(ratings, 3, tol=1e-5, **settings)
    cost, grad = formula(*(np.asarray(a, float) for a in model.params[:2]))
    assert model.offsets is None
    assert_close(model.info.cost, cost, 1e-6)
    assert max(np.abs(g).max() for g in grad) < 1e-3
    with pytest.raises(ValueError, match=r"-1 in row 1, for user 2 .* implicit=True"):
        cofi.fit(Ratings.from_triples([1, 2], [1, 1], [1, -1]), 1, implicit=True)


def test_gradients_through_an_implicit_fit(x64):
    ratings = SAME_RATINGS["mask"]()

    @jax.jit
    def score(change):
        w = 1 + change * np.cos(np.arange(len(ratings)))
        return cofi.fit(ratings, 2, l2=1, implicit=True, confidence=1 + change, sample_weight=w, tol=1e-11).predict(
            0, 1
        )

    assert jax.grad(score)(0.0) == pytest.approx(float(score(1e-5) - score(-1e-5)) / 2e-5, rel=1e-4)


def test_memory_follows_the_ratings_however_skewed():
    users = np.arange(200_000)
    ratings = Ratings.from_triples(users, np.maximum(users, 100_000), np.ones(len(users)))
    compiled = jax.jit(lambda ratings: cofi.fit(ratings, 4).params).lower(ratings).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1000 * len(users)


@pytest.mark.filterwarnings("ignore::jaxml.ConvergenceWarning")
def test_an_offset_in_the_ratings_leaves_the_cost_as_it_is():
    Y = np.random.default_rng(0).integers(1, 6, (9, 8))
    plain, shifted = (cofi.fit(Ratings.from_matrix(Y + c, rows="users"), 2, l2=1).info.cost for c in (0, 1e5))
    assert shifted == pytest.approx(float(plain), rel=1e-4)


def test_ids_that_are_easily_confused():
    ids = np.uint64(2**60) + np.arange(3, dtype=np.uint64)
    model = cofi.fit(Ratings.from_triples(ids, [1, 1, 1], [1, 3, 5]), 1, l2=0.01)
    np.testing.assert_allclose(model.predict(ids.tolist(), 1), [1, 3, 5], atol=0.05)
    with pytest.raises(TypeError, match="tuples"):
        Ratings.from_triples(pd.Series([(1, 2), (3, 4)]), [1, 2], [1, 2])
    Y = pd.DataFrame({"a": [1, 0], "b": [0, 2]})
    with pytest.raises(ValueError, match="same order"):
        Ratings.from_matrix(Y, (Y > 0)[["b", "a"]], rows="users")


def test_unsigned_hashes_in_a_list_stay_distinct():
    for ids in [5, 2**63 + 1, 2**63 + 2], [-5, 2**63 + 1, 2**63 + 2]:
        assert Ratings.from_triples(ids, [1, 1, 1], [1, 2, 3]).user_ids.tolist() == ids


def test_a_sparse_matrix_may_not_rate_a_pair_twice():
    with pytest.raises(ValueError, match=r"more than one entry at \[0, 1\]"):
        Ratings.from_matrix(scipy.sparse.coo_array(([1.0, 5.0], ([0, 0], [1, 1]))), rows="users")


def test_huge_amounts_of_use_do_not_feign_convergence():
    model = cofi.fit(SAME_RATINGS["mask"](), 3, l2=1.5, implicit=True, confidence=300.0)
    x, theta = (np.asarray(a, float) for a in model.params[:2])
    trust, decrement = 1 + 300 * Y * R, 0
    for own, other, c, p in (x, theta, trust, R), (theta, x, trust.T, R.T):
        grad = c * (own @ other.T - p) @ other + 1.5 * own
        hessians = np.einsum("ij,ja,jb->iab", c, other, other) + 1.5 * np.eye(3)
        decrement += np.vdot(grad, np.linalg.solve(hessians, grad[..., None]))
    assert np.sqrt(decrement / model.info.cost) <= 1e-3


@pytest.mark.parametrize("form", ["dense", "stored"])
def test_a_count_of_zero_is_the_same_as_no_entry(form):
    counts = np.random.default_rng(0).poisson(0.7, (30, 20)).astype(float)
    stored = scipy.sparse.csr_array(counts + 1)
    stored.data -= 1
    given = stored if form == "stored" else counts
    models = [
        cofi.fit(cofi.Ratings.from_matrix(Y, rows="users"), 3, l2=1.0, implicit=True)
        for Y in (given, scipy.sparse.csr_array(counts))
    ]
    found, expected = ((model.info.cost, model.recommend(np.arange(30), 2)) for model in models)
    assert_close(found, expected, 1e-4)


def test_a_penalty_that_leaves_no_factors_is_named():
    ratings = cofi.Ratings.from_triples(["a", "a", "b", "b", "c"], [1, 2, 1, 3, 2], [4, 2, 5, 4, 1])
    with pytest.warns(UserWarning, match="l2=10.*every factor is about 0. Lower l2"):
        cofi.fit(ratings, 2)
    with warnings.catch_warnings(action="error"):
        assert np.abs(cofi.fit(ratings, 2, l2=0.5, bias=False).item_factors).max() > 0.1


def test_the_order_of_a_large_tables_chunks_changes_no_fit(monkeypatch, long_table):
    ratings = cofi.Ratings.from_triples(*datasets.plays(300, 90, 4000).values())
    expected = cofi.fit(ratings, 4, implicit=True, max_steps=3, tol=0)
    monkeypatch.setattr(platform, "CPU", platform.CPU._replace(many_ratings=0))
    assert_close(cofi.fit(ratings, 4, implicit=True, max_steps=3, tol=0).params, expected.params, 1e-4)


@pytest.mark.parametrize("implicit", [False, True])
def test_compiled_sweeps_agree_with_those_in_numpy(request, implicit):
    ratings = cofi.Ratings.from_triples(*datasets.plays(300, 90, 4000).values())
    expected = cofi.fit(ratings, 4, implicit=implicit, max_steps=3, tol=0)
    request.getfixturevalue("long_table")
    assert_close(cofi.fit(ratings, 4, implicit=implicit, max_steps=3, tol=0).params, expected.params, 1e-4)
