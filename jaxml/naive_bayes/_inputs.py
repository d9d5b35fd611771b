"""The kind of each column, and the way from categories of any type to numeric codes."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxml._core.backend.namespace import is_traced
from jaxml._core.info import warn
from jaxml._core.inputs import arrays, checks, settings, text, validation
from jaxml._core.inputs.categories import Categorical, Table, opened
from jaxml._core.inputs.frames import Names
from jaxml._core.inputs.labels import Labels, as_classes
from jaxml._core.inputs.sharded import on_mesh
from jaxml._core.inputs.validation import SPARSE, InputTags
from jaxml._core.rows.stream import StandIn
from jaxml._core.saved import saved_as

KINDS = ["gaussian", "bernoulli", "multinomial", "categorical"]
_CODES = 256  # whole numbers below this are their own codes


@saved_as("naive_bayes.Layout")
@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Layout:
    """`kind` is one for all `n` columns or one for each. `levels` are the categories of the categorical ones. Unless
    the rows are `coded`, they hold those categories themselves, not their indices."""

    n: int
    kind: str | tuple[str, ...]
    levels: tuple[Labels, ...] = ()
    coded: bool = True

    @property
    def tags(self) -> InputTags:
        counts = self.places("multinomial") if self.has("multinomial") else None
        warns = self.kind not in ("bernoulli", "multinomial")  # counts have no offset to lose digits to
        return InputTags(sparse=True, csr=self.kind == "multinomial", missing=True, counts=counts, warns=warns)

    def places(self, kind: str) -> np.ndarray:
        return np.flatnonzero(np.broadcast_to(np.asarray(self.kind) == kind, self.n))

    def has(self, kind: str) -> bool:
        return self.kind == kind if isinstance(self.kind, str) else kind in self.kind

    def pick(self, x: Array, kind: str) -> Array:
        return x if self.kind == kind else x[:, self.places(kind)]

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        return np.array([len(levels) for levels in self.levels], np.int32)

    @property
    def starts(self) -> np.ndarray:
        """Where each categorical column begins in the table that holds them all side by side."""
        return np.cumsum(self.sizes, dtype=np.int32) - self.sizes


def as_kind(kind: Any) -> str | tuple[str, ...]:
    if isinstance(kind, str) or not isinstance(kind, Sequence | np.ndarray):
        return settings.choice("kind", kind, KINDS)
    return tuple(str(settings.choice("kind", each, KINDS)) for each in kind)


def read(
    X: Any, kind: str | tuple[str, ...], categories: Any, wanted: Names = None, fitted: int | None = None
) -> tuple[Any, Names, Layout]:
    """`X` as numbers, with codes for categories and NaN for what is missing or not among `categories`.

    `categories` is `None` to find them, a count for all categorical columns, or a count or the values for each.
    `wanted` and `fitted` are the names and the number of the columns of a fitted model.
    """
    if "categorical" not in ([kind] if isinstance(kind, str) else kind):
        X, names = checks.as_matrix(X, wanted, SPARSE)
        return X, names, _layout(X.shape[1], kind, fitted)
    X = on_mesh(X)
    in_place = isinstance(X, StandIn) or arrays.is_sparse(X)
    table = column, names, n, numbers, _ = (_whole if in_place else opened)(X, wanted)
    layout = _layout(n, kind, fitted)
    places = layout.places("categorical")
    titles = [table.title(j) for j in places]
    if categories is None:
        if is_traced(X):
            raise ValueError("X is traced, so its categories cannot be found. Pass categories=, a count or the values.")
        seen = map(Categorical.of, titles, validation.values_in(numbers, places)) if in_place else None
        levels = tuple(map(_found, seen or map(table.categorical, places)))
    else:
        each = [categories] * len(places) if isinstance(categories, int | np.integer) else list(categories)
        if len(each) != len(places):
            raise ValueError(f"categories has {len(each):,} entries, but {len(places):,} columns are categorical.")
        levels = tuple(given if isinstance(given, Labels) else as_classes(given, "categories") for given in each)
    layout = dataclasses.replace(layout, levels=levels)

    # Numbers that are their own codes need no work here: compiled code takes any other number as missing.
    todo = [i for i, known in enumerate(levels) if numbers is None or not is_codes(known)]
    if not todo:
        return numbers, names, layout
    if in_place:
        for i in todo:
            values, dtype = levels[i].values, arrays.float_dtype(X.dtype)
            if values.dtype.kind not in "biuf" or not np.diff(values.astype(dtype)).all():
                raise TypeError(f"{titles[i]} has categories that {dtype} cannot tell apart, {levels[i]}. Number them.")
        return numbers, names, dataclasses.replace(layout, coded=False)
    if is_traced(numbers):
        found = [levels[i].find(titles[i], lax.stop_gradient(column(places[i]))) for i in todo]
        coded = jnp.stack([jnp.where(hit, index, jnp.nan) for index, hit in found], axis=1)
        return numbers.astype(arrays.float_dtype(numbers.dtype)).at[:, places[todo]].set(coded), names, layout
    narrow = numbers is not None and numbers.dtype == np.float32
    out = np.empty((len(column(0)), n), np.float32 if narrow else np.float64, order="F")
    for j in np.setdiff1d(np.arange(n), places[todo]):
        out[:, j] = arrays.as_numbers(table.title(j), column(j))[0]
    for i in todo:
        out[:, places[i]] = table.categorical(places[i]).codes(levels[i], strict=True)
    return out, names, layout


def _layout(n: int, kind: str | tuple[str, ...], fitted: int | None) -> Layout:
    checks.check_columns(n, n if fitted is None else fitted)
    if not isinstance(kind, str) and len(kind) != n:
        raise ValueError(f"X has {n:,} columns, but kind names {len(kind):,}.")
    return Layout(n, kind)


def _whole(X: Any, wanted: Names) -> Table:
    """Rows that are sparse, streamed or sharded. A column of theirs gives its distinct values alone."""
    X, names = checks.as_matrix(X, wanted, SPARSE)
    return Table(lambda j: validation.values_in(X, np.array([j]))[0], names, X.shape[1], X)


def require_codes(X: Any, kind: str | tuple[str, ...]) -> None:
    if not is_traced(X) and not all(map(is_codes, read(X, kind, None)[2].levels)):
        raise ValueError("X holds categories that are not small codes from 0 up. Pass categories=model.categories.")


def is_codes(levels: Labels) -> bool:
    return levels.values.dtype.kind in "iu" and np.array_equal(levels.values, np.arange(len(levels)))


def _found(column: Categorical) -> Labels:
    if column.declared is None and (marks := sorted(text.MISSING.intersection(column.words))):
        warn(
            f"{column.title} holds the text {marks[0]!r}, which counts as a category. If it means missing, make it a "
            "null (null_values= in Polars). If not, give the column a categorical type.",
            UserWarning,
        )
    if column.declared is None and (cause := text.likely_cause(None, column.words, len(column.index))):
        warn(f"{column.title} is taken as a category. {cause} Or give it a categorical type.", UserWarning)
    levels = column._replace(declared=column.declared and []).levels()  # sorted
    found = levels.values
    if found.dtype.kind in "biuf" and ((found >= 0) & (found < _CODES) & (found % 1 == 0)).all():
        return Labels(np.arange(int(found.max(initial=0)) + 1))
    return levels
