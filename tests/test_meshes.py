"""Arrays that the user has placed on a mesh, and fits inside the user's own `shard_map`."""

import contextlib
import functools
import warnings

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxml
from jaxml import anomaly, cofi, features, gaussian, kmeans, linear, logistic, metrics, quantize, selection, svm
from tests.cases import CASES, M
from tests.devices import exchanges, on_four_devices
from tests.support import assert_close, classification

NAMED = {case.name: case for case in CASES}
X, Y = classification(4000, 3)
# The kind of the axes, the mesh's shape, the axes of the rows, and whether the mesh is set.
LAYOUTS = {
    "explicit": (AxisType.Explicit, (4, 1), "a", False),
    "explicit, set": (AxisType.Explicit, (2, 2), "b", True),
    "auto": (AxisType.Auto, (2, 2), ("a", "b"), False),
    "auto, set": (AxisType.Auto, (2, 2), "a", True),
}


@contextlib.contextmanager
def placed(layout):
    """A function that shards arrays by their first axis."""
    kind, shape, axes, is_set = LAYOUTS[layout]
    mesh = jax.make_mesh(shape, ("a", "b"), axis_types=(kind, kind))
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        yield lambda *arrays, spec=None: jax.device_put(arrays, NamedSharding(mesh, P(axes) if spec is None else spec))


def is_by_rows(array):
    return array.addressable_shards[0].data.shape[0] < len(array)


def compiled_with_sums_alone(function, *arguments):
    compiled = jax.jit(function).lower(*arguments).compile()
    crossing = exchanges(compiled)
    assert {kind for kind, _ in crossing} == {"all-reduce"} and max(size for _, size in crossing) < 500, crossing
    return compiled(*arguments)


MODELS = [case.name for case in CASES if case.in_parts and case.table and not case.variant]


@pytest.mark.parametrize(("name", "layout"), list(zip(MODELS, [*LAYOUTS] * 4, strict=False)))
@on_four_devices
def test_each_fit_and_method_exchanges_only_sums(name, layout):
    case, rows = NAMED[name], np.arange(3000 * M) % M
    expected = case.result(case.fit())

    def study(X, y, w):
        model = case.fit(X, y, w)
        return case.output(model, X), model.info.cost

    with placed(layout) as put:
        output, cost = compiled_with_sums_alone(study, *put(case.X[rows], case.y[rows], np.full(len(rows), 1 / 3000)))
    assert is_by_rows(output)
    assert_close((np.asarray(output)[:M], cost), expected, 1e-3)


@pytest.mark.parametrize("layout", LAYOUTS)
@on_four_devices
def test_eager_calls_and_metrics(layout):
    names, fit = np.array(["no", "yes"])[Y], jaxml.chain(features.standardize, logistic.fit)
    expected = fit(X, Y)

    def scores(model, X, y):
        predicted, p = model.predict(X), model.predict_proba(X)
        return (
            metrics.f1(y, predicted),
            metrics.log_loss(y, p),
            metrics.r2(p[:, 0], p[:, 1]),
            metrics.confusion_matrix(y, predicted),
        )

    wanted = scores(expected, X, Y), expected.predict(X), kmeans.step(X[:2], X), logistic.cost(expected.params, X, Y)
    with placed(layout) as put:
        Xs, ys = put(X, Y)
        model = fit(Xs, ys)
        assert is_by_rows(model.predict(Xs)) and is_by_rows(kmeans.assign(X[:2], Xs))
        found = scores(model, Xs, ys), model.predict(Xs), kmeans.step(X[:2], Xs), logistic.cost(model.params, Xs, ys)
        assert_close(found, wanted, 1e-4)
        assert_close(compiled_with_sums_alone(scores, model, Xs, ys), wanted[0], 1e-4)
        assert (fit(Xs, names).predict(Xs) == np.array(["no", "yes"])[np.asarray(wanted[1])]).all()
        assert_close(jax.jit(metrics.roc_auc)(ys, Xs[:, 0]), metrics.roc_auc(Y, X[:, 0]), 1e-5)
        assert_close(jax.jit(lambda X: gaussian.fit(jaxml.shard(X)).mean)(Xs), X.mean(axis=0), 1e-4)
        assert_close(jax.jit(lambda c: kmeans.cost(c, Xs))(X[:2]), kmeans.cost(X[:2], X), 1e-5)
        with pytest.raises(ValueError, match=r"NaN.* row 3999, column 0"):
            gaussian.fit(*put(np.where(np.arange(4000)[:, None] < 3999, X, np.nan)))


