"""Counts true and false positives and negatives, for the metrics that are made of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fedlane import ops
from fedlane._src.learning import arguments, targets
from fedlane._src.learning.logits import warn_if_logits
from fedlane._src.ops.checks import check_index
from fedlane._src.specs import FLOAT32
from fedlane._src.tracing.tensor import Tensor


class Cases(NamedTuple):
    """A batch as yes-or-no questions: a row for each example, and a column for each class."""

    # 0 or 1.
    labels: Tensor
    scores: Tensor
    # A row for each example, with one column or all of them.
    weights: Tensor | None
    # Whether the labels came as class numbers, so that each row has exactly one class.
    is_exclusive: bool

    def column(self, index: int) -> Cases:
        def pick(x: Tensor) -> Tensor:
            return x if x.shape[1] == 1 else x[:, index : index + 1]

        weights = None if self.weights is None else pick(self.weights)
        return Cases(pick(self.labels), pick(self.scores), weights, False)

    def positive_class(self) -> Cases:
        """Of two numbered classes only the second, since the first just mirrors it."""
        return self.column(1) if self.is_exclusive and self.scores.shape[1] == 2 else self


class CaseReader:
    """The options by which labels and predictions become `Cases`."""

    def __init__(self, from_logits: Any, ignore_class: Any) -> None:
        self._from_logits = arguments.flag("from_logits", from_logits)
        self._ignore_class = arguments.optional_integer("ignore_class", ignore_class)

    def read(self, y_true: Any, y_pred: Any, sample_weight: Any) -> Cases:
        """Takes class numbers, or labels of 0 and 1 in the shape of the predictions."""
        true, pred = targets.as_floats(y_true, "y"), targets.as_floats(y_pred, "the predictions")
        has_classes = pred.ndim > 1 and pred.shape[-1] > 1
        is_exclusive = has_classes and true.shape not in (pred.shape, (*pred.shape, 1))
        kept = None
        if is_exclusive:
            numbers, scores = targets.class_labels(y_true, pred, -1, self._ignore_class)
            labels = ops.one_hot(numbers, scores.shape[-1]).astype(FLOAT32)
            if (kept := targets.kept_labels(y_true, pred, -1, self._ignore_class)) is not None:
                kept = kept[..., None]
        else:
            true, scores = targets.same_shape(true, pred)
            if pred.shape[-1] == 1:
                # One score for each step of a sequence is still one class.
                true, scores = true.reshape(pred.shape), pred
                if pred.ndim == 1:
                    true, scores = true[:, None], scores[:, None]
            if self._ignore_class is not None:
                kept = ops.not_equal(true, self._ignore_class)
                true = ops.where(kept, true, 0.0)
            labels = check_index(true, 2, "binary label").astype(FLOAT32)
        weights = targets.weights_for(scores, sample_weight, kept)
        if weights is not None:
            weights = _rows(ops.broadcast_to(weights, (*scores.shape[:-1], weights.shape[-1])))
        return Cases(_rows(labels), _rows(scores), weights, is_exclusive)

    def probabilities(self, cases: Cases, metric: str) -> Cases:
        if not self._from_logits:
            warn_if_logits(cases.scores, f"the metric {metric} takes it for probabilities")
            return cases
        activation = ops.softmax if cases.is_exclusive else ops.sigmoid
        return cases._replace(scores=activation(cases.scores))

    @property
    def from_logits(self) -> bool:
        return self._from_logits


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def above(scores: Tensor, thresholds: Sequence[float]) -> Tensor:
    """Whether each score exceeds each threshold, along a new last axis."""
    return scores[..., None] > np.array(thresholds, FLOAT32)


def count(cases: Cases, predicted: Tensor, *, by_class: bool) -> Tensor:
    """Sums the weights for each threshold of `predicted`, which is [row, class, threshold].

    The result is [outcome, class, threshold], in the order of `Counts`, with a single class
    unless `by_class`.
    """
    truth = ops.stack([cases.labels, 1 - cases.labels])
    if cases.weights is not None:
        truth = truth * cases.weights
    yes = predicted.astype(FLOAT32)
    if not by_class:
        truth, yes = truth.reshape(2, -1, 1), yes.reshape(-1, 1, yes.shape[-1])
    return ops.concatenate([ops.einsum("orc,rct->oct", truth, side) for side in (yes, 1 - yes)])


class Counts(NamedTuple):
    """`count`'s sums over all batches, in float64."""

    true_positives: Any
    false_positives: Any
    false_negatives: Any
    true_negatives: Any

    def precision(self) -> Any:
        return ratio(self.true_positives, self.true_positives + self.false_positives)

    def recall(self) -> Any:
        return ratio(self.true_positives, self.true_positives + self.false_negatives)


def ratio(numerator: Any, denominator: Any) -> Any:
    """0 where the denominator is, as in Keras."""
    is_zero = np.equal(denominator, 0)
    return np.where(is_zero, 0.0, numerator / np.where(is_zero, 1.0, denominator))
