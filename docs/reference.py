"""Write `api.md` from the docstrings of the public names."""

import dataclasses
import inspect
import re
import textwrap
from pathlib import Path

import jaxml
import jaxml.sklearn


def members(owner):
    """The public names of a module, or those that a class has from this package, with what they stand for."""
    if inspect.ismodule(owner):
        return {name: getattr(owner, name) for name in owner.__all__}
    found = {}
    for base in reversed(owner.__mro__):
        if base.__module__.startswith("jaxml"):
            found |= {name: getattr(owner, name) for name in vars(base) if hasattr(owner, name) and name[0] != "_"}
    return {name: found[name] for name in sorted(found) if inspect.isroutine(found[name]) or _is_property(found[name])}


def _is_property(member):
    return isinstance(member, property)


def signature(function):
    """Without annotations, which differ among versions of Python."""
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature([p for p in parameters if p.name != "self"]))


def fields(kind):
    names = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    return [name for name in getattr(kind, "_fields", names) if name[0] != "_"]


def _markdown(doc):
    def paragraph(text):
        if text.startswith(">>>"):
            return f"```pycon\n{text}\n```"
        if not text.startswith(("Args:", "Attributes:")):
            return text
        entries = textwrap.dedent(text.split("\n", 1)[1])
        return re.sub(r"^(\w[^:\n]*):", r"- `\1`:", entries, flags=re.MULTILINE).replace("\n    ", "\n  ")

    return "\n\n".join(map(paragraph, inspect.cleandoc(doc or "").split("\n\n")))


def _entry(title, thing):
    yield f"### `{title}`"
    is_estimator = hasattr(thing, "get_params")
    if is_estimator or not inspect.isclass(thing):
        yield f"```text\n{title}{signature(thing)}\n```"
    yield _markdown(thing.__doc__)
    if inspect.isclass(thing) and not is_estimator:
        if names := fields(thing):
            yield f"Fields: {', '.join(f'`{name}`' for name in names)}."
        lines = []
        for name, member in members(thing).items():
            doc = textwrap.indent(_markdown(inspect.getdoc(member)), "  ").strip()
            lines.append(f"- `{name}{'' if _is_property(member) else signature(member)}`{': ' * bool(doc)}{doc}")
        yield "\n".join(lines)


def page():
    top = members(jaxml) | {"sklearn": jaxml.sklearn}
    modules = {name: module for name, module in top.items() if inspect.ismodule(module)}
    parts = [
        "# Reference",
        "Written from the docstrings by `make api`. [Conventions](conventions.md) has the keywords that fits share.",
        " · ".join(f"[{name}](#{name})" for name in ["jaxml", *modules]),
        "## jaxml",
        *(part for name, thing in top.items() if name not in modules for part in _entry(f"jaxml.{name}", thing)),
    ]
    for name, module in modules.items():
        parts += f"## {name}", _markdown(module.__doc__)
        parts += (part for member, thing in members(module).items() for part in _entry(f"{name}.{member}", thing))
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), encoding="utf-8")
