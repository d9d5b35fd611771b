"""One contender in a process of its own: idle thread pools spin, and would slow the others."""

import contextlib
import importlib.metadata
import json
import os
import resource
import select
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np

_DISTRIBUTIONS = {
    "jaxml": "jax",
    "intelex": "scikit-learn-intelex",
    "faiss": "faiss-cpu",
    "surprise": "scikit-surprise",
}


class Failed(Exception):
    pass


class Worker(contextlib.AbstractContextManager):
    """The parent's end. `folder` holds the workload's data, and receives each result."""

    def __init__(self, workload, library, folder, device, python=sys.executable):
        # A BLAS kernel that the environment pins would hold the peers back.
        env = {key: value for key, value in os.environ.items() if not key.startswith("OPENBLAS_")}
        self.folder = Path(folder)
        self.process = subprocess.Popen(
            [python, "-m", "benchmarks.worker", workload, library, str(folder)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=env | {"JAX_PLATFORMS": {"gpu": "cuda"}.get(device, device)},
            cwd=Path(__file__).parents[1],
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
        self.process.kill()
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
            np.savez(folder / "result.npz", *result)
            reply = {"seconds": seconds, "peak_mb": peak_mb(), **_identity(library)}
        except Exception as error:  # a peer that cannot run is listed as such
            reply = {"error": f"{type(error).__name__}: {error}"[:200]}
        print(json.dumps(reply), file=replies, flush=True)


def _prepare(workload, library, folder, dtype="float32", threads=None, **options):
    with np.load(folder / "data.npz") as file:
        data = {key: a.astype(dtype, copy=False) if a.dtype.kind == "f" else a for key, a in file.items()}
    fit = workload.contender(library, data, **options)
    if threads:
        from threadpoolctl import threadpool_limits

        threadpool_limits(threads)
    return fit


def peak_mb():
    if sys.platform == "linux":  # there, ru_maxrss starts from the parent's peak
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def _identity(library):
    identity = {"version": importlib.metadata.version(_DISTRIBUTIONS.get(library, library))}
    if library == "jaxml":
        device = sys.modules["jax"].devices()[0]
        identity["device"] = device.device_kind
        identity["device_peak_mb"] = (device.memory_stats() or {}).get("peak_bytes_in_use", 0) / 2**20
    return identity


if __name__ == "__main__":
    _serve(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
