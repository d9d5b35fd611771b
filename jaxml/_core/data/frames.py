"""Data frames: their numbers, their names, and lining them up by name."""

from typing import Any

import numpy as np

Names = tuple[Any, ...] | None


def is_frame(data: Any) -> bool:
    return hasattr(data, "columns") or hasattr(data, "column_names")


def lined_up(name: str, frame: Any, wanted: Names = None) -> tuple[Any, Names]:
    """The frame as a narwhals table, with its column names. `wanted` picks and orders them."""
    import narwhals as nw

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
        raise ValueError(f"{name} lacks columns that the model was fitted on: {listed(missing)}.")
    return [place[column] for column in wanted]


def column_values(table: Any, place: int) -> np.ndarray:
    """One column of a table in its own type, missing values as NaN or `None`."""
    column = table[:, int(place)]
    if column.dtype.is_numeric() and not column.null_count():
        return column.to_numpy()
    return np.where(column.is_null().to_numpy(), None, np.array(column.to_list(), object))  # type: ignore[call-overload]


def declared_categories(frame: Any, wanted: Names = None) -> list[bool]:
    """Which columns of `lined_up` have a categorical type."""
    import narwhals as nw

    return [dtype in (nw.Categorical, nw.Enum) for dtype in lined_up("X", frame, wanted)[0].schema.values()]


def frame_values(name: str, frame: Any, wanted: Names = None) -> tuple[np.ndarray, Names]:
    """The columns of `lined_up` as an array of numbers, missing values as NaN, with their names."""
    import narwhals as nw

    table, names = lined_up(name, frame, wanted)
    schema = list(table.schema.values())
    if schema and all(dtype == schema[0] and dtype.is_float() for dtype in schema):
        values = table.to_numpy()
        if values.dtype.kind == "f":
            return values, names
    values = np.empty(table.shape, order="F")
    for i, (column, dtype) in enumerate(zip(table.columns, schema, strict=True)):
        try:
            if not (dtype.is_numeric() or dtype in (nw.Boolean, nw.Object, nw.Unknown)):
                raise TypeError
            values[:, i] = table[:, i].cast(nw.Float64).to_numpy()
        except (TypeError, ValueError):
            kind = "text" if dtype in (nw.String, nw.Object, nw.Categorical, nw.Enum) else "other"
            raise TypeError(
                f"{name} column {column!r} is not numeric: it holds {kind} values ({dtype}). "
                "Encode it as numbers, as features.encode does, or drop it."
            ) from None
    return values, names


def names_or_numbers(names: Names, n: int) -> tuple[Any, ...]:
    return tuple(f"x{j}" for j in range(n)) if names is None else names


def listed(items: Any, most: int = 6) -> str:
    """A few of `items`, for a message."""
    shown = [repr(item.item() if isinstance(item, np.generic) else item) for item in items[:most]]
    return ", ".join(shown) + (f" and {len(items) - most:,} more" if len(items) > most else "")
