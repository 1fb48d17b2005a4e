"""Keras's losses. Their own code is traced, so each follows its own formula."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import keras

from fedlane import ops
from fedlane._src.keras_models import bridge
from fedlane._src.keras_models.outputs import (
    Outputs,
    blaming_shapes,
    by_kind_of_label,
    is_nested,
    leaves,
    look_up,
    mask_of,
    with_mask,
)
from fedlane._src.learning import arguments, frameworks, targets
from fedlane._src.learning.label_broadcast import call_with_aligned_labels
from fedlane._src.learning.losses import Loss, as_losses, reduce_losses
from fedlane._src.tracing.tensor import Tensor
from fedlane.errors import ModelError

# These turn a bad label into NaN, or into another class, without a word.
_UNCHECKED = ("sparse_categorical_focal_crossentropy", "categorical_generalized_cross_entropy")


def from_keras_loss(loss: Any) -> Loss:
    """A loss for any model, from one of Keras's, its name, or a function `(y_true, y_pred)`."""
    if isinstance(loss, Loss):
        return loss
    if isinstance(loss, str) and loss.lower() in ("crossentropy", "ce"):
        loss = by_kind_of_label(
            keras.losses.binary_crossentropy,
            keras.losses.sparse_categorical_crossentropy,
            keras.losses.categorical_crossentropy,
        )
    elif isinstance(loss, str):
        loss = look_up(keras.losses, loss, "loss")
    if isinstance(loss, type):
        raise ModelError(f"A loss must be an instance: write {loss.__name__}(...).")
    if isinstance(loss, keras.losses.Loss):
        return _KerasLoss(loss)
    if frameworks.package_of(loss) == "torch":
        converted: Loss = frameworks.converters("torch", "losses").from_torch_loss(loss)
        return converted
    is_old = frameworks.package_of(type(loss)) == "keras"
    if is_old or isinstance(loss, keras.metrics.Metric) or not arguments.accepts(loss, 2):
        raise ModelError(
            "A loss must be one of keras.losses (Keras 3) or fl.learning.losses, the name of one, "
            f"or a function (y_true, y_pred), not {arguments.a_type(loss)}."
        )
    # The class that `compile` wraps functions in has no public name.
    wrapper = keras.losses.MeanSquaredError.__base__
    name = getattr(loss, "__name__", "loss") if frameworks.package_of(loss) else "loss"
    return _KerasLoss(wrapper(loss, name=name))


class ModelLoss:
    """The loss of a model with any number of outputs, from the arguments of Keras's `compile`."""

    def __init__(self, loss: Any, loss_weights: Any, output_names: Sequence[str] | None) -> None:
        self._losses = _map_given(from_keras_loss, loss)
        self._weights = _map_given(functools.partial(arguments.real, "loss_weights"), loss_weights)
        self._output_names = output_names
        if all(item is None for item in leaves(self._losses)):
            raise ModelError(f"loss is {loss!r}, so no output has a loss.")

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any) -> Tensor:
        """Traces the weighted sum. The masks that Keras attached to `y_pred` count."""
        outputs = Outputs(y_pred, self._output_names)
        losses = outputs.assign(self._losses, "loss")
        terms = []
        for loss, factor, labels, output, weights in zip(
            losses,
            outputs.assign(self._weights, "loss_weights"),
            outputs.labels(y_true, [loss is not None for loss in losses]),
            outputs.values,
            outputs.sample_weights(sample_weight),
            strict=True,
        ):
            if is_nested(loss):
                raise ModelError("loss has several entries for one output. Add them in a function.")
            if loss is not None:
                term = _scalar_loss(loss, labels, output, weights)
                terms.append(term if factor is None else term * factor)
        total: Tensor = functools.reduce(operator.add, terms)
        return total


def _map_given(function: Any, value: Any) -> Any:
    return keras.tree.map_structure(lambda leaf: None if leaf is None else function(leaf), value)


def _scalar_loss(loss: Loss, labels: Any, output: Any, sample_weight: Any) -> Tensor:
    mask = mask_of(output)

    def reduce(y_true: Any, y_pred: Any, weights: Any) -> Any:
        if isinstance(loss, _KerasLoss):
            return loss._reduce(y_true, y_pred, weights, mask)
        if mask is None:
            return loss(y_true, y_pred, weights)
        values, kept = loss._values(y_true, y_pred)
        values = as_losses(values)
        counted = targets.weights_for(values, mask, kept)
        assert counted is not None
        kept = ops.broadcast_to(counted > 0, values.shape)
        return reduce_losses(values, weights, loss.reduction, kept)

    total: Tensor = call_with_aligned_labels(
        reduce, *bridge.unwrap((labels, output, sample_weight))
    )
    if total.ndim:
        raise ModelError(
            f"The loss {loss.name} has reduction={loss.reduction!r}, but training needs one "
            "number. Use 'sum_over_batch_size' for the mean, or 'sum'."
        )
    return total


class _KerasLoss(Loss):
    def __init__(self, loss: Any) -> None:
        super().__init__(loss.name, loss.reduction, loss.dtype)
        self._loss = loss

    def call(self, y_true: Any, y_pred: Any) -> Any:
        with bridge.tracing():
            return bridge.as_tensor(self._loss.call(*bridge.wrap((y_true, y_pred))))

    def _reduce(
        self, y_true: Any, y_pred: Any, sample_weight: Any, mask: Tensor | None = None
    ) -> Tensor:
        y_true = self._checked(y_true, y_pred)
        code = getattr(self._loss, "fn", self._loss.call)
        is_built_in = frameworks.package_of(code) == "keras"
        with bridge.tracing(), blaming_shapes(y_true, y_pred, self.name, is_built_in):
            y_true, sample_weight = bridge.wrap((y_true, sample_weight))
            total = self._loss(y_true, with_mask(y_pred, mask), sample_weight)
            return bridge.as_tensor(total, "float32")

    def _checked(self, y_true: Any, y_pred: Any) -> Any:
        if getattr(getattr(self._loss, "fn", None), "__name__", None) not in _UNCHECKED:
            return y_true
        axis, ignored = getattr(self._loss, "axis", -1), getattr(self._loss, "ignore_class", None)
        labels, _ = targets.class_labels(y_true, y_pred, axis, ignored)
        kept = targets.kept_labels(y_true, y_pred, axis, ignored)
        return labels if kept is None else ops.where(kept, labels, ignored)
