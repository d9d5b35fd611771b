"""`optimizer=` with minibatches, and with gradients through its steps."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO

import jaxml
from jaxml import kmeans, linear, logistic, svm
from jaxml._core.rows import sampling
from tests.cases import CASES, M
from tests.support import assert_close, classification

DESCENDING = pytest.mark.parametrize(
    "case", [case for case in CASES if case.takes("optimizer") and not case.variant], ids=lambda case: case.name
)
ADAM, SGD = optax.adam(optax.exponential_decay(0.05, 400, 0.5)), optax.sgd(0.1)
X, Y = classification(M, 5)


@DESCENDING
def test_minibatch_adam_reaches_the_optimum_of_the_full_fit(case):
    w = np.arange(M) % 3 + 1
    full, model = case.fit(w=w), case.fit(w=w, optimizer=ADAM, batch_size=16, max_steps=4000, tol=0)
    assert model.info.steps == 4000
    assert_close(model.info.cost, case.call("cost", model.params, w), 1e-5)
    assert_close(model.info.cost, full.info.cost, 2e-3)
    assert_close(case.result(model), case.result(full), 5e-2)


@pytest.mark.parametrize("count", [1, 2, 7, 64, 1001])
def test_each_epoch_sees_every_row_once_in_an_order_of_its_own(count):
    epochs, places = np.divmod(np.arange(3 * count, dtype=np.uint32), np.uint32(count))
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        orders = np.reshape(sampling.shuffled(np.uint32([0, 1]), epochs, places, jnp.uint32(count)), (3, count))
    assert (np.sort(orders) == np.arange(count)).all()
    if count > 1000:
        assert np.abs(np.corrcoef(np.vstack([orders, places[:count], np.roll(orders, 1)[0]])) - np.eye(5)).max() < 0.12


def test_the_same_batches_come_from_rows_in_any_form(small_pages):
    holed = X * (np.random.default_rng(0).random(X.shape) < [1, 0.6, 0.2, 0.2, 0.1])

    def fit(X, key=0, batch_size=7):
        return logistic.fit(X, Y, optimizer=SGD, batch_size=batch_size, key=key, max_steps=30, tol=0).params

    expected = fit(holed)
    for other in fit(scipy.sparse.csr_array(holed)), fit(jaxml.stream(holed)), fit(jaxml.shard(holed)):
        assert_close(other, expected, 1e-5)
    assert_close(jax.jit(fit)(BCOO.fromdense(holed)), expected, 1e-5)
    each = jax.vmap(lambda key: fit(holed, key))(np.arange(2)).coef
    assert_close(each[0], expected.coef, 1e-5)
    assert np.abs(each[1] - each[0]).max() > 1e-3
    assert_close(fit(holed, batch_size=10**6), fit(holed, batch_size=None), 1e-5)


def test_a_minibatch_fit_says_truthfully_how_it_ended():
    model = logistic.fit(X, Y, optimizer=ADAM, batch_size=16, max_steps=9000, tol=0.01, history=True)
    assert model.info.converged and model.info.steps < 9000 and model.info.history[-1] == model.info.cost
    assert model.info.cost <= logistic.fit(X, Y).info.cost * (1 + 0.01**2)
    with pytest.warns(jaxml.ConvergenceWarning, match="max_steps"):
        logistic.fit(X, Y, optimizer=ADAM, batch_size=16, max_steps=5, history=True)
    with pytest.warns(jaxml.ConvergenceWarning, match="Lower the learning rate"):
        model = linear.fit(100 * X, Y, optimizer=SGD, batch_size=16)
    assert np.isfinite(model.coef).all() and np.isfinite(model.info.cost)


@pytest.mark.parametrize(("m", "n", "k", "spread"), [(20_000, 8, 10, 4), (3000, 3, 20, 0)])
def test_minibatch_kmeans_comes_close_to_lloyd_from_the_same_starts(m, n, k, spread):
    rng = np.random.default_rng(0)
    X = np.float32(spread * rng.standard_normal((k, n))[np.arange(m) * k // m] + rng.standard_normal((m, n)))
    model = kmeans.fit(X, k, batch_size=256)
    assert_close(model.info.cost, kmeans.cost(model.centroids, X), 1e-5)
    assert model.info.cost <= 1.02 * kmeans.fit(X, k, refine=False).info.cost


@pytest.mark.parametrize(
    "case",
    [
        c
        for c in CASES
        if c.name in ("logistic", "softmax", "linear", "svm-linear", "cofi", "kmeans-euclidean", "quantize")
    ],
    ids=lambda case: case.name,
)
def test_unrolled_steps_and_their_gradients_are_those_of_a_loop_by_hand(case):
    init = jax.tree.map(lambda a: 0.7 * a + 0.01, case.fit().params)

    def summed(params):
        return sum(jnp.sum(jnp.sin(leaf)) for leaf in jax.tree.leaves(params))

    def unrolled(init, rate, X, value):
        options = {"optimizer": optax.sgd(rate, 0.5), "init": init, "max_steps": 3, "tol": 0, "unroll": True}
        model = case.fit(X, value=value, **options)
        return summed(model.params) + model.info.cost

    def by_hand(params, rate, X, value):
        def cost(params):
            return dataclasses.replace(case, X=X).call("cost", params, value=value)

        state = (optimizer := optax.sgd(rate, 0.5)).init(params)
        for _ in range(3):
            updates, state = optimizer.update(jax.grad(cost)(params), state)
            params = optax.apply_updates(params, updates)
        return summed(params) + cost(params)

    found, expected = (
        jax.jit(jax.value_and_grad(f, range(4)))(init, 0.01, case.X, case.values[0]) for f in (unrolled, by_hand)
    )
    assert_close(found, expected, 1e-3)


@pytest.mark.parametrize(
    "case",
    [c for c in CASES if c.name in ("gaussian-full", "gda-diag", "mixture-spherical", "linear")],
    ids=lambda case: case.name,
)
def test_unrolled_minibatch_adam_has_the_gradients_of_finite_differences(case, x64):
    X = case.X.astype(float)
    init = jax.tree.map(lambda a: 0.9 * a, case.fit(X).params)
    point, rng = (init, np.float64(0.05), X, np.ones(M)), np.random.default_rng(0)
    direction = init, 0.1, rng.standard_normal(X.shape), rng.uniform(size=M)

    @jax.jit
    @jax.value_and_grad
    def loss(t):
        init, rate, X, w = jax.tree.map(lambda a, d: a + t * d, point, direction)
        options = {"optimizer": optax.adam(rate), "init": init, "max_steps": 4, "tol": 0, "batch_size": 25}
        return case.output(case.fit(X, w=w, unroll=True, **options), point[2])[:9].std()

    assert loss(0.0)[1] == pytest.approx(float(loss(1e-6)[0] - loss(-1e-6)[0]) / 2e-6, rel=1e-4)


def test_unrolling_changes_no_value():
    options = {"optimizer": SGD, "max_steps": 9, "tol": 0, "history": True, "fit_intercept": False}
    for batch_size in None, 8:
        rolled, unrolled = (linear.fit(X, Y, l2=3.0, batch_size=batch_size, unroll=u, **options) for u in (False, True))
        assert_close((unrolled.params, unrolled.noise_variance), (rolled.params, rolled.noise_variance), 1e-5)
        assert_close(unrolled.info.history[-1], rolled.info.history[-1], 1e-5)


def test_optimizers_that_are_objects_or_ask_for_the_cost():
    best = float(logistic.fit(X, Y).info.cost)
    for optimizer in (
        optax.MultiSteps(optax.adam(0.05), 2),
        optax.contrib.sophia(optax.exponential_decay(0.05, 100, 0.5)),
    ):
        assert logistic.fit(X, Y, optimizer=optimizer, tol=0).info.cost == pytest.approx(best, rel=1e-3)


def test_bad_combinations_name_the_cure():
    faults = [
        (lambda: logistic.fit(X, Y, batch_size=8), "batch_size needs an optimizer"),
        (lambda: kmeans.fit(X, 2, unroll=True, tol=0), "unroll=True needs an optimizer"),
        (lambda: logistic.fit(X, Y, optimizer=SGD, unroll=True), "Pass tol=0"),
        (lambda: logistic.fit(X, Y, optimizer=SGD, batch_size=0), "batch_size must be at least 1"),
        (lambda: svm.fit(X, Y, kernel="rbf", batch_size=8), "kernel='linear' alone"),
        (lambda: logistic.fit(X, Y, optimizer=optax.lookahead(SGD, 2, 0.5)), "lookahead.*inner optimizer"),
        (lambda: jax.grad(lambda a: logistic.fit(X, Y, optimizer=optax.sgd(a)).coef[0])(0.1), "unroll=True"),
    ]
    for call, message in faults:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


def test_a_schedule_may_read_a_variable_that_changes_between_fits():
    rate = 0.1
    optimizer = optax.sgd(lambda step: rate)
    logistic.fit(X, Y, optimizer=optimizer, tol=0, max_steps=5)
    rate = 0.5
    found, expected = (logistic.fit(X, Y, optimizer=each, tol=0, max_steps=5) for each in (optimizer, optax.sgd(0.5)))
    assert_close(found.params, expected.params, 1e-6)


class Halving:
    def init(self, params):
        return ()

    def update(self, grads, state, params=None):
        return jax.tree.map(lambda g: -g / 2, grads), state


@pytest.mark.parametrize(
    "optimizer", [Halving(), optax.GradientTransformationExtraArgs(Halving().init, Halving().update)]
)
def test_an_update_need_not_take_further_keywords(optimizer):
    found, expected = (logistic.fit(X, Y, optimizer=each, tol=0, max_steps=5) for each in (optimizer, optax.sgd(0.5)))
    assert_close(found.params, expected.params, 1e-6)
