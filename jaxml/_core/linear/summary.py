"""The table of a linear model's coefficients, with their errors and intervals."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy
from jax import Array

from jaxml._core.backend import platform
from jaxml._core.backend.control import pytree, static
from jaxml._core.backend.linalg import eps
from jaxml._core.info import warn
from jaxml._core.inputs import arrays, checks, settings, sparse_formats
from jaxml._core.inputs.frames import names_or_numbers
from jaxml._core.inputs.sharded import Sharded
from jaxml._core.inputs.text import listed
from jaxml._core.inputs.validation import SPARSE, features
from jaxml._core.inputs.vectors import as_groups, as_weights, check_vector
from jaxml._core.linear.errors import Block, Likelihood, Spread, spread
from jaxml._core.linear.objective import Penalty
from jaxml._core.rows.shards import local
from jaxml._core.rows.stream import Reader
from jaxml._core.saved import saved_as
from jaxml._core.tables import Table, Tabular

_MOST_COLUMNS = 10_000


@saved_as("linear.Recipe")
@pytree
class Recipe:
    """What `summary` and `leave_one_out` need of a fit's settings. `class_weight` has a factor for each class."""

    l2: Array
    l1: Array | None
    class_weight: tuple[Array, ...] | None
    balanced: bool = static()
    fit_intercept: bool = static()
    bounds: tuple[Array, Array] | None = None
    fits_alpha: bool = static(default=False)

    def class_weight_of(self, classes: np.ndarray) -> Any:
        """As a fit takes it. The models of a batch must share it."""
        if self.class_weight is None:
            return "balanced" if self.balanced else None
        if np.ndim(self.class_weight[0]):
            raise TypeError("A batch of models with class_weight has no one set of weights. Use jax.vmap over it.")
        return dict(zip(classes.tolist(), self.class_weight, strict=True))

    @property
    def weighs_classes(self) -> bool:
        return self.balanced or self.class_weight is not None

    @classmethod
    def of(cls, penalty: Penalty, fit_intercept: bool, class_weight: Any = None, classes: Any = ()) -> "Recipe":
        factors, balanced = None, isinstance(class_weight, str)
        if class_weight is not None and not balanced:
            factors = tuple(
                settings.number("class_weight", class_weight.get(label, 1), penalty.l2.dtype)
                for label in classes.tolist()
            )
        l2, l1, bounds, factors = jax.device_put((*penalty, factors))
        return cls(l2, l1, factors, balanced, bool(fit_intercept), bounds)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Summary(Tabular):
    """A row for each coefficient, the intercept first. It prints as a table.

    Attributes:
        names: `"intercept"`, then the feature names, or `x0`, `x1`, ...
        estimate: the intercept and the coefficients.
        std_error: infinite for a coefficient that the data does not determine.
        p_value: two-sided, for a true value of 0.
        lower: the lower end of the interval at `level`.
        upper: its upper end.
        notes: how the errors were found, and any reason to doubt them.
        deviance: twice the sum of the losses; for least squares, the sum of the squared residuals.
        aic: `-2·log likelihood + 2·k`. As in statsmodels' `GLM`, k counts the coefficients and not the dispersion. It
            counts a fitted `alpha`, and under `l2` it is the effective number. It is NaN for a loss that is no
            likelihood, and for a Tweedie power of 1 or between 2 and 3.
        bic: the same, with `log(rows)·k`.
    """

    names: tuple[Any, ...]
    estimate: np.ndarray
    std_error: np.ndarray
    p_value: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    level: float
    notes: tuple[str, ...]
    deviance: float
    aic: float
    bic: float

    def exp(self) -> "Summary":
        """The same as odds ratios, for a logistic or binomial model, or as rate ratios, for one with a log link."""
        with np.errstate(over="ignore", invalid="ignore"):
            estimate, lower, upper = np.exp([self.estimate, self.lower, self.upper])
            changed = {"estimate": estimate, "std_error": estimate * self.std_error, "lower": lower, "upper": upper}
        note = "These are ratios, exp(coefficient), with errors by the delta method. The p value is for a ratio of 1."
        return self if note in self.notes else dataclasses.replace(self, **changed, notes=(note, *self.notes))

    def to_dict(self) -> dict[str, list[Any]]:
        """The table's columns, as `pd.DataFrame` and `pl.DataFrame` take them."""
        numbers = "estimate", "std_error", "p_value", "lower", "upper"
        return {"name": list(map(str, self.names))} | {name: getattr(self, name).tolist() for name in numbers}

    def _table(self) -> Table:
        headings = "", "estimate", "std error", "p value", *(f"{50 * (1 + side * self.level):g}%" for side in (-1, 1))
        columns = dict(zip(headings, self.to_dict().values(), strict=True))
        fit = f"Deviance {self.deviance:.6g}" + f", AIC {self.aic:.6g}, BIC {self.bic:.6g}" * (self.aic == self.aic)
        return Table(columns, ("", ".5g", ".4g", ".2g", ".5g", ".5g"), (f"{fit}.", *self.notes))


