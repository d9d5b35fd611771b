"""What every fitted model shares: batching, column names and `repr`."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core.backend import platform
from jaxml._core.backend.control import at_index, pytree, static, stop_gradient, vmap
from jaxml._core.backend.namespace import is_traced, xp
from jaxml._core.backend.programs import compiled
from jaxml._core.evaluation import evaluate
from jaxml._core.info import Info
from jaxml._core.inputs import checks, meshes, placement, settings
from jaxml._core.inputs.calls import method_of_rows, on_any_rows
from jaxml._core.inputs.frames import Names
from jaxml._core.inputs.labels import Labels
from jaxml._core.inputs.results import explain
from jaxml._core.inputs.validation import DENSE
from jaxml._core.rows.rows import Rows
from jaxml._core.rows.stream import StandIn


@pytree
class Model:
    """An immutable pytree. A fit under `vmap` gives one model whose arrays all start with `batch_shape`."""

    info: Info

    # What tools may ask of a model: "classifier", "regressor", "glm", "density", "detector", "recommender" or nothing.
    _ROLE = ""
    # Whether many fits of it are quicker under `vmap` than one after another.
    _GAINS_FROM_VMAP = True

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return np.shape(self.info.steps)

    def __len__(self) -> int:
        if not self.batch_shape:
            raise TypeError(f"This {type(self).__name__} is one model, not a batch from jax.vmap.")
        return self.batch_shape[0]

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Self]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> Self:
        """The model, or batch, at `index` in the batch axes."""
        len(self)
        shape = self.batch_shape
        # JAX clamps an index that is out of bounds; NumPy raises.
        places = np.arange(math.prod(shape)).reshape(shape)
        chosen = jnp.asarray(places)[index] if is_traced(index) else places[index]
        return _at(self, chosen, shape)

    def _counted(self, X: Any, sample_weight: Any) -> Any:
        """`X` for a method, such that a row of weight 0 may hold anything."""
        return X

    @property
    def _interchangeable(self) -> int:
        """How many clusters or components it has that a fit may find in any order."""
        return 0

    def _signature(self, X: Any, sample_weight: Any) -> Array:
        """What tells those apart: each row's cluster, or else its coordinates."""
        return self.predict(self._counted(X, sample_weight))  # type: ignore[attr-defined]

    def _reordered(self, order: Array, signs: Array) -> Self:
        """One model with those in this `order` and, if they are directions, times `signs`."""
        raise NotImplementedError

    def _sizes(self) -> dict[str, Any]:
        """What `repr` shows."""
        raise NotImplementedError

    def __repr__(self) -> str:
        name = type(self).__name__
        if not all(hasattr(leaf, "dtype") for leaf in jax.tree.leaves(self)):
            return f"{name}(...)"
        shown = self._sizes()
        if self.batch_shape:
            shown["batch_shape"] = self.batch_shape
        if isinstance(self.info.steps, jax.Array | np.ndarray | np.generic) and not is_traced(self.info):
            converged = self.info.converged
            if self.batch_shape:
                shown["converged"] = f"{converged.sum()}/{converged.size}"
            else:
                shown |= {"cost": f"{float(jax.device_get(self.info.cost)):.6g}", "converged": bool(converged)}
        return f"{name}({', '.join(f'{key}={value}' for key, value in shown.items())})"

    def _each(self, function: Callable[..., Any], shared: Any, params: Any, *options: Any) -> Any:
        """`function(shared, params, *options)` for each model of the batch, of which only `params` differ."""
        return _mapped(function, len(self.batch_shape), shared, params, *options)

    def _apply(self, function: Callable[..., Any], shared: Any, params: Any, *options: Any) -> Any:
        """`_each`, for a function that sees no rows. NumPy runs it for one concrete model on a CPU."""
        if self.batch_shape:
            return self._each(function, shared, params, *options)
        return compiled(function)(shared, params, *options)


@pytree
class Parametric(Model):
    """A model with `params`."""

    @on_any_rows
    def with_params(self, params: Any) -> Self:
        """The same model with other `params`, in the same shapes. They may be traced, to be trained or sampled.

        `info`, and whatever else describes the fit, stays as it is.
        """
        params = settings.shaped_like("params", params, self.params)  # type: ignore[attr-defined]
        explain(lambda params: self._check_params(jax.device_get(params)), params)
        return self._apply(_with_params, None, (self, params))

    def _check_params(self, params: Any) -> None:
        """Refuse concrete ones that describe no model."""

    def _with_params(self, params: Any) -> Self:
        """For one model. By default its fields are those of `params`."""
        return dataclasses.replace(self, **params._asdict())


def _with_params(_: None, given: tuple[Parametric, Any]) -> Parametric:
    return given[0]._with_params(given[1])


@compiled
def _at(model: Any, places: Array, shape: tuple[int, ...]) -> Any:
    return at_index(model, xp.unravel_index(places, shape))


