"""The public verbs of quantisation, and its model."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jaxtyping import Float

from jaxml._core import hardware
from jaxml._core.data import arrays, inputs, settings, validation
from jaxml._core.data.rows import Rows
from jaxml._core.data.vectors import as_weights
from jaxml._core.model import Model
from jaxml._core.saved import saved_as
from jaxml._core.solve import driver
from jaxml._core.solve.implicit import with_gradient_of
from jaxml._core.solve.optimizers import check_optimizer, descend
from jaxml._core.status import Info, closed_form
from jaxml._core.tracing import Scalar, is_traced, pytree
from jaxml.quantize._cells import Lloyd, Sorted, nearest, tally
from jaxml.quantize._partition import partition

_TOLS = 1e-3, 1e-6


def cost(codebook: Any, x: Any, *, sample_weight: Any = None) -> Float[Array, ""]:
    """The mean squared distance of a value from its nearest level. `x` has any shape, and `codebook` any order."""
    return _cost(*_arguments(codebook, x, sample_weight))


def grad(codebook: Any, x: Any, *, sample_weight: Any = None) -> Float[Array, "levels"]:
    """The gradient of `cost`: `2·Σ w·(level - x) / Σw` over each level's values."""
    return _grad(*_arguments(codebook, x, sample_weight))


def _arguments(codebook: Any, x: Any, sample_weight: Any) -> tuple[Array, Rows]:
    rows = _rows(x, sample_weight)
    return settings.parameter("codebook", codebook, rows.dtype, ("levels",)), rows


def _rows(x: Any, sample_weight: Any) -> Rows:
    x, _ = arrays.as_numbers("x", x)
    if x.size == 0:
        raise ValueError("x is empty: it has no values.")
    if sample_weight is not None:
        sample_weight, _ = arrays.as_numbers("sample_weight", sample_weight)
        if sample_weight.ndim > 1 and sample_weight.shape != x.shape:
            raise ValueError(f"sample_weight has shape {list(sample_weight.shape)}, but x has {list(x.shape)}.")
        sample_weight = sample_weight.reshape(-1)
    w = as_weights(sample_weight, x.size, arrays.float_dtype(x.dtype), "x")
    x, unusable = validation.features(x.reshape(-1, 1), None, w, False, "x")
    return inputs.assemble(x, (), w, unusable)


@jax.jit
def _cost(codebook: Array, rows: Rows) -> Array:
    return tally(jnp.sort(codebook), rows).error / rows.weight * jnp.where(jnp.all(jnp.isfinite(codebook)), 1, jnp.nan)


_grad = jax.jit(jax.grad(_cost))


@saved_as("quantize.Quantizer")
@pytree
class Quantizer(Model):
    """A fitted `codebook [levels]`, in rising order."""

    codebook: Array

    @property
    def params(self) -> Array:
        return self.codebook

    def encode(self, x: Any) -> Array:
        """The index of the level nearest each value of `x`, in the smallest unsigned integer type."""
        x, _ = arrays.as_numbers("x", x)
        values = x.reshape(-1, 1)
        if not is_traced(x) and x.size:
            values, _ = validation.features(
                values, None, np.broadcast_to(self.codebook.dtype.type(1), x.size), False, "x"
            )
        return self._each(_encode, self.codebook, values.reshape(x.shape))

    def decode(self, codes: Any) -> Array:
        """The levels at `codes`; NaN for a traced code that is out of range."""
        codes, levels = arrays.as_numbers("codes", codes)[0], self.codebook.shape[-1]
        if not jnp.issubdtype(codes.dtype, jnp.integer):
            raise TypeError(f"codes must be integers, as from encode, not {codes.dtype}.")
        if (
            not is_traced(codes)
            and codes.size
            and not 0 <= np.min(np.asarray(codes)) <= np.max(np.asarray(codes)) < levels
        ):
            raise ValueError(f"codes must be from 0 to {levels - 1:,}, since the codebook has {levels:,} levels.")
        return self._each(_decode, self.codebook, codes)

    def _sizes(self) -> dict[str, Any]:
        return {"levels": self.codebook.shape[-1]}


def _encode(codebook: Array, x: Array) -> Array:
    return nearest(codebook, x.astype(codebook.dtype)).astype(np.min_scalar_type(len(codebook) - 1))


def _decode(codebook: Array, codes: Array) -> Array:
    return codebook.at[codes.astype(jnp.int32)].get(mode="fill", fill_value=jnp.nan, wrap_negative_indices=False)