class Request(NamedTuple):
    """The arguments of a `summary`, as the user gave them."""

    sample_weight: Any
    level: Any
    robust: Any
    groups: Any
    weight_kind: Any
    offset: Any = None


def summarise(model: Any, likelihood: Likelihood, X: Any, y: Any, request: Request) -> Summary:
    given = model, X, y, request.sample_weight, request.level, request.offset
    settings.require_concrete("summary works on the host, in float64. Call it outside jit, vmap and grad.", *given)
    if model.batch_shape:
        raise TypeError("summary is of one model, and this is a batch. Pick one, as in model[0].summary(X, y).")
    recipe = model._recipe
    if recipe.l1 is not None and np.any(recipe.l1):
        raise ValueError("Under l1 there are no standard errors. Use selection.bootstrap, or fit again without l1.")
    if not 0 < (level := float(settings.number("level", request.level, np.float64, high=1))) < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95, not {level:g}.")
    kind = _kind_of_errors(request, recipe, likelihood)
    if not np.isfinite(model.info.cost):
        raise ValueError(f"The model has no summary. {model.info.message}")

    own = likelihood
    if request.weight_kind == "precision":  # which has no scale, so the noise has to give it one
        likelihood = likelihood._replace(has_dispersion=True)
    rows, ones, l2 = _rows(model, X, y, request), int(recipe.fit_intercept), np.asarray(recipe.l2, np.float64)
    estimate = np.append(model.intercept, np.asarray(model.coef, np.float64))[1 - ones :]
    sandwich = "HC0" if kind == "HC1" else kind
    found = spread(rows.blocks, likelihood, estimate, ones, l2 / rows.unit, sandwich, eps(model.coef.dtype))
    names = ("intercept",) * ones + names_or_numbers(model.feature_names, len(model.coef))
    factor, distribution, method = _inference(found, kind, likelihood, rows.groups)

    notes = [method.format(f"{found.m:,.10g} rows{', after class_weight' * bool(kind and recipe.weighs_classes)}")]
    if request.weight_kind != "frequency":
        notes.append(f"The weights are {request.weight_kind} weights.")
    elif rows.are_trials and kind:
        notes.append("The weights count each share's trials.")
    elif not rows.are_whole and not rows.are_trials:
        notes.append(
            "The weights are not whole numbers, and are taken as frequency weights, which count repeats of a row. "
            "If they are not, pass weight_kind='precision' or 'survey'."
        )
    prior = f"l2={float(l2):g}" if l2.ndim == 0 else "l2"
    if l2.any() and kind:
        notes.append(
            f"{prior} is a Bayesian prior. These intervals leave out its pull toward 0; fit with l2=0 for none."
        )
    elif l2.any():
        notes.append(
            f"{prior} makes these Bayesian intervals, under a Gaussian prior. Fit with l2=0 for classical ones."
        )
    if found.loose.any():
        loose = listed([name for name, is_loose in zip(names, found.loose, strict=True) if is_loose])
        notes.append(f"Collinear, so not determined: {loose}. Drop a column, as features.encode(drop_first=True) does.")
    if not model.info.converged:
        notes.append(f"Do not trust these errors. {model.info.message}")
    elif not found.at_optimum:
        notes.append(
            "Do not trust these errors: the model is not the optimum of these rows, since its gradient there is not 0. "
            "Pass those of the fit, with its weights and any offset. If a bound holds a coefficient, use "
            "selection.bootstrap."
        )
        warn(f"summary: {notes[-1]}", UserWarning)

    error = np.where(found.loose, np.inf, np.sqrt(factor * found.variances))
    with np.errstate(divide="ignore"):
        p_value = 2 * distribution.sf(np.abs(estimate) / np.where(estimate == 0, 1, error))
    reach = error * distribution.isf((1 - level) / 2)
    criteria = _criteria(rows, own, found, np.append([0] * (1 - ones), estimate), recipe.fits_alpha)
    return Summary(names, estimate, error, p_value, estimate - reach, estimate + reach, level, tuple(notes), *criteria)


