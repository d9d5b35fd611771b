"""The table and the chart, from the JSON of a run."""

import re

import numpy as np


def speedup(row, index=0):
    """NaN if there is nothing to compare: no peer reached the objective, or jaxml did not."""
    ours = row["jaxml"][index]
    return row["baseline"]["median"] / ours["median"] if row["baseline"] and ours["gap"] <= row["within"] else np.nan


def as_multiple(ratio):
    """Rounded down, so that a miss never reads as its target."""
    return f"{np.floor(10 * ratio) / 10:.1f}×"


def _spread(entry):
    return f"{entry['median']:.3g} ({min(entry['times']):.3g}–{max(entry['times']):.3g})"


def _peer(peer):
    return " ".join(filter(None, [peer["library"], peer["setting"]["solver"]]))


def _floor(floor, seconds):
    sizes = f"{floor['flops'] / 1e9:.3g}", f"{floor['bytes'] / 1e9:.3g}", f"{floor['seconds']:.2g}"
    return floor["counted"], *sizes, f"{seconds / floor['seconds']:.1f}×"


def _ceilings(rows):
    def span(kind):
        rates = [row["floor"]["ceilings"][kind] / 1e9 for row in rows]
        return " to ".join(dict.fromkeys(f"{rate:.0f}" for rate in (min(rates), max(rates))))

    return f"The floors, at the measured {span('flops')} GFLOP/s and {span('bytes')} GB/s:"


def _lines(header, rows):
    return ["| " + " | ".join(cells) + " |" for cells in [header, ["---"] * len(header), *rows]]


def table(results):
    speeds, costs, floors, others = [], [], [], []
    for row in results["workloads"].values():
        (ours, *older), peer, ratio = row["jaxml"], row["baseline"], speedup(row)
        verdict = f"{row['target']:g}×, {'met' if ratio >= row['target'] else '**missed**'}"
        beside = [
            f"jax {e['version']}: {e['median']:.3g}, {as_multiple(speedup(row, i + 1))}" for i, e in enumerate(older)
        ]
        against = [_peer(peer), _spread(peer)] if peer else ["none", ""]
        speeds.append([row["title"], _spread(ours), *against, f"**{as_multiple(ratio)}**", verdict, "; ".join(beside)])
        pairs = [("first", ".2f"), ("peak_mb", ".0f"), ("gap", ".0e")]
        costs.append([row["title"], *(" / ".join(format(e[k], f) for e in (ours, peer) if e) for k, f in pairs)])
        floors.append([row["title"], *_floor(row["floor"], ours["median"])])
        notes = [f"{_peer(p)} {p.get('note') or format(p.get('median', p['searched']), '.2g')}" for p in row["peers"]]
        others.append([row["title"], "; ".join(notes)])
    entries = [e for row in results["workloads"].values() for e in [row["jaxml"][0], *row["peers"]] if "version" in e]
    versions = sorted({f"{e['library'].replace('jaxml', 'jax')} {e['version']}" for e in entries})
    return "\n".join(
        [
            f"{results['machine']}; {', '.join(versions)}. Times are in seconds.",
            "",
            *_lines(["workload", "jaxml, warm", "fastest peer", "its time", "speedup", "target", "older jax"], speeds),
            "",
            "jaxml / the fastest peer:",
            "",
            *_lines(["workload", "first call", "peak memory, MB", "above the objective"], costs),
            "",
            _ceilings(results["workloads"].values()),
            "",
            *_lines(["workload", "counted", "GFLOP", "GB", "floor", "jaxml over it"], floors),
            "",
            *_lines(["workload", "every peer at its best setting"], others),
        ]
    )


def write_table(results, page):
    """Replace this device's table in `page`, or add it at the end."""
    opening, closing = f"<!-- {results['device']} -->", f"<!-- /{results['device']} -->"
    block, text = f"{opening}\n{table(results)}\n{closing}", page.read_text(encoding="utf-8")
    text, found = re.subn(f"{opening}.*{closing}", lambda match: block, text, flags=re.DOTALL)
    page.write_text(text if found else f"{text}\n## {results['device'].upper()}\n\n{block}\n", encoding="utf-8")


def write_chart(results, file):
    from matplotlib.figure import Figure

    rows = [row for row in results["workloads"].values() if row["baseline"]]
    figure = Figure(figsize=(10, 0.9 + 0.2 * len(rows)), layout="constrained")
    ax, places = figure.subplots(), np.arange(len(rows))
    ours, peers = [row["jaxml"][0] for row in rows], [row["baseline"]["median"] for row in rows]
    warm = [entry["median"] for entry in ours]
    ax.hlines(places, warm, peers, color="0.8", zorder=0)
    ax.plot(warm, places, "o", color="#1f6fb2", label="jaxml, warm")
    ax.plot(peers, places, "s", color="#d9822b", label="fastest peer")
    ax.plot([e["first"] for e in ours], places, "o", color="#1f6fb2", mfc="none", label="jaxml, first call")
    for place, seconds, row in zip(places, np.minimum(warm, peers), rows, strict=True):
        ax.annotate(
            as_multiple(speedup(row)), (seconds, place), (-8, 0), textcoords="offset points", ha="right", va="center"
        )
    ax.set(xscale="log", xlabel=f"seconds ({results['machine']})", xlim=(min(warm + peers, default=1) / 3, None))
    ax.set_yticks(places, [row["title"] for row in rows])
    ax.invert_yaxis()
    ax.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    figure.savefig(file, dpi=110)
