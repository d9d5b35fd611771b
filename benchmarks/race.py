"""One workload: find each peer's best setting, then time all contenders in turn."""

import contextlib
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import datasets, floors
from benchmarks.worker import Failed, Worker
from benchmarks.workloads import WORKLOADS

_SETTLE_SECONDS = 0.3  # for the last contender's threads to stop spinning
_LONG = 2  # seconds, from which a peer that reaches the objective in float32 on all threads is not tuned further
_HOPELESS = 3  # a setting this many times slower than the best peer so far is not tuned further


def race(name, device, repeats, peers=None):
    """`peers` are the settings from an earlier race, to skip the search for them."""
    workload = WORKLOADS[name]
    data = workload.data()
    with tempfile.TemporaryDirectory() as folder:
        datasets.save(Path(folder) / "data.npz", data)

        def start(library):
            return Worker(name, library, folder, device)

        reference = workload.reference
        if reference is None or isinstance(reference, dict):
            with start("jaxml" if reference is None else workload.judge) as worker:
                setting = {} if reference is None else {"dtype": "float64"} | reference
                reference = workload.objective(worker.run(setting)[1], data)

        def gap(result):
            return float(np.max((workload.objective(result, data) - reference) / np.abs(reference)))

        peers = peers or _search(workload, start, gap)
        fastest = min((peer["searched"] for peer in peers if "searched" in peer), default=0)
        finalists = [
            peer for peer in peers if peer.get("searched", np.inf) <= (1.3 if fastest > _LONG else 2) * fastest
        ]
        ours = [{"library": "jaxml", "setting": setting} for setting in [{}, {"jit": True}][: 1 + bool(workload.floor)]]
        with contextlib.ExitStack() as stack:
            entries = [(stack.enter_context(start(entry["library"])), entry) for entry in ours + finalists]
            result = _time_in_turn(entries, 1 if fastest > 5 * _LONG else repeats, gap)
    row = {"title": workload.title, "target": workload.target, "within": workload.within, "jaxml": ours[:1]}
    if workload.floor:
        floor = floors.seconds(workload.floor, floors.ceilings(device), data, result, ours[0].get("steps", 1))
        row |= {"jit": ours[1], "floor": floor}
    return row | {"peers": peers}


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


def _search(workload, start, gap):
    peers = []
    for library, solver in workload.peers:
        found = []
        for dtype in "float32", "float64":
            if found and found[0].get("searched", 0) > _LONG:
                break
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
            for threads in [1, os.cpu_count()] * 2 if reply["seconds"] < min(_HOPELESS * best, _LONG) else []:
                seconds = worker.run(setting | {"threads": threads})[0]["seconds"]
                if seconds < peer["searched"]:
                    peer |= {"searched": seconds, "setting": setting | {"threads": threads}}
        except Failed as failure:
            peer |= {"note": str(failure), "setting": setting}
    return peer
