"""The tables and the chart, from the results of a run. Each goes between its two markers in a page of the docs."""

import json
import re

import numpy as np


def fastest(row, of="median"):
    """The quickest peer that raced, if any did. A peer that starts processes may be quickest only when it is warm."""
    return min((peer for peer in row["peers"] if of in peer), key=lambda peer: peer[of], default=None)


def speedup(row, of="median"):
    """NaN if there is nothing to compare: no peer reached the objective, or jaxml did not."""
    ours, peer = row["jaxml"][0], fastest(row, of)
    return peer[of] / ours[of] if peer and ours["gap"] <= row["within"] else np.nan


def each_call(rows):
    """The rows of a run, with one of its own for each fit under `jit`."""
    for row in rows:
        yield row
        if "jit" in row:
            yield row | {"title": "the same, under jax.jit", "jaxml": [row["jit"]]}


def as_multiple(ratio):
    """Rounded down, so that a miss never reads as its target."""
    return f"{np.floor(10 * ratio) / 10:.1f}×" if not ratio < 0.1 else f"{np.floor(100 * ratio) / 100:.2f}×"


def marked(ratio):
    """A loss is in bold."""
    if np.isnan(ratio):
        return "**short of the objective**"
    return as_multiple(ratio) if ratio >= 1 else f"**{as_multiple(ratio)}**"


def lines(header, rows):
    return ["| " + " | ".join(cells) + " |" for cells in [header, ["---"] * len(header), *rows]]


def _peer(peer):
    return " ".join(filter(None, [peer["library"], peer["setting"]["solver"]]))


def _seconds(value):
    return f"{value:.2g}" if value < 10 else f"{value:.0f}"


def _rows(results, is_large):
    return [row for row in results["workloads"].values() if ("jit" in row) == is_large]


def _with_machine(results, rows, table):
    entries = [e for row in rows for e in [row["jaxml"][0], *row["peers"]] if "version" in e]
    versions = sorted({f"{e['library'].replace('jaxml', 'jax')} {e['version']}" for e in entries})
    return "\n".join([f"{results['machine']}; {', '.join(versions)}.", "", *table])


def _verdict(row, calls):
    return f"{row['target']:g}×, {'met' if all(speedup(call) >= row['target'] for call in calls) else 'missed'}"


def large(results):
    def cells(row):
        peer, calls = fastest(row), list(each_call([row]))
        ours = [call["jaxml"][0] for call in calls]
        times = [f"{_seconds(e['median'])} s, {marked(speedup(call))}" for e, call in zip(ours, calls, strict=True)]
        compiling = " / ".join(f"{max(e['first'] - e['median'], 0):.1f}" for e in ours) + " s"
        beside = f"{peer['library']}, {_seconds(peer['median'])} s" if peer else "none"
        return [row["title"], beside, *times, compiling, _verdict(row, calls)]

    header = ["job", "fastest peer", "plain", "under jax.jit", "compiling, plain / jit", "target"]
    return _with_machine(results, rows := _rows(results, True), lines(header, map(cells, rows)))


def others(results):
    def cells(row):
        ours, peers = row["jaxml"][0], {of: fastest(row, of) for of in ("first", "median")}
        times = [
            " / ".join(_seconds(e[of]) for e in (ours, peer) if e) + f" s, {marked(speedup(row, of=of))}"
            for of, peer in peers.items()
        ]
        libraries = " and ".join(dict.fromkeys(peer["library"] if peer else "none" for peer in peers.values()))
        return [row["title"], libraries, *times, _verdict(row, [row])]

    header = ["workload", "fastest peer", "first call, jaxml / peer", "warm, jaxml / peer", "warm target"]
    return _with_machine(results, rows := _rows(results, False), lines(header, map(cells, rows)))


