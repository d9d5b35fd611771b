"""The data of the workloads and of the tests: public files under `JAXML_DATA`, and seeded synthetic sets."""

import gzip
import os
import warnings
from pathlib import Path

import numpy as np
import scipy.ndimage
import scipy.sparse

# The sums of squares that Lloyd's algorithm reaches from the true centres, with k.
BEST_KNOWN = {
    "s1": (15, 8.917650e12),
    "s4": (15, 1.570557e13),
    "a1": (20, 1.214626e10),
    "a3": (50, 2.893742e10),
    "birch1": (100, 9.277286e13),
}


class MissingData(Exception):
    pass


def path(name):
    folder = os.environ.get("JAXML_DATA")
    if not folder or not (Path(folder) / name).exists():
        raise MissingData(f"needs {name} in the folder that JAXML_DATA names (see docs/development.md)")
    return Path(folder) / name


def save(file, data):
    """Arrays, of which `X` may be a CSR matrix."""
    if scipy.sparse.issparse(X := data.get("X")):
        data = data | {"X": X.data, "X_indices": X.indices, "X_starts": X.indptr, "X_shape": X.shape}
    np.savez(file, **data)


def load(file, dtype=None):
    """The inverse of `save`, with floats in `dtype`."""
    with np.load(file) as arrays:
        data = {key: a.astype(dtype, copy=False) if dtype and a.dtype.kind == "f" else a for key, a in arrays.items()}
    if "X_shape" in data:
        parts = data["X"], data.pop("X_indices"), data.pop("X_starts")
        data["X"] = scipy.sparse.csr_array(parts, tuple(data.pop("X_shape")))
    return data


def letter():
    table = np.loadtxt(path("letter/letter-recognition.data"), delimiter=",", dtype=str)
    return {"X": table[:, 1:].astype(np.float32), "y": np.unique(table[:, 0], return_inverse=True)[1]}


def mnist():
    def read(name, header):
        return np.frombuffer(gzip.decompress(path(f"mnist/t10k-{name}-ubyte.gz").read_bytes()), "u1", offset=header)

    pixels = read("images-idx3", 16).reshape(-1, 784)
    return {"X": pixels.astype(np.float32) / 255, "y": read("labels-idx1", 8).astype(np.int64)}


def _digits():
    """MNIST or, on a machine without the public data, ten made-up patterns with noise."""
    try:
        return mnist().values()
    except MissingData:
        warnings.warn("MNIST was not found, so the embeddings are of made-up images.", stacklevel=1)
        rng, digits = np.random.default_rng(0), np.arange(10_000) % 10
        images = scipy.ndimage.gaussian_filter(
            rng.normal(size=(10, 28, 28))[digits] + rng.normal(size=(10_000, 28, 28)), (0, 2, 2)
        )
        return np.float32(images > 0.15), digits


def embeddings(m, n):
    """Random ReLU features of MNIST digits, each shifted by up to two pixels. The class is the digit and its shift
    along a row, so there are 50."""
    (images, digits), rng = _digits(), np.random.default_rng(0)
    chosen, (down, right) = rng.integers(len(digits), size=m), rng.integers(5, size=(2, m))
    padded = np.pad(images.reshape(-1, 28, 28), [(0, 0), (2, 2), (2, 2)])
    shifted = np.lib.stride_tricks.sliding_window_view(padded, (28, 28), (1, 2))[chosen, down, right].reshape(m, -1)
    X = np.maximum(shifted @ (rng.standard_normal((784, n), np.float32) / np.float32(784**0.5)), 0)
    return {"X": X, "y": 5 * digits[chosen] + right}


