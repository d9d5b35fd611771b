"""The codes that are nearest to each query, from look-up tables (Jégou, Douze and Schmid, 2011).

A query's distance from a code is a sum of one entry for each part. The tables of many queries lie side by side, so each
look-up reads one run of memory. The k best codes of a page are in the k groups whose minima are least, so only those
minima are kept, and the codes of those groups are looked up again.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxml._core.backend import platform
from jaxml._core.backend.control import for_each, scan, stop_gradient
from jaxml._core.backend.linalg import optimization_barrier, product, set_at, squared_norms, take, top_k
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import kernel
from jaxml._core.rows import ladder
from jaxml.quantize._codes import Coder

_MOST_QUERIES, _MOST_CODES = 128, 2**18  # at a time
_UNROLLED = 16  # parts whose look-ups are one kernel


class _Best(NamedTuple):
    """`merits` are minus the distances."""

    merits: Float[Array, "q k"]
    indices: Int[Array, "q k"]


def search(given: tuple[Array, Array], coder: Coder, k: int, is_dot: bool) -> tuple[Array, Array]:
    """`given` are the queries `[q, n]` and the codes `[m, parts]`."""
    queries, codes = given
    if not len(queries):
        return xp.zeros((0, k), np.int32), xp.zeros((0, k), queries.dtype)
    work = len(queries) * codes.size
    most = max(min(_MOST_QUERIES, 8 * platform.current().block // (k * coder.n)), 1)
    tiles = -(-len(queries) // most)
    tile = -(-len(queries) // tiles)
    tile = ladder.round_count(tile, 8) if tile > 4 else tile
    size = min(ladder.for_reuse(len(codes), work), max(_MOST_CODES, 4 * k))
    group = platform.power_of_two(min(math.isqrt(size // (k * codes.shape[1])), 64))
    block = max(platform.power_of_two(min(platform.current().block // (2 * tile), size)), group)
    size += -size % block

    def of_tile(queries: Array) -> tuple[Array, Array]:
        tables, centred = _tables(*stop_gradient((queries, coder)), is_dot)

        def of_page(best: _Best, start: Array) -> tuple[_Best, None]:
            page = take(codes, xp.minimum(start + xp.arange(size, dtype=np.int32), len(codes) - 1))
            own = tables, centred, page, start, np.int32(len(codes)), block, group
            return kernel(_with_page, work)(best, *own), None

        first = _Best(xp.full((tile, k), -np.inf, queries.dtype), xp.full((tile, k), -1, np.int32))
        return _exact(
            queries, coder, codes, scan(of_page, first, np.arange(0, len(codes), size, dtype=np.int32))[0], is_dot
        )

    found = for_each(of_tile, ladder.padded(queries, tiles * tile).reshape(tiles, tile, -1))
    return tuple(a.reshape(-1, k)[: len(queries)] for a in found)  # type: ignore[return-value]


def _tables(queries: Array, coder: Coder, is_dot: bool) -> tuple[Float[Array, "parts levels q"], Coder | None]:
    """The terms of the distances and, if each also has the squared norm of its decoded row, the coder of that."""
    codebooks, centred = coder.codebooks, None
    if not is_dot and coder.is_product:
        pairs = codebooks, coder.split(queries)
        return for_each(lambda pair: squared_norms(pair[0][:, None] - pair[1]), pairs), None
    if not is_dot:  # seen from amid the rows, so that few digits cancel
        centre = xp.mean(codebooks[0], axis=0)
        queries, codebooks = 2 * (queries - centre), set_at(codebooks, 0, codebooks[0] - centre)
        centred = Coder(codebooks, coder.n, False)
    return -product("plw,pqw->plq", codebooks, coder.split(queries)), centred


def _looked_up(entry: Any, tables: Array, codes: Int[Array, "... parts"], total: Array) -> Array:
    """`total` and, for each part, `entry(table, codes)`."""

    def add(total: Array, own: tuple[Array, Array]) -> tuple[Array, None]:
        terms = (entry(own[0][j], own[1][j]) for j in range(len(own[0])))
        return functools.reduce(xp.add, terms, total), None

    each = next(count for count in range(_UNROLLED, 0, -1) if len(tables) % count == 0)
    pieces: Any = tuple(a.reshape(-1, each, *a.shape[1:]) for a in (tables, xp.moveaxis(codes, -1, 0)))
    return add(total, (pieces[0][0], pieces[1][0]))[0] if each == len(tables) else scan(add, total, pieces)[0]


def _with_page(
    best: _Best, tables: Array, centred: Coder | None, page: Array, start: Array, count: Array, block: int, group: int
) -> _Best:
    (_, levels, q), k, places = tables.shape, best.merits.shape[1], xp.arange(len(page), dtype=np.int32)

    def of_block(own: tuple[Array, Array]) -> tuple[Array, Array]:
        codes = own[0].astype(np.int32)
        is_real = (own[1] < count - start) & xp.all((codes >= 0) & (codes < levels), axis=1)
        codes = optimization_barrier(xp.clip(codes, 0, levels - 1))
        norms = xp.zeros(block, tables.dtype) if centred is None else squared_norms(centred.decoded(codes))
        norms = optimization_barrier(xp.where(is_real, norms, np.inf))
        distances = optimization_barrier(_looked_up(take, tables, codes, xp.broadcast_to(norms[:, None], (block, q))))
        return distances.reshape(-1, group, q).min(axis=1), norms

    minima, norms = for_each(of_block, (page.reshape(-1, block, page.shape[1]), places.reshape(-1, block)))
    groups = top_k(-minima.reshape(-1, q).T, min(k, len(page) // group))[1].astype(np.int32)
    near = (groups[:, :, None] * group + np.arange(group, dtype=np.int32)).reshape(q, -1)

    def of_query(table: Array, codes: Array) -> Array:
        return take(table.ravel(), codes * q + np.arange(q, dtype=np.int32)[:, None])

    codes = xp.clip(take(page, near).astype(np.int32), 0, levels - 1)
    distances = _looked_up(of_query, tables, codes, take(norms.ravel(), near))
    merits, order = top_k(xp.concatenate([best.merits, -distances], axis=1), k)
    return _Best(merits, xp.take_along_axis(xp.concatenate([best.indices, start + near], axis=1), order, axis=1))


def _exact(queries: Array, coder: Coder, codes: Array, best: _Best, is_dot: bool) -> tuple[Array, Array]:
    """The values again, from the decoded rows, with all their digits and with gradients. Where a traced input has left
    too few codes, the index is -1 and the value NaN."""
    is_found = best.merits > -np.inf
    rows = coder.decoded(take(codes, (best.indices * is_found).ravel())).reshape(*is_found.shape, -1)
    values = xp.sum(queries[:, None] * rows if is_dot else (queries[:, None] - rows) ** 2, axis=2)
    found = xp.where(is_found, best.indices, -1), xp.where(is_found, values, np.nan)
    order = xp.argsort(stop_gradient(-found[1] if is_dot else found[1]), axis=1, stable=True)
    return xp.take_along_axis(found[0], order, axis=1), xp.take_along_axis(found[1], order, axis=1)
