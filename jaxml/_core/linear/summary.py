"""The table of a linear model's coefficients, with their errors and intervals."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import scipy
from jax import Array

from jaxml._core import platform
from jaxml._core.data import arrays, inputs, settings, sparse_formats
from jaxml._core.data.frames import names_or_numbers
from jaxml._core.data.sharded import Sharded
from jaxml._core.data.shards import local
from jaxml._core.data.stream import Reader
from jaxml._core.data.text import listed
from jaxml._core.data.validation import SPARSE, features
from jaxml._core.data.vectors import as_weights, check_vector
from jaxml._core.linear.errors import Block, spread
from jaxml._core.linear.objective import Penalty
from jaxml._core.math.linalg import eps
from jaxml._core.saved import saved_as
from jaxml._core.tracing import is_traced, pytree, static

_MOST_COLUMNS = 10_000


@saved_as("linear.Recipe")
@pytree
class Recipe:
    """The settings of a fit that its summary depends on. `class_weight` has a factor for each class."""

    l2: Array
    l1: Array | None
    class_weight: tuple[Array, ...] | None
    balanced: bool = static()
    fit_intercept: bool = static()

    @classmethod
    def of(cls, penalty: Penalty, fit_intercept: bool, class_weight: Any = None, classes: Any = ()) -> "Recipe":
        factors, balanced = None, isinstance(class_weight, str)
        if class_weight is not None and not balanced:
            factors = tuple(
                settings.number("class_weight", class_weight.get(label, 1), penalty.l2.dtype)
                for label in classes.tolist()
            )
        return cls(*jax.device_put((*penalty, factors)), balanced, bool(fit_intercept))  # type: ignore[call-arg]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Summary:
    """A row for each coefficient, the intercept first. It prints as a table.

    Attributes:
        names: `"intercept"`, then the feature names, or `x0`, `x1`, ...
        estimate, std_error: the error is infinite for a coefficient that the data does not determine.
        p_value: two-sided, for a true value of 0.
        lower, upper: the ends of the interval at `level`.
        notes: how the errors were found, and any reason to doubt them.
    """

    names: tuple[Any, ...]
    estimate: np.ndarray
    std_error: np.ndarray
    p_value: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    level: float
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        ends = [f"{50 * (1 + side * self.level):g}%" for side in (-1, 1)]
        lines = [["", "estimate", "std error", "p value", *ends]]
        for name, *values in zip(
            self.names, self.estimate, self.std_error, self.p_value, self.lower, self.upper, strict=True
        ):
            cells = (
                format(value, form) for value, form in zip(values, [".5g", ".4g", ".2g", ".5g", ".5g"], strict=True)
            )
            lines.append([str(name) if str(name).isprintable() else ascii(name), *cells])
        first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
        table = ("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in lines)
        return "\n".join([*table, "", *self.notes])


def summarise(model: Any, X: Any, y: Any, sample_weight: Any, level: Any, robust: bool | None) -> Summary:
    """For a `Logistic` or a `LinearRegression`."""
    if is_traced(model, X, y, sample_weight, level):
        raise TypeError("summary works on the host, in float64. Call it outside jit, vmap and grad.")
    if model.batch_shape:
        raise TypeError("summary is of one model, and this is a batch. Pick one, as in model[0].summary(X, y).")
    recipe, is_logistic = model._recipe, hasattr(model, "classes")
    if recipe.l1 is not None and recipe.l1 > 0:
        raise ValueError("Under l1 there are no standard errors. Use selection.bootstrap, or fit again without l1.")
    if not 0 < (level := float(settings.number("level", level, np.float64, high=1))) < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95, not {level:g}.")
    weighs_classes = recipe.balanced or recipe.class_weight is not None
    robust = weighs_classes if robust is None else settings.flag("robust", robust)
    if not np.isfinite(model.info.cost):
        raise ValueError(f"The model has no summary. {model.info.message}")

    blocks, ones, l2 = _blocks(model, X, y, sample_weight), int(recipe.fit_intercept), float(recipe.l2)
    estimate = np.append(np.float64(model.intercept), np.asarray(model.coef, np.float64))[1 - ones :]
    found = spread(blocks, estimate, ones, l2, is_logistic, robust, eps(model.coef.dtype))
    names = ("intercept",) * ones + names_or_numbers(model.feature_names, len(model.coef))

    rows, freedom = f"{found.m:,.10g} rows", found.m - found.parameters
    variances, distribution = found.variances, scipy.stats.norm
    if robust:
        notes = [f"Sandwich (HC0) errors from {rows}{', after class_weight' * weighs_classes}; normal intervals."]
    elif is_logistic:
        notes = [f"Errors from the curvature of the likelihood of {rows}; normal intervals."]
    else:
        variances, distribution = variances * found.squares / max(freedom, 1e-9), scipy.stats.t(max(freedom, 1e-9))
        notes = [f"Errors for constant noise in {rows}; t intervals with {freedom:,.6g} degrees of freedom."]
    if not is_logistic and freedom < 1e-6:
        raise ValueError(
            f"{rows}, by their weights, leave nothing to estimate the noise from, after {found.parameters:.3g} "
            "coefficients. A weight counts repeats of a row, so scale weights to add up to the number of rows."
        )
    if l2 > 0 and robust:
        notes.append(
            f"l2={l2:g} is a Bayesian prior. These intervals leave out its pull toward 0; fit with l2=0 for none."
        )
    elif l2 > 0:
        notes.append(
            f"l2={l2:g} makes these Bayesian intervals, under a Gaussian prior. Fit with l2=0 for classical ones."
        )
    if found.loose.any():
        loose = listed([name for name, is_loose in zip(names, found.loose, strict=True) if is_loose])
        notes.append(f"Collinear, so not determined: {loose}. Drop a column, as features.encode(drop_first=True) does.")
    if not model.info.converged:
        notes.append(f"Do not trust these errors. {model.info.message}")
    elif not found.at_optimum:
        notes.append("Do not trust these errors: the model is not the optimum of these rows. Pass those of the fit.")

    error = np.where(found.loose, np.inf, np.sqrt(variances))
    with np.errstate(divide="ignore"):
        p_value = 2 * distribution.sf(np.abs(estimate) / np.where(estimate == 0, 1, error))
    reach = error * distribution.isf((1 - level) / 2)
    return Summary(names, estimate, error, p_value, estimate - reach, estimate + reach, level, tuple(notes))


def _blocks(model: Any, X: Any, y: Any, sample_weight: Any) -> Callable[[], Iterator[Block]]:
    """Check the data as a fit does, and give a way to go over its own digits, a block at a time."""
    if isinstance(X, Sharded):
        raise TypeError("summary works on the host, so X must be an array, a frame, a sparse matrix or a stream.")
    X, names = inputs.as_matrix(local(X) if isinstance(X, jax.Array) else X, model.feature_names, SPARSE)
    (m, n), recipe = X.shape, model._recipe
    inputs.check_columns(n, len(model.coef))
    if n > _MOST_COLUMNS:
        raise ValueError(f"summary takes up to {_MOST_COLUMNS:,} columns, not {n:,}. Use selection.bootstrap.")
    platform.require_memory(128 * n * n, f"A summary of {n:,} columns", "Use selection.bootstrap.")
    w, c, tags = as_weights(sample_weight, m, np.dtype(np.float64)), np.ones(m), SPARSE._replace(warns=False)
    if hasattr(model, "classes"):
        data, _ = inputs.check_labelled(inputs.Named(X, names), y, sample_weight, None, model.classes, tags=tags)
        (y,) = data.labels
        if recipe.balanced:
            c = w.sum() / 2 / np.bincount(y, w, 2)[y].clip(1e-300)
        elif recipe.class_weight is not None:
            c = np.array(recipe.class_weight, np.float64)[y]
    else:
        data = inputs.check_values(inputs.Named(X, names), y, sample_weight, tags=tags)
        y = np.asarray(check_vector("y", y, m, "X", None, numbers=True))
    features(X, names, data.w, tags=tags)
    X = sparse_formats.as_csr(X) if arrays.is_sparse(X) else X if isinstance(X, Reader) else np.asarray(X)
    size = max(2**18 // n, 4 * n)

    def blocks() -> Iterator[Block]:
        for start in range(0, m, size):
            part = slice(start, min(start + size, m))
            x: Any = X.read(part.start, part.stop) if isinstance(X, Reader) else X[part]
            x, live = x.toarray() if arrays.is_sparse(x) else x, w[part] * c[part] > 0
            block = Block(*(np.asarray(a[live], np.float64) for a in (x, y[part], w[part], c[part])))
            if not np.isfinite(block.x).all():  # a stream is checked as it is read
                raise ValueError(f"X holds NaN or infinity in rows {part.start:,} to {part.stop:,}.")
            yield block

    return blocks
