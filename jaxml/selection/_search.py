"""The fits of a cross-validation, and their scores."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxml._core.backend.control import at_index
from jaxml._core.backend.namespace import in_numpy, xp
from jaxml._core.solve.status import Status
from jaxml.selection._folds import Fold
from jaxml.selection._job import Job, chunks, each_of, trials
from jaxml.selection._path import along_path
from jaxml.selection._scoring import Scoring, left_out


class Results(NamedTuple):
    """Each fit's score, whether that is undefined, and its status: `[folds, combinations, metrics or 1]`.

    A traced search with `folds="loo"` also keeps its `models`. They were fitted on all the rows, so no refit has to be
    compiled.
    """

    scores: Any
    undefined: Any
    codes: Any
    models: Any = None


@dataclasses.dataclass(frozen=True)
class Search:
    """`numbers` has, for each setting that may be traced, its value in each combination of those."""

    job: Job
    folds: list[Fold]
    scorings: list[Any]
    numbers: dict[str, Any]
    leaves_out: bool
    can_read: bool

    @property
    def count(self) -> int:
        return max(map(len, self.numbers.values()), default=1)

    def _arrays_of(self, fold: Fold, is_padded: bool) -> tuple[Any, Any, Any]:
        """The weights of its fit, the places of its test rows, and their weights."""
        size = max(len(each.test) for each in self.folds) if is_padded else len(fold.test)
        return fold.weights(self.job.w), *fold.held_out(self.job.w, size)

    def in_turn(self, others: dict[str, Any], folds_at_once: int) -> Results:
        """Each fold's fits one after another, along the penalty. `others` are the further settings."""
        job = self.job

        def of_fold(fold: Any) -> Results:
            w, *held_out = self._arrays_of(fold, False) if self.can_read else fold
            with trials():
                fit, prepared = job.on(w)

            def scored(model: Any) -> Results:
                own, rows = left_out(job, model, prepared) if self.leaves_out else (model, prepared)
                each = [scoring(own, rows, *held_out) for scoring in self.scorings]
                found = in_numpy(_results, each, model.info._code, getattr(rows, "is_lost", np.False_))
                return found._replace(models=model) if self.leaves_out and not self.can_read else found

            return along_path(job, fit, self.numbers, others, scored, self.can_read)

        folds = self.folds if self.can_read else [self._arrays_of(fold, True) for fold in self.folds]
        results = each_of(of_fold, folds, self.can_read, folds_at_once)
        return results._replace(scores=np.asarray(results.scores, np.float64)) if self.can_read else results

    def at_once(self, others: dict[str, Any]) -> Results:
        """The same for a concrete call, in chunks under `vmap`.

        Settings are mapped inside folds, so that what depends on the fold alone, such as a transform, is done once.
        """
        job, shape = self.job, (len(self.folds), self.count, len(self.scorings))
        scores, undefined, codes = np.empty(shape), np.zeros(shape, bool), np.empty((*shape[:2], 1), np.int32)
        numbers = {name: values.astype(job.dtype) for name, values in self.numbers.items()}
        most = job.most_at_once(job.first_fit({name: float(a[0]) for name, a in numbers.items()} | others))

        def of_fold(chosen: dict[str, Any], w: Any, places: Any, w_test: Any) -> tuple[Any, Any]:
            fit, prepared = job.on(w)

            def of_setting(setting: dict[str, Any]) -> tuple[Any, Any]:
                model = fit(setting | others)
                each = [f(model, prepared, places, w_test) if isinstance(f, Scoring) else model for f in self.scorings]
                return model.info._code, each

            return jax.vmap(of_setting)(chosen) if chosen else at_index(of_setting({}), None)

        for which in chunks(self.count, most):
            chosen = at_index(numbers, which)
            for some in chunks(len(self.folds), max(most // len(which), 1)):
                w, places, w_test = map(
                    np.stack, zip(*(self._arrays_of(self.folds[i], True) for i in some), strict=True)
                )
                (code, result), cells = (
                    jax.vmap(of_fold, (None, 0, 0, 0))(chosen, w, places, w_test),
                    np.ix_(some, which),
                )
                codes[cells] = (code := np.asarray(code))[..., None]
                for i, j in np.argwhere(code == Status.INVALID_INPUT)[:1]:  # outside vmap, the cause is named
                    job(w[i], at_index(chosen, j) | others)
                for k, (scoring, own) in enumerate(zip(self.scorings, result, strict=True)):
                    if isinstance(scoring, Scoring):
                        own, undefined[..., k][cells] = own
                    else:
                        tests = zip(own, places, w_test, strict=True)
                        own = [[scoring(one, None, *test)[0] for one in row] for row, *test in tests]
                    scores[..., k][cells] = own
        return Results(scores, undefined, codes)


def _results(each: list[tuple[Any, Any]], code: Any, is_lost: Any) -> Results:
    scores, undefined = (xp.stack([xp.asarray(a) for a in column]) for column in zip(*each, strict=True))
    return Results(xp.where(xp.any(is_lost), np.nan, scores), undefined, code[None])
