"""From rows to the codes of a vector quantizer, and back."""

import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxml._core.backend import platform
from jaxml._core.backend.control import for_each, pytree, scan, static
from jaxml._core.backend.linalg import take, take_or
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.nearest import Search, two_nearest
from jaxml._core.backend.programs import kernel
from jaxml._core.rows.rows import Rows


def runs_of_columns(n: int, parts: int) -> tuple[np.ndarray, np.ndarray]:
    """The columns of each part, `[parts, width]`, and which of those places are real. The first parts are the wider."""
    widths = n // parts + (np.arange(parts) < n % parts)
    places = np.arange(widths[0])
    is_real = places < widths[:, None]
    return np.int32(((np.cumsum(widths) - widths)[:, None] + places) * is_real), is_real  # type: ignore[return-value]


@pytree
class Coder:
    """The rows that `codebooks` stand for have `n` columns. They are runs side by side, or else sums."""

    codebooks: Float[Array, "parts levels width"]
    n: int = static()
    is_product: bool = static()

    def split(self, x: Float[Array, "m n"]) -> Float[Array, "parts m width"]:
        """What each codebook is compared with."""
        parts, _, width = self.codebooks.shape
        if not self.is_product:
            return xp.broadcast_to(x, (parts, *x.shape))
        if parts * width == self.n:
            return x.reshape(len(x), parts, width).swapaxes(0, 1)
        columns, is_real = runs_of_columns(self.n, parts)
        return xp.where(is_real, x[:, columns], 0).swapaxes(0, 1)

    def encoded(self, x: Float[Array, "m n"]) -> Int[Array, "m parts"]:
        def of_stage(left: Array, codebook: Array) -> tuple[Array, Array]:
            codes = nearest_level(codebook, left)
            return left - take(codebook, codes), codes

        if self.is_product:
            codes = for_each(lambda pair: nearest_level(*pair), (self.codebooks, self.split(x)))
        else:
            codes = scan(of_stage, x, self.codebooks)[1]
        return codes.T.astype(np.min_scalar_type(self.codebooks.shape[1] - 1))

    def decoded(self, codes: Int[Array, "m parts"]) -> Float[Array, "m n"]:
        """NaN for a code that is out of range."""
        parts, levels, width = self.codebooks.shape
        codes = codes.astype(np.int32)
        places = xp.where((codes >= 0) & (codes < levels), codes + levels * np.arange(parts, dtype=np.int32), -1)
        table = self.codebooks.reshape(-1, width)
        if not self.is_product:  # one at a time, which holds no more than the result
            first = take_or(table, places[:, 0], np.nan)
            return (
                scan(lambda total, own: (total + take_or(table, own, np.nan), None), first, places.T[1:])[0]
                if parts > 1
                else first
            )
        rows = take_or(table, places, np.nan).reshape(-1, parts * width)
        return rows if parts * width == self.n else rows[:, np.flatnonzero(runs_of_columns(self.n, parts)[1])]

    def sizes(self) -> dict[str, int]:
        """Of the blocks of a pass. The `width` is its work, and it holds the distances of one part at a time."""
        parts, levels, _ = self.codebooks.shape
        return {"width": parts * levels, "at_least": min(4 * platform.block_rows(levels + self.n), 4096)}


def nearest_level(codebook: Float[Array, "levels width"], x: Float[Array, "m width"]) -> Int[Array, "m"]:
    return two_nearest(Search(codebook, xp.zeros(len(codebook), x.dtype), xp.mean(codebook, axis=0)), x)[0]


def encode(rows: Rows, coder: Coder) -> Int[Array, "m parts"]:
    return rows.map(_encoded, coder, **coder.sizes())


@kernel
def _encoded(coder: Coder, x: Array, w: Array) -> Array:
    return coder.encoded(x)


def mean_error(rows: Rows, coder: Coder) -> Array:
    return rows.sum(_error, coder, **coder.sizes()) / rows.weight


@kernel
def _error(coder: Coder, x: Array, w: Array) -> Array:
    return xp.sum(w * xp.sum((x - coder.decoded(coder.encoded(x))) ** 2, axis=1))
