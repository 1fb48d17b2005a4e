"""Cross-entropy for each example, for the losses and the metrics alike."""

from __future__ import annotations

from typing import Any, NamedTuple

from fedlane import nn, ops
from fedlane._src.learning import arguments, targets
from fedlane._src.learning.logits import input_of, warn_if_logits
from fedlane._src.ops.checks import check_index
from fedlane._src.specs import FLOAT32
from fedlane._src.tracing.tensor import Tensor
from fedlane._src.warn import warn

# Keras keeps probabilities this far from 0 and 1.
_EPSILON = 1e-7


class Options(NamedTuple):
    from_logits: bool
    label_smoothing: float
    axis: int
    ignore_class: int | None

    @classmethod
    def checked(
        cls, from_logits: Any, label_smoothing: Any, axis: Any = -1, ignore_class: Any = None
    ) -> Options:
        return cls(
            arguments.flag("from_logits", from_logits),
            arguments.real("label_smoothing", label_smoothing, 0.0, 1.0),
            arguments.integer("axis", axis),
            arguments.optional_integer("ignore_class", ignore_class),
        )


def sparse_categorical(y_true: Any, y_pred: Any, options: Options) -> Tensor:
    """An ignored label gets the value of class 0, for the caller to mask."""
    labels, scores = targets.class_labels(y_true, y_pred, options.axis, options.ignore_class)
    logits = _logits(scores, options.from_logits, "softmax")
    if logits is not None:
        values = nn.sparse_softmax_cross_entropy(logits, labels)
    else:
        chosen = ops.take_along_axis(_log_probabilities(scores, None), labels[..., None], -1)
        values = -chosen.reshape(labels.shape)
    if label_smoothing := options.label_smoothing:
        uniform = -ops.mean(_log_probabilities(scores, logits), axis=-1)
        values = (1 - label_smoothing) * values + label_smoothing * uniform
    return values


def categorical(y_true: Any, y_pred: Any, options: Options) -> Tensor:
    true, scores = targets.one_hot_pair(y_true, y_pred, options.axis)
    if label_smoothing := options.label_smoothing:
        true = true * (1 - label_smoothing) + label_smoothing / scores.shape[-1]
    logits = _logits(scores, options.from_logits, "softmax")
    if logits is not None:
        return nn.softmax_cross_entropy(logits, true)
    return -ops.sum(true * _log_probabilities(scores, None), axis=-1)


def binary(y_true: Any, y_pred: Any, options: Options) -> Tensor:
    """A value for each element."""
    true, pred = targets.same_shape(y_true, y_pred)
    # Soft labels are fine, so only those outside [0, 1] reach the check. It gives 0, and is added
    # so that it stays in the graph.
    outside = ops.where((true < 0) | (true > 1), true, 0.0)
    true = true + check_index(outside, 2, "binary label").astype(FLOAT32)
    if label_smoothing := options.label_smoothing:
        true = true * (1 - label_smoothing) + label_smoothing / 2
    logits = _logits(pred, options.from_logits, "sigmoid")
    if logits is not None:
        return nn.sigmoid_cross_entropy(logits, true)
    pred = ops.clip(pred, _EPSILON, 1 - _EPSILON)
    return -(true * ops.log(pred) + (1 - true) * ops.log(1 - pred))


def _log_probabilities(scores: Tensor, logits: Tensor | None) -> Tensor:
    if logits is not None:
        return nn.log_softmax(logits)
    normalized = scores / ops.sum(scores, axis=-1, keepdims=True)
    return ops.log(ops.clip(normalized, _EPSILON, 1 - _EPSILON))


def _logits(y_pred: Tensor, from_logits: bool, activation: str) -> Tensor | None:
    """The logits, if they are given or can be recovered: unlike probabilities, none is clipped."""
    recovered = input_of(activation, y_pred)
    if not from_logits:
        warn_if_logits(y_pred, "the cross-entropy clips it to [0, 1]")
        return recovered
    if recovered is not None:
        warn(
            f"The model's output comes from {activation}, but from_logits=True applies "
            f"{activation} to it again. Return the logits, or pass from_logits=False."
        )
    return y_pred
