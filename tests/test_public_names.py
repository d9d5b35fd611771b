"""A program written against a release must keep working, so `public.txt` pins every name and signature."""

import dataclasses
import enum
import inspect
import pydoc
from pathlib import Path

import jaxml
import jaxml.sklearn
from jaxml._core.info import Info

PINNED = Path(__file__).with_name("public.txt")


def members(owner):
    """The public names of a module, or those that a class has from this package, with what they stand for."""
    if inspect.ismodule(owner):
        return {name: getattr(owner, name) for name in owner.__all__}
    found = {}
    for base in reversed(owner.__mro__):
        if base.__module__.startswith("jaxml"):
            found |= {name: getattr(owner, name) for name in vars(base) if hasattr(owner, name) and name[0] != "_"}
    return {k: v for k, v in sorted(found.items()) if inspect.isroutine(v) or isinstance(v, property)}


def signature(function):
    """Without annotations, which differ among versions of Python."""
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature([p for p in parameters if p.name != "self"]))


def fields(kind):
    names = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    return [name for name in getattr(kind, "_fields", names) if name[0] != "_"]


def describe(name, thing):
    if inspect.ismodule(thing) or (inspect.isclass(thing) and not hasattr(thing, "get_params")):
        if inspect.isclass(thing):
            names = [f"{m.name}={m.value}" for m in thing] if issubclass(thing, enum.Enum) else fields(thing)
            yield f"{name}: {', '.join(names)}".rstrip()
        for member, value in members(thing).items():
            yield from describe(f"{name}.{member}", value)
    else:
        yield name + ("" if isinstance(thing, property) else signature(thing))


def public_names():
    return [*describe("jaxml", jaxml), *describe("jaxml.sklearn", jaxml.sklearn), *describe("model.info", Info)]


def test_public_signatures_are_the_pinned_ones():
    assert public_names() == PINNED.read_text(encoding="utf-8").splitlines()


def test_help_names_a_numeric_setting_by_one_word():
    text = pydoc.render_doc(jaxml.logistic.fit, renderer=pydoc.plaintext)
    assert "l2: Scalar = 1.0" in text and "complex" not in text and "_src" not in text
