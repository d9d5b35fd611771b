"""Helpers, and references in float64 that are written without the library."""

import jax
import numpy as np
import scipy.special

from benchmarks import objectives
from jaxml._core.inputs import checks, placement, validation


def assert_close(actual, expected, tol):
    """Each pair of leaves agrees to `tol` times the size of the expected one."""
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.shape(a) == np.shape(b)
        b = np.asarray(b)
        size = np.abs(b[np.isfinite(b)]).max(initial=1e-30)  # an infinite one would allow anything
        np.testing.assert_allclose(a, b, rtol=0, atol=tol * size, equal_nan=False)


def device_rows(X, w=None, y=None, classes=None, **options):
    """`Rows` with no padding, as a traced call gets them."""
    data = checks.check_rows(X, w, **options) if y is None else checks.check_labelled(X, y, w, None, classes)[0]
    X, unusable = validation.features(data.X, None, data.w, True, tags=data.tags)
    return placement.assemble(X, data.labels, data.w, unusable)


def newton(X, y, l2=1.0, w=None, classes=None, fit_intercept=True):
    """The optimum `(coef, intercept)` of logistic regression, or with `classes` of softmax regression."""
    X, w = np.asarray(X, float), np.ones(len(X)) if w is None else np.asarray(w, float)
    mean = np.median(X, axis=0) * fit_intercept
    A = np.column_stack([X - mean, np.full(len(X), float(fit_intercept))])
    Y = np.eye(classes)[y] if classes else np.asarray(y, float)[:, None]
    ridge = np.append(np.full(X.shape[1], l2, float), 0.0)[:, None] * np.ones(Y.shape[1])

    def public(theta):
        coef, intercept = theta[:-1], theta[-1] - mean @ theta[:-1]
        return (
            (coef - coef.mean(axis=1, keepdims=True), intercept - intercept.mean())
            if classes
            else (coef[:, 0], intercept[0])
        )

    theta, cost = np.zeros_like(ridge), np.inf
    for _ in range(300):
        P = scipy.special.softmax(A @ theta, axis=1) if classes else scipy.special.expit(A @ theta)
        grad = (A.T @ (w[:, None] * (P - Y)) + ridge * theta).ravel()
        curvature = w[:, None, None] * (P[:, :, None] * np.eye(P.shape[1]) - P[:, :, None] * P[:, None, :])
        blocks = [[(A.T * h) @ A for h in row] for row in curvature.transpose(1, 2, 0)]
        H = np.array(blocks).transpose(2, 0, 3, 1).reshape(theta.size, -1) + np.diag(ridge.ravel())
        scale = 1 / np.sqrt(np.diag(H) + 1e-200)
        step = scale * np.linalg.solve(H * scale * scale[:, None] + 1e-13 * np.eye(len(H)), scale * grad)
        for length in 0.5 ** np.arange(40):
            trial = theta - length * step.reshape(theta.shape)
            if (new := objectives.linear(*public(trial), X, y, l2, w)) <= cost * (1 + 1e-13):
                break
        theta, cost = trial, new
        if grad @ step <= 1e-17 * cost * w.sum():
            break
    return public(theta)


def excess_cost(model, X, y, l2=1.0, w=None, **options):
    """How far the model's cost is above the float64 optimum, relatively."""
    classes = len(model.classes) if model.coef.ndim == 2 else None
    best = objectives.linear(*newton(X, y, l2, w, classes, **options), X, y, l2, w)
    return objectives.linear(*model.params, X, y, l2, w) / best - 1


def classification(m, n, classes=2, seed=0, strength=1.5):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((m, n)) @ (np.eye(n) + rng.standard_normal((n, n)) / (2 * np.sqrt(n)))
    scores = X @ rng.standard_normal((n, classes)) * strength / np.sqrt(n)
    return X.astype(np.float32), np.argmax(scores + rng.gumbel(size=scores.shape), axis=1)
