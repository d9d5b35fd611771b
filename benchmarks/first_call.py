"""Print the time of a whole script that imports a library and fits 150 rows, and that of the same fit when warm."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

DATA = "import numpy as np; X = np.random.default_rng(0).normal(size=(150, 4)); y = X[:, 0] > X[:, 1] ** 2"

# The import and the fit, in jaxml and in scikit-learn.
SCRIPTS = {
    "logistic": (
        ("from jaxml import logistic", "np.asarray(logistic.fit(X, y).coef)"),
        ("from sklearn.linear_model import LogisticRegression", "LogisticRegression().fit(X, y)"),
    ),
    "k-means, 4 starts": (
        ("from jaxml import kmeans", "np.asarray(kmeans.fit(X, 3).centroids)"),
        ("from sklearn.cluster import KMeans", "KMeans(3, n_init=4).fit(X)"),
    ),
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


def warm_ms(imports, fit):
    timing = f"import timeit; print(np.median(timeit.repeat(lambda: {fit}, number=1, repeat=300)))"
    return 1000 * float(run(imports, timing)[1])


def line(name, ours, theirs):
    with tempfile.TemporaryDirectory() as folder:
        # The first round writes the bytecode and fills the cache.
        rounds = [(run(*ours)[0], run(*ours, **cache_in(folder))[0], run(*theirs)[0]) for _ in range(6)][1:]
    cold, cached, other = map(statistics.median, zip(*rounds, strict=True))
    scripts = f"{cold:.2f} s ({cold / other:.1f}×) | {cached:.2f} s ({cached / other:.1f}×) | {other:.2f} s"
    return f"| {name} | {scripts} | {warm_ms(*ours):.2f} / {warm_ms(*theirs):.2f} ms |"


if __name__ == "__main__":
    print(
        "| script | jaxml | with the cache | scikit-learn | a warm fit, jaxml / scikit-learn |\n" + "| --- " * 5 + "|"
    )
    for name, scripts in SCRIPTS.items():
        print(line(name, *scripts), flush=True)
