"""The PCA model and its fit."""

import dataclasses
from typing import Any

from jax import Array
from jaxtyping import Float

from jaxml._core import loops, platform
from jaxml._core.data import arrays, inputs, ladder, settings
from jaxml._core.data.blocks import AnyRows
from jaxml._core.data.calls import method_of_rows, on_any_rows, on_each_row
from jaxml._core.evaluation import evaluate
from jaxml._core.host import compiled_if_traced, numpy_if_concrete, xp
from jaxml._core.math.linalg import eps, matmul, row_products, safe_divide, safe_sqrt
from jaxml._core.model import Parametric, TableModel
from jaxml._core.saved import saved_as
from jaxml._core.solve import driver
from jaxml._core.solve.implicit import with_gradient_of
from jaxml._core.solve.status import Info, Status, closed_form, first_status
from jaxml._core.tracing import FALSE, Scalar, is_traced, pytree, static, stop_gradient, when
from jaxml.pca._direct import Spectrum, count_to_keep, decompose, least_variance
from jaxml.pca._gradient import eigenpairs
from jaxml.pca._iterative import LOBPCG, block_size
from jaxml.pca._objective import Params, centred_moments, reconstruction_error

_TOLS = 1e-4, 1e-9


@saved_as("pca.PCA")
@pytree
class PCA(TableModel, Parametric):
    """Fitted principal axes.

    Attributes:
        components: `[k, n]`, orthonormal rows by falling variance, the largest entry of each being positive.
            After a traced fit with `retain`, the rows from `n_components` on are zeros.
        explained_variance: `[k]`, the variance along each, divided by m.
        explained_ratio: `[k]`, its share of the total.
    """

    whiten: bool = static()
    components: Array
    mean: Array
    explained_variance: Array
    explained_ratio: Array
    _count: Array

    @property
    def params(self) -> Params:
        return Params(self.components, self.mean)

    @property
    def n_components(self) -> Any:
        """How many components are in use; an array for a traced or batched model."""
        return self._count if is_traced(self._count) or self.batch_shape else int(self._count)

    @method_of_rows
    def transform(self, X: Any) -> Float[Array, "m k"]:
        """The coordinates of each row. With `whiten` they have variance 1, or are 0 along an axis of no variance."""
        model = self.params, self.explained_variance
        return self._by_row(_transform, X, model, self.whiten, results=self.components.shape[-2])

    @on_each_row
    def inverse_transform(self, Z: Any) -> Float[Array, "m n"]:
        """The rows that have the coordinates `Z [m, k]`. A batch of models also takes its own `transform`."""
        Z, k = arrays.as_numbers("Z", Z)[0], self.components.shape[-2]
        if Z.ndim < 2 or Z.shape[:-2] not in ((), self.batch_shape) or Z.shape[-1] != k:
            raise ValueError(f"Z must have shape [m, {k}], a column per component, not {list(Z.shape)}.")
        Z = settings.parameter("Z", Z, self.mean.dtype, Z.shape)
        return _inverse_transform(self.params, self.explained_variance, Z, self.whiten)

    def _sizes(self) -> dict[str, Any]:
        return {"k": self.components.shape[-2], "features": self.components.shape[-1], "whiten": self.whiten}


def _transform(rows: AnyRows, model: tuple[Params, Array], whiten: bool) -> Array:
    (components, mean), values = model
    axes = safe_divide(components, safe_sqrt(values)[:, None]) if whiten else components
    size = rows.capacity(len(axes), 8)
    return rows.map(_coordinates, ladder.padded(axes, size), mean, width=size, at_least=size)[:, : len(axes)]


def _coordinates(axes: Array, mean: Array, x: Array, w: Array) -> Array:
    return row_products(x - mean, axes)


@numpy_if_concrete
def _inverse_transform(params: Params, values: Array, Z: Array, whiten: bool) -> Array:
    axes = params.components * safe_sqrt(values)[..., None] if whiten else params.components
    return matmul(Z, axes) + params.mean[..., None, :]