def headline(results):
    if not (rows := _rows(results, True)):
        return ""
    calls = list(each_call(rows))
    plain, jitted = (np.array([speedup(call) for call in calls[place::2]]) for place in range(2))
    waits = [np.median([max(c["jaxml"][0]["first"] - c["jaxml"][0]["median"], 0) for c in calls[i::2]]) for i in (0, 1)]
    return (
        f"On {len(rows)} large jobs on an {results['machine']}, the median speedup over the fastest peer is "
        f"{as_multiple(np.nanmedian(plain))} for a plain call and {as_multiple(np.nanmedian(jitted))} under `jax.jit`. "
        f"The peer wins {np.sum(~(plain >= 1))} of the plain calls, and {np.sum(~(jitted >= 1))} under `jit`. "
        f"The first call also compiles, for a median of {waits[0]:.1f} s and {waits[1]:.1f} s."
    )


def details(results):
    def cells(row):
        entries = [e for e in (row["jaxml"][0], row.get("jit"), fastest(row)) if e]
        pairs = (" / ".join(format(e[k], f) for e in entries) for k, f in [("peak_mb", ".0f"), ("gap", ".0e")])
        peers = (f"{_peer(p)}: " + (f"{p['median']:.2g} s" if "median" in p else "did not race") for p in row["peers"])
        return [row["title"], *pairs, f"{row['floor']:.2g} s" if "jit" in row else "", "; ".join(peers)]

    header = ["workload", "peak MB", "above the objective", "floor", "each peer at its best setting, warm"]
    return "\n".join(lines(header, map(cells, results["workloads"].values())))


def write_block(docs, name, text):
    """Replace the block called `name` in each page that has it. If none has, add it to the speed page."""
    opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
    block, pages = f"{opening}\n{text}\n{closing}", [*docs.glob("*.md"), *docs.parent.glob("README.md")]
    found = {page: old for page in pages if opening in (old := page.read_text(encoding="utf-8"))}
    for page, old in found.items():
        page.write_text(re.sub(f"{opening}.*{closing}", lambda match: block, old, flags=re.DOTALL), encoding="utf-8")
    if not found:
        with (docs / "speed.md").open("a", encoding="utf-8") as page:
            page.write(f"\n## {name}\n\n{block}\n")


def write(results, docs):
    file = docs / f"speed-{results['device']}.json"
    file.write_text(json.dumps(results, indent=1) + "\n")
    for table in headline, large, others, details:
        write_block(docs, f"{results['device']} {table.__name__}", table(results))
    write_chart(results, file.with_suffix(".png"))


def write_chart(results, file):
    from matplotlib.figure import Figure

    rows = [row for row in _rows(results, True) if fastest(row)]
    figure, places = Figure(figsize=(10, 1.2 + 0.36 * len(rows)), layout="constrained"), np.arange(len(rows))
    speed, wait = figure.subplots(1, 2, sharey=True, width_ratios=[3, 1])
    for place, (label, color) in enumerate([("plain", "#1f6fb2"), ("under jax.jit", "#d9822b")]):
        calls, at = list(each_call(rows))[place::2], places + 0.4 * place - 0.2
        ratios = np.array([speedup(call) for call in calls])
        bars = speed.barh(at, ratios - 1, 0.4, left=1, color=color, label=label)
        speed.bar_label(bars, list(map(as_multiple, ratios)), padding=2, fontsize=8)
        wait.barh(at, [max(c["jaxml"][0]["first"] - c["jaxml"][0]["median"], 0) for c in calls], 0.4, color=color)
    speed.set(xscale="log", title="speedup over the fastest peer", xlim=(0.12, 60), ylim=(len(rows) - 0.4, -0.6))
    speed.set_xticks([0.25, 1, 4, 16], ["0.25×", "1×", "4×", "16×"])
    speed.set_yticks(places, [row["title"] for row in rows], fontsize=9)
    speed.axvline(1, color="0.3", linewidth=0.8)
    wait.set_title("compiling, s")
    for ax in speed, wait:
        ax.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower right", ncols=2, frameon=False, title=results["machine"])
    figure.savefig(file, dpi=100)
