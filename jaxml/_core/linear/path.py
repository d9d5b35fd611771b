"""Fits of one concrete table at many penalties, which share their work.

Under a bare `vmap` over a penalty, its values can be read. So the path is solved on the host, and each lane picks its
result. That spares the seconds that a mapped solver takes to compile.
"""

import dataclasses
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxml._core.backend import compat, platform
from jaxml._core.backend.control import at_index
from jaxml._core.backend.grams import pairs
from jaxml._core.backend.linalg import eps
from jaxml._core.backend.namespace import is_concrete, is_traced
from jaxml._core.backend.programs import kernel
from jaxml._core.data.sampling import one_in
from jaxml._core.linear.objective import Penalty, pack
from jaxml._core.linear.preconditioners import factorise
from jaxml._core.linear.problem import Problem
from jaxml._core.solve.status import Info, Status, first_status
from jaxml._core.threads import in_threads

T = TypeVar("T")
_MOST_VALUES = 256  # past which compiling is repaid
_ROWS_PER_COLUMN, _MOST_STEPS = 64, 20


class Path(NamedTuple):
    """The distinct `values`, in rising order, of the one weight of a penalty that is mapped."""

    name: str
    values: np.ndarray

    @classmethod
    def of(cls, penalty: Penalty, *others: Any) -> "Path | None":
        """`None` unless that weight is all that is traced, of `penalty` and the `others`."""
        mapped = [name for name in ("l2", "l1") if is_traced(getattr(penalty, name))]
        if len(mapped) != 1 or not platform.current().shares_memory or not is_concrete(penalty.bounds, others):
            return None
        weight = getattr(penalty, mapped[0])
        values = None if weight.ndim else compat.mapped_values(weight)
        if values is None or not 0 < values.size <= _MOST_VALUES or not np.isfinite(values).all():
            return None
        return cls(mapped[0], np.unique(values.astype(weight.dtype)))

    def at(self, penalty: Penalty, value: Any) -> Penalty:
        return penalty._replace(**{self.name: value})  # type: ignore[arg-type]

    def picked(self, penalty: Penalty, results: T) -> T:
        """Each lane's part of `results`, which have an entry for each of `values`."""
        return _picked(results, self.values, getattr(penalty, self.name))


@kernel
def _picked(results: T, values: Array, weight: Array) -> T:
    return at_index(results, jnp.argmax(values == weight))


def suits_together(problem: Problem, path: Path) -> bool:
    """Whether no fit of a logistic path needs a test of its own for separation or for outliers."""
    rows, family = problem.rows, problem.family
    is_logistic = family.margins is not None and not family.is_shift_invariant and problem.classes is not None
    is_plain = problem.penalty.l1 is None and path.values[0] > 0 and not problem.columns.has_outliers.any()
    is_narrow = not rows.is_in_parts and rows.n <= 80 and rows.m * rows.n <= platform.current().lanes // 16
    return is_logistic and is_plain and is_narrow and not problem.classes.only_one  # type: ignore[union-attr]


def together(problem: Problem, path: Path, tol: Array) -> tuple[Any, Info] | None:
    """All the fits, by Newton steps that share each pass. Returns their parameters and outcomes, or `None`
    if a step raised a cost, or they were slow.

    The Hessians come from one sample of the rows, whose products of pairs of columns are made once.
    """
    rows: Any = problem.rows
    (x, y, w), family = (
        rows.take(np.flatnonzero(rows.w)),
        dataclasses.replace(problem.family, is_path=True),
    )
    a, size = pack(x, 1), x.shape[1] + 1
    l2 = np.outer(path.values, np.arange(size) < size - 1)
    stride = max(len(w) // (_ROWS_PER_COLUMN * size), 1)
    few, (i, _, place) = np.asarray(one_in(stride, len(w))), pairs(size)
    columns = np.ascontiguousarray(a[few].T)
    products = np.empty((len(i), len(few)), x.dtype)
    for column, first in enumerate(np.diagonal(place)):
        np.multiply(columns[column], columns[column:], out=products[first : first + size - column])
    tile = max(platform.current().tile // (4 * len(l2)), 64)

    def measured(theta: Any) -> tuple[Any, Any]:
        def of_tile(start: int) -> tuple[Any, Any]:
            own = slice(start, start + tile)
            loss, residual, _ = family.terms(theta @ a[own].T, y[own])
            return loss @ w[own], (residual * w[own]) @ a[own]

        parts = in_threads(of_tile, list(range(0, len(w), tile)), with_numpy=True)
        loss, grad = (np.sum(each, axis=0, dtype=np.float64) for each in zip(*parts, strict=True))
        return loss + np.sum(l2 * theta**2, axis=1) / 2, (grad + l2 * theta).astype(x.dtype)

    theta: Any = np.zeros_like(l2)
    before: Any = np.inf
    for steps in range(_MOST_STEPS):
        costs, grad = measured(theta)
        h = family.curvatures(theta @ columns, y[few]) * (stride * w[few])
        inverse = factorise((products @ h.T).T.take(place, axis=1), l2, problem.fit_intercept)
        white = inverse.rmatvec(grad)
        # The sample's own rows bound the Hessian from below, so the true decrement is at most `stride` times this.
        errors = stride * np.sum(white**2, axis=1) / costs
        if (errors <= tol**2).all():
            codes: Any = np.full(len(l2), first_status(otherwise=Status.CONVERGED))
            return theta, Info(codes, 0 * codes + steps, (costs / rows.weight).astype(x.dtype), None)
        if not (costs <= before * (1 + 64 * eps(x.dtype))).all():
            return None
        theta, before = theta - inverse.matvec(white), costs
    return None
