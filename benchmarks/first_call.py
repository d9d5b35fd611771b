"""The time of whole scripts, imports included and with no compilation cache: small ones that fit 700 × 13 values
and predict, and whole studies. Then the time to compile the gradient of a small ridge fit."""

import os
import statistics
import subprocess
import sys
import time

from benchmarks import datasets, report, studies

DATA = """
import numpy as np
rng = np.random.default_rng(0)
X = rng.normal(size=(700, 13))
scores = X @ rng.normal(size=(13, 3)) + rng.gumbel(size=(700, 3))
values, two, three = scores[:, 0], scores[:, 0] > 0, scores.argmax(axis=1)
"""


def _script(module, arguments, home, estimator, theirs, method="predict"):
    return (
        (f"from jaxml import {module}", f"np.asarray({module}.fit({arguments}).{method}(X))"),
        (f"from sklearn.{home} import {estimator}", f"{estimator}{theirs}.{method}(X)"),
    )


# The import and the work, in jaxml and in scikit-learn.
SCRIPTS = {
    "logistic": _script("logistic", "X, two", "linear_model", "LogisticRegression", "().fit(X, two)"),
    "softmax": _script("softmax", "X, three", "linear_model", "LogisticRegression", "().fit(X, three)"),
    "linear": _script("linear", "X, values", "linear_model", "LinearRegression", "().fit(X, values)"),
    "Poisson": _script("glm", "X, three, family='poisson'", "linear_model", "PoissonRegressor", "().fit(X, three)"),
    "k-means, 4 starts": _script("kmeans", "X, 3", "cluster", "KMeans", "(3, n_init=4).fit(X)"),
    "PCA": _script("pca", "X, 3", "decomposition", "PCA", "(3).fit(X)", "transform"),
    "GDA": _script("gda", "X, three", "discriminant_analysis", "LinearDiscriminantAnalysis", "().fit(X, three)"),
    "mixture": _script("mixture", "X, 3", "mixture", "GaussianMixture", "(3).fit(X)"),
    "linear SVM": _script("svm", "X, two", "svm", "LinearSVC", "().fit(X, two)"),
    "kernel SVM": _script("svm", "X, two, kernel='rbf'", "svm", "SVC", "().fit(X, two)"),
}

_RIDGE = """
import time, jax, jax.numpy as jnp
from jaxml import linear
X, y = np.float32(X[:300, :10]), np.float32(values[:300])
jax.jit(jnp.linalg.inv)(jnp.eye(2))  # the compiler and LAPACK start up

def plain(l2, X, y):
    X, y = X - X.mean(axis=0), y - y.mean()
    return jnp.sum(jnp.linalg.solve(X.T @ X + l2 * jnp.eye(10), X.T @ y) ** 2)

def ours(l2, X, y):
    return jnp.sum(linear.fit(X, y, l2=l2).coef ** 2)

start = time.perf_counter()
"""
GRADIENTS = {
    "the data is closed over": "jax.jit(jax.grad(lambda l2: {}(l2, X, y))).lower(1.0).compile()",
    "the data is an argument": "jax.jit(jax.grad({})).lower(1.0, X, y).compile()",
}


def cache_in(folder):
    """The variables that turn on JAX's persistent cache."""
    return {"JAX_COMPILATION_CACHE_DIR": str(folder), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}


def run(*lines, **variables):
    """The seconds that a script takes, and what it prints."""
    env = {key: value for key, value in os.environ.items() if key not in {*cache_in(""), "PYTHONDONTWRITEBYTECODE"}}
    start = time.perf_counter()
    printed = subprocess.check_output([sys.executable, "-c", "\n".join([DATA, *lines])], env=env | variables, text=True)
    return time.perf_counter() - start, printed


def in_turn(measure, *contenders):
    """The median of 3 rounds for each, the speedup, and the last of what `measure` gives beside the seconds."""
    rounds = [[measure(contender) for contender in contenders] for _ in range(3)]
    own, other = (statistics.median(seconds for seconds, _ in each) for each in zip(*rounds, strict=True))
    return [f"{own:.1f} / {other:.1f} s", report.marked(other / own)], [printed.strip() for _, printed in rounds[-1]]


def _study(study):
    read = f"FILE = {str(datasets.path(study.file))!r}"
    times, results = in_turn(lambda script: run(read, script), study.ours, study.theirs)
    return [study.title, *times, f"{1 / study.target:.1f}×", " / ".join(results)]


def _gradient(name, call):
    def seconds(function):
        return float(run(_RIDGE, call.format(function), "print(time.perf_counter() - start)")[1]), ""

    return [f"compiling a ridge fit's gradient, where {name}", *in_turn(seconds, "ours", "plain")[0], "0.4×", ""]


def table():
    rows = [_study(study) for study in studies.STUDIES]
    for name, scripts in SCRIPTS.items():
        target = "0.7×" if "SVM" in name or name == "mixture" else "0.8×"
        rows.append([f"700 × 13: {name}", *in_turn(lambda lines: run(*lines), *scripts)[0], target, ""])
    rows += [_gradient(name, call) for name, call in GRADIENTS.items()]
    return report.lines(["script", "jaxml / peer", "speedup", "target", "result, jaxml / peer"], rows)
