"""A detector's mixture: the rows on which a component has collapsed are left out, and it is fitted again."""

from typing import Any

import numpy as np
from jax import Array

from jaxml._core.backend.control import (
    Scalar,
    at_index,
    in_stages,
    placeholder,
    stop_gradient,
    when,
)
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled
from jaxml._core.evaluation import evaluate
from jaxml._core.info import warn
from jaxml._core.inputs import checks, placement, settings
from jaxml._core.inputs.results import explain
from jaxml._core.inputs.solver_settings import as_budget
from jaxml._core.rows.rows import Rows
from jaxml.mixture._em import EM
from jaxml.mixture._fit import PASSES, TOLS, Job, finish, from_each_start, reported, require_memory
from jaxml.mixture._model import Mixture
from jaxml.mixture._objective import FORMS, Components
from jaxml.mixture._strays import stray_rows

_ROUNDS = 16  # of leaving out stray rows


def fit_without_strays(
    data: checks.Checked,
    k: int,
    covariance: str,
    key: Array,
    max_steps: Scalar,
    tol: Scalar | None,
    progress: bool | None,
) -> Mixture:
    form, budget = settings.choice("covariance", covariance, FORMS), as_budget(max_steps, tol, False, data.dtype, TOLS)
    require_memory(data, k, form)
    job = Job(key, budget, None, k, 1, form, progress)
    rows = placement.for_fit(data, job, propagates_nan=True)
    model, has_strays = evaluate(_solve_without_strays, rows, job)
    explain(_warn_if_strays_are_left, has_strays)
    return reported("anomaly.fit", model, rows, data, budget)


def _solve_without_strays(rows: Rows, job: Job) -> tuple[Mixture, Array]:
    """The model, and whether it still has a stray component after the last round."""
    rows = rows.for_many_passes(job.k * rows.n, PASSES)
    fixed = stop_gradient(rows)

    def fit_again(is_kept: Array) -> tuple[Any, ...]:
        kept = _only(fixed, is_kept)
        ends = stop_gradient(from_each_start(kept, job, None))
        return is_kept, *_after_round(kept, ends[1].mixture, ends[0].least), ends

    def next_round(number: Array, last: tuple[Any, ...]) -> tuple[Any, ...]:
        return when(last[2], lambda: fit_again(last[1]), last)

    everything = _has_weight(fixed)
    first: tuple[Any, ...] = everything, everything, np.True_, placeholder(lambda: from_each_start(fixed, job, None))
    is_kept, _, has_strays, (floor, *ends) = in_stages(_ROUNDS, next_round, first)
    return finish(EM(_only(rows, is_kept), floor, job.form), *ends, False), has_strays


@compiled
def _has_weight(rows: Rows) -> Array:
    return rows.w > 0


def _only(rows: Rows, is_kept: Array) -> Rows:
    return rows.weighted(rows.w * is_kept)


@compiled
def _after_round(rows: Rows, mixtures: Components, least: Array) -> tuple[Array, Array]:
    """The rows to fit next, and whether they are fewer."""
    is_stray, counts = stray_rows(rows, at_index(mixtures, 0), least)
    return (rows.w > 0) & ~is_stray, xp.any(counts > 0)


def _warn_if_strays_are_left(has_strays: Array) -> None:
    if has_strays:
        warn(
            f"anomaly.fit: after {_ROUNDS} rounds of leaving out outliers, a component still collapses onto a few "
            "rows, which then look normal. Lower components, or use robust=True.",
            UserWarning,
        )
