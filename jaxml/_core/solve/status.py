"""How a fit ended, and the warnings that say so."""

import contextvars
import enum
import os
import sys
import warnings
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxml._core.backend.control import pytree
from jaxml._core.backend.namespace import is_traced, xp
from jaxml._core.saved import saved_as

_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep


# Whether this fit is a trial of `selection`, which gives one warning for all of them.
IS_TRIAL = contextvars.ContextVar("is_trial", default=False)


# The class that `warn` gives in place of `ConvergenceWarning`. `jaxml.sklearn` has one that is scikit-learn's too.
CONVERGENCE: contextvars.ContextVar[type[Warning] | None] = contextvars.ContextVar("convergence", default=None)


class ConvergenceWarning(UserWarning):
    """A fit ended without reaching a proper optimum."""


class PrecisionWarning(UserWarning):
    """The fit's float type cannot hold the variation of a column."""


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


def succeeded(codes: Any) -> Any:
    return (codes == Status.CONVERGED.value) | (codes == Status.SAMPLED.value)


@saved_as("Info")
@pytree
class Info:
    """The outcome of a fit.

    Attributes:
        converged: whether the model's test of optimality met `tol` or, for a sampler, its check of mixing passed.
        steps: the steps taken; 0 for a closed form.
        cost: the model's `cost` at its `params` and the fit's settings.
        history: the cost after each step, `max_steps` long, if the fit was given `history=True`; else `None`.
    """

    _code: Array
    steps: Array
    cost: Array
    history: Array | None

    @property
    def converged(self) -> Any:
        return succeeded(self._plain_code)

    @property
    def status(self) -> Any:
        """A `Status`; for a traced or batched fit, an integer array that compares equal to its members."""
        code = self._plain_code
        return code if is_traced(code) or code.ndim else Status(int(code))

    @property
    def message(self) -> str:
        """The status in words; for a batch, one line for each status that occurs, with its count."""
        if is_traced(self._code):
            return "The fit is traced, so its status is not known yet."
        if self._code.ndim == 0:
            return self.status.message
        codes, counts = np.unique(self._plain_code, return_counts=True)
        pairs = zip(codes, counts, strict=True)
        return "\n".join(f"{count} of {self._code.size}: {Status(code).message}" for code, count in pairs)

    @property
    def _plain_code(self) -> Any:
        return self._code if is_traced(self._code) else np.asarray(jax.device_get(self._code))

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self._code) or not hasattr(self._code, "dtype"):
            return f"Info(batch_shape={np.shape(self._code)})"
        return f"Info(status={self.status.name}, steps={int(self.steps)}, cost={float(self.cost):.6g})"

    def _ended(self, cost: Array, code: Array | None = None) -> "Info":
        """This outcome with the cost of the final parameters, which also closes the history."""
        history = self.history
        if history is not None:
            history = xp.where(xp.arange(1, history.shape[0] + 1) >= self.steps, cost, history)
        return Info(self._code if code is None else code, self.steps, cost, history)


def closed_form(cost: Array, history: int | None, valid: Any = True) -> Info:
    """The outcome of a fit that takes no steps."""
    status = first_status((~(xp.isfinite(cost) & valid), Status.INVALID_INPUT), otherwise=Status.CONVERGED)
    return Info(status, xp.asarray(0, np.int32), cost, None if history is None else xp.full(history, cost))


def first_status(*cases: tuple[Array, Status], otherwise: Array | Status = Status.MAX_STEPS) -> Array:
    """The status of the first case whose condition holds."""
    if xp.on_host:
        return np.int32(next((status for condition, status in cases if condition), otherwise))  # type: ignore[arg-type, return-value]
    code = xp.asarray(otherwise.value if isinstance(otherwise, Status) else otherwise, xp.int32)
    for condition, status in reversed(cases):
        code = xp.where(condition, status.value, code)
    return code


def warn(message: str, category: type[Warning]) -> None:
    """Warn, pointing at the line that called into the package."""
    if IS_TRIAL.get():
        return
    level, frame = 1, sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    category = (category is ConvergenceWarning and CONVERGENCE.get()) or category
    warnings.warn(message, category, stacklevel=level)


def joint_status(each: Array) -> Array:
    """The code of several problems that are solved together: unfinished while any is, and then that of a failure."""
    return first_status((xp.any(each == Status.MAX_STEPS.value), Status.MAX_STEPS), otherwise=xp.max(each))
