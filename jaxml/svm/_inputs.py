"""Checks of the rows of a support vector machine, and their placement for an exact kernel."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxml._core.backend import platform
from jaxml._core.backend.namespace import is_traced
from jaxml._core.inputs import checks, meshes, placement, settings
from jaxml._core.inputs.labels import Labels
from jaxml._core.inputs.validation import IN_MEMORY
from jaxml._core.rows.rows import Rows
from jaxml._core.rows.shards import local
from jaxml.svm._kernels import Kernel, tags_of


def check_labelled(
    X: Any, y: Any, sample_weight: Any, class_weight: Any, classes: Any, kernel: Any, is_batch: bool = False
) -> tuple[checks.Checked, Labels]:
    if not tags_of(kernel).parts:
        meshes.require_whole("X", "a kernel")
        X = local(X) if isinstance(X, jax.Array) else X
    tags = tags_of(kernel).of_batch if is_batch else tags_of(kernel)
    return checks.check_labelled(X, y, sample_weight, class_weight, classes, tags=tags, assumed=2)


def as_landmarks(landmarks: Any, data: checks.Checked) -> tuple[int, Array | None]:
    """Their number, and the points if they are given."""
    points = None
    try:
        if np.ndim(landmarks):
            points, _ = checks.like_the_fit(landmarks, data.n, data.names, IN_MEMORY)
            points = settings.parameter("landmarks", points, data.dtype, ("L", data.n))
    except ValueError as error:
        raise ValueError(f"landmarks must be a count, or finite points with the {data.n:,} columns of X.") from error
    count = min(settings.count("landmarks", landmarks), data.m) if points is None else len(points)
    platform.require_memory(8 * count**2 * data.dtype.itemsize, f"A model of {count:,} landmarks", "Use fewer.")
    return count, points


def for_exact_kernel(data: checks.Checked, classes: int, kernel: Kernel, *others: Any) -> tuple[Rows, int]:
    """The rows, whose padding has the label `classes`, and how many the largest pair of classes has room for."""
    (y,), m = data.labels, data.m
    size = m if is_traced(y) or classes == 2 else int(np.sort(np.bincount(y, minlength=2))[-2:].sum())
    is_large = platform.repays_compiling(16 * max(size**2, 256 * m * (classes - 1))) or not kernel.is_gaussian
    # The kernel is computed for the true rows alone, so a coarse ladder costs little.
    rows = placement.for_fit(data, kernel, others, on_device=is_large, propagates_nan=True, round_up=_round_up)
    if rows.m == m:
        return rows, size
    labels = jax.device_put(np.pad(y, (0, rows.m - m), constant_values=classes))
    return rows.with_vectors(labels, rows.w), _round_up(size)


def _round_up(count: int) -> int:
    """To a power of 2. A pair of classes that is solved whole has the square of this, so it gets half a step too."""
    size = max(platform.power_of_two(2 * count - 1), 64)
    return 3 * size // 4 if count <= 3 * size // 4 <= 1024 else size
