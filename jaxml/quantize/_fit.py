"""The public verbs of quantisation, and its model."""

import dataclasses
from typing import Any, Self

import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend import platform
from jaxml._core.backend.control import Scalar, pytree, stop_gradient, when
from jaxml._core.backend.derivatives import with_gradient_of
from jaxml._core.backend.linalg import nan_unless, take_or
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled, kernel
from jaxml._core.backend.reductions import sorted_with_weights
from jaxml._core.evaluation import evaluate, evaluate_cost
from jaxml._core.info import Info, closed_form, report
from jaxml._core.inputs import arrays, placement, settings, validation
from jaxml._core.inputs.calls import on_each_value, on_whole_rows, reshaped
from jaxml._core.inputs.checks import Checked
from jaxml._core.inputs.solver_settings import as_budget, as_descent
from jaxml._core.inputs.validation import InputTags
from jaxml._core.inputs.vectors import as_weights
from jaxml._core.model import Parametric
from jaxml._core.rows import ladder
from jaxml._core.rows.rows import Rows
from jaxml._core.saved import saved_as
from jaxml._core.solve import driver
from jaxml._core.solve.optimizers import Optimizer, descend
from jaxml.quantize._cells import Lloyd, Sorted, nearest, stats
from jaxml.quantize._inputs import as_codes
from jaxml.quantize._partition import partition

_TOLS = 1e-3, 1e-6
_TAGS = InputTags(parts=False, name="x")


@on_whole_rows
def cost(codebook: Any, x: Any, *, sample_weight: Any = None) -> Float[Array, ""]:
    """The mean squared distance of a value from its nearest level. `x` has any shape, and `codebook` any order."""
    data = _checked(x, sample_weight, _TAGS.of_batch)
    return evaluate_cost(_cost, data, settings.parameter("codebook", codebook, data.dtype, ("levels",)))


@on_whole_rows
def grad(codebook: Any, x: Any, *, sample_weight: Any = None) -> Float[Array, "levels"]:
    """The gradient of `cost`: `2·Σ w·(level - x) / Σw` over each level's values."""
    data = _checked(x, sample_weight, _TAGS.of_batch)
    return evaluate_cost(_grad, data, settings.parameter("codebook", codebook, data.dtype, ("levels",)))


def _checked(x: Any, sample_weight: Any, tags: InputTags) -> Checked:
    x, _ = arrays.as_numbers("x", x)
    if x.size == 0 and tags.needs_weight:
        raise ValueError("x is empty: it has no values.")
    if sample_weight is not None:
        sample_weight, _ = arrays.as_numbers("sample_weight", sample_weight)
        if sample_weight.ndim > 1 and sample_weight.shape != x.shape:
            raise ValueError(f"sample_weight has shape {list(sample_weight.shape)}, but x has {list(x.shape)}.")
        sample_weight = reshaped(sample_weight, (sample_weight.size,))
    w = as_weights(sample_weight, x.size, arrays.float_dtype(x.dtype), "x", needs_weight=tags.needs_weight)
    return Checked(reshaped(x, (x.size, 1)), None, (), w, (), tags)


def _cost(rows: Rows, codebook: Array) -> Array:
    return nan_unless(xp.all(xp.isfinite(codebook)), stats(xp.sort(codebook), rows).error / rows.weight)


def _grad(rows: Rows, codebook: Array) -> Array:
    order = xp.argsort(codebook)
    slopes = -2 * stats(codebook[order], rows).residual_sums / rows.weight
    return nan_unless(xp.all(xp.isfinite(codebook)), slopes[xp.argsort(order)])


@saved_as("quantize.Quantizer")
@pytree
class Quantizer(Parametric):
    """A fitted `codebook [levels]`, in rising order."""

    codebook: Array

    @property
    def params(self) -> Array:
        return self.codebook

    def _with_params(self, params: Array) -> Self:
        return dataclasses.replace(self, codebook=xp.sort(params))

    @on_each_value
    def encode(self, x: Any) -> Array:
        """The index of the level nearest each value of `x`, in the smallest unsigned integer type."""
        x, _ = arrays.as_numbers("x", x)
        validation.require_usable(reshaped(x, (x.size, 1)), self.codebook.dtype, _TAGS)
        return self._apply(_encode, x, self.codebook)

    @on_each_value
    def decode(self, codes: Any) -> Array:
        """The levels at `codes`; NaN for a traced code that is out of range."""
        return self._apply(_decode, as_codes(codes, self.codebook.shape[-1]), self.codebook)

    def _sizes(self) -> dict[str, Any]:
        return {"levels": self.codebook.shape[-1]}


def _encode(x: Array, codebook: Array) -> Array:
    return kernel(_codes, work=4 * x.size)(x, codebook)


def _codes(x: Array, codebook: Array) -> Array:
    return nearest(codebook, x.astype(codebook.dtype)).astype(np.min_scalar_type(len(codebook) - 1))


def _decode(codes: Array, codebook: Array) -> Array:
    return take_or(codebook, codes.astype(np.int32), np.nan)


