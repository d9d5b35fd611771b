"""The ways in which a fit can end."""

import enum
from typing import Any

from jax import Array

from jaxml._core.backend.control import first_true
from jaxml._core.backend.namespace import xp


class Status(enum.IntEnum):
    """Why a fit stopped. `message` puts it in words."""

    CONVERGED = 0
    MAX_STEPS = 1
    STALLED = 2
    SEPARABLE = 3
    ONE_CLASS = 4
    DIVERGED = 5
    INVALID_INPUT = 6
    UNBOUNDED = 7
    NOT_CONVEX = 8
    SAMPLED = 9
    NOT_MIXED = 10

    @property
    def message(self) -> str:
        return _MESSAGES[self]


_MESSAGES = {
    Status.CONVERGED: "The fit converged.",
    Status.MAX_STEPS: "The fit reached max_steps before it met tol. Raise max_steps, or loosen tol.",
    Status.STALLED: (
        "The fit stalled before it met tol: rounding hides any further progress. "
        "Look for extreme values in X, such as 9999999 for a missing one. Else loosen tol, raise l2 or lower C, "
        "or use float64 (jax_enable_x64)."
    ),
    Status.SEPARABLE: (
        "The classes are separable, wholly or in part, so the likelihood has no maximum and the coefficients "
        "would grow without bound. Set l2 above 0."
    ),
    Status.ONE_CLASS: "Only one class has any weight, so there is nothing to tell apart.",
    Status.DIVERGED: (
        "The cost stopped being finite, and the fit kept its last finite point. Lower the learning rate."
    ),
    Status.UNBOUNDED: (
        "The cost has no minimum: it keeps falling as some coefficients grow without bound, as it does for a level "
        "whose counts are all 0. Merge or drop that level, or set l2 above 0."
    ),
    Status.NOT_CONVEX: (
        "The loss is not convex at some rows' scores, so this may not be its minimum. Use a convex loss, or compare "
        "fits from several values of init."
    ),
    Status.SAMPLED: (
        "The sampler drew all its samples, and their two halves agree on predictions (split R-hat of at most 1.1). "
        "That is evidence that the chain has mixed, not proof: no optimum is sought, and one chain can miss a mode."
    ),
    Status.NOT_MIXED: (
        "The two halves of the samples disagree on predictions (split R-hat above 1.1), so the chain has not mixed, "
        "and its means and intervals are rough. Raise samples, or lower the rank."
    ),
    Status.INVALID_INPUT: (
        "The result is NaN, since a sum overflowed or a traced input is invalid: "
        "NaN or infinity in a row that has weight, a label "
        "outside classes or a family's range, a negative weight, no weight at all, or a setting out of range. "
        "Run the same fit outside jit and vmap to have the cause named."
    ),
}


def succeeded(codes: Array) -> Any:
    return (codes == Status.CONVERGED.value) | (codes == Status.SAMPLED.value)


def first_status(*cases: tuple[Array, Status], otherwise: Array | Status = Status.MAX_STEPS) -> Array:
    """The status of the first case whose condition holds."""
    codes = [(condition, status.value) for condition, status in cases]
    return first_true(codes, otherwise.value if isinstance(otherwise, Status) else otherwise)


def joint_status(each: Array) -> Array:
    """The code of several problems that are solved together: unfinished while any is, and then that of a failure."""
    return first_status((xp.any(each == Status.MAX_STEPS.value), Status.MAX_STEPS), otherwise=xp.max(each))