@pytest.mark.parametrize("layout", ["explicit, set", "auto"])
@on_four_devices
def test_gradients_minibatches_and_sharded_tasks(layout):
    def loss(X, y, w):
        return linear.fit(X, y, l2=1.0, sample_weight=w).predict(X).var()

    def of_task(X):
        return gaussian.fit(X).log_prob(X)

    def descended(X, y):
        return linear.fit(X, y, optimizer=optax.sgd(0.1), batch_size=50, max_steps=20, tol=0).coef

    data, tasks, slopes = (X, np.float32(Y), np.ones(4000, np.float32)), X.reshape(4, 1000, 3), jax.grad(loss, (0, 2))
    expected = slopes(*data), np.stack([of_task(task) for task in tasks]), descended(*data[:2])
    with placed(layout) as put:
        for found in slopes(*put(*data)), compiled_with_sums_alone(slopes, *put(*data)):
            assert_close(found, expected[0], 1e-3)
        for mapped in jax.vmap(of_task), jax.jit(jax.vmap(of_task)):
            found = mapped(*put(tasks))
            assert is_by_rows(found)
            assert_close(found, expected[1], 1e-4)
        assert_close(descended(*put(*data[:2])), expected[2], 1e-4)


@on_four_devices
def test_ratings():
    case = NAMED["cofi"]
    expected = case.result(case.fit())
    with placed("explicit") as put:
        ratings = cofi.Ratings.from_triples(*put(*case.y.T, case.X[:, 0]))
        assert is_by_rows(ratings.values)
        assert_close(case.result(cofi.fit(ratings, 2, l2=1.0, tol=1e-5)), expected, 1e-3)


@pytest.mark.parametrize("name", ["logistic", "kmeans-euclidean", "mixture-full", "linear", "svm-rbf", "pca"])
@on_four_devices
def test_a_fit_on_each_device_inside_shard_map(name):
    case, w = NAMED[name], np.float32(np.arange(4 * M) % 7 + 1)

    def study(w):
        output, slope = jax.value_and_grad(lambda w: case.output(case.fit(w=w), case.X).std())(w)
        return output[None], slope

    def without_slope(w):
        return (case.output(case.fit(w=w), case.X).std()[None],)

    function, mesh = study if name in ("logistic", "linear", "pca") else without_slope, jax.make_mesh((4,), ("data",))
    mapped = jax.jit(jax.shard_map(function, mesh=mesh, in_specs=P("data"), out_specs=P("data")))
    found = mapped(jax.device_put(w, NamedSharding(mesh, P("data"))))
    assert_close([np.split(np.asarray(a), 4)[3] for a in found], function(w[-M:]), 2e-3)


@on_four_devices
def test_a_vector_quantiser_is_the_same_on_every_device():
    mesh, start = jax.make_mesh((4,), ("data",)), (np.vstack([X[:3], [[99, 0, 0]]]).astype(np.float32), np.zeros(4))
    update = functools.partial(kmeans.update, *start, axis_name="data", min_count=1.0)
    rows = jax.device_put(X, NamedSharding(mesh, P("data")))
    centroids, counts = jax.device_get(
        jax.jit(jax.shard_map(update, mesh=mesh, in_specs=P("data"), out_specs=P()))(rows)
    )
    assert_close(centroids[:3], kmeans.step(X[:3], X), 1e-5)
    assert counts[3] == 1 and centroids[3].tolist() in X.tolist()


@on_four_devices
def test_what_cannot_be_sharded_says_so():
    calls = [
        lambda X: svm.fit(X, Y[:40], kernel="rbf"),
        lambda X: quantize.fit(X, 2),
        lambda X: features.encode(X),
        lambda X: metrics.silhouette(X, Y[:40]),
        lambda X: selection.cross_validate(logistic.fit, X, Y[:40]),
    ]
    for call in calls:
        with placed("explicit") as put, pytest.raises(TypeError, match=r"sharded by rows.*Replicate it"):
            call(*put(X[:40]))
        with placed("auto") as put, warnings.catch_warnings(record=True) as caught:
            call(*put(X[:40]))
        assert "moved between devices" in str(caught[0].message)
    with placed("explicit") as put:
        with pytest.raises(ValueError, match=r"sharded by columns.*by rows alone"):
            gaussian.fit(*put(np.ones((8, 4)), spec=P(None, "a")))
        assert quantize.fit(*put(X[:40], spec=P()), 2).info.converged
        detector = anomaly.fit(X[:40])
        assert detector.calibrate(*put(X[:40], Y[:40])).threshold == detector.calibrate(X[:40], Y[:40]).threshold
