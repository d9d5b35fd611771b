"""Run workloads, and write the JSON, the table and the chart."""

import argparse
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


def _processor():
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{name[1] if name else platform.machine()}, {os.cpu_count()} cores"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; by default all")
    parser.add_argument("--device", default="cpu", choices=["cpu", "gpu", "tpu"], help="where jaxml runs")
    parser.add_argument("--also", action="append", default=[], metavar="PYTHON", help="time another jax beside it")
    parser.add_argument("--rows", type=int, help="multiply the made-up rows; by default 1 on a CPU, else 10")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--keep-settings", action="store_true", help="reuse the peers' settings from the last run")
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs", help="the folder to write to")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"no workload {', '.join(unknown)}; choose from {', '.join(WORKLOADS)}")

    args.out.mkdir(parents=True, exist_ok=True)
    file, page = args.out / f"speed-{args.device}.json", args.out / "speed.md"
    earlier = json.loads(file.read_text()) if file.exists() else {"workloads": {}}
    settings = {name: row["peers"] for name, row in earlier["workloads"].items() if args.keep_settings}
    pythons = [sys.executable, *map(os.path.abspath, args.also)]
    factor = args.rows or (1 if args.device == "cpu" else 10)
    for name in args.workloads or WORKLOADS:
        print(name, file=sys.stderr)
        try:
            row = race(name, args.device, pythons, args.repeats, settings.get(name), factor)
        except MissingData as reason:
            print(f"  skipped: it {reason}", file=sys.stderr)
            continue
        except Failed as failure:
            sys.exit(f"{name} could not run: {failure}")
        machine = _processor() + ("" if args.device == "cpu" else f" and {row['jaxml'][0]['device']}")
        rows = (earlier["workloads"] if earlier.get("machine") == machine else {}) | {name: row}
        earlier = {"device": args.device, "machine": machine, "workloads": {k: rows[k] for k in WORKLOADS if k in rows}}
        file.write_text(json.dumps(earlier, indent=1) + "\n")
        page.touch()
        report.write_table(earlier, page)
        report.write_chart(earlier, file.with_suffix(".png"))
        speedup = report.as_multiple(report.speedup(row))
        print(f"  {speedup} the fastest peer; the target is {row['target']:g}×", file=sys.stderr)


if __name__ == "__main__":
    main()
