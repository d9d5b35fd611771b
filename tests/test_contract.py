"""What every model promises."""

import dataclasses
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import polars as pl
import pytest
import scipy.sparse

import jaxml
from tests.cases import CASES, LARGE_CASES, M
from tests.support import assert_close

WEIGHTS = np.random.default_rng(1).integers(0, 3, (3, M)).astype(np.float32)
WEIGHTS[:, :3] = 1
MORE = "gda-full", "glm-quantile"  # variants with passes of their own
ADAM = optax.adam(optax.exponential_decay(0.1, 300, 0.5))


def over(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


every = over(CASES)
tables = over([case for case in CASES if case.table and not case.variant])
models = over([case for case in CASES if not case.variant])
iterative = over([case for case in CASES if case.iterative])


@every
def test_info_describes_the_fit(case):
    model = case.fit()
    assert model.info.converged
    assert model.info.status is jaxml.Status.CONVERGED
    assert model.info.message == jaxml.Status.CONVERGED.message
    assert model.info.history is None
    assert_close(model.info.cost, case.call("cost", model.params), 1e-5)
    assert {leaf.dtype for leaf in jax.tree.leaves(model.params)} == {np.dtype("float32")}


@models
def test_model_is_an_immutable_value(case):
    model = case.fit()
    assert_close(case.result(pickle.loads(pickle.dumps(model))), case.result(model), 0)
    assert_close(case.result(case.fit()), case.result(model), 0)
    assert_close(jax.jit(case.output)(model, case.X), case.output(model, case.X), 1e-5)
    assert re.fullmatch(r"\w+\(.{10,120}converged=True\)", repr(model))
    with pytest.raises(dataclasses.FrozenInstanceError):
        model.info = None
    with pytest.raises(TypeError, match="not a batch"):
        model[0]


@every
def test_a_saved_model_opens_whole(case, tmp_path):
    model = case.fit()
    jaxml.save(tmp_path / "model", model)
    loaded = jaxml.load(tmp_path / "model")
    assert jax.tree.structure(loaded) == jax.tree.structure(model)
    assert_close((loaded, case.result(loaded)), (model, case.result(model)), 0)


@every
def test_jit_and_vmap_equal_a_loop_and_report_invalid_lanes(case, tmp_path):
    values = np.float32([*case.values, case.values[0], case.values[0], case.values[0]])
    w, X = WEIGHTS[[0, 1, 2, 0, 0]], np.stack([case.X] * 5)
    X[2, np.argmin(w[2])] = np.nan  # at weight 0
    X[3, 0] = case.unusable
    w[4, 0] = -1
    batch = jax.jit(jax.vmap(case.fit, (0, None, 0, 0)))(X, case.y, w, values)
    jaxml.save(tmp_path / "batch", batch)
    batch = jaxml.load(tmp_path / "batch")

    assert batch.batch_shape == (5,)
    assert len(batch) == len(list(batch)) == 5
    assert batch.info.converged.tolist() == [True, True, True, False, False]
    assert batch[3].info.status is batch[-1].info.status is jaxml.Status.INVALID_INPUT
    assert all(np.isnan(leaf).all() for leaf in jax.tree.leaves(batch[3:].params))
    outputs = case.output(batch, case.X)
    for i in range(3):
        single = case.result(case.fit(w=w[i], value=values[i]))
        assert_close(case.result(batch[i]), single, 1e-3)
        assert_close(outputs[i], single[0], 1e-3)
    with pytest.raises(IndexError):
        batch[5]


@over([case for case in CASES if hasattr(case.module, "grad")])
def test_grad_is_the_gradient_of_cost(case):
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda a: a * np.float32(1.1) + np.float32(0.02), case.fit().params)
    direction = jax.tree.map(lambda a: np.abs(a) * rng.uniform(-1, 1, a.shape), params)
    grad = case.call("grad", params, WEIGHTS[0])
    assert jax.tree.structure(grad) == jax.tree.structure(params)
    assert_close(grad, jax.grad(lambda p: case.call("cost", p, WEIGHTS[0]))(params), 1e-4)
    if isinstance(params, tuple):
        plain = tuple(params)
        assert jax.tree.structure(case.call("grad", plain, WEIGHTS[0])) == jax.tree.structure(plain)
    slope = sum(np.vdot(g, d) for g, d in zip(jax.tree.leaves(grad), jax.tree.leaves(direction), strict=True))
    with jax.enable_x64():
        wide = dataclasses.replace(case, X=case.X.astype(float))
        ends = [jax.tree.map(lambda a, d, h=h: np.asarray(a, float) + h * d, params, direction) for h in (1e-6, -1e-6)]
        after, before = (wide.call("cost", end, WEIGHTS[0]) for end in ends)
        assert slope == pytest.approx(float(after - before) / 2e-6, rel=1e-3)


