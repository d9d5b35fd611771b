"""The table of a classifier's results by class."""

import dataclasses
from typing import Any

import numpy as np

from jaxml._core.inputs import settings
from jaxml._core.inputs.text import listed
from jaxml._core.tables import Table, Tabular
from jaxml.metrics._labels import indexed
from jaxml.metrics._undefined import note


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Report(Tabular):
    """A row for each of `classes`. It prints as a table.

    Attributes:
        support: each class's true count, or its sum of `sample_weight`.
    """

    classes: np.ndarray
    precision: np.ndarray
    recall: np.ndarray
    f1: np.ndarray
    support: np.ndarray
    accuracy: float

    def to_dict(self) -> dict[str, list[Any]]:
        """The table's columns, as `pd.DataFrame` and `pl.DataFrame` take them."""
        numbers = "precision", "recall", "f1", "support"
        return {"class": self.classes.tolist()} | {name: getattr(self, name).tolist() for name in numbers}

    def _table(self) -> Table:
        macro, weighted = self.f1.mean(), np.average(self.f1, weights=self.support)
        note = f"Accuracy {self.accuracy:.3f}. The mean F1 is {macro:.3f}, or {weighted:.3f} weighted by support."
        return Table(self.to_dict(), ("", ".3f", ".3f", ".3f", ",.10g"), [note])


def report(y_true: Any, y_pred: Any, *, classes: Any = None, sample_weight: Any = None) -> Report:
    """Precision, recall, F1 and support for each class. One that is undefined counts as 0, with a warning.

    >>> report(["ham", "spam", "spam"], ["ham", "spam", "ham"])
    class  precision  recall     f1  support
    ham        0.500   1.000  0.667        1
    spam       1.000   0.500  0.667        2
    <BLANKLINE>
    Accuracy 0.667. The mean F1 is 0.667, or 0.667 weighted by support.
    """
    message = "A report is a table on the host. Under jit, use f1(..., average=None) and its kin."
    settings.require_concrete(message, y_true, y_pred, sample_weight)
    ((true, predicted), w, _), known = indexed(y_true, y_pred, classes, None, sample_weight, in_order=False)
    true = true[:, 0]
    hits, support, calls = (
        np.bincount(*pair, len(known)) for pair in ((true, w * (true == predicted)), (true, w), (predicted, w))
    )
    for name, counts, cause in ("precision", calls, "never predicted"), ("recall", support, "not in y_true"):
        undefined = known.values[counts == 0]
        note(len(undefined), f"{name} is undefined for {listed(undefined)}, which is {cause}. It counts as 0.")
    rates = (hits / np.where(tries > 0, tries, 1) for tries in (calls, support, (calls + support) / 2))
    counts = support.astype(int) if sample_weight is None else support
    return Report(known.values, *rates, counts, float(hits.sum() / support.sum()))  # type: ignore[call-arg, arg-type]
