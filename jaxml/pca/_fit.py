"""The PCA model and its fit."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jaxml._core import hardware
from jaxml._core.data import arrays, inputs, settings
from jaxml._core.data.calls import on_any_rows
from jaxml._core.data.rows import Rows
from jaxml._core.math.linalg import eps, matmul, row_products, safe_divide, safe_sqrt
from jaxml._core.model import TableModel
from jaxml._core.saved import saved_as
from jaxml._core.solve import driver
from jaxml._core.solve.implicit import with_gradient_of
from jaxml._core.status import Info, Status, closed_form, first_status
from jaxml._core.tracing import Scalar, is_traced, pytree, static, when
from jaxml.pca._direct import Spectrum, count_to_keep, decompose
from jaxml.pca._gradient import eigenpairs
from jaxml.pca._iterative import LOBPCG, block_size
from jaxml.pca._objective import Params, column_moments, reconstruction_error

_TOLS = 1e-4, 1e-9


@saved_as("pca.PCA")
@pytree
class PCA(TableModel):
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

    def transform(self, X: Any) -> Float[Array, "m k"]:
        """The coordinates of each row. With `whiten` they have variance 1, or are 0 along an axis of no variance."""
        model = self.params, self.explained_variance
        return self._by_row(_transform, model, X, self.components.shape[-2], whiten=self.whiten)

    def inverse_transform(self, Z: Any) -> Float[Array, "m n"]:
        """The rows that have the coordinates `Z [m, k]`. A batch of models also takes its own `transform`."""
        Z, k = arrays.as_numbers("Z", Z)[0], self.components.shape[-2]
        if Z.ndim < 2 or Z.shape[:-2] not in ((), self.batch_shape) or Z.shape[-1] != k:
            raise ValueError(f"Z must have shape [m, {k}], a column per component, not {list(Z.shape)}.")
        Z = settings.parameter("Z", Z, self.mean.dtype, Z.shape)
        return _inverse_transform(self.params, self.explained_variance, Z, self.whiten)

    def _sizes(self) -> dict[str, Any]:
        return {"k": self.components.shape[-2], "features": self.components.shape[-1], "whiten": self.whiten}


def _transform(model: tuple[Params, Array], rows: Rows, whiten: bool) -> Array:
    (components, mean), values = model
    axes = safe_divide(components, safe_sqrt(values)[:, None]) if whiten else components
    return rows.map(lambda x, w: row_products(x - mean, axes), width=len(axes), at_least=len(axes))


@functools.partial(jax.jit, static_argnums=3)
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
    whiten, key = settings.flag("whiten", whiten), settings.as_key(key)
    if isinstance(k, float) and 0 < k < 1:
        raise TypeError(f"k must be a whole number. For a share of the variance, pass retain={k}.")
    rows, names = inputs.unlabelled(X, sample_weight, fitting=True)
    most = min(rows.m, rows.n)
    k = most if k is None else settings.count("k", k)
    if k > most:
        raise ValueError(f"k is {k:,}, but X has only {most:,} {'columns' if most == rows.n else 'rows'}.")
    share = None if retain is None else settings.number("retain", retain, rows.dtype, high=1)
    if share is not None and not is_traced(share) and share == 0:
        raise ValueError("retain must be above 0.")
    budget = driver.as_budget(max_steps, tol, history, rows.dtype, _TOLS)

    rows = rows.centred()
    if _few_of_many(rows, k):
        spectrum, info = driver.solve(LOBPCG(rows, key, k), budget, progress)
        model = _finish(rows, spectrum, share, info, whiten)
    else:
        hardware.require_memory(
            (10 * most**2 + 4 * rows.m * rows.n * (rows.n > rows.m)) * rows.dtype.itemsize,
            f"Finding {k:,} components of {rows.m:,} rows and {rows.n:,} columns",
            "Pass a small k, which with retain is a bound.",
        )
        model = _fit_directly(rows, share, k, whiten, budget.history)
    driver.report("pca.fit", model.info, budget)
    model = dataclasses.replace(model, feature_names=names)
    return model if share is None or is_traced(model) else _trimmed(model)


def _few_of_many(rows: Rows, k: int) -> bool:
    """Whether some 30 steps of LOBPCG take fewer operations than finding all the axes."""
    m, n, size = rows.m, rows.n, block_size(k)
    direct = m * n * n + 30 * n**3 if n <= m else 12 * n * m * m + 30 * m**3
    return 6 * size <= min(m, n) and min(m, n) >= 512 and 30 * (5 * m * n * size + 200 * n * size**2) < direct


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _fit_directly(rows: Rows, retain: Array | None, k: int, whiten: bool, history: int | None) -> PCA:
    spectrum = decompose(rows.stop_gradient(), k, lax.stop_gradient(retain))
    return _finish(rows, spectrum, retain, closed_form(jnp.sum(spectrum.variances), history), whiten)


@functools.partial(jax.jit, static_argnums=4)
def _finish(rows: Rows, spectrum: Spectrum, retain: Array | None, info: Info, whiten: bool) -> PCA:
    values, axes, rest, shift, variances = spectrum
    origin, epsilon = jnp.asarray(rows.origin), eps(rows.dtype)
    noise = matmul(axes**2, (8 * epsilon) ** 2 * variances + jnp.minimum((epsilon * origin) ** 2, 1e-3 * variances))
    values = jnp.where(values > noise, values, 0)
    count = count_to_keep(values, rest, lax.stop_gradient(retain))
    live = jnp.arange(len(values)) < count
    cost = rest + jnp.sum(jnp.where(live, 0, values))

    # Of entries that tie for the largest, the first decides the sign, so that rounding does not.
    leader = jnp.argmax(jnp.abs(axes) >= 0.999 * jnp.max(jnp.abs(axes), axis=1, keepdims=True), axis=1)
    axes = axes * (live * jnp.sign(axes[jnp.arange(len(axes)), leader]))[:, None]
    # An iterative method knows the cost only as a difference, which may have no digits left.
    cancelled = (info.steps > 0) & (cost < 1e4 * epsilon * jnp.sum(variances))
    cost = when(cancelled, lambda: reconstruction_error(Params(axes, shift), rows.stop_gradient()), cost)

    values, axes = eigenpairs((values * live, axes), rows)
    shift, variances = with_gradient_of((shift, variances), column_moments, rows)
    cost = with_gradient_of(cost, lambda inputs: reconstruction_error(*inputs), (Params(axes, shift), rows))
    invalid = jnp.bool_(False) if retain is None else ~(retain > 0)
    info = info._ended(cost, first_status((invalid, Status.INVALID_INPUT), otherwise=info._code))
    shares = safe_divide(values, jnp.sum(variances))
    axes, mean, values, shares = driver.nan_if_invalid(info, (axes, origin + shift, values, shares))
    return PCA(info, None, whiten, axes, mean, values, shares, count)


def _trimmed(model: PCA) -> PCA:
    # Cut on the host, where a new count compiles nothing.
    names = "components", "explained_variance", "explained_ratio"
    cut = {name: jax.device_put(np.asarray(getattr(model, name))[: model.n_components]) for name in names}
    return dataclasses.replace(model, **cut)
