"""The time of one fit, any compiling included, and the held-out accuracy of classifiers on tables of several shapes."""

import time

import jax
import numpy as np
import scipy.io

from benchmarks import datasets
from jaxml import logistic, metrics, svm

FITS = {
    "logistic": logistic.fit,
    "linear SVM": lambda X, y: svm.fit(X, y, C=0.1),
    "Gaussian kernel": lambda X, y: svm.fit(X, y, kernel="rbf"),
    "300 landmarks": lambda X, y: svm.fit(X, y, kernel="rbf", landmarks=300),
}


def _tables():
    train, test = (scipy.io.loadmat(datasets.path(f"coursera-ml/spam{part}.mat")) for part in ("Train", "Test"))
    yield "spam", train["X"].astype(np.float32), train["y"], test["Xtest"], test["ytest"]
    for m in 1_000, 10_000, 30_000, 100_000:
        X, y = datasets.ripples(m + 10_000, 10).values()
        yield "ripples", X[:m], y[:m], X[m:], y[m:]


def _measure(fit, X, y, X_test, y_test):
    start = time.perf_counter()
    model = jax.block_until_ready(fit(X, y))
    seconds = time.perf_counter() - start
    return f"{seconds:.2g} s, {metrics.accuracy(y_test, model.predict(X_test)):.1%}"


def table():
    yield f"| table | {' | '.join(FITS)} |\n" + "| --- " * (len(FITS) + 1) + "|"
    for name, *data in _tables():
        cells = " | ".join(_measure(fit, *data) for fit in FITS.values())
        yield f"| {name}, {len(data[0]):,} × {data[0].shape[1]:,} | {cells} |"
