"""Rows on several devices of one process."""

import dataclasses
import functools

import jax
import numpy as np
import pandas as pd
import pytest

import jaxml
from jaxml import cofi, features, gaussian, gda, kmeans, linear, logistic, naive_bayes, pca, quantize, svm
from tests.cases import CASES, M
from tests.devices import exchanges, on_four_devices
from tests.support import assert_close, classification

NAMED = {case.name: case for case in CASES}
COPIES = 3000


@on_four_devices
def fit_of_copies(name):
    """Many light copies of the rows, and three of no weight, so that the count does not divide by four."""
    case, rows = NAMED[name], np.arange(COPIES * M + 3) % M
    X, w = case.X[rows], np.full(len(rows), 1 / COPIES)
    X[-3:], w[-3:] = np.nan, 0
    if name == "cofi":
        (ratings,) = case.data(np.nan_to_num(X), case.y[rows])
        given = jaxml.shard(ratings, w)
        compiled = (
            jax.jit(lambda r, w: cofi.fit(r, 2, l2=1.0, tol=1e-5, sample_weight=w).params).lower(*given).compile()
        )
        return jax.device_get(compiled(*given)), exchanges(compiled)
    given = jaxml.shard(X, case.y[rows], w)
    compiled = jax.jit(case.fit).lower(*given).compile()
    return jax.device_get(compiled(*given)), exchanges(compiled)


@pytest.mark.parametrize(
    "case",
    [
        c
        for c in CASES
        if c.in_parts and (not c.variant or c.name in ("gda-full", "lasso", "glm-quantile")) and c.name != "logistic"
    ],
    ids=lambda case: case.name,
)
def test_the_fit_is_the_same_and_no_rows_cross_between_devices(case):
    model, crossing = fit_of_copies(case.name)
    if case.name == "cofi":
        assert_close(case.output(dataclasses.replace(case.fit(), params=model), None), case.result(case.fit())[0], 1e-3)
    else:
        assert model.info.converged
        assert_close(case.result(model), case.result(case.fit()), 1e-3)
        assert {kind for kind, _ in crossing} == {"all-reduce"}
    assert max(size for _, size in crossing) < 500


@on_four_devices
def test_starts_are_drawn_as_in_one_memory():
    X = classification(9001, 3)[0] + 4 * np.eye(3, dtype=np.float32)[np.arange(9001) % 3]
    options = {"refine": False, "max_steps": 0, "tol": 0, "key": 3}
    assert_close(kmeans.fit(jaxml.shard(X), 5, **options).centroids, kmeans.fit(X, 5, **options).centroids, 1e-6)


@on_four_devices
@pytest.mark.parametrize("m", [1, 3, 9])
def test_any_row_count_and_any_mesh(m):
    X, mesh = classification(m, 2)[0], jax.make_mesh((2, 2), ("a", "b")) if m > 1 else None
    model = gaussian.fit(jaxml.shard(X, mesh=mesh), covariance="diag")
    assert_close(model.mean, X.mean(axis=0), 1e-6)
    assert len(model.mean.devices()) == 1
    assert_close(model.log_prob(jaxml.shard(X, mesh=mesh)), model.log_prob(X), 1e-6)


@on_four_devices
def test_frames_text_labels_and_class_weights():
    X, y = classification(41, 3, 3)
    frame, labels = pd.DataFrame(X, columns=list("abc")), pd.Series(np.array(["x", "y", "z"])[y])
    labels[5], w = None, np.arange(41) != 5
    expected = gda.fit(frame, labels, sample_weight=w, class_weight="balanced")

    def fit(X, y, w):
        return gda.fit(X, y, sample_weight=w, class_weight="balanced")

    sharded = jaxml.shard(frame, labels, w)
    for model in fit(*sharded), fit(sharded[0], labels, w), jax.jit(fit)(*sharded):
        assert (model.feature_names, model.classes.tolist()) == (("a", "b", "c"), ["x", "y", "z"])
        assert_close(model.params, expected.params, 1e-5)
    assert expected.predict(jaxml.shard(frame[["c", "a", "b"]])).tolist() == expected.predict(frame).tolist()


