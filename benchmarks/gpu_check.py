"""On a GPU, in ten minutes and with no network: the tests that matter on a device, and the large jobs under `jax.jit`
at ten times the rows, beside plain PyTorch and the card's floor. With `--device cpu` it is a small rehearsal."""

import argparse
import importlib.util
import multiprocessing
import os
import subprocess
import sys
import time
import timeit
from pathlib import Path

import numpy as np

from benchmarks import floors, report
from benchmarks.worker import environment
from benchmarks.workloads import WORKLOADS, Synthetic

ROOT = Path(__file__).parents[1]
TESTS = "accelerator_traffic", "kmeans_bounds", "losses"
IN_TORCH = {
    "large-logistic": "linear",
    "large-softmax": "linear",
    "large-lasso": "lasso",
    "large-lloyd": "lloyd",
    "large-pca": "principal_axes",
}
_TEST_SECONDS, _ALL_SECONDS = 220, 570


def run_tests(is_rehearsal):
    """Whether they pass in time. A rehearsal only collects them, since `make test` runs them."""
    how = ["--collect-only", "-qq"] if is_rehearsal else ["-q", "-n", "auto", "--maxprocesses", "12"]
    command = [sys.executable, "-m", "pytest", *how, *(f"tests/test_{name}.py" for name in TESTS)]
    try:
        return subprocess.run(command, cwd=ROOT, timeout=_TEST_SECONDS).returncode == 0
    except subprocess.TimeoutExpired:
        return False


def in_torch(name, data, device):
    """The job as a function that gives NumPy arrays, with its data on the device."""
    import torch

    from benchmarks import plain_torch

    tensors = {key: torch.as_tensor(a, device={"gpu": "cuda"}.get(device, device)) for key, a in data.items()}
    return lambda: [a.detach().cpu().numpy() for a in getattr(plain_torch, IN_TORCH[name])(**tensors)]


def measure(name, factor, device, rates, turn):
    """A row of the table, and the device. Jobs compile side by side, and run when it is their `turn`."""
    import jax

    workload = WORKLOADS[name]
    data = workload.data(factor)
    calls = [workload.contender("jaxml", data, jit=True)]
    compiling = timeit.timeit(calls[0].compile, number=1)
    with turn:
        calls += [in_torch(name, data, device)] if name in IN_TORCH and importlib.util.find_spec("torch") else []
        results, times = [call() for call in calls], [min(timeit.repeat(call, number=1, repeat=2)) for call in calls]
    results = [result() if callable(result) else result for result in results]
    costs = [float(np.max(workload.objective(result, data))) for result in results]
    floor = floors.seconds(workload.floor, rates, data, results[0], int(getattr(results[0], "steps", 1)))
    cells = [f"{1000 * seconds:,.0f} ms" for seconds in times]
    beside = f"{cells[1]}, {report.marked(times[1] / times[0])}" if len(calls) > 1 else ""
    row = [workload.title, f"{compiling:.0f} s", cells[0], beside, f"{1000 * floor:,.1f} ms"]
    if not np.isfinite(costs[0]) or costs[0] > min(costs) + 1e-3 * abs(min(costs)):
        raise ValueError(f"jaxml's objective is {costs[0]:.7g}, and the least is {min(costs):.7g}")
    return [*row, " / ".join(f"{cost:.7g}" for cost in costs)], f"{jax.devices()[0].device_kind}; jax {jax.__version__}"


def run_jobs(names, factor, device, deadline):
    """The table's lines, and whether every job has a row."""
    context, rates, rows, machine = multiprocessing.get_context("spawn"), floors.ceilings(device), [], "No job ran"
    with context.Manager() as manager, context.Pool(max(os.cpu_count() // 4, 2), maxtasksperchild=1) as pool:
        turn = manager.Lock()
        for name, job in [(name, pool.apply_async(measure, (name, factor, device, rates, turn))) for name in names]:
            try:
                row, machine = job.get(max(deadline - time.monotonic(), 0))
                rows.append(row)
            except Exception as error:
                print(f"{name} has no figures: {error!r}", file=sys.stderr)
    header = [f"job, at {factor:g}× these rows", "compiling", "warm", "PyTorch", "floor", "objective, jaxml / PyTorch"]
    ceilings = f"{rates['flops'] / 1e12:.3g} TFLOP/s and {rates['bytes'] / 1e9:,.0f} GB/s"
    return [f"{machine}. Floors are at the measured {ceilings}.", "", *report.lines(header, rows)], len(rows) == len(
        names
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--device", default="gpu", choices=["gpu", "cpu"])
    device, deadline = parser.parse_args().device, time.monotonic() + _ALL_SECONDS
    os.environ |= environment(device) | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    names = [name for name, job in WORKLOADS.items() if job.floor and isinstance(job.data, Synthetic)]
    has_passed = run_tests(device == "cpu")
    table, is_whole = run_jobs(names, 10 if device == "gpu" else 0.025, device, deadline)
    print(*table, sep="\n")
    if not (has_passed and is_whole):
        sys.exit("The tests failed or ran out of time." if is_whole else "Some jobs have no figures.")
    if device == "gpu":
        report.write_block(ROOT / "docs", "gpu check", "\n".join(table))


if __name__ == "__main__":
    main()
