"""Messages for the keywords that users bring from scikit-learn."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

# For each of scikit-learn's keywords, those of jaxml's that may stand for it, with how.
_OURS = {
    "C": ["l2=1/C"],
    "alpha": ["l2 (or l1=m*alpha, for the lasso)", "smoothing"],
    "contamination": ["false_alarm_rate"],
    "covariance_type": ["covariance"],
    "cv": ["folds"],
    "drop": ["drop_first"],
    "l1_ratio": ["l1 and l2"],
    "labels": ["classes"],
    "max_iter": ["max_steps"],
    "n_clusters": ["k"],
    "n_components": ["k", "components", "rank", "landmarks"],
    "n_init": ["restarts"],
    "n_resamples": ["resamples"],
    "n_splits": ["folds"],
    "param_grid": ["grid"],
    "penalty": ["l2 and l1", "C"],
    "pos_label": ["positive"],
    "random_state": ["key"],
    "reg_param": ["shrinkage"],
    "scoring": ["metric"],
    "seed": ["key"],
    "solver": ["optimizer, though the default needs no choosing"],
    "verbose": ["progress"],
    "weights": ["sample_weight"],
}


def names_our_keywords(function: F) -> F:
    """When `function`, or a fit that it calls, refuses one of scikit-learn's keywords, say which to use."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except TypeError as error:
            own = inspect.signature(function).parameters
            for given in keywords:
                ours = [
                    how for how in _OURS.get(given, ()) if how.replace("=", " ").replace(",", " ").split()[0] in own
                ]
                if ours and f"unexpected keyword argument {given!r}" in str(error):
                    raise TypeError(f"{function.__name__}() takes no keyword {given!r}. Use {ours[0]}.") from None
            raise

    return cast(F, call)