@on_four_devices
def test_a_chain_keeps_its_rows_sharded():
    (X, y), w = classification(41, 3), np.arange(41) % 3
    fit = jaxml.chain(features.standardize, functools.partial(pca.fit, k=2), linear.fit)
    expected, (Xs, ys, ws) = fit(X, y, sample_weight=w), jaxml.shard(X, y, w)
    for model in fit(Xs, ys, sample_weight=ws), jax.jit(fit)(Xs, ys, sample_weight=ws):
        assert_close(model.steps[-1].params, expected.steps[-1].params, 1e-4)
    assert_close(expected.predict(Xs), expected.predict(X), 1e-5)


@on_four_devices
def test_a_column_that_float32_would_round():
    X, y = classification(30, 2)
    assert gda.fit(*jaxml.shard(X, 20240101.0 + y)).classes.tolist() == [20240101, 20240102]
    assert len(cofi.Ratings.from_triples(*jaxml.shard(2.0**24 + np.arange(30), y, X[:, 0])).user_ids) == 30
    w = 10**10 * (1 + y)
    mean = jax.jit(lambda X, w: gaussian.fit(X, covariance="diag", sample_weight=w).mean)(*jaxml.shard(X, w))
    assert_close(mean, w @ X.astype(float) / w.sum(), 1e-5)


@on_four_devices
def test_under_a_mesh_that_the_user_has_set():
    X, mesh = classification(30, 2)[0], jax.make_mesh((4,), ("batch",))
    with jax.set_mesh(mesh):
        rows = jaxml.shard(X, mesh=mesh)
        for model in gaussian.fit(rows), jax.jit(gaussian.fit)(rows):
            assert_close(model.mean, X.mean(axis=0), 1e-5)
            assert model.log_prob(rows).shape == (30,)
        assert gaussian.fit(rows).log_prob(X).shape == (30,)


@on_four_devices
def test_grad_and_vmap_pass_through_shards():
    X, y = classification(M + 1, 5)
    w = np.random.default_rng(0).uniform(1, 2, (2, M + 1)).astype(np.float32)

    def slopes(spread):
        def loss(X, w):
            X, labels, w = spread(X, y, w)
            return logistic.fit(X, labels, sample_weight=w).decision_function(X).var()

        return jax.jit(jax.vmap(jax.grad(loss, (0, 1)), (None, 0)))(X, w)

    assert_close(slopes(jaxml.shard), slopes(lambda *given: given), 1e-3)


@on_four_devices
def test_bad_input_names_its_cause():
    X, y = classification(10, 2)
    holed = np.where(np.arange(10)[:, None] == 7, [0, np.nan], X)
    Xs, ys = jaxml.shard(X, y)
    faults = [
        (lambda: jaxml.shard(X, y[1:]), ValueError, "10, 9 rows"),
        (lambda: jaxml.shard(X, mesh=4), TypeError, "mesh must be"),
        (lambda: logistic.fit(*jaxml.shard(holed, y)), ValueError, "NaN.* row 7, column 1"),
        (lambda: linear.fit(*jaxml.shard(X, holed[:, 1])), ValueError, "y holds NaN.* row 7"),
        (lambda: logistic.fit(X, ys), ValueError, "y is sharded, but not as X"),
        (lambda: logistic.fit(Xs, jaxml.shard(y[1:])), ValueError, "y is sharded, but not as X"),
        (lambda: logistic.fit(Xs, ys, sample_weight=jaxml.shard(-y)), ValueError, "negative weight"),
        (lambda: naive_bayes.fit(Xs, ys, kind="multinomial"), ValueError, "negative value in row 0"),
        (lambda: kmeans.fit(Xs, 11), ValueError, "only 10 rows"),
        (lambda: gaussian.fit(jaxml.shard(X[:0])), ValueError, "no rows"),
        (lambda: svm.fit(Xs, ys, kernel="rbf"), TypeError, "Sharded.*plain array"),
        (lambda: quantize.fit(Xs, 2), TypeError, "Sharded.*plain array"),
    ]
    for call, error, message in faults:
        with pytest.raises(error, match=message):
            call()
