"""What a user waits for is mostly compiling. Counts do not depend on the machine, so they are tested."""

import functools
import gc

import jax
import jax.extend
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.sparse

import jaxml
from jaxml import (
    anomaly,
    cofi,
    features,
    gaussian,
    gda,
    glm,
    kmeans,
    linear,
    logistic,
    metrics,
    mixture,
    naive_bayes,
    pca,
    quantize,
    selection,
    softmax,
    svm,
)
from jaxml._core.backend import programs
from tests.cases import CASES
from tests.support import classification

pytestmark = pytest.mark.cpu

FITS = {
    "logistic": (logistic.fit, 2),
    "logistic-l1": (functools.partial(logistic.fit, l1=1.0), 2),
    "softmax": (softmax.fit, 3),
    "linear": (linear.fit, 5),
    "lasso": (functools.partial(linear.fit, l1=1.0), 5),
}
each_fit = pytest.mark.parametrize(("fit", "classes"), FITS.values(), ids=FITS)


def ratings(X, y):
    rows = np.arange(len(X))
    return cofi.Ratings.from_triples(rows // 20, rows % 20 * 10 + rows // 20 % 10, X[:, 0] + y)


# Each takes X, labels of three classes, a number of clusters or components, and the weights.
OTHERS = {
    "gaussian": lambda X, y, k, **w: gaussian.fit(X, **w),
    "poisson": lambda X, y, k, **w: glm.fit(X, y, family="poisson", offset=X[:, 0] / 9, **w),
    "tweedie": lambda X, y, k, **w: glm.fit(X, y, family=glm.tweedie(1 + k / 9), **w),
    "quantile": lambda X, y, k, **w: glm.fit(X, X[:, 0] ** 2, family=glm.quantile(k / 9), **w),
    "gda": lambda X, y, k, **w: gda.fit(X, y, **w),
    "gda-full": lambda X, y, k, **w: gda.fit(X, y, covariance="full", **w),
    "naive_bayes": lambda X, y, k, **w: naive_bayes.fit(X, y, **w),
    "kmeans": lambda X, y, k, **w: kmeans.fit(X + 9 * y[:, None], k, **w),
    "mixture": lambda X, y, k, **w: mixture.fit(X + 9 * y[:, None], k, tol=0, max_steps=3, **w),
    "pca": lambda X, y, k, **w: pca.fit(X, k, **w),
    "anomaly": lambda X, y, k, **w: anomaly.fit(X, **w),
    "robust": lambda X, y, k, **w: anomaly.fit(X, robust=True, **w),
    "svm": lambda X, y, k, **w: svm.fit(X, y > 0, **w),
    "svm-rbf": lambda X, y, k, **w: svm.fit(X + 3 * y[:, None], y > 0, kernel="rbf", **w),
    "standardize": lambda X, y, k, **w: features.standardize(X, **w),
    "encode": lambda X, y, k, **w: features.encode(X, **w),
    "quantize": lambda X, y, k, **w: quantize.fit(X[:, 0], 16, **w),
    "cofi": lambda X, y, k, **w: cofi.fit(ratings(X, y), 8, l2=0.1, tol=0, max_steps=3),
}
each_other = pytest.mark.parametrize("fit", OTHERS.values(), ids=OTHERS)
METHODS = "predict", "predict_proba", "decision_function", "transform", "log_prob", "bic", "anomaly_score", "explain"


def use(model, X):
    if isinstance(model, cofi.CoFi):
        return model.predict(np.arange(len(X)), 3), model.recommend(np.arange(len(X) // 20), 5)
    if isinstance(model, quantize.Quantizer):
        return model.decode(model.encode(X))
    return [getattr(model, name)(X) for name in METHODS if hasattr(model, name)]


@pytest.fixture
def cold(monkeypatch):
    """None of the library's programs has been compiled."""
    monkeypatch.setattr(programs, "_PROGRAMS", programs.Programs())


@each_fit
def test_a_small_table_compiles_nothing(fit, classes, cold, compilations):
    X, y = classification(700, 13, classes)
    model = fit(X, y, history=True)
    use(model, X)
    use(model, jax.device_put(X[:1]))
    assert not compilations


@each_other
def test_nor_does_it_for_any_other_model(fit, cold, compilations):
    X, y = classification(701, 13, 3)
    model = fit(X, y, 3)
    use(model, X)
    use(model, jax.device_put(X[:1]))
    assert not compilations


@pytest.mark.parametrize("shape", [(200_000, 2), (70_000, 40)])
@pytest.mark.parametrize("fit", [linear.fit, logistic.fit, glm.fit, svm.fit, gda.fit, naive_bayes.fit])
def test_nor_does_a_fit_of_a_long_one_with_one_score(fit, shape, cold, compilations):
    assert fit(*classification(*shape, 2), **{"family": "poisson"} if fit is glm.fit else {}).info.converged
    assert not compilations


def test_nor_does_a_study_of_one(cold, compilations):
    X, y = classification(703, 7)
    table = pd.DataFrame(X).assign(text=np.where(y, "a", None))
    fit = jaxml.chain(features.encode, features.standardize, functools.partial(pca.fit, k=4), logistic.fit)
    for metric in "log_loss", "roc_auc", "f1":
        selection.cross_validate(fit, table, y, grid={"l2": [0.1, 1, 10]}, metric=metric).model.predict(table[:9])
    assert kmeans.sweep(X, range(2, 5)).best > 1
    assert mixture.fit(X, 2, restarts=2, tol=0.01).sample(0, 11).shape == (11, 7)
    assert anomaly.fit(X).calibrate(X, y).with_threshold(3).predict(X).shape == (703,)
    assert len(ratings(X, y).split(0.2)[1]) > 100
    assert not compilations


@pytest.mark.parametrize("form", [np.asarray, jax.device_put])
@pytest.mark.parametrize("m", [209, 20_009])
def test_a_metric_of_concrete_values_compiles_nothing(m, form, cold, compilations):
    rng = np.random.default_rng(0)
    p, y, guess = form(rng.random(m, np.float32)), form(rng.integers(0, 2, m)), form(rng.integers(0, 2, m))
    for name in "accuracy", "precision", "recall", "f1", "confusion_matrix", "adjusted_rand":
        getattr(metrics, name)(y, guess, sample_weight=p)
    for name in "log_loss", "roc_auc", "average_precision", "rmse", "r2":
        getattr(metrics, name)(y, p)
    metrics.silhouette(rng.random((209, 2)), np.arange(209) % 3)
    assert not compilations


ROW_COUNTS = np.geomspace(60, 30_000, 60).astype(int)


@pytest.mark.parametrize("n", [13, 100])
@each_fit
def test_sixty_row_counts_compile_at_most_24_programs(fit, classes, n, cold, compilations):
    X, y = classification(30_000, n, classes)
    for m in ROW_COUNTS:
        use(fit(X[:m], y[:m], l2=1.0), X[:m])
    assert len(compilations) <= 24


@each_other
def test_so_do_they_for_any_other_model(fit, cold, compilations):
    X, y = classification(30_000, 13, 3)
    for m in ROW_COUNTS:
        use(fit(X[:m], y[:m], 3), X[:m])
    assert len(compilations) <= 24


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


@each_other
def test_a_new_k_a_new_fold_and_a_new_batch_compile_nothing(fit, compilations):
    X, y = classification(26_000, 13, 3)
    use(fit(X[:25_000], y[:25_000], 3), X[:25_000])
    compilations.clear()
    use(fit(X, y, 4, sample_weight=np.arange(len(X)) % 5 > 0), X[:24_003])
    assert not compilations


def test_programs_are_dropped_before_they_exhaust_the_memory_maps(monkeypatch, long_table, compilations):
    def held_after(columns):
        for n in columns:
            kmeans.cost(np.ones((2, n)), np.ones((20, n)))
        gc.collect()
        return len(jax.extend.backend.get_backend().live_executables())

    monkeypatch.setattr(programs, "_MOST_PROGRAMS", 6)
    monkeypatch.setattr(programs, "_PROGRAMS", programs.Programs())
    before = held_after([])
    assert before < held_after(range(1, 3)) and compilations
    assert held_after(range(3, 12)) <= before + 6
    compilations.clear()
    held_after([10, 11])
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


KERNELS = {
    "logistic": (lambda X, y, l2: logistic.fit(X, y % 2, l2=l2), 120),
    "softmax of 3": (lambda X, y, l2: softmax.fit(X, y % 3, l2=l2, classes=3), 130),
    "softmax of 5": (lambda X, y, l2: softmax.fit(X, y, l2=l2, classes=5), 130),
    "ridge": (lambda X, y, l2: linear.fit(X, y, l2=l2), 90),
    "gradient of ridge": (jax.grad(lambda X, y, l2: linear.fit(X, y, l2=l2).coef[0], 2), 120),
    "lasso": (lambda X, y, l1: linear.fit(X, y, l1=l1), 230),
    "poisson": (lambda X, y, l2: glm.fit(X, y, family="poisson", l2=l2), 135),
    "kmeans": (lambda X, y, _: kmeans.fit(X, 5), 160),
    "pca": (lambda X, y, _: pca.fit(X, 5), 50),
    "gda": (lambda X, y, _: gda.fit(X, y, classes=5), 70),
    "svm": (lambda X, y, C: svm.fit(X, y % 2, C=C), 150),
    "mixture": (lambda X, y, _: mixture.fit(X, 5), 300),
    "rbf": (lambda X, y, C: svm.fit(X, y % 2, C=C, kernel="rbf"), 100),
    "naive_bayes": (lambda X, y, _: naive_bayes.fit(X, y, classes=5), 40),
    "quantize": (lambda X, y, _: quantize.fit(X, 16), 110),
}


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="XLA fuses otherwise")
@pytest.mark.parametrize(("fit", "most"), KERNELS.values(), ids=KERNELS)
def test_a_traced_fit_keeps_to_its_budget_of_kernels(fit, most):
    X, y = classification(600, 20, 5)
    assert jax.jit(fit).lower(X, y, 1.0).compile().as_text().count(" fusion(") <= most


OTHER_BUDGETS = {
    "gaussian-full": 1000,
    "gaussian-diag": 300,
    "gda-shared": 1200,
    "gda-full": 2200,
    "gda-diag": 500,
    "kmeans-euclidean": 2200,
    "kmeans-cosine": 1100,
    "cofi": 2050,
    "glm-tweedie": 3200,
    "glm-quantile": 2000,
    "mixture-full": 2250,
    "mixture-spherical": 1000,
    "naive_bayes": 950,
    "anomaly": 1150,
    "pca": 1100,
    "quantize": 850,
    "product": 1200,
    "residual": 1200,
    "svm-linear": 1600,
    "svm-rbf": 1100,
}


@pytest.mark.parametrize("case", [case for case in CASES if case.name not in FITS], ids=lambda case: case.name)
def test_any_other_model_keeps_to_its_budget_of_primitives(case):
    assert primitives(jax.make_jaxpr(case.fit)(case.X).jaxpr) <= OTHER_BUDGETS[case.name]
