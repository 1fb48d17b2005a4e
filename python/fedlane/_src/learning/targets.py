"""Lines labels and sample weights up with predictions, so that nothing broadcasts by accident."""

from __future__ import annotations

from typing import Any

from fedlane import ops
from fedlane._src.learning.arguments import a_type
from fedlane._src.learning.unsupported import UnsupportedError
from fedlane._src.ops.checks import check_index
from fedlane._src.specs import FLOAT32
from fedlane._src.tracing.tensor import Tensor
from fedlane._src.warn import warn
from fedlane.errors import DataError, ModelError


def as_floats(value: Any, what: str) -> Tensor:
    return _single_array(value, what).astype(FLOAT32)


def _single_array(value: Any, what: str) -> Tensor:
    if value is None or isinstance(value, dict | list | tuple):
        raise ModelError(
            f"A built-in loss or metric needs one array as {what}, not {a_type(value)}. For "
            "several outputs or labels, write a function that picks them apart."
        )
    return value if isinstance(value, Tensor) else ops.asarray(value)


def same_shape(y_true: Any, y_pred: Any) -> tuple[Tensor, Tensor]:
    """Both as floats of one shape. As in Keras, a last axis of size 1 may be missing from one."""
    true, pred = as_floats(y_true, "y"), as_floats(y_pred, "the predictions")
    short, long = sorted((true.shape, pred.shape), key=len)
    if long not in (short, (*short, 1)):
        raise DataError(
            f"field y has shape {true.shape}, but the predictions have shape {pred.shape}."
        )
    # Each example keeps an axis of its own, for a loss to average over.
    shape = short if len(short) > 1 else (*short, 1)
    return with_shape(true, shape), with_shape(pred, shape)


def errors(y_true: Any, y_pred: Any) -> Tensor:
    true, pred = same_shape(y_true, y_pred)
    return pred - true


def _class_scores(y_pred: Any, axis: int = -1) -> Tensor:
    """Predictions with the classes on their last axis."""
    scores = as_floats(y_pred, "the predictions")
    if not -scores.ndim <= axis < scores.ndim:
        raise ModelError(f"Predictions of shape {scores.shape} have no class axis {axis}.")
    if scores.shape[axis] == 1:
        warn(
            "With one score for each example, a categorical cross-entropy is always 0 and an "
            "accuracy always 1. Use BinaryCrossentropy and BinaryAccuracy."
        )
    return scores if axis % scores.ndim == scores.ndim - 1 else ops.moveaxis(scores, axis, -1)


def one_hot_pair(y_true: Any, y_pred: Any, axis: int = -1) -> tuple[Tensor, Tensor]:
    """A distribution over the classes and their scores, both with the classes last."""
    true, pred = as_floats(y_true, "y"), as_floats(y_pred, "the predictions")
    if pred.ndim < 2:
        raise UnsupportedError(
            f"Predictions of shape {pred.shape} have one value for each example, but a categorical "
            "loss or metric needs a score for each class: (examples, classes). For two classes "
            "and one score, use BinaryCrossentropy and BinaryAccuracy."
        )
    if true.shape != pred.shape:
        raise DataError(
            f"field y has shape {true.shape}, but the predictions have shape {pred.shape}. For "
            "labels that are class numbers, use the Sparse version of the loss or metric."
        )
    return _class_scores(true, axis), _class_scores(pred, axis)


def class_labels(
    y_true: Any, y_pred: Any, axis: int, ignore_class: int | None
) -> tuple[Tensor, Tensor]:
    """Checked class numbers, 0 for those that are ignored, and the scores with the classes last."""
    scores = _class_scores(y_pred, axis)
    labels = _labels_for(y_true, y_pred, axis)
    if ignore_class is not None:
        labels = ops.where(ops.equal(labels, ignore_class), 0, labels)
    return check_index(labels, scores.shape[-1], "label"), scores


def kept_labels(y_true: Any, y_pred: Any, axis: int, ignore_class: int | None) -> Tensor | None:
    """Which class numbers are not ignored, unless none is."""
    if ignore_class is None:
        return None
    return ops.not_equal(_labels_for(y_true, y_pred, axis), ignore_class)


def _labels_for(y_true: Any, y_pred: Any, axis: int) -> Tensor:
    """One label for each vector of scores along `axis`."""
    labels, pred = _single_array(y_true, "y"), _single_array(y_pred, "the predictions")
    if labels.dtype.kind == "b":
        labels = labels.astype("int32")
    before, after = pred.shape[: axis % pred.ndim], pred.shape[axis % pred.ndim + 1 :]
    shape = (*before, *after)
    if labels.shape not in (shape, (*shape, 1), (*before, 1, *after)):
        hint = " For one-hot labels, drop Sparse from the name of the loss or metric."
        raise DataError(
            f"field y has shape {labels.shape}, but predictions of shape {pred.shape} need labels "
            f"of shape {shape}.{hint if labels.shape == pred.shape else ''}"
        )
    return with_shape(labels, shape)


def weights_for(values: Tensor, sample_weight: Any, kept: Tensor | None = None) -> Tensor | None:
    """Weights that broadcast to `values` from its first axis on, and are 0 where not `kept`."""
    if sample_weight is None:
        return None if kept is None else kept.astype(FLOAT32)
    weights = as_floats(sample_weight, "sample_weight")
    shape = weights.shape
    while len(shape) > values.ndim and shape[-1] == 1:
        shape = shape[:-1]
    shape += (1,) * (values.ndim - len(shape))
    if len(shape) != values.ndim or any(
        size not in (1, wanted) for size, wanted in zip(shape, values.shape, strict=True)
    ):
        raise DataError(
            f"field weight has shape {weights.shape}, but the values that it weights have shape "
            f"{values.shape}."
        )
    weights = with_shape(weights, shape)
    return weights if kept is None else weights * kept.astype(FLOAT32)


def with_shape(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return x if x.shape == shape else x.reshape(shape)
