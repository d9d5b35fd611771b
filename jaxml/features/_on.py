"""A transform of some columns, which passes the others on."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxml._core.backend.control import pytree, static
from jaxml._core.backend.namespace import in_numpy, standard_modes, to_device, with_value, xp
from jaxml._core.info import closed_form
from jaxml._core.inputs import arrays, checks, frames
from jaxml._core.inputs.frames import Names, names_or_numbers
from jaxml._core.inputs.text import listed
from jaxml._core.model import Model
from jaxml._core.rows.stream import StandIn
from jaxml._core.saved import saved_as
from jaxml.features._partly_sparse import PartlySparse, side_by_side
from jaxml.features._steps import fitted, through


@saved_as("features.On")
@pytree
class On(Model):
    """The fitted `step` of the chosen columns.

    Attributes:
        output_names: those of the step's outputs, and then of the other columns.
    """

    feature_names: Names = static()
    output_names: tuple[Any, ...] = static()
    _places: tuple[int, ...] = static()
    _columns: int = static()
    step: Any

    @property
    def _GAINS_FROM_VMAP(self) -> bool:  # type: ignore[override]
        return getattr(self.step, "_GAINS_FROM_VMAP", True)

    def transform(self, X: Any) -> Any:
        """The step's outputs, and then the other columns. It is an array if those are numbers, and else a frame or an
        array of objects, for `encode`. It is sparse if the step's outputs or `X` are, and any text then needs an `on`
        of its own."""
        return self._through(X, None)

    @standard_modes()
    def _through(self, X: Any, sample_weight: Any) -> Any:
        if self.batch_shape:
            raise TypeError("Pick one model of the batch, as in model[0].transform(X).")
        table, _ = _opened(X, self.feature_names)
        checks.check_columns(table.shape[1], self._columns)
        others = np.setdiff1d(np.arange(self._columns), self._places).tolist()
        Z = through(self.step, _picked(table, self._places), sample_weight)
        if not others:
            return Z
        if isinstance(table, PartlySparse):
            return _joined_sparse(Z, *table.split(others))
        return (
            _joined_sparse(Z, None, table[:, others])
            if arrays.is_sparse(Z)
            else _joined(Z, table[:, others], self.output_names)
        )

    @property
    def _interchangeable(self) -> int:
        return getattr(self.step, "_interchangeable", 0)

    def _signature(self, X: Any, sample_weight: Any) -> Any:
        return self.step._signature(_picked(_opened(X, self.feature_names)[0], self._places), sample_weight)

    def _reordered(self, order: Any, signs: Any) -> "On":
        return dataclasses.replace(self, step=self.step._reordered(order, signs))

    def _sizes(self) -> dict[str, Any]:
        return {"features": self._columns, "step": self.step}


def on(columns: Any, fit: Callable[..., Any]) -> Callable[..., On]:
    """A step for `jaxml.chain` that applies `fit` to `columns`, and passes the others on after its outputs.

    Args:
        columns: one name or place, or a list of them.
        fit: anything that may be an early step of a chain, such as `power`, `tfidf` or another chain.

    >>> from jaxml import features
    >>> on([1], features.standardize)([[7.0, 1.0], [8.0, 3.0]]).transform([[9.0, 4.0]]).tolist()
    [[2.0, 9.0]]
    """
    columns = [columns] if isinstance(columns, str) or not np.iterable(columns) else list(columns)
    if not callable(fit):
        raise TypeError(f"fit must be a function, such as features.power, not {fit!r}.")
    if not columns or len(set(columns)) < len(columns):
        raise ValueError(f"columns must name at least one column, and none twice, not [{listed(columns)}].")

    @standard_modes()
    def on_columns(X: Any, *, sample_weight: Any = None) -> On:
        table, names = _opened(X, None)
        if names is None and (given := checks.STEP_INPUT.get()) is not None and given.values is X:
            names = given.names
        places, titles = _places(columns, names, table.shape[1]), names_or_numbers(names, table.shape[1])
        part, own = _picked(table, places), tuple(titles[j] for j in places)
        weights = {} if sample_weight is None else {"sample_weight": sample_weight}
        with with_value(checks.STEP_INPUT, checks.Named(part, own)):
            step, Z = fitted("The fit in features.on", fit, part, own, weights)
        if len(shape := np.shape(Z)) != 2:
            raise ValueError(f"The fit in features.on must give a table, not shape {list(shape)}.")
        outputs = getattr(step, "output_names", own if not isinstance(step, Model) and shape[1] == len(own) else None)
        outputs = outputs or tuple(f"{own[0]}… {i}" for i in range(shape[1]))
        chosen = set(places)
        others = tuple(title for j, title in enumerate(titles) if j not in chosen)
        if set(outputs) & set(others):  # as when a word is also the name of a column
            outputs = tuple(f"{own[0]}: {name}" for name in outputs)
        info = step.info if isinstance(step, Model) else _no_fit()
        return On(info, names, (*outputs, *others), places, table.shape[1], step)

    return on_columns


def _no_fit() -> Any:
    return to_device(in_numpy(closed_form, np.zeros(()), None), arrays.float_dtype(np.float64))


def _opened(X: Any, wanted: Names) -> tuple[Any, Names]:
    """A narwhals table, an array, or a `PartlySparse`."""
    if frames.is_frame(X):
        return frames.lined_up("X", X, wanted)
    if isinstance(X, PartlySparse) or arrays.is_sparse(X):
        return X if isinstance(X, PartlySparse) else PartlySparse(X), None
    if isinstance(X, StandIn):
        raise TypeError("features.on needs a frame or an array in memory.")
    X = arrays.as_table(X)
    if X.ndim != 2:
        raise ValueError(f"X must be 2-D, with shape [m, n], not {list(X.shape)}.")
    return X, None


def _places(columns: list[Any], names: Names, n: int) -> tuple[int, ...]:
    if names is not None and set(columns) <= set(names):
        return tuple(map(names.index, columns))
    if all(isinstance(j, int | np.integer) and not isinstance(j, bool) and -n <= j < n for j in columns):
        return tuple(dict.fromkeys(int(j) % n for j in columns))
    known = f"the places 0 to {n - 1}" if names is None else f"the columns {listed(names)}"
    raise ValueError(f"X lacks {listed([j for j in columns if j not in (names or range(n))])}. It has {known}.")


def _picked(table: Any, places: tuple[int, ...]) -> Any:
    part = table.picked(places) if isinstance(table, PartlySparse) else table[:, list(places)]
    return part.to_native() if hasattr(part, "to_native") else part


def _numbers_in(table: Any) -> Any:
    """An array, or `None` if the table holds anything else."""
    if hasattr(table, "to_native"):
        are_numbers = all(frames.holds_numbers(table[:, j]) for j in range(table.shape[1]))
        return arrays.as_numbers("X", table.to_native())[0] if are_numbers else None
    has_text = table.dtype.kind in "OUST" and any(isinstance(a, str) for a in table.flat)
    return None if has_text else arrays.as_numbers("X", table)[0]


def _joined_sparse(Z: Any, sparse: Any, rest: Any) -> Any:
    """Either of the last two may be `None`."""
    if not arrays.is_sparse(Z):
        Z = arrays.as_numbers("The result of features.on", Z)[0]
    numbers = None if rest is None else _numbers_in(rest)
    joined = side_by_side(*(part for part in (Z, sparse, numbers) if part is not None))
    return joined if rest is None or numbers is not None else PartlySparse(joined, rest)


def _joined(Z: Any, others: Any, names: tuple[Any, ...]) -> Any:
    Z, is_frame = arrays.as_numbers("The result of features.on", Z)[0], hasattr(others, "to_native")
    if (numbers := _numbers_in(others)) is not None:
        return in_numpy(lambda *parts: xp.concatenate(parts, axis=1), Z, numbers)
    if not is_frame:
        return np.concatenate([np.asarray(Z).astype(object), others], axis=1)
    import narwhals.stable.v2 as nw

    new = [
        nw.new_series(name, z, backend=others.implementation) for name, z in zip(names, np.asarray(Z).T, strict=False)
    ]
    count = len(others.columns)
    return others.with_columns(new)[:, [*range(count, count + len(new)), *range(count)]].to_native()
