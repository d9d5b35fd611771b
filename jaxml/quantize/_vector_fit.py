"""The fits of the product and the residual quantizer: k-means, once for each codebook."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxml._core.backend import platform
from jaxml._core.backend.chunks import in_parts
from jaxml._core.backend.control import Scalar
from jaxml._core.backend.linalg import take
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled, kernel
from jaxml._core.evaluation import evaluate
from jaxml._core.info import Info, report, warn
from jaxml._core.inputs import checks, placement, settings
from jaxml._core.inputs.calls import on_any_rows
from jaxml._core.inputs.results import explain
from jaxml._core.inputs.solver_settings import as_budget
from jaxml._core.inputs.text import listed
from jaxml._core.rows.rows import Rows
from jaxml._core.rows.sampling import fold_in
from jaxml._core.solve.driver import nan_if_invalid
from jaxml._core.solve.status import joint_status
from jaxml.kmeans._fit import Job, Solution, solve
from jaxml.kmeans._points import Points
from jaxml.quantize._codes import Coder, mean_error, nearest_level, runs_of_columns
from jaxml.quantize._vector_model import VectorQuantizer

_TOLS = 0.03, 0.03
_SAMPLED_PER_LEVEL, _STREAMED_PER_LEVEL = 64, 1024


@on_any_rows
def product(
    X: Any,
    parts: int,
    *,
    levels: int = 256,
    sample_weight: Any = None,
    key: Any = 0,
    init: Any = None,
    max_steps: Scalar = 2000,
    tol: Scalar | None = None,
    history: bool = False,
    progress: bool | None = None,
) -> VectorQuantizer:
    """Cut the columns into `parts` runs, and find a codebook for each by k-means.

    `info.cost` is the mean squared distance of a row from its decoded one, and `info.steps` the most that a part took.

    Args:
        X: `[m, n]`, an array or a data frame. Of a `jaxml.stream`, a sample of 1,024 rows for each level is fitted.
        parts: the codes of each row. They need not divide n.
        levels: the size of each codebook. Up to 256, a code is one byte.
        sample_weight: `[m]`; from the same `init`, an integer weight equals repeating the row.
        key: a JAX key or an integer seed, for the k-means++ starts.
        init: the `codebooks` to start from, in their place.
        max_steps: the most Lloyd steps for each codebook.
        tol: as in `kmeans.fit`. At the default of 0.03, a further step would lower the error by under 0.1%.
        history: keep the cost after each step in `info.history`.
        progress: draw a bar; by default, on a terminal or in a notebook after 2 seconds.
    """
    options = _Options(levels, sample_weight, key, init, max_steps, tol, history, progress)
    return _fit("product", X, settings.count("parts", parts), options)


@on_any_rows
def residual(
    X: Any,
    stages: int,
    *,
    levels: int = 256,
    sample_weight: Any = None,
    key: Any = 0,
    init: Any = None,
    max_steps: Scalar = 2000,
    tol: Scalar | None = None,
    history: bool = False,
    progress: bool | None = None,
) -> VectorQuantizer:
    """Find a codebook for the rows by k-means, then one for their residuals, and so on for `stages`.

    The other arguments are those of `product`, and `history` is that of the last stage.
    """
    options = _Options(levels, sample_weight, key, init, max_steps, tol, history, progress)
    return _fit("residual", X, settings.count("stages", stages), options)


class _Options(NamedTuple):
    levels: int
    sample_weight: Any
    key: Any
    init: Any
    max_steps: Scalar
    tol: Scalar | None
    history: bool
    progress: bool | None


def _fit(kind: str, X: Any, count: int, options: _Options) -> VectorQuantizer:
    levels, data = settings.count("levels", options.levels), checks.check_rows(X, options.sample_weight)
    if levels > data.m:
        raise ValueError(f"levels is {levels:,}, but X has only {data.m:,} rows. Ask for fewer levels.")
    if kind == "product" and count > data.n:
        raise ValueError(f"parts is {count:,}, but X has only {data.n:,} columns. Ask for fewer parts.")
    shape = count, levels, -(-data.n // count) if kind == "product" else data.n
    size = 4 * int(np.prod(shape, dtype=float)) * data.dtype.itemsize
    platform.require_memory(size, f"Keeping {count:,} codebooks of {levels:,} levels", "Ask for fewer.")
    init = None if options.init is None else settings.parameter("init", options.init, data.dtype, shape)
    budget = as_budget(options.max_steps, options.tol, options.history, data.dtype, _TOLS)
    progress = None if options.progress is None else settings.flag("progress", options.progress)
    sample = max(_SAMPLED_PER_LEVEL * levels, 2**13)
    job = Job(settings.as_seed(options.key), budget, levels, 1, "kmeans++", False, progress=False, sample=sample)
    rows = placement.for_fit(data, job, init)
    codebooks, counts, info = evaluate(_solve, rows, job, init, count, kind == "product", progress)
    report(f"quantize.{kind}", info, budget.tol)
    explain(functools.partial(_warn_if_unused, "part" if kind == "product" else "stage"), counts, info)
    return VectorQuantizer(info, data.names, kind, data.n, codebooks)


def _warn_if_unused(name: str, counts: Array, info: Info) -> None:
    used = np.count_nonzero(np.asarray(counts), axis=1)
    if info.converged and (short := np.flatnonzero(used < counts.shape[1])).size:
        found = f"In {name} {listed(short)}, X has fewer distinct rows than the {counts.shape[1]:,} levels"
        warn(f"{found}: as few as {used.min():,}. They are encoded exactly, and fewer levels would do.", UserWarning)


def _solve(
    given: Rows, job: Job, init: Array | None, count: int, is_product: bool, progress: bool | None
) -> tuple[Array, Array, Info]:
    is_sampled = given.is_in_parts and given.shards is None
    rows = _sample(given, _STREAMED_PER_LEVEL * job.k, job.key) if is_sampled else given

    def clustered(x: Array, place: Array) -> tuple[Rows, Solution]:
        own = dataclasses.replace(rows, columns=(x, rows.w), is_clean=True)
        starts = None if init is None else _at(init, place)
        return own, solve(own, dataclasses.replace(job, key=_key_of(job.key, place)), starts)

    def of_part(_: None, place: Array) -> tuple[None, Solution]:
        return None, clustered(_part(rows, place, count), place)[1]

    def of_stage(left: Array, place: Array) -> tuple[Array, Solution]:
        own, found = clustered(left, place)
        return _left(own, found.centroids), found

    first = None if is_product else _part(rows, np.int32(0), 1)
    found = in_parts(of_part if is_product else of_stage, first, count, progress)
    return _finish(given if is_sampled else None, found, rows.n, is_product)


_sample = compiled(lambda rows, count, key: rows.sample(count, key=key))
_key_of = compiled(lambda key, place: fold_in(key, place))
_at = compiled(lambda codebooks, place: codebooks[place])


@compiled
def _part(rows: Rows, place: Array, parts: int) -> Array:
    columns, is_real = (take(xp.asarray(a), place) for a in runs_of_columns(rows.n, parts))
    return rows.map(lambda x, w: x if parts == 1 else xp.take(x, columns, axis=1) * is_real, blas=True)


@compiled
def _left(rows: Rows, codebook: Array) -> Array:
    return rows.map(_residuals, codebook, **Points(rows, False).sizes(len(codebook)))


@kernel
def _residuals(codebook: Array, x: Array, w: Array) -> Array:
    return x - take(codebook, nearest_level(codebook, x))


@compiled
def _finish(unseen: Rows | None, found: Solution, n: int, is_product: bool) -> tuple[Array, Array, Info]:
    """The fit has seen only a sample of any `unseen` rows, so their cost is measured."""
    each, codebooks = found.info, found.centroids

    def joined(costs: Array) -> Array:
        return xp.sum(costs, axis=0) if is_product else costs[-1]

    history = None if each.history is None else joined(each.history)
    info = Info(joint_status(each._code), xp.max(each.steps), joined(each.cost), history)
    cost = info.cost if unseen is None else mean_error(unseen, Coder(codebooks, n, is_product))
    codebooks, cost = nan_if_invalid(info, (codebooks, cost))
    return codebooks, found.counts, info._ended(cost)
