"""The area under the ROC or precision-recall curve."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fedlane import ops
from fedlane._src.learning import arguments, confusion
from fedlane._src.learning.confusion import CaseReader, Cases, Counts, ratio
from fedlane._src.learning.confusion_metrics import read_thresholds
from fedlane._src.learning.metrics import Metric
from fedlane.errors import ModelError

_MAX_THRESHOLDS = 100_000
_HEIGHTS: dict[str, Callable[[Any, Any], Any]] = {
    "interpolation": lambda a, b: (a + b) / 2,
    "minoring": np.minimum,
    "majoring": np.maximum,
}


class AUC(Metric):
    """The area under the "ROC" or "PR" curve through a fixed set of thresholds, as in Keras.

    There are `num_thresholds`, evenly spread over [0, 1], unless `thresholds` lists them. With
    `multi_label` the result is the mean of the classes' areas, and otherwise the classes are
    pooled; `label_weights` weights the classes in either case.
    """

    def __init__(
        self,
        num_thresholds: int = 200,
        curve: str = "ROC",
        summation_method: str = "interpolation",
        name: str | None = None,
        dtype: Any = None,
        thresholds: Sequence[float] | None = None,
        multi_label: bool = False,
        num_labels: int | None = None,
        label_weights: Sequence[float] | None = None,
        from_logits: bool = False,
        *,
        ignore_class: int | None = None,
    ) -> None:
        super().__init__(name, dtype)
        if thresholds is None:
            count = arguments.integer("num_thresholds", num_thresholds, 2, _MAX_THRESHOLDS)
            inner = [i / (count - 1) for i in range(1, count - 1)]
        else:
            inner = sorted(read_thresholds(thresholds))
        # The curve runs from where all is predicted to where nothing is.
        self._thresholds = [-np.inf, *inner, np.inf]
        self._curve = arguments.choice("curve", str(curve).upper(), ("ROC", "PR"))
        self._summation = arguments.choice(
            "summation_method", str(summation_method).lower(), tuple(_HEIGHTS)
        )
        self._multi_label = arguments.flag("multi_label", multi_label)
        self._num_labels = arguments.optional_integer("num_labels", num_labels)
        if num_labels is not None and not multi_label:
            raise ModelError("num_labels is only for multi_label=True.")
        self._label_weights = None
        if label_weights is not None:
            self._label_weights = np.array(
                [arguments.real("Each of label_weights", w, 0.0) for w in np.ravel(label_weights)]
            )
        self._reader = CaseReader(from_logits, ignore_class)

    def sum_batch(self, y_true: Any, y_pred: Any, sample_weight: Any) -> Any:
        cases = self._reader.read(y_true, y_pred, sample_weight)
        cases = self._reader.probabilities(cases, self.name)
        self._check_classes(cases.scores.shape[1])
        if not self._multi_label:
            cases = self._pooled(cases)
        predicted = confusion.above(cases.scores, self._thresholds)
        return confusion.count(cases, predicted, by_class=self._multi_label)

    def finalize(self, sums: Any) -> Any:
        areas = self._areas(Counts(*sums))
        if self._multi_label and self._label_weights is not None:
            return ratio(areas @ self._label_weights, self._label_weights.sum())
        return areas.mean()

    def _pooled(self, cases: Cases) -> Cases:
        if self._label_weights is None:
            return cases.positive_class()
        weights = ops.asarray(self._label_weights[None])
        return cases._replace(weights=weights if cases.weights is None else weights * cases.weights)

    def _areas(self, counts: Counts) -> Any:
        """One for each class."""
        if self._curve == "ROC":
            x = ratio(counts.false_positives, counts.false_positives + counts.true_negatives)
            y = counts.recall()
        elif self._summation == "interpolation":
            return _interpolated_pr_areas(counts)
        else:
            x, y = counts.recall(), counts.precision()
        return np.sum(-np.diff(x) * _HEIGHTS[self._summation](y[:, :-1], y[:, 1:]), axis=1)

    def _check_classes(self, classes: int) -> None:
        weights = self._label_weights
        sizes = {
            "num_labels": self._num_labels,
            "label_weights": None if weights is None else len(weights),
        }
        for argument, size in sizes.items():
            if size not in (None, classes):
                raise ModelError(
                    f"The metric {self.name} has {argument} for {size} classes, but the "
                    f"predictions have {classes} score(s) for each example."
                )


def _interpolated_pr_areas(counts: Counts) -> Any:
    """Between two thresholds the counts are linear, not the precision (Davis and Goadrich, 2006).

    With `found = slope * predicted + offset`, precision integrates over `found` in closed form.
    """
    found = counts.true_positives
    predicted = found + counts.false_positives
    gained = -np.diff(found)
    slope = ratio(gained, -np.diff(predicted))
    offset = found[:, 1:] - slope * predicted[:, 1:]
    growth = ratio(predicted[:, :-1], predicted[:, 1:])
    integrals = slope * (gained + offset * np.log(np.where(growth > 0, growth, 1.0)))
    return ratio(integrals.sum(axis=1), found[:, 0] + counts.false_negatives[:, 0])
