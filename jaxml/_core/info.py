"""The outcome of a fit as users read it, and the warnings that tell of it."""

import contextvars
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxml._core.backend.control import pytree
from jaxml._core.backend.namespace import is_traced, xp
from jaxml._core.saved import saved_as
from jaxml._core.solve.status import Status, first_status, succeeded

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


# Whether this fit is a trial of `selection`, which gives one warning for all of them.
IS_TRIAL = contextvars.ContextVar("is_trial", default=False)


# The class that `warn` gives in place of `ConvergenceWarning`. `jaxml.sklearn` has one that is scikit-learn's too.
CONVERGENCE: contextvars.ContextVar[type[Warning] | None] = contextvars.ContextVar("convergence", default=None)


class ConvergenceWarning(UserWarning):
    """A fit ended without reaching a proper optimum."""


class PrecisionWarning(UserWarning):
    """The fit's float type cannot hold the variation of a column."""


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
        steps, cost = jax.device_get((self.steps, self.cost))
        return f"Info(status={self.status.name}, steps={int(steps)}, cost={float(cost):.6g})"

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


def warn(message: str, category: type[Warning]) -> None:
    """Warn, pointing at the line that called into the package."""
    if IS_TRIAL.get():
        return
    level, frame = 1, sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    category = (category is ConvergenceWarning and CONVERGENCE.get()) or category
    warnings.warn(message, category, stacklevel=level)


def report(name: str, info: Info, tol: Any, detail: Callable[[Status], str] = lambda status: "") -> None:
    """Warn if a concrete fit did not converge, unless `tol=0` asked for a fixed number of steps. `detail` gives what
    the model can add to the message."""
    if is_traced(info._code, tol) or info.converged:
        return
    if float(tol) > 0 or info.status in (Status.DIVERGED, Status.INVALID_INPUT):
        message = f"{name} did not converge in {int(info.steps)} steps. {info.message}"
        warn(message + detail(info.status), ConvergenceWarning)
