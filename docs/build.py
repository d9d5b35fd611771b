"""Build the site with Zensical, from the manual, the changelog, the notebooks and the modules' docstrings.

zensical.toml also loads the two Markdown extensions from here.
"""

import html
import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

from bs4 import BeautifulSoup
from latex2mathml.converter import convert
from markdown import Extension
from markdown.postprocessors import Postprocessor
from markdown.preprocessors import Preprocessor
from nbconvert import MarkdownExporter

import jaxml

ROOT = Path(__file__).resolve().parents[1]
STAGE = ROOT / "build" / "manual"
SITE = ROOT / "site"
MODULES = [*(name for name in jaxml.__all__ if isinstance(getattr(jaxml, name), type(jaxml))), "sklearn"]


class FencedDoctests(Extension, Preprocessor):
    """Markdown would read a docstring's `>>>` as a quotation."""

    def extendMarkdown(self, md):
        md.preprocessors.register(self, "doctests", 28)  # just before fences are read

    def run(self, lines):
        return re.sub(r"^>>> .*(\n.+)*", r"```pycon\n\g<0>\n```", "\n".join(lines), flags=re.MULTILINE).split("\n")


class MathML(Extension, Postprocessor):
    """Browsers draw MathML themselves, so formulas need no script."""

    def extendMarkdown(self, md):
        md.postprocessors.register(self, "mathml", 0)

    def run(self, text):
        def mathml(match):
            return convert(html.unescape(match["formula"]), display="block" if match[1] == "div" else "inline")

        return re.sub(
            r'<(span|div) class="arithmatex">\\[(\[](?P<formula>.*?)\\[)\]]</\1>', mathml, text, flags=re.DOTALL
        )


def relinked(text):
    """In the repository a link leads to a notebook's file, and a module's name to its source."""
    text = re.sub(r"\]\(\.\./notebooks/([\w-]+)\.ipynb", r"](notebooks/\1.md", text)
    text = re.sub(r"\]\(\.\./jaxml/(\w+)(\.py|/__init__\.py)\)", r"](reference/\1.md)", text)
    return text.replace("](../CHANGELOG.md", "](changelog.md").replace("](docs/", "](")


def write(path, text):
    (STAGE / path).parent.mkdir(exist_ok=True)
    (STAGE / path).write_text(text, encoding="utf-8")


def stage():
    shutil.rmtree(STAGE, ignore_errors=True)
    shutil.copytree(ROOT / "docs", STAGE, ignore=shutil.ignore_patterns("*.py", "*.json", "__pycache__"))
    shutil.copy(ROOT / "CHANGELOG.md", STAGE / "changelog.md")
    for page in list(STAGE.glob("*.md")):
        write(page.name, relinked(page.read_text(encoding="utf-8")))
    for file in (ROOT / "notebooks").glob("*.ipynb"):
        text, resources = MarkdownExporter().from_filename(file, {"unique_key": file.stem})
        text = text.replace('<table border="1" class="dataframe">', "<table>")  # the theme styles only plain tables
        write(f"notebooks/{file.stem}.md", text.replace("](../docs/", "](../"))
        for name, picture in resources["outputs"].items():
            (STAGE / "notebooks" / name).write_bytes(picture)
    own = [name for name in jaxml.__all__ if name not in MODULES]
    write("reference/jaxml.md", f"# jaxml\n\n::: jaxml\n    options:\n      members: {own}\n")
    for name in MODULES:
        write(f"reference/{name}.md", f"# jaxml.{name}\n\n::: jaxml.{name}\n")


def links(page, selector):
    """The files that a built page's relative links lead to."""
    tags = BeautifulSoup(page.read_bytes(), "html.parser").select(selector)
    urls = (urlsplit(tag["href"]) for tag in tags)
    return {(page.parent / unquote(url.path)).resolve() for url in urls if url.path and not url.scheme}


def problems():
    """Zensical checks links to pages, anchors and pictures, but neither other links nor the navigation."""
    pages = {SITE / page.relative_to(STAGE).with_suffix(".html") for page in STAGE.rglob("*.md")}
    listed = links(SITE / "index.html", ".md-nav a[href]")
    yield from (f"{page} is not in the nav of zensical.toml" for page in pages - listed)
    yield from (f"{page} is in the nav of zensical.toml, but does not exist" for page in listed - pages)
    for page in pages:
        missing = (file for file in links(page, "article a[href]") if not (file.is_relative_to(SITE) and file.exists()))
        yield from (f"{page} links to {file}, which is not in the site" for file in missing)


def main():
    stage()
    command = [sys.executable, "-m", "zensical", "build", "--clean", "--strict"]
    build = subprocess.run(command, cwd=ROOT, stderr=subprocess.PIPE, encoding="utf-8")
    if build.returncode or "griffe:" in build.stderr:  # --strict ignores griffe's warnings about docstrings
        sys.exit(build.stderr)
    if found := sorted(problems()):
        sys.exit("\n".join(found))


if __name__ == "__main__":
    main()
