"""The public verbs of naive Bayes, and its model."""

import dataclasses
from typing import Any, Self

import jax
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend import platform
from jaxml._core.backend.control import Scalar, pytree, static
from jaxml._core.backend.namespace import xp
from jaxml._core.backend.programs import compiled
from jaxml._core.evaluation import evaluate, evaluate_cost, evaluate_gradient
from jaxml._core.info import Info, closed_form
from jaxml._core.inputs import checks, placement, settings
from jaxml._core.inputs.calls import method_of_rows, on_any_rows, on_batches
from jaxml._core.inputs.checks import Named
from jaxml._core.model import Classifier
from jaxml._core.rows.rows import Rows
from jaxml._core.saved import saved_as
from jaxml._core.solve import driver
from jaxml.naive_bayes import _inputs, _tables
from jaxml.naive_bayes._inputs import Layout
from jaxml.naive_bayes._tables import Params


@on_batches
def cost(
    params: Any,
    X: Any,
    y: Any,
    *,
    kind: Any = "gaussian",
    smoothing: Scalar = 0.0,
    categories: Any = None,
    sample_weight: Any = None,
    class_weight: Any = None,
) -> Float[Array, ""]:
    """`-log_likelihood / m`, plus the smoothing prior, for `y` in 0..K-1.

    Categorical columns hold codes from 0 up; for other values, pass `categories=model.categories`.
    """
    data, checked, layout = _checked(params, X, y, kind, categories, sample_weight, class_weight)
    return evaluate_cost(_cost, data, checked, layout, settings.number("smoothing", smoothing, data.dtype))


@on_batches
def grad(
    params: Any,
    X: Any,
    y: Any,
    *,
    kind: Any = "gaussian",
    smoothing: Scalar = 0.0,
    categories: Any = None,
    sample_weight: Any = None,
    class_weight: Any = None,
) -> Any:
    """The gradient of `cost`, with the probabilities taken as free numbers."""
    data, checked, layout = _checked(params, X, y, kind, categories, sample_weight, class_weight)
    smoothing = settings.number("smoothing", smoothing, data.dtype)
    return settings.like(params, evaluate_gradient(_cost, data, checked, layout, smoothing))


@on_batches
def log_likelihood(
    params: Any,
    X: Any,
    y: Any,
    *,
    kind: Any = "gaussian",
    categories: Any = None,
    sample_weight: Any = None,
    class_weight: Any = None,
) -> Float[Array, ""]:
    """`Σ wᵢ·[log p(xᵢ | yᵢ) + log p(yᵢ)]`, without the multinomial coefficient, which no parameter changes."""
    return evaluate_cost(_log_posterior, *_checked(params, X, y, kind, categories, sample_weight, class_weight), 0.0)


def _checked(
    params: Any, X: Any, y: Any, kind: Any, categories: Any, sample_weight: Any, class_weight: Any
) -> tuple[checks.Checked, Params, Layout]:
    params, kind = settings.fields("params", params, Params), _inputs.as_kind(kind)
    classes = len(settings.parameter("params: priors", params.priors, np.float32, ("K",)))
    tables = () if params.categorical is None else params.categorical
    given, categories = categories is not None, [np.shape(t)[-1] for t in tables] if categories is None else categories
    if tables and not given:
        _inputs.require_codes(X, kind)
    X, names, layout = _inputs.read(X, kind, categories)
    data, _ = checks.check_labelled(Named(X, names), y, sample_weight, class_weight, classes, tags=layout.tags.of_batch)

    def table(name: str, value: Any, columns: int) -> Any:
        if not columns:
            if value is not None:
                raise ValueError(f"params holds {name}, but kind names no such column. Pass the kind of the fit.")
            return None
        value = settings.parameter(f"params: {name}", value, data.dtype, (classes, columns))
        if name != "means":
            settings.refuse(lambda table: table < 0, f"params: {name} must not be negative.", value)
        return value

    count = {kind: len(layout.places(kind)) for kind in _inputs.KINDS}
    params = Params(
        settings.parameter("params: priors", params.priors, data.dtype, (classes,)),
        table("means", params.means, count["gaussian"]),
        table("variances", params.variances, count["gaussian"]),
        table("bernoulli", params.bernoulli, count["bernoulli"]),
        table("multinomial", params.multinomial, count["multinomial"]),
        tuple(table("categorical", t, size) for t, size in zip(tables, layout.sizes, strict=True)) or None,
    )
    return data, params, layout


def _log_posterior(rows: Rows, params: Params, layout: Layout, smoothing: Array) -> Array:
    if params.categorical is not None:
        params = params._replace(categorical=xp.concatenate(params.categorical, axis=1))
    return _tables.log_posterior(params, _tables.sufficient_stats(rows, layout, len(params.priors)), smoothing)


