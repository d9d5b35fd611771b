"""What a user waits for is mostly compiling. Counts do not depend on the machine, so they are tested."""

import functools

import jax
import numpy as np
import optax
import pytest
import scipy.sparse

import jaxml
from jaxml import linear, logistic, softmax
from tests.support import classification

FITS = {
    "logistic": (logistic.fit, 2),
    "logistic-l1": (functools.partial(logistic.fit, l1=1.0), 2),
    "softmax": (softmax.fit, 3),
    "linear": (linear.fit, 5),
    "lasso": (functools.partial(linear.fit, l1=1.0), 5),
}
each_fit = pytest.mark.parametrize(("fit", "classes"), FITS.values(), ids=FITS)


def use(model, X):
    methods = "predict", "predict_proba", "decision_function"
    return [getattr(model, name)(X) for name in methods if hasattr(model, name)]


@each_fit
def test_a_small_table_compiles_nothing(fit, classes, compilations):
    X, y = classification(700, 13, classes)
    jax.clear_caches()
    model = fit(X, y, history=True)
    use(model, X)
    use(model, jax.device_put(X[:1]))
    assert not compilations


@pytest.mark.parametrize("n", [13, 100])
@each_fit
def test_sixty_row_counts_compile_at_most_24_programs(fit, classes, n, compilations):
    X, y = classification(30_000, n, classes)
    jax.clear_caches()
    for m in np.geomspace(60, 30_000, 60).astype(int):
        use(fit(X[:m], y[:m], l2=1.0), X[:m])
    assert 0 < len(compilations) <= 24


@pytest.mark.parametrize("form", [np.asarray, jax.device_put, jaxml.stream, scipy.sparse.csr_array])
@each_fit
def test_more_rows_a_new_fold_and_new_settings_compile_nothing(fit, classes, form, compilations):
    X, y = classification(21_000, 40, classes)
    use(fit(form(X[:20_700]), y[:20_700]), form(X[:20_700]))
    compilations.clear()
    for m in 20_701, 20_707, 21_000:
        model = fit(form(X[:m]), y[:m], l2=m / 1e4, sample_weight=np.arange(m) % 5 > 0, tol=2e-4, max_steps=m)
        use(model, form(X[:m]))
    assert not compilations


def test_an_optimizer_and_a_cost_do_not_recompile_for_one_more_row(compilations):
    (X, y), optimizer = classification(310, 4), optax.sgd(1.0)
    for m in 300, 301, 310:
        compilations.clear()
        params = logistic.fit(X[:m], y[:m], optimizer=optimizer).params
        for verb in logistic.cost, logistic.grad, logistic.log_likelihood:
            verb(params, X[:m], y[:m])
        assert m == 300 or not compilations


def primitives(jaxpr):
    """Their number, with those inside loops, branches and calls."""
    values = [value for equation in jaxpr.eqns for value in jax.tree.leaves(equation.params)]
    inner = [getattr(value, "jaxpr", value) for value in values]
    return len(jaxpr.eqns) + sum(primitives(each) for each in inner if hasattr(each, "eqns"))


BUDGETS = {"logistic": 2900, "logistic-l1": 2000, "softmax": 2900, "linear": 1650, "lasso": 1800}


@pytest.mark.parametrize("name", FITS)
def test_a_traced_fit_keeps_to_its_budget_of_primitives(name):
    fit, classes = FITS[name]
    X, y = classification(700, 13, classes)
    assert primitives(jax.make_jaxpr(lambda X: fit(X, y))(X).jaxpr) <= BUDGETS[name]


def test_the_gradient_of_a_small_ridge_fit_in_its_penalty_is_a_small_program():
    X, y = classification(300, 10, 5)
    assert primitives(jax.make_jaxpr(jax.grad(lambda l2: linear.fit(X, y, l2=l2).coef[0]))(1.0).jaxpr) <= 80
