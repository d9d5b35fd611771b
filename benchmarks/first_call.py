"""Print the time of whole scripts, imports included and with no compilation cache: small ones that fit 700 × 13 values
and predict, and whole studies. Then the time to compile the gradient of a small ridge fit."""

import os
import statistics
import subprocess
import sys
import time

from benchmarks import datasets, studies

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


def warm_ms(imports, work):
    timing = f"import timeit; print(np.median(timeit.repeat(lambda: {work}, number=1, repeat=21)))"
    return 1000 * float(run(imports, timing)[1])


def in_turn(measure, *contenders):
    """The median of 5 rounds for each. A round before them writes the bytecode."""
    rounds = [[measure(contender) for contender in contenders] for _ in range(6)][1:]
    own, other = map(statistics.median, zip(*rounds, strict=True))
    return f"{own:.2f} s | {other:.2f} s | {own / other:.2f}"


def script_line(name, ours, theirs):
    times = in_turn(lambda lines: run(*lines)[0], ours, theirs)
    return f"| {name} | {times} | {warm_ms(*ours):.1f} / {warm_ms(*theirs):.1f} ms |"


def study_line(study):
    try:
        read = f"FILE = {str(datasets.path(study.file))!r}"
    except datasets.MissingData as reason:
        return f"| {study.title} | skipped: it {reason} |"
    times = in_turn(lambda script: run(read, script)[0], study.ours, study.theirs)
    results = " / ".join(run(read, script)[1].strip() for script in (study.ours, study.theirs))
    return f"| {study.title} | {times} | {study.target} | {results} |"


def gradient_line(name, call):
    def seconds(function):
        return float(run(_RIDGE, call.format(function), "print(time.perf_counter() - start)")[1])

    return f"| {name} | {in_turn(seconds, 'ours', 'plain')} |"


if __name__ == "__main__":
    print("| script | jaxml | scikit-learn | ratio | warm, jaxml / scikit-learn |\n" + "| --- " * 5 + "|")
    for name, scripts in SCRIPTS.items():
        print(script_line(name, *scripts), flush=True)
    print("\n| study | jaxml | peer | ratio | target | result, jaxml / peer |\n" + "| --- " * 6 + "|")
    for study in studies.STUDIES:
        print(study_line(study), flush=True)
    print("\n| compiling a gradient in `l2` | jaxml | `jnp.linalg.solve` | ratio |\n" + "| --- " * 4 + "|")
    for name, call in GRADIENTS.items():
        print(gradient_line(name, call), flush=True)
