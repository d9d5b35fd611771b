"""A model takes the same steps however it is called, and a loss costs no more than its formula."""

import ast
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxml
from jaxml import glm, linear, logistic, softmax
from jaxml._core.backend import platform
from tests.support import assert_close, classification

ROOT = Path(jaxml.__file__).parent
QUESTIONS = {"on_host", "is_on_host", "is_traced", "is_concrete", "is_staging", "Tracer"}
# The backend, the rows, and the checks of arguments and of results.
MAY_ASK = "_core/backend/*", "_core/rows/*", "_core/inputs/*", "*/_inputs.py", "cofi/_ratings.py"
MAY_ASK += "_core/evaluation.py", "_core/info.py", "_core/model.py"


def names_in(file):
    nodes = ast.walk(ast.parse(file.read_text(encoding="utf-8")))
    return {getattr(node, field, None) for node in nodes for field in ("id", "attr", "name", "arg", "module")}


def test_no_model_or_solver_asks_where_it_runs():
    files = [file for file in ROOT.rglob("*.py") if not any(map(file.match, MAY_ASK))]
    assert len(files) > 150 and [file for file in files if names_in(file) & QUESTIONS] == []


def test_only_a_stream_starts_a_thread():
    """It reads the next page from disk."""
    starters = {"threadpoolctl", "ThreadPoolExecutor", "Thread", "multiprocessing"}
    assert [file.name for file in ROOT.rglob("*.py") if names_in(file) & starters] == ["stream.py"]


FITS = {
    "exact Newton": ((300, 8), lambda X, y: logistic.fit(X, y % 2, history=True)),
    "L-BFGS": ((500, 30), lambda X, y: softmax.fit(X, y, classes=6, history=True)),
    "from a sample": ((70_000, 40), lambda X, y: logistic.fit(X, y % 2, history=True)),
    "in the row space": ((40, 300), lambda X, y: logistic.fit(X, y % 2, history=True)),
    "working set": ((200, 900), lambda X, y: linear.fit(X, y, l1=8.0, history=True)),
    "poisson": ((300, 8), lambda X, y: glm.fit(X, y, family="poisson", history=True)),
}


@pytest.mark.parametrize(("shape", "fit"), FITS.values(), ids=FITS)
def test_plain_and_traced_calls_take_the_same_steps(shape, fit):
    X, y = classification(*shape, 6)
    plain, traced = fit(X, y), jax.jit(fit)(X, y)
    assert plain.info.converged and abs(int(plain.info.steps) - int(traced.info.steps)) <= 1
    assert_close(traced.info.history, plain.info.history, 1e-3)


@pytest.mark.parametrize("block", [2**19, 3000, 1], ids=["one group", "groups", "in turn"])
@pytest.mark.parametrize("fit", [logistic.fit, linear.fit])
def test_a_lane_does_not_depend_on_the_others(fit, block, monkeypatch):
    X, y = classification(90 + block % 7, 4)
    X[:40] += 1e4
    monkeypatch.setattr(platform, "CPU", platform.CPU._replace(block=block))
    near, far = np.float32([np.arange(len(X)) >= 40, np.arange(len(X)) < 40])
    fits = jax.jit(jax.vmap(lambda w: fit(X, y, sample_weight=w)))
    alone, beside = fits(np.stack([near] * 5)), fits(np.stack([near, far, 1e6 * far, 0 * far, near]))
    for lane in 0, 4:
        assert_close(beside[lane], alone[lane], 0)
    assert_close(beside[0].params, fit(X[40:], y[40:]).params, 1e-3)


X, LABELS = classification(24, 3, 3)
LOSSES = {
    "linear": (linear, (), np.float32(LABELS), {}),
    "logistic": (logistic, (), LABELS % 2, {}),
    "softmax": (softmax, (3,), LABELS, {}),
    "poisson": (glm, (), np.float32(LABELS), {"family": "poisson"}),
}
each_loss = pytest.mark.parametrize(("module", "classes", "y", "options"), LOSSES.values(), ids=LOSSES)
traced_or_not = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])


def some_params(classes):
    rng = np.random.default_rng(0)
    return linear.Params(np.float32(rng.normal(size=(3, *classes))), np.float32(rng.normal(size=classes)))


@traced_or_not
@each_loss
def test_a_loss_takes_leading_axes(module, classes, y, options, wrap):
    params, w = some_params(classes), np.float32(np.arange(24) % 3)
    for verb in module.cost, module.grad:
        call = wrap(lambda X, y, w, verb=verb: verb(params, X, y, sample_weight=w, **options))
        assert_close(call(X.reshape(2, 4, 3, 3), y.reshape(2, 4, 3), w.reshape(2, 4, 3)), call(X, y, w), 1e-6)


@traced_or_not
@each_loss
def test_a_batch_with_no_weight_has_no_cost_and_no_gradient(module, classes, y, options, wrap):
    def both(params, w):
        keywords = {"sample_weight": w, "l2": 1.0} | options
        cost = jax.value_and_grad(lambda params: module.cost(params, X, y, **keywords))(params)
        return cost, module.grad(params, X, y, **keywords)

    assert not any(np.any(leaf) for leaf in jax.tree.leaves(wrap(both)(some_params(classes), np.zeros(24, np.float32))))


@traced_or_not
def test_soft_labels_have_the_cross_entropy_and_its_gradient(wrap):
    params, shares = some_params(()), np.linspace(0, 1, 24, dtype=np.float32)

    def formula(params, shares):
        return jnp.mean(
            optax.sigmoid_binary_cross_entropy(jnp.sum(X * params.coef[None], 1) + params.intercept, shares)
        )

    expected = jax.value_and_grad(formula, (0, 1))(params, shares)
    found = wrap(jax.value_and_grad(lambda params, shares: logistic.cost(params, X, shares, l2=0), (0, 1)))
    assert_close(found(params, shares), expected, 1e-5)
    assert_close(logistic.grad(params, X, shares, l2=0), expected[1][0], 1e-5)
    assert logistic.log_likelihood(params, X, shares) == pytest.approx(-24 * float(expected[0]), rel=1e-5)
    with pytest.raises(ValueError, match="classes"):
        logistic.fit(X, shares)