@every
def test_gradients_through_fit_match_finite_differences(case, x64):
    rng = np.random.default_rng(0)
    point = case.X.astype(float), WEIGHTS[0].astype(float), np.float64(case.values[0])
    direction = rng.standard_normal(case.X.shape), rng.uniform(size=M), np.float64(0.3)
    probe = rng.standard_normal(case.output(case.fit(point[0]), point[0]).shape)

    def loss(X, w, value):
        model = case.fit(X, w=w, value=value, tol=1e-11)
        assert model.info.cost.dtype == np.float64
        return jnp.vdot(probe, case.output(model, point[0])) + model.info.cost

    # One-sided, since some weights are 0 and their gradient must be right too.
    at = [float(loss(*(p + h * d for p, d in zip(point, direction, strict=True)))) for h in (0, 1e-4, 2e-4)]
    expected = (4 * at[1] - 3 * at[0] - at[2]) / 2e-4

    @jax.jit
    def both(point, direction):
        derivative = jax.linearize(loss, *point)[1]  # one fit for both modes
        return derivative(*direction), jax.linear_transpose(derivative, *point)(1.0)

    forward, reverse = both(point, direction)
    assert float(forward) == pytest.approx(expected, rel=1e-4)
    assert sum(np.vdot(g, d) for g, d in zip(reverse, direction, strict=True)) == pytest.approx(expected, rel=1e-4)


