"""How a metric says that it has no meaning on the rows at hand."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

from jaxml._core.backend.namespace import with_value
from jaxml._core.info import warn
from jaxml._core.inputs.results import as_numpy

_NOTES: contextvars.ContextVar[list[tuple[Any, str]] | None] = contextvars.ContextVar("notes", default=None)


def note(is_undefined: Any, message: str) -> None:
    """Warn if `is_undefined`. A traced flag cannot warn, but `collected` passes it on."""
    if (notes := _NOTES.get()) is not None:
        notes.append((is_undefined, message))
    elif as_numpy(is_undefined):
        warn(message, UserWarning)


@contextlib.contextmanager
def collected() -> Iterator[list[tuple[Any, str]]]:
    """The arguments of each `note` inside, in place of its warning."""
    notes: list[tuple[Any, str]] = []
    with with_value(_NOTES, notes):
        yield notes
