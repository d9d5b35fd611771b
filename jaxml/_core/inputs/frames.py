"""Data frames and their columns, from pandas, Polars or Arrow: their values, their names, and lining them up."""

import sys
from typing import Any

import numpy as np

from jaxml._core.inputs import text
from jaxml._core.inputs.text import listed

Names = tuple[Any, ...] | None


def is_frame(data: Any) -> bool:
    return hasattr(data, "columns") or hasattr(data, "column_names")


def lined_up(name: str, frame: Any, wanted: Names = None) -> tuple[Any, Names]:
    """The frame as a narwhals table, with its column names. `wanted` picks and orders them."""
    import narwhals.stable.v2 as nw

    if (arrow := sys.modules.get("pyarrow")) and isinstance(frame, arrow.RecordBatch):
        frame = arrow.Table.from_batches([frame])
    try:
        table = nw.from_native(frame, eager_only=True)
    except TypeError as error:
        raise TypeError(f"{name} must be a frame in memory. Collect a lazy one first. ({error})") from None
    except nw.exceptions.DuplicateError as error:
        raise ValueError(f"{name} has columns of the same name. Rename them. {error}") from None
    names = tuple(table.columns)
    return (table, names) if (order := order_of(name, names, wanted)) is None else (table[:, order], wanted)


def order_of(name: str, names: Names, wanted: Names) -> list[int] | None:
    """The places of `wanted` among `names`, or `None` if the columns are to be taken as they are."""
    if names is None or wanted is None or names == wanted:
        return None
    if names == tuple(range(len(names))) and not set(wanted) <= set(names):  # pandas numbers unnamed columns
        return None
    place = {column: i for i, column in enumerate(names)}
    if missing := [column for column in wanted if column not in place]:
        hint = text.unsplit(names[0]) if len(names) == 1 else None
        if pair := text.two_spellings([*missing, *(set(names) - set(wanted))]):
            hint = f"The names {pair} differ only in capitals or spaces."
        raise ValueError(f"{name} lacks columns that the model was fitted on: {listed(missing)}. {hint or ''}".strip())
    return [place[column] for column in wanted]


def as_series(values: Any) -> Any:
    """A narwhals series, or `None` if `values` is not one column of pandas', Polars' or Arrow's."""
    if not (hasattr(values, "to_numpy") and hasattr(values, "__len__")) or is_frame(values):
        return None
    import narwhals.stable.v2 as nw

    pandas, arrow = sys.modules.get("pandas"), sys.modules.get("pyarrow")
    if pandas and isinstance(values, pandas.Index | pandas.api.extensions.ExtensionArray):
        values = pandas.Series(values.to_flat_index() if isinstance(values, pandas.Index) else values)
    elif arrow and isinstance(values, arrow.Array):
        values = arrow.chunked_array([values])
    series = nw.from_native(values, series_only=True, pass_through=True)
    return series if isinstance(series, nw.Series) else None


def plain(values: Any) -> Any:
    """A series or a masked array as `series_values` gives it, and anything else as it is."""
    if isinstance(values, np.ma.MaskedArray):
        return _with_gaps(values.compressed(), np.ma.getmaskarray(values)) if np.ma.is_masked(values) else values.data
    return values if (series := as_series(values)) is None else series_values(series)


def series_values(series: Any) -> np.ndarray:
    """The values in their own type. A null is NaN among floats, NaT among times, or an object that `is_missing`."""
    import narwhals.stable.v2 as nw

    is_wide = series.dtype in (nw.Int128, nw.UInt128)
    if is_wide or series.dtype in (nw.String, nw.Binary, nw.Object, nw.List, nw.Array, nw.Struct):
        return np.fromiter(series.to_list(), object, len(series))
    # The nulls are taken out first. Beside them, a library would round integers or fill in a category.
    present = series.drop_nulls() if series.null_count() else series
    values = np.asarray(present.to_native())
    return values if present is series else _with_gaps(values, series.is_null().to_numpy())


def is_missing(value: Any) -> bool:
    # Only a missing value fails to equal itself; pandas' NA answers with itself.
    return value is None or type(value == value) not in (bool, np.bool_) or value != value


def _with_gaps(present: np.ndarray, missing: np.ndarray) -> np.ndarray:
    blank = {"f": np.nan, "c": np.nan, "M": "NaT", "m": "NaT"}.get(present.dtype.kind)
    values = np.full((*missing.shape, *present.shape[1:]), blank, object if blank is None else present.dtype)
    values[~missing] = present
    return values


def holds_numbers(series: Any) -> bool:
    """Whether it is numeric, all null, or a column of Python objects none of which is text. narwhals reports pandas'
    objects as text if they start with nulls, so there the values decide."""
    import narwhals.stable.v2 as nw

    if series.dtype.is_numeric() or series.dtype == nw.Boolean or series.null_count() == len(series):
        return True
    is_guess = series.dtype in (nw.Object, nw.Unknown) or (
        series.dtype == nw.String and getattr(series.to_native(), "dtype", None) is np.dtype(object)
    )
    return is_guess and not any(isinstance(value, str) for value in series.to_list())


def declared_order(series: Any, even_unordered: bool = False) -> list[Any] | None:
    """The categories of an ordered categorical series, `[]` for an unordered one, and `None` for any other type.

    With `even_unordered`, those of any pandas categorical. The other libraries list theirs as they met them.
    """
    import narwhals.stable.v2 as nw

    if series.dtype not in (nw.Categorical, nw.Enum):
        return None
    if series.dtype == nw.Enum:
        return list(series.dtype.categories)
    native = series.to_native()
    if even_unordered and hasattr(getattr(native, "dtype", None), "categories") and series.implementation.is_pandas():
        return native.dtype.categories.tolist()
    arrow_type = native.type if series.implementation.is_pyarrow() else getattr(native.dtype, "pyarrow_dtype", None)
    if not getattr(arrow_type, "ordered", False):
        return []
    column = series.to_arrow()
    return (column.combine_chunks() if hasattr(column, "chunks") else column).dictionary.to_pylist()


def names_or_numbers(names: Names, n: int) -> tuple[Any, ...]:
    return tuple(f"x{j}" for j in range(n)) if names is None else names
