"""A fit with its data, run on many weights at once, in chunks that bound memory."""

import inspect
import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxml._core import hardware
from jaxml._core.data import frames, settings
from jaxml._core.data.sharded import Sharded
from jaxml._core.data.vectors import as_weights, check_length
from jaxml._core.model import Model
from jaxml._core.status import ConvergenceWarning, Info, Status, warn
from jaxml._core.tracing import is_traced

_SIZES = "k", "rank", "levels"


class Job:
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
        if isinstance(X, Sharded) or getattr(X, "_shards", None) is not None:
            raise TypeError("Folds and resamples are drawn on one host, so X must not be sharded.")
        if is_traced(sample_weight):
            raise TypeError("sample_weight decides the folds and the resamples, so it cannot be traced.")
        if "sample_weight" in getattr(fit, "keywords", {}):
            raise TypeError(
                "Pass sample_weight beside fit, not inside it, where the folds or resamples would replace it."
            )
        if frames.is_frame(X):
            frames.lined_up("X", X)
        self.fit, self.X, self.y, self.keywords = fit, X, y, keywords
        self.m = X.shape[0] if getattr(X, "shape", None) else len(X)
        if self.m < 2:
            raise ValueError(f"X has {self.m} rows, and at least two are needed.")
        self.sample_weight = sample_weight
        self.dtype = jax.dtypes.canonicalize_dtype(np.float64)
        self.w = as_weights(sample_weight, self.m, self.dtype)
        self.data = (X,) if y is None or not _takes_y(fit, {*keywords, *varied}) else (X, y)
        if len(self.data) == 1 and y is not None:
            if np.ndim(y) == 0:
                raise TypeError(f"y is {y!r}, and this fit takes no y. Give a size as a keyword, such as k={y!r}.")
            check_length("y", y, self.m, "X")

    def __call__(self, w: Any, setting: dict[str, Any]) -> Any:
        model = self.fit(*self.data, sample_weight=w, **self.keywords, **setting)
        if not isinstance(model, Model):
            raise TypeError(f"fit must give one of jaxml's models, not {type(model).__name__}.")
        return model

    def survey(self, numbers: dict[str, Any], others: dict[str, Any]) -> tuple[Any, int]:
        """The model, with shapes in place of its arrays, and how many fits may run at once. Nothing is computed."""
        lane = jax.ShapeDtypeStruct((self.m,), self.dtype), numbers
        traced, model = jax.make_jaxpr(lambda w, numbers: self(w, numbers | others), return_shape=True)(*lane)
        if not _reached_from(traced.jaxpr, traced.jaxpr.invars[:1]) & set(map(id, traced.jaxpr.outvars)):
            raise TypeError("fit takes sample_weight and does not use it, so it would see every row. Pass it on.")
        return model, max(hardware.platform().lanes // _lane_bytes(traced.jaxpr, self.m), 1)


def _takes_y(fit: Callable[..., Any], keywords: set[str]) -> bool:
    """If not, `y` is for the metric alone."""
    parameters = inspect.signature(fit).parameters.values()
    by_place = [each for each in parameters if each.kind not in (each.KEYWORD_ONLY, each.VAR_KEYWORD)]
    return any(each.kind is each.VAR_POSITIONAL for each in by_place) or (
        len(by_place) > 1 and by_place[1].name not in {*_SIZES, *keywords}
    )


def _reached_from(jaxpr: Any, sources: list[Any]) -> set[int]:
    """The identities of the variables that depend on `sources`."""
    reached = set(map(id, sources))
    for equation in jaxpr.eqns:
        if reached.intersection(map(id, equation.invars)):
            reached.update(map(id, equation.outvars))
    return reached


def _lane_bytes(jaxpr: Any, m: int) -> int:
    """What one fit does not share with the others: the arrays between its stages, and an allowance for those inside."""
    own = _reached_from(jaxpr, jaxpr.invars)
    held = sum(v.aval.size * v.aval.dtype.itemsize for e in jaxpr.eqns for v in e.outvars if id(v) in own)
    n = max([1, *(v.aval.shape[1] for e in jaxpr.eqns for v in e.invars if v.aval.shape[:-1] == (m,))])
    blocks = 4 * min(m * max(n, 32), hardware.platform().block)
    return 2 * held + 4 * (16 * m + blocks + m * n // 8 + 8 * min(m, n) ** 2)


def chunks(count: int, most: int) -> list[np.ndarray]:
    """The indices up to `count` in chunks of one size, which share a compiled program. The last index is repeated."""
    number = math.ceil(count / most)
    return list(np.minimum(np.arange(number * math.ceil(count / number)), count - 1).reshape(number, -1))


def joined(parts: list[Any], count: int) -> Any:
    """The results of `chunks` as one."""
    return parts[0] if len(parts) == 1 else jax.tree.map(lambda *a: jnp.concatenate(a)[:count], *parts)


def report(name: str, codes: Any, tol: Any) -> None:
    """Warn once about all the fits that did not converge, unless `tol=0` asked for a fixed number of steps."""
    if is_traced(codes, tol):
        return
    codes = np.asarray(codes)
    failed = codes[(codes != Status.CONVERGED) & ((codes != Status.MAX_STEPS) | (tol is None or bool(tol != 0)))]
    if failed.size:
        message = Info(failed, failed, failed, None).message  # type: ignore[arg-type]
        warn(f"{name}: {failed.size:,} of {codes.size:,} fits did not converge.\n{message}", ConvergenceWarning)
