"""Print warm times at odd shapes beside scikit-learn's, both with their defaults. Arguments pick models.

This looks for cliffs. Unlike the main benchmark it does not hold the two to one objective.
"""

import functools
import sys
import time
import warnings

import jax

import jaxml
from benchmarks import datasets

TABLES = {"50 × 10": (50, 10), "200,000 × 2": (200_000, 2), "5,000 × 2,000": (5000, 2000), "200 × 2,000": (200, 2000)}

# Our fit, and the class of scikit-learn's with its settings.
MODELS = {
    "logistic": (lambda X, y: jaxml.logistic.fit(X, y % 2), "LogisticRegression", {}),
    "softmax": (jaxml.softmax.fit, "LogisticRegression", {}),
    "ridge": (functools.partial(jaxml.linear.fit, l2=1.0), "Ridge", {}),
    "lasso": (lambda X, y: jaxml.linear.fit(X, y, l1=0.05 * len(X)), "Lasso", {"alpha": 0.05}),
    "linear SVM": (lambda X, y: jaxml.svm.fit(X, y % 2, loss="squared_hinge"), "LinearSVC", {}),
    "GDA": (jaxml.gda.fit, "LinearDiscriminantAnalysis", {"solver": "lsqr"}),
    "naive Bayes": (jaxml.naive_bayes.fit, "GaussianNB", {}),
    "PCA, k=2": (lambda X, y: jaxml.pca.fit(X, 2), "PCA", {"n_components": 2}),
    "k-means, k=2": (lambda X, y: jaxml.kmeans.fit(X, 2), "KMeans", {"n_clusters": 2, "n_init": 4}),
    "k-means, k=2,000": (lambda X, y: jaxml.kmeans.fit(X, 2000), "KMeans", {"n_clusters": 2000, "n_init": 4}),
    "mixture, k=2, diagonal": (
        lambda X, y: jaxml.mixture.fit(X, 2, covariance="diag"),
        "GaussianMixture",
        {"n_components": 2, "covariance_type": "diag"},
    ),
}
BINARY = "logistic", "linear SVM"


def seconds(fit):
    """The least time of 3 to 50 calls, as many as a second holds. A call of over 20 seconds is not repeated."""
    time.sleep(0.2)  # for the other library's threads to stop spinning
    times = []
    while (len(times) < 3 or sum(times[1:]) < 1) and len(times) < 50 and min(times, default=0) < 20:
        start = time.perf_counter()
        jax.block_until_ready(fit())
        times.append(time.perf_counter() - start)
    return min(times)


def cell(name, shape):
    from sklearn.utils import all_estimators

    (ours, estimator, options), data = MODELS[name], datasets.blobs(*shape, 4, spread=2 / shape[1] ** 0.5)
    if options.get("n_clusters", 0) > shape[0] // 2:
        return ""
    X, y, theirs = data["X"], data["y"], dict(all_estimators())[estimator](**options)
    own, other = seconds(lambda: ours(X, y)), seconds(lambda: theirs.fit(X, y % 2 if name in BINARY else y))
    jax.clear_caches()
    return f"{1000 * own:,.{int(own < 0.01)}f}, {other / own:.1f}×"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(f"| ms, and speedup | {' | '.join(TABLES)} |\n" + "| --- " * 5 + "|")
    for name in sys.argv[1:] or MODELS:
        print(f"| {name} | {' | '.join(cell(name, shape) for shape in TABLES.values())} |", flush=True)
