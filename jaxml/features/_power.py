"""The Yeo-Johnson transform, which makes a skewed column more nearly normal.

With `t = sign(x)·log(1 + |x|)` it is `(exp(a·t) - 1) / a`, where a is the power for x ≥ 0, and the power less 2 below.
It is standardised afterwards, so it is computed relative to a centre of each column. A large offset or power then
neither overflows nor loses digits.

For a column that is mostly one value, the likeliest power is so far from 1 that the other values would all round to the
same result. A penalty keeps the slope at each training value above about √ε of that at the centre.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend.control import pytree, stop_gradient
from jaxml._core.backend.derivatives import with_gradient_of
from jaxml._core.backend.linalg import eps, matmul, safe_divide, safe_sqrt
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled, kernel
from jaxml._core.evaluation import evaluate
from jaxml._core.info import Info, report
from jaxml._core.inputs import arrays, checks, placement
from jaxml._core.inputs.calls import method_of_rows, on_any_rows, on_each_row
from jaxml._core.inputs.frames import Names
from jaxml._core.inputs.solver_settings import as_budget
from jaxml._core.inputs.validation import InputTags
from jaxml._core.model import TableModel
from jaxml._core.rows.rows import Rows
from jaxml._core.saved import saved_as
from jaxml._core.solve import driver
from jaxml._core.solve.driver import Iterate, StepContext
from jaxml._core.solve.status import Status, first_status
from jaxml.features._inputs import read_as_numbers

_TAGS = InputTags(missing=True)
_STIFFNESS = 4  # of the penalty
_LARGEST_EXPONENT = 36  # whose square can still be summed in float32


@saved_as("features.Power")
@pytree
class Power(TableModel):
    """A fitted transform. Each column's entry in `powers [n]` is 1 to leave it as it is, and 0 for `log(1 + x)`."""

    powers: Array
    _centre: Array
    _mean: Array
    _scale: Array

    _TAGS = _TAGS

    @property
    def output_names(self) -> Names:
        """The names of the columns of `transform`."""
        return self.feature_names

    @method_of_rows
    def transform(self, X: Any) -> Float[Array, "m n"]:
        """Each column with mean 0 and variance 1 on the rows of the fit. NaN stays NaN."""
        model = self.powers, self._centre, self._mean, self._scale
        return self._by_row(_transform, X, model, results=self._columns)

    @on_each_row
    def inverse_transform(self, Z: Any) -> Float[Array, "m n"]:
        """The rows whose `transform` is `Z`. A value that the transform never reaches gives infinity."""
        Z, n = arrays.as_numbers("Z", Z, self.feature_names)[0], self._columns
        if Z.shape[-1:] != (n,):
            raise ValueError(f"Z must have shape [m, {n}], not {list(Z.shape)}.")
        return self._apply(_inverse, Z.astype(self.powers.dtype), (self.powers, self._centre, self._mean, self._scale))

    def _read(self, X: Any) -> checks.Named:
        return super()._read(read_as_numbers(X, self.feature_names))

    def _sizes(self) -> dict[str, Any]:
        return {"features": self.powers.shape[-1]}


def _rise(a: Array, t: Array) -> tuple[Array, Array]:
    """`(exp(a·t) - 1) / a`, and its derivative in `a`."""
    s = xp.minimum(a * t, _LARGEST_EXPONENT)
    is_near_zero = abs(s) < (0.3 if s.dtype == np.float32 else 0.01)
    near, a, change = s * is_near_zero, xp.where(is_near_zero, 1, a), xp.expm1(s)
    series: Any = 0
    for k in range(6, 0, -1):
        series = series * near + k / math.factorial(k + 1)
    value = xp.where(is_near_zero, t * (1 + change - near * series), change / a)
    return value, xp.where(is_near_zero, t * t * series, (s * (1 + change) - change) / a / a)