@on_whole_rows
def fit(
    x: Any,
    levels: int,
    *,
    method: str = "cluster",
    sample_weight: Any = None,
    optimizer: Optimizer | None = None,
    init: Any = None,
    max_steps: Scalar = 5000,
    tol: Scalar | None = None,
    history: bool = False,
    progress: bool | None = None,
    batch_size: int | None = None,
    key: Any = 0,
    unroll: bool = False,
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
        batch_size: with `optimizer`, each step sees this many rows, in an order that `key` shuffles for each epoch.
        key: a JAX key or an integer seed.
        unroll: with `optimizer` and `tol=0`, gradients go through the steps, also to `init` and the learning rate.
    """
    levels, uniform = (
        settings.count("levels", levels),
        settings.choice("method", method, ["cluster", "uniform"]) == "uniform",
    )
    data = _checked(x, sample_weight, _TAGS)
    platform.require_memory(100 * levels * data.dtype.itemsize, f"A codebook of {levels:,} levels", "Use fewer.")
    budget = as_budget(max_steps, tol, history, data.dtype, _TOLS)
    descent = as_descent(optimizer, batch_size, key, unroll, budget, data.X)
    init = None if init is None else settings.parameter("init", init, data.dtype, (levels,))
    rows = placement.for_fit(data, init, budget, on_device=descent is not None)
    if uniform and descent is None:
        return evaluate(_fit_uniform, rows, levels, budget.history)
    values, starts = evaluate(_prepare, rows, init, levels, uniform)
    budget = budget.given(rows.valid)
    if descent is None:
        codebook, info = evaluate(_by_lloyd, rows, Lloyd(values, starts), budget, progress)
    else:
        objective: Any = _OfRows(rows) if descent.unrolls else values
        codebook, info = descend(objective, rows, starts[0] if init is None else init, descent, budget, progress)
    report("quantize.fit", info, budget.tol)
    if descent is not None and descent.unrolls:
        return Quantizer(info, kernel(_sorted)(codebook))
    return evaluate(_finish, rows, codebook, info)


@pytree
class _OfRows:
    """The cost with its gradients in the values, which `Sorted` lacks."""

    rows: Rows

    def cost(self, codebook: Array) -> Array:
        return Sorted.batch_cost(codebook, self.rows)

    batch_cost = staticmethod(Sorted.batch_cost)


def _sorted(codebook: Array) -> Array:
    return xp.sort(codebook)


def _by_lloyd(rows: Rows, method: Lloyd, budget: driver.Budget, progress: bool | None) -> tuple[Array, Info]:
    return driver.solve(method, budget, progress)


@compiled
def _prepare(rows: Rows, init: Array | None, levels: int, uniform: bool) -> tuple[Sorted, Array]:
    """The sorted values, and the codebooks to start from. A value of no weight is replaced by one that has some."""
    rows = stop_gradient(rows)
    x, w = rows.whole()
    x, w = sorted_with_weights(when(xp.any(w == 0), lambda: xp.where(w > 0, x[:, 0], x[xp.argmax(w), 0]), x[:, 0]), w)
    work = 256 * len(x)
    size = ladder.for_reuse(len(x), work)
    padded = ladder.padded(x, size, "edge"), ladder.padded(w, size)
    return kernel(_of_sorted, work)(*padded, rows.weight, init, levels, uniform)


def _of_sorted(
    x: Array, w: Array, weight: Array, init: Array | None, levels: int, uniform: bool
) -> tuple[Sorted, Array]:
    even = _evenly(x[0], x[-1], levels)
    starts = [init] if init is not None else [even] if uniform else [partition(x, w, levels), even]
    return Sorted.of(x, w, weight, levels), stop_gradient(xp.stack(starts))


def _evenly(low: Array, high: Array, levels: int) -> Array:
    return xp.linspace(low, high, levels, dtype=low.dtype) if levels > 1 else (low / 2 + high / 2)[None]


@compiled
def _fit_uniform(rows: Rows, levels: int, history: int | None) -> Quantizer:
    x, live = rows.whole()[0][:, 0], rows.w > 0
    codebook = xp.sort(_evenly(xp.min(xp.where(live, x, np.inf)), xp.max(xp.where(live, x, -np.inf)), levels))
    info = closed_form(_cost(rows, codebook), history, rows.valid)
    return Quantizer(info, driver.nan_if_invalid(info, codebook))


@compiled
def _finish(rows: Rows, codebook: Array, info: Info) -> Quantizer:
    """Give the results their gradients: those of the cells' means, with each value held in its cell."""

    def means(inputs: tuple[Rows, Array]) -> Array:
        levels = stop_gradient(inputs[1])
        return stats(levels, inputs[0]).means(levels)

    codebook = xp.sort(codebook)
    codebook = with_gradient_of(codebook, means, (rows, codebook))
    cost = with_gradient_of(info.cost, lambda inputs: _cost(*inputs), (rows, codebook))
    cost, codebook = driver.nan_if_invalid(info, (cost, codebook))
    return Quantizer(info._ended(cost), codebook)
