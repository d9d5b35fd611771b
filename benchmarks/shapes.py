"""Warm times at odd shapes, beside scikit-learn at the loosest tolerance that reaches jaxml's objective."""

import functools
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

import jaxml
from benchmarks import datasets, objectives, report

TABLES = {"50 × 10": (50, 10), "200,000 × 2": (200_000, 2), "5,000 × 2,000": (5000, 2000), "200 × 2,000": (200, 2000)}
TOLERANCES = 1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-8
_LONGEST = 8  # seconds, past which a peer's tolerance is not tightened


class Model(NamedTuple):
    """`objective(a, b, ..., X, y)` takes jaxml's `params`, or the peer's attributes `read`. A closed form has none."""

    ours: Callable
    estimator: str
    settings: tuple = ({},)
    objective: Callable | None = None
    read: tuple = ("coef_", "intercept_")
    within: float = 1e-5
    classes: int = 4


def _log_loss(coef, intercept, X, y):
    coef = np.squeeze(coef) if len(coef) == X.shape[1] else np.squeeze(coef.T)
    return objectives.linear(coef, np.squeeze(intercept), X, y)


def _squared_hinge(coef, intercept, X, y):
    coef = np.ravel(coef).astype(float)
    return np.sum(np.maximum(1 - (2 * y - 1) * (X @ coef + intercept), 0) ** 2) + coef @ coef / 2


def _diagonal_mixture(weights, means, variances, X, y):
    weights, means, variances = (np.asarray(a, float) for a in (weights, means, variances))
    misfit = [
        ((X - mean) ** 2 / v + np.log(2 * np.pi * v)).sum(axis=1) for mean, v in zip(means, variances, strict=True)
    ]
    return -np.mean(np.logaddexp.reduce(np.log(weights / weights.sum())[:, None] - np.array(misfit) / 2))


_SOLVERS = tuple({"solver": solver, "max_iter": 1000} for solver in ("lbfgs", "newton-cg"))
MODELS = {
    "logistic": Model(jaxml.logistic.fit, "LogisticRegression", _SOLVERS, _log_loss, classes=2),
    "softmax": Model(jaxml.softmax.fit, "LogisticRegression", _SOLVERS, _log_loss),
    "ridge": Model(functools.partial(jaxml.linear.fit, l2=1.0), "Ridge"),
    "lasso": Model(
        lambda X, y: jaxml.linear.fit(X, y, l1=0.05 * len(X)),
        "Lasso",
        ({"alpha": 0.05},),
        lambda coef, intercept, X, y: objectives.least_squares(coef, intercept, X, y, 0, 0.05 * len(X)),
    ),
    "linear SVM": Model(
        functools.partial(jaxml.svm.fit, loss="squared_hinge"),
        "LinearSVC",
        ({"intercept_scaling": 100},),
        _squared_hinge,
        classes=2,
    ),
    "GDA": Model(jaxml.gda.fit, "LinearDiscriminantAnalysis", ({"solver": "lsqr"},)),
    "naive Bayes": Model(jaxml.naive_bayes.fit, "GaussianNB"),
    "PCA, k=2": Model(
        lambda X, y: jaxml.pca.fit(X, 2),
        "PCA",
        ({"n_components": 2}, {"n_components": 2, "svd_solver": "arpack"}),
        lambda components, mean, X, y: objectives.reconstruction(components, mean, X) + 1,  # 0 for two columns
        ("components_", "mean_"),
    ),
    "k-means, k=2": Model(
        lambda X, y: jaxml.kmeans.fit(X, 2),
        "KMeans",
        ({"n_clusters": 2, "n_init": 4},),
        lambda centroids, X, y: objectives.distortion(centroids, X),
        ("cluster_centers_",),
    ),
    "mixture, k=2, diagonal": Model(
        lambda X, y: jaxml.mixture.fit(X, 2, covariance="diag"),
        "GaussianMixture",
        ({"n_components": 2, "covariance_type": "diag", "max_iter": 5000},),
        _diagonal_mixture,
        ("weights_", "means_", "covariances_"),
    ),
}


def seconds(fit):
    """The least time of 3 to 50 calls, as many as half a second holds. A call of over 3 seconds is not repeated."""
    time.sleep(0.2)  # for the other library's threads to stop spinning
    times = []
    while (len(times) < 3 or sum(times[1:]) < 0.5) and len(times) < 50 and min(times, default=0) < 3:
        start = time.perf_counter()
        jax.block_until_ready(fit())
        times.append(time.perf_counter() - start)
    return min(times)


def table_of(model, shape):
    data = datasets.blobs(*shape, 4, spread=2 / shape[1] ** 0.5)
    return data["X"], data["y"] % model.classes


def _peer_seconds(model, X, y, least):
    """The time of the quickest setting that reaches `least`, and whether there is one. If not, that of the nearest."""
    from sklearn.utils import all_estimators

    estimator, reached, missed = dict(all_estimators())[model.estimator], [], []
    for settings in model.settings:
        for tol in TOLERANCES if model.objective else [None]:
            peer, start = estimator(**settings, **({"tol": tol, "random_state": 0} if tol else {})), time.perf_counter()
            try:
                peer.fit(X, y)
            except ValueError:  # ARPACK cannot find all the axes
                break
            taken = time.perf_counter() - start
            gap = model.objective(*(getattr(peer, a) for a in model.read), X, y) / least - 1 if tol else 0
            if gap <= model.within:
                reached.append(taken if taken > 3 else seconds(functools.partial(peer.fit, X, y)))
                break
            missed.append((round(gap / model.within), taken))
            if taken > min([_LONGEST, *reached]):
                break
    return (min(reached), True) if reached else (min(missed)[1], False)


def cell(model, shape):
    X, y = table_of(model, shape)
    params = jax.tree.leaves(jax.device_get(model.ours(X, y).params))
    own = seconds(lambda: model.ours(X, y))
    other, is_equal = _peer_seconds(model, X, y, model.objective and model.objective(*params, X, y))
    return f"{1000 * own:,.{int(own < 0.01)}f} ms, {report.marked(other / own)}" + " †" * (not is_equal)


def table():
    with warnings.catch_warnings(action="ignore"):
        rows = [[name, *(cell(model, shape) for shape in TABLES.values())] for name, model in MODELS.items()]
    return report.lines(["jaxml, and its speedup", *TABLES], rows)
