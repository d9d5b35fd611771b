"""Fits along a penalty, each of which starts from the optimum of the last."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxml._chain import PREPARE
from jaxml._core.backend.control import at_index, stacked, stop_gradient, zeros_from
from jaxml._core.backend.namespace import in_numpy, xp
from jaxml._core.inputs import arrays
from jaxml._core.inputs.calls import on_whole_rows
from jaxml._core.inputs.results import can_be_read
from jaxml._core.linear.objective import Linear
from jaxml.selection._inputs import last_of
from jaxml.selection._job import Job, report, trials

T = TypeVar("T")
_PENALTIES = {"l1": -1, "l2": -1, "C": 1}  # and the sign that sorts the strongest first


@on_whole_rows
def path(fit: Callable[..., Any], X: Any, y: Any = None, *, grid: Mapping[str, Any], **keywords: Any) -> Any:
    """A batch of models, one for each value of a penalty, in the order given.

    They are solved from the strongest penalty down, and a linear model starts from the last optimum. That compiles no
    more than one fit does, also under `jit`, `vmap` or `grad`.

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
    (one, _), can_read = job.on(w), can_be_read(X, y, w, values, keywords)
    models = jax.device_put(along_path(job, one, {name: values}, {}, lambda model: model, can_read))
    report("path", models.info._code, job.keyword("tol"))
    return models


def along_path(
    job: Job,
    fit: Callable[[dict[str, Any]], Any],
    numbers: dict[str, Any],
    others: dict[str, Any],
    use: Callable[[Any], T],
    can_read: bool,
) -> T:
    """`use(model)`, stacked, for the fit at each place of the vectors in `numbers`, with the `others` as they are. The
    fits do not warn. If the results can be read, Python makes each call, so that it is concrete."""
    penalty = next((name for name in _PENALTIES if name in numbers), None)
    count = max(map(len, numbers.values()), default=1)

    def step(start: Linear | None, setting: dict[str, Any]) -> tuple[Linear | None, T]:
        with trials():
            # With no penalty there may be many solutions, and the start would pick one.
            init = {} if start is None else {"init": in_numpy(_zero_unless, setting[penalty] > 0, start)}  # type: ignore[index]
            model = fit(init | setting | others)
        result = use(model)
        if penalty is None or not _starts_warm(job, model, setting | others):
            return None, result
        return in_numpy(_zero_unless, model.info.converged, stop_gradient(last_of(model).params)), result

    # Each path in turn, from its strongest penalty.
    keys = (
        []
        if penalty is None
        else [_PENALTIES[penalty] * numbers[penalty], *(a for name, a in numbers.items() if name != penalty)]
    )
    order = in_numpy(lambda keys: xp.lexsort(keys) if keys else np.arange(count), keys)
    if can_read:
        start, results = None, {}
        for place in order.tolist():
            start, results[place] = step(start, {name: values[place].item() for name, values in numbers.items()})
        return stacked(jax.device_get([results[place] for place in range(count)]))
    ordered = {name: jnp.asarray(values)[order] for name, values in numbers.items()}
    first = zeros_from(lambda setting: step(None, setting)[0], at_index(ordered, 0)) if penalty else None
    return at_index(lax.scan(step, first, ordered, count)[1], jnp.argsort(order))


def _zero_unless(is_useful: Any, params: Linear) -> Linear:
    return jax.tree.map(lambda a: xp.where(is_useful, a, 0), params)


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
