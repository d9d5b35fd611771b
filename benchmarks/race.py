"""One workload: find each peer's best setting, then time all contenders in turn."""

import contextlib
import importlib.util
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import datasets, floors
from benchmarks.worker import Failed, Worker
from benchmarks.workloads import WORKLOADS, Synthetic

_SETTLE_SECONDS = 0.3  # for the last contender's threads to stop spinning
_HOPELESS = 3  # a setting this many times slower than the best peer so far is not tuned further


def race(name, device, pythons, repeats, peers=None, factor=1):
    """`peers` are the settings from an earlier race, to skip the search for them. `factor` multiplies made-up rows."""
    workload = WORKLOADS[name]
    factor = factor if isinstance(workload.data, Synthetic) else 1
    data = workload.data(factor) if factor > 1 else workload.data()
    with tempfile.TemporaryDirectory() as folder:
        datasets.save(Path(folder) / "data.npz", data)

        def start(library, python=sys.executable):
            return Worker(name, library, folder, device, python)

        reference = workload.reference
        if isinstance(reference, dict):
            judged = importlib.util.find_spec("sklearn") or not workload.in_torch
            with start(workload.judge if judged else "torch") as worker:
                reference = workload.objective(worker.run(reference | {"dtype": "float64"})[1], data)

        def gap(result):
            return float(np.max((workload.objective(result, data) - reference) / np.abs(reference)))

        peers = peers or _search(workload, start, gap, device)
        fastest = min((peer["searched"] for peer in peers if "searched" in peer), default=0)
        finalists = [peer for peer in peers if peer.get("searched", np.inf) <= 2 * fastest]
        ours = [{"library": "jaxml", "setting": {}} for _ in pythons]
        jitted = [{"library": "jaxml", "setting": {"jit": True}}] if workload.jit else []
        with contextlib.ExitStack() as stack:
            workers = [start("jaxml", python) for python in pythons] + [start(e["library"]) for e in jitted + finalists]
            entries = list(zip(map(stack.enter_context, workers), ours + jitted + finalists, strict=True))
            result = _time_in_turn(entries, repeats, gap)
    row = {
        "title": workload.title + f", at {factor}× the rows" * (factor > 1),
        "target": workload.target,
        "within": workload.within,
        "floor": floors.floor(name, data, result, ours[0].get("steps"), device),
    }
    return row | {"jaxml": ours, "peers": peers} | ({"jit": jitted[0]} if jitted else {})


def _time_in_turn(entries, repeats, gap):
    """Fills in each entry, and gives the result of the first."""
    results = []
    for turn in range(repeats + 1):
        for worker, entry in entries:
            time.sleep(_SETTLE_SECONDS)
            reply, result = worker.run(entry["setting"])
            seconds = reply.pop("seconds")
            entry |= {"first": seconds, "times": []} if turn == 0 else {"times": [*entry["times"], seconds]}
            if turn == repeats:
                entry |= reply | {"median": statistics.median(entry["times"]), "gap": gap(result)}
                results.append(result)
    return results[0]


def _search(workload, start, gap, device):
    """PyTorch joins the peers on a GPU, where they do not run, and stands in for them if none is installed."""
    peers = []
    for library, solver in *workload.peers, ("torch", None):
        if library == "torch" and not (workload.in_torch and (device == "gpu" or not any("gap" in p for p in peers))):
            break
        found = []
        for dtype in "float64", "float32":
            best = min((peer.get("searched", np.inf) for peer in peers + found), default=np.inf)
            found.append(_tune(workload, start, gap, library, solver, dtype, best))
        peers.append(min(found, key=lambda peer: (peer.get("searched", np.inf), peer.get("gap", np.inf))))
        print(f"  {peers[-1]}", file=sys.stderr)
    return peers


def _tune(workload, start, gap, library, solver, dtype, best):
    """The loosest tolerance that reaches the objective, at the better of one thread and all."""
    peer = {"library": library}
    with start(library) as worker:
        try:
            for tol in workload.tolerances or [None]:
                setting = {"solver": solver, "dtype": dtype, "threads": os.cpu_count()} | ({"tol": tol} if tol else {})
                reply, result = worker.run(setting, min(5 + _HOPELESS * best, 600))
                peer |= {"setting": setting, "gap": gap(result)}
                if peer["gap"] <= workload.within or workload.any_peer_counts:
                    break
                if reply["seconds"] > _HOPELESS * best:
                    return peer | {"note": f"misses the objective after {reply['seconds']:.2g} s"}
            else:
                return peer | {"note": "misses the objective"}
            peer["searched"] = reply["seconds"]
            for threads in (
                [1, os.cpu_count()] * (1 + (reply["seconds"] < 2)) if reply["seconds"] < _HOPELESS * best else []
            ):
                seconds = worker.run(setting | {"threads": threads})[0]["seconds"]
                if seconds < peer["searched"]:
                    peer |= {"searched": seconds, "setting": setting | {"threads": threads}}
        except Failed as failure:
            peer |= {"note": str(failure), "setting": setting}
    return peer
