"""A program written against a release must keep working, so the lines of `public.txt` are only ever added to."""

import enum
import inspect
from pathlib import Path

import jaxml
import jaxml.sklearn
from docs.reference import fields, members, signature
from jaxml._core.solve.status import Info

PINNED = Path(__file__).with_name("public.txt")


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
