"""The wrapper of each public call that takes streamed or sharded rows."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

from jaxml._core.data.sharded import Sharded
from jaxml._core.data.shards import Shardable, local, within
from jaxml._core.data.stream import Reader, Stream
from jaxml._core.keywords import names_our_keywords
from jaxml._core.tracing import is_traced

F = TypeVar("F", bound=Callable[..., Any])


def on_any_rows(function: F) -> F:
    """Mark a function that takes `jaxml.stream` and `jaxml.shard`.

    A read that fails is raised as itself, not as the JAX error that carried it out of compiled code. A result from
    sharded rows is brought to this process, so that it is used like any other.
    """

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        for given in *arguments, *keywords.values():
            if type(given) is Stream:
                return _reading(Reader(given), given, function, arguments, keywords)
            if isinstance(given, Sharded | Shardable) and given._shards is not None:
                with within(given._shards.mesh):
                    return local(function(*map(_off_any_mesh, arguments), **keywords))
        return function(*arguments, **keywords)

    return names_our_keywords(cast(F, call))


def _off_any_mesh(argument: Any) -> Any:
    """Parameters may have been made under a mesh of the user's."""
    return argument if isinstance(argument, Sharded | Shardable | list) else local(argument)


def _reading(reader: Reader, stream: Stream, function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
    try:
        result = function(
            *(reader if given is stream else given for given in arguments),
            **{name: reader if given is stream else given for name, given in keywords.items()},
        )
        if not is_traced(result):
            return jax.block_until_ready(result)
        reader.keep()
        return result
    except Exception:
        if reader.failure is None:
            raise
    finally:
        reader.settle()
    raise reader.failure
