"""One of two processes that fit together: `python -m tests.two_processes <job> <port> <process> <file>`."""

import functools
import os
import pickle
import sys
import threading
from pathlib import Path

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxlib import _jax

import jaxml
from jaxml import anomaly, cofi, features, kmeans, linear, softmax
from tests.support import classification


def table():
    """The second process gets the last 23 rows, which lack the class "a"."""
    X, y = classification(100, 3, 3)
    y[77:] = np.maximum(y[77:], 1)
    return X, np.array(["a", "b", "c"])[y]


def triples():
    rng = np.random.default_rng(0)
    users, items = np.divmod(np.sort(rng.permutation(130)[:100]), 10)
    return np.char.add("u", users.astype(str)), items, np.float32(users % 3 + items % 4 + rng.random(100))


def fits(own, spread):
    X, y = spread(*(a[own] for a in table()))
    (ratings,) = spread(cofi.Ratings.from_triples(*(a[own] for a in triples())), None)[:1]
    model = softmax.fit(X, y, class_weight="balanced")
    recommender = cofi.fit(ratings, 2, l2=1.0, tol=1e-5)
    # Only the second process has a missing value, and only the first has ratings here.
    w = np.arange(100)[own] != 80
    _, target, w = spread(table()[0][own], np.where(w, table()[0][own, 0] ** 2, np.nan), w)
    first = [a[own][np.arange(100)[own] < 77] for a in triples()]
    return {
        "users": cofi.Ratings.from_triples(*spread(*first)).user_ids,
        "classes": model.classes,
        "own": model.predict_proba(X),
        "numbers": [
            model.params,
            jax.vmap(lambda l2: linear.cost((np.ones(3), 0.0), X, target, l2=l2, sample_weight=w))(np.arange(2.0)),
            kmeans.fit(X, 3, refine=False).centroids,
            anomaly.fit(X).threshold,
            jaxml.chain(features.standardize, linear.fit)(X, target, sample_weight=w).coef,
            recommender.recommend(["u0", "u12"], 1)[1],
        ],
    }


def main(job, port, process, file):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 1 + int(process))
    address, process = f"127.0.0.1:{port}", int(process)
    # Left alone, gloo listens on the address of the host's name.
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    jax.distributed.initialize(
        address,
        2,
        process,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        heartbeat_timeout_seconds=10 if job == "die" else 100,
    )
    own = slice(77, None) if process else slice(77)
    X, y = (a[own] for a in table())
    if job == "die":
        X, y = jaxml.shard(X, y)
        if process == 1:
            jax.monitoring.register_event_duration_secs_listener(_die_soon)
        softmax.fit(X, y, tol=0, max_steps=10**9)
    results = fits(own, jaxml.shard)
    rows = NamedSharding(jax.make_mesh((3,), ("data",)), PartitionSpec("data"))
    whole = (jax.make_array_from_callback(a.shape, rows, a.__getitem__) for a in classification(99, 3, 3))
    results["numbers"].append(softmax.fit(*whole).params)
    X[3, 1] = np.nan if process else 0
    jobs = {
        "error": lambda: softmax.fit(*jaxml.shard(X, y)),
        "repeat": lambda: cofi.fit(jaxml.shard(cofi.Ratings.from_triples([0], [0], [1.0])), 1),
    }
    for name, call in jobs.items():
        try:
            call()
        except ValueError as error:
            results[name] = str(error)
    Path(file).write_bytes(pickle.dumps(results))


def _die_soon(event, duration, **details):
    """A second into the solver's loop."""
    if event.endswith("backend_compile_duration") and "advance" in details["fun_name"]:
        threading.Timer(1, os._exit, [9]).start()


if __name__ == "__main__":
    main(*sys.argv[1:])
