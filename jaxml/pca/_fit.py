"""The fit of a PCA."""

import dataclasses
from typing import Any

import numpy as np
from jax import Array

from jaxml._core.backend import platform
from jaxml._core.backend.control import FALSE, Scalar, pytree, static, stop_gradient, when
from jaxml._core.backend.derivatives import with_gradient_of, with_rule
from jaxml._core.backend.linalg import eps, optimization_barrier, safe_divide
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled
from jaxml._core.evaluation import evaluate
from jaxml._core.info import Info, closed_form, report
from jaxml._core.inputs import arrays, checks, placement, settings
from jaxml._core.inputs.calls import on_any_rows
from jaxml._core.inputs.results import trimmed
from jaxml._core.inputs.solver_settings import as_budget
from jaxml._core.inputs.validation import CENTRED
from jaxml._core.rows.rows import Rows
from jaxml._core.solve import driver
from jaxml._core.solve.status import Status, first_status
from jaxml.pca import _gaps
from jaxml.pca._direct import Spectrum, count_to_keep, decompose, least_variance
from jaxml.pca._gradient import eigenpairs
from jaxml.pca._iterative import LOBPCG, block_size, sample_size
from jaxml.pca._model import PCA, WITH_GAPS
from jaxml.pca._objective import Params, centred_moments, origin_of, reconstruction_error

_TOLS, _TOLS_WITH_GAPS = (1e-4, 1e-9), (1e-3, 1e-5)
_NEAR_ZERO = 6


@on_any_rows
def fit(
    X: Any,
    k: int | None = None,
    *,
    retain: Scalar | None = None,
    whiten: bool = False,
    center: bool = True,
    allow_missing: bool = False,
    sample_weight: Any = None,
    key: Any = 0,
    max_steps: Scalar = 500,
    tol: Scalar | None = None,
    history: bool = False,
    progress: bool | None = None,
) -> PCA:
    """Minimise `cost`; for a table with gaps, see `allow_missing`. With neither `k` nor `retain`, all are kept.

    Args:
        X: `[m, n]`, an array, a data frame or a sparse matrix.
        k: how many components to keep; with `retain`, the most.
        retain: keep the fewest components that hold this share of the variance, such as 0.99.
        whiten: make `transform` scale each coordinate to variance 1.
        center: `False` keeps `mean` at 0, which is the truncated SVD. Variances are then mean squares.
        allow_missing: leave NaN cells out of the fit and of `transform`, so that `inverse_transform` fills them.
        sample_weight: `[m]`; an integer weight equals repeating the row.
        key: a JAX key or an integer seed. This and the remaining arguments matter only where the method is
            iterative: with `allow_missing`, or when X is large both ways and `k` is small.
        max_steps: the most steps to take.
        tol: converged means `‖Σv - λv‖ ≤ tol·λ` for each component; 1e-4 in float32, 1e-9 in float64. With
            `allow_missing` it is the size of an EM step against the noise; 1e-3 and 1e-5.
        history: keep the cost after each step in `info.history`.
        progress: draw a bar; by default, on a terminal or in a notebook after 2 seconds.
    """
    whiten, key = settings.flag("whiten", whiten), settings.as_seed(key)
    if isinstance(k, float) and 0 < k < 1:
        raise TypeError(f"k must be a whole number. For a share of the variance, pass retain={k}.")
    center, allow_missing = settings.flag("center", center), settings.flag("allow_missing", allow_missing)
    if allow_missing and arrays.is_sparse(X):
        raise TypeError("allow_missing needs dense rows with NaN. For a matrix that is mostly unknown, use cofi.fit.")
    data = checks.check_rows(X, sample_weight, tags=WITH_GAPS if allow_missing else CENTRED)
    most = min(data.m, data.n)
    k = most if k is None else settings.count("k", k)
    if k > most:
        raise ValueError(f"k is {k:,}, but X has only {most:,} {'columns' if most == data.n else 'rows'}.")
    share = None if retain is None else settings.number("retain", retain, data.dtype, high=1)
    settings.refuse(lambda share: share == 0, "retain must be above 0.", share)
    budget = as_budget(max_steps, tol, history, data.dtype, _TOLS_WITH_GAPS if allow_missing else _TOLS)

    iterative = _few_of_many(data.m, data.n, k, arrays.is_sparse(data.X))
    numbers = 12 * block_size(k) * data.n if iterative else 10 * most**2 + 4 * data.m * data.n * (data.n > data.m)
    platform.require_memory(
        (8 * data.n * (k + 1) ** 2 if allow_missing else numbers) * data.dtype.itemsize,
        f"Finding {k:,} components of {data.m:,} rows and {data.n:,} columns",
        "Pass a small k, which with retain is a bound.",
    )

    job = _Job(share, key, budget, k, center, whiten, progress)
    rows = placement.for_fit(data, job, propagates_nan=True)
    model = evaluate(_fit_observed if allow_missing else _fit_iteratively if iterative else _fit_directly, rows, job)
    report("pca.fit", model.info, budget.tol)
    model = dataclasses.replace(model, feature_names=data.names)
    return model if share is None else trimmed(lambda model: _trimmed(model, model.n_components), model)


