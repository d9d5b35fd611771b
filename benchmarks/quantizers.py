"""The contenders among vector quantizers, and their objectives in float64."""

import functools

import numpy as np

from benchmarks import datasets
from benchmarks.contenders import Call, Result

PARTS, STAGES, BEST = 16, 4, 10


def _trained_codes(fit, count, X):
    model = fit(X, count)
    return model, model.encode(X)


def train_and_encode(library, data, solver=None, jit=False, kind="product"):
    """Output a function that gives the decoded rows, which is not timed. For faiss, `solver` is the beam's size."""
    X, count = data["X"], PARTS if kind == "product" else STAGES
    if library == "jaxml":
        from jaxml import quantize

        def later(found):
            found[1].block_until_ready()
            return lambda: Result(found[0], lambda model: [model.decode(found[1]), model.codebooks])

        return Call(functools.partial(_trained_codes, getattr(quantize, kind), count), X, jit=jit, finish=later)
    import faiss

    def fit():
        model = (faiss.ProductQuantizer if kind == "product" else faiss.ResidualQuantizer)(X.shape[1], count, 8)
        if kind == "residual":
            model.max_beam_size, model.train_type = int(solver.split()[1]), faiss.ResidualQuantizer.Train_default
        model.train(X)
        codes = model.compute_codes(X)
        return lambda: [model.decode(codes)]

    return fit


def error(result, data):
    return np.mean(np.square(data["X"] - result[0], dtype=float)) * data["X"].shape[1]


def codes_and_queries(m):
    """Codes of embeddings, under codebooks that both libraries get."""
    from jaxml import quantize

    X = datasets.embeddings(m + 100, 128)["X"]
    model = quantize.product(X[:50_000], PARTS)
    return {"queries": X[m:], "codes": np.asarray(model.encode(X[:m])), "codebooks": np.asarray(model.codebooks)}


def search(library, data, solver=None, jit=False):
    queries, codes, codebooks = data["queries"], data["codes"], data["codebooks"]
    if library == "jaxml":
        from jaxml import quantize

        rows = np.hstack(codebooks)
        model = quantize.product(rows, PARTS, init=codebooks, max_steps=0, tol=0)
        return Call(model.search, queries, codes, k=BEST, jit=jit, finish=lambda found: [np.asarray(found[0])])
    import faiss

    index = faiss.IndexPQ(queries.shape[1], PARTS, 8)
    faiss.copy_array_to_vector(codebooks.ravel(), index.pq.centroids)
    index.is_trained = True
    index.add_sa_codes(codes)
    return lambda: index.search(queries, BEST)[1:]


def distance(result, data):
    """The mean squared distance to the codes that were found; infinite if one is repeated."""
    (found,) = result
    rows = data["codebooks"][np.arange(PARTS), data["codes"][found]].reshape(*found.shape, -1)
    return np.mean(np.square(rows - data["queries"][:, None], dtype=float)) if np.diff(np.sort(found)).all() else np.inf
