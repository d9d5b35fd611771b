"""What a public call owes to rows that are streamed or sharded, once its work is done."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

from jaxml._core.arrays import StandIn
from jaxml._core.storage import shards
from jaxml._core.storage.stream import Reader, Stream
from jaxml._core.tracing import is_traced

F = TypeVar("F", bound=Callable[..., Any])

_STILL_NEEDED: list[Reader] = []  # by traced programs, which may run at any later time


def on_any_rows(function: F) -> F:
    """Mark a function that takes `jaxml.stream` and `jaxml.shard`.

    A read that fails is raised as itself, not as the JAX error that carried it out of compiled code. A result from
    sharded rows is brought to this process, so that it is used like any other.
    """

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        given = *arguments, *keywords.values()
        if any(map(_holds_shards, given)):
            return shards.local(function(*arguments, **keywords))
        readers = {id(a): Reader(a) for a in given if type(a) is Stream}
        if not readers:
            return function(*arguments, **keywords)
        result = None
        try:
            result = function(
                *(readers.get(id(a), a) for a in arguments), **{k: readers.get(id(a), a) for k, a in keywords.items()}
            )
            return result if is_traced(result) else jax.block_until_ready(result)
        except Exception:
            if (failure := next((r.failure for r in readers.values() if r.failure), None)) is None:
                raise
        finally:
            for reader in readers.values():
                _STILL_NEEDED.append(reader) if is_traced(result) else reader.close()
        raise failure

    return cast(F, call)


def _holds_shards(argument: Any) -> bool:
    return isinstance(argument, StandIn | shards.Shardable) and getattr(argument, "_shards", None) is not None
