"""Transforms and a last model as one fit."""

import contextlib
import dataclasses
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxml._core.backend.control import pytree
from jaxml._core.backend.namespace import with_value
from jaxml._core.inputs import checks
from jaxml._core.inputs.frames import Names
from jaxml._core.inputs.labels import Labels
from jaxml._core.model import Model
from jaxml._core.saved import saved_as
from jaxml.features._steps import Function, fitted, named, through, worst
from jaxml.kmeans import Sweep

# The methods of models whose first argument is `X`.
_OF_ROWS = {"predict", "predict_proba", "decision_function", "transform", "log_prob", "mahalanobis"}
_OF_ROWS |= {"anomaly_score", "explain", "aic", "bic", "summary", "calibrate", "leave_one_out", "encode", "search"}


Adjust = Callable[[int, Any, Any], Any]  # from a step's place, its model and its input, the model to use instead


def chain(*fits: Callable[..., Any]) -> Callable[..., "Chain"]:
    """One fit, in which each of `fits` sees `X` as the ones before it have transformed it.

    The last takes `y` and the keywords, and all take `sample_weight`, so nothing is learnt from a row of weight 0.
    Give the others their settings with `functools.partial`. A step that returns a table instead of a model is applied
    to new rows as it is, so it must treat each row on its own.

    >>> import jaxml
    >>> fit = jaxml.chain(jaxml.features.encode, jaxml.features.standardize, jaxml.logistic.fit)
    >>> model = fit([["a", 1.0], ["a", None], ["b", 5.0], ["b", 7.0]], ["no", "no", "yes", "yes"], l2=0.5)
    >>> model.predict([["b", None]]).tolist(), model.coef.shape
    (['yes'], (3,))
    """
    if not fits:
        raise TypeError("chain needs at least one fit.")
    for place, step in enumerate(fits):
        if not callable(step):
            raise TypeError(f"Step {place} of the chain must be a fit, such as features.standardize, not {step!r}.")

    def fit(X: Any, *arguments: Any, sample_weight: Any = None, **keywords: Any) -> Chain:
        return prepare(X, sample_weight).fit(*arguments, **keywords)

    def prepare(X: Any, sample_weight: Any, adjust: Adjust | None = None) -> Prepared:
        weights = {} if sample_weight is None else {"sample_weight": sample_weight}
        steps, names = [], None
        for place, each in enumerate(fits[:-1]):
            with _in_step(place, each), with_value(checks.STEP_INPUT, checks.Named(X, names)):
                step, X = fitted(
                    f"Step {place} of the chain", each, X, names, weights, adjust and functools.partial(adjust, place)
                )
            steps.append(step)
            names = getattr(step, "output_names", None)
        return Prepared(tuple(steps), X, names, functools.partial(fits[-1], X), weights)

    fit.__signature__ = inspect.signature(fits[-1])  # type: ignore[attr-defined]
    PREPARE[fit] = prepare
    return fit


# For each chain, its steps before the last. Cross-validation runs them once for all the settings of a fold.
PREPARE: "weakref.WeakKeyDictionary[Any, Callable[..., Prepared]]" = weakref.WeakKeyDictionary()


class Prepared(NamedTuple):
    """The fitted steps before the last, `X` and its names after them, and the last fit with that `X` bound."""

    steps: tuple[Any, ...]
    X: Any
    names: Names
    last_fit: Callable[..., Any]
    weights: dict[str, Any]

    def fit(self, *arguments: Any, **keywords: Any) -> "Chain":
        with with_value(checks.STEP_INPUT, checks.Named(self.X, self.names)):
            last = self.last_fit(*arguments, **self.weights, **keywords)
        if isinstance(last, Sweep):
            return self._of_sweep(last)
        if not isinstance(last, Model):
            raise TypeError(f"The last step of a chain must give a model, not {type(last).__name__}.")
        steps = *self.steps, *(last.steps if isinstance(last, Chain) else [named(last, self.names)])
        code = worst([step.info._code for step in steps if isinstance(step, Model)])
        return Chain(dataclasses.replace(last.info, _code=code), steps)

    def _of_sweep(self, sweep: Sweep) -> "Chain":
        sweep = dataclasses.replace(sweep, models=tuple(named(model, self.names) for model in sweep.models))
        info = (sweep.best_model if isinstance(sweep.best, int) else sweep.models[-1]).info
        code = worst([step.info._code for step in (*self.steps, *sweep.models) if isinstance(step, Model)])
        return Chain(dataclasses.replace(info, _code=code), (*self.steps, sweep))


class UntraceableStepError(TypeError):
    """A step of a chain needs the values of a table that is traced."""