def _parts(centre: Array, x: Array) -> tuple[Array, Array, Array, Array]:
    """The way in t from `centre` to `x`: its part on the centre's side of 0, and its part beyond. Then the centre's own
    t, and its side."""
    side = 1 - 2 * (centre < 0).astype(x.dtype)
    size, on_side = side * centre, side * x >= 0
    own, other = xp.where(on_side, side * x, 0), xp.where(on_side, 0, -side * x)
    ratio = (own - size) / (1 + size)
    near = xp.where(ratio > -0.5, xp.log1p(xp.maximum(ratio, -0.5)), xp.log1p(own) - xp.log1p(size))
    return side * near, -side * xp.log1p(other), side * xp.log1p(size), side


def _shaped(powers: Array, parts: tuple[Array, ...]) -> tuple[Array, Array, Array]:
    """From `_parts`: the transform, with 0 at the centre and a slope in t of 1 there; its derivative in `powers`; and t
    from there."""
    near, beyond, start, side = parts
    (first, of_first), (second, of_second) = _rise(powers - 1 + side, near), _rise(powers - 1 - side, beyond)
    factor = xp.exp(xp.minimum(-(powers - 1 + side) * start, _LARGEST_EXPONENT))
    return first + factor * second, of_first + factor * (of_second - start * second), near + beyond


def _transform(rows: Rows, model: tuple[Array, ...]) -> Array:
    return rows.map(_standardized, *model, width=16 * rows.n)


@kernel
def _standardized(powers: Array, centre: Array, mean: Array, scale: Array, x: Array, w: Array) -> Array:
    shaped = _shaped(powers, _parts(centre, xp.where(xp.isnan(x), centre, x)))[0]
    return xp.where(xp.isnan(x), np.nan, (shaped - mean) / scale)


def _inverse(Z: Array, model: tuple[Array, ...]) -> Array:
    powers, centre, mean, scale = model
    _, _, start, side = _parts(centre, centre)
    own, shaped = powers - 1 + side, Z * scale + mean

    def undone(a: Array, value: Array) -> Array:
        return xp.where(a == 0, value, safe_divide(xp.log1p(xp.maximum(a * value, -1)), a))

    beyond = shaped - _rise(own, -start)[0]
    is_beyond = side * beyond < 0
    near = centre + (side + centre) * xp.expm1(side * undone(own, xp.where(is_beyond, 0, shaped)))
    far = undone(powers - 1 - side, xp.where(is_beyond, beyond * xp.exp(own * start), 0))
    return xp.where(is_beyond, -side * xp.expm1(-side * far), near)


class _Moments(NamedTuple):
    """Of each transformed column. `slope` is that of its negative log likelihood in the power."""

    mean: Array
    variance: Array
    slope: Array
    cost: Array
    spread: Array  # of t


@kernel
def _sums(powers: Array, centre: Array, x: Array, w: Array) -> list[Array]:
    near, beyond, _, side = parts = _parts(centre, xp.where(xp.isnan(x), centre, x))
    value, change, t = _shaped(powers, parts)
    seen = (~xp.isnan(x)).astype(x.dtype)
    sums = [matmul(w, term) for term in (seen, value, value * value, change, value * change, t, t * t)]
    # The log of the transform's slope, beside that at the centre: in x or, if that is greater, in t.
    log_slope = (powers - 1) * t + xp.maximum(side * (near - beyond), 0)
    excess, counted = xp.maximum(math.log(eps(x.dtype)) / 2 - log_slope, 0), xp.where(w > 0, xp.maximum(w, 1), 0)
    return [*sums, matmul(counted, _STIFFNESS * excess**2), matmul(counted, -2 * _STIFFNESS * excess * t)]


@compiled
def _moments(rows: Rows, powers: Array, centre: Array) -> _Moments:
    count, *sums, penalty, of_penalty = rows.sum(_sums, powers, centre, width=16 * rows.n)
    mean, squares, change, product, t, t_squares = (safe_divide(total, count) for total in sums)
    variance, spread = squares - mean**2, t_squares - t**2
    varies = spread > 256 * eps(rows.dtype) * t_squares
    variance = xp.where(varies, variance, 1)
    slope = varies * ((product - mean * change) / variance - t + of_penalty)
    return _Moments(
        mean, variance, slope, varies * (xp.log(variance) / 2 - powers * t + penalty), safe_sqrt(spread * varies)
    )


