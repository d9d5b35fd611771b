import _thread
import gc
import signal
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxml import ConvergenceWarning, Status, logistic
from jaxml._core.backend import chunks
from jaxml._core.solve import optimizers
from tests.support import assert_close, classification, newton

X, Y = classification(100, 3)


def test_ctrl_c_stops_a_long_fit_and_the_next_one_works():
    logistic.fit(X, Y)
    stopped = threading.Event()

    def press(seconds=0.5):
        while not stopped.wait(seconds):  # Python drops an interrupt that falls in a finaliser
            _thread.interrupt_main()
            seconds = 10

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    threading.Thread(target=press).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            logistic.fit(X, Y, tol=0, max_steps=2**31 - 2)
    finally:
        stopped.set()
        signal.signal(signal.SIGINT, handler)
    assert logistic.fit(X, Y).info.converged


def test_the_bar_appears_only_when_asked_or_watched(capsys, monkeypatch):
    def drawn(**options):
        logistic.fit(X, Y, tol=0, max_steps=30, **options)
        return "30/30" in capsys.readouterr().err

    assert drawn(progress=True)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(chunks, "_QUIET_SECONDS", np.inf)
    assert not drawn()
    monkeypatch.setattr(chunks, "_QUIET_SECONDS", 0)
    assert drawn()
    assert not drawn(progress=False)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: False)
    assert not drawn()


@pytest.mark.parametrize(
    "optimizer",
    [optax.lbfgs(), optax.chain(optax.clip(1.0), optax.sgd(1.0, 0.5)), optax.inject_hyperparams(optax.sgd)(1.0)],
    ids=["line search", "chain", "injected"],
)
def test_optimizers_of_every_kind(optimizer):
    assert_close(logistic.fit(X, Y, optimizer=optimizer).coef, newton(X, Y)[0], 1e-3)


def test_the_learning_rate_and_max_steps_can_be_mapped_without_leaks(request):
    def fit(rate, steps):
        return logistic.fit(X, Y, optimizer=optax.sgd(rate), max_steps=steps, tol=0)

    gc.freeze()  # the check searches every object that the collector tracks
    request.addfinalizer(gc.unfreeze)
    with jax.checking_leaks():
        batch = jax.vmap(fit)(jnp.array([0.1, 0.5]), jnp.array([3, 8]))
        rates = jax.vmap(fit, (0, None))(jnp.array([0.1, 0.5]), 8)
    assert batch.info.steps.tolist() == [3, 8]
    assert_close((batch[0].params, rates[1].params), (fit(0.1, 3).params, batch[1].params), 1e-5)
    with pytest.raises(TypeError, match="no gradient in the settings of its optimizer"):
        jax.grad(lambda rate: fit(rate, 3).intercept)(0.1)


def test_gradients_are_those_of_the_solution_for_any_optimizer():
    slope = jax.grad(lambda l2: logistic.fit(X, Y, l2=l2, optimizer=optax.sgd(1.0)).coef[0])(2.0)
    assert slope == pytest.approx((newton(X, Y, 2.01)[0][0] - newton(X, Y, 1.99)[0][0]) / 0.02, rel=2e-3)


def test_divergence_keeps_a_finite_point_and_an_optimizer_compiles_once(compilations):
    optimizer = optax.sgd(1e4)
    for _ in range(2):
        compilations.clear()
        with pytest.warns(ConvergenceWarning, match="learning rate"):
            model = logistic.fit(X, Y, optimizer=optimizer)
    assert not compilations
    assert model.info.status is Status.DIVERGED
    assert np.isfinite(model.coef).all()
    gc.collect()
    held = len(optimizers._CACHE)
    del optimizer
    gc.collect()
    assert len(optimizers._CACHE) == held - 1