@contextlib.contextmanager
def _in_step(place: int, step: Any) -> Iterator[None]:
    """Name the step in an error."""
    function = getattr(step, "func", step)
    title = f"Step {place} of the chain, {getattr(function, '__name__', function)},"
    try:
        yield
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise UntraceableStepError(
            f"{title} needs the values of its table, which are traced here, as they are in a bootstrap and under jit, "
            "vmap or grad. Write it with jax.numpy in place of NumPy, or make it the first step."
        ) from error
    except Exception as error:
        error.add_note(f"{title} raised this.")
        raise


@saved_as("Chain")
@pytree
class Chain(Model):
    """The fitted `steps`. It has the attributes and the methods of the last, and transforms `X` for them first.

    So `coef` is in the units of the transformed columns, whose names are `steps[-1].feature_names`. If it ends in
    a sweep, `best_model` and `models` are chains, and its methods are those of the best.
    """

    steps: tuple[Any, ...]

    @property
    def feature_names(self) -> Names:
        """Those of the frame that the chain was fitted on, or `None`."""
        return getattr(self.steps[0], "feature_names", None)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "steps":
            raise AttributeError(name)
        if isinstance(sweep := self.steps[-1], Sweep):
            if name in ("best_model", "models"):
                return self._at(sweep.best_model) if name == "best_model" else tuple(map(self._at, sweep.models))
            return getattr(sweep if hasattr(Sweep, name) or name in vars(sweep) else self.best_model, name)
        found = getattr(self.steps[-1], name)
        if name in _OF_ROWS:
            return functools.wraps(found)(functools.partial(self._of_rows, name))
        if name in ("with_threshold", "with_params"):
            return lambda *given, **options: self._ending_in(found(*given, **options))
        if name in ("inverse_transform", "sample"):
            inverses = [step.inverse_transform for step in self.steps[-2::-1]]
            return lambda *given, **options: functools.reduce(
                lambda Z, undo: undo(Z), inverses, found(*given, **options)
            )
        return found

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *(name for name in dir(self.steps[-1]) if hasattr(self, name))]

    def __repr__(self) -> str:
        return f"Chain({', '.join(map(repr, self.steps))})"

    def __str__(self) -> str:
        return f"{self!r}\n\n{self.steps[-1]}" if isinstance(self.steps[-1], Sweep) else repr(self)

    def _prepared(self, X: Any, sample_weight: Any) -> Any:
        """`X` as the last model sees it."""
        for place, step in enumerate(self.steps[:-1]):
            with _in_step(place, step if isinstance(step, Function) else type(step)):
                X = through(step, X, sample_weight)
        return X

    def _of_rows(self, method: str, X: Any, *arguments: Any, **keywords: Any) -> Any:
        last = self.steps[-1]
        if self.batch_shape and method != "summary":
            return self._of_batch(method, X, arguments, keywords)
        if self.batch_shape:
            return last.summary(X, *arguments, **keywords)  # which refuses a batch
        weights = (
            inspect.signature(getattr(last, method)).bind(X, *arguments, **keywords).arguments.get("sample_weight")
        )
        result = getattr(last, method)(self._prepared(X, weights), *arguments, **keywords)
        return self._ending_in(result) if isinstance(result, Model) else result

    def _of_batch(self, method: str, X: Any, arguments: Any, keywords: Any) -> Any:
        """Each model transforms `X` in its own way. Labels are indices meanwhile, since JAX may not hold them."""
        last = self.steps[-1]
        if method == "predict" and last._ROLE == "classifier" and last._labels.for_jax() is None:
            indexed = self._ending_in(dataclasses.replace(last, _labels=Labels(np.arange(len(last.classes)))))
            return last._labels.decode(indexed._of_batch(method, X, arguments, keywords))
        return jax.vmap(lambda one: one._of_rows(method, X, *arguments, **keywords))(self)

    @property
    def _interchangeable(self) -> int:
        return getattr(self.steps[-1], "_interchangeable", 0)

    def _signature(self, X: Any, sample_weight: Any) -> Any:
        return self.steps[-1]._signature(self._prepared(X, sample_weight), sample_weight)

    def _reordered(self, order: Any, signs: Any) -> "Chain":
        return self._ending_in(self.steps[-1]._reordered(order, signs))

    def _at(self, model: Model) -> "Chain":
        """With one `model` of the sweep that ends it."""
        return Chain(model.info, (*self.steps[:-1], model))

    def _ending_in(self, last: Model) -> "Chain":
        return Chain(self.info, (*self.steps[:-1], last))
