"""Cross-validation under `jit`, `vmap` and `grad` gives what the concrete call does."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxml
from jaxml import features, gda, glm, kmeans, linear, logistic, pca, selection, softmax, svm
from tests.support import assert_close, classification

X, Y = classification(90, 4, 3)
TARGET = np.float32(np.sin(X[:, 0]) + Y)
CASES = {
    "logistic": (logistic.fit, Y > 0, {"grid": {"l2": [0.1, 1000, 10]}, "metric": ["log_loss", "roc_auc"]}),
    "softmax": (softmax.fit, np.array(["a", "b", "c"])[Y], {"grid": {"l2": [1, 1e4]}}),
    "elastic net": (
        linear.fit,
        TARGET,
        {"grid": {"l2": [0.0, 30.0], "l1": [5.0, 0.0, 50.0]}, "sample_weight": np.arange(90) % 3},
    ),
    "poisson": (
        glm.fit,
        Y,
        {"grid": {"l2": [1.0, 100.0], "family": ["poisson"]}, "offset": TARGET / 9, "groups": np.arange(90) // 6},
    ),
    "svm": (svm.fit, Y > 0, {"grid": {"C": [1.0, 0.001]}, "metric": "roc_auc"}),
    "chain": (jaxml.chain(features.standardize, gda.fit), Y, {"grid": {"shrinkage": [0.1, 0.9]}, "metric": "brier"}),
    "own metric": (linear.fit, TARGET, {"metric": lambda model, X, y, w: -jnp.sum(w * abs(model.predict(X) - y))}),
}


@pytest.mark.parametrize("name", CASES)
def test_jit_equals_the_concrete_call(name):
    fit, y, options = CASES[name]
    search = functools.partial(selection.cross_validate, fit, y=y, folds=3, **options)
    expected, found = search(X), jax.jit(search)(X)
    assert_close(found.all_scores, expected.all_scores, 1e-3)
    assert found.converged.all() and found.converged.shape == expected.scores.shape
    assert found.best == expected.best and list(found.to_dict()) == list(expected.to_dict())
    assert_close(found.model.params, expected.model.params, 1e-3)
    assert str(found).split()[:2] == str(expected).split()[:2]


@pytest.mark.parametrize("fit", [linear.fit, jaxml.chain(features.standardize, linear.fit)])
def test_leaving_out_one_row_takes_its_model_from_the_search(fit):
    grid = {"l1": [50.0, 0.5], "l2": [1000.0, 1.0, 100.0]}
    search = functools.partial(selection.cross_validate, fit, y=TARGET, grid=grid, folds="loo")
    expected, found = search(X), jax.jit(search)(X)
    assert found.best == expected.best == {"l1": 0.5, "l2": 1.0} and found.model.batch_shape == ()
    assert_close(found.model.predict(X), expected.model.predict(X), 1e-3)


def test_probes_of_many_layers_are_one_call_and_report_a_faulty_one():
    layers = np.stack([X, np.tanh(X), X**2, X])
    layers[3, 5] = np.nan
    search = functools.partial(
        selection.cross_validate, logistic.fit, y=Y > 0, grid={"l2": [1e3, 1.0]}, metric="log_loss"
    )
    found = jax.jit(jax.vmap(search))(layers)
    assert found.scores.shape == (4, 2, 5) and found.model.batch_shape == (4,) and "shape=(4, 2, 5)" in repr(found)
    assert found.converged.all(axis=(1, 2)).tolist() == [True, True, True, False]
    for place, layer in enumerate(layers[:3]):
        expected = search(layer)
        assert_close(found.scores[place], expected.scores, 1e-4)
        assert found.best["l2"][place] == expected.best["l2"]
        assert jax.tree.map(lambda a, place=place: a[place], found).best == expected.best


def test_gradients_in_the_rows_the_weights_and_the_grid(x64):
    rng = np.random.default_rng(0)
    point, direction = (
        (X.astype(float), np.ones(90), np.array([0.5, 20.0])),
        (rng.normal(size=X.shape), rng.random(90), rng.random(2)),
    )

    def loss(X, w, l2):
        options = {"grid": {"l2": l2}, "sample_weight": w, "metric": "log_loss", "folds": 3}
        result = selection.cross_validate(logistic.fit, X, Y > 0, **options)
        return result.scores.sum() + result.model.intercept + result.best["l2"]

    after, before = (loss(*(p + h * d for p, d in zip(point, direction, strict=True))) for h in (1e-4, -1e-4))
    slopes = jax.jit(jax.grad(loss, (0, 1, 2)))(*point)
    assert sum(map(np.vdot, slopes, direction)) == pytest.approx(float(after - before) / 2e-4, rel=1e-3)


def test_a_traced_y_gets_plain_folds():
    pairs = [(np.flatnonzero(np.arange(90) % 3 != i), np.arange(i, 90, 3)) for i in range(3)]
    search = functools.partial(selection.cross_validate, softmax.fit, X, folds=pairs, classes=3, metric="log_loss")
    assert_close(jax.jit(search)(Y).scores, search(Y).scores, 1e-4)
    search = functools.partial(selection.cross_validate, linear.fit, X)
    assert_close(jax.jit(search)(TARGET).scores, search(TARGET).scores, 1e-4)


@pytest.mark.parametrize(
    ("fit", "y", "options"),
    [
        (logistic.fit, Y > 0, {}),
        (linear.fit, TARGET, {"sample_weight": np.arange(90) % 4}),
        (pca.fit, None, {"k": 2, "method": "transform"}),
    ],
)
def test_cross_predict(fit, y, options):
    predict = functools.partial(selection.cross_predict, fit, y=y, folds=4, **options)
    assert_close(np.float32(jax.jit(predict)(X)), np.float32(predict(X)), 1e-3)


def test_a_path_starts_warm_under_jit_too():
    path = functools.partial(selection.path, logistic.fit, y=Y > 0, grid={"l2": [1.0, 1.2, 0.0, 1.1]})
    found, expected = jax.jit(path)(X), path(X)
    assert_close(found.params, expected.params, 1e-3)
    assert found.info.steps[0] < found.info.steps[1]


def test_a_grid_that_changes_shapes_is_refused_by_name():
    with pytest.raises(TypeError, match=r"change no shape.*'k'"):
        jax.jit(lambda X: selection.cross_validate(kmeans.fit, X, grid={"k": [2, 3]}, metric="silhouette"))(X)
    with pytest.raises(TypeError, match="'fit_intercept'"):
        jax.jit(lambda X: selection.cross_validate(linear.fit, X, Y, grid={"fit_intercept": [True, False]}))(X)
