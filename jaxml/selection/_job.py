"""A fit with its data, as a function of the weights, and how many such fits may run at once."""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxml._chain import PREPARE, Adjust, Chain, Prepared
from jaxml._core.backend import platform
from jaxml._core.backend.control import stacked
from jaxml._core.backend.namespace import with_value, xp
from jaxml._core.backend.programs import compiled
from jaxml._core.info import IS_TRIAL, ConvergenceWarning, Info, warn
from jaxml._core.inputs import frames, settings
from jaxml._core.inputs.results import as_numpy
from jaxml._core.inputs.vectors import as_weights, check_length
from jaxml._core.model import Model
from jaxml._core.solve.status import Status, succeeded
from jaxml.features._steps import ignores_weights
from jaxml.kmeans import Sweep

T = TypeVar("T")
_SIZES = "k", "rank", "levels"


class Data:
    """Rows on one host, with the `keywords` of their fit."""

    def __init__(self, X: Any, y: Any, sample_weight: Any, keywords: dict[str, Any]) -> None:
        if getattr(X, "_shards", None) is not None:
            raise TypeError("Folds and resamples are drawn on one host, so X must not be sharded.")
        if frames.is_frame(X):
            frames.lined_up("X", X)
        self.X, self.y, self.keywords = X, y, keywords
        self.m = X.shape[0] if getattr(X, "shape", None) else len(X)
        if self.m < 2:
            raise ValueError(f"X has {self.m} rows, and at least two are needed.")
        self.sample_weight = sample_weight
        self.dtype = jax.dtypes.canonicalize_dtype(np.float64)
        self.w = as_weights(sample_weight, self.m, self.dtype)

    @property
    def known_w(self) -> np.ndarray:
        """The weights that folds are drawn by. Traced ones count as 1."""
        return np.ones(self.m, self.dtype) if as_numpy(self.w) is None else self.w

    def keyword(self, name: str) -> Any:
        return self.keywords.get(name)


