"""The way out: what a call does with its result only if that can be read."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from jax import Array

from jaxml._core.backend.namespace import is_concrete, is_traced, to_host

T = TypeVar("T")


def explain(check: Callable[..., Any], *results: Any) -> None:
    """Call `check(*results)`, which looks for the cause of a fault and warns of it. A traced fit cannot warn."""
    if not is_traced(results):
        check(*results)


def trimmed(cut: Callable[[T], T], result: T) -> T:
    """`cut(result)`, whose shapes depend on its values. A traced result keeps its padding."""
    return result if is_traced(result) else cut(result)


def can_be_read(*arguments: Any) -> bool:
    """Whether the results of a call with these `arguments` can."""
    return is_concrete(arguments)


def as_numpy(tree: Any) -> Any:
    """With NumPy arrays, or `None` if it is traced."""
    return None if is_traced(tree) else to_host(tree)


def as_python(number: Array) -> Any:
    """A result as a Python number, unless it is traced or one of a batch."""
    return number if is_traced(number) or np.ndim(number) else np.asarray(number).item()