def _criteria(
    rows: "_Rows", likelihood: Likelihood, found: Spread, estimate: np.ndarray, fits_alpha: bool
) -> tuple[float, float, float]:
    """The deviance, AIC and BIC. The Gaussian's dispersion is that of most likelihood, and others' Pearson's."""
    deviance = rows.unit * sum(
        (block.w * block.c) @ likelihood.deviances(block.x @ estimate[1:] + estimate[0] + block.offset, block.y)
        for block in rows.blocks()
    )
    with np.errstate(all="ignore"):
        pearson = rows.unit * found.squares / np.float64(found.m - found.parameters)
        dispersion = deviance / found.m if likelihood.is_gaussian else pearson if likelihood.has_dispersion else 1
        best = sum(block.w @ likelihood.saturated(block.y, rows.unit * block.c, dispersion) for block in rows.blocks())
        misfit, count = deviance / dispersion - 2 * best, found.parameters + fits_alpha
    return float(deviance), float(misfit + 2 * count), float(misfit + np.log(found.m) * count)


def _kind_of_errors(request: Request, recipe: Recipe, likelihood: Likelihood) -> str | None:
    """`None` for classical ones."""
    robust = request.robust
    is_survey = settings.choice("weight_kind", request.weight_kind, ["frequency", "precision", "survey"]) == "survey"
    if isinstance(robust, str):
        settings.choice("robust", robust, ["HC0", "HC1", "HC3"])
    elif robust is not None:
        robust = settings.flag("robust", robust)
    if request.groups is not None and robust not in (None, True):
        raise ValueError(f"groups gives clustered errors, so it cannot go with robust={robust!r}. Drop one of them.")
    if is_survey and robust is False:
        raise ValueError("Survey weights need sandwich errors, so they cannot go with robust=False.")
    if request.groups is not None:
        return "cluster"
    robust = is_survey or recipe.weighs_classes or not likelihood.is_true if robust is None else robust
    return robust if isinstance(robust, str) else "HC0" if robust else None


def _inference(found: Spread, kind: str | None, likelihood: Likelihood, groups: int) -> tuple[float, Any, str]:
    """What the variances are multiplied by, the distribution of the intervals, and a sentence about some rows."""
    freedom, normal = found.m - found.parameters, scipy.stats.norm
    if freedom < 1e-6 and (likelihood.has_dispersion or kind in ("HC1", "cluster")):
        raise ValueError(
            f"{found.m:,.10g} rows, by their weights, leave nothing to estimate the noise from, after "
            f"{found.parameters:.3g} coefficients. A weight counts repeats of a row, so scale weights to add up to the "
            "number of rows, or pass weight_kind='precision' or 'survey'."
        )
    if kind == "cluster":
        doubt = " With so few groups they may be too narrow." * (groups < 30)
        factor = groups / (groups - 1) * (found.m - 1) / freedom
        return factor, normal, f"Clustered errors from {{}} in {groups:,} groups; normal intervals.{doubt}"
    if kind is not None:
        return (
            found.m / freedom if kind == "HC1" else 1,
            normal,
            f"Sandwich ({kind}) errors from {{}}; normal intervals.",
        )
    if not likelihood.has_dispersion:
        return 1, normal, "Errors from the curvature of the likelihood of {}; normal intervals."
    dispersion = found.squares / freedom
    if not likelihood.is_student:
        return (
            dispersion,
            normal,
            f"Errors from the likelihood of {{}}, at a dispersion of {dispersion:.5g}; normal intervals.",
        )
    return (
        dispersion,
        scipy.stats.t(freedom),
        f"Errors for constant noise in {{}}; t intervals with {freedom:,.6g} degrees of freedom.",
    )