def lasso_of_embeddings(m, n):
    """The digit as a number to predict, at a hundredth of the penalty that leaves no coefficient."""
    X, y = embeddings(m, n).values()
    y = np.float32(y // 5)
    return {"X": X, "y": y, "l2": np.float64(0), "l1": np.float64(np.abs((y - y.mean()) @ X).max() / 100)}


def with_starts(X, k):
    return {"X": X, "starts": X[np.random.default_rng(0).choice(len(X), (1, k), replace=False)]}


def clustering(name):
    return {"X": np.loadtxt(path(f"clustering/{name}.data.gz"), dtype=np.float32)}


def correlated(m, n, raw=False):
    """Columns correlated 0.9^|i-j|, and labels from a logistic model whose scores have a spread of 2."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((m, n)) @ np.linalg.cholesky(0.9 ** abs(np.arange(n)[:, None] - np.arange(n))).T
    scores = X @ rng.standard_normal(n)
    y = (rng.logistic(size=m) < 2 * scores / scores.std()).astype(np.int64)
    return {"X": (X * np.logspace(-1, 2, n) + 5 if raw else X).astype(np.float32), "y": y}


def resampled(m, n, resamples):
    counts = np.random.default_rng(1).multinomial(m, np.full(m, 1 / m), resamples)
    return correlated(m, n) | {"counts": counts.astype(np.float32)}


def blobs(m, n, k, spread, starts=0):
    """Unit Gaussians around k centres of the given spread, and sets of k rows to start from."""
    rng = np.random.default_rng(0)
    y = rng.integers(k, size=m)
    X = (spread * rng.standard_normal((k, n))[y] + rng.standard_normal((m, n))).astype(np.float32)
    return {"X": X, "y": y, "starts": X[rng.choice(m, (starts, k), replace=False)]}


def anomalies(name):
    with np.load(path(f"anomaly/{name}.npz")) as file:
        return {"X": file["X"], "y": file["y"]}


def sparse_signal(m, n):
    """The columns of `correlated`, and a noisy sum of a tenth of them, or of 20 if that is fewer."""
    rng = np.random.default_rng(2)
    X, count = correlated(m, n)["X"], min(n // 10, 20)
    y = X[:, rng.choice(n, count, replace=False)] @ rng.standard_normal(count) + rng.standard_normal(m)
    return {"X": X, "y": y.astype(np.float32)}


def lasso_path():
    data = sparse_signal(500, 5000)
    largest = np.abs((data["y"] - data["y"].mean()) @ data["X"]).max()
    return data | {"l1": np.geomspace(largest, largest / 100, 50)}


def claims(m, power):
    """Insurance policies: 20 correlated columns, 40 dummies of levels that differ in frequency, and the log of the
    years insured. `y` is the number of claims or, if `power` is above 1, their total."""
    rng = np.random.default_rng(0)
    shares = 1 / np.arange(1, 12)
    dummies = [np.eye(11)[rng.choice(11, m, p=shares / shares.sum()), 1:] for _ in range(4)]
    X, offset = np.hstack([correlated(m, 20)["X"], *dummies]), np.log(rng.uniform(0.05, 1, m))
    z = X @ rng.standard_normal(60)
    y = rng.poisson(np.exp(0.7 * (z - z.mean()) / z.std() - 1 + offset))
    y = y if power == 1 else rng.gamma(2.0 * y, 500)
    return {"X": np.float32(X), "y": np.float32(y), "offset": np.float32(offset), "power": np.float64(power)}


def heavy_tailed(m):
    """A regression on 20 correlated columns, whose noise is Student's and grows with the first of them."""
    X, rng = correlated(m, 20)["X"], np.random.default_rng(1)
    return {"X": X, "y": np.float32(X @ rng.standard_normal(20) + rng.standard_t(3, m) * np.exp(X[:, 0] / 2))}


def contaminated(m, n):
    """The columns of `correlated`, with a fifth of the rows moved away from the rest."""
    X = correlated(m, n)["X"]
    X[::5] += 3 * np.random.default_rng(3).standard_normal(n, np.float32)
    return {"X": X}


def movielens():
    """Every fifth rating is held out."""
    users, items, values = np.loadtxt(
        path("ml-latest-small/ratings.csv"), delimiter=",", skiprows=1, usecols=range(3)
    ).T
    columns = {"users": users.astype(np.int64), "items": items.astype(np.int64), "values": values.astype(np.float32)}
    held = np.arange(len(values)) % 5 == 0
    return {name: a[~held] for name, a in columns.items()} | {f"test_{name}": a[held] for name, a in columns.items()}


def plays(users, items, count, tastes=50):
    """Counts of use in no order. Activity is log-normal, popularity follows Zipf's law, and half of a user's plays
    come from the ranking of one of some tastes."""
    rng = np.random.default_rng(0)
    activity, popularity = rng.lognormal(0, 1, users), 1 / (np.arange(items) + 10)
    rankings = np.stack([rng.permutation(items) for _ in range(tastes + 1)])
    pairs = np.zeros(0, np.int64)
    while len(pairs) < count:
        who = rng.choice(users, count // 2, p=activity / activity.sum())
        place = rng.choice(items, len(who), p=popularity / popularity.sum())
        what = rankings[np.where(rng.random(len(who)) < 0.5, tastes, who % tastes), place]
        pairs = np.sort(np.append(pairs, who * items + what))
        pairs = pairs[np.append(True, np.diff(pairs) > 0)]
    who, what = np.divmod(rng.permutation(pairs)[:count], items)
    who, what = (np.unique(ids, return_inverse=True)[1] for ids in (who, what))  # a few ids were never drawn
    return {
        "users": who.astype(np.int32),
        "items": what.astype(np.int32),
        "values": rng.geometric(0.3, count).astype(np.float32),
    }


def a9a():
    from sklearn.datasets import load_svmlight_file

    X, y = load_svmlight_file(str(path("a9a/a9a")), n_features=123)
    return {"X": X.toarray().astype(np.float32), "y": (y > 0).astype(np.int64)}


def ripples(m, n):
    """Two classes with a curved border, and some noise."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((m, n), np.float32)
    a, b, c = (X @ np.linalg.qr(rng.standard_normal((n, 3)))[0]).T
    return {"X": X, "y": (np.sin(2 * a) + b * c + 0.3 * rng.standard_normal(m) > 0).astype(np.int64)}


def sms():
    """Counts of the words in text messages, and 1 for spam."""
    from sklearn.feature_extraction.text import CountVectorizer

    lines = path("sms-spam/SMSSpamCollection").read_text(encoding="utf-8").rstrip("\n").split("\n")
    labels, texts = zip(*(line.split("\t", 1) for line in lines), strict=True)
    return {"X": CountVectorizer(dtype=np.float32).fit_transform(texts), "y": (np.array(labels) == "spam").astype(int)}


def sms_tfidf():
    """Those of the same messages that hold a word, as TF-IDF rows."""
    from sklearn.feature_extraction.text import TfidfTransformer

    X = scipy.sparse.csr_array(TfidfTransformer().fit_transform(sms()["X"]))
    return {"X": X[np.diff(X.indptr) > 0]}


def documents(m, n, words=60):
    """Sparse counts of words that follow Zipf's law, in documents of log-normal length, with logistic labels."""
    rng = np.random.default_rng(0)
    rows = np.repeat(np.arange(m, dtype=np.int32), 1 + rng.lognormal(np.log(words) - 0.125, 0.5, m).astype(int))
    ranks = (5 * (n / 5 + 1) ** rng.random(len(rows)) - 5).astype(np.int32)
    X = scipy.sparse.csr_array(
        (np.ones(len(rows), np.float32), (rows, rng.permutation(n).astype(np.int32)[ranks])), (m, n)
    )
    scores = X @ rng.standard_normal(n)
    return {"X": X, "y": (rng.logistic(size=m) < 4 * (scores - scores.mean()) / scores.std()).astype(np.int64)}