def _cost(rows: Rows, params: Params, layout: Layout, smoothing: Array) -> Array:
    return -_log_posterior(rows, params, layout, smoothing) / rows.weight


@saved_as("naive_bayes.NaiveBayes")
@pytree
class NaiveBayes(Classifier):
    """A fitted naive Bayes classifier, with `priors [K]`. `params` holds the tables of each kind of column."""

    _layout: Layout = static()
    _joined: Params
    _constant: Array | None

    @property
    def priors(self) -> Array:
        return self._joined.priors

    @property
    def kind(self) -> str | tuple[str, ...]:
        return self._layout.kind

    @property
    def categories(self) -> list[np.ndarray]:
        """The values that the tables in `params.categorical` have columns for."""
        return [levels.values for levels in self._layout.levels]

    @property
    def params(self) -> Params:
        if self._joined.categorical is None:
            return self._joined
        return self._joined._replace(categorical=_split(self._joined.categorical, self._layout))

    @method_of_rows
    def decision_function(self, X: Any) -> Float[Array, "m K"]:
        """`log p(x | y) + log p(y)` for each class, leaving out missing values and unseen categories."""
        layout = self._layout
        X, names, layout = _inputs.read(X, layout.kind, layout.levels, self.feature_names, layout.n)
        model = self._joined, self._constant
        rows = placement.for_prediction(
            X, names, self.priors.dtype, layout.tags, model, on_device=bool(self.batch_shape)
        )
        return self._on_rows(_tables.scores, rows, X.shape[0], model, layout, results=len(self._labels))

    def _counted(self, X: Any, sample_weight: Any) -> Any:
        return X  # missing values do no harm

    def _check_params(self, params: Params) -> None:
        for name, tables in params._asdict().items():
            if name != "means" and any(table.min() < 0 for table in jax.tree.leaves(tables)):
                raise ValueError(f"params: {name} must not be negative.")

    def _with_params(self, params: Params) -> Self:
        joined = params.categorical and xp.concatenate(params.categorical, axis=1)
        return dataclasses.replace(self, _joined=params._replace(categorical=joined))

    def _sizes(self) -> dict[str, Any]:
        kinds = "+".join(kind for kind in _inputs.KINDS if len(self._layout.places(kind)))
        return {"features": self._layout.n, "classes": self._labels, "kind": kinds}


@compiled
def _split(table: Array, layout: Layout) -> tuple[Array, ...]:
    return tuple(xp.split(table, layout.starts[1:].tolist(), axis=-1))


@on_any_rows
def fit(
    X: Any,
    y: Any,
    *,
    kind: Any = "gaussian",
    smoothing: Scalar = 1.0,
    categories: Any = None,
    sample_weight: Any = None,
    class_weight: Any = None,
    classes: Any = None,
) -> NaiveBayes:
    """The minimum of `cost`, in closed form. NaN, or `None` among categories, means missing.

    Args:
        X: `[m, n]`, an array, a data frame or a sparse matrix. Categorical columns may hold text.
        y: `[m]` labels of any type.
        kind: for all columns, or a list with one for each: `"gaussian"`; `"bernoulli"`, which is on above 0;
            `"multinomial"`, for counts, all such columns sharing one distribution; or `"categorical"`.
        smoothing: a count that is added to each outcome of the discrete columns; scikit-learn's `alpha`.
        categories: found from a concrete `X`. A traced one needs it: a count for all categorical columns, or a
            list with a count or the values for each. Any other value is missing.
        sample_weight: `[m]`; an integer weight equals repeating the row.
        class_weight: `"balanced"` or a mapping from label to factor.
        classes: a count or the labels. Found from a concrete `y`; a traced one needs it.
    """
    X, names, layout = _inputs.read(X, _inputs.as_kind(kind), categories)
    data, labels = checks.check_labelled(Named(X, names), y, sample_weight, class_weight, classes, tags=layout.tags)
    size = 10 * len(labels) * (data.n + int(layout.sizes.sum())) * data.dtype.itemsize
    platform.require_memory(size, f"A model of {len(labels):,} classes", "Use fewer columns, categories or classes.")
    smoothing = settings.number("smoothing", smoothing, data.dtype)
    rows = (placement.for_fit if layout.tags.warns else placement.for_one_pass)(data, smoothing)
    params, constant, info = evaluate(_fit, rows, smoothing, layout, len(labels))
    return NaiveBayes(info, names, labels, dataclasses.replace(layout, coded=True), params, constant)


@compiled
def _fit(rows: Rows, smoothing: Array, layout: Layout, classes: int) -> tuple[Params, Array | None, Info]:
    found = _tables.sufficient_stats(rows, layout, classes)
    params, constant = _tables.estimate(found, layout, smoothing)
    info = closed_form(-_tables.log_posterior(params, found, smoothing) / rows.weight, None, xp.isfinite(smoothing))
    return driver.nan_if_invalid(info, params), constant, info