class _Rows(NamedTuple):
    """`unit` is what the weights were divided by, and `are_whole` is of those that were given."""

    blocks: Callable[[], Iterator[Block]]
    unit: float
    are_whole: bool
    are_trials: bool
    groups: int


def _rows(model: Any, X: Any, y: Any, request: Request) -> _Rows:
    """Check the data as a fit does, and give a way to go over its own digits, a block at a time."""
    if isinstance(X, Sharded):
        raise TypeError("summary works on the host, so X must be an array, a frame, a sparse matrix or a stream.")
    X, names = checks.as_matrix(local(X) if isinstance(X, jax.Array) else X, model.feature_names, SPARSE)
    (m, n), recipe, given = X.shape, model._recipe, request.sample_weight
    checks.check_columns(n, len(model.coef))
    if n > _MOST_COLUMNS:
        raise ValueError(f"summary takes up to {_MOST_COLUMNS:,} columns, not {n:,}. Use selection.bootstrap.")
    platform.require_memory(128 * n * n, f"A summary of {n:,} columns", "Use selection.bootstrap.")
    w, c, tags = as_weights(given, m, np.dtype(np.float64)), np.ones(m), SPARSE._replace(warns=False)

    def exactly(name: str, values: Array) -> np.ndarray:
        checks.check_numbers(name, values, data)
        return np.asarray(check_vector(name, values, m, "X", None, numbers=True))

    if hasattr(model, "classes"):
        data, _ = checks.check_labelled(checks.Named(X, names), y, given, None, model.classes, tags=tags)
        (y,) = data.labels
        if recipe.balanced:
            c = w.sum() / 2 / np.bincount(y, w, 2)[y].clip(1e-300)
        elif recipe.class_weight is not None:
            c = np.array(recipe.class_weight, np.float64)[y]
    else:
        data = checks.check_rows(checks.Named(X, names), given, tags=tags)
        y = exactly("y", y)
    features(X, names, data.w, tags=tags)
    offset = np.zeros(m) if request.offset is None else exactly("offset", request.offset)
    groups, count = (np.zeros(m, int), 0) if request.groups is None else _clusters(request.groups, w * c)
    unit, are_whole = 1.0, bool(np.all(w % 1 == 0))
    are_trials = hasattr(model, "_has_trials") and model._has_trials(y[w > 0])
    if request.weight_kind != "frequency" or are_trials:
        unit = 1.0 if request.weight_kind == "frequency" else w.sum() / np.count_nonzero(w)
        w, c = 1.0 * (w > 0), c * w / unit
    X = sparse_formats.as_csr(X) if arrays.is_sparse(X) else X if isinstance(X, Reader) else np.asarray(X)
    size = max(2**18 // n, 4 * n)

    def blocks() -> Iterator[Block]:
        for start in range(0, m, size):
            part = slice(start, min(start + size, m))
            x: Any = X.read(part.start, part.stop) if isinstance(X, Reader) else X[part]
            x, live = x.toarray() if arrays.is_sparse(x) else x, w[part] * c[part] > 0
            x, *vectors = (np.asarray(a[live], np.float64) for a in (x, y[part], w[part], c[part], offset[part]))
            if not np.isfinite(x).all():  # a stream is checked as it is read
                raise ValueError(f"X holds NaN or infinity in rows {part.start:,} to {part.stop:,}.")
            yield Block(x, *vectors, groups[part][live])  # type: ignore[call-arg, arg-type]

    return _Rows(blocks, unit, are_whole, are_trials, count)


def _clusters(groups: Any, w: np.ndarray) -> tuple[np.ndarray, int]:
    """The index of each row's group, and the number of groups that have weight."""
    index = as_groups(groups, w)
    if (count := len(np.unique(index[w > 0]))) < 2:
        raise ValueError("groups has only one group, and clustered errors need at least two.")
    return index, count
