"""What MkDocs needs beside the Markdown pages: the notebooks, a page of reference for each module, and formulas."""

import html
import re
from pathlib import Path

from latex2mathml.converter import convert
from markdown import Extension
from markdown.preprocessors import Preprocessor
from mkdocs.structure.files import File
from nbconvert import MarkdownExporter

import jaxml

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
MODULES = [*(name for name in jaxml.__all__ if isinstance(getattr(jaxml, name), type(jaxml))), "sklearn"]
SEARCH_WEIGHTS = {"Reference": 1, "Notebooks": 1, "The project": 0.1}  # so that a search shows the guide first


class FencedDoctests(Extension, Preprocessor):
    """Markdown would read a docstring's `>>>` as a quotation."""

    def extendMarkdown(self, md):
        md.preprocessors.register(self, "doctests", 28)  # just before fences are read

    def run(self, lines):
        return re.sub(r"^>>> .*(\n.+)*", r"```pycon\n\g<0>\n```", "\n".join(lines), flags=re.MULTILINE).split("\n")


def on_config(config):
    config.markdown_extensions.append(FencedDoctests())
    sections = {title: pages for section in config.nav for title, pages in section.items()}
    sections["Notebooks"] += [f"notebooks/{file.stem}.md" for file in NOTEBOOKS]
    sections["Reference"] += [{name: f"reference/{name}.md"} for name in ("jaxml", *MODULES)]


def on_files(files, config):
    def add(path, content):
        files.append(File.generated(config, path, content=content))

    for file in NOTEBOOKS:
        text, resources = MarkdownExporter().from_filename(file, {"unique_key": file.stem})
        add(f"notebooks/{file.stem}.md", text.replace("](../docs/", "](../"))
        for name, picture in resources["outputs"].items():
            add(f"notebooks/{name}", picture)
    own = [name for name in jaxml.__all__ if name not in MODULES]
    add("reference/jaxml.md", "# jaxml\n\n" + f"::: jaxml\n    options:\n      members: {own}\n")
    for name in MODULES:
        add(f"reference/{name}.md", f"# jaxml.{name}\n\n::: jaxml.{name}\n")


def on_page_markdown(markdown, page, **context):
    """In the repository a link leads to a notebook's file, and a module's name to its source."""
    page.meta["search"] = {"boost": SEARCH_WEIGHTS.get(page.parent and page.parent.title, 4)}
    markdown = re.sub(r"\]\(\.\./notebooks/([\w-]+)\.ipynb\)", r"](notebooks/\1.md)", markdown)
    return re.sub(r"\]\(\.\./jaxml/(\w+)(\.py|/__init__\.py)\)", r"](reference/\1.md)", markdown)


def on_page_content(content, **context):
    """Browsers draw MathML themselves, so formulas need no script."""

    def mathml(match):
        return convert(html.unescape(match["formula"]), display="block" if match[1] == "div" else "inline")

    return re.sub(
        r'<(span|div) class="arithmatex">\\[(\[](?P<formula>.*?)\\[)\]]</\1>', mathml, content, flags=re.DOTALL
    )