@every
def test_weights_equal_repeats_in_any_order(case):
    w, X = np.tile([1, 1, 1, 0, 2, 1], M // 6), case.X.copy()
    X[w == 0] = np.nan
    repeated = np.random.default_rng(0).permutation(np.repeat(np.arange(M), w))
    given = X.copy()
    assert_close(case.result(case.fit(X, w=w)), case.result(case.fit(X[repeated], case.y[repeated])), 1e-3)
    np.testing.assert_array_equal(X, given)


@every
def test_new_settings_do_not_recompile(case, compilations, long_table):
    case.fit()
    compilations.clear()
    case.fit(value=case.values[1], tol=1e-3, max_steps=777)
    case.fit(w=WEIGHTS[1], value=np.float64(case.values[1]), max_steps=np.int64(778))
    assert not compilations
    jax.jit(lambda: jnp.zeros(()))()
    assert compilations


@over([case for case in CASES if case.takes("optimizer")])
def test_any_optimizer_reaches_the_same_optimum(case):
    tol = 1e-3 if "l1" in case.setting else case.options.get("tol")  # a gradient method is slow at a kink
    model = case.fit(w=WEIGHTS[0], optimizer=ADAM, max_steps=5000, tol=tol, history=True)
    assert model.info.converged
    assert_close(case.result(model), case.result(case.fit(w=WEIGHTS[0])), 2e-3)
    assert_close(model.info.cost, case.call("cost", model.params, WEIGHTS[0]), 1e-5)
    assert model.info.history.shape == (5000,)
    assert (model.info.history[max(model.info.steps - 1, 0) :] == model.info.cost).all()


@iterative
def test_tol_zero_takes_every_step_and_the_cost_never_rises(case):
    info = case.fit(tol=0, max_steps=150, history=True).info
    assert info.steps == 150
    assert info.history[-1] == info.cost
    assert not case.descends or np.diff(info.history).max() <= 1e-6 * info.cost
    assert_close(info.cost, case.fit().info.cost, 1e-5)


@iterative
def test_running_out_of_steps_warns_at_the_callers_line(case):
    with pytest.warns(jaxml.ConvergenceWarning, match="max_steps") as caught:
        info = case.fit(max_steps=0, tol=1e-12).info
    assert caught[0].filename.endswith("cases.py")
    assert (info.converged, info.status, info.steps) == (False, jaxml.Status.MAX_STEPS, 0)


@over([case for case in CASES if case.table and case.in_parts and (not case.variant or case.name in MORE)])
def test_a_stream_gives_the_result_of_an_array(case, small_pages):
    X = np.where(WEIGHTS[0][:, None] > 0, case.X.astype(float), np.nan)
    model, expected = case.fit(jaxml.stream(X), w=WEIGHTS[0]), case.result(case.fit(w=WEIGHTS[0]))
    assert_close((case.output(model, jaxml.stream(case.X)), model.info.cost), expected, 1e-4)


@every
def test_the_route_of_a_long_table_gives_the_result_of_a_short_one(case, request):
    X = np.where(WEIGHTS[0][:, None] > 0, case.X, np.nan)
    expected = case.result(case.fit(X, w=WEIGHTS[0]))
    request.getfixturevalue("long_table")
    model = case.fit(X, w=WEIGHTS[0])
    assert model.info.converged
    assert_close(case.result(model), expected, 1e-3)
    assert_close(model.info.cost, case.call("cost", model.params, WEIGHTS[0]), 1e-5)


@every
def test_float32_stays_float32_while_x64_is_on(case, x64):
    model = case.fit()
    assert {leaf.dtype.name for leaf in jax.tree.leaves((model, case.result(model)))} <= {"float32", "int32", "bool"}


@over(LARGE_CASES)
def test_the_solvers_of_large_tables_keep_the_contract(case):
    w, X = np.resize([1, 1, 1, 0, 2, 1], len(case.X)), case.X.copy()
    X[w == 0] = np.nan
    repeated = np.random.default_rng(0).permutation(np.repeat(np.arange(len(w)), w))
    model = case.fit(X, w=w)
    assert model.info.converged
    assert {leaf.dtype for leaf in jax.tree.leaves(model.params)} == {np.dtype("float32")}
    assert_close(model.info.cost, case.call("cost", model.params, w), 1e-4)
    assert_close(case.result(model), case.result(case.fit(X[repeated], case.y[repeated])), 2e-3)


@over([case for case in CASES if case.sparse])
def test_sparse_rows_give_the_result_of_dense_ones(case):
    X = case.X * (np.random.default_rng(0).random(case.X.shape) < [1, 0.6, 0.2, 0.2, 0.1][: case.X.shape[1]])
    model, expected = case.fit(scipy.sparse.csr_array(X), w=WEIGHTS[0]), case.fit(X, w=WEIGHTS[0])
    assert_close(case.output(model, scipy.sparse.coo_matrix(X)), case.output(expected, X), 1e-3)
    assert_close(model.info.cost, expected.info.cost, 1e-5)


@tables
def test_data_as_users_hold_it(case):
    names = list("abcde")[: case.X.shape[1]]
    frame = pd.DataFrame(case.X, columns=names, index=np.arange(M)[::-1])
    expected = case.result(case.fit())
    nullable = frame.astype({"a": "Float64", "b": object})
    others = case.X.tolist(), np.asfortranarray(case.X, float), jnp.asarray(case.X), case.X.astype(">f4")
    for X in frame, nullable, pl.DataFrame(case.X, names), *others:
        assert_close(case.result(case.fit(X, case.y[:, None])), expected, 1e-6)

    model = case.fit(frame)
    assert model.feature_names == tuple(names)
    assert case.fit().feature_names is None
    numbered = pd.DataFrame(case.X)
    assert_close(case.output(case.fit(numbered), numbered.iloc[:, ::-1]), expected[0], 1e-6)
    for later in frame[names[::-1]].assign(note="text"), pl.DataFrame(case.X, names)[names[::-1]]:
        assert_close(case.output(model, later), expected[0], 1e-6)
    with pytest.raises(ValueError, match=r"lacks columns.*'b'"):
        case.output(model, frame.drop(columns="b"))
    assert len(case.output(model, case.X[:0])) == 0


@tables
def test_methods_take_any_leading_axes_and_can_be_exported(case):
    model, X = case.fit(), case.X
    expected = np.asarray(case.output(model, X))
    assert_close(case.output(model, X.reshape(4, 15, -1)), expected.reshape(4, 15, *expected.shape[1:]), 1e-6)
    assert_close(case.output(model, X[3].tolist()), expected[3], 1e-5)
    assert_close(jax.vmap(lambda x: case.output(model, x))(X), expected, 1e-5)
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"b, {X.shape[1]}"), X.dtype)
    exported = jax.export.export(jax.jit(lambda X: case.output(model, X)))(shape)
    assert_close(jax.export.deserialize(exported.serialize()).call(X[:7]), expected[:7], 1e-5)


@pytest.mark.parametrize(
    "function", [lambda X: jaxml.kmeans.assign(np.eye(3), X), lambda X: jaxml.features.polynomial(X, 2)]
)
def test_functions_take_leading_axes_and_symbolic_batches(function):
    X = np.random.default_rng(0).normal(size=(4, 5, 3)).astype(np.float32)
    expected = np.stack([function(table) for table in X])
    assert_close(function(X), expected, 0)
    for dimensions, index in ("b, t, 3", ()), ("b, 3", 0):
        exported = jax.export.export(jax.jit(function))(
            jax.ShapeDtypeStruct(jax.export.symbolic_shape(dimensions), "f4")
        )
        assert_close(exported.call(X[index]), expected[index], 1e-6)


