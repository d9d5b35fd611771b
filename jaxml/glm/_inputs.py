"""The checks of a family's rows."""

import dataclasses
from typing import Any

from jax import Array

from jaxml._core.backend.namespace import xp
from jaxml._core.inputs import checks
from jaxml._core.inputs.validation import InputTags
from jaxml._core.linear import family as solver
from jaxml.glm._families import Named, Own, as_family


def checked(
    X: Any, y: Any, family: Any, offset: Any, sample_weight: Any, tags: InputTags
) -> tuple[checks.Checked, Named | Own, solver.Family]:
    """The rows, whose labels take in the offset, the family, and its loss of those labels."""
    data = checks.check_values(X, y, sample_weight, tags=tags)
    family, (y,) = as_family(family, data.dtype), data.labels
    outside, allowed = family.outside(checks.beside(data, y, family))
    data = checks.require(
        data, outside, lambda row: f"y holds {y[row]:g} in row {row}, and the {family} family takes {allowed}."
    )
    offset, unusable = (None, None) if offset is None else checks.check_numbers("offset", offset, data)
    loss = family.solver
    labels = checks.of_vectors(_labels, data, y, outside, offset, loss.is_of_residuals)
    loss = dataclasses.replace(loss, has_offset=labels.ndim == 2)
    return data._replace(labels=(labels,), flagged=(*data.flagged, unusable)), family, loss


def _labels(y: Array, outside: Array, offset: Array | None, is_of_residuals: bool) -> Array:
    y = xp.where(outside, 1, y)  # at weight 0
    if offset is None:
        return y
    return y - offset if is_of_residuals else xp.stack([y, offset], axis=1)
