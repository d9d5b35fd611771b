"""What the pictures share."""

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_POINTS = 20_000
MOST_ENTRIES = 12


def axes_of(ax: "Axes | None", height: float = 0) -> "Axes":
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    width, usual = plt.rcParams["figure.figsize"]
    return plt.subplots(figsize=(width, height or usual), layout="constrained")[1]


def require(model: Any, attribute: str, what: str) -> None:
    if not hasattr(model, attribute):
        raise TypeError(f"This picture is of {what}, not of a {type(model).__name__}.")
    if model.batch_shape:
        raise TypeError("This picture is of one model, and this is a batch. Pick one, as in model[0].")


def colours_for(count: int) -> np.ndarray:
    from matplotlib import colormaps

    if count <= 10:
        return colormaps["tab10"](np.arange(count))
    return colormaps["turbo"](np.arange(count) * 0.618034 % 1)


def scatter(ax: "Axes", points: np.ndarray, of: int, **style: Any) -> Any:
    """Some of `points`, which are among `of` rows."""
    style = {"s": np.clip(8000 / max(of, 1), 2, 16), "linewidths": 0, "rasterized": of > 5000} | style
    return ax.scatter(*points[:: max(-(-of // MOST_POINTS), 1)].T, **style)


def legend(ax: "Axes", handles: list[Any], texts: Any, **style: Any) -> None:
    """Users' text is set afterwards, since matplotlib would typeset dollar signs, and hide a leading underscore."""
    if len(handles) <= MOST_ENTRIES:
        box = ax.legend(handles, ["entry"] * len(handles), **style)
        for entry, text in zip(box.get_texts(), texts, strict=True):
            entry.set(text=str(text), parse_math=False)


def titled(ax: "Axes", across: Any, up: Any) -> "Axes":
    ax.set_xlabel(str(across), parse_math=False)
    ax.set_ylabel(str(up), parse_math=False)
    return ax