def _steps_of_direct(m: int, n: int, k: int) -> float:
    """How many steps of LOBPCG take as long as finding all the axes."""
    direct, size = m * n * n + 30 * n**3 if n <= m else 12 * n * m * m + 30 * m**3, block_size(k)
    return direct / (5 * m * n * size + 200 * n * size**2)


def _few_of_many(m: int, n: int, k: int, is_sparse: bool) -> bool:
    """Whether to iterate. From a sample's axes that takes some 10 steps, and from none some 30."""
    size = block_size(k)
    if is_sparse:
        return n > 256 and 3 * size <= n and 2 * k < m
    return (
        6 * size <= min(m, n) and min(m, n) >= 512 and _steps_of_direct(m, n, k) > (10 if sample_size(m, n, k) else 30)
    )


@pytree
class _Job:
    """The checked settings of a fit."""

    retain: Array | None
    key: Array
    budget: driver.Budget
    k: int = static()
    center: bool = static()
    whiten: bool = static()
    progress: bool | None = static()

    def centred(self, rows: Rows) -> Rows:
        return rows.with_origin(origin_of(rows)) if self.center else rows


def _fit_iteratively(rows: Rows, job: _Job) -> PCA:
    rows = job.centred(rows)
    origin, mean, variances = _moments(stop_gradient(rows))
    rows = rows.with_origin(origin)
    rows = rows.for_many_passes(0, 4 * block_size(job.k)) if rows.is_sparse else rows
    # Variances that are nearly equal take a hundred steps or more. Then the direct method takes over, if it is quicker.
    patience = np.inf if rows.is_sparse or rows.n > rows.m else _steps_of_direct(rows.m, rows.n, job.k)
    method = LOBPCG(rows, mean, variances, job.key, job.k, patience if patience < 100 else None)
    spectrum, info = driver.solve(method, job.budget.given(rows.valid), job.progress)
    if method.patience is not None:
        spectrum, info = _directly_if_stalled(rows, spectrum, info, job)
    return _finish(rows, spectrum, job.retain, info, job.whiten, True)


@compiled
def _directly_if_stalled(rows: Rows, spectrum: Spectrum, info: Info, job: _Job) -> tuple[Spectrum, Info]:
    rows, retain = stop_gradient((rows, job.retain))

    def directly() -> Spectrum:
        found = decompose(rows if rows.origin is None else rows.with_origin(rows.origin + spectrum.mean), job.k, retain)
        return found._replace(mean=spectrum.mean)

    is_stalled = info._code == Status.STALLED.value
    status = first_status((is_stalled, Status.CONVERGED), otherwise=info._code)
    return when(is_stalled, directly, spectrum), dataclasses.replace(info, _code=status)


@compiled
def _moments(rows: Rows) -> tuple[Array | None, Array, Array]:
    """The origin for the products, the mean as seen from there, and the variances. Subtracting takes as long as a
    product, so a column whose mean is within a few deviations of 0 has the origin 0."""
    shift, variances = centred_moments(rows)
    if rows.origin is None:
        return None, shift, variances
    origin = xp.where(rows.origin**2 <= _NEAR_ZERO**2 * variances, 0, rows.origin + shift)
    return origin, optimization_barrier(rows.origin - optimization_barrier(origin)) + shift, variances