def fit(
    x: Any,
    levels: int,
    *,
    method: str = "cluster",
    sample_weight: Any = None,
    optimizer: optax.GradientTransformation | None = None,
    init: Any = None,
    max_steps: Scalar = 5000,
    tol: Scalar | None = None,
    history: bool = False,
    progress: bool | None = None,
) -> Quantizer:
    """Find a codebook for the values of `x`.

    Args:
        x: an array of any shape.
        levels: the size of the codebook; 16 for 4 bits, 256 for 8.
        method: `"cluster"` minimises `cost`, and is never worse than `"uniform"`, which spaces the levels evenly
            from the least value to the greatest.
        sample_weight: in the shape of `x`, or flat; an integer weight equals repeating the value.
        optimizer: any optax optimizer, run on `cost` in place of Lloyd's algorithm, from the start of `method`.
        init: a starting codebook, in place of that.
        max_steps: the most steps to take.
        tol: converged means that the levels are within `tol·√cost` of their cells' means; 1e-3 in float32, 1e-6 in
            float64. 0 takes exactly `max_steps`.
        history: keep the cost after each step in `info.history`.
        progress: draw a bar; by default, on a terminal or in a notebook after 2 seconds.
    """
    check_optimizer(optimizer)
    levels, uniform = (
        settings.count("levels", levels),
        settings.choice("method", method, ["cluster", "uniform"]) == "uniform",
    )
    rows = _rows(x, sample_weight)
    hardware.require_memory(100 * levels * rows.dtype.itemsize, f"A codebook of {levels:,} levels", "Use fewer.")
    budget = driver.as_budget(max_steps, tol, history, rows.dtype, _TOLS)
    init = None if init is None else settings.parameter("init", init, rows.dtype, (levels,))
    if uniform and optimizer is None:
        return _fit_uniform(rows, levels, budget.history)
    values, starts = _prepare(*_in_order(rows), rows.weight, init, levels, uniform)
    if optimizer is None:
        codebook, info = driver.solve(Lloyd(values, starts), budget, progress)
    else:
        codebook, info = descend(values, starts[0], optimizer, budget, progress)
    driver.report("quantize.fit", info, budget)
    return _finish(rows, codebook, info)


def _in_order(rows: Rows) -> tuple[Any, Any]:
    """The values sorted, with their weights. Those of no weight stand at a value that has some."""
    x, w = rows.columns
    if is_traced(x, w) or not hardware.platform().shares_memory:
        return _sorted(x, w)
    # NumPy's sort is some thirty times faster than XLA's on a CPU.
    x, w = np.asarray(x)[:, 0], np.asarray(w)
    if w.min() == w.max():
        return np.sort(x), rows.w
    x = np.where(w > 0, x, x[np.argmax(w)])
    order = np.argsort(x)
    return x[order], w[order]


@jax.jit
def _sorted(x: Array, w: Array) -> tuple[Array, ...]:
    x, w = lax.stop_gradient((x[:, 0], w))
    return lax.sort((jnp.where(w > 0, x, x[jnp.argmax(w)]), w), num_keys=1, is_stable=False)


def _evenly(low: Array, high: Array, levels: int) -> Array:
    return jnp.linspace(low, high, levels) if levels > 1 else (low / 2 + high / 2)[None]


@functools.partial(jax.jit, static_argnums=(4, 5))
def _prepare(x: Array, w: Array, weight: Array, init: Array | None, levels: int, uniform: bool) -> tuple[Sorted, Array]:
    even = _evenly(x[0], x[-1], levels)
    starts = [init] if init is not None else [even] if uniform else [partition(x, w, levels), even]
    return lax.stop_gradient((Sorted.of(x, w, weight, levels), jnp.stack(starts)))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _fit_uniform(rows: Rows, levels: int, history: int | None) -> Quantizer:
    x, live = rows.columns[0][:, 0], rows.w > 0
    codebook = jnp.sort(_evenly(jnp.min(jnp.where(live, x, jnp.inf)), jnp.max(jnp.where(live, x, -jnp.inf)), levels))
    info = closed_form(_cost(codebook, rows), history)
    return Quantizer(info, driver.nan_if_invalid(info, codebook))


@jax.jit
def _finish(rows: Rows, codebook: Array, info: Info) -> Quantizer:
    """Give the results their gradients: those of the cells' means, with each value held in its cell."""

    def means(inputs: tuple[Rows, Array]) -> Array:
        levels = lax.stop_gradient(inputs[1])
        return tally(levels, inputs[0]).means(levels)

    codebook = jnp.sort(codebook)
    codebook = with_gradient_of(codebook, means, (rows, codebook))
    cost = with_gradient_of(info.cost, lambda inputs: _cost(*inputs), (codebook, rows))
    return Quantizer(info._ended(cost), driver.nan_if_invalid(info, codebook))
