"""The bootstrap."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxml._core.backend import platform
from jaxml._core.backend.control import vmap
from jaxml._core.backend.linalg import segment_sum
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled
from jaxml._core.info import warn
from jaxml._core.inputs import settings
from jaxml._core.inputs.calls import on_whole_rows
from jaxml._core.inputs.labels import as_vector
from jaxml._core.inputs.results import as_numpy
from jaxml._core.inputs.text import listed
from jaxml._core.rows import sampling
from jaxml._core.solve.status import Status
from jaxml.features import Encoder
from jaxml.selection._folds import concrete_key
from jaxml.selection._inputs import last_of
from jaxml.selection._job import Job, chunks, joined, report
from jaxml.selection._matching import matched_fit


@on_whole_rows
def bootstrap(
    fit: Callable[..., Any],
    X: Any,
    y: Any = None,
    *,
    resamples: int = 1000,
    sample_weight: Any = None,
    key: Any = 0,
    **keywords: Any,
) -> Any:
    """Fit many times, each on m rows drawn with replacement, and give the fits as one batched model.

    Clusters and components are in the order, and have the signs, of the fit of all the rows.

    Args:
        fit: a model's `fit`, a chain, or any function like them that takes `sample_weight`.
        resamples: how many fits.
        sample_weight: `[m]`; rows are drawn as if each were repeated by its weight. A binomial share is one row, which
            keeps its trials.
        key: a JAX key or an integer seed, for the draws.
        keywords: passed on to `fit`.

    >>> from jaxml import gaussian
    >>> models = bootstrap(gaussian.fit, np.arange(100.0)[:, None], resamples=200)
    >>> low, high = np.quantile(models.mean[:, 0], [0.025, 0.975])
    >>> models.mean.shape, bool(42 < low < 49.5 < high < 57)
    ((200, 1), True)
    """
    resamples, key = settings.count("resamples", resamples), settings.as_seed(key)
    settings.require_concrete("sample_weight decides which rows are drawn, so it cannot be traced.", sample_weight)
    job = Job(fit, X, y, sample_weight, keywords)
    total = float(job.w.sum(dtype=np.float64))
    if total < 2:
        raise ValueError(
            f"sample_weight adds up to {total:g}, which is how many rows are drawn. Scale it to add up to their number."
        )
    like = job.first_fit({})
    size = 3 * resamples * sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(like))
    platform.require_memory(size, f"Keeping {resamples:,} models", "Use fewer resamples.")
    last = last_of(like)
    is_known = last._ROLE == "glm" and as_numpy(y := as_vector("y", y)) is not None
    are_trials = is_known and last._has_trials(np.asarray(y[job.w > 0], np.float64))
    repeats = (job.w > 0).astype(job.dtype) if are_trials else job.w
    total = float(repeats.sum(dtype=np.float64))
    host = None if sample_weight is None else np.random.default_rng(concrete_key(key))

    fit_with = matched_fit(job, like)

    def fit_on(places: np.ndarray) -> Any:
        if host is None:
            counts: Any = _counts(key, places, job.m, job.dtype)
        else:
            draws = host.multinomial(round(total), repeats / np.float64(total), len(places))
            counts = (draws * (total / round(total)) * (job.w if are_trials else 1)).astype(job.dtype)
        models = jax.vmap(lambda w: fit_with(w)[0])(counts)
        if np.any(as_numpy(models.info._code) == Status.INVALID_INPUT):
            job(sample_weight, {})  # which names the cause
        return models

    models = joined([fit_on(places) for places in chunks(resamples, job.most_at_once(like))], resamples)
    report("bootstrap", models.info._code, job.keyword("tol"))
    for step in getattr(models, "steps", ()):
        if isinstance(step, Encoder) and as_numpy(step) is not None and (absent := step._absent_in_some()):
            warn(
                f"Some resamples have no row with {listed(absent)}, so their coefficients of that column mean "
                "something else, and intervals from them are too wide. Merge rare levels.",
                UserWarning,
            )
    return models


@compiled
def _counts(key: Array, places: Array, m: int, dtype: np.dtype) -> Array:
    """How often each row is drawn. A resample depends on its place alone, and not on the chunks."""

    def draw(seed: Array) -> Array:
        return segment_sum(xp.ones(m, dtype), (sampling.random_bits(seed, (m,)) % m).astype(np.int32), m)

    return vmap(draw)(sampling.fold_in(key, places))
