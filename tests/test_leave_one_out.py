"""`leave_one_out`, beside real refits in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.special

import jaxml
from jaxml import features, glm, linear, logistic, metrics, selection, softmax
from tests.support import assert_close


def table(m=120, n=4, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(m, n))
    z = X[:, :3] @ [1.0, -0.5, 0.3]
    return np.float32(X * np.geomspace(0.5, 30, n) + 5), z, rng


def ridge_refits(X, y, w, l2, intercept=True):
    X, y, scores = X.astype(float), np.asarray(y, float), []
    for row in range(len(X)):
        own = np.where(np.arange(len(X)) == row, 0, w)
        x0, y0 = (intercept * np.average(a, 0, own) for a in (X, y))
        A = np.vstack([(X - x0) * np.sqrt(own)[:, None], np.diag(np.sqrt(l2 * np.ones(X.shape[1])))])
        coef = np.linalg.lstsq(A, np.append((y - y0) * np.sqrt(own), np.zeros(X.shape[1])), 1e-7)[0]
        scores.append(y0 + (X[row] - x0) @ coef)
    return np.array(scores)


def refits(fit, X, y, w, rows, offset=None):
    with jax.enable_x64():
        each = [fit(X.astype(float), y, sample_weight=w * (np.arange(len(X)) != row)) for row in rows]
        scores = [
            np.asarray(X[row] @ np.asarray(model.coef) + model.intercept) for model, row in zip(each, rows, strict=True)
        ]
    return np.array(scores) + (0 if offset is None else offset[rows])


@pytest.mark.parametrize(
    "kind", ["plain", "weights", "each column", "no intercept", "wide", "wide, weak", "collinear", "ill"]
)
def test_ridge_is_exact(kind):
    X, z, rng = table(*((30, 200) if "wide" in kind else ()))
    y, w = (
        np.float32(z + rng.normal(size=len(z))),
        rng.integers(0, 4, len(z)) / 2 if kind == "weights" else np.ones(len(z)),
    )
    l2 = {"each column": np.array([0, 9, 0.1, 500]), "wide, weak": 0.01, "collinear": 0, "ill": 0}.get(kind, 2.0)
    if kind in ("collinear", "ill"):
        X = np.column_stack([X, 2 * X[:, 0] + (kind == "ill") * 1e-3 * rng.normal(size=len(X))]).astype(np.float32)
    fit = functools.partial(linear.fit, l2=l2, fit_intercept=kind != "no intercept", sample_weight=w)
    expected = ridge_refits(X, y, w, l2, kind != "no intercept")
    np.testing.assert_allclose(
        fit(X, y).leave_one_out(X, y, w), expected, atol=2e-3 if kind in ("ill", "wide, weak") else 2e-4
    )
    if kind in ("weights", "wide"):
        np.testing.assert_allclose(jax.jit(lambda X: fit(X, y).leave_one_out(X, y, w))(X), expected, atol=2e-4)


@pytest.mark.parametrize("far", [30, 3000])
def test_a_row_of_leverage_near_1(far):
    X, z, rng = table()
    y = np.float32(z + rng.normal(size=len(z)))
    X[7] += far * X.std(axis=0) * [1, 1, 0, -1]
    expected = ridge_refits(X, y, np.ones(len(y)), 0)
    np.testing.assert_allclose(linear.fit(X, y).leave_one_out(X, y), expected, rtol=2e-3, atol=1e-3)


def test_a_row_of_leverage_1_is_named():
    X, z, _ = table()
    X = np.column_stack([X, np.arange(len(X)) == 7])
    with pytest.warns(UserWarning, match="NaN in row 7.*larger l2"):
        scores = linear.fit(X, z**2).leave_one_out(X, z**2)
    assert np.flatnonzero(np.isnan(scores)).tolist() == [7]
    assert_close(linear.fit(X, z**2, l2=0.01).leave_one_out(X, z**2), ridge_refits(X, z**2, np.ones(120), 0.01), 1e-3)


@pytest.mark.parametrize(
    "kind",
    ["logistic", "classes", "softmax", "soft", "poisson", "gaussian", "gamma", "bounds", "l1", "wide l1", "softmax l1"],
)
def test_one_newton_step_gives_most_of_what_a_refit_changes(kind):
    X, z, rng = table(*((60, 150) if kind == "wide l1" else (200, 6)))
    w, offset = rng.integers(1, 4, len(z)).astype(float), rng.normal(size=len(z)) / 3
    two, three = z + rng.logistic(size=len(z)) > 0, np.digitize(z + rng.logistic(size=len(z)), [-1, 1])
    fit, y = {
        "logistic": (logistic.fit, two),
        "classes": (functools.partial(logistic.fit, class_weight={True: 3}), two),
        "softmax": (softmax.fit, three),
        "soft": (softmax.fit, 0.1 + 0.7 * np.eye(3)[three]),
        "poisson": (functools.partial(glm.fit, family="poisson", offset=offset), rng.poisson(np.exp(z + offset))),
        "gaussian": (functools.partial(glm.fit, family="gaussian", offset=offset), z + rng.normal(size=len(z))),
        "gamma": (functools.partial(glm.fit, family="gamma", offset=offset), rng.gamma(9, np.exp(z + offset))),
        "bounds": (functools.partial(logistic.fit, bounds=(0, 0.5)), two),
        "l1": (functools.partial(logistic.fit, l1=25.0), two),
        "wide l1": (functools.partial(linear.fit, l1=np.geomspace(0.5, 30, 150) * 45), 3 * z + rng.normal(size=len(z))),
        "softmax l1": (functools.partial(softmax.fit, l1=15.0), three),
    }[kind]
    model, rows, offset = fit(X, y, sample_weight=w), np.arange(15), getattr(fit, "keywords", {}).get("offset")
    found = np.asarray(model.leave_one_out(X, y, w, offset=offset))[rows]
    own = (X @ np.asarray(model.coef, float) + np.asarray(model.intercept))[rows] + (
        0 if offset is None else offset[rows]
    )
    expected = refits(fit, X, y, w, rows, offset)
    if kind.startswith("soft"):
        found, own, expected = (scipy.special.log_softmax(a, axis=1) for a in (found, own, expected))
    if kind == "wide l1":  # it is exact, but for the few rows without which other coefficients are 0
        assert np.median(abs(found - expected)) < 1e-4 < 0.01 < np.median(abs(own - expected))
    else:
        assert np.linalg.norm(found - expected) < 0.1 * np.linalg.norm(own - expected)


@pytest.mark.parametrize("kind", ["ridge", "logistic", "softmax", "far row"])
def test_gradients_match_finite_differences(kind, x64):
    X, z, rng = table(40)
    X, three = X.astype(float), np.digitize(z + rng.logistic(size=40), [-1, 1])
    X[3] *= 100 if kind == "far row" else 1
    fit, y = {"logistic": (logistic.fit, three > 0), "softmax": (softmax.fit, three)}.get(kind, (linear.fit, z**2))
    point, direction = (
        (X, np.ones(40), np.array([1.0, 2, 3, 4])),
        (rng.normal(size=X.shape), rng.random(40), rng.random(4)),
    )

    def loss(X, w, l2):
        return jnp.sum(jnp.sin(fit(X, y, l2=l2, sample_weight=w, tol=1e-12).leave_one_out(X, y, w)))

    after, before = (loss(*(p + h * d for p, d in zip(point, direction, strict=True))) for h in (1e-6, -1e-6))
    slopes = jax.jit(jax.grad(loss, (0, 1, 2)))(*point)
    assert sum(map(np.vdot, slopes, direction)) == pytest.approx(float(after - before) / 2e-6, rel=1e-4)


def test_data_and_models_as_users_hold_them():
    X, z, rng = table()
    y, labels = z + rng.normal(size=120), np.where(z + rng.logistic(size=120) > 0, "yes", "no")
    frame, expected = pd.DataFrame(X, columns=list("abcd")), logistic.fit(X, labels).leave_one_out(X, labels)
    assert_close(logistic.fit(frame, labels).leave_one_out(frame[list("dcba")], labels), expected, 1e-5)
    assert_close(logistic.fit(X, labels).leave_one_out(scipy.sparse.csr_array(X), labels), expected, 1e-4)
    assert_close(logistic.fit(X, labels, tol=0.02).leave_one_out(X, labels), expected, 0.02)
    chained = jaxml.chain(features.standardize, linear.fit)(frame, y)
    assert_close(chained.leave_one_out(frame, y), ridge_refits(X, y, np.ones(120), 0), 1e-4)
    batch = selection.path(linear.fit, X, np.stack([y, z], 1), grid={"l2": [1.0, 50.0]})
    assert_close(batch.leave_one_out(X, np.stack([y, z], 1))[1, :, 0], ridge_refits(X, y, np.ones(120), 50), 1e-4)
    w, spoilt = np.arange(120) > 0, np.where(np.arange(120)[:, None] > 0, X, np.nan)
    found = linear.fit(spoilt, y, sample_weight=w).leave_one_out(spoilt, y, w)
    assert_close(found[1:], ridge_refits(X, y, w, 0)[1:], 1e-4)


def test_what_cannot_be_done_is_refused():
    X, z, rng = table(400)
    y = z + rng.normal(size=400)
    model = linear.fit(X[:200], y[:200])
    with pytest.raises(ValueError, match="rows of the fit"):
        model.leave_one_out(X[200:], y[200:])
    assert np.isnan(jax.jit(model.leave_one_out)(X[200:], y[200:])).all()
    with pytest.raises(ValueError, match="any offset"):
        glm.fit(X, abs(y), family="poisson", offset=z).leave_one_out(X, abs(y))
    for family in glm.huber(1.0), glm.quantile(0.5):
        with pytest.raises(ValueError, match=r"smooth loss.*folds=5"):
            glm.fit(X, y, family=family).leave_one_out(X, y)
    wide = scipy.sparse.eye_array(9000, format="csr")
    with pytest.raises(ValueError, match=r"8,192 parameters.*folds=5"):
        logistic.fit(wide, np.arange(9000) % 2).leave_one_out(wide, np.arange(9000) % 2)


def test_a_search_scores_the_rows_that_are_left_out():
    X, z, rng = table()
    y, labels, grid = z + rng.normal(size=120), np.where(z + rng.logistic(size=120) > 0, "yes", "no"), [1e4, 3.0, 0.1]
    result = selection.cross_validate(linear.fit, X, y, grid={"l2": grid}, folds="loo", metric="rmse")
    expected = [metrics.rmse(y, ridge_refits(X, y, np.ones(120), l2)) for l2 in grid]
    assert_close(result.scores, np.array(expected)[:, None], 1e-5)
    assert result.best == {"l2": grid[np.argmin(expected)]} and "±" not in str(result)
    traced = jax.jit(
        lambda X: selection.cross_validate(linear.fit, X, y, grid={"l2": grid}, folds="loo", metric="rmse")
    )
    assert_close(traced(X).scores, result.scores, 1e-5)

    scores = np.asarray(logistic.fit(X, labels).leave_one_out(X, labels))
    found = selection.cross_validate(logistic.fit, X, labels, folds="loo", metric=["roc_auc", "accuracy"]).all_scores
    assert found["roc_auc"] == pytest.approx([float(metrics.roc_auc(labels, scores))])
    predicted = selection.cross_predict(logistic.fit, X, labels, folds="loo")
    assert predicted.tolist() == np.where(scores > 0, "yes", "no").tolist()
    assert found["accuracy"] == pytest.approx([np.mean(predicted == labels)])
    counts, settings = rng.poisson(np.exp(z)), {"family": "poisson", "offset": z / 2}
    expected = np.exp(glm.fit(X, counts, **settings).leave_one_out(X, counts, offset=z / 2))
    assert_close(selection.cross_predict(glm.fit, X, counts, folds="loo", **settings), expected, 1e-5)
    with pytest.raises(ValueError, match="is for linear, logistic, softmax and glm, not a GDA"):
        selection.cross_validate(jaxml.gda.fit, X, labels, folds="loo")
    with pytest.raises(ValueError, match="groups"):
        selection.cross_validate(logistic.fit, X, labels, folds="loo", groups=np.arange(120) // 2)
