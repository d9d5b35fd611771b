"""One contender in a process of its own: idle thread pools spin, and would slow the others."""

import contextlib
import importlib.metadata
import json
import multiprocessing
import os
import resource
import select
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import datasets

_DISTRIBUTIONS = {
    "jaxml": "jax",
    "intelex": "scikit-learn-intelex",
    "faiss": "faiss-cpu",
    "surprise": "scikit-surprise",
}


class Failed(Exception):
    pass


def environment(device):
    # A BLAS kernel that the environment pins would hold the peers back.
    env = {key: value for key, value in os.environ.items() if not key.startswith("OPENBLAS_")}
    return env | {"JAX_PLATFORMS": {"gpu": "cuda"}.get(device, device)}


class Worker(contextlib.AbstractContextManager):
    """The parent's end. `folder` holds the workload's data, and receives each result."""

    def __init__(self, workload, library, folder, device):
        self.folder = Path(folder)
        self.process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.worker", workload, library, str(folder)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=environment(device),
            cwd=Path(__file__).parents[1],
            process_group=0,  # a peer may start processes of its own
        )

    def run(self, setting, timeout=600):
        """Fit once. Returns the seconds, peak memory and version, and the result."""
        print(json.dumps(setting), file=self.process.stdin, flush=True)
        if not select.select([self.process.stdout], [], [], timeout)[0]:
            raise Failed(f"stopped after {timeout:.0f} s")
        reply = json.loads(self.process.stdout.readline() or '{"error": "its process died"}')
        if "error" in reply:
            raise Failed(reply["error"])
        with np.load(self.folder / "result.npz") as result:
            return reply, list(result.values())

    def __exit__(self, *error):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.communicate()


def _serve(name, library, folder):
    from benchmarks.workloads import WORKLOADS

    warnings.simplefilter("ignore")
    replies, sys.stdout = sys.stdout, sys.stderr
    current = fit = None
    for line in sys.stdin:
        try:
            if line != current:
                current, fit = line, _prepare(WORKLOADS[name], library, folder, **json.loads(line))
            start = time.perf_counter()
            result = fit()
            seconds = time.perf_counter() - start
            result = result() if callable(result) else result
            np.savez(folder / "result.npz", *result)
            reply = {"seconds": seconds, "peak_mb": peak_mb(), **_identity(library)}
            if hasattr(result, "steps"):
                reply["steps"] = round(float(np.mean(result.steps)))
        except Exception as error:  # a peer that cannot run is listed as such
            reply = {"error": f"{type(error).__name__}: {error}"[:200]}
        print(json.dumps(reply), file=replies, flush=True)


def _prepare(workload, library, folder, dtype="float32", threads=None, **options):
    data = datasets.load(folder / "data.npz", dtype)
    fit = workload.contender(library, data, **options)
    if threads:
        from threadpoolctl import threadpool_limits

        threadpool_limits(threads)
    return fit


def peak_mb():
    if sys.platform == "linux":  # there, ru_maxrss starts from the parent's peak
        return _status_mb("VmHWM")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


class Run(NamedTuple):
    first: float
    warm: float | None
    steps: int
    data_mb: float
    peak_mb: float


def alone(fit, data, warm=0):
    """Measure `fit(**data)`, which gives a model, in a process of its own. `warm` more calls give a median."""
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        datasets.save(file := Path(folder) / "data.npz", data)
        return pool.submit(_measure, fit, file, warm).result()


def _measure(fit, file, warm):
    import jax

    data, times, own = datasets.load(file), [], [0.0]
    on_disk = "path" in data and sys.platform == "linux"

    def watch():
        # The pages of a mapped file are the system's cache, and Linux keeps no peak without them.
        while True:
            own[0] = max(own[0], _status_mb("RssAnon"))
            time.sleep(0.005)

    if on_disk:
        threading.Thread(target=watch, daemon=True).start()
    for _ in range(1 + warm):
        start = time.perf_counter()
        steps = int(jax.block_until_ready(fit(**data)).info.steps)
        times.append(time.perf_counter() - start)
    peak = (own[0] if on_disk else peak_mb()) + _device_peak_mb()
    return Run(times[0], statistics.median(times[1:]) if warm else None, steps, file.stat().st_size / 2**20, peak)


def _status_mb(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def _device_peak_mb():
    return (sys.modules["jax"].devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0) / 2**20


def _identity(library):
    identity = {"version": importlib.metadata.version(_DISTRIBUTIONS.get(library, library))}
    if library == "jaxml":
        identity |= {"device": sys.modules["jax"].devices()[0].device_kind, "device_peak_mb": _device_peak_mb()}
    return identity


if __name__ == "__main__":
    _serve(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
