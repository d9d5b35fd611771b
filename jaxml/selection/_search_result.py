"""What `cross_validate` gives."""

import numbers
from typing import Any

import numpy as np
from jax import Array

from jaxml._core.backend.control import pytree, static
from jaxml._core.backend.namespace import in_numpy, xp
from jaxml._core.inputs.results import as_numpy
from jaxml._core.tables import Table, Tabular


@pytree
class CrossValidation(Tabular):
    """The outcome of `cross_validate`, as a pytree. `print` gives a table of the mean scores.

    Attributes:
        model: the fit of all the rows at `best`.
        converged: whether each fit converged, in the shape of `scores`.

    Under `vmap`, every array starts with the axes of the batch.
    """

    model: Any
    converged: Any
    _scores: tuple[Any, ...]
    _best: Any  # its place among the combinations
    _traced: dict[str, Array]  # the values of the settings that have `None` in `_grid`
    _grid: tuple[tuple[str, tuple[Any, ...] | None], ...] = static()
    _metrics: tuple[str, ...] = static()

    @property
    def scores(self) -> Any:
        """The metric on each fold's held-out rows: an axis for each key of `grid`, then one for the folds."""
        return self._scores[0]

    @property
    def metric(self) -> str:
        """The name of the first metric, which is that of `scores` and `best`."""
        return self._metrics[0]

    @property
    def all_scores(self) -> dict[str, Any]:
        """The `scores` of each metric, by its name."""
        return dict(zip(self._metrics, self._scores, strict=True))

    @property
    def grid(self) -> dict[str, Any]:
        """The values of each setting."""
        traced = {name: a if self._is_array else np.asarray(a).tolist() for name, a in self._traced.items()}
        return {name: traced[name] if values is None else list(values) for name, values in self._grid}

    @property
    def best(self) -> dict[str, Any]:
        """The settings with the best mean score; of equals, the first. They are arrays if traced, or of a batch."""
        return picked(self.grid, self._best if self._is_array else int(self._best))

    @property
    def _is_array(self) -> bool:
        return as_numpy(self._best) is None or np.ndim(self._best) > 0

    @property
    def _place(self) -> tuple[Any, ...]:
        return np.unravel_index(int(self._best), self.scores.shape[:-1]) if self._grid else ()

    def to_dict(self) -> dict[str, list[Any]]:
        """Columns for `pd.DataFrame` or `pl.DataFrame`, with a row for each fit: its settings, fold and score."""
        if self._is_array:
            raise TypeError(
                "to_dict is of one search, and this is traced or a batch. Read scores, or pick one with jax.tree.map."
            )
        *places, folds = np.indices(self.scores.shape).reshape(self.scores.ndim, -1).tolist()
        chosen = {
            name: [_cell(values[i]) for i in index]
            for (name, values), index in zip(self.grid.items(), places, strict=True)
        }
        # Polars refuses a column that starts with an integer and goes on with floats.
        for name, cells in chosen.items():
            if all(map(is_number, cells)):
                chosen[name] = np.array(cells).tolist()
        results = {name: scores.ravel().tolist() for name, scores in self.all_scores.items()}
        return chosen | {"fold": folds} | results | {"converged": self.converged.ravel().tolist()}

    def _table(self) -> Table | None:
        if self._is_array:
            return None
        folds, each = self.scores.shape[-1], self.to_dict()
        columns = {name: [f"{v:.4g}" if is_number(v) else v for v in each[name][::folds]] for name in self.grid}
        for name, scores in self.all_scores.items():
            columns[name] = list(map(_mean_and_spread, np.asarray(scores).reshape(-1, folds)))
        best = int(self._best) if self.grid else -1
        columns = {"": ["best" * (row == best) for row in range(self.scores.size // folds)]} | columns
        return Table(
            columns, [""] * len(columns), [f"The mean and the standard deviation over {folds} folds."] * (folds > 1)
        )

    def __repr__(self) -> str:
        if self._is_array:
            return f"CrossValidation({self.metric}, shape={np.shape(self.scores)})"
        own = np.asarray(self.scores)[self._place]
        return f"CrossValidation(best={self.best}, {self.metric}={_mean_and_spread(own)}, folds={len(own)})"


def picked(grid: dict[str, Any], place: Any) -> dict[str, Any]:
    """The combination at `place`, which is an integer or an array."""

    def of_array(values: Any, index: Any) -> Any:
        values = xp.broadcast_to(xp.asarray(values), (*index.shape, np.shape(values)[-1]))
        return xp.take_along_axis(values, index[..., None], axis=-1)[..., 0]

    found = {}
    for name, values in reversed(grid.items()):
        is_list = isinstance(values, list)
        place, index = divmod(place, len(values) if is_list else values.shape[-1])
        if isinstance(index, int) or (is_list and not is_number(values[0])):  # a traced grid has one of those
            found[name] = values[index if isinstance(index, int) else 0]
        else:
            found[name] = in_numpy(of_array, np.array(values) if is_list else values, index)
    return dict(reversed(found.items()))


def _mean_and_spread(scores: np.ndarray) -> str:
    return f"{scores.mean():.4g}" + f" ± {scores.std():.2g}" * (len(scores) > 1)


def _cell(setting: Any) -> Any:
    """A setting as a table holds it. Anything but a number or text is written out."""
    return setting if setting is None or isinstance(setting, str | numbers.Real) else str(setting)


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
