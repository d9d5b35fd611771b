"""The warning for a difference of two nearly equal columns, such as timestamps, that a solver could not resolve.

Least squares and exact Newton whiten the columns, and so keep such a difference. The other solvers work from products
of columns, in which it is lost to rounding.
"""

import numpy as np

from jaxml._core.backend.namespace import in_numpy
from jaxml._core.info import PrecisionWarning, warn
from jaxml._core.inputs import placement
from jaxml._core.inputs.checks import Checked
from jaxml._core.inputs.frames import names_or_numbers
from jaxml._core.linear.family import Family
from jaxml._core.linear.objective import Linear, Penalty, by_class

_FEW_ROWS, _MANY_ROWS = 16, 512  # on which pairs are found, and then tested
_NEARLY_EQUAL = 1e-3  # the distance between two columns of length 1
_MOST_PAIRS = 16


def warn_of_a_lost_difference(data: Checked, family: Family, penalty: Penalty, params: Linear, centred: bool) -> None:
    """Of a concrete fit that claims to have converged."""
    few = placement.some_rows(data, _FEW_ROWS) if data.dtype == np.float32 else None
    if few is None or not len(pairs := _nearly_parallel(few[1], centred)):
        return
    (places, x), (coef, intercept) = placement.some_rows(data, _MANY_ROWS) or few, in_numpy(by_class, params)
    z, w = np.float32(coef @ x.T + intercept[:, None]), data.w[places] * (data.w.sum() / data.w[places].sum())
    loss, residual, curvature = in_numpy(lambda family: family.terms(z, data.labels[0][places]), family)
    # The pinball loss has no curvature, so that of a parabola of about its size stands in.
    curvature = np.where(curvature.any(), curvature, np.mean(residual**2) ** 0.5 / np.mean(abs(loss) + 1e-30) / 2)
    x = x - centred * np.average(x, 0, w)
    l2, l1 = (np.broadcast_to(0 if a is None else np.asarray(a), data.n) for a in penalty[:2])
    for i, j in pairs[:_MOST_PAIRS]:
        # Newton's step along the difference `d` would lower the cost by `decrease`. Only the part of the slope counts
        # that exceeds `l1` and five standard errors of the sample.
        ratio = x[:, i] @ x[:, j] / (x[:, i] @ x[:, i])
        d, move = x[:, j] - ratio * x[:, i], np.array([-ratio, 1])
        slope = residual @ (w * d) + coef[:, [i, j]] @ (l2[[i, j]] * move)
        noise = 5 * np.sqrt(residual**2 @ (w * d) ** 2)
        excess = np.maximum(abs(slope) - l1[[i, j]] @ abs(move) - noise, 0)
        decrease = excess**2 / (2 * (curvature @ (w * d * d) + l2[[i, j]] @ move**2) + 1e-300)
        if decrease.max() > 0.01 * abs(np.sum(w * loss)) and not _is_bounded(penalty, i, j):
            names = names_or_numbers(data.names, data.n)
            return warn(
                f"X columns {names[i]!r} and {names[j]!r} are so nearly equal that float32 loses their difference, "
                "which bears on y. So this fit is not the optimum. Replace one by that difference, or use float64.",
                PrecisionWarning,
            )
    return None


def _is_bounded(penalty: Penalty, *columns: int) -> bool:
    """A bound may rightly hold the coefficients back."""
    bounds = map(np.asarray, penalty.bounds or ())
    return any(np.isfinite(bound[list(columns)] if bound.ndim else bound).any() for bound in bounds)


def _nearly_parallel(x: np.ndarray, centred: bool) -> np.ndarray:
    """Pairs of columns that are nearly multiples of each other, but not exactly. Such columns are neighbours in the
    order of their products with any vector."""
    x = x - centred * x.mean(axis=0)
    lengths = np.linalg.norm(x, axis=0)
    used = np.flatnonzero(lengths)
    units = x[:, used] / lengths[used]
    keys = np.cos(np.arange(len(x))) @ units
    order = np.argsort(abs(keys))
    distances = np.linalg.norm(np.diff((units * np.sign(keys))[:, order], axis=1), axis=0)
    near = np.flatnonzero((distances > 1e-12) & (distances < _NEARLY_EQUAL))
    return np.sort(np.column_stack([used[order[near]], used[order[near + 1]]]), axis=1)