def _centre_sums(centre: Array, x: Array, w: Array) -> tuple[Array, Array]:
    near, beyond, *_ = _parts(centre, xp.where(xp.isnan(x), centre, x))
    return matmul(w, near + beyond), matmul(w, (~xp.isnan(x)).astype(x.dtype))


@compiled
def _centres(rows: Rows) -> Array:
    """The x at the mean of t. A second pass finds the digits that a large offset took from the first."""
    rows = stop_gradient(rows)
    t = safe_divide(*rows.sum(_centre_sums, xp.zeros(rows.n, rows.dtype), width=4 * rows.n))
    centre = xp.sign(t) * xp.expm1(abs(t))
    return centre + (1 + abs(centre)) * safe_divide(*rows.sum(_centre_sums, centre, width=4 * rows.n))


@pytree
class _Secant:
    """The cost is convex in each power, so this is the secant method on its slope, kept within a bracket."""

    rows: Rows
    centre: Array

    def start(self) -> tuple[Array, tuple[Array, ...]]:
        ones = xp.ones_like(self.centre)
        return ones, (ones, 0 * ones, -np.inf * ones, np.inf * ones)

    def step(self, at: Iterate, context: StepContext) -> Iterate:
        powers, (before, old_slope, low, high) = at.params, at.state
        found = _moments(self.rows, powers, self.centre)
        is_above = ~(found.slope <= 0)
        low, high = xp.where(is_above, low, powers), xp.where(is_above, powers, high)
        curvature = safe_divide(found.slope - old_slope, powers - before)
        step = -safe_divide(found.slope, xp.where(curvature > 0, curvature, found.spread**2))
        longest = safe_divide(1, found.spread) + abs(powers - 1)
        trial = powers + xp.clip(step, -longest, longest)
        trial = xp.where((trial >= low) & (trial <= high), trial, (low + high) / 2)
        error = abs(trial - powers) * found.spread
        trial = xp.where(error <= context.tol / 4, powers, trial)  # so that it holds still while the others go on
        status = first_status((xp.max(error) <= context.tol, Status.CONVERGED))
        return Iterate(trial, xp.sum(found.cost), status, (powers, found.slope, low, high), xp.max(error))


@on_any_rows
def power(X: Any, *, sample_weight: Any = None) -> Power:
    """Find the Yeo-Johnson power that makes each column most nearly normal, by maximum likelihood.

    The power is held back where it would flatten the tail of a column that is mostly one value. `transform` also
    standardises. NaN cells are left out, and stay NaN.

    >>> X = np.exp(np.random.default_rng(0).normal(5, 1, (1000, 1)))
    >>> abs(round(float(power(X).powers[0]), 1))  # which is the log
    0.0
    """
    data = checks.check_rows(read_as_numbers(X), sample_weight, tags=_TAGS)
    budget = as_budget(200, None, False, data.dtype, (1e-5, 1e-11))
    model = evaluate(_fit, placement.for_fit(data), budget)
    report("features.power", model.info, budget.tol)
    return dataclasses.replace(model, feature_names=data.names)


def _fit(rows: Rows, budget: driver.Budget) -> Power:
    rows = rows.for_many_passes(16 * rows.n)
    centre = _centres(rows)
    return _finish(rows, centre, *driver.solve(_Secant(rows, centre), budget.given(rows.valid), False))


@compiled
def _finish(rows: Rows, centre: Array, powers: Array, info: Info) -> Power:
    def newton_step(given: tuple[Rows, Array, Array]) -> Array:
        rows, centre, powers = given
        _, curvature = jax.jvp(lambda p: _moments(stop_gradient(rows), p, centre).slope, (powers,), (1 + 0 * powers,))
        return -safe_divide(_moments(rows, powers, centre).slope, curvature)

    powers = with_gradient_of(powers, newton_step, (rows, centre, powers))
    found = _moments(rows, powers, centre)
    powers, mean, scale = driver.nan_if_invalid(info, (powers, found.mean, xp.sqrt(found.variance)))
    return Power(info._ended(xp.zeros_like(info.cost)), None, powers, centre, mean, scale)
