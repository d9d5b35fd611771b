"""The large jobs on an accelerator, with no peer, which takes minutes where a race takes hours."""

import statistics
import tempfile
from pathlib import Path

from benchmarks import datasets, report
from benchmarks.worker import Worker
from benchmarks.workloads import WORKLOADS


def table(device, repeats):
    rows = []
    for name, workload in WORKLOADS.items():
        if not workload.jit:
            continue
        data, cells = workload.data(), [workload.title]
        with tempfile.TemporaryDirectory() as folder:
            datasets.save(Path(folder) / "data.npz", data)
            for setting in {}, {"jit": True}:
                with Worker(name, "jaxml", folder, device) as worker:
                    (first, _), *warm = (worker.run(setting) for _ in range(repeats + 1))
                median = statistics.median(reply["seconds"] for reply, _ in warm)
                cells.append(f"{first['seconds']:.2g} s, then {1000 * median:.0f} ms")
        rows.append([*cells, f"{workload.objective(warm[-1][1], data):.7g}"])
    header = ["workload", "plain, from NumPy", "under jax.jit, on the device", "objective"]
    return [f"{first['device']}; jax {first['version']}.", "", *report.lines(header, rows)]