@on_any_rows
def fit(
    X: Any,
    k: int | None = None,
    *,
    retain: Scalar | None = None,
    whiten: bool = False,
    sample_weight: Any = None,
    key: Any = 0,
    max_steps: Scalar = 500,
    tol: Scalar | None = None,
    history: bool = False,
    progress: bool | None = None,
) -> PCA:
    """Minimise `cost`. With neither `k` nor `retain`, all `min(m, n)` components are kept.

    Args:
        X: `[m, n]`, an array or a data frame.
        k: how many components to keep; with `retain`, the most.
        retain: keep the fewest components that hold this share of the variance, such as 0.99.
        whiten: make `transform` scale each coordinate to variance 1.
        sample_weight: `[m]`; an integer weight equals repeating the row.
        key: a JAX key or an integer seed. This and the remaining arguments matter only when X is large both ways
            and `k` is small, where the method is iterative.
        max_steps: the most steps to take.
        tol: converged means `‖Σv - λv‖ ≤ tol·λ` for each component; 1e-4 in float32, 1e-9 in float64.
        history: keep the cost after each step in `info.history`.
        progress: draw a bar; by default, on a terminal or in a notebook after 2 seconds.
    """
    whiten, key = settings.flag("whiten", whiten), settings.as_seed(key)
    if isinstance(k, float) and 0 < k < 1:
        raise TypeError(f"k must be a whole number. For a share of the variance, pass retain={k}.")
    data = inputs.check_rows(X, sample_weight)
    most = min(data.m, data.n)
    k = most if k is None else settings.count("k", k)
    if k > most:
        raise ValueError(f"k is {k:,}, but X has only {most:,} {'columns' if most == data.n else 'rows'}.")
    share = None if retain is None else settings.number("retain", retain, data.dtype, high=1)
    if share is not None and not is_traced(share) and share == 0:
        raise ValueError("retain must be above 0.")
    budget = driver.as_budget(max_steps, tol, history, data.dtype, _TOLS)

    iterative = _few_of_many(data.m, data.n, k)
    if not iterative:
        platform.require_memory(
            (10 * most**2 + 4 * data.m * data.n * (data.n > data.m)) * data.dtype.itemsize,
            f"Finding {k:,} components of {data.m:,} rows and {data.n:,} columns",
            "Pass a small k, which with retain is a bound.",
        )

    rows = inputs.placed(data, share, key, budget)
    if iterative:
        model = evaluate(_fit_iteratively, rows, share, k, whiten, key, budget, progress)
    else:
        model = evaluate(_fit_directly, rows, share, k, whiten, budget.history)
    driver.report("pca.fit", model.info, budget)
    model = dataclasses.replace(model, feature_names=data.names)
    return model if share is None or is_traced(model) else _trimmed(model, model.n_components)


def _few_of_many(m: int, n: int, k: int) -> bool:
    """Whether some 30 steps of LOBPCG take fewer operations than finding all the axes."""
    size = block_size(k)
    direct = m * n * n + 30 * n**3 if n <= m else 12 * n * m * m + 30 * m**3
    return 6 * size <= min(m, n) and min(m, n) >= 512 and 30 * (5 * m * n * size + 200 * n * size**2) < direct


def _fit_iteratively(
    rows: AnyRows, retain: Array | None, k: int, whiten: bool, key: Array, budget: driver.Budget, progress: bool | None
) -> PCA:
    rows = rows.sized_for(2 * block_size(k), many_passes=True).with_origin(rows.typical_row())
    spectrum, info = driver.solve(LOBPCG(rows, key, k), budget.given(rows.valid), progress)
    return _finish(rows, spectrum, retain, info, whiten)


@compiled_if_traced
def _fit_directly(rows: AnyRows, retain: Array | None, k: int, whiten: bool, history: int | None) -> PCA:
    rows = rows.with_origin(rows.typical_row())
    spectrum = decompose(stop_gradient(rows), k, stop_gradient(retain))
    return _finish(rows, spectrum, retain, closed_form(xp.sum(spectrum.variances), history, rows.valid), whiten)


@compiled_if_traced
def _finish(rows: AnyRows, spectrum: Spectrum, retain: Array | None, info: Info, whiten: bool) -> PCA:
    values, axes, rest, shift, variances = spectrum
    values = xp.where(values > least_variance(axes, variances, rows.origin), values, 0)
    count = count_to_keep(values, rest, stop_gradient(retain))
    live = xp.arange(len(values)) < count
    cost = rest + xp.sum(xp.where(live, 0, values))

    # Of entries that tie for the largest, the first decides the sign, so that rounding does not.
    leader = xp.argmax(xp.abs(axes) >= 0.999 * xp.max(xp.abs(axes), axis=1, keepdims=True), axis=1)
    axes = axes * (live * xp.sign(axes[xp.arange(len(axes)), leader]))[:, None]
    # An iterative method knows the cost only as a difference, which may have no digits left.
    cancelled = (info.steps > 0) & (cost < 1e4 * eps(rows.dtype) * xp.sum(variances))
    cost = when(cancelled, lambda: reconstruction_error(stop_gradient(rows), Params(axes, shift)), cost)

    values, axes = (values * live, axes) if xp.on_host else eigenpairs(*loops.alike(((values * live, axes), rows)))
    shift, variances = with_gradient_of((shift, variances), centred_moments, rows)
    cost = with_gradient_of(cost, lambda inputs: reconstruction_error(*inputs), (rows, Params(axes, shift)))
    invalid = FALSE if retain is None else ~(retain > 0)
    info = info._ended(cost, first_status((invalid, Status.INVALID_INPUT), otherwise=info._code))
    shares = safe_divide(values, xp.sum(variances))
    cost, axes, mean, values, shares = driver.nan_if_invalid(
        info, (cost, axes, xp.asarray(rows.origin) + shift, values, shares)
    )
    return PCA(info._ended(cost), None, whiten, axes, mean, values, shares, count)


@numpy_if_concrete
def _trimmed(model: PCA, count: int) -> PCA:
    names = "components", "explained_variance", "explained_ratio"
    return dataclasses.replace(model, **{name: getattr(model, name)[:count] for name in names})
