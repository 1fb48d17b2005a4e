"""Precision, recall, F-scores, the confusion matrix and its four counts."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedlane import ops
from fedlane._src.learning import arguments, confusion
from fedlane._src.learning.confusion import CaseReader, Cases, Counts, ratio
from fedlane._src.learning.metrics import Metric
from fedlane._src.specs import FLOAT32
from fedlane._src.tracing.tensor import Tensor
from fedlane.errors import ModelError

_EVEN_ODDS = 0.5


def read_thresholds(thresholds: Any) -> list[float]:
    is_several = isinstance(thresholds, list | tuple) or np.ndim(thresholds) > 0
    values = list(thresholds) if is_several else [thresholds]
    if not values:
        raise ModelError("thresholds is empty. Give at least one, or leave it out.")
    return [arguments.real("Each of thresholds", value, 0.0, 1.0) for value in values]


class _AtThresholds(Metric):
    """A function of the four counts over all classes, for each threshold."""

    def __init__(
        self,
        thresholds: float | Sequence[float] | None = None,
        name: str | None = None,
        dtype: Any = None,
        *,
        from_logits: bool = False,
        ignore_class: int | None = None,
    ) -> None:
        super().__init__(name, dtype)
        self._thresholds = None if thresholds is None else read_thresholds(thresholds)
        self._reader = CaseReader(from_logits, ignore_class)

    @abc.abstractmethod
    def _of(self, counts: Counts) -> Any: ...

    def _decide(self, cases: Cases) -> tuple[Cases, Tensor]:
        """The cases that count, and which of them are predicted at each threshold."""
        cases = self._comparable(cases).positive_class()
        return cases, confusion.above(cases.scores, self._thresholds or [_EVEN_ODDS])

    def _comparable(self, cases: Cases) -> Cases:
        # Keras's way with logits is a threshold of 0.
        if self._thresholds == [0.0] and not self._reader.from_logits:
            return cases
        return self._reader.probabilities(cases, self.name)

    def sum_batch(self, y_true: Any, y_pred: Any, sample_weight: Any) -> Any:
        cases = self._reader.read(y_true, y_pred, sample_weight)
        return confusion.count(*self._decide(cases), by_class=False)

    def finalize(self, sums: Any) -> Any:
        values = self._of(Counts(*sums[:, 0]))
        return values if len(values) > 1 else values[0]


class TruePositives(_AtThresholds):
    """The weighted number of positive labels whose prediction exceeds the threshold."""

    def _of(self, counts: Counts) -> Any:
        return counts.true_positives


class FalsePositives(_AtThresholds):
    """The weighted number of negative labels whose prediction exceeds the threshold."""

    def _of(self, counts: Counts) -> Any:
        return counts.false_positives


class TrueNegatives(_AtThresholds):
    """The weighted number of negative labels whose prediction does not exceed the threshold."""

    def _of(self, counts: Counts) -> Any:
        return counts.true_negatives


class FalseNegatives(_AtThresholds):
    """The weighted number of positive labels whose prediction does not exceed the threshold."""

    def _of(self, counts: Counts) -> Any:
        return counts.false_negatives


class _Rate(_AtThresholds):
    def __init__(
        self,
        thresholds: float | Sequence[float] | None = None,
        top_k: int | None = None,
        class_id: int | None = None,
        name: str | None = None,
        dtype: Any = None,
        *,
        from_logits: bool = False,
        ignore_class: int | None = None,
    ) -> None:
        super().__init__(
            thresholds, name, dtype, from_logits=from_logits, ignore_class=ignore_class
        )
        self._top_k = None if top_k is None else arguments.integer("top_k", top_k, 1)
        self._class_id = None if class_id is None else arguments.integer("class_id", class_id, 0)

    def _decide(self, cases: Cases) -> tuple[Cases, Tensor]:
        if self._top_k is None and self._class_id is None:
            return super()._decide(cases)
        classes = cases.scores.shape[1]
        if (self._top_k or 1) > classes or (self._class_id or 0) >= classes:
            raise ModelError(
                f"The metric {self.name} has top_k={self._top_k} and class_id={self._class_id}, "
                f"but the predictions have {classes} score(s) for each example."
            )
        predicted = None if self._top_k is None else _among_top(cases.scores, self._top_k)
        if predicted is None or self._thresholds is not None:
            scores = self._comparable(cases).scores
            exceeds = confusion.above(scores, self._thresholds or [_EVEN_ODDS])
            predicted = exceeds if predicted is None else predicted & exceeds
        if self._class_id is None:
            return cases, predicted
        return cases.column(self._class_id), predicted[:, self._class_id : self._class_id + 1]


def _among_top(scores: Tensor, k: int) -> Tensor:
    """[row, class, 1]. The earlier class wins a tie."""
    best = ops.argmax(scores, axis=1)[:, None] if k == 1 else ops.top_k(scores, k)[1]
    classes = np.arange(scores.shape[1])[:, None]
    return ops.any(ops.equal(best[:, None, :], classes), axis=2, keepdims=True)


class Precision(_Rate):
    """The share of positive predictions that are right.

    A prediction is positive if it exceeds the threshold, by default 0.5, and is among its
    example's `top_k`. With `top_k` alone there is no threshold. Several thresholds give a result
    each. `class_id` counts one class only.
    """

    def _of(self, counts: Counts) -> Any:
        return counts.precision()


class Recall(_Rate):
    """The share of positive labels that are predicted. The arguments are those of `Precision`."""

    def _of(self, counts: Counts) -> Any:
        return counts.recall()


class FBetaScore(Metric):
    """The harmonic mean of precision and recall, in which recall counts `beta` times as much.

    Without a `threshold` the highest score is the prediction, and a single score is compared with
    0.5. `average` is None for a result per class, "micro" to pool the classes' counts, "macro" for
    the mean of their results, or "weighted" for that mean by their numbers of labels.
    """

    def __init__(
        self,
        average: str | None = None,
        beta: float = 1.0,
        threshold: float | None = None,
        name: str | None = "fbeta_score",
        dtype: Any = None,
        *,
        from_logits: bool = False,
        ignore_class: int | None = None,
    ) -> None:
        super().__init__(name, dtype)
        self._average = arguments.choice("average", average, (None, "micro", "macro", "weighted"))
        self._beta = arguments.real("beta", beta)
        if self._beta <= 0:
            raise ModelError(f"beta must be positive, not {beta}.")
        self._threshold = (
            None if threshold is None else arguments.real("threshold", threshold, 0.0, 1.0)
        )
        self._reader = CaseReader(from_logits, ignore_class)

    def sum_batch(self, y_true: Any, y_pred: Any, sample_weight: Any) -> Any:
        cases = self._reader.read(y_true, y_pred, sample_weight)
        if self._threshold is not None or cases.scores.shape[1] == 1:
            scores = self._reader.probabilities(cases, self.name).scores
            threshold = _EVEN_ODDS if self._threshold is None else self._threshold
            predicted = confusion.above(scores, [threshold])
        elif cases.is_exclusive or self._reader.from_logits:
            predicted = _among_top(cases.scores, 1)
        else:
            # As Keras has it: all of equal maxima, unless they are 0.
            is_best = cases.scores >= ops.max(cases.scores, axis=1, keepdims=True)
            predicted = (is_best & (ops.abs(cases.scores) > 1e-9))[..., None]
        return confusion.count(cases, predicted, by_class=True)

    def finalize(self, sums: Any) -> Any:
        by_class = sums[:, :, 0]
        found, false, missed, _ = by_class.sum(axis=1) if self._average == "micro" else by_class
        square = self._beta**2
        scores = ratio((1 + square) * found, (1 + square) * found + square * missed + false)
        if self._average == "weighted":
            return ratio(np.sum(scores * (found + missed)), np.sum(found + missed))
        return scores if self._average is None else np.mean(scores)


class F1Score(FBetaScore):
    """The harmonic mean of precision and recall. The arguments are those of `FBetaScore`."""

    def __init__(
        self,
        average: str | None = None,
        threshold: float | None = None,
        name: str | None = "f1_score",
        dtype: Any = None,
        *,
        from_logits: bool = False,
        ignore_class: int | None = None,
    ) -> None:
        super().__init__(
            average, 1.0, threshold, name, dtype, from_logits=from_logits, ignore_class=ignore_class
        )


class ConfusionMatrix(Metric):
    """How many examples of each class (the row) were predicted as each class (the column).

    The highest score is the prediction, and a single score is compared with `threshold`, by
    default 0.5. The counts are int64, or float32 with sample weights. `num_classes` is only
    checked against the predictions.
    """

    # A batch's matrix is dense: 64 MB at this size.
    _MAX_CLASSES = 4096

    def __init__(
        self,
        num_classes: int | None = None,
        threshold: float | None = None,
        name: str | None = None,
        dtype: Any = None,
        *,
        from_logits: bool = False,
        ignore_class: int | None = None,
    ) -> None:
        super().__init__(name, dtype)
        self._num_classes = arguments.optional_integer("num_classes", num_classes)
        self._threshold = (
            None if threshold is None else arguments.real("threshold", threshold, 0.0, 1.0)
        )
        self._reader = CaseReader(from_logits, ignore_class)

    def sum_batch(self, y_true: Any, y_pred: Any, sample_weight: Any) -> Any:
        cases = self._reader.read(y_true, y_pred, sample_weight)
        self._check_classes(cases.scores.shape[1])
        labels = cases.labels
        if labels.shape[1] == 1:
            scores = self._reader.probabilities(cases, self.name).scores
            threshold = _EVEN_ODDS if self._threshold is None else self._threshold
            yes = (scores > threshold).astype(FLOAT32)
            labels, predicted = (ops.concatenate([1 - x, x], axis=1) for x in (labels, yes))
        else:
            predicted = _among_top(cases.scores, 1)[..., 0].astype(FLOAT32)
        if cases.weights is not None:
            labels = labels * cases.weights
        return ops.transpose(labels) @ predicted, float(sample_weight is not None)

    def finalize(self, sums: Any) -> Any:
        matrix, is_weighted = sums
        return matrix if is_weighted else matrix.astype(np.int64)

    def _check_classes(self, scores: int) -> None:
        problem = None
        if self._num_classes not in (None, max(scores, 2)):
            problem = f"has num_classes={self._num_classes}"
        elif self._threshold is not None and scores > 1:
            problem = "has a threshold, which is for a single score"
        elif scores > self._MAX_CLASSES:
            problem = f"takes at most {self._MAX_CLASSES} classes"
        if problem:
            raise ModelError(
                f"The metric {self.name} {problem}, but the predictions have {scores} score(s) "
                "for each example."
            )