@compiled
def _mapped(function: Callable[..., Any], depth: int, shared: Any, params: Any, *options: Any) -> Any:
    def apply(params: Any) -> Any:
        return function(shared, params, *options)

    for _ in range(depth):
        apply = vmap(apply)
    return apply(params)


@pytree
class TableModel(Model):
    """A model of the rows of `X`. `feature_names` are those of the frame that it was fitted on, or `None`."""

    feature_names: Names = static()

    _TAGS = DENSE

    @property
    def _columns(self) -> int:
        return self._sizes()["features"]

    def _read(self, X: Any) -> checks.Named:
        """`X` as numbers, with its columns in the order of the fit."""
        return checks.Named(*checks.like_the_fit(X, self._sizes()["features"], self.feature_names, self._TAGS))

    def _weighted(self, X: Any, sample_weight: Any) -> checks.Checked:
        return checks.check_rows(self._read(X), sample_weight, tags=self._TAGS, dtype=self.info.cost.dtype)

    def _counted(self, X: Any, sample_weight: Any) -> Any:
        if sample_weight is None or isinstance(X, StandIn | checks.Checked) or meshes.mesh_of(X):
            return X
        data = self._weighted(X, sample_weight)
        return data._replace(w=np.zeros(data.m, data.dtype)) if is_traced(data.w) else data

    def _rows(self, X: Any, params: Any, on_device: bool = False) -> tuple[Rows, int]:
        """The rows that a method is asked about, and their number without padding."""
        if isinstance(X, checks.Checked):
            return placement.for_one_pass(X, params, on_device=on_device), X.m
        (X, names), dtype = self._read(X), self.info.cost.dtype
        return placement.for_prediction(X, names, dtype, self._TAGS, params, on_device=on_device), X.shape[0]

    def _by_row(self, function: Callable[..., Any], X: Any, params: Any, *options: Any, results: int = 1) -> Array:
        """`function(rows, params, *options)` for each model of the batch. For each row it gives `results` numbers."""
        rows, m = self._rows(X, params, on_device=bool(self.batch_shape))
        return self._on_rows(function, rows, m, params, *options, results=results)

    def _on_rows(
        self, function: Any, rows: Rows, m: int, params: Any, *options: Any, results: int, of_batch: bool = False
    ) -> Array:
        """`function` takes one model's `params` or, if it is `of_batch`, those of the whole batch."""
        depth, own = len(self.batch_shape), m if rows.shards is None else rows.shards.own_rows
        size = 2 * math.prod(self.batch_shape) * own * results * rows.dtype.itemsize
        platform.require_memory(size, f"The result for {own:,} rows", "Pass a slice of the rows at a time.")
        if rows.is_on_host:
            return evaluate(function, rows, params, *options)
        result = function(rows, params, *options) if of_batch else self._each(function, rows, params, *options)
        if rows.shards is not None:
            return rows.shards.unpadded(result, depth)
        return result if rows.m == m else first_rows(result, m, depth)


@compiled
def first_rows(result: Array, m: int, axis: int) -> Array:
    return result[(*[slice(None)] * axis, slice(m))]


@pytree
class Scorer(TableModel, Parametric):
    """A model with a score for each class or, for two classes, perhaps one for the second."""

    _labels: Labels = static()

    _ROLE = "classifier"

    @property
    def classes(self) -> np.ndarray:
        """The labels, sorted."""
        return self._labels.values

    def decision_function(self, X: Any) -> Array:
        raise NotImplementedError

    @method_of_rows
    def predict(self, X: Any) -> Any:
        """The label of each row that has the highest score. A traced row of NaN gets no class: NaN, or -1."""
        z = self.decision_function(X)
        single = z.ndim == len(self.batch_shape) + 1
        return self._labels.decode(_is_positive(z) if single else _argmax(z))


@pytree
class Classifier(Scorer):
    """A model whose score for a class is its log probability, up to a term that all classes share."""

    @method_of_rows
    def predict_proba(self, X: Any) -> Float[Array, "m K"]:
        """The probability of each class, in the order of `classes`."""
        return _softmax(self.decision_function(X))


@compiled
def _is_positive(z: Array) -> Array:
    return class_unless_nan(z, z > 0)


@compiled
def _argmax(z: Array) -> Array:
    return class_unless_nan(xp.max(z, axis=-1), xp.argmax(z, axis=-1))


def class_unless_nan(score: Array, index: Array) -> Array:
    """-1 for no class."""
    return xp.where(xp.isnan(score), -1, index.astype(np.int32))


@compiled
def _softmax(z: Array) -> Array:
    odds = xp.exp(z - stop_gradient(xp.max(z, axis=-1, keepdims=True)))
    return odds / xp.sum(odds, axis=-1, keepdims=True)
