"""What every fitted model shares: batching, column names and `repr`."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxml._core import hardware
from jaxml._core.data import inputs
from jaxml._core.data.arrays import StandIn
from jaxml._core.data.calls import on_any_rows
from jaxml._core.data.frames import Names
from jaxml._core.data.labels import Labels
from jaxml._core.data.rows import Rows
from jaxml._core.data.sharded import Sharded
from jaxml._core.data.validation import DENSE
from jaxml._core.host import is_concrete, numpy_if_concrete, xp
from jaxml._core.status import Info
from jaxml._core.tracing import is_traced, pytree, static, stop_gradient


@pytree
class Model:
    """An immutable pytree. A fit under `vmap` gives one model whose arrays all start with `batch_shape`."""

    info: Info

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
        return jax.tree.map(lambda leaf: leaf[jnp.unravel_index(chosen, shape)], self)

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
                shown |= {"cost": f"{float(self.info.cost):.6g}", "converged": bool(converged)}
        return f"{name}({', '.join(f'{key}={value}' for key, value in shown.items())})"

    def _each(self, kernel: Callable[..., Any], params: Any, *shared: Any, **options: Any) -> Any:
        """`kernel(params, *shared, **options)`, compiled, for each model of the batch. Options are static."""
        return _mapped(kernel, len(self.batch_shape), tuple(options.items()), params, *shared)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _mapped(kernel: Callable[..., Any], depth: int, options: tuple[Any, ...], params: Any, *shared: Any) -> Any:
    def apply(params: Any) -> Any:
        return kernel(params, *shared, **dict(options))

    for _ in range(depth):
        apply = jax.vmap(apply)
    return apply(params)


@pytree
class TableModel(Model):
    """A model of the rows of `X`. `feature_names` are those of the frame that it was fitted on, or `None`."""

    feature_names: Names = static()

    _TAGS = DENSE

    def _rows(self, X: Any) -> Rows:
        return inputs.to_predict(X, self._sizes()["features"], self.feature_names, self.info.cost.dtype, self._TAGS)

    def _concrete_rows(self, X: Any, params: Any) -> inputs.Checked | None:
        """`X` for `inputs.placed`, if a method can run on the host."""
        if isinstance(X, inputs.Data) or not is_concrete(params):
            return None
        X, names = inputs.like_the_fit(X, self._sizes()["features"], self.feature_names, self._TAGS)
        if is_traced(X) or isinstance(X, Sharded) or not (X.shape[0] and inputs.is_on_host(X)):
            return None
        return inputs.Checked(X, names, (), np.ones(X.shape[0], self.info.cost.dtype), (), self._TAGS)

    def _require_memory(self, m: int, width: int) -> None:
        size = 2 * math.prod(self.batch_shape) * m * width * self.info.cost.dtype.itemsize
        hardware.require_memory(size, f"The result for {m:,} rows", "Pass a slice of the rows at a time.")

    def _counted(self, X: Any, sample_weight: Any) -> Any:
        """`X` for a method, such that a row of weight 0 may hold anything."""
        if sample_weight is None or isinstance(X, StandIn):
            return X
        X = inputs.Named(*inputs.like_the_fit(X, self._sizes()["features"], self.feature_names, self._TAGS))
        return inputs.unlabelled(X, sample_weight, tags=self._TAGS)

    @on_any_rows
    def _by_row(self, kernel: Callable[..., Any], params: Any, X: Any, width: int = 1, **options: Any) -> Array:
        """`_each` on the rows of `X`, for a `kernel` that gives `width` numbers for each."""
        return self._on_rows(kernel, params, self._rows(X), width, isinstance(X, inputs.Data), **options)

    def _on_rows(
        self, kernel: Callable[..., Any], params: Any, rows: Rows, width: int, padded: bool = False, **options: Any
    ) -> Array:
        self._require_memory(rows.m if rows.shards is None else rows.shards.own_rows, width)
        result = self._each(kernel, params, rows, **options)
        return result if padded or rows.shards is None else rows.shards.unpadded(result, len(self.batch_shape))


@pytree
class Scorer(TableModel):
    """A model with a score for each class or, for two classes, perhaps one for the second."""

    _labels: Labels = static()

    @property
    def classes(self) -> np.ndarray:
        """The labels, sorted."""
        return self._labels.values

    def decision_function(self, X: Any) -> Array:
        raise NotImplementedError

    def predict(self, X: Any) -> Any:
        """The label of each row that has the highest score."""
        z = self.decision_function(X)
        single = z.ndim == len(self.batch_shape) + 1
        return self._labels.decode(_is_positive(z) if single else _argmax(z))


@pytree
class Classifier(Scorer):
    """A model whose score for a class is its log probability, up to a term that all classes share."""

    def predict_proba(self, X: Any) -> Float[Array, "m K"]:
        """The probability of each class, in the order of `classes`."""
        return _softmax(self.decision_function(X))


@numpy_if_concrete
def _is_positive(z: Array) -> Array:
    return (z > 0).astype(np.int32)


@numpy_if_concrete
def _argmax(z: Array) -> Array:
    return xp.argmax(z, axis=-1)


@numpy_if_concrete
def _softmax(z: Array) -> Array:
    odds = xp.exp(z - stop_gradient(xp.max(z, axis=-1, keepdims=True)))
    return odds / xp.sum(odds, axis=-1, keepdims=True)