@compiled
def _fit_directly(rows: Rows, job: _Job) -> PCA:
    rows = job.centred(rows)
    if not rows.can_be_centred:  # blocks of them are made dense, and can then be centred
        rows = rows.densified().with_origin(centred_moments(rows)[0] if job.center else None)
    spectrum = decompose(stop_gradient(rows), job.k, stop_gradient(job.retain))
    info = closed_form(xp.sum(spectrum.variances), job.budget.history, rows.valid)
    return _finish(rows, spectrum, job.retain, info, job.whiten, False)


def _fit_observed(rows: Rows, job: _Job) -> PCA:
    rows = _gaps.centred(rows, job.center).for_many_passes(_gaps.width(rows.n, job.k), 64)
    method = _gaps.EM(rows, job.key, job.k)
    return _of_factors(rows, *driver.solve(method, job.budget.given(rows.valid), job.progress), job)


@compiled
def _of_factors(rows: Rows, factors: _gaps.Factors, info: Info, job: _Job) -> PCA:
    factors = _gaps.with_gradients(factors, rows)
    values, axes = _gaps.principal_axes(factors)
    rest = factors.noise * (rows.n - job.k)
    count = count_to_keep(*stop_gradient((values, rest, job.retain)))
    live = xp.arange(job.k) < count
    noise = (rest + xp.sum(values * ~live)) / xp.maximum(rows.n - count, 1).astype(rows.dtype)
    shares, values, axes = values * live / (xp.sum(values) + rest), values * live, _signed(axes, live)
    noise = xp.where(count < job.k, noise, factors.noise)
    cost = rows.sum(_gaps.error, axes, factors.mean, values, noise, width=_gaps.width(rows.n, job.k)) / rows.weight
    mean = factors.mean if rows.origin is None else factors.mean + rows.origin
    info = _checked(info, job.retain)
    cost, *arrays, noise = driver.nan_if_invalid(info, (cost, axes, mean, values, shares, noise))
    return PCA(info._ended(cost), None, job.whiten, *arrays, count, noise)  # type: ignore[call-arg]


def _signed(axes: Array, live: Array) -> Array:
    # Of entries that tie for the largest, the first decides the sign, so that rounding does not.
    leader = xp.argmax(xp.abs(axes) >= 0.999 * xp.max(xp.abs(axes), axis=1, keepdims=True), axis=1)
    return axes * (live * xp.sign(xp.sum(axes * (xp.arange(axes.shape[1]) == leader[:, None]), axis=1)))[:, None]


def _checked(info: Info, retain: Array | None) -> Info:
    invalid = FALSE if retain is None else ~(retain > 0)
    return dataclasses.replace(info, _code=first_status((invalid, Status.INVALID_INPUT), otherwise=info._code))


@compiled
def _finish(rows: Rows, spectrum: Spectrum, retain: Array | None, info: Info, whiten: bool, is_iterative: bool) -> PCA:
    values, axes, rest, shift, variances = spectrum
    values = xp.where(values > least_variance(axes, variances, rows.origin), values, 0)
    count = count_to_keep(values, rest, stop_gradient(retain))
    live = xp.arange(len(values)) < count
    cost = rest + xp.sum(xp.where(live, 0, values))
    axes = _signed(axes, live)
    # An iterative method knows the cost only as a difference, which may have no digits left.
    cancelled = is_iterative and cost < 1e4 * eps(rows.dtype) * xp.sum(variances)
    # So does the formula for sparse rows, so blocks of them are made dense if that takes no more than a few seconds.
    dense = stop_gradient(rows.densified() if rows.m * rows.n <= 2**28 else rows)
    cost = when(cancelled, lambda: reconstruction_error(dense, Params(axes, shift)), cost)

    values, axes = with_rule(eigenpairs, (values * live, axes), rows)
    shift, variances = with_gradient_of((shift, variances), centred_moments, rows)
    cost = with_gradient_of(cost, lambda inputs: reconstruction_error(*inputs), (rows, Params(axes, shift)))
    info, shares = _checked(info, retain), safe_divide(values, xp.sum(variances))
    mean = shift if rows.origin is None else xp.asarray(rows.origin) + shift
    cost, axes, mean, values, shares = driver.nan_if_invalid(info, (cost, axes, mean, values, shares))
    return PCA(info._ended(cost), None, whiten, axes, mean, values, shares, count)


@compiled
def _trimmed(model: PCA, count: int) -> PCA:
    names = "components", "explained_variance", "explained_ratio"
    return dataclasses.replace(model, **{name: getattr(model, name)[:count] for name in names})
