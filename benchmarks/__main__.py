"""Run the benchmark, and write its figures into the docs."""

import argparse
import importlib
import json
import os
import platform
import re
import sys
from pathlib import Path

from benchmarks import report
from benchmarks.datasets import MissingData
from benchmarks.race import race
from benchmarks.worker import Failed
from benchmarks.workloads import WORKLOADS

DOCS = Path(__file__).parents[1] / "docs"
# The tables beside the workloads, each with the module whose `table()` measures it.
TABLES = {"scripts": "first_call", "shapes": "shapes", "growth": "growth", "largest": "scale", "choice": "choice"}
LARGE = [name for name, workload in WORKLOADS.items() if workload.floor]
INSTRUCTIONS = {"avx512_bf16": "AVX-512 BF16", "avx512f": "AVX-512", "avx2": "AVX2"}
SHORT = ["logistic", "bootstrap", "search", "lloyd", "gda", "mixture", "pca", "ridge", "lasso", "poisson", "implicit"]


def _processor():
    """With its widest instructions, since a virtual machine gives several generations one name."""
    file = Path("/proc/cpuinfo")
    info = file.read_text() if file.exists() else ""
    name = re.search(r"model name\s*: (.*)", info)
    name = re.sub(r"\((R|TM)\)| Processor", "", name[1] if name else platform.machine())
    widest = next((f" with {title}" for flag, title in INSTRUCTIONS.items() if flag in info), "")
    return f"{name}{widest}, {os.cpu_count()} cores"


def _arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join([*WORKLOADS, *TABLES])}, or large; by default all")
    parser.add_argument("--device", default="cpu", choices=["cpu", "gpu", "tpu"], help="where jaxml runs")
    parser.add_argument("--short", action="store_true", help="print a few workloads, and write nothing")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--keep-settings", action="store_true", help="reuse the peers' settings from the last run")
    args = parser.parse_args()
    args.names = [own for name in args.names for own in (LARGE if name == "large" else [name])]
    if unknown := set(args.names) - {*WORKLOADS, *TABLES}:
        parser.error(f"no workload {', '.join(unknown)}; choose from {', '.join([*WORKLOADS, *TABLES])}")
    args.names = args.names or (SHORT if args.short else [*WORKLOADS, *(TABLES if args.device == "cpu" else ())])
    return args


def _read(device):
    file = DOCS / f"speed-{device}.json"
    return json.loads(file.read_text()) if file.exists() else {"workloads": {}}


def main():
    args = _arguments()
    earlier = _read("cpu" if args.short else args.device)
    settings = {name: row["peers"] for name, row in earlier["workloads"].items() if args.keep_settings or args.short}
    results = {"workloads": {}} if args.short else earlier
    for name in args.names:
        print(name, file=sys.stderr)
        try:
            if name in TABLES:
                table = "\n".join(importlib.import_module(f"benchmarks.{TABLES[name]}").table())
                print(table) if args.short else report.write_block(DOCS, f"{args.device} {name}", table)
                continue
            row = race(name, args.device, args.repeats, settings.get(name))
        except MissingData as reason:
            print(f"  skipped: it {reason}", file=sys.stderr)
            continue
        except Failed as failure:
            sys.exit(f"{name} could not run: {failure}")
        machine = _processor() + ("" if args.device == "cpu" else f" and {row['jaxml'][0]['device']}")
        rows = (results["workloads"] if results.get("machine") == machine else {}) | {name: row}
        results = {"device": args.device, "machine": machine, "workloads": {k: rows[k] for k in WORKLOADS if k in rows}}
        if not args.short:
            report.write(results, DOCS)
        for call in report.each_call([row]):
            first, warm = (report.as_multiple(report.speedup(call, of)) for of in ("first", "median"))
            print(
                f"  {call['title']}: {first} at first, {warm} warm; the target is {row['target']:g}×", file=sys.stderr
            )
    if args.short and results["workloads"]:
        print(report.others(results))


if __name__ == "__main__":
    main()