@every
def test_with_params_gives_the_model_of_those_params(case):
    model, other = case.fit(), case.fit(w=WEIGHTS[0], value=case.values[0])
    if case.name == "svm-rbf":  # whose support vectors differ in number
        other = dataclasses.replace(model, params=jax.tree.map(lambda a: 2 * a, model.params))
    other = other.with_threshold(model.threshold) if case.name == "anomaly" else other
    params = tuple(other.params) if isinstance(other.params, tuple) else other.params
    for replaced in model.with_params(params), jax.jit(model.with_params)(params):
        assert_close(replaced.params, other.params, 0)
        assert_close(case.result(replaced), (case.result(other)[0], model.info.cost), 1e-4)
    slopes = jax.grad(lambda params: case.output(model.with_params(params), case.X).sum())(params)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(slopes))
    with pytest.raises(ValueError, match=r"params.* must have shape"):
        model.with_params(jax.tree.map(lambda a: np.stack([a, a]), params))


@models
def test_device_arrays_need_no_transfer_by_the_caller(case):
    X, y, w = jax.device_put((case.X, case.y, WEIGHTS[0]))
    with jax.transfer_guard("disallow"):
        model = case.fit(*((X, y) if case.name != "cofi" else ()), w=w)
        assert model.info.converged and repr(model)
        output = model.anomaly_score(X) if case.name == "anomaly" else case.output(model, X)
    assert np.isfinite(output).all()


def spoilt(X, value):
    X = X.astype(float)
    X[7, 2] = value
    return X


@tables
def test_bad_input_names_its_cause(case):
    X, model = case.X, case.fit()
    faults = [
        (spoilt(X, -np.inf), ValueError, "infinity in row 7, column 2"),
        (spoilt(X, 1e300), ValueError, "too large.* row 7, column 2"),
        (pd.DataFrame(X).astype(object).mask(X[7, 2] == X, "n/a"), TypeError, "column 2 is not numeric"),
        (X[:, 0], ValueError, "reshape"),
        (X.astype(complex), TypeError, "real numbers"),
        (scipy.sparse.csr_array(X), TypeError, "sparse"),
    ]
    if case.sparse:
        faults[-1] = scipy.sparse.csc_array(spoilt(X, np.inf)), ValueError, "infinity in row 7, column 2"
    if np.isnan(case.unusable):
        gaps = spoilt(X, np.nan), np.ma.masked_invalid(spoilt(X, np.nan))
        faults += [(bad, ValueError, "NaN.* row 7, column 2") for bad in gaps]
    for bad, error, message in faults:
        with pytest.raises(error, match=message):
            case.fit(bad)
        with pytest.raises(error, match=message):
            case.output(model, bad)
    with pytest.raises(ValueError, match="no rows"):
        case.fit(X[:0], case.y[:0])
    with pytest.raises(ValueError, match="2 columns"):
        case.output(model, X[:, :2])
    with pytest.raises(ValueError, match="row 7"):  # concrete data is checked while something else is traced
        jax.jit(lambda tol: case.fit(spoilt(X, case.unusable), value=tol, tol=tol))(1e-3)


@models
def test_bad_settings_name_their_cause(case):
    faults = [
        ({"w": -WEIGHTS[0]}, ValueError, "negative weight"),
        ({"w": 1e-30 * WEIGHTS[0]}, ValueError, "Rescale the weights"),
        ({"w": 0 * WEIGHTS[0]}, ValueError, "zero in every row"),
        ({"w": WEIGHTS[0, 1:]}, ValueError, "60 rows but sample_weight has 59"),
        ({"tol": -1}, ValueError, "tol must be"),
        ({"max_steps": 1.5}, TypeError, "max_steps must be a whole number"),
        ({"optimizer": "adam"}, TypeError, "optax optimizer"),
        ({"init": np.zeros((7, 7, 7, 7))}, (TypeError, ValueError), "init must"),
    ]
    faults = [fault for fault in faults if "w" in fault[0] or case.takes(*fault[0])]
    if case.setting:
        faults += [({"value": bad}, ValueError, f"{case.setting[0]} must be") for bad in (-1, np.nan, [1, 2])]
    for options, error, message in faults:
        with pytest.raises(error, match=message):
            case.fit(**options)
