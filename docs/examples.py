"""Run a page's examples. A `text` block after one is what it prints, and a picture after that is what it draws.

`python -m docs.examples PAGE...` writes both anew.
"""

import contextlib
import io
import re
import sys
import tempfile
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt

FOLDER = Path(__file__).parent.resolve()
PAGES = [page for page in sorted(FOLDER.glob("*.md")) if "```python" in page.read_text(encoding="utf-8")]
_EXAMPLE = re.compile(
    r"```python\n(?P<code>.*?)```(?:\n\n```text\n(?P<shown>.*?)```)?(?:\n\n!\[[^]]*\]\((?P<picture>[^)]*)\))?",
    re.DOTALL,
)


def run(page, keep=False):
    """What each example printed, beside what the page shows. With `keep`, the page and its pictures are updated."""
    names, outputs = {"__name__": "__main__"}, []

    def updated(example):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(example["code"], names)
        outputs.append((printed.getvalue(), example["shown"] or ""))
        if bool(example["picture"]) != bool(plt.get_fignums()):
            raise ValueError(f"{page.name}: an example must draw a picture if, and only if, one follows it.")
        if keep and example["picture"]:
            plt.savefig(FOLDER / example["picture"], dpi=80, bbox_inches="tight")
        plt.close("all")
        start, end = (place - example.start() for place in example.span("shown"))
        return example[0] if example["shown"] is None else example[0][:start] + printed.getvalue() + example[0][end:]

    matplotlib.use("agg")
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        plt.rc_context({"figure.figsize": (6, 3.6)}),
    ):
        text = _EXAMPLE.sub(updated, page.read_text(encoding="utf-8"))
    if keep:
        page.write_text(text, encoding="utf-8")
    return outputs


if __name__ == "__main__":
    # The page on JAX programs sets the number of devices, which must come before any other use of JAX.
    for page in [Path(name).resolve() for name in sys.argv[1:]] or sorted(PAGES, key=lambda page: page.stem != "jax"):
        run(page, keep=True)
