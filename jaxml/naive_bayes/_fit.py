"""The public verbs of naive Bayes, and its model."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core import hardware
from jaxml._core.data import inputs, settings
from jaxml._core.data.calls import on_any_rows
from jaxml._core.data.frames import Names
from jaxml._core.data.inputs import Named
from jaxml._core.data.labels import Labels
from jaxml._core.data.rows import Rows
from jaxml._core.model import Classifier
from jaxml._core.saved import saved_as
from jaxml._core.solve import driver
from jaxml._core.status import Info, closed_form
from jaxml._core.tracing import Scalar, is_traced, pytree, static
from jaxml.naive_bayes import _columns, _tables
from jaxml.naive_bayes._columns import Layout
from jaxml.naive_bayes._tables import Params


@on_any_rows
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
    return _cost(*_arguments(params, X, y, kind, smoothing, categories, sample_weight, class_weight))


@on_any_rows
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
    return settings.like(
        params, _grad(*_arguments(params, X, y, kind, smoothing, categories, sample_weight, class_weight))
    )


@on_any_rows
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
    arguments = _arguments(params, X, y, kind, 0, categories, sample_weight, class_weight)
    return -_cost(*arguments) * arguments[1].weight


def _arguments(
    params: Any, X: Any, y: Any, kind: Any, smoothing: Scalar, categories: Any, sample_weight: Any, class_weight: Any
) -> tuple[Params, Rows, Array, Layout]:
    params, kind = settings.fields("params", params, Params), _columns.as_kind(kind)
    classes = len(settings.parameter("params: priors", params.priors, np.float32, ("K",)))
    tables = () if params.categorical is None else params.categorical
    given, categories = categories is not None, [np.shape(t)[-1] for t in tables] if categories is None else categories
    if (
        tables
        and not given
        and not is_traced(X)
        and not all(map(_columns.is_codes, _columns.read(X, kind, None)[2].levels))
    ):
        raise ValueError("X holds categories that are not small codes from 0 up. Pass categories=model.categories.")
    rows, _, _, layout = _rows(X, y, kind, categories, sample_weight, class_weight, classes, False)

    def table(name: str, value: Any, columns: int) -> Any:
        if not columns:
            if value is not None:
                raise ValueError(f"params holds {name}, but kind names no such column. Pass the kind of the fit.")
            return None
        value = settings.parameter(f"params: {name}", value, rows.dtype, (classes, columns))
        if name != "means" and not is_traced(value) and np.min(np.asarray(value)) < 0:
            raise ValueError(f"params: {name} must not be negative.")
        return value

    count = {kind: len(layout.places(kind)) for kind in _columns.KINDS}
    params = Params(
        settings.parameter("params: priors", params.priors, rows.dtype, (classes,)),
        table("means", params.means, count["gaussian"]),
        table("variances", params.variances, count["gaussian"]),
        table("bernoulli", params.bernoulli, count["bernoulli"]),
        table("multinomial", params.multinomial, count["multinomial"]),
        tuple(table("categorical", t, size) for t, size in zip(tables, layout.sizes, strict=True)) or None,
    )
    return params, rows, settings.number("smoothing", smoothing, rows.dtype), layout


def _rows(
    X: Any, y: Any, kind: Any, categories: Any, sample_weight: Any, class_weight: Any, classes: Any, fitting: bool
) -> tuple[Rows, Names, Labels, Layout]:
    X, names, layout = _columns.read(X, kind, categories)
    fitting &= layout.kind not in ("bernoulli", "multinomial")  # counts have no offset to be kept apart from
    rows, _, labels = inputs.labelled(
        Named(X, names), y, sample_weight, class_weight, classes, fitting=fitting, tags=layout.tags
    )
    return rows, names, labels, layout


@functools.partial(jax.jit, static_argnums=3)
def _cost(params: Params, rows: Rows, smoothing: Array, layout: Layout) -> Array:
    if params.categorical is not None:
        params = params._replace(categorical=jnp.concatenate(params.categorical, axis=1))
    return -_tables.log_posterior(params, _tables.tally(rows, layout, len(params.priors)), smoothing) / rows.weight


_grad = jax.jit(jax.grad(_cost), static_argnums=3)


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
        tables = jnp.split(self._joined.categorical, self._layout.starts[1:].tolist(), axis=-1)
        return self._joined._replace(categorical=tuple(tables))

    @on_any_rows
    def decision_function(self, X: Any) -> Float[Array, "m K"]:
        """`log p(x | y) + log p(y)` for each class, leaving out missing values and unseen categories."""
        layout = self._layout
        X, names, layout = _columns.read(X, layout.kind, layout.levels, self.feature_names, layout.n)
        rows = inputs.to_predict(Named(X, names), layout.n, None, self.priors.dtype, layout.tags)
        return self._on_rows(_tables.scores, (self._joined, self._constant), rows, len(self._labels), layout=layout)

    def _counted(self, X: Any, sample_weight: Any) -> Any:
        return X  # missing values do no harm

    def _sizes(self) -> dict[str, Any]:
        kinds = "+".join(kind for kind in _columns.KINDS if len(self._layout.places(kind)))
        return {"features": self._layout.n, "classes": self._labels, "kind": kinds}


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
    rows, names, labels, layout = _rows(
        X, y, _columns.as_kind(kind), categories, sample_weight, class_weight, classes, True
    )
    size = 10 * len(labels) * (rows.n + int(layout.sizes.sum())) * rows.dtype.itemsize
    hardware.require_memory(size, f"A model of {len(labels):,} classes", "Use fewer columns, categories or classes.")
    params, constant, info = _fit(rows, settings.number("smoothing", smoothing, rows.dtype), layout, len(labels))
    return NaiveBayes(info, names, labels, dataclasses.replace(layout, coded=True), params, constant)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _fit(rows: Rows, smoothing: Array, layout: Layout, classes: int) -> tuple[Params, Array | None, Info]:
    found = _tables.tally(rows, layout, classes)
    params, constant = _tables.estimate(found, layout, smoothing)
    info = closed_form(-_tables.log_posterior(params, found, smoothing) / rows.weight, None, jnp.isfinite(smoothing))
    return driver.nan_if_invalid(info, params), constant, info