class Job(Data):
    """`fit(X, y, **keywords)`, as a function of the weights. `varied` are the names of further keywords."""

    def __init__(
        self, fit: Any, X: Any, y: Any, sample_weight: Any, keywords: dict[str, Any], varied: Collection[str] = ()
    ) -> None:
        if not callable(fit):
            raise TypeError(f"fit must be a function, such as logistic.fit, not {type(fit).__name__}.")
        if not settings.takes(fit, "sample_weight"):
            raise TypeError(
                "fit must take sample_weight, which is how rows are held out. Give it its settings as further "
                "keywords or with functools.partial, or pass sample_weight on."
            )
        if "sample_weight" in getattr(fit, "keywords", {}):
            raise TypeError(
                "Pass sample_weight beside fit, not inside it, where the folds or resamples would replace it."
            )
        super().__init__(X, y, sample_weight, keywords)
        self.fit = fit
        self.data = (X,) if y is None or not _takes_y(fit, {*keywords, *varied}) else (X, y)
        if len(self.data) == 1 and y is not None:
            if np.ndim(frames.plain(y)) == 0:
                raise TypeError(f"y is {y!r}, and this fit takes no y. Give a size as a keyword, such as k={y!r}.")
            check_length("y", y, self.m, "X")

    def keyword(self, name: str) -> Any:
        """It may be bound in a `functools.partial`, also in one that ends a chain."""
        default = getattr(inspect.signature(self.fit).parameters.get(name), "default", None)
        bound = getattr(self.fit, "keywords", {}).get(name, None if default is inspect.Parameter.empty else default)
        return self.keywords.get(name, bound)

    def __call__(self, w: Any, setting: dict[str, Any]) -> Any:
        return self.on(w)[0](setting)

    def on(self, w: Any, adjust: Adjust | None = None) -> tuple[Callable[[dict[str, Any]], Any], Prepared | None]:
        """The fit with weights `w`, as a function of further keywords. A chain runs its first steps now."""
        prepared = (
            PREPARE[self.fit](self.X, w, adjust) if inspect.isfunction(self.fit) and self.fit in PREPARE else None
        )
        bound = functools.partial(self.fit, self.X, sample_weight=w) if prepared is None else prepared.fit

        def fit(setting: dict[str, Any]) -> Any:
            model = bound(*self.data[1:], **self.keywords, **setting)
            model = model.best_model if isinstance(getattr(model, "steps", [model])[-1], Sweep) else model
            if not isinstance(model, Model):
                raise TypeError(f"fit must give one of jaxml's models, not {type(model).__name__}.")
            return model

        return fit, prepared

    def first_fit(self, setting: dict[str, Any]) -> Any:
        """A fit of all the rows, which shows what kind of model it gives, and names any fault in the data."""
        with trials():
            model = self(self.w, setting)
            if ignores_weights(lambda sample_weight: self(sample_weight, setting), self.m, model):
                raise TypeError("fit takes sample_weight and does not use it, so it would see every row. Pass it on.")
        return model

    def folds_at_once(self, model: Any) -> int:
        """In a traced call. A CPU is quickest with one at a time."""
        return 1 if platform.current().has_caches else self.most_at_once(model)

    def most_at_once(self, model: Any) -> int:
        """How many fits like `model` the memory for one `vmap` holds."""
        steps = models_in(model)
        n, m = max(step._sizes().get("features", 1) for step in steps), self.m
        # Lanes share X, unless something before the last step transforms it with the weights.
        module = getattr(getattr(self.fit, "func", self.fit), "__module__", None) or ""
        is_plain = module.startswith("jaxml.") and not isinstance(model, Chain)
        copies = 1 / 8 if is_plain and model._GAINS_FROM_VMAP else 3 * len(getattr(model, "steps", [model]))
        sizes = steps[-1]._sizes()
        per_row = 16 * max(len(sizes.get("classes", ())) // 2, sizes.get("rank", 0) // 4, 1) + copies * n
        blocks = 4 * min(m * max(n, 32), platform.current().block)
        numbers = m * per_row + blocks + 8 * min(m, n) ** 2 + 16 * sum(leaf.size for leaf in jax.tree.leaves(model))
        return max(int(platform.current().lanes // (numbers * model.info.cost.dtype.itemsize)), 1)


def each_of(function: Callable[[Any], T], items: list[Any], can_read: bool, at_once: int = 1) -> T:
    """The results of `function`, stacked. If they can be read, Python makes each call, so that it is concrete.
    Otherwise the items have one shape, and a compiled loop takes them, unless all fit `at_once`."""
    if can_read:
        return stacked([jax.device_get(function(item)) for item in items])
    batch = jax.tree.map(lambda *parts: jnp.stack(parts), *items)
    return jax.vmap(function)(batch) if at_once >= len(items) else lax.map(function, batch)


def models_in(model: Any) -> list[Any]:
    return [step for step in getattr(model, "steps", [model]) if isinstance(step, Model)]


def with_groups(fit: Any, keywords: dict[str, Any], groups: Any) -> dict[str, Any]:
    """A fit that has folds or groups of its own gets them too."""
    is_wanted = groups is not None and callable(fit) and "groups" in inspect.signature(fit).parameters
    return keywords | {"groups": groups} if is_wanted else keywords


def trials() -> contextlib.AbstractContextManager[None]:
    """Around concrete fits that must not warn, since `report` speaks for them all."""
    return with_value(IS_TRIAL, True)


def _takes_y(fit: Callable[..., Any], keywords: set[str]) -> bool:
    """If not, `y` is for the metric alone."""
    parameters = inspect.signature(fit).parameters.values()
    by_place = [each for each in parameters if each.kind not in (each.KEYWORD_ONLY, each.VAR_KEYWORD)]
    return any(each.kind is each.VAR_POSITIONAL for each in by_place) or (
        len(by_place) > 1 and by_place[1].name not in {*_SIZES, *keywords}
    )


def chunks(count: int, most: int) -> list[np.ndarray]:
    """The indices up to `count` in chunks of one size, which share a compiled program. The last index is repeated."""
    number = math.ceil(count / most)
    return list(np.minimum(np.arange(number * math.ceil(count / number)), count - 1).reshape(number, -1))


@compiled
def joined(parts: list[Any], count: int) -> Any:
    """The results of `chunks` as one."""
    return parts[0] if len(parts) == 1 else jax.tree.map(lambda *a: xp.concatenate(a)[:count], *parts)


def report(name: str, codes: Any, tol: Any) -> None:
    """Warn once about all the fits that did not converge, unless `tol=0` asked for a fixed number of steps."""
    if (known := as_numpy((codes, tol))) is None:
        return
    codes = np.asarray(known[0])
    failed = codes[~succeeded(codes) & ((codes != Status.MAX_STEPS) | (tol is None or bool(tol != 0)))]
    if failed.size:
        message = Info(failed, failed, failed, None).message  # type: ignore[arg-type]
        warn(f"{name}: {failed.size:,} of {codes.size:,} fits did not converge.\n{message}", ConvergenceWarning)
