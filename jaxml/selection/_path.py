"""Fits along a penalty, each of which starts from the optimum of the last."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from jaxml._chain import PREPARE
from jaxml._core.backend.control import stacked
from jaxml._core.inputs import arrays
from jaxml._core.inputs.calls import on_whole_rows
from jaxml._core.inputs.results import can_be_read
from jaxml._core.linear.objective import Linear
from jaxml.selection._job import Job, report, trials
from jaxml.selection._scoring import last_of

_PENALTIES = "l1", "l2"


@on_whole_rows
def path(fit: Callable[..., Any], X: Any, y: Any = None, *, grid: Mapping[str, Any], **keywords: Any) -> Any:
    """A batch of models, one for each value of a penalty, in the order given.

    They are solved from the strongest penalty down, and a linear model starts from the last optimum. That compiles no
    more than one fit does. Under `jit`, `vmap` or `grad` they are the lanes of a `vmap`.

    Args:
        fit: a model's `fit`, a chain, or any function like them that takes `sample_weight`.
        grid: one setting and its values, as in `{"l1": [10, 1, 0.1]}`.
        keywords: passed on to `fit`.
    """
    if not isinstance(grid, Mapping) or len(grid) != 1:
        raise TypeError(f"grid must map one setting to its values, as in {{'l1': [10, 1, 0.1]}}, not {grid!r}.")
    ((name, values),) = grid.items()
    if name in keywords:
        raise TypeError(f"{name} is an argument of the call, so it cannot also be in grid.")
    w = keywords.pop("sample_weight", None)
    job, values = Job(fit, X, y, w, keywords, grid), arrays.as_array(values)
    if values.ndim != 1 or not len(values) or values.dtype.kind not in "iuf":
        raise ValueError(f"grid[{name!r}] must be a list of numbers, with at least one.")
    one, _ = job.on(w)
    if not can_be_read(X, y, w, values, keywords):
        return jax.vmap(lambda value: one({name: value}))(values)
    found = dict(along_path(job, one, [{name: value} for value in values.tolist()]))
    models = jax.device_put(stacked(jax.device_get([found[place] for place in range(len(values))])))
    report("path", models.info._code, job.keyword("tol"))
    return models


def along_path(
    job: Job, fit: Callable[[dict[str, Any]], Any], settings: list[dict[str, Any]]
) -> Iterator[tuple[int, Any]]:
    """The place of each of the `settings`, and its concrete fit, which does not warn."""
    varied = [name for name in _PENALTIES if all(isinstance(each.get(name), int | float) for each in settings)][:1]
    paths: dict[Any, list[int]] = {}
    for place, setting in enumerate(settings):
        paths.setdefault(tuple(id(value) for name, value in setting.items() if name not in varied), []).append(place)
    for places in paths.values():
        start: dict[str, Any] = {}
        for place in sorted(places, key=lambda place: [-settings[place][name] for name in varied]):
            with trials():
                # With no penalty there may be many solutions, and the start would pick one.
                model = fit((start if all(settings[place][name] for name in varied) else {}) | settings[place])
            is_useful = varied and _starts_warm(job, model, settings[place]) and model.info.converged
            start = {"init": last_of(model).params} if is_useful else {}
            yield place, model


def is_linear(model: Any) -> bool:
    return isinstance(getattr(last_of(model), "params", None), Linear)


def _starts_warm(job: Job, model: Any, setting: Mapping[str, Any]) -> bool:
    """Whether `init` shortens a fit like `model`, and leaves its result as it is."""
    fit, last = getattr(job.fit, "func", job.fit), last_of(model)
    is_own = inspect.isfunction(fit) and (fit.__module__.startswith("jaxml.") or fit in PREPARE)
    is_plain = all(setting.get(name, job.keyword(name)) is None for name in ("init", "optimizer"))
    runs_to_the_end = not {"max_steps", "tol"} & {*setting, *job.keywords, *getattr(job.fit, "keywords", {})}
    if not (is_own and is_plain and runs_to_the_end and is_linear(model)):
        return False
    # From 0, a wide table under `l2` alone is solved in a basis of its rows.
    return len(last.coef) <= job.m or setting.get("l1", job.keyword("l1")) is not None
