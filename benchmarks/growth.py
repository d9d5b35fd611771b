"""Each model's time and peak memory at one and at ten times the rows, with its default settings."""

import functools

import jaxml
from benchmarks import datasets
from benchmarks.worker import alone

ROWS = 50_000


def _table(m):
    data = datasets.blobs(m, 32, 8, spread=0.7)
    return {"X": data["X"], "y": data["y"]}


def _binary(m):
    return datasets.correlated(m, 32)


def _recommender(users, items, values):
    return jaxml.cofi.fit(jaxml.cofi.Ratings.from_triples(users, items, values), 16, implicit=True, max_steps=10, tol=0)


# The data, the rows at the smaller size, and the fit.
MODELS = {
    "logistic": (_binary, ROWS, jaxml.logistic.fit),
    "logistic, sparse": (functools.partial(datasets.documents, n=20_000), ROWS // 5, jaxml.logistic.fit),
    "softmax": (_table, ROWS, jaxml.softmax.fit),
    "linear": (_table, ROWS, jaxml.linear.fit),
    "linear, l1": (_table, ROWS, functools.partial(jaxml.linear.fit, l1=100.0)),
    "glm, poisson": (_table, ROWS, functools.partial(jaxml.glm.fit, family="poisson")),
    "glm, quantile": (datasets.heavy_tailed, ROWS, functools.partial(jaxml.glm.fit, family=jaxml.glm.quantile(0.9))),
    "gaussian": (_table, ROWS, lambda X, y: jaxml.gaussian.fit(X)),
    "gda": (_table, ROWS, functools.partial(jaxml.gda.fit, covariance="full")),
    "naive_bayes": (_table, ROWS, jaxml.naive_bayes.fit),
    "pca": (_table, ROWS, lambda X, y: jaxml.pca.fit(X, 8)),
    "kmeans": (_table, ROWS, lambda X, y: jaxml.kmeans.fit(X, 8)),
    "mixture": (_table, ROWS, lambda X, y: jaxml.mixture.fit(X, 8)),
    "anomaly, robust": (_table, ROWS, lambda X, y: jaxml.anomaly.fit(X, robust=True)),
    "quantize": (_table, ROWS, lambda X, y: jaxml.quantize.fit(X, 16)),
    "cofi, 10 sweeps": (lambda m: datasets.plays(m // 50, 5000, m), 4 * ROWS, _recommender),
    "svm, linear": (_binary, ROWS, jaxml.svm.fit),
    "svm, 200 landmarks": (_binary, ROWS // 5, functools.partial(jaxml.svm.fit, kernel="rbf", landmarks=200)),
    "svm, exact kernel": (_binary, ROWS // 20, functools.partial(jaxml.svm.fit, kernel="rbf")),
}


def _fit(name, **data):
    return MODELS[name][2](**data)


def line(name):
    make, m, _ = MODELS[name]
    small, large = (alone(functools.partial(_fit, name), make(rows), warm=2) for rows in (m, 10 * m))
    times = f"{small.warm:.3g} → {large.warm:.3g} ({large.warm / small.warm:.1f}×)"
    pairs = (f"{getattr(small, field):.0f} → {getattr(large, field):.0f}" for field in ("steps", "data_mb", "peak_mb"))
    return f"| {name} | {m:,} | {times} | {' | '.join(pairs)} |"


def table():
    return ["| model | rows | seconds | steps | data, MB | peak, MB |", "| --- " * 6 + "|", *map(line, MODELS)]
