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
    return as_multiple(ratio) if ratio >= 1 else f"**{as_multiple(ratio)}**"


def lines(header, rows):
    return ["| " + " | ".join(cells) + " |" for cells in [header, ["---"] * len(header), *rows]]


def _peer(peer):
    return " ".join(filter(None, [peer["library"], peer["setting"]["solver"]]))


def speeds(results):
    rows = []
    for row in each_call(results["workloads"].values()):
        ours, peers = row["jaxml"][0], {of: fastest(row, of) for of in ("first", "median")}
        times = [
            " / ".join(f"{e[of]:.2g}" if e[of] < 10 else f"{e[of]:.0f}" for e in (ours, peer) if e)
            + f" s, {marked(speedup(row, of=of))}"
            for of, peer in peers.items()
        ]
        libraries = " and ".join(dict.fromkeys(peer["library"] if peer else "none" for peer in peers.values()))
        verdict = f"{row['target']:g}×, {'met' if speedup(row) >= row['target'] else 'missed'}"
        rows.append([row["title"], libraries, *times, verdict])
    entries = [e for row in results["workloads"].values() for e in [row["jaxml"][0], *row["peers"]] if "version" in e]
    versions = sorted({f"{e['library'].replace('jaxml', 'jax')} {e['version']}" for e in entries})
    header = ["workload", "fastest peer", "first call, jaxml / peer", "warm, jaxml / peer", "warm target"]
    return "\n".join([f"{results['machine']}; {', '.join(versions)}.", "", *lines(header, rows)])


def headline(results):
    rows = list(each_call(results["workloads"].values()))
    first, warm = (np.array([speedup(row, of=of) for row in rows]) for of in ("first", "median"))
    return (
        f"Of {len(rows)} workloads on an {results['machine']}, jaxml beats the fastest peer in {np.sum(first >= 1)} on "
        f"its first call, compiling included, and in {np.sum(warm >= 1)} when warm. The median speedups are "
        f"{as_multiple(np.nanmedian(first))} and {as_multiple(np.nanmedian(warm))}."
    )


def details(results):
    costs, peers, rates = [], [], [row["floor"]["ceilings"] for row in results["workloads"].values()]
    for row in results["workloads"].values():
        (ours, *older), peer, floor = row["jaxml"], fastest(row), row["floor"]
        pairs = (
            " / ".join(format(e[k], f) for e in (ours, peer) if e) for k, f in [("peak_mb", ".0f"), ("gap", ".0e")]
        )
        beside = "; ".join(f"{e['version']}: {e['first']:.2g} and {e['median']:.2g} s" for e in older)
        spread = f"{min(ours['times']):.2g} to {max(ours['times']):.2g} s"
        costs.append([row["title"], spread, beside, *pairs, f"{floor['seconds']:.2g} s for {floor['counted']}"])
        outcomes = [f"{p['median']:.2g} s" if "median" in p else "did not race" for p in row["peers"]]
        peers.append([row["title"], "; ".join(f"{_peer(p)}: {o}" for p, o in zip(row["peers"], outcomes, strict=True))])
    flops, read = (max(rate[kind] for rate in rates) / 1e9 for kind in ("flops", "bytes"))
    header = ["workload", "warm range", "older jax, first and warm", "peak MB", "above the objective", "floor"]
    return "\n".join(
        [
            f"Pairs are jaxml / the fastest peer. Floors are at the measured {flops:.0f} GFLOP/s and {read:.0f} GB/s.",
            "",
            *lines(header, costs),
            "",
            *lines(["workload", "each peer at its best setting, warm"], peers),
        ]
    )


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
    for table in headline, speeds, details:
        write_block(docs, f"{results['device']} {table.__name__}", table(results))
    write_chart(results, file.with_suffix(".png"))


def write_chart(results, file):
    from matplotlib.figure import Figure

    rows = [row for row in each_call(results["workloads"].values()) if fastest(row)]
    figure, places = Figure(figsize=(10, 1 + 0.19 * len(rows)), layout="constrained"), np.arange(len(rows))
    axes = figure.subplots(1, 2, sharex=True, sharey=True)
    for ax, of, title in zip(axes, ("first", "median"), ("first call, compiling included", "warm"), strict=True):
        ratios = np.array([speedup(row, of=of) for row in rows])
        bars = ax.barh(places, ratios - 1, left=1, color=np.where(ratios >= 1, "#1f6fb2", "#d9822b"))
        ax.bar_label(bars, list(map(as_multiple, ratios)), padding=2, fontsize=8)
        ax.set(xscale="log", title=title, xlim=(0.01, 400), ylim=(len(rows) - 0.5, -0.5))
        ax.set_xticks([0.1, 1, 10, 100], ["0.1×", "1×", "10×", "100×"])
        ax.axvline(1, color="0.3", linewidth=0.8)
        ax.spines[["top", "right"]].set_visible(False)
    axes[0].set_yticks(places, [row["title"] for row in rows], fontsize=8)
    figure.supxlabel(f"speedup over the fastest peer ({results['machine']})", fontsize=10)
    figure.savefig(file, dpi=100)
