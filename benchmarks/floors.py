"""The least time that a large job's arithmetic and reading could take, at the machine's measured ceilings.

A count takes the data, jaxml's result and its number of steps, and gives its flops and its bytes. It leaves out all but
the main products: checks, preconditioners, exponentials, searches and factorisations.
"""

import functools
import json
import subprocess
import sys
import timeit
from pathlib import Path

import numpy as np

from benchmarks.worker import environment


def _entries(X):
    """The number of values in `X`, and their bytes in float32, with an index each if it is sparse."""
    return (X.nnz, 8 * X.nnz) if hasattr(X, "nnz") else (X.size, 4 * X.size)


def gradients(data, result, steps):
    (values, size), scores = _entries(data["X"]), np.size(result[1])
    return 4 * values * scores * (steps + 1), size * (steps + 1)


def distances(data, result, steps):
    values, size = _entries(data["X"])
    return 2 * values * len(result[0]) * steps, size * steps


def axes(data, result, steps):
    return gradients(data, [None, result[0][:, 0]], steps)


def searches(data, result, steps):
    """One gradient of each fit."""
    return gradients(data, [None, 0], result[0].size)


def encodings(data, result, steps):
    return 2 * len(data["X"]) * result[1].size * (steps + 1), 4 * data["X"].size * (steps + 1)


def look_ups(data, result, steps):
    return data["codes"].size * len(data["queries"]), data["codes"].nbytes


def sweeps(data, result, steps):
    ratings = len(data["values"])
    return 8 * ratings * result[0].shape[1] * steps, 16 * ratings * steps


def seconds(count, rates, *job):
    flops, size = count(*job)
    return max(flops / rates["flops"], size / rates["bytes"])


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
