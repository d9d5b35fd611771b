"""The names under which types and functions stand in a saved model. They are part of the file format."""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

BY_NAME: dict[str, Any] = {}


def saved_as(name: str) -> Callable[[T], T]:
    """Let `jaxml.save` write a dataclass or a NamedTuple, field by field, or refer to a function.

    A change to the fields of such a type needs a new format version, and a migration.
    """

    def register(thing: T) -> T:
        BY_NAME[name] = thing
        return thing

    return register
