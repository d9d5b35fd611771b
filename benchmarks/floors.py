"""The least time that each workload's arithmetic and reading could take, at the machine's measured ceilings.

A count takes the data, jaxml's result and its number of steps, and gives what is counted, its flops and its bytes. It
leaves out all but the main products: checks, preconditioners, exponentials, searches and factorisations.
"""

import functools
import json
import subprocess
import sys
import timeit
from pathlib import Path

import numpy as np

from benchmarks import machines, recommenders
from benchmarks.worker import environment


def _entries(X):
    """The number of values in `X`, and their bytes in float32, with an index each if it is sparse."""
    return (X.nnz, 8 * X.nnz) if hasattr(X, "nnz") else (X.size, 4 * X.size)


def _gradients(data, result, steps, fits=1):
    (values, size), classes = _entries(data["X"]), int(data["y"].max()) + 1
    scores = fits * (classes if classes > 2 else 1)
    return (
        f"{steps + 1} gradients" + f" of {fits:,} fits" * (fits > 1),
        4 * values * scores * (steps + 1),
        size * (steps + 1),
    )


def _slopes(data, result, steps):
    return _gradients(data | {"y": np.zeros(1)}, result, steps)


def _one_pass(data, result, steps):
    values, size = _entries(data["X"] if "X" in data else data["x"])
    return "one pass", 2 * values, size


def _gram(data, result, steps):
    m, n = data["X"].shape
    return "one symmetric product", m * n * n, 4 * m * n


def _distances(data, result, steps):
    (values, size), starts = _entries(data["X"]), len(data.get("starts", ())) or 1
    return f"the distances of {starts * steps} steps", 2 * values * len(result[0]) * starts * steps, size * steps


def _densities(data, result, steps):
    (m, n), k = data["X"].shape, result[-1].size // data["X"].shape[1] ** 2
    return f"{steps} triangular and symmetric products for each Gaussian", 2 * m * n * n * k * steps, 4 * m * n * steps


def _kernel(data, result, steps):
    m, (support, n) = machines.TRAINING_ROWS, result[0].shape
    return "the kernel of the rows and the support vectors", 2 * m * support * n, 4 * m * n


def _kernel_scores(data, result, steps):
    m, n = len(result[0]), data["X"].shape[1]
    return "the kernel of the rows and the support vectors", 2 * m * len(result[1]) * n, 4 * m * n


def _sweeps(data, result, steps):
    ratings = len(data["values"])
    return f"{2 * steps} gradients", 8 * ratings * recommenders.RANK * steps, 16 * ratings * steps


def _all_scores(data, result, steps):
    users, items = data["user_factors"], data["item_factors"]
    return "every user's score for every item", 2 * len(users) * items.size, 4 * (users.size + items.size)


def _scores_in_turn(data, result, steps):
    users, size = len(result[0]), data["item_factors"].size
    return "each new user's score for every item", 2 * users * size, 4 * users * size


COUNTS = {
    **dict.fromkeys(["large-logistic", "large-softmax"], _gradients),
    **dict.fromkeys(["large-lasso", "large-quantile"], _slopes),
    **dict.fromkeys(["logistic", "logistic-raw", "letter", "mnist", "svm", "sms", "documents", "sms-svm"], _gradients),
    **dict.fromkeys(["search", "search-path", "search-small"], functools.partial(_gradients, fits=100)),
    **dict.fromkeys(["poisson", "poisson-sklearn", "tweedie", "quantile"], _slopes),
    "bootstrap": functools.partial(_gradients, fits=1000),
    **dict.fromkeys(["lloyd", "lloyd-mnist", "lloyd-letter", "kmeans", "kmeans-2000", "sms-kmeans"], _distances),
    **dict.fromkeys(["gda", "pca"], _gram),
    **dict.fromkeys(["mixture", "robust"], _densities),
    **dict.fromkeys(
        ["naive-bayes", "ridge", "lasso", "lasso-path", "codebook", "documents-bayes", "sms-pca"], _one_pass
    ),
    **dict.fromkeys(["rbf", "rbf-intelex"], _kernel),
    **dict.fromkeys(["rbf-scores", "rbf-scores-intelex"], _kernel_scores),
    **dict.fromkeys(["ratings", "ratings-converged", "implicit", "posterior"], _sweeps),
    "recommend": _all_scores,
    "new-users": _scores_in_turn,
}


def floor(name, data, result, steps, device):
    what, flops, size = COUNTS[name](data, result, steps)
    rates = ceilings(device)
    seconds = max(flops / rates["flops"], size / rates["bytes"])
    return {"counted": what, "flops": int(flops), "bytes": int(size), "ceilings": rates, "seconds": seconds}


@functools.cache
def ceilings(device):
    """Flops a second in a large float32 product, and bytes a second in a product with a vector: the best of 20."""
    command, folder = [sys.executable, "-m", "benchmarks.floors"], Path(__file__).parents[1]
    return json.loads(subprocess.check_output(command, env=environment(device), cwd=folder))


def _measure():
    import jax
    import jax.numpy as jnp

    def least(function, *arguments):
        compiled = jax.jit(function)
        return min(timeit.repeat(lambda: compiled(*arguments).block_until_ready(), number=1, repeat=20))

    n = 2048 if jax.default_backend() == "cpu" else 8192
    square, tall = jnp.ones((n, n), np.float32), jnp.ones((128 * n, 256), np.float32)
    product = least(functools.partial(jnp.matmul, precision="highest"), square, square)
    reading = min(least(jnp.matmul, tall, tall[0]), least(jnp.sum, tall))
    return {"flops": 2 * n**3 / product, "bytes": tall.nbytes / reading}


if __name__ == "__main__":
    print(json.dumps(_measure()))
